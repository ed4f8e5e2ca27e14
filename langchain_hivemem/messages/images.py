"""Preparing the images in messages for a model: pruning, scaling and moving them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache, partial
from math import ceil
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
from langchain_hivemem.messages.repair import (
    is_from_claude,
    pending_server_calls,
    strip_bound_reasoning,
)
from langchain_hivemem.messages.turns import TOOL_IMAGES, as_messages, changes_tools

# The side of the largest square that OpenAI accepts (30,000 patches of 32 pixels). Claude's limit
# is 8,000.
LARGEST_SIDE = 5472
_SMALLEST_SIDE = 512  # An image is not scaled below this to save tokens.
# Claude has a lower limit on the side of an image when a request has more than `_MANY_IMAGES`.
_MANY_IMAGES = 20
_MAX_SIDE_WITH_MANY_IMAGES = 2000
# Some Claude models accept no more images in a request. Other providers accept many more.
_CLAUDE_MAX_IMAGES = 100
# This is under 20 MB as base64, which is the lowest of the providers' limits on a request.
_MAX_REQUEST_BYTES = 14_000_000

_PRUNED_TEXT = "[Image removed.]"
_UNREADABLE_TEXT = "[Image removed: it is damaged, too large or of an unknown format.]"
_SCALED_TEXT = "[Scaled down from {} pixels.]"
_MOVED_TEXT = "[{}: see the message after the tool results.]"
_BLANK_IMAGE_URL = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
)


@dataclass(frozen=True)
class _ImageInfo:
    size: tuple[int, int]
    replacement: Block | None
    """The block to send instead, if the image had to be scaled or had the wrong media type."""


@dataclass(frozen=True)
class ImageBudget:
    """The tokens that are available for a conversation, and the model that prices its images."""

    tokens: int
    model: str | None

    def fit(self, message: BaseMessage, max_side: int) -> BaseMessage:
        """Scale a message's images to `max_side`, or further if they would fill the budget.

        A photo can cost more than the whole budget. It then gets half, which leaves room for
        questions about it.
        """
        fitted = _fit_images(message, max_side, MAX_SENT_BYTES)
        sizes = list(filter(None, map(size_of, _images_in(fitted.content))))
        side = max(map(max, sizes), default=0)
        # OpenAI's computer tool clicks on a screenshot's pixel coordinates.
        if (cost := self._cost(sizes, side)) <= self.tokens * 7 // 8 or _is_screenshot(message):
            return fitted
        while side > _SMALLEST_SIDE and self._cost(sizes, side) > self.tokens // 2:
            side = max(_SMALLEST_SIDE, side * 7 // 8)
        if self._cost(sizes, side) == cost:  # Some models charge the same for any size.
            return fitted
        fitted = _fit_images(message, side, MAX_SENT_BYTES)
        if message.type != "tool":
            return fitted
        originals = filter(None, map(size_of, _images_in(message.content)))
        note = _SCALED_TEXT.format(", ".join(f"{width}x{height}" for width, height in originals))
        return fitted.model_copy(update={"content": [*fitted.content, _text_block(note)]})

    def _cost(self, sizes: Sequence[tuple[int, int]], side: int) -> int:
        scales = (min(1, side / max(size)) for size in sizes)
        return sum(
            image_blocks.image_tokens(ceil(width * scale), ceil(height * scale), self.model)
            for (width, height), scale in zip(sizes, scales, strict=True)
        )


def prune_images_from_messages(messages: Iterable[MessageLikeRepresentation]) -> list[BaseMessage]:
    """Return copies of `messages` in which each image is replaced by a short placeholder.

    Claude's thinking blocks after a pruned image are removed too, because Claude would reject them.

    Example:
        model.invoke(prune_images_from_messages(messages))
    """
    copies: list[BaseMessage] = []
    prompt_changed = False
    for message in as_messages(messages):
        prompt_changed = prompt_changed or count_images(message) > 0
        copy = without_images(strip_bound_reasoning(message) if prompt_changed else message)
        # An artifact can be any object, and not every object can be copied.
        fields = {name: deepcopy(value) for name, value in copy if name != "artifact"}
        copies.append(copy.model_copy(update=fields))
    return copies


def without_images(message: BaseMessage) -> BaseMessage:
    """Return `message` without the images in its content and artifact.

    A message that has no images is returned as the same object.
    """
    message = _replace_images(message, lambda block: _placeholder(message, block, _PRUNED_TEXT))
    artifact = getattr(message, "artifact", None)
    # An artifact can hold any data, so only records with inline image data count as images.
    if not any(map(image_blocks.inline_payload, _images_in(artifact))):
        return message
    pruned = _map_images(
        artifact,
        lambda block: _text_block(_PRUNED_TEXT) if image_blocks.inline_payload(block) else block,
    )
    return message.model_copy(update={"artifact": pruned})


def count_images(message: BaseMessage) -> int:
    content = content_of(message)
    return 0 if isinstance(content, str) else sum(1 for _ in _images_in(content))


def was_pruned(message: BaseMessage) -> bool:
    """Return whether an image has been pruned from `message`."""
    return isinstance(message.content, list) and _PRUNED_TEXT in repr(message.content)


def prepare_images(
    messages: Sequence[BaseMessage], prune: int, max_side: int, budget: ImageBudget | None = None
) -> list[BaseMessage]:
    """Prune the first `prune` images, scale the others, and move media out of tool results."""
    fit = budget.fit if budget else partial(_fit_images, max_bytes=MAX_SENT_BYTES)
    return _move_tool_media([fit(message, max_side) for message in _prune_oldest(messages, prune)])


def fit_request_limits(messages: list[BaseMessage], max_side: int) -> list[BaseMessage]:
    """Scale prepared images down further if the request has too many, or they are too large."""
    blocks = [block for message in messages for block in _images_in(message.content)]
    sizes = [
        len(payload) * 3 // 4 if isinstance(payload, str) else len(payload)
        for payload in filter(None, map(image_blocks.inline_payload, blocks))
    ]
    side = min(max_side, _MAX_SIDE_WITH_MANY_IMAGES) if len(blocks) > _MANY_IMAGES else max_side
    max_bytes = MAX_SENT_BYTES
    # The limit is halved each time, so that adding one image rarely changes the others.
    while sum(min(size, max_bytes) for size in sizes) > _MAX_REQUEST_BYTES:
        max_bytes //= 2
    if (side, max_bytes) == (max_side, MAX_SENT_BYTES):
        return messages
    # Screenshots keep their size, because OpenAI's computer tool clicks on their pixel coordinates.
    return [
        message if _is_screenshot(message) else _fit_images(message, side, max_bytes)
        for message in messages
    ]


def prune_to_claude_limit(messages: list[BaseMessage]) -> list[BaseMessage]:
    """Prune the oldest images beyond Claude's limit, if the newest reply came from Claude."""
    reply = next((message for message in reversed(messages) if message.type == "ai"), None)
    if reply is None or not is_from_claude(reply):
        return messages
    excess = sum(map(count_images, messages)) - _CLAUDE_MAX_IMAGES
    return _prune_oldest(messages, excess) if excess > 0 else messages


