"""Faults in which a service that the functions need is down or slow, for every record.

Each comes alone, when readers are level and no writer runs. Its own writes delete, hide and move
nothing, so any deletion or epoch is a give-up.
"""

import itertools
import math
import time
from concurrent.futures import ThreadPoolExecutor, wait

from tests.soak.own.checker import PATIENCE
from tests.soak.own.readers import Watcher
from tests.support.waiting import eventually

# Long enough for the shortened time after which a record is given up, and for retries after it.
SECONDS = 2
MOST_BAD_RECORDS = 10
# The models with no more records than that, and those with more.
SMALL, LARGE = ["article", "memo", "entry", "folder", "account"], ["item", "meter"]


class Outages:
    def __init__(self, site, checker, deploys, dice):
        self.site, self.checker, self.deploys, self.dice = site, checker, deploys, dice
        self.menu = [self.take_service_down, self.slow_service_down]
        # The models to write to, and whether to deploy. A short run has only the first of each.
        self.when_down = itertools.cycle([(LARGE, True), ([], True), (LARGE, False)])
        self.when_slow = itertools.cycle(
            [(SMALL, False), (SMALL + LARGE, True), (SMALL + LARGE, False), ([], True)]
        )

    def take_service_down(self):
        """No small model is written to, since its records would rightly be given up."""
        self._run(self.dice.choice(["fail", "bad_query"]), *next(self.when_down))

    def slow_service_down(self):
        self._run("stall", *next(self.when_slow))

    def _run(self, kind, written, deploys):
        self.site.note(f"{kind}, with writes to {written}{' and a deploy' * deploys}")
        eventually(self._is_outbox_empty, PATIENCE)
        watchers = [Watcher(self.checker, "shop"), Watcher(self.checker, "ledger")]
        watchers.append(Watcher(self.checker, "shop", customer=self.dice.randrange(3)))
        self._watch(watchers, "before the outage")
        # It hangs at first. If it raised, a busy machine could give up the first few records before
        # it had come to the others.
        self._cast("stall")
        self._write(written)
        self._cast(kind)
        with ThreadPoolExecutor(1) as thread:
            deploy = thread.submit(self.deploys.replace_function if deploys else lambda: None)
            try:
                # A repair waits for each slow record in turn, and may outlast the outage.
                wait([deploy], SECONDS if kind == "stall" else None)
                time.sleep(SECONDS)
                self._watch(watchers, f"in an outage ({kind})")
                assert self._held(SMALL + LARGE) or not deploy.done(), "The outage held nothing."
            finally:
                self.site.cast([])
            deploy.result()
        eventually(self._is_outbox_empty, PATIENCE)
        self._watch(watchers, f"at the end of an outage ({kind})")

    def _cast(self, kind):
        spell = {"kind": kind, "models": SMALL + LARGE, "one_in": 1, "rest": 0, "chance": 1}
        self.site.cast([spell | {"seconds": 3, "until": math.inf}])

    def _write(self, models):
        def are_held():
            are_many = all(self._held([it]) > MOST_BAD_RECORDS for it in models if it in LARGE)
            return are_many and (self._held(models) or not models)

        for model in models:
            column = "step" if model in ("account", "meter") else "amount"
            self.site.database.run(f"UPDATE shop_{model} SET {column} = {column} + 1")
        eventually(are_held, PATIENCE)

    def _held(self, models):
        sources = self.site.database.run("SELECT source FROM changes_heldrecord")
        return sum(source.removeprefix("shop.") in models for (source,) in sources)

    def _is_outbox_empty(self):
        return not self.site.database.run("SELECT 1 FROM changes_outbox LIMIT 1")

    def _watch(self, watchers, when):
        for watcher in watchers:
            events = watcher.catch_up(PATIENCE)
            if lost := [it["record"] for it in events if it.get("change") == "deleted"]:
                watcher.report(f"lost healthy records {when}: {lost}")
            if watcher.resyncs:
                watcher.report(f"was told to resync {when}.")
