"""A private CA, for receivers that speak https."""

import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat


class Authority:
    def __init__(self, folder, name):
        self.key = ec.generate_private_key(ec.SECP256R1())
        self.name, self.file = name, folder / f"{name}.pem"
        usage = x509.KeyUsage(*[False] * 5, True, True, False, False)
        self.file.write_bytes(self.issue(name, self.key, 1, x509.BasicConstraints(True, 0), usage))

    def issue(self, name, key, days_left, *extensions):
        subject, issuer = (x509.Name.from_rfc4514_string(f"CN={it}") for it in (name, self.name))
        end = datetime.now(UTC) + timedelta(days_left)
        draft = x509.CertificateBuilder(
            issuer, subject, key.public_key(), x509.random_serial_number(), end - timedelta(2), end
        )
        # From Python 3.13 on, a chain without these is refused.
        identifiers = (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key()),
        )
        for it in (*extensions, *identifiers):
            draft = draft.add_extension(it, critical=isinstance(it, x509.BasicConstraints))
        return draft.sign(self.key, hashes.SHA256()).public_bytes(Encoding.PEM)

    def server(self, address="127.0.0.1", days_left=1):
        """An SSL context with a certificate for that address."""
        key, file = ec.generate_private_key(ec.SECP256R1()), self.file.with_suffix(".server")
        names = x509.SubjectAlternativeName([x509.IPAddress(ip_address(address))])
        private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        file.write_bytes(private + self.issue("receiver", key, days_left, names))
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(file)
        return context
