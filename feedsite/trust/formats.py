"""The forms in which a bundle is handed to other software, by the directory and by its client."""

import json
import textwrap
from typing import Any

MATERIAL = {"EC": ("crv", "x", "y"), "RSA": ("n", "e"), "OKP": ("crv", "x")}
CERTIFICATE = ("x5c", "x5t", "x5t#S256")
ALGORITHMS = {
    "P-256": ["ES256"],
    "P-384": ["ES384"],
    "P-521": ["ES512"],
    "Ed25519": ["EdDSA"],
    None: [family + bits for family in ("RS", "PS") for bits in ("256", "384", "512")],
}

Document = dict[str, Any]


def tidy(key: Document) -> Document:
    """Without stray members, for one of which some verifiers refuse the whole bundle."""
    names = ["use", "kty", "kid", *MATERIAL[key["kty"]], *CERTIFICATE * bool(key.get("x5c"))]
    kept = {name: key[name] for name in names if name in key}
    return kept | {"alg": key["alg"]} if key.get("alg") in ALGORITHMS[kept.get("crv")] else kept


def canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def as_jwks(bundle: Document) -> str:
    """Other JWT libraries pass over a key unless its use is "sig"."""
    keys = [key | {"use": "sig"} for key in bundle["keys"] if key["use"] == "jwt-svid"]
    return canonical({"keys": keys})


def as_pem(bundle: Document) -> str:
    blocks = [
        textwrap.fill(key["x5c"][0], 64) for key in bundle["keys"] if key["use"] == "x509-svid"
    ]
    return "".join(
        f"-----BEGIN CERTIFICATE-----\n{it}\n-----END CERTIFICATE-----\n" for it in blocks
    )
