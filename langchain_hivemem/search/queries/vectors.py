"""Embedding models, their vectors, and the log of changes that Chroma follows.

Each corpus has its own: `NAME_models`, `NAME_vectors` and `NAME_changes`.
"""

import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from langchain_hivemem.database import Row, Transaction
from langchain_hivemem.search.queries.counters import LOCK, next_ids
from langchain_hivemem.search.queries.scope import STORE, Corpus, Scope, Sql, among
from langchain_hivemem.utils.text import json_from_stored

CONVERSATIONS = Corpus("conversation")
CORPORA = (STORE, CONVERSATIONS)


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


def lock(tx: Transaction, corpus: Corpus) -> None:
    """Keep out every other write to the corpus, until this one ends."""
    if corpus == STORE:
        tx.lock(LOCK)
    else:  # A row's lock, because the triggers that delete from it take it too.
        tx.send(f"UPDATE {corpus.name}_counters SET last_id = last_id WHERE name = 'deletions'")


def models(tx: Transaction, corpus: Corpus = STORE) -> list[EmbeddingModel]:
    rows = tx.all(f"SELECT id, name, dimensions, probe FROM {corpus.name}_models ORDER BY id")
    return [EmbeddingModel(corpus, *row) for row in rows]


def add_model(
    tx: Transaction, corpus: Corpus, name: str, dimensions: int, probe: bytes
) -> EmbeddingModel:
    row = (secrets.randbits(63), name, dimensions, probe)
    tx.run(f"INSERT INTO {corpus.name}_models VALUES (?, ?, ?, ?, 0)", *row)
    return EmbeddingModel(corpus, *row)


def unembedded(tx: Transaction, model: EmbeddingModel, scope: Scope | None = None) -> list[int]:
    """Return the items that lack the model's vectors, newest first: all, or those of a scope."""
    source, parameters = _unembedded(model)
    where, more = scope.where(tx, "item") if scope else ("TRUE", [])
    rows = tx.all(f"SELECT item.id {source} AND {where}", *parameters, *more)
    return sorted((item_id for (item_id,) in rows), reverse=True)


def texts_to_embed(
    tx: Transaction, model: EmbeddingModel, item_ids: Collection[int]
) -> dict[int, list[str]]:
    """Return the texts of those items that are still there and still lack the model's vectors."""
    return {row[0]: json_from_stored(row[1]) for row in _waiting(tx, model, item_ids, "item.texts")}


def newest_texts(tx: Transaction, limit: int) -> list[str]:
    """Return the first text that is embedded of each of the store's newest items."""
    sql = "SELECT texts FROM store_items WHERE texts IS NOT NULL ORDER BY id DESC LIMIT ?"
    return [json_from_stored(texts)[0] for (texts,) in tx.all(sql, limit)]


def add(tx: Transaction, model: EmbeddingModel, by_item: Mapping[int, Sequence[bytes]]) -> None:
    """Store the vectors of those items that are still there and still lack them."""
    name, waiting = model.corpus.name, _waiting(tx, model, by_item, "NULL")
    rows = [(item_id, vector) for item_id, _ in waiting for vector in by_item[item_id]]
    ids = next_ids(tx, "vectors", len(rows), model.corpus)
    tx.run_many(
        f"INSERT INTO {name}_vectors VALUES (?, ?, ?, ?)",
        [(vector_id, model.id, *row) for vector_id, row in zip(ids, rows, strict=True)],
    )
    _log(tx, model.corpus, ids, [(model.id, vector_id) for vector_id in ids])
    source, parameters = _unembedded(model)
    tx.run(
        f"UPDATE {name}_models SET embedded_through = COALESCE("
        f"(SELECT item.id - 1 {source} ORDER BY item.id LIMIT 1),"
        f" (SELECT last_id FROM {name}_counters WHERE name = 'items')) WHERE id = ?",
        *parameters,
        model.id,
    )


def delete_of(tx: Transaction, item_ids: Collection[int], corpus: Corpus = STORE) -> None:
    where, parameters = among(tx, "item_id", item_ids)
    source = f"FROM {corpus.name}_vectors WHERE {where}"
    if rows := tx.all(f"SELECT model_id, id {source}", *parameters):
        tx.run(f"DELETE {source}", *parameters)
        _log(tx, corpus, next_ids(tx, "vectors", len(rows), corpus), rows)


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


def items_of(tx: Transaction, scope: Scope, vector_ids: Collection[int]) -> dict[int, int]:
    """Return the item of each of some vectors, if it is in the scope."""
    name = scope.corpus.name
    where, parameters = scope.where(tx, "item")
    wanted, ids = among(tx, "id", vector_ids)
    item = f"SELECT item.id FROM {name}_items item WHERE item.id = hit.item_id AND {where}"
    rows = tx.all(f"SELECT id, ({item}) FROM {name}_vectors hit WHERE {wanted}", *parameters, *ids)
    return {vector_id: item_id for vector_id, item_id in rows if item_id is not None}


def in_scope(tx: Transaction, model: EmbeddingModel, scope: Scope) -> dict[int, int]:
    """Return the item of every vector in the scope, by the vector's id."""
    name = scope.corpus.name
    where, parameters = scope.where(tx, "item")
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
    stamp = secrets.randbits(63)
    rows = [
        (model_id, change_id, vector_id, stamp)
        for change_id, (model_id, vector_id) in zip(ids, changed, strict=True)
    ]
    tx.run_many(f"INSERT INTO {corpus.name}_changes VALUES (?, ?, ?, ?)", rows)
