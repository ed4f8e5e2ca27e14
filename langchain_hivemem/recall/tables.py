"""The index of conversations in memory, as NumPy arrays.

`load_tables` reads each thread's index into a cached `ThreadTable`, which has a row for each
passage and each excerpt. `Passages` joins the tables that one search covers.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from langchain_hivemem.core.cache import Cache
from langchain_hivemem.database import Row, Transaction
from langchain_hivemem.recall import queries
from langchain_hivemem.recall.passages import Trait, digest
from langchain_hivemem.recall.queries import ThreadState
from langchain_hivemem.search import vectors
from langchain_hivemem.search.embedder import from_bytes
from langchain_hivemem.search.vectors import EmbeddingModel
from langchain_hivemem.utils.text import from_stored

Integers = NDArray[np.int64]
Floats = NDArray[np.float32]
Mask = NDArray[np.bool_]
Positions = NDArray[np.intp]
TableCache = Cache[Hashable, Any]

# How much a passage's neighbours count towards it, by their offset. The previous one counts most,
# because a reply often makes sense only with its question.
_NEIGHBOUR_WEIGHTS = {-2: 0.25, -1: 0.5, 1: 0.25, 2: 0.25}
_MAX_OFFSET = max(_NEIGHBOUR_WEIGHTS)

_TABLE_OVERHEAD_BYTES = 1500


class Field(IntEnum):
    """The columns of `ThreadTable.rows`. See `MessagePassage` for what they hold."""

    ID = 0
    THREAD = 1
    NUMBER = 2
    START = 3
    STOP = 4
    TIME = 5
    TERM_COUNT = 6
    TRAITS = 7
    ID_DIGEST = 8
    TEXT_DIGEST = 9
    SPEAKER = 10
    """The digest of the speaker's name."""


@dataclass(frozen=True)
class ThreadTable:
    """A thread's passages in the order of the conversation, each followed by its excerpts."""

    stamp: int
    """The thread's stamp in the index when the table was read."""
    rows: Integers
    speakers: frozenset[str]
    vectors: Floats
    """A passage with no vector yet has zeros."""
    norms: Floats
    """The length of each passage's vector after its neighbours' vectors are added."""
    unembedded: list[int]
    """The ids of the passages that have no vector yet, in the order of the rows."""

    @property
    def size(self) -> int:
        """The bytes that the table takes in the cache."""
        return _TABLE_OVERHEAD_BYTES + self.rows.nbytes + self.vectors.nbytes + self.norms.nbytes


class Passages:
    """The passages of several threads. A *position* is an index into `rows`."""

    def __init__(self, tables: Sequence[ThreadTable]) -> None:
        self._tables = tables
        all_rows = np.concatenate([table.rows for table in tables])
        self._is_passage = ~has_trait(all_rows, Trait.EXCERPT)
        self._is_statement = has_trait(all_rows, Trait.STATEMENT)
        self.rows: Integers = all_rows[self._is_passage]
        self.statements: Integers = all_rows[self._is_statement]
        """The users' statements. Each is an excerpt or a whole passage."""
        self.statement_positions = (np.cumsum(self._is_passage) - 1)[self._is_statement]
        """The passage that holds each statement, in rising order."""
        self.has_statement: Mask = np.zeros(len(self.rows), np.bool_)
        self.has_statement[self.statement_positions] = True
        self.norms: Floats = np.concatenate([table.norms for table in tables])

    def has(self, trait: Trait) -> Mask:
        return has_trait(self.rows, trait)

    def best_of_statements(self, values: Floats | Mask) -> Floats:
        """Given a value for each statement, return the highest in each passage, or else 0."""
        best = np.zeros(len(self.rows), np.float32)
        np.maximum.at(best, self.statement_positions, values.astype(np.float32))
        return best

    def previous(self, values: Floats | Mask) -> Floats:
        """Return for each passage the value of the one before it in its thread, or else 0."""
        threads = self.rows[:, Field.THREAD]
        shifted = np.zeros(len(self.rows), np.float32)
        shifted[1:] = values[:-1] * (threads[1:] == threads[:-1])
        return shifted

    def cosines(self, vectors: Floats) -> tuple[Floats, Floats]:
        """Return the cosines of the passages and of the statements, with a row for each vector."""
        cosines = np.concatenate([table.vectors @ vectors.T for table in self._tables]).T
        return cosines[:, self._is_passage], cosines[:, self._is_statement]

    def vectors_at(self, positions: Positions) -> Floats:
        indexes = np.flatnonzero(self._is_passage)[positions]
        starts = np.cumsum([0, *(len(table.rows) for table in self._tables)])
        owners = np.searchsorted(starts, indexes, side="right") - 1
        pairs = zip(owners.tolist(), (indexes - starts[owners]).tolist(), strict=True)
        return np.array([self._tables[owner].vectors[row] for owner, row in pairs], np.float32)


