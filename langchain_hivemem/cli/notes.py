"""`hivemem remember`, `search`, `context`, `history`, `stats`, `show` and `forget`.

`hivemem export` and `hivemem import`.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from langchain_hivemem.cli import output
from langchain_hivemem.core.display import cell_text
from langchain_hivemem.errors import ArgumentError, HiveMemError
from langchain_hivemem.utils.text import decode

if TYPE_CHECKING:
    from langchain_hivemem.notes.note import Note
    from langchain_hivemem.notes.notebook import Notebook

commands = typer.Typer()

Kind = Literal["decision", "error", "learning", "pattern", "fact"]
ProjectOption = Annotated[
    str | None, typer.Option("--project", help="Default: the setting, else this repository.")
]
UserOption = Annotated[
    str | None, typer.Option("--user", help="Act as this user id, with their private notes.")
]
LimitOption = Annotated[int, typer.Option(min=1, help="The most notes to list.")]
NoteIdArgument = Annotated[str, typer.Argument(metavar="ID", help="As search or history shows it.")]

_MAX_PIPED_BYTES = 1_000_000  # More than the longest note takes.


@contextmanager
def opened(project: str | None, user: str | None) -> "Iterator[Notebook]":
    from langchain_hivemem.core.storage import Storage
    from langchain_hivemem.notes.notebook import Notebook
    from langchain_hivemem.store.catalog import Catalog

    with closing(Storage(None)) as storage, output.bar() as report:
        storage.progress = report
        yield Notebook.open(Catalog(storage), project=project, user_id=user)


@commands.command()
def remember(
    text: Annotated[str, typer.Argument(help="What to remember. - reads standard input.")],
    kind: Annotated[Kind, typer.Option("--type")] = "learning",
    reason: Annotated[str | None, typer.Option(help="Why, for a decision.")] = None,
    alternative: Annotated[
        list[str] | None, typer.Option(help='"option: why not", for a decision. Repeatable.')
    ] = None,
    solution: Annotated[str | None, typer.Option(help="What mended an error.")] = None,
    prevention: Annotated[str | None, typer.Option(help="How to avoid an error.")] = None,
    category: Annotated[str | None, typer.Option(help="For a learning, pattern or fact.")] = None,
    supersedes: Annotated[str | None, typer.Option(help="The id of a note it replaces.")] = None,
    pin: Annotated[bool, typer.Option("--pin", help="Put it first in every context.")] = False,
    project: ProjectOption = None,
    user: UserOption = None,
) -> None:
    """Save a note."""
    from langchain_hivemem.notes.note import arguments

    text = _piped() if text == "-" else text
    content = text, kind, reason, alternative, solution, prevention, category
    record = arguments(*content, supersedes, pin)
    with opened(project, user) as notes:
        [saved] = notes.save([record])
    output.say(saved.confirmation())


@commands.command()
def search(
    query: Annotated[str, typer.Argument(help="What to look for.")],
    semantic: Annotated[bool, typer.Option("--semantic", help="By meaning alone.")] = False,
    keyword: Annotated[bool, typer.Option("--keyword", help="By words alone.")] = False,
    kind: Annotated[Kind | None, typer.Option("--type")] = None,
    author: Annotated[str | None, typer.Option(help="Only this author's notes.")] = None,
    all_projects: Annotated[bool, typer.Option("--all-projects", help="In every project.")] = False,
    since: output.SinceOption = None,
    limit: LimitOption = 10,
    min_score: Annotated[float | None, typer.Option(help="Leave out what scores less.")] = None,
    project: ProjectOption = None,
    user: UserOption = None,
    as_json: output.JsonOption = False,
) -> None:
    """Find the most relevant and the most recent notes."""
    if semantic and keyword:
        raise typer.BadParameter("give --semantic or --keyword, or neither to use both")
    with opened(project, user) as notes:
        found = notes.search(
            query,
            mode="semantic" if semantic else "keyword" if keyword else "hybrid",
            type=kind,
            author=author,
            since=since,
            all_projects=all_projects,
            limit=limit,
            min_score=min_score,
        )
    where = "any project" if all_projects else notes.project
    _show(found, all_projects, as_json, f"No note in {where} matches.")


@commands.command()
def context(
    query: Annotated[str | None, typer.Argument(help="Put notes about this first.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to print.")] = 1000,
    project: ProjectOption = None,
    user: UserOption = None,
) -> None:
    """Print the most useful notes, as a model would be given them."""
    with opened(project, user) as notes:
        text = notes.context(query, max_tokens)
    if text:
        output.say(text)
    else:
        output.remark(
            f"No note in {notes.project} fits in {max_tokens:,} tokens, or there is none."
        )


@commands.command()
def history(
    since: output.SinceOption = None,
    limit: LimitOption = 50,
    project: ProjectOption = None,
    user: UserOption = None,
    as_json: output.JsonOption = False,
) -> None:
    """List notes, newest first, superseded ones too."""
    with opened(project, user) as notes:
        found = notes.history(since, limit)
    _show(found, False, as_json, f"No notes in {notes.project}{' that recent' if since else ''}.")
    _say_left_out(found.private_left_out)


@commands.command()
def stats(
    project: ProjectOption = None, user: UserOption = None, as_json: output.JsonOption = False
) -> None:
    """Count a project's notes by type and author."""
    with opened(project, user) as notes:
        counted = notes.stats()
    if as_json:
        output.show_listing([counted], vars, as_json=True, empty="")
    else:
        _say_fields(counted._cells())


