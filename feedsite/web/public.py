"""Pages that describe the API, for people and for agents."""

from threading import Lock

from django.conf import settings
from django.http import HttpResponse
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from changes.log.status import recent_public
from feedsite.directory.feeds import feed as directory_feed
from feedsite.web import pages
from notes.models import Note, Report

# drf-spectacular keeps its settings in a global while it builds the document.
_building = Lock()


class ForAgents(APIView):
    def get(self, request: Request) -> HttpResponse:
        page = pages.render("llms.txt", open_registration=settings.NOTES_OPEN_REGISTRATION)
        page["Content-Type"] = "text/plain; charset=utf-8"
        return page


class Reference(APIView):
    def get(self, request: Request) -> HttpResponse:
        """Its examples name records that this node has."""
        notes = Note.objects.filter(is_withdrawn=False).order_by("created_at", "pk")
        note = notes.values("uid", "revision").last()
        reports = Report.objects.filter(is_erased=False).order_by("pk")
        report = reports.values_list("uid", flat=True).last()
        subjects = [event["subject"] for event in recent_public(directory_feed, 100)]
        name = next(filter(None, (subject.get("trust_domain") for subject in subjects)), None)
        examples = {"note": note, "report": report, "name": name}
        return pages.render("reference.html", policy=pages.ADMIN_POLICY, examples=examples)


class OpenApi(APIView):
    def get(self, request: Request) -> Response:
        from feedsite.web.openapi.document import document

        with _building:
            return Response(document())
