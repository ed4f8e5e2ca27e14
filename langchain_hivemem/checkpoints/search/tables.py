"""A thread's index in memory, as arrays with a row for each passage, in the thread's order."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from langchain_hivemem.checkpoints.search import queries
from langchain_hivemem.checkpoints.search.passages import digest
from langchain_hivemem.checkpoints.search.queries import IndexState
from langchain_hivemem.checkpoints.storage.blocks import Cache
from langchain_hivemem.conventions.text import from_stored
from langchain_hivemem.database import Row, Transaction
from langchain_hivemem.search.queries import vectors
from langchain_hivemem.search.queries.vectors import EmbeddingModel

Numbers = NDArray[np.int64]
Floats = NDArray[np.float32]

COLUMNS = range(11)
ID, THREAD, NUMBER, START, STOP, TIME, LENGTH, TRAITS, ID_DIGEST, TEXT_DIGEST, SPEAKER = COLUMNS

_NEIGHBOURS = {-2: 0.25, -1: 0.5, 1: 0.25, 2: 0.25}
"""How much the passages before and after one count towards it. A reply leans on its question."""
_TABLE_BYTES = 1500


@dataclass(frozen=True)
class ThreadTable:
    stamp: int
    rows: Numbers
    speakers: frozenset[str]
    vectors: Floats
    """Zeros for a passage that has none."""
    norms: Floats
    """The length of each vector with its neighbours added."""
    unembedded: list[int]

    @property
    def size(self) -> int:
        return _TABLE_BYTES + self.rows.nbytes + self.vectors.nbytes + self.norms.nbytes


def load(
    tx: Transaction, cache: Cache, states: Mapping[int, IndexState], model: EmbeddingModel | None
) -> list[ThreadTable]:
    """Return the tables of some threads, reading only what the cache lacks."""
    keys = {thread: ("search", thread, model and model.id) for thread in states}
    tables: dict[int, ThreadTable] = {thread: cache.get(key) for thread, key in keys.items()}
    changed = [t for t, table in tables.items() if not table or table.stamp != states[t].stamp]
    if changed:
        orders, new = queries.numbers(tx, changed), _new_items(tx, changed, tables)
        for thread in changed:
            old, stamp = tables[thread], states[thread].stamp
            tables[thread] = _updated(old, new[thread], orders[thread], stamp, model)
    lacking = [item_id for table in tables.values() for item_id in table.unembedded]
    made: dict[int, bytes] = dict(vectors.of_items(tx, model, lacking)) if model and lacking else {}
    for thread, table in tables.items():
        if (made and table.unembedded) or len(table.norms) != len(table.rows):
            tables[thread] = _with_vectors(table, made)
        cache.put(keys[thread], tables[thread])
    return list(tables.values())


def with_neighbours(values: Floats, threads: Numbers) -> Floats:
    """Add to each row a share of the rows around it in its thread."""
    total = values.copy()
    for step, share in _NEIGHBOURS.items():
        here, there = slice(-step, None), slice(None, step)
        if step > 0:
            here, there = slice(None, -step), slice(step, None)
        shares = np.float32(share) * (threads[here] == threads[there])
        total[here] += (values[there].T * shares).T
    return total


def _new_items(
    tx: Transaction, threads: Sequence[int], tables: Mapping[int, ThreadTable | None]
) -> dict[int, list[Row]]:
    # Ids rise in the order of commits, so a table lacks only items past its last.
    by_last: dict[int, list[int]] = defaultdict(list)
    for thread in threads:
        table = tables[thread]
        by_last[int(table.rows[:, ID].max(initial=0)) if table else 0].append(thread)
    found: dict[int, list[Row]] = defaultdict(list)
    for last, some in by_last.items():
        for row in queries.items(tx, some, last):
            found[row[THREAD]].append(row)
    return found


def _updated(
    old: ThreadTable | None,
    new: Sequence[Row],
    order: Sequence[int],
    stamp: int,
    model: EmbeddingModel | None,
) -> ThreadTable:
    names = {stored: from_stored(stored) for stored in {row[SPEAKER] for row in new}}
    digests = {stored: digest(name) for stored, name in names.items()}
    listed = [(*row[:SPEAKER], digests[row[SPEAKER]]) for row in new]
    rows = np.array(listed, np.int64).reshape(len(new), len(COLUMNS))
    held = np.zeros((len(new), model.dimensions if model else 0), np.float32)
    speakers = frozenset(filter(None, names.values()))
    if old:
        # A message that was indexed again has new rows.
        kept = ~np.isin(old.rows[:, NUMBER], rows[:, NUMBER])
        rows, held = np.vstack([old.rows[kept], rows]), np.vstack([old.vectors[kept], held])
        speakers |= old.speakers
    place_of = {number: place for place, number in enumerate(order)}
    places = np.array([place_of.get(number, -1) for number in rows[:, NUMBER].tolist()], np.int64)
    ordered = np.lexsort((rows[:, START], places))[np.count_nonzero(places < 0) :]
    rows, held = rows[ordered], held[ordered]
    unembedded = rows[~held.any(axis=1), ID].tolist() if model else []
    return ThreadTable(stamp, rows, speakers, held, np.zeros(0, np.float32), unembedded)


def _with_vectors(table: ThreadTable, made: Mapping[int, bytes]) -> ThreadTable:
    held = table.vectors.copy()
    for place in np.flatnonzero(np.isin(table.rows[:, ID], table.unembedded)):
        if vector := made.get(table.rows[place, ID]):
            held[place] = np.frombuffer(vector, "<f4")
    norms = np.linalg.norm(with_neighbours(held, table.rows[:, THREAD]), axis=1)
    unembedded = [item_id for item_id in table.unembedded if item_id not in made]
    return replace(table, vectors=held, norms=np.maximum(norms, 1e-6), unembedded=unembedded)
