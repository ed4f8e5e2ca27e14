"""Classifying messages, splitting them into turns, and converting input to messages.

A turn is a user's message and everything after it, up to the user's next message.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import islice, takewhile
from typing import Any, Literal

from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    ChatMessage,
    HumanMessage,
    RemoveMessage,
    SystemMessage,
    ToolMessage,
    convert_to_messages,
)
from langchain_core.prompt_values import PromptValue

from langchain_hivemem.core.forgotten import message_digest
from langchain_hivemem.errors import ArgumentError

# The `lc_source` of the human message into which a window moves the images that tools returned.
TOOL_IMAGES = "hivemem_tool_images"
# The `lc_source` of a summary of earlier messages, whether from LangChain, deepagents or a window.
SUMMARY_SOURCE = "summarization"

# Lookback replays messages from an earlier thread, and marks each copy in two ways. This key in
# `response_metadata` holds the original's `thread_id` and its time, `at`.
REPLAYED_FROM_KEY = "replayed_from"
# The copy's id starts with this prefix.
REPLAYED_ID_PREFIX = "replayed-"
# In a prompt, this key in `response_metadata` marks the messages of a forgotten turn.
FORGOTTEN_KEY = "hivemem_forgotten"

# The tags around recalled messages and notes, in a prompt or in the result of a memory tool.
MESSAGES_TAG, NOTES_TAG = "earlier_messages", "recalled_notes"
# This replaces such a result once something that it quotes has been deleted or forgotten.
REDACTED_RESULT = "[Removed, because it quoted something that has been deleted or forgotten.]"

# The syntax of a task memory handle. It is here because a window keeps handles when it trims text.
MEMORY_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)
HANDLE = re.compile(rf"hive://(?P<name>{MEMORY_NAME.pattern})/(?P<namespace>[0-9a-f]{{32}})")

# Open models write their reasoning at the start of the text. If it is cut off, it has no end.
_THINKING = re.compile(
    r"(?:\s*(?:<(think|thinking|thought|reasoning)>.*?(?:</\1>|\Z)"
    r"|\[THINK\].*?(?:\[/THINK\]|\Z)))+\s*",
    re.DOTALL,
)
# Some chat templates put the opening tag in the prompt, so the reply has only the closing one.
_THINKING_END = re.compile(r"(?:^</think>|</think>$)\s*", re.MULTILINE)

_TOOL_CHANGE_BLOCKS = ("tool_addition", "tool_removal", "additional_tools")
_REPLY_TYPES = frozenset({AIMessage, AIMessageChunk, ToolMessage})
_REPLY_ROLES = ("ai", "assistant", "tool")


def starts_turn(message: BaseMessage) -> bool:
    """Return whether this is a user's message. A human message with tool output is not one."""
    if isinstance(message, HumanMessage):
        return not carries_tool_images(message) and not answered_calls(message)
    return isinstance(message, ChatMessage) and message.role in ("user", "human")


def speaker_role(message: BaseMessage) -> Literal["user", "assistant"] | None:
    """Return whether the user or the model said a message, or None if neither did.

    The result is None for system messages, tool results (including human messages that carry
    them), copies replayed from another thread, and messages that middleware wrote, such as
    summaries. A `ChatMessage` with a custom role counts as the assistant's. The message's text is
    not checked, and may be empty.
    """
    # Middleware marks the messages that it writes with `lc_source`.
    if "lc_source" in message.additional_kwargs or is_replayed(message):
        return None
    if starts_turn(message):
        return "user"
    if isinstance(message, ChatMessage):
        return None if is_system(message) or message.role in ("tool", "function") else "assistant"
    return "assistant" if isinstance(message, AIMessage) else None


def thinking_length(text: str) -> int:
    """Return the length of the reasoning, such as `<think>…</think>`, that a reply starts with."""
    if match := _THINKING.match(text):
        return match.end()
    match = _THINKING_END.search(text) if "</think>" in text else None
    return match.end() if match and text.find("<think>", 0, match.start()) < 0 else 0


