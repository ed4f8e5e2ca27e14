"""The part of a conversation that notes are learned from: what people and the model said."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime

from langchain_core.messages import AIMessage, BaseMessage, ChatMessage, ToolMessage

from langchain_hivemem.messages.turns import is_replayed, starts_turn
from langchain_hivemem.utils.text import printable


@dataclass(frozen=True)
class Remark:
    id: str | None
    role: str
    name: str | None
    text: str
    at: str
    """When it was said, in ISO 8601."""


def remarks(messages: Iterable[BaseMessage], at: datetime) -> list[Remark]:
    """Leave out system prompts, tools' calls and results, reasoning, replays and summaries."""
    return [
        Remark(message.id, role, message.name, text, at.isoformat())
        for message in messages
        if (role := _role(message)) and (text := printable(message.text).strip())
    ]


def newest_turn(messages: Sequence[BaseMessage]) -> Sequence[BaseMessage]:
    """Return the last human message, any that come right before it, and all that follow."""
    start = next((n for n in reversed(range(len(messages))) if _role(messages[n]) == "user"), 0)
    while start and _role(messages[start - 1]) == "user":
        start -= 1
    return messages[start:]


def was_cut_short(turn: Sequence[BaseMessage]) -> bool:
    """Say whether a turn stopped in its tool calls, as when its run failed or was never resumed."""
    last = turn[-1] if turn else None
    return isinstance(last, ToolMessage) or (isinstance(last, AIMessage) and bool(last.tool_calls))


def _role(message: BaseMessage) -> str | None:
    # Middleware marks the messages that it writes, such as summaries, with `lc_source`.
    if "lc_source" in message.additional_kwargs or is_replayed(message):
        return None
    if starts_turn(message):
        return "user"
    is_chat_reply = isinstance(message, ChatMessage) and message.role in ("assistant", "ai")
    return "assistant" if is_chat_reply or isinstance(message, AIMessage) else None
