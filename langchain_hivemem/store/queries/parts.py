"""Postings that are added after their item is written, or removed after it is deleted.

An item's postings are always those that its `terms` column and its rows of `store_parts` list.
Whoever changes them here holds the whole store's lock.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from langchain_hivemem.database import Row, Transaction
from langchain_hivemem.search.queries import postings, vectors
from langchain_hivemem.search.queries.scope import STORE, Scope, Sql, among, posting_of
from langchain_hivemem.store.entries import INDEXED, Terms
from langchain_hivemem.utils.text import from_stored, to_stored

STEP = 10_000
"""How many postings one transaction adds or removes."""

_STEP_BYTES = 100_000
_IS_LEFTOVER = "(part < 0 OR (SELECT 1 FROM store_items WHERE id = store_parts.item_id) IS NULL)"
_HAS_PARTS = "EXISTS (SELECT 1 FROM store_parts WHERE item_id = item.id)"
_IS_UNINDEXED = f"(SELECT 1 {posting_of(STORE, 'item')}) IS NULL"


@dataclass(frozen=True)
class Reindexing:
    """The terms that an item was read with, and those that it should have."""

    item_id: int
    namespace_id: int
    created_at: int
    old_terms: bytes
    old_length: int
    new: Terms
    only_marks: bool
    """Whether `INDEXED` is the only term that is new."""
    has_parts: bool

    @property
    def size(self) -> int:
        """How many postings are removed and added."""
        if self.has_parts:
            return STEP + 1
        return 1 if self.only_marks else self.old_terms.count(b" ") + len(self.new.repeats)

    def rows(self, terms: Iterable[str]) -> list[Row]:
        space, start, new = self.namespace_id, self.created_at, self.new
        return [(space, t, start, self.item_id, new.repeats[t], new.length) for t in terms]


def listed(terms: Iterable[str]) -> bytes:
    return to_stored(" ".join(terms))


def is_behind(tx: Transaction, scope: Scope) -> bool:
    """Say whether the index of a scope's namespaces lacks postings, or has some too many."""
    where, parameters = among(tx, "namespace_id", scope.namespace_ids)
    [(indexed, has_leftovers)] = tx.all(
        f"SELECT (SELECT SUM(items) FROM store_terms WHERE {where} AND term = ?),"
        f" EXISTS (SELECT 1 FROM store_parts WHERE {where} AND {_IS_LEFTOVER})",
        *parameters,
        INDEXED,
        *parameters,
    )
    return bool(has_leftovers) or (indexed or 0) != scope.items


def count_indexed(tx: Transaction, scope: Scope) -> int:
    return postings.frequencies(tx, scope, [INDEXED]).get(INDEXED, 0)


def unindexed(tx: Transaction, where: Sql) -> list[Row]:
    """Return the id and the size of each `item` that passes `where` and is yet to be indexed."""
    return tx.all(
        f"SELECT id, LENGTH(value) FROM store_items item WHERE {where[0]} AND {_IS_UNINDEXED}"
        " ORDER BY id",
        *where[1],
        INDEXED,
    )


def sources(tx: Transaction, item_ids: Collection[int]) -> list[Row]:
    """Return what `Reindexing` is made of, for those of some items that are not yet indexed."""
    where, parameters = among(tx, "id", item_ids)
    return tx.all(
        "SELECT id, namespace_id, created_at, terms, length, value, texts,"
        f" {_HAS_PARTS} FROM store_items item"
        f" WHERE {where} AND {_IS_UNINDEXED} ORDER BY id",
        *parameters,
        INDEXED,
    )


def replace(tx: Transaction, jobs: Sequence[Reindexing]) -> None:
    """Give items their new postings, unless they have been changed since they were read."""
    jobs = _unchanged(tx, jobs)
    removed = [
        (job.namespace_id, term, job.created_at, job.item_id)
        for job in jobs
        for term in ([] if job.only_marks else from_stored(job.old_terms).split())
    ]
    postings.remove(tx, STORE, [], removed)
    added = [row for j in jobs for row in j.rows([INDEXED] if j.only_marks else j.new.repeats)]
    postings.add(tx, STORE, [], added)
    _list(tx, [(job, listed(job.new.repeats)) for job in jobs])


def strip(tx: Transaction, job: Reindexing) -> None:
    """Leave the old postings of a large item to be removed."""
    if job.old_terms and _unchanged(tx, [job]):
        retire(tx, [(job.item_id, job.namespace_id, job.created_at, job.old_terms, None)])
        tx.run("UPDATE store_items SET terms = ? WHERE id = ?", b"", job.item_id)


