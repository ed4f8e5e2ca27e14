"""Searching conversations.

A search brings the index up to date, scores its passages, and then loads the best messages from
their threads. Results always come from the threads themselves, so an index that is out of date
cannot return a deleted message.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextvars import copy_context
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from itertools import islice, zip_longest

import numpy as np
from langchain_core.messages import BaseMessage
from numpy.typing import NDArray

from langchain_hivemem.conversations.references import REFERENCE, parse_reference
from langchain_hivemem.core.clock import Since
from langchain_hivemem.core.scope import Scope, Selection
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.core.tracing import log_time
from langchain_hivemem.core.worker import background_paused
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.messages.turns import is_replayed
from langchain_hivemem.recall import queries, scoring, selection
from langchain_hivemem.recall.index import ConversationIndex, Coverage, SearchCache
from langchain_hivemem.recall.loading import LoadedIndex, TermPostings
from langchain_hivemem.recall.passages import Trait, digest
from langchain_hivemem.recall.question import Question, parse_time_limit
from langchain_hivemem.recall.records import (
    ConversationSource,
    Hit,
    Recalled,
    SearchResults,
    ThreadFilter,
)
from langchain_hivemem.recall.scoring import Match, MeaningMatch, ScoredPassages
from langchain_hivemem.recall.selection import Candidate
from langchain_hivemem.recall.shortlist import make_shortlist
from langchain_hivemem.recall.tables import (
    Field,
    Floats,
    Integers,
    Mask,
    Passages,
    has_trait,
)
from langchain_hivemem.search import postings, ranking, vectors
from langchain_hivemem.search.health import FIX, PROBE, Finding, run_check
from langchain_hivemem.search.semantic import MAX_INLINE_ITEMS, SemanticQuery
from langchain_hivemem.utils.concurrency import start_in_thread

logger = logging.getLogger(__name__)

_RECALL_WAIT_SECONDS = 1.0

_PendingQuery = Future[SemanticQuery | None]


@dataclass(frozen=True)
class SearchState:
    """The result of `ConversationSearch.score`."""

    coverage: Coverage
    scored: ScoredPassages | None
    """None if there is no passage to score."""
    is_complete: bool = True
    """False while some passages have no vector yet."""


class ConversationSearch:
    """Searches the threads of one source. `cache` holds their passages between searches."""

    def __init__(self, storage: Storage, source: ConversationSource, cache: SearchCache) -> None:
        self._storage, self.source, self._cache = storage, source, cache
        self.index = ConversationIndex(storage, source, cache)

    def today(self) -> date:
        clock = self._storage.clock
        return clock.moment(clock.now()).date()

    def search(
        self,
        threads: ThreadFilter,
        query: str,
        since: Since | None,
        until: Since | None,
        limit: int = 10,
    ) -> SearchResults:
        """Return the best messages. The arguments come from the application or a model."""
        if not isinstance(query, str) or not query.strip():
            raise ArgumentError(f"query must be text that says what to look for, not {query!r}")
        clock = self._storage.clock
        start = None if since is None else parse_time_limit(since, "since", clock)
        stop = None if until is None else parse_time_limit(until, "until", clock)
        if start is not None and stop is not None and start >= stop:
            raise ArgumentError(f"since ({since}) is later than until ({until}); swap them")
        result = self.score(threads, Question.parse(query, clock, start, stop), limit=limit)
        hits: list[Hit] = []
        if scored := result.scored:
            ranked = selection.best_messages(scored, result.coverage.threads)
            limit = min(limit, len(scored.passages.rows))
            with background_paused():
                # This repeats only if some of the messages have just been deleted.
                while candidates := list(islice(ranked, limit - len(hits))):
                    hits += self._load_hits(threads.scope, result.coverage, candidates)
        return SearchResults(hits, result.is_complete)

    def recall(
        self,
        threads: ThreadFilter,
        query: str,
        context: str,
        in_prompt: Sequence[BaseMessage],
        max_tokens: int,
        *,
        explain: bool = False,
    ) -> Recalled:
        """Return the passages to add to a prompt, for a question that follows `context`."""
        question = Question.parse(query, self._storage.clock, context=context)
        result = self.score(threads, question, in_prompt, _RECALL_WAIT_SECONDS)
        recalled, plan = Recalled([], max_tokens), None
        if scored := result.scored:
            with background_paused(), log_time(logger, "Choosing and loading messages"):
                plan = selection.plan_recall(scored, max_tokens)
                hits = self._load_hits(threads.scope, result.coverage, plan.candidates)
            recalled = Recalled(hits, plan.max_tokens, plan.newest_first, scored.last_thread)
        if not explain:
            return recalled

        def load(state: SearchState, reasons: Mapping[Candidate, str]) -> list[tuple[Hit, str]]:
            return [
                (hit, reason)
                for candidate, reason in reasons.items()
                for hit in self._load_hits(threads.scope, state.coverage, [candidate])
            ]

        left_out = load(result, selection.reasons_left_out(scored, plan)) if scored and plan else []
        # Scores are relative to what can be recalled, so the prompt's messages are scored apart.
        if len(in_prompt) > 1 and (scored := (everything := self.score(threads, question)).scored):
            is_in_prompt = _rows_of_messages(scored.passages.rows, in_prompt)
            left_out += load(everything, selection.reasons_in_prompt(scored, is_in_prompt))
        return replace(recalled, left_out=left_out)

    def close_matches(self, threads: ThreadFilter, text: str) -> list[Hit]:
        """Return the passages that may say what a text says, including exact repeats."""
        result = self.score(threads, Question.parse(text, self._storage.clock))
        candidates = selection.close_matches(result.scored) if result.scored else []
        return self._load_hits(threads.scope, result.coverage, candidates)

    def score(
        self,
        threads: ThreadFilter,
        question: Question,
        in_prompt: Sequence[BaseMessage] = (),
        wait_seconds: float | None = None,
        limit: int = 0,
    ) -> SearchState:
        """Bring the index of some threads up to date, and score their passages.

        Args:
            in_prompt: The messages that a prompt already has, which are not eligible.
            wait_seconds: How long to wait for vectors that are being made in the background.
            limit: How many results the caller needs.
        """
        with background_paused():
            # Embedding overlaps with indexing, unless there may be nothing to search.
            started = self._embed(question) if self.index.had_passages(threads) else None
            with log_time(logger, "Indexing new messages"):
                coverage = self.index.update(threads, in_prompt)
            if not coverage.has_passages:
                return SearchState(coverage, None)
            embedded, context = started or self._embed(question)
            with log_time(logger, "Loading the index"):
                loaded = self._load(threads, coverage, embedded)
        # What is in the prompt cannot be recalled now, so it is embedded while the model answers.
        needed, later = _unembedded(loaded, in_prompt)
        is_complete = True
        if embedded and needed:
            with log_time(logger, "Embedding new messages"):
                is_complete = embedded.source.catch_up(embedded, needed, threads.key, wait_seconds)
        with background_paused(), log_time(logger, "Scoring messages"):
            loaded = self._load(threads, coverage, embedded) if needed else loaded
            names_last = question.names_last_conversation
            last = _last_thread(threads.scope, coverage) if names_last else None
            scored = self._match(loaded, question, last, embedded, context, in_prompt, limit)
        if is_complete and len(needed) > MAX_INLINE_ITEMS:
            # The job that finished may have failed, or have begun before these passages existed.
            is_complete = not _unembedded(loaded, in_prompt)[0]
        if embedded and later:
            embedded.source.embed_later(embedded, later, threads.key)
        return SearchState(coverage, scored, is_complete)

    def read_around(self, threads: ThreadFilter, reference: str, neighbours: int) -> list[Hit]:
        """Return a whole message with some `neighbours` on either side, in order.

        `reference` is a `Hit.reference` or a message's id. If it is not found, return no hits.
        """
        coverage = self.index.update(threads)
        match = REFERENCE.fullmatch(reference)
        thread, number = parse_reference(match) if match else (0, 0)
        if thread in coverage.states:
            states, column, wanted = {thread: coverage.states[thread]}, Field.NUMBER, number
            loaded = LoadedIndex(None, max_size=0).updated(self.index.database, states)
        else:  # An empty reference must not match the messages that have no id.
            column, wanted = Field.ID_DIGEST, digest(reference) or -1
            loaded = self._load(threads, coverage, None)
        for table in loaded.tables:
            rows = table.rows
            is_first = (rows[:, Field.START] == 0) & ~has_trait(rows, Trait.EXCERPT)
            for found in np.flatnonzero(is_first & (rows[:, column] == wanted)):
                in_thread = rows[:, Field.THREAD] == rows[found, Field.THREAD]
                first_passages = np.flatnonzero(is_first & in_thread)
                middle = int(np.searchsorted(first_passages, found))
                positions = first_passages[max(middle - neighbours, 0) : middle + neighbours + 1]
                candidates = [Candidate.at(rows, row) for row in positions.tolist()]
                hits = self._load_hits(threads.scope, coverage, candidates)
                return [replace(hit, span=(0, len(hit.message.text))) for hit in hits]
        return []

    def are_unchanged(self, threads: ThreadFilter, hits: Sequence[Hit]) -> bool:
        """Return whether a search of `threads` could still find all of some earlier hits."""
        coverage = self.index.coverage(threads)
        for thread in {hit.thread for hit in hits}:
            if thread not in coverage.threads or thread not in coverage.states:
                return False
            wanted = {hit.number: hit.message for hit in hits if hit.thread == thread}
            # With no version, the source checks that the messages are still in the thread.
            unversioned = replace(coverage.threads[thread], version="")
            key = coverage.states[thread].messages_key
            if self.source.load_messages(unversioned, key, wanted, for_model=True) != wanted:
                return False
        return len(self.source.still_stored(hits)) == len(hits)

    def check(self, *, fix: bool, has_model: bool) -> Iterator[Finding]:
        """Report on the index for `hivemem doctor`, and with `fix` complete it first.

        A thread that is not indexed is not a fault, because the next search indexes it.
        """
        everything = ThreadFilter(Selection(Scope()))
        if self.index.coverage(everything).threads:
            semantic = self.index.semantic if has_model else None
            probe = semantic.query(PROBE, self._storage.progress) if semantic else None
            yield run_check("conversations", partial(self._describe_index, everything, probe, fix))

    def _describe_index(self, threads: ThreadFilter, probe: SemanticQuery | None, fix: bool) -> str:
        coverage = self.index.update(threads) if fix else self.index.coverage(threads)
        with self.index.database.read() as tx:
            missing = vectors.unembedded(tx, probe.model) if probe else []
        if fix and probe:
            probe.source.embedder.catch_up(probe.model, missing, probe.progress)
            missing = []
        total, stale = len(coverage.threads), len(self.index.stale_threads(coverage))
        unreadable = len(self.source.unreadable)
        details = [f"{total - stale - unreadable:,} of {total:,} threads are indexed"]
        if unreadable:
            details.append(f"{unreadable:,} cannot be read without their serde and key")
        if missing:
            details.append(f"{len(missing):,} of their vectors are still to be made")
        if missing or stale:
            details.append(f"searches or {FIX} complete the index")
        return "; ".join(details)

    def _embed(self, question: Question) -> tuple[SemanticQuery | None, _PendingQuery | None]:
        """Embed a question, and start to embed the messages before it in another thread."""
        semantic = self.index.semantic
        with log_time(logger, "Embedding the question"):
            embedded = semantic.query(question.text) if semantic else None
        if not (embedded and question.context):
            return embedded, None
        embed = partial(embedded.source.query, question.context)
        return embedded, start_in_thread(partial(copy_context().run, embed))

    def _load(
        self, threads: ThreadFilter, coverage: Coverage, embedded: SemanticQuery | None
    ) -> LoadedIndex:
        model = embedded.model if embedded else None
        key = ("passages", threads.key, model and model.id)
        # An index counts towards `cache_mb` for at most half of it, however large it is.
        last = self._cache.get(key) or LoadedIndex(model, self._cache.max_size // 2)
        loaded = last.updated(self.index.database, coverage.states)
        self._cache.put(key, loaded)
        return loaded

    def _match(
        self,
        loaded: LoadedIndex,
        question: Question,
        last_thread: int | None,
        embedded: SemanticQuery | None,
        context: _PendingQuery | None,
        in_prompt: Sequence[BaseMessage],
        limit: int,
    ) -> ScoredPassages | None:
        """Match the loaded passages with a question, and with the messages before it."""
        if not loaded.tables:
            return None
        embedded_text, question = question.text, question.with_speaker(loaded.speakers)
        keywords = []
        for text in [question.keyword_text, *filter(None, [question.context])]:
            terms = postings.weigh_query(
                text, loaded.row_count, loaded.frequencies, loaded.terms_starting_with
            )
            keywords.append((terms, loaded.postings(terms.rarities)))
        if embedded and question.text != embedded_text:  # Speakers' names were removed from it.
            embedded = embedded.source.query(question.text)
        query_vectors, baseline, context_cosine = _query_vectors(embedded, context)

        tables, indexes = loaded.tables, np.arange(loaded.row_count)
        if loaded.is_large:
            depth = max(ranking.CANDIDATES + len(in_prompt), 3 * limit)
            shortlist = make_shortlist(
                self.index.database, loaded, question, last_thread, keywords, query_vectors, depth
            )
            tables, indexes = [shortlist.table], shortlist.indexes
        passages = Passages(tables)
        rows = passages.rows
        times = rows[:, Field.TIME]
        searched = (times >= question.since) & (times < question.until)
        searched &= ~_rows_of_messages(rows, in_prompt)
        # An earlier copy of the question is not a result, but shows that its answer is related.
        prompt_texts = [digest(message.text) for message in in_prompt]
        eligible = searched & ~np.isin(rows[:, Field.TEXT_DIGEST], prompt_texts)
        if not eligible.any():
            return None

        meanings: list[MeaningMatch] = []
        if query_vectors:
            meanings = scoring.match_meaning(passages, eligible, np.array(query_vectors), baseline)
        position_of = np.full(loaded.row_count, -1, np.int32)
        position_of[indexes[passages.is_passage]] = np.arange(len(rows))
        by_keyword = [
            scoring.match_keywords(rows, eligible, terms, _counts(found, position_of, len(rows)))
            for terms, found in keywords
        ]
        match, *context_matches = (Match(*pair) for pair in zip_longest(by_keyword, meanings))
        return ScoredPassages(
            passages=passages,
            question=question,
            searched=searched,
            eligible=eligible,
            match=match,
            context_match=context_matches[0] if context_matches else None,
            context_cosine=context_cosine,
            last_thread=last_thread,
            baseline=baseline,
        )

    def _load_hits(
        self, scope: Scope, coverage: Coverage, candidates: Sequence[Candidate]
    ) -> list[Hit]:
        """Load the candidates' messages, in the same order, if they are still stored."""
        numbers_by_thread: defaultdict[int, list[int]] = defaultdict(list)
        for candidate in candidates:
            numbers_by_thread[candidate.thread].append(candidate.number)
        listed = coverage.threads
        messages = {
            thread: self.source.load_messages(
                # With the indexed version, the source can tell whether the numbers are outdated.
                replace(listed[thread], version=coverage.states[thread].version),
                coverage.states[thread].messages_key,
                numbers,
                for_model=not scope.is_unrestricted,
            )
            for thread, numbers in numbers_by_thread.items()
        }
        calls: dict[int, str] = {}
        if results := [candidate.id for candidate in candidates if candidate.is_tool_result]:
            with self.index.database.read() as tx:
                calls = queries.speakers_of(tx, results)
        return [
            Hit(
                message=message,
                thread_id=listed[candidate.thread].thread_id,
                at=self._storage.clock.moment(candidate.time),
                score=candidate.score,
                thread=candidate.thread,
                number=candidate.number,
                position=candidate.position,
                span=candidate.span,
                tool_call=calls.get(candidate.id, ""),
            )
            for candidate in candidates
            if (message := messages[candidate.thread].get(candidate.number))
        ]


