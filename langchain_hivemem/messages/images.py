"""The images in messages: pruned, scaled, and moved out of tool results."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from langchain_core.messages import (
    BaseMessage,
    HumanMessage,
    MessageLikeRepresentation,
    ToolMessage,
    add_notification_metadata,
)

from langchain_hivemem.messages import image_blocks
from langchain_hivemem.messages.image_blocks import MAX_SENT_BYTES, Block, is_image
from langchain_hivemem.messages.repair import is_claudes, unbound, waiting_calls
from langchain_hivemem.messages.turns import TOOL_IMAGES, as_messages, changes_tools

# The largest square that OpenAI takes (30,000 patches of 32 pixels); Claude takes 8,000.
LARGEST_SIDE = 5472
# In a request with more images than this, Claude takes none with a longer side.
_MANY_IMAGES, _SIDE_OF_MANY = 20, 2000
# Some of Claude's models take no more in a request. Other providers take several times as many.
_MOST_FOR_CLAUDE = 100
# As base64 this is under 20 MB, the smallest of the providers' limits on a request.
_MAX_REQUEST_BYTES = 14_000_000

_PRUNED = "[Image removed.]"
_UNREADABLE = "[Image removed: it is damaged, too large or of an unknown format.]"
_MOVED = "[{}: see the message after the tool results.]"
_BLANK = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
)


@dataclass(frozen=True)
class _Examined:
    size: tuple[int, int]
    mended: Block | None
    """The block to send instead, if the image had to be scaled or was labelled wrongly."""


def prune_images_from_messages(messages: Iterable[MessageLikeRepresentation]) -> list[BaseMessage]:
    """Return copies of `messages`, with a short placeholder for each image.

    Claude's thinking blocks after a pruned image go too, because Claude would refuse them.

    Example:
        model.invoke(prune_images_from_messages(messages))
    """
    copies: list[BaseMessage] = []
    changed = False
    for message in as_messages(messages):
        changed = changed or count_images(message) > 0
        copy = without_images(unbound(message) if changed else message)
        # An artifact can be any object, and not every object can be copied.
        fields = {name: deepcopy(value) for name, value in copy if name != "artifact"}
        copies.append(copy.model_copy(update=fields))
    return copies


def without_images(message: BaseMessage) -> BaseMessage:
    """Return `message` with no image in its content or its artifact. Itself, if it has none."""
    message = _rewritten(message, lambda block: _placeholder(message, block, _PRUNED))
    artifact = getattr(message, "artifact", None)
    # An artifact is any data, so a record that only names an image is not one.
    if not any(map(image_blocks.inline_payload, _images_in(artifact))):
        return message
    pruned = _mapped(
        artifact, lambda block: _text(_PRUNED) if image_blocks.inline_payload(block) else block
    )
    return message.model_copy(update={"artifact": pruned})


def count_images(message: BaseMessage) -> int:
    content = content_of(message)
    return 0 if isinstance(content, str) else sum(1 for _ in _images_in(content))


def was_pruned(message: BaseMessage) -> bool:
    """Say whether `message` once held an image that it no longer holds."""
    return isinstance(message.content, list) and _PRUNED in repr(message.content)


def prepared(messages: Sequence[BaseMessage], prune: int, max_side: int) -> list[BaseMessage]:
    """Prune the first `prune` images, and make the others fit to send."""
    kept = _pruned(messages, prune)
    return _moved_after_results(
        [_rewritten(each, partial(_sendable, each, max_side=max_side)) for each in kept]
    )


def within_request_limits(messages: list[BaseMessage], max_side: int) -> list[BaseMessage]:
    """Scale prepared images down further, if a request has too many or too large ones."""
    blocks = [block for message in messages for block in _images_in(message.content)]
    sizes = [
        len(payload) * 3 // 4 if isinstance(payload, str) else len(payload)
        for payload in filter(None, map(image_blocks.inline_payload, blocks))
    ]
    side = min(max_side, _SIDE_OF_MANY) if len(blocks) > _MANY_IMAGES else max_side
    max_bytes = MAX_SENT_BYTES
    # By halves, so that one more image seldom changes the others.
    while sum(min(size, max_bytes) for size in sizes) > _MAX_REQUEST_BYTES:
        max_bytes //= 2
    if (side, max_bytes) == (max_side, MAX_SENT_BYTES):
        return messages
    return [
        # OpenAI's computer tool clicks on the pixels of the screen that it was sent.
        each
        if _is_screen(each)
        else _rewritten(each, partial(_sendable, each, max_side=side, max_bytes=max_bytes))
        for each in messages
    ]


def within_claudes_count(messages: list[BaseMessage]) -> list[BaseMessage]:
    """Prune the oldest images that are too many for Claude, if the newest reply is Claude's."""
    reply = next((message for message in reversed(messages) if message.type == "ai"), None)
    if reply is None or not is_claudes(reply):
        return messages
    excess = sum(map(count_images, messages)) - _MOST_FOR_CLAUDE
    return _pruned(messages, excess) if excess > 0 else messages


def _pruned(messages: Sequence[BaseMessage], count: int) -> list[BaseMessage]:
    """Leave a placeholder for each of the first `count` images."""
    left = iter(range(count, 0, -1))

    def prune(message: BaseMessage, block: Block) -> Block:
        return _placeholder(message, block, _PRUNED) if next(left, 0) else block

    return [_rewritten(message, partial(prune, message)) for message in messages]


