"""The page that confirms a verb. Each confirmation acts once, and only on what it showed.

The page carries a token, which is stored with the outcome in the verb's own transaction.
"""

import secrets
from contextlib import nullcontext
from typing import Any

from django.contrib.admin.utils import unquote
from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.db.models import Model
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseNotAllowed
from django.shortcuts import redirect
from django.urls import reverse

from changes.admin.markup import Link, Table, copyable, moment
from changes.admin.records import FILTERS
from changes.admin.verb_declaration import Done, Live, Part, RecordForm, Verb, paragraphs
from changes.errors import Refusal
from changes.models import Confirmation
from changes.utils.ids import digest
from changes.utils.text import many

TOKEN, CHOSEN = "once", "id"
METHODS = ("GET", "HEAD", "POST")


class Unseen(Exception):
    """The records that the verb would act on differ from what the page showed."""


class Confirming:
    def __init__(self, admin: Any, request: HttpRequest, name: str, object_id: str) -> None:
        if name not in admin.allowed(request):
            raise PermissionDenied
        self.admin, self.request, self.method = admin, request, getattr(admin, name)
        self.verb: Verb = admin.verbs[name]
        ticked = request.GET.getlist(CHOSEN)[: 2 * admin.list_per_page] if self.verb.many else []
        self.ids = [unquote(object_id)] if object_id else sorted(set(ticked))
        self.is_from_list = not object_id
        self.token = request.POST.get(TOKEN) or request.GET.get(TOKEN) or secrets.token_hex(16)
        self.key = digest(self.token, request.path_info, *self.ids)
        self.is_sent = request.method == "POST"
        self.form = (
            self.verb.form(request.POST, request.FILES) if self.is_sent else self.verb.form()
        )
        self.load()
        if isinstance(self.form, RecordForm) and self.records:
            self.form.fit(self.records[0])

    def load(self) -> None:
        records = self.admin.get_queryset(self.request)
        self.found: list[Model] = self.admin.records_with_keys(records, self.ids)
        self.records = [it for it in self.found if self.verb.when and self.verb.when(it)]

    @property
    def subject(self) -> list[Any]:
        """The verb's record argument, in a list that is empty if the verb takes none."""
        return [self.records] if self.verb.many else self.records

    @property
    def is_moot(self) -> bool:
        return bool(self.verb.when) and not self.records

    def respond(self) -> HttpResponse:
        if self.request.method not in METHODS:
            return HttpResponseNotAllowed(METHODS)
        if earlier := Confirmation.objects.filter(pk=self.key).first():
            return self.repeated(earlier)
        if self.verb.when and not (self.found or self.is_sent):
            raise Http404
        try:
            if self.form.is_valid():
                return self.act()
        except Refusal as refusal:
            self.form.add_error(None, refusal.message)
        except Unseen:
            pass
        return self.moot() if self.is_moot else self.question()

    def act(self) -> HttpResponse:
        with transaction.atomic() if self.verb.atomic else nullcontext():
            # A second request with this token waits here for the first one's commit.
            by = {"operator": self.request.user.get_username()}
            mine, is_first = Confirmation.objects.get_or_create(pk=self.key, defaults=by)
            if not is_first:
                return self.repeated(mine)
            try:
                done = self.call()
            except (Refusal, Unseen):
                if not self.verb.atomic:
                    mine.delete()
                raise
            mine.outcome = done.message + self.skipped()
            if done.secret:
                mine.outcome += f" Its {done.secret[0].lower()} was shown then, and only then."
            mine.save()
            if done.changed:
                self.add_history(done)
        return self.result(done)

    def call(self) -> Done:
        if self.verb.atomic:
            self.admin.lock(self.records)
            self.load()
        if self.is_moot or self.is_stale() or self.is_unseen(self.preview()):
            raise Unseen
        done: Done = self.method(self.request, *self.subject, **self.form.cleaned_data)
        return done

    def add_history(self, done: Done) -> None:
        # A bulk verb's message also counts other records, so the history gets the label.
        what = f"{self.verb.label}." if self.verb.many else done.message
        for record in done.touched or ([done.record] if done.record else self.records):
            self.admin.add_history(self.request, record, what)

    def fingerprint(self) -> str:
        """A digest of the record's state, to detect a page that is out of date.

        A bulk verb's digest covers no record: records it no longer applies to are just left out.
        """
        if self.verb.many:
            return digest(self.token)
        record = next(iter(self.records), None)
        own = record and self.verb.fingerprint(record)
        return digest(self.token, self.admin.fingerprint(record), own)

    def is_stale(self) -> bool:
        return self.is_sent and self.request.POST.get("fingerprint") != self.fingerprint()

    def preview(self) -> list[Part]:
        fields = self.form.cleaned_data if self.form.is_valid() else {}
        preview = self.verb.preview
        return list(preview(self.admin, *self.subject, **fields)) if preview else []

    def is_unseen(self, preview: list[Part]) -> bool:
        """Whether `preview` has a row that the page did not show. Fewer rows are harmless."""
        return self.is_sent and not _rows(preview) <= set(self.request.POST.get("seen", "").split())

    def skipped(self) -> str:
        left = len(self.ids) - len(self.records)
        return f" It did not apply to {many(left, 'other')} that you chose." if left else ""

    def question(self) -> HttpResponse:
        preview, notice = self.preview(), ""
        if self.is_stale():
            standing = self.admin.standing(next(iter(self.records), None))
            notice = f"This page was out of date, so nothing was done. {standing}"
        elif self.form.is_valid() and self.is_unseen(preview):
            notice = "Nothing has been done yet. Check what would change, and confirm again."
        query = self.request.GET.copy()
        query[TOKEN] = self.token
        context = {
            "paragraphs": [
                *paragraphs(self.method),
                *(
                    self.admin.show(self.request, it)
                    for it in preview
                    if it and not isinstance(it, Table)
                ),
            ],
            "tables": [
                self.admin.shown(self.request, it) for it in preview if isinstance(it, Table)
            ],
            "notice": notice,
            "form": self.form,
            "hidden": {
                TOKEN: self.token,
                "fingerprint": self.fingerprint(),
                "seen": " ".join(_rows(preview)),
            },
            "address": f"?{query.urlencode()}",
        }
        return self.page("verb.html", **context)

    def result(self, done: Done) -> HttpResponse:
        if done.secret:
            # Show the secret on the page itself, since a Django message would put it in a cookie.
            name, text = done.secret
            record = self.admin.show(self.request, done.record or self.records[0])
            context = {"message": done.message, "name": name, "secret": copyable(text)}
            return self.page("secret.html", record=record, **context)
        level = "success" if done.changed and done.is_good else "warning"
        self.admin.message_user(self.request, done.message + self.skipped(), level)
        self.load()
        return redirect((done.record and self.url_of(done.record)) or self.back())

    def repeated(self, earlier: Confirmation) -> HttpResponse:
        outcome = earlier.outcome or "It is still under way, or was cut short."
        when = f"{earlier.operator} confirmed this already, at {moment(earlier.at)}"
        query = self.request.GET.copy()
        query.pop(TOKEN, None)
        anew = not self.is_moot and f"{self.request.path}?{query.urlencode()}"
        said = [f"{when}, so nothing more was done. The outcome then:", outcome]
        return self.page("moot.html", paragraphs=said, anew=anew)

    def moot(self) -> HttpResponse:
        standings = [*map(self.admin.standing, self.found)] or ["Its record has been removed."]
        said = f"Nothing was done, since “{self.verb.label}” does not apply now."
        return self.page("moot.html", paragraphs=[said, *standings])

    def url_of(self, record: Model) -> str | None:
        url: str | None = self.admin.url_of(self.request, Link("", type(record), record.pk))
        return url

    def back(self) -> str:
        """The URL that the user came from, or the admin's index if they may not view it."""
        to_list = self.is_from_list or FILTERS in self.request.GET or not self.found
        url = self.admin.list_url(self.request) if to_list else self.url_of(self.found[0])
        return url or reverse(f"{self.admin.admin_site.name}:index")

    def page(self, template: str, **context: Any) -> HttpResponse:
        if len(self.found) == 1:
            context.setdefault("record", self.admin.show(self.request, self.found[0]))
        page: HttpResponse = self.admin.page(
            self.request, f"admin/changes/{template}", self.verb.label, back=self.back(), **context
        )
        return page


def _rows(preview: list[Part]) -> set[str]:
    tables = [part for part in preview if isinstance(part, Table)]
    rows = [row for table in tables for row in ([table.footer], *table.rows)]
    return {digest(*(it for it in row if not isinstance(it, Live))) for row in rows}
