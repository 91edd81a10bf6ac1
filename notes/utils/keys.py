"""Bearer keys. Only their digests are stored."""

import hashlib
import secrets

from rest_framework.request import Request

from changes.errors import Refusal


def new(prefix: str) -> str:
    return f"{prefix}_{secrets.token_urlsafe(32)}"


def digest(secret: str) -> str:
    # A key holds 256 random bits, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode()).hexdigest()


def unauthorized(message: str) -> Refusal:
    return Refusal(message, code="unauthorized", status=401)


def bearer_token(request: Request) -> str:
    """Empty if the request has none."""
    scheme, _, token = str(request.META.get("HTTP_AUTHORIZATION", "")).partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""
