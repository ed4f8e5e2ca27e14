"""Reasoning blocks that are valid only after the exact prompt that produced them.

From version 5.1 on, Claude signs a thinking block together with the system prompt, the tools and
every earlier message, and refuses the request once one of those differs. It accepts a request
without the blocks. Earlier versions check no prompt, and need the blocks of a running tool loop.
Gemini's thought signatures and OpenAI's reasoning items belong to their own message, and must stay
with it.
"""

import re
from collections.abc import Container, Iterable

from langchain_core.messages import AIMessage, BaseMessage

# As in claude-3-7-sonnet, claude-sonnet-4-20250514 and us.anthropic.claude-opus-4-5-20251101-v1:0.
_CLAUDE_VERSION = re.compile(r"claude-(?:[a-z]+-)?(\d+)(?:[-.](\d)(?!\d))?")
_FIRST_TO_CHECK = (5, 1)


def wants_its_thinking(reply: BaseMessage) -> bool:
    """Say whether a reply is from a Claude that needs a tool loop's thinking, even after a cut."""
    version = _claude_version(reply)
    return version is not None and (int(version[1]), int(version[2] or 0)) < _FIRST_TO_CHECK


def is_claudes(reply: BaseMessage) -> bool:
    provider = reply.response_metadata.get("model_provider")
    return provider == "anthropic" or _claude_version(reply) is not None


def _claude_version(reply: BaseMessage) -> re.Match[str] | None:
    names = (reply.response_metadata.get(key) for key in ("model_name", "model", "model_id"))
    return _CLAUDE_VERSION.search(" ".join(map(str, filter(None, names))))


def without_bound_reasoning(
    messages: Iterable[BaseMessage], loop: Container[str | None] = ()
) -> list[BaseMessage]:
    """Return as many messages, fit to follow a changed prompt. The input is untouched."""
    return [unbound(message, loop) for message in messages]


def unbound(message: BaseMessage, loop: Container[str | None] = ()) -> BaseMessage:
    """Return a copy of `message` without its bound reasoning, or itself if it has none.

    It stays in a message that makes one of the tool calls whose ids are in `loop`.
    """
    if isinstance(message.content, str) or not isinstance(message, AIMessage):
        return message
    if any(call["id"] in loop for call in message.tool_calls):
        return message
    provider = str(message.response_metadata.get("model_provider"))
    if provider.startswith("google"):  # Gemini's blocks have the same names as Claude's.
        return message
    kept = [block for block in message.content if not _is_bound(block, provider)]
    if len(kept) == len(message.content):
        return message
    return message.model_copy(update={"content": kept or ""})


def _is_bound(block: object, provider: str) -> bool:
    match block:
        case {"type": "thinking" | "redacted_thinking" | "reasoning_content"}:
            return True
        case {"type": "reasoning", "extras": {"signature": _} | {"redacted_content": _}}:
            return True
        case {"type": "reasoning"}:
            return provider == "anthropic"
        case {"type": "non_standard", "value": inner}:
            return _is_bound(inner, provider)
    return False
