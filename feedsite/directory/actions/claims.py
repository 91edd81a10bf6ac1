"""Actions that decide who owns a name: organizations, claims and delegations."""

import secrets
from datetime import timedelta

from django.utils import timezone

from changes.errors import Refusal
from changes.utils.ids import new_id
from changes.utils.text import one_line
from feedsite.directory.actions import challenges
from feedsite.directory.actions.bindings import follow_ownership
from feedsite.directory.actions.ownership import owner_of
from feedsite.directory.actions.records import find, locked, move, require
from feedsite.directory.models import Claim, Delegation, Organization
from feedsite.directory.spiffe import names

State = Claim.State
RECHECK_EVERY = timedelta(days=1)


def add_organization(name: str) -> Organization:
    return Organization.objects.create(id=new_id("org"), name=one_line(name, "name", 200))


def claim(organization_id: str, domain: str) -> Claim:
    organization, domain = find(Organization, organization_id), names.normalize(domain)
    if names.is_public_suffix(domain):
        raise Refusal(
            f"{domain} is a public suffix, which nobody can claim. Claim a name under it."
        )
    new = Claim(id=new_id("clm"), domain=domain, txt_value=f"feedsite-{secrets.token_hex(20)}")
    with locked():
        new.organization = organization
        new.save(force_insert=True)
    return new


def verify(claim_id: str, *, operator_reason: str | None = None) -> Claim:
    by_dns = operator_reason is None
    reason = "" if operator_reason is None else one_line(operator_reason, "reason")
    # DNS comes before the lock, so that a slow resolver holds up nobody else.
    claim = _verifiable(claim_id)
    if by_dns and not challenges.is_published(claim.txt_name, claim.txt_value):
        raise Refusal(f"{claim.txt_name} has no TXT record with the value {claim.txt_value}.")

    with locked():
        claim = _verifiable(claim_id)
        for earlier in Claim.objects.filter(domain=claim.domain, state=State.VERIFIED):
            _end(earlier, State.REVOKED)
        claim.reason = reason
        claim.verified_by = "dns" if by_dns else "operator"
        claim.verified_at, claim.absent_since = timezone.now(), None
        claim.recheck_at = claim.verified_at + RECHECK_EVERY if by_dns else None
        move(claim, State.VERIFIED)
        follow_ownership(claim.domain)
    return claim


@locked()
def end_claim(claim_id: str, state: Claim.State = State.REVOKED) -> Claim:
    claim = find(Claim, claim_id)
    require(claim, "revoke", State.PENDING, State.VERIFIED, State.LAPSED)
    _end(claim, state)
    follow_ownership(claim.domain)
    return claim


@locked()
def delegate(claim_id: str, subdomain: str, organization_id: str) -> Delegation:
    claim, name = find(Claim, claim_id), names.normalize(subdomain)
    require(claim, "delegate from", State.VERIFIED)
    if not name.endswith(f".{claim.domain}"):
        raise Refusal(f"{name} is not a subdomain of {claim.domain}.")
    owner = owner_of(name)
    if owner and owner.claim != claim:
        raise Refusal(f"{name} falls under a more specific claim, {owner.claim.pk}.")
    if owner and owner.domain == name:
        raise Refusal(f"{name} is delegated already. Revoke that delegation first.")
    organization = find(Organization, organization_id)
    delegation = Delegation(id=new_id("dlg"), claim=claim, domain=name, organization=organization)
    delegation.save(force_insert=True)
    follow_ownership(name)
    return delegation


@locked()
def revoke_delegation(delegation_id: str) -> Delegation:
    delegation = find(Delegation, delegation_id)
    require(delegation, "revoke", Delegation.State.ACTIVE)
    move(delegation, Delegation.State.REVOKED)
    follow_ownership(delegation.domain)
    return delegation


def _verifiable(claim_id: str) -> Claim:
    claim = find(Claim, claim_id)
    require(claim, "verify", State.PENDING, State.LAPSED)
    return claim


def _end(claim: Claim, state: Claim.State) -> None:
    claim.recheck_at = None
    move(claim, state)
    for delegation in claim.delegations.filter(state=Delegation.State.ACTIVE).order_by("domain"):
        move(delegation, Delegation.State.REVOKED)
