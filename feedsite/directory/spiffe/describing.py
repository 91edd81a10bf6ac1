"""A bundle's keys, in words for an operator."""

import base64
from contextlib import suppress
from typing import NamedTuple

from cryptography import x509

from feedsite.trust.certificates import MALFORMED
from feedsite.trust.formats import Document
from feedsite.trust.serving import is_authority

MOST_NAMED = 10


class Description(NamedTuple):
    use: str
    type: str
    name: str
    public_key: str


def describe(key: Document) -> Description:
    name = _certificate(key["x5c"][0]) if is_authority(key) else key["kid"]
    printable = "".join(it if it.isprintable() else "\ufffd" for it in name[:200])
    start = (key["n"] if key["kty"] == "RSA" else key["x"])[:12]
    return Description(key["use"], key.get("crv") or key["kty"], printable, f"{start}…")


def in_one_line(keys: list[Document]) -> str:
    named = [f"{it.use} {it.name} ({it.public_key})" for it in map(describe, keys[:MOST_NAMED])]
    more = [f"and {len(keys) - MOST_NAMED} more"] if keys[MOST_NAMED:] else []
    return "; ".join(named + more)


def _certificate(text: str) -> str:
    name = "An unreadable certificate"
    # Some subjects are in encodings that cannot be read.
    with suppress(*MALFORMED):
        found = x509.load_der_x509_certificate(base64.b64decode(text))
        until = f"{found.not_valid_after_utc:%Y-%m-%d %H:%M:%S} UTC"
        name = f"Serial {found.serial_number:x}, until {until}"
        name += f": {found.subject.rfc4514_string()}"
    return name
