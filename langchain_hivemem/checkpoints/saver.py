"""`HiveSaver`."""

import builtins
import logging
import warnings
from asyncio import to_thread
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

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

from langchain_hivemem.checkpoints import importing, pruning, reading, writing
from langchain_hivemem.checkpoints.asynchronous import ThreadedSaver
from langchain_hivemem.checkpoints.conversation import ThreadConversation
from langchain_hivemem.checkpoints.dataset import ThreadDataset, ThreadSummary
from langchain_hivemem.checkpoints.runs import (
    OwnerCheck,
    SaverCall,
    SaverOptions,
    checkpoint_id_in,
    text_version,
)
from langchain_hivemem.checkpoints.search import ThreadSource
from langchain_hivemem.checkpoints.storage import copying, deletion, queries, transcripts
from langchain_hivemem.checkpoints.storage.codec import Codec
from langchain_hivemem.checkpoints.storage.thread import (
    DEFAULT_CACHE_MB,
    StoredCheckpoint,
    Thread,
    Threads,
)
from langchain_hivemem.core import lifecycle
from langchain_hivemem.core.arguments import identifier, lifetime, optional, whole_number
from langchain_hivemem.core.clock import Clock, Since
from langchain_hivemem.core.display import Listing
from langchain_hivemem.core.part import Part
from langchain_hivemem.core.scope import Scope, Selection
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.database import Location
from langchain_hivemem.errors import ArgumentError, StorageError
from langchain_hivemem.recall.records import FoundMessage, ThreadFilter
from langchain_hivemem.search.corpus import CONVERSATIONS, warn_of_backlog

if TYPE_CHECKING:
    from langchain_core.tools import BaseTool

    from langchain_hivemem.prompt.pipeline import PromptSource

logger = logging.getLogger(__name__)

_NO_KEY = (
    "HiveSaver has lookback_days but no history_key, so a new thread starts empty; pass "
    'history_key to HiveSaver, or in config["configurable"], to name the threads that it follows'
)


