from changes.errors import Refusal
from feedsite.directory.actions import bindings, claims
from feedsite.directory.actions.records import find_any
from feedsite.directory.models import Binding, Claim, Delegation, Record


def revoke(id: str) -> Record:
    match find_any(id):
        case Claim():
            return claims.end_claim(id)
        case Delegation():
            return claims.revoke_delegation(id)
        case Binding():
            return bindings.revoke(id)
    raise Refusal("Only a claim, a delegation or a binding can be revoked.")
