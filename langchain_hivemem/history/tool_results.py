"""Making tool results smaller. Handles stay, so the model can still reach what was cut."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from langchain_core.messages import BaseMessage, FunctionMessage

from langchain_hivemem.messages.counting import as_json, is_attachment
from langchain_hivemem.messages.image_blocks import is_image
from langchain_hivemem.messages.images import content_of, without_images
from langchain_hivemem.messages.turns import HANDLE, answered_calls, carries_tool_images

MAX_HANDLES = 50

# Blocks that are a result in a provider's own form, and the key of their content.
_WRAPPERS = {"tool_result": "content", "custom_tool_call_output": "output"}


def stub(message: BaseMessage) -> BaseMessage:
    """Return a result with a few words for its content. Any other message is left as it is."""
    return _rewritten(_without_media(message), _stub_text)


def shortened(
    messages: Sequence[BaseMessage], fits: Callable[[Sequence[BaseMessage]], bool]
) -> list[BaseMessage] | None:
    """Cut the longest results among `messages` until they fit. Return None if they cannot."""
    for uncut in (messages, [_without_media(message) for message in messages]):
        if fits(uncut):
            return list(uncut)
        if fits(_cut_to(uncut, 0)):
            return _cut_to(uncut, _longest_fitting(uncut, fits))
    return None


def shortest(messages: Sequence[BaseMessage]) -> list[BaseMessage]:
    """Return `messages` with their results as short as `shortened` can make them."""
    return _cut_to([_without_media(message) for message in messages], 0)


def _cut_to(messages: Sequence[BaseMessage], characters: int) -> list[BaseMessage]:
    return [_rewritten(message, partial(_cut_text, keep=characters)) for message in messages]


def _longest_fitting(
    messages: Sequence[BaseMessage], fits: Callable[[Sequence[BaseMessage]], bool]
) -> int:
    # Doubling from below never counts much more text than the budget holds.
    low, high = 0, 256
    while fits(_cut_to(messages, high)):
        low, high = high, high * 2
    while high - low > 1 + low // 100:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(_cut_to(messages, middle)) else (low, middle)
    return low


def _stub_text(text: str) -> str:
    return f"[Old tool result removed.{_handles(text, shown='')}]"


def _cut_text(text: str, keep: int) -> str:
    if len(text) <= keep:
        return text
    # The end of a log or a table often matters as much as its start.
    head, tail = text[: keep - keep // 4], text[len(text) - keep // 4 :]
    handles = _handles(text, shown=f"{head} {tail}")
    cut = f"{head}\n[{len(text) - keep:,} characters cut to fit the prompt.{handles}]\n{tail}"
    return min(text, cut, key=len)


def _handles(text: str, shown: str) -> str:
    found = dict.fromkeys(match[0] for match in HANDLE.finditer(text))
    lost = [handle for handle in found if handle not in shown]
    more = f" and {len(lost) - MAX_HANDLES:,} more" if len(lost) > MAX_HANDLES else ""
    return f" Handles: {' '.join(lost[:MAX_HANDLES])}{more}" if lost else ""


def _is_result(message: BaseMessage) -> bool:
    return bool(answered_calls(message)) or isinstance(message, FunctionMessage)


def _without_media(message: BaseMessage) -> BaseMessage:
    if isinstance(content_of(message), str):
        return message
    if not (_is_result(message) or carries_tool_images(message)):
        return message
    content = [
        {"type": "text", "text": "[Attachment removed.]"} if is_attachment(block) else block
        for block in content_of(without_images(message))
    ]
    return message.model_copy(update={"content": content})


def _rewritten(message: BaseMessage, change: Callable[[str], str]) -> BaseMessage:
    if not _is_result(message):
        return message
    before = content_of(message)
    after = _changed(before, change)
    return message if after == before else message.model_copy(update={"content": after})


def _changed(content: Any, change: Callable[[str], str]) -> Any:
    """Apply `change` to all the text of a result at once. Images and attachments stay."""
    if isinstance(content, str):
        return change(content)
    if any(map(_wrapped_key, content)):
        return [
            {**block, key: _changed(block[key], change)} if (key := _wrapped_key(block)) else block
            for block in content
        ]
    media = [block for block in content if is_image(block) or is_attachment(block)]
    before = "\n".join(_text_of(block) for block in content if block not in media)
    if not before or (after := change(before)) == before:
        return content
    return [{"type": "text", "text": after}, *media] if media else after


def _wrapped_key(block: object) -> str | None:
    if not isinstance(block, dict):
        return None
    key = _WRAPPERS.get(str(block.get("type")))
    return key if isinstance(block.get(key), str | list) else None


def _text_of(block: object) -> str:
    match block:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
    return as_json(block)
