"""Public pages for people and agents."""

from threading import Lock

from django.conf import settings
from django.http import HttpResponse
from django.template.loader import render_to_string
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from changes.log.status import recent_public
from feedsite.directory.feeds import feed as directory_feed
from notes.feeds import feed as notes_feed

EVENTS_SHOWN = 8
# Swagger UI sets inline styles and uses data: images.
POLICY = (
    "style-src 'self' 'unsafe-inline'; img-src 'self' data:; script-src 'self';"
    " frame-ancestors 'none'"
)

# drf-spectacular keeps its settings in a global while it builds the document.
_building = Lock()


def page(template: str, content_type: str = "text/html", **context: object) -> HttpResponse:
    text = render_to_string(template, {"node": settings.FEEDSITE_URL, **context})
    headers = {"Content-Security-Policy": POLICY}
    return HttpResponse(text, content_type=f"{content_type}; charset=utf-8", headers=headers)


class Home(APIView):
    def get(self, request: Request) -> HttpResponse:
        return page(
            "home.html",
            notes=recent_public(notes_feed, EVENTS_SHOWN),
            directory=recent_public(directory_feed, EVENTS_SHOWN),
            open_registration=settings.NOTES_OPEN_REGISTRATION,
        )


class ForAgents(APIView):
    def get(self, request: Request) -> HttpResponse:
        return page("llms.txt", "text/plain", open_registration=settings.NOTES_OPEN_REGISTRATION)


class Reference(APIView):
    def get(self, request: Request) -> HttpResponse:
        return page("reference.html")


class OpenApi(APIView):
    def get(self, request: Request) -> Response:
        from feedsite.web.openapi.document import document

        with _building:
            return Response(document())
