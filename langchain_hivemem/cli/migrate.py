"""`hivemem migrate`."""

from typing import Annotated

import typer

from langchain_hivemem.cli import output, progress

commands = typer.Typer()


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

    with progress.bar() as report:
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
