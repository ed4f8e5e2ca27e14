"""Which statements of a message are embedded by themselves."""

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from langchain_hivemem.recall.passages import MAX_TOOL_CHARACTERS, Trait, split_message
from langchain_hivemem.recall.records import StoredMessage


def split(message):
    return split_message(StoredMessage(message, number=1, time=0))


@pytest.mark.parametrize(
    ("text", "statements"),
    [
        ("I row.", ["I row."]),
        ("Thanks! Dr. Silva is my GP. Is 3.5 a lot?", ["Dr. Silva is my GP."]),
        ("I'm vegan, what can I cook?", ["I'm vegan"]),
        ("In Spain, what is a fair tip?", []),
        ("We use Go\n```\nfor i := range x {\n```\nIt hangs", ["We use Go", "It hangs"]),
        ("我养了一只猫。今天几号？", ["我养了一只猫。"]),
    ],
)
def test_statements_leave_out_questions_filler_and_code(text, statements):
    passages = [p for p in split(HumanMessage(text)) if p.traits & Trait.STATEMENT]
    assert [text[passage.start : passage.stop] for passage in passages] == statements


def test_a_lone_statement_and_a_reply_are_embedded_once():
    assert len(split(HumanMessage("I row."))) == len(split(AIMessage("I see. Row daily."))) == 1


def test_a_pasted_document_adds_few_statements_and_keeps_the_users_own():
    text = "Clause one applies. " * 500 + "I am the tenant."
    excerpts = [p.text for p in split(HumanMessage(text)) if p.traits & Trait.EXCERPT]
    assert len(excerpts) == 12
    assert "I am the tenant." in excerpts


def test_only_the_start_of_a_long_tool_result_is_indexed():
    passages = split(ToolMessage("row " * 100_000, tool_call_id="1"))
    assert passages[-1].stop == MAX_TOOL_CHARACTERS