def _moved_after_results(exchange: Sequence[BaseMessage]) -> list[BaseMessage]:
    """Move the tools' images and files to a human message: OpenAI takes none in a tool's.

    Claude takes them there, and takes nothing but results while one of its server tools waits.
    """
    messages: list[BaseMessage] = []
    shown: list[str | Block] = []
    for message in exchange:
        if isinstance(message, ToolMessage) and not (
            _is_screen(message) or waiting_calls(messages)
        ):
            blocks = message.content if isinstance(message.content, list) else []
            if found := [block for block in blocks if _moved_as(block)]:
                source = f"{message.name or 'a tool'} (call {message.tool_call_id})"
                shown += [_text(f"[Not from the user: the output of {source}.]"), *found]
                content = [
                    _text(_MOVED.format(kind)) if (kind := _moved_as(block)) else block
                    for block in blocks
                ]
                message = message.model_copy(update={"content": content})
        messages.append(message)
    if shown:
        end = len(messages)
        while changes_tools(messages[end - 1]):  # Claude takes none before a human message.
            end -= 1
        carrier = add_notification_metadata(HumanMessage(shown, id=None), source=TOOL_IMAGES)
        messages.insert(end, carrier)
    return messages


def has_tool_files(message: BaseMessage) -> bool:
    """Say whether `prepared` would move something out of this message."""
    is_listed = message.type == "tool" and isinstance(message.content, list)
    return is_listed and any(map(_moved_as, message.content))


def _moved_as(block: object) -> str | None:
    # A block in one provider's own form is meant for that provider, and stays.
    is_file = isinstance(block, dict) and block.get("type") in ("file", "audio", "video")
    return "Image" if is_image(block) else "File" if is_file else None


def size_of(block: Block) -> tuple[int, int] | None:
    """Return the width and height of an inline image that can be read."""
    examined = _examine(block, LARGEST_SIDE, MAX_SENT_BYTES)
    return examined.size if examined else None


def content_of(message: BaseMessage) -> str | list[str | Block]:
    """Return a message's content, with an image that is given as bare text as a block."""
    if isinstance(message.content, str) and _is_screen(message):
        return [{"type": "input_image", "image_url": message.content}]
    return message.content


def _is_screen(message: BaseMessage) -> bool:
    """Say whether this is a result of OpenAI's computer tool, which must be an image."""
    return message.additional_kwargs.get("type") == "computer_call_output"


def _placeholder(message: BaseMessage, block: Block, text: str) -> Block:
    if _is_screen(message):
        return {"type": "input_image", "image_url": _BLANK}
    if block.get("type") == "image_generation_call":  # OpenAI's reasoning items refer to it.
        return {key: value for key, value in block.items() if key != "result"}
    return _text(text)


def _sendable(
    message: BaseMessage, block: Block, max_side: int, max_bytes: int = MAX_SENT_BYTES
) -> Block:
    if image_blocks.inline_payload(block) is None:
        return block
    examined = _examine(block, max_side, max_bytes)
    if examined is None:
        return _placeholder(message, block, _UNREADABLE)
    return deepcopy(examined.mended) or block


def _examine(block: Block, max_side: int, max_bytes: int) -> _Examined | None:
    # An agent sends the same images with every call, and decoding one takes milliseconds.
    memo = _memo(_hash(block), max_side, max_bytes)
    if not memo:
        memo.append(_read(block, max_side, max_bytes))
    return memo[0]


@lru_cache(maxsize=256)
def _memo(block_hash: int, max_side: int, max_bytes: int) -> list[_Examined | None]:
    """Return the place for one block's result. Keyed by hash, the cache holds no original."""
    return []


def _hash(value: object) -> int:
    if isinstance(value, dict):
        return hash(tuple((key, _hash(inner)) for key, inner in value.items()))
    return hash(value if isinstance(value, str | bytes) else repr(value))


def _read(block: Block, max_side: int, max_bytes: int) -> _Examined | None:
    picture = image_blocks.scale_down(image_blocks.inline_bytes(block) or b"", max_side, max_bytes)
    if picture is None:
        return None
    mended = image_blocks.with_picture(block, picture)
    return _Examined((picture.width, picture.height), None if mended == block else mended)


def _rewritten(message: BaseMessage, change: Callable[[Block], Block]) -> BaseMessage:
    before = content_of(message)
    if isinstance(before, str) or (after := _mapped(before, change)) == before:
        return message
    return message.model_copy(update={"content": after})


def _mapped(value: Any, change: Callable[[Block], Block]) -> Any:
    """Apply `change` to the images in a block or a list of blocks, those in results included."""
    if is_image(value):
        return change(value)
    if isinstance(value, list):
        return [_mapped(item, change) for item in value]
    if isinstance(value, dict) and isinstance(value.get("content"), list):
        return {**value, "content": _mapped(value["content"], change)}
    return value


def _images_in(value: Any) -> Iterator[Block]:
    if is_image(value):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _images_in(item)
    elif isinstance(value, dict) and isinstance(value.get("content"), list):
        yield from _images_in(value["content"])


def _text(text: str) -> Block:
    return {"type": "text", "text": text}