def spoken_text(message: BaseMessage) -> str:
    """Return a message's text, without the reasoning that a model wrote at its start."""
    text = str(message.text)
    return text[thinking_length(text) :] if isinstance(message, AIMessage) else text


def split_turns(messages: Iterable[BaseMessage]) -> list[list[BaseMessage]]:
    """Split messages into turns. Messages before the first user message form the first list."""
    turns: list[list[BaseMessage]] = []
    for message in messages:
        if not turns or starts_turn(message):
            turns.append([])
        turns[-1].append(message)
    return turns


def newest_turn(messages: object) -> list[BaseMessage]:
    """Return the last turn of a state's value, or nothing if that is not a list of messages."""
    if not isinstance(messages, list):
        return []
    turn: list[BaseMessage] = []
    with suppress(ArgumentError):
        for value in reversed(messages):
            turn.append(as_message(value, "it"))
            if starts_turn(turn[-1]):
                return turn[::-1]
    return []


def digest_of(message: BaseMessage) -> bytes:
    """Return what identifies a message in the record of forgotten turns."""
    return message_digest(message.id, "" if message.id else message.text)


def turn_digests(turn: Sequence[BaseMessage]) -> set[bytes]:
    """Return the digests to list, so that a turn is forgotten."""
    digests = set(map(digest_of, turn))
    if not turn[0].id:
        # Another question may have the same text, so a message that has an id marks the turn.
        digests.add(_turn_mark(digest_of(next((m for m in turn if m.id), turn[0]))))
    return digests


def forgotten_flags(messages: Iterable[BaseMessage], digests: Collection[bytes]) -> list[bool]:
    """Return for each message whether it is forgotten, given the digests that its thread lists."""
    flags: list[bool] = []
    for turn in split_turns(messages):
        marks = [message_digest(None, turn[0].text), *(digest_of(m) for m in turn if m.id)]
        is_forgotten = any(_turn_mark(digest) in digests for digest in marks)
        # If a forgotten question is removed, its reply joins the turn before it, which is kept.
        for message in turn:
            is_forgotten = is_forgotten or (bool(message.id) and digest_of(message) in digests)
            flags.append(is_forgotten)
    return flags


def _turn_mark(digest: bytes) -> bytes:
    return b"turn" + digest


def is_system(message: BaseMessage) -> bool:
    """Return whether this is a system or developer message."""
    if message.type in ("human", "ai", "tool"):  # This is much faster than `isinstance`.
        return False
    if isinstance(message, ChatMessage):
        return message.role in ("system", "developer")
    return isinstance(message, SystemMessage)


def is_summary(message: BaseMessage) -> bool:
    """Return whether this is a model-written summary that replaces earlier messages."""
    return message.additional_kwargs.get("lc_source") == SUMMARY_SOURCE


def changes_tools(message: BaseMessage) -> bool:
    """Return whether this is a system message that adds or removes tools from this point on."""
    return is_system(message) and any(
        isinstance(block, dict) and block.get("type") in _TOOL_CHANGE_BLOCKS
        for block in (message.content if isinstance(message.content, list) else ())
    )


def carries_tool_images(message: BaseMessage) -> bool:
    """Return whether a window created this human message to hold images from tool results."""
    return message.additional_kwargs.get("lc_source") == TOOL_IMAGES


def answered_calls(message: BaseMessage) -> list[str]:
    """Return the ids of the tool calls whose results are in `message`."""
    if isinstance(message, ToolMessage):
        return [message.tool_call_id]
    if isinstance(message.content, str) or not isinstance(message, HumanMessage):
        return []
    # This is Anthropic's native format for tool results, which `ChatAnthropic` also accepts.
    return [
        block.get("tool_use_id", "")
        for block in message.content
        if isinstance(block, dict) and block.get("type") == "tool_result"
    ]


