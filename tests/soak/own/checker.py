"""Runs the readers, and checks that all agree once the faults have healed."""

import math
import random
import threading
import time
import traceback
from collections import Counter

from tests.soak.own.copies import COPIED
from tests.soak.own.readers import Bookkeeper, Copier, Reader
from tests.soak.own.releases import DECLARATIONS

# With the engine's times shortened, healing takes a second or two on an idle machine.
PATIENCE = 60


class Checker:
    def __init__(self, site):
        self.site, self.problems, self.statuses = site, [], Counter()
        # For each hidden text, how many were known before it, and since when it is hidden.
        self.hidden, self.noting = {}, threading.Lock()
        self.copiers = [Copier(self), Copier(self, 0), Copier(self, 1, limit=5)]
        self.bookkeeper, self.newcomer = Bookkeeper(self), None
        self.is_over, self.checks, self.messages = threading.Event(), 0, 0

    def start(self):
        reads = [it.read for it in (*self.copiers, self.bookkeeper)] + [self._read_as_newcomer]
        for read in reads:
            threading.Thread(target=self._repeat, args=[read], daemon=True).start()

    def _repeat(self, read):
        try:
            while not self.is_over.wait(random.uniform(0.02, 0.25)):
                read()
        except Exception:
            self.report(traceback.format_exc())

    def _read_as_newcomer(self):
        """Reads snapshots in small pages, so that faults fall between them."""
        self.newcomer = self.newcomer or Copier(self, random.choice([None, 0, 1, 2]), limit=8)
        if self.newcomer.read():
            self.newcomer = None

    def report(self, problem):
        if not self.is_over.is_set():
            self.site.note("a problem is found")
            self.problems.append(problem)

    def note_hidden(self, text, since):
        with self.noting:
            self.hidden.setdefault(text, (len(self.hidden), since))

    def is_hidden(self, text, horizon, has_seen_it_hidden):
        number, since = self.hidden.get(text, (math.inf, 0))
        # A rollback to code that lacks the column shows what had been withdrawn until its end.
        is_excused = since < min(self.site.installed_until["narrow"], 1e17)
        return (has_seen_it_hidden or number < horizon) and not is_excused

    def is_by_outdated_code(self, data):
        """Another function alone proves nothing: under load, newer code can seem to have gone."""
        if data["edition"] not in self.site.migrated:
            return False
        return data["written"] > self.site.installed_until[DECLARATIONS[data["edition"]]]

    def check(self):
        """Call it with no fault at work, no writer and one release."""
        self.site.note("check")
        deadline = time.monotonic() + PATIENCE
        while (found := self._disagreements()) and not self.problems:
            if time.monotonic() > deadline:
                for problem in found:
                    self.report(problem)
            time.sleep(0.15)
        self.checks += 1
        self.check_receiver()

    def _disagreements(self):
        # Read anew each time, since a killed writer's commit may still have been on its way.
        reader = Reader(self)
        (_, records), (_, steps) = reader.get("records"), reader.get("accounts")
        if not (records and steps):
            return ["The tables cannot be read."]
        found = [it for copier in self.copiers for it in copier.differences(records["shown"])]
        if (held := dict(self.bookkeeper.steps)) != steps:
            found.append(f"{self.bookkeeper} has {held}, not {steps}")
        # verify_feed comes last, since it retries held records and might hide that nobody else did.
        found = found or self._check_snapshots(records["shown"]) or self._verify()
        if not found:
            for text, since in records["hidden"]:
                self.note_hidden(text.rpartition("-")[2], since)
        return found

    def _check_snapshots(self, shown):
        found = []
        for copier in (Copier(self), Copier(self, random.randrange(3))):
            if not any(copier.read() for _ in range(10)):
                return ["A fresh snapshot does not end."]
            found += [f"In a fresh snapshot: {it}" for it in copier.differences(shown)]
        return found

    def _verify(self):
        if failure := self.site.running[0].run("manage", "verify_feed"):
            return [f"verify_feed says: {failure.partition('Traceback')[0] or failure}"]
        return []

    def check_receiver(self):
        receiver = self.site.receiver
        while receiver.attempts:
            message = receiver.attempts.pop()
            self.messages += 1
            if COPIED.encode() in message["body"] or message["type"] == "feed.resync":
                self.report(f"The receiver got {message['body']}")
        receiver.taken.clear()

    def conclude(self):
        """The real database's webhook must still be sending, or the copy's silence says nothing."""
        run, receiver = self.site.database.run, self.site.receiver
        run("INSERT INTO shop_article (id, customer, text) VALUES (101, 0, 'the last word')")
        deadline = time.monotonic() + PATIENCE
        while not any(b"the last word" in it["body"] for it in list(receiver.attempts)):
            if time.monotonic() > deadline:
                self.report("The webhook has stopped sending.")
                break
            time.sleep(0.05)
        self.check_receiver()
        for (reason,) in run("SELECT reason FROM changes_epoch WHERE feed != 'ledger'")[1:]:
            self.report(f"The snapshot feed started an epoch: {reason}")
