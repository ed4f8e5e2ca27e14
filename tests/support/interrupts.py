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
    """What a handler of SIGALRM might raise."""


def at_each_point(action, *, stride=1):
    """Run `action` again and again, interrupted one step later each time. Yield each exception.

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
    """Ask from outside the package whether a write is still open, and stays so."""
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
    """Of the threads that were not interrupted, and of the main one afterwards."""
    stuck: int = 0


def calls(parts):
    """Return writes, reads, openings and closings of each part. A write returns its receipt."""
    saver, location = parts.graph.checkpointer, parts.location
    history = HiveChatMessageHistory("main", location)
    handle = parts.memory.put(crashes.artifact("first"))

    def save_turn(label):
        # Not through a graph: an interrupt can leave LangGraph's own executor locked.
        earlier = saver.get_tuple(on("main"))
        messages = earlier.checkpoint["channel_values"]["messages"] if earlier else []
        checkpoint = empty_checkpoint()
        checkpoint["channel_values"] = {"messages": [*messages, AIMessage(f"re {label}", id=label)]}
        checkpoint["channel_versions"] = versions = {"messages": len(messages) + 1}
        config = earlier.config if earlier else on("main", checkpoint_ns="")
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


def _exposed(call, label):
    return call(label)


def _storm(outcome, actions, interrupts, chance):
    kinds, kept = cycle([KeyboardInterrupt, Deadline, SystemExit]), []

    def handle(_, frame):
        # From 0.1 to 100 ms: some land in the clean-up after the last, and some let a call end.
        signal.setitimer(signal.ITIMER_REAL, 0.0001 * 1000 ** chance.random())
        while frame and frame.f_code not in (_exposed.__code__, handle.__code__):
            frame = frame.f_back
        # One that lands in this handler is skipped: it would replace one that has been counted.
        if frame and frame.f_code is _exposed.__code__ and outcome.interrupts < interrupts:
            outcome.interrupts += 1
            kept.append(next(kinds)())  # With its traceback, as Jupyter keeps it.
            raise kept[-1]

    signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, 0.001)
    for number in count():
        if outcome.interrupts >= interrupts:
            break
        before = outcome.interrupts
        try:
            receipt = _exposed(chance.choice(actions), f"main{number}")
            outcome.receipts += [receipt] if receipt else []
        except BaseException as error:
            if outcome.interrupts == before:
                outcome.errors.append(f"main: {error!r}")
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    return kept


def interrupt_while_writing(location, pipe, *, interrupts, seed):
    """In a process of its own, with two more threads that write to the same objects."""
    parts, outcome, done = crashes.Parts(location), Outcome(), threading.Event()
    sys.unraisablehook = lambda _: None  # Python prints an interrupt that lands in a `__del__`.
    logging.disable()  # The PostgreSQL driver reports each query that it cancels.
    actions = calls(parts)
    for number, action in enumerate(actions):  # An interrupted import is Python's affair.
        action(f"early{number}")

    def write(writer):
        pauses = random.Random(writer)
        try:
            for made, receipt in enumerate(parts.writes(writer), 1):
                outcome.receipts.append(receipt)
                # Without the pauses, nearly every interrupt would find the main thread waiting.
                if done.wait(pauses.uniform(0, 0.03)) and made >= 4:
                    return
        except Exception as error:
            outcome.errors.append(f"{writer}: {error!r}")

    others = [threading.Thread(target=write, args=[f"t{n}"], daemon=True) for n in range(2)]
    for thread in others:
        thread.start()
    kept = _storm(outcome, actions, interrupts, random.Random(seed))
    done.set()
    for thread in others:
        thread.join(STUCK_SECONDS)
    outcome.stuck = sum(thread.is_alive() for thread in others) + is_locked(location)
    if outcome.stuck:
        faulthandler.dump_traceback()
    for number, action in enumerate([] if outcome.stuck else actions):
        try:
            outcome.receipts += filter(None, [action(f"late{number}")])
        except Exception as error:
            outcome.errors.append(f"afterwards: {error!r}")
    assert len(kept) == interrupts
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
