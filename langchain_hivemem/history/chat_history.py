"""`HiveChatMessageHistory`, and the in-memory session that it uses without a session id.

langchain-core 2.0 will remove `BaseChatMessageHistory`, so this module is imported only on use.
"""

import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from types import EllipsisType
from typing import Any, Self
from uuid import UUID

from langchain_core.chat_history import BaseChatMessageHistory
from langchain_core.messages import BaseMessage, MessageLikeRepresentation

from langchain_hivemem.core.arguments import identifier, lifetime, optional, whole_number
from langchain_hivemem.core.clock import Clock
from langchain_hivemem.core.part import Part
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.database import Location
from langchain_hivemem.database.database import MEMORY
from langchain_hivemem.database.users import Owner
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.history.conversation import Conversation
from langchain_hivemem.history.cuts import Cut
from langchain_hivemem.history.options import BudgetError, WindowOptions
from langchain_hivemem.history.sessions import ChainRun, SessionRules, StoredSession
from langchain_hivemem.history.trimming import trim_conversation
from langchain_hivemem.history.window import MessageWindow
from langchain_hivemem.messages.images import without_images
from langchain_hivemem.messages.turns import LazyMessages, as_messages
from langchain_hivemem.utils.concurrency import run_in_thread

DEFAULT_CAPACITY = 5


class HiveChatMessageHistory(BaseChatMessageHistory, Part):
    """A chat history whose `messages` are a window that providers accept.

    Args:
        session_id: If it is given, every message is stored, and only `messages` is trimmed.
            Otherwise the history is kept in memory, and messages outside the window are discarded.
        location: A folder, a `postgresql://` URL or ":memory:". Default: the `location` setting.
        capacity: The maximum number of messages in the window, or None for no limit. It is 5
            unless `max_tokens`, `lookback_days` or `window` is given.
        preserve: Messages that begin every window. They are not stored.
        keep_images: If False, a placeholder is stored instead of each image.
        max_tokens: The token budget of the window.
        lookback_days: Show only the turns of today and of this many days before it.
        window: A `MessageWindow` that provides further options, such as a summarizer.
        user_id: The session's owner. Default: the run's user. No other user can open it.
        tenant_id: The tenant of the session and its user. Default: the run's tenant.
        retention: Delete the session once nothing has been added to it for this long.
        encryption_key: 32 bytes or their base64 text, for an encrypted location. Default: the
            setting.
        clock: A function that returns the time as an aware datetime.

    Example:
        history = HiveChatMessageHistory("ann", max_tokens=4000)
        history.add_user_message("Hello")
        history.add_message(model.invoke(history.messages))
    """

    def __init__(
        self,
        session_id: str | int | UUID | None = None,
        location: Location | Storage | None = None,
        *,
        capacity: int | EllipsisType | None = ...,
        preserve: Sequence[MessageLikeRepresentation] = (),
        keep_images: bool = True,
        max_tokens: int | None = None,
        lookback_days: int | None = None,
        window: MessageWindow | None = None,
        user_id: str | int | UUID | None = None,
        tenant_id: str | int | UUID | None = None,
        retention: timedelta | None = None,
        encryption_key: bytes | str | None = None,
        clock: Callable[[], datetime] | None = None,
    ) -> None:
        if capacity is ...:
            has_limit = any(limit is not None for limit in (max_tokens, lookback_days, window))
            capacity = None if has_limit else DEFAULT_CAPACITY
        options = MessageWindow(
            capacity=capacity,
            max_tokens=max_tokens,
            preserve=preserve,
            keep_images=keep_images,
            start_on=None,
        )._options
        if window is not None:
            options = _merge_options(window, options)
        self._clock = location.clock if isinstance(location, Storage) else Clock(clock)
        options = replace(options, clock=self._clock)
        self._keep_images = options.keep_images
        self._lookback_days = optional(whole_number, lookback_days, "lookback_days")
        owner = Owner(
            optional(identifier, user_id, "user_id"), optional(identifier, tenant_id, "tenant_id")
        )
        kept_for = optional(lifetime, retention, "retention")
        self._session: StoredSession | _InMemorySession
        if session_id is not None:
            storage = self._open_storage(location, self._clock, encryption_key)
            storage.database.use_key(None)
            self._session = StoredSession(
                identifier(session_id, "session_id"),
                storage,
                options,
                owner=owner,
                retention=kept_for,
            )
        else:
            self._session = _InMemorySession(options)
            if location not in (None, MEMORY) or owner != Owner() or kept_for:
                warnings.warn(
                    "a history with no session_id stores nothing, so its location, user_id and "
                    "retention are unused; give it a session_id",
                    stacklevel=2,
                )

    @property
    def messages(self) -> list[BaseMessage]:  # type: ignore[override]
        """The preserved messages, followed by the newest messages that fit the window."""
        return self._session.window(self._lookback_start())

    def add_messages(self, messages: Sequence[MessageLikeRepresentation]) -> None:
        """Add messages. If one of them cannot be stored, none is added.

        Example:
            history.add_messages([HumanMessage("Hello"), AIMessage("Hello, Ann.")])
        """
        added = as_messages(messages)
        if not self._keep_images:
            added = [without_images(message) for message in added]
        if added:
            self._session.add(added, self._clock.now(), self._lookback_start())

    def update(self, messages: Sequence[MessageLikeRepresentation]) -> None:
        """Add messages, as `add_messages` does."""
        self.add_messages(messages)

    def transcript(self) -> list[BaseMessage]:
        """Return every stored message, oldest first and untrimmed."""
        return self._session.transcript()

    def prune_images(self) -> None:
        """Permanently replace the stored images with placeholders."""
        self._session.prune_images()

    def clear(self) -> None:
        """Delete the stored messages. The window still begins with the preserved ones."""
        self._session.clear()

    async def aget_messages(self) -> list[BaseMessage]:
        """Read `messages` in a thread."""
        return await run_in_thread(lambda: self.messages)

    async def aadd_messages(self, messages: Sequence[MessageLikeRepresentation]) -> None:
        """Run `add_messages` in a thread."""
        await run_in_thread(self.add_messages, messages)

    async def aclear(self) -> None:
        """Run `clear` in a thread."""
        await run_in_thread(self.clear)

    def close(self) -> None:
        """Close the location. The stored messages are kept."""
        if isinstance(self._session, StoredSession):
            super().close()

    @property
    def _session_id(self) -> str | None:
        return self._session.session_id if isinstance(self._session, StoredSession) else None

    @property
    def _chain_run(self) -> ChainRun | None:
        return self._session.chain_run if isinstance(self._session, StoredSession) else None

    def _join_hive(self, rules: SessionRules, retention: int | None) -> Self:
        if isinstance(self._session, StoredSession):
            self._session.rules, self._session.retention = rules, retention
        return self

    def _lookback_start(self) -> int | None:
        days = self._lookback_days
        return None if days is None else self._clock.period_start(days)


