"""A bundle is refused if Go, and so SPIRE and go-spiffe, could not parse one of its keys."""

import ipaddress
import json

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from jwt.algorithms import ECAlgorithm
from jwt.utils import base64url_encode

from changes.errors import Refusal
from feedsite.directory.spiffe import bundles
from tests.directory.making import authority, authority_for, bundle, certificate, new_key

URI, OID = x509.UniformResourceIdentifier, x509.ObjectIdentifier
KEY, POLICY = new_key(), x509.PolicyInformation(OID("1.2.3"), None)
NAME = b"\x0c\x09localhost"
ECDSA_WITH_SHA256 = bytes.fromhex("2a8648ce3d040302")


def extended(extension, **options):
    return authority(certificate(KEY, extension, **options))


def constrained(*names):
    return extended(x509.NameConstraints(names, None))


def edited(old, new):
    return authority(certificate(KEY), (old, new))


def with_a_compressed_key():
    """Its name grows by the 32 bytes that its key loses, so the outer lengths hold."""
    point = KEY.public_key().public_bytes(Encoding.X962, PublicFormat.CompressedPoint)
    usual = KEY.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    old, new = (
        x509.Name.from_rfc4514_string(f"CN={name}").public_bytes()
        for name in ("localhost", "localhost" + "x" * 32)
    )
    return edited(old + usual, new + b"\x30\x39" + usual[2:23] + b"\x03\x22\x00" + point)


def with_x_past_the_prime():
    key = ec.generate_private_key(ec.SECP521R1()).public_key()
    x = base64url_encode((key.public_numbers().x + 2**521 - 1).to_bytes(66)).decode()
    return ECAlgorithm.to_jwk(key, True) | {"use": "jwt-svid", "kid": "k", "x": x}


BAD_URIS = ["spiffe://x.internal.", "spiffe://.x", "spiffe://a..b/c", "spiffe://a b", "http://a:b"]
BAD_URIS += ["spiffe://a/%zz", "://a"]
RELATIVE = x509.Name.from_rfc4514_string("CN=list").rdns[0]
REFUSED = [
    *((f"alternative name {uri!r}", authority_for(uri)) for uri in BAD_URIS),
    (
        "alternative name '10.0.0.0/8'",
        extended(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_network("10.0.0.0/8"))])),
    ),
    ("name constraint 'x.internal.'", constrained(x509.DNSName("x.internal."))),
    ("name constraint '10.0.0.1'", constrained(URI("10.0.0.1"))),
    ("name constraint 'a..b@c'", constrained(x509.RFC822Name("a..b@c"))),
    ("critical SubjectKeyIdentifier", extended(x509.SubjectKeyIdentifier(b"a"), critical=True)),
    ("repeated policy", extended(x509.CertificatePolicies([POLICY, POLICY]))),
    ("too large a part", extended(x509.UnrecognizedExtension(OID(f"2.25.{2**31}"), b""))),
    ("too large a part", extended(x509.ExtendedKeyUsage([OID(f"2.25.{2**100}")]))),
    ("limit on a path's length", extended(x509.BasicConstraints(True, 2**63))),
    (
        "relative name",
        extended(x509.CRLDistributionPoints([x509.DistributionPoint(None, RELATIVE, None, None)])),
    ),
    ("negative serial number", edited(b"\x02\x01\x01\x30", b"\x02\x01\x81\x30")),
    ("badly encoded", edited(NAME, b"\x1a\x09localhost")),
    ("badly encoded", edited(NAME, b"\x0c\x09l\xf8calhost")),
    (
        "two different signature algorithms",
        edited(ECDSA_WITH_SHA256 + b"\x30", ECDSA_WITH_SHA256[:-1] + b"\x03\x30"),
    ),
    ("compressed", with_a_compressed_key()),
    ("too large for its curve", with_x_past_the_prime()),
]
ACCEPTED = [
    *map(authority_for, ["spiffe://a_b.x-1.internal", "https://a:8443/b%20?c#d", "urn:a:b"]),
    *map(authority_for, ["x.internal", "https://[::1]/a b"]),
    constrained(URI(".x.internal"), x509.DNSName("x.internal"), x509.RFC822Name("a.b@c.d")),
    extended(x509.UnrecognizedExtension(OID(f"2.25.{2**31 - 1}"), b"")),
    edited(NAME, b"\x14\x09l\xf8calhost"),
]


@pytest.mark.filterwarnings("ignore:Parsed a serial number")
@pytest.mark.parametrize(("cause", "key"), REFUSED, ids=[cause for cause, _ in REFUSED])
def test_what_go_refuses_is_422_with_the_cause(cause, key):
    with pytest.raises(Refusal) as caught:
        bundles.parse(bundle(key))
    assert (caught.value.status_code, cause in caught.value.message) == (422, True), caught.value


@pytest.mark.parametrize("key", ACCEPTED)
def test_what_go_parses_is_accepted(key):
    assert json.loads(bundles.parse(bundle(key)).text)["keys"] == [key]
