"""The SQL for embedding models, their vectors, and the change log that Chroma is synced from.

Each corpus has its own `NAME_models` and `NAME_vectors`. Only the store has a log, `store_changes`,
with a row for each vector that was added or removed. Callers that write hold the corpus's lock.
"""

import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from langchain_hivemem.database import Row, Transaction
from langchain_hivemem.database.sql import Sql, among
from langchain_hivemem.search.corpus import Corpus, ItemSet, next_ids, require_unencrypted
from langchain_hivemem.utils.text import json_from_stored


@dataclass(frozen=True)
class EmbeddingModel:
    """A model that has embedded a corpus. Vectors of different models are never compared."""

    corpus: Corpus
    id: int
    name: str
    dimensions: int
    probe: bytes
    """The model's vector for a fixed text. It identifies a model that has no name."""


@dataclass(frozen=True)
class Position:
    """The last change that was read from a model's log. The default is the start of the log."""

    id: int = 0
    stamp: int = 0
    """A random number. It tells this change from one with the same id in a restored backup."""


@dataclass(frozen=True)
class Change:
    """An entry of the log."""

    position: Position
    vector_id: int
    vector: bytes | None
    """None if the vector has been deleted."""


def list_models(tx: Transaction, corpus: Corpus) -> list[EmbeddingModel]:
    rows = tx.all(f"SELECT id, name, dimensions, probe FROM {corpus.name}_models ORDER BY id")
    return [EmbeddingModel(corpus, *row) for row in rows]


def add_model(
    tx: Transaction, corpus: Corpus, name: str, dimensions: int, probe: bytes
) -> EmbeddingModel:
    row = (secrets.randbits(63), name, dimensions, probe)
    columns = "id, name, dimensions, probe, embedded_through"
    tx.run(f"INSERT INTO {corpus.name}_models ({columns}) VALUES (?, ?, ?, ?, 0)", *row)
    return EmbeddingModel(corpus, *row)


def unembedded(tx: Transaction, model: EmbeddingModel, items: ItemSet | None = None) -> list[int]:
    """Return the items that lack the model's vectors, newest first: all, or those of a set."""
    source, parameters = _from_unembedded(model)
    where, set_parameters = items.where(tx, "item") if items else ("TRUE", [])
    rows = tx.all(f"SELECT item.id {source} AND {where}", *parameters, *set_parameters)
    return sorted((item_id for (item_id,) in rows), reverse=True)


def texts_to_embed(
    tx: Transaction, model: EmbeddingModel, item_ids: Collection[int]
) -> dict[int, list[str]]:
    """Return the texts of those items that still exist and still lack the model's vectors."""
    rows = _select_unembedded(tx, model, item_ids, "item.texts")
    return {item_id: json_from_stored(texts) for item_id, texts in rows}


def never_embedded(tx: Transaction, corpus: Corpus, where: Sql) -> dict[int, list[str]]:
    """Return the texts of the matching items that have no vector from any model."""
    condition, parameters = where
    rows = tx.all(
        f"SELECT id, texts FROM {corpus.name}_items item WHERE {condition} AND texts IS NOT NULL"
        f" AND (SELECT MIN(id) FROM {corpus.name}_vectors WHERE item_id = item.id) IS NULL",
        *parameters,
    )
    return {item_id: json_from_stored(texts) for item_id, texts in sorted(rows)}


def add(tx: Transaction, model: EmbeddingModel, by_item: Mapping[int, Sequence[bytes]]) -> None:
    """Store the vectors of those items that still exist and still lack them."""
    require_unencrypted(tx)
    name, lacking = model.corpus.name, _select_unembedded(tx, model, by_item, "NULL")
    rows = [(item_id, vector) for item_id, _ in lacking for vector in by_item[item_id]]
    ids = next_ids(tx, f"{name}_vectors", len(rows))
    tx.run_many(
        f"INSERT INTO {name}_vectors VALUES (?, ?, ?, ?)",
        [(vector_id, model.id, *row) for vector_id, row in zip(ids, rows, strict=True)],
    )
    _log_changes(tx, model.corpus, ids, [(model.id, vector_id) for vector_id in ids])
    # Every item up to `embedded_through` has its vectors, so later queries can skip those items.
    source, parameters = _from_unembedded(model)
    tx.run(
        f"UPDATE {name}_models SET embedded_through = COALESCE("
        f"(SELECT item.id - 1 {source} ORDER BY item.id LIMIT 1),"
        f" (SELECT last_id FROM counters WHERE name = '{name}_items')) WHERE id = ?",
        *parameters,
        model.id,
    )


def delete_of(tx: Transaction, corpus: Corpus, item_ids: Collection[int]) -> None:
    """Delete the items' vectors from every model, and log their removal."""
    where, parameters = among(tx, "item_id", item_ids)
    source = f"FROM {corpus.name}_vectors WHERE {where}"
    if rows := tx.all(f"SELECT model_id, id {source}", *parameters):
        tx.run(f"DELETE {source}", *parameters)
        _log_changes(tx, corpus, next_ids(tx, f"{corpus.name}_vectors", len(rows)), rows)


