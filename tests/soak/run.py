import random
import time
from collections import Counter
from contextlib import ExitStack

from tests.soak.checker import Checker
from tests.soak.clients import Clients
from tests.soak.faults import Faults
from tests.soak.site import Site

RESTORES = ("restore", "replace_file", "revert_machine", "fail_over", "load_dump")


def soak(database, seed, count=None):
    """Returns the problems found and a summary. Without a count, each fault comes once."""
    with ExitStack() as stack:
        dice, site = random.Random(seed), Site(stack, database)
        clients = Clients(site, seed)
        stack.callback(clients.abort)
        checker = Checker(clients)
        faults = Faults(site, clients, checker, dice)
        clients.start()
        deck, dealt = [], Counter()
        for _ in range(count or len(faults.menu)):
            deck = deck or dice.sample(faults.menu, len(faults.menu))
            time.sleep(dice.uniform(0, 0.4))
            getattr(faults, name := deck.pop())()
            dealt[name] += 1
            # Most faults may meet the recovery from the last one.
            if name not in ("kill_worker", "step_clock", "kill_follower", "fail_receiver"):
                site.heal()
            if name in RESTORES:
                checker.look_for_leaks()
        site.heal()
        clients.finish()
        final = checker.conclude()
        if checker.problems:
            print(site.logs()[-20_000:])
        return checker.problems, (
            f"{dealt.total()} faults {dict(dealt)}; {len(clients.acknowledged)} writes, "
            f"{len(final.events)} events, answers {dict(clients.statuses)}"
        )
