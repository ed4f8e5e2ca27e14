"""The stored format of messages."""

import sys
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import pytest
from langchain_core.documents import Document
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    ChatMessage,
    FunctionMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
)

from langchain_hivemem import HiveChatMessageHistory, HiveMemError
from langchain_hivemem.conversations.session_encoding import decode, encode
from tests.history.samples import image, thinking


@dataclass
class Point:
    x: int
    seen: tuple


VALUES = {
    "text": "nul \0, a lone \ud800, 北京",
    "numbers": [2**80, -0.5, float("inf"), True, None, Decimal("1.10")],
    "collections": [b"\xff", (1, (2,)), {1}, frozenset("a"), {1: "a", (2, 3): "b"}],
    "like a tag": {"$type": "bytes", "value": "AA=="},
    "times": [datetime(2026, 3, 2, tzinfo=UTC), date(2026, 3, 2), time(9), timedelta(days=1.5)],
    "others": [UUID(int=7), Path("a/b"), Point(1, (2,)), Document("d", metadata={"page": 1})],
}
SHARED = {"id": "1", "name": "ann", "additional_kwargs": VALUES, "response_metadata": {"a": (1,)}}
MESSAGES = [
    SystemMessage("s", **SHARED),
    HumanMessage(["text", image()], extra_field=1, **SHARED),
    AIMessage(
        thinking().content,
        tool_calls=[{"name": "look", "args": {"at": [1.0]}, "id": "a"}],
        invalid_tool_calls=[{"name": "look", "args": "{", "id": "b", "error": "bad"}],
        usage_metadata={"input_tokens": 1, "output_tokens": 2, "total_tokens": 3},
        **SHARED,
    ),
    ToolMessage("r", tool_call_id="a", artifact=VALUES, status="error", **SHARED),
    AIMessageChunk("", tool_call_chunks=[{"name": "look", "args": "{}", "id": "c", "index": 0}]),
    ChatMessage("c", role="critic", **SHARED),
    FunctionMessage("f", **SHARED),
]


def test_a_message_with_every_field_set_round_trips(location):
    HiveChatMessageHistory("s", location).add_messages(MESSAGES)

    assert HiveChatMessageHistory("s", location).transcript() == MESSAGES


def test_the_stored_format_matches_the_released_format():
    message = ToolMessage("ü", id=None, tool_call_id="a", artifact=(b"\0", timedelta(seconds=1)))
    stored = (
        '{"type":"tool","data":{"content":"ü","additional_kwargs":{},"response_metadata":{},'
        '"type":"tool","name":null,"id":null,"tool_call_id":"a","artifact":{"$type":"tuple",'
        '"value":[{"$type":"bytes","value":"AA=="},{"$type":"timedelta","value":1000000}]},'
        '"status":"success"}}'
    ).encode()

    assert decode(stored) == message
    assert encode(message) == stored


@pytest.mark.parametrize("name", ["this:Point", "os:system", "subprocess:Popen"])
def test_decoding_does_not_import_or_call_a_name_from_stored_data(name, caplog):
    stored = encode(ToolMessage("r", tool_call_id="a", artifact=Point(1, ())))

    message = decode(stored.replace(f"{__name__}:Point".encode(), name.encode()))

    assert message.artifact == {"x": 1, "seen": ()}
    assert name in caplog.text
    assert "this" not in sys.modules


def test_a_message_of_an_unknown_type_is_rejected_before_it_is_stored():
    with pytest.raises(HiveMemError, match=r"cannot store this BaseMessage.*memo"):
        encode(BaseMessage("text", type="memo"))
