"""The commands that span every part: deleting, exporting, renaming, migrating and `doctor`."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from langchain_hivemem.cli import output
from langchain_hivemem.core.clock import Clock, parse_span
from langchain_hivemem.errors import HiveMemError, StorageError
from langchain_hivemem.utils.text import count_text

commands = typer.Typer()

UserArgument = Annotated[str, typer.Argument(help="The user_id that the user's runs pass.")]
NamespaceOption = Annotated[
    list[str] | None,
    typer.Option(
        "--namespace", help="A store namespace of theirs, such as memories.u1. Repeatable."
    ),
]
_ANY_PROJECT = "default"  # These commands cover every project, so they need not ask git for one.
_MAX_LISTED_THREADS = 20
_IRREGULAR_SINGULARS = {"histories": "history"}
_OMITTED_IF_ZERO = ("histories", "items")


@commands.command()
def expire(
    older_than: Annotated[str, typer.Option(help="The idle time, such as 30d, 12h or 2w.")],
    yes: output.YesOption = False,
) -> None:
    """Delete the threads, histories and artifacts that have been idle. Notes are kept."""
    if (idle_time := parse_span(older_than)) is None:
        raise typer.BadParameter(
            f"{older_than!r} is not a duration; pass one such as 30d, 12h or 2w",
            param_hint="--older-than",
        )
    from langchain_hivemem.core import lifecycle
    from langchain_hivemem.core.scope import Scope
    from langchain_hivemem.hive import Hive

    with Hive(project=_ANY_PROJECT) as hive:
        location = hive._storage.database.name
        idle = lifecycle.idle_for(idle_time, Clock(), Scope())
        counts = lifecycle.count(hive._expiring_datasets(), idle)
        if not any(counts.values()):
            output.say(f"Nothing in {location} has been idle for {older_than}.")
            return
        output.confirm(f"Delete {_describe_counts(counts)} from {location}?", yes=yes)
        output.say(f"Deleted {_describe_counts(hive.expire(idle_time))}.")


@commands.command()
def erase(
    user_id: UserArgument,
    tenant: output.TenantOption = None,
    namespace: NamespaceOption = None,
    yes: output.YesOption = False,
) -> None:
    """Delete a user's threads, histories, artifacts and notes, with their vectors."""
    from langchain_hivemem.core import lifecycle
    from langchain_hivemem.hive import Hive

    with Hive(project=_ANY_PROJECT) as hive:
        prefixes = _parse_prefixes(namespace)
        counts = lifecycle.count(hive._user_datasets(prefixes), lifecycle.of_user(user_id, tenant))
        location = hive._storage.database.name
        # Continue even if nothing was found, because an earlier deletion may have left text in the
        # database file.
        who = f"{user_id!r} of tenant {tenant!r}" if tenant else repr(user_id)
        output.confirm(f"Erase {_describe_counts(counts)} of {who} from {location}?", yes=yes)
        erased = hive.delete_user(user_id, tenant_id=tenant, namespaces=prefixes)
        output.say(f"Erased {_describe_counts(erased)}.")


@commands.command("erase-tenant")
def erase_tenant(
    tenant_id: Annotated[str, typer.Argument(help="The tenant_id that its users' runs pass.")],
    namespace: NamespaceOption = None,
    yes: output.YesOption = False,
) -> None:
    """Delete all of an organization's data, including its users' and its shared notes."""
    from langchain_hivemem.core import lifecycle
    from langchain_hivemem.hive import Hive

    with Hive(project=_ANY_PROJECT) as hive:
        prefixes = _parse_prefixes(namespace)
        counts = lifecycle.count(hive._user_datasets(prefixes), lifecycle.of_tenant(tenant_id))
        where = f"of tenant {tenant_id!r} from {hive._storage.database.name}"
        output.confirm(f"Erase {_describe_counts(counts)} {where}?", yes=yes)
        erased = hive.delete_tenant(tenant_id, namespaces=prefixes)
    output.say(f"Erased {_describe_counts(erased)}.")


@commands.command("delete-thread")
def delete_thread(
    thread_id: Annotated[str, typer.Argument(help="The id that hivemem threads shows.")],
    user: Annotated[str | None, typer.Option(help="Refuse unless this user id owns it.")] = None,
    tenant: output.TenantOption = None,
    notes: Annotated[
        bool, typer.Option("--notes", help="Also delete the notes that came from it.")
    ] = False,
    yes: output.YesOption = False,
) -> None:
    """Delete a thread, with its artifacts and the copies that were replayed from it."""
    from langchain_hivemem.hive import Hive

    with Hive(project=_ANY_PROJECT) as hive:
        output.confirm(f"Delete {thread_id!r} from {hive._storage.database.name}?", yes=yes)
        counts = hive.delete_thread(thread_id, user_id=user, tenant_id=tenant, notes=notes)
    if not any(counts.values()):
        raise HiveMemError(f"there is no thread {thread_id!r}; run hivemem threads to list them")
    output.say(f"Deleted {_describe_counts(counts)}.")


@commands.command("rename-project")
def rename_project(
    old: Annotated[str, typer.Argument(help="The project that has the notes and threads.")],
    new: Annotated[str, typer.Argument(help="Its new name. What that project has already stays.")],
) -> None:
    """Move a project's notes, and the threads that have it as their history key."""
    from langchain_hivemem.conversations import sessions
    from langchain_hivemem.conversations.threads.queries import rename_history_key
    from langchain_hivemem.core.arguments import identifier
    from langchain_hivemem.core.storage import Storage
    from langchain_hivemem.notes.projects import rename_notes
    from langchain_hivemem.store.catalog import Catalog

    if identifier(old, "OLD") == identifier(new, "NEW"):
        raise typer.BadParameter("the two names are the same")
    with closing(Storage(None)) as storage, output.bar() as progress:
        storage.progress = progress
        counts = {"notes": rename_notes(Catalog(storage), old, new)}
        with storage.database.write() as tx:
            counts["threads"] = rename_history_key(tx, old, new)
            counts["histories"] = sessions.rename_history_key(tx, old, new)
    if not any(counts.values()):
        raise HiveMemError(f"the project {old!r} has no notes or threads; check its spelling")
    output.say(f"Moved {_describe_counts(counts)} to {new!r}.")


