"""`hivemem expire`, `erase` and `export-user`, which reach across the parts.

`hivemem migrate`.

`hivemem doctor`.
"""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from langchain_hivemem.cli import output
from langchain_hivemem.core.clock import Clock, parse_span
from langchain_hivemem.errors import StorageError

commands = typer.Typer()

UserArgument = Annotated[str, typer.Argument(help="The user_id of their runs.")]
NamespaceOption = Annotated[
    list[str] | None,
    typer.Option(
        "--namespace", help="A prefix of theirs in the store, such as memories.u1. Repeatable."
    ),
]
_NOUNS = {"histories": "history"}
_SHOWN_IF_ANY = ("histories", "items")


@commands.command()
def expire(
    older_than: Annotated[str, typer.Option(help="How long idle, such as 30d, 12h or 2w.")],
    yes: output.YesOption = False,
) -> None:
    """Delete the threads, histories and artifacts that have been idle for a time. Notes stay."""
    if (span := parse_span(older_than)) is None:
        raise typer.BadParameter(
            f"{older_than!r} is no span; write one such as 30d, 12h or 2w",
            param_hint="--older-than",
        )
    from langchain_hivemem.core import lifecycle
    from langchain_hivemem.hive import Hive

    with Hive() as hive:
        idle, where = lifecycle.idle_for(span, Clock()), hive._storage.database.name
        found = lifecycle.count(hive._expiring_datasets(), idle)
        if not any(found.values()):
            output.say(f"Nothing in {where} has been idle for {older_than}.")
            return
        output.confirm(f"Delete {_listed(found)} from {where}?", yes=yes)
        output.say(f"Deleted {_listed(hive.expire(span))}.")


@commands.command()
def erase(
    user_id: UserArgument, namespace: NamespaceOption = None, yes: output.YesOption = False
) -> None:
    """Delete a user's threads, histories, artifacts and notes, with their vectors."""
    from langchain_hivemem.core import lifecycle
    from langchain_hivemem.hive import Hive

    with Hive() as hive:
        prefixes = _prefixes(namespace)
        found = lifecycle.count(hive._user_datasets(prefixes), lifecycle.of_user(user_id))
        where = hive._storage.database.name
        # Finding nothing is no reason to stop: an earlier deletion may have left traces.
        output.confirm(f"Erase {_listed(found)} of {user_id!r} from {where}?", yes=yes)
        output.say(f"Erased {_listed(hive.delete_user(user_id, namespaces=prefixes))}.")


@commands.command("export-user")
def export_user(
    user_id: UserArgument,
    file: Annotated[Path, typer.Argument(dir_okay=False, help="The zip file to write.")],
    namespace: NamespaceOption = None,
) -> None:
    """Write a zip of all that erase would delete."""
    from langchain_hivemem.hive import Hive

    with Hive() as hive:
        counts = hive.export_user(user_id, file, namespaces=_prefixes(namespace))
    output.say(f"Exported {_listed(counts)} to {file}.")


def _prefixes(given: list[str] | None) -> list[tuple[str, ...]]:
    return [tuple(prefix.split(".")) for prefix in given or ()]  # No label can hold a period.


def _listed(counts: Mapping[str, int]) -> str:
    *first, last = (
        f"{number:,} {_NOUNS.get(name, name[:-1]) if number == 1 else name}"
        for name, number in counts.items()
        if number or name not in _SHOWN_IF_ANY
    )
    return f"{', '.join(first)} and {last}"


@commands.command()
def migrate(
    source: Annotated[
        str,
        typer.Argument(
            help="A SQLite file or a PostgreSQL URL of LangGraph's savers and stores, "
            "or another location of this package."
        ),
    ],
    history_key: Annotated[
        str | None, typer.Option(help="The key of LangGraph's threads that have none.")
    ] = None,
    upgrade_source: Annotated[
        bool,
        typer.Option("--upgrade-source", help="Let an older location be upgraded, to read it."),
    ] = False,
) -> None:
    """Copy everything from SOURCE into the location. It can be stopped and run again."""
    from langchain_hivemem import migration
    from langchain_hivemem.core.display import size_text

    with output.bar() as report:
        done = migration.migrate(source, history_key, upgrade=upgrade_source, progress=report)
    for name, tally in done.tallies.items():
        known = f", {tally.known:,} already there" if tally.known else ""
        output.say(f"{name.capitalize()}: {tally.new:,} copied{known}")
    output.say(f"Source: {size_text(done.source_size)} in {done.source}")
    output.say(f"Now:    {size_text(done.target_size)} in {done.target}")
    failures = [
        (name, *each) for name, one in done.tallies.items() for each in one.failures.items()
    ]
    for name, key, reason in failures:
        output.remark(f"error: {key!r} was left out of the {name}: {reason}")
    if failures:
        raise typer.Exit(1)


@commands.command()
def doctor(
    fix: Annotated[
        bool, typer.Option("--fix", help="Complete the indexes, and rebuild a damaged one.")
    ] = False,
    as_json: output.JsonOption = False,
) -> None:
    """Check the database, the embedding model and the indexes of notes and conversations."""
    from langchain_hivemem.checkpoints.search import ThreadSource
    from langchain_hivemem.core.storage import Storage
    from langchain_hivemem.search.health import Finding, check_store
    from langchain_hivemem.store.catalog import Catalog

    try:
        with closing(Storage(None)) as storage, output.bar() as report:
            storage.progress = report
            findings = list(check_store(Catalog(storage).index, fix=fix))
            passed = {finding.check for finding in findings if finding.ok}
            if "database" in passed:
                conversations = ThreadSource.on(storage).search
                findings += conversations.check(fix=fix, has_model="model" in passed)
    except StorageError as error:
        findings = [Finding("database", False, str(error))]
    output.show_listing(
        findings,
        lambda one: {
            "check": one.check,
            "status": "ok" if one.ok else "PROBLEM",
            "detail": one.detail,
        },
        as_json=as_json,
        empty="",
    )
    if not all(finding.ok for finding in findings):
        raise typer.Exit(1)