def _unembedded(
    loaded: LoadedIndex, in_prompt: Sequence[BaseMessage]
) -> tuple[list[int], list[int]]:
    """Return the passages that have no vector, newest first: outside the prompt, and in it."""
    if not loaded.model or not len(rows := loaded.unembedded):
        return [], []
    rows = rows[np.argsort(-rows[:, Field.TIME], kind="stable")]
    is_in_prompt = _rows_of_messages(rows, in_prompt)
    return rows[~is_in_prompt, Field.ID].tolist(), rows[is_in_prompt, Field.ID].tolist()


def _query_vectors(
    embedded: SemanticQuery | None, context: _PendingQuery | None
) -> tuple[list[Floats], float, float]:
    """Return the vectors to match, and the `baseline` and `context_cosine` of `ScoredPassages`."""
    if not embedded:
        return [], 0.0, 0.0
    baseline = embedded.source.embedder.baseline
    if not (before := context and context.result()):
        return [embedded.vector], baseline, 0.0
    both = embedded.vector + before.vector
    cosine = float(scoring.above_baseline(embedded.vector @ before.vector, baseline))
    return [embedded.vector, both / np.maximum(np.linalg.norm(both), 1e-6)], baseline, cosine


def _counts(found: Sequence[TermPostings], position_of: NDArray[np.int32], size: int) -> Floats:
    """Return how often each scored passage contains each term. The others have the position -1."""
    counts = np.zeros((len(found), size + 1), np.float32)
    for term, (rows, repeats) in enumerate(found):
        counts[term, position_of[rows]] = repeats
    return counts[:, :size].T


def _rows_of_messages(rows: Integers, messages: Sequence[BaseMessage]) -> Mask:
    """Return which rows are from `messages`. A replayed or id-less message matches by text."""
    ids = [digest(message.id) for message in messages if message.id]
    texts = [digest(message.text) for message in messages if not message.id or is_replayed(message)]
    return np.isin(rows[:, Field.ID_DIGEST], ids) | np.isin(rows[:, Field.TEXT_DIGEST], texts)


def _last_thread(scope: Scope, coverage: Coverage) -> int | None:
    """Return the most recently used thread with passages, other than the run's own."""
    others = [
        thread
        for id, state in coverage.states.items()
        if state.passage_count and (thread := coverage.threads[id]).thread_id != scope.thread_id
    ]
    last = max(others, key=lambda thread: (thread.used_at, abs(thread.id)), default=None)
    return last.id if last else None
