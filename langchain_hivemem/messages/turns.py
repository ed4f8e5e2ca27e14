"""Turns: a human message, and all up to the next."""

from collections.abc import Iterable

from langchain_core.messages import (
    BaseMessage,
    ChatMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
)

# The `lc_source` of the human message in which a window shows the images that tools returned.
TOOL_IMAGES = "hivemem_tool_images"


def starts_turn(message: BaseMessage) -> bool:
    """Say whether a person speaks here. A human message that carries tools' output is no turn."""
    if isinstance(message, HumanMessage):
        return not carries_tool_images(message) and not answered_calls(message)
    return isinstance(message, ChatMessage) and message.role in ("user", "human")


def split_turns(messages: Iterable[BaseMessage]) -> list[list[BaseMessage]]:
    """Split messages into turns. Any that come before the first human one form the first list."""
    turns: list[list[BaseMessage]] = []
    for message in messages:
        if not turns or starts_turn(message):
            turns.append([])
        turns[-1].append(message)
    return turns


def is_system(message: BaseMessage) -> bool:
    if message.type in ("human", "ai", "tool"):  # Far quicker than `isinstance` on these classes.
        return False
    if isinstance(message, ChatMessage):
        return message.role in ("system", "developer")
    return isinstance(message, SystemMessage)


def carries_tool_images(message: BaseMessage) -> bool:
    return message.additional_kwargs.get("lc_source") == TOOL_IMAGES


def answered_calls(message: BaseMessage) -> list[str]:
    """Return the ids of the tool calls whose results `message` holds."""
    if isinstance(message, ToolMessage):
        return [message.tool_call_id]
    if isinstance(message.content, str) or not isinstance(message, HumanMessage):
        return []
    # Anthropic's own form, which its LangChain model takes too.
    return [
        block.get("tool_use_id", "")
        for block in message.content
        if isinstance(block, dict) and block.get("type") == "tool_result"
    ]
