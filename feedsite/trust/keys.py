"""Checks one key of a bundle as a strict verifier would."""

import re
from typing import Any

import jwt
from cryptography import x509
from cryptography.hazmat.primitives import hashes

from feedsite.trust import certificates
from feedsite.trust.formats import MATERIAL, tidy

USES = ("x509-svid", "jwt-svid", "wit-svid")
CURVES = {"EC": ("P-256", "P-384", "P-521"), "OKP": ("Ed25519",)}
THUMBPRINTS = {"x5t": hashes.SHA1(), "x5t#S256": hashes.SHA256()}
# Verifiers ignore all other members, so those are not published.
STRINGS = ("use", "kty", "kid", "alg", "crv", "x", "y", "n", "e", *THUMBPRINTS)
LEAST_RSA_BITS = 2048
PRIVATE = {"d", "p", "q", "dp", "dq", "qi", "oth", "k", "priv"}


def is_private(value: Any) -> bool:
    pending = [value]
    while pending:
        match pending.pop():
            case dict(members):
                if PRIVATE.intersection(map(str.lower, members)):
                    return True
                pending += members.values()
            case list(items):
                pending += items
            case str(text) if "PRIVATE KEY-----" in text:
                return True
    return False


def checked_key(entry: Any, least_rsa_bits: int = LEAST_RSA_BITS) -> dict[str, Any]:
    """The key's public members. Raises ValueError with the reason."""
    if not isinstance(entry, dict):
        raise ValueError("it is not an object.")
    if is_private(entry):
        raise ValueError("it holds private key material.")
    key = {name: entry[name] for name in (*STRINGS, "x5c") if entry.get(name) is not None}
    for name in STRINGS:
        if not isinstance(key.get(name, ""), str):
            raise ValueError(f"{name} is not a string.")

    public_key = _public_key(key, least_rsa_bits)
    if key.get("use") not in USES:
        raise ValueError(f"use must be one of {', '.join(USES)}.")
    if not isinstance(key.get("x5c", []), list):
        raise ValueError("x5c is not an array.")
    chain = [certificates.load(text) for text in key.get("x5c", [])]
    if key["use"] == "x509-svid" and len(chain) != 1:
        raise ValueError(f"x5c must hold exactly one certificate, not {len(chain)}.")
    if key["use"] != "x509-svid" and not key.get("kid"):
        raise ValueError(f"a {key['use']} key needs a kid.")
    if chain:
        _check_match(key, public_key, chain[0])
    return tidy(key)


def _public_key(key: dict[str, Any], least_rsa_bits: int) -> Any:
    if (kind := key.get("kty")) not in MATERIAL:
        raise ValueError(f"kty must be one of {', '.join(MATERIAL)}.")
    if kind in CURVES and key.get("crv") not in CURVES[kind]:
        raise ValueError(f"crv must be one of {', '.join(CURVES[kind])}.")
    numbers = [name for name in MATERIAL[kind] if name != "crv"]
    for name in numbers:
        # PyJWT would skip stray characters that other verifiers refuse.
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,4096}", key.get(name, "")):
            raise ValueError(f"{name} is missing, or is not unpadded base64url.")
    try:
        found = jwt.PyJWK({name: key[name] for name in ("kty", *MATERIAL[kind])}).key
    except (jwt.PyJWTError, ValueError):
        raise ValueError(f"{' and '.join(numbers)} make no valid {kind} key.") from None
    if kind == "EC":
        # OpenSSL reduces a coordinate that is too large, and Go refuses it.
        point = found.public_numbers()
        if [point.x, point.y] != [jwt.utils.from_base64url_uint(key[name]) for name in numbers]:
            raise ValueError("x or y is too large for its curve.")
    if kind == "RSA" and found.key_size < least_rsa_bits:
        raise ValueError(f"an RSA key needs {least_rsa_bits} bits, and it has {found.key_size}.")
    if kind == "RSA" and found.public_numbers().e >= 2**31:
        raise ValueError("e is too large for Go's verifiers.")
    return found


def _check_match(key: dict[str, Any], public_key: Any, certificate: x509.Certificate) -> None:
    if certificate.public_key() != public_key:
        raise ValueError("the certificate is for another key.")
    for name, algorithm in THUMBPRINTS.items():
        thumbprint = jwt.utils.base64url_encode(certificate.fingerprint(algorithm)).decode()
        if key.get(name, thumbprint) != thumbprint:
            raise ValueError(f"{name} is not the certificate's thumbprint.")
