"""`HiveSaver`."""

import builtins
import logging
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.serde.base import SerializerProtocol

from langchain_hivemem.checkpoints import importing, reading, user_data, writing
from langchain_hivemem.checkpoints.asynchronous import ThreadedSaver
from langchain_hivemem.checkpoints.conversation import ThreadConversation
from langchain_hivemem.checkpoints.listing import ThreadSummary
from langchain_hivemem.checkpoints.runs import (
    OwnerCheck,
    Run,
    SaverOptions,
    checkpoint_id_in,
    text_version,
)
from langchain_hivemem.checkpoints.search import indexing
from langchain_hivemem.checkpoints.search.conversations import Conversations
from langchain_hivemem.checkpoints.search.methods import SearchMethods
from langchain_hivemem.checkpoints.storage import copying, deletion, pruning, queries, transcripts
from langchain_hivemem.checkpoints.storage.blocks import Cache
from langchain_hivemem.checkpoints.storage.codec import Codec
from langchain_hivemem.checkpoints.storage.queries import ThreadFilter
from langchain_hivemem.checkpoints.storage.thread import Storage, StoredCheckpoint, Thread
from langchain_hivemem.core.arguments import identifier, lifetime, optional, whole_number
from langchain_hivemem.core.clock import Clock, Since, SweepTimer
from langchain_hivemem.core.display import Listing
from langchain_hivemem.core.scope import is_temporary, thread_of, user_filter
from langchain_hivemem.database import Closeable, Database, Location, erasures
from langchain_hivemem.errors import ArgumentError, StorageError

logger = logging.getLogger(__name__)

_NO_KEY = (
    "HiveSaver has lookback_days but no history_key, so a new thread starts empty; pass "
    'history_key to HiveSaver, or in config["configurable"], to name the threads that it follows'
)


