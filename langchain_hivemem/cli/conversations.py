"""`hivemem conversations`."""

from typing import Annotated

import typer

from langchain_hivemem.cli import output

commands = typer.Typer()


@commands.command()
def conversations(
    query: Annotated[str, typer.Argument(help='What was said, and maybe when: "hotel last May".')],
    user: Annotated[str | None, typer.Option(help="Only this user id's threads.")] = None,
    history_key: Annotated[str | None, typer.Option(help="Only this key's threads.")] = None,
    thread: Annotated[str | None, typer.Option(help="Only this thread.")] = None,
    since: output.SinceOption = None,
    until: Annotated[str | None, typer.Option(help="A span, or the last date to include.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="The most messages to show.")] = 10,
    as_json: output.JsonOption = False,
) -> None:
    """Search what was said in threads, by words, meaning and date."""
    from langchain_hivemem.checkpoints.saver import HiveSaver

    with HiveSaver() as saver:
        found = saver.search(
            query,
            user_id=user,
            history_key=history_key,
            thread_id=thread,
            since=since,
            until=until,
            limit=limit,
        )
    output.show_listing(
        found, lambda one: one._cells(), as_json=as_json, empty="No message matches."
    )
