import base64
import json
from datetime import UTC, datetime, timedelta

import jwt
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from jwt.algorithms import ECAlgorithm

from feedsite.directory.actions import bindings, claims, organizations
from tests.support.api import get, ok, read_all

REASON = "known to the operator"


def certificate(key, *extensions, critical=False):
    """Self-signed, and long expired."""
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "localhost")])
    dates = datetime(2001, 1, 1, tzinfo=UTC), datetime(2002, 1, 1, tzinfo=UTC)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *dates)
    for extension in extensions:
        builder = builder.add_extension(extension, critical)
    return builder.sign(key, hashes.SHA256())


def issue(key, issuer_key, trust_domain="example.com"):
    """A valid X.509-SVID, or the authority if the two keys are one."""
    is_root, now = key is issuer_key, datetime.now(UTC)
    root, leaf = (x509.Name.from_rfc4514_string(f"CN={name}") for name in ("root", "leaf"))
    dates = now - timedelta(hours=1), now + timedelta(hours=1)
    uri = x509.UniformResourceIdentifier(f"spiffe://{trust_domain}{'' if is_root else '/web'}")
    usage = x509.KeyUsage(not is_root, *[False] * 4, is_root, is_root, False, False)
    return (
        x509.CertificateBuilder(root, root if is_root else leaf, key.public_key(), 1, *dates)
        .add_extension(x509.BasicConstraints(is_root, None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectAlternativeName([uri]), critical=False)
        .sign(issuer_key, hashes.SHA256())
    )


def new_key():
    return ec.generate_private_key(ec.SECP256R1())


def authority(certificate, replace=(b"", b"")):
    """A bundle's key for it, with some of its bytes replaced."""
    der = certificate.public_bytes(serialization.Encoding.DER)
    assert replace[0] in der
    members = ECAlgorithm.to_jwk(certificate.public_key(), as_dict=True)
    return members | {"use": "x509-svid", "x5c": [base64.b64encode(der.replace(*replace)).decode()]}


def authority_for(uri):
    names = x509.SubjectAlternativeName([x509.UniformResourceIdentifier(uri)])
    return authority(certificate(new_key(), names))


def is_placeholder(key):
    [text] = key.get("x5c") or [None]
    found = text and x509.load_der_x509_certificate(base64.b64decode(text))
    return bool(found) and "placeholder" in found.subject.rfc4514_string()


def jwk(use="jwt-svid", **members):
    if use == "x509-svid":
        return authority(certificate(new_key())) | members
    return {"use": use, **ECAlgorithm.to_jwk(new_key().public_key(), True), "kid": "k", **members}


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
