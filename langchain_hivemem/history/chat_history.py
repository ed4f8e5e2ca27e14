"""A chat history with no session id: kept in memory, and only as far as the window reaches.

`HiveChatMessageHistory`.

langchain-core 2.0 is to remove its base class, so no other module imports this one.
"""

import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from types import EllipsisType
from typing import Any
from uuid import UUID

from langchain_core.chat_history import BaseChatMessageHistory
from langchain_core.messages import BaseMessage, MessageLikeRepresentation

from langchain_hivemem.core.arguments import identifier, lifetime, optional, whole_number
from langchain_hivemem.core.clock import Clock
from langchain_hivemem.core.part import Part
from langchain_hivemem.database import Location
from langchain_hivemem.database.database import MEMORY
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.history.conversation import Conversation
from langchain_hivemem.history.cuts import Cut
from langchain_hivemem.history.options import BudgetError, WindowOptions
from langchain_hivemem.history.sessions import StoredSession
from langchain_hivemem.history.trimming import trim_conversation
from langchain_hivemem.history.window import MessageWindow
from langchain_hivemem.messages.images import without_images
from langchain_hivemem.messages.turns import LazyMessages, as_messages


@dataclass(frozen=True)
class _Held:
    messages: tuple[BaseMessage, ...] = ()
    times: tuple[int, ...] = ()
    leading: int | None = None
    """Set once messages are let go: a system message that is then first was not always first."""
    cut: Cut = field(default_factory=Cut)

    def conversation(self, since: int | None) -> Conversation:
        messages = LazyMessages(self.messages)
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
            kept = sorted(trim_conversation(conversation, options).positions)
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
            window = trim_conversation(held.conversation(since), self._options, cut=held.cut)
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


DEFAULT_CAPACITY = 5


class HiveChatMessageHistory(BaseChatMessageHistory, Part):
    """A chat history whose `messages` are a window that providers accept.

    Args:
        session_id: With one, every message is stored, and only `messages` is trimmed. With none,
            the history lives in this object and lets go of what falls out of the window.
        location: A folder, a `postgresql://` URL or ":memory:". Default: the `location` setting.
        capacity: The most messages in the window, or None for no limit. It is 5 unless
            `max_tokens`, `lookback_days` or `window` is given.
        preserve: Messages that begin every window. They are not stored.
        keep_images: False stores a placeholder for every image.
        max_tokens: The most tokens in the window.
        lookback_days: Show only the turns of today and of this many days before it.
        window: A `MessageWindow`, for the options that only it has.
        user_id: Whose session it is. Default: the run's user. No other user can open it.
        retention: Delete the session once nothing has been added to it for this long.
        clock: A function that returns the time as an aware datetime.

    Example:
        history = HiveChatMessageHistory("ann", max_tokens=4000)
        history.add_user_message("Hello")
        history.add_message(model.invoke(history.messages))
    """

    def __init__(
        self,
        session_id: str | int | UUID | None = None,
        location: Location | None = None,
        *,
        capacity: int | EllipsisType | None = ...,
        preserve: Sequence[MessageLikeRepresentation] = (),
        keep_images: bool = True,
        max_tokens: int | None = None,
        lookback_days: int | None = None,
        window: MessageWindow | None = None,
        user_id: str | int | UUID | None = None,
        retention: timedelta | None = None,
        clock: Callable[[], datetime] | None = None,
    ) -> None:
        if capacity is ...:
            has_limit = any(limit is not None for limit in (max_tokens, lookback_days, window))
            capacity = None if has_limit else DEFAULT_CAPACITY
        own = MessageWindow(
            capacity=capacity,
            max_tokens=max_tokens,
            preserve=preserve,
            keep_images=keep_images,
            start_on=None,
        )
        options = own._options if window is None else _merged(window, own._options)
        self._clock = Clock(clock)
        options = replace(options, clock=self._clock)
        self._keep_images = options.keep_images
        self._days = None if lookback_days is None else whole_number(lookback_days, "lookback_days")
        self._session: StoredSession | UnstoredSession
        user, kept_for = (
            optional(identifier, user_id, "user_id"),
            optional(lifetime, retention, "retention"),
        )
        if session_id is not None:
            self._session = StoredSession(
                identifier(session_id, "session_id"),
                self._open_storage(location, self._clock),
                options,
                user_id=user,
                retention=kept_for,
            )
        else:
            self._session = UnstoredSession(options)
            if location not in (None, MEMORY) or user or kept_for:
                warnings.warn(
                    "a history with no session_id stores nothing, so its location, user_id and "
                    "retention are unused; give it a session_id",
                    stacklevel=2,
                )

    @property
    def messages(self) -> list[BaseMessage]:  # type: ignore[override]
        """The preserved messages, then the window."""
        return self._session.window(self._since())

    def add_messages(self, messages: Sequence[MessageLikeRepresentation]) -> None:
        """Add messages: all of them or, after an error, none.

        Example:
            history.add_messages([HumanMessage("Hello"), AIMessage("Hello, Ann.")])
        """
        added = as_messages(messages)
        if not self._keep_images:
            added = [without_images(message) for message in added]
        if added:
            self._session.add(added, self._clock.now(), self._since())

    def update(self, messages: Sequence[MessageLikeRepresentation]) -> None:
        """The same as `add_messages`."""
        self.add_messages(messages)

    def transcript(self) -> list[BaseMessage]:
        """Return all that is stored, oldest first and untrimmed."""
        return self._session.transcript()

    def prune_images(self) -> None:
        """Replace the stored images with placeholders, for good."""
        self._session.prune_images()

    def clear(self) -> None:
        """Delete what is stored. The preserved messages stay."""
        self._session.clear()

    def close(self) -> None:
        """Close the location. The stored messages stay."""
        if isinstance(self._session, StoredSession):
            super().close()

    def _since(self) -> int | None:
        return None if self._days is None else self._clock.period_start(self._days)


def _merged(window: object, own: WindowOptions) -> WindowOptions:
    """Return a window's options, with those that the history was given itself."""
    if not isinstance(window, MessageWindow):
        raise ArgumentError(f"window must be a MessageWindow, not a {type(window).__name__}")
    options = window._options
    given: dict[str, Any] = {
        name: value
        for name in ("capacity", "max_tokens", "preserve")
        if (value := getattr(own, name))
    }
    if twice := [name for name in given if getattr(options, name)]:
        raise ArgumentError(f"{twice[0]} is given to both the history and its window; give it once")
    return replace(options, keep_images=options.keep_images and own.keep_images, **given)
