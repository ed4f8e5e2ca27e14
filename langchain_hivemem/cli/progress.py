"""Progress bars for long work, on a terminal's standard error."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from langchain_hivemem.utils.batches import Progress, unreported

if TYPE_CHECKING:
    import rich.progress

_QUIET_SECONDS = 0.5


class _Bar:
    def __init__(self) -> None:
        self._start = time.monotonic()
        self._shown: rich.progress.Progress | None = None

    def report(self, task: str, done: int, total: int) -> None:
        # Work that takes one step gets no bar.
        if not self._shown and done and time.monotonic() - self._start > _QUIET_SECONDS:
            import rich.console
            import rich.progress

            console = rich.console.Console(stderr=True)
            self._shown = rich.progress.Progress(console=console, transient=True)
            self._shown.add_task(task)
            self._shown.start()
        if self._shown:
            self._shown.update(
                self._shown.task_ids[0], description=task, completed=done, total=total or None
            )

    def close(self) -> None:
        if self._shown:
            self._shown.stop()


@contextmanager
def bar() -> Iterator[Progress]:
    shown = _Bar()
    try:
        yield shown.report if sys.stderr.isatty() else unreported
    finally:
        shown.close()
