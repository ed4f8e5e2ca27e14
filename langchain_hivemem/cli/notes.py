"""The commands for notes: `remember`, `search`, `context`, `history`, `stats`, `show`, `forget`,
`export` and `import`.

Most of the package is imported inside the commands, so that `hivemem --help` starts quickly.
"""

import json
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from langchain_hivemem.cli import output
from langchain_hivemem.core.display import cell_text
from langchain_hivemem.errors import ArgumentError, HiveMemError
from langchain_hivemem.utils.text import count_text, decode

if TYPE_CHECKING:
    from langchain_hivemem.notes.note import Note
    from langchain_hivemem.notes.notebook import Notebook

commands = typer.Typer()

TypeChoice = Literal["decision", "error", "learning", "pattern", "fact"]
ProjectOption = Annotated[
    str | None, typer.Option("--project", help="Default: the setting, or else this repository.")
]
UserOption = Annotated[
    str | None, typer.Option("--user", help="Act as this user id, with their private notes.")
]
LimitOption = Annotated[int, typer.Option(min=1, help="The maximum number of notes to list.")]
NoteIdArgument = Annotated[
    str, typer.Argument(metavar="ID", help="The id that search or history shows.")
]

_MAX_PIPED_BYTES = 1_000_000  # This is more than the longest note needs.
_MAX_FILE_BYTES = 200_000_000
# `str.splitlines` would also split at characters that a JSON string may contain.
_LINE_END = re.compile(r"\r\n?|\n")


@commands.command()
def remember(
    text: Annotated[str, typer.Argument(help="What to remember. - reads standard input.")],
    note_type: Annotated[TypeChoice, typer.Option("--type")] = "learning",
    reason: Annotated[str | None, typer.Option(help="Why a decision was made.")] = None,
    alternative: Annotated[
        list[str] | None, typer.Option(help='"option: why not", for a decision. Repeatable.')
    ] = None,
    solution: Annotated[str | None, typer.Option(help="What fixed an error.")] = None,
    prevention: Annotated[str | None, typer.Option(help="How to avoid an error.")] = None,
    category: Annotated[str | None, typer.Option(help="For a learning, pattern or fact.")] = None,
    supersedes: Annotated[str | None, typer.Option(help="The id of a note it replaces.")] = None,
    pin: Annotated[bool, typer.Option("--pin", help="Put it first in every context.")] = False,
    project: ProjectOption = None,
    user: UserOption = None,
    tenant: output.TenantOption = None,
) -> None:
    """Save a note."""
    record = {
        "text": _read_piped_text() if text == "-" else text,
        "type": note_type,
        "reason": reason,
        "alternatives": alternative,
        "solution": solution,
        "prevention": prevention,
        "category": category,
        "supersedes": supersedes,
        "pinned": pin,
    }
    with _open_notebook(project, user, tenant) as notebook:
        [result] = notebook.save([record])
    output.say(result.confirmation())


@commands.command()
def search(
    query: Annotated[str, typer.Argument(help="What to look for.")],
    semantic: Annotated[bool, typer.Option("--semantic", help="Search by meaning only.")] = False,
    keyword: Annotated[bool, typer.Option("--keyword", help="Search by keyword only.")] = False,
    note_type: Annotated[TypeChoice | None, typer.Option("--type")] = None,
    author: Annotated[str | None, typer.Option(help="Only this author's notes.")] = None,
    all_projects: Annotated[
        bool, typer.Option("--all-projects", help="Search every project.")
    ] = False,
    since: output.SinceOption = None,
    limit: LimitOption = 10,
    min_score: Annotated[
        float | None, typer.Option(help="Leave out notes with a lower score.")
    ] = None,
    project: ProjectOption = None,
    user: UserOption = None,
    tenant: output.TenantOption = None,
    as_json: output.JsonOption = False,
) -> None:
    """Find the most relevant and the most recent notes."""
    if semantic and keyword:
        raise typer.BadParameter("give --semantic or --keyword, or neither to use both")
    with _open_notebook(project, user, tenant) as notebook:
        notes = notebook.search(
            query,
            mode="semantic" if semantic else "keyword" if keyword else "hybrid",
            type=note_type,
            author=author,
            since=since,
            all_projects=all_projects,
            limit=limit,
            min_score=min_score,
        )
    where = "any project" if all_projects else notebook.project
    empty = f"No note in {where} matches."
    _print_notes(notes, show_project=all_projects, as_json=as_json, empty=empty)


