import base64
from typing import Annotated, Any

import pytest
from langchain_core.tools import StructuredTool, Tool, tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import BaseModel

from tests.task_memory.samples import UNKNOWN_HANDLE, call_memory_tool, call_tool, handle_in, png


class Order(BaseModel):
    id: int


def tool_accepting(annotation):
    """Return a tool whose argument `body` has this annotation, and a list of what it received."""
    received = []

    @tool
    def send(body: annotation, subject: str = "") -> str:
        """Send it."""
        received.extend([body, subject])
        return "sent"

    return send, received


@pytest.mark.parametrize(
    ("annotation", "data", "expected"),
    [
        (str, "héllo", "héllo"),
        (str, {"id": 1}, '{"id": 1}'),
        (bytes, png(), png()),
        (bytes, "héllo", "héllo".encode()),
        (Annotated[bytes | None, "The picture"], png(), png()),
        (dict, {"id": 1}, {"id": 1}),
        (list[Order], '{"id": 1}\n{"id": 2}\n', [Order(id=1), Order(id=2)]),
        (Order, '\ufeff{"id": 1}', Order(id=1)),
        (str | bytes, png(), png()),
        (Any, "text", "text"),
        (list[dict], {"items": [{"id": 1}, {"a": "2"}], "page": 1}, [{"id": 1}, {"a": "2"}]),
        (list[dict], {"id": 1}, [{"id": 1}]),
        (list[dict], {"columns": ["a", "b"], "rows": [[1, 2]]}, [{"a": 1, "b": 2}]),
        (list[dict], "day;sum\n2026-01-31;1,5\n", [{"day": "2026-01-31", "sum": 1.5}]),
        (list[dict] | str, "a,b\n1,2\n", "a,b\n1,2\n"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_tool_receives_the_content_in_the_form_of_its_annotation(
    memory, annotation, data, expected
):
    send, received = tool_accepting(annotation)
    handle = memory.put(data)

    call_tool(memory.wrap(send, accepts=["body"]), body=handle, subject=handle)

    assert received == [expected, handle]


def test_the_rows_of_a_query_arrive_as_a_list(memory):
    send, received = tool_accepting(list[dict])
    handle = memory.put("who,n\n@ann,2\n@ann,3\n")
    query = "SELECT who, sum(n) AS n FROM data GROUP BY 1"
    rows = call_memory_tool(memory, "memory_sql", handle=handle, query=query, as_handle=True)

    call_tool(memory.wrap(send, accepts=["body"]), body=handle_in(rows))

    assert received[0] == [{"who": "@ann", "n": 5}]


def test_the_argument_is_advertised_as_a_string(memory):
    send, _ = tool_accepting(Annotated[list[Order], "The orders."])

    schema = convert_to_openai_tool(memory.wrap(send, accepts=["body"]))["function"]["parameters"]

    assert schema["properties"]["body"]["type"] == "string"
    assert schema["properties"]["body"]["description"].startswith("The orders. Takes a hive://")
    assert schema["required"] == ["body"]


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (str, "plain words", "plain words"),
        (str, "d41d8cd98f00b204e9800998ecf8427e", "d41d8cd98f00b204e9800998ecf8427e"),
        (str, f"{UNKNOWN_HANDLE} has the data", f"{UNKNOWN_HANDLE} has the data"),
        (dict, '{"id": 1}', {"id": 1}),
        (dict, {"id": 1}, {"id": 1}),
    ],
)
def test_a_value_that_is_not_a_handle_is_not_expanded(memory, annotation, value, expected):
    send, received = tool_accepting(annotation)
    call_tool(memory.wrap(send, accepts=["body"]), body=value)
    assert received[0] == expected


@pytest.mark.parametrize(
    ("annotation", "handle", "cause"),
    [
        (str, lambda _: UNKNOWN_HANDLE, "no artifact"),
        (str, lambda _: UNKNOWN_HANDLE[:-5], "not a handle"),
        (str, lambda memory: memory.put(png()), "does not hold text"),
        (dict, lambda memory: memory.put("prose"), "does not hold JSON"),
        (list, lambda memory: memory.put(png()), "does not hold JSON or a table"),
    ],
)
def test_an_unusable_handle_is_an_error_and_the_tool_does_not_run(
    memory, annotation, handle, cause
):
    send, received = tool_accepting(annotation)

    message = call_tool(memory.wrap(send, accepts=["body"]), body=handle(memory))

    assert (message.status, received) == ("error", [])
    assert cause in message.content


async def test_a_json_schema_tool_receives_text_json_or_base64(memory):
    received = {}

    async def upload(**arguments):
        received.update(arguments)
        return "done"

    properties = {
        "note": {"type": "string"},
        "rows": {"anyOf": [{"type": "array"}, {"type": "null"}]},
        "file": {"type": "string", "contentEncoding": "base64"},
    }
    schema = {"type": "object", "properties": properties}
    original = StructuredTool(name="upload", args_schema=schema, coroutine=upload)
    handles = dict(zip(properties, map(memory.put, ("hi", [1], png())), strict=True))

    await memory.wrap(original, accepts=properties).ainvoke(handles)

    assert received == {"note": "hi", "rows": [1], "file": base64.b64encode(png()).decode()}


def test_a_single_input_tool_takes_a_handle(memory):
    shout = memory.wrap(Tool("shout", str.upper, "Shout."), accepts=["tool_input"])

    assert shout.invoke(memory.put("hi")) == "HI"
    assert shout.invoke({"__arg1": memory.put("hi")}) == "HI"


def test_output_from_a_sealed_argument_is_sealed_unless_off_prompt_is_false(memory):
    send, _ = tool_accepting(str)
    handle = memory.put("secret", off_prompt=True)
    unsealed = memory.wrap(send, accepts=["body"], off_prompt=False)

    sealed = call_tool(memory.wrap(send, accepts=["body"]), body=handle)

    assert sealed.content == f"Sealed as {handle_in(sealed)}. Pass this handle to a tool."
    assert call_tool(unsealed, body=handle).content == "sent"
    assert call_tool(unsealed, {"off_prompt": "auto"}, body=handle).content.startswith("Sealed")


def test_wrap_rejects_an_unknown_argument_in_accepts(memory):
    with pytest.raises(ValueError, match=r"'text'.*body, subject"):
        memory.wrap(tool_accepting(str)[0], accepts=["text"])
