import pytest
from langchain_core.messages import AIMessage, HumanMessage

from langchain_hivemem.messages.image_blocks import image_tokens
from tests.history.samples import (
    calling,
    chat,
    count_message_tokens,
    image,
    picture,
    spellings,
    words,
)


def test_plain_messages_have_the_same_count_as_in_chatopenai(real_tokenizer):
    from langchain_openai import ChatOpenAI

    messages = [*chat(3), HumanMessage("Wie spät ist es in 北京?")]
    expected = ChatOpenAI(model="gpt-4o", api_key="none").get_num_tokens_from_messages(messages)

    assert count_message_tokens(messages, "gpt-4o") == expected


@pytest.mark.parametrize(
    "content",
    [
        "",
        [{"type": "text", "text": "On it."}],
        [{"type": "tool_use", "id": "a", "name": "look", "input": {"text": words(2000)}}],
        [{"type": "function_call", "id": "fc", "call_id": "a", "arguments": words(2000)}],
    ],
)
def test_a_long_tool_call_is_counted_once(content):
    assert 2000 < count_message_tokens([calling("a", content=content, text=words(2000))]) < 2050


def test_a_malformed_call_and_reasoning_are_counted():
    call = {"name": "look", "args": words(500), "id": "a", "error": None}
    reasoning = {"type": "reasoning", "summary": [{"type": "summary_text", "text": words(500)}]}

    assert count_message_tokens([AIMessage([reasoning], invalid_tool_calls=[call])]) > 1000


@pytest.mark.parametrize("spelling", spellings(b""))
def test_an_image_of_a_megabyte_is_counted_by_its_pixels(spelling):
    data = picture(600, 600, noise=True)

    assert len(data) > 1_000_000
    assert count_message_tokens([HumanMessage([spellings(data)[spelling]])]) == 7 + 765


def test_the_model_decides_what_an_image_costs():
    message = HumanMessage([image(picture(560, 280))])

    assert count_message_tokens([message], "anthropic:claude-sonnet-5") == 7 + 20 * 10


@pytest.mark.parametrize(
    ("model", "size", "tokens"),
    [
        ("gpt-4o", (1024, 1024), 765),
        ("gpt-4o", (2048, 4096), 1105),
        (None, (5000, 1), 765),
        ("gpt-5.4", (1024, 1024), 1229),
        ("gpt-5.4", (2048, 2048), 3000),
        ("gpt-6-astra", (3840, 2160), 9792),
        ("claude-opus-5", (960, 540), 700),
        ("claude-opus-5", (5000, 5000), 4784),
        ("gemini-3-pro", (64, 64), 1120),
    ],
)
def test_images_follow_each_providers_formula(model, size, tokens):
    assert image_tokens(*size, model) == tokens


def test_a_document_is_not_counted_as_its_base64():
    pdf = {"type": "file", "base64": "QUJD" * 250_000, "mime_type": "application/pdf"}

    assert 1000 < count_message_tokens([HumanMessage([pdf])]) < 10_000
