import random
import time
import traceback
from collections import Counter
from contextlib import ExitStack

from tests.soak.own.checker import Checker
from tests.soak.own.faults import Faults
from tests.soak.own.site import Site

# How many faults overlap between two checks.
STRETCH = (15, 60)


def soak(database, seed, count=None):
    """Returns the problems found and a summary. Without a count, each fault comes once."""
    with ExitStack() as stack:
        dice, site = random.Random(seed), Site(stack, database)
        checker, dealt = Checker(site), Counter()
        faults = Faults(stack, site, checker, dice)
        stack.callback(checker.is_over.set)
        began = time.monotonic()
        try:
            site.open()
            checker.start()
            _deal(faults, checker, dice, dealt, count or len(faults.menu))
        except Exception:
            checker.report(traceback.format_exc())
        if checker.problems:
            print(site.logs()[-20_000:])
        return checker.problems[:20], (
            f"{dealt.total()} faults in {time.monotonic() - began:.0f} s "
            f"{dict(sorted(dealt.items()))}; {checker.checks} checks, "
            f"{len(checker.hidden)} hidden texts, {checker.messages} webhook messages, "
            f"answers {dict(checker.statuses)}; {faults.halts}"
        )


def _deal(faults, checker, dice, dealt, count):
    """It stops at the first problem, so that the log ends near its cause."""
    for stretch in _stretches(faults, dice):
        for fault in stretch[: count - dealt.total()]:
            faults.begin(fault)
            dealt[fault.__name__] += 1
            time.sleep(dice.uniform(0, 0.3))
            if checker.problems:
                return
        faults.heal()
        checker.check()
        if checker.problems or dealt.total() == count:
            break
    if not checker.problems:
        faults.finish()
        checker.conclude()


def _stretches(faults, dice):
    """The faults between one check and the next. The first four have each fault once."""
    alone = faults.tables.menu[-1:]
    yield dice.sample([it for it in faults.crowd if it not in alone], len(faults.crowd) - 1)
    deck = []
    while True:
        # In a crowd, the repair after some deploy would cover up a change that nobody noticed.
        yield alone
        yield from ([outage] for outage in faults.outages.menu)
        alone = dice.choices(faults.tables.menu, k=2)
        length = dice.randint(*STRETCH)
        while len(deck) < length:
            deck += dice.sample(faults.deck, len(faults.deck))
        yield [deck.pop(0) for _ in range(length)]
