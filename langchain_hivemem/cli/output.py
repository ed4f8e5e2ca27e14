"""What commands print: tables in a terminal, plain lines in a pipe, or JSON.

Progress bars for long work, on a terminal's standard error.
"""

import json
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, is_dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from langchain_hivemem.core.display import cell_text, used_headings
from langchain_hivemem.utils.batches import Progress, ignore_progress

if TYPE_CHECKING:
    import rich.progress

Record = TypeVar("Record")

JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON array.")]
SinceOption = Annotated[str | None, typer.Option(help="A span such as 30d, or a date.")]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]

# Control characters drive a terminal, and direction overrides reorder what it shows.
_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def say(text: str) -> None:
    """Print a result."""
    typer.echo(_harmless(text))


def remark(text: str) -> None:
    """Print what is not the result, such as an error, to standard error."""
    typer.echo(_harmless(text), err=True)


def show_listing(
    records: Sequence[Record],
    cells: Callable[[Record], Mapping[str, object]],
    *,
    as_json: bool,
    empty: str,
) -> None:
    """Print records: all their fields as JSON, or else the `cells` of each."""
    if as_json:
        typer.echo(json.dumps(list(records), default=_jsonable, indent=2))
    elif not records:
        remark(empty)
    elif sys.stdout.isatty():
        show_table([cells(record) for record in records])
    else:
        for record in records:
            say("\t".join(" ".join(cell_text(cell).split()) for cell in cells(record).values()))


def show_table(rows: Sequence[Mapping[str, object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    headings = used_headings(rows)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(_harmless(cell_text(row[heading]))) for heading in headings))
    Console().print(table)


def confirm(question: str, *, yes: bool) -> None:
    """Go on only if the user agrees, or has passed `--yes`."""
    if not yes:
        typer.confirm(_harmless(question), abort=True, err=True)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _harmless(text: str) -> str:
    shown = _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))
    encoding = sys.stdout.encoding or "utf-8"
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def _jsonable(value: Any) -> object:
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    if hasattr(value, "model_dump"):
        return value.model_dump()
    return value.isoformat() if isinstance(value, datetime) else str(value)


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
        yield shown.report if sys.stderr.isatty() else ignore_progress
    finally:
        shown.close()
