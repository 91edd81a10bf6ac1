"""A copy in a SQLite file. Its rows and its checkpoint commit together."""

import logging
import os
import sqlite3
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from changes.client import exact_json
from changes.client.destinations.base import Checkpoint, Destination
from changes.client.errors import ClientError, Refused, Unavailable
from changes.client.records import Record

logger = logging.getLogger(__name__)

APPLICATION_ID, FORMAT = int.from_bytes(b"FDSM"), 2
VACUUM_SECONDS = 60
BUSY_SECONDS = 10
ROWS_PER_READ = 1000
OUTAGES = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_BUSY)

COLUMNS = "(type TEXT NOT NULL, id TEXT NOT NULL, data TEXT NOT NULL, PRIMARY KEY (type, id))"
REBUILD = f"CREATE TABLE rebuild {COLUMNS}"
RECORDS = (
    f"CREATE TABLE IF NOT EXISTS records {COLUMNS}",
    "CREATE TRIGGER IF NOT EXISTS traces AFTER DELETE ON records"
    " BEGIN UPDATE mirror SET has_traces = 1; END",
)
HAS_RECORDS = """CASE WHEN is_rebuilding THEN EXISTS (SELECT * FROM rebuild)
    ELSE EXISTS (SELECT * FROM records) END"""
FORMAT_1 = (
    *RECORDS,
    "CREATE TABLE unconfirmed (type TEXT, id TEXT)",
    "CREATE TABLE mirror (url TEXT, cursor_param TEXT, cursor TEXT, has_traces INTEGER)",
    "INSERT INTO mirror VALUES ('', '', '', 0)",
    f"PRAGMA application_id = {APPLICATION_ID}",
)
FORMAT_2 = (
    REBUILD,
    "ALTER TABLE mirror ADD build TEXT DEFAULT ''",
    *(
        f"ALTER TABLE mirror ADD {it} INTEGER DEFAULT 0"
        for it in ("serial", "is_rebuilding", "has_records")
    ),
    # Format 1 rebuilt in place, and listed the records that the feed had not yet shown again.
    "UPDATE mirror SET is_rebuilding = cursor = '' OR EXISTS (SELECT * FROM unconfirmed)",
    "INSERT INTO rebuild SELECT type, id, data FROM records"
    " WHERE (SELECT is_rebuilding FROM mirror) AND (type, id) NOT IN (SELECT * FROM unconfirmed)",
    f"UPDATE mirror SET has_records = {HAS_RECORDS}",
    "DROP TABLE unconfirmed",
    "PRAGMA user_version = 2",
)
UPSERT = "ON CONFLICT (type, id) DO UPDATE SET data = excluded.data WHERE data != excluded.data"


