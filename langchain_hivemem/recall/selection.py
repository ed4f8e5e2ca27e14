"""Choosing among scored passages: a search's best messages, and what to recall into a prompt.

A search always returns its nearest messages. Recall costs tokens in every turn, so `plan_recall`
also decides which passages are related enough, and how much of the budget the question deserves.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Self

import numpy as np

from langchain_hivemem.recall.passages import Trait
from langchain_hivemem.recall.records import ListedThread
from langchain_hivemem.recall.scoring import Match, ScoredPassages, above_baseline
from langchain_hivemem.recall.tables import Field, Floats, Integers, Mask, Positions, has_trait
from langchain_hivemem.search.ranking import LOG_ODDS_SCALE, Number

# The budget of a question that is not about the user, and that nothing matches well.
_WEAK_MATCH_TOKENS = 300

# A passage is related to a text if it has this cosine, or this share of its keywords.
_RELATED_COSINE = 0.25
_RELATED_FIRST_PERSON_COSINE = 0.2
_RELATED_KEYWORD_SHARE = 0.4
# One passage with this much shows that the subject has been discussed.
_CERTAIN_COSINE = 0.5
_CERTAIN_FIRST_PERSON_COSINE = 0.38
_CERTAIN_KEYWORD_SHARE = 0.7
# Then any passage is recalled whose log odds are within this distance of the best.
_MAX_LOG_ODDS_GAP = 6.5
_MAX_BRIEF_TERMS = 3
_MAX_CLOSE_MATCHES = 10
_MAX_EXPLAINED = 15

# The log odds that a passage loses for its length, and for each chosen passage that it repeats.
_LENGTH_PENALTY = 0.5
_REPEAT_PENALTY = 0.75
_MIN_REPEAT_COSINE = 0.65
# The best passages come first, with the newest ones on their subject, and are quoted whole.
_LEADING_PASSAGES = 3
_UPDATE_COSINE = 0.45
_NEWEST_STATEMENTS = 2

# If not everything fits, further passages of the user's are cut down to their nearest statements.
_MIN_CHARACTERS_TO_CUT = 100
_STATEMENT_COSINE_MARGIN = 0.1
_FIRST_PERSON_BONUS = 0.15

# Messages are loaded for a low estimate of their size, and counted exactly when they are quoted.
_CHARACTERS_PER_TOKEN = 5
_LINE_TOKENS = 8
_ESTIMATE_MARGIN = 1.5


@dataclass(frozen=True)
class Candidate:
    """A passage whose message has not been loaded yet. Most fields are those of `Hit`."""

    id: int
    is_tool_result: bool
    thread: int
    number: int
    time: int
    span: tuple[int, int]
    position: int
    score: float

    @classmethod
    def at(cls, rows: Integers, position: int, score: float = 0.0) -> Self:
        row = rows[position].tolist()
        return cls(
            id=row[Field.ID],
            is_tool_result=bool(row[Field.TRAITS] & Trait.TOOL),
            thread=row[Field.THREAD],
            number=row[Field.NUMBER],
            time=row[Field.TIME],
            span=(row[Field.START], row[Field.STOP]),
            position=position,
            score=round(float(score), 5),
        )


@dataclass(frozen=True)
class RecallPlan:
    """The passages to recall, the most useful first. The fields are those of `Recalled`."""

    candidates: list[Candidate]
    max_tokens: int
    newest_first: bool = False


def best_messages(
    scored: ScoredPassages, threads: Mapping[int, ListedThread]
) -> Iterator[Candidate]:
    """Yield the best passage of each matching message, by score and then newest first.

    A message that is in several copies of a thread is yielded once. Messages with different owners
    or history keys always stay separate.
    """
    rows, scores = scored.passages.rows, scored.scores
    matches = _newest_first(rows, scored.is_match & scored.eligible)
    seen = set()
    for position in _sorted_by(matches, scores.round(5)).tolist():
        row = rows[position].tolist()
        identity = row[Field.ID_DIGEST] or (row[Field.TIME], row[Field.NUMBER])
        thread = threads[row[Field.THREAD]]
        key = (thread.owner, thread.history_key, row[Field.TEXT_DIGEST], identity)
        if key not in seen:
            seen.add(key)
            yield Candidate.at(rows, position, scores[position])


def close_matches(scored: ScoredPassages) -> list[Candidate]:
    """Return the passages that may say what the query says, the best first."""
    passages, is_close = scored.passages, scored.match.keywords.share > 0
    if meaning := scored.match.meaning:
        is_close &= ~(meaning.cosines < _RELATED_COSINE)
        is_close |= meaning.cosines >= _UPDATE_COSINE
    positions = _sorted_by(_newest_first(passages.rows, is_close & scored.eligible), scored.scores)
    return [
        Candidate.at(passages.rows, position, scored.scores[position])
        for position in positions[:_MAX_CLOSE_MATCHES].tolist()
    ]


def plan_recall(scored: ScoredPassages, max_tokens: int) -> RecallPlan:
    """Choose the passages to add to a question's prompt."""
    question = scored.question
    if question.asks_for_profile:
        return RecallPlan(_enough_for(max_tokens, _profile(scored)), max_tokens, newest_first=True)
    if not question.keyword_text and not question.has_topic:
        return RecallPlan(_enough_for(max_tokens, _overview(scored)), max_tokens)
    admitted, deserves_budget = _admit(scored)
    if not deserves_budget:
        max_tokens = min(max_tokens, _WEAK_MATCH_TOKENS)
    # "Recap our last chat" has a word that looks like a topic, so that chat comes first anyway.
    overview = _enough_for(max_tokens // 3, _overview(scored)) if scored.last_thread else []
    shown = {candidate.position for candidate in overview}
    ranked = (c for c in _rank(scored, admitted, max_tokens) if c.position not in shown)
    return RecallPlan(_enough_for(max_tokens, chain(overview, ranked)), max_tokens)


def reasons_left_out(scored: ScoredPassages, plan: RecallPlan) -> dict[Candidate, str]:
    """Return the best passages that a plan does not have, each with the reason."""
    rows, question = scored.passages.rows, scored.question
    chosen = [candidate.position for candidate in plan.candidates]
    has_topic = not question.asks_for_profile and bool(question.keyword_text or question.has_topic)
    admitted = _admit(scored)[0] if has_topic else np.zeros(len(rows), np.bool_)
    keys, is_filler = _text_keys(rows), scored.passages.has(Trait.FILLER)
    is_repeat = np.isin(keys, keys[chosen])

    def reason(position: int) -> str:
        if not scored.eligible[position]:
            return "the prompt has the same text"
        if is_repeat[position]:
            return "a newer message has the same text"
        if admitted[position]:
            return over_budget(plan.max_tokens)
        return "it is only a courtesy" if is_filler[position] else "not related to the question"

    others = scored.searched.copy()
    others[chosen] = False
    best = _sorted_by(_newest_first(rows, others), scored.scores)[:_MAX_EXPLAINED].tolist()
    return {Candidate.at(rows, at, scored.scores[at]): reason(at) for at in best}


def reasons_in_prompt(scored: ScoredPassages, is_in_prompt: Mask) -> dict[Candidate, str]:
    """Return those of the best passages that the conversation in the prompt already has."""
    rows = scored.passages.rows
    best = _sorted_by(_newest_first(rows, scored.is_match), scored.scores)[:_MAX_EXPLAINED]
    return {
        Candidate.at(rows, position, scored.scores[position]): "it is in the prompt already"
        for position in best[is_in_prompt[best]].tolist()
    }


def over_budget(max_tokens: int) -> str:
    """Return why a related passage was left out of a block of that size."""
    if max_tokens == _WEAK_MATCH_TOKENS:
        return f"it does not fit in the {max_tokens} tokens that weak matches get"
    return f"it does not fit in the budget of {max_tokens:,} tokens"


def _profile(scored: ScoredPassages) -> Iterator[Candidate]:
    """Yield what the user has stated, newest first, for "what do you know about me?"."""
    passages = scored.passages
    wanted = has_trait(passages.statements, Trait.FIRST_PERSON)
    if not wanted.any():  # The user's language may have no first-person word that is known.
        wanted = ~wanted
    has_statement = passages.best_of_statements(wanted) > 0
    for position in _distinct(passages.rows, has_statement & scored.eligible).tolist():
        yield _cut_to_statements(scored, position, np.ones(len(wanted), np.float32))


def _overview(scored: ScoredPassages) -> Iterator[Candidate]:
    """Yield the passages of the period or conversation that a question with no topic names.

    The user's messages come first, because they name the subjects in the fewest tokens.
    """
    passages = scored.passages
    wanted = (scored.date_match == 1) & scored.eligible & ~passages.has(Trait.FILLER)
    starts_message = passages.rows[:, Field.START] == 0
    importance = 2 * starts_message + passages.has(Trait.HUMAN) - 2 * passages.has(Trait.TOOL)
    for position in _sorted_by(_distinct(passages.rows, wanted), importance).tolist():
        yield Candidate.at(passages.rows, position, scored.scores[position])


def _admit(scored: ScoredPassages) -> tuple[Mask, bool]:
    """Return the passages that may be recalled, and whether they deserve the whole budget."""
    passages, question = scored.passages, scored.question
    related = certain = np.zeros(len(passages.rows), np.bool_)
    if question.has_topic:
        related, certain = _related(scored, scored.match)
    if scored.context_match and scored.is_follow_up:
        related_to_context, certain_for_context = _related(scored, scored.context_match)
        related = related | related_to_context
        certain = certain | (related if question.refers_back else certain_for_context)
    # "Who won yesterday?" is not about yesterday's chat.
    if question.asks_about_conversation or not question.period_is_relative:
        is_named = scored.date_match == 1
        related, certain = related | is_named, certain | is_named
    related &= scored.searched

    is_about_user = question.is_request and question.is_about_user and scored.last_thread is None
    is_discussed = question.is_request and bool(
        question.speaker or (certain & scored.searched).any()
    )
    deserves_budget = is_discussed or (is_about_user and not question.asks_for_general_help)
    further = np.zeros(len(passages.rows), np.bool_)
    if deserves_budget and scored.last_thread is None:
        log_odds = _log_odds(scored)
        further = log_odds > log_odds[scored.eligible].max() - _MAX_LOG_ODDS_GAP
        further &= scored.is_match
        further[_best_matches(scored)] = True
    if is_about_user:  # The fact that matters often has nothing in common with the question.
        further |= passages.has_statement

    # In any language, a message of a few words says little unless it has a fact or is an answer.
    is_brief = passages.rows[:, Field.TERM_COUNT] <= _MAX_BRIEF_TERMS
    further &= ~is_brief | passages.has(Trait.PARTICULARS | Trait.FIRST_PERSON)
    is_answer = passages.previous(related & passages.has(Trait.QUESTION)) > 0
    admitted = (related | further | is_answer) & ~passages.has(Trait.FILLER)
    admitted |= is_answer & passages.has(Trait.HUMAN)  # "Yes" is filler, except as an answer.
    return admitted & scored.eligible, deserves_budget


def _best_matches(scored: ScoredPassages) -> list[int]:
    """Return the best passage by keywords alone and by meaning alone, also for a follow-up.

    A question in the first person raises all of the user's statements. These keep their place.
    """
    matches = [scored.match] if scored.question.has_topic else []
    if scored.context_match and scored.question.refers_back:
        matches.append(scored.context_match)
    measures = [match.keywords.relative * (match.keywords.share > 0) for match in matches]
    measures += [match.meaning.relative for match in matches if match.meaning]
    usable = scored.eligible & ~scored.passages.has(Trait.FILLER | Trait.QUESTION)
    return [int((values * usable).argmax()) for values in measures if (values * usable).any()]


def _related(scored: ScoredPassages, match: Match) -> tuple[Mask, Mask]:
    """Return the passages that may be about a text, and those that almost certainly are."""
    related = match.keywords.share >= _RELATED_KEYWORD_SHARE
    certain = match.keywords.share >= _CERTAIN_KEYWORD_SHARE
    if meaning := match.meaning:
        # A low cosine suggests that the words are used in another sense. NaN is not low.
        related &= certain | ~(meaning.cosines < _RELATED_COSINE / 2)
        certain &= ~(meaning.cosines < _RELATED_COSINE)
        is_first_person = has_trait(scored.passages.statements, Trait.FIRST_PERSON)
        personal = scored.passages.best_of_statements(meaning.statement_cosines * is_first_person)
        related |= (meaning.cosines >= _RELATED_COSINE) | (personal >= _RELATED_FIRST_PERSON_COSINE)
        certain |= (meaning.cosines >= _CERTAIN_COSINE) | (personal >= _CERTAIN_FIRST_PERSON_COSINE)
    return related, certain


def _rank(scored: ScoredPassages, admitted: Mask, max_tokens: int) -> Iterator[Candidate]:
    """Yield the admitted passages, the most useful first."""
    passages = scored.passages
    rows, distinct = passages.rows, _distinct(passages.rows, admitted)
    if not len(distinct):
        return
    tokens = _estimate_tokens(rows[:, Field.START], rows[:, Field.STOP])
    values = _log_odds(scored) - _LENGTH_PENALTY * np.log(tokens)
    # Several times as many as can fit, so that others can take the place of repeats.
    shortlist = _sorted_by(distinct, values)[: max(max_tokens // 4, 100)]
    ranked = _without_repeats(scored, shortlist, values[shortlist])
    leading = list(islice(ranked, _LEADING_PASSAGES))
    updates = _newest_on_subject(scored, leading)
    best_matches = [position for position in _best_matches(scored) if admitted[position]]
    first = [*leading[:1], *updates, *leading[1:], *best_matches]
    keys = _text_keys(rows)
    newest_copies = dict(zip(keys[distinct].tolist(), distinct.tolist(), strict=True))
    first = [newest_copies.get(int(keys[position]), position) for position in first]

    meaning, nearness = scored.match.meaning, None
    is_crowded = (tokens[distinct] * _ESTIMATE_MARGIN).sum() > max_tokens
    if meaning and is_crowded and scored.question.may_be_about_user:
        is_first_person = has_trait(passages.statements, Trait.FIRST_PERSON)
        bonus = _FIRST_PERSON_BONUS * is_first_person
        nearness = np.asarray(meaning.statement_cosines + bonus, np.float32)
    has_keywords = scored.match.keywords.share >= _RELATED_KEYWORD_SHARE
    seen = set()
    for position in chain(first, ranked):
        if keys[position] in seen:
            continue
        seen.add(keys[position])
        if nearness is None or position in first or has_keywords[position]:
            yield Candidate.at(rows, position, scored.scores[position])
        else:
            yield _cut_to_statements(scored, position, nearness)


def _without_repeats(scored: ScoredPassages, positions: Positions, values: Floats) -> Iterator[int]:
    """Yield positions by their value, which falls each time that a similar passage is yielded."""
    vectors, remaining = scored.passages.vectors_at(positions), values.copy()
    for _ in positions:
        best = int(remaining.argmax())
        yield int(positions[best])
        cosines = above_baseline(vectors @ vectors[best], scored.baseline)
        overlap = (cosines - _MIN_REPEAT_COSINE).clip(0) / (1 - _MIN_REPEAT_COSINE)
        remaining -= _REPEAT_PENALTY * overlap
        remaining[best] = -np.inf


def _newest_on_subject(scored: ScoredPassages, leading: list[int]) -> list[int]:
    """Return the passages that may update the leading ones, however low their own scores are.

    An update often has other words than the question: "sent it off" after "still not submitted".
    """
    passages, meaning = scored.passages, scored.match.meaning
    rows, times = passages.rows, passages.rows[:, Field.TIME]
    usable = scored.eligible & ~passages.has(Trait.FILLER)
    is_later = usable & (times > times[leading].min())
    is_stated = is_later & passages.has_statement
    if meaning is None:
        has_keywords = scored.match.keywords.share > 0
        return list(_distinct(rows, is_stated & has_keywords)[:_NEWEST_STATEMENTS].tolist())

    cosines, statement_cosines = passages.cosines(passages.vectors_at(np.array(leading)))
    near_statements = passages.best_of_statements(statement_cosines.max(axis=0, initial=0))
    nearest = above_baseline(np.maximum(cosines.max(axis=0), near_statements), scored.baseline)
    on_subject = (nearest >= _UPDATE_COSINE) & (meaning.cosines >= _RELATED_COSINE)
    return [
        *_distinct(rows, on_subject & is_stated)[:_NEWEST_STATEMENTS].tolist(),
        *_distinct(rows, on_subject & is_later & ~passages.has(Trait.QUESTION))[:1].tolist(),
    ]


def _cut_to_statements(scored: ScoredPassages, position: int, nearness: Floats) -> Candidate:
    """Return a passage, limited to its nearest statements if it is long and has any."""
    passages = scored.passages
    candidate = Candidate.at(passages.rows, position, scored.scores[position])
    first, last = np.searchsorted(passages.statement_positions, [position, position + 1])
    if first == last or candidate.span[1] - candidate.span[0] < _MIN_CHARACTERS_TO_CUT:
        return candidate
    is_near = nearness[first:last] >= nearness[first:last].max() - _STATEMENT_COSINE_MARGIN
    statements = passages.statements[first:last]
    # A sentence that is not about the user may frame or correct the one beside it, as "Translate
    # this letter" and "That was a mistake" do. So may a line before a line break.
    is_beside = np.convolve(is_near, [1, 1, 1])[1:-1] > 0
    may_frame = ~has_trait(statements, Trait.FIRST_PERSON) | has_trait(statements, Trait.INTRODUCES)
    kept = statements[is_near | (is_beside & may_frame)]
    return replace(candidate, span=(int(kept[0, Field.START]), int(kept[-1, Field.STOP])))


def _enough_for(max_tokens: int, candidates: Iterable[Candidate]) -> list[Candidate]:
    """Return the first candidates, until they are sure to fill a budget."""
    chosen, tokens_left = [], float(max_tokens)
    for candidate in candidates:
        if (tokens := _estimate_tokens(*candidate.span)) <= max_tokens:
            chosen.append(candidate)
            tokens_left -= tokens
        if tokens_left <= 0:
            break
    return chosen


def _estimate_tokens(start: Number, stop: Number) -> Number:
    return (stop - start) / _CHARACTERS_PER_TOKEN + _LINE_TOKENS


def _log_odds(scored: ScoredPassages) -> Floats:
    return np.asarray(-LOG_ODDS_SCALE * np.log1p(-scored.scores), np.float32)


def _newest_first(rows: Integers, wanted: Mask) -> Positions:
    positions = np.flatnonzero(wanted)
    sort_keys = (  # The last key is compared first.
        -rows[positions, Field.NUMBER],
        rows[positions, Field.THREAD],
        -rows[positions, Field.TIME],
    )
    return positions[np.lexsort(sort_keys)]


def _distinct(rows: Integers, wanted: Mask) -> Positions:
    """Return the wanted positions, newest first, with only the newest copy of a repeated text."""
    positions = _newest_first(rows, wanted)
    _, first_indexes = np.unique(_text_keys(rows)[positions], return_index=True)
    return positions[np.sort(first_indexes)]


def _text_keys(rows: Integers) -> Integers:
    """Return a number for each passage, which is the same for copies of one text."""
    return rows[:, Field.TEXT_DIGEST] + rows[:, Field.START]


def _sorted_by(positions: Positions, values: Floats | Integers) -> Positions:
    """Sort positions by their value, the highest first. Equal values keep their order."""
    return positions[np.argsort(-values[positions], kind="stable")]
