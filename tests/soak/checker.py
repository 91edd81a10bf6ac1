"""Compares what clients were told with what the database has held."""

import sqlite3
from contextlib import closing

from notes.feeds import feed
from notes.topics import topic_key

EVENTS = (
    "SELECT position, type, record_id, scope_keys FROM changes_event"
    " WHERE feed = 'notes' ORDER BY position"
)
RECORDS = (
    "SELECT 'note', uid FROM notes_note UNION ALL SELECT 'report', uid FROM notes_report"
    " UNION ALL SELECT 'withdrawal', uid FROM notes_note WHERE is_withdrawn"
)


class History:
    """The events and records of a database at one moment."""

    def __init__(self, sql):
        self.events, self.records = sql(EVENTS), set(map(tuple, sql(RECORDS)))

    @classmethod
    def of_file(cls, path):
        with closing(sqlite3.connect(path)) as file:
            return cls(lambda query: file.execute(query).fetchall())

    def seen_by(self, topic):
        key = feed.scope_key("topic", topic_key(topic)) if topic else ""
        return [tuple(event[:3]) for event in self.events if key in event[3]]


class Checker:
    def __init__(self, clients):
        self.clients, self.problems = clients, []
        self.abandoned = []
        # Records that a restore was bound to lose, and withdrawals that no host could remember.
        self.rolled_back, self.forgotten = set(), set()

    def restored(self, old, new, *, with_data_folder=False):
        self.abandoned.append(old)
        self.rolled_back |= old.records - new.records
        if with_data_folder:
            self.forgotten |= old.records - new.records

    def look_for_leaks(self):
        """Every acknowledged withdrawal still holds, if its note is there at all."""
        withdrawn = {
            record for record in set(self.clients.acknowledged) if record[0] == "withdrawal"
        }
        whole = self.clients.site.sql("SELECT uid FROM notes_note WHERE body != ''")
        if leaked := {id for _, id in withdrawn - self.forgotten} & {uid for (uid,) in whole}:
            self.problems.append(f"{len(leaked)} withdrawn notes have their text, as {min(leaked)}")

    def conclude(self):
        clients, site = self.clients, self.clients.site
        final = History(site.sql)
        self.look_for_leaks()
        if lost := clients.acknowledged - final.records - self.rolled_back:
            self.problems.append(f"{len(lost)} acknowledged writes are lost, as {min(lost)}")
        if sorted(event[1:] for event in final.seen_by(None)) != sorted(final.records):
            self.problems.append("The events are not one for each record")
        for reader in clients.readers:
            self.check_reader(reader, final)
        if missed := final.records - clients.follower.events():
            self.problems.append(f"The follower missed {len(missed)} events, as {min(missed)}")
        if (verdict := site.nodes[0].run("verify_feed", check=False)).returncode:
            self.problems.append(f"verify_feed: {verdict.stdout[:500]}{verdict.stderr[-500:]}")
        for status in (500, "ReadTimeout"):
            if count := clients.statuses[status]:
                self.problems.append(f"{count} requests ended in {status}")
        return final

    def check_reader(self, reader, final):
        """Between two 410s, a reader has seen the start of some history, with nothing left out."""
        histories = [it.seen_by(reader.params.get("topic")) for it in (final, *self.abandoned)]
        if reader.runs[-1] != histories[0] or not reader.is_done:
            self.problems.append(f"The reader {reader.params} did not end with the feed's events")
        if bad := sum(
            all(run != events[: len(run)] for events in histories) for run in reader.runs
        ):
            self.problems.append(f"The reader {reader.params} skipped events in {bad} runs")