def has_tool_files(message: BaseMessage) -> bool:
    """Return whether `prepare_images` would move an image or a file out of this message."""
    has_blocks = message.type == "tool" and isinstance(message.content, list)
    return has_blocks and any(map(_media_label, message.content))


def size_of(block: Block) -> tuple[int, int] | None:
    """Return the width and height of an inline image, or None if it cannot be read."""
    info = _inspect_cached(block, LARGEST_SIDE, MAX_SENT_BYTES)
    return info.size if info else None


def content_of(message: BaseMessage) -> str | list[str | Block]:
    """Return a message's content, converting a screenshot given as a bare URL to a block."""
    if isinstance(message.content, str) and _is_screenshot(message):
        return [{"type": "input_image", "image_url": message.content}]
    return message.content


def _prune_oldest(messages: Sequence[BaseMessage], count: int) -> list[BaseMessage]:
    """Replace the first `count` images with placeholders."""
    remaining = count

    def prune(message: BaseMessage, block: Block) -> Block:
        nonlocal remaining
        if remaining <= 0:
            return block
        remaining -= 1
        return _placeholder(message, block, _PRUNED_TEXT)

    return [_replace_images(message, partial(prune, message)) for message in messages]


def _move_tool_media(exchange: Sequence[BaseMessage]) -> list[BaseMessage]:
    """Move images and files from tool results to a human message after the results.

    OpenAI accepts no media in a tool message. Claude does, and while one of its server tools is
    pending it accepts only tool results, so nothing is moved in that case.
    """
    messages: list[BaseMessage] = []
    moved: list[str | Block] = []
    for message in exchange:
        if isinstance(message, ToolMessage) and not (
            _is_screenshot(message) or pending_server_calls(messages)
        ):
            blocks = message.content if isinstance(message.content, list) else []
            if media := [block for block in blocks if _media_label(block)]:
                source = f"{message.name or 'a tool'} (call {message.tool_call_id})"
                moved += [_text_block(f"[Not from the user: the output of {source}.]"), *media]
                content = [
                    _text_block(_MOVED_TEXT.format(label))
                    if (label := _media_label(block))
                    else block
                    for block in blocks
                ]
                message = message.model_copy(update={"content": content})
        messages.append(message)
    if moved:
        end = len(messages)
        # Claude rejects a change of tools that comes directly before a human message.
        while changes_tools(messages[end - 1]):
            end -= 1
        carrier = add_notification_metadata(HumanMessage(moved, id=None), source=TOOL_IMAGES)
        messages.insert(end, carrier)
    return messages


