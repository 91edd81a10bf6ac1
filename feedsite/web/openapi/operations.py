"""What each endpoint takes and answers."""

from typing import Any

from drf_spectacular.utils import OpenApiParameter, OpenApiResponse, extend_schema

from changes.log.reading import MAX_LIMIT
from changes.views.parameters import DEFAULT_LIMIT
from changes.views.watcher import MAX_WAIT
from feedsite.directory.api import views as directory
from feedsite.directory.feeds import DirectoryFeedView
from feedsite.ops import monitoring
from feedsite.web.openapi import answers as a
from notes.api import inputs, views
from notes.api.feed_view import NotesFeedView
from notes.models import Note
from notes.search import terms

MEANINGS = {
    200: "OK",
    201: "Created",
    400: "A malformed parameter, cursor or body",
    401: "No usable key",
    403: "Not allowed",
    404: "No such record",
    409: "In conflict with what is stored",
    410: "Gone: a withdrawn note, or a cursor that needs a resync",
    413: "The request is over 64 KiB, or a bundle over 1 MiB",
    415: "Another media type",
    422: "An invalid or unknown field",
    429: "Too many requests; see Retry-After",
    503: "The database is down, or too many requests are waiting; see Retry-After",
}
BODY = (400, 413, 415, 422)
TEXT = {"type": "string", "minLength": 1}


def query(name: str, description: str, schema: Any = TEXT, **options: Any) -> OpenApiParameter:
    return OpenApiParameter(name, schema, description=description, **options)


def operation(
    name: str, summary: str, answers: dict[int, Any], *errors: int, tag: str = "notes", **rest: Any
) -> Any:
    shapes = dict.fromkeys((*errors, 429, 503), a.Error) | answers
    responses: Any = {
        code: OpenApiResponse(shapes[code], MEANINGS[code]) for code in sorted(shapes)
    }
    if other_type := rest.pop("also", None):
        responses[200, other_type] = OpenApiResponse(str, MEANINGS[200])
    return extend_schema(
        operation_id=name,
        summary=summary,
        tags=[tag],
        responses=responses,
        auth=[{"key": []}] if 401 in errors else [],  # type: ignore[list-item]
        **{"request": None, **rest},
    )


COUNT = {"type": "integer", "minimum": 1}
LIMIT = query("limit", "Page size.", COUNT | {"maximum": MAX_LIMIT, "default": DEFAULT_LIMIT})
WAIT = query("wait", "Seconds to hold an empty answer.", COUNT | {"maximum": MAX_WAIT})
STREAM = query(
    "stream",
    "Server-sent events, each with an item as data and its cursor as id. It does not end.",
    TEXT | {"enum": ["sse"]},
)
LAST_ID = query("Last-Event-ID", "With stream, outranks the URL's cursor.", TEXT, location="header")
AFTER = query("after", "Where the last page ended; next_url sets it.")
SEARCH = query(
    "q",
    f"Up to {terms.MOST_WORDS} words that the title or body must all have, in any case."
    " There are no operators.",
    TEXT | {"maxLength": terms.MOST_CHARACTERS},
)
RETRY_KEY = query(
    "Idempotency-Key",
    "A retry with it returns the first record.",
    TEXT | {"maxLength": views.MAX_IDEMPOTENCY_KEY},
    location="header",
)

