"""The ranker for store items, notes, conversations and artifacts.

A candidate has *signals*, each from 0 to 1, such as how well its words match. `score` combines them
with the weights of its corpus. The functions here use only arithmetic, so each takes either floats
for one candidate or NumPy arrays for many.
"""

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeVar

Key = TypeVar("Key", bound=Hashable)
Number = Any
"""A float, or an array with one for each candidate."""

CANDIDATES = 100
"""How many of the best matches by keyword, and by vector, are scored."""

# BM25's parameters, with the usual values for short passages.
K1 = 0.9
"""How quickly repeats of a term stop adding to a score."""
B = 0.4
"""How much a text's length counts against it."""

ITEM_WEIGHTS = {"meaning": 1.0, "words": 1.0}
"""For the store, notes and artifacts. Neither signal depends on the other candidates."""

CONVERSATION_WEIGHTS = {
    "words": 0.087,
    "confident_words": 0.062,
    "meaning": 0.139,
    "neighbours_meaning": 0.048,
    "answers_similar_question": 0.063,
    "thread_topic": 0.058,
    "date": 0.152,
    "context_words": 0.118,
    "context_meaning": 0.06,
    "not_question": 0.028,
    "particulars": 0.028,
    "names_time": 0.026,
    "answers_when": 0.061,
    "speaker": 0.104,
    "role": 0.04,
    "user_statement": 0.109,
    "statement_meaning": 0.036,
    "first_person_meaning": 0.131,
}
"""For passages of messages. `recall/scoring.py` defines the signals, and
`benchmarks/recall_weights.py` fits the weights."""

LOG_ODDS_SCALE = 20
"""The weights are fitted so that `-LOG_ODDS_SCALE * log(1 - score)` is the log of the odds that a
passage answers the question, plus a constant."""


def score(signals: Mapping[str, Number], weights: Mapping[str, float]) -> Number:
    """Combine signals: each closes a share of the gap between the score so far and 1."""
    total = 0.0
    for name, signal in signals.items():
        total = total + (1 - total) * weights[name] * signal
    return total


def score_item(keyword_share: float, cosine: float) -> float:
    """Return the cosine, raised towards 1 by the words in common.

    `keyword_share` is BM25 as a share of `max_bm25`. A text that contains each word once gets only
    about half of that, so a curve raises the share.
    """
    words = 1 - (1 - min(keyword_share, 1.0)) ** 4
    return float(score({"meaning": cosine, "words": words}, ITEM_WEIGHTS))


def rank_items(keyword: Mapping[Key, float], semantic: Mapping[Key, float]) -> dict[Key, float]:
    """Return `score_item` for each key, best first. Equal scores keep their order."""
    scores = {
        key: round(score_item(keyword.get(key, 0.0), semantic.get(key, 0.0)), 9)
        for key in {**keyword, **semantic}
    }
    return dict(sorted(scores.items(), key=lambda entry: -entry[1]))


def rarity(matching: int, total: int) -> float:
    """Return BM25's weight (its IDF) for a term that `matching` of `total` texts contain."""
    return math.log(1 + (max(total - matching, 0) + 0.5) / (matching + 0.5))


def bm25(
    rarities: Iterable[float], repeats: Iterable[Number], length: Number, average_length: float
) -> Number:
    """Return the BM25 score of a text of `length` terms, given the count of each query term."""
    damping = K1 * (1 - B + B * length / average_length)
    return sum(
        weight * (K1 + 1) * count / (count + damping)
        for weight, count in zip(rarities, repeats, strict=True)
    )


def max_bm25(rarities: Iterable[float]) -> float:
    """Return the upper limit of BM25, for terms of these rarities."""
    return sum(rarities) * (K1 + 1)
