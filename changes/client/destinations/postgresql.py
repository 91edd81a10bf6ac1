"""A copy in a PostgreSQL table. Its rows and its checkpoint commit together.

A rebuild appends to a second table, and then writes the differences to the first in one
transaction. So the table is never replaced, and users' indexes, views and grants stay.
"""

import hashlib
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple
from urllib.parse import unquote

import psycopg
from psycopg import errors, sql
from psycopg.conninfo import conninfo_to_dict

from changes.client import exact_json
from changes.client.connections import CLIENT_DEFAULTS, SERVER_KEEPALIVES, Pool
from changes.client.destinations import name_of
from changes.client.destinations.base import Checkpoint, Destination
from changes.client.errors import ClientError, Conflict, Refused, Unavailable
from changes.client.records import Key, Record

# With the suffix "__rebuild", a table's name must fit in 63 bytes.
LONGEST_TABLE = 54
# The search for refused records stops after finding this many.
MOST_REASONS = 100
# How many connections a process opens to one database, however many copies it keeps there.
MOST_CONNECTIONS = 5
LOCK_SECONDS = 30
# A worker that is frozen in a transaction must not hold up the others for ever. A statement that
# ends a rebuild takes as long as the copy is large, whatever limit the role has.
LIMITS = f"""SET LOCAL lock_timeout = '{LOCK_SECONDS}s'; {SERVER_KEEPALIVES};
    SET LOCAL statement_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = '60s'"""
WRITING = f"SET TRANSACTION ISOLATION LEVEL READ COMMITTED; {LIMITS}"
READING = f"SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY; {LIMITS}"
# The caller may take any time over the records.
LISTING = f"{READING}; SET LOCAL idle_in_transaction_session_timeout = 0"
# Ends the sessions that have a copy's advisory lock, and have waited this long for their client.
LOST_SECONDS = 5
END_LOST_WORKERS = """
    SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE (locktype, objsubid, objid) = ('advisory', 1, hashtext(%s)::oid) AND granted
        AND (datname, usename) = (current_database(), session_user) AND wait_event_type = 'Client'
        AND state_change < clock_timestamp() - make_interval(secs => %s)"""
OF_A_RECORD = (
    errors.DataError,
    errors.IntegrityError,
    errors.ProgramLimitExceeded,
    errors.RaiseException,
)

TABLES = {
    "records": "type text NOT NULL, id text NOT NULL, data jsonb NOT NULL, PRIMARY KEY (type, id)",
    # `rebuild` has no index, for speed. A record's last row counts, and null data is a deletion.
    "rebuild": 'type text COLLATE "C", id text COLLATE "C", data jsonb, serial bigint',
    "mirror": "is_only bool PRIMARY KEY DEFAULT true, checkpoint text, sample text, digest text",
}
REBUILT = """SELECT type COLLATE "default", id COLLATE "default", data FROM (
    SELECT DISTINCT ON (type, id) * FROM {rebuild} ORDER BY type, id, serial DESC
) AS latest WHERE data IS NOT NULL"""
GIVEN = """SELECT it->>0 AS type, it->>1 AS id, it->2 AS data
    FROM jsonb_array_elements(%s::jsonb) AS it"""
INSERT = "INSERT INTO {records} AS old (type, id, data) SELECT * FROM (%s) AS new"
UPSERT = f"""{INSERT} ON CONFLICT (type, id) DO UPDATE SET data = excluded.data
    WHERE old.data IS DISTINCT FROM excluded.data"""
DELETE = "DELETE FROM {records} AS old WHERE %s (SELECT FROM (%s) AS new WHERE %s)"
SAME_KEY = "(new.type, new.id) = (old.type, old.id)"

# By connection settings.
_pools: dict[str, Pool] = {}


class Stored(NamedTuple):
    checkpoint: Checkpoint
    # The record that was changed last. It differs in any earlier state, so it reveals a restore.
    changed: Key | None


