"""Serving the package's LangChain tools over MCP, on standard input and output."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server
from pydantic import ValidationError

from langchain_hivemem.checkpoints.search import ThreadSource
from langchain_hivemem.core.scope import Selection
from langchain_hivemem.errors import HiveMemError
from langchain_hivemem.forgetting import Forgetter, forgetting_tools
from langchain_hivemem.notes.notebook import Notebook
from langchain_hivemem.notes.tools import context_tool, note_tools
from langchain_hivemem.recall.records import ThreadFilter
from langchain_hivemem.recall.tools import conversation_tools
from langchain_hivemem.utils.text import printable

_WRITING_TOOLS = ("remember_note", "forget_note")
# `remember_note` is not destructive, because a note that it supersedes is kept.
_DESTRUCTIVE_TOOLS = ("forget_note",)


def create_tools(notebook: Notebook, history_key: str | None, *, read_only: bool) -> list[BaseTool]:
    """Return the tools for the notebook's project and user.

    A client has the same access as a run of that user. No tool has an argument for the project,
    the user or the history key, so the client cannot change them.
    """
    scope = replace(notebook.scope, history_key=history_key).restricted()
    notebook = notebook.for_caller(scope)
    threads = ThreadFilter(Selection(scope), any_history_key=history_key is None)
    source = ThreadSource.on(notebook.catalog.storage)
    forget_note, _ = forgetting_tools(
        Forgetter(source), lambda: notebook, lambda: threads, by_author=True
    )
    tools = [*note_tools(lambda: notebook), context_tool(lambda: notebook), forget_note]
    if scope.user_id or history_key:
        tools += conversation_tools(source.search, lambda: threads)
    return [tool for tool in tools if not (read_only and tool.name in _WRITING_TOOLS)]


def create_server(tools: Sequence[BaseTool], project: str) -> Server[Any]:
    by_name = {tool.name: tool for tool in tools}

    async def list_tools(_: ServerRequestContext[Any], __: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[_describe_tool(tool) for tool in tools])

    async def call_tool(
        _: ServerRequestContext[Any], call: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if call.name not in by_name:
            raise MCPError(types.INVALID_PARAMS, f"Unknown tool; use one of {', '.join(by_name)}")
        text, failed = await _call_tool(by_name[call.name], call.arguments or {})
        content = types.TextContent(type="text", text=printable(text))
        return types.CallToolResult(content=[content], is_error=failed)

    instructions = f"Long-term memory of the project {project}. Call get_context before a task."
    if "remember_note" in by_name:
        instructions += " Save decisions and solved errors with remember_note."
    return Server(
        "hivemem",
        version=version("langchain-hivemem"),
        instructions=instructions,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


async def serve(server: Server[Any]) -> None:
    """Serve until the client disconnects. Anything else that is printed goes to stderr."""
    async with stdio_server() as (reader, writer):
        await server.run(reader, writer, server.create_initialization_options())


def _describe_tool(tool: BaseTool) -> types.Tool:
    hints = types.ToolAnnotations(
        read_only_hint=tool.name not in _WRITING_TOOLS,
        destructive_hint=tool.name in _DESTRUCTIVE_TOOLS,
        idempotent_hint=True,
        open_world_hint=False,
    )
    schema = convert_to_openai_tool(tool)["function"]["parameters"]
    return types.Tool(
        name=tool.name, description=tool.description, input_schema=schema, annotations=hints
    )


async def _call_tool(tool: BaseTool, arguments: dict[str, Any]) -> tuple[str, bool]:
    """Return the text for the model, and whether the call failed."""
    call = {"type": "tool_call", "id": "mcp", "name": tool.name, "args": arguments}
    try:
        message = await tool.ainvoke(call)
    except ValidationError as error:
        problems = [
            f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors()
        ]
        return f"Error: {'; '.join(problems)}", True
    except HiveMemError as error:
        return f"Error: {error}", True
    return message.text, message.status == "error"
