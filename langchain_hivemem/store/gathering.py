"""Running as one batch the small async calls that an event loop makes at the same moment.

A thread hop and a commit for each call cost far more than the call's own work.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from langgraph.store.base import Op, Result

from langchain_hivemem.database import Transaction
from langchain_hivemem.store.catalog import Guard
from langchain_hivemem.utils.batches import batched

_MAX_CALLS = 500
_SMALL_CHARACTERS = 20_000
_FIELD_CHARACTERS = 100


@dataclass(frozen=True)
class _Call:
    op: Op
    guard: Guard
    outcome: "asyncio.Future[list[Result] | None]"
    """None if the call is to run alone."""


class Gatherer:
    def __init__(self) -> None:
        self._waiting: dict[tuple[asyncio.AbstractEventLoop, type], list[_Call]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(
        self, execute: Callable[[Sequence[Op], Guard], list[Result]], op: Op, guard: Guard
    ) -> list[Result] | None:
        """Run `op` with the others of its kind. Return None if the caller must run it alone.

        That is so when it has no company, and when the batch fails: each call then gets its own
        error, or none.
        """
        loop = asyncio.get_running_loop()
        call, key = _Call(op, guard, loop.create_future()), (loop, type(op))
        if key not in self._waiting:
            calls = self._waiting[key] = []
            loop.call_soon(self._waiting.pop, key)
            self._tasks.add(task := loop.create_task(_run_all(execute, calls)))
            task.add_done_callback(self._tasks.discard)
            task.add_done_callback(lambda _: _answer(calls, None))
        self._waiting[key].append(call)
        return await call.outcome


def is_small(value: object) -> bool:
    """Say, in a bounded time, whether a value is quick to write."""
    room, waiting = _SMALL_CHARACTERS, [value]
    while waiting and room >= 0:
        each: Any = waiting.pop()
        if isinstance(each, str):
            room -= len(each)
        elif isinstance(each, dict | list | tuple):
            room -= _FIELD_CHARACTERS * len(each)
            if room >= 0:
                waiting += each.values() if isinstance(each, dict) else each
    return room >= 0


async def _run_all(
    execute: Callable[[Sequence[Op], Guard], list[Result]], calls: Sequence[_Call]
) -> None:
    for group in batched((call for call in calls if not call.outcome.done()), _MAX_CALLS):
        results = None
        if len(group) > 1:
            ops, guard = [call.op for call in group], _all_of({call.guard for call in group})
            [outcome] = await asyncio.gather(
                asyncio.to_thread(execute, ops, guard), return_exceptions=True
            )
            results = None if isinstance(outcome, BaseException) else outcome
        _answer(group, results)


def _all_of(guards: set[Guard]) -> Guard:
    def guard(tx: Transaction) -> None:
        for each in guards:
            each(tx)

    return guard


def _answer(calls: Sequence[_Call], results: Sequence[Result] | None) -> None:
    for position, call in enumerate(calls):
        if not call.outcome.done() and not call.outcome.get_loop().is_closed():
            call.outcome.set_result(None if results is None else [results[position]])
