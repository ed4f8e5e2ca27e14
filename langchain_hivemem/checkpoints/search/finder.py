"""Finding messages in the index, and loading them from their threads."""

import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, islice
from time import monotonic

import numpy as np
from langchain_core.embeddings import Embeddings
from langchain_core.messages import AIMessage, BaseMessage

from langchain_hivemem.checkpoints.conversation import ThreadConversation
from langchain_hivemem.checkpoints.search import queries, scoring, tables
from langchain_hivemem.checkpoints.search.index import NARROW, ConversationIndex, Coverage, scope_of
from langchain_hivemem.checkpoints.search.indexing import version_of
from langchain_hivemem.checkpoints.search.passages import digest
from langchain_hivemem.checkpoints.search.queries import SearchedThread
from langchain_hivemem.checkpoints.search.question import ALWAYS, Question
from langchain_hivemem.checkpoints.search.results import Findings, Hit
from langchain_hivemem.checkpoints.search.scope import SearchScope
from langchain_hivemem.checkpoints.search.tables import Numbers
from langchain_hivemem.checkpoints.storage.codec import UnreadableThread
from langchain_hivemem.checkpoints.storage.thread import Storage
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.messages.turns import is_replayed
from langchain_hivemem.search import backlog, keyword_search
from langchain_hivemem.search.queries import postings, vectors
from langchain_hivemem.search.queries.scope import Scope
from langchain_hivemem.search.ranking import CANDIDATES
from langchain_hivemem.search.semantic_search import FEW_TEXTS, SemanticQuery

_REFERENCE = re.compile(r"m(\d{1,18})\.(\d{1,18})")

_Place = tuple[list[int], int, float]
"""A passage's row, its place in the tables, and its score."""


