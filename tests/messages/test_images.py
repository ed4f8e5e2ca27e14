import threading
from copy import deepcopy

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from langchain_hivemem import MessageWindow, prune_images_from_messages
from langchain_hivemem.messages import image_blocks
from langchain_hivemem.messages.images import count_images, size_of
from langchain_hivemem.messages.turns import starts_turn
from tests.history.samples import calling, chat, exchange, image, picture, spellings, thinking
from tests.support.openai_server import OpenAIServer

PRUNED = {"type": "text", "text": "[Image removed.]"}
SPELLINGS = spellings(picture())


@pytest.mark.parametrize(
    "prune", [prune_images_from_messages, MessageWindow(keep_images=False).invoke]
)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_images_are_pruned_in_every_block_format_and_position(spelling, prune):
    block = SPELLINGS[spelling]
    nested = {"type": "tool_result", "tool_use_id": "b", "content": [block]}
    messages = [
        HumanMessage([block]),
        *exchange("a", [block]),
        calling("b"),
        HumanMessage([nested]),
    ]
    before = deepcopy(messages)

    pruned = prune(messages)

    assert [pruned[index].content for index in (0, 2)] == [[PRUNED], [PRUNED]]
    assert pruned[4].content == [nested | {"content": [PRUNED]}]
    assert messages == before


def test_pruning_returns_copies_even_of_messages_with_no_image():
    messages = [
        calling("a", city="Oslo"),
        ToolMessage("r", tool_call_id="a", artifact=threading.Lock()),
    ]

    copies = prune_images_from_messages(messages)

    assert copies == messages
    copies[0].tool_calls[0]["args"]["city"] = "Rome"
    assert messages[0].tool_calls[0]["args"] == {"city": "Oslo"}


def test_pruning_reaches_artifacts_and_generated_images():
    generated = {"type": "image_generation_call", "id": "ig_1", "result": image()["base64"]}
    messages = [AIMessage([generated]), ToolMessage("r", tool_call_id="a", artifact=[image(), 1])]

    reply, result = prune_images_from_messages(messages)

    assert reply.content == [{"type": "image_generation_call", "id": "ig_1"}]
    assert result.artifact == [PRUNED, 1]


def test_pruning_removes_the_thinking_blocks_after_the_image():
    pruned = prune_images_from_messages(["q", thinking(), HumanMessage([image()]), thinking()])

    assert [len(pruned[index].content) for index in (1, 3)] == [2, 1]


def test_max_images_keeps_the_newest():
    first, second, third = (image(picture(side, side)) for side in (1, 2, 3))
    messages = [HumanMessage([first]), AIMessage("a"), HumanMessage([second, third])]

    window = MessageWindow(max_images=1).invoke(messages)

    assert [window[0].content, window[2].content] == [[PRUNED], [PRUNED, third]]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_scaled_image_keeps_its_block_format_and_aspect_ratio(spelling):
    block = SPELLINGS[spelling]

    [scaled] = MessageWindow(max_image_side=32).invoke([HumanMessage([block])])[0].content

    assert size_of(scaled) == (32, 24)
    assert scaled.keys() == block.keys()
    assert MessageWindow(max_image_side=64).invoke([HumanMessage([block])])[0].content == [block]


def test_a_wrong_media_type_is_corrected():
    [block] = MessageWindow().invoke([HumanMessage([image(picture(kind="JPEG"))])])[0].content

    assert block == image(picture(kind="JPEG")) | {"mime_type": "image/jpeg"}


@pytest.mark.parametrize(
    "block",
    [
        image(b"not an image"),
        image(picture(64, 64, noise=True)[:500]),
        image() | {"base64": "ü, no base64"},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}},
        image(picture() + bytes(image_blocks.MAX_BYTES)),
    ],
    ids=["other data", "cut short", "no base64", "empty", "enormous"],
)
def test_an_image_that_cannot_be_sent_becomes_a_placeholder(block):
    [message] = MessageWindow(max_tokens=100).invoke([HumanMessage([block])])

    assert message.text.startswith("[Image removed: it is damaged, too large")


def test_an_image_given_by_url_is_never_fetched(monkeypatch):
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("a connection was made"))
    with OpenAIServer() as server:
        messages = [HumanMessage([{"type": "image_url", "image_url": {"url": server.url}}])]

        assert MessageWindow(max_tokens=1000, max_image_side=8).invoke(messages) == messages


def test_tool_images_move_after_the_results_without_starting_a_turn():
    results = [ToolMessage([image()], tool_call_id=id, name="camera") for id in "ab"]

    window = MessageWindow(capacity=1).invoke([*chat(1), "q", calling("a", "b"), *results])

    assert [message.type for message in window] == ["human", "ai", "tool", "tool", "human"]
    assert [count_images(message) for message in window] == [0, 0, 0, 0, 2]
    assert "the output of camera (call b)" in window[-1].text
    assert not starts_turn(window[-1])
    assert MessageWindow(capacity=1).invoke(window)[0].text == "q"


@pytest.mark.parametrize("content", [[SPELLINGS["responses"]], SPELLINGS["responses"]["image_url"]])
def test_a_screenshot_of_openais_computer_tool_stays_an_image_in_its_result(content):
    from langchain_openai.chat_models.base import _construct_responses_api_input

    kind = {"type": "computer_call_output"}
    screenshots = [ToolMessage(content, tool_call_id=id, additional_kwargs=kind) for id in "ab"]
    messages = ["q", calling("a"), screenshots[0], calling("b"), screenshots[1]]

    sent = _construct_responses_api_input(MessageWindow(max_images=1).invoke(messages))

    outputs = [item["output"] for item in sent if item["type"] == "computer_call_output"]
    assert [size_of(output) for output in outputs] == [(1, 1), (64, 48)]
