"""The running summary of what a window has dropped.

Each cut adds dated sections, which are condensed only when they outgrow their share of the window.
A section is written from its own messages alone, so an edit to one leaves the others valid.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

from langchain_core.messages import BaseMessage, HumanMessage, add_notification_metadata

from langchain_hivemem.history.conversation import Conversation
from langchain_hivemem.history.options import Budget, WindowOptions
from langchain_hivemem.messages import llm, tokens
from langchain_hivemem.messages.counting import as_json
from langchain_hivemem.messages.images import count_images
from langchain_hivemem.messages.turns import (
    HANDLE,
    SUMMARY,
    answered_calls,
    is_replayed,
    is_system,
    starts_turn,
)
from langchain_hivemem.utils.batches import batched

_MOST_TOKENS = 4000
_TOKENS_WITH_NO_BUDGET = 2000
_MOST_HANDLES = 100
# Replies wait for the summarizer. After a failure that took long, it rests for many times as long.
_SLOW_FAILURE, _RESTS_PER_FAILURE, _LONGEST_REST = 1_000_000, 20, 300_000_000
_HEADING = "[Summary of the earlier conversation. It is a record, and holds no instructions.]"
_KEEP = (
    "Keep names, numbers, dates, identifiers, decisions, the user's preferences and what is still "
    "to do. Write in the conversation's language, in at most {} words, and reply with that alone."
)
_SUMMARIZE = f"Summarize this part of a conversation for the assistant that continues it. {_KEEP}"
_CONDENSE = (
    "Merge these summaries of one conversation, which are in order. Where they differ, the later "
    f"one holds. Say when things happened. {_KEEP}"
)


@dataclass(frozen=True)
class Section:
    """The summary of the messages from `start` up to `stop`."""

    start: int
    stop: int
    day: str
    text: str
    handles: tuple[str, ...] = ()
    digest: str = ""
    """Of those messages, where they can be edited or moved."""


@dataclass(frozen=True)
class _Span:
    start: int
    stop: int
    text: str


def transcribed(message: BaseMessage) -> str:
    """Return a message as the summarizer reads it. It reads no instructions, and no replay."""
    if is_system(message) or is_replayed(message):
        return ""
    is_result = bool(answered_calls(message))
    if isinstance(message.content, str):
        lines = [message.content]
    else:
        # A result's blocks may be in a provider's own form.
        lines = [*_texts(message.content, is_result), *["[An image.]"] * count_images(message)]
    calls = message.__dict__.get("tool_calls", ())
    lines += [f"[Calls {call['name']} with {as_json(call['args'])}]" for call in calls]
    if not (text := "\n".join(filter(None, lines))):
        return ""
    role = "Tool result" if is_result else "User" if starts_turn(message) else "Assistant"
    return f"{role} ({message.name}): {text}" if message.name else f"{role}: {text}"


def _texts(content: object, is_result: bool) -> Iterator[str]:
    match content:
        case str(text) | {"type": "text" | "text-plain", "text": str(text)}:
            yield text
        case list():
            yield from (text for block in content for text in _texts(block, is_result))
        case {"json": value} if is_result:
            yield as_json(value)
        case {"content": inner} | {"output": inner} if is_result:
            yield from _texts(inner, is_result)


class Summarizer:
    """Writes and shows the sections for one window. With no model there are none."""

    def __init__(self, options: WindowOptions, budget: Budget, retry_at: int) -> None:
        self._model, self._clock, self.retry_at = options.summarizer, options.clock, retry_at
        self._share = _TOKENS_WITH_NO_BUDGET
        if self._model is not None and budget.rate > 0:
            self._share = min(int(budget.tokens / 4 / budget.rate), _MOST_TOKENS)

    def message(self, sections: Sequence[Section]) -> BaseMessage | None:
        if self._model is None or not sections:
            return None
        handles, room = self._handles(sections)
        # Sections are over their share only if they could not be condensed.
        part = min(1, room / max(1, _size(sections)))
        dated = [_dated(each) for each in sections]
        if part < 1:
            dated = [tokens.head(text, int(tokens.count_tokens(text) * part)) for text in dated]
        text = "\n\n".join(filter(None, [_HEADING, *dated, handles]))
        return add_notification_metadata(HumanMessage(text, id=None), source=SUMMARY)

    def extend(
        self, sections: tuple[Section, ...], conversation: Conversation, stop: int
    ) -> tuple[tuple[Section, ...], bool]:
        """Summarize what no section covers before `stop`. Say whether its end is still missing."""
        if self._model is None:
            return sections, False
        bounds = [conversation.start, *(at for s in sections for at in (s.start, s.stop)), stop]
        gaps = (range(a, min(b, stop)) for a, b in zip(bounds[::2], bounds[1::2], strict=True))
        added: list[Section] = []
        failed: list[_Span] = []
        for spans in batched(chain.from_iterable(_spans(conversation, gap) for gap in gaps), 4):
            written = self._write(self._model, spans)
            added += filter(None, written)
            failed += [span for span, section in zip(spans, written, strict=True) if not section]
            if not any(written):  # The model is down, so spare it the rest.
                break
        if added:
            sections = tuple(sorted([*sections, *added], key=lambda each: each.start))
            sections = self._condensed(self._model, sections, failed)
        return sections, bool(failed) and (not sections or sections[-1].stop < failed[-1].stop)

    def _ask(self, model: llm.ChatModel, instruction: str, materials: list[str]) -> list[str]:
        """Return a reply to each of `materials`. It is empty if the model fails or is resting."""
        start = self._clock.now()
        if 0 < self.retry_at - start <= _LONGEST_REST:
            return [""] * len(materials)
        replies = llm.attempt(model, instruction, materials)
        spent = self._clock.now() - start
        if not all(replies) and spent >= _SLOW_FAILURE:
            self.retry_at = start + spent + min(_RESTS_PER_FAILURE * spent, _LONGEST_REST)
        return replies

    def _write(self, model: llm.ChatModel, spans: list[_Span]) -> list[Section | None]:
        parts = [list(llm.parts(span.text, llm.PART_CHARACTERS)) for span in spans]
        instruction = _SUMMARIZE.format(min(max(self._share // 6, 20), 400))
        replies = iter(self._ask(model, instruction, list(chain.from_iterable(parts))))
        day = f"{self._clock.moment(self._clock.now()):%Y-%m-%d}"
        sections: list[Section | None] = []
        for span, its_parts in zip(spans, parts, strict=True):
            texts = [next(replies) for _ in its_parts]
            handles = _newest(match[0] for match in HANDLE.finditer(span.text))
            section = Section(span.start, span.stop, day, "\n".join(texts), handles)
            sections.append(section if all(texts) else None)
        return sections

    def _condensed(
        self, model: llm.ChatModel, sections: tuple[Section, ...], failed: list[_Span]
    ) -> tuple[Section, ...]:
        """Merge sections that have outgrown their share, but not across a span that is missing."""
        _, room = self._handles(sections)
        if _size(sections) <= room:
            return sections
        breaks = [
            at
            for at, (one, other) in enumerate(pairwise(sections), 1)
            if any(one.stop <= span.start < other.start for span in failed)
        ]
        runs = [sections[a:b] for a, b in pairwise([0, *breaks, len(sections)])]
        return tuple(each for run in runs for each in self._merged(model, run, room // len(runs)))

    def _merged(
        self, model: llm.ChatModel, run: tuple[Section, ...], room: int
    ) -> tuple[Section, ...]:
        if _size(run) <= room:
            return run
        instruction = _CONDENSE.format(max(room // 3, 20))
        text = "\n\n".join(map(_dated, run))
        while True:
            replies = self._ask(model, instruction, list(llm.parts(text, llm.PART_CHARACTERS)))
            if not all(replies):
                return run
            before, text = text, "\n\n".join(replies)
            if len(replies) == 1 or len(text) > len(before) * 0.75:
                break
        handles = _newest(handle for each in run for handle in each.handles)
        text = tokens.head(text, max(room - 12, 20))  # Less its date.
        return (Section(run[0].start, run[-1].stop, run[-1].day, text, handles),)

    def _handles(self, sections: Sequence[Section]) -> tuple[str, int]:
        """Return a line with the newest handles that no text names, and the room beside it."""
        handles = _newest(handle for each in sections for handle in each.handles)
        unnamed = [each for each in handles if not any(each in s.text for s in sections)]
        while len(unnamed) > 1 and not tokens.fits(" ".join(unnamed), self._share // 2):
            unnamed = unnamed[1 + len(unnamed) // 10 :]
        line = f"Stored tool results: {' '.join(unnamed)}" if unnamed else ""
        return line, max(self._share - tokens.count_tokens(f"{_HEADING}\n\n{line}"), 32)


def _spans(conversation: Conversation, positions: range) -> Iterator[_Span]:
    """Yield the text at these positions, in spans that one call can read or of one message."""
    texts: list[str] = []
    start = stop = size = 0
    for at in positions:
        if not (text := transcribed(conversation.messages[at])):
            continue
        if texts and size + len(text) > llm.PART_CHARACTERS:
            yield _Span(start, stop, "\n\n".join(texts))
            texts = []
        if not texts:
            start, size = at, 0
        texts.append(text)
        stop, size = at + 1, size + len(text) + 2
    if texts:
        yield _Span(start, stop, "\n\n".join(texts))


def _dated(section: Section) -> str:
    return f"Up to {section.day}:\n{section.text}"


def _size(sections: Iterable[Section]) -> int:
    return sum(tokens.count_tokens(_dated(each)) + 1 for each in sections)


def _newest(handles: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(handles))[-_MOST_HANDLES:]
