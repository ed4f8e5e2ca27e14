"""Embedding models, their vectors, and the log of changes that Chroma follows.

Each corpus has its own `NAME_models` and `NAME_vectors`. Only the store has a log, `store_changes`.
A write holds the corpus's lock.
"""

import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from langchain_hivemem.database import Row, Transaction
from langchain_hivemem.database.sql import Sql, among
from langchain_hivemem.search.corpus import Corpus, ItemSet, next_ids
from langchain_hivemem.utils.text import json_from_stored


@dataclass(frozen=True)
class EmbeddingModel:
    corpus: Corpus
    id: int
    name: str
    dimensions: int
    probe: bytes


@dataclass(frozen=True)
class Position:
    """A place in a model's log: the last change that was seen. The default is before the first."""

    id: int = 0
    stamp: int = 0


def models(tx: Transaction, corpus: Corpus) -> list[EmbeddingModel]:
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
    source, parameters = _unembedded(model)
    where, more = items.where(tx, "item") if items else ("TRUE", [])
    rows = tx.all(f"SELECT item.id {source} AND {where}", *parameters, *more)
    return sorted((item_id for (item_id,) in rows), reverse=True)


def texts_to_embed(
    tx: Transaction, model: EmbeddingModel, item_ids: Collection[int]
) -> dict[int, list[str]]:
    """Return the texts of those items that are still there and still lack the model's vectors."""
    return {row[0]: json_from_stored(row[1]) for row in _waiting(tx, model, item_ids, "item.texts")}


def never_embedded(tx: Transaction, corpus: Corpus, where: Sql) -> dict[int, list[str]]:
    """Return the texts of the matching items that have no vector from any model."""
    rows = tx.all(
        f"SELECT id, texts FROM {corpus.name}_items item WHERE {where[0]} AND texts IS NOT NULL"
        f" AND (SELECT MIN(id) FROM {corpus.name}_vectors WHERE item_id = item.id) IS NULL",
        *where[1],
    )
    return {item_id: json_from_stored(texts) for item_id, texts in sorted(rows)}


def add(tx: Transaction, model: EmbeddingModel, by_item: Mapping[int, Sequence[bytes]]) -> None:
    """Store the vectors of those items that are still there and still lack them."""
    name, waiting = model.corpus.name, _waiting(tx, model, by_item, "NULL")
    rows = [(item_id, vector) for item_id, _ in waiting for vector in by_item[item_id]]
    ids = next_ids(tx, f"{name}_vectors", len(rows))
    tx.run_many(
        f"INSERT INTO {name}_vectors VALUES (?, ?, ?, ?)",
        [(vector_id, model.id, *row) for vector_id, row in zip(ids, rows, strict=True)],
    )
    _log(tx, model.corpus, ids, [(model.id, vector_id) for vector_id in ids])
    source, parameters = _unembedded(model)
    tx.run(
        f"UPDATE {name}_models SET embedded_through = COALESCE("
        f"(SELECT item.id - 1 {source} ORDER BY item.id LIMIT 1),"
        f" (SELECT last_id FROM counters WHERE name = '{name}_items')) WHERE id = ?",
        *parameters,
        model.id,
    )


def delete_of(tx: Transaction, corpus: Corpus, item_ids: Collection[int]) -> None:
    where, parameters = among(tx, "item_id", item_ids)
    source = f"FROM {corpus.name}_vectors WHERE {where}"
    if rows := tx.all(f"SELECT model_id, id {source}", *parameters):
        tx.run(f"DELETE {source}", *parameters)
        _log(tx, corpus, next_ids(tx, f"{corpus.name}_vectors", len(rows)), rows)


def has_removals(tx: Transaction, model: EmbeddingModel) -> bool:
    """Say whether the log tells of a vector that is gone."""
    return bool(tx.one(f"SELECT 1 {_removals(model)} LIMIT 1", model.id))


def restart_log(tx: Transaction, model: EmbeddingModel) -> Position:
    """Make every index of a model, on any machine, start again. Return the log's head."""
    sql = f"UPDATE {model.corpus.name}_changes SET stamp = ? WHERE model_id = ?"
    tx.run(sql, secrets.randbits(63), model.id)
    return head(tx, model)


def forget_removals(tx: Transaction, model: EmbeddingModel, through: Position) -> None:
    tx.run(f"DELETE {_removals(model)} AND id <= ?", model.id, through.id)


def head(tx: Transaction, model: EmbeddingModel) -> Position:
    sql = f"SELECT id, stamp FROM {model.corpus.name}_changes WHERE model_id = ?"
    return Position(*tx.one(f"{sql} ORDER BY id DESC LIMIT 1", model.id) or ())


