"""Embedding models, their vectors, and the log of changes that Chroma follows."""

import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from langchain_hivemem.conventions.text import json_from_stored
from langchain_hivemem.database import Row, Transaction
from langchain_hivemem.search.queries.counters import next_ids
from langchain_hivemem.search.queries.scope import Scope, among

_UNEMBEDDED = (
    "FROM store_items item WHERE item.texts IS NOT NULL"
    " AND item.id > (SELECT embedded_through FROM store_models WHERE id = ?)"
    " AND (SELECT MIN(id) FROM store_vectors WHERE item_id = item.id AND model_id = ?) IS NULL"
)


@dataclass(frozen=True)
class EmbeddingModel:
    id: int
    name: str
    dimensions: int
    probe: bytes


@dataclass(frozen=True)
class Position:
    """A place in a model's log: the last change that was seen. The default is before the first."""

    id: int = 0
    stamp: int = 0


def models(tx: Transaction) -> list[EmbeddingModel]:
    rows = tx.all("SELECT id, name, dimensions, probe FROM store_models ORDER BY id")
    return [EmbeddingModel(*row) for row in rows]


def add_model(tx: Transaction, name: str, dimensions: int, probe: bytes) -> EmbeddingModel:
    row = (secrets.randbits(63), name, dimensions, probe)
    tx.run("INSERT INTO store_models VALUES (?, ?, ?, ?, 0)", *row)
    return EmbeddingModel(*row)


def unembedded(
    tx: Transaction, model: EmbeddingModel, after: int, limit: int
) -> dict[int, list[str]]:
    """Return the texts of the next items that lack the model's vectors."""
    sql = f"SELECT item.id, item.texts {_UNEMBEDDED} AND item.id > ? ORDER BY item.id LIMIT ?"
    return {
        row[0]: json_from_stored(row[1]) for row in tx.all(sql, model.id, model.id, after, limit)
    }


def count_unembedded(tx: Transaction, model: EmbeddingModel) -> int:
    return int(tx.value(f"SELECT COUNT(*) {_UNEMBEDDED}", model.id, model.id))


def add(tx: Transaction, model: EmbeddingModel, by_item: Mapping[int, Sequence[bytes]]) -> None:
    """Store the vectors of those items that are still there and still lack them."""
    where, parameters = among(tx, "item.id", by_item)
    waiting = tx.all(f"SELECT item.id {_UNEMBEDDED} AND {where}", model.id, model.id, *parameters)
    rows = [(item_id, vector) for (item_id,) in sorted(waiting) for vector in by_item[item_id]]
    ids = next_ids(tx, "vectors", len(rows))
    tx.run_many(
        "INSERT INTO store_vectors VALUES (?, ?, ?, ?)",
        [(vector_id, model.id, *row) for vector_id, row in zip(ids, rows, strict=True)],
    )
    _log(tx, ids, [(model.id, vector_id) for vector_id in ids])
    tx.run(
        "UPDATE store_models SET embedded_through = COALESCE("
        f"(SELECT item.id - 1 {_UNEMBEDDED} ORDER BY item.id LIMIT 1),"
        " (SELECT last_id FROM store_counters WHERE name = 'items')) WHERE id = ?",
        *[model.id] * 3,
    )


def delete_of(tx: Transaction, item_ids: Collection[int]) -> None:
    where, parameters = among(tx, "item_id", item_ids)
    if rows := tx.all(f"SELECT model_id, id FROM store_vectors WHERE {where}", *parameters):
        tx.run(f"DELETE FROM store_vectors WHERE {where}", *parameters)
        _log(tx, next_ids(tx, "vectors", len(rows)), rows)


def restart_log(tx: Transaction) -> None:
    """Drop removed vectors from the log, and make every index, on any machine, start again."""
    tx.run(
        "DELETE FROM store_changes WHERE NOT EXISTS"
        " (SELECT 1 FROM store_vectors WHERE id = store_changes.vector_id)"
    )
    tx.run("UPDATE store_changes SET stamp = ?", secrets.randbits(63))


def head(tx: Transaction, model: EmbeddingModel) -> Position:
    sql = "SELECT id, stamp FROM store_changes WHERE model_id = ? ORDER BY id DESC LIMIT 1"
    return Position(*tx.one(sql, model.id) or ())


def is_in_log(tx: Transaction, model: EmbeddingModel, position: Position) -> bool:
    sql = "SELECT stamp FROM store_changes WHERE model_id = ? AND id = ?"
    return position == Position() or tx.value(sql, model.id, position.id) == position.stamp


def changes(tx: Transaction, model: EmbeddingModel, after: Position, limit: int) -> list[Row]:
    """Return the next changes: id, stamp, the vector's id, and the vector unless it is gone."""
    return tx.all(
        "SELECT id, stamp, vector_id, (SELECT vector FROM store_vectors WHERE id = log.vector_id)"
        " FROM store_changes log WHERE model_id = ? AND id > ? ORDER BY id LIMIT ?",
        model.id,
        after.id,
        limit,
    )


def count(tx: Transaction, model: EmbeddingModel) -> int:
    return int(tx.value("SELECT COUNT(*) FROM store_vectors WHERE model_id = ?", model.id))


def items_of(tx: Transaction, scope: Scope, vector_ids: Collection[int]) -> dict[int, int]:
    """Return the item of each of some vectors, if it is in the scope."""
    where, parameters = scope.where(tx, "item")
    wanted, ids = among(tx, "id", vector_ids)
    item = f"SELECT item.id FROM store_items item WHERE item.id = hit.item_id AND {where}"
    rows = tx.all(f"SELECT id, ({item}) FROM store_vectors hit WHERE {wanted}", *parameters, *ids)
    return {vector_id: item_id for vector_id, item_id in rows if item_id is not None}


def in_scope(tx: Transaction, model: EmbeddingModel, scope: Scope) -> dict[int, int]:
    """Return the item of every vector in the scope, by the vector's id."""
    where, parameters = scope.where(tx, "item")
    rows = tx.all(
        "SELECT found.id, item.id FROM store_items item CROSS JOIN store_vectors found"
        f" WHERE found.item_id = item.id AND found.model_id = ? AND {where}",
        model.id,
        *parameters,
    )
    return dict(rows)


def load(tx: Transaction, vector_ids: Collection[int]) -> dict[int, bytes]:
    where, parameters = among(tx, "id", vector_ids)
    return dict(tx.all(f"SELECT id, vector FROM store_vectors WHERE {where}", *parameters))


def _log(tx: Transaction, ids: range, changed: Sequence[Row]) -> None:
    stamp = secrets.randbits(63)
    rows = [
        (model_id, change_id, vector_id, stamp)
        for change_id, (model_id, vector_id) in zip(ids, changed, strict=True)
    ]
    tx.run_many("INSERT INTO store_changes VALUES (?, ?, ?, ?)", rows)
