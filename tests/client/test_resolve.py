import json
import time

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from feedsite.assertion_format import bundle_hash
from feedsite.client import NotVerified, resolve

KEY, STRANGER = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
KEYS = {"keys": [jwt.algorithms.ECAlgorithm.to_jwk(KEY.public_key(), as_dict=True) | {"kid": "k"}]}
BUNDLE = '{"keys":[]}'


def answer(peer, bundle=BUNDLE, key=KEY, algorithm="ES256", **changed):
    claims = {"iss": peer.url, "sub": "example.com", "iat": 1, "exp": int(time.time()) + 300}
    claims |= {"state": "active", "bundle_sha256": bundle_hash(BUNDLE)} | changed
    claims = {name: value for name, value in claims.items() if value}
    return 200, {"assertion": jwt.encode(claims, key, algorithm, {"kid": "k"}), "bundle": bundle}


def test_a_good_answer_gives_its_bundle_even_past_a_cached_key_set(peer):
    peer.answers += [answer(peer), (200, {"keys": [{"kid": "old"}]}), (200, KEYS)]
    assert resolve(f"{peer.url}/", "spiffe://Example.com").bundle == BUNDLE


def test_a_bundle_beside_an_inactive_assertion_is_dropped(peer):
    peer.answers += [answer(peer, state="revoked"), (200, KEYS)]
    assert resolve(peer.url, "example.com").bundle is None


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"bundle": '{"keys":[1]}'}, "not the one"),
        ({"bundle": None}, "not the one"),
        ({"sub": "example.org"}, "subject"),
        ({"iss": "https://other.example"}, "issuer"),
        ({"exp": 1000}, "expired"),
        ({"exp": None}, "exp"),
        ({"key": None, "algorithm": "none"}, "alg"),
        ({"key": "a shared secret that is 32 bytes", "algorithm": "HS256"}, "alg"),
        ({"key": STRANGER}, "Signature"),
    ],
)
def test_a_false_answer_is_refused(peer, fault, cause):
    peer.answers += [answer(peer, **fault), (200, KEYS)]
    with pytest.raises(NotVerified, match=cause):
        resolve(peer.url, "example.com")


def test_the_command_prints_the_bundle_only_while_the_binding_is_active(shared_node):
    def run(name):
        return shared_node.run("resolve", shared_node.url, name, check=False)

    assert json.loads(run("prod.example.com").stdout)["keys"][0]["kid"] == "demo"
    shared_node.directory(
        "suspend", resolve(shared_node.url, "prod.example.com").claims["binding_id"]
    )
    for name, cause in [("prod.example.com", "suspended"), ("staging.example.com", "no binding")]:
        done = run(name)
        assert (done.returncode, done.stdout, cause in done.stderr) == (1, "", True)
