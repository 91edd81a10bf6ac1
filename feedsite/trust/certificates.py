"""Loads a certificate only if Go's crypto/x509 would.

SPIRE and go-spiffe refuse a whole bundle for one certificate that Go cannot parse, and keep the
keys that they had. Where Go's releases differ, the strictest counts.
"""

import base64
import ipaddress
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import dropwhile
from typing import Any, NamedTuple

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

# What `cryptography` raises for a part that it cannot read.
MALFORMED = (
    *(ValueError, TypeError, LookupError, UnsupportedAlgorithm),
    *(x509.InvalidVersion, x509.DuplicateExtension, x509.UnsupportedGeneralNameType),
)
NEVER_CRITICAL = (
    x509.AuthorityKeyIdentifier,
    x509.SubjectKeyIdentifier,
    x509.AuthorityInformationAccess,
)
# By tag, the string types that Go takes in a subject or an issuer: their encoding and their text.
NAME_STRINGS = {
    0x0C: ("utf-8", "(?s).*"),
    0x12: ("ascii", "[0-9 ]*"),
    0x13: ("ascii", "[A-Za-z0-9 '()+,./:=?*&-]*"),
    0x14: ("latin-1", "(?s).*"),
    0x16: ("ascii", "(?s).*"),
    0x1E: ("utf-16-be", r"[\x00-\ufdcf\ufdf0-\ufffd]*"),
}
# In an encoded object identifier, a part that is 2**31 or more.
LARGE_OID_PART = rb"[\x88-\xff][\x80-\xff]{3}|[\x80-\xff]{5}"
DOMAIN = r"[!-\-/-~]+(\.[!-\-/-~]+)*"
ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
# As Go's net/url reads a URI. Its host must also have no empty label.
SCHEME, PATH = r"[a-z][a-z0-9+.-]*:", r"([^%?#]|%[0-9a-f]{2})*"
HOST = r"([\w.~:-]+@)?((\[[0-9a-f:]+\]|[\w*-]+(\.[\w*-]+)*)(:\d*)?)?"
URI = rf"""(?ix)
    ( ({SCHEME})? //{HOST} (/{PATH})?
    | {SCHEME} (?!//) {PATH}
    | (?! // | [^/?\#]*: ) {PATH} )
    (\?[^\#]*)? (\#([^%]|%[0-9a-f]{{2}})*)?
"""
INT32 = 2**31
INTEGER = 0x02


class Element(NamedTuple):
    tag: int
    content: bytes


class Unparseable(ValueError):
    def __init__(self, what: str) -> None:
        super().__init__(f"Go's verifiers would refuse the bundle for its certificate's {what}.")


def load(text: Any) -> x509.Certificate:
    """From an element of x5c. Raises ValueError with the reason."""
    try:
        der = base64.b64decode(text, validate=True)
        if base64.b64encode(der).decode() != text:
            raise ValueError
        certificate = x509.load_der_x509_certificate(der)
        _check_fields(certificate, der)
        for extension in certificate.extensions:
            _check_extension(extension)
    except Unparseable:
        raise
    except MALFORMED:
        raise ValueError("x5c holds something other than a base64 DER certificate.") from None
    return certificate


def _check_fields(certificate: x509.Certificate, der: bytes) -> None:
    if certificate.serial_number < 0:
        raise Unparseable("negative serial number")
    [whole] = _elements(der)
    signed, outer_algorithm, _ = _elements(whole.content)
    # A version may come before the serial number.
    fields = dropwhile(lambda field: field.tag != INTEGER, _elements(signed.content))
    _, algorithm, issuer, _, subject, key, *_ = fields
    if algorithm != outer_algorithm:
        raise Unparseable("two different signature algorithms")
    _check_oids([certificate.signature_algorithm_oid])
    usual = certificate.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    if [key] != _elements(usual):
        raise Unparseable("key, which is compressed or has unusual parameters")
    for part in _elements(issuer.content + subject.content):
        for attribute in _elements(part.content):
            oid, value = _elements(attribute.content)
            if re.search(LARGE_OID_PART, oid.content) or not _is_name_string(value):
                raise Unparseable("subject or issuer, which is badly encoded")


