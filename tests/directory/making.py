import base64
import json
from datetime import UTC, datetime

import jwt
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from jwt.algorithms import ECAlgorithm

from feedsite.directory.actions import bindings, claims, organizations
from tests.support.api import get, ok, read_all

REASON = "known to the operator"


def certificate(key):
    """Self-signed, and long expired."""
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "localhost")])
    dates = datetime(2001, 1, 1, tzinfo=UTC), datetime(2002, 1, 1, tzinfo=UTC)
    return x509.CertificateBuilder(name, name, key.public_key(), 1, *dates).sign(
        key, hashes.SHA256()
    )


def jwk(use="jwt-svid", **members):
    key = ec.generate_private_key(ec.SECP256R1())
    der = certificate(key).public_bytes(serialization.Encoding.DER)
    rest = {"x5c": [base64.b64encode(der).decode()]} if use == "x509-svid" else {"kid": "k"}
    return {"use": use, **ECAlgorithm.to_jwk(key.public_key(), as_dict=True), **rest, **members}


def bundle(*keys, **members):
    return json.dumps({"keys": keys or [jwk()], **members}).encode()


def organization():
    return organizations.add("A secret name").pk


def verified(domain, org=None):
    return claims.verify(claims.claim(org or organization(), domain).pk, operator_reason=REASON)


def active(grant, name=None, **options):
    pending = bindings.bind(grant.organization_id, name or grant.domain, bundle(), **options)
    return bindings.activate(pending.pk)


def state(record):
    record.refresh_from_db()
    return record.state


def published(cursor=None):
    events, _ = read_all("/v1/changes", **({"cursor": cursor} if cursor else {}))
    return [(event["event_type"], *event["subject"].values()) for event in events]


def head():
    return read_all("/v1/changes")[1]


def assertion(name):
    """The claims, verified with nothing but PyJWT and the node's key set."""
    token = ok(get("/v1/resolve", trust_domain=name))["assertion"]
    keys = jwt.PyJWKSet.from_dict(ok(get("/.well-known/jwks.json")))
    return jwt.decode(token, keys[jwt.get_unverified_header(token)["kid"]], ["ES256"])
