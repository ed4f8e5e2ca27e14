"""Learning in the background: a run adds its turn to the queue, and the `Worker` processes it."""

import logging
import threading
import time
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import accumulate

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langgraph.checkpoint.serde.base import SerializerProtocol

from langchain_hivemem.compat.runs import current_config, is_in_tool, run_checkpointer
from langchain_hivemem.core.forgotten import LEARNING_LOCK, message_digest
from langchain_hivemem.core.lifecycle import UserErased
from langchain_hivemem.core.scope import Scope
from langchain_hivemem.core.worker import Job
from langchain_hivemem.errors import StorageError
from langchain_hivemem.messages.llm import UnusableReply, split_text
from langchain_hivemem.messages.turns import speaker_role, starts_turn
from langchain_hivemem.notes.learning import queue
from langchain_hivemem.notes.learning.extraction import (
    TranscriptEntry,
    learn_from_transcript,
    learning_model,
    make_transcript,
    may_hold_notes,
)
from langchain_hivemem.notes.learning.queue import (
    UNENCRYPTED,
    ClaimedBatch,
    ClaimLost,
    LearningQueue,
    QueueDataset,
    QueuedMessage,
)
from langchain_hivemem.notes.notebook import Notebook, NoteRules
from langchain_hivemem.utils.concurrency import call_with_timeout
from langchain_hivemem.utils.text import json_from_stored, json_to_stored

logger = logging.getLogger(__name__)

_MAX_CONSECUTIVE_FAILURES = 3
_MAX_PART_CHARACTERS = 15_000
# How much of one turn is queued. This limits the model calls that it costs.
_MAX_USER_BYTES = 120_000
_MAX_ASSISTANT_BYTES = 60_000
_RETRY_SECONDS = 60
_FIRST_RECONNECT_SECONDS = 1  # This doubles while the database fails, up to `_RETRY_SECONDS`.
_CLAIM_WAIT_SECONDS = 60  # How long to wait for another job that has claimed the same user.
_POLL_SECONDS = 0.2
_MODEL_SECONDS = 9 * 60  # A call that hangs counts as failed before its claim expires.
_RELEASE_SECONDS = 2


@dataclass(frozen=True)
class _NoteOptions:
    """How a message's notes are saved. It is queued too, because any `Learner` may learn it."""

    session: str | None
    author: str | None
    retention: int | None
    shares_facts: bool


@dataclass
class _JobState:
    batch: ClaimedBatch | None = None
    is_abandoned: bool = False


