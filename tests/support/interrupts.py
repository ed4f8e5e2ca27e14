"""Raising an exception in the main thread, as a signal handler does, while other threads write."""

import faulthandler
import logging
import random
import signal
import sqlite3
import sys
import threading
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import count, cycle

import psycopg
from langchain_core.messages import AIMessage
from langgraph.checkpoint.base import empty_checkpoint

from langchain_hivemem import HiveChatMessageHistory, HiveSaver
from tests.checkpoints.graphs import on
from tests.support import crashes

STUCK_SECONDS = 15


class Deadline(Exception):
    """An exception such as a SIGALRM handler might raise."""


def at_each_point(action, *, stride=1):
    """Run `action` repeatedly, interrupting it one step later each time. Yield each exception.

    Python handles signals as a function starts and after a call into C, so those are the steps.
    """
    for target in count(0, stride):
        steps = count()

        def interrupt(frame, event, _, steps=steps, target=target):
            if event in ("call", "c_return") and next(steps) == target:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            action()
            sys.setprofile(None)
        except KeyboardInterrupt as error:
            yield error
        else:
            if next(steps) <= target:
                return
        finally:
            sys.setprofile(None)


def is_locked(location, seconds=STUCK_SECONDS):
    """Return whether a transaction stays open for `seconds`, using an independent connection."""
    if isinstance(location, str):
        with psycopg.connect(location) as connection:
            connection.execute(f"SET lock_timeout = '{seconds * 1000:.0f}ms'")
            try:
                connection.execute("LOCK TABLE hivemem.format")  # Every transaction reads it.
            except psycopg.errors.LockNotAvailable:
                return True
        return False
    with closing(sqlite3.connect(location / "hivemem.db", timeout=seconds)) as connection:
        return bool(connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0])


@dataclass
class Outcome:
    interrupts: int = 0
    receipts: list = field(default_factory=list)
    errors: list = field(default_factory=list)
    """The errors of calls that were not interrupted, in any thread."""
    stuck: int = 0


def calls(parts):
    """Return actions that write, read, open and close each part. A write returns its receipt."""
    saver, location = parts.graph.checkpointer, parts.location
    history = HiveChatMessageHistory("main", location)
    handle = parts.memory.put(crashes.artifact("first"))

    def save_turn(label):
        # This calls the saver directly, because an interrupt can leave LangGraph's executor locked.
        previous = saver.get_tuple(on("main"))
        messages = previous.checkpoint["channel_values"]["messages"] if previous else []
        checkpoint = empty_checkpoint()
        checkpoint["channel_values"] = {"messages": [*messages, AIMessage(f"re {label}", id=label)]}
        checkpoint["channel_versions"] = versions = {"messages": len(messages) + 1}
        config = previous.config if previous else on("main", checkpoint_ns="")
        saver.put(config, checkpoint, {"source": "update", "step": len(messages)}, versions)
        return "turn", "main", label

    def add_message(label):
        history.add_user_message(label)
        return "message", "main", label

    def open_and_close(label):
        with HiveChatMessageHistory(label, location) as other, HiveSaver(location):
            other.add_user_message(label)
        return "message", label, label

    def read(label):
        history.transcript()
        parts.notes.search(label, mode="keyword")
        parts.memory.load(handle)

    def search(label):
        parts.notes.search(label, mode="semantic")

    return [
        save_turn,
        add_message,
        lambda label: ("note", parts.notes.remember(label).id, label),
        lambda label: ("artifact", parts.memory.put(crashes.artifact(label)), label),
        open_and_close,
        read,
        search,
    ]


def _run_interruptibly(call, label):
    """Run a call. The signal handler raises only while this frame is on the stack."""
    return call(label)


def _interrupt_repeatedly(outcome, actions, interrupts, rng):
    error_types, raised = cycle([KeyboardInterrupt, Deadline, SystemExit]), []

    def handle(_, frame):
        # Delays range from 0.1 to 100 ms. Short ones interrupt the cleanup after the previous
        # interrupt, and long ones let a call finish.
        signal.setitimer(signal.ITIMER_REAL, 0.0001 * 1000 ** rng.random())
        while frame and frame.f_code not in (_run_interruptibly.__code__, handle.__code__):
            frame = frame.f_back
        # A signal inside this handler is ignored, because it would replace a counted interrupt.
        if (
            frame
            and frame.f_code is _run_interruptibly.__code__
            and outcome.interrupts < interrupts
        ):
            outcome.interrupts += 1
            raised.append(next(error_types)())  # This keeps the traceback, as Jupyter does.
            raise raised[-1]

    signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, 0.001)
    for number in count():
        if outcome.interrupts >= interrupts:
            break
        before = outcome.interrupts
        try:
            receipt = _run_interruptibly(rng.choice(actions), f"main{number}")
            outcome.receipts += [receipt] if receipt else []
        except BaseException as error:
            if outcome.interrupts == before:
                outcome.errors.append(f"main: {error!r}")
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    return raised


def interrupt_while_writing(location, pipe, *, interrupts, seed):
    """Interrupt the main thread while two other threads write. This runs in a child process."""
    parts, outcome, done = crashes.Parts(location), Outcome(), threading.Event()
    sys.unraisablehook = lambda _: None  # Python prints an interrupt that lands in a `__del__`.
    logging.disable()  # The PostgreSQL driver reports each query that it cancels.
    actions = calls(parts)
    # Finish the lazy imports first, because the package cannot make an import safe to interrupt.
    for number, action in enumerate(actions):
        action(f"early{number}")

    def write(writer):
        pauses = random.Random(writer)
        try:
            for write_count, receipt in enumerate(parts.writes(writer), 1):
                outcome.receipts.append(receipt)
                # Without the pauses, nearly every interrupt would find the main thread waiting.
                if done.wait(pauses.uniform(0, 0.03)) and write_count >= 4:
                    return
        except Exception as error:
            outcome.errors.append(f"{writer}: {error!r}")

    writers = [threading.Thread(target=write, args=[f"t{n}"], daemon=True) for n in range(2)]
    for thread in writers:
        thread.start()
    raised = _interrupt_repeatedly(outcome, actions, interrupts, random.Random(seed))
    done.set()
    for thread in writers:
        thread.join(STUCK_SECONDS)
    outcome.stuck = sum(thread.is_alive() for thread in writers) + is_locked(location)
    if outcome.stuck:
        faulthandler.dump_traceback()
    for number, action in enumerate([] if outcome.stuck else actions):
        try:
            outcome.receipts += filter(None, [action(f"late{number}")])
        except Exception as error:
            outcome.errors.append(f"afterwards: {error!r}")
    assert len(raised) == interrupts
    pipe.send(outcome)


def run(location, interrupts, seed):
    process, reader = crashes.start(
        interrupt_while_writing, location, interrupts=interrupts, seed=seed
    )
    with suppress(EOFError), closing(reader):
        outcome = reader.recv() if reader.poll(180) else Outcome(stuck=1)
        process.kill()
        process.join()
        return outcome
    raise AssertionError("the interrupted process failed")
