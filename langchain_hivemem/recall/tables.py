"""Passages as NumPy arrays.

A `PassageTable` has a row for each passage and each excerpt of some threads, with their words and
vectors. `Passages` joins the tables that one search scores.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from langchain_hivemem.recall.passages import Trait

Integers = NDArray[np.int64]
Floats = NDArray[np.float32]
Mask = NDArray[np.bool_]
Positions = NDArray[np.intp]

# How much a passage's neighbours count towards it, by their offset. The previous one counts most,
# because a reply often makes sense only with its question.
_NEIGHBOUR_WEIGHTS = {-2: 0.25, -1: 0.5, 1: 0.25, 2: 0.25}
_MAX_OFFSET = max(_NEIGHBOUR_WEIGHTS)

# A posting is one integer. From the highest bits down, it has a term's id, a row and a count.
_ROW_SHIFT, _TERM_SHIFT = 8, 36
_MAX_COUNT = (1 << _ROW_SHIFT) - 1
_ROW_BITS = (1 << _TERM_SHIFT) - (1 << _ROW_SHIFT)


class Field(IntEnum):
    """The columns of `PassageTable.rows`. See `MessagePassage` for what they hold."""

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
    GROUP = 11
    """Rows are neighbours only within a group. It is the thread, unless rows were left out."""


@dataclass(frozen=True)
class PassageTable:
    """Each thread's passages in the order of its conversation, each followed by its excerpts.

    A table is never changed, because several searches may be reading it.
    """

    rows: Integers
    postings: Integers
    """They are in the order of their terms."""
    names: Mapping[int, str]
    """The speakers' names, by their digests. It may have more than the rows need."""
    vectors: NDArray[Any]
    """Each row's vector, or only the signs of its numbers. With no vector yet, it has zeros."""
    has_vector: Mask
    norms: Floats
    """The length of a passage's vector after its neighbours' are added. NaN if it is outdated."""

    @classmethod
    def of(
        cls, rows: Integers, terms: Integers, names: Mapping[int, str], blank: Any
    ) -> "PassageTable":
        """Create a table without vectors, given the ids of all its rows' terms in one array.

        `blank` is an empty array with the width and the type of its vectors.
        """
        row_of_term = np.repeat(np.arange(len(rows)), rows[:, Field.TERM_COUNT])
        keys, counts = np.unique(
            terms << _TERM_SHIFT | row_of_term << _ROW_SHIFT, return_counts=True
        )
        return cls(
            rows=rows,
            postings=keys | counts.clip(max=_MAX_COUNT),
            names=names,
            vectors=np.zeros((len(rows), blank.shape[1]), blank.dtype),
            has_vector=np.zeros(len(rows), np.bool_),
            norms=np.full(len(rows), np.nan, np.float32),
        )

    @classmethod
    def join(cls, tables: Sequence["PassageTable"]) -> "PassageTable":
        if len(tables) == 1:
            return tables[0]
        starts = np.cumsum([0, *(len(table.rows) for table in tables[:-1])])
        postings = [t.postings + (at << _ROW_SHIFT) for t, at in zip(tables, starts, strict=True)]
        return cls(
            rows=np.concatenate([table.rows for table in tables]),
            postings=np.sort(np.concatenate(postings)),
            names={key: name for table in tables for key, name in table.names.items()},
            vectors=np.concatenate([table.vectors for table in tables]),
            has_vector=np.concatenate([table.has_vector for table in tables]),
            norms=np.concatenate([table.norms for table in tables]),
        )

    @cached_property
    def threads(self) -> frozenset[int]:
        return frozenset(np.unique(self.rows[:, Field.THREAD]).tolist())

    @cached_property
    def speakers(self) -> frozenset[str]:
        """The names of the people who wrote the passages."""
        if not self.names:
            return frozenset()
        digests = np.unique(self.rows[~has_trait(self.rows, Trait.TOOL), Field.SPEAKER]).tolist()
        return frozenset(self.names[digest] for digest in digests if digest in self.names)

    @cached_property
    def unembedded(self) -> Integers:
        """The rows that have no vector yet."""
        return self.rows[~self.has_vector]

    @property
    def size(self) -> int:
        """The bytes that the table takes in a cache."""
        return self.rows.nbytes + self.postings.nbytes + self.vectors.nbytes + self.norms.nbytes

    def take(self, indexes: Positions) -> "PassageTable":
        """Return a table with only some rows, in the given order."""
        if np.array_equal(indexes, np.arange(len(self.rows))):
            return self
        new_row = np.full(len(self.rows), -1)
        new_row[indexes] = np.arange(len(indexes))
        rows = new_row[(self.postings & _ROW_BITS) >> _ROW_SHIFT]
        postings = (self.postings & ~_ROW_BITS | rows << _ROW_SHIFT)[rows >= 0]
        follows = np.diff(indexes, prepend=-1, append=len(self.rows)) == 1
        norms = np.where(follows[:-1] & follows[1:], self.norms[indexes], np.float32("nan"))
        vectors, has_vector = self.vectors[indexes], self.has_vector[indexes]
        return PassageTable(self.rows[indexes], postings, self.names, vectors, has_vector, norms)

    def with_vectors(self, indexes: Positions, new_vectors: NDArray[Any]) -> "PassageTable":
        vectors, has_vector, norms = self.vectors.copy(), self.has_vector.copy(), self.norms.copy()
        vectors[indexes], has_vector[indexes], norms[indexes] = new_vectors, True, np.nan
        return replace(self, vectors=vectors, has_vector=has_vector, norms=norms)

    def with_norms(self) -> "PassageTable":
        """Compute the outdated norms, and those of their neighbours."""
        if not (is_outdated := np.isnan(self.norms)).any():
            return self
        is_passage = ~has_trait(self.rows, Trait.EXCERPT)
        passages, changed = np.flatnonzero(is_passage), (np.cumsum(is_passage) - 1)[is_outdated]
        outdated = positions_around(changed, len(passages))
        needed = positions_around(outdated, len(passages))
        sums = add_neighbours(
            self.vectors[passages[needed]], self.rows[passages[needed], Field.GROUP]
        )[np.searchsorted(needed, outdated)]
        norms = np.nan_to_num(self.norms)
        norms[passages[outdated]] = np.sqrt(np.vecdot(sums, sums)).clip(1e-6)
        return replace(self, norms=norms)

    def term_spans(self, terms: Integers) -> Positions:
        """Return where each term's postings start, and where they stop."""
        return np.searchsorted(self.postings, [terms << _TERM_SHIFT, (terms + 1) << _TERM_SHIFT])

    def postings_of(self, terms: Integers, first_row: int) -> Iterator[Integers]:
        """Yield each term's postings, as if the table's rows began at `first_row`."""
        for start, stop in self.term_spans(terms).T.tolist():
            yield self.postings[start:stop] % (1 << _TERM_SHIFT) + (first_row << _ROW_SHIFT)