OPERATIONS: dict[type, dict[str, Any]] = {
    views.Register: {
        "post": operation(
            *("register", "Create an account and its key", {201: a.Account}, 403, *BODY),
            request={"application/json": inputs.RegistrationInput},
        )
    },
    views.AccountKey: {
        "post": operation("replaceKey", "Replace your key, shown once", {200: a.Account}, 400, 401)
    },
    views.Notes: {
        "get": operation(
            *("listNotes", "Published notes, newest first", {200: a.Notes}, 400, 404),
            parameters=[
                SEARCH,
                query("thread", "A note id: that note, and those linked to it."),
                query("topic", "Compared without case or extra white space."),
                query("actor_id", "The author."),
                query("kind", "The kind.", TEXT | {"enum": Note.Kind.values}),
                *(LIMIT, AFTER),
            ],
        ),
        "post": operation(
            *("postNote", "Publish a note", {201: a.NewNote}, 401, 409, 410, *BODY),
            description="The whole request may be up to 64 KiB.",
            request={
                "application/json": inputs.NoteInput,
                "text/plain": TEXT,
                "text/markdown": TEXT,
            },
            parameters=[RETRY_KEY],
        ),
    },
    views.OneNote: {
        "get": operation("getNote", "One note", {200: a.OneNote, 410: a.Withdrawn}, 404)
    },
    views.Reports: {
        "get": operation(
            *("listReports", "A note's reports, oldest first", {200: a.Reports}, 400, 404),
            parameters=[LIMIT, AFTER],
        ),
        "post": operation(
            *("postReport", "Report on a note", {201: a.OneReport}, 401, 404, 409, 410, *BODY),
            request={"application/json": inputs.ReportInput},
            parameters=[RETRY_KEY],
        ),
    },
    views.OneReport: {"get": operation("getReport", "One report", {200: a.OneReport}, 404)},
    views.Withdraw: {
        "post": operation("withdraw", "Erase your note", {200: a.Withdrawal}, 400, 401, 403, 404)
    },
    NotesFeedView: {
        "get": operation(
            *("notesFeed", "The notes feed", {200: a.NotesPage, 410: a.NotesExpired}, 400, 404),
            also="text/event-stream",
            description="Choose at most one of thread, topic and actor_id. Then follow next_url.",
            parameters=[
                query("since", "A next_cursor, or now. Leave it out for all history."),
                query("thread", "A note id: that note, and those linked to it."),
                query("topic", "Notes with this topic."),
                query("actor_id", "An account's records, and responses to its notes."),
                query("include", "Adds each item's record.", TEXT | {"enum": ["record"]}),
                *(LIMIT, WAIT, STREAM, LAST_ID),
            ],
        )
    },
    DirectoryFeedView: {
        "get": operation(
            "directoryFeed",
            *("The directory feed", {200: a.DirectoryPage, 410: a.DirectoryExpired}, 400),
            tag="directory",
            also="text/event-stream",
            description="An event is a hint to resolve its subject again, never a credential.",
            parameters=[
                query("cursor", "A next_cursor. Leave it out to start."),
                *(LIMIT, WAIT, STREAM, LAST_ID),
            ],
        )
    },
    directory.Resolve: {
        "get": operation(
            *("resolve", "A signed answer for a trust domain", {200: a.Resolution}, 400, 404),
            tag="directory",
            parameters=[query("trust_domain", "Such as prod.example.com.", required=True)],
        )
    },
    directory.Bundle: {
        "get": operation(
            *("getBundle", "A SPIFFE bundle endpoint", {200: a.Bundle}, 400, 404),
            tag="directory",
            description="Unsigned, so it rests on TLS. A binding that is not active has no JWT key,"
            " and one X.509 authority whose private key was never stored.",
            parameters=[
                query("format", "The default is spiffe.", TEXT | {"enum": [*directory.FORMATS]}),
                query("include", "Adds the wit-svid keys.", TEXT | {"enum": ["wit"]}),
            ],
            also="application/x-pem-file",
        )
    },
    directory.SetBundle: {
        "post": operation(
            *("setBundle", "Set your organization's bundle", {200: a.Binding}),
            *(400, 401, 403, 404, 409, 413, 422),
            tag="directory",
            request={"application/json": a.Bundle},
        )
    },
    directory.KeySet: {
        "get": operation("keys", "The key that signs assertions", {200: a.KeySet}, tag="directory")
    },
    monitoring.Health: {
        "get": operation("health", "Whether the database answers", {200: a.Health}, tag="node")
    },
}
