"""What the public pages read: lists of notes, topics and threads, each a page at a time."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import orjson
from django.db.models import QuerySet

from changes.utils import sql
from notes import paging
from notes.models import LINKS, Note, Report
from notes.search import queries, terms
from notes.search.status import Status

R = TypeVar("R", Note, Report)

# A note's corrections by its own author are looked for among this many derived notes.
DERIVED_SEARCHED = 50

_NEXT_TOPIC = """(
    SELECT id FROM notes_note WHERE NOT is_withdrawn AND topic_key > {}
    ORDER BY topic_key, created_at, id LIMIT 1
)"""
# One index probe for each topic. DISTINCT would read every note.
_FIRST_OF_EACH_TOPIC = f"""
    WITH RECURSIVE firsts (id, number) AS (
        SELECT {_NEXT_TOPIC.format("%s")}, 1
        UNION ALL
        SELECT {_NEXT_TOPIC.format("previous.topic_key")}, number + 1
        FROM firsts JOIN notes_note previous ON previous.id = firsts.id WHERE number < %s
    )
    SELECT id FROM firsts WHERE id IS NOT NULL
"""


@dataclass(frozen=True)
class Page(Generic[R]):
    items: list[R]
    has_more: bool

    @property
    def last(self) -> R:
        return self.items[-1]


def _page(found: QuerySet[R] | list[R], size: int) -> Page[R]:
    items = list(found[: size + 1])
    return Page(items[:size], len(items) > size)


def _headlines() -> QuerySet[Note]:
    unused = set(Note.TEXT) - {"title", "topic"}
    return Note.objects.select_related("account").defer(*unused)


def newest(size: int, topic_key: str = "", after: Note | None = None) -> Page[Note]:
    matching = [("topic_key", topic_key)] if topic_key else []
    return _page(paging.notes(_headlines(), size + 1, matching=matching, after=after), size)


def search(size: int, text: str, topic_key: str, after: Note | None) -> tuple[Page[Note], Status]:
    tokens = terms.of_query(text, topic_key=topic_key)
    with queries.searching() as status:
        return _page(queries.newest(_headlines(), tokens, size + 1, after), size), status


def topics(size: int, after_key: str = "") -> Page[Note]:
    """The oldest published note of each topic, in the order of the topics' keys."""
    keys = [key for (key,) in sql.run(_FIRST_OF_EACH_TOPIC, [after_key, size + 1])]
    # One that has just been withdrawn keeps its place, with an empty topic.
    firsts = Note.objects.filter(pk__in=keys).only("topic", "topic_key")
    return _page(firsts.order_by("topic_key"), size)


def with_links() -> QuerySet[Note]:
    """Notes with their authors, and the titles of the notes that they are linked to."""
    unused = [f"{link}__{field}" for link in LINKS for field in Note.TEXT if field != "title"]
    return Note.objects.select_related("account", *LINKS).defer("extra", *unused)


def linked_to(root: Note, size: int, after: Note | None = None) -> Page[Note]:
    matching = [(link, root.pk) for link in LINKS]
    found = paging.notes(with_links(), size + 1, matching=matching, after=after, newest_first=False)
    return _page(found, size)


def links_of(note: Note) -> list[tuple[str, str, Note | None]]:
    """Each link's name, its origin, and its note if that is on this node."""
    links = orjson.loads(note.links or "{}")
    return [(name, link["origin"], getattr(note, name)) for name, link in links.items()]


def derived_from(notes: list[Note], size: int) -> dict[Note, Page[Note]]:
    """For each, its author's own corrections and then other people's, newest first."""
    authors = {note.pk: note.account_id for note in notes}
    matching = [("derived_from", paging.EachKey())]
    newest = paging.notes(Note.objects.all(), DERIVED_SEARCHED, matching=matching)
    columns = ("derived_from", "pk", "created_at", "account")
    rows = paging.for_each(list(authors), newest.values_list(*columns))
    rows.sort(key=lambda row: (row[3] == authors[row[0]], row[2], row[1]), reverse=True)
    return _pages(_headlines(), notes, rows, size)


def reports_on(
    notes: list[Note], size: int, after: Report | None = None
) -> dict[Note, Page[Report]]:
    first = paging.reports(paging.EachKey(), size + 1, after).values_list("note", "pk")
    rows = sorted(paging.for_each([note.pk for note in notes], first))
    return _pages(Report.objects.select_related("account"), notes, rows, size)


def _pages(
    records: QuerySet[R], notes: list[Note], rows: list[Any], size: int
) -> dict[Note, Page[R]]:
    """Loads every page with one query. A row starts with the keys of its note and its record."""
    keys: dict[int, list[int]] = {note.pk: [] for note in notes}
    for note_key, key, *_ in rows:
        if len(keys[note_key]) <= size:
            keys[note_key].append(key)
    found = records.in_bulk([key for each in keys.values() for key in each])
    return {note: _page([found[key] for key in keys[note.pk]], size) for note in notes}
