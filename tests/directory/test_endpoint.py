"""GET /v1/bundles/NAME, as SPIFFE software reads it."""

import json
from datetime import UTC, datetime, timedelta

import jwt
import pytest
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from jwt.algorithms import ECAlgorithm, RSAAlgorithm
from spiffe import JwtBundle, JwtSvid, TrustDomain, X509Bundle, X509Svid
from spiffe.bundle.jwt_bundle.errors import AuthorityNotFoundError

from feedsite.directory.actions import bindings
from feedsite.directory.models import Binding, Placeholder
from tests.directory.making import (
    active,
    authority,
    authority_for,
    bundle,
    is_placeholder,
    issue,
    jwk,
    verified,
)
from tests.support.api import get, ok, refused

pytestmark = pytest.mark.django_db

PATH, DOMAIN = "/v1/bundles/example.com", TrustDomain("example.com")
WORKLOAD = "spiffe://example.com/web"
PEM = serialization.Encoding.PEM


def test_py_spiffe_verifies_both_kinds_of_svid_until_a_suspension():
    root_key, leaf_key, jwt_key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(3))
    keys = [
        authority(issue(root_key, root_key)),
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
    assert issuers() == []
    with pytest.raises(AuthorityNotFoundError):
        subject()
    bindings.activate(binding.pk)
    assert (len(issuers()), subject()) == (1, WORKLOAD)


def _has_issued(authority, leaf):
    try:
        leaf.verify_directly_issued_by(authority)
    except (ValueError, InvalidSignature):
        return False
    return True


@pytest.mark.parametrize(("hint", "served"), [(None, 300), (60, 60), (2_419_200, 300)])
def test_the_sequence_is_ours_and_the_hint_at_most_five_minutes(hint, served):
    data = bundle(key := jwk("x509-svid"), spiffe_sequence=2**60, spiffe_refresh_hint=hint)
    bindings.set_bundle(active(verified("example.com")).pk, data)
    answer = ok(get("/v1/bundles/Example.COM"))
    assert 0 < answer.pop("spiffe_sequence") < 2**53
    assert answer == {"keys": [key], "spiffe_refresh_hint": served}


def test_a_name_that_is_not_active_gets_the_nodes_one_placeholder_under_a_rising_sequence():
    made_by_migrate = Placeholder.objects.get()
    claim, root = verified("example.com"), jwk("x509-svid")
    binding = bindings.set_bundle(active(claim).pk, bundle(root, spiffe_sequence=2**64 - 1))
    answers = [ok(get(PATH))]
    for action in (bindings.suspend, bindings.activate, bindings.revoke):
        action(binding.pk)
        answers.append(ok(get(PATH)))
    [placeholder] = answers[1]["keys"]
    assert [it["keys"] for it in answers] == [[root], [placeholder]] * 2
    sequences = [it["spiffe_sequence"] for it in answers]
    assert sequences == sorted(set(sequences))
    assert ok(get("/v1/resolve", trust_domain="example.com"))["bundle"] is None

    [served] = x509.load_pem_x509_certificates(get(PATH, format="pem").content)
    assert authority(served) == placeholder
    served.verify_directly_issued_by(served)
    assert served.extensions.get_extension_for_class(x509.BasicConstraints).value.ca
    assert (served.not_valid_before_utc.year, served.not_valid_after_utc.year) == (2000, 9999)
    assert placeholder.keys() == {"use", "kty", "crv", "x", "y", "x5c"}
    assert json.loads(made_by_migrate.key) == placeholder


ROOT, SIGNER, WIT = jwk("x509-svid"), jwk(), jwk("wit-svid")
DOTTED = authority_for("spiffe://example.com.")
SMALL = RSAAlgorithm.to_jwk(rsa.generate_private_key(65537, 1024).public_key(), True)
SMALL = {"use": "jwt-svid", "kid": "small", **{name: SMALL[name] for name in ("kty", "n", "e")}}
CERTIFIED = DOTTED | {"use": "jwt-svid", "kid": "k"}
STORED = {
    "a stray member": ([ROOT, SIGNER | {"n": "!!"}], [ROOT, SIGNER]),
    "a wit-svid key": ([ROOT, WIT], [ROOT]),
    "an authority under two kids": ([ROOT | {"kid": "a"}, ROOT | {"kid": "b"}], [ROOT]),
    "a certificate that Go refuses": ([DOTTED, ROOT], [ROOT]),
    "nothing but that one": ([DOTTED, SIGNER], [SIGNER, "placeholder"]),
    "that one on a JWT key": (
        [ROOT, CERTIFIED],
        [ROOT, {name: it for name, it in CERTIFIED.items() if name != "x5c"}],
    ),
    "a small RSA key, which Go parses": ([ROOT, SMALL], [ROOT, SMALL]),
    "no authority": ([SIGNER], [SIGNER, "placeholder"]),
    "no keys": ([], ["placeholder"]),
}


@pytest.mark.parametrize("case", STORED)
def test_a_stored_bundle_stays_and_is_served_so_that_it_parses(case):
    stored, expected = STORED[case]
    active(verified("example.com"))
    Binding.objects.update(bundle=(text := json.dumps({"keys": stored})))
    served = ok(get(PATH))["keys"]
    assert ["placeholder" if is_placeholder(key) else key for key in served] == expected
    assert len(X509Bundle.parse(DOMAIN, get(PATH, format="pem").content).x509_authorities) == 1
    assert ok(get("/v1/resolve", trust_domain="example.com"))["bundle"] == text


def test_wit_keys_are_served_on_request_while_the_binding_is_active():
    binding = bindings.set_bundle(active(verified("example.com")).pk, bundle(ROOT, WIT))
    keys = ok(get(PATH, include="wit"))["keys"]
    assert sorted(keys, key=lambda key: key["use"]) == [WIT, ROOT]
    bindings.suspend(binding.pk)
    assert [*map(is_placeholder, ok(get(PATH, include="wit"))["keys"])] == [True]


def test_unknown_pending_and_hidden_names_get_the_same_404():
    claim = verified("example.com")
    bindings.bind(claim.organization_id, "pending.example.com", bundle())
    active(claim, "test.example.com", test=True)
    answers = [get(f"/v1/bundles/{name}.example.com") for name in ("no", "pending", "test")]
    assert len({refused(answer, 404, "not_found")["message"] for answer in answers}) == 1
    refused(get(PATH, format="xml"), 400, "invalid_parameter", "spiffe, jwks, pem")
    refused(get(PATH, include="all"), 400, "invalid_parameter", "must be wit")
