"""The command `hivemem mcp`, which runs the MCP server."""

import re
from contextlib import closing
from typing import Annotated

import typer

from langchain_hivemem.cli.notes import ProjectOption, UserOption
from langchain_hivemem.cli.output import TenantOption
from langchain_hivemem.core.arguments import identifier, optional
from langchain_hivemem.errors import HiveMemError

commands = typer.Typer()

_OLDEST_MCP = (2, 4)


@commands.command()
def mcp(
    project: ProjectOption = None,
    user: UserOption = None,
    tenant: TenantOption = None,
    history_key: Annotated[
        str | None,
        typer.Option(help="Search only the conversations that have this history key."),
    ] = None,
    read_only: Annotated[
        bool, typer.Option("--read-only", help="Leave out the tools that save or delete notes.")
    ] = False,
) -> None:
    """Serve notes and conversations to an MCP client, on standard input and output."""
    _require_mcp()
    import asyncio

    from langchain_hivemem.core.storage import Storage
    from langchain_hivemem.mcp import server
    from langchain_hivemem.notes.notebook import Notebook
    from langchain_hivemem.store.catalog import Catalog

    history_key = optional(identifier, history_key, "--history-key")
    with closing(Storage(None)) as storage:
        notebook = Notebook.open(Catalog(storage), project=project, user_id=user, tenant_id=tenant)
        tools = server.create_tools(notebook, history_key, read_only=read_only)
        asyncio.run(server.serve(server.create_server(tools, notebook.project)))


def _require_mcp() -> None:
    from importlib.metadata import version
    from importlib.util import find_spec

    if find_spec("mcp") is None:
        problem = 'needs its extra: pip install "langchain-hivemem[mcp]"'
    elif tuple(map(int, re.findall(r"\d+", installed := version("mcp"))[:2])) < _OLDEST_MCP:
        problem = f"needs mcp {_OLDEST_MCP[0]}.{_OLDEST_MCP[1]} or later, and this is {installed}"
    else:
        return
    raise HiveMemError(
        f"the MCP server {problem}. If this environment has langchain-mcp-adapters, which needs "
        'mcp 1.x, install the server alone: uv tool install "path/to/clone[mcp]"'
    )
