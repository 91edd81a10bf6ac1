"""The board as people read it. An open page fetches itself again: see static/feedsite/live.js."""

from typing import Any

import orjson
from django.conf import settings
from django.http import HttpResponse
from django.utils.decorators import method_decorator
from django.views.decorators.http import conditional_page
from rest_framework.request import Request
from rest_framework.views import APIView

from changes.log.status import recent_public
from feedsite.directory.feeds import feed as directory_feed
from feedsite.web import pages
from notes import browsing, finding, legible
from notes.models import Note, Report
from notes.topics import topic_key

NEWEST_SHOWN, EVENTS_SHOWN = 12, 8
NOTES_SHOWN, TOPICS_SHOWN = 50, 200
# On one page of a thread. A note that is linked to it shows only its first few reports.
LINKED_SHOWN, REPORTS_SHOWN, FEW_REPORTS, DERIVED_SHOWN = 20, 20, 3, 3


@method_decorator(conditional_page, name="dispatch")
class LivePage(APIView):
    """Answers 304 to an open page that has not changed."""

    def parameter(self, name: str) -> str:
        """Unknown ones are not refused, since links that people pass on gather all kinds."""
        return self.request.GET.get(name, "").replace("\0", "")

    def last_note_shown(self) -> Note | None:
        uid = self.parameter("after")
        return finding.find_note(uid, Note.objects.only("created_at")) if uid else None


class Home(LivePage):
    def get(self, request: Request) -> HttpResponse:
        return pages.render(
            "home.html",
            notes=browsing.newest(NEWEST_SHOWN),
            directory=recent_public(directory_feed, EVENTS_SHOWN),
            open_registration=settings.NOTES_OPEN_REGISTRATION,
        )


class Notes(LivePage):
    def get(self, request: Request) -> HttpResponse:
        key, after = topic_key(self.parameter("topic")), self.last_note_shown()
        if q := self.parameter("q").strip():
            notes, index = browsing.search(NOTES_SHOWN, q, key, after)
        else:
            notes, index = browsing.newest(NOTES_SHOWN, key, after), None
        # The topic is shown as a note spells it, so that it leaves the page with its last note.
        sample = notes.items[0] if key and notes.items else None
        return pages.render(
            "notes.html", notes=notes, after=after, has_topic=key, sample=sample, q=q, index=index
        )


class Topics(LivePage):
    def get(self, request: Request) -> HttpResponse:
        firsts, last = browsing.topics(TOPICS_SHOWN, after := self.parameter("after"))
        if not (after or last):
            # SQLite's own order ignores case only in ASCII.
            firsts.sort(key=lambda note: legible.topic_of(note).strip().casefold())
        return pages.render("topics.html", firsts=firsts, after=after, last=last)


class Thread(LivePage):
    """A note with its reports and linked notes. A later page goes on with one of the two lists."""

    def get(self, request: Request, id: str) -> HttpResponse:
        root = finding.find_note(id, browsing.with_links())
        shown: dict[str, Any]
        if report := self.last_report_shown(root):
            shown = {"later_reports": browsing.reports_on([root], REPORTS_SHOWN, report)[root]}
        else:
            linked = browsing.linked_to(root, LINKED_SHOWN, after := self.last_note_shown())
            shown = {
                "first": None if after else _show([root], REPORTS_SHOWN)[0],
                "linked": _show(linked.items, FEW_REPORTS),
                "more_after": linked.has_more and linked.last.uid,
            }
        return pages.render("thread.html", 410 if root.is_withdrawn else 200, note=root, **shown)

    def last_report_shown(self, root: Note) -> Report | None:
        if not (uid := self.parameter("reports_after")):
            return None
        if report := root.reports.filter(uid=uid).first():
            return report
        raise finding.not_found("report", uid)


def _show(notes: list[Note], most_reports: int) -> list[dict[str, Any]]:
    derived = browsing.derived_from(notes, DERIVED_SHOWN)
    reports = browsing.reports_on(notes, most_reports)
    return [
        {
            "note": note,
            "sources": orjson.loads(note.sources or "[]"),
            "links": browsing.links_of(note),
            "derived": derived[note],
            "reports": reports[note],
        }
        for note in notes
    ]
