"""Providers' rules, checked against the payloads that their LangChain models build."""

import base64
import io
import random

import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from PIL import Image

from langchain_hivemem import HiveChatMessageHistory, MessageWindow
from langchain_hivemem.history.trimming import has_thinking
from langchain_hivemem.messages import images
from tests.history.samples import (
    calling,
    chat,
    count_message_tokens,
    encoded,
    exchange,
    image,
    picture,
    server_call,
    server_result,
    thinking,
    tool_addition,
    words,
)
from tests.support.models import ScriptedModel, call
from tests.support.versions import needs


def claude_payload(messages):
    from langchain_anthropic import ChatAnthropic

    return ChatAnthropic(model="claude-opus-5-5", api_key="none")._get_request_payload(messages)


def block_types(payload):
    """Return each message's role and the types of its blocks."""
    return [
        " ".join(
            [
                message["role"],
                *(block["type"] for block in message["content"] if isinstance(block, dict)),
            ]
        )
        for message in payload["messages"]
    ]


def test_a_tool_addition_stays_after_its_results_and_is_dropped_with_them():
    messages = [SystemMessage("s"), "q", *exchange("a", [image()]), tool_addition()]

    payload = claude_payload(MessageWindow().invoke(messages))
    later = MessageWindow(capacity=3).invoke([*messages, AIMessage("a"), "next"])

    assert payload["system"] == "s"
    assert block_types(payload)[2:] == ["user tool_result text image", "system tool_addition"]
    assert [message.text for message in later] == ["s", "next"]


@needs("langchain-openai", "1.8.11")
def test_openais_additional_tools_stay_in_place():
    from langchain_openai import ChatOpenAI

    added = {"type": "additional_tools", "role": "developer", "tools": []}
    messages = [*chat(1), HumanMessage("q"), SystemMessage([added]), *exchange("a")]
    model = ChatOpenAI(model="gpt-5.5", api_key="none", use_responses_api=True)

    sent = model._get_request_payload(MessageWindow(capacity=1).invoke(messages))["input"]

    assert [item["type"] for item in sent[:3]] == ["message", "additional_tools", "function_call"]


@needs("deepagents", "0.7.32")
def test_a_tool_of_a_deep_agents_skill_is_added_in_place(tmp_path):
    from deepagents.backends import FilesystemBackend
    from deepagents.middleware import FilesystemMiddleware, SkillsMiddleware
    from langchain.agents import create_agent
    from langchain.agents.middleware import wrap_model_call
    from langchain_anthropic import ChatAnthropic
    from langchain_core.tools import tool

    @tool
    def refund():
        """Refund an order."""

    skill = tmp_path / "skills" / "refunds" / "SKILL.md"
    skill.parent.mkdir(parents=True)
    header = "name: refunds\ndescription: Refunds.\nmetadata:\n  include_tools: refund"
    skill.write_text(f"---\n{header}\n---\nUse the tool.")
    backend = FilesystemBackend(root_dir=tmp_path, virtual_mode=True)
    model = ScriptedModel(script=[call("read_file", file_path="/skills/refunds/SKILL.md"), "Done."])
    middleware = [
        FilesystemMiddleware(backend=backend),
        SkillsMiddleware(backend=backend, sources=["/skills/"], tools=[refund]),
        MessageWindow(max_tokens=8000).middleware(),
        wrap_model_call(lambda request, handler: handler(request.override(model=model))),
    ]

    claude = ChatAnthropic(model="claude-opus-5-5", api_key="none")
    create_agent(claude, middleware=middleware).invoke({"messages": ["Refund it."]})

    assert block_types(claude_payload(model.prompts[1]))[-1] == "system tool_addition"


def test_a_window_on_a_default_history_starts_with_a_user_on_bedrock():
    from langchain_aws.chat_models.bedrock_converse import _messages_to_bedrock

    history = HiveChatMessageHistory()
    history.add_messages(chat(3))

    sent, _ = _messages_to_bedrock(MessageWindow().invoke([*history.messages, "q"]))

    assert [message["role"] for message in sent] == ["user", "assistant"] * 3 + ["user"]


