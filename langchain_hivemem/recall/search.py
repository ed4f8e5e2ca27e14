"""Searching conversations: ranking passages in the index, and loading their messages."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np
from langchain_core.messages import BaseMessage

from langchain_hivemem.core.clock import Since
from langchain_hivemem.core.scope import Scope, Selection
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.core.worker import background_paused
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.messages.turns import is_replayed
from langchain_hivemem.recall import queries, scoring
from langchain_hivemem.recall.index import ConversationIndex, Coverage
from langchain_hivemem.recall.passages import digest
from langchain_hivemem.recall.question import ALWAYS, Question, bound
from langchain_hivemem.recall.records import (
    ConversationSource,
    Hit,
    ListedThread,
    SearchResults,
    ThreadFilter,
)
from langchain_hivemem.recall.scoring import Floats, Integers, TableCache, ThreadTable
from langchain_hivemem.search import postings, ranking, vectors
from langchain_hivemem.search.corpus import ItemSet
from langchain_hivemem.search.health import FIX, PROBE, Finding, run_check
from langchain_hivemem.search.semantic import SemanticQuery

MAX_SCORED = 10_000
"""Up to this many passages are all scored. Of more, only the most promising threads are."""

_REFERENCE = re.compile(r"m(\d{1,18})\.(\d{1,18})")


@dataclass(frozen=True)
class _Candidate:
    row: list[int]
    """The passage, as `tables.COLUMNS`."""
    place: int
    """Its position among the loaded passages."""
    score: float = 0.0


class ConversationSearch:
    def __init__(self, storage: Storage, source: ConversationSource, cache: TableCache) -> None:
        self._storage, self.source, self._cache = storage, source, cache
        self.index = ConversationIndex(storage, source)

    def search(
        self,
        threads: ThreadFilter,
        query: str,
        since: Since | None,
        until: Since | None,
        limit: int = 10,
    ) -> SearchResults:
        """Check the arguments that a person or a model gave, and search."""
        if not isinstance(query, str) or not query.strip():
            raise ArgumentError(f"query must be text that says what to look for, not {query!r}")
        clock = self._storage.clock
        start = None if since is None else bound(since, "since", clock)
        stop = None if until is None else bound(until, "until", clock)
        if start is not None and stop is not None and start >= stop:
            raise ArgumentError(f"since ({since}) is later than until ({until}); swap them")
        return self.find(threads, query, limit=limit, since=start, until=stop)

    def find(
        self,
        threads: ThreadFilter,
        query: str,
        *,
        limit: int = 10,
        since: int | None = None,
        until: int | None = None,
        known: Sequence[BaseMessage] = (),
        wait_seconds: float | None = None,
    ) -> SearchResults:
        """Return the best messages.

        Args:
            known: The messages of a prompt. They are left out, and no text is returned twice.
            wait_seconds: How long to wait for vectors that are being made in the background.
        """
        question = Question.of(query, self._storage.clock, since, until)
        with background_paused():
            coverage = self.index.update(threads)
            if not coverage.items.size:
                return SearchResults([])
            semantic = self.index.index.semantic
            meaning = semantic.query(question.text) if semantic else None
            missing = self._unembedded(coverage, meaning) if meaning else []
        is_complete = meaning is None or meaning.source.catch_up(
            meaning, missing, _job_group(threads.scope), wait_seconds
        )
        with background_paused():
            results = self._rank(threads.scope, coverage, question, meaning, known, limit)
        return replace(results, is_complete=is_complete)

    def around(self, threads: ThreadFilter, reference: str, before: int, after: int) -> list[Hit]:
        """Return a message and its neighbours, whole and in order, or nothing if it is gone.

        `reference` is a hit's reference, or a message's id.
        """
        coverage = self.index.update(threads)
        named, ids = _REFERENCE.fullmatch(reference), list(coverage.states)
        column, wanted = scoring.ID_DIGEST, digest(reference) or -1
        if named and int(named[1]) in ids:
            ids, column, wanted = [int(named[1])], scoring.NUMBER, int(named[2])
        for table in self._load_tables(ids, None):
            firsts = np.flatnonzero(table.rows[:, scoring.START] == 0)
            for at in np.flatnonzero(table.rows[firsts, column] == wanted):
                places = firsts[max(at - before, 0) : at + after + 1].tolist()
                candidates = [_Candidate(table.rows[place].tolist(), place) for place in places]
                hits = self._load_hits(threads.scope, coverage, candidates)
                return [replace(hit, span=(0, len(hit.message.text))) for hit in hits]
        return []

    def check(self, *, fix: bool, has_model: bool) -> Iterator[Finding]:
        """Report for `hivemem doctor`. A thread that no search has indexed yet is not a problem."""
        everything = ThreadFilter(Selection(Scope()))
        if self.index.coverage(everything).threads:
            semantic = self.index.index.semantic if has_model else None
            probe = semantic.query(PROBE, self._storage.progress) if semantic else None
            yield run_check("conversations", partial(self._describe, everything, probe, fix))

    def _describe(self, threads: ThreadFilter, probe: SemanticQuery | None, fix: bool) -> str:
        coverage = self.index.update(threads) if fix else self.index.coverage(threads)
        missing = self._unembedded(coverage, probe) if probe else []
        if fix and probe:
            probe.source.embedder.catch_up(probe.model, missing, probe.progress)
            missing = []
        total, stale = len(coverage.threads), len(self.index.stale(coverage))
        unreadable = len(self.source.unreadable)
        details = [f"{total - stale - unreadable:,} of {total:,} threads are indexed"]
        if unreadable:
            details.append(f"{unreadable:,} cannot be read without their serde and key")
        if missing:
            details.append(f"{len(missing):,} of their vectors are still to be made")
        if missing or stale:
            details.append(f"searches or {FIX} complete the index")
        return "; ".join(details)

    def _load_tables(
        self, threads: Collection[int], meaning: SemanticQuery | None
    ) -> list[ThreadTable]:
        with self.index.database.read() as tx:
            model = meaning.model if meaning else None
            return scoring.load(tx, self._cache, queries.states(tx, threads), model)

    def _unembedded(self, coverage: Coverage, meaning: SemanticQuery) -> list[int]:
        if (items := coverage.items).size > MAX_SCORED:
            with self.index.database.read() as tx:
                return vectors.unembedded(tx, meaning.model, items)
        loaded = self._load_tables(coverage.states, meaning)
        return [item_id for table in loaded for item_id in table.unembedded]

    def _rank(
        self,
        scope: Scope,
        coverage: Coverage,
        question: Question,
        meaning: SemanticQuery | None,
        known: Sequence[BaseMessage],
        limit: int,
    ) -> SearchResults:
        items, threads = coverage.items, list(coverage.states)
        if items.size > MAX_SCORED:
            threads = self._shortlist(items, question, meaning, max(ranking.CANDIDATES, 3 * limit))
        with self.index.database.read() as tx:
            states = queries.states(tx, threads)
            loaded = scoring.load(tx, self._cache, states, meaning.model if meaning else None)
            named = question.with_speaker({name for table in loaded for name in table.speakers})
            terms = postings.query_terms(tx, items, named.words)
            held = postings.of_terms(tx, queries.item_set(states), terms.rarities)
        if not loaded:
            return SearchResults([])
        rows = np.concatenate([table.rows for table in loaded])
        times = rows[:, scoring.TIME]
        others = (times >= question.since) & (times < question.until) & ~_is_among(rows, known)
        # The same question, asked before, is not a result. It does show that its answer is related.
        eligible = others & ~np.isin(rows[:, scoring.TEXT_DIGEST], [digest(m.text) for m in known])
        if not eligible.any():
            return SearchResults([])
        words, near = scoring.by_words(rows, eligible, terms, held), None
        if meaning and named.text != question.text:
            meaning = meaning.source.query(named.text)
        if meaning:
            baseline = meaning.source.embedder.baseline
            near = scoring.by_meaning(rows, eligible, loaded, meaning.vector, baseline)
        scores = scoring.score(rows, named, words, near) * eligible
        best = _best_of_each_message(rows, scores, coverage.threads, by_text=bool(known))
        hits: list[Hit] = []
        while candidates := list(islice(best, min(limit, len(rows)) - len(hits))):
            hits += self._load_hits(scope, coverage, candidates)
        return SearchResults(hits, bool((scoring.related(rows, named, words, near) & others).any()))

    def _shortlist(
        self, items: ItemSet, question: Question, meaning: SemanticQuery | None, depth: int
    ) -> list[int]:
        """Return the threads that hold the best passages by words, by meaning and by date."""
        database, depth = self.index.database, min(depth, items.size)
        with database.read() as tx:
            terms = postings.query_terms(tx, items, question.words)
            if (times := (question.since, question.until)) != ALWAYS:
                items = replace(items, item_ids=queries.items_between(tx, items, *times))
            dated = queries.items_between(tx, items, *question.period) if question.period else []
            item_ids = dated[:depth]
            for within in [items, replace(items, item_ids=dated)] if dated else [items]:
                item_ids += postings.search(tx, within, terms, depth).scores
        if meaning:
            item_ids += meaning.nearest(items, depth)
        with database.read() as tx:
            return queries.threads_of(tx, item_ids)

    def _load_hits(
        self, scope: Scope, coverage: Coverage, candidates: Sequence[_Candidate]
    ) -> list[Hit]:
        """Load the candidates' messages, in the same order, if they are still stored."""
        numbers: defaultdict[int, list[int]] = defaultdict(list)
        for candidate in candidates:
            numbers[candidate.row[scoring.THREAD]].append(candidate.row[scoring.NUMBER])
        listed = {thread.id: thread for thread in coverage.threads}
        messages = {
            thread: self.source.load(
                replace(listed[thread], version=coverage.states[thread].version),
                coverage.states[thread].messages_key,
                wanted,
                for_model=not scope.is_unrestricted,
            )
            for thread, wanted in numbers.items()
        }
        hits = []
        for candidate in candidates:
            row = candidate.row
            if message := messages[row[scoring.THREAD]].get(row[scoring.NUMBER]):
                hit = Hit(
                    message=message,
                    thread_id=listed[row[scoring.THREAD]].thread_id,
                    at=self._storage.clock.moment(row[scoring.TIME]),
                    score=candidate.score,
                    thread=row[scoring.THREAD],
                    number=row[scoring.NUMBER],
                    place=candidate.place,
                    span=(row[scoring.START], row[scoring.STOP]),
                )
                hits.append(hit)
        return hits


