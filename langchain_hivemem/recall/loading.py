"""Keeping the index of a user's conversations in memory.

A search takes the `LoadedIndex` that the last one left in the cache, and reads only the threads
that have changed. So its cost does not follow the number of threads. Beyond `MAX_SCORED` rows, only
the signs of each vector are kept, in a thirty-second of the space.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from langchain_hivemem.database import Database, Row, Transaction
from langchain_hivemem.recall import queries
from langchain_hivemem.recall.passages import Trait, digest
from langchain_hivemem.recall.queries import ThreadState
from langchain_hivemem.recall.tables import (
    Field,
    Floats,
    Integers,
    PassageTable,
    Positions,
    gather,
    has_trait,
    rows_and_counts,
)
from langchain_hivemem.search import vectors
from langchain_hivemem.search.embedder import from_bytes
from langchain_hivemem.search.vectors import EmbeddingModel
from langchain_hivemem.utils.batches import batched_by_size
from langchain_hivemem.utils.text import from_stored, to_stored

MAX_SCORED = 8000
"""A search scores up to this many passages and excerpts. With more, it first makes a shortlist."""

# Changing a thread copies its table, and a search has a small cost for each table.
_ROWS_PER_TABLE = 16_000
_MAX_SMALL_TABLES = 6
_VECTORS_FOR_CENTER = 1000
_BYTES_PER_ENTRY = 120  # Of a dictionary.

TermPostings = tuple[Positions, Integers]
"""The rows that contain a term, and how often each does."""


@dataclass(frozen=True)
class LoadedIndex:
    """The tables of the threads that a search covers. An *index* counts rows across all tables."""

    model: EmbeddingModel | None
    max_size: int
    """The most that it counts for in its cache. If it did not fit, every search would load it."""
    is_large: bool = False
    tables: Sequence[PassageTable] = ()
    stamps: Mapping[int, int] = field(default_factory=dict)
    """Each thread's stamp in the index, from before its rows were read."""
    term_ids: dict[bytes, int] = field(default_factory=lambda: defaultdict(count().__next__))
    """Later versions share it and add to it, so it may have terms that no row has."""
    center: Floats | None = None
    """The mean vector. Signs are taken after subtracting it, so that each tells rows apart."""
    center_sample: int = 0
    """How many vectors that is the mean of."""

    @property
    def size(self) -> int:
        entries = len(self.stamps) + len(self.term_ids)
        return min(sum(t.size for t in self.tables) + entries * _BYTES_PER_ENTRY, self.max_size)

    @cached_property
    def row_count(self) -> int:
        return sum(len(table.rows) for table in self.tables)

    @property
    def speakers(self) -> set[str]:
        return {name for table in self.tables for name in table.speakers}

    @property
    def unembedded(self) -> Integers:
        """The rows that have no vector yet."""
        return np.concatenate([_NO_ROWS, *(table.unembedded for table in self.tables)])

    def column(self, name: Field) -> Integers:
        return np.concatenate([table.rows[:, name] for table in self.tables])

    def rows_at(self, indexes: Positions) -> Integers:
        return gather([table.rows for table in self.tables], indexes)

    def frequencies(self, terms: Collection[str]) -> dict[str, int]:
        """Return how many passages contain each term, omitting zeros."""
        ids = self._ids_of(terms)
        starts, stops = np.sum([table.term_spans(ids) for table in self.tables], axis=0)
        return {term: n for term, n in zip(terms, (stops - starts).tolist(), strict=True) if n}

    def terms_starting_with(self, prefix: str) -> list[str]:
        found = re.findall(b" (%s[^ ]*)" % re.escape(to_stored(prefix)), self._vocabulary)
        return sorted(self.frequencies(list(map(from_stored, found))))

    def postings(self, terms: Collection[str]) -> list[TermPostings]:
        ids, first_row, by_table = self._ids_of(terms), 0, []
        for table in self.tables:
            by_table.append(table.postings_of(ids, first_row))
            first_row += len(table.rows)
        return [rows_and_counts(np.concatenate(parts)) for parts in zip(*by_table, strict=True)]

    def distances(self, vector: Floats) -> NDArray[np.uint16]:
        """Return in how many signs each row differs from a vector, if the index is large."""
        signs, parts = self._encode(vector[None]), []
        for table in self.tables:
            differences = np.bitwise_count(table.vectors ^ signs).astype(np.uint16)
            parts.append(np.where(table.has_vector, sum(differences.T), np.uint16(0xFFFF)))
        return np.concatenate(parts)

    def updated(self, database: Database, states: Mapping[int, ThreadState]) -> "LoadedIndex":
        """Return the index of these threads, reading only the rows and vectors that are new."""
        stamps = {thread: state.stamp for thread, state in states.items()}
        is_large = sum(state.passage_count for state in states.values()) > MAX_SCORED
        if is_large != self.is_large or self._needs_new_center:
            return LoadedIndex(self.model, self.max_size, is_large).updated(database, states)

        outdated = {thread for thread, _ in stamps.items() ^ self.stamps.items()}
        kept, previous = _split(self.tables, outdated)
        result, tables = replace(self, stamps=stamps), []
        batches = batched_by_size(
            sorted(outdated & stamps.keys()), lambda t: states[t].passage_count + 1, _ROWS_PER_TABLE
        )
        changed = (self._read(database, threads, previous) for threads in batches)
        for table in chain(_merge_small(kept), changed):
            result, table = result._add_vectors(database, table)
            if len(table.rows):
                tables.append(table if is_large or not self.model else table.with_norms())
        return replace(result, tables=tables)

    @property
    def _needs_new_center(self) -> bool:
        """Whether the center was made from few vectors, and many more have been made since."""
        if self.center is None or self.center_sample >= _VECTORS_FOR_CENTER:
            return False
        return self.row_count - len(self.unembedded) > 4 * self.center_sample

    @cached_property
    def _vocabulary(self) -> bytes:
        return b" ".join([b"", *self.term_ids])

    def _ids_of(self, terms: Iterable[str]) -> Integers:
        return np.array([self.term_ids.get(to_stored(term), -1) for term in terms], np.int64)

    def _encode(self, matrix: Floats) -> NDArray[Any]:
        """Return vectors in the form that the tables keep."""
        if not self.is_large:
            return matrix
        signs = np.packbits(matrix > (0 if self.center is None else self.center), axis=1)
        return np.pad(signs, [(0, 0), (0, -signs.shape[1] % 8)]).view(np.uint64)

    def _read(
        self, database: Database, threads: Sequence[int], previous: Sequence[PassageTable]
    ) -> PassageTable:
        """Return the table of some threads, given tables that have their earlier rows."""
        old = _split(previous, set(threads))[1]
        last_ids = dict.fromkeys(threads, 0)
        for table in old:
            last_ids.update(_last_ids(table.rows))
        with database.read() as tx:
            numbers, new_rows = queries.indexed_numbers(tx, threads), _rows_after(tx, last_ids)
        joined = PassageTable.join([*old, self._table_of(new_rows)])
        return joined.take(_conversation_order(joined.rows, len(new_rows), numbers))

    def _table_of(self, stored: Sequence[Row]) -> PassageTable:
        """Convert the rows that `queries.passage_rows` returns."""
        names = {name: from_stored(name) for name in {row[Field.SPEAKER] for row in stored}}
        digests = {stored_name: digest(name) for stored_name, name in names.items()}
        terms = [(row[-1] or b"").split() for row in stored]
        values = [
            (*row[: Field.SPEAKER], digests[row[Field.SPEAKER]], row[Field.THREAD])
            for row in stored
        ]
        rows = np.array(values, np.int64).reshape(len(stored), len(Field))
        rows[:, Field.TERM_COUNT] = list(map(len, terms))
        ids = np.fromiter(map(self.term_ids.__getitem__, chain.from_iterable(terms)), np.int64)
        by_digest = {digests[stored_name]: name for stored_name, name in names.items() if name}
        blank = np.zeros((0, self.model.dimensions if self.model else 0), np.float32)
        return PassageTable.of(rows, ids, by_digest, self._encode(blank))

    def _add_vectors(
        self, database: Database, table: PassageTable
    ) -> tuple["LoadedIndex", PassageTable]:
        """Read the vectors that a table lacks. The first that are read also give the center."""
        if not self.model or not len(table.unembedded):
            return self, table
        is_found, matrix = read_vectors(database, self.model, table.unembedded[:, Field.ID])
        if not is_found.any():
            return self, table
        result = self
        if self.is_large and self.center is None:
            result = replace(self, center=matrix.mean(axis=0), center_sample=len(matrix))
        indexes = np.flatnonzero(~table.has_vector)[is_found]
        return result, table.with_vectors(indexes, result._encode(matrix))


