"""Scoring passages, with NumPy.

`load_tables` reads each thread's index into a cached `ThreadTable`, which has a row for each
passage. `match_keywords` and `match_meaning` compare all rows with a question at once.
`score_passages` turns those matches into the signals that the shared ranker combines.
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
from langchain_hivemem.recall.question import Question
from langchain_hivemem.search import ranking, vectors
from langchain_hivemem.search.embedder import from_bytes
from langchain_hivemem.search.postings import QueryTerms
from langchain_hivemem.search.vectors import EmbeddingModel
from langchain_hivemem.utils.text import from_stored

Integers = NDArray[np.int64]
Floats = NDArray[np.float32]
Mask = NDArray[np.bool_]
TableCache = Cache[Hashable, Any]

# How much a passage's neighbours count towards it, by their offset. The previous one counts most,
# because a reply often makes sense only with its question.
_NEIGHBOUR_WEIGHTS = {-2: 0.25, -1: 0.5, 1: 0.25, 2: 0.25}
_MAX_OFFSET = max(_NEIGHBOUR_WEIGHTS)

_DAY = 86_400_000_000
_FULL_LENGTH_TERMS = 30  # A passage with more terms gets no further credit for its length.
_TABLE_OVERHEAD_BYTES = 1500

# The thresholds of `related_passages`. They apply to `Match.absolute`, not to final scores.
_RELATED_KEYWORD_SHARE = 0.4
_CERTAIN_KEYWORD_SHARE = 0.7
_RELATED_COSINE = 0.33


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
    """A thread's passages as arrays, in the order of the conversation."""

    stamp: int
    """The thread's stamp in the index when the table was read."""
    rows: Integers
    speakers: frozenset[str]
    vectors: Floats
    """A passage with no vector yet has zeros."""
    norms: Floats
    """The length of each vector after its neighbours' vectors are added."""
    unembedded: list[int]
    """The ids of the passages that have no vector yet, in the order of the rows."""

    @property
    def size(self) -> int:
        """The bytes that the table takes in the cache."""
        return _TABLE_OVERHEAD_BYTES + self.rows.nbytes + self.vectors.nbytes + self.norms.nbytes


@dataclass(frozen=True)
class Match:
    """How well each passage matches a question, by keyword or by meaning."""

    relative: Floats
    """From 0 to 1, where the best passage has 1. Neighbours count in part."""
    absolute: Floats
    """The passage's own share of the keywords, or its own cosine (NaN if it has no vector)."""


def match_keywords(
    rows: Integers, eligible: Mask, query: QueryTerms, postings: Sequence[Row]
) -> Match:
    """Score passages by BM25. Each of the `postings` is a term, a passage's id and a count."""
    rarities = query.rarities
    counts = np.zeros((len(rows), len(rarities)), np.float32)
    if postings:
        column_of = {term: column for column, term in enumerate(rarities)}
        terms, item_ids, repeats = zip(*postings, strict=True)
        by_id = np.argsort(rows[:, Field.ID])
        positions = by_id[np.searchsorted(rows[:, Field.ID], item_ids, sorter=by_id)]
        counts[positions, [column_of[term] for term in terms]] = repeats

    threads = rows[:, Field.THREAD]
    context_counts = _add_neighbours(counts, threads)
    lengths = _add_neighbours(rows[:, Field.TERM_COUNT].astype(np.float32), threads)
    average_length = max(float(lengths.mean()), 1)
    scores = np.zeros(len(rows), np.float32)  # With no terms, `bm25` returns a plain 0.
    scores += ranking.bm25(rarities.values(), context_counts.T, lengths, average_length)

    matched_rarity = (counts > 0) @ np.array(list(rarities.values()), np.float32)
    total_rarity = query.max_score / ranking.max_bm25([1])
    return Match(
        relative=scores / (scores[eligible].max() or 1),
        absolute=np.asarray(matched_rarity / (total_rarity or 1), np.float32),
    )


def match_meaning(
    rows: Integers, eligible: Mask, tables: Sequence[ThreadTable], vector: Floats, baseline: float
) -> Match:
    """Score passages by their cosine with `vector`.

    Cosines vary between embedding models, so they are rescaled. In `relative`, the nearest passage
    has 1 and the hundredth a third. In `absolute`, 0 is `baseline`: the cosine of unrelated texts.
    """
    cosines = np.concatenate([table.vectors @ vector for table in tables])
    context_cosines = _add_neighbours(cosines, rows[:, Field.THREAD])
    context_cosines /= np.concatenate([table.norms for table in tables])
    ranked = np.sort(context_cosines[eligible])[::-1]
    best = ranked[0]
    hundredth = ranked[ranking.CANDIDATES] if len(ranked) > ranking.CANDIDATES else 0
    distances = (best - context_cosines) / max(1.5 * (best - hundredth), 1e-6)
    absolute = np.where(cosines, (cosines - baseline) / (1 - baseline), np.nan)
    return Match(
        relative=np.clip(1 - distances, 0, 1) * (context_cosines > 0),
        absolute=absolute.astype(np.float32),
    )


