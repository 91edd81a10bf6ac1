"""The page for a row that removes itself once its work is done, as a held record does."""

from collections.abc import Callable, Iterable
from typing import Any

from django.contrib.admin.models import LogEntry
from django.http import Http404, HttpRequest, HttpResponse
from django.urls import reverse

from changes.admin.markup import Link
from changes.admin.verbs import VerbAdmin


class TransientAdmin(VerbAdmin):
    """A redirect, an open page or "Recent actions" may lead to a row that has since gone."""

    gone_title: str
    why_gone: str

    def links_after(self, last: LogEntry) -> Iterable[str | Link]:
        """Where to go instead. `last` is the last thing that an operator did to the row."""
        return ()

    def change_view(
        self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any
    ) -> HttpResponse:
        return self._unless_gone(super().change_view, request, object_id)

    def history_view(
        self, request: HttpRequest, object_id: str, extra_context: Any = None
    ) -> HttpResponse:
        return self._unless_gone(super().history_view, request, object_id)

    def verb_view(self, request: HttpRequest, name: str, object_id: str = "") -> HttpResponse:
        return self._unless_gone(super().verb_view, request, object_id, name=name)

    def _unless_gone(
        self, view: Callable[..., HttpResponse], request: HttpRequest, object_id: str, **more: str
    ) -> HttpResponse:
        try:
            return view(request, object_id=object_id, **more)
        except Http404:
            if object_id and not object_id.isdecimal():
                raise
        last = self.history(self.model(pk=object_id)).order_by("pk").last()
        links = [self.show(request, it) for it in self.links_after(last)] if last else []
        context = {
            "paragraphs": [self.why_gone, *links],
            "back": self.list_url(request) or reverse(f"{self.admin_site.name}:index"),
        }
        return self.page(request, "admin/changes/moot.html", self.gone_title, **context)