def is_in_log(tx: Transaction, model: EmbeddingModel, position: Position) -> bool:
    sql = f"SELECT stamp FROM {model.corpus.name}_changes WHERE model_id = ? AND id = ?"
    return position == Position() or tx.value(sql, model.id, position.id) == position.stamp


def has_more_changes(tx: Transaction, model: EmbeddingModel, after: Position, than: int) -> bool:
    sql = f"SELECT 1 FROM {model.corpus.name}_changes WHERE model_id = ? AND id > ?"
    return bool(tx.one(f"{sql} LIMIT 1 OFFSET ?", model.id, after.id, than))


def changes(tx: Transaction, model: EmbeddingModel, after: Position, limit: int) -> list[Row]:
    """Return the next changes: id, stamp, the vector's id, and the vector unless it is gone."""
    name = model.corpus.name
    return tx.all(
        f"SELECT id, stamp, vector_id, (SELECT vector FROM {name}_vectors WHERE id = log.vector_id)"
        f" FROM {name}_changes log WHERE model_id = ? AND id > ? ORDER BY id LIMIT ?",
        model.id,
        after.id,
        limit,
    )


def count(tx: Transaction, model: EmbeddingModel, through: Position | None = None) -> int:
    """Return how many vectors the model has: all, or those that were added by a position."""
    sql = f"SELECT COUNT(*) FROM {model.corpus.name}_vectors WHERE model_id = ? AND id <= ?"
    return int(tx.value(sql, model.id, (through or head(tx, model)).id))


def items_of(tx: Transaction, items: ItemSet, vector_ids: Collection[int]) -> dict[int, int]:
    """Return the item of each of some vectors, if it is in the set."""
    name = items.corpus.name
    where, parameters = items.where(tx, "item")
    wanted, ids = among(tx, "id", vector_ids)
    item = f"SELECT item.id FROM {name}_items item WHERE item.id = hit.item_id AND {where}"
    rows = tx.all(f"SELECT id, ({item}) FROM {name}_vectors hit WHERE {wanted}", *parameters, *ids)
    return {vector_id: item_id for vector_id, item_id in rows if item_id is not None}


def in_set(tx: Transaction, model: EmbeddingModel, items: ItemSet) -> dict[int, int]:
    """Return the item of every vector in the set, by the vector's id."""
    name = items.corpus.name
    where, parameters = items.where(tx, "item")
    rows = tx.all(
        f"SELECT found.id, item.id FROM {name}_items item CROSS JOIN {name}_vectors found"
        f" WHERE found.item_id = item.id AND found.model_id = ? AND {where}",
        model.id,
        *parameters,
    )
    return dict(rows)


def load(tx: Transaction, model: EmbeddingModel, vector_ids: Collection[int]) -> dict[int, bytes]:
    where, parameters = among(tx, "id", vector_ids)
    sql = f"SELECT id, vector FROM {model.corpus.name}_vectors WHERE {where}"
    return dict(tx.all(sql, *parameters))


def of_items(tx: Transaction, model: EmbeddingModel, item_ids: Collection[int]) -> list[Row]:
    """Return the item and the bytes of each vector of some items."""
    where, parameters = among(tx, "item_id", item_ids)
    sql = f"SELECT item_id, vector FROM {model.corpus.name}_vectors WHERE model_id = ? AND {where}"
    return tx.all(sql, model.id, *parameters)


def _unembedded(model: EmbeddingModel) -> Sql:
    name = model.corpus.name
    return (
        f"FROM {name}_items item WHERE item.texts IS NOT NULL"
        f" AND item.id > (SELECT embedded_through FROM {name}_models WHERE id = ?)"
        f" AND (SELECT MIN(id) FROM {name}_vectors WHERE item_id = item.id AND model_id = ?)"
        " IS NULL"
    ), [model.id, model.id]


def _waiting(
    tx: Transaction, model: EmbeddingModel, item_ids: Collection[int], column: str
) -> list[Row]:
    source, parameters = _unembedded(model)
    where, ids = among(tx, "item.id", item_ids)
    return sorted(tx.all(f"SELECT item.id, {column} {source} AND {where}", *parameters, *ids))


def _removals(model: EmbeddingModel) -> str:
    name = model.corpus.name
    return (
        f"FROM {name}_changes WHERE model_id = ? AND NOT EXISTS"
        f" (SELECT 1 FROM {name}_vectors WHERE id = {name}_changes.vector_id)"
    )


def _log(tx: Transaction, corpus: Corpus, ids: range, changed: Sequence[Row]) -> None:
    if not corpus.uses_chroma:
        return
    stamp = secrets.randbits(63)
    rows = [
        (model_id, change_id, vector_id, stamp)
        for change_id, (model_id, vector_id) in zip(ids, changed, strict=True)
    ]
    tx.run_many(f"INSERT INTO {corpus.name}_changes VALUES (?, ?, ?, ?)", rows)