@commands.command()
def context(
    query: Annotated[str | None, typer.Argument(help="Put notes about this first.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The maximum number of tokens.")] = 1000,
    project: ProjectOption = None,
    user: UserOption = None,
    tenant: output.TenantOption = None,
) -> None:
    """Print the most useful notes, as they would appear in a prompt."""
    with _open_notebook(project, user, tenant) as notebook:
        text = notebook.context(query, max_tokens)
    if text:
        output.say(text)
    else:
        output.remark(
            f"{notebook.project} has no notes, or none that fits in {max_tokens:,} tokens."
        )


@commands.command()
def history(
    since: output.SinceOption = None,
    limit: LimitOption = 50,
    project: ProjectOption = None,
    user: UserOption = None,
    tenant: output.TenantOption = None,
    as_json: output.JsonOption = False,
) -> None:
    """List notes, newest first, including superseded ones."""
    with _open_notebook(project, user, tenant) as notebook:
        notes = notebook.history(since, limit)
    empty = f"No notes in {notebook.project}{' that recent' if since else ''}."
    _print_notes(notes, show_project=False, as_json=as_json, empty=empty)
    if notes.private_left_out:
        private = count_text(notes.private_left_out, "private note")
        output.remark(f"Left out: {private}; --user shows a user's notes.")


@commands.command()
def stats(
    project: ProjectOption = None,
    user: UserOption = None,
    tenant: output.TenantOption = None,
    as_json: output.JsonOption = False,
) -> None:
    """Count a project's notes by type and author."""
    with _open_notebook(project, user, tenant) as notebook:
        counts = notebook.stats()
    if as_json:
        output.show_listing([counts], vars, as_json=True, empty="")
    else:
        _print_fields(counts._cells())


@commands.command()
def show(
    note_id: NoteIdArgument,
    project: ProjectOption = None,
    user: UserOption = None,
    tenant: output.TenantOption = None,
    as_json: output.JsonOption = False,
) -> None:
    """Print a note with all its fields."""
    from langchain_hivemem.notes.note import to_record

    with _open_notebook(project, user, tenant) as notebook:
        note = notebook.get(note_id)
    if note is None:
        raise _missing_note_error(note_id, user)
    if as_json:
        output.show_listing([note], vars, as_json=True, empty="")
        return
    record = {**to_record(note), "pinned": note.pinned and "yes"}
    _print_fields(
        {
            name.replace("_", " "): "\n".join(value) if isinstance(value, list) else value
            for name, value in record.items()
            if value
        }
    )


@commands.command()
def forget(
    note_id: NoteIdArgument,
    project: ProjectOption = None,
    user: UserOption = None,
    tenant: output.TenantOption = None,
) -> None:
    """Delete a note permanently, and forget the turns that it came from."""
    from langchain_hivemem.checkpoints.search import ThreadSource
    from langchain_hivemem.forgetting import Forgetter

    with _open_notebook(project, user, tenant) as notebook:
        forgetter = Forgetter(ThreadSource.on(notebook.catalog.storage))
        if (result := forgetter.forget_note(notebook, note_id)) is None:
            raise _missing_note_error(note_id, user)
    output.say(result.describe())


@commands.command()
def export(
    file: Annotated[
        Path | None, typer.Argument(dir_okay=False, help="Default: standard output.")
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="All projects and, without --user, all users.")
    ] = False,
    project: ProjectOption = None,
    user: UserOption = None,
    tenant: output.TenantOption = None,
) -> None:
    """Write a project's notes as JSON Lines, with every field."""
    from langchain_hivemem.database.database import check_export_path

    if file:
        check_export_path(file)
    with _open_notebook(project, user, tenant) as notebook:
        records = notebook.export(everything=everything)
    text = "".join(f"{json.dumps(record)}\n" for record in records)
    if file is None or str(file) == "-":
        typer.echo(text, nl=False)
    else:
        # Only its owner should read a new file that has private notes.
        if everything or user or tenant:
            file.touch(0o600)
        file.write_text(text, "utf-8")
    hint = "" if everything else f" of {notebook.project} (--all exports every project and user)"
    output.remark(f"Exported {count_text(len(records), 'note')}{hint}.")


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
    tenant: output.TenantOption = None,
) -> None:
    """Read notes from JSON Lines, saving all of them or none. It is safe to run again."""
    from langchain_hivemem.notes.note import Note
    from langchain_hivemem.notes.saving import InvalidNote

    lines = _read_numbered_lines(file)
    options = {"project": project, "user_id": user, "tenant_id": tenant}
    overrides = {name: value for name, value in options.items() if value}
    records = (_parse_line(line, overrides) for line in lines.values())
    with _open_notebook(project, user, tenant) as notebook:
        try:
            results = notebook.save(records, [field.name for field in fields(Note)])
        except InvalidNote as error:
            number = list(lines)[error.position]
            raise ArgumentError(f"line {number}: {error}. Nothing was imported.") from None
    new_notes = [result.note for result in results if result.is_new]
    summary = f"Imported {count_text(len(new_notes), 'note')}"
    if new_notes:  # The projects are named, so that a mistyped one is noticed.
        summary += " into " + ", ".join(sorted({repr(note.project) for note in new_notes}))
    if duplicates := len(results) - len(new_notes):
        summary += f"; {duplicates:,} already there"
    output.say(f"{summary}.")


