"""Scoring passages against a question, with NumPy.

`match_keywords` and `match_meaning` compare all passages with a text at once. `ScoredPassages`
turns those matches into the signals that the shared ranker combines.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from langchain_hivemem.recall.passages import Trait, digest
from langchain_hivemem.recall.question import Question
from langchain_hivemem.recall.tables import (
    Field,
    Floats,
    Integers,
    Mask,
    Passages,
    add_neighbours,
    has_trait,
)
from langchain_hivemem.search import ranking
from langchain_hivemem.search.postings import QueryTerms

_DAY = 86_400_000_000
# Statements are compared with the nearest one, or with this cosine if none is that near.
_NEAR_STATEMENT_COSINE = 0.3
# A question that is this near to the messages before it continues their subject.
_SAME_SUBJECT_COSINE = 0.2
# Otherwise they count for less.
_NEW_SUBJECT_CONTEXT_SHARE = 0.5


@dataclass(frozen=True)
class KeywordMatch:
    """How well each passage matches the keywords of a text."""

    relative: Floats
    """BM25 from 0 to 1, where the best passage has 1. Neighbours count in part."""
    share: Floats
    """The passage's own share of the keywords, weighted by their rarity."""


@dataclass(frozen=True)
class MeaningMatch:
    """How near each passage is to a text.

    Cosines vary between embedding models, so they are rescaled to make 0 the cosine of unrelated
    texts.
    """

    cosines: Floats
    """The cosine of the passage or of its nearest statement. It is NaN if there is no vector."""
    statement_cosines: Floats
    """The cosine of each of `Passages.statements`."""
    relative: Floats
    """`cosines` from 0 to 1, where the nearest passage has 1 and the hundredth a third."""
    with_neighbours: Floats
    """The same scale, for the passage together with the ones around it."""


@dataclass(frozen=True)
class Match:
    """How well each passage matches a text. Without an embedding model, `meaning` is None."""

    keywords: KeywordMatch
    meaning: MeaningMatch | None


@dataclass(frozen=True)
class ScoredPassages:
    """All that one search knows about its passages. Each array has a value for each passage."""

    passages: Passages
    question: Question
    searched: Mask
    """It is within the time limits, and not in the prompt."""
    eligible: Mask
    """It is searched, and is not an earlier copy of a message in the prompt."""
    match: Match
    context_match: Match | None
    """The match with the messages before the question, if there are any."""
    context_cosine: float
    """How near the question is to those messages."""
    last_thread: int | None
    """The conversation before this one, if the question refers to it."""
    baseline: float
    """The model's cosine for unrelated texts."""

    @property
    def is_follow_up(self) -> bool:
        """Whether the question continues the conversation, instead of changing the subject."""
        is_same_subject = self.context_cosine >= _SAME_SUBJECT_COSINE
        return self.context_match is not None and (self.question.refers_back or is_same_subject)

    @cached_property
    def date_match(self) -> Floats:
        """1 in the period or conversation that the question names, and less outside it."""
        rows = self.passages.rows
        if self.last_thread is not None:
            return np.asarray(rows[:, Field.THREAD] == self.last_thread, np.float32)
        return _match_period(rows, self.question)

    @cached_property
    def scores(self) -> Floats:
        """From 0 to 1."""
        return np.asarray(ranking.score(self.signals(), ranking.CONVERSATION_WEIGHTS), np.float32)

    @property
    def is_match(self) -> Mask:
        """Whether the passage matches the question by a word, by meaning or by date."""
        is_match: Mask = (self.match.keywords.relative > 0) | (self.date_match == 1)
        if meaning := self.match.meaning:
            is_match |= (meaning.relative > 0) | (meaning.with_neighbours > 0)
        return is_match

    def signals(self) -> dict[str, Floats | Mask]:
        """Return the signals that apply to this question, each from 0 to 1."""
        return self._topic_signals() | self._form_signals() | self._user_signals()

    def _topic_signals(self) -> dict[str, Floats | Mask]:
        """Return how well each passage matches the subject of the question."""
        passages, keywords, meaning = self.passages, self.match.keywords, self.match.meaning
        best_share = min(float(keywords.share.max()), 1) if meaning else 1
        signals: dict[str, Floats | Mask] = {
            "words": keywords.relative,
            # If no passage has many of the keywords, even the best keyword match is a poor one.
            "confident_words": keywords.relative * np.float32(best_share),
            "date": self.date_match,
        }
        topic = keywords.relative
        if meaning:
            signals["meaning"] = meaning.relative
            signals["neighbours_meaning"] = meaning.with_neighbours
            question_cosines = np.nan_to_num(meaning.cosines) * passages.has(Trait.QUESTION)
            signals["answers_similar_question"] = passages.previous(question_cosines.clip(0, 1))
            topic = (topic + meaning.with_neighbours) / 2
        signals["thread_topic"] = _best_in_thread(topic * self.eligible, passages.rows)
        if context := self.context_match:
            share = np.float32(1 if self.is_follow_up else _NEW_SUBJECT_CONTEXT_SHARE)
            signals["context_words"] = context.keywords.relative * share
            if context.meaning:
                signals["context_meaning"] = context.meaning.relative * share
        return signals

    def _form_signals(self) -> dict[str, Floats | Mask]:
        """Return how much each passage looks like an answer, and like one by the right speaker."""
        passages, question = self.passages, self.question
        signals: dict[str, Floats | Mask] = {
            "not_question": ~passages.has(Trait.QUESTION | Trait.FILLER),
            "particulars": passages.has(Trait.PARTICULARS),
            "names_time": passages.has(Trait.TIME),
        }
        if question.asks_when:
            signals["answers_when"] = passages.has(Trait.TIME)
        if question.speaker:
            signals["speaker"] = passages.rows[:, Field.SPEAKER] == digest(question.speaker)
        elif question.is_about_model:
            signals["role"] = ~passages.has(Trait.HUMAN | Trait.TOOL)
        elif question.is_about_user and question.asks_about_conversation:
            signals["role"] = passages.has(Trait.HUMAN)
        return signals

    def _user_signals(self) -> dict[str, Floats | Mask]:
        """Return how likely each passage is to hold a fact about the user that matters here."""
        passages, meaning = self.passages, self.match.meaning
        signals: dict[str, Floats | Mask] = {}
        if self.question.is_about_user:
            signals["user_statement"] = passages.has_statement
        if meaning and self.question.may_be_about_user:
            is_first_person = has_trait(passages.statements, Trait.FIRST_PERSON)
            for name, cosines in [
                ("statement_meaning", meaning.statement_cosines),
                ("first_person_meaning", meaning.statement_cosines * is_first_person),
            ]:
                best = passages.best_of_statements(cosines) * self.eligible
                signals[name] = best / max(best.max(), np.float32(_NEAR_STATEMENT_COSINE))
        return signals


