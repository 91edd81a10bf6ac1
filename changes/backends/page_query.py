"""The one statement that reads a page, and all that decides whether its cursor is good."""

from abc import ABC, abstractmethod
from itertools import product
from typing import ClassVar, NamedTuple

from changes.backends import backend
from changes.models import HeldRecord

# Which events readers get, given a column serves_test_events from their epoch.
SERVED = "audience = 'public' OR (audience = 'test' AND serves_test_events)"
EXTRA = "audience = 'extra'"
EVENTS = "FROM changes_event WHERE feed = %(feed)s"
MISSING = "!"
# The statement's columns, with their types.
COLUMNS = {
    "epoch": "text",
    "head": "bigint",
    "head_tag": "bigint",
    "last": "bigint",
    "floor": "bigint",
    "is_cursor_known": "boolean",
    "is_whole": "boolean",
    "snapshot": "integer",
    "backlog": "boolean",
    "needs_attention": "boolean",
    "serves_test_events": "boolean",
    # Of the page's rows, joined by commas. Null if it has none.
    "places": "text",
    "tags": "text",
    # Joined by line breaks, which compact JSON never holds. A hidden payload is empty, one that is
    # over `largest` is "#" and its size, and one that cannot be found is `MISSING`.
    "payloads": "text",
}


class Arguments(NamedTuple):
    feed: str
    # The cursor's position, tag and place.
    after: int | None
    tag: int | None
    place: int | None
    # The scope's, or several scopes' as a JSON array.
    key: str | None
    keys: str | None
    limit: int
    # The size in bytes of the largest payload to send.
    largest: int
    # The digest of this process's code for the feed.
    code: str
    # In microseconds.
    retention: int | None


class PageKind(NamedTuple):
    """Each has a statement, and so a plan, of its own."""

    expiring: bool
    # Zero for the whole feed, one, or two for several.
    scopes: int
    in_snapshot: bool
    extras: bool


EITHER = (False, True)
KINDS = [PageKind(*it) for it in product(EITHER, range(3), EITHER, EITHER)]


