"""Buttons that lead to a confirmation page, which calls an action on POST."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from django import forms
from django.contrib.admin.utils import unquote
from django.core.exceptions import PermissionDenied
from django.db.models import Model
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseNotAllowed
from django.shortcuts import redirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path, reverse

from changes.admin.lists import RecordAdmin
from changes.admin.markup import admin_url, copyable
from changes.errors import Refusal

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Verb:
    label: str
    paragraphs: list[str]
    form: type[forms.Form]
    permission: str
    # Whether a record gets the button. None puts the button on the list instead.
    when: Callable[[Any], bool] | None


def verb(
    label: str,
    *,
    when: Callable[[Any], bool] | None = None,
    form: type[forms.Form] = forms.Form,
    permission: str = "change_{model}",
) -> Callable[[F], F]:
    """Mark a method that takes the request, the record if there is one, and the form's fields.

    Its docstring is the confirmation text. It returns the record to show next, a page, or None.
    """

    def mark(method: F) -> F:
        paragraphs = (inspect.getdoc(method) or "").split("\n\n")
        vars(method)["verb"] = Verb(label, paragraphs, form, permission, when)
        return method

    return mark


class VerbAdmin(RecordAdmin):
    @property
    def verbs(self) -> dict[str, Verb]:
        members = [item for cls in type(self).__mro__ for item in vars(cls).items()]
        return {name: m.verb for name, m in members if inspect.isfunction(m) and hasattr(m, "verb")}

    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view(self.verb_view)
        ours = [
            path(
                f"{'<object_id>/' if verb.when else ''}do/{name}/",
                view,
                {"name": name},
                self.route(name),
            )
            for name, verb in self.verbs.items()
        ]
        return ours + super().get_urls()

    def route(self, name: str) -> str:
        return f"{self.opts.app_label}_{self.opts.model_name}_{name}"

    def may(self, request: HttpRequest, verb: Verb) -> bool:
        codename = verb.permission.format(model=self.opts.model_name)
        return request.user.has_perm(f"{self.opts.app_label}.{codename}")

    def buttons(self, request: HttpRequest, record: Model | None = None) -> list[tuple[str, str]]:
        return [
            (verb.label, reverse(f"admin:{self.route(name)}", args=[record.pk] if record else []))
            for name, verb in self.verbs.items()
            if self.may(request, verb)
            and (verb.when and verb.when(record) if record else not verb.when)
        ]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        return super().changelist_view(request, {"buttons": self.buttons(request)})

    def render_change_form(
        self, request: HttpRequest, context: Any, *args: Any, **kwargs: Any
    ) -> HttpResponse:
        context["buttons"] = self.buttons(request, context["original"])
        return super().render_change_form(request, context, *args, **kwargs)

    def verb_view(self, request: HttpRequest, name: str, object_id: str = "") -> HttpResponse:
        verb = self.verbs[name]
        if not self.may(request, verb):
            raise PermissionDenied
        if request.method not in ("GET", "HEAD", "POST"):
            return HttpResponseNotAllowed(["GET", "HEAD", "POST"])
        record = self.get_object(request, unquote(object_id)) if object_id else None
        if object_id and record is None:
            raise Http404
        back = admin_url(record) or reverse(f"admin:{self.route('changelist')}")

        form = verb.form(request.POST, request.FILES) if request.method == "POST" else verb.form()
        if form.is_valid():
            try:
                result = getattr(self, name)(request, *filter(None, [record]), **form.cleaned_data)
            except Refusal as refusal:
                form.add_error(None, refusal.message)
            else:
                changed = result if isinstance(result, Model) else record
                if changed:
                    self.log_change(request, changed, verb.label)
                if isinstance(result, HttpResponse):
                    return result
                self.message_user(request, f"{verb.label}: done.", "success")
                return redirect(admin_url(changed) or back)
        context = {
            "verb": verb,
            "form": form,
            "back": back,
            "subtitle": record and self.caption(record),
        }
        return self.page(request, "admin/changes/verb.html", verb.label, **context)

    def caption(self, record: Any) -> str:
        """Lets the operator see what is about to change."""
        return str(record)

    def show_secret(
        self, request: HttpRequest, title: str, record: Model, secret: str
    ) -> HttpResponse:
        # On the page itself: a message would put it in a cookie.
        context = {"record": record, "url": admin_url(record), "secret": copyable(secret)}
        return self.page(request, "admin/changes/secret.html", title, **context)

    def page(self, request: HttpRequest, template: str, title: str, **context: Any) -> HttpResponse:
        common = {"title": title, "opts": self.opts, "media": self.media}
        return TemplateResponse(
            request, template, self.admin_site.each_context(request) | common | context
        )
