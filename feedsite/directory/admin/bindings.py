import base64
import json
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from cryptography import x509
from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest

from changes.admin.declaring import Done, Verb
from changes.admin.markup import Table, many, moment, verbatim
from feedsite.assertion_format import bundle_hash
from feedsite.directory import publishing
from feedsite.directory.actions import bindings
from feedsite.directory.admin import effects, forms
from feedsite.directory.admin.base import AnnouncedAdmin, state_in
from feedsite.directory.models import Binding, Organization
from feedsite.directory.spiffe import bundles

HIDDEN = "This is a test binding, which this node never publishes."


class Under(admin.SimpleListFilter):
    """A claim's or a delegation's page links here."""

    title = "domain"
    parameter_name = "under"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(domain, f"Under {domain}")] if (domain := self.value()) else []

    def queryset(self, request: HttpRequest, queryset: QuerySet[Binding]) -> QuerySet[Binding]:
        return queryset.filter(bindings.under(str(self.value()).replace("\0", "")))


@admin.register(Binding)
class BindingAdmin(AnnouncedAdmin):
    name_field = "trust_domain"
    list_display = ("trust_domain", "state", "owner", "version", "environment")
    list_filter = ("state", Under)
    search_fields = ("trust_domain", "organization__name")
    fields = (
        *("id", "trust_domain", "state", "last_change", "organization", "version"),
        *("environment", "events", "bundle_sha256", "its_bundle"),
    )

    def environment(self, binding: Binding) -> str:
        return "test" if binding.is_test else "production"

    @admin.display(description="bundle")
    def its_bundle(self, binding: Binding) -> list[str]:
        outdated = ["A restore brought this back after it had been replaced. Set the right one."]
        text = verbatim(json.dumps(json.loads(binding.bundle), indent=2))
        return [*outdated * binding.is_bundle_outdated, text]

    @Verb("Register a binding", form=forms.BindingForm, permissions="add_{model}")
    def create(
        self,
        request: HttpRequest,
        organization: Organization,
        trust_domain: str,
        bundle: str,
        test: bool,
    ) -> Done:
        """The binding stays pending, and unpublished, until you activate it."""
        action = partial(bindings.bind, organization.pk, trust_domain, bundle.encode(), test=test)
        message = "Registered a pending binding on {.trust_domain}."
        return effects.perform(message, action, is_new=True)

    def to_activate(self, binding: Binding) -> Iterable[str | Table]:
        promise = HIDDEN if _is_hidden(binding) else "Relying parties will get its bundle."
        return effects.rehearse(binding, partial(bindings.activate, binding.pk), promise)

    @Verb("Activate", when=state_in("pending", "suspended"), preview=to_activate)
    def activate(self, request: HttpRequest, binding: Binding) -> Done:
        """The organization must own the name."""
        message = "Activated the binding on {.trust_domain}." + f" {HIDDEN}" * _is_hidden(binding)
        return effects.perform(message, partial(bindings.activate, binding.pk))

    def to_set(self, binding: Binding, bundle: str = "") -> Iterable[str | Table]:
        if not bundle:
            yield "You will see which keys come and go before anything changes."
        elif bundle != binding.bundle:
            bindings.check_sequence(binding, bundles.parse(bundle.encode()))
            gone, new = bundles.difference(binding.bundle, bundle)
            rows = [("Removed", *_describe(key)) for key in gone]
            rows += [("Added", *_describe(key)) for key in new]
            kept = len(json.loads(bundle)["keys"]) - len(new)
            # The digest ties the confirmation to this very bundle.
            footer = f"Kept: {many(kept, 'key')}. SHA-256 {bundle_hash(bundle)}."
            yield Table(
                "Keys that come and go",
                ("Change", "Use", "Type", "Name", "Public key"),
                rows,
                footer,
            )

    @Verb("Set bundle", when=state_in(*bindings.OPEN), form=forms.BundleForm, preview=to_set)
    def set_bundle(self, request: HttpRequest, binding: Binding, bundle: str) -> Done:
        """A bundle that equals the present one changes nothing. A lower sequence is refused."""
        gone, new = bundles.difference(binding.bundle, bundle)
        keys = f"{many(len(new), 'key')} added, {len(gone)} removed."
        action = partial(bindings.set_bundle, binding.pk, bundle.encode())
        return effects.perform("Set the bundle of {.trust_domain}: " + keys, action)

    def to_suspend(self, binding: Binding, **fields: str) -> Iterable[str]:
        yield self.loss(binding)

    def loss(self, binding: Binding) -> str:
        if binding.state != Binding.State.ACTIVE or _is_hidden(binding):
            return "No relying party gets its keys now, so none will lose any."
        return f"Relying parties will get no keys for {binding.trust_domain}."

    @Verb("Suspend", when=state_in("active"), form=forms.OptionalReasonForm, preview=to_suspend)
    def suspend(self, request: HttpRequest, binding: Binding, reason: str) -> Done:
        """You can activate it again."""
        action = partial(bindings.suspend, binding.pk)
        return effects.perform("Suspended the binding on {.trust_domain}.", action, reason)


def _is_hidden(binding: Binding) -> bool:
    return binding.is_test and not publishing.is_test_node(publishing.current_epoch())


def _describe(key: dict[str, Any]) -> tuple[str, str, str, str]:
    name = key.get("kid", "")
    if key["use"] == "x509-svid":
        certificate = x509.load_der_x509_certificate(base64.b64decode(key["x5c"][0]))
        name = (
            f"Serial {certificate.serial_number:x}, until {moment(certificate.not_valid_after_utc)}"
        )
        # Some subjects are in encodings that cannot be read.
        with suppress(ValueError):
            name += f": {certificate.subject.rfc4514_string()}"
    return key["use"], key.get("crv", key["kty"]), name, (key.get("x") or key["n"])[:12] + "…"
