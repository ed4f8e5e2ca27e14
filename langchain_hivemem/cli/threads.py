"""`hivemem threads`.

`hivemem conversations`.
"""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from langchain_hivemem.cli import output
from langchain_hivemem.errors import HiveMemError

if TYPE_CHECKING:
    from langchain_core.messages import BaseMessage

commands = typer.Typer()


@commands.command()
def threads(
    thread_id: Annotated[str | None, typer.Argument(help="Show this thread's messages.")] = None,
    history_key: Annotated[str | None, typer.Option(help="Only this key's threads.")] = None,
    user: Annotated[str | None, typer.Option(help="Only this user id's threads.")] = None,
    since: output.SinceOption = None,
    limit: Annotated[int | None, typer.Option(min=1, help="The most threads to list.")] = None,
    as_json: output.JsonOption = False,
) -> None:
    """List the threads, newest first, or show the messages of one."""
    from langchain_hivemem.checkpoints.saver import HiveSaver

    with HiveSaver() as saver:
        if thread_id is None:
            found = saver.threads(history_key=history_key, user_id=user, since=since, limit=limit)
            output.show_listing(found, asdict, as_json=as_json, empty="No threads.")
            return
        messages = saver.messages(thread_id)
        if not messages and all(thread.thread_id != thread_id for thread in saver.threads()):
            raise HiveMemError(f"there is no thread {thread_id!r}; hivemem threads lists them")
    output.show_listing(messages, _cells, as_json=as_json, empty="The thread has no messages.")


def _cells(message: "BaseMessage") -> dict[str, object]:
    calls = [
        f"{call['name']}({json.dumps(call['args'], ensure_ascii=False, default=str)})"
        for call in getattr(message, "tool_calls", ())
    ]
    return {"type": message.type, "content": "\n".join(filter(None, [message.text, *calls]))}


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


@commands.command()
def assign(
    thread_id: Annotated[str, typer.Argument(help="A thread that has no owner or no history key.")],
    user: Annotated[str | None, typer.Option(help="The user id of its owner.")] = None,
    history_key: Annotated[str | None, typer.Option(help="Its history key.")] = None,
) -> None:
    """Give a thread the owner or the history key that it lacks."""
    if user is None and history_key is None:
        raise typer.BadParameter("pass --user, --history-key or both")
    from langchain_hivemem.checkpoints.saver import HiveSaver

    with HiveSaver() as saver:
        saver.assign_thread(thread_id, user_id=user, history_key=history_key)
    output.say(f"Assigned {thread_id!r}.")
