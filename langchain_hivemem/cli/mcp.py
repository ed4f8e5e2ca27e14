"""`hivemem mcp`."""

from contextlib import closing
from importlib.util import find_spec
from typing import Annotated

import typer

from langchain_hivemem.cli.notes import ProjectOption, UserOption
from langchain_hivemem.core.arguments import identifier, optional
from langchain_hivemem.errors import HiveMemError

commands = typer.Typer()


@commands.command()
def mcp(
    project: ProjectOption = None,
    user: UserOption = None,
    history_key: Annotated[
        str | None,
        typer.Option(help="Search this key's conversations: the user's, or those with no user."),
    ] = None,
    read_only: Annotated[
        bool, typer.Option("--read-only", help="Offer no tool that saves or forgets.")
    ] = False,
) -> None:
    """Serve notes and conversations to an MCP client, on standard input and output."""
    if find_spec("mcp") is None:
        raise HiveMemError('the MCP server needs its extra: pip install "langchain-hivemem[mcp]"')
    import asyncio

    from langchain_hivemem.core.storage import Storage
    from langchain_hivemem.mcp import server
    from langchain_hivemem.notes.notebook import Notebook
    from langchain_hivemem.store.catalog import Catalog

    key = optional(identifier, history_key, "--history-key")
    with closing(Storage(None)) as storage:
        notes = Notebook.open(Catalog(storage), project=project, user_id=user)
        tools = server.tools_for(notes, key, read_only=read_only)
        asyncio.run(server.serve(server.server_for(tools, notes.project)))
