"""What commands print: results, listings, questions and progress bars.

A listing is a table in a terminal, tab-separated lines in a pipe, or JSON. Only results go to
standard output, so that it can be piped.
"""

import json
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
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
SinceOption = Annotated[str | None, typer.Option(help="A duration such as 30d, or a date.")]
TenantOption = Annotated[
    str | None, typer.Option(help="The tenant id, for an organization's data.")
]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")]

# Stored text is untrusted. Control characters could send commands to the terminal, and direction
# overrides could reorder what it shows.
_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_SECONDS_BEFORE_BAR = 0.5


def say(text: str) -> None:
    """Print a result to standard output."""
    typer.echo(_escape(text))


def remark(text: str) -> None:
    """Print a notice, a warning or an error to standard error."""
    typer.echo(_escape(text), err=True)


def show_listing(
    records: Sequence[Record],
    cells: Callable[[Record], Mapping[str, object]],
    *,
    as_json: bool,
    empty: str,
) -> None:
    """Print all fields of the records as JSON, or else their `cells`, or `empty` for no records."""
    if as_json:
        typer.echo(json.dumps(list(records), default=_to_json_value, indent=2))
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
        table.add_row(*(Text(_escape(cell_text(row[heading]))) for heading in headings))
    Console().print(table)


def confirm(question: str, *, yes: bool) -> None:
    """Abort the command unless the user confirms, or has passed `--yes`."""
    if not yes:
        typer.confirm(_escape(question), abort=True, err=True)


def _escape(text: str) -> str:
    """Escape the characters that are unsafe, or that the terminal cannot encode."""
    escaped = _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))
    encoding = sys.stdout.encoding or "utf-8"
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def _to_json_value(value: Any) -> object:
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    if hasattr(value, "model_dump"):
        return value.model_dump()
    return value.isoformat() if isinstance(value, datetime) else str(value)


class _ProgressBar:
    """Appears only for work that has more than one step and takes a noticeable time."""

    def __init__(self) -> None:
        self._started_at = time.monotonic()
        self._display: rich.progress.Progress | None = None

    def report(self, task: str, done: int, total: int) -> None:
        is_slow = time.monotonic() - self._started_at > _SECONDS_BEFORE_BAR
        if not self._display and done and is_slow:
            import rich.console
            import rich.progress

            console = rich.console.Console(stderr=True)
            self._display = rich.progress.Progress(console=console, transient=True)
            self._display.add_task(task)
            self._display.start()
        if self._display:
            self._display.update(
                self._display.task_ids[0], description=task, completed=done, total=total or None
            )

    def close(self) -> None:
        if self._display:
            self._display.stop()


@contextmanager
def bar() -> Iterator[Progress]:
    """Yield a callback that draws a progress bar, if standard error is a terminal."""
    with closing(_ProgressBar()) as progress_bar:
        yield progress_bar.report if sys.stderr.isatty() else ignore_progress
