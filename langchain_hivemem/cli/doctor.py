"""`hivemem doctor`."""

from typing import Annotated

import typer

from langchain_hivemem.cli import output, progress
from langchain_hivemem.errors import StorageError

commands = typer.Typer()


@commands.command()
def doctor(
    fix: Annotated[
        bool, typer.Option("--fix", help="Complete the indexes, and rebuild a damaged one.")
    ] = False,
    as_json: output.JsonOption = False,
) -> None:
    """Check the database, the embedding model and the indexes of notes and conversations."""
    from langchain_hivemem.checkpoints.saver import HiveSaver
    from langchain_hivemem.checkpoints.search import health
    from langchain_hivemem.checkpoints.search.methods import conversations_of
    from langchain_hivemem.search.health import Finding
    from langchain_hivemem.store.health import examine
    from langchain_hivemem.store.store import HiveStore, catalog_of

    try:
        with HiveStore() as store, progress.bar() as report:
            catalog_of(store).progress = report
            findings = list(examine(catalog_of(store), fix=fix))
            sound = {finding.check for finding in findings if finding.ok}
            if "database" in sound:
                with HiveSaver() as saver:
                    index = conversations_of(saver).finder.index
                    findings += health.examine(index, report, fix=fix, has_model="model" in sound)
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
