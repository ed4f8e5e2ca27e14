"""Reasoning blocks that are valid only after the exact prompt that produced them.

Claude signs a thinking block together with the system prompt, the tools and every earlier
message, and refuses the request once one of those differs. It accepts a request without the
blocks. Gemini's thought signatures and OpenAI's reasoning items belong to their own message, and
must stay with it.
"""

from collections.abc import Iterable

from langchain_core.messages import AIMessage, BaseMessage


def without_bound_reasoning(messages: Iterable[BaseMessage]) -> list[BaseMessage]:
    """Return as many messages, fit to follow a changed prompt. The input is untouched."""
    return [unbound(message) for message in messages]


def unbound(message: BaseMessage) -> BaseMessage:
    """Return a copy of `message` without its bound reasoning, or itself if it has none."""
    if isinstance(message.content, str) or not isinstance(message, AIMessage):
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
