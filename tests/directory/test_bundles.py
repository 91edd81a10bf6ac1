import base64
import hashlib
import json

import pytest
from cryptography.hazmat.primitives.asymmetric import ed25519, rsa
from jwt.algorithms import OKPAlgorithm, RSAAlgorithm

from changes.errors import Refusal
from feedsite.directory.spiffe import bundles
from tests.directory.making import bundle, jwk

ROOT, SIGNER = jwk("x509-svid"), jwk()
DOCUMENT = {"keys": [ROOT, SIGNER, jwk("wit-svid")], "spiffe_sequence": 2**64 - 1}


def test_the_hash_is_of_the_canonical_text_which_keeps_a_large_sequence():
    parsed = bundles.parse(json.dumps(DOCUMENT).encode())
    digest = hashlib.sha256(parsed.text.encode()).digest()
    assert parsed.sha256 == base64.urlsafe_b64encode(digest).decode().rstrip("=")
    assert json.loads(parsed.text)["spiffe_sequence"] == parsed.sequence == 2**64 - 1
    assert ROOT in json.loads(parsed.text)["keys"]
    assert bundles.parse(parsed.text.encode()) == parsed


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_order_white_space_and_encoding_change_nothing(encoding):
    shuffled = {**DOCUMENT, "keys": DOCUMENT["keys"][::-1], "comment": "not published"}
    saved = f"\n{json.dumps(shuffled, indent=4, sort_keys=True)}\n\n".replace("\n", "\r\n")
    assert bundles.parse(saved.encode(encoding)) == bundles.parse(json.dumps(DOCUMENT).encode())


def test_rsa_and_ed25519_keys_and_no_keys_at_all_are_accepted():
    keys = [
        RSAAlgorithm.to_jwk(rsa.generate_private_key(65537, 2048).public_key(), as_dict=True),
        OKPAlgorithm.to_jwk(ed25519.Ed25519PrivateKey.generate().public_key(), as_dict=True),
    ]
    parsed = bundles.parse(bundle(*({**k, "use": "jwt-svid", "kid": k["kty"]} for k in keys)))
    assert [key["kid"] for key in json.loads(parsed.text)["keys"]] == ["OKP", "RSA"]
    assert bundles.parse(b'{"keys": []}').text == '{"keys":[]}'


BAD = {
    "it is empty": b"\r\n",
    "it is not JSON": b"{",
    "it is PEM": b"-----BEGIN CERTIFICATE-----\n",
    "nested too deeply": b"[" * 100_000,
    "over 1 MiB": bundle() + b" " * 2**20,
    'no "keys" array': b'{"spiffe_sequence": 1}',
    "more than once": b'{"keys": [], "keys": []}',
    "keys[0]: it is not an object": b'{"keys": [1]}',
    "keys[1] (kid 'k'): use must be": bundle(ROOT, jwk(None)),
    "use must be one of": bundle(jwk("sig")),
    "jwt-svid key needs a kid": bundle(jwk(kid=None)),
    "wit-svid key needs a kid": bundle(jwk("wit-svid", kid="")),
    "kid is not a string": bundle(jwk(kid=7)),
    "the same kid": bundle(jwk(), jwk()),
    "x is missing": bundle(jwk(x=None)),
    "not unpadded base64url": bundle(SIGNER | {"y": SIGNER["y"] + "!"}),
    "no valid EC key": bundle(jwk(x=SIGNER["x"])),
    "needs 2048 bits, and it has 12": bundle(jwk(kty="RSA", n="DKE", e="EQ")),
    "crv must be": bundle(jwk(crv="secp256k1")),
    "kty must be": bundle(jwk(kty="oct")),
    "certificate, not 0": bundle(ROOT | {"x5c": []}),
    "certificate, not 2": bundle(ROOT | {"x5c": ROOT["x5c"] * 2}),
    "base64 DER certificate": bundle(ROOT | {"x5c": ["AAAA"]}),
    "for another key": bundle(jwk("x509-svid", x5c=ROOT["x5c"])),
    "thumbprint": bundle(ROOT | {"x5t": "AAAA"}),
    "(kid 'k'): it holds private key material": bundle(jwk(d="AAAA")),
    "private key material beside": bundle(backup=["-----BEGIN EC PRIVATE KEY-----"]),
    "spiffe_sequence must be": bundle(spiffe_sequence=2**64),
    "spiffe_refresh_hint must be": bundle(spiffe_refresh_hint=True),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_bundle_is_refused_with_its_cause(cause):
    with pytest.raises(Refusal) as caught:
        bundles.parse(BAD[cause])
    assert cause in str(caught.value)


@pytest.mark.parametrize("stray", [{"x5t": "bad"}, {"n": "!!"}, {"alg": "HS256"}, {"x5c": []}])
def test_a_member_that_does_not_belong_to_its_key_is_dropped(stray):
    assert bundles.parse(bundle(SIGNER | stray)) == bundles.parse(bundle(SIGNER))
