"""Each epoch has its own key, so a rotation retires a leaked one and a restore revives none."""

from functools import lru_cache
from typing import Any

import jwt
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from changes.models import Epoch
from feedsite.assertion_format import ALGORITHM
from feedsite.directory.models import SigningKey


def sign(claims: dict[str, Any], epoch: Epoch) -> str:
    return jwt.encode(claims, _key(epoch), ALGORITHM, headers={"kid": epoch.token})


def key_set(epoch: Epoch) -> dict[str, Any]:
    public = jwt.algorithms.ECAlgorithm.to_jwk(_key(epoch).public_key(), as_dict=True)
    return {"keys": [{**public, "kid": epoch.token, "use": "sig", "alg": ALGORITHM}]}


def _key(epoch: Epoch) -> ec.EllipticCurvePrivateKey:
    if_new: dict[str, Any] = {"private_pem": _generate}
    stored, _ = SigningKey.objects.get_or_create(epoch=epoch, defaults=if_new)
    return _load(stored.private_pem)


def _generate() -> str:
    key = ec.generate_private_key(ec.SECP256R1())
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return key.private_bytes(pem, pkcs8, serialization.NoEncryption()).decode()


@lru_cache(maxsize=1)
def _load(pem: str) -> ec.EllipticCurvePrivateKey:
    key = serialization.load_pem_private_key(pem.encode(), password=None)
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    return key