class Learner:
    """Queues the turns of one middleware's runs, and learns from its project's queue.

    Args:
        shares_facts: Learn facts about the person in a run with no user, although they are shared.
    """

    def __init__(self, notebook: Notebook, llm: object, *, shares_facts: bool) -> None:
        # What is in the queue has passed the rules of the run that queued it.
        self._notebook = replace(notebook, rules=NoteRules())
        self._options = _NoteOptions(
            notebook.session, notebook.author, notebook.retention, shares_facts
        )
        self._model = learning_model(llm)
        self._storage = notebook.catalog.storage
        self._queue = LearningQueue(self._storage.database, notebook.project)
        self._serializers: dict[str, SerializerProtocol] = {}
        """The serializers of the runs' checkpointers, by encoding. They may encrypt."""
        self._lock = threading.Lock()
        self._jobs: list[Job] = []
        self._timers: list[Job] = []
        self._reconnect_seconds = 0
        """The delay after the last job, if the database stopped it."""
        self._due_by = 0
        """Jobs take no messages that are due later, so that `wait` returns on a busy server."""
        if not self._queue.is_empty():
            self._start_job()

    def queue_turn(self, scope: Scope, messages: Sequence[BaseMessage], *, run_ended: bool) -> None:
        """Queue the newest turn. Call this before each model call, and when the run has ended."""
        try:
            queued = self._messages_to_queue(scope, messages, run_ended)
            if not run_ended and (not queued or self._queue.contains(scope, queued[-1])):
                return  # Most calls in a tool loop add no text, and need no write.
            # The messages are queued under their thread, so that deleting it deletes them too.
            session = scope.thread_id or self._notebook.current_session()
            self._queue.add(scope, session, queued, run_ended=run_ended)
        except UserErased:
            return
        except StorageError as error:
            logger.warning("This turn could not be queued for learning: %s", error)
            return
        if run_ended:
            self._start_job()
        else:
            self._schedule_retry()

    def wait(self, deadline: float) -> None:
        """Wait until every message that is due has been tried. What is not learned stays queued."""
        if self._reconnect_seconds and _unfinished(self._timers):
            self._start_job()  # The database may be back.
        while job := self._next_to_wait_for():
            job.wait_or_abandon(deadline)

    # Queueing, which happens in the run

    def _messages_to_queue(
        self, scope: Scope, messages: Sequence[BaseMessage], run_ended: bool
    ) -> list[QueuedMessage]:
        """Return the messages that may be new. The queue ignores those that it already has."""
        start = _newest_turn_start(messages)
        if run_ended and any(map(starts_turn, messages[start : start + 1])):
            question = self._encode_newest_turn(scope, messages[: start + 1])
            if question and not self._queue.contains(scope, question[0]):
                # No model saw this question. A guard may have rejected it before it was redacted.
                return []
        unfinished = []
        if _ends_in_tool_call(earlier := messages[:start]):
            # The previous run failed or was not resumed, so its last text was never queued. If its
            # question was not queued either, the turn is history that the caller passed in.
            previous_turn = self._encode_newest_turn(scope, earlier)
            if previous_turn and self._queue.contains(scope, previous_turn[0]):
                unfinished = previous_turn
        return [*unfinished, *self._encode_newest_turn(scope, messages, run_ended=run_ended)]

    def _encode_newest_turn(
        self, scope: Scope, messages: Sequence[BaseMessage], *, run_ended: bool = False
    ) -> list[QueuedMessage]:
        start, clock = _newest_turn_start(messages), self._notebook.clock
        transcript = make_transcript(messages[start:], clock.moment(clock.now()))
        is_subagent = is_in_tool(current_config())  # A model wrote its task, and not the user.
        # This identifies a message that has no id, such as plain text passed to a deep agent.
        position = [scope.thread_id or scope.started_at, start]
        parts: dict[str, list[QueuedMessage]] = {"user": [], "assistant": []}
        turn_digest = b""
        for entry in transcript:
            author = "assistant" if is_subagent else entry.role
            if author == "user" or not turn_digest:
                turn_digest = message_digest(entry.id, entry.text)
            parts[entry.role] += self._encode(
                replace(entry, role=author), entry.id or position, turn_digest, scope.tenant_id
            )
        return [
            *_first_and_last(parts["user"], _MAX_USER_BYTES, has_end=True),
            *_first_and_last(parts["assistant"], _MAX_ASSISTANT_BYTES, has_end=run_ended),
        ]

    def _encode(
        self, entry: TranscriptEntry, message_key: object, turn_digest: bytes, tenant_id: str | None
    ) -> Iterator[QueuedMessage]:
        """Yield an entry in parts. They are encrypted if the run's checkpoints are."""
        serializer = getattr(run_checkpointer(current_config()), "serde", None)
        for number, text in enumerate(split_text(entry.text, _MAX_PART_CHARACTERS)):
            fields = asdict(replace(entry, text=text)) | asdict(self._options)
            encoding, data = UNENCRYPTED, json_to_stored(fields)
            if serializer is not None:
                encoding, data = serializer.dumps_typed(data)
                # The dict is replaced, because a job may be iterating over it.
                self._serializers = {**self._serializers, encoding: serializer}
            identity = json_to_stored([self._notebook.project, message_key, number, text])
            identity += (tenant_id or "").encode()
            digest = self._storage.database.cipher.digest(identity)
            yield QueuedMessage(digest, encoding, data, turn_digest)

    def _decode(self, message: QueuedMessage) -> tuple[TranscriptEntry, _NoteOptions]:
        data = message.data
        if message.encoding != UNENCRYPTED:
            data = self._serializers[message.encoding].loads_typed((message.encoding, data))
        fields = json_from_stored(data)
        # A message that format 2 queued lacks some of the options.
        defaults = asdict(replace(self._options, session=None, shares_facts=False))
        options = _NoteOptions(**{name: fields.pop(name, defaults[name]) for name in defaults})
        return TranscriptEntry(**fields), options

    # Scheduling

    def _start_job(self) -> None:
        """Have the worker learn from every message that is due."""
        with self._lock:
            self._due_by = queue.now()
            jobs = _unfinished(self._jobs)
            # A job that has not started yet will read the new time, so it is enough.
            if all(job.has_started for job in jobs):
                state, worker = _JobState(), self._storage.worker
                run, abandon = partial(self._run_job, state), partial(self._abandon, state)
                jobs.append(worker.submit(run, calls_model=True, on_abandon=abandon))
            self._jobs = jobs

    def _schedule_retry(self, seconds: float | None = None) -> None:
        """Start a job later, for messages that failed and for those of runs that never end."""
        # One timer serves the process, because a server may build its middleware for each request.
        encodings = frozenset(self._serializers)
        key = ("learn", self._storage.database.location, self._queue.project, encodings, seconds)
        worker = self._storage.worker
        if (timer := worker.find(key)) and timer.has_started:
            timer.wait()  # It has already fired, so it does not cover these messages.
        if worker.find(key) is None:
            timer = worker.submit(self._start_job, key=key, delay=seconds or _RETRY_SECONDS)
            with self._lock:
                self._timers = [*_unfinished(self._timers), timer]

    def _abandon(self, state: _JobState) -> None:
        """Let any process take the messages of a job that closing no longer waits for."""
        state.is_abandoned = True
        if batch := state.batch:
            logger.warning("Learning did not finish in time. Its messages stay in the queue.")
            with suppress(StorageError, TimeoutError):
                call_with_timeout(_RELEASE_SECONDS, partial(self._queue.release, batch))

    def _next_to_wait_for(self) -> Job | None:
        """Cancel the timers. A job can add a timer, and a timer that has fired adds a job."""
        with self._lock:
            for timer in self._timers:
                timer.cancel()
            return next(iter(_unfinished([*self._timers, *self._jobs])), None)

    # Learning, which happens in the background

    def _run_job(self, state: _JobState) -> None:
        try:
            QueueDataset(self._storage).sweep()
            self._process_queue(state, self._due_by)
            if not state.is_abandoned and not self._queue.is_empty():
                self._schedule_retry()
        except StorageError as error:
            if state.is_abandoned:
                return
            if not self._reconnect_seconds:
                logger.warning("Learning stopped, and continues when the database works: %s", error)
            seconds = 2 * self._reconnect_seconds or _FIRST_RECONNECT_SECONDS
            self._reconnect_seconds = min(seconds, _RETRY_SECONDS)
            self._schedule_retry(self._reconnect_seconds)
        else:
            self._reconnect_seconds = 0

    def _process_queue(self, state: _JobState, due_by: int) -> None:
        """Learn from every message that is due. Stop early if the model seems to be down."""
        failures, deadline = 0, time.monotonic() + _CLAIM_WAIT_SECONDS
        encodings = {UNENCRYPTED, *self._serializers}
        while failures < _MAX_CONSECUTIVE_FAILURES and not state.is_abandoned:
            with self._queue.claim(due_by, encodings) as batch:
                state.batch = batch
                if batch:
                    failures = 0 if self._learn_from_batch(batch, due_by) else failures + 1
                    continue
            if time.monotonic() > deadline or not self._queue.has_unclaimed(due_by, encodings):
                return
            time.sleep(_POLL_SECONDS)

    def _learn_from_batch(self, batch: ClaimedBatch, due_by: int) -> bool:
        """Learn as the user whose run queued the messages. Return False if it failed."""
        try:
            transcript, options = zip(*map(self._decode, batch.messages), strict=True)
            allows_facts = bool(batch.scope.user_id) or all(each.shares_facts for each in options)
            notebook = replace(
                self._notebook,
                scope=batch.scope,
                session=options[-1].session or batch.session,
                author=options[-1].author,
                retention=options[-1].retention,
            )
            if not may_hold_notes(transcript):
                self._skip(batch)
                return True
            learn = partial(
                learn_from_transcript,
                notebook,
                transcript,
                self._model,
                guard=lambda tx: self._queue.finish(tx, batch),
                allows_facts=allows_facts,
            )
            call_with_timeout(_MODEL_SECONDS, learn)
        except ClaimLost:  # If only some of its messages were deleted, the rest are tried again.
            self._queue.release(batch)
        except StorageError:
            self._queue.release_failed(batch, due_by, was_answered=False)
            raise
        except Exception as error:  # Each provider raises its own exception types.
            self._handle_failure(batch, due_by, error)
            return False
        return True

    def _skip(self, batch: ClaimedBatch) -> None:
        try:
            with self._storage.database.write(LEARNING_LOCK) as tx:
                self._queue.finish(tx, batch)
        except ClaimLost:
            self._queue.release(batch)

    def _handle_failure(self, batch: ClaimedBatch, due_by: int, error: Exception) -> None:
        was_answered = isinstance(error, UnusableReply)
        if was_answered and not batch.has_quick_retries:
            logger.warning("Learning failed again, so these messages are skipped: %s", error)
            self._skip(batch)
        else:
            logger.warning("Learning failed, and will be tried again: %.300r", error)
            self._queue.release_failed(batch, due_by, was_answered=was_answered)


