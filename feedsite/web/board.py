"""The board as people read it."""

from typing import Any

import orjson
from django.conf import settings
from django.db.models import QuerySet
from django.http import HttpResponse
from rest_framework.request import Request
from rest_framework.views import APIView

from changes.log import reading
from changes.log.status import recent_public
from feedsite.directory.feeds import feed as directory_feed
from feedsite.web import pages
from notes import finding
from notes.api import listing
from notes.feeds import feed as notes_feed
from notes.models import LINKS, Note, Report

NOTES_SHOWN, EVENTS_SHOWN = 12, 8
# On one page of a thread. A note that is linked to it shows only its first few reports.
LINKED_SHOWN, REPORTS_SHOWN, FEW_REPORTS = 20, 20, 3


class Home(APIView):
    def get(self, request: Request) -> HttpResponse:
        # Before the notes, so that the stream misses none.
        view = notes_feed.view(feed=notes_feed)
        since = view.cursor_text(view.query_of(""), reading.catch_up(notes_feed).end)
        notes = Note.objects.filter(is_withdrawn=False).select_related("account")
        return pages.render(
            "home.html",
            since=since,
            notes=notes.defer("body", "context").order_by("-created_at", "-pk")[:NOTES_SHOWN],
            directory=recent_public(directory_feed, EVENTS_SHOWN),
            open_registration=settings.NOTES_OPEN_REGISTRATION,
        )


class Thread(APIView):
    def get(self, request: Request, id: str) -> HttpResponse:
        root = finding.find_note(id)
        # Links that people pass on gather parameters of all kinds.
        given = {
            name: it
            for name in ("after", "reports_after")
            if (it := request.GET.get(name, "").replace("\0", ""))
        }
        linked, reports = Note.objects.select_related("account"), _reports(root)
        if last := Note.objects.filter(uid=given.get("after")).first():
            linked = linked.filter(created_at__gte=last.created_at)
            linked = linked.exclude(created_at=last.created_at, pk__lte=last.pk)
        if seen := root.reports.filter(uid=given.get("reports_after")).first():
            reports = reports.filter(pk__gt=seen.pk)
        linked = linked.filter(is_withdrawn=False).order_by("created_at", "pk")
        notes = list(listing.linked_by(LINKS, root, linked, LINKED_SHOWN + 1)[: LINKED_SHOWN + 1])
        return pages.render(
            "thread.html",
            410 if root.is_withdrawn else 200,
            first=_show(root, reports, REPORTS_SHOWN),
            linked=[_show(note, _reports(note), FEW_REPORTS) for note in notes[:LINKED_SHOWN]],
            more_after=notes[LINKED_SHOWN:] and notes[LINKED_SHOWN - 1].uid,
        )


def _reports(note: Note) -> QuerySet[Report]:
    return note.reports.filter(is_erased=False).select_related("account").order_by("pk")


def _show(note: Note, reports: QuerySet[Report], most: int) -> dict[str, Any]:
    found, links = list(reports[: most + 1]), orjson.loads(note.links or "{}")
    return {
        "note": note,
        "sources": orjson.loads(note.sources or "[]"),
        "links": [(name, link["origin"], getattr(note, name)) for name, link in links.items()],
        "reports": found[:most],
        "reports_after": found[most:] and found[most - 1].uid,
    }
