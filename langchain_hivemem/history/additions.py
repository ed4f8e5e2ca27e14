"""Placing *additions*, the text from prompt sources such as notes and recall, after the question.

Additions are not part of the conversation, so the next turn can leave them out. But consecutive
questions get many of the same notes and messages, and a provider would charge for those in full
every turn. So if the model has a cheap prompt cache, additions stay in place while the window has
room to spare, and a new question gets only what they lack. They are all removed together when the
conversation needs the room, or when anything in them has been deleted or changed.

Text that is new in a turn costs over ten times as much as the rest of such a prompt. One question
may use all the room that was reserved, but a run of questions that each would has an *allowance*
for each turn, and their least relevant items are left out. What a turn does not use is saved up.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from math import ceil

from langchain_core.messages import BaseMessage, HumanMessage

from langchain_hivemem.core.cache import Cache
from langchain_hivemem.core.scope import Scope
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.history.options import Budget
from langchain_hivemem.history.selection import SelectedMessages
from langchain_hivemem.messages.counting import NO_LIMIT
from langchain_hivemem.messages.repair import without_bound_reasoning
from langchain_hivemem.messages.tokens import MAX_CHARACTERS_PER_TOKEN, count_tokens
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
# Each model call adds this share of the reserved room to the next turn's allowance. If little is
# reserved, the share is of a quarter of the window, which is what a hive reserves by default.
_ALLOWANCE_SHARE = 0.6
_DEFAULT_RESERVED_SHARE = 0.25
# The conversation's own growth is subtracted. It counts twice, because a cut sends it again.
_GROWTH_WEIGHT = 2
_MIN_ALLOWANCE_SHARE = 0.3
# After a pause of an hour, the provider's cache has expired.
_MAX_IDLE_MICROSECONDS = 3_600_000_000
_CACHED_CONVERSATIONS = 256
_REPEATED_TOKENS = 80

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
class Carryover:
    """What a prompt leaves to the next one of its conversation. The default is a first prompt's."""

    added: Sequence[Added] = ()
    """The additions that should stay, oldest first."""
    question: _Identity | None = None
    allowed_tokens: int = NO_LIMIT
    """The new text that `question` could have. Each model call of its turn must get the same."""
    unused_tokens: int = NO_LIMIT


@dataclass(frozen=True)
class Placement:
    """The additions in a prompt."""

    ids: Mapping[str, list[str]]
    """The ids of the notes or messages that they show, by the name of their addition."""
    added: Sequence[Added] = ()
    """Those of each question, oldest first."""
    carryover: Carryover = field(default_factory=Carryover)


