"""What a restore must not bring back to the directory."""

from django.db.models import Exists, OuterRef, Q

from changes.recovery.takebacks import Kind
from feedsite.directory.actions import bindings, claims, history, organizations
from feedsite.directory.actions.records import take_back
from feedsite.directory.actions.revoking import revoke
from feedsite.directory.models import Binding, Claim, Delegation, Organization

REVOKED = Q(state="revoked")
# By a newer claim of the same organization, which took nothing back.
SUCCEEDED = Exists(
    Claim.objects.filter(
        state="verified", domain=OuterRef("domain"), organization=OuterRef("organization")
    )
)

as_restore = history.acting(history.By.RESTORE, reason="The restore would have undone this.")


def _replace_bundle(binding: Binding, before: Binding | None) -> None:
    if before:
        bindings.copy_bundle(binding.pk, before)
    else:
        bindings.outdate_bundle(binding.pk)


def _replace_key(organization: Organization, before: Organization | None) -> None:
    organizations.set_key_hash(organization, before.key_hash if before else "")


for model in (Binding, Delegation, Claim):
    Kind(
        take_back(model, "revoked"),
        "revocation",
        model,
        "id",
        exposed=~REVOKED,
        taken=REVOKED & Q(~SUCCEEDED) if model is Claim else REVOKED,
        repeat=as_restore(lambda record, before: revoke(record.pk)),
    )
Kind(
    take_back(Claim, "lapsed"),
    "lapse",
    Claim,
    "id",
    exposed=Q(state="verified"),
    taken=Q(state="lapsed"),
    repeat=as_restore(lambda claim, before: claims.end_claim(claim.pk, Claim.State.LAPSED)),
)
Kind(
    take_back(Binding, "suspended"),
    "suspension",
    Binding,
    "id",
    exposed=Q(state="active"),
    taken=Q(state="suspended"),
    repeat=as_restore(lambda binding, before: bindings.suspend(binding.pk)),
)
Kind(
    organizations.KEY_CHANGE,
    "change of the key",
    Organization,
    "id",
    exposed=~Q(key_hash=""),
    taken=~Q(key_hash=""),
    field="key_hash",
    repeat=as_restore(_replace_key),
    is_local=True,
)
Kind(
    bindings.BUNDLE_CHANGE,
    "change of the bundle",
    Binding,
    "id",
    exposed=~REVOKED,
    taken=Q(is_bundle_outdated=False),
    field="bundle_sha256",
    repeat=as_restore(_replace_bundle),
)
