"""What the directory and its clients must agree on."""

import hashlib

import jwt

ALGORITHM = "ES256"


def bundle_hash(text: str) -> str:
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).digest()
    return jwt.utils.base64url_encode(digest).decode()


def plain_name(trust_domain: str) -> str:
    return trust_domain.strip().lower().removeprefix("spiffe://").removesuffix(".")
