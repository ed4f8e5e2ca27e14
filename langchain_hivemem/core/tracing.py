"""Showing what memory does: runs for callbacks and LangSmith, and times for the debug log."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from langchain_core.documents import Document
from langchain_core.runnables.config import get_callback_manager_for_config

from langchain_hivemem.compat.runs import current_config


@contextmanager
def retriever_run(name: str, query: str) -> Iterator[list[Document]]:
    """Report a block as a retriever run within the current run. Add its results to the list."""
    manager = get_callback_manager_for_config(current_config() or {})
    run, documents = manager.on_retriever_start(None, query, name=name), list[Document]()
    try:
        yield documents
    except BaseException as error:
        run.on_retriever_error(error)
        raise
    run.on_retriever_end(documents)


@contextmanager
def log_time(logger: logging.Logger, step: str) -> Iterator[None]:
    """Log how long a block took, at debug level. `step` must not contain a user's text."""
    started_at = time.perf_counter()
    yield
    logger.debug("%s took %.1f ms", step, (time.perf_counter() - started_at) * 1000)
