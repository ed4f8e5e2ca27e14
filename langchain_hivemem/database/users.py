"""What erasing a user or a tenant needs: whether a file holds their data, and past erasures.

These tables outlive the data, so they hold digests. An id can be personal data.
"""

from collections.abc import Collection
from dataclasses import dataclass
from hashlib import blake2b
from typing import Protocol
from urllib.parse import unquote

from langchain_hivemem.database.backend import Transaction

# The first labels of the store's namespaces for users' private notes, and for tenants' notes.
PRIVATE_LABEL, TENANTS_LABEL = "user_notes", "hivemem_tenants"


class Owned(Protocol):
    """A record or a caller. A user is a pair of a tenant and an id, and either may be missing."""

    @property
    def user_id(self) -> str | None: ...
    @property
    def tenant_id(self) -> str | None: ...


@dataclass(frozen=True)
class Owner:
    user_id: str | None = None
    tenant_id: str | None = None


def key_of(owner: Owned) -> str:
    """Return one string for a user or, with no user, for a tenant. No id can contain NUL."""
    user_id = owner.user_id or ""
    return f"\0{owner.tenant_id}\0{user_id}" if owner.tenant_id else user_id


def keys_covering(owner: Owned) -> list[str]:
    """Return the keys whose erasure deletes an owner's records: its tenant's, and its user's."""
    tenant = [key_of(Owner(tenant_id=owner.tenant_id))] if owner.tenant_id else []
    return [*tenant, key_of(owner)] if owner.user_id else tenant


def lock_name(key: str) -> str:
    return f"user {key}"


def digest(*names: str) -> bytes:
    """Return the key of a user id, or of the names that identify something else that is erased."""
    key = "\0".join(names).encode(errors="surrogatepass")
    return blake2b(key, digest_size=16, person=b"hivemem user").digest()


def record_erasures(tx: Transaction, digests: Collection[bytes], erased_at: int) -> None:
    tx.run_many(
        "INSERT INTO erasures VALUES (?, ?)"
        " ON CONFLICT (digest) DO UPDATE SET erased_at = excluded.erased_at",
        [(key, erased_at) for key in sorted(digests)],
    )


def erasure_times(tx: Transaction, digests: Collection[bytes]) -> dict[bytes, int]:
    sql = "SELECT digest, erased_at FROM erasures WHERE digest IN (...)"
    return dict(tx.all_in(sql, values=digests))


def was_erased_since(tx: Transaction, owner: Owned, dataset: str, time: int) -> bool:
    """Return whether an owner or its tenant was erased from a dataset at or after a time."""
    keys = keys_covering(owner)
    # An erasure of format 2 names no dataset, and counts for all of them.
    times = erasure_times(tx, [*(digest(dataset, key) for key in keys), *map(digest, keys)])
    return any(erased_at >= time for erased_at in times.values())


def is_in_file(tx: Transaction, key: str) -> bool:
    """Return whether the SQLite file has held a user's data since it was last vacuumed."""
    return bool(tx.one("SELECT 1 FROM users_in_file WHERE digest = ?", digest(key)))


def set_in_file(tx: Transaction, key: str, is_in: bool) -> None:
    if is_in:
        tx.run("INSERT INTO users_in_file VALUES (?) ON CONFLICT DO NOTHING", digest(key))
    else:
        tx.run("DELETE FROM users_in_file WHERE digest = ?", digest(key))


def users_with_rows(tx: Transaction, tenant_column: str = "tenant_id") -> set[str]:
    """Return the key of every user and tenant that owns a row in any part.

    The upgrade to format 2 passes a constant for `tenant_column`, which does not exist yet.
    """
    tables = ("threads", "history_sessions", "artifacts", "learning_queue")
    sql = " UNION ".join(f"SELECT user_id, {tenant_column} FROM {table}" for table in tables)
    owners = [Owner(*row) for row in tx.all(sql)]
    for (path,) in tx.all("SELECT path FROM store_namespaces"):
        labels, tenant_id = [unquote(label) for label in path.split(b".")], None
        if labels[0] == TENANTS_LABEL:
            tenant_id, labels = labels[1], labels[2:]
        owners.append(Owner(labels[1] if labels[:1] == [PRIVATE_LABEL] else None, tenant_id))
    return {key for owner in owners for key in keys_covering(owner)}


def record_all(tx: Transaction) -> None:
    """Record that the file holds data of each such user, after rows were added in bulk."""
    if tx.dialect == "sqlite":  # Only SQLite's files are vacuumed by this package.
        for key in users_with_rows(tx):
            set_in_file(tx, key, True)