def search_turn(result):
    """Return a turn whose server-side search gets its result after a client tool call."""
    return [
        HumanMessage("q"),
        calling("a", content=[server_call("srv")]),
        ToolMessage(result, tool_call_id="a"),
        calling("b", content=[server_result("srv")]),
        ToolMessage(result, tool_call_id="b"),
    ]


def test_trimming_keeps_a_server_call_with_its_result():
    turn = search_turn("found")

    assert MessageWindow(capacity=3).invoke(turn) == turn
    assert MessageWindow(capacity=5).invoke(turn + exchange("c")) == turn[:1] + exchange("c")


def test_only_results_come_between_a_server_call_and_its_result():
    waiting, answered = (MessageWindow().invoke(search_turn([image()])[:end]) for end in (3, 5))

    assert block_types(claude_payload(waiting))[2] == "user tool_result"
    assert block_types(claude_payload(answered))[2::2] == [
        "user tool_result",
        "user tool_result text image",
    ]
    assert waiting[2].content == answered[2].content == [image()]


def test_a_server_call_that_was_interrupted_is_removed():
    window = MessageWindow().invoke([*search_turn("found")[:3], "Stop."])

    assert block_types(claude_payload(window))[1] == "assistant tool_use"


def test_calls_made_by_server_side_code_stay_with_their_server_call():
    def nested(call_id, *before):
        caller = {"type": "code_execution_20260120", "tool_id": "srv"}
        block = {"type": "tool_use", "id": call_id, "name": "look", "input": {}, "caller": caller}
        return [calling(call_id, content=[*before, block]), ToolMessage("r", tool_call_id=call_id)]

    turn = [HumanMessage("q"), *nested("0", server_call("srv"))]
    turn += [message for number in range(1, 50) for message in nested(str(number))]

    assert MessageWindow(capacity=3).invoke(turn) == turn
    assert "srv" not in str(claude_payload(MessageWindow().invoke([*turn, "Stop."])))


def tool_loop(model, steps, thought="Let me see."):
    turn = [HumanMessage("q")]
    for number in range(steps):
        turn += exchange(f"c{number}", words(50))
        turn[-2].response_metadata = {"model_provider": "anthropic", "model_name": model}
    turn[1].content = [thinking().content[0] | {"thinking": thought}]
    return turn


@pytest.mark.parametrize(
    ("model", "stays"),
    [
        ("claude-3-7-sonnet-20250219", True),
        ("claude-sonnet-4-20250514", True),
        ("us.anthropic.claude-haiku-4-5-20251001-v1:0", True),
        ("claude-opus-5", True),
        ("claude-fable-5-1", False),
        ("claude-opus-5-5", False),
        ("an-alias", False),
    ],
)
def test_a_trimmed_tool_loop_keeps_its_thinking_only_for_models_that_need_it(model, stays):
    window = MessageWindow(capacity=5).invoke([*chat(3), *tool_loop(model, 2)])

    assert block_types(claude_payload(window))[1] == "assistant " + "thinking " * stays + "tool_use"


@pytest.mark.parametrize("limit", [{"capacity": 7}, {"max_tokens": 400}])
def test_trimming_inside_a_tool_loop_keeps_its_first_thinking_block(limit):
    turn = tool_loop("claude-haiku-4-5", 100, words(200))

    window = MessageWindow(**limit).invoke(turn)

    assert (window[:2], window[-2:]) == (turn[:2], turn[-2:])
    assert len(window) <= limit.get("capacity", 99)
    assert count_message_tokens(window) <= limit.get("max_tokens", 999)


def test_thinking_is_removed_after_its_loop_ends_or_if_it_cannot_fit():
    turn = tool_loop("claude-haiku-4-5", 2, words(900))
    window = MessageWindow(max_tokens=400)

    assert not any(map(has_thinking, window.invoke(turn)))
    assert not any(map(has_thinking, window.invoke([*turn, AIMessage("a"), "next"])))


PDF = random.Random(0).randbytes(300_000)
SOURCE = {"type": "base64", "media_type": "application/pdf", "data": encoded(PDF)}
FETCHED = {
    "type": "web_fetch_result",
    "url": "u",
    "content": {"type": "document", "source": SOURCE},
}
BEDROCK = {"format": "pdf", "name": "a", "source": {"bytes": PDF}}


