import pytest
from langchain_core.messages import AIMessage

from langchain_hivemem.messages.repair import without_bound_reasoning

TEXT = {"type": "text", "text": "a"}
THINKING = {"type": "thinking", "thinking": "", "signature": "c2ln"}
REDACTED = {"type": "redacted_thinking", "data": "x"}
STANDARD = {"type": "reasoning", "reasoning": "", "extras": {"signature": "c2ln"}}


def reply(provider, *blocks):
    return AIMessage(list(blocks), response_metadata={"model_provider": provider})


@pytest.mark.parametrize(
    ("provider", "block"),
    [
        ("anthropic", THINKING),
        (None, THINKING),
        ("anthropic", REDACTED),
        ("anthropic", STANDARD),
        ("anthropic", {"type": "non_standard", "value": REDACTED}),
        ("bedrock_converse", STANDARD),
        ("bedrock_converse", {"type": "reasoning_content", "reasoning_content": {"text": ""}}),
    ],
)
def test_claudes_thinking_is_removed_from_a_copy(provider, block):
    message = reply(provider, block, TEXT)

    assert without_bound_reasoning([message]) == [reply(provider, TEXT)]
    assert message.content == [block, TEXT]


@pytest.mark.parametrize(
    ("provider", "block"),
    [
        ("google_genai", THINKING),
        ("google_vertexai", STANDARD),
        ("openai", {"type": "reasoning", "id": "rs_1", "extras": {"encrypted_content": "x"}}),
    ],
)
def test_other_providers_reasoning_stays(provider, block):
    assert without_bound_reasoning([reply(provider, block)]) == [reply(provider, block)]


def test_a_message_with_only_thinking_gets_empty_content():
    assert without_bound_reasoning([reply("anthropic", THINKING)])[0].content == ""
