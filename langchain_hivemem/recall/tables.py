"""A thread's index in memory, as arrays with a row for each passage, in the thread's order."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from langchain_hivemem.core.cache import Cache
from langchain_hivemem.database import Row, Transaction
from langchain_hivemem.recall import queries
from langchain_hivemem.recall.passages import digest
from langchain_hivemem.recall.queries import ThreadState
from langchain_hivemem.search import vectors
from langchain_hivemem.search.embedder import from_bytes
from langchain_hivemem.search.vectors import EmbeddingModel
from langchain_hivemem.utils.text import from_stored

Integers = NDArray[np.int64]
Floats = NDArray[np.float32]
TableCache = Cache[Hashable, Any]

COLUMNS = range(11)
ID, THREAD, NUMBER, START, STOP, TIME, LENGTH, TRAITS, ID_DIGEST, TEXT_DIGEST, SPEAKER = COLUMNS
_PENDING = len(COLUMNS)

_NEIGHBOURS = {-2: 0.25, -1: 0.5, 1: 0.25, 2: 0.25}
"""How much the passages before and after one count towards it. A reply leans on its question."""
_REACH = max(_NEIGHBOURS)
_TABLE_BYTES = 1500


@dataclass(frozen=True)
class ThreadTable:
    stamp: int
    rows: Integers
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
    tx: Transaction,
    cache: TableCache,
    states: Mapping[int, ThreadState],
    model: EmbeddingModel | None,
) -> list[ThreadTable]:
    """Return the tables of some threads, reading only what the cache lacks."""
    keys = {thread: ("search", thread, model and model.id) for thread in states}
    empty = _empty(model.dimensions if model else 0)
    tables: dict[int, ThreadTable] = {t: cache.get(key) or empty for t, key in keys.items()}
    incomplete = set()
    if changed := [t for t, table in tables.items() if table.stamp != states[t].stamp]:
        orders = queries.numbers(tx, changed)
        new = _new_items(tx, {thread: tables[thread] for thread in changed})
        for t in changed:
            tables[t] = _updated(tables[t], new[t], orders[t], states[t].stamp)
            if any(row[_PENDING] for row in new[t]):  # Their lengths are not known yet.
                incomplete.add(t)
    lacking = [item_id for table in tables.values() for item_id in table.unembedded]
    made: dict[int, bytes] = dict(vectors.of_items(tx, model, lacking)) if model and lacking else {}
    for thread, key in keys.items():
        tables[thread] = _with_vectors(tables[thread], made)
        if thread not in incomplete:
            cache.put(key, tables[thread])
    return list(tables.values())


def with_neighbours(values: Floats, threads: Integers) -> Floats:
    """Add to each row a share of the rows around it in its thread."""
    total = values.copy()
    for step, share in _NEIGHBOURS.items():
        here, there = slice(-step, None), slice(None, step)
        if step > 0:
            here, there = slice(None, -step), slice(step, None)
        shares = np.float32(share) * (threads[here] == threads[there])
        total[here] += (values[there].T * shares).T
    return total


def _empty(dimensions: int) -> ThreadTable:
    rows, held = np.zeros((0, len(COLUMNS)), np.int64), np.zeros((0, dimensions), np.float32)
    return ThreadTable(-1, rows, frozenset(), held, np.zeros(0, np.float32), [])


def _new_items(tx: Transaction, tables: Mapping[int, ThreadTable]) -> dict[int, list[Row]]:
    # Ids rise in the order of commits, so a table lacks only items past its last.
    by_last: dict[int, list[int]] = defaultdict(list)
    for thread, table in tables.items():
        by_last[int(table.rows[:, ID].max(initial=0))].append(thread)
    found: dict[int, list[Row]] = defaultdict(list)
    for last, some in by_last.items():
        for row in queries.passage_rows(tx, some, last):
            found[row[THREAD]].append(row)
    return found


def _updated(old: ThreadTable, new: Sequence[Row], order: Sequence[int], stamp: int) -> ThreadTable:
    names = {stored: from_stored(stored) for stored in {row[SPEAKER] for row in new}}
    digests = {stored: digest(name) for stored, name in names.items()}
    listed = [(*row[:SPEAKER], digests[row[SPEAKER]]) for row in new]
    rows = np.array(listed, np.int64).reshape(len(new), len(COLUMNS))
    speakers = frozenset(filter(None, names.values())) | old.speakers
    # A message that was indexed again has new rows.
    sources = np.flatnonzero(~np.isin(old.rows[:, NUMBER], rows[:, NUMBER]))
    rows = np.vstack([old.rows[sources], rows])
    sources = np.concatenate([sources, np.full(len(new), -1)])
    place_of = np.full(max(max(order, default=0), int(rows[:, NUMBER].max(initial=0))) + 1, -1)
    place_of[list(order)] = np.arange(len(order))
    places = place_of[rows[:, NUMBER]]
    ordered = np.lexsort((rows[:, START], places))[np.count_nonzero(places < 0) :]
    rows, sources = rows[ordered], sources[ordered]

    same = int(np.argmin([*(sources == np.arange(len(rows))).tolist(), False]))
    held = np.zeros((len(rows), old.vectors.shape[1]), np.float32)
    moved = same + np.flatnonzero(sources[same:] >= 0)
    held[:same], held[moved] = old.vectors[:same], old.vectors[sources[moved]]
    lacks = (sources < 0) | np.isin(rows[:, ID], old.unembedded)
    unembedded = rows[lacks, ID].tolist() if held.shape[1] else []
    norms = _norms(held, old.norms[:same])
    return ThreadTable(stamp, rows, speakers, held, norms, unembedded)


def _with_vectors(table: ThreadTable, made: Mapping[int, bytes]) -> ThreadTable:
    ids = [item_id for item_id in table.unembedded if item_id in made]
    if not ids:
        return table
    held, places = table.vectors.copy(), np.flatnonzero(np.isin(table.rows[:, ID], ids))
    held[places] = from_bytes([made[item_id] for item_id in ids])
    unembedded = [item_id for item_id in table.unembedded if item_id not in made]
    norms = _norms(held, table.norms[: places[0]])
    return replace(table, vectors=held, norms=norms, unembedded=unembedded)


def _norms(held: Floats, unchanged: Floats) -> Floats:
    """Return a thread's norms, given the old ones of the rows before the first that changed."""
    kept = max(len(unchanged) - _REACH, 0)
    start = max(kept - _REACH, 0)
    near = with_neighbours(held[start:], np.zeros(len(held) - start, np.int64))[kept - start :]
    return np.concatenate([unchanged[:kept], np.maximum(np.linalg.norm(near, axis=1), 1e-6)])
