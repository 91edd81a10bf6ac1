import json
from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse

from changes.admin.epochs import ReasonForm
from changes.admin.markup import copyable, events_link, verbatim
from changes.admin.verbs import VerbAdmin, verb
from feedsite.directory import forms
from feedsite.directory.actions import bindings, claims, history, organizations, rechecks
from feedsite.directory.actions.revoking import revoke
from feedsite.directory.models import Binding, Claim, Delegation, Organization, Record

Request = HttpRequest


def state_in(*states: str) -> Any:
    return lambda record: record.state in states


class DirectoryAdmin(VerbAdmin):
    def verb_view(self, request: Request, name: str, object_id: str = "") -> HttpResponse:
        with history.acting(history.By.OPERATOR, request.user.get_username()):
            return super().verb_view(request, name, object_id)


@admin.register(Organization)
class OrganizationAdmin(DirectoryAdmin):
    list_display = fields = ("id", "name", "has_key", "created_at")
    search_fields = ("id", "name__icontains")

    @verb("Add organization", form=forms.OrganizationForm, permission="add_{model}")
    def create(self, request: Request, name: str) -> Record:
        """An organization can then claim domains and bind trust domains."""
        return organizations.add(name)

    @admin.display(boolean=True)
    def has_key(self, organization: Organization) -> bool:
        return bool(organization.key_hash)

    @verb("Rename", when=lambda organization: True, form=forms.OrganizationForm)
    def rename(self, request: Request, organization: Organization, name: str) -> None:
        """Its id stays, and no event is published."""
        organizations.rename(organization.pk, name)

    @verb("Issue key", when=lambda organization: True)
    def issue_key(self, request: Request, organization: Organization) -> HttpResponse:
        """With it, the organization can set its own bindings' bundles, and nothing else.

        Any earlier key stops working. The next page shows the new one, once.
        """
        return self.show_secret(request, "Key", *organizations.issue_key(organization.pk))

    @verb("Revoke key", when=lambda organization: organization.key_hash)
    def revoke_key(self, request: Request, organization: Organization) -> None:
        """The key stops working at once. The bundles that it set stay."""
        organizations.revoke_key(organization.pk)


class AnnouncedAdmin(DirectoryAdmin):
    list_filter = ("state",)
    list_select_related = ("organization",)
    search_help_text = "A whole id, name or organization id."

    def search(self, records: QuerySet[Any], term: str) -> QuerySet[Any]:
        return super().search(records, term.lower())

    def caption(self, record: Claim | Delegation | Binding) -> str:
        name = record.trust_domain if isinstance(record, Binding) else record.domain
        return f"{name}, of {record.organization.name} ({record})"

    def events(self, record: Record) -> str:
        return events_link(record.pk)

    @verb("Revoke", when=lambda record: record.state != "revoked")
    def revoke(self, request: Request, record: Record) -> None:
        """This is final. A claim takes its delegations with it, and an organization that loses
        a name has its bindings there suspended.
        """
        revoke(record.pk)


@admin.register(Claim)
class ClaimAdmin(AnnouncedAdmin):
    list_display = ("domain", "state", "organization", "verified_by")
    search_fields = ("id", "domain", "organization__pk")
    fields = (
        *("domain", "state", "organization", "record_name", "record_value", "zone_line"),
        *("verified_by", "verified_at", "reason", "recheck_at", "absent_since", "events"),
    )

    @admin.display(description="TXT name")
    def record_name(self, claim: Claim) -> str:
        return copyable(claim.txt_name)

    @admin.display(description="TXT value")
    def record_value(self, claim: Claim) -> str:
        return copyable(claim.txt_value)

    @admin.display(description="in a zone file")
    def zone_line(self, claim: Claim) -> str:
        return copyable(f'{claim.txt_name}. IN TXT "{claim.txt_value}"')

    @verb("Claim a domain", form=forms.ClaimForm, permission="add_{model}")
    def create(self, request: Request, organization: Organization, domain: str) -> Record:
        """The claim reserves nothing until it is verified. The next page shows its TXT record."""
        return claims.claim(organization.pk, domain)

    @verb("Verify by DNS", when=lambda it: it.state != "revoked" and not it.recheck_at)
    def verify(self, request: Request, claim: Claim) -> None:
        """Looks up the TXT record now. Success revokes any earlier claim on this domain."""
        claims.verify(claim.pk)

    @verb("Verify by operator", when=state_in("pending", "lapsed"), form=ReasonForm)
    def vouch(self, request: Request, claim: Claim, reason: str) -> None:
        """Takes your word in place of DNS, and revokes any earlier claim on this domain."""
        claims.verify(claim.pk, operator_reason=reason)

    @verb("Recheck", when=lambda claim: claim.recheck_at)
    def recheck(self, request: Request, claim: Claim) -> None:
        """Looks up the TXT record now. The claim lapses if it has been absent for 7 days."""
        for outcome, ids in rechecks.recheck([claim]).items():
            if ids:
                level = "info" if outcome == "present" else "warning"
                self.message_user(request, f"Result of the lookup: {outcome}.", level)

    @verb(
        "Delegate",
        when=state_in("verified"),
        form=forms.DelegationForm,
        permission="add_delegation",
    )
    def delegate(
        self, request: Request, claim: Claim, organization: Organization, subdomain: str
    ) -> Record:
        """The subdomain changes owner, and its former owner's bindings there are suspended."""
        return claims.delegate(claim.pk, subdomain, organization.pk)


@admin.register(Delegation)
class DelegationAdmin(AnnouncedAdmin):
    list_display = ("domain", "state", "organization")
    search_fields = ("id", "domain", "organization__pk")
    fields = ("domain", "state", "organization", "claim", "created_at", "events")


@admin.register(Binding)
class BindingAdmin(AnnouncedAdmin):
    list_display = ("trust_domain", "state", "organization", "version", "environment")
    search_fields = ("id", "trust_domain", "organization__pk")
    fields = (
        *("trust_domain", "state", "organization", "version", "environment", "events"),
        *("bundle_sha256", "its_bundle"),
    )

    def environment(self, binding: Binding) -> str:
        return "test" if binding.is_test else "production"

    @admin.display(description="bundle")
    def its_bundle(self, binding: Binding) -> str:
        return verbatim(json.dumps(json.loads(binding.bundle), indent=2))

    @verb("Register a binding", form=forms.BindingForm, permission="add_{model}")
    def create(
        self,
        request: Request,
        organization: Organization,
        trust_domain: str,
        bundle: bytes,
        test: bool,
    ) -> Record:
        """The binding stays pending, and unpublished, until you activate it."""
        return bindings.bind(organization.pk, trust_domain, bundle, test=test)

    @verb("Activate", when=state_in("pending", "suspended"))
    def activate(self, request: Request, binding: Binding) -> None:
        """Relying parties will get this bundle. The organization must own the name."""
        bindings.activate(binding.pk)

    @verb("Set bundle", when=state_in(*bindings.OPEN), form=forms.BundleForm)
    def set_bundle(self, request: Request, binding: Binding, bundle: bytes) -> None:
        """The same keys, sequence and hint change nothing. A lower sequence is refused."""
        bindings.set_bundle(binding.pk, bundle)

    @verb("Suspend", when=state_in("active"))
    def suspend(self, request: Request, binding: Binding) -> None:
        """Relying parties will get no bundle until you activate it again."""
        bindings.suspend(binding.pk)
