"""The signals by which passages are ranked: words, meaning, and what else makes a likely answer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from langchain_hivemem.database import Row
from langchain_hivemem.recall import tables
from langchain_hivemem.recall.passages import Trait, digest
from langchain_hivemem.recall.question import Question
from langchain_hivemem.recall.tables import Floats, Integers, ThreadTable
from langchain_hivemem.search import ranking
from langchain_hivemem.search.postings import QueryTerms
from langchain_hivemem.search.ranking import CANDIDATES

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
        by_id = np.argsort(rows[:, tables.ID])
        places = by_id[np.searchsorted(rows[:, tables.ID], item_ids, sorter=by_id)]
        counts[places, [columns[term] for term in terms]] = repeats
    weights, threads = np.array([*rarities.values()], np.float32), rows[:, tables.THREAD]
    near = tables.with_neighbours(counts, threads)
    lengths = tables.with_neighbours(rows[:, tables.LENGTH].astype(np.float32), threads)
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
    near = tables.with_neighbours(own, rows[:, tables.THREAD])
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
    early, late = (start - rows[:, tables.TIME]) / _DAY, (rows[:, tables.TIME] - stop) / _DAY
    outside = np.exp(-np.maximum(early, 0) - np.maximum(late, 0) / 5)
    if question.is_relative:
        outside *= 0.3
    return np.where((early <= 0) & (late < 0), 1, outside).astype(np.float32)


def score(rows: Integers, question: Question, words: Signal, meaning: Signal | None) -> Floats:
    """Return scores from 0 to 1. A passage that nothing ties to the question has 0."""

    def has(trait: Trait) -> Mask:
        return (rows[:, tables.TRAITS] & trait).astype(bool)

    date, covered = by_date(rows, question), float(words.evidence.max())
    length = np.log1p(np.minimum(rows[:, tables.LENGTH], _FULL_LENGTH)) / np.log1p(_FULL_LENGTH)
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
        signals["speaker"] = rows[:, tables.SPEAKER] == digest(question.speaker)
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
