"""Placing *additions*, the text from prompt sources such as notes and recall, after the question.

Additions are not part of the conversation, so the next turn can leave them out. But consecutive
questions get many of the same notes and messages, and a provider would charge for those in full
every turn. So if the model has a cheap prompt cache, additions stay in place while the window has
room to spare, and a new question gets only what they lack. They are all removed together when the
conversation needs the room, or when anything in them has been deleted or changed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from math import ceil

from langchain_core.messages import BaseMessage, HumanMessage

from langchain_hivemem.core.cache import Cache
from langchain_hivemem.core.scope import Scope
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.history.options import Budget
from langchain_hivemem.history.selection import SelectedMessages
from langchain_hivemem.messages.repair import without_bound_reasoning
from langchain_hivemem.messages.turns import starts_turn
from langchain_hivemem.prompt.pipeline import Addition, AdditionText, Item

# The blank line in front of each addition, and its cost.
_SEPARATOR = "\n\n"
_SEPARATOR_TOKENS = 2
# The additions that stay may take this many times the room of one turn's. More would cost more to
# read from the cache than they save.
_MAX_KEPT_TURNS = 3
# Removing them costs a miss of the cache. So they stay only if there is room for this many more
# turns, and for this share of another turn's additions.
_TURNS_AHEAD = 4
_NEXT_ADDITIONS_SHARE = 0.3
# After a pause of an hour, the provider's cache has expired.
_MAX_IDLE_MICROSECONDS = 3_600_000_000
_CACHED_CONVERSATIONS = 256

_Results = Mapping[str, AdditionText]
"""The text of each addition, by its name."""
_Identity = tuple[str, str | None, int]
"""A message's type, its id and the hash of its text. In deepagents, a question may have no id."""


@dataclass(frozen=True)
class Added:
    """The text that follows one question."""

    position: int
    """The index of the question in the window's body."""
    question: _Identity
    texts: Sequence[str]
    """Each begins with a blank line."""
    items: Mapping[str, Sequence[Item]]
    """What the texts show, by the name of their addition."""

    @classmethod
    def to(cls, body: Sequence[BaseMessage], position: int, results: _Results) -> "Added":
        shown = {name: result for name, result in results.items() if result.text}
        texts = [_SEPARATOR + result.text for result in shown.values()]
        items = {name: result.items for name, result in shown.items()}
        return cls(position, _identity(body[position]), texts, items)


@dataclass(frozen=True)
class Placement:
    """The additions in a prompt."""

    ids: Mapping[str, list[str]]
    """The ids of the notes or messages that they show, by the name of their addition."""
    added: Sequence[Added] = ()
    """Those of each question, oldest first."""
    staying: Sequence[Added] = ()
    """Those that the next prompt should keep."""


def requested_tokens(additions: Sequence[Addition], budget: Budget) -> int:
    """Return the space that the additions request, in the budget's units."""
    return sum(
        ceil((addition.max_tokens + _SEPARATOR_TOKENS) * budget.cost_per_token)
        for addition in additions
    )


def place(
    selection: SelectedMessages,
    additions: Sequence[Addition],
    earlier: Sequence[Added],
    budget: Budget,
    preamble: Sequence[BaseMessage],
) -> tuple[SelectedMessages, Placement]:
    """Add each addition's text, and keep the `earlier` ones of the last prompt if possible."""
    layout = _Layout(selection, budget, preamble)
    body, results = layout.render(additions)
    ids = {name: list(result.ids) for name, result in results.items()}
    position = _newest_question(selection.body)
    if position is None or not additions:
        return replace(selection, body=body), Placement(ids)

    newest = Added.to(selection.body, position, results)
    kept = [each for each in earlier if each.position < position]
    if kept:
        shown = {name: _items_of(kept, name) for name in results}
        lacking = {name: results[name].without(shown[name]) for name in results}
        rest = Added.to(selection.body, position, lacking)
        longer = _with_texts(selection.body, [*kept, rest])
        if longer and layout.spare(longer) >= 0 and _are_current(kept, additions):
            body, newest = longer, rest
            for name, items in shown.items():
                ids[name] = [*dict.fromkeys([*ids[name], *(item.id for item in items)])]
        else:
            kept = []

    is_divisible = all(result.select for result in results.values() if result.text)
    stays = newest.texts and is_divisible and layout.has_room_to_keep(body)
    added = [*kept, newest]
    return replace(selection, body=body), Placement(ids, added, added if stays else kept)


def _items_of(added: Sequence[Added], name: str) -> list[Item]:
    return [item for each in added for item in each.items.get(name, ())]


