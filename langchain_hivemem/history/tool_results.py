"""Making tool results smaller so that they fit in a window.

An old result is replaced by a *stub*, which is a short placeholder. A result in the newest tool
exchange is *shortened*: its middle is removed, and then its images and attachments if necessary.

Both keep the result's *handles*, the `hive://` references to task memory, so the model can still
read the data behind them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from langchain_core.messages import BaseMessage, FunctionMessage

from langchain_hivemem.messages.counting import as_json, is_attachment
from langchain_hivemem.messages.image_blocks import is_image
from langchain_hivemem.messages.images import content_of, without_images
from langchain_hivemem.messages.turns import HANDLE, answered_calls, carries_tool_images

_MAX_HANDLES = 50

# The types of providers' native tool result blocks, and the key that holds the content of each.
_NATIVE_CONTENT_KEYS = {"tool_result": "content", "custom_tool_call_output": "output"}


def stub(message: BaseMessage) -> BaseMessage:
    """Replace the text and media that a tool returned with placeholders."""
    return _transform_result(_remove_media(message), _stub_text)


def shorten_to_fit(
    messages: Sequence[BaseMessage], fits: Callable[[Sequence[BaseMessage]], bool]
) -> list[BaseMessage] | None:
    """Shorten the longest tool results until `messages` fit. Return None if they cannot fit.

    Images and attachments are removed only if shortening the text is not enough.
    """
    for version in (messages, [_remove_media(message) for message in messages]):
        if fits(version):
            return list(version)
        if fits(_shorten_results(version, 0)):
            return _shorten_results(version, _longest_fitting_length(version, fits))
    return None


def shorten_fully(messages: Sequence[BaseMessage]) -> list[BaseMessage]:
    """Return `messages` with their tool results as short as `shorten_to_fit` can make them."""
    return _shorten_results([_remove_media(message) for message in messages], 0)


def _shorten_results(messages: Sequence[BaseMessage], length: int) -> list[BaseMessage]:
    shorten = partial(_shorten_text, length=length)
    return [_transform_result(message, shorten) for message in messages]


def _longest_fitting_length(
    messages: Sequence[BaseMessage], fits: Callable[[Sequence[BaseMessage]], bool]
) -> int:
    """Return how many characters of each result fit, to within about one percent."""
    # Searching upward from a small length avoids counting the tokens of a huge result.
    low, high = 0, 256
    while fits(_shorten_results(messages, high)):
        low, high = high, high * 2
    while high - low > 1 + low // 100:
        middle = (low + high) // 2
        if fits(_shorten_results(messages, middle)):
            low = middle
        else:
            high = middle
    return low


def _stub_text(text: str) -> str:
    return f"[Old tool result removed.{_list_removed_handles(text, kept_text='')}]"


def _shorten_text(text: str, length: int) -> str:
    """Keep `length` characters of `text`, and replace the middle with a marker."""
    if len(text) <= length:
        return text
    # The end of a log or a table often matters as much as its start.
    head, tail = text[: length - length // 4], text[len(text) - length // 4 :]
    handles = _list_removed_handles(text, kept_text=f"{head} {tail}")
    marker = f"[{len(text) - length:,} characters cut to fit the prompt.{handles}]"
    return min(text, f"{head}\n{marker}\n{tail}", key=len)


def _list_removed_handles(text: str, kept_text: str) -> str:
    """Return a note that lists the handles that are in `text` but not in `kept_text`."""
    handles = dict.fromkeys(match[0] for match in HANDLE.finditer(text))
    removed = [handle for handle in handles if handle not in kept_text]
    more = f" and {len(removed) - _MAX_HANDLES:,} more" if len(removed) > _MAX_HANDLES else ""
    return f" Handles: {' '.join(removed[:_MAX_HANDLES])}{more}" if removed else ""


def _is_result(message: BaseMessage) -> bool:
    return bool(answered_calls(message)) or isinstance(message, FunctionMessage)


def _remove_media(message: BaseMessage) -> BaseMessage:
    """Replace the images and attachments that a tool returned with placeholders."""
    if isinstance(content_of(message), str):
        return message
    if not (_is_result(message) or carries_tool_images(message)):
        return message
    content = [
        {"type": "text", "text": "[Attachment removed.]"} if is_attachment(block) else block
        for block in content_of(without_images(message))
    ]
    return message.model_copy(update={"content": content})


def _transform_result(message: BaseMessage, transform: Callable[[str], str]) -> BaseMessage:
    """Apply `transform` to a tool result's text. Return the same object if nothing changes."""
    if not _is_result(message):
        return message
    before = content_of(message)
    after = _transform_content(before, transform)
    return message if after == before else message.model_copy(update={"content": after})


def _transform_content(content: Any, transform: Callable[[str], str]) -> Any:
    """Apply `transform` to the joined text of a result. Images and attachments are kept."""
    if isinstance(content, str):
        return transform(content)
    if any(map(_native_content_key, content)):
        return [
            {**block, key: _transform_content(block[key], transform)}
            if (key := _native_content_key(block))
            else block
            for block in content
        ]
    media = [block for block in content if is_image(block) or is_attachment(block)]
    before = "\n".join(_block_text(block) for block in content if block not in media)
    if not before or (after := transform(before)) == before:
        return content
    return [{"type": "text", "text": after}, *media] if media else after


def _native_content_key(block: object) -> str | None:
    """Return the key of the content in a provider's native result block, or None for others."""
    if not isinstance(block, dict):
        return None
    key = _NATIVE_CONTENT_KEYS.get(str(block.get("type")))
    return key if isinstance(block.get(key), str | list) else None


def _block_text(block: object) -> str:
    match block:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
    return as_json(block)
