"""Cache breakpoints, which mark the parts of a prompt that a later one will repeat.

Claude, and OpenAI from GPT-5.6, cache a prompt only at breakpoints. The default one is at the end
of the request, which serves as long as prompts only grow. But notes and recalled messages are
appended to a question, and the next turn may leave them out. So there must also be one in front of
them. `added` is always those appended texts.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from langchain_core.messages import BaseMessage

from langchain_hivemem.messages.models import CacheFormat, ModelInfo
from langchain_hivemem.messages.turns import starts_turn

Tool = TypeVar("Tool")
Block = dict[str, Any]

_MAX_BREAKPOINTS = 4
# Claude looks for a cached prefix in the 20 blocks that end at a breakpoint.
_CLAUDE_LOOKBACK_BLOCKS = 20
_KEYS: dict[CacheFormat, str] = {
    "openai": "prompt_cache_breakpoint",
    "claude": "cache_control",
    "bedrock": "cache_control",
    "converse": "cachePoint",
}


class _Mark(dict[str, str]):
    """The value of a breakpoint that this module added, as opposed to one of the user's."""


class _Point(NamedTuple):
    """The place for a breakpoint: the end of a message, or the start of the text appended to it."""

    position: int
    is_before_added: bool = False


def add_breakpoints(
    messages: Sequence[BaseMessage], model: ModelInfo, added: Sequence[str], tools: Sequence[object]
) -> list[BaseMessage]:
    """Return a whole request's messages with breakpoints, as far as the model accepts more."""
    if (cache_format := model.cache_format) is None or not messages:
        return list(messages)
    # Every question is split, so that its blocks are the same in each prompt that repeats it.
    marked = [_split(message, added) if starts_turn(message) else message for message in messages]
    free = _free_breakpoints(marked, model, tools)
    # The first message serves a new thread, and the call after the earlier additions are removed.
    for position, is_before_added in [*_points(marked, model, added), _Point(0, True)]:
        blocks = _blocks(marked[position])
        stop = _start_of_added(blocks, added) if is_before_added else len(blocks)
        end = _last_text(blocks[:stop])
        if end is None or free <= 0 or any(_marks(blocks[end:stop])):
            continue
        later = [blocks[end:], *(message.content for message in marked[position + 1 :])]
        mark, block = _new_mark(cache_format, model, later), blocks[end]
        blocks[end : end + 1] = [block, mark] if cache_format == "converse" else [block | mark]
        marked[position] = marked[position].model_copy(update={"content": blocks})
        free -= 1
    return marked


def remove_breakpoints(message: BaseMessage) -> BaseMessage:
    """Return `message` without the breakpoints that `add_breakpoints` put in it."""
    if not any(isinstance(mark, _Mark) for mark in _marks(message.content)):
        return message
    content: list[str | Block] = []
    for block in message.content:
        if isinstance(block, str) or not any(isinstance(mark, _Mark) for mark in _marks([block])):
            content.append(block)
        elif block.get("type") == "text":
            content.append({k: v for k, v in block.items() if not isinstance(v, _Mark)})
    match content:
        case [{"type": "text", "text": str(text), **rest}] if not rest:
            return message.model_copy(update={"content": text})
    return message.model_copy(update={"content": content})


def release_tool_breakpoints(
    messages: Sequence[BaseMessage], model: ModelInfo, added: Sequence[str], tools: list[Tool]
) -> list[Tool]:
    """Return `tools` without their breakpoints, if the messages need those of Claude's four.

    Every later breakpoint caches the tools too.
    """
    if model.cache_format != "claude":
        return tools
    if _free_breakpoints(messages, model, tools) >= len(_points(messages, model, added)):
        return tools

    def release(tool: Any) -> Any:
        if "cache_control" not in (fields := _tool_fields(tool)):
            return tool
        rest = {key: value for key, value in fields.items() if key != "cache_control"}
        return rest if isinstance(tool, dict) else tool.model_copy(update={"extras": rest})

    return [release(tool) for tool in tools]