class MessageFinder:
    def __init__(
        self, storage: Storage, messages_key: str, embeddings: Embeddings | None, chroma: object
    ) -> None:
        self._storage = storage
        self.index = ConversationIndex(storage, messages_key, embeddings, chroma)

    def find(
        self,
        scope: SearchScope,
        query: str,
        *,
        limit: int = 10,
        since: int | None = None,
        until: int | None = None,
        known: Iterable[BaseMessage] = (),
        patience: float = backlog.PATIENCE_SECONDS,
    ) -> Findings:
        """Return the best messages. Beside the `known` ones of a prompt, no text is given twice.

        `patience` is about how many seconds to spend on what is not indexed yet.
        """
        start, question = monotonic(), Question.of(query, self._storage.clock, since, until)
        with backlog.paused():
            coverage, has_words = self.index.current(scope, question.words, start + patience * 0.75)
            if has_words and not coverage.scope.items:
                return Findings([])
            meaning = self.index.semantic.query(question.text) if self.index.semantic else None
        coverage, behind = self._caught_up(scope, coverage, has_words, meaning, start + patience)
        with backlog.paused():
            found = self._ranked(coverage, question, meaning, list(known), limit)
        return replace(found, behind=behind)

    def around(self, scope: SearchScope, reference: str, before: int, after: int) -> list[Hit]:
        """Return a message and those beside it, whole and in order, or none if it is not there.

        `reference` is a hit's, or a message's id.
        """
        deadline = monotonic() + backlog.PATIENCE_SECONDS
        coverage, _ = self.index.current(scope, "", deadline)
        named, threads = _REFERENCE.fullmatch(reference), list(coverage.states)
        column, wanted = tables.ID_DIGEST, digest(reference) or -1
        if named and int(named[1]) in threads:
            threads, column, wanted = [int(named[1])], tables.NUMBER, int(named[2])
        with self.index.database.read() as tx:
            loaded = tables.load(tx, self._storage.cache, queries.states(tx, threads), None)
        for table in loaded:
            firsts = np.flatnonzero(table.rows[:, tables.START] == 0)
            for at in np.flatnonzero(table.rows[firsts, column] == wanted):
                places = firsts[max(at - before, 0) : at + after + 1].tolist()
                hits = self._loaded(coverage, [(table.rows[p].tolist(), p, 0.0) for p in places])
                return [replace(hit, span=(0, len(hit.message.text))) for hit in hits]
        return []

    def _caught_up(
        self,
        scope: SearchScope,
        coverage: Coverage,
        has_words: bool,
        meaning: SemanticQuery | None,
        deadline: float,
    ) -> tuple[Coverage, str | None]:
        """Make a few missing vectors, or wait for a backlog. Say what is still behind."""
        if not has_words:
            self.index.complete_behind(
                scope, meaning.model if meaning else None, deadline, sys.maxsize
            )
            coverage = self.index.coverage(scope)
            if coverage.stale:
                return coverage, "words and meaning" if meaning else "words"
            return coverage, self._lacking(coverage, meaning)
        if meaning and (missing := self._unembedded(coverage, meaning)):
            if len(missing) > FEW_TEXTS:
                self.index.complete_behind(scope, meaning.model, deadline, len(missing))
                return coverage, self._lacking(coverage, meaning)
            meaning.source.embed_missing(meaning.model, missing)
        return coverage, None

    def _lacking(self, coverage: Coverage, meaning: SemanticQuery | None) -> str | None:
        return "meaning" if meaning and self._unembedded(coverage, meaning) else None

    def _unembedded(self, coverage: Coverage, meaning: SemanticQuery) -> list[int]:
        with backlog.paused(), self.index.database.read() as tx:
            if coverage.scope.items > NARROW:
                return vectors.unembedded(tx, meaning.model, coverage.scope)
            states = queries.states(tx, coverage.states)
            loaded = tables.load(tx, self._storage.cache, states, meaning.model)
        return [item_id for table in loaded for item_id in table.unembedded]

    def _ranked(
        self,
        coverage: Coverage,
        question: Question,
        meaning: SemanticQuery | None,
        known: Sequence[BaseMessage],
        limit: int,
    ) -> Findings:
        scope, threads = coverage.scope, list(coverage.states)
        if scope.items > NARROW:
            threads = self._likeliest(scope, question, meaning, max(CANDIDATES, 3 * limit))
        with self.index.database.read() as tx:
            states = queries.states(tx, threads)
            loaded = tables.load(
                tx, self._storage.cache, states, meaning.model if meaning else None
            )
            named = question.naming({name for table in loaded for name in table.speakers})
            weights = keyword_search.weigh(tx, scope, named.words)
            held = postings.of_terms(tx, scope_of(states), weights.rarities)
        if not loaded:
            return Findings([])
        rows = np.concatenate([table.rows for table in loaded])
        times = rows[:, tables.TIME]
        others = (times >= question.since) & (times < question.until) & ~_is_among(rows, known)
        # The same question, asked before, is no result. It does show that its answer is related.
        eligible = others & ~np.isin(rows[:, tables.TEXT_DIGEST], [digest(m.text) for m in known])
        if not eligible.any():
            return Findings([])

        words, near = scoring.by_words(rows, eligible, weights, held), None
        if meaning and named.text != question.text:
            meaning = meaning.source.query(named.text)
        if meaning:
            baseline = meaning.source.embedder.baseline
            near = scoring.by_meaning(rows, eligible, loaded, meaning.vector, baseline)
        scores = scoring.total(rows, named, words, near) * eligible
        best = _best_of_each_message(rows, scores, coverage.threads, by_text=bool(known))
        hits: list[Hit] = []
        while places := list(islice(best, min(limit, len(rows)) - len(hits))):
            hits += self._loaded(coverage, places)
        return Findings(hits, bool((scoring.related(rows, named, words, near) & others).any()))

    def _likeliest(
        self, scope: Scope, question: Question, meaning: SemanticQuery | None, depth: int
    ) -> list[int]:
        """Return the threads of the best passages by words, by meaning and by date."""
        database, depth = self.index.database, min(depth, scope.items)
        with database.read() as tx:
            weights = keyword_search.weigh(tx, scope, question.words)
            if (times := (question.since, question.until)) != ALWAYS:
                scope = replace(scope, item_ids=queries.items_between(tx, scope, *times))
            dated = queries.items_between(tx, scope, *question.period) if question.period else []
            item_ids = dated[:depth]
            for within in [scope, replace(scope, item_ids=dated)] if dated else [scope]:
                item_ids += keyword_search.search(tx, within, weights, depth).scores
        if meaning:
            item_ids += meaning.nearest(scope, depth, use_index=not self.index.in_memory)
        with database.read() as tx:
            return queries.threads_of(tx, item_ids)

    def _loaded(self, coverage: Coverage, places: Sequence[_Place]) -> list[Hit]:
        """Return the messages of some passages, in the same order, if they are still there."""
        by_thread = sorted((row[tables.THREAD], row[tables.NUMBER]) for row, *_ in places)
        listed = {thread.id: thread for thread in coverage.threads}
        messages: dict[tuple[int, int], BaseMessage] = {}
        for thread, pairs in groupby(by_thread, key=lambda pair: pair[0]):
            with suppress(UnreadableThread, ArgumentError):
                found = self._messages(coverage, listed[thread], [number for _, number in pairs])
                messages |= {(thread, number): message for number, message in found.items()}
        return [
            Hit(
                *(message, listed[row[tables.THREAD]].thread_id),
                *(self._storage.clock.moment(row[tables.TIME]), score),
                *(row[tables.THREAD], row[tables.NUMBER], place),
                span=(row[tables.START], row[tables.STOP]),
            )
            for row, place, score in places
            if (message := messages.get((row[tables.THREAD], row[tables.NUMBER])))
        ]

    def _messages(
        self, coverage: Coverage, listed: SearchedThread, numbers: Collection[int]
    ) -> Mapping[int, BaseMessage]:
        state = coverage.states[listed.id]
        with self._storage.existing(listed.thread_id) as thread:
            if not thread or thread.row.id != listed.id or not (saved := thread.checkpoint("")):
                return {}
            conversation = ThreadConversation(
                thread, saved, state.messages_key, self._storage.clock
            )
            if state.version != version_of(thread.row.revision, saved.id):
                numbers = set(numbers).intersection(conversation.numbers())
            if not coverage.is_operator:
                numbers = set(numbers).difference(_refused(conversation))
            return {entry.number: entry.message for entry in conversation.entries(list(numbers))}


