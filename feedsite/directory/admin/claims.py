from collections.abc import Iterable
from functools import partial
from typing import Any

from django.contrib import admin
from django.db.models import Q, QuerySet
from django.http import HttpRequest

from changes.admin.markup import Table, copyable, moment, warning
from changes.admin.search_terms import Term
from changes.admin.verb_declaration import Done, Verb
from changes.errors import Refusal
from feedsite.directory.actions import claims, rechecks
from feedsite.directory.actions.bindings import under
from feedsite.directory.admin import effects, filters, forms
from feedsite.directory.admin.base import AnnouncedAdmin, state_in
from feedsite.directory.models import Binding, Claim, Delegation, Organization
from feedsite.directory.spiffe.names import ancestry

ABOUT_TO_LAPSE = Q(state=Claim.State.VERIFIED, absent_since__isnull=False)
RECHECKED = {
    "present": "The TXT record of {} is there.",
    "absent": "The TXT record of {} is absent. The claim lapses once it has been so for 7 days.",
    "lapsed": "The TXT record of {} has been absent for 7 days, so the claim has lapsed.",
}


class Lapsing(admin.SimpleListFilter):
    title = "TXT record"
    parameter_name = "lapsing"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [("yes", "Absent: about to lapse")]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Claim]) -> QuerySet[Claim]:
        return queryset.filter(ABOUT_TO_LAPSE) if self.value() else queryset


class GrantAdmin(AnnouncedAdmin):
    search_fields = ("domain", "organization__name")

    def related(self, request: HttpRequest, grant: Claim | Delegation) -> Iterable[Table | None]:
        bindings = Binding.objects.filter(under(grant.domain))
        yield self.listing(request, "binding", bindings, under=grant.domain)

    def whole_matches(self, term: Term) -> list[Q]:
        """A claim or delegation also covers the names under its own."""
        return [*super().whole_matches(term), Q(domain__in=ancestry(term.core.lower()[-255:]))]


@admin.register(Claim)
class ClaimAdmin(GrantAdmin):
    list_display = ("domain", "condition", "owner", "verified_by")
    list_filter = ("state", filters.ByOrganization, Lapsing)
    fields = (
        *("id", "domain", "condition", "last_change", "organization", "record_name"),
        *("record_value", "zone_line", "verified_by", "recheck_at", "absent_since", "events"),
    )

    @admin.display(description="state")
    def condition(self, claim: Claim) -> str:
        if claim.state == Claim.State.VERIFIED and claim.absent_since:
            end = moment(claim.absent_since + rechecks.GRACE)
            return warning(f"verified, but its TXT record is absent: lapses from {end}")
        return claim.state

    @admin.display(description="TXT name")
    def record_name(self, claim: Claim) -> str:
        return copyable(claim.txt_name)

    @admin.display(description="TXT value")
    def record_value(self, claim: Claim) -> str:
        return copyable(claim.txt_value)

    @admin.display(description="in a zone file")
    def zone_line(self, claim: Claim) -> str:
        return copyable(f'{claim.txt_name}. IN TXT "{claim.txt_value}"')

    def related(self, request: HttpRequest, claim: Any) -> Iterable[Table | None]:
        yield self.listing(request, "delegation", claim.delegations.all(), claim=claim.pk)
        yield from super().related(request, claim)

    @Verb("Claim a domain", form=forms.ClaimForm, permissions="add_{model}")
    def create(self, request: HttpRequest, organization: Organization, domain: str) -> Done:
        """The claim reserves nothing until it is verified. The next page shows its TXT record."""
        action = partial(claims.claim, organization.pk, domain)
        return effects.perform("Added a pending claim on {.domain}.", action, is_new=True)

    def to_verify(self, claim: Claim) -> Iterable[str | Table]:
        return effects.rehearse(claim, partial(claims.mark_verified, claim.pk, by_dns=True))

    @Verb(
        "Verify by DNS",
        when=lambda claim: claim.state != "revoked" and not claim.recheck_at,
        preview=to_verify,
        atomic=False,
    )
    def verify(self, request: HttpRequest, claim: Claim) -> Done:
        """Looks up the TXT record now, and verifies the claim if it is there."""
        return effects.perform("Verified {.domain} by DNS.", partial(claims.verify, claim.pk))

    def to_vouch(self, claim: Claim, **fields: str) -> Iterable[str | Table]:
        return effects.rehearse(claim, partial(claims.mark_verified, claim.pk, by_dns=False))

    @Verb(
        "Verify by operator",
        state_in("pending", "lapsed"),
        form=forms.ReasonForm,
        preview=to_vouch,
    )
    def vouch(self, request: HttpRequest, claim: Claim, reason: str) -> Done:
        """Takes your word in place of DNS."""
        action = partial(claims.verify, claim.pk, operator_reason=reason)
        return effects.perform("Verified {.domain} on your word.", action)

    def to_lapse(self, claim: Claim) -> Iterable[str | Table]:
        if rechecks.is_overdue(claim):
            yield "It has been absent for that long. If it still is, the claim lapses now."
            yield from effects.rehearse(
                claim, partial(claims.end_claim, claim.pk, Claim.State.LAPSED)
            )

    @Verb("Recheck", when=lambda claim: claim.recheck_at, preview=to_lapse, atomic=False)
    def recheck(self, request: HttpRequest, claim: Claim) -> Done:
        """Looks up the TXT record now. The claim lapses if it has been absent for 7 days."""
        outcome = rechecks.look_again(claim)
        if outcome != "lapsed" and not Claim.objects.get(pk=claim.pk).recheck_at:
            raise Refusal("The claim ended during the lookup, so nothing was recorded.")
        return Done(RECHECKED[outcome].format(claim.domain), is_good=outcome == "present")

    def to_delegate(self, claim: Claim, **fields: Any) -> Iterable[str | Table]:
        if fields:
            action = partial(
                claims.delegate, claim.pk, fields["subdomain"], fields["organization"].pk
            )
            yield from effects.rehearse(claim, action)

    @Verb(
        "Delegate",
        when=state_in("verified"),
        form=forms.DelegationForm,
        permissions="add_delegation",
        preview=to_delegate,
    )
    def delegate(
        self, request: HttpRequest, claim: Claim, organization: Organization, subdomain: str
    ) -> Done:
        """The subdomain changes owner, and its former owner's bindings there are suspended.

        If there are any, you will see them first.
        """
        action = partial(claims.delegate, claim.pk, subdomain, organization.pk)
        return effects.perform("Delegated {0.domain} to {0.organization}.", action, is_new=True)


@admin.register(Delegation)
class DelegationAdmin(GrantAdmin):
    list_display = ("domain", "state", "owner")
    list_filter = ("state", filters.ByOrganization, filters.ByClaim)
    fields = ("id", "domain", "state", "last_change", "organization", "claim", "events")

    def whole_matches(self, term: Term) -> list[Q]:
        return [*super().whole_matches(term), Q(claim__in=term.pieces)]