class SQLite(Destination):
    allows_threads = True

    def __init__(self, path: Path) -> None:
        self.path, self.vacuum_at = path, 0.0
        self._open: tuple[sqlite3.Connection, os.stat_result] | None = None

    def __str__(self) -> str:
        return str(self.path)

    def load(self) -> Checkpoint | None:
        if not self.path.exists():
            return None
        with self._connected() as file:
            return self._stored(file)

    def apply(self, records: Sequence[Record], checkpoint: Checkpoint) -> None:
        table = _table(checkpoint)
        with self._connected() as file, self._writing(file):
            checkpoint.must_follow(self._stored(file))
            delete = f"DELETE FROM {table} WHERE type = ? AND id = ?"
            put = f"INSERT INTO {table} (type, id, data) VALUES (?, ?, ?) {UPSERT}"
            reasons = {}
            for record in records:
                try:
                    if record.is_deleted or record.is_redacted:
                        file.execute(delete, record.key)
                    if not record.is_deleted:
                        file.execute(put, (record.type, record.id, record.json))
                except (sqlite3.IntegrityError, sqlite3.DataError) as error:
                    reasons[record.key] = str(error)
                    # A user's trigger may have rolled the transaction back.
                    if not file.in_transaction:
                        break
            if reasons:
                raise Refused(reasons)
            _store(file, checkpoint)

    def begin_rebuild(self, checkpoint: Checkpoint) -> None:
        with self._connected() as file, self._writing(file):
            file.execute("DROP TABLE IF EXISTS rebuild")
            for statement in (*RECORDS, REBUILD):
                file.execute(statement)
            _store(file, checkpoint)

    def finish_rebuild(self, checkpoint: Checkpoint) -> None:
        """Only the rows that differ are written, so users' triggers see ordinary changes."""
        with self._connected() as file, self._writing(file):
            checkpoint.must_follow(self._stored(file))
            file.execute(
                "DELETE FROM records WHERE NOT EXISTS"
                " (SELECT * FROM rebuild WHERE type = records.type AND id = records.id)"
            )
            put = "INSERT INTO records (type, id, data) SELECT * FROM rebuild WHERE"
            try:
                file.execute(f"{put} true {UPSERT}")
            except sqlite3.IntegrityError:
                if not file.in_transaction:
                    raise
                # A user's constraint failed. Write row by row, to learn which row it refuses.
                reasons = {}
                for key in file.execute("SELECT type, id FROM rebuild"):
                    try:
                        file.execute(f"{put} type = ? AND id = ? {UPSERT}", key)
                    except sqlite3.IntegrityError as error:
                        reasons[key] = str(error)
                        if not file.in_transaction:
                            break
                if reasons:
                    raise Refused(reasons) from None
            file.execute("DELETE FROM rebuild")
            file.execute("UPDATE mirror SET has_traces = 1")
            _store(file, checkpoint)

    def records(self) -> Iterator[Record]:
        """Yield every record, in short reads, since an open read blocks the mirror's writes."""
        if not self.path.exists():
            return
        with self._connected() as file:
            table, after, comparison = _table(self._stored(file)), ("", ""), ">="
            while _exists(file, table) and (
                rows := file.execute(
                    f"SELECT type, id, data FROM {table} WHERE (type, id) {comparison} (?, ?)"
                    f" ORDER BY type, id LIMIT {ROWS_PER_READ}",
                    after,
                ).fetchall()
            ):
                yield from (Record(type, id, _parsed(data)) for type, id, data in rows)
                after, comparison = rows[-1][:2], ">"

    def find(self, type: str, field: str, values: Collection[str]) -> list[str]:
        if not (type.isidentifier() and field.isidentifier()):
            return list(super().find(type, field, values))
        with self._connected() as file, self._writing(file):
            table = _table(self._stored(file))
            index, value = f"{table}_{type}_{field}", f"json_extract(data, '$.{field}')"
            of_type = f"WHERE type = '{type}'"
            file.execute(f"CREATE INDEX IF NOT EXISTS {index} ON {table} ({value}) {of_type}")
            query = f"SELECT id FROM {table} INDEXED BY {index} {of_type} AND {value} = ?"
            return [id for it in values for (id,) in file.execute(query, [it])]

    def tidy(self) -> None:
        """VACUUM after deletions: secure_delete misses the old copy of a row that has moved."""
        with self._connected() as file:
            [(has_traces, serial)] = file.execute("SELECT has_traces, serial FROM mirror")
            if has_traces and (started := time.monotonic()) >= self.vacuum_at:
                self._retry_while_busy(file, "VACUUM")
                done = f"UPDATE mirror SET has_traces = 0 WHERE serial = {serial:d}"
                self._retry_while_busy(file, done)
                self.vacuum_at = started + max(VACUUM_SECONDS, 100 * (time.monotonic() - started))

    def close(self) -> None:
        if self._open:
            self._open[0].close()
        self._open, self.vacuum_at = None, 0.0

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        try:
            if not self.path.exists():
                # Make the file private, since the feed may be.
                self.path.touch(mode=0o600)
            # The file may have been deleted, or another put in its place.
            if not (self._open and os.path.samestat(self._open[1], self.path.stat())):
                self.close()
                status = self.path.stat()
                file = sqlite3.connect(
                    self.path, BUSY_SECONDS, isolation_level=None, check_same_thread=False
                )
                self._open = file, status
                file.execute("PRAGMA secure_delete = ON")
            self._upgrade(self._open[0])
            yield self._open[0]
        except OSError as error:
            raise ClientError(f"Cannot use {self}: {error.strerror}.") from None
        except sqlite3.DatabaseError as error:
            self.close()
            code = getattr(error, "sqlite_errorcode", 0)
            is_outage = code & 0xFF in OUTAGES or code == sqlite3.SQLITE_READONLY_DBMOVED
            kind = Unavailable if is_outage else ClientError
            raise kind(f"Cannot use {self}: {error}.") from None

    def _upgrade(self, file: sqlite3.Connection) -> None:
        if self._format(file) < FORMAT:
            with self._writing(file):
                for step in (FORMAT_1, FORMAT_2)[self._format(file) :]:
                    for statement in step:
                        file.execute(statement)
        # A write-ahead log would keep text that has been deleted.
        file.execute("PRAGMA journal_mode = DELETE")

    def _format(self, file: sqlite3.Connection) -> int:
        [(owner, format, tables)] = file.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        )
        if owner != APPLICATION_ID and (owner or tables):
            raise ClientError(f"{self} is another program's database. Use a new file.")
        if owner and format > FORMAT:
            raise ClientError(f"{self} was written by a later release.")
        return int(format) if owner else 0

    def _stored(self, file: sqlite3.Connection) -> Checkpoint | None:
        is_whole = _exists(file, "records") and _exists(file, "rebuild")
        is_intact = f"NOT has_records OR {HAS_RECORDS}"
        row = file.execute(
            "SELECT url, cursor_param, cursor, build, serial, is_rebuilding,"
            f" {is_intact if is_whole else 0} FROM mirror"
        ).fetchone()
        if not (row and row[1]):
            return None
        source, param, cursor, build, serial, *flags = row
        return Checkpoint(source, param, cursor, build, serial, *map(bool, flags))

    @contextmanager
    def _writing(self, file: sqlite3.Connection) -> Iterator[None]:
        self._retry_while_busy(file, "BEGIN IMMEDIATE")
        try:
            yield
            self._retry_while_busy(file, "COMMIT")
        finally:
            file.rollback()

    def _retry_while_busy(self, file: sqlite3.Connection, statement: str) -> None:
        while True:
            try:
                file.execute(statement)
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                    raise
                logger.warning("Another program is holding %s; waiting", self)


def _table(checkpoint: Checkpoint | None) -> str:
    return "rebuild" if checkpoint and checkpoint.is_rebuilding else "records"


def _exists(file: sqlite3.Connection, table: str) -> bool:
    return bool(file.execute("SELECT * FROM sqlite_master WHERE name = ?", [table]).fetchall())


def _store(file: sqlite3.Connection, it: Checkpoint) -> None:
    file.execute("INSERT INTO mirror (has_traces) SELECT 1 WHERE NOT EXISTS (SELECT * FROM mirror)")
    file.execute(
        "UPDATE mirror SET url = ?, cursor_param = ?, cursor = ?, build = ?, serial = ?,"
        " is_rebuilding = ?",
        [it.source, it.cursor_param, it.cursor, it.build, it.serial, it.is_rebuilding],
    )
    file.execute(f"UPDATE mirror SET has_records = {HAS_RECORDS}")


def _parsed(data: str | bytes) -> object:
    """Parse stored data. Another program's bad JSON gets a placeholder for a check to report."""
    try:
        return exact_json.loads(data)
    except ValueError:
        return {"not JSON": repr(data)}
