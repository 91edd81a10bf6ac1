import random
import time
import traceback
from collections import Counter
from contextlib import ExitStack

from tests.soak.own.checker import Checker
from tests.soak.own.faults import Faults
from tests.soak.own.site import Site

# Faults between two checks. A short stretch shows what a later deploy's repair would cover up.
STRETCH = (8, 50)


def soak(database, seed, count=None):
    """Returns the problems found and a summary. Without a count, each fault comes once."""
    with ExitStack() as stack:
        dice, site = random.Random(seed), Site(stack, database)
        checker, faults, dealt = Checker(site), Faults(stack, site, dice), Counter()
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
            f"answers {dict(checker.statuses)}"
        )


def _deal(faults, checker, dice, dealt, count):
    """It stops at the first problem, so that the log ends near its cause."""
    # The first round has each fault once.
    deck = dice.sample(faults.menu, len(faults.menu))
    while dealt.total() < count and not checker.problems:
        for _ in range(min(dice.randint(*STRETCH), count - dealt.total())):
            if checker.problems:
                return
            deck = deck or dice.sample(faults.deck, len(faults.deck))
            faults.begin(fault := deck.pop())
            dealt[fault.__name__] += 1
            time.sleep(dice.uniform(0, 0.3))
        faults.heal()
        checker.check()
    if not checker.problems:
        faults.finish()
        checker.conclude()