def score_passages(
    rows: Integers, question: Question, keywords: Match, meaning: Match | None
) -> Floats:
    """Return scores from 0 to 1. A passage that matches by no word, meaning or date has 0."""

    def has(trait: Trait) -> Mask:
        return (rows[:, Field.TRAITS] & trait).astype(bool)

    date = _match_date(rows, question)
    best_share = float(keywords.absolute.max())
    term_counts = np.minimum(rows[:, Field.TERM_COUNT], _FULL_LENGTH_TERMS)
    signals: dict[str, Floats | Mask] = {
        "words": keywords.relative,
        # If no passage has many of the keywords, even the best keyword match is a poor one.
        "confident_words": keywords.relative * np.float32(min(best_share, 1) if meaning else 1),
        "word_coverage": keywords.absolute / np.float32(best_share or 1),
        "date": date,
        # An answer tends to be a statement with some detail.
        "length": np.log1p(term_counts) / np.log1p(_FULL_LENGTH_TERMS),
        "statement": ~has(Trait.QUESTION),
        "particulars": has(Trait.PARTICULARS),
        "names_time": has(Trait.TIME),
    }
    if meaning:
        signals["meaning"] = meaning.relative
    if question.asks_when:
        signals["answers_when"] = has(Trait.TIME)
    if question.speaker:
        signals["speaker"] = rows[:, Field.SPEAKER] == digest(question.speaker)
    elif question.prefers_human is not None:
        signals["role"] = has(Trait.HUMAN) == question.prefers_human
    is_match = (keywords.relative > 0) | (date == 1) | (meaning.relative > 0 if meaning else False)
    return np.asarray(ranking.score(signals, ranking.CONVERSATION_WEIGHTS) * is_match, np.float32)


def related_passages(
    rows: Integers, question: Question, keywords: Match, meaning: Match | None
) -> Mask:
    """Return which passages are about the question. Unlike a score, this is not relative."""
    if not question.has_topic:
        return np.asarray((_match_date(rows, question) == 1) & question.asks_about_conversation)
    related = keywords.absolute >= _RELATED_KEYWORD_SHARE
    if meaning:
        # A low cosine suggests that the words are used in another sense. NaN is not low.
        is_distant = meaning.absolute < _RELATED_COSINE / 2
        related &= (keywords.absolute >= _CERTAIN_KEYWORD_SHARE) | ~is_distant
        related |= meaning.absolute >= _RELATED_COSINE
    return related


def _match_date(rows: Integers, question: Question) -> Floats:
    """Return 1 for passages inside the question's period, and less with each day outside it."""
    if question.period is None:
        return np.zeros(len(rows), np.float32)
    start, stop = question.period
    days_early = (start - rows[:, Field.TIME]) / _DAY
    days_late = (rows[:, Field.TIME] - stop) / _DAY
    # People often mention an event some days after it, so the score falls more slowly then.
    outside = np.exp(-np.maximum(days_early, 0) - np.maximum(days_late, 0) / 5)
    if question.period_is_relative:
        outside *= 0.3
    return np.where((days_early <= 0) & (days_late < 0), 1, outside).astype(np.float32)


def _add_neighbours(values: Floats, threads: Integers) -> Floats:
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
        speakers=old.speakers | frozenset(filter(None, names.values())),
        vectors=matrix,
        norms=_context_norms(matrix, old.norms[:unmoved]),
        unembedded=rows[has_no_vector, Field.ID].tolist() if dimensions else [],
    )


def _conversation_order(rows: Integers, numbers: Sequence[int]) -> NDArray[np.intp]:
    """Return the positions of the rows whose messages are in `numbers`, in that order."""
    highest = max(max(numbers, default=0), int(rows[:, Field.NUMBER].max(initial=0)))
    rank_by_number = np.full(highest + 1, -1)
    rank_by_number[list(numbers)] = np.arange(len(numbers))
    ranks = rank_by_number[rows[:, Field.NUMBER]]
    return np.lexsort((rows[:, Field.START], ranks))[np.count_nonzero(ranks < 0) :]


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
        norms=_context_norms(matrix, table.norms[: positions[0]]),
        unembedded=[item_id for item_id in table.unembedded if item_id not in new_vectors],
    )


def _context_norms(matrix: Floats, old_norms: Floats) -> Floats:
    """Return `ThreadTable.norms`. `old_norms` covers the rows before the first changed one."""
    reused = max(len(old_norms) - _MAX_OFFSET, 0)
    start = max(reused - _MAX_OFFSET, 0)
    same_thread = np.zeros(len(matrix) - start, np.int64)
    sums = _add_neighbours(matrix[start:], same_thread)[reused - start :]
    return np.concatenate([old_norms[:reused], np.maximum(np.linalg.norm(sums, axis=1), 1e-6)])