_NO_ROWS = np.zeros((0, len(Field)), np.int64)


def read_vectors(
    database: Database, model: EmbeddingModel, item_ids: Integers
) -> tuple[NDArray[np.bool_], Floats]:
    """Return which of some passages have a stored vector, and those vectors in the same order."""
    ids = item_ids.tolist()
    with database.read() as tx:
        stored: dict[int, bytes] = dict(vectors.of_items(tx, model, ids))
    found = [stored[item_id] for item_id in ids if item_id in stored]
    matrix = from_bytes(found) if found else np.zeros((0, model.dimensions), np.float32)
    return np.array([item_id in stored for item_id in ids], np.bool_), matrix


def _split(
    tables: Sequence[PassageTable], threads: set[int]
) -> tuple[list[PassageTable], list[PassageTable]]:
    """Return tables without the rows of some threads, and tables with only those."""
    without, only = [], []
    for table in tables:
        if table.threads.isdisjoint(threads):
            without.append(table)
        elif table.threads <= threads:
            only.append(table)
        else:
            is_wanted = np.isin(table.rows[:, Field.THREAD], list(table.threads & threads))
            without.append(table.take(np.flatnonzero(~is_wanted)))
            only.append(table.take(np.flatnonzero(is_wanted)))
    return without, only


def _merge_small(tables: Sequence[PassageTable]) -> list[PassageTable]:
    large = [table for table in tables if len(table.rows) > _ROWS_PER_TABLE // 2]
    small = [table for table in tables if len(table.rows) <= _ROWS_PER_TABLE // 2]
    if len(small) > _MAX_SMALL_TABLES:
        batches = batched_by_size(small, lambda table: len(table.rows), _ROWS_PER_TABLE)
        small = list(map(PassageTable.join, batches))
    return large + small


def _last_ids(rows: Integers) -> dict[int, int]:
    """Return the highest id among each thread's rows."""
    starts = np.flatnonzero(np.diff(rows[:, Field.THREAD], prepend=0))
    highest = np.maximum.reduceat(rows[:, Field.ID], starts)
    return dict(zip(rows[starts, Field.THREAD].tolist(), highest.tolist(), strict=True))


def _rows_after(tx: Transaction, last_ids: Mapping[int, int]) -> list[Row]:
    """Return each thread's rows after an id. Ids rise in commit order, so no other is new."""
    threads_by_id: dict[int, list[int]] = defaultdict(list)
    for thread, last_id in last_ids.items():
        threads_by_id[last_id].append(thread)
    return [
        row
        for last_id, threads in threads_by_id.items()
        for row in queries.passage_rows(tx, threads, last_id)
    ]


def _conversation_order(
    rows: Integers, new_count: int, numbers: Mapping[int, Sequence[int]]
) -> Positions:
    """Return the indexes of the rows whose messages are in `numbers`, in that order.

    If a message was indexed again, the `new_count` last rows replace its earlier ones.
    """
    messages = (rows[:, Field.THREAD] << 32) + rows[:, Field.NUMBER]
    threads = np.repeat(np.array([*numbers], np.int64), [*map(len, numbers.values())])
    listed = (threads << 32) + np.fromiter(chain.from_iterable(numbers.values()), np.int64)
    is_kept, old_count = np.isin(messages, listed), len(rows) - new_count
    is_kept[:old_count] &= ~np.isin(messages[:old_count], messages[old_count:])
    kept, by_key = np.flatnonzero(is_kept), np.argsort(listed)
    ranks = by_key[np.searchsorted(listed, messages[kept], sorter=by_key)]
    return kept[np.lexsort((has_trait(rows, Trait.EXCERPT)[kept], rows[kept, Field.START], ranks))]