class PostgreSQL(Destination):
    allows_threads = True

    def __init__(self, url: str) -> None:
        self.name = name_of(url)
        address, _, query = url.partition("://")[2].partition("?")
        pairs = list(filter(None, query.split("&")))
        tables = [unquote(it[6:]) for it in pairs if it.startswith("table=")] or ["records"]
        *schema, table = parts = tables[0].split(".")
        if tables[1:] or schema[1:] or not all(parts) or "\0" in tables[0]:
            raise ClientError(f"In {self}, give one table, as NAME or SCHEMA.NAME.")
        if len(table.encode()) > LONGEST_TABLE or "%" in tables[0]:
            raise ClientError(f"A table's name may have {LONGEST_TABLE} bytes, and no % sign.")
        self.tables = {
            role: sql.Identifier(*schema, table if role == "records" else f"{table}__{role}")
            for role in TABLES
        }
        rest = "&".join(it for it in pairs if not it.startswith("table="))
        try:
            self._options = CLIENT_DEFAULTS | conninfo_to_dict(f"postgresql://{address}?{rest}")
        except (psycopg.Error, ValueError):
            # Hide libpq's message, which quotes the URL.
            raise ClientError(f"{self} has a bad parameter, or a stray % or space.") from None
        self._connection: psycopg.Connection[Any] | None = None
        key = repr(sorted(self._options.items()))
        self._pool = _pools.get(key) or _pools.setdefault(key, Pool(lambda: MOST_CONNECTIONS))

    def __str__(self) -> str:
        return self.name

    def load(self) -> Checkpoint | None:
        # Read again if the copy looks changed: a snapshot does not hide another worker's TRUNCATE.
        for _ in range(2):
            with self._transaction(READING):
                stored = self._stored(lock=False)
            if not stored or stored.checkpoint.is_intact:
                break
        return stored and stored.checkpoint

    def apply(self, records: Sequence[Record], checkpoint: Checkpoint) -> None:
        # No row has a NUL in its key, so there is none to delete.
        records = [it for it in records if not (it.is_deleted and "\0" in it.type + it.id)]
        with self._transaction(WRITING):
            changed = self._lock_for(checkpoint).changed
            try:
                with self._db.transaction():
                    changed = self._write(records, checkpoint) or changed
            except OF_A_RECORD:
                in_order = sorted(records, key=lambda it: not it.is_deleted)
                changed = self._one_by_one(in_order, lambda it: self._write(it, checkpoint))
            self._store(checkpoint, changed)

    def begin_rebuild(self, checkpoint: Checkpoint) -> None:
        with self._transaction(WRITING):
            for role, columns in TABLES.items():
                if not self._exists(role):
                    self._run(f"CREATE TABLE {{{role}}} ({columns})")
            self._check_columns()
            self._run("SELECT FROM {mirror} FOR UPDATE")
            self._run("TRUNCATE {rebuild}")
            self._store(checkpoint, None)

    def finish_rebuild(self, checkpoint: Checkpoint) -> None:
        with self._transaction(WRITING):
            self._lock_for(checkpoint)
            is_empty = not self._run("SELECT FROM {records} LIMIT 1").rowcount
            deleted = None
            if not is_empty:
                self._run("ANALYZE {rebuild} (type, id)")
                deleted = self._change(DELETE % ("NOT EXISTS", REBUILT, SAME_KEY))
            try:
                with self._db.transaction():
                    changed = self._change((INSERT if is_empty else UPSERT) % REBUILT)
            except OF_A_RECORD:
                changed = self._one_by_one(self._read(REBUILT), self._put)
            self._run("TRUNCATE {rebuild}")
            self._store(checkpoint, changed or deleted)

    def records(self) -> Iterator[Record]:
        with self._transaction(LISTING):
            if query := self._listing():
                yield from self._read(query)

    def find(self, type: str, field: str, values: Collection[str]) -> list[str]:
        with self._transaction(READING):
            if not (listing := self._listing()):
                return []
            query = f"SELECT id FROM ({listing}) AS it WHERE type = %s AND data->>%s = ANY(%s)"
            return [id for (id,) in self._run(query, [type, field, list(values)])]

    def close(self) -> None:
        self._pool.close_idle()

    @property
    def _db(self) -> psycopg.Connection[Any]:
        assert self._connection
        return self._connection

    def _connect(self, own: dict[str, Any]) -> psycopg.Connection[Any]:
        options: dict[str, Any] = self._options | own | {"client_encoding": "UTF8"}
        # Turn prepared statements off, so that the connection also works through PgBouncer.
        return psycopg.connect(autocommit=True, prepare_threshold=None, **options)

    @contextmanager
    def _transaction(self, settings: str) -> Iterator[None]:
        self._connection = None
        try:
            self._connection = self._pool.take(self, self._connect)
            with self._db.transaction():
                self._run(settings)
                if settings == WRITING:
                    self._take_over()
                elif settings == READING:
                    # Only so that a writer can find this session, should it be lost.
                    self._try_lock("pg_try_advisory_xact_lock_shared")
                yield
        except TimeoutError as error:
            raise Unavailable(f"Cannot use {self}: {error}") from None
        except psycopg.Error as error:
            if self._connection:
                self._connection.close()
            # A standby refuses writes until a failover is complete.
            outages = psycopg.OperationalError, errors.ReadOnlySqlTransaction
            is_outage = isinstance(error, (*outages, errors.IdleInTransactionSessionTimeout))
            kind = Unavailable if is_outage else ClientError
            raise kind(f"Cannot use {self}: {_cause(error)}") from None
        finally:
            self._pool.give_back(self)

    def _take_over(self) -> None:
        """Wait until no other worker is in a transaction on this copy. A lost one's is ended."""
        deadline = time.monotonic() + LOCK_SECONDS
        while not self._try_lock("pg_try_advisory_xact_lock"):
            if time.monotonic() > deadline:
                raise Unavailable(f"Another worker keeps {self} locked.")
            self._run("SELECT pg_stat_clear_snapshot()")
            self._run(END_LOST_WORKERS, [self._text("mirror"), LOST_SECONDS])
            with suppress(errors.LockNotAvailable), self._db.transaction():
                self._run("SET LOCAL lock_timeout = '1s'")
                self._run("SELECT pg_advisory_xact_lock(hashtext(%s))", [self._text("mirror")])
                self._run(LIMITS)

    def _try_lock(self, function: str) -> bool:
        query = f"SELECT WHERE {function}(hashtext(%s))"
        return bool(self._run(query, [self._text("mirror")]).rowcount)

    def _run(self, query: str, params: Sequence[Any] | None = None) -> psycopg.Cursor[Any]:
        return self._db.execute(self._sql(query), params)

    def _sql(self, query: str) -> sql.Composed:
        return sql.SQL(query).format(**self.tables)

    def _text(self, role: str) -> str:
        return self.tables[role].as_string(self._db)

    def _exists(self, *roles: str) -> bool:
        query = "SELECT FROM unnest(%s::text[]) AS name WHERE to_regclass(name) IS NULL"
        return not self._run(query, [list(map(self._text, roles))]).rowcount

    def _check_columns(self) -> None:
        columns = self._run(
            "SELECT attname, atttypid::regtype::text FROM pg_attribute"
            " WHERE attrelid = %s::regclass",
            [self._text("records")],
        )
        if not {("type", "text"), ("id", "text"), ("data", "jsonb")} <= set(columns):
            raise ClientError(
                f"The table of {self} lacks the columns (type text, id text, data jsonb), so it"
                " may be another program's. Name a new one with ?table=NAME."
            )

    def _stored(self, lock: bool) -> Stored | None:
        if not self._exists("mirror"):
            return None
        query = f"SELECT checkpoint, sample, digest FROM {{mirror}} {'FOR UPDATE' * lock}"
        if not (row := self._run(query).fetchone()):
            return None
        checkpoint, (first, changed) = Checkpoint.from_json(row[0]), exact_json.loads(row[1])
        is_whole = self._exists("records", "rebuild")
        is_intact = is_whole and self._digest(checkpoint, [first, changed], lock) == row[2]
        return Stored(replace(checkpoint, is_intact=is_intact), changed)

    def _lock_for(self, checkpoint: Checkpoint) -> Stored:
        if not (stored := self._stored(lock=True)):
            raise Conflict("The copy has been dropped.")
        checkpoint.must_follow(stored.checkpoint)
        return stored

    def _store(self, checkpoint: Checkpoint, changed: Key | None) -> None:
        first = self._run("SELECT type, id FROM {records} ORDER BY type, id LIMIT 1").fetchone()
        sample = [first, changed]
        self._run(
            """INSERT INTO {mirror} VALUES (true, %s, %s, %s) ON CONFLICT (is_only) DO UPDATE
            SET checkpoint = excluded.checkpoint, sample = excluded.sample, digest = excluded.digest
            """,
            [checkpoint.to_json(), _json(sample), self._digest(checkpoint, sample, lock=False)],
        )

    def _digest(self, checkpoint: Checkpoint, sample: list[Key | None], lock: bool) -> str:
        """A digest of a few facts that emptying, dropping or restoring the table would change.

        With `lock`, a DELETE of every row cannot commit between this call and the next `_store`.
        """
        role = "rebuild" if checkpoint.is_rebuilding else "records"
        # TRUNCATE gives a table a new file.
        query = f"SELECT pg_relation_filenode(%s::regclass), EXISTS (SELECT FROM {{{role}}})"
        facts = self._run(query, [self._text(role)]).fetchall()
        query = (
            f"SELECT data::text FROM {{records}} WHERE (type, id) = (%s, %s) {'FOR SHARE' * lock}"
        )
        for key in () if checkpoint.is_rebuilding else filter(None, sample):
            facts.append(self._run(query, key).fetchone())
        return hashlib.sha256(exact_json.dumps(facts)).hexdigest()

    def _write(self, records: Sequence[Record], checkpoint: Checkpoint) -> Key | None:
        if not checkpoint.is_rebuilding:
            return self._put(records)
        with self._db.cursor().copy(self._sql("COPY {rebuild} FROM STDIN")) as copy:
            for it in records:
                data = None if it.is_deleted else it.json
                copy.write_row((it.type, it.id, data, checkpoint.serial))
        return None

    def _put(self, records: Sequence[Record]) -> Key | None:
        changed = None
        # Deletions first, since one may free a value that a user's unique index needs.
        if keys := [it.key for it in records if it.is_deleted]:
            changed = self._change(DELETE % ("EXISTS", GIVEN, SAME_KEY), [_json(keys)])
        if rows := [it[:3] for it in records if not it.is_deleted]:
            changed = self._change(UPSERT % GIVEN, [_json(rows)]) or changed
        return changed

    def _change(self, statement: str, params: Sequence[Any] | None = None) -> Key | None:
        """Run a statement, and return the key of one record that it changed."""
        query = f"WITH changed AS ({statement} RETURNING type, id) SELECT * FROM changed LIMIT 1"
        return self._run(query, params).fetchone()

    def _one_by_one(
        self, records: Iterable[Record], write: Callable[[Sequence[Record]], Key | None]
    ) -> Key | None:
        """Write the records singly, to learn which of them the database refuses."""
        reasons, changed = dict[Key, str](), None
        for record in records:
            try:
                with self._db.transaction():
                    changed = write([record]) or changed
            except OF_A_RECORD as error:
                reasons[record.key] = _cause(error)
                if len(reasons) >= MOST_REASONS:
                    break
        if reasons:
            raise Refused(reasons)
        return changed

    def _listing(self) -> str | None:
        stored = self._stored(lock=False)
        if stored and stored.checkpoint.is_rebuilding:
            return REBUILT if self._exists("rebuild") else None
        return "SELECT type, id, data FROM {records}" if self._exists("records") else None

    def _read(self, query: str) -> Iterator[Record]:
        with self._db.cursor("records") as rows:
            rows.itersize = 1000
            rows.execute(self._sql(f"SELECT type, id, data::text FROM ({query}) AS it"))
            for type, id, data in rows:
                yield Record(type, id, data and exact_json.loads(data))


def _json(value: Any) -> str:
    return exact_json.dumps(value).decode()


def _cause(error: psycopg.Error) -> str:
    """An error's message without its detail, which may quote a record's data."""
    if isinstance(error, errors.UntranslatableCharacter) and "\\u0000" in str(error):
        return "PostgreSQL cannot store a NUL character"
    return " ".join((error.diag.message_primary or str(error)).split())
