"""What the public pages read: lists of notes, topics and threads, each a page at a time."""

from dataclasses import dataclass
from typing import Generic, TypeVar

import orjson
from django.db.models import QuerySet

from changes.utils import sql
from notes import derived, paging
from notes.models import LINKS, PUBLISHED, Note, Report
from notes.search import queries, terms
from notes.search.status import Status

R = TypeVar("R", Note, Report)

# A pair of a topic's key, which has 32 characters, and its name.
_NEXT_NAME = """(
    SELECT topic_key || lower(trim(topic)) FROM notes_note
    WHERE NOT is_withdrawn AND topic_key > '' AND lower(trim(topic)) > {}
    ORDER BY lower(trim(topic)) LIMIT 1
)"""
# One index probe for each name, where DISTINCT would read every note. A topic with several
# spellings is listed under its oldest note's.
_TOPICS = f"""
    WITH RECURSIVE names (pair, number) AS (
        SELECT {_NEXT_NAME.format("%s")}, 1
        UNION ALL
        SELECT {_NEXT_NAME.format("substr(pair, 33)")}, number + 1
        FROM names WHERE number < %s AND pair IS NOT NULL
    )
    SELECT substr(pair, 33), (
        SELECT CASE WHEN lower(trim(topic)) = substr(pair, 33) THEN id END FROM notes_note
        WHERE NOT is_withdrawn AND topic_key >= substr(pair, 1, 32)
        ORDER BY topic_key, created_at, id LIMIT 1
    )
    FROM names WHERE pair IS NOT NULL ORDER BY number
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


def topics(size: int, after: str = "") -> tuple[list[Note], str]:
    """The oldest published note of each topic, by name, and the next page's `after`, if any."""
    rows = sql.run(_TOPICS, [after, size + 1])
    keys = [key for _, key in rows[:size]]
    found = Note.objects.filter(PUBLISHED).only("topic", "topic_key").in_bulk(keys)
    return [found[key] for key in keys if key in found], rows[size - 1][0] if rows[size:] else ""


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
    found = derived.find(notes)
    shown = _headlines().in_bulk([it.key for each in found.values() for it in each[:size]])
    return {
        note: Page(
            [shown[it.key] for it in found[note.pk][:size]],
            # The thread lists only those that are derived directly.
            any(it.is_direct for it in found[note.pk][size:]),
        )
        for note in notes
    }


def reports_on(
    notes: list[Note], size: int, after: Report | None = None
) -> dict[Note, Page[Report]]:
    first = paging.reports(paging.EachKey(), size + 1, after).values_list("note", "pk")
    keys: dict[int, list[int]] = {note.pk: [] for note in notes}
    for note_key, key in sorted(paging.for_each(list(keys), first)):
        keys[note_key].append(key)
    reports = Report.objects.select_related("account")
    found = reports.in_bulk([key for each in keys.values() for key in each])
    return {note: _page([found[key] for key in keys[note.pk]], size) for note in notes}