def has_trait(rows: Integers, trait: Trait) -> Mask:
    return (rows[:, Field.TRAITS] & trait).astype(bool)


def add_neighbours(values: Floats, threads: Integers) -> Floats:
    """Add to each row a share of the rows around it in the same thread."""
    totals = values.copy()
    for offset, weight in _NEIGHBOUR_WEIGHTS.items():
        if offset > 0:
            targets, neighbours = slice(None, -offset), slice(offset, None)
        else:
            targets, neighbours = slice(-offset, None), slice(None, offset)
        weights = np.float32(weight) * (threads[targets] == threads[neighbours])
        totals[targets] += (values[neighbours].T * weights).T
    return totals


def load_tables(
    tx: Transaction,
    cache: TableCache,
    states: Mapping[int, ThreadState],
    model: EmbeddingModel | None,
) -> list[ThreadTable]:
    """Return the tables of some threads, reading only the rows and vectors that are not cached."""
    keys = {thread: ("search", thread, model and model.id) for thread in states}
    empty = _empty_table(model.dimensions if model else 0)
    tables: dict[int, ThreadTable] = {t: cache.get(key) or empty for t, key in keys.items()}

    uncacheable = set()
    if outdated := {t: table for t, table in tables.items() if table.stamp != states[t].stamp}:
        numbers, new_rows = queries.indexed_numbers(tx, outdated), _read_new_rows(tx, outdated)
        for thread, table in outdated.items():
            stamp = states[thread].stamp
            tables[thread] = _update_table(table, new_rows[thread], numbers[thread], stamp)
            # A pending row's term count is filled in later, without a change of the stamp.
            if any(is_pending for *_, is_pending in new_rows[thread]):
                uncacheable.add(thread)

    unembedded = [item_id for table in tables.values() for item_id in table.unembedded]
    new_vectors: dict[int, bytes] = {}
    if model and unembedded:
        new_vectors.update(vectors.of_items(tx, model, unembedded))
    for thread, key in keys.items():
        tables[thread] = _add_vectors(tables[thread], new_vectors)
        if thread not in uncacheable:
            cache.put(key, tables[thread])
    return list(tables.values())


def _empty_table(dimensions: int) -> ThreadTable:
    return ThreadTable(
        stamp=-1,
        rows=np.zeros((0, len(Field)), np.int64),
        speakers=frozenset(),
        vectors=np.zeros((0, dimensions), np.float32),
        norms=np.zeros(0, np.float32),
        unembedded=[],
    )


def _read_new_rows(tx: Transaction, tables: Mapping[int, ThreadTable]) -> dict[int, list[Row]]:
    """Return the rows that each thread's table does not have yet."""
    # Ids rise in the order of commits, so a table can only be missing ids above its highest.
    threads_by_last_id: dict[int, list[int]] = defaultdict(list)
    for thread, table in tables.items():
        threads_by_last_id[int(table.rows[:, Field.ID].max(initial=0))].append(thread)
    new_rows: dict[int, list[Row]] = defaultdict(list)
    for last_id, threads in threads_by_last_id.items():
        for row in queries.passage_rows(tx, threads, last_id):
            new_rows[row[Field.THREAD]].append(row)
    return new_rows


