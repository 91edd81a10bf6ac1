"""An X.509 authority that vouches for nobody.

Given no authority, nginx, Envoy and others reject the update and go on trusting the old ones.
Given this one, they accept the update and refuse every certificate.
"""

import base64
import secrets
from datetime import UTC, datetime
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from jwt.algorithms import ECAlgorithm

# The end is RFC 5280's date for a certificate that does not expire.
VALIDITY = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)
SIGNS_CERTIFICATES = x509.KeyUsage(
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    key_cert_sign=True,
    crl_sign=False,
    encipher_only=False,
    decipher_only=False,
)


def generate() -> dict[str, Any]:
    """As a bundle's key. The private key signs this one certificate, and is then dropped."""
    private = ec.generate_private_key(ec.SECP256R1())
    public = private.public_key()
    # nginx resumes TLS sessions while its authorities' names stay the same, so this one is unique.
    name = x509.Name.from_rfc4514_string(f"CN=Feedsite placeholder {secrets.token_hex(8)}")
    certificate = (
        x509.CertificateBuilder(name, name, public, x509.random_serial_number(), *VALIDITY)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(SIGNS_CERTIFICATES, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
        .sign(private, hashes.SHA256())
    )
    text = base64.b64encode(certificate.public_bytes(serialization.Encoding.DER)).decode()
    return {**ECAlgorithm.to_jwk(public, as_dict=True), "use": "x509-svid", "x5c": [text]}