def _merge_options(window: object, history_options: WindowOptions) -> WindowOptions:
    """Combine a window's options with those that were passed to the history directly."""
    if not isinstance(window, MessageWindow):
        raise ArgumentError(f"window must be a MessageWindow, not a {type(window).__name__}")
    options = window._options
    overrides: dict[str, Any] = {
        name: value
        for name in ("capacity", "max_tokens", "preserve")
        if (value := getattr(history_options, name))
    }
    if conflicts := [name for name in overrides if getattr(options, name)]:
        raise ArgumentError(
            f"{conflicts[0]} is given to both the history and its window; give it once"
        )
    keep_images = options.keep_images and history_options.keep_images
    return replace(options, keep_images=keep_images, **overrides)


@dataclass(frozen=True)
class _SessionState:
    """The contents of an `_InMemorySession`."""

    messages: tuple[BaseMessage, ...] = ()
    added_at: tuple[int, ...] = ()
    """When each message was added."""
    leading_system_count: int | None = None
    """None until a message is discarded. Discarding can move a later system message to the front,
    and that one must not count as leading."""
    cut: Cut = field(default_factory=Cut)

    def conversation(self, since: int | None) -> Conversation:
        """Return the messages, without the turns that ended before `since`."""
        messages, count = LazyMessages(self.messages), self.leading_system_count
        if count is None:
            conversation = Conversation.from_messages(messages)
        else:
            conversation = Conversation(messages, count, start=count, has_dropped_messages=True)
        if since is None:
            return conversation
        recent = (position for position, time in enumerate(self.added_at) if time >= since)
        return conversation.from_turn_of(next(recent, len(self.messages)))

    def trimmed(self, options: WindowOptions, since: int | None) -> "_SessionState":
        """Return the state without the messages that are outside the window."""
        conversation = self.conversation(since)
        leading_count = conversation.leading_system_count
        if options.capacity or options.max_tokens:
            kept = sorted(trim_conversation(conversation, options).positions)
        else:  # Trimming with no limit would read every message each time that one is added.
            kept = [*range(leading_count), *range(conversation.start, len(self.messages))]
        if len(kept) == len(self.messages):
            return self
        return _SessionState(
            messages=tuple(self.messages[position] for position in kept),
            added_at=tuple(self.added_at[position] for position in kept),
            leading_system_count=leading_count,
        )


class _InMemorySession:
    """The messages of a history with no session id. It has the methods of `StoredSession`."""

    def __init__(self, options: WindowOptions) -> None:
        self._options = options
        self._state = _SessionState()
        self._lock = threading.Lock()

    def add(self, messages: Sequence[BaseMessage], now: int, since: int | None) -> None:
        with self._lock:
            state = replace(
                self._state,
                messages=(*self._state.messages, *messages),
                added_at=self._state.added_at + (now,) * len(messages),
            )
            # A summary refers to its messages by position, so they cannot be discarded.
            if not self._options.uses_cuts:
                # Adding must not lose a message that is over the budget. Reading raises the error.
                with suppress(BudgetError):
                    state = state.trimmed(self._options, since)
            self._state = state

    def window(self, since: int | None) -> list[BaseMessage]:
        with self._lock:
            state = self._state
            window = trim_conversation(state.conversation(since), self._options, cut=state.cut)
            self._state = replace(state, cut=window.cut)
        return window.messages

    def transcript(self) -> list[BaseMessage]:
        return list(self._state.messages)

    def prune_images(self) -> None:
        with self._lock:
            pruned = tuple(map(without_images, self._state.messages))
            self._state = replace(self._state, messages=pruned)

    def clear(self) -> None:
        with self._lock:
            self._state = _SessionState()
