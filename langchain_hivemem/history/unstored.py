"""A chat history with no session id: kept in memory, and only as far as the window reaches."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from langchain_core.messages import BaseMessage

from langchain_hivemem.history.budget import BudgetError
from langchain_hivemem.history.conversation import Conversation
from langchain_hivemem.history.cuts import Cut
from langchain_hivemem.history.fitting import fit
from langchain_hivemem.history.options import WindowOptions
from langchain_hivemem.messages.images import without_images
from langchain_hivemem.messages.turns import Converted


@dataclass(frozen=True)
class _Held:
    messages: tuple[BaseMessage, ...] = ()
    times: tuple[int, ...] = ()
    leading: int | None = None
    """Set once messages are let go: a system message that is then first was not always first."""
    cut: Cut = field(default_factory=Cut)

    def conversation(self, since: int | None) -> Conversation:
        messages = Converted(self.messages)
        if self.leading is None:
            conversation = Conversation.whole(messages)
        else:
            conversation = Conversation(messages, self.leading, self.leading, is_cut=True)
        if since is None:
            return conversation
        recent = (position for position, time in enumerate(self.times) if time >= since)
        return conversation.from_turn_of(next(recent, len(self.times)))

    def within_window(self, options: WindowOptions, since: int | None) -> "_Held":
        conversation = self.conversation(since)
        if options.capacity or options.max_tokens:
            kept = sorted(fit(conversation, options).positions)
        else:  # Fitting a window with no limit would read every message on every addition.
            kept = [*range(conversation.leading), *range(conversation.start, len(self.messages))]
        if len(kept) == len(self.messages):
            return self
        messages = tuple(self.messages[position] for position in kept)
        return _Held(messages, tuple(self.times[at] for at in kept), conversation.leading)


class UnstoredSession:
    def __init__(self, options: WindowOptions) -> None:
        self._options = options
        self._held = _Held()
        self._lock = threading.Lock()

    def add(self, messages: Sequence[BaseMessage], now: int, since: int | None) -> None:
        with self._lock:
            held = self._held
            times = held.times + (now,) * len(messages)
            held = replace(held, messages=(*held.messages, *messages), times=times)
            # A summary refers to its messages by position, so with one they all stay.
            if not self._options.is_steady:
                with suppress(BudgetError):  # Reading reports it. Adding must not lose the message.
                    held = held.within_window(self._options, since)
            self._held = held

    def window(self, since: int | None) -> list[BaseMessage]:
        with self._lock:
            held = self._held
            window = fit(held.conversation(since), self._options, cut=held.cut)
            self._held = replace(held, cut=window.cut)
        return window.messages

    def transcript(self) -> list[BaseMessage]:
        return list(self._held.messages)

    def prune_images(self) -> None:
        with self._lock:
            pruned = tuple(map(without_images, self._held.messages))
            self._held = replace(self._held, messages=pruned)

    def clear(self) -> None:
        with self._lock:
            self._held = _Held()

    def close(self) -> None:
        """There is nothing to release."""
