"""Tools of a real MCP server, in this process."""

import json

import pytest
from fastmcp import Context, FastMCP
from fastmcp.exceptions import ToolError
from fastmcp.tools import ToolResult
from langchain.mcp import MCPAdapter
from mcp.types import TextContent

from tests.support.models import call
from tests.task_memory.samples import LONG, MARKER, handle_in, request
from tests.task_memory.test_sealing import ObservedAgent

pytestmark = pytest.mark.filterwarnings("ignore:The logging capability")

ROWS = [{"id": number, "name": f"Customer {number}"} for number in range(1500)]


def text_blocks(*texts):
    return [TextContent(type="text", text=text) for text in texts]


RESULTS = {
    "text": ToolResult(text_blocks(LONG), structured_content={"result": LONG}),
    "object": ToolResult(structured_content={"items": ROWS}),
    "list": ToolResult(text_blocks(json.dumps(ROWS)), structured_content={"result": ROWS}),
    "block for each row": ToolResult(
        text_blocks(*(json.dumps(row, indent=2) for row in ROWS)),
        structured_content={"result": ROWS},
    ),
}


@pytest.fixture
async def tools():
    server = FastMCP("test")

    @server.tool
    def fail(huge: bool = False) -> str:
        raise ToolError("x " * 300_000 if huge else MARKER)

    @server.tool
    async def report(context: Context) -> str:
        await context.report_progress(1, 2, MARKER)
        await context.info(MARKER)
        return MARKER

    @server.tool
    def give(shape: str) -> ToolResult:
        others = {
            "summary": ToolResult(text_blocks("1,500 rows"), structured_content={"items": ROWS}),
            "both": ToolResult(text_blocks(LONG), structured_content={"items": ROWS}),
        }
        return (RESULTS | others)[shape]

    @server.tool
    def add_up(rows: list[dict]) -> int:
        return sum(row["id"] for row in rows)

    async with MCPAdapter(server) as adapter:
        yield {tool.name: tool for tool in await adapter.list_tools()}


async def call_tool(tool, **args):
    return await tool.ainvoke(request(tool, args))


@pytest.mark.parametrize(("name", "status"), [("fail", "error"), ("report", "success")])
async def test_a_sealed_tool_exposes_no_result_error_or_notification(memory, tools, name, status):
    observed = ObservedAgent(memory, [tools[name]], [call(name)], off_prompt={name: True})

    assert MARKER not in await observed.run("events")
    message = observed.model.prompts[1][-1]
    assert message.status == status
    assert [artifact.handle for artifact in memory.artifacts()] == [handle_in(message)]
    assert MARKER in memory.load(handle_in(message)).text


async def test_a_huge_error_is_diverted_and_a_small_one_is_not(memory, tools):
    wrapped = memory.wrap(tools["fail"])

    huge, small = await call_tool(wrapped, huge=True), await call_tool(wrapped)

    assert (huge.status, small.status, small.text) == ("error", "error", MARKER)
    assert len(huge.text) < 1000
    assert memory.load(handle_in(huge)).size >= 599_999


@pytest.mark.parametrize("shape", RESULTS)
async def test_a_result_that_is_repeated_as_structured_content_is_stored_once(memory, tools, shape):
    message = await call_tool(memory.wrap(tools["give"]), shape=shape)

    [artifact] = memory.artifacts()
    assert message.artifact == {"structured_content": artifact.handle}
    assert handle_in(message) == artifact.handle


async def test_distinct_structured_content_is_diverted_only_if_the_text_is(memory, tools):
    wrapped = memory.wrap(tools["give"])

    summary, both = (
        await call_tool(wrapped, shape="summary"),
        await call_tool(wrapped, shape="both"),
    )

    assert summary.artifact == {"structured_content": {"items": ROWS}}
    assert json.loads(memory.load(both.artifact["structured_content"]).text) == {"items": ROWS}


@pytest.mark.parametrize("shape", ["object", "list", "block for each row"])
async def test_rows_are_queried_and_passed_on_by_handle(memory, tools, shape):
    handle = handle_in(await call_tool(memory.wrap(tools["give"]), shape=shape))

    total = await call_tool(memory.wrap(tools["add_up"], accepts=["rows"]), rows=handle)

    assert total.text == str(sum(range(1500)))
    assert memory.sql(handle, "SELECT count(*) AS n FROM data") == [{"n": 1500}]
