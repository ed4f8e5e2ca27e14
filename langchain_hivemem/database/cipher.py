"""The cipher of an encrypted location: AES-256-GCM, with a random nonce for each value.

Each location derives its own keys from the application's key and a random salt.
"""

import base64
import binascii
import hmac
import os
from dataclasses import dataclass, field
from hashlib import blake2b

from langchain_hivemem.errors import ArgumentError, StorageError

ENCRYPTED_COLUMNS = {
    "threads": ("digest_key", "title"),
    "checkpoints": ("body",),
    "checkpoint_writes": ("body",),
    "checkpoint_blocks": ("body",),
    "checkpoint_transcripts": ("body",),
    "window_summaries": ("body",),
    "history_sessions": ("summary",),
    "history_messages": ("message",),
    "store_items": ("value", "texts"),
    "learning_queue": ("message", "turn_digest"),
    "forgotten_messages": ("digest",),
    "artifact_content": ("data",),
    "encrypted_vectors": ("vectors",),
}
"""Every column with content, or an unkeyed digest of it. Each goes through `Transaction.cipher`."""

_KEY_BYTES = 32
_NONCE_BYTES = 12
_FINGERPRINTS = 2_000_000


@dataclass(frozen=True)
class EncryptionKey:
    """An `encryption_key`. Its bytes are kept out of `repr`, so that no log or trace has them."""

    secret: bytes = field(repr=False)

    @classmethod
    def parse(cls, value: object) -> "EncryptionKey":
        """Read 32 bytes or their base64 text. An error never quotes the value."""
        if isinstance(value, cls):
            return value
        if hasattr(value, "get_secret_value"):
            value = value.get_secret_value()
        secret = bytes(value) if isinstance(value, bytes | bytearray) else None
        if isinstance(value, str) or (secret is not None and len(secret) != _KEY_BYTES):
            text = (value.encode(errors="replace") if isinstance(value, str) else secret) or b""
            try:
                secret = base64.b64decode(text.strip().rstrip(b"=") + b"=", b"-_", validate=True)
            except binascii.Error:
                secret = None
        if secret is None or len(secret) != _KEY_BYTES:
            raise ArgumentError(
                "encryption_key must be 32 random bytes, or their base64 text, and not a password; "
                "make one with: openssl rand -base64 32"
            )
        return cls(secret)


class Cipher:
    """The cipher of a location that is not encrypted, which changes nothing. It is falsy."""

    key: EncryptionKey | None = None
    fingerprint = 0
    """Tells one location's cipher from another's. It says nothing about the key."""

    def __bool__(self) -> bool:
        return self.key is not None

    def encrypt(self, data: bytes) -> bytes:
        return data

    def decrypt(self, data: bytes) -> bytes:
        return data

    def digest(self, data: bytes) -> bytes:
        """Return a hash. If there is a key, it cannot be compared with a guess without it."""
        return blake2b(data, digest_size=16).digest()


NO_CIPHER = Cipher()


class AlteredData(StorageError):
    """An encrypted value fails its authentication, although the key is right."""


class AesCipher(Cipher):
    def __init__(self, key: EncryptionKey, salt: bytes) -> None:
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM
        from cryptography.hazmat.primitives.hashes import SHA256
        from cryptography.hazmat.primitives.kdf.hkdf import HKDF

        keys = HKDF(SHA256(), 2 * _KEY_BYTES, salt, b"langchain-hivemem").derive(key.secret)
        self.key, self.fingerprint = key, 1 + int.from_bytes(salt) % _FINGERPRINTS
        self._aes, self._digest_key = AESGCM(keys[:_KEY_BYTES]), keys[_KEY_BYTES:]
        self._errors = (InvalidTag, ValueError)

    def encrypt(self, data: bytes) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._aes.encrypt(nonce, data, None)

    def decrypt(self, data: bytes) -> bytes:
        try:
            return self._aes.decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], None)
        except self._errors:
            raise AlteredData(
                "an encrypted record is damaged or has been altered; restore it from a backup, "
                "or delete it"
            ) from None

    def digest(self, data: bytes) -> bytes:
        return hmac.digest(self._digest_key, data, "sha256")[:16]