class HiveSaver(SearchMethods, ThreadedSaver, Closeable):
    """A LangGraph checkpointer that stores each message once, and can replay the last days.

    >>> saver = HiveSaver(lookback_days=7, history_key="news-agent")
    >>> agent = create_agent("openai:gpt-4o-mini", checkpointer=saver)

    Args:
        location: A folder, a `postgresql://` URL or `":memory:"`. Default: the setting.
        lookback_days: Show each run the turns of today and of this many days before it, from its
            own thread and, if it is new, from earlier ones. Default: an exact checkpointer.
        history_key: Names the threads that follow on from each other. A run's
            `config["configurable"]["history_key"]` wins over it.
        messages_key: The key of the state that holds the conversation.
        require_user: Refuse a run that has no `user_id`.
        check_owner: With `"always"`, a thread opens only to the user that it began with. With
            `"runs"`, it also opens to a call that is no run and names no user, such as
            `get_state`. Default: `"always"` with lookback or `require_user`, else no check.
        retention: Delete a thread that this saver wrote once it has been idle for this long.
        serde: A LangGraph serializer, such as `EncryptedSerializer`.
        cache_mb: The most memory that the saver keeps between calls.
        clock: Returns the time, as an aware `datetime`. Its zone says where a day begins.
    """

    def __init__(
        self,
        location: Location | None = None,
        *,
        lookback_days: int | None = None,
        history_key: str | None = None,
        messages_key: str = "messages",
        require_user: bool = False,
        check_owner: OwnerCheck | None = None,
        retention: timedelta | None = None,
        serde: SerializerProtocol | None = None,
        cache_mb: int = 64,
        clock: Callable[[], datetime] | None = None,
    ) -> None:
        if serde is not None and not hasattr(serde, "dumps_typed") and not hasattr(serde, "dumps"):
            raise ArgumentError(
                f"serde must be a serializer such as JsonPlusSerializer(), not {serde!r}"
            )
        if check_owner not in (None, "always", "runs"):
            raise ArgumentError(f'check_owner is {check_owner!r}; use "always", "runs" or None')
        super().__init__(serde=serde)
        self._options = SaverOptions(
            optional(whole_number, lookback_days, "lookback_days"),
            optional(identifier, history_key, "history_key"),
            identifier(messages_key, "messages_key"),
            require_user,
            optional(lifetime, retention, "retention"),
            check_owner or ("always" if lookback_days is not None or require_user else None),
        )
        self._clock = Clock(clock)
        # The copies that `with_allowlist` makes share all of these.
        cache = Cache(whole_number(cache_mb, "cache_mb") * 1_000_000)
        self._sweeps = SweepTimer(self._clock)
        self._pending_warnings = {_NO_KEY} if lookback_days is not None else set()
        self._database = Database(location)
        self._last_storage = Storage(self._database, self._clock, cache, Codec(self.serde))
        self._conversations = Conversations(self._storage, self._options)
        self._sweep()

    def close(self) -> None:
        """Let go of the location. Everything is saved already."""
        self._conversations.close()
        self._database.close()

    def threads(
        self,
        *,
        history_key: str | None = None,
        user_id: str | None = None,
        since: Since | None = None,
        limit: int | None = None,
    ) -> builtins.list[ThreadSummary]:
        """List threads, the one that was used last first.

        >>> [thread.thread_id for thread in saver.threads(since="7d")]
        """
        selection = ThreadFilter(
            history_key=optional(identifier, history_key, "history_key"),
            user_id=user_filter(user_id),
            used_since=None if since is None else self._clock.since(since),
            live_at=self._clock.now(),
        )
        limit, moment = optional(whole_number, limit, "limit"), self._clock.moment
        with self._database.read() as tx:
            rows = queries.threads(tx, selection, started=True, limit=limit)
        return Listing(
            ThreadSummary(
                *(row.thread_id, row.history_key, row.user_id),
                *(moment(row.created_at), moment(row.updated_at)),
            )
            for row in rows
        )

    def messages(self, thread_id: str) -> builtins.list[BaseMessage]:
        """Return the messages that began in a thread, also if aged out or summarized since."""
        with self._storage.existing(identifier(thread_id, "thread_id")) as thread:
            if thread is None or (saved := thread.checkpoint("")) is None:
                return []
            conversation = ThreadConversation(
                thread, saved, self._options.messages_key, self._clock
            )
            return [entry.message for entry in conversation.own()]

    def import_from(self, saver: BaseCheckpointSaver[Any]) -> int:
        """Copy every thread of another checkpointer, and return how many were new.

        >>> HiveSaver().import_from(SqliteSaver(sqlite3.connect("old.db")))
        """
        source = saver._storage if isinstance(saver, HiveSaver) else None
        return importing.import_from(saver, source, self._storage, self._options, self.serde)

    def expire(self, older_than: timedelta) -> int:
        """Delete the threads that have been idle for `older_than`, and return how many."""
        return self._delete(deletion.idle_for(older_than, self._clock))

    def delete_history(self, history_key: str) -> int:
        """Delete every thread of a history key, and return how many."""
        key = identifier(history_key, "history_key")
        return self._delete(ThreadFilter(history_key=key), rewrite=True)

    def delete_user(self, user_id: str) -> int:
        """Delete every thread of a user, leaving no trace in the files, and return how many."""
        user_id = identifier(user_id, "user_id")
        delete = partial(user_data.delete, self._database, user_id)
        try:
            return erasures.erase(self._database, user_id, [delete])[0]
        finally:  # Vectors go even if the rewrite of the file is still owed.
            self._conversations.tidy(erase=True)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        run = Run.of(config, self._options)
        found = reading.get(self._storage, run)
        is_new_thread = found is None and not run.namespace and not run.checkpoint_id
        if is_new_thread and run.history_key is None and self._pending_warnings:
            self._pending_warnings.clear()
            warnings.warn(_NO_KEY, stacklevel=2)
        return found

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        return reading.find(
            self._storage,
            self._options,
            config,
            metadata=filter or {},
            before=checkpoint_id_in(before),
            limit=optional(whole_number, limit, "limit"),
        )

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        run = Run.of(config, self._options)
        metadata = get_checkpoint_metadata(config, metadata)
        try:
            writing.put(self._storage, run, checkpoint, metadata, new_versions)
        except erasures.UserErased:
            logger.warning("The user of a run was erased after it began, so it is not saved")
        self._sweep()
        return run.config(checkpoint["id"])

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        if writes:
            run = Run.of(config, self._options)
            with suppress(erasures.UserErased):
                writing.put_writes(self._storage, run, writes, task_id, task_path)

    def delete_thread(self, thread_id: str) -> None:
        self._delete(ThreadFilter(thread_id=identifier(thread_id, "thread_id")))

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        unwanted = set(_identifiers(run_ids, "run_ids"))
        with self._database.read() as tx:
            thread_ids = queries.threads_of_runs(tx, unwanted)
        self._keep(thread_ids, lambda all_: [s for s in all_ if s.run_id not in unwanted])

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        source, target = _identifiers([source_thread_id, target_thread_id], "thread_id")
        copying.copy(self._storage, source, target)

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        listed = _identifiers(thread_ids, "thread_ids")
        if strategy == "keep_latest":
            self._keep(listed, pruning.latest_of_each_namespace)
        elif strategy in ("delete", "delete_all"):  # LangGraph Server says "delete_all".
            self._delete(*(ThreadFilter(thread_id=thread_id) for thread_id in listed))
        else:
            raise ArgumentError(f'strategy is {strategy!r}; use "keep_latest" or "delete"')

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return reading.delta_histories(self._storage, Run.of(config, self._options), channels)

    def get_transcript(self, *, config: RunnableConfig, ref: Any) -> Any:
        run = Run.of(config, self._options)
        with self._storage.existing(run.thread_id) as thread:
            if thread:
                run.check(thread)
            return transcripts.entries_of(thread, run.namespace, ref)

    def get_next_version(self, current: Any, channel: None = None) -> Any:
        # A counter is enough. Savers that file values by version need a random part, or forks
        # collide; here a checkpoint takes an unchanged value only from its own parent.
        if isinstance(
            current, str
        ):  # The thread began with a replay, in a server or another saver.
            return text_version(int(current.partition(".")[0]) + 1)
        return (current or 0) + 1

    @property
    def _storage(self) -> Storage:
        # LangGraph swaps `serde` on copies of a saver, for its allowlist.
        if self._last_storage.codec.given is not self.serde:
            self._last_storage = replace(self._last_storage, codec=Codec(self.serde))
        return self._last_storage

    def _is_temporary_run(self, config: RunnableConfig | None) -> bool:
        """The notes' middleware, which cannot import this module, asks for it by this name."""
        if is_temporary(config) or (thread_id := thread_of(config)) is None:
            return is_temporary(config)
        with self._storage.existing(thread_id) as thread:
            return bool(thread and thread.row.is_temporary)

    def _delete(self, *selections: ThreadFilter, rewrite: bool = False) -> int:
        deleted = deletion.delete(self._database, self._clock.now(), *selections, rewrite=rewrite)
        self._conversations.tidy(erase=rewrite)
        return deleted

    def _keep(self, thread_ids: Collection[str], choose: pruning.Choice) -> None:
        def past_of(thread: Thread, saved: StoredCheckpoint) -> builtins.list[int]:
            key = self._options.messages_key
            return ThreadConversation(thread, saved, key, self._clock).past()

        for thread_id in thread_ids:
            pruning.keep(self._storage, thread_id, choose, past_of, indexing.prune)
        self._database.scrub()
        self._conversations.tidy()

    def _sweep(self) -> None:
        with suppress(StorageError):  # The caller's write is saved, and a later sweep tries again.
            if self._sweeps.due() and deletion.sweep(self._database, self._clock.now()):
                self._conversations.tidy()


def storage_of(saver: HiveSaver) -> Storage:
    """Return a saver's database, clock, cache and codec, for the rest of the package."""
    return saver._storage


def options_of(saver: HiveSaver) -> SaverOptions:
    return saver._options


def encrypts(saver: HiveSaver) -> bool:
    return saver._storage.codec.encrypts


def is_temporary_run(saver: HiveSaver, config: RunnableConfig | None) -> bool:
    """Say whether a run is temporary, by its own config or by how its thread began."""
    return saver._is_temporary_run(config)


def _identifiers(values: Sequence[str], name: str) -> list[str]:
    if isinstance(values, str):
        raise ArgumentError(f"{name} must be a list, such as [{values!r}]")
    return [identifier(value, name) for value in values]
