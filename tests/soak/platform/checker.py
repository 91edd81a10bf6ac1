"""What must hold once the faults have ended."""

import time

import psycopg

from tests.soak.platform.hosts import CONNECTIONS
from tests.soak.platform.site import connect, query
from tests.support.waiting import eventually, in_thread

SECONDS = 60
COPY = "SELECT id::int, (data->>'total')::int FROM orders ORDER BY 1"


class Checker:
    def __init__(self, site):
        self.site, self.checks, self.losses, self.slowest = site, 0, 0, 0
        self.most_connections = 0
        # The function must get a `feed.resync` other than these. None if it is owed none.
        self.resyncs_before_loss = None

    def received(self):
        """The ids of the function's events, and of its orders to resync."""
        lines = [line.split() for line in self.site.received.read_text().splitlines()]
        resyncs = {line[-1] for line in lines if line[0] == "feed.resync"}
        return {line[-1] for line in lines} - resyncs, resyncs

    def stored(self):
        return {uid for (uid,) in query(self.site.url, "SELECT uid FROM changes_event")}

    def before_restore(self):
        events, resyncs = self.received()
        return events & self.stored(), resyncs

    def after_restore(self, events, resyncs):
        if events - self.stored():
            self.losses += 1
            self.resyncs_before_loss = resyncs

    def count_connections(self):
        counts = [host.connections() for host in self.site.hosts]
        self.most_connections = max(self.most_connections, *counts)
        assert self.most_connections <= CONNECTIONS, f"An upkeep has {max(counts)} connections."

    def check(self):
        began = time.monotonic()
        with self.site.writing:
            # Fails after 20 s if a lost worker still has a row locked.
            writing = in_thread(self._write_each_report)
            eventually(lambda: self.site.supervise() or writing.done(), SECONDS)
            writing.result()
            query(self.site.url, "UPDATE shop_order SET total = total + 1 WHERE id % 9 = 0")
            while problem := self._problem():
                assert time.monotonic() < began + SECONDS, problem
                time.sleep(0.1)
        self.checks, self.resyncs_before_loss = self.checks + 1, None
        self.slowest = max(self.slowest, time.monotonic() - began)

    def _write_each_report(self):
        # One at a time, or this could deadlock with the function.
        with connect(self.site.url) as db:
            for id in db.execute("SELECT id FROM shop_report").fetchall():
                db.execute("UPDATE shop_report SET total = total WHERE id = %s", id)

    def _problem(self):
        self.count_connections()
        self.site.supervise()
        orders = query(self.site.url, "SELECT id, total FROM shop_order ORDER BY 1")
        if orders != query(self.site.url, "SELECT id, total FROM shop_report ORDER BY 1"):
            return "The function's copy differs from the table."
        try:
            if orders != query(self.site.destination.url, COPY):
                return "The mirror differs from the table."
        except psycopg.errors.UndefinedTable:
            return "The mirror has no table."
        if self.resyncs_before_loss is not None and self.received()[1] <= self.resyncs_before_loss:
            return "The function had events that a restore lost, and got no feed.resync."
        return None
