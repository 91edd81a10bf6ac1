"""Bearer keys. Only their digests are stored."""

import hashlib
import secrets

from changes.errors import Refusal


def new(prefix: str) -> str:
    return f"{prefix}_{secrets.token_urlsafe(32)}"


def digest(secret: str) -> str:
    # A key holds 256 random bits, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode()).hexdigest()


def unauthorized(message: str) -> Refusal:
    return Refusal(message, code="unauthorized", status=401)
