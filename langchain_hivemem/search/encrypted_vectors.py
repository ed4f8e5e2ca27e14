"""The vectors of an encrypted location's index, which is itself in memory.

They are stored encrypted, so that a new process does not embed everything again. Each is found by a
keyed digest of its model and its text, and is deleted with its message or its store item.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from langchain_hivemem.database import Database, Transaction
from langchain_hivemem.database.cipher import AlteredData
from langchain_hivemem.database.sql import Sql, among, every
from langchain_hivemem.search.corpus import Corpus
from langchain_hivemem.search.vectors import EmbeddingModel
from langchain_hivemem.utils.text import json_to_stored

_Address = tuple[int, int, bytes]
"""A namespace, a source in it, and a digest."""


@dataclass(frozen=True)
class EncryptedVectors:
    location: Database
    index: Database
    """The database in memory that has the items."""

    def load(self, model: EmbeddingModel, item_ids: Collection[int]) -> dict[int, list[bytes]]:
        """Return the stored vectors of those items that have them."""
        addresses, size = self._addresses(model, item_ids), model.dimensions * 4
        with self.location.read() as tx:
            where, parameters = every(
                [
                    ("corpus = ?", [model.corpus.name]),
                    among(tx, "namespace_id", {address[0] for address in addresses.values()}),
                    among(tx, "source", {address[1] for address in addresses.values()}),
                ]
            )
            sql = f"SELECT digest, vectors FROM encrypted_vectors WHERE {where}"
            stored: dict[bytes, bytes] = dict(tx.all(sql, *parameters))
        by_item = {}
        for item_id, (_, _, digest) in addresses.items():
            with suppress(KeyError, AlteredData):  # It is embedded again.
                data = self.location.cipher.decrypt(stored[digest])
                by_item[item_id] = [data[at : at + size] for at in range(0, len(data), size)]
        return by_item

    def save(self, model: EmbeddingModel, by_item: Mapping[int, Sequence[bytes]]) -> None:
        """Store vectors, except those of records that have been deleted since they were read."""
        corpus, encrypt = model.corpus, self.location.cipher.encrypt
        rows = [
            (corpus.name, *address, encrypt(b"".join(by_item[item_id])))
            for item_id, address in self._addresses(model, by_item).items()
        ]
        with self.location.write(corpus.name) as tx:
            records = {(namespace, source) for _, namespace, source, _, _ in rows}
            existing = {record for record in records if tx.one(corpus.source_exists, *record)}
            tx.run_many(
                "INSERT INTO encrypted_vectors VALUES (?, ?, ?, ?, ?)"
                " ON CONFLICT (corpus, namespace_id, source, digest)"
                " DO UPDATE SET vectors = excluded.vectors",
                [row for row in rows if row[1:3] in existing],
            )

    def _addresses(self, model: EmbeddingModel, item_ids: Collection[int]) -> dict[int, _Address]:
        corpus = model.corpus
        with self.index.read() as tx:
            where, parameters = among(tx, "id", item_ids)
            rows = tx.all(
                f"SELECT id, namespace_id, {corpus.source_column}, texts FROM {corpus.name}_items"
                f" WHERE {where} AND texts IS NOT NULL",
                *parameters,
            )
        addresses = {}
        for item_id, namespace, source, texts in rows:
            # With its place in the digest, two records cannot be seen to have the same text.
            place = json_to_stored([corpus.name, namespace, source, model.name, model.dimensions])
            digest = self.location.cipher.digest(place + model.probe + texts)
            addresses[item_id] = (namespace, source, digest)
        return addresses


def delete(
    tx: Transaction,
    corpus: Corpus,
    namespace_ids: Collection[int],
    sources: Collection[int] | None = None,
) -> None:
    """Delete the vectors of some namespaces, or of only some sources in them."""
    if tx.cipher:
        conditions: list[Sql] = [
            ("corpus = ?", [corpus.name]),
            among(tx, "namespace_id", namespace_ids),
        ]
        if sources is not None:
            conditions.append(among(tx, "source", sources))
        where, parameters = every(conditions)
        tx.send(f"DELETE FROM encrypted_vectors WHERE {where}", *parameters)


def delete_where(
    tx: Transaction, corpus: Corpus, namespace_id: int, is_deleted: Callable[[int], bool]
) -> None:
    sql = "SELECT DISTINCT source FROM encrypted_vectors WHERE corpus = ? AND namespace_id = ?"
    sources = [source for (source,) in tx.all(sql, corpus.name, namespace_id)] if tx.cipher else []
    delete(tx, corpus, [namespace_id], list(filter(is_deleted, sources)))
