"""Faults that freeze a numbering process or cut it off, and check that the feeds go on."""

import itertools
import time
from collections import Counter
from contextlib import closing, suppress
from typing import NamedTuple

from tests.soak.own.checker import PATIENCE
from tests.soak.own.databases import Locked
from tests.soak.own.readers import Watcher
from tests.soak.own.victim import Victim

# The longest that a halted process may delay a feed. The promise is 15 s, which comes to 3 s with
# the shortened times. The rest is for a busy machine and for other faults.
LONGEST_DELAY = 20
# By feed, the table and the column that these faults add to. No other fault loses such a write.
COUNTERS = {"shop": ("shop_item", "amount"), "ledger": ("shop_meter", "step")}
PROBED_ID = 100
# Half of it is more than PostgreSQL or PgBouncer reads at once.
LARGE_CALL = "WITH appended .{17000}"


class Place(NamedTuple):
    # Matches `thread: statement`.
    pattern: str
    # The trap lets up to so many matches pass.
    most_skipped: int
    # Whether all that a thread runs after its first match counts as a match.
    follows: bool = False


PLACES = {
    "anywhere": Place("", 150),
    "batch": Place('.*UPDATE "changes_claim"', 25, follows=True),
    "write": Place(r".*UPDATE changes_head SET revision", 6, follows=True),
    "call": Place(f"(?!appending).*: {LARGE_CALL}", 2),
    "second call": Place(f"appending.*: {LARGE_CALL}", 2),
    "lock": Place(".*: SELECT revision.*FOR NO KEY UPDATE", 0),
}
# Places and moments, in turn. The first are those that a short run should have.
ON_POSTGRESQL = [
    *(("second call", "during"), ("call", "after"), ("batch", "after"), ("lock", "after")),
    *(("anywhere", "during"), ("call", "during"), ("second call", "after"), ("batch", "during")),
    *(("call", "before"), ("anywhere", "after"), ("second call", "before"), ("batch", "before")),
]
ON_SQLITE = [
    *(("batch", "after"), ("anywhere", "before"), ("write", "after")),
    *(("batch", "before"), ("anywhere", "after")),
]


class Halts:
    def __init__(self, site, checker, deploys, dice):
        self.site, self.checker, self.deploys, self.dice = site, checker, deploys, dice
        is_postgresql = site.database.is_postgresql
        self.menu = [self.freeze] + [self.cut_off] * is_postgresql
        self.plans = itertools.cycle(ON_POSTGRESQL if is_postgresql else ON_SQLITE)
        self.hits, self.delays = Counter(), []

    def __str__(self):
        return (
            f"halts {dict(sorted(self.hits.items()))}, of which {len(self.delays)} were timed and"
            f" delayed a feed by up to {max(self.delays, default=0):.1f} s"
        )

    def freeze(self):
        self._halt(is_frozen=True)

    def cut_off(self):
        self._halt(is_frozen=False)

    def _halt(self, is_frozen):
        dice, (name, moment) = self.dice, next(self.plans)
        job, place = dice.choice(["serve", "upkeep"]), PLACES[name]
        trap = {"pattern": place.pattern, "follows": place.follows, "moment": moment}
        trap["skipped"] = dice.randint(0, place.most_skipped)
        # With one release, the victim has the code that is in charge, or soon will be.
        release = self.deploys.end_roll_out()
        with closing(Victim(self.site, release, job, **trap)) as victim:
            self._lure(victim, name, dice.choice([0, 0.7]))
            if is_frozen:
                victim.freeze()
            what = f"{job} was {'frozen' if is_frozen else 'cut off'} {moment} {victim.statement()}"
            self.site.note(what)
            self.hits[f"{moment} {name}"] += 1
            self._check_progress(what)
            if dice.random() < 0.7:
                # It goes on with what others have done meanwhile.
                self.site.note("it resumes")
                victim.resume()
                time.sleep(0.5)

    def _lure(self, victim, place, seconds_with_rivals):
        """Writes until it has halted. Its rivals would mostly be quicker, so they get a rest."""
        site, began = self.site, time.monotonic()
        try:
            while not victim.has_halted():
                assert time.monotonic() < began + PATIENCE, f"No process came to the {place}."
                if time.monotonic() >= began + seconds_with_rivals:
                    site.rest("server", "upkeep")
                with suppress(Locked):
                    self._write(place)
                time.sleep(0.15)
        finally:
            site.wake("server", "upkeep")

    def _write(self, place):
        run = self.site.database.run
        # All the items are more than one part of a batch, and half of them are less.
        items = _count("shop") + " WHERE id % 2 = 0" * (place == "call")
        run(items, _count("ledger"), seconds=0.3)
        if place == "lock":
            # As after a deploy, the code in charge then locks the head to show that it is running.
            run(f"UPDATE changes_head SET yield_at = {2**62} WHERE yield_at IS NULL", seconds=0.3)

    def _check_progress(self, what):
        began = time.monotonic()
        try:
            self._write_probe("shop")
            for feed in COUNTERS:
                has_moved = self._probe(feed, began + LONGEST_DELAY)
                assert has_moved, f"The feed {feed} stood still for {LONGEST_DELAY} s after {what}"
            self.delays.append(time.monotonic() - began)
        except Locked:
            # On SQLite, nothing can end a frozen process's write transaction.
            assert not self.site.database.is_postgresql, f"A writer has to wait, since {what}"

    def _probe(self, feed, deadline):
        """Whether a new write reaches a reader in time."""
        watcher, column, wanted = Watcher(self.checker, feed), COUNTERS[feed][1], None
        while time.monotonic() < deadline and not self.checker.is_over.is_set():
            self.site.supervise()
            for event in watcher.news():
                is_probed = str(event.get("record", event["data"])["id"]) == str(PROBED_ID)
                if is_probed and wanted and (event["data"] or {}).get(column, 0) >= wanted:
                    return True
            # Another fault may start an epoch, which can swallow the write.
            if watcher.cursor != "now" and (watcher.resyncs or not wanted):
                watcher.resyncs, wanted = 0, self._write_probe(feed)
            time.sleep(0.05)
        return False

    def _write_probe(self, feed):
        """Returns the new value."""
        database, where = self.site.database, f"WHERE id = {PROBED_ID}"
        query = "SELECT {1} FROM {0}".format(*COUNTERS[feed])
        seconds = LONGEST_DELAY if database.is_postgresql else 1
        return database.run(f"{_count(feed)} {where}", f"{query} {where}", seconds=seconds)[0][0]


def _count(feed):
    return "UPDATE {0} SET {1} = {1} + 1".format(*COUNTERS[feed])