def _media_label(block: object) -> str | None:
    """Return "Image" or "File" for a block to move out of a tool result, and otherwise None."""
    # A file block in a provider's native format is meant for that provider, so it is not moved.
    is_file = isinstance(block, dict) and block.get("type") in ("file", "audio", "video")
    return "Image" if is_image(block) else "File" if is_file else None


def _is_screenshot(message: BaseMessage) -> bool:
    """Return whether this is a result of OpenAI's computer tool, which must be an image."""
    return message.additional_kwargs.get("type") == "computer_call_output"


def _placeholder(message: BaseMessage, block: Block, text: str) -> Block:
    if _is_screenshot(message):
        return {"type": "input_image", "image_url": _BLANK_IMAGE_URL}
    if block.get("type") == "image_generation_call":
        # The block itself must stay, because OpenAI's reasoning items refer to it.
        return {key: value for key, value in block.items() if key != "result"}
    return _text_block(text)


def _fit_images(message: BaseMessage, max_side: int, max_bytes: int) -> BaseMessage:
    """Scale a message's inline images to the limits, and replace those that cannot be read."""

    def fit(block: Block) -> Block:
        if image_blocks.inline_payload(block) is None:
            return block
        info = _inspect_cached(block, max_side, max_bytes)
        if info is None:
            return _placeholder(message, block, _UNREADABLE_TEXT)
        return deepcopy(info.replacement) or block

    return _replace_images(message, fit)


def _inspect_cached(block: Block, max_side: int, max_bytes: int) -> _ImageInfo | None:
    # An agent sends the same images with every call, and decoding one takes milliseconds.
    slot = _cache_slot(_hash_block(block), max_side, max_bytes)
    if not slot:
        slot.append(_inspect(block, max_side, max_bytes))
    return slot[0]


@lru_cache(maxsize=256)
def _cache_slot(block_hash: int, max_side: int, max_bytes: int) -> list[_ImageInfo | None]:
    """Return a list to hold one block's result. The key is a hash, so no original is retained."""
    return []


def _hash_block(value: object) -> int:
    if isinstance(value, dict):
        return hash(tuple((key, _hash_block(inner)) for key, inner in value.items()))
    return hash(value if isinstance(value, str | bytes) else repr(value))


def _inspect(block: Block, max_side: int, max_bytes: int) -> _ImageInfo | None:
    picture = image_blocks.scale_down(image_blocks.inline_bytes(block) or b"", max_side, max_bytes)
    if picture is None:
        return None
    replacement = image_blocks.with_picture(block, picture)
    return _ImageInfo(
        (picture.width, picture.height), None if replacement == block else replacement
    )


def _replace_images(message: BaseMessage, replace: Callable[[Block], Block]) -> BaseMessage:
    """Apply `replace` to a message's images. Return the same message if nothing changes."""
    before = content_of(message)
    if isinstance(before, str) or (after := _map_images(before, replace)) == before:
        return message
    return message.model_copy(update={"content": after})


def _map_images(value: Any, replace: Callable[[Block], Block]) -> Any:
    """Apply `replace` to the images in a block or a list of blocks, including nested ones."""
    if is_image(value):
        return replace(value)
    if isinstance(value, list):
        return [_map_images(item, replace) for item in value]
    if isinstance(value, dict) and isinstance(value.get("content"), list):
        return {**value, "content": _map_images(value["content"], replace)}
    return value


def _images_in(value: Any) -> Iterator[Block]:
    if is_image(value):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _images_in(item)
    elif isinstance(value, dict) and isinstance(value.get("content"), list):
        yield from _images_in(value["content"])


def _text_block(text: str) -> Block:
    return {"type": "text", "text": text}