def _refused(conversation: ThreadConversation) -> Iterator[int]:
    """Yield what a failed run left unanswered. A guard may have kept it from the model."""
    if not conversation.has_next_step() or conversation.is_waiting():
        return
    for number in reversed(conversation.numbers()):
        if isinstance(conversation.entries([number])[0].message, AIMessage):
            return
        yield number


def _is_among(rows: Numbers, messages: Sequence[BaseMessage]) -> scoring.Mask:
    """Match by id, or by text where the id is another: a replayed copy's, or none."""
    texts = [digest(m.text) for m in messages if not m.id or is_replayed(m)]
    ids = [digest(message.id) for message in messages if message.id]
    return np.isin(rows[:, tables.ID_DIGEST], ids) | np.isin(rows[:, tables.TEXT_DIGEST], texts)


def _best_of_each_message(
    rows: Numbers, scores: tables.Floats, threads: Sequence[SearchedThread], *, by_text: bool
) -> Iterator[_Place]:
    """Yield passages, best and then newest first. A message in a copy of a thread counts once.

    With `by_text`, so does one that was said again.
    """
    owners, seen = {thread.id: thread.owner for thread in threads}, set()
    places = np.flatnonzero(scores > 0)
    order = (-rows[places, tables.NUMBER], rows[places, tables.THREAD], -rows[places, tables.TIME])
    for place in places[np.lexsort((*order, -scores[places].round(5)))].tolist():
        row = rows[place].tolist()
        identity = row[tables.ID_DIGEST] or (row[tables.TIME], row[tables.NUMBER])
        key = (owners[row[tables.THREAD]], row[tables.TEXT_DIGEST], None if by_text else identity)
        if key not in seen:
            seen.add(key)
            yield row, place, round(float(scores[place]), 5)
