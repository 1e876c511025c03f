"""A certificate authority kept in a private folder."""

import ipaddress
from collections.abc import Collection
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from yarn_operator.support.state_folder import write_private

LIFETIME = timedelta(days=20 * 365)


class KeyPair(NamedTuple):
    certificate: Path
    key: Path


def private_key(file: Path) -> ec.EllipticCurvePrivateKey:
    """The key in this file, which is made if it is missing."""
    if not file.exists():
        pem = ec.generate_private_key(ec.SECP256R1()).private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
        )
        write_private(file, pem)
    key = serialization.load_pem_private_key(file.read_bytes(), None)
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    return key


def _name(common_name: str, group: str | None = None) -> x509.Name:
    groups = [x509.NameAttribute(NameOID.ORGANIZATION_NAME, group)] if group else []
    return x509.Name([*groups, x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _host(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name)


class Authority:
    def __init__(self, folder: Path, name: str) -> None:
        folder.mkdir(mode=0o700, exist_ok=True)
        self.certificate = folder / f"{name}-ca.crt"
        self._folder = folder
        self._name = _name(f"yarn-operator {name} authority")
        self._key = private_key(folder / f"{name}-ca.key")
        if not self.certificate.exists():
            signs_certificates = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
            self._sign(self.certificate, self._name, self._key, x509.BasicConstraints(True, 0), signs_certificates)

    def issue(self, name: str, group: str | None = None, serves: Collection[str] = ()) -> KeyPair:
        """A client's certificate, which may also serve under these names and addresses."""
        pair = KeyPair(self._folder / f"{name}.crt", self._folder / f"{name}.key")
        uses = [ExtendedKeyUsageOID.CLIENT_AUTH, *([ExtendedKeyUsageOID.SERVER_AUTH] if serves else [])]
        hosts = [x509.SubjectAlternativeName(map(_host, serves))] if serves else []
        extensions = [x509.ExtendedKeyUsage(uses), *hosts]
        self._sign(pair.certificate, _name(name, group), private_key(pair.key), *extensions)
        return pair

    def _sign(
        self, file: Path, subject: x509.Name, key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType
    ) -> None:
        start = datetime.now(UTC) - timedelta(days=1)  # clocks differ
        builder = x509.CertificateBuilder(
            self._name, subject, key.public_key(), x509.random_serial_number(), start, start + LIFETIME
        )
        identifiers = (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        )
        for extension in (*extensions, *identifiers):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints | x509.KeyUsage))
        write_private(file, builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))