def _elements(der: bytes) -> list[Element]:
    """Splits DER that `cryptography` has checked. It cannot show every name that Go takes."""
    found, start = [], 0
    while start < len(der):
        tag, length, start = der[start], der[start + 1], start + 2
        if length > 0x80:
            size = length - 0x80
            length, start = int.from_bytes(der[start : start + size]), start + size
        found.append(Element(tag, der[start : start + length]))
        start += length
    return found


def _is_name_string(value: Element) -> bool:
    with suppress(KeyError, UnicodeError):
        encoding, allowed = NAME_STRINGS[value.tag]
        return _matches(allowed, value.content.decode(encoding))
    return False


def _check_extension(extension: x509.Extension[Any]) -> None:
    _check_oids([extension.oid])
    value = extension.value
    if extension.critical and isinstance(value, NEVER_CRITICAL):
        raise Unparseable(f"critical {type(value).__name__}")
    match value:
        case x509.SubjectAlternativeName():
            _check_names("alternative name", filter(_is_bad_name, value))
        case x509.NameConstraints():
            subtrees = [*(value.permitted_subtrees or ()), *(value.excluded_subtrees or ())]
            _check_names("name constraint", filter(_is_bad_constraint, subtrees))
        case x509.ExtendedKeyUsage():
            _check_oids(value)
        case x509.AuthorityInformationAccess():
            _check_oids(access.access_method for access in value)
        case x509.CertificatePolicies() if len({it.policy_identifier for it in value}) < len(value):
            raise Unparseable("repeated policy")
        case x509.CRLDistributionPoints() if any(point.relative_name for point in value):
            raise Unparseable("CRL distribution point with a relative name")
        case x509.BasicConstraints():
            _check_limits(value.path_length)
        case x509.PolicyConstraints():
            _check_limits(value.require_explicit_policy, value.inhibit_policy_mapping)
        case x509.InhibitAnyPolicy():
            _check_limits(value.skip_certs)


def _check_oids(oids: Iterable[x509.ObjectIdentifier]) -> None:
    for oid in oids:
        if max(map(int, oid.dotted_string.split("."))) >= INT32:
            raise Unparseable(f"identifier {oid.dotted_string[:80]}, which has too large a part")


def _check_limits(*limits: int | None) -> None:
    if any(limit and limit >= INT32 for limit in limits):
        raise Unparseable("limit on a path's length, which is too large")


def _check_names(kind: str, bad: Iterable[x509.GeneralName]) -> None:
    for name in bad:
        raise Unparseable(f"{kind} {str(name.value)[:80]!r}")


def _is_bad_name(name: x509.GeneralName) -> bool:
    match name:
        case x509.UniformResourceIdentifier():
            return not (_matches("[ -~]*", name.value) and _matches(URI, name.value))
        case x509.DNSName() | x509.RFC822Name():
            return not name.value.isascii()
        case x509.IPAddress():
            return isinstance(name.value, ipaddress.IPv4Network | ipaddress.IPv6Network)
    return False


def _is_bad_constraint(name: x509.GeneralName) -> bool:
    match name:
        case x509.RFC822Name() if "@" in name.value:
            return not _matches(rf"{ATOM}(\.{ATOM})*@{DOMAIN}", name.value)
        case x509.UniformResourceIdentifier() if _is_address(name.value):
            return True
        case x509.DNSName() | x509.RFC822Name() | x509.UniformResourceIdentifier():
            return not _matches(rf"\.?({DOMAIN})?", name.value)
    return False


def _is_address(text: str) -> bool:
    with suppress(ValueError):
        ipaddress.ip_address(text)
        return True
    return False


def _matches(pattern: str, text: str) -> bool:
    return bool(re.fullmatch(pattern, text, re.ASCII))
