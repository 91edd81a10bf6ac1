import json
from collections.abc import Iterable
from functools import partial
from typing import Any

from django.contrib import admin
from django.http import HttpRequest

from changes.admin.markup import Table, counted, verbatim, warning
from changes.admin.verb_declaration import Done, Verb
from changes.errors import Refusal
from changes.log.status import count
from changes.utils.text import many, printable
from feedsite.directory import bundle_warnings, publishing
from feedsite.directory.actions import bindings, history
from feedsite.directory.admin import bundle_tables, effects, filters, forms
from feedsite.directory.admin.base import AnnouncedAdmin, entered_state, state_in
from feedsite.directory.models import Binding, Organization
from feedsite.directory.spiffe import bundles

HIDDEN = "This is a test binding, which this node never publishes."
MOST_CHANGES_SHOWN = 20


@admin.register(Binding)
class BindingAdmin(AnnouncedAdmin):
    name_field = "trust_domain"
    list_display = ("trust_domain", "state", "owner", "version", "environment")
    list_filter = ("state", filters.ByOrganization, filters.Under)
    search_fields = ("trust_domain", "organization__name")
    fields = (
        *("id", "trust_domain", "state", "last_change", "organization", "version"),
        *("environment", "events", "lowest_sequence", "bundle_sha256", "its_bundle"),
    )

    def environment(self, binding: Binding) -> str:
        return "test" if binding.is_test else "production"

    @admin.display(description="lowest sequence accepted")
    def lowest_sequence(self, binding: Binding) -> str:
        return binding.sequence

    @admin.display(description="bundle")
    def its_bundle(self, binding: Binding) -> list[str]:
        outdated = ["A restore brought this back after it had been replaced. Set the right one."]
        lines = json.dumps(json.loads(binding.bundle), indent=2, ensure_ascii=False).split("\n")
        text = verbatim("\n".join(map(printable, lines)))
        warnings = map(warning, bundle_warnings.for_activation(binding.bundle))
        return [*outdated * binding.is_bundle_outdated, *warnings, text]

    def related(self, request: HttpRequest, binding: Binding) -> Iterable[Table]:
        yield bundle_tables.keys(binding)

    def to_create(self, bundle: str = "", **fields: Any) -> Iterable[Table]:
        if bundle:
            parsed = bundles.parse(bundle.encode())
            yield from bundle_tables.warnings(bundle_warnings.for_new_binding(parsed))

    @Verb(
        "Register a binding", form=forms.BindingForm, permissions="add_{model}", preview=to_create
    )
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
        caveat = " ".join(bundle_warnings.for_activation(binding.bundle))
        promise = warning(caveat) if caveat else "Relying parties will get its bundle."
        promise = HIDDEN if _is_hidden(binding) else promise
        yield from effects.rehearse(binding, partial(bindings.activate, binding.pk), promise)
        yield from self.bundle_changes(binding)
        yield bundle_tables.keys(binding)

    def bundle_changes(self, binding: Binding) -> Iterable[Table]:
        """Those since it was suspended or registered."""
        since = entered_state(binding)
        entries = history.of(binding).filter(
            change=bindings.BUNDLE_SET, pk__gt=since.pk if since else 0
        )
        if rows := [*map(self.history_row, entries.reverse()[:MOST_CHANGES_SHOWN])]:
            title = f"Its bundle changed while it was {binding.state}"
            footer = f"{counted(count(entries), 'change')}, newest first. Its History has each."
            yield Table(title, self.history_headings, rows, footer)

    @Verb("Activate", when=state_in("pending", "suspended"), preview=to_activate)
    def activate(self, request: HttpRequest, binding: Binding) -> Done:
        """The organization must own the name."""
        more = [HIDDEN] if _is_hidden(binding) else bundle_warnings.for_activation(binding.bundle)
        message = " ".join(["Activated the binding on {.trust_domain}.", *more])
        return effects.perform(message, partial(bindings.activate, binding.pk))

    def to_set(
        self, binding: Binding, bundle: str = "", reset_reason: str = ""
    ) -> Iterable[str | Table]:
        if not bundle:
            yield "You will see which keys come and go before anything changes."
            return
        parsed = bundles.parse(bundle.encode())
        if not reset_reason:
            try:
                bindings.check_sequence(binding, parsed)
            except Refusal:
                # The action will say why.
                return
        resets = bool(reset_reason) and (parsed.sequence or 0) < int(binding.sequence)
        if resets or bundle != binding.bundle or binding.is_bundle_outdated:
            yield from bundle_tables.warnings(bundle_warnings.for_replacement(binding, parsed))
            yield from bundle_tables.replacement(binding, parsed, resets=resets)

    @Verb("Set bundle", when=state_in(*bindings.OPEN), form=forms.SetBundleForm, preview=to_set)
    def set_bundle(
        self, request: HttpRequest, binding: Binding, bundle: str, reset_reason: str
    ) -> Done:
        """The same bundle again changes nothing. A lower sequence needs a reset."""
        gone, new = bundles.difference(binding.bundle, bundle)
        keys = f"{many(len(new), 'key')} added, {len(gone)} removed."
        message = "Set the bundle of {0.trust_domain}: " + keys
        message += " The lowest sequence accepted is now {0.sequence}." * bool(reset_reason)
        action = partial(
            bindings.set_bundle, binding.pk, bundle.encode(), reset_reason=reset_reason or None
        )
        return effects.perform(message, action)

    def to_suspend(self, binding: Binding, **fields: str) -> Iterable[str]:
        yield self.loss(binding)

    def loss(self, binding: Binding) -> str:
        if binding.state != Binding.State.ACTIVE or _is_hidden(binding):
            return "No relying party gets its keys now, so none will lose any."
        return (
            f"Relying parties will lose every key of {binding.trust_domain}. "
            "They will get a placeholder authority, which vouches for nobody."
        )

    @Verb("Suspend", when=state_in("active"), form=forms.OptionalReasonForm, preview=to_suspend)
    def suspend(self, request: HttpRequest, binding: Binding, reason: str) -> Done:
        """You can activate it again."""
        action = partial(bindings.suspend, binding.pk)
        return effects.perform("Suspended the binding on {.trust_domain}.", action, reason)


def _is_hidden(binding: Binding) -> bool:
    return binding.is_test and not publishing.is_test_node(publishing.current_epoch())
