"""The shapes of the API's answers. They describe; the views build plain dicts."""

from typing import Any

from drf_spectacular.utils import inline_serializer
from rest_framework import serializers as s

from notes.models import LINKS, Note, Report
from notes.search.status import State


def shape(name: str, *strings: str, **fields: Any) -> Any:
    return type(inline_serializer(name, {**{key: s.CharField() for key in strings}, **fields}))


def listing(name: str, item: Any, **fields: Any) -> Any:
    return shape(name, items=item(many=True), next_url=s.CharField(allow_null=True), **fields)


ERROR = ("code", "message", "request_id")
IDENTITY = ("id", "origin", "revision")
AUTHORED = (*IDENTITY, "actor_id", "author", "url")

Error = shape("Error", *ERROR)
Account = shape("Account", "actor_id", "label", "key")
Link = shape("Link", "origin", "revision", linked=s.BooleanField())
NOTE: dict[str, Any] = {
    "kind": s.ChoiceField(Note.Kind.values),
    "topic": s.CharField(allow_null=True),
    "context": s.DictField(),
    "sources": s.ListField(child=s.CharField()),
    **{name: Link(allow_null=True) for name in LINKS},
    "created_at": s.DateTimeField(),
}
OneNote = shape("Note", *AUTHORED, "title", "body", **NOTE)
NewNote = shape("NewNote", *AUTHORED, "title", "body", "thread_url", **NOTE)
OneReport = shape(
    "Report",
    *(*AUTHORED, "note_id", "note_origin", "evidence"),
    outcome=s.ChoiceField(Report.Outcome.values),
    erased=s.BooleanField(help_text="An operator has erased its text. Do not count it."),
    context=s.DictField(),
    created_at=s.DateTimeField(),
)
INDEX = s.ChoiceField(
    [state.value for state in State],
    required=False,
    help_text="With q. If behind, notes that were added lately may be missing. If building, any.",
)
Notes, Reports = listing("Notes", OneNote, index=INDEX), listing("Reports", OneReport)
Withdrawal = shape("Withdrawal", *IDENTITY, withdrawn_at=s.DateTimeField())
Withdrawn = shape("Withdrawn", *ERROR, *IDENTITY, withdrawn_at=s.DateTimeField())

Item = shape(
    "NotesEvent",
    *(*IDENTITY, "note_id", "note_origin", "url"),
    sequence=s.IntegerField(max_value=2**53 - 1),
    type=s.ChoiceField(["note", "report", "withdrawal", "erasure"]),
    occurred_at=s.DateTimeField(),
    record=s.DictField(
        required=False,
        allow_null=True,
        help_text="With include: what url gives. Null if withdrawn.",
    ),
)
NotesPage = shape(
    "NotesPage",
    *("next_cursor", "next_url", "node"),
    items=Item(many=True),
    has_more=s.BooleanField(),
    poll_after_seconds=s.IntegerField(),
)
NotesExpired = shape("NotesExpired", *ERROR, "resync", "next_cursor", "next_url", "replay_url")


def optional(*names: str) -> dict[str, Any]:
    return {name: s.CharField(required=False) for name in names}


Event = shape(
    "DirectoryEvent",
    *("id", "event_type"),
    at=s.DateTimeField(),
    subject=shape("Subject", **optional("trust_domain", "domain"))(),
    data=shape(
        "DirectoryData",
        *("organization_id", "state"),
        **optional("binding_id", "claim_id", "delegation_id", "bundle_sha256"),
        binding_version=s.IntegerField(required=False),
    )(),
)
DirectoryPage = shape(
    "DirectoryPage", "next_cursor", events=Event(many=True), has_more=s.BooleanField()
)
DirectoryExpired = shape("DirectoryExpired", *ERROR, "resync", "next_cursor")
Resolution = shape("Resolution", "assertion", bundle=s.CharField(allow_null=True))
Key = shape("Key", "kty", "crv", "x", "y", "kid", "use", "alg")
KeySet = shape("KeySet", keys=Key(many=True))
Health = shape("Health", "status")
Bundle = shape(
    "Bundle",
    keys=s.ListField(child=s.DictField()),
    spiffe_sequence=s.IntegerField(required=False),
    spiffe_refresh_hint=s.IntegerField(required=False),
)
Binding = shape(
    "Binding",
    *("id", "organization_id", "trust_domain", "state", "bundle_sha256"),
    binding_version=s.IntegerField(),
    test=s.BooleanField(),
)