def _points(
    messages: Sequence[BaseMessage], model: ModelInfo, added: Sequence[str]
) -> list[_Point]:
    """Return the places in the conversation that need a breakpoint, the most important first."""
    questions = [position for position, message in enumerate(messages) if starts_turn(message)]
    if not questions:
        return []
    newest, last = questions[-1], len(messages) - 1
    has_added = any(text in messages[newest].text for text in added)
    points = [_Point(newest, is_before_added=True)] if has_added else []
    if model.cache_format == "openai":  # It reads only at a breakpoint, and marks the end itself.
        return [*points, *map(_Point, reversed(questions[-2:]))]
    # With `cache_control` the client marks the end, but on Converse not after another mark.
    if not model.cache_control or (model.cache_format == "converse" and newest == last):
        # `ChatBedrock` would nest the mark in a tool's result, where Claude rejects it.
        can_mark_last = messages[last].type == "tool" and model.cache_format != "bedrock"
        points.append(_Point(last if can_mark_last else newest))
    # The last turn wrote to the cache at its question, which must be within reach to be read.
    for previous in questions[-2:-1]:
        if sum(map(_count_blocks, messages[previous : newest + 1])) >= _CLAUDE_LOOKBACK_BLOCKS:
            points.append(_Point(previous))
    return points


def _count_blocks(message: BaseMessage) -> int:
    return len(_blocks(message)) + len(getattr(message, "tool_calls", ()))


def _free_breakpoints(
    messages: Sequence[BaseMessage], model: ModelInfo, tools: Sequence[object]
) -> int:
    if model.cache_format == "openai":  # It accepts any number, and writes the latest three.
        return _MAX_BREAKPOINTS
    contents = [[*map(_tool_fields, tools)], *(message.content for message in messages)]
    used = sum(1 for content in contents for _ in _marks(content))
    return _MAX_BREAKPOINTS - used - bool(model.cache_control)


def _tool_fields(tool: object) -> Block:
    return tool if isinstance(tool, dict) else getattr(tool, "extras", None) or {}


def _new_mark(
    cache_format: CacheFormat, model: ModelInfo, later_contents: Sequence[object]
) -> dict[str, _Mark]:
    if cache_format == "openai":
        return {_KEYS[cache_format]: _Mark(mode="explicit")}
    mark = _Mark(type="default" if cache_format == "converse" else "ephemeral")
    # Claude rejects a breakpoint that has a shorter lifetime than a later one.
    others = [model.cache_control or {}, *(m for each in later_contents for m in _marks(each))]
    if any(other.get("ttl") == "1h" for other in others):
        mark["ttl"] = "1h"
    return {_KEYS[cache_format]: mark}


def _marks(content: object) -> Iterator[Mapping[str, Any]]:
    """Yield the breakpoints in a list of blocks, in any provider's format."""
    for block in content if isinstance(content, list) else ():
        if isinstance(block, dict):
            for key in block.keys() & _KEYS.values():
                if isinstance(block[key], dict):
                    yield block[key]
            # LangChain wraps a block that it does not know, and a tool result has its own blocks.
            yield from _marks([block.get("value"), block.get("extras")])
            yield from _marks(block.get("content"))


def _blocks(message: BaseMessage) -> list[Block]:
    content = [message.content] if isinstance(message.content, str) else message.content
    return [{"type": "text", "text": each} if isinstance(each, str) else each for each in content]


def _split(message: BaseMessage, added: Sequence[str]) -> BaseMessage:
    """Move the text that was appended to a question into a block of its own."""
    if not isinstance(text := message.content, str):  # A list already has such a block.
        return message
    start = min((text.rfind(each) for each in added if each in text), default=0)
    if not text[:start].strip():  # Claude rejects a blank block.
        return message
    blocks = [{"type": "text", "text": part} for part in (text[:start], text[start:])]
    return message.model_copy(update={"content": blocks})


def _start_of_added(blocks: Sequence[Block], added: Sequence[str]) -> int:
    starts = (n for n, block in enumerate(blocks) if _text_of(block).startswith(tuple(added)))
    return next(starts, len(blocks))


def _last_text(blocks: Sequence[Block]) -> int | None:
    """Return the index of the last text. Some clients drop a mark on any other kind of block."""
    return next((n for n in reversed(range(len(blocks))) if _text_of(blocks[n]).strip()), None)


def _text_of(block: Block) -> str:
    match block:
        case {"type": "text", "text": str(text)}:
            return text
    return ""