def rows_and_counts(postings: Integers) -> tuple[Positions, Integers]:
    """Unpack what `PassageTable.postings_of` yields."""
    return postings >> _ROW_SHIFT, postings & _MAX_COUNT


class Passages:
    """The passages of several tables. A *position* is an index into `rows`."""

    def __init__(self, tables: Sequence[PassageTable]) -> None:
        self._tables = tables
        all_rows = np.concatenate([table.rows for table in tables])
        self.is_passage = ~has_trait(all_rows, Trait.EXCERPT)
        """For each row of the tables, whether it is a passage and not an excerpt."""
        self._is_statement = has_trait(all_rows, Trait.STATEMENT)
        self.rows: Integers = np.asfortranarray(all_rows[self.is_passage])
        self.statements: Integers = all_rows[self._is_statement]
        """The users' statements. Each is an excerpt or a whole passage."""
        self.statement_positions = (np.cumsum(self.is_passage) - 1)[self._is_statement]
        """The passage that holds each statement, in rising order."""
        self.has_statement: Mask = np.zeros(len(self.rows), np.bool_)
        self.has_statement[self.statement_positions] = True
        self.norms: Floats = np.concatenate([table.norms for table in tables])[self.is_passage]

    def has(self, trait: Trait) -> Mask:
        return has_trait(self.rows, trait)

    def best_of_statements(self, values: Floats | Mask) -> Floats:
        """Given a value for each statement, return the highest in each passage, or else 0."""
        best = np.zeros(len(self.rows), np.float32)
        np.maximum.at(best, self.statement_positions, values.astype(np.float32))
        return best

    def previous(self, values: Floats | Mask) -> Floats:
        """Return for each passage the value of the one before it in its thread, or else 0."""
        groups = self.rows[:, Field.GROUP]
        shifted = np.zeros(len(self.rows), np.float32)
        shifted[1:] = values[:-1] * (groups[1:] == groups[:-1])
        return shifted

    def cosines(self, vectors: Floats) -> tuple[Floats, Floats]:
        """Return the cosines of the passages and of the statements, with a row for each vector."""
        # A matrix product would wake BLAS's threads, which then spin for longer than it takes.
        parts = [np.vecdot(table.vectors[:, None], vectors) for table in self._tables]
        cosines = np.concatenate(parts).T
        return cosines[:, self.is_passage], cosines[:, self._is_statement]

    def vectors_at(self, positions: Positions) -> Floats:
        vectors = [table.vectors for table in self._tables]
        return gather(vectors, np.flatnonzero(self.is_passage)[positions])


def gather(arrays: Sequence[NDArray[Any]], indexes: Positions) -> NDArray[Any]:
    """Return `np.concatenate(arrays)[indexes]`, without copying the other rows."""
    starts = np.cumsum([0, *map(len, arrays)])
    owners = np.searchsorted(starts, indexes, side="right") - 1
    result = np.empty((len(indexes), *arrays[0].shape[1:]), arrays[0].dtype)
    for owner in np.unique(owners).tolist():
        result[owners == owner] = arrays[owner][indexes[owners == owner] - starts[owner]]
    return result


def has_trait(rows: Integers, trait: Trait) -> Mask:
    return (rows[:, Field.TRAITS] & trait).astype(bool)


def positions_around(positions: Positions, count: int) -> Positions:
    """Return some of `count` positions together with their neighbours, in order."""
    offsets = np.arange(-_MAX_OFFSET, _MAX_OFFSET + 1)
    return np.unique((positions[:, None] + offsets).clip(0, count - 1))


def add_neighbours(values: Floats, groups: Integers) -> Floats:
    """Add to each row a share of the rows around it in the same group."""
    totals = values.copy()
    for offset, weight in _NEIGHBOUR_WEIGHTS.items():
        if offset > 0:
            targets, neighbours = slice(None, -offset), slice(offset, None)
        else:
            targets, neighbours = slice(-offset, None), slice(None, offset)
        weights = np.float32(weight) * (groups[targets] == groups[neighbours])
        totals[targets] += (values[neighbours].T * weights).T
    return totals
