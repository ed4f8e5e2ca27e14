"""Choosing the passages to score, when a user has too many to score them all.

The shortlist has the best passages by keyword and by meaning, and the newest ones. The very best
bring their neighbours. The nearest vectors are found by comparing signs in memory, and then
checked against the exact vectors in the database.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from langchain_hivemem.database import Database
from langchain_hivemem.recall.loading import LoadedIndex, TermPostings, read_vectors
from langchain_hivemem.recall.passages import Trait
from langchain_hivemem.recall.question import Question
from langchain_hivemem.recall.tables import (
    Field,
    Floats,
    Integers,
    Mask,
    PassageTable,
    Positions,
    gather,
    positions_around,
)
from langchain_hivemem.search import ranking
from langchain_hivemem.search.postings import QueryTerms

# Reading a vector is most of the cost, so these shares of `depth` are small.
_CHECKED_PER_RESULT = 5
_NEWEST_SHARE = _LEADING_SHARE = 0.25


@dataclass(frozen=True)
class Shortlist:
    table: PassageTable
    """The chosen rows, with their exact vectors and without postings."""
    indexes: Positions
    """Where each of them is in the loaded index, in rising order."""


def make_shortlist(
    database: Database,
    loaded: LoadedIndex,
    question: Question,
    last_thread: int | None,
    keywords: Sequence[tuple[QueryTerms, Sequence[TermPostings]]],
    vectors: Sequence[Floats],
    depth: int,
) -> Shortlist:
    """Return about `depth` passages for each way in which one can match.

    `keywords` and `vectors` are those of the question and then, if any, of the messages before it.
    """
    traits, times = loaded.column(Field.TRAITS), loaded.column(Field.TIME)
    is_passage = (traits & Trait.EXCERPT) == 0
    lengths = loaded.column(Field.TERM_COUNT)
    keyword_scores = [_bm25(*each, lengths, lengths[is_passage].mean()) for each in keywords]
    nearness = [-loaded.distances(vector).astype(np.int32) for vector in vectors]
    exact, newest_count = _ExactVectors(database, loaded), int(depth * _NEWEST_SHARE)

    chosen, leading, leading_count = [], [], int(depth * _LEADING_SHARE)
    for number, group in enumerate(_groups(loaded, question, last_thread, traits, times)):
        members = np.flatnonzero(group)
        is_preferred = number > 0
        if is_preferred:  # Their own traits or dates make these match.
            chosen.append(_best(members, times, depth))
        # The messages before the question count for less, and only among all passages.
        depths = [depth] if is_preferred else [depth, depth // 2]
        for count, scores in zip(depths, keyword_scores, strict=False):
            matches = members[scores[members] > 0]
            chosen += [_best(matches, scores, count), _best(matches, times, newest_count)]
            leading.append(_best(matches, scores, leading_count))
        vector_depths = [depth // 2] if is_preferred else depths
        for count, vector, closeness in zip(vector_depths, vectors, nearness, strict=False):
            near = _best(members, closeness, count * _CHECKED_PER_RESULT)
            near = near[np.argsort(-np.vecdot(exact.at(near), vector))]
            # An update to an old statement may be less near than many repeats of it.
            chosen += [near[:count], _best(near, times, newest_count)]
            leading.append(near[:leading_count])

    passage_of_row = np.cumsum(is_passage) - 1
    is_wanted = np.zeros(passage_of_row[-1] + 1, np.bool_)
    is_wanted[passage_of_row[np.concatenate(chosen)]] = True
    is_wanted[positions_around(passage_of_row[np.concatenate(leading)], len(is_wanted))] = True
    indexes = np.flatnonzero(is_wanted[passage_of_row])
    rows = loaded.rows_at(indexes)
    follows = (np.diff(indexes, prepend=-1) == 1) & (np.diff(rows[:, Field.THREAD], prepend=0) == 0)
    rows[:, Field.GROUP] = np.cumsum(~follows)
    norms = np.full(len(rows), np.nan, np.float32)
    table = PassageTable(
        rows, indexes[:0], {}, exact.at(indexes), np.ones(len(rows), np.bool_), norms
    )
    return Shortlist(table.with_norms(), indexes)


def _groups(
    loaded: LoadedIndex,
    question: Question,
    last_thread: int | None,
    traits: Integers,
    times: Integers,
) -> Iterator[Mask]:
    """Yield all the searched rows, and then those that the ranker prefers for this question."""
    searched = (times >= question.since) & (times < question.until)
    yield searched
    if last_thread is not None:
        yield searched & (loaded.column(Field.THREAD) == last_thread)
    elif question.period:
        yield searched & (times >= question.period[0]) & (times < question.period[1])
    if question.may_be_about_user or question.asks_for_profile:
        first_person = searched & (traits & Trait.FIRST_PERSON > 0)
        yield first_person if first_person.any() else searched & (traits & Trait.STATEMENT > 0)


def _bm25(
    terms: QueryTerms, postings: Sequence[TermPostings], lengths: Integers, mean: float
) -> Floats:
    scores = np.zeros(len(lengths), np.float32)
    for rarity, (rows, counts) in zip(terms.rarities.values(), postings, strict=True):
        scores[rows] += ranking.bm25([rarity], [counts], lengths[rows], max(mean, 1))
    return scores


def _best(indexes: Positions, values: NDArray[Any], count: int) -> Positions:
    """Return the `count` indexes with the highest values, in any order."""
    if len(indexes) <= count:
        return indexes
    return indexes[np.argpartition(values[indexes], -count)[-count:]]


class _ExactVectors:
    """Reads each row's vector at most once. A row that has none gets zeros."""

    def __init__(self, database: Database, loaded: LoadedIndex) -> None:
        self._database, self._loaded = database, loaded
        self._places = np.full(loaded.row_count, -1, np.intp)
        self._parts = [np.zeros((1, loaded.model.dimensions if loaded.model else 0), np.float32)]

    def at(self, indexes: Positions) -> Floats:
        unread = indexes[self._places[indexes] < 0]
        self._places[unread] = 0
        if (model := self._loaded.model) and len(unread):
            item_ids = self._loaded.rows_at(unread)[:, Field.ID]
            is_found, matrix = read_vectors(self._database, model, item_ids)
            self._places[unread[is_found]] = sum(map(len, self._parts)) + np.arange(len(matrix))
            self._parts.append(matrix)
        return gather(self._parts, self._places[indexes])
