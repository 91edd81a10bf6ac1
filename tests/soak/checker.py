"""Compares what clients were told with what the database has held."""

import sqlite3
from bisect import bisect_left
from contextlib import closing

from notes.feeds import feed
from notes.topics import topic_key
from tests.soak.clients import identity
from tests.support.mirrors import board, rows
from tests.support.waiting import eventually

EVENTS = (
    "SELECT position, type, record_id, scope_keys FROM changes_event"
    " WHERE feed = 'notes' AND audience = 'public' ORDER BY position"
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
        if rows(clients.mirror.file) != board(site.nodes[0]):
            self.problems.append("The mirror differs from the board")
        self.check_receiver(clients.receiver, final)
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

    def check_receiver(self, receiver, final):
        """While the cursors chain and no resync comes, it gets a stretch of one history."""
        level = (
            "SELECT 1 FROM changes_webhook JOIN changes_head USING (feed, position) WHERE owed = ''"
        )
        eventually(lambda: self.clients.site.sql(level), 120)
        runs, cursor, breaks = [[]], None, 0
        for message in receiver.messages():
            is_break = cursor not in (None, message["previous_cursor"])
            if message["type"] == "feed.resync":
                runs.append([])
            else:
                runs += [[]] * is_break
                runs[-1].append(identity(message["data"]))
                breaks += is_break
            cursor = message["cursor"]
        histories = [it.seen_by(None) for it in (final, *self.abandoned)]
        if bad := sum(not any(_is_stretch(run, it) for it in histories) for run in runs):
            self.problems.append(f"The receiver skipped events in {bad} runs")
        if runs[-1] and runs[-1][-1] != histories[0][-1]:
            self.problems.append("The receiver did not end with the feed's last event")
        # Only a restore that no host could see may break the chain without a resync.
        if breaks > len(self.abandoned):
            self.problems.append(f"The receiver's cursors broke {breaks} times")


def _is_stretch(run, events):
    start = bisect_left(events, run[0]) if run else 0
    return events[start : start + len(run)] == run
