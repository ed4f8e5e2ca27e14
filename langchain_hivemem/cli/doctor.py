"""`hivemem doctor`."""

from typing import Annotated

import typer

from langchain_hivemem.cli import output, progress
from langchain_hivemem.errors import StorageError

commands = typer.Typer()


@commands.command()
def doctor(
    fix: Annotated[
        bool, typer.Option("--fix", help="Make missing vectors, and rebuild a damaged index.")
    ] = False,
    as_json: output.JsonOption = False,
) -> None:
    """Check the database, the embedding model and the vector index."""
    from langchain_hivemem.store.health import Finding, examine
    from langchain_hivemem.store.store import HiveStore, catalog_of

    try:
        with HiveStore() as store, progress.bar() as report:
            catalog_of(store).progress = report
            findings = list(examine(catalog_of(store), fix=fix))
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
