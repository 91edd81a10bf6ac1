"""GET /v1/bundles/NAME, as SPIFFE software reads it."""

import base64
import json
from datetime import UTC, datetime, timedelta

import jwt
import pytest
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from jwt.algorithms import ECAlgorithm
from spiffe import JwtBundle, JwtSvid, TrustDomain, X509Bundle, X509Svid
from spiffe.bundle.jwt_bundle.errors import AuthorityNotFoundError
from spiffe.bundle.x509_bundle.errors import ParseX509BundleError

from feedsite.directory.actions import bindings
from feedsite.directory.models import Binding
from tests.directory.making import active, bundle, jwk, verified
from tests.support.api import get, ok, refused

pytestmark = pytest.mark.django_db

PATH, DOMAIN = "/v1/bundles/example.com", TrustDomain("example.com")
WORKLOAD = "spiffe://example.com/web"
PEM, DER = serialization.Encoding.PEM, serialization.Encoding.DER


def issue(key, issuer_key):
    is_root, now = key is issuer_key, datetime.now(UTC)
    root, leaf = (x509.Name.from_rfc4514_string(f"CN={name}") for name in ("root", "leaf"))
    dates = now - timedelta(hours=1), now + timedelta(hours=1)
    uri = x509.UniformResourceIdentifier("spiffe://example.com" if is_root else WORKLOAD)
    usage = x509.KeyUsage(not is_root, *[False] * 4, is_root, is_root, False, False)
    return (
        x509.CertificateBuilder(root, root if is_root else leaf, key.public_key(), 1, *dates)
        .add_extension(x509.BasicConstraints(is_root, None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectAlternativeName([uri]), critical=False)
        .sign(issuer_key, hashes.SHA256())
    )


def test_py_spiffe_verifies_both_kinds_of_svid_until_a_suspension():
    root_key, leaf_key, jwt_key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(3))
    root = base64.b64encode(issue(root_key, root_key).public_bytes(DER)).decode()
    keys = [
        ECAlgorithm.to_jwk(root_key.public_key(), True) | {"use": "x509-svid", "x5c": [root]},
        ECAlgorithm.to_jwk(jwt_key.public_key(), True) | {"use": "jwt-svid", "kid": "one"},
        *(jwk("x509-svid"), jwk("wit-svid")),
    ]
    binding = bindings.set_bundle(active(verified("example.com")).pk, bundle(*keys))
    private = leaf_key.private_bytes(
        PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    svid = X509Svid.parse(issue(leaf_key, root_key).public_bytes(PEM), private)
    claims = {"sub": WORKLOAD, "aud": "api", "exp": datetime.now(UTC) + timedelta(hours=1)}
    token = jwt.encode(claims, jwt_key, "ES256", {"kid": "one"})

    def issuers():
        """py-spiffe parses the authorities, and leaves checking a chain to its caller."""
        found = X509Bundle.parse(DOMAIN, get(PATH, format="pem").content).x509_authorities
        return [it for it in found if _has_issued(it, svid.leaf)]

    def subject():
        signers = JwtBundle.parse(DOMAIN, get(PATH, format="jwks").content)
        assert "k" not in signers.jwt_authorities
        return str(JwtSvid.parse_and_validate(token, signers, {"api"}).spiffe_id)

    assert (len(issuers()), subject()) == (1, WORKLOAD)
    bindings.suspend(binding.pk)
    assert (get(PATH, format="pem").content, ok(get(PATH))["keys"]) == (b"", [])
    with pytest.raises(AuthorityNotFoundError):
        subject()
    # It takes no authorities for an error.
    with pytest.raises(ParseX509BundleError):
        issuers()


def _has_issued(authority, leaf):
    try:
        leaf.verify_directly_issued_by(authority)
    except (ValueError, InvalidSignature):
        return False
    return True


@pytest.mark.parametrize(("hint", "served"), [(None, 300), (60, 60), (2_419_200, 300)])
def test_the_sequence_is_ours_and_the_hint_at_most_five_minutes(hint, served):
    data = bundle(key := jwk(), spiffe_sequence=2**60, spiffe_refresh_hint=hint)
    bindings.set_bundle(active(verified("example.com")).pk, data)
    answer = ok(get("/v1/bundles/Example.COM"))
    assert 0 < answer.pop("spiffe_sequence") < 2**53
    assert answer == {"keys": [key], "spiffe_refresh_hint": served}


def test_stray_members_that_an_earlier_release_stored_are_not_served():
    active(verified("example.com"))
    Binding.objects.update(bundle=json.dumps({"keys": [(key := jwk()) | {"n": "!!"}]}))
    assert ok(get(PATH))["keys"] == [key]


def test_unknown_pending_and_hidden_names_get_the_same_404():
    claim = verified("example.com")
    bindings.bind(claim.organization_id, "pending.example.com", bundle())
    active(claim, "test.example.com", test=True)
    answers = [get(f"/v1/bundles/{name}.example.com") for name in ("no", "pending", "test")]
    assert len({refused(answer, 404, "not_found")["message"] for answer in answers}) == 1
    refused(get(PATH, format="xml"), 400, "invalid_parameter", "spiffe, jwks, pem")