@contextmanager
def _open_notebook(
    project: str | None, user: str | None, tenant: str | None
) -> "Iterator[Notebook]":
    from langchain_hivemem.core.storage import Storage
    from langchain_hivemem.notes.notebook import Notebook
    from langchain_hivemem.store.catalog import Catalog

    with closing(Storage(None)) as storage, output.bar() as progress:
        storage.progress = progress
        yield Notebook.open(Catalog(storage), project=project, user_id=user, tenant_id=tenant)


def _read_piped_text() -> str:
    data = sys.stdin.buffer.read(_MAX_PIPED_BYTES + 1)
    if len(data) > _MAX_PIPED_BYTES:
        raise ArgumentError(f"the input is over {_MAX_PIPED_BYTES:,} bytes; split it into notes")
    if (decoded := decode(data)) is None:
        raise ArgumentError("the input is not text; pipe it as UTF-8")
    return decoded.text.replace("\r\n", "\n")


def _read_numbered_lines(file: Path) -> dict[int, str]:
    """Return the lines that are not blank, by line number."""
    with sys.stdin.buffer if str(file) == "-" else file.open("rb") as source:
        data = source.read(_MAX_FILE_BYTES + 1)
    if len(data) > _MAX_FILE_BYTES:
        raise ArgumentError(f"{file} is over {_MAX_FILE_BYTES:,} bytes; split it between lines")
    if (decoded := decode(data)) is None:
        raise ArgumentError("the file is not text; save it as JSON Lines, in UTF-8")
    # When files are concatenated, each one can start with a byte order mark.
    lines = (line.lstrip("\ufeff").strip() for line in _LINE_END.split(decoded.text))
    return {number: line for number, line in enumerate(lines, start=1) if line}


def _parse_line(line: str, overrides: Mapping[str, str]) -> object:
    """Parse a line of JSON. `overrides` replace the fields that the line has."""
    try:
        record = json.loads(line, strict=False)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "too deep or too long")
        column = f" at column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
        raise ArgumentError(
            f"this is not valid JSON ({reason}{column}); each line must be one whole note, "
            'such as {"text": "..."}'
        ) from None
    return {**record, **overrides} if isinstance(record, dict) else record


def _missing_note_error(note_id: str, user: str | None) -> HiveMemError:
    hint = "" if user else ", and a private note needs --user"
    return HiveMemError(f"there is no note {note_id}; hivemem history lists the ids{hint}")


def _print_fields(values: Mapping[str, object]) -> None:
    """Print each field that is set. The later lines of a value are indented under its first."""
    texts = {name: cell_text(value) for name, value in values.items() if value is not None}
    width = max(10, *map(len, texts)) + 2
    for name, text in texts.items():
        output.say(f"{name + ':':{width}}" + text.replace("\n", "\n" + " " * width))


def _print_notes(notes: "list[Note]", *, show_project: bool, as_json: bool, empty: str) -> None:
    """Print a listing. In a terminal each note is a paragraph, because a table is too narrow."""
    if as_json or not notes or not sys.stdout.isatty():
        output.show_listing(notes, lambda note: note._cells(), as_json=as_json, empty=empty)
        return
    from langchain_hivemem.notes.note import detail_lines

    for note in notes:
        labels = [
            note.id,
            note.type,
            f"{note.created_at:%Y-%m-%d}",
            note.author,
            note.project if show_project else None,
            "private" if note.user_id else None,
            "pinned" if note.pinned else None,
            None if note.score is None else f"{note.score:.2f} ({note.found_by})",
        ]
        output.say("  ".join(" ".join(label.split()) for label in labels if label))
        body = "\n".join([note.text, *detail_lines(note)])
        output.say("".join(f"    {line}\n" for line in body.split("\n")))