class PageQuery(ABC):
    """Writes the statement for one kind of page. It gives a row of `COLUMNS` if the head exists."""

    # The aggregate that joins texts.
    JOIN_TEXT: ClassVar[str]
    # Whether an event's `stays_in` has one of the `keys`.
    STAYS: ClassVar[str]

    def __init__(self, kind: PageKind) -> None:
        self.kind = kind

    @abstractmethod
    def join(self, table: str, column: str, value: str, alias: str) -> str:
        """Looks up the feed's row with that value, in a form that leaves the planner no choice."""

    @abstractmethod
    def merged(self, table: str, column: str, after: str) -> str:
        """The first `limit` distinct values above `after`, from the entries of all the `keys`."""

    def statement(self) -> str:
        clock, floor, join = backend.dialect.CLOCK, "pruned", self.JOIN_TEXT
        if self.kind.expiring:
            floor = f"""COALESCE((
                SELECT position {EVENTS} AND position <= {clock} - %(retention)s
                ORDER BY position DESC LIMIT 1), pruned)"""
        last = "position" if self.kind.extras else "COALESCE(extras_after, position)"
        return f"""
            WITH head AS (
                SELECT position, tag, pruned, pruned_tag, snapshot, token, serves_test_events,
                    {last} AS last, {floor} AS floor, {backend.outbox.HAS_BACKLOG} AS backlog,
                    code NOT IN ('', %(code)s) OR {has_due_work()} AS needs_attention
                FROM changes_head LEFT JOIN (
                    SELECT token, serves_test_events FROM changes_epoch WHERE feed IN ('', %(feed)s)
                    ORDER BY id DESC LIMIT 1
                ) AS epoch ON true WHERE feed = %(feed)s
            )
            SELECT CAST(token AS text), position, tag, last, floor,
                (SELECT tag {EVENTS} AND {only("position", "%(after)s")}) = %(tag)s
                    OR (pruned = %(after)s AND pruned_tag = %(tag)s),
                {backend.load_state.IS_WHOLE}, CAST(snapshot AS integer),
                backlog, needs_attention, serves_test_events, places, tags, payloads
            FROM (
                SELECT {join}(CAST(place AS text), ',') AS places,
                    {join}(CAST(tag AS text), ',') AS tags, {join}(payload, '\n') AS payloads
                FROM ({self.records() if self.kind.in_snapshot else self.events()}) AS page
            ) AS joined CROSS JOIN head"""

    def events(self) -> str:
        served = f"{SERVED} OR {EXTRA}" if self.kind.extras else SERVED
        after = "COALESCE(%(after)s, (SELECT floor FROM head))"
        if self.kind.scopes > 1:
            # An entry with no event keeps its row, or the page would seem to be the last.
            served = f"tag IS NOT NULL AND ({served}) AND (stays_in = '' OR NOT {self.STAYS})"
            return f"""SELECT entry.position AS place, COALESCE(tag, 0) AS tag,
                    {_payload("payload", served)}
                FROM ({self.merged("changes_scopeentry", "position", after)}) AS entry
                    {self.join("changes_event", "position", "entry.position", "found")}"""
        if self.kind.scopes:
            return f"""SELECT entry.position AS place, tag, {_payload("payload", served)}
                FROM changes_scopeentry AS entry
                    {self.join("changes_event", "position", "entry.position", "found")}
                WHERE key = %(key)s AND entry.position > {after} AND tag IS NOT NULL
                ORDER BY entry.position LIMIT %(limit)s"""
        payload = _payload("payload", f"({served}) AND NOT scoped_only")
        # Unlike other hidden rows, extra ones take no room in a page and move no cursor.
        plain = f"AND NOT {EXTRA} AND (SELECT last FROM head) > {after}"
        return f"""SELECT position AS place, tag, {payload}
            {EVENTS} AND position > {after} {"" if self.kind.extras else plain}
            ORDER BY position LIMIT %(limit)s"""

    def records(self) -> str:
        """Each record's last event, or its description's copy of that."""
        rows, record, where = "changes_description AS entry", "entry", "entry.feed = %(feed)s"
        if self.kind.scopes:
            entries, where = "changes_snapshotentry", "key = %(key)s AND found.place IS NOT NULL"
            if self.kind.scopes > 1:
                entries, where = f"({self.merged(entries, 'place', '%(place)s')})", "true"
            join = self.join("changes_description", "place", "entry.place", "found")
            rows, record = f"{entries} AS entry {join}", "found"
        text = f"COALESCE(NULLIF(event_copy, ''), event.payload, '{MISSING}')"
        served = SERVED.replace("audience", f"{record}.audience")
        payload = _payload(text, f"{record}.place IS NOT NULL AND ({served})")
        return f"""SELECT entry.place, 0 AS tag, {payload}
            FROM {rows} {self.join("changes_event", "position", "entry.place", "event")}
            WHERE {where} AND entry.place > %(place)s
                AND entry.place <= COALESCE(%(after)s, (SELECT position FROM head))
            ORDER BY entry.place LIMIT %(limit)s"""


def has_due_work() -> str:
    """For a head. A retry that lies too far ahead is due, since the clock has been set back."""
    clock, longest = backend.dialect.CLOCK, 2 * HeldRecord.LONGEST_DELAY
    return (
        f"yield_at IS NOT NULL OR COALESCE(retry_at - {clock} NOT BETWEEN 1 AND {longest}, false)"
    )


def _payload(text: str, served: str) -> str:
    served = served.replace("serves_test_events", "(SELECT serves_test_events FROM head)")
    size = backend.dialect.BYTES_OF.format(text)
    return f"""CASE WHEN NOT ({served}) THEN ''
        WHEN {size} > %(largest)s THEN '#' || {size} ELSE {text} END AS payload"""


def only(column: str, value: str) -> str:
    """An ordered range and not `=`, or a plan made for an empty table could use any index."""
    return f"{column} BETWEEN {value} AND {value} ORDER BY {column} LIMIT 1"