class HiveSaver(ThreadedSaver, Part):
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
        location: Location | Storage | None = None,
        *,
        lookback_days: int | None = None,
        history_key: str | None = None,
        messages_key: str = "messages",
        require_user: bool = False,
        check_owner: OwnerCheck | None = None,
        retention: timedelta | None = None,
        serde: SerializerProtocol | None = None,
        cache_mb: int = DEFAULT_CACHE_MB,
        clock: Callable[[], datetime] | None = None,
    ) -> None:
        if serde is not None and not hasattr(serde, "dumps_typed") and not hasattr(serde, "dumps"):
            raise ArgumentError(
                f"serde must be a serializer such as JsonPlusSerializer(), not {serde!r}"
            )
        if check_owner not in (None, "always", "runs"):
            raise ArgumentError(f'check_owner is {check_owner!r}; use "always", "runs" or None')
        super().__init__(serde=serde)
        options = SaverOptions(
            lookback_days=optional(whole_number, lookback_days, "lookback_days"),
            history_key=optional(identifier, history_key, "history_key"),
            messages_key=identifier(messages_key, "messages_key"),
            require_user=require_user,
            retention=optional(lifetime, retention, "retention"),
            check_owner=check_owner
            or ("always" if lookback_days is not None or require_user else None),
        )
        whole_number(cache_mb, "cache_mb")
        storage = self._open_storage(location, Clock(clock))
        # The copies that `with_allowlist` makes share all of these.
        self._options = replace(options, project=storage.project)
        self._pending_warnings = {_NO_KEY} if lookback_days is not None else set()
        threads = self._last_threads = Threads.on(storage, self.serde, cache_mb)
        self._source = ThreadSource(storage, threads, self._options)
        self._dataset = ThreadDataset(storage, threads, self._source)
        self._datasets = [self._dataset]
        self._sweep()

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
        selection = Selection(
            Scope.current(),
            history_key=optional(identifier, history_key, "history_key"),
            user_id=optional(identifier, user_id, "user_id"),
            used_since=None if since is None else self._storage.clock.since(since),
            live_at=self._storage.clock.now(),
        )
        limit, moment = optional(whole_number, limit, "limit"), self._storage.clock.moment
        with self._storage.database.read() as tx:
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
        with self._threads.existing(identifier(thread_id, "thread_id")) as thread:
            if thread is None or (saved := thread.checkpoint("")) is None:
                return []
            if not (scope := Scope.current()).is_unrestricted:
                self._options.check_access(scope, thread.row)
            conversation = ThreadConversation(
                thread, saved, self._options.messages_key, self._storage.clock
            )
            return [entry.message for entry in conversation.own()]

    def search(
        self,
        query: str,
        *,
        user_id: str | None = None,
        history_key: str | None = None,
        thread_id: str | None = None,
        since: Since | None = None,
        until: Since | None = None,
        limit: int = 10,
    ) -> builtins.list[FoundMessage]:
        """Find what people and the model said, best first, by words, meaning and date.

        >>> saver.search("which hotel did I book last month?", user_id="ada")[0].message

        None matches any user, key or thread, but inside a run it sees no more than `tools()` do.
        `since` and `until` are each a span back from now, a day or a time. A day is included.
        """
        scope = Scope.current()
        if not scope.is_unrestricted:
            scope = self._source.visible_to(scope).scope
        selection = Selection(
            scope,
            thread_id=optional(identifier, thread_id, "thread_id"),
            history_key=optional(identifier, history_key, "history_key"),
            user_id=optional(identifier, user_id, "user_id"),
        )
        limit = whole_number(limit, "limit")
        results = self._source.search.search(ThreadFilter(selection), query, since, until, limit)
        if not results.is_complete:
            warn_of_backlog("meaning", CONVERSATIONS)
        return Listing(hit.public() for hit in results.hits)

    async def asearch(
        self,
        query: str,
        *,
        user_id: str | None = None,
        history_key: str | None = None,
        thread_id: str | None = None,
        since: Since | None = None,
        until: Since | None = None,
        limit: int = 10,
    ) -> builtins.list[FoundMessage]:
        """As `search`, on another thread."""
        return await to_thread(
            self.search,
            query,
            user_id=user_id,
            history_key=history_key,
            thread_id=thread_id,
            since=since,
            until=until,
            limit=limit,
        )

    def tools(self) -> "builtins.list[BaseTool]":
        """Return `search_conversations` and `read_conversation`.

        >>> create_agent("openai:gpt-4o-mini", saver.tools(), checkpointer=saver)

        They see the run's own thread, and the threads with the same user and history key. With
        neither a user nor a key, they see only its own.
        """
        from langchain_hivemem.recall.tools import conversation_tools

        source = self._source
        return conversation_tools(source.search, lambda: source.visible_to(Scope.current()))

    def assign_thread(
        self, thread_id: str, *, user_id: str | None = None, history_key: str | None = None
    ) -> None:
        """Give a thread the owner or the history key that it lacks.

        >>> saver.assign_thread("from-before", user_id="ada")

        A thread that already has another owner or another key is refused.
        """
        thread_id = identifier(thread_id, "thread_id")
        user_id = optional(identifier, user_id, "user_id")
        history_key = optional(identifier, history_key, "history_key")
        if user_id is None and history_key is None:
            raise ArgumentError("assign_thread needs a user_id, a history_key or both")
        with self._threads.existing(thread_id, write=True) as thread:
            if thread is None or not Scope.current().allows(thread.row):
                raise ArgumentError(f"there is no thread {thread_id!r}; threads() lists them")
            thread.assign(user_id, history_key)

    def import_from(self, saver: BaseCheckpointSaver[Any]) -> int:
        """Copy every thread of another checkpointer, and return how many were new.

        >>> HiveSaver().import_from(SqliteSaver(sqlite3.connect("old.db")))
        """
        source = saver._threads if isinstance(saver, HiveSaver) else None
        return importing.import_from(saver, source, self._threads, self._options, self.serde)

    def expire(self, older_than: timedelta) -> int:
        """Delete the threads that have been idle for `older_than`, and return how many."""
        return self._delete(lifecycle.idle_for(older_than, self._storage.clock))

    def delete_history(self, history_key: str) -> int:
        """Delete every thread of a history key, and return how many."""
        key = identifier(history_key, "history_key")
        return self._delete(Selection(Scope.current(), history_key=key), erase=True)

    def delete_user(self, user_id: str) -> int:
        """Delete every thread of a user, leaving no trace in the files, and return how many."""
        return lifecycle.erase_user(self._datasets, user_id)["threads"]

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        call = SaverCall.of(config, self._options)
        found = reading.get(self._threads, call)
        is_new_thread = found is None and not call.namespace and not call.checkpoint_id
        if is_new_thread and call.scope.history_key is None and self._pending_warnings:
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
            self._threads,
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
        call = SaverCall.of(config, self._options)
        metadata = get_checkpoint_metadata(config, metadata)
        try:
            writing.put(self._threads, call, checkpoint, metadata, new_versions)
        except lifecycle.UserErased:
            logger.warning("The user of a run was erased after it began, so it is not saved")
        self._sweep()
        return call.config(checkpoint["id"])

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        if writes:
            call = SaverCall.of(config, self._options)
            with suppress(lifecycle.UserErased):
                writing.put_writes(self._threads, call, writes, task_id, task_path)

    def delete_thread(self, thread_id: str) -> None:
        self._delete(Selection(Scope.current(), thread_id=identifier(thread_id, "thread_id")))

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        unwanted = set(_identifiers(run_ids, "run_ids"))
        with self._storage.database.read() as tx:
            thread_ids = queries.threads_of_runs(tx, unwanted)
        self._keep(thread_ids, lambda all_: [s for s in all_ if s.run_id not in unwanted])

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        source, target = _identifiers([source_thread_id, target_thread_id], "thread_id")
        copying.copy(self._threads, source, target, Scope.current())

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        listed = _identifiers(thread_ids, "thread_ids")
        if strategy == "keep_latest":
            self._keep(listed, pruning.latest_of_each_namespace)
        elif strategy in ("delete", "delete_all"):  # LangGraph Server says "delete_all".
            self._delete(*(Selection(Scope.current(), thread_id=thread_id) for thread_id in listed))
        else:
            raise ArgumentError(f'strategy is {strategy!r}; use "keep_latest" or "delete"')

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return reading.delta_histories(self._threads, SaverCall.of(config, self._options), channels)

    def get_transcript(self, *, config: RunnableConfig, ref: Any) -> Any:
        call = SaverCall.of(config, self._options)
        with self._threads.existing(call.thread_id) as thread:
            if thread:
                call.check_access(thread.row)
            return transcripts.entries_of(thread, call.namespace, ref)

    def get_next_version(self, current: Any, channel: None = None) -> Any:
        # A counter is enough. Savers that file values by version need a random part, or forks
        # collide; here a checkpoint takes an unchanged value only from its own parent.
        if isinstance(
            current, str
        ):  # The thread began with a replay, in a server or another saver.
            return text_version(int(current.partition(".")[0]) + 1)
        return (current or 0) + 1

    @property
    def _threads(self) -> Threads:
        # LangGraph swaps `serde` on copies of a saver, for its allowlist.
        if self._last_threads.codec.given is not self.serde:
            self._last_threads = replace(self._last_threads, codec=Codec(self.serde))
        return self._last_threads

    def _prompt_source(self, max_tokens: int) -> "PromptSource":
        """Return recall, for a hive's prompts."""
        from langchain_hivemem.recall.tools import RecallSource

        return RecallSource(self._storage, self._source.search, self._source.visible_to, max_tokens)

    def _is_temporary(self, scope: Scope) -> bool:
        """Return whether a run is temporary, by its own config or by how its thread began."""
        if scope.temporary or scope.thread_id is None:
            return scope.temporary
        with self._threads.existing(scope.thread_id) as thread:
            return bool(thread and thread.row.is_temporary)

    def _delete(self, *selections: Selection, erase: bool = False) -> int:
        return lifecycle.delete(self._datasets, *selections, erase=erase)["threads"]

    def _keep(self, thread_ids: Collection[str], choose: pruning.Choice) -> None:
        def past_of(thread: Thread, saved: StoredCheckpoint) -> builtins.list[int]:
            key = self._options.messages_key
            return ThreadConversation(thread, saved, key, self._storage.clock).past()

        for thread_id in thread_ids:
            pruning.keep(self._threads, self._dataset, Scope.current(), thread_id, choose, past_of)
        self._storage.database.scrub()
        self._dataset.clean_up(erase=False)

    def _sweep(self) -> None:
        if lifecycle.sweep(self._dataset):
            with suppress(StorageError):  # The caller's write is saved. The next sweep tries again.
                deletion.delete_old_tombstones(self._storage.database, self._storage.clock.now())


def _identifiers(values: Sequence[str], name: str) -> list[str]:
    if isinstance(values, str):
        raise ArgumentError(f"{name} must be a list, such as [{values!r}]")
    return [identifier(value, name) for value in values]