@pytest.mark.parametrize(
    "block",
    [
        {"document": BEDROCK},
        {"type": "document", "document": BEDROCK},
        {"video": {"format": "mp4", "source": {"bytes": PDF}}},
        {"toolResult": {"toolUseId": "a", "content": [{"document": BEDROCK}]}},
        {"inline_data": {"mime_type": "application/pdf", "data": encoded(PDF)}},
        {"type": "resource", "resource": {"uri": "a", "blob": encoded(PDF)}},
        {"type": "video_url", "video_url": {"url": f"data:video/mp4;base64,{encoded(PDF)}"}},
        {"type": "web_fetch_tool_result", "tool_use_id": "srv", "content": FETCHED},
        {"type": "server_tool_result", "tool_call_id": "srv", "output": FETCHED},
    ],
    ids=lambda block: block.get("type") or next(iter(block)),
)
def test_a_document_costs_the_same_in_every_block_format(block):
    usual = count_message_tokens([HumanMessage([{"type": "document", "source": SOURCE}])])

    assert usual <= count_message_tokens([AIMessage([block])]) < usual + 60


def sent_images(messages):
    blocks = [
        block for message in claude_payload(messages)["messages"] for block in message["content"]
    ]
    sources = [
        block["source"] for block in blocks if isinstance(block, dict) and block["type"] == "image"
    ]
    return [base64.b64decode(source["data"]) for source in sources]


def open_image(data):
    return Image.open(io.BytesIO(data))


def test_a_scaled_photo_does_not_become_a_png():
    photo = picture(600, 200, "WEBP", noise=True)

    [sent] = sent_images(MessageWindow(max_image_side=550).invoke([HumanMessage([image(photo)])]))

    assert open_image(sent).size == (550, 183)
    assert len(sent) < 1.5 * len(photo)


def test_an_image_over_five_megabytes_is_compressed_and_keeps_its_pixels():
    large = picture(1200, 1100, noise=True)

    [sent] = sent_images(MessageWindow().invoke([HumanMessage([image(large)])]))

    assert len(encoded(sent)) <= 5_000_000 < len(encoded(large))
    assert open_image(sent).size == (1200, 1100)


def test_the_total_size_of_images_stays_within_the_request_limit(monkeypatch):
    monkeypatch.setattr(images, "_MAX_REQUEST_BYTES", 100_000)
    messages = [HumanMessage([image(picture(300, 300, noise=True))])] * 5

    assert 30_000 < sum(map(len, sent_images(MessageWindow().invoke(messages)))) <= 100_000


@pytest.mark.parametrize(("count", "size"), [(20, (2560, 144)), (21, (2000, 113))])
def test_more_than_twenty_images_are_scaled_to_claudes_lower_size_limit(count, size):
    screenshots = [m for n in range(count) for m in exchange(f"c{n}", [image(picture(2560, 144))])]

    sent = sent_images(MessageWindow().invoke(["q", *screenshots]))

    assert [open_image(data).size for data in sent] == [size] * count


@pytest.mark.parametrize(
    ("model", "options", "sent"),
    [
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", {}, 100),
        ("claude-opus-5-5", {"max_images": 600}, 103),
        ("gemini-2.5-pro", {}, 103),
    ],
)
def test_claude_is_sent_only_the_newest_hundred_images_by_default(model, options, sent):
    reply = AIMessage("Seen.", response_metadata={"model_name": model})
    first, last = (HumanMessage([image(picture(side, side))] * n) for side, n in [(8, 102), (9, 1)])

    shown = sent_images(MessageWindow(**options).invoke([first, reply, last]))

    assert (len(shown), open_image(shown[-1]).size) == (sent, (9, 9))


@pytest.mark.parametrize(
    ("mode", "level", "kind"),
    [("I;16", 16_448, "PNG"), ("I;16B", 16_448, "TIFF"), ("F", 0.25, "TIFF")],
)
def test_a_high_bit_depth_grayscale_image_keeps_its_brightness(mode, level, kind):
    out = io.BytesIO()
    Image.new(mode, (64, 64), level).save(out, kind)

    window = MessageWindow(max_image_side=32).invoke([HumanMessage([image(out.getvalue())])])

    assert open_image(*sent_images(window)).getpixel((9, 9)) == (64, 64, 64)
