"""The feed behind /changes. Its events carry identities, never users' text."""

from dataclasses import replace
from datetime import datetime
from functools import partial

from rest_framework.permissions import AllowAny

from changes.errors import UntrackedWrite
from changes.feeds import Change, Feed
from changes.models import Audience
from notes.api.feed_view import NotesFeedView
from notes.models import LINKS, Erasure, Note, Report, Withdrawal

feed = Feed(
    "notes",
    scopes=["thread", "topic", "actor_id"],
    permission_classes=[AllowAny],
    view=NotesFeedView,
)

NOTE_RELATIONS = ("account", "derived_from__account", "request__account")
VIA_NOTE = tuple(f"note__{relation}" for relation in NOTE_RELATIONS)
# Only the fields below reach the outbox. Users' text must not, or a withdrawal could miss it.
IDENTITY = ("origin", "revision", "account", "created_at")
track = partial(feed.track, exact=True, append_only=True, in_transaction=True)


@track(
    Note,
    key="uid",
    fields=(*IDENTITY, "kind", "topic_key", *LINKS),
    select_related=NOTE_RELATIONS,
)
def describe_note(note: Note, change: str) -> Change | None:
    _only_created(note, change)
    # Imported as a withdrawal alone, it was never published here.
    if not note.kind:
        return None
    return _change("note", note, note, note.created_at)


@track(Report, key="uid", fields=(*IDENTITY, "note"), select_related=("account", *VIA_NOTE))
def describe_report(report: Report, change: str) -> Change:
    _only_created(report, change)
    actors = [report.account.uid, *_authors(report.note)]
    return _change("report", report, report.note, report.created_at, actors)


@track(Withdrawal, key="note__uid", fields=("withdrawn_at",), select_related=VIA_NOTE)
def describe_withdrawal(withdrawal: Withdrawal, change: str) -> Change:
    _only_created(withdrawal, change)
    note = withdrawal.note
    return _change("withdrawal", note, note, withdrawal.withdrawn_at)


@track(
    Erasure,
    fields=("report", "erased_at", "with_note"),
    select_related=("report__account", *(f"report__{path}" for path in VIA_NOTE)),
)
def describe_erasure(erasure: Erasure, change: str) -> Change | None:
    _only_created(erasure, change)
    report, note = erasure.report, erasure.report.note
    author = report.account.uid
    told = _change("erasure", report, note, erasure.erased_at, [author, *_authors(note)])
    if not erasure.with_note:
        return replace(told, audience=Audience.EXTRA)
    # Every other reader of the report gets the withdrawal.
    if author in _authors(*_family(note)):
        return None
    return replace(told, audience=Audience.EXTRA, scopes={"actor_id": [author]}, scoped_only=True)


def _change(
    type: str, record: Note | Report, note: Note, at: datetime, actors: list[str] | None = None
) -> Change:
    """`actors` are by default the authors of the note and of those it is linked to."""
    family = _family(note)
    return Change(
        type,
        data={
            "id": record.uid,
            "origin": record.origin,
            "revision": record.revision,
            "note_id": note.uid,
            "note_origin": note.origin,
        },
        subject={"note_id": note.uid},
        scopes={
            "thread": [member.uid for member in family],
            "topic": [note.topic_key or None],
            "actor_id": actors or _authors(*family),
        },
        occurred_at=at,
    )


def _family(note: Note) -> list[Note]:
    """The note, and the notes it is linked to."""
    return [member for member in (note, note.derived_from, note.request) if member]


def _authors(*notes: Note) -> list[str]:
    return [account.uid for note in notes if (account := note.account)]


def _only_created(record: object, change: str) -> None:
    if change != "created":
        raise UntrackedWrite(f"A {type(record).__name__} cannot be {change} once it is announced.")
