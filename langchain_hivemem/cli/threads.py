"""`hivemem threads`, `conversations`, `explain` and `assign`: the commands for conversations."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from langchain_hivemem.cli import output
from langchain_hivemem.errors import HiveMemError
from langchain_hivemem.utils.text import count_text

if TYPE_CHECKING:
    from langchain_core.messages import BaseMessage

commands = typer.Typer()

UserOption = Annotated[str | None, typer.Option(help="Only the threads of this user id.")]
HistoryKeyOption = Annotated[str | None, typer.Option(help="Only the threads of this history key.")]


@commands.command()
def threads(
    thread_id: Annotated[str | None, typer.Argument(help="Show this thread's messages.")] = None,
    history_key: HistoryKeyOption = None,
    user: UserOption = None,
    tenant: output.TenantOption = None,
    since: output.SinceOption = None,
    limit: Annotated[int | None, typer.Option(min=1, help="List at most this many.")] = None,
    as_json: output.JsonOption = False,
) -> None:
    """List the threads, newest first, or show the messages of one."""
    from langchain_hivemem.checkpoints.saver import HiveSaver

    with HiveSaver() as saver:
        if thread_id is None:
            listed = saver.threads(
                history_key=history_key, user_id=user, tenant_id=tenant, since=since, limit=limit
            )
            output.show_listing(
                listed, lambda thread: thread._cells(), as_json=as_json, empty="No threads."
            )
            return
        messages = saver.messages(thread_id, user_id=user, tenant_id=tenant)
        if not messages and all(thread.thread_id != thread_id for thread in saver.threads()):
            raise HiveMemError(
                f"there is no thread {thread_id!r}; run hivemem threads to list them"
            )
    output.show_listing(
        messages, _message_cells, as_json=as_json, empty="The thread has no messages."
    )


@commands.command()
def conversations(
    query: Annotated[str, typer.Argument(help='The query. It can name a date: "hotel last May".')],
    user: UserOption = None,
    tenant: output.TenantOption = None,
    history_key: HistoryKeyOption = None,
    thread: Annotated[str | None, typer.Option(help="Only this thread.")] = None,
    since: output.SinceOption = None,
    until: Annotated[
        str | None, typer.Option(help="A duration, or the last date included.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, help="Show at most this many.")] = 10,
    as_json: output.JsonOption = False,
) -> None:
    """Search the messages of threads and chat histories by keyword, meaning and date."""
    from langchain_hivemem.checkpoints.saver import HiveSaver

    with HiveSaver() as saver:
        matches = saver.search(
            query,
            user_id=user,
            tenant_id=tenant,
            history_key=history_key,
            thread_id=thread,
            since=since,
            until=until,
            limit=limit,
        )
    output.show_listing(
        matches, lambda match: match._cells(), as_json=as_json, empty="No message matches."
    )


@commands.command()
def explain(
    question: Annotated[str, typer.Argument(help="What the user would ask.")],
    user: Annotated[str | None, typer.Option(help="The user id of the run.")] = None,
    tenant: output.TenantOption = None,
    thread: Annotated[str | None, typer.Option(help="Ask in this thread, not a new one.")] = None,
    project: Annotated[
        str | None, typer.Option(help="The hive's project. Default: this git repository.")
    ] = None,
    history_key: Annotated[str | None, typer.Option(help="The hive's history key.")] = None,
    as_json: output.JsonOption = False,
) -> None:
    """Show what a default Hive would recall for a question, and why the rest is left out."""
    from langchain_hivemem.hive import Hive

    with Hive(project=project, history_key=history_key) as hive:
        explanation = hive.explain(question, user_id=user, tenant_id=tenant, thread_id=thread)
        key = hive.saver._options.default_history_key
    output.show_listing(
        explanation.candidates,
        lambda candidate: candidate._cells(),
        as_json=as_json,
        empty=f"There is nothing to recall for {f'the user {user!r}' if user else 'no user'} "
        f"under the history key {key!r}; check --user, --tenant, --project and --history-key.",
    )
    output.remark(f"{explanation.describe_tokens()}.")


@commands.command()
def assign(
    thread_id: Annotated[
        str | None, typer.Argument(help="A thread or session that has no owner or no history key.")
    ] = None,
    user: Annotated[str | None, typer.Option(help="The user id of its owner.")] = None,
    tenant: output.TenantOption = None,
    history_key: Annotated[str | None, typer.Option(help="Its history key.")] = None,
    every_thread: Annotated[
        bool, typer.Option("--all", help="Give the history key to every thread that has none.")
    ] = False,
) -> None:
    """Set the user, the tenant or the history key of a thread that has none."""
    if (thread_id is None) != every_thread:
        raise typer.BadParameter("pass either a thread id or --all")
    if every_thread and (user is not None or tenant is not None or history_key is None):
        raise typer.BadParameter("--all takes --history-key only; give each thread its own --user")
    if user is None and tenant is None and history_key is None:
        raise typer.BadParameter("pass --user, --tenant or --history-key")
    from langchain_hivemem.checkpoints.saver import HiveSaver
    from langchain_hivemem.conversations import sessions
    from langchain_hivemem.conversations.threads.queries import assign_history_key
    from langchain_hivemem.core.arguments import identifier

    with HiveSaver() as saver:
        if thread_id is not None:
            saver.assign_thread(thread_id, user_id=user, tenant_id=tenant, history_key=history_key)
            output.say(f"Assigned {thread_id!r}.")
            return
        with saver._storage.database.write() as tx:
            key = identifier(history_key, "--history-key")
            count = assign_history_key(tx, key) + sessions.assign_history_key(tx, key)
    output.say(f"Assigned {count_text(count, 'thread')}.")


def _message_cells(message: "BaseMessage") -> dict[str, object]:
    calls = [
        f"{call['name']}({json.dumps(call['args'], ensure_ascii=False, default=str)})"
        for call in getattr(message, "tool_calls", ())
    ]
    return {"type": message.type, "content": "\n".join(filter(None, [message.text, *calls]))}
