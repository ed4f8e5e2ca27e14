"""A thread's index in memory, as arrays with a row for each passage, in the thread's order.

The signals by which passages are ranked: words, meaning, and what else makes a likely answer.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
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
from langchain_hivemem.search.ranking import CANDIDATES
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


Mask = NDArray[np.bool_]

_DAY = 86_400_000_000
_FULL_LENGTH = 30
_RELATED_WORDS, _MOST_WORDS = 0.4, 0.7
_RELATED_COSINE = 0.33


@dataclass(frozen=True)
class Signal:
    scores: Floats
    """From 0 to 1, where the best passage has 1."""
    evidence: Floats
    """For a passage alone, and whatever the others have: its cosine, or its share of the words."""


def by_words(rows: Integers, eligible: Mask, wanted: QueryTerms, found: Sequence[Row]) -> Signal:
    """Return BM25, in which neighbours' words count in part. `found` holds the postings."""
    rarities, asked = wanted.rarities, wanted.max_score / ranking.max_bm25([1])
    counts = np.zeros((len(rows), len(rarities)), np.float32)
    if found:
        columns = {term: column for column, term in enumerate(rarities)}
        terms, item_ids, repeats = zip(*found, strict=True)
        by_id = np.argsort(rows[:, ID])
        places = by_id[np.searchsorted(rows[:, ID], item_ids, sorter=by_id)]
        counts[places, [columns[term] for term in terms]] = repeats
    weights, threads = np.array([*rarities.values()], np.float32), rows[:, THREAD]
    near = with_neighbours(counts, threads)
    lengths = with_neighbours(rows[:, LENGTH].astype(np.float32), threads)
    scores = np.zeros(len(rows), np.float32)
    scores += ranking.bm25(rarities.values(), near.T, lengths, max(float(lengths.mean()), 1))
    return Signal(scores / (scores[eligible].max() or 1), (counts > 0) @ weights / (asked or 1))


def by_meaning(
    rows: Integers, eligible: Mask, threads: Sequence[ThreadTable], vector: Floats, baseline: float
) -> Signal:
    """Return the cosine of each passage with its neighbours, as a place among the nearest.

    The nearest has 1, and the hundredth a third. `baseline` is the cosine of unrelated texts.
    """
    own = np.concatenate([table.vectors @ vector for table in threads])
    near = with_neighbours(own, rows[:, THREAD])
    near /= np.concatenate([table.norms for table in threads])
    ranked = np.sort(near[eligible])[::-1]
    best, floor = ranked[0], ranked[CANDIDATES] if len(ranked) > CANDIDATES else 0
    places = np.clip(1 - (best - near) / max(1.5 * (best - floor), 1e-6), 0, 1) * (near > 0)
    return Signal(
        places, np.where(own, (own - baseline) / (1 - baseline), np.nan).astype(np.float32)
    )


def by_date(rows: Integers, question: Question) -> Floats:
    """Return 1 inside the period that is named. A dated event is often told some days after."""
    if question.period is None:
        return np.zeros(len(rows), np.float32)
    start, stop = question.period
    early, late = (start - rows[:, TIME]) / _DAY, (rows[:, TIME] - stop) / _DAY
    outside = np.exp(-np.maximum(early, 0) - np.maximum(late, 0) / 5)
    if question.is_relative:
        outside *= 0.3
    return np.where((early <= 0) & (late < 0), 1, outside).astype(np.float32)


def score(rows: Integers, question: Question, words: Signal, meaning: Signal | None) -> Floats:
    """Return scores from 0 to 1. A passage that nothing ties to the question has 0."""

    def has(trait: Trait) -> Mask:
        return (rows[:, TRAITS] & trait).astype(bool)

    date, covered = by_date(rows, question), float(words.evidence.max())
    length = np.log1p(np.minimum(rows[:, LENGTH], _FULL_LENGTH)) / np.log1p(_FULL_LENGTH)
    signals: dict[str, Floats | Mask] = {
        "words": words.scores,
        # Where no passage holds much of the query, even the best by words is a poor match.
        "confident_words": words.scores * np.float32(min(covered, 1) if meaning else 1),
        "word_coverage": words.evidence / np.float32(covered or 1),
        "date": date,
        # An answer tends to be a statement with some substance.
        "length": length,
        "statement": ~has(Trait.QUESTION),
        "particulars": has(Trait.PARTICULARS),
        "names_time": has(Trait.TIME),
    }
    if meaning:
        signals["meaning"] = meaning.scores
    if question.asks_when:
        signals["answers_when"] = has(Trait.TIME)
    if question.speaker:
        signals["speaker"] = rows[:, SPEAKER] == digest(question.speaker)
    elif question.wants_person is not None:
        signals["role"] = has(Trait.HUMAN) == question.wants_person
    is_match = (words.scores > 0) | (date == 1) | (meaning.scores > 0 if meaning else False)
    return np.asarray(ranking.score(signals, ranking.CONVERSATION_WEIGHTS) * is_match, np.float32)


def related(rows: Integers, question: Question, words: Signal, meaning: Signal | None) -> Mask:
    """Return the passages that are about the question, whatever the others are."""
    if not question.has_subject:
        return np.asarray((by_date(rows, question) == 1) & question.asks_what_was_said)
    found = words.evidence >= _RELATED_WORDS
    if meaning:
        # Some of the words may be there in another sense. NaN, for no vector, does not object.
        found &= (words.evidence >= _MOST_WORDS) | ~(meaning.evidence < _RELATED_COSINE / 2)
        found |= meaning.evidence >= _RELATED_COSINE
    return found
