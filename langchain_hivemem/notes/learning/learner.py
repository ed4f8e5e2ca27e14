"""Learning in the background: a run queues what was said, and the worker processes the queue."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from hashlib import blake2b

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.base import SerializerProtocol

from langchain_hivemem.compat.runs import current_config, is_in_tool, run_checkpointer
from langchain_hivemem.core.lifecycle import UserErased
from langchain_hivemem.core.scope import Scope
from langchain_hivemem.core.worker import Job
from langchain_hivemem.errors import StorageError
from langchain_hivemem.messages.llm import split_text
from langchain_hivemem.messages.turns import starts_turn
from langchain_hivemem.notes.learning import extraction, queue
from langchain_hivemem.notes.learning.extraction import Remark, newest_turn, remarks, was_cut_short
from langchain_hivemem.notes.learning.queue import Batch, LearningQueue, QueueDataset, QueuedMessage
from langchain_hivemem.notes.notebook import Notebook
from langchain_hivemem.utils.text import json_from_stored, json_to_stored

logger = logging.getLogger(__name__)

_MAX_FAILURES_IN_A_ROW = 3
_PART_CHARACTERS = 15_000
_RETRY_SECONDS = 60
_PATIENCE_SECONDS = 60  # How long to wait for another worker that has claimed the same user.
_POLL_SECONDS = 0.2


class Learner:
    def __init__(self, notes: Notebook, llm: object) -> None:
        self._notes = notes
        self._model = extraction.learning_model(llm)
        self._queue = LearningQueue(notes.catalog.database, notes.project)
        self._ciphers: dict[str, SerializerProtocol] = {}
        self._storage = notes.catalog.storage
        self._lock = threading.Lock()
        self._jobs: list[Job] = []
        self._retry: Job | None = None
        self._due_by = 0
        """When it was last woken. It takes no later messages, so `wait` ends on a busy server."""
        if not self._queue.is_empty():
            self._wake()

    def queue_turn(
        self, notes: Notebook, messages: Sequence[BaseMessage], *, run_ended: bool
    ) -> None:
        """Queue the newest turn, before each model call and at the run's end. Then learn it."""
        began = notes.scope.started_at
        try:
            queued = self._to_queue(notes.user_id, messages, run_ended)
            if not run_ended and (not queued or self._queue.has_seen(notes.user_id, queued[-1])):
                return  # Most calls in a tool loop add no words, and need no write.
            self._queue.add(
                notes.user_id,
                notes.scope.thread_id or notes.session_now(),
                queued,
                began=began,
                run_ended=run_ended,
            )
        except UserErased:
            return
        except StorageError as error:
            logger.warning("This turn could not be queued for learning: %s", error)
            return
        if run_ended:
            self._wake()
        else:
            self._wake_later()

    def wait(self) -> None:
        """Return once all that is due has been tried. What failed stays in the queue."""
        while jobs := [job for job in self._jobs if not job.wait(0)]:
            jobs[0].wait()
        if self._retry:
            self._retry.cancel()

    def _to_queue(
        self, user_id: str | None, messages: Sequence[BaseMessage], run_ended: bool
    ) -> list[QueuedMessage]:
        """Return what may be new to the queue, which ignores what it has seen."""
        start = len(messages) - len(newest_turn(messages))
        earlier, first = messages[:start], messages[start : start + 1]
        question = self._newest([*earlier, *first]) if any(map(starts_turn, first)) else []
        if run_ended and question and not self._queue.has_seen(user_id, question[0]):
            return []  # It reached no model: a guard may have refused it, or not redacted it yet.
        # The last words of a run that stopped in a tool were not queued. Its question was, which
        # tells it from a history that was handed in.
        unfinished = self._newest(earlier) if was_cut_short(earlier) else []
        is_ours = unfinished and self._queue.has_seen(user_id, unfinished[0])
        return [*(unfinished if is_ours else ()), *self._newest(messages)]

    def _newest(self, messages: Sequence[BaseMessage]) -> list[QueuedMessage]:
        """Return what was said in the newest turn of some messages, ready to be queued."""
        turn, config, clock = newest_turn(messages), current_config(), self._notes.clock
        said = remarks(turn, clock.moment(clock.now()))
        if is_in_tool(config):  # A subagent's task was written by a model, not by the user.
            said = [replace(remark, role="assistant") for remark in said]
        scope = Scope.of(config)
        # This stands for the id of a message that has none, as text given to a deep agent.
        place = [scope.thread_id or scope.started_at, len(messages) - len(turn)]
        return [message for one in said for message in self._encoded(one, one.id or place)]

    def _encoded(self, remark: Remark, key: object) -> Iterator[QueuedMessage]:
        """Yield a remark in parts, encrypted if the run's checkpoints are."""
        serde = getattr(run_checkpointer(current_config()), "serde", None)
        for number, text in enumerate(split_text(remark.text, _PART_CHARACTERS)):
            identity = json_to_stored([self._notes.project, key, number, text])
            fields = asdict(replace(remark, text=text, session=self._notes.session))
            if fields["session"] is None:
                del fields["session"]
            encoding, data = queue.PLAIN, json_to_stored(fields)
            if serde is not None:
                encoding, data = serde.dumps_typed(data)
                self._ciphers = {**self._ciphers, encoding: serde}
            yield QueuedMessage(blake2b(identity, digest_size=16).digest(), encoding, data)

    def _decoded(self, message: QueuedMessage) -> Remark:
        data = message.data
        if message.encoding != queue.PLAIN:
            data = self._ciphers[message.encoding].loads_typed((message.encoding, data))
        return Remark(**json_from_stored(data))

    def _wake(self) -> None:
        """Have the worker learn everything that is due now."""
        with self._lock:
            self._due_by = queue.now()
            jobs = [job for job in self._jobs if not job.wait(0)]
            if all(job.has_started for job in jobs):  # One that has not will see the new time.
                jobs.append(self._storage.worker.submit(self._work, calls_model=True))
            self._jobs = jobs

    def _wake_later(self) -> None:
        """Come back for what failed, and for the questions of runs that never end."""
        # One job serves the process, because a server may build its middleware for each request.
        key = ("learn", self._queue.database.location, self._queue.project, *sorted(self._ciphers))
        if (retry := self._storage.worker.find(key)) and retry.has_started:
            retry.wait()
        if self._storage.worker.find(key) is None:
            self._retry = self._storage.worker.submit(self._wake, key=key, delay=_RETRY_SECONDS)

    def _work(self) -> None:
        try:
            QueueDataset(self._storage).sweep()
            self._work_off(self._due_by)
            if not self._queue.is_empty():
                self._wake_later()
        except StorageError as error:
            logger.warning("Learning stopped, and continues after the next run: %s", error)

    def _work_off(self, due_by: int) -> None:
        """Learn from all that is due, unless the model seems to be down."""
        failures, deadline = 0, time.monotonic() + _PATIENCE_SECONDS
        encodings = {queue.PLAIN, *self._ciphers}
        while failures < _MAX_FAILURES_IN_A_ROW:
            if batch := self._queue.claim(due_by, encodings):
                failures = 0 if self._learn(batch, due_by) else failures + 1
            elif time.monotonic() < deadline and self._queue.has_unclaimed(due_by, encodings):
                time.sleep(_POLL_SECONDS)
            else:
                return

    def _learn(self, batch: Batch, due_by: int) -> bool:
        notes = replace(self._notes, scope=Scope(batch.user_id), session=batch.session)
        try:
            said = [self._decoded(message) for message in batch.messages]
            notes = replace(notes, session=said[-1].session or batch.session)
            extraction.learn(notes, said, self._model, lambda tx: self._queue.finish(tx, batch))
        except queue.ClaimLost:
            pass
        except Exception as error:  # Each provider has its own.
            logger.warning("Learning failed, and will be tried again: %.300r", error)
            self._queue.put_back(batch, due_by)
            return False
        return True
