"""Serving the package's LangChain tools over MCP, on standard input and output."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server
from pydantic import ValidationError

from langchain_hivemem.checkpoints.search import ThreadSource
from langchain_hivemem.core.scope import Scope, Selection
from langchain_hivemem.errors import HiveMemError
from langchain_hivemem.notes.notebook import Notebook
from langchain_hivemem.notes.tools import context_tool, forget_tool, note_tools
from langchain_hivemem.recall.records import ThreadFilter
from langchain_hivemem.recall.tools import conversation_tools
from langchain_hivemem.utils.text import printable

_WRITING = ("remember_note", "forget_note")
_DESTRUCTIVE = ("forget_note",)  # A superseded note is kept.


def tools_for(notes: Notebook, history_key: str | None, *, read_only: bool) -> list[BaseTool]:
    """Return the tools of one scope. None of their arguments names a project, a user or a key."""
    tools = [
        *note_tools(lambda: notes),
        context_tool(lambda: notes),
        forget_tool(lambda: notes, by_author=True),
    ]
    if notes.user_id or history_key:
        scope = Scope(notes.user_id, history_key=history_key).restricted()
        threads = ThreadFilter(Selection(scope), any_history_key=history_key is None)
        tools += conversation_tools(ThreadSource.on(notes.catalog.storage).search, lambda: threads)
    return [tool for tool in tools if not (read_only and tool.name in _WRITING)]


def server_for(tools: Sequence[BaseTool], project: str) -> Server[Any]:
    by_name = {tool.name: tool for tool in tools}

    async def list_tools(_: ServerRequestContext[Any], __: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[_described(tool) for tool in tools])

    async def call_tool(
        _: ServerRequestContext[Any], call: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if call.name not in by_name:
            raise MCPError(types.INVALID_PARAMS, f"Unknown tool; use one of {', '.join(by_name)}")
        text, failed = await _answer(by_name[call.name], call.arguments or {})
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
    """Answer until the client closes its end. Anything else that is printed goes to stderr."""
    async with stdio_server() as (reader, writer):
        await server.run(reader, writer, server.create_initialization_options())


def _described(tool: BaseTool) -> types.Tool:
    hints = types.ToolAnnotations(
        read_only_hint=tool.name not in _WRITING,
        destructive_hint=tool.name in _DESTRUCTIVE,
        idempotent_hint=True,
        open_world_hint=False,
    )
    schema = convert_to_openai_tool(tool)["function"]["parameters"]
    return types.Tool(
        name=tool.name, description=tool.description, input_schema=schema, annotations=hints
    )


async def _answer(tool: BaseTool, arguments: dict[str, Any]) -> tuple[str, bool]:
    """Return what the model should read, and whether the call failed."""
    call = {"type": "tool_call", "id": "mcp", "name": tool.name, "args": arguments}
    try:
        message = await tool.ainvoke(call)
    except ValidationError as error:
        wrong = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        return f"Error: {'; '.join(wrong)}", True
    except HiveMemError as error:
        return f"Error: {error}", True
    return message.text, message.status == "error"