@commands.command("export-user")
def export_user(
    user_id: UserArgument,
    file: Annotated[Path, typer.Argument(dir_okay=False, help="The zip file to write.")],
    tenant: output.TenantOption = None,
    namespace: NamespaceOption = None,
) -> None:
    """Write everything that erase would delete to a zip file."""
    from langchain_hivemem.hive import Hive

    with Hive(project=_ANY_PROJECT) as hive:
        counts = hive.export_user(
            user_id, file, tenant_id=tenant, namespaces=_parse_prefixes(namespace)
        )
    output.say(f"Exported {_describe_counts(counts)} to {file}.")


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
        str | None, typer.Option(help="The history key for LangGraph threads that have none.")
    ] = None,
    upgrade_source: Annotated[
        bool,
        typer.Option("--upgrade-source", help="Upgrade a source that has an older format."),
    ] = False,
    asks_for_key: Annotated[
        bool,
        typer.Option("--source-key", help="Ask for the source's key, if it is not the setting's."),
    ] = False,
    source_key: Annotated[str | None, typer.Argument(hidden=True)] = None,
) -> None:
    """Copy everything from SOURCE into the location. It can be stopped and run again.

    The copy is encrypted if the setting encryption_key is set.
    """
    from langchain_hivemem import migration
    from langchain_hivemem.checkpoints.importing import describe_shared
    from langchain_hivemem.core.display import size_text

    if source_key is not None and not asks_for_key:
        raise typer.BadParameter("pass one SOURCE; the target is the location in the settings")
    if asks_for_key and source_key is None:
        source_key = typer.prompt("The source's encryption_key", hide_input=True, err=True)
    with output.bar() as progress:
        report = migration.migrate(
            source, history_key, upgrade=upgrade_source, source_key=source_key, progress=progress
        )
    for name, result in report.results.items():
        existing = f", {result.existing:,} already there" if result.existing else ""
        deleted = (
            f", {result.deleted:,} left out as deleted or erased here" if result.deleted else ""
        )
        output.say(f"{name.capitalize()}: {result.new:,} copied{existing}{deleted}")
    output.say(f"Source: {size_text(report.source_size)} in {report.source}")
    output.say(f"Now:    {size_text(report.target_size)} in {report.target}")
    for name, result in report.results.items():
        if result.unowned:
            output.remark(_describe_unowned(result.unowned))
        if result.shared:
            output.remark(f"warning: {describe_shared(result.shared)}")
        for key, reason in result.failures.items():
            output.remark(f"error: {key!r} was left out of the {name}: {reason}")
    if any(result.failures for result in report.results.values()):
        raise typer.Exit(1)


@commands.command()
def doctor(
    fix: Annotated[
        bool, typer.Option("--fix", help="Complete the indexes, and rebuild any that is damaged.")
    ] = False,
    as_json: output.JsonOption = False,
) -> None:
    """Check the database, the embedding model and the indexes of notes and conversations."""
    from langchain_hivemem.checkpoints.search import ThreadSource
    from langchain_hivemem.core.storage import Storage
    from langchain_hivemem.search.health import Finding, check_store
    from langchain_hivemem.store.catalog import Catalog

    try:
        with closing(Storage(None)) as storage, output.bar() as progress:
            storage.progress = progress
            findings = list(check_store(Catalog(storage).index_of([()]), fix=fix))
            passed = {finding.check for finding in findings if finding.ok}
            if "database" in passed:
                conversations = ThreadSource.on(storage).search
                findings += conversations.check(fix=fix, has_model="model" in passed)
    except StorageError as error:
        findings = [Finding("database", False, str(error))]
    output.show_listing(
        findings,
        lambda finding: {
            "check": finding.check,
            "status": "ok" if finding.ok else "PROBLEM",
            "detail": finding.detail,
        },
        as_json=as_json,
        empty="",
    )
    if not all(finding.ok for finding in findings):
        raise typer.Exit(1)


def _describe_unowned(thread_ids: list[str]) -> str:
    listed = ", ".join(map(repr, thread_ids[:_MAX_LISTED_THREADS]))
    if len(thread_ids) > _MAX_LISTED_THREADS:
        listed += ", and more that hivemem threads shows with no user"
    return (
        f"warning: {count_text(len(thread_ids), 'thread')} came with no owner: {listed}. A user "
        "cannot open such a thread under a Hive, and erasing them does not delete it. To give one "
        "an owner, run: hivemem assign THREAD_ID --user ID"
    )


def _parse_prefixes(namespaces: list[str] | None) -> list[tuple[str, ...]]:
    # A namespace label cannot contain a period, so splitting is unambiguous.
    return [tuple(namespace.split(".")) for namespace in namespaces or ()]


def _describe_counts(counts: Mapping[str, int]) -> str:
    """Return a phrase such as "2 threads, 1 history and 0 artifacts"."""
    *others, last = (
        f"{number:,} {_IRREGULAR_SINGULARS.get(name, name[:-1]) if number == 1 else name}"
        for name, number in counts.items()
        if number or name not in _OMITTED_IF_ZERO
    )
    return f"{', '.join(others)} and {last}"
