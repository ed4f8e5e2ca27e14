"""Learning in the background: a run queues what was said, and threads work the queue off."""

import logging
import threading
import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from contextvars import Context
from dataclasses import asdict, replace
from hashlib import blake2b
from weakref import WeakSet, WeakValueDictionary

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.base import SerializerProtocol

from langchain_hivemem.compat.runs import (
    before_exit,
    current_config,
    is_in_tool,
    run_checkpointer,
    run_start,
)
from langchain_hivemem.core.scope import thread_of
from langchain_hivemem.database.erasures import UserErased
from langchain_hivemem.errors import StorageError
from langchain_hivemem.messages.llm import parts
from langchain_hivemem.messages.turns import starts_turn
from langchain_hivemem.notes.learning import extraction, queue
from langchain_hivemem.notes.learning.extraction import Remark, newest_turn, remarks, was_cut_short
from langchain_hivemem.notes.learning.queue import Batch, LearningQueue, QueuedMessage
from langchain_hivemem.notes.notebook import Notebook
from langchain_hivemem.utils.text import json_from_stored, json_to_stored

logger = logging.getLogger(__name__)

_MAX_THREADS = 4
_MAX_FAILURES_IN_A_ROW = 3
_PART_CHARACTERS = 15_000
_RETRY_SECONDS = 60
_PATIENCE_SECONDS = 60  # How long to wait for another worker that has claimed the same user.
_POLL_SECONDS = 0.2
_SWEEP_INTERVAL = 3600_000_000

_learners: "WeakSet[Learner]" = WeakSet()
# For the whole process, because a server may build its middleware for each request.
_timers: WeakValueDictionary[Hashable, threading.Timer] = WeakValueDictionary()
_next_sweeps: dict[Hashable, int] = {}


def _wait_for_all() -> None:
    for learner in list(_learners):
        learner.wait()


before_exit(_wait_for_all)  # A model's client and the vector index may need a thread pool.


class Learner:
    def __init__(self, notes: Notebook, llm: object) -> None:
        self._notes = notes
        self._model = extraction.learning_model(llm)
        self._queue = LearningQueue(notes.catalog.database, notes.project)
        self._ciphers: dict[str, SerializerProtocol] = {}
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._ending: set[threading.Thread] = set()
        self._timer: threading.Timer | None = None
        self._due_by = 0
        """When it was last woken. It takes no later messages, so `wait` ends on a busy server."""
        _learners.add(self)
        if not self._queue.is_empty():
            self._wake()

    def hear(self, notes: Notebook, messages: Sequence[BaseMessage], *, run_ended: bool) -> None:
        """Queue the newest turn, before each model call and at the run's end. Then learn it."""
        began = run_start(current_config())
        try:
            queued = self._to_queue(notes.user_id, messages, run_ended)
            if not run_ended and (not queued or self._queue.has_seen(notes.user_id, queued[-1])):
                return  # Most calls in a tool loop add no words, and need no write.
            self._queue.add(
                notes.user_id, notes.session_now(), queued, began=began, run_ended=run_ended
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
        while threads := [thread for thread in self._threads if thread.is_alive()]:
            threads[0].join()
        self._stop_timer()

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
        # This stands for the id of a message that has none, as text given to a deep agent.
        place = [thread_of(config) or run_start(config), len(messages) - len(turn)]
        return [message for one in said for message in self._encoded(one, one.id or place)]

    def _encoded(self, remark: Remark, key: object) -> Iterator[QueuedMessage]:
        """Yield a remark in parts, encrypted if the run's checkpoints are."""
        serde = getattr(run_checkpointer(current_config()), "serde", None)
        for number, text in enumerate(parts(remark.text, _PART_CHARACTERS)):
            identity = json_to_stored([self._notes.project, key, number, text])
            encoding, data = queue.PLAIN, json_to_stored(asdict(replace(remark, text=text)))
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
        with self._lock:
            self._due_by = queue.now()
            alive = [thread for thread in self._threads if thread.is_alive()]
            self._ending.intersection_update(alive)
            if len(alive) - len(self._ending) < _MAX_THREADS:
                # No daemon, so that Python waits for it at exit. Its context is empty, so that
                # the model's call is no part of the run, its stream or its callbacks.
                thread = threading.Thread(
                    target=Context().run, args=[self._work], name="hivemem-learning", daemon=False
                )
                thread.start()
                self._threads = [*alive, thread]

    def _wake_later(self) -> None:
        """Come back for what failed, and for the questions of runs that never end."""
        key = (self._queue.database.location, self._queue.project, *sorted(self._ciphers))
        with self._lock, suppress(RuntimeError):  # Python starts no thread while it exits.
            timers = filter(None, (self._timer, _timers.get(key)))
            if not any(timer.is_alive() and not timer.finished.is_set() for timer in timers):
                self._timer = _timers[key] = threading.Timer(_RETRY_SECONDS, self._on_timer)
                self._timer.daemon = True
                self._timer.start()

    def _stop_timer(self) -> None:
        with self._lock:
            if self._timer:
                self._timer.cancel()
            self._timer = None

    def _on_timer(self) -> None:
        self._stop_timer()
        with suppress(RuntimeError):
            self._wake()

    def _work(self) -> None:
        try:
            if queue.now() >= _next_sweeps.get(location := self._queue.database.location, 0):
                _next_sweeps[location] = queue.now() + _SWEEP_INTERVAL
                queue.sweep(self._queue.database)
            while self._work_off(due_by := self._due_by):
                with self._lock:
                    # If it was woken meanwhile, no new thread may have started: go round again.
                    if due_by == self._due_by:
                        self._ending.add(threading.current_thread())
                        break
            self._stop_timer()
            if not self._queue.is_empty():
                self._wake_later()
        except StorageError as error:
            logger.warning("Learning stopped, and goes on after the next run: %s", error)

    def _work_off(self, due_by: int) -> bool:
        """Learn from all that is due. Return False if the model seems to be down."""
        failures, deadline = 0, time.monotonic() + _PATIENCE_SECONDS
        encodings = {queue.PLAIN, *self._ciphers}
        while failures < _MAX_FAILURES_IN_A_ROW:
            if batch := self._queue.claim(due_by, encodings):
                failures = 0 if self._learn(batch, due_by) else failures + 1
            elif time.monotonic() < deadline and self._queue.has_unclaimed(due_by, encodings):
                time.sleep(_POLL_SECONDS)
            else:
                return True
        return False

    def _learn(self, batch: Batch, due_by: int) -> bool:
        notes = replace(self._notes, user_id=batch.user_id, session=batch.session)
        try:
            said = [self._decoded(message) for message in batch.messages]
            extraction.learn(notes, said, self._model, lambda tx: self._queue.finish(tx, batch))
        except queue.ClaimLost:
            pass
        except Exception as error:  # Each provider has its own.
            logger.warning("Learning failed, and will be tried again: %.300r", error)
            self._queue.put_back(batch, due_by)
            return False
        return True
