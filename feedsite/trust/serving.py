"""Which keys of a stored bundle relying parties get.

Earlier releases stored keys that are refused today, so each is checked again here.
"""

import hashlib
from collections.abc import Callable, Iterable

from feedsite.trust.formats import CERTIFICATE, Document, canonical, tidy
from feedsite.trust.keys import checked_key

MOST_REMEMBERED = 50_000

# By the key's digest, since a key may be large.
_problems: dict[bytes, str] = {}


def served_keys(
    stored: Iterable[Document], placeholder: Callable[[], Document], *, with_wit: bool = False
) -> list[Document]:
    """The placeholder stands in if no X.509 authority is left."""
    # SPIRE before 1.15.3 refuses a bundle that has a wit-svid key.
    trimmed = (_trimmed(key) for key in stored if with_wit or key["use"] != "wit-svid")
    keys = list({canonical(key): key for key in trimmed if not _problem(key)}.values())
    return keys if any(map(is_authority, keys)) else [*keys, placeholder()]


def why_withheld(key: Document) -> str:
    """Empty if relying parties can parse it."""
    return _problem(_trimmed(key))


def is_authority(key: Document) -> bool:
    return bool(key["use"] == "x509-svid")


def _trimmed(stored: Document) -> Document:
    key = tidy(stored)
    if is_authority(key):
        # The X509-SVID standard forbids it.
        return _without(key, ["kid"])
    # Any other key works without its certificate.
    return _without(key, CERTIFICATE) if _problem(key) else key


def _without(key: Document, names: Iterable[str]) -> Document:
    return {name: value for name, value in key.items() if name not in names}


def _problem(key: Document) -> str:
    digest = hashlib.sha256(canonical(key).encode()).digest()
    if (problem := _problems.get(digest)) is None:
        try:
            checked_key(key, least_rsa_bits=0)
            problem = ""
        except ValueError as error:
            problem = str(error)
        if len(_problems) >= MOST_REMEMBERED:
            _problems.clear()
        _problems[digest] = problem
    return problem