@commands.command()
def show(
    note_id: NoteIdArgument,
    project: ProjectOption = None,
    user: UserOption = None,
    as_json: output.JsonOption = False,
) -> None:
    """Print a note with all its fields."""
    from langchain_hivemem.notes.note import as_record

    with opened(project, user) as notes:
        note = notes.get(note_id)
    if note is None:
        raise _no_such_note(note_id, user)
    if as_json:
        output.show_listing([note], vars, as_json=True, empty="")
        return
    record = {**as_record(note), "pinned": note.pinned and "yes"}
    _say_fields(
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
) -> None:
    """Delete a note for good."""
    with opened(project, user) as notes:
        if not notes.forget(note_id):
            raise _no_such_note(note_id, user)
    output.say(f"Forgot {note_id}.")


def _piped() -> str:
    data = sys.stdin.buffer.read(_MAX_PIPED_BYTES + 1)
    if len(data) > _MAX_PIPED_BYTES:
        raise ArgumentError(f"the input is over {_MAX_PIPED_BYTES:,} bytes; split it into notes")
    if (decoded := decode(data)) is None:
        raise ArgumentError("the input is not text; pipe it as UTF-8")
    return decoded.text.replace("\r\n", "\n")


def _no_such_note(note_id: str, user: str | None) -> HiveMemError:
    private = "" if user else ", and a private note needs --user"
    return HiveMemError(f"there is no note {note_id}; hivemem history lists the ids{private}")


def _say_left_out(private: int) -> None:
    if private:
        output.remark(f"Left out: {output.count(private, 'private note')}; --user shows a user's.")


def _say_fields(fields: Mapping[str, object]) -> None:
    """Print a line for each field that is set. Its further lines are indented under the first."""
    given = {name: cell_text(value) for name, value in fields.items() if value is not None}
    width = max(10, *map(len, given)) + 2
    for name, text in given.items():
        output.say(f"{name + ':':{width}}" + text.replace("\n", "\n" + " " * width))


def _show(found: "list[Note]", with_project: bool, as_json: bool, empty: str) -> None:
    """In a terminal each note is a paragraph, because a table leaves its text too little room."""
    if as_json or not found or not sys.stdout.isatty():
        output.show_listing(found, lambda note: note._cells(), as_json=as_json, empty=empty)
        return
    from langchain_hivemem.notes.note import details

    for note in found:
        facts = [note.id, note.type, f"{note.created_at:%Y-%m-%d}", note.author]
        facts += [note.project if with_project else None, note.user_id and "private"]
        facts.append("pinned" if note.pinned else None)
        facts.append(None if note.score is None else f"{note.score:.2f} ({note.found_by})")
        output.say("  ".join(" ".join(fact.split()) for fact in facts if fact))
        body = "\n".join([note.text, *details(note)])
        output.say("".join(f"    {line}\n" for line in body.split("\n")))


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
    from langchain_hivemem.database.database import check_export_path
    from langchain_hivemem.notes import exchange

    if file:
        check_export_path(file)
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