def has_removals(tx: Transaction, model: EmbeddingModel) -> bool:
    """Return whether the log refers to a deleted vector."""
    sql = """SELECT 1 FROM store_changes log WHERE model_id = ?
             AND NOT EXISTS (SELECT 1 FROM store_vectors WHERE id = log.vector_id) LIMIT 1"""
    return bool(tx.one(sql, model.id))


def head(tx: Transaction, model: EmbeddingModel) -> Position:
    """Return the position of the model's latest change."""
    sql = "SELECT id, stamp FROM store_changes WHERE model_id = ?"
    return Position(*tx.one(f"{sql} ORDER BY id DESC LIMIT 1", model.id) or ())


def is_in_log(tx: Transaction, model: EmbeddingModel, position: Position) -> bool:
    """Return whether a position is still valid. An erasure or a restored backup invalidates it."""
    sql = "SELECT stamp FROM store_changes WHERE model_id = ? AND id = ?"
    return position == Position() or tx.value(sql, model.id, position.id) == position.stamp


def has_more_changes(tx: Transaction, model: EmbeddingModel, after: Position, than: int) -> bool:
    """Return whether the number of changes after a position is greater than `than`."""
    sql = "SELECT 1 FROM store_changes WHERE model_id = ? AND id > ?"
    return bool(tx.one(f"{sql} LIMIT 1 OFFSET ?", model.id, after.id, than))


def count(tx: Transaction, model: EmbeddingModel, through: Position | None = None) -> int:
    """Return how many vectors the model has: all, or those that were added by a position."""
    sql = f"SELECT COUNT(*) FROM {model.corpus.name}_vectors WHERE model_id = ? AND id <= ?"
    return int(tx.value(sql, model.id, (through or head(tx, model)).id))


def items_of(tx: Transaction, items: ItemSet, vector_ids: Collection[int]) -> dict[int, int]:
    """Return the item id of each of these vectors, omitting items that are not in the set."""
    where, parameters = items.where(tx, "item")
    is_hit, ids = among(tx, "id", vector_ids)
    item = f"SELECT item.id FROM store_items item WHERE item.id = hit.item_id AND {where}"
    rows = tx.all(f"SELECT id, ({item}) FROM store_vectors hit WHERE {is_hit}", *parameters, *ids)
    return {vector_id: item_id for vector_id, item_id in rows if item_id is not None}


def in_set(tx: Transaction, model: EmbeddingModel, items: ItemSet) -> dict[int, int]:
    """Return the item of every vector in the set, by the vector's id."""
    where, parameters = items.where(tx, "item")
    rows = tx.all(
        f"SELECT stored.id, item.id FROM store_items item CROSS JOIN store_vectors stored"
        f" WHERE stored.item_id = item.id AND stored.model_id = ? AND {where}",
        model.id,
        *parameters,
    )
    return dict(rows)


def load(tx: Transaction, model: EmbeddingModel, vector_ids: Collection[int]) -> dict[int, bytes]:
    """Return vectors by their ids."""
    where, parameters = among(tx, "id", vector_ids)
    sql = f"SELECT id, vector FROM {model.corpus.name}_vectors WHERE {where}"
    return dict(tx.all(sql, *parameters))


def of_items(tx: Transaction, model: EmbeddingModel, item_ids: Collection[int]) -> list[Row]:
    """Return the item id and the bytes of each vector of these items."""
    where, parameters = among(tx, "item_id", item_ids)
    sql = f"SELECT item_id, vector FROM {model.corpus.name}_vectors WHERE model_id = ? AND {where}"
    return tx.all(sql, model.id, *parameters)


def _from_unembedded(model: EmbeddingModel) -> Sql:
    """Return the FROM and WHERE for the items that have texts but no vectors from the model."""
    name = model.corpus.name
    return (
        f"FROM {name}_items item WHERE item.texts IS NOT NULL"
        f" AND item.id > (SELECT embedded_through FROM {name}_models WHERE id = ?)"
        f" AND (SELECT MIN(id) FROM {name}_vectors WHERE item_id = item.id AND model_id = ?)"
        " IS NULL"
    ), [model.id, model.id]


def _select_unembedded(
    tx: Transaction, model: EmbeddingModel, item_ids: Collection[int], column: str
) -> list[Row]:
    source, parameters = _from_unembedded(model)
    where, ids = among(tx, "item.id", item_ids)
    return sorted(tx.all(f"SELECT item.id, {column} {source} AND {where}", *parameters, *ids))


def _log_changes(tx: Transaction, corpus: Corpus, ids: range, changed: Sequence[Row]) -> None:
    """Append to the log. Each row of `changed` is a model's id and a vector's id."""
    if not corpus.uses_chroma:
        return
    stamp = secrets.randbits(63)
    rows = [
        (model_id, change_id, vector_id, stamp)
        for change_id, (model_id, vector_id) in zip(ids, changed, strict=True)
    ]
    tx.run_many("INSERT INTO store_changes VALUES (?, ?, ?, ?)", rows)
