"""Turns as the pieces that a window keeps or drops, each in the form that the model will see."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from langchain_core.messages import BaseMessage, HumanMessage, add_notification_metadata

from langchain_hivemem.history.conversation import Conversation, Turn
from langchain_hivemem.history.options import WindowOptions
from langchain_hivemem.messages import images
from langchain_hivemem.messages.counting import NO_LIMIT
from langchain_hivemem.messages.repair import Group
from langchain_hivemem.messages.turns import ORIGIN, first_said, is_replayed, starts_turn


@dataclass(slots=True, eq=False)
class Piece:
    group: Group
    position: int
    can_lead: bool
    """Whether a window that was cut may begin here."""
    instructions: list[Group]
    """The turn's system messages, which come along with its newest piece."""
    prepare: Callable[[], list[BaseMessage]] | None
    """What its images need. It is put off, because those of a dropped piece need nothing."""
    _prepared: list[BaseMessage] | None = None

    @property
    def messages(self) -> list[BaseMessage]:
        if self._prepared is None:
            self._prepared = self.prepare() if self.prepare else self.group.messages
        return self._prepared


def turns_of(
    conversation: Conversation, options: WindowOptions
) -> Iterator[tuple[Turn, list[Piece]]]:
    """Yield each turn with its pieces. Both come from the newest back."""
    most_images = NO_LIMIT if options.max_images is None else options.max_images
    images_left = most_images if options.keep_images else 0
    for turn in conversation.turns_backward():
        pieces: list[Piece] = []
        groups = _dated(_opened(turn, conversation, options))
        # A replayed turn is kept whole, because its date is on its first message.
        may_split = options.start_on is None and not any(is_replayed(g.messages[0]) for g in groups)
        for group in reversed(groups):
            # Gemini refuses a call that comes before any human message.
            may_split = may_split and not group.is_exchange
            can_lead = may_split or (group is groups[0] and starts_turn(group.messages[0]))
            count = sum(map(images.count_images, group.messages))
            prune, images_left = max(0, count - images_left), max(0, images_left - count)
            position = group.positions[0] if group.positions else conversation.start
            instructions = [] if pieces else turn.instructions
            prepare = None
            if count or any(map(images.has_tool_files, group.messages)):
                prepare = partial(images.prepared, group.messages, prune, options.side)
            pieces.append(Piece(group, position, can_lead, instructions, prepare))
        yield turn, pieces


def opening() -> BaseMessage:
    """Return a human message for a window that needs one to begin with."""
    message = HumanMessage("[The conversation continues.]", id=None)
    return add_notification_metadata(message, source="hivemem_opening")


def _opened(turn: Turn, conversation: Conversation, options: WindowOptions) -> list[Group]:
    """Give a turn with no human message one.

    Gemini needs it before a call, Bedrock at the start, and a replayed turn for its date.
    """
    groups = turn.groups
    if not groups or starts_turn(first := groups[0].messages[0]):
        return groups
    if conversation.summary is not None or (options.examples and starts_turn(options.examples[-1])):
        return groups
    message = opening()
    is_first = options.start_on == "human" and not options.examples
    if origin := first.response_metadata.get(ORIGIN):
        message.response_metadata[ORIGIN] = origin
    elif not (is_first or any(group.is_exchange for group in groups)):
        return groups
    return [Group([message], []), *groups]


def _dated(groups: list[Group]) -> list[Group]:
    """Write the date of a replayed turn into its human message: a model is sent no metadata."""
    if not groups or not (label := _date_label(first := groups[0].messages[0])):
        return groups
    content = first.content
    if isinstance(content, str):
        content = content if content.startswith(label) else f"{label}\n{content}"
    elif (block := {"type": "text", "text": label}) not in content[:1]:
        content = [block, *content]
    dated = first.model_copy(update={"content": content})
    return [replace(groups[0], messages=[dated, *groups[0].messages[1:]]), *groups[1:]]


def _date_label(message: BaseMessage) -> str | None:
    at = first_said(message)
    return f"[Earlier conversation, {at:%A %Y-%m-%d}]" if at and starts_turn(message) else None
