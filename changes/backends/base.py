"""What the engine needs from a database. A backend has a module for each protocol here."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypedDict

from django.core.checks import CheckMessage
from django.db import Error

from changes.backends.page_query import Arguments, PageKind
from changes.capture.outbox import Batch, Write
from changes.capture.tables import Capture
from changes.client.connections import Lane
from changes.utils.rows import Columns

Block = AbstractContextManager[Any]
Execute = Callable[..., Any]
Rows = list[tuple[Any, ...]]


class Dialect(Protocol):
    # Microseconds since 1970, and a number that tells concurrent writers apart.
    CLOCK: str
    XACT: str
    # Takes a text expression in its braces.
    BYTES_OF: str
    # Each takes one parameter from `as_json`: as a table with the column `value`, and as an `IN`.
    TEXTS: str
    AMONG: str
    LOCK_ROW: str

    def as_json(self, values: Iterable[str]) -> str: ...

    def column_name(self, name: str) -> str:
        """As the database stores it."""

    def check(self) -> Iterator[CheckMessage]:
        """System checks that need no connection."""


class Connections(Protocol):
    """Keeps a process's background threads within `CHANGES_MAX_CONNECTIONS`."""

    def pooled(self) -> Block:
        """This thread's queries use the pool. Outside this, the other functions do nothing."""

    def borrowing(self, lane: Lane) -> Block:
        """The first query inside takes a connection in that lane, and the end gives it back."""

    def release(self) -> None:
        """Give the connection back until the next query, unless a transaction is open."""

    def revoke(self, thread: threading.Thread) -> None:
        """Take the connection from a thread that hangs. Its transaction is rolled back."""


class Transactions(Protocol):
    """Each `timeout` is how many seconds to wait for a lock before raising OperationalError."""

    # Whether a process can write on one connection while it has a snapshot open on another.
    CAN_OVERLAP: bool

    def short(self, timeout: float) -> Block:
        """A transaction that the database ends, if it can, when the process freezes."""

    def short_snapshot(self, timeout: float, idle_seconds: float) -> Block:
        """Like `short`, but reads see one moment and delay no writer.

        A query that would leave out rows which the role may not see fails instead.
        """

    def snapshot(self) -> Block:
        """Every table as of one moment, for as long as it takes."""

    def undurable(self, timeout: float) -> Block:
        """For single statements on claims, which a crash may lose."""

    def unserialized(self) -> Block:
        """For a lone statement on the outbox. Under SERIALIZABLE it could make writers fail."""

    def late_locking(self, name: str, holder: str | None) -> Block:
        """A transaction that delays nobody before its first write, however long it lasts.

        If `holder` loses that subscription's lease, the transaction either fails to begin or is
        found by the next holder's `end_late_locking`. One with no `holder` is left alone.
        """

    def end_late_locking(self, name: str) -> None:
        """Roll back any other connection's `late_locking` transaction of that name, if it can."""

    def expect_commit(self) -> None:
        """Ends a `late_locking` transaction if its process freezes from now on."""

    def limit_idleness(self) -> None:
        """The same for a transaction that the caller has begun, unless it has a limit already."""

    def expect_bulk_work(self) -> None: ...

    def is_contention(self, error: Exception) -> bool:
        """Whether another transaction had locked or changed the rows."""

    def is_denial(self, error: Exception) -> bool:
        """Whether the database's role may not see all the rows."""

    def untracked(self, database: Any) -> Block:
        """The triggers ignore the statements inside."""

    def with_context(self, cursor: Any, text: str, execute: Execute, sql: str, params: Any) -> Any:
        """Call a Django cursor's `_execute` or `_executemany`, so that triggers see the context."""

    def prepare_for_context(self, database: Any) -> bool:
        """Called before each statement. Returns whether an earlier one's context would apply."""

    def cancel_query(self, driver: Any) -> None:
        """From another thread than the one that runs the query."""

    def guard_cursor(self, cursor: Any, lock: Block) -> Any:
        """The driver's cursor, made safe for another thread to close while that holds the lock."""


