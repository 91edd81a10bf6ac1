"""Actions that decide who owns a name: claims and delegations."""

import secrets
from datetime import timedelta

from django.utils import timezone

from changes.errors import Refusal
from changes.recovery import takebacks
from changes.utils.ids import new_id
from changes.utils.text import one_line
from feedsite.directory.actions import challenges, history
from feedsite.directory.actions.bindings import follow_ownership
from feedsite.directory.actions.ownership import owner_of
from feedsite.directory.actions.records import find, locked, move, require, take_back
from feedsite.directory.models import Claim, Delegation, Organization
from feedsite.directory.spiffe import names

State = Claim.State
RECHECK_EVERY = timedelta(days=1)


def claim(organization_id: str, domain: str) -> Claim:
    organization, domain = find(Organization, organization_id), names.domain(domain)
    if names.is_public_suffix(domain):
        raise Refusal(
            f"{domain} is a public suffix, which nobody can claim. Claim a name under it."
        )
    new = Claim(id=new_id("clm"), domain=domain, txt_value=f"feedsite-{secrets.token_hex(20)}")
    with locked():
        new.organization = organization
        new.save(force_insert=True)
        history.write(new, "requested")
    return new


def verify(claim_id: str, *, operator_reason: str | None = None) -> Claim:
    by_dns = operator_reason is None
    reason = "" if operator_reason is None else one_line(operator_reason, "reason")
    # DNS comes before the lock, so that a slow resolver holds up nobody else.
    claim = _verifiable(claim_id, by_dns)
    if by_dns and not challenges.is_published(claim.txt_name, claim.txt_value):
        raise Refusal(f"{claim.txt_name} has no TXT record with the value {claim.txt_value}.")
    return mark_verified(claim_id, by_dns=by_dns, reason=reason)


def mark_verified(claim_id: str, *, by_dns: bool, reason: str = "") -> Claim:
    """What `verify` does once it has the proof."""
    with locked(), history.because(reason):
        claim = _verifiable(claim_id, by_dns)
        rivals = Claim.objects.filter(domain=claim.domain, state=State.VERIFIED).exclude(
            pk=claim.pk
        )
        for earlier in rivals:
            with history.because(f"A newer claim, {claim.pk}, was verified."):
                if earlier.organization_id == claim.organization_id:
                    _succeed(earlier, claim)
                else:
                    _end(earlier, State.REVOKED)
        claim.reason = reason
        claim.verified_by = "dns" if by_dns else "operator"
        claim.verified_at, claim.absent_since = timezone.now(), None
        claim.recheck_at = claim.verified_at + RECHECK_EVERY if by_dns else None
        move(claim, State.VERIFIED, "By DNS." if by_dns else "On an operator's word.")
        follow_ownership(claim)
    return claim


@locked()
def end_claim(claim_id: str, state: Claim.State = State.REVOKED) -> Claim:
    claim = find(Claim, claim_id)
    require(claim, "revoke", State.PENDING, State.VERIFIED, State.LAPSED)
    _end(claim, state)
    follow_ownership(claim)
    return claim


@locked()
def delegate(claim_id: str, subdomain: str, organization_id: str) -> Delegation:
    claim, name = find(Claim, claim_id), names.domain(subdomain)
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
    history.write(delegation, "granted", f"From {claim.pk}.")
    follow_ownership(delegation)
    return delegation


@locked()
def revoke_delegation(delegation_id: str) -> Delegation:
    delegation = find(Delegation, delegation_id)
    require(delegation, "revoke", Delegation.State.ACTIVE)
    move(delegation, Delegation.State.REVOKED)
    follow_ownership(delegation)
    return delegation


def _verifiable(claim_id: str, by_dns: bool) -> Claim:
    claim = find(Claim, claim_id)
    # DNS may take the place of an operator's word.
    if not (by_dns and claim.state == State.VERIFIED and claim.verified_by == "operator"):
        require(claim, "verify", State.PENDING, State.LAPSED)
        names.domain(claim.domain)
    return claim


def _succeed(earlier: Claim, claim: Claim) -> None:
    """The organization loses nothing, so this is no take-back until the new claim ends."""
    earlier.state, earlier.recheck_at = State.REVOKED, None
    earlier.save()
    history.write(earlier, "revoked")
    for delegation in _delegations(earlier):
        delegation.claim = claim
        delegation.save()
        history.write(delegation, "moved", f"From {earlier.pk} to {claim.pk}.")


def _end(claim: Claim, state: Claim.State) -> None:
    if claim.state == State.VERIFIED:
        # An older backup may hold one of these as verified.
        same = Claim.objects.filter(domain=claim.domain, organization=claim.organization_id)
        succeeded = same.filter(state=State.REVOKED).values_list("pk", flat=True)
        takebacks.note(take_back(Claim, State.REVOKED), succeeded)
    claim.recheck_at = None
    move(claim, state)
    with history.because(f"Its claim, {claim.pk}, is {state}."):
        for delegation in _delegations(claim):
            move(delegation, Delegation.State.REVOKED)


def _delegations(claim: Claim) -> list[Delegation]:
    return list(claim.delegations.filter(state=Delegation.State.ACTIVE).order_by("domain"))
