"""Buttons that lead to a confirmation page, which calls an action on POST."""

import inspect
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from django.contrib.admin import helpers
from django.contrib.admin.utils import quote
from django.core.exceptions import ValidationError
from django.db.models import Model, QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import URLPattern, path, reverse
from django.utils.http import urlencode

from changes.admin.confirmation_page import CHOSEN, Confirming
from changes.admin.markup import moment
from changes.admin.records import RecordAdmin
from changes.admin.verb_declaration import Verb
from changes.backends import backend
from changes.utils.text import many


class VerbAdmin(RecordAdmin):
    def fingerprint(self, record: Any) -> object:
        """The record's state. If it changes, an open confirmation page refuses to act."""
        return None

    def standing(self, record: Any) -> str:
        """Say what last happened to the record, for a user whose page is out of date."""
        if not (last := record and self.history(record).order_by("pk").last()):
            return ""
        at, by, what = self.history_row(last)
        return f"The last thing done to it here, by {by} at {moment(at)}: {what}"

    def records_with_keys(self, records: QuerySet[Any], ids: Iterable[str]) -> list[Any]:
        """Fetch the records in one query, ignoring any id that is not a valid key."""
        keys = []
        for id in (it for it in ids if "\0" not in it):
            with suppress(ValidationError):
                keys.append(self.opts.pk.clean(id, None))
        if isinstance(related := self.list_select_related, list | tuple):
            records = records.select_related(*related)
        return list(records.filter(pk__in=keys).order_by("pk"))

    def lock(self, records: Sequence[Model]) -> None:
        """Lock the records, so that their fingerprints hold until the verb commits."""
        rows = self.model._default_manager.filter(pk__in=[record.pk for record in records])
        backend.transactions.limit_idleness()
        list(rows.select_for_update(no_key=True).order_by("pk").values_list("pk"))

    @cached_property
    def verbs(self) -> dict[str, Verb]:
        members = [item for cls in type(self).__mro__ for item in vars(cls).items()]
        return {name: m.verb for name, m in members if inspect.isfunction(m) and hasattr(m, "verb")}

    def get_urls(self) -> list[URLPattern]:
        view, ours = self.admin_site.admin_view(self.verb_view), []
        for name, verb in self.verbs.items():
            route = self.route(name).partition(":")[2]
            if verb.when:
                ours.append(path(f"<object_id>/do/{name}/", view, {"name": name}, route))
            if verb.many or not verb.when:
                ours.append(path(f"do/{name}/", view, {"name": name}, route))
        return ours + super().get_urls()

    def allowed(self, request: HttpRequest) -> dict[str, Verb]:
        app, model = self.opts.app_label, self.opts.model_name
        return {
            name: verb
            for name, verb in self.verbs.items()
            if request.user.has_perms(
                [f"{app}.{it.format(model=model)}" for it in verb.permissions.split()]
            )
        }

    def verb_url(self, request: HttpRequest, name: str, record: Any = None, **query: Any) -> str:
        url = reverse(self.route(name), args=[quote(record.pk)] if record else [])
        parts = [self.get_preserved_filters(request), urlencode(query, doseq=True)]
        return f"{url}?{'&'.join(filter(None, parts))}".removesuffix("?")

    def buttons(self, request: HttpRequest, record: Any = None) -> list[tuple[str, str]]:
        found = [
            (verb.label, self.verb_url(request, name, record))
            for name, verb in self.allowed(request).items()
            if (verb.when and verb.when(record) if record else not verb.when)
        ]
        if record and any(verb.when for verb in self.verbs.values()):
            found.append(("History", reverse(self.route("history"), args=[quote(record.pk)])))
        return found

    def get_actions(self, request: HttpRequest) -> dict[str, Any]:
        verbs = self.allowed(request).items()
        return {name: (None, name, verb.label) for name, verb in verbs if verb.many}

    def response_action(
        self, request: HttpRequest, queryset: QuerySet[Any], *args: Any, **kwargs: Any
    ) -> HttpResponse | None:
        """Redirect to the confirmation page with the ticked records that pass the filters."""
        if (name := request.POST.get("action")) not in self.get_actions(request):
            self.message_user(request, "Choose an action.", "warning")
            return None
        ticked = set(request.POST.getlist(helpers.ACTION_CHECKBOX_NAME))
        chosen = [record.pk for record in self.records_with_keys(queryset, ticked)]
        if gone := len(ticked) - len(chosen):
            said = f"Left out {many(gone, 'ticked record')} that the list no longer holds."
            self.message_user(request, said, "warning")
        return redirect(self.verb_url(request, str(name), **{CHOSEN: chosen})) if chosen else None

    def verb_view(self, request: HttpRequest, name: str, object_id: str = "") -> HttpResponse:
        return Confirming(self, request, name, object_id).respond()
