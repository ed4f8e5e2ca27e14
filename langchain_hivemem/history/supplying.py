"""Putting the text that other middleware supplies beside the newest human message."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil

from langchain_core.messages import BaseMessage, HumanMessage

from langchain_hivemem.history.budget import Budget
from langchain_hivemem.history.selection import Selection
from langchain_hivemem.messages.additions import Addition
from langchain_hivemem.messages.repair import without_bound_reasoning
from langchain_hivemem.messages.turns import starts_turn

_SEPARATOR_TOKENS = 2


def wanted(additions: Sequence[Addition], budget: Budget) -> int:
    """Return the room that additions ask for, in the budget's units."""
    return sum(ceil((each.max_tokens + _SEPARATOR_TOKENS) * budget.rate) for each in additions)


def supplied(
    selection: Selection, additions: Sequence[Addition], budget: Budget, given: list[BaseMessage]
) -> tuple[Selection, dict[str, list[str]]]:
    """Ask each addition for its text. Return the selection with it, and the ids by name."""
    kept, ids = selection.messages, {each.name: list[str]() for each in additions}
    asked = wanted(additions, budget)
    share = min(1, selection.reserve / asked) if asked else 1
    for addition in additions:
        allowed = int(addition.max_tokens * share)
        # A supplier counts with another vocabulary than the window may, so it gets a second try.
        for tokens in filter(None, (allowed, allowed // 2)):
            supply = addition.supply(kept, tokens)
            longer = _with_text(selection, supply.text)
            body = without_bound_reasoning(longer.body, selection.loop)
            if not supply.text or budget.excess([*given, *longer.head, *body]) <= 0:
                selection = longer
                ids[addition.name] += supply.ids
                break
    return selection, ids


def with_cache_point(messages: list[BaseMessage], control: object) -> list[BaseMessage]:
    """Mark the answer before the question for Claude's cache, which only finds marked places.

    The usual mark, at the request's end, follows additions that the next turn will not repeat.
    """
    at = (_question(messages) or 0) - 1
    if at < 0 or messages[at].type != "ai" or not (content := messages[at].content):
        return messages
    *others, last = [content] if isinstance(content, str) else content
    block = {"type": "text", "text": last} if isinstance(last, str) else last
    if block.get("type") != "text":
        return messages
    marked = messages[at].model_copy(
        update={"content": [*others, block | {"cache_control": control}]}
    )
    return [*messages[:at], marked, *messages[at + 1 :]]


def _question(messages: list[BaseMessage]) -> int | None:
    return next((at for at in reversed(range(len(messages))) if starts_turn(messages[at])), None)


def _with_text(selection: Selection, text: str) -> Selection:
    if not text:
        return selection
    body = list(selection.body)
    if (at := _question(body)) is None:
        return replace(selection, body=[HumanMessage(text), *body])
    content = body[at].content
    block = {"type": "text", "text": f"\n\n{text}"}
    content = content + block["text"] if isinstance(content, str) else [*content, block]
    body[at] = body[at].model_copy(update={"content": content})
    return replace(selection, body=body)
