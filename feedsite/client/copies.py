"""A mirror's file. Its rows and its cursor commit together."""

import json
import logging
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from feedsite.client.errors import ClientError
from feedsite.client.files import alone_with

logger = logging.getLogger(__name__)

APPLICATION_ID, FORMAT = int.from_bytes(b"FDSM"), 1
SWEEP_SECONDS = 60
OF_NOTE = "json_extract(data, '$.note_id')"
TABLES = (
    "CREATE TABLE records (type TEXT NOT NULL, id TEXT NOT NULL, data TEXT NOT NULL,"
    " PRIMARY KEY (type, id))",
    f"CREATE INDEX reports ON records ({OF_NOTE}) WHERE type = 'report'",
    # While the feed is read again, the records that it has not yet shown.
    "CREATE TABLE unconfirmed (type TEXT, id TEXT, PRIMARY KEY (type, id)) WITHOUT ROWID",
    "CREATE TABLE mirror (url TEXT, cursor_param TEXT, cursor TEXT, has_traces INTEGER)",
    "CREATE TRIGGER traces AFTER DELETE ON records BEGIN UPDATE mirror SET has_traces = 1; END",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)


class Copy:
    def __init__(self, file: sqlite3.Connection, path: Path, url: str) -> None:
        self.file, self.path, self.sweep_at = file, path, 0.0
        [(owner, format)] = file.execute("SELECT * FROM pragma_application_id, pragma_user_version")
        if owner != APPLICATION_ID:
            if owner or file.execute("SELECT 1 FROM sqlite_master").fetchone():
                raise ClientError(f"{path} is another program's database. Use a new file.")
            with self.writing():
                for statement in TABLES:
                    file.execute(statement)
                file.execute("INSERT INTO mirror VALUES (?, '', '', 0)", [url])
        elif format > FORMAT:
            raise ClientError(f"{path} was written by a later release.")
        # Both are empty until a first page is stored.
        if not (row := file.execute("SELECT url, cursor_param, cursor FROM mirror").fetchone()):
            raise ClientError(f"{path} is damaged. Delete it to start again.")
        other, self.cursor_param, self.cursor = map(str, row)
        if other != url and self.cursor_param:
            raise ClientError(f"{path} mirrors {other!r}, not {url!r}. Use another file.")
        self.url = url
        # A write-ahead log would keep text that has been deleted.
        file.executescript("PRAGMA journal_mode = DELETE; PRAGMA secure_delete = ON")

    @contextmanager
    def writing(self) -> Iterator[None]:
        self._outwait_readers("BEGIN IMMEDIATE")
        try:
            yield
            self._outwait_readers("COMMIT")
        finally:
            self.file.rollback()

    def _outwait_readers(self, statement: str) -> None:
        while True:
            try:
                self.file.execute(statement)
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                    raise
                logger.warning("Another program is holding %s; waiting", self.path)

    def put(self, type: str, id: str, data: Any) -> None:
        text = json.dumps(data, ensure_ascii=False, separators=(",", ":"))
        self.file.execute(
            "INSERT INTO records VALUES (?, ?, ?) ON CONFLICT (type, id)"
            " DO UPDATE SET data = excluded.data WHERE data != excluded.data",
            [type, id, text],
        )
        self.file.execute("DELETE FROM unconfirmed WHERE type = ? AND id = ?", [type, id])

    def drop(self, type: str, id: str) -> None:
        self.file.execute("DELETE FROM records WHERE type = ? AND id = ?", [type, id])

    def drop_reports_on(self, note_id: str) -> None:
        self.file.execute(
            f"DELETE FROM records INDEXED BY reports WHERE type = 'report' AND {OF_NOTE} = ?",
            [note_id],
        )

    def sweep(self) -> None:
        """Deleting zeroes a row, but not the copy that it left if it ever moved in the file."""
        [(has_traces,)] = self.file.execute("SELECT has_traces FROM mirror")
        if has_traces and (started := time.monotonic()) >= self.sweep_at:
            self._outwait_readers("VACUUM")
            self._outwait_readers("UPDATE mirror SET has_traces = 0")
            self.sweep_at = started + max(SWEEP_SECONDS, 100 * (time.monotonic() - started))

    def doubt_all(self) -> None:
        self.file.execute("INSERT OR IGNORE INTO unconfirmed SELECT type, id FROM records")

    def drop_unconfirmed(self) -> None:
        self.file.execute("DELETE FROM records WHERE (type, id) IN (SELECT * FROM unconfirmed)")
        self.file.execute("DELETE FROM unconfirmed")

    def move(self, cursor_param: str, cursor: str) -> None:
        self.cursor_param, self.cursor = cursor_param, cursor
        values = [self.url, cursor_param, cursor]
        self.file.execute("UPDATE mirror SET url = ?, cursor_param = ?, cursor = ?", values)


@contextmanager
def opened(path: Path, url: str) -> Iterator[Copy]:
    with alone_with(path, "mirror"):
        # The feed may be a private one.
        path.touch(mode=0o600)
        try:
            with closing(sqlite3.connect(path, 10, isolation_level=None)) as file:
                yield Copy(file, path, url)
        except sqlite3.DatabaseError as error:
            raise ClientError(f"Cannot use {path}: {error}.") from None