def quotes_memory(message: BaseMessage) -> bool:
    """Return whether this is a tool's result that holds earlier messages or notes."""
    if message.type != "tool":
        return False
    # This runs for every message of each prompt, and `.text` would copy a string.
    text = message.content if isinstance(message.content, str) else message.text
    return "<" in text and (f"<{MESSAGES_TAG}>" in text or f"<{NOTES_TAG}>" in text)


def is_replayed(message: BaseMessage) -> bool:
    """Return whether lookback copied this message from an earlier thread."""
    # The id is checked too, because editing a message can drop its metadata but must keep its id.
    return REPLAYED_FROM_KEY in message.response_metadata or str(message.id).startswith(
        REPLAYED_ID_PREFIX
    )


def source_thread_id(message: object) -> str | None:
    """Return the id of the thread that a message was replayed from, or None."""
    match getattr(message, "response_metadata", {}).get(REPLAYED_FROM_KEY):
        case {"thread_id": str(thread_id)}:
            return thread_id
    return None


def original_time(message: BaseMessage) -> datetime | None:
    """Return the time of the original of a replayed message, or None."""
    match message.response_metadata.get(REPLAYED_FROM_KEY):
        case {"at": str(timestamp)}:
            with suppress(ValueError):
                return datetime.fromisoformat(timestamp)
    return None


class LazyMessages:
    """A lazy sequence of messages, given in any form that LangChain accepts.

    Each one is converted when it is read. `name` is the argument's name, for error messages.
    """

    def __init__(self, messages: object, name: str = "messages") -> None:
        if isinstance(messages, PromptValue):
            messages = messages.to_messages()
        elif isinstance(messages, str | BaseMessage):
            messages = [messages]
        if isinstance(messages, Mapping | bytes) or not isinstance(messages, Iterable):
            advice = '; pass state["messages"]' if isinstance(messages, Mapping) else ""
            raise ArgumentError(
                f"{name} must be a list of messages or a prompt value, "
                f"not a {type(messages).__name__}{advice}"
            )
        self._messages: list[Any] = messages if isinstance(messages, list) else list(messages)
        self._name = name

    def __len__(self) -> int:
        return len(self._messages)

    def __getitem__(self, position: int) -> BaseMessage:
        message = self._messages[position]
        if not isinstance(message, BaseMessage):
            message = as_message(message, f"{self._name}[{position}]")
        if type(message) is RemoveMessage:
            raise ArgumentError(
                f"{self._name}[{position}] is a RemoveMessage, which only a graph's state accepts"
            )
        return message

    def before_replies(self, position: int) -> int:
        """Step back from `position` over AI and tool messages, without converting them.

        Return the first position reached that may hold another kind of message, or -1.
        """
        backward = islice(reversed(self._messages), len(self) - 1 - position, None)
        return position - len(list(takewhile(_is_reply, backward)))


def _is_reply(value: Any) -> bool:
    """Return whether a value is clearly an AI or tool message, without converting it."""
    if type(value) is dict:
        return value.get("role", value.get("type")) in _REPLY_ROLES
    if type(value) is tuple:
        return len(value) == 2 and value[0] in _REPLY_ROLES
    return type(value) in _REPLY_TYPES


def as_message(value: Any, name: str) -> BaseMessage:
    """Convert a value to a message. `name` identifies the value in an error."""
    try:
        return value if isinstance(value, BaseMessage) else convert_to_messages([value])[0]
    except (ValueError, TypeError, KeyError, NotImplementedError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise ArgumentError(f"{name} is not a message: {reason}") from error


def as_messages(messages: object, name: str = "messages") -> list[BaseMessage]:
    """Convert messages in any form that LangChain accepts to a list of message objects."""
    converted = LazyMessages(messages, name)
    return [converted[position] for position in range(len(converted))]
