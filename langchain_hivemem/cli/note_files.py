"""`hivemem export` and `hivemem import`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from langchain_hivemem.cli import output
from langchain_hivemem.cli.notes import ProjectOption, UserOption, opened
from langchain_hivemem.errors import ArgumentError

commands = typer.Typer()

MAX_FILE_BYTES = 200_000_000


@commands.command()
def export(
    file: Annotated[
        Path | None, typer.Argument(dir_okay=False, help="Default: standard output.")
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Every project, and every user's private notes.")
    ] = False,
    project: ProjectOption = None,
    user: UserOption = None,
) -> None:
    """Write a project's notes as JSON Lines, with every field."""
    from langchain_hivemem.database.database import refuse_overwriting
    from langchain_hivemem.notes import exchange

    if file:
        refuse_overwriting(file)
    with opened(project, user) as notes:
        lines = exchange.export(notes, everything=everything)
    text = "".join(f"{line}\n" for line in lines)
    if file is None or str(file) == "-":
        typer.echo(text, nl=False)
    else:
        if everything or user:  # A new file of private notes is for its owner alone.
            file.touch(0o600)
        file.write_text(text, "utf-8")
    which = "" if everything else f" of {notes.project} (--all exports every project and user)"
    output.remark(f"Exported {output.count(len(lines), 'note')}{which}.")


@commands.command("import")
def import_(
    file: Annotated[
        Path, typer.Argument(exists=True, dir_okay=False, allow_dash=True, help="- reads a pipe.")
    ],
    project: Annotated[
        str | None, typer.Option("--project", help="Default: the one that each line names.")
    ] = None,
    user: Annotated[
        str | None, typer.Option("--user", help="Make the notes private to this user id.")
    ] = None,
) -> None:
    """Read notes from JSON Lines: all of them or none. It is safe to repeat."""
    from langchain_hivemem.notes import exchange

    data = _read(file)
    overrides = {name: value for name, value in [("project", project), ("user_id", user)] if value}
    with opened(project, user) as notes:
        saved = exchange.load(notes, data, overrides)
    new = [each.note for each in saved if each.is_new]
    # Each by name, so that a mistyped project shows.
    projects = ", ".join(sorted({repr(note.project) for note in new}))
    where = f" into {projects}" if new else ""
    known = f"; {len(saved) - len(new):,} already there" if len(saved) > len(new) else ""
    output.say(f"Imported {output.count(len(new), 'note')}{where}{known}.")


def _read(file: Path) -> bytes:
    with sys.stdin.buffer if str(file) == "-" else file.open("rb") as source:
        data = source.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ArgumentError(f"{file} is over {MAX_FILE_BYTES:,} bytes; split it between lines")
    return data
