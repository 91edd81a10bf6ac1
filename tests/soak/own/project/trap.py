"""Picks the database statement at which this process is to be frozen or cut off."""

import re
import signal
import threading
from pathlib import Path

import psycopg
from django.db import connection
from django.db.backends.sqlite3.base import SQLiteCursorWrapper


class Trap:
    def __init__(self, pattern, follows, skipped, moment, report):
        """The pattern is matched against `thread: statement`. See `Place` in the soak."""
        self.pattern, self.follows, self.skipped = re.compile(pattern, re.DOTALL), follows, skipped
        self.moment, self.report = moment, Path(report)
        self.followed, self.counting = set(), threading.Lock()

    def set(self):
        """On the driver's cursors, since some of the engine's statements pass Django by."""
        if connection.vendor == "postgresql":
            self._wrap(psycopg.Cursor, "execute", self._mark)
        else:
            self._wrap(SQLiteCursorWrapper, "execute", self._freeze)
            self._wrap(SQLiteCursorWrapper, "executemany", self._freeze)

    def _wrap(self, cursor_class, name, spring):
        usual = getattr(cursor_class, name)

        def execute(cursor, statement, *rest, **options):
            def run(text):
                return usual(cursor, text, *rest, **options)

            return spring(run, statement) if self._is_due(statement) else run(statement)

        setattr(cursor_class, name, execute)

    def _is_due(self, statement):
        thread = threading.current_thread()
        text = f"{thread.name}: {statement}"
        if not (
            isinstance(statement, str) and (thread in self.followed or self.pattern.match(text))
        ):
            return False
        with self.counting:
            self.followed |= {thread} if self.follows else set()
            self.skipped -= 1
            if self.skipped != -1:
                return False
        self.report.write_text(f"{' '.join(text[:200].split())} ({len(statement)} characters)")
        return True

    def _mark(self, run, statement):
        """For the soak's proxy."""
        return run(f"{statement} /* go silent {self.moment} this */")

    def _freeze(self, run, statement):
        if self.moment == "before":
            signal.raise_signal(signal.SIGSTOP)
        try:
            return run(statement)
        finally:
            if self.moment == "after":
                signal.raise_signal(signal.SIGSTOP)
