"""Counting the tokens in messages: text, tool calls, images and attachments."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from math import ceil
from numbers import Real
from typing import TypeGuard

from langchain_core.messages import BaseMessage

from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.messages.image_blocks import (
    DEFAULT_IMAGE_SIZE,
    Block,
    image_tokens,
    inline_payload,
    is_image,
)
from langchain_hivemem.messages.images import content_of, size_of
from langchain_hivemem.messages.tokens import text_counter

TokenCounter = Callable[[list[BaseMessage]], int]

NO_LIMIT = sys.maxsize

# The fixed overhead, in tokens, of a request, a message and a tool call.
_PER_REQUEST = 3
_PER_MESSAGE = 4
_PER_CALL = 8
# These are rough guesses. Only the provider knows the cost of a document, a recording or
# encrypted reasoning.
_PER_ATTACHMENT = 1000
_ATTACHMENT_CHARACTERS_PER_TOKEN = 200
_ENCRYPTED_CHARACTERS_PER_TOKEN = 5
_ENCRYPTED_KEYS = ("signature", "encrypted_content")
_UNSENT_KEYS = ("id", "index", "extras", "cache_control", *_ENCRYPTED_KEYS)
_CALL_BLOCKS = ("tool_use", "tool_call", "function_call", "custom_tool_call", "invalid_tool_call")

as_json = json.JSONEncoder(ensure_ascii=False, default=str, skipkeys=True).encode


class ModelMeter:
    """Counts one request's tokens, using the model's vocabulary and its formula for images."""

    def __init__(self, model: str | None) -> None:
        self.model = model
        self._count = text_counter(model)
        # The key is `id(message)`. Each entry keeps its message alive, so the id cannot be reused.
        self._costs: dict[int, tuple[BaseMessage, int]] = {}

    def total(self, messages: Sequence[BaseMessage]) -> int:
        return _PER_REQUEST + sum(self.cost(message) for message in messages)

    def cost(self, message: BaseMessage, limit: int = NO_LIMIT) -> int:
        """Return the tokens that `message` adds to a request.

        Counting may stop early once it passes `limit`, so a result over `limit` is not exact.
        """
        if cached := self._costs.get(id(message)):
            _, tokens = cached
            return tokens
        tokens = _PER_MESSAGE
        for part in _countable_parts(message):
            if isinstance(part, str):
                tokens += self._count_text(part, limit - tokens)
            elif isinstance(part, int):
                tokens += part
            else:
                tokens += image_tokens(*(size_of(part) or DEFAULT_IMAGE_SIZE), self.model)
        if tokens <= limit:
            self._costs[id(message)] = message, tokens
        return tokens

    def _count_text(self, text: str, limit: int) -> int:
        # Counting a prefix of a huge text is enough to show that it exceeds the limit.
        prefix_length = 7 * max(limit, 0) + 16
        while prefix_length < len(text):
            # The margin of two tokens allows for a word that the prefix cuts in half.
            if (tokens := self._count(text[:prefix_length])) > limit + 2:
                return tokens
            prefix_length *= 4
        return self._count(text)


class CallableMeter:
    """Counts tokens with the user's `token_counter` function."""

    def __init__(self, counter: TokenCounter) -> None:
        self._counter = counter
        self._per_request = self.total([])

    def total(self, messages: Sequence[BaseMessage]) -> int:
        tokens: object = self._counter(list(messages))
        if not isinstance(tokens, Real) or not 0 <= float(tokens) < NO_LIMIT:
            raise ArgumentError(f"token_counter returned {tokens!r}; it must return a count")
        return ceil(float(tokens))

    def cost(self, message: BaseMessage, limit: int = NO_LIMIT) -> int:
        return self.total([message]) - self._per_request


Meter = ModelMeter | CallableMeter


def is_attachment(block: object) -> TypeGuard[Block]:
    """Return whether a block is a file, audio or video, which is not counted as text."""
    match block:
        case {"type": "document", "source": {"type": "text" | "content"}}:
            return False
        case {"document": {"source": {"text": _} | {"content": _}}}:
            return False
        case {"document": {"source": _}} | {"video": {"source": _}} | {"audio": {"source": _}}:
            return True
        case {"type": "file" | "input_file" | "document" | "media" | "file_data"}:
            return not is_image(block)
        case {"type": "audio" | "input_audio" | "audio_url" | "video" | "video_url"}:
            return True
        case {"inline_data": {"data": _}} | {"type": "resource", "resource": {"blob": _}}:
            return True
    return False


def _countable_parts(message: BaseMessage) -> Iterator[str | int | Block]:
    """Yield the parts of a message: texts to count, fixed token counts, and image blocks."""
    fields = message.__dict__
    calls = [*fields.get("tool_calls", ()), *fields.get("invalid_tool_calls", ())]
    for call in calls:
        yield _PER_CALL
        yield f"{call.get('name')} {as_json(call.get('args'))}"
    if not calls and (legacy_call := message.additional_kwargs.get("function_call")):
        yield as_json(legacy_call)
    if message.name:
        yield message.name
    yield from _content_parts(content_of(message), [call.get("id") for call in calls])


def _content_parts(content: object, call_ids: list[str]) -> Iterator[str | int | Block]:
    match content:
        case str():
            yield content
        case list():
            for block in content:
                yield from _content_parts(block, call_ids)
        case {"type": "text", "text": str(text)}:
            yield text
        case dict() if is_image(content):
            yield content
        case dict() if is_attachment(content):
            payload = inline_payload(content) or as_json(content)
            size = len(payload) * 4 // 3 if isinstance(payload, bytes) else len(payload)
            yield _PER_ATTACHMENT + size // _ATTACHMENT_CHARACTERS_PER_TOKEN
        case {"content": list(inner)} | {"type": "non_standard", "value": inner}:
            yield from _content_parts(inner, call_ids)
        case dict() if not _duplicates_tool_call(content, call_ids):
            media: list[Block] = []
            sent_fields = {key: content[key] for key in content if key not in _UNSENT_KEYS}
            yield as_json(_extract_media(sent_fields, media))
            yield from _content_parts(media, call_ids)
            all_fields = {**content, **(content.get("extras") or {})}
            size = sum(len(all_fields.get(key) or "") for key in _ENCRYPTED_KEYS)
            yield size // _ENCRYPTED_CHARACTERS_PER_TOKEN


def _extract_media(value: object, media: list[Block]) -> object:
    """Return `value` without its nested documents and images, and append those to `media`.

    The result of a tool that fetches a web page is one block that contains such media.
    """
    if isinstance(value, list):
        return [_extract_media(item, media) for item in value]
    if not isinstance(value, dict):
        return value
    if is_attachment(value) or is_image(value):
        media.append(value)
        return None
    return {key: _extract_media(item, media) for key, item in value.items()}


def _duplicates_tool_call(block: Block, call_ids: list[str]) -> bool:
    """Return whether a block repeats a call that was already counted from `tool_calls`."""
    return block.get("type") in _CALL_BLOCKS and block.get("call_id", block.get("id")) in call_ids
