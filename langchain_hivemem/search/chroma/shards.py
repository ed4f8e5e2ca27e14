"""Which of the store's vectors are in which Chroma collection.

Chroma keeps a deleted vector in its files, so erasing one means dropping its collection. To keep
that from affecting other users, the vectors are divided by namespace:

- A large namespace has a collection of its own, which is obsolete once the namespace is empty.
- Small namespaces have none, because a search scans their vectors in SQL quickly.
- Searches of very many namespaces share one *combined* collection. It leaves out the notes of users
  and tenants, so only erasing the application's own namespaces makes it obsolete.

Each collection is built when a search first needs it. No name is used again once it is obsolete, so
every machine can tell which of its collections to drop.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from langchain_hivemem.database import Transaction, users
from langchain_hivemem.database.sql import Sql, among, either
from langchain_hivemem.search import vectors
from langchain_hivemem.search.corpus import STORE, ItemSet
from langchain_hivemem.search.vectors import Change, EmbeddingModel, Position

LARGE_NAMESPACE = {"sqlite": 2000, "postgres": 500}
"""In items. It is smaller on PostgreSQL, where a scan's vectors cross the network."""
# A search uses the combined collection if it would query more collections than this, or if its
# small namespaces add up to more than this many large ones.
_MAX_SHARDS = 3

_IS_OWNED = either(
    [
        ("(path >= ? AND path < ?)", [path, path + b"\xff"])
        for path in (f"{root}.".encode() for root in (users.PRIVATE_LABEL, users.TENANTS_LABEL))
    ]
)


@dataclass(frozen=True)
class Shard:
    """The vectors that one collection holds."""

    model: EmbeddingModel
    namespace_id: int | None
    """None for the combined collection."""
    generation: int = 0
    """For the combined collection, the number of times that it has been retired."""

    @classmethod
    def combined(cls, tx: Transaction, model: EmbeddingModel) -> "Shard":
        generation = tx.value("SELECT last_id FROM counters WHERE name = 'store_generations'")
        return cls(model, None, generation or 0)

    @property
    def name(self) -> str:
        suffix = f"all{self.generation}" if self.namespace_id is None else self.namespace_id
        return f"{base_name(self.model)}-{suffix}"

    def is_obsolete(self, tx: Transaction) -> bool:
        return bool(_obsolete_of(tx, self.model, [self.name]))

    def changes(
        self, tx: Transaction, after: Position, limit: int
    ) -> tuple[list[Change], Position]:
        """Return up to `limit` changes that follow a position, and the position after them."""
        holds, parameters = self._holds()
        # A deleted vector's namespace is unknown, so every shard that is old enough deletes it.
        rows = tx.all(
            f"""SELECT id, stamp, vector_id,
                    (SELECT vector FROM store_vectors WHERE id = log.vector_id)
                FROM store_changes log WHERE model_id = ? AND id > ? AND COALESCE(
                    (SELECT {holds} FROM store_vectors stored JOIN store_items item
                     ON item.id = stored.item_id WHERE stored.id = log.vector_id),
                    vector_id <= ?
                ) ORDER BY id LIMIT ?""",
            self.model.id,
            after.id,
            *parameters,
            after.id,
            limit,
        )
        changes = [Change(Position(id, stamp), *vector) for id, stamp, *vector in rows]
        return changes, changes[-1].position if len(rows) == limit else vectors.head(tx, self.model)

    def count(self, tx: Transaction, through: Position) -> int:
        """Return how many of its vectors were added by a position."""
        holds, parameters = self._holds()
        sql = f"""SELECT COUNT(*) FROM store_vectors stored JOIN store_items item
                  ON item.id = stored.item_id WHERE model_id = ? AND stored.id <= ? AND {holds}"""
        return int(tx.value(sql, self.model.id, through.id, *parameters))

    def _holds(self) -> Sql:
        """Return the condition that the vectors of a row `item` belong to this shard."""
        if self.namespace_id is not None:
            return "item.namespace_id = ?", [self.namespace_id]
        is_owned, paths = _IS_OWNED
        return f"(SELECT NOT {is_owned} FROM store_namespaces WHERE id = item.namespace_id)", paths


