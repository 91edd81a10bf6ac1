"""Verifies a directory's signed answers."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jwt

from changes.client import transport
from changes.client.errors import ClientError, NotVerified
from changes.client.transport import Session, error_text
from changes.client.urls import base_url, without_login
from feedsite.assertion_format import ALGORITHM, bundle_hash, plain_name

# For clocks that differ.
LEEWAY_SECONDS = 10


@dataclass(frozen=True)
class Resolution:
    claims: dict[str, Any]
    # None unless the binding is active.
    bundle: str | None


def resolve(url: str, trust_domain: str, *, issuer: str | None = None) -> Resolution | None:
    """The verified answer of the node at `url`, or None if it publishes no such binding."""
    node = base_url(url)
    with Session() as http:
        return Resolver(node, issuer, http.get).resolve(plain_name(trust_domain))


class Resolver:
    """It keeps the key set, so use one for a short while only."""

    def __init__(
        self, node: str, issuer: str | None, get: Callable[[transport.URL], transport.Response]
    ):
        self.node, self.get = node, get
        self.issuer = re.sub(r"://[^/]*@", "://", base_url(issuer or node), count=1)
        self.keys: Any = None

    def resolve(self, name: str) -> Resolution | None:
        try:
            answer = self._get("/v1/resolve", trust_domain=name)
            # Also for a 404, which would otherwise be all that a wrong URL gave.
            self.keys = self.keys or _json(self._get("/.well-known/jwks.json"))
            if answer.status_code == 404:
                return None
            body = _json(answer)
            kid = str(jwt.get_unverified_header(body["assertion"]).get("kid"))
            if all(key["kid"] != kid for key in self.keys["keys"]):
                # A cache may hold the last epoch's key for a minute; a new query steps past it.
                self.keys = _json(self._get("/.well-known/jwks.json", kid=kid))
        except transport.HTTPError as error:
            raise ClientError(f"Cannot reach {without_login(self.node)}: {error}") from None
        except (jwt.PyJWTError, KeyError, TypeError, ValueError) as error:
            raise NotVerified(f"The answer holds no readable assertion: {error}") from None
        return verify(body, self.keys, issuer=self.issuer, trust_domain=name)

    def _get(self, path: str, **params: str) -> transport.Response:
        return self.get(transport.URL(self.node + path, params=params))


def verify(answer: dict[str, Any], keys: Any, *, issuer: str, trust_domain: str) -> Resolution:
    """Check an answer of /v1/resolve against the node's key set."""
    try:
        token = answer["assertion"]
        key = jwt.PyJWKSet.from_dict(keys)[jwt.get_unverified_header(token).get("kid", "")]
        claims = jwt.decode(
            token,
            key,
            algorithms=[ALGORITHM],
            issuer=issuer,
            subject=trust_domain,
            leeway=LEEWAY_SECONDS,
            options={"require": ["iss", "sub", "iat", "exp", "state"]},
        )
    except jwt.InvalidIssuerError:
        named = jwt.decode(token, options={"verify_signature": False})["iss"]
        problem = f"The assertion's issuer is {named!r}, not {issuer}."
        raise NotVerified(f"{problem} Use that URL, or name it as the issuer.") from None
    except (jwt.PyJWTError, KeyError, AttributeError) as error:
        raise NotVerified(f"The assertion does not verify: {error}") from None
    if claims["state"] != "active":
        return Resolution(claims, None)
    bundle = answer.get("bundle")
    if not isinstance(bundle, str) or bundle_hash(bundle) != claims.get("bundle_sha256"):
        raise NotVerified("The bundle is not the one that the assertion was signed for.")
    return Resolution(claims, bundle)


def _json(response: transport.Response) -> Any:
    if response.status_code != 200:
        raise ClientError(error_text(response))
    return response.json()
