"""Searching conversations.

A search brings the index up to date, scores its passages, and then loads the best messages from
their threads. Results always come from the threads themselves, so an index that is out of date
cannot return a deleted message.
"""

import logging
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from itertools import islice, zip_longest

import numpy as np
from langchain_core.messages import BaseMessage

from langchain_hivemem.conversations.references import REFERENCE, parse_reference
from langchain_hivemem.core.clock import Since
from langchain_hivemem.core.scope import Scope, Selection
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.core.tracing import log_time
from langchain_hivemem.core.worker import background_paused
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.messages.turns import is_replayed
from langchain_hivemem.recall import queries, scoring, selection
from langchain_hivemem.recall.index import ConversationIndex, Coverage
from langchain_hivemem.recall.passages import Trait, digest
from langchain_hivemem.recall.question import ALL_TIME, Question, parse_time_limit
from langchain_hivemem.recall.records import (
    ConversationSource,
    Hit,
    Recalled,
    SearchResults,
    ThreadFilter,
)
from langchain_hivemem.recall.scoring import Match, MeaningMatch, ScoredPassages
from langchain_hivemem.recall.selection import Candidate
from langchain_hivemem.recall.tables import (
    Field,
    Integers,
    Mask,
    Passages,
    TableCache,
    ThreadTable,
    has_trait,
    load_tables,
)
from langchain_hivemem.search import postings, ranking, vectors
from langchain_hivemem.search.corpus import ItemSet
from langchain_hivemem.search.health import FIX, PROBE, Finding, run_check
from langchain_hivemem.search.semantic import MAX_INLINE_ITEMS, SemanticQuery

logger = logging.getLogger(__name__)

MAX_SCORED = 20_000
"""A search scores up to this many passages and excerpts. With more, it first shortlists threads."""

_RECALL_WAIT_SECONDS = 1.0


@dataclass(frozen=True)
class SearchState:
    """The result of `ConversationSearch.score`."""

    coverage: Coverage
    scored: ScoredPassages | None
    """None if there is no passage to score."""
    is_complete: bool = True
    """False while some passages have no vector yet."""


@dataclass(frozen=True)
class _Unembedded:
    """The ids of the passages that have no vector yet."""

    needed: list[int]
    in_prompt: list[int]
    """These cannot be recalled in this turn, so they are embedded while the model is answering."""