class Outbox(Protocol):
    # The columns of a `Write`.
    FIELDS: str
    # For a query of changes_head with the parameter `feed`.
    HAS_BACKLOG: str

    def table(self) -> str:
        """Its name, for a writer's connection."""

    def ticket(self, feed: str) -> str:
        """SQL for the ticket of a new row."""

    def next_batch(self, feed: str, most: int) -> Batch:
        """Queued writes in commit order, up to `most` and about `BATCH_BYTES`."""

    def close_ticket(self, feed: str) -> None:
        """Put this transaction's writes so far last in the order, so that it can number them."""

    def in_commit_order(self) -> Any:
        """An expression for each row's id, if ids were given in commit order."""

    def mend_order(self) -> None:
        """Put back what keeps the commit order, and ask for repairs if that was missing."""


class ImageReader(Protocol):
    columns: Columns
    # Whether an image that the database refuses would break the transaction.
    needs_savepoint: bool

    def fetch(self, images: Sequence[Any]) -> Sequence[Any]: ...

    def values(self, row: Any) -> list[Any]:
        """A fetched row, as the driver would have given it for a query of the table."""


class Images(Protocol):
    def reader(self, capture: Capture, fields: Sequence[Any]) -> ImageReader:
        """For these fields, or if there are none, for all that the capture copies."""

    def is_bad_value(self, error: Error) -> bool:
        """Whether a stored value caused it."""


class HeadVersion(NamedTuple):
    """The columns of a head that must be unchanged when a draft is appended."""

    revision: int
    position: int
    reserved: int
    code: str
    snapshot: int


@dataclass(slots=True)
class Append:
    """All that one transaction stores. Each list's comment names the columns of its rows."""

    feed: str
    expected: HeadVersion
    batch: Batch
    # The indexes of the batch's writes that this finishes.
    span: range
    # The head's revision, position, tag, extras_after and slow_seconds.
    head: tuple[Any, ...] = ()
    # The ids of the outbox rows to delete.
    removed: list[int] = field(default_factory=list)
    # position, tag, committed_at, record_type, the fields of a `NewEvent`, xact, context_at
    events: Rows = field(default_factory=list)
    # first, last, text
    contexts: Rows = field(default_factory=list)
    # key, position
    scope_entries: Rows = field(default_factory=list)
    # source, row_id
    old_descriptions: Rows = field(default_factory=list)
    # source, row_id, and `DESCRIPTION_COLUMNS`
    descriptions: Rows = field(default_factory=list)
    # key, place
    old_snapshot_entries: Rows = field(default_factory=list)
    snapshot_entries: Rows = field(default_factory=list)
    # source, link, operation, row_key, new_image, held_by, xact, context
    requests: Rows = field(default_factory=list)
    # `HOLD_COLUMNS`. A record that is left with no writes is deleted.
    holds: Rows = field(default_factory=list)
    # held_by, and an id. That record's held writes below the id are deleted.
    superseded: Rows = field(default_factory=list)
    # held_by, id
    held_writes: Rows = field(default_factory=list)
    # label, token
    rewrites: Rows = field(default_factory=list)

    @property
    def writes(self) -> Sequence[Write]:
        """These must still be in the outbox, as they were read."""
        return self.batch.writes[self.span.start : self.span.stop]


DESCRIPTION_COLUMNS = (
    "record_id, scope_keys, state, digest, tombstone_state, tombstone, place, audience, event_copy"
)
HOLD_COLUMNS = (
    "id, source, row_id, cause, error, since, raised_at, retry_at, timeouts, given_up_through"
)


class Log(Protocol):
    # Row ids with their `DESCRIPTION_COLUMNS`. It takes a feed, a source and row ids by `as_json`.
    DESCRIPTIONS: str

    def install(self) -> None:
        """For `migrate`: create what `page` and `append` need."""

    def page(self, arguments: Arguments, kind: PageKind) -> list[Any]:
        """Runs the `PageQuery`."""

    def append(self, it: Append, timeout: float) -> bool:
        """Lock the head, validate, store and commit.

        Returns False, and stores nothing, if the head or the writes are no longer as expected. It
        may also do so in place of waiting for the head.
        """