@dataclass(frozen=True)
class _Layout:
    """A prompt whose body is being extended."""

    selection: SelectedMessages
    budget: Budget
    preamble: Sequence[BaseMessage]

    def spare(self, body: Sequence[BaseMessage]) -> int:
        """Return the tokens that are left over with this body. It is negative if it is too long."""
        body = without_bound_reasoning(body, self.selection.thinking_call_ids)
        return -self.budget.excess([*self.preamble, *self.selection.head, *body])

    def has_room_to_keep(self, body: Sequence[BaseMessage]) -> bool:
        """Return whether all the additions in `body` are likely to fit in the next few prompts."""
        plain, reserved = self.selection.body, self.selection.reserved_tokens
        questions = [index for index, message in enumerate(plain) if starts_turn(message)]
        last_turn = self.budget.cost(plain[questions[-2:][0] :])
        spare = self.spare(body)
        return (
            spare >= _TURNS_AHEAD * last_turn + _NEXT_ADDITIONS_SHARE * reserved
            and self.spare(plain) - spare <= _MAX_KEPT_TURNS * reserved
        )

    def render(self, additions: Sequence[Addition]) -> tuple[list[BaseMessage], _Results]:
        """Return the body with each addition's whole text after the newest question."""
        selection, requested = self.selection, requested_tokens(additions, self.budget)
        granted_share = min(1, selection.reserved_tokens / requested) if requested else 1
        body, results = selection.body, {each.name: AdditionText() for each in additions}
        for addition in additions:
            granted_tokens = int(addition.max_tokens * granted_share)
            # An addition may count with a different tokenizer than the window. If its text does
            # not fit, it is asked again for half as much.
            for max_tokens in filter(None, (granted_tokens, granted_tokens // 2)):
                result = addition.render(selection.messages, max_tokens)
                extended = _append_to_question(body, result.text) if result.text else body
                if not result.text or self.spare(extended) >= 0:
                    body, results[addition.name] = extended, result
                    break
        return body, results


def _are_current(kept: Sequence[Added], additions: Sequence[Addition]) -> bool:
    checks = {addition.name: addition.is_current for addition in additions}
    for name in {name for each in kept for name in each.items}:
        is_current = checks.get(name)
        if not (is_current and is_current(_items_of(kept, name))):
            return False
    return True


def _with_texts(body: Sequence[BaseMessage], added: Sequence[Added]) -> list[BaseMessage] | None:
    """Return `body` with each text after its question, or None if one has moved or changed."""
    extended = list(body)
    for each in added:
        if _identity(body[each.position]) != each.question:
            return None
        for text in each.texts:
            extended[each.position] = _append(extended[each.position], text)
    return extended


def _identity(message: BaseMessage) -> _Identity:
    return message.type, message.id, hash(str(message.text))


def _append_to_question(body: list[BaseMessage], text: str) -> list[BaseMessage]:
    """Append `text` to the newest human message. If there is none, start the body with one."""
    if (index := _newest_question(body)) is None:
        return [HumanMessage(text), *body]
    return [*body[:index], _append(body[index], _SEPARATOR + text), *body[index + 1 :]]


def _newest_question(body: Sequence[BaseMessage]) -> int | None:
    return next((n for n in reversed(range(len(body))) if starts_turn(body[n])), None)


def _append(message: BaseMessage, text: str) -> BaseMessage:
    content, block = message.content, {"type": "text", "text": text}
    content = content + text if isinstance(content, str) else [*content, block]
    return message.model_copy(update={"content": content})


_Key = tuple[Scope, date, _Identity | None]


class RecentAdditions:
    """The additions that should stay in each conversation that this process has served.

    They are never stored. Another process starts without them, which costs a miss of the
    provider's cache.
    """

    def __init__(self, storage: Storage) -> None:
        self._clock = storage.clock
        self._cache: Cache[_Key, tuple[Sequence[Added], int]] = storage.cache(
            _CACHED_CONVERSATIONS, user_of=_user_of
        )

    def get(self, messages: Sequence[BaseMessage]) -> Sequence[Added]:
        added, sent_at = self._cache.get(self._key(messages)) or ((), 0)
        return added if self._clock.now() - sent_at < _MAX_IDLE_MICROSECONDS else ()

    def put(self, messages: Sequence[BaseMessage], added: Sequence[Added]) -> None:
        self._cache.put(self._key(messages), (added, self._clock.now()))

    def _key(self, messages: Sequence[BaseMessage]) -> _Key:
        # Recall states today's date. A subagent has its parent's scope, but other messages.
        today = self._clock.moment(self._clock.now()).date()
        first = _identity(messages[0]) if messages else None
        return replace(Scope.current(), started_at=None), today, first


def _user_of(key: _Key) -> str | None:
    return key[0].user_id
