"""What a restore must not bring back to the directory."""

from django.db.models import Q

from changes.recovery.takebacks import Kind
from feedsite.directory.actions import bindings, claims
from feedsite.directory.actions.revoking import revoke
from feedsite.directory.models import Binding, Claim, Delegation

REVOKED = Q(state="revoked")


def _replace_bundle(binding: Binding, before: Binding | None) -> None:
    if before:
        bindings.copy_bundle(binding.pk, before)
    else:
        bindings.outdate_bundle(binding.pk)


for model in (Binding, Delegation, Claim):
    Kind(
        f"{model._meta.model_name} revoked",
        "revocation",
        model,
        "id",
        exposed=~REVOKED,
        taken=REVOKED,
        repeat=lambda record, before: revoke(record.pk),
    )
Kind(
    "claim lapsed",
    "lapse",
    Claim,
    "id",
    exposed=Q(state="verified"),
    taken=Q(state="lapsed"),
    repeat=lambda claim, before: claims.end_claim(claim.pk, Claim.State.LAPSED),
)
Kind(
    "binding suspended",
    "suspension",
    Binding,
    "id",
    exposed=Q(state="active"),
    taken=Q(state="suspended"),
    repeat=lambda binding, before: bindings.suspend(binding.pk),
)
Kind(
    bindings.BUNDLE_CHANGE,
    "change of the bundle",
    Binding,
    "id",
    exposed=~REVOKED,
    taken=Q(is_bundle_outdated=False),
    field="bundle_sha256",
    repeat=_replace_bundle,
)