class Triggers(Protocol):
    # Whether ALTER TABLE needs them dropped first.
    OBSTRUCT_ALTER_TABLE: bool

    def installed(self) -> set[str]:
        """The names of the captures that have triggers, declared or not."""

    def columns(self, table: str) -> dict[str, Any]:
        """Each column's form. Empty unless it is a table."""

    def storage(self, table: str) -> object:
        """Changes when ALTER TABLE may have rewritten values and left their types as they were."""

    def is_firing(self, capture: Capture) -> bool:
        """Whether its triggers see every write, whatever they copy of it."""

    def can_install(self) -> bool:
        """Whether all that the triggers write to is there. During a migration it may not be."""

    def is_current(self, capture: Capture, schema_hash: str) -> bool: ...

    def install(self, capture: Capture, schema_hash: str) -> None: ...

    def would_stall(self, capture: Capture) -> bool:
        """Whether `install` would wait for a long transaction, and make others wait behind it."""

    def drop(self, name: str) -> None: ...

    def faults(self) -> Iterator[str]:
        """Those of the triggers on the engine's own tables."""


class TableFacts(TypedDict):
    """A watched table, or one of its partitions or children."""

    name: str
    # TRUNCATE and a rewrite each give it a new file. Its first has the number of its oid.
    file: int
    # The transactions that attached it, and that last made, enabled or disabled our triggers.
    attached: str | None
    triggers: str | None


class Facts(TypedDict, total=False):
    """What a `Fingerprint` holds."""

    columns: list[Any]
    # By oid.
    tables: dict[str, TableFacts]
    # Differs in a copy of the database, where oids and transaction ids cannot be compared.
    catalog: str
    # Changes when rows may have gone and left no other trace.
    losses: list[Any]
    # For a view: changes when it may show other rows. None if the database cannot tell.
    view: list[Any] | None
    # For a view: when this was stored, by the database's clock.
    at: int


class Catalog(Protocol):
    def version(self, tables: Sequence[str]) -> Hashable:
        """Changes with the definitions of these tables, their triggers and our functions."""

    def table_facts(self, captures: Sequence[Capture]) -> list[Facts]:
        """For each, all but the columns. It locks no table."""

    def view_facts(self, capture: Capture) -> Facts | None:
        """None if there is no such view."""

    def may_hold_unseen_rows(self, capture: Capture, oid: str) -> bool:
        """For a table that is new or had other triggers. This may wait for a lock on it."""

    def hides_rows(self, table: str) -> bool:
        """Whether queries of this connection may leave out some of the table's rows."""

    def is_in_tenant_schema(self, table: str) -> bool:
        """Whether it is in a schema that is migrated apart from that of the engine's tables."""

    def identity(self) -> list[object]:
        """Facts about the database that a dump or a copied file does not take along."""

    def lineage(self) -> list[object]:
        """Words that change with a failover or a loaded dump, and not with the server's address."""


class LoadState(Protocol):
    """Tells a database that is whole from one that a dump or replication is still filling."""

    IS_WHOLE: str

    def is_under_way(self) -> bool:
        """Also while a dump is loaded into other tables, or into several at once."""

    def is_loading(self) -> bool:
        """Whether a load has yet to end, as opposed to one that stopped short."""

    def is_subscriber(self) -> bool:
        """Whether logical replication is filling the engine's own tables."""

    def mark_whole(self) -> None:
        """For `migrate`: install what `IS_WHOLE` needs."""

    def last_load(self) -> int | None:
        """Changes when a dump is loaded over the tables. None if that cannot happen."""


class Backend(NamedTuple):
    catalog: Catalog
    connections: Connections
    dialect: Dialect
    images: Images
    load_state: LoadState
    log: Log
    outbox: Outbox
    transactions: Transactions
    triggers: Triggers