def _job_group(scope: Scope) -> tuple[str | None, ...]:
    """Searches that cover the same threads share one background job."""
    if scope.user_id or scope.history_key:
        return scope.user_id, scope.history_key
    return (scope.thread_id,)


def _is_among(rows: Integers, messages: Sequence[BaseMessage]) -> scoring.Mask:
    """Match by id or, for a replayed copy and a message with no id, by text."""
    texts = [digest(m.text) for m in messages if not m.id or is_replayed(m)]
    ids = [digest(message.id) for message in messages if message.id]
    return np.isin(rows[:, scoring.ID_DIGEST], ids) | np.isin(rows[:, scoring.TEXT_DIGEST], texts)


def _best_of_each_message(
    rows: Integers, scores: Floats, threads: Sequence[ListedThread], *, by_text: bool
) -> Iterator[_Candidate]:
    """Yield passages, the best and then the newest first.

    A message that is in several copies of a thread counts once. With `by_text`, so does one that
    was said again.
    """
    owners, seen = {thread.id: (thread.user_id, thread.history_key) for thread in threads}, set()
    places = np.flatnonzero(scores > 0)
    order = (
        -rows[places, scoring.NUMBER],
        rows[places, scoring.THREAD],
        -rows[places, scoring.TIME],
    )
    for place in places[np.lexsort((*order, -scores[places].round(5)))].tolist():
        row = rows[place].tolist()
        identity = row[scoring.ID_DIGEST] or (row[scoring.TIME], row[scoring.NUMBER])
        key = (owners[row[scoring.THREAD]], row[scoring.TEXT_DIGEST], None if by_text else identity)
        if key not in seen:
            seen.add(key)
            yield _Candidate(row, place, round(float(scores[place]), 5))
