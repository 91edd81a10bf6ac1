import random
import time
import traceback
from collections import Counter
from contextlib import ExitStack, suppress

from tests.soak.platform.checker import Checker
from tests.soak.platform.faults import Faults
from tests.soak.platform.site import Site

# How many faults overlap between two checks.
STRETCH = (2, 10)


def soak(database, seed, count=None):
    """Returns the problems found and a summary. Without a count, each fault comes about once."""
    with ExitStack() as stack:
        dice, site = random.Random(seed), Site(stack, database == "pgbouncer", seed)
        checker, dealt, problems = Checker(site), Counter(), []
        faults, began = Faults(site, checker, dice), time.monotonic()
        try:
            site.open()
            checker.check()
            _deal(faults, dealt, _deck(faults, dice, count and count // 2, faults.redis))
            site.deploy(uses_redis=False)
            rest = _deck(faults, dice, count - count // 2, []) if count else faults.restores[1:]
            _deal(faults, dealt, rest)
        except Exception:
            problems.append(traceback.format_exc())
            print(site.logs()[-20_000:])
            with suppress(Exception):
                print(site.waits())
        return problems, (
            f"{dealt.total()} faults in {time.monotonic() - began:.0f} s "
            f"{dict(sorted(dealt.items()))}; {checker.checks} checks, the slowest "
            f"{checker.slowest:.0f} s; {checker.losses} restores lost events that the function "
            f"had; at most {checker.most_connections} connections"
        )


def _deck(faults, dice, count, more):
    if not count:
        deck = faults.restores + faults.quick + more
        return dice.sample(deck, len(deck))
    return dice.choices(faults.restores + (faults.quick + more) * 2, k=count)


def _deal(faults, dealt, deck):
    while deck:
        length = faults.dice.randint(*STRETCH)
        stretch, deck = deck[:length], deck[length:]
        for fault in stretch:
            faults.site.note(fault.__name__)
            fault()
            dealt[fault.__name__] += 1
            time.sleep(faults.dice.uniform(0, 0.5))
            faults.checker.count_connections()
        faults.site.note("heal")
        faults.heal()
        faults.checker.check()
        faults.drop_silent_connections()
