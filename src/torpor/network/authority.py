"""The certificate authority that guests trust, and the certificates it issues for intercepted hosts.

Its key is derived from the operator key. So it is stored nowhere, and every host of a fleet is the same
authority to a sandbox that migrates between them.
"""

from __future__ import annotations

import functools
import hmac
import os
import ssl
import time
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_PEM = serialization.Encoding.PEM
_DAY = 86400


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _usage(*, signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        True, False, False, False, False, signs_certificates, signs_certificates, False, False
    )


class Authority:
    def __init__(self, operator_key: bytes) -> None:
        seed = hmac.digest(operator_key, b"torpor certificate authority 1", "sha256")
        self._key = ec.derive_private_key(int.from_bytes(seed) // 2 + 1, ec.SECP256R1())  # below the order
        self._host_key = ec.generate_private_key(ec.SECP256R1())
        key_id = x509.SubjectKeyIdentifier.from_public_key(self._key.public_key())
        self.id = key_id.digest.hex()
        self._subject = _name(f"Torpor {self.id[:12]}")
        self._cached_context = functools.lru_cache(maxsize=128)(self._context)
        # Only the signature differs from one start to the next, so a guest's older copy stays good.
        self.certificate = (
            x509.CertificateBuilder(self._subject, self._subject, self._key.public_key(), 1)
            .not_valid_before(datetime(2020, 1, 1, tzinfo=UTC))
            .not_valid_after(datetime(2099, 1, 1, tzinfo=UTC))
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(_usage(signs_certificates=True), critical=True)
            .add_extension(key_id, critical=False)
            .sign(self._key, hashes.SHA256())
            .public_bytes(_PEM)
        )

    def issue(self, *hosts: str) -> bytes:
        """A private key and a certificate for the hosts, in PEM."""
        names: list[x509.GeneralName] = []
        for host in hosts:
            try:
                names.append(x509.IPAddress(ip_address(host)))
            except ValueError:
                names.append(x509.DNSName(host))
        now, public_key = datetime.now(UTC), self._host_key.public_key()
        certificate = (
            x509.CertificateBuilder(
                self._subject, _name(hosts[0][:64]), public_key, x509.random_serial_number()
            )
            .not_valid_before(now - timedelta(days=1))
            .not_valid_after(now + timedelta(days=30))
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_usage(signs_certificates=False), critical=True)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(public_key), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), False)
            .sign(self._key, hashes.SHA256())
        )
        key = self._host_key.private_bytes(
            _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        return key + certificate.public_bytes(_PEM)

    def context(self, *hosts: str) -> ssl.SSLContext:
        """A server's TLS context for these hosts, offering HTTP/1.1."""
        return self._cached_context(hosts, int(time.time() // _DAY))

    def _context(self, hosts: tuple[str, ...], _day: int) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        context.num_tickets = 0
        # `ssl` reads keys only from files. This one never reaches a disk.
        with open(os.memfd_create("certificate"), "wb", buffering=0) as file:
            file.write(self.issue(*hosts))
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context
