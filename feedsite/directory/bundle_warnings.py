"""What an operator should know of a bundle that the directory will accept."""

import json
from collections.abc import Iterator

from feedsite.directory.models import Binding
from feedsite.directory.spiffe import bundles
from feedsite.trust.serving import is_authority, why_withheld

# A SPIRE server adds one for each change. This directory's own sequences are far past it.
LARGEST_USUAL_STEP = 10_000
NO_AUTHORITY = (
    "It has no X.509 authority that can be served. While it is active, relying parties get a "
    "placeholder authority, which vouches for nobody, so they refuse every X.509-SVID."
)


def for_new_binding(bundle: bundles.Bundle) -> Iterator[str]:
    return _for_step(0, bundle)


def for_replacement(binding: Binding, bundle: bundles.Bundle) -> Iterator[str]:
    yield from _for_step(int(binding.sequence), bundle)
    if any(bundles.difference(binding.bundle, bundle.text)):
        doubt = "so it may be older than the one that it replaces."
        if bundle.sequence is None:
            yield f"Its keys differ, but it has no spiffe_sequence, {doubt}"
        elif bundle.sequence == int(binding.sequence):
            yield f"Its keys differ, but its spiffe_sequence is still {bundle.sequence}, {doubt}"
    if _has_authority(binding.bundle) and not _has_authority(bundle.text):
        yield NO_AUTHORITY


def for_activation(bundle_text: str) -> list[str]:
    return [] if _has_authority(bundle_text) else [NO_AUTHORITY]


def _for_step(last: int, bundle: bundles.Bundle) -> Iterator[str]:
    if bundle.sequence and bundle.sequence - last > LARGEST_USUAL_STEP:
        yield (
            f"Its spiffe_sequence jumps from {last} to {bundle.sequence}, as in a saved copy of "
            "/v1/bundles/NAME. Every bundle with a lower one will be refused, until an operator "
            "resets the sequence."
        )


def _has_authority(text: str) -> bool:
    return any(is_authority(key) and not why_withheld(key) for key in json.loads(text)["keys"])
