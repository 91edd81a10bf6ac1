"""Who owns a name: the most specific verified claim or delegation over it."""

from typing import NamedTuple

from feedsite.directory.models import Claim, Delegation, Organization
from feedsite.directory.spiffe.names import ancestry


class Owner(NamedTuple):
    organization_id: str
    domain: str
    # The claim itself, or the one that the delegation comes from.
    claim: Claim

    def organization(self) -> Organization:
        return Organization.objects.get(pk=self.organization_id)


def owns(organization_id: str, name: str) -> bool:
    owner = owner_of(name)
    return owner is not None and owner.organization_id == organization_id


def owner_of(name: str) -> Owner | None:
    names = ancestry(name)
    claims = Claim.objects.filter(domain__in=names, state=Claim.State.VERIFIED)
    delegations = Delegation.objects.filter(domain__in=names, state=Delegation.State.ACTIVE)
    # On the same name a claim, being direct proof, comes first and wins.
    owners = [
        *(Owner(claim.organization_id, claim.domain, claim) for claim in claims),
        *(Owner(d.organization_id, d.domain, d.claim) for d in delegations.select_related("claim")),
    ]
    return max(owners, key=lambda owner: len(owner.domain), default=None)