def _repeat_question(messages: Sequence[BaseMessage], max_tokens: int) -> AdditionText:
    """Return the newest question's text or, if it is long, its end."""
    position = _newest_question(messages)
    text = "" if position is None else messages[position].text.strip()
    ending = text[-max_tokens * MAX_CHARACTERS_PER_TOKEN :]
    while ending and (tokens := count_tokens(f"…{ending}")) > max_tokens:
        ending = ending[len(ending) - len(ending) * max_tokens // tokens :]
    return AdditionText(text if ending == text else ending and f"…{ending}")


REPEATED_QUESTION = Addition("question", _REPEATED_TOKENS, _repeat_question)
"""Follows the other additions, if they have any text. Otherwise a small model imitates that text,
and does not answer."""


def requested_tokens(additions: Sequence[Addition], budget: Budget) -> int:
    """Return the space that the additions request, in the budget's units."""
    return sum(
        ceil((addition.max_tokens + _SEPARATOR_TOKENS) * budget.cost_per_token)
        for addition in additions
    )


def place(
    selection: SelectedMessages,
    additions: Sequence[Addition],
    previous: Carryover | None,
    budget: Budget,
    preamble: Sequence[BaseMessage],
) -> tuple[SelectedMessages, Placement]:
    """Add each addition's text. `previous` is None if the model has no cheap prompt cache."""
    layout = _Layout(selection, budget, preamble)
    whole_body, results = layout.render(additions)
    position = _newest_question(selection.body)
    if position is None or not additions or previous is None:
        whole = [] if position is None else [Added.to(selection.body, position, results)]
        return replace(selection, body=whole_body), Placement(_ids(results, ()), whole)

    question, allowed = _identity(selection.body[position]), previous.allowed_tokens
    if question != previous.question:
        allowed = layout.allowance(previous.unused_tokens)

    def add_after(kept: Sequence[Added]) -> tuple[_Results, list[Added]]:
        lacking = {name: text.without(_items_of(kept, name)) for name, text in results.items()}
        new = _limit(lacking, additions, allowed)
        return new, [*kept, Added.to(selection.body, position, new)]

    kept = [each for each in previous.added if each.position < position]
    new, added = add_after(kept)
    if kept and not (layout.can_hold(added) and _are_current(kept, additions)):
        new, added = add_after(kept := [])

    body, new_texts = _with_texts(selection.body, added), added[-1].texts
    is_divisible = all(result.select for result in results.values() if result.text)
    stays = new_texts and is_divisible and layout.has_room_to_keep(body)
    unused = max(0, allowed - sum(map(count_tokens, new_texts)))
    carryover = Carryover(added if stays else kept, question, allowed, unused)
    return replace(selection, body=body), Placement(_ids(new, kept), added, carryover)


def _limit(results: _Results, additions: Sequence[Addition], max_tokens: int) -> _Results:
    """Share `max_tokens` in proportion to the additions' budgets. One may use what another left."""
    sizes = {name: count_tokens(result.text) for name, result in results.items()}
    limited, budgets = dict(results), {a.name: a.max_tokens for a in additions if sizes[a.name]}
    for name in sorted(budgets, key=lambda name: sizes[name] / max(budgets[name], 1)):
        total = sum(budgets.values())
        share = max_tokens * budgets.pop(name) // max(total, 1)
        if sizes[name] > share:
            limited[name] = results[name].within(share)
        max_tokens -= min(sizes[name], share)
    return limited


def _ids(results: _Results, kept: Sequence[Added]) -> dict[str, list[str]]:
    return {
        name: [*dict.fromkeys([*result.ids, *(item.id for item in _items_of(kept, name))])]
        for name, result in results.items()
        if name != REPEATED_QUESTION.name
    }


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

    @cached_property
    def last_turns(self) -> tuple[Sequence[BaseMessage], Sequence[BaseMessage]]:
        """The previous turn, which may be empty, and the newest turn so far."""
        body = self.selection.body
        starts = [index for index, message in enumerate(body) if starts_turn(message)][-2:]
        return body[starts[0] : starts[-1]], body[starts[-1] :]

    def can_hold(self, added: Sequence[Added]) -> bool:
        """Return whether each text's question is still in its place, and the texts fit."""
        body, (previous, newest) = self.selection.body, self.last_turns
        if any(_identity(body[each.position]) != each.question for each in added):
            return False
        # Removing them in the middle of a turn would send the turn's own additions twice. So a new
        # turn needs room for tool calls like the previous turn's.
        expected = self.budget.cost(previous[1:-1]) if len(newest) == 1 else 0
        return self.spare(_with_texts(body, added)) >= expected

    def allowance(self, unused_tokens: int) -> int:
        """Return how many tokens of new text the newest question may have."""
        budget, reserved, (previous, _) = (
            self.budget,
            self.selection.reserved_tokens,
            self.last_turns,
        )
        if not budget.cost_per_token:  # The window does not count text.
            return NO_LIMIT
        calls = max(1, sum(message.type == "ai" for message in previous))
        per_call = _ALLOWANCE_SHARE * max(reserved, _DEFAULT_RESERVED_SHARE * budget.max_tokens)
        earned = calls * per_call - _GROWTH_WEIGHT * budget.cost(previous)
        available = (
            max(earned, _MIN_ALLOWANCE_SHARE * reserved) + unused_tokens * budget.cost_per_token
        )
        return int(min(available, reserved) / budget.cost_per_token)

    def has_room_to_keep(self, body: Sequence[BaseMessage]) -> bool:
        """Return whether all the additions in `body` are likely to fit in the next few prompts."""
        plain, reserved = self.selection.body, self.selection.reserved_tokens
        last_turn = sum(map(self.budget.cost, self.last_turns))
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
            if addition is REPEATED_QUESTION and body is selection.body:
                continue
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


def _with_texts(body: Sequence[BaseMessage], added: Sequence[Added]) -> list[BaseMessage]:
    """Return `body` with each text after its question."""
    extended = list(body)
    for each in added:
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
        self._cache: Cache[_Key, tuple[Carryover, int]] = storage.cache(
            _CACHED_CONVERSATIONS, user_of=_user_of
        )

    def get(self, messages: Sequence[BaseMessage]) -> Carryover:
        carryover, sent_at = self._cache.get(self._key(messages)) or (Carryover(), 0)
        return carryover if self._clock.now() - sent_at < _MAX_IDLE_MICROSECONDS else Carryover()

    def put(self, messages: Sequence[BaseMessage], carryover: Carryover) -> None:
        self._cache.put(self._key(messages), (carryover, self._clock.now()))

    def _key(self, messages: Sequence[BaseMessage]) -> _Key:
        # Recall states today's date. A subagent has its parent's scope, but other messages.
        today = self._clock.moment(self._clock.now()).date()
        first = _identity(messages[0]) if messages else None
        return replace(Scope.current(), started_at=None), today, first


def _user_of(key: _Key) -> str | None:
    return key[0].user_id