def _update_table(
    old: ThreadTable, new_rows: Sequence[Row], numbers: Sequence[int], stamp: int
) -> ThreadTable:
    """Add rows to a table, and keep only the messages in `numbers`, in that order."""
    names = {name: from_stored(name) for name in {row[Field.SPEAKER] for row in new_rows}}
    named_people = {row[Field.SPEAKER] for row in new_rows if not row[Field.TRAITS] & Trait.TOOL}
    digests = {stored_name: digest(name) for stored_name, name in names.items()}
    values = [(*row[: Field.SPEAKER], digests[row[Field.SPEAKER]]) for row in new_rows]
    added = np.array(values, np.int64).reshape(len(new_rows), len(Field))

    # If a message was indexed again, its new rows replace its old ones.
    kept = np.flatnonzero(~np.isin(old.rows[:, Field.NUMBER], added[:, Field.NUMBER]))
    rows = np.vstack([old.rows[kept], added])
    old_positions = np.concatenate([kept, np.full(len(added), -1)])  # -1 marks a new row.
    order = _conversation_order(rows, numbers)
    rows, old_positions = rows[order], old_positions[order]

    # Usually rows are only appended, so most vectors are copied in one block and keep their norms.
    unmoved = int(np.argmin([*(old_positions == np.arange(len(rows))).tolist(), False]))
    moved = unmoved + np.flatnonzero(old_positions[unmoved:] >= 0)
    dimensions = old.vectors.shape[1]
    matrix = np.zeros((len(rows), dimensions), np.float32)
    matrix[:unmoved] = old.vectors[:unmoved]
    matrix[moved] = old.vectors[old_positions[moved]]
    has_no_vector = (old_positions < 0) | np.isin(rows[:, Field.ID], old.unembedded)
    return ThreadTable(
        stamp=stamp,
        rows=rows,
        speakers=old.speakers | {names[name] for name in named_people if name},
        vectors=matrix,
        norms=_context_norms(rows, matrix, old.norms, unmoved),
        unembedded=rows[has_no_vector, Field.ID].tolist() if dimensions else [],
    )


def _conversation_order(rows: Integers, numbers: Sequence[int]) -> Positions:
    """Return the positions of the rows whose messages are in `numbers`, in that order."""
    highest = max(max(numbers, default=0), int(rows[:, Field.NUMBER].max(initial=0)))
    rank_by_number = np.full(highest + 1, -1)
    rank_by_number[list(numbers)] = np.arange(len(numbers))
    ranks = rank_by_number[rows[:, Field.NUMBER]]
    order = np.lexsort((has_trait(rows, Trait.EXCERPT), rows[:, Field.START], ranks))
    return order[np.count_nonzero(ranks < 0) :]


def _add_vectors(table: ThreadTable, new_vectors: Mapping[int, bytes]) -> ThreadTable:
    """Fill in those of a table's missing vectors that are in `new_vectors`."""
    item_ids = [item_id for item_id in table.unembedded if item_id in new_vectors]
    if not item_ids:
        return table
    positions = np.flatnonzero(np.isin(table.rows[:, Field.ID], item_ids))
    matrix = table.vectors.copy()  # Another search may be using the cached table.
    matrix[positions] = from_bytes([new_vectors[item_id] for item_id in item_ids])
    return replace(
        table,
        vectors=matrix,
        norms=_context_norms(table.rows, matrix, table.norms, int(positions[0])),
        unembedded=[item_id for item_id in table.unembedded if item_id not in new_vectors],
    )


def _context_norms(rows: Integers, matrix: Floats, old_norms: Floats, unchanged: int) -> Floats:
    """Return `ThreadTable.norms`, reusing `old_norms` for the first `unchanged` rows."""
    passages = np.flatnonzero(~has_trait(rows, Trait.EXCERPT))
    reused = max(int(np.searchsorted(passages, unchanged)) - _MAX_OFFSET, 0)
    start = max(reused - _MAX_OFFSET, 0)
    same_thread = np.zeros(len(passages) - start, np.int64)
    sums = add_neighbours(matrix[passages[start:]], same_thread)[reused - start :]
    return np.concatenate([old_norms[:reused], np.maximum(np.linalg.norm(sums, axis=1), 1e-6)])