def _unfinished(jobs: Sequence[Job]) -> list[Job]:
    return [job for job in jobs if not job.wait(0)]


def _first_and_last(
    parts: Sequence[QueuedMessage], max_bytes: int, *, has_end: bool
) -> list[QueuedMessage]:
    """Return the parts at the start and at the end of a text that fit in `max_bytes`.

    Without `has_end`, more parts may follow, so half of the space is kept for them.
    """
    sizes = [len(part.data) for part in parts]
    head = max(bisect_right(list(accumulate(sizes)), max_bytes // 2), 1)
    bytes_left = max_bytes - sum(sizes[:head]) if has_end else 0
    tail = bisect_right(list(accumulate(reversed(sizes[head:]))), bytes_left)
    return [*parts[:head], *parts[len(parts) - tail :]]


def _newest_turn_start(messages: Sequence[BaseMessage]) -> int:
    """Return the index of the first message in the last run of consecutive human messages."""
    indexes = reversed(range(len(messages)))
    start = next((index for index in indexes if speaker_role(messages[index]) == "user"), 0)
    while start and speaker_role(messages[start - 1]) == "user":
        start -= 1
    return start


def _ends_in_tool_call(messages: Sequence[BaseMessage]) -> bool:
    last = messages[-1] if messages else None
    return isinstance(last, ToolMessage) or (isinstance(last, AIMessage) and bool(last.tool_calls))
