import base64
import json
from dataclasses import dataclass

import pytest
from langchain_core.documents import Document
from langchain_core.messages import ToolMessage
from langgraph.types import Command

from langchain_hivemem import TaskMemory
from langchain_hivemem.messages.tokens import count_tokens
from langchain_hivemem.task_memory import content
from tests.task_memory.samples import (
    LONG,
    call_tool,
    handle_in,
    handles_in,
    image_block,
    png,
    returning,
)

PNG_URL = "data:image/png;base64," + base64.b64encode(png()).decode()
PDF = b"%PDF-1.4 report"


def run_wrapped(memory, value, **options):
    return call_tool(memory.wrap(returning(value), **options))


@pytest.mark.parametrize(
    "value",
    [
        "short",
        "",
        None,
        [],
        {"a": 1},
        {"type": "image", "url": "https://example.com/a.png"},
        ["a", "b"],
        [Document("short")],
        [{"type": "text", "text": "A chart."}, image_block(png())],
        [{"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}],
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_small_output_is_unchanged(memory, value):
    assert run_wrapped(memory, value) == call_tool(returning(value))
    assert memory.artifacts() == []


def test_the_threshold_is_in_tokens():
    text = "one two three " * 40
    at, under = (TaskMemory(":memory:", threshold=count_tokens(text) - less) for less in (0, 1))

    assert run_wrapped(at, text).content == text
    assert handles_in(run_wrapped(under, text))


def test_even_a_few_bytes_are_diverted_and_stored_exactly(memory):
    assert memory.load(handle_in(run_wrapped(memory, b"\x00\xff\x01"))).data == b"\x00\xff\x01"


def test_bytes_inside_a_value_become_handles(memory):
    output = json.loads(run_wrapped(memory, {"name": "chart", "image": png()}).content)

    assert output["name"] == "chart"
    assert memory.load(output["image"]).data == png()


def test_large_text_is_diverted_and_the_image_beside_it_stays(memory):
    text, image = run_wrapped(memory, [{"type": "text", "text": LONG}, image_block(png())]).content

    assert memory.load(handle_in(text["text"])).text == LONG
    assert image == image_block(png())


@pytest.mark.parametrize(
    "block",
    [
        image_block(png()),
        {"type": "image_url", "image_url": {"url": PNG_URL}},
        {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": PNG_URL[22:]},
        },
        png(),
    ],
    ids=["standard", "openai", "anthropic", "bytes"],
)
def test_sealed_text_and_images_each_get_a_handle(memory, block):
    message = run_wrapped(memory, [{"type": "text", "text": "A chart."}, block], off_prompt=True)

    text, image = map(memory.load, handles_in(message))
    assert (text.text, image.data, image.media_type) == ("A chart.", png(), "image/png")


def test_an_image_block_outside_a_list_is_treated_as_an_image(memory):
    assert run_wrapped(memory, image_block(png())).content == [image_block(png())]
    assert (
        memory.load(handle_in(run_wrapped(memory, image_block(png()), off_prompt=True))).data
        == png()
    )


def test_a_file_block_is_diverted_as_bytes(memory):
    block = {
        "type": "file",
        "base64": base64.b64encode(PDF).decode(),
        "mime_type": "application/pdf",
    }
    assert memory.load(handle_in(run_wrapped(memory, [block]))).data == PDF


@pytest.mark.parametrize(
    "value",
    [
        LONG.splitlines(),
        [{"type": "image", "name": f"{n}.png", "size": n} for n in range(900)],
        [{"type": "file", "name": f"{n}.txt", "url": "https://example.com"} for n in range(900)],
        [{"type": "text", "text": "Hi", "author": n} for n in range(900)],
    ],
    ids=["strings", "image records", "file records", "text records"],
)
def test_a_list_that_only_looks_like_blocks_is_kept_as_json(memory, value):
    assert json.loads(memory.load(handle_in(run_wrapped(memory, value))).text) == value


def test_large_objects_are_stored_as_json(memory):
    [record] = json.loads(memory.load(handle_in(run_wrapped(memory, [Document(LONG)]))).text)
    assert record["page_content"] == LONG


def test_content_is_diverted_and_the_message_artifact_is_unchanged(memory):
    fetch = returning((LONG, {"pages": 3}), response_format="content_and_artifact")

    message = call_tool(memory.wrap(fetch))

    assert memory.load(handle_in(message)).text == LONG
    assert message.artifact == {"pages": 3}


def test_a_command_has_its_message_diverted_and_the_rest_untouched(memory):
    earlier = ToolMessage(LONG, tool_call_id="earlier")
    update = {"messages": [earlier, ToolMessage(LONG, tool_call_id="call-1")], "page": LONG}

    command = run_wrapped(memory, Command(update=update, goto="next"))

    assert memory.load(handle_in(command.update["messages"][1])).text == LONG
    assert command.update["messages"][0] is earlier
    assert (command.update["page"], command.goto) == (LONG, "next")
    assert update["messages"][1].content == LONG


@dataclass
class State:
    chat: list


@pytest.mark.parametrize(
    "shape",
    [
        lambda message: message,
        lambda message: [Command(goto="next"), message],
        lambda message: Command(update=[message]),
        lambda message: Command(update=[("messages", [message])]),
        lambda message: Command(update={"chat": message}),
        lambda message: Command(update=State([message])),
        lambda message: Command(update={"messages": [message.model_dump()]}),
    ],
)
def test_a_message_is_diverted_in_any_shape_of_result(memory, shape):
    result = run_wrapped(memory, shape(ToolMessage(LONG, tool_call_id="call-1")))

    assert len(repr(result)) < 2000
    assert memory.load(handle_in(repr(result))).text == LONG


@pytest.mark.parametrize("form", ["content", "content_and_artifact"])
def test_an_output_over_the_size_limit_is_an_error_for_the_model(memory, monkeypatch, form):
    monkeypatch.setattr(content, "MAX_BYTES", 1_000_000)
    value = "x" * 1_000_001

    message = call_tool(
        memory.wrap(returning(value if form == "content" else (value, 1), response_format=form))
    )

    assert message.status == "error"
    assert "larger than 1 MB" in message.content
