"""Deals the faults. Each returns as soon as it has begun, so the next may meet it."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

from tests.soak.own.copies import Copies
from tests.soak.own.deploys import Deploys
from tests.soak.own.halts import Halts
from tests.soak.own.outages import SMALL, Outages
from tests.soak.own.tables import TableFaults


class Lane:
    """Runs slow faults in the background, one after another."""

    def __init__(self, stack, menu):
        self.menu, self.future = menu, None
        self.thread = stack.enter_context(ThreadPoolExecutor(1))

    def begin(self, fault):
        self.wait()
        self.future = self.thread.submit(fault)

    def wait(self):
        if self.future:
            self.future.result()


class Faults:
    def __init__(self, stack, site, checker, dice):
        self.site, self.dice = site, dice
        # With dice of their own, so that the seed fixes them whichever thread is first.
        self.deploys = Deploys(site, random.Random(dice.random()))
        self.tables = TableFaults(site.database, dice)
        self.halts = Halts(site, checker, self.deploys, random.Random(dice.random()))
        self.outages = Outages(site, checker, self.deploys, dice)
        # A deploy may rightly hold up a feed, so it must not meet a halt.
        in_turn = self.deploys.menu + self.halts.menu
        self.lanes = [Lane(stack, in_turn), Lane(stack, Copies(site).menu)]
        quick = [self.raise_error, self.fail_query, self.stall, self.kill_upkeep, self.kill_server]
        quick += self.tables.menu
        self.crowd = quick + [fault for lane in self.lanes for fault in lane.menu]
        self.menu = self.crowd + self.outages.menu
        # The slow ones take most of the processor.
        self.deck = self.crowd + quick * (1 if site.database.is_postgresql else 2)
        # They have many places to hit.
        self.deck += self.halts.menu * 2

    def begin(self, fault):
        if fault not in self.outages.menu:
            self.site.wake("writer")
        self.site.note(fault.__name__)
        if lane := next((it for it in self.lanes if fault in it.menu), None):
            lane.begin(fault)
        else:
            fault()

    def heal(self):
        """Leaves one release running, which need not be the newest, and no writer."""
        self.lanes[0].wait()
        self.site.cast([])
        self.deploys.end_roll_out()
        self.site.supervise()
        self.site.rest("writer")

    def finish(self):
        for lane in self.lanes:
            lane.wait()

    def raise_error(self):
        self._cast("fail")

    def fail_query(self):
        self._cast("bad_query")

    def stall(self):
        self._cast("stall")

    def _cast(self, kind):
        dice = self.dice
        spell = {
            "kind": kind,
            "models": dice.sample(SMALL, dice.choice([1, 2, len(SMALL)])),
            "one_in": (one_in := dice.choice([1, 2, 3, 4])),
            "rest": dice.randrange(one_in),
            "chance": dice.choice([0.3, 1, 1]),
            # Within the short limit, within the long one, or past both.
            "seconds": dice.choice([0.05, 0.4, 0.9]),
            "until": time.monotonic() + dice.uniform(0.3, 3.5),
        }
        self.site.note(spell)
        self.site.cast([*self.site.spells, spell])

    def kill_upkeep(self):
        self.site.stop(self.dice.choice([0, -1]), "upkeep")

    def kill_server(self):
        self.site.stop(self.dice.choice([0, -1]), "server", "writer")