def base_name(model: EmbeddingModel) -> str:
    """Return the start of the names of a model's collections. Format 2 had one, with this name."""
    return f"hivemem-{model.id:016x}"


def split(tx: Transaction, model: EmbeddingModel, items: ItemSet) -> dict[Shard | None, ItemSet]:
    """Divide a set among the shards that a search queries. The part under None is scanned."""
    large = LARGE_NAMESPACE[tx.dialect]
    if (items.size if items.item_ids is None else len(items.item_ids)) < large:
        return {None: items}
    (is_owned, paths), (where, ids) = _IS_OWNED, among(tx, "id", items.namespace_ids)
    sql = f"SELECT id, item_count, {is_owned} FROM store_namespaces WHERE {where}"
    rows = tx.all(sql, *paths, *ids)
    sizes = [size for _, size, owned in rows if not owned]
    is_wide = sum(min(size, large) for size in sizes) > _MAX_SHARDS * large
    combined = Shard.combined(tx, model) if is_wide else None
    groups: dict[Shard | None, list[int]] = {}
    for namespace_id, size, owned in rows:
        own = Shard(model, namespace_id) if size >= large else None
        groups.setdefault(combined if combined and not owned else own, []).append(namespace_id)
    if len(groups) == 1:
        return dict.fromkeys(groups, items)
    return {shard: _within(tx, items, namespace_ids) for shard, namespace_ids in groups.items()}


def in_use(tx: Transaction, model: EmbeddingModel, names: Collection[str]) -> Iterator[Shard]:
    """Yield the shard of each large namespace, and the combined one if it is among `names`."""
    sql = "SELECT id FROM store_namespaces WHERE item_count >= ? ORDER BY id"
    yield from (Shard(model, id) for (id,) in tx.all(sql, LARGE_NAMESPACE[tx.dialect]))
    if (combined := Shard.combined(tx, model)).name in names:
        yield combined


def obsolete(tx: Transaction, names: Collection[str]) -> list[str]:
    """Return those of these collections that belong to the store, and are no longer used."""
    models = vectors.list_models(tx, STORE)
    return [name for model in models for name in _obsolete_of(tx, model, names)]


def retire_combined(tx: Transaction) -> None:
    """Make the combined collections obsolete."""
    tx.run(
        """INSERT INTO counters VALUES ('store_generations', 1)
           ON CONFLICT (name) DO UPDATE SET last_id = counters.last_id + 1"""
    )


def _obsolete_of(tx: Transaction, model: EmbeddingModel, names: Collection[str]) -> list[str]:
    if not (names := [name for name in names if name.startswith(base_name(model))]):
        return []
    suffixes = (name.removeprefix(f"{base_name(model)}-") for name in names)
    where, ids = among(tx, "id", [int(suffix) for suffix in suffixes if suffix.isdecimal()])
    rows = tx.all(f"SELECT id FROM store_namespaces WHERE {where}", *ids)
    current = {Shard.combined(tx, model).name, *(Shard(model, id).name for (id,) in rows)}
    return [name for name in names if name not in current]


def _within(tx: Transaction, items: ItemSet, namespace_ids: Collection[int]) -> ItemSet:
    """Return the part of a set that is in some of its namespaces."""
    if items.item_ids is None:
        return replace(items, namespace_ids=namespace_ids)
    where, ids = among(tx, "id", items.item_ids)
    in_namespaces, more_ids = among(tx, "namespace_id", namespace_ids)
    rows = tx.all(f"SELECT id FROM store_items WHERE {where} AND {in_namespaces}", *ids, *more_ids)
    return replace(items, namespace_ids=namespace_ids, item_ids=[id for (id,) in rows])
