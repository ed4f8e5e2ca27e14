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
# That of a human message that stands for earlier ones, from LangChain, deepagents or a window.
SUMMARY = "summarization"

_TOOL_CHANGES = ("tool_addition", "tool_removal", "additional_tools")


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


def is_summary(message: BaseMessage) -> bool:
    """Say whether a model wrote this in place of earlier messages, so that nobody said it."""
    return message.additional_kwargs.get("lc_source") == SUMMARY


def changes_tools(message: BaseMessage) -> bool:
    """Say whether this is a system message that adds or removes tools from its place on."""
    return is_system(message) and any(
        isinstance(block, dict) and block.get("type") in _TOOL_CHANGES
        for block in (message.content if isinstance(message.content, list) else ())
    )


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
