"""A mixin that gives a project's own `ModelAdmin` a page of who changed what, and when."""

from contextlib import suppress
from typing import Any, NamedTuple

from django.contrib.admin import ModelAdmin
from django.contrib.admin.utils import unquote
from django.contrib.auth import get_user_model
from django.core.exceptions import ImproperlyConfigured, PermissionDenied, ValidationError
from django.db.models import Model
from django.http import HttpRequest, HttpResponse
from django.template.response import TemplateResponse
from django.utils.text import capfirst

from changes.admin.lists import BEFORE
from changes.admin.markup import moment
from changes.capture.relations import tables_of
from changes.feeds import Feed, Source, concrete, registry
from changes.log import history
from changes.models import Event
from changes.utils.json import to_exact_json

PAGE = 50


class Entry(NamedTuple):
    what: str
    when: str
    who: str
    # The rest of its context, by name.
    context: list[tuple[str, str]]
    # Each as field, before and after.
    rows: list[tuple[str, str, str]]
    note: str


class HistoryMixin(ModelAdmin):  # type: ignore[type-arg]
    # A feed or its name. By default, the first that has the model.
    history_feed: Feed | str | None = None

    def history_view(
        self, request: HttpRequest, object_id: str, extra_context: Any = None
    ) -> HttpResponse:
        if (record := self.get_object(request, unquote(object_id))) is None:
            return super().history_view(request, object_id, extra_context)
        if not self.has_view_or_change_permission(request, record):
            raise PermissionDenied
        source = self._history_source()
        events = history.events_of(source.feed, source.model, _id_in(source, record))
        if (before := request.GET.get(BEFORE, "")[:18]).isdecimal():
            events = events.filter(position__lt=int(before))
        # One more, since a change is measured from the event before it.
        stored = list(events.order_by("-position")[: PAGE + 1])
        explained = history.explained(source.feed, stored[::-1])[::-1]
        names = _user_names([it["context"].get("user") for it in explained])
        entries = [
            _entry(event, it, names, is_first=event is stored[-1])
            for event, it in zip(stored[:PAGE], explained, strict=False)
        ]
        request.current_app = self.admin_site.name
        context = {
            **self.admin_site.each_context(request),
            "title": f"Change history: {record}",
            "subtitle": None,
            "module_name": capfirst(self.opts.verbose_name_plural),
            "object": record,
            "opts": self.opts,
            "entries": entries,
            "older": stored[PAGE:] and f"?{BEFORE}={stored[PAGE - 1].position}",
        }
        template = "admin/changes/record_history.html"
        return TemplateResponse(request, template, context | (extra_context or {}))

    def _history_source(self) -> Source:
        wanted = getattr(self.history_feed, "name", self.history_feed)
        feeds = [it for it in registry.values() if wanted in (None, it.name)]
        # The model itself comes before its parents.
        for model in tables_of(self.model):
            for source in (it for feed in feeds for it in feed.sources):
                if concrete(source.model) is model:
                    return source
        subject = f"The feed {wanted!r} does not have" if wanted else "No feed has"
        raise ImproperlyConfigured(f"{subject} {self.opts.label}, so it has no history.")


def _id_in(source: Source, record: Model) -> str:
    # A multi-table child may have another primary key than its parent.
    if source.key == "pk":
        return str(getattr(record, source.model._meta.pk.attname))
    return source.record_id(record)


def _entry(event: Event, told: dict[str, Any], names: dict[str, str], *, is_first: bool) -> Entry:
    context, previous, data = dict(told["context"]), told["previous"], told.get("data")
    data, change = data if isinstance(data, dict) else {}, told.get("change", event.type)
    user, note = context.pop("user", None), ""
    if told.get("erased"):
        rows, note = [], "Its values were erased."
    elif change.endswith("deleted"):
        rows = [(name, _shown(value), "") for name, value in data.items()]
    elif change.endswith("created"):
        rows = [(name, "", _shown(value)) for name, value in data.items()]
    elif is_first:
        rows = [(name, "", _shown(data.get(name))) for name in told.get("changed", data)]
        note = "The values before it are not stored."
    else:
        rows = [(name, _shown(old), _shown(data.get(name))) for name, old in previous.items()]
    if user is not None:
        who = names.get(str(user)) or f"user {_shown(user)}"
    else:
        who = "" if event.xact is None else "no known user"
    rest = [(name, _shown(value)) for name, value in context.items() if value is not None]
    return Entry(capfirst(change), moment(event.occurred_at), who, rest, rows, note)


def _user_names(keys: list[Any]) -> dict[str, str]:
    """By the text of each key that is a user's."""
    users, valid = get_user_model(), list[Any]()
    for key in keys:
        with suppress(ValidationError):
            valid += [users._meta.pk.clean(key, None)] if type(key) in (int, str) else []
    return {str(it.pk): it.get_username() for it in users._base_manager.filter(pk__in=valid)}


def _shown(value: object) -> str:
    return value if isinstance(value, str) and value else to_exact_json(value).decode()
