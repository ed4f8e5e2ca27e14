"""Checking a key against a location, and making an empty location an encrypted one.

An encrypted location adds its cipher's fingerprint to its format number, which every transaction
reads. So a process that opened the location before it was encrypted or replaced cannot write to it.
"""

import os

from langchain_hivemem.database.backend import FORMAT_LIMIT, Transaction
from langchain_hivemem.database.cipher import AesCipher, AlteredData, Cipher, EncryptionKey
from langchain_hivemem.database.pool import Pool, PooledTransaction
from langchain_hivemem.errors import EncryptionKeyError

_RECORD_TABLES = ("threads", "history_sessions", "store_items", "learning_queue", "artifacts")


def unlock(pool: Pool, key: EncryptionKey, stored_format: int) -> Cipher:
    """Return a location's cipher for a key. An empty location is encrypted first."""
    if pool.cipher.key == key and pool.cipher.fingerprint == stored_format // FORMAT_LIMIT:
        return pool.cipher
    is_new = stored_format < FORMAT_LIMIT
    with PooledTransaction(
        pool, write=is_new, lock="migrations" if is_new else None, check_format=False
    ) as tx:
        salt, proof = tx.one("SELECT salt, proof FROM encryption") or _encrypt_location(
            tx, pool, key
        )
    cipher = AesCipher(key, salt)
    try:
        cipher.decrypt(proof)
    except AlteredData:
        raise EncryptionKeyError(
            f"this is the wrong encryption_key for {pool.backend.name}; use the key that the "
            "location was created with"
        ) from None
    return cipher


def not_encrypted_error(name: str) -> EncryptionKeyError:
    return EncryptionKeyError(
        f"{name} holds data that is not encrypted, so it cannot be opened with an encryption_key; "
        f"set the key and a new location, and copy the data there with: hivemem migrate {name}"
    )


def _encrypt_location(tx: Transaction, pool: Pool, key: EncryptionKey) -> tuple[bytes, bytes]:
    salt, backend = os.urandom(16), pool.backend
    cipher = AesCipher(key, salt)
    # On PostgreSQL, this also waits for the transactions that are open, so it comes first.
    backend.apply(tx.connection, [], pool.supported_format + cipher.fingerprint * FORMAT_LIMIT)
    if any(tx.one(f"SELECT 1 FROM {table} LIMIT 1") for table in _RECORD_TABLES):
        raise not_encrypted_error(backend.name)
    proof = cipher.encrypt(b"")
    tx.run("INSERT INTO encryption VALUES (?, ?)", salt, proof)
    return salt, proof