def match_keywords(
    rows: Integers, eligible: Mask, query: QueryTerms, counts: Floats
) -> KeywordMatch:
    """Score passages by BM25. `counts` has a row for each passage, and a column for each term."""
    rarities, groups = query.rarities, rows[:, Field.GROUP]
    context_counts = add_neighbours(counts, groups)
    lengths = add_neighbours(rows[:, Field.TERM_COUNT].astype(np.float32), groups)
    average_length = max(float(lengths.mean()), 1)
    scores = np.zeros(len(rows), np.float32)  # With no terms, `bm25` returns a plain 0.
    scores += ranking.bm25(rarities.values(), context_counts.T, lengths, average_length)

    matched_rarity = np.einsum("pt,t->p", counts > 0, np.array([*rarities.values()], np.float32))
    total_rarity = query.max_score / ranking.max_bm25([1])
    return KeywordMatch(
        relative=np.minimum(scores / (scores[eligible].max() or 1), 1),
        share=np.asarray(matched_rarity / (total_rarity or 1), np.float32),
    )


def match_meaning(
    passages: Passages, eligible: Mask, vectors: Floats, baseline: float
) -> list[MeaningMatch]:
    """Score passages by their cosine with each of `vectors`."""
    groups, matches = passages.rows[:, Field.GROUP], []
    for raw_cosines, raw_statement_cosines in zip(*passages.cosines(vectors), strict=True):
        statement_cosines = above_baseline(raw_statement_cosines, baseline)
        best = np.maximum(
            above_baseline(raw_cosines, baseline), passages.best_of_statements(statement_cosines)
        )
        with_neighbours = add_neighbours(raw_cosines, groups) / passages.norms
        match = MeaningMatch(
            cosines=np.where(raw_cosines, best, np.float32("nan")),
            statement_cosines=statement_cosines,
            relative=_relative_to_best(best, eligible),
            with_neighbours=_relative_to_best(with_neighbours, eligible),
        )
        matches.append(match)
    return matches


def above_baseline(cosines: Floats, baseline: float) -> Floats:
    """Rescale cosines so that unrelated texts have 0, and equal texts still have 1."""
    return np.asarray((cosines - baseline) / (1 - baseline), np.float32)


def _relative_to_best(cosines: Floats, eligible: Mask) -> Floats:
    ranked = np.sort(cosines[eligible])[::-1]
    best = ranked[0]
    hundredth = ranked[ranking.CANDIDATES] if len(ranked) > ranking.CANDIDATES else 0
    distances = (best - cosines) / max(1.5 * (best - hundredth), 1e-6)
    return np.asarray(np.clip(1 - distances, 0, 1) * (cosines > 0), np.float32)


def _best_in_thread(values: Floats, rows: Integers) -> Floats:
    """Return for each passage the highest value in its thread."""
    starts = np.flatnonzero(np.diff(rows[:, Field.THREAD], prepend=0))
    return np.repeat(np.maximum.reduceat(values, starts), np.diff(starts, append=len(rows)))


def _match_period(rows: Integers, question: Question) -> Floats:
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