def add(tx: Transaction, job: Reindexing, part: int, terms: Sequence[str]) -> None:
    """Add one part of a stripped item's postings, unless it has them or is gone."""
    has_part = "SELECT 1 FROM store_parts WHERE item_id = ? AND part = ?"
    if _is_stripped(tx, job) and not tx.one(has_part, job.item_id, part):
        row = (job.item_id, part, job.namespace_id, job.created_at, listed(terms))
        tx.load("store_parts", [row])
        postings.add(tx, STORE, [], job.rows(terms))


def finish(tx: Transaction, job: Reindexing) -> None:
    """Mark an item as indexed once all its parts are added, and list them in its own row."""
    if _is_stripped(tx, job):
        postings.add(tx, STORE, [], job.rows([INDEXED]))
        tx.run("DELETE FROM store_parts WHERE item_id = ? AND part >= 0", job.item_id)
        _list(tx, [(job, listed(job.new.repeats))])


def retire(tx: Transaction, items: Iterable[Row]) -> None:
    """List postings for removal, given items' id, namespace, creation, terms and lowest part."""
    rows = [
        (item_id, min(lowest or 0, 0) - number, space, created_at, piece)
        for item_id, space, created_at, terms, lowest in items
        for number, piece in enumerate(_pieces(terms), start=1)
    ]
    tx.load("store_parts", rows)


def has_leftovers(tx: Transaction) -> bool:
    return bool(tx.one(f"SELECT 1 FROM store_parts WHERE {_IS_LEFTOVER} LIMIT 1"))


def leftover_bytes(tx: Transaction) -> int:
    return int(tx.value(f"SELECT SUM(LENGTH(terms)) FROM store_parts WHERE {_IS_LEFTOVER}") or 0)


def remove_leftovers(tx: Transaction) -> bool:
    """Remove some of the postings and vectors that are left over. Return False if none were."""
    sizes = tx.all(
        f"SELECT item_id, part, LENGTH(terms) FROM store_parts WHERE {_IS_LEFTOVER}"
        " ORDER BY item_id, part LIMIT 2000"
    )
    if not sizes:
        return False
    room, last = _STEP_BYTES, sizes[0]
    for row in sizes:
        if (room := room - row[2]) < 0:
            break
        last = row
    where = f"FROM store_parts WHERE (item_id, part) <= (?, ?) AND {_IS_LEFTOVER}"
    rows = tx.all(f"SELECT namespace_id, terms, created_at, item_id {where}", *last[:2])
    tx.run(f"DELETE {where}", *last[:2])
    removed = [
        (space, term, created_at, item_id)
        for space, terms, created_at, item_id in rows
        for term in from_stored(terms).split()
    ]
    postings.remove(tx, STORE, [], removed)
    ids = {row[3] for row in rows}
    where, parameters = among(tx, "id", ids)
    kept = tx.all(f"SELECT id FROM store_items WHERE {where}", *parameters)
    vectors.delete_of(tx, ids - {row[0] for row in kept})
    return True


def _unchanged(tx: Transaction, jobs: Sequence[Reindexing]) -> list[Reindexing]:
    where, parameters = among(tx, "id", [job.item_id for job in jobs])
    now: dict[int, bytes] = dict(
        tx.all(
            f"SELECT id, terms FROM store_items item WHERE {where} AND NOT {_HAS_PARTS}",
            *parameters,
        )
    )
    return [job for job in jobs if now.get(job.item_id) == job.old_terms]


def _is_stripped(tx: Transaction, job: Reindexing) -> bool:
    return bool(tx.value("SELECT LENGTH(terms) FROM store_items WHERE id = ?", job.item_id) == 0)


def _list(tx: Transaction, done: Sequence[tuple[Reindexing, bytes]]) -> None:
    tx.run_many(
        "UPDATE store_items SET terms = ?, length = ? WHERE id = ?",
        [(terms, job.new.length, job.item_id) for job, terms in done],
    )
    growth: dict[int, int] = {}
    for job, _ in done:
        growth[job.namespace_id] = growth.get(job.namespace_id, 0) + job.new.length - job.old_length
    tx.run_many(
        "UPDATE store_namespaces SET length = length + ? WHERE id = ?",
        [(length, space) for space, length in growth.items()],
    )


def _pieces(terms: bytes) -> Iterator[bytes]:
    start = 0
    while (stop := terms.find(b" ", start + _STEP_BYTES)) > 0:
        yield terms[start:stop]
        start = stop
    yield terms[start:]
