"""Running slow work from async code."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, TypeVar

Result = TypeVar("Result")


async def in_own_thread(work: Callable[..., Result], *arguments: Any) -> Result:
    """Unlike `asyncio.to_thread`, this leaves the loop's few threads to every other run."""
    executor = ThreadPoolExecutor(1, "hivemem-tool")
    future = executor.submit(copy_context().run, work, *arguments)
    executor.shutdown(wait=False)
    return await asyncio.wrap_future(future)