class ConversationSearch:
    """Searches the threads of one source. `cache` holds their passages between searches."""

    def __init__(self, storage: Storage, source: ConversationSource, cache: TableCache) -> None:
        self._storage, self.source, self._cache = storage, source, cache
        self.index = ConversationIndex(storage, source)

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
        reasons = selection.reasons_left_out(scored, plan) if scored and plan else {}
        # Scores are relative to what can be recalled, so the prompt's messages are scored apart.
        if len(in_prompt) > 1 and (everything := self.score(threads, question).scored):
            is_in_prompt = _rows_of_messages(everything.passages.rows, in_prompt)
            reasons |= selection.reasons_in_prompt(everything, is_in_prompt)
        left_out = [
            (hit, reason)
            for candidate, reason in reasons.items()
            for hit in self._load_hits(threads.scope, result.coverage, [candidate])
        ]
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
            with log_time(logger, "Indexing new messages"):
                coverage = self.index.update(threads)
            if not coverage.items.size:
                return SearchState(coverage, None)
            semantic = self.index.semantic
            with log_time(logger, "Embedding the question"):
                embedded = semantic.query(question.text) if semantic else None
        is_complete, missing = True, _Unembedded([], [])
        if embedded:
            with background_paused():
                missing = self._unembedded(coverage, embedded, in_prompt)
            with log_time(logger, "Embedding new messages"):
                is_complete = self._embed_missing(
                    threads, coverage, embedded, missing.needed, wait_seconds
                )
        with background_paused(), log_time(logger, "Scoring messages"):
            scored = self._match(threads.scope, coverage, question, embedded, in_prompt, limit)
        if embedded and missing.in_prompt:
            embedded.source.embed_later(embedded, missing.in_prompt, _job_key(threads))
        return SearchState(coverage, scored, is_complete)

    def read_around(self, threads: ThreadFilter, reference: str, neighbours: int) -> list[Hit]:
        """Return a whole message with some `neighbours` on either side, in order.

        `reference` is a `Hit.reference` or a message's id. If it is not found, return no hits.
        """
        coverage = self.index.update(threads)
        match = REFERENCE.fullmatch(reference)
        thread, number = parse_reference(match) if match else (0, 0)
        if thread in coverage.states:
            thread_ids, column, wanted = [thread], Field.NUMBER, number
        else:  # An empty reference must not match the messages that have no id.
            thread_ids, column, wanted = (
                [*coverage.states],
                Field.ID_DIGEST,
                digest(reference) or -1,
            )
        for table in self._load_tables(thread_ids, None):
            is_first = (table.rows[:, Field.START] == 0) & ~has_trait(table.rows, Trait.EXCERPT)
            first_passages = np.flatnonzero(is_first)
            for middle in np.flatnonzero(table.rows[first_passages, column] == wanted):
                positions = first_passages[max(middle - neighbours, 0) : middle + neighbours + 1]
                candidates = [Candidate.at(table.rows, row) for row in positions.tolist()]
                hits = self._load_hits(threads.scope, coverage, candidates)
                return [replace(hit, span=(0, len(hit.message.text))) for hit in hits]
        return []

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
        missing = self._unembedded(coverage, probe).needed if probe else []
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

    def _embed_missing(
        self,
        threads: ThreadFilter,
        coverage: Coverage,
        embedded: SemanticQuery,
        missing: Sequence[int],
        wait_seconds: float | None,
    ) -> bool:
        """Make some missing vectors. Return False if a backlog of them remains."""
        if not embedded.source.catch_up(embedded, missing, _job_key(threads), wait_seconds):
            return False
        if len(missing) <= MAX_INLINE_ITEMS:
            return True
        # The job that finished may have failed, or may have begun before these passages existed.
        with background_paused():
            return not self._unembedded(coverage, embedded).needed

    def _unembedded(
        self, coverage: Coverage, embedded: SemanticQuery, in_prompt: Sequence[BaseMessage] = ()
    ) -> _Unembedded:
        """Return the passages that have no vector from the query's model."""
        if (items := coverage.items).size > MAX_SCORED:
            with self.index.database.read() as tx:
                return _Unembedded(vectors.unembedded(tx, embedded.model, items), [])
        tables = [t for t in self._load_tables(coverage.states, embedded) if t.unembedded]
        if not tables:
            return _Unembedded([], [])
        rows = np.concatenate([t.rows[np.isin(t.rows[:, Field.ID], t.unembedded)] for t in tables])
        is_in_prompt = _rows_of_messages(rows, in_prompt)
        return _Unembedded(
            rows[~is_in_prompt, Field.ID].tolist(), rows[is_in_prompt, Field.ID].tolist()
        )

    def _load_tables(
        self, thread_ids: Collection[int], embedded: SemanticQuery | None
    ) -> list[ThreadTable]:
        with self.index.database.read() as tx:
            states = queries.thread_states(tx, thread_ids)
            return load_tables(tx, self._cache, states, embedded.model if embedded else None)

    def _match(
        self,
        scope: Scope,
        coverage: Coverage,
        question: Question,
        embedded: SemanticQuery | None,
        in_prompt: Sequence[BaseMessage],
        limit: int,
    ) -> ScoredPassages | None:
        """Match the covered passages with a question, and with the messages before it."""
        items, thread_ids = coverage.items, list(coverage.states)
        context = embedded.source.query(question.context) if embedded and question.context else None
        last_thread = _last_thread(scope, coverage) if question.names_last_conversation else None
        if items.size > MAX_SCORED:
            depth = min(max(ranking.CANDIDATES, 3 * limit), items.size)
            thread_ids = self._shortlist_threads(items, question, embedded, context, depth)
            thread_ids += [last_thread] if last_thread and last_thread not in thread_ids else []
        model, embedded_text = embedded.model if embedded else None, question.text
        # The tables and the postings are read in one transaction, so that they agree.
        with self.index.database.read() as tx:
            states = queries.thread_states(tx, thread_ids)
            tables = load_tables(tx, self._cache, states, model)
            question = question.with_speaker({name for table in tables for name in table.speakers})
            texts = [question.keyword_text, *filter(None, [question.context])]
            terms = [postings.query_terms(tx, items, text) for text in texts]
            loaded = queries.item_set(states)
            term_postings = [postings.of_terms(tx, loaded, each.rarities) for each in terms]
        if not tables:
            return None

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

        if embedded and question.text != embedded_text:  # Speakers' names were removed from it.
            embedded = embedded.source.query(question.text)
        meanings: list[MeaningMatch] = []
        baseline = context_cosine = 0.0
        if embedded:
            baseline, query_vectors = embedded.source.embedder.baseline, [embedded.vector]
            if context:
                both = embedded.vector + context.vector
                query_vectors.append(both / np.maximum(np.linalg.norm(both), 1e-6))
                context_cosine = float(
                    scoring.above_baseline(embedded.vector @ context.vector, baseline)
                )
            meanings = scoring.match_meaning(passages, eligible, np.array(query_vectors), baseline)
        match, *context_matches = (
            Match(scoring.match_keywords(rows, eligible, text_terms, text_postings), meaning)
            for text_terms, text_postings, meaning in zip_longest(terms, term_postings, meanings)
        )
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

    def _shortlist_threads(
        self,
        items: ItemSet,
        question: Question,
        embedded: SemanticQuery | None,
        context: SemanticQuery | None,
        depth: int,
    ) -> list[int]:
        """Return the threads with the best `depth` passages by keyword, by meaning and by date."""
        statements: list[int] = []
        with self.index.database.read() as tx:
            terms = postings.query_terms(tx, items, question.keyword_text)
            if (times := (question.since, question.until)) != ALL_TIME:
                items = replace(items, item_ids=queries.items_between(tx, items, *times))
            item_ids = list(postings.search(tx, items, terms, depth).scores)
            if question.period and (dated := queries.items_between(tx, items, *question.period)):
                item_ids += dated[:depth]
                item_ids += postings.search(tx, replace(items, item_ids=dated), terms, depth).scores
            if question.is_about_user or question.asks_for_profile:
                statements = queries.items_with(tx, items, Trait.FIRST_PERSON)
        item_ids += statements[:depth]
        if embedded:
            item_ids += embedded.nearest(items, depth)
            if statements:
                item_ids += embedded.nearest(replace(items, item_ids=statements), depth)
        if context and question.refers_back:
            item_ids += context.nearest(items, depth)
        with self.index.database.read() as tx:
            return queries.threads_of(tx, item_ids)

    def _load_hits(
        self, scope: Scope, coverage: Coverage, candidates: Sequence[Candidate]
    ) -> list[Hit]:
        """Load the candidates' messages, in the same order, if they are still stored."""
        numbers_by_thread: defaultdict[int, list[int]] = defaultdict(list)
        for candidate in candidates:
            numbers_by_thread[candidate.thread].append(candidate.number)
        listed = {thread.id: thread for thread in coverage.threads}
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


def _job_key(threads: ThreadFilter) -> Hashable:
    """Return a key by which searches of about the same threads share a background job."""
    scope, wanted = threads.scope, threads.selection
    filters = (
        scope.tenant_id,
        wanted.tenant_id,
        wanted.user_id,
        wanted.history_key,
        wanted.thread_id,
    )
    if scope.user_id or scope.history_key:
        return scope.user_id, scope.history_key, filters
    return scope.thread_id, filters


def _rows_of_messages(rows: Integers, messages: Sequence[BaseMessage]) -> Mask:
    """Return which rows are from `messages`. A replayed or id-less message matches by text."""
    ids = [digest(message.id) for message in messages if message.id]
    texts = [digest(message.text) for message in messages if not message.id or is_replayed(message)]
    return np.isin(rows[:, Field.ID_DIGEST], ids) | np.isin(rows[:, Field.TEXT_DIGEST], texts)


def _last_thread(scope: Scope, coverage: Coverage) -> int | None:
    """Return the most recently used thread with passages, other than the run's own."""
    for thread in coverage.threads:
        state = coverage.states.get(thread.id)
        if thread.thread_id != scope.thread_id and state and state.passage_count:
            return thread.id
    return None
