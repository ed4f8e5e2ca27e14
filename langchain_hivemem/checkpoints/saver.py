"""`HiveSaver`, which checks its arguments and passes each call to the modules beside it."""

import builtins
import logging
import shlex
import warnings
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping, Sequence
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

from langchain_hivemem.checkpoints import dataset, importing, pruning, reading, sidebar, writing
from langchain_hivemem.checkpoints.conversation import ThreadConversation
from langchain_hivemem.checkpoints.runs import (
    OwnerCheck,
    SaverCall,
    SaverOptions,
    checkpoint_id_in,
    text_version,
)
from langchain_hivemem.checkpoints.search import ThreadSource
from langchain_hivemem.checkpoints.sidebar import ThreadSummary
from langchain_hivemem.compat.checkpoints import has_next_step
from langchain_hivemem.compat.runs import config_key, use_config
from langchain_hivemem.conversations import sessions
from langchain_hivemem.conversations.threads import queries, transcripts
from langchain_hivemem.conversations.threads.thread import DEFAULT_CACHE_MB, Threads
from langchain_hivemem.core import lifecycle
from langchain_hivemem.core.arguments import identifier, lifetime, optional, whole_number
from langchain_hivemem.core.cache import Cache
from langchain_hivemem.core.clock import Clock, Since
from langchain_hivemem.core.display import Listing
from langchain_hivemem.core.part import Part, agree, shortest
from langchain_hivemem.core.scope import Scope, Selection
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.database import Location
from langchain_hivemem.database.users import Owner
from langchain_hivemem.errors import ArgumentError, StorageError
from langchain_hivemem.recall.records import FoundMessage, ThreadFilter
from langchain_hivemem.search.corpus import CONVERSATIONS, warn_of_backlog
from langchain_hivemem.utils.concurrency import run_in_thread

if TYPE_CHECKING:
    from langchain_core.tools import BaseTool

    from langchain_hivemem.prompt.pipeline import PromptSource

logger = logging.getLogger(__name__)

RunEnding = Callable[[object], None]
"""Is called when a run ends, with the messages of its last checkpoint if that has them."""

_MAX_RUN_ENDINGS = 2000
_NO_HISTORY_KEY_WARNING = (
    "HiveSaver has lookback_days but no history_key, so a new thread starts empty; pass "
    'history_key to HiveSaver, or in config["configurable"], to say which threads to replay'
)
_UNKEYED_THREADS_WARNING = (
    "{count:,} of the stored threads have no history key, so this hive does not recall them; "
    "if they are its own, run: hivemem assign --all --history-key {key}"
)


class HiveSaver(BaseCheckpointSaver[Any], Part):
    """A LangGraph checkpointer that stores each message once, and can replay recent days.

    >>> saver = HiveSaver(lookback_days=7, history_key="news-agent")
    >>> agent = create_agent(model, checkpointer=saver)

    Args:
        location: A folder, a `postgresql://` URL or `":memory:"`. The default is the setting.
        lookback_days: Give each run only the turns of today and of this many days before it. A new
            thread gets them from earlier threads. By default, a run gets the state as it was saved.
        history_key: Groups the threads that are replayed into each other. A run can override it
            with `config["configurable"]["history_key"]`.
        messages_key: The state key that holds the conversation.
        require_user: Refuse a run that has no `user_id`.
        check_owner: With `"always"`, only its owner can open a thread. With `"runs"`, a call
            outside a run that names no user, such as `get_state`, can also open it. The default is
            `"always"` if `lookback_days` or `require_user` is set, and otherwise no check.
        retention: Delete a thread that this saver wrote once it has been idle for this long.
        serde: A LangGraph serializer, such as `EncryptedSerializer`.
        cache_mb: The most memory that the saver keeps between calls.
        encryption_key: 32 bytes or their base64 text, for an encrypted location. Default: the
            setting.
        clock: Returns the time as an aware `datetime`. Its time zone decides when a day begins.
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
        encryption_key: bytes | str | None = None,
        clock: Callable[[], datetime] | None = None,
    ) -> None:
        if serde is not None and not hasattr(serde, "dumps_typed") and not hasattr(serde, "dumps"):
            raise ArgumentError(
                f"serde must be a serializer such as JsonPlusSerializer(), not {serde!r}"
            )
        if check_owner not in (None, "always", "runs"):
            raise ArgumentError(f'check_owner is {check_owner!r}; use "always", "runs" or None')
        if check_owner is None and (lookback_days is not None or require_user):
            check_owner = "always"
        super().__init__(serde=serde)
        options = SaverOptions(
            lookback_days=optional(whole_number, lookback_days, "lookback_days"),
            history_key=optional(identifier, history_key, "history_key"),
            messages_key=identifier(messages_key, "messages_key"),
            require_user=require_user,
            retention=optional(lifetime, retention, "retention"),
            check_owner=check_owner,
        )
        whole_number(cache_mb, "cache_mb")
        storage = self._open_storage(location, Clock(clock), encryption_key)
        # `with_allowlist` makes shallow copies of the saver, which share these objects.
        self._pending_warnings = {_NO_HISTORY_KEY_WARNING} if lookback_days is not None else set()
        self._attached: builtins.list[lifecycle.Dataset] = []
        """The records of a hive's other parts that are deleted with their thread."""
        self._run_endings: Cache[tuple[str | None, str], RunEnding | None] = storage.cache(
            _MAX_RUN_ENDINGS, user_of=lambda key: key[0]
        )
        threads = self._last_threads = Threads.on(storage, self.serde, cache_mb)
        self._source = ThreadSource(storage, threads, options)
        self._dataset = dataset.ThreadDataset(storage, threads, self._source)
        self._datasets = [self._dataset]
        self._sweep()

    def threads(
        self,
        *,
        history_key: str | None = None,
        user_id: str | None = None,
        tenant_id: str | None = None,
        since: Since | None = None,
        limit: int | None = None,
        before: ThreadSummary | datetime | None = None,
    ) -> builtins.list[ThreadSummary]:
        """List threads with their titles, most recently used first.

        >>> page = saver.threads(user_id="ada", limit=20)
        >>> saver.threads(user_id="ada", limit=20, before=page[-1])

        `before` is the last thread of the previous page, or its `updated_at`.
        """
        selection = Selection(
            self._options.current_scope(),
            history_key=optional(identifier, history_key, "history_key"),
            user_id=optional(identifier, user_id, "user_id"),
            tenant_id=optional(identifier, tenant_id, "tenant_id"),
            used_since=None if since is None else self._storage.clock.since(since),
            live_at=self._storage.clock.now(),
        )
        limit, key = optional(whole_number, limit, "limit"), self._options.messages_key
        return Listing(sidebar.list_page(self._threads, selection, key, before, limit))

    def rename_thread(
        self,
        thread_id: str,
        title: str,
        *,
        user_id: str | None = None,
        tenant_id: str | None = None,
    ) -> None:
        """Set a thread's title. With `user_id`, raise a `PermissionError` unless it is theirs.

        >>> saver.rename_thread("monday", "Trip to Porto", user_id="ada")
        """
        scope = self._options.current_scope(user_id, tenant_id)
        with self._threads.existing(identifier(thread_id, "thread_id"), write=True) as thread:
            if thread is None:
                raise ArgumentError(f"there is no thread {thread_id!r}; threads() lists them")
            dataset.check_owned(scope, thread.row)
            sidebar.rename(thread, title)

    def messages(
        self, thread_id: str, *, user_id: str | None = None, tenant_id: str | None = None
    ) -> builtins.list[BaseMessage]:
        """Return a thread's own messages, including those that aged out or were summarized.

        >>> [message.text for message in saver.messages("monday", user_id="ada")]

        Messages that were replayed into it are left out. With `user_id`, or inside a run, this
        raises a `PermissionError` for another user's thread.
        """
        scope = self._options.current_scope(user_id, tenant_id)
        thread_id, now = identifier(thread_id, "thread_id"), self._storage.clock.now()
        with self._storage.database.read() as tx:  # A search also finds chat histories.
            row, session = queries.thread(tx, thread_id), sessions.find(tx, thread_id)
            is_session = session.id and not session.has_expired(now)
            if is_session and (row is None or (scope.allows(session) and not scope.allows(row))):
                dataset.check_owned(scope, session)
                return [stored.message_with_id() for stored in sessions.all_rows(tx, session)]
        with self._threads.existing(thread_id) as thread:
            if thread is None or (saved := thread.checkpoint("")) is None:
                return []
            if user_id is not None or scope.tenant_id:
                dataset.check_owned(scope, thread.row)
            elif not scope.is_unrestricted:
                dataset.check_access(scope, thread.row, self._options.check_owner or "runs")
            conversation = ThreadConversation(
                thread, saved, self._options.messages_key, self._storage.clock
            )
            return [entry.message for entry in conversation.history()]

    def search(
        self,
        query: str,
        *,
        user_id: str | None = None,
        tenant_id: str | None = None,
        history_key: str | None = None,
        thread_id: str | None = None,
        since: Since | None = None,
        until: Since | None = None,
        limit: int = 10,
    ) -> builtins.list[FoundMessage]:
        """Search threads and chat histories by words, meaning and date, and return the best first.

        >>> saver.search("which hotel did I book last month?", user_id="ada")[0].message

        `user_id` is a user of `tenant_id`, or of no tenant. Any other filter that is None matches
        everything, but inside a run the search covers only the threads that `tools()` can see.
        `since` and `until` each take a span before now, a date or a time. A date includes its
        whole day.
        """
        scope = Scope.current()
        if not scope.is_unrestricted:
            scope = self._source.visible_to(scope).scope
        selection = Selection(
            scope,
            thread_id=optional(identifier, thread_id, "thread_id"),
            history_key=optional(identifier, history_key, "history_key"),
            user_id=optional(identifier, user_id, "user_id"),
            tenant_id=optional(identifier, tenant_id, "tenant_id"),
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
        tenant_id: str | None = None,
        history_key: str | None = None,
        thread_id: str | None = None,
        since: Since | None = None,
        until: Since | None = None,
        limit: int = 10,
    ) -> builtins.list[FoundMessage]:
        """Run `search` in a worker thread."""
        return await run_in_thread(
            self.search,
            query,
            user_id=user_id,
            tenant_id=tenant_id,
            history_key=history_key,
            thread_id=thread_id,
            since=since,
            until=until,
            limit=limit,
        )

    def tools(self) -> "builtins.list[BaseTool]":
        """Return `search_conversations` and `read_conversation`.

        >>> create_agent(model, saver.tools(), checkpointer=saver)

        They can see the run's own thread, and the threads with the same user and history key. A
        run that has neither a user nor a history key can see only its own thread.
        """
        from langchain_hivemem.recall.tools import conversation_tools

        source = self._source
        return conversation_tools(source.search, lambda: source.visible_to(Scope.current()))

    def assign_thread(
        self,
        thread_id: str,
        *,
        user_id: str | None = None,
        tenant_id: str | None = None,
        history_key: str | None = None,
    ) -> None:
        """Give a thread or a stored chat history a user, a tenant or a history key, if it has none.

        >>> saver.assign_thread("from-before", user_id="ada")

        This raises an error if the thread already has a different one.
        """
        thread_id = identifier(thread_id, "thread_id")
        owner = Owner(
            optional(identifier, user_id, "user_id"), optional(identifier, tenant_id, "tenant_id")
        )
        history_key = optional(identifier, history_key, "history_key")
        if owner == Owner() and history_key is None:
            raise ArgumentError("assign_thread needs a user_id, a tenant_id or a history_key")
        scope = Scope.current()
        with self._threads.existing(thread_id, write=True) as thread:
            if thread and scope.allows(thread.row):
                dataset.assign(scope, thread, owner, history_key)
                return
        with self._storage.database.write(sessions.lock_name(thread_id)) as tx:
            session = sessions.find(tx, thread_id)
            if not session.id or not scope.allows(session):
                raise ArgumentError(f"there is no thread {thread_id!r}; threads() lists them")
            dataset.assign_session(tx, scope, session, owner, history_key)

    def import_from(self, saver: BaseCheckpointSaver[Any]) -> int:
        """Copy every thread of another checkpointer, and return how many were new.

        >>> HiveSaver().import_from(SqliteSaver(sqlite3.connect("old.db")))
        """
        source = saver._threads if isinstance(saver, HiveSaver) else None
        return importing.import_from(saver, source, self._threads, self._options, self.serde)

    def expire(self, older_than: timedelta) -> int:
        """Delete the threads that have been idle for `older_than`, and return how many.

        >>> saver.expire(timedelta(days=90))
        """
        return self._delete(
            lifecycle.idle_for(older_than, self._storage.clock, self._options.current_scope())
        )

    def delete_history(self, history_key: str) -> int:
        """Delete every thread that has this history key, and return how many.

        >>> saver.delete_history("news-agent")
        """
        key = identifier(history_key, "history_key")
        return self._delete(Selection(self._options.current_scope(), history_key=key), erase=True)

    def delete_user(self, user_id: str, *, tenant_id: str | None = None) -> int:
        """Delete every thread of a user, leaving no trace in the files, and return how many.

        >>> saver.delete_user("ada")
        """
        user = lifecycle.of_user(user_id, tenant_id)
        self._warn_about_shared_threads(user)
        return lifecycle.erase(self._datasets, user)["threads"]

    # The methods of `BaseCheckpointSaver`.

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        call = SaverCall.of(config, self._options).in_current_run()
        checkpoint = reading.get(self._threads, call)
        is_new_thread = checkpoint is None and not call.namespace and not call.checkpoint_id
        is_new_without_key = is_new_thread and call.scope.history_key is None
        if self._pending_warnings and (is_new_without_key or self._options.project):
            for warning in builtins.list(self._pending_warnings):
                self._pending_warnings.discard(warning)
                warnings.warn(warning, stacklevel=2)
        return checkpoint

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        return reading.list_checkpoints(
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
        call = SaverCall.of(config, self._options).in_current_run()
        metadata = get_checkpoint_metadata(config, metadata)
        try:
            if not writing.put(self._threads, call, checkpoint, metadata, new_versions):
                self._delete_leftovers(call)
            elif not call.namespace:
                self._end_run(call, checkpoint["channel_values"])
        except lifecycle.UserErased:
            logger.warning("A run is not saved, because its user was erased after it started")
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
            call = SaverCall.of(config, self._options).in_current_run()
            with suppress(lifecycle.UserErased):
                writing.put_writes(self._threads, call, writes, task_id, task_path)

    def delete_thread(self, thread_id: str) -> None:
        self._delete_threads([identifier(thread_id, "thread_id")], self._options.current_scope())

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        deleted = set(_identifiers(run_ids, "run_ids"))
        with self._storage.database.read() as tx:
            thread_ids = queries.threads_of_runs(tx, deleted)
        self._prune(
            thread_ids,
            lambda checkpoints: [saved for saved in checkpoints if saved.run_id not in deleted],
        )

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        source, target = _identifiers([source_thread_id, target_thread_id], "thread_id")
        writing.copy_thread(self._threads, self._options.current_scope(), source, target)

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        thread_ids = _identifiers(thread_ids, "thread_ids")
        if strategy == "keep_latest":
            self._prune(thread_ids, pruning.latest_of_each_namespace)
        elif strategy in ("delete", "delete_all"):  # LangGraph Server passes "delete_all".
            self._delete_threads(thread_ids, self._options.current_scope())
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
                dataset.check_access(call.scope, thread.row, self._options.check_owner)
            return transcripts.load_entries(thread, call.namespace, ref)

    def get_next_version(self, current: Any, channel: None = None) -> Any:
        # A counter is enough. Savers that look values up by version need a random part, or forks
        # would collide. This one takes an unchanged value only from the checkpoint's own parent.
        if isinstance(current, str):  # From a replay, LangGraph Server or another saver.
            return text_version(int(current.partition(".")[0]) + 1)
        return (current or 0) + 1

    # Each async method runs the sync one in a worker thread.

    async def athreads(
        self,
        *,
        history_key: str | None = None,
        user_id: str | None = None,
        tenant_id: str | None = None,
        since: Since | None = None,
        limit: int | None = None,
        before: ThreadSummary | datetime | None = None,
    ) -> builtins.list[ThreadSummary]:
        return await run_in_thread(
            self.threads,
            history_key=history_key,
            user_id=user_id,
            tenant_id=tenant_id,
            since=since,
            limit=limit,
            before=before,
        )

    async def arename_thread(
        self,
        thread_id: str,
        title: str,
        *,
        user_id: str | None = None,
        tenant_id: str | None = None,
    ) -> None:
        await run_in_thread(
            self.rename_thread, thread_id, title, user_id=user_id, tenant_id=tenant_id
        )

    async def amessages(
        self, thread_id: str, *, user_id: str | None = None, tenant_id: str | None = None
    ) -> builtins.list[BaseMessage]:
        return await run_in_thread(self.messages, thread_id, user_id=user_id, tenant_id=tenant_id)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await run_in_thread(self.get_tuple, config)

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        checkpoints = await run_in_thread(
            self.list, config, filter=filter, before=before, limit=limit
        )
        while checkpoint := await run_in_thread(next, checkpoints, None):
            yield checkpoint

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return await run_in_thread(self.put, config, checkpoint, metadata, new_versions)

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        await run_in_thread(self.put_writes, config, writes, task_id, task_path)

    async def adelete_thread(self, thread_id: str) -> None:
        await run_in_thread(self.delete_thread, thread_id)

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        await run_in_thread(self.delete_for_runs, run_ids)

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        await run_in_thread(self.copy_thread, source_thread_id, target_thread_id)

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        await run_in_thread(self.prune, thread_ids, strategy=strategy)

    async def aget_transcript(self, *, config: RunnableConfig, ref: Any) -> Any:
        return await run_in_thread(self.get_transcript, config=config, ref=ref)

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return await run_in_thread(self.get_delta_channel_history, config=config, channels=channels)

    @property
    def _options(self) -> SaverOptions:
        return self._source.options

    def _join_hive(self, rules: SaverOptions, attached: Sequence[lifecycle.Dataset]) -> None:
        """Follow a hive's rules. A stricter setting of this saver stays."""
        own = self._options
        options = self._source.options = replace(
            own,
            project=agree("project", "saver", rules.project, own.project),
            history_key=agree("history_key", "saver", rules.history_key, own.history_key),
            lookback_days=agree("lookback_days", "saver", rules.lookback_days, own.lookback_days),
            require_user=own.require_user or rules.require_user,
            retention=shortest(own.retention, rules.retention),
            check_owner=own.check_owner or "runs",
        )
        self._attached[:] = attached
        self._pending_warnings.clear()
        if self._owns_storage and own.default_history_key is None:
            with self._storage.database.read() as tx:
                count = queries.count_without_history_key(tx)
            if count:
                key = shlex.quote(str(options.default_history_key))
                self._pending_warnings.add(_UNKEYED_THREADS_WARNING.format(count=count, key=key))

    @property
    def _threads(self) -> Threads:
        # `with_allowlist` replaces `serde` on its copy of the saver, so the codec has to follow.
        if self._last_threads.serde is not self.serde:
            self._last_threads = replace(self._last_threads, serde=self.serde)
        return self._last_threads

    def _prompt_source(self, max_tokens: int) -> "PromptSource":
        """Return the source that adds relevant earlier messages to a hive's prompts."""
        from langchain_hivemem.recall.source import RecallSource

        return RecallSource(self._storage, self._source.search, self._source.visible_to, max_tokens)

    def _at_run_end(self, scope: Scope, ending: RunEnding) -> None:
        """Set the one function that is called once the caller's run has saved its last step."""
        self._run_endings.put((scope.user_id, str(scope.thread_id)), ending)

    def _end_run(self, call: SaverCall, values: Mapping[str, Any]) -> None:
        key = (call.scope.user_id, call.thread_id)
        if (ending := self._run_endings.get(key)) and not has_next_step(values, values.__getitem__):
            self._run_endings.put(key, None)
            # The learning queue encrypts with the serializer of the current run's checkpointer.
            with use_config({"configurable": {config_key("CHECKPOINTER"): self}}):
                ending(values.get(self._options.messages_key))

    def _is_temporary(self, scope: Scope) -> bool:
        """Return whether a run is temporary, or its thread was created as temporary.

        A thread that was deleted during the run counts too, so that nothing is learned from it.
        """
        if scope.temporary or scope.thread_id is None:
            return scope.temporary
        with self._threads.existing(scope.thread_id) as thread:
            if thread and thread.row.started:
                return bool(thread.row.is_temporary)
            is_temporary = bool(thread and thread.row.is_temporary)
        with self._storage.database.read() as tx:
            is_temporary |= bool(sessions.find(tx, scope.thread_id).is_temporary)
        return is_temporary or dataset.was_deleted_during_run(self._storage, scope)

    def _delete(self, *selections: Selection, erase: bool = False) -> int:
        return lifecycle.delete(self._datasets, *selections, erase=erase)["threads"]

    def _thread_row(self, thread_id: str) -> queries.ThreadRow | None:
        with self._storage.database.read() as tx:
            return queries.thread(tx, thread_id)

    def _delete_threads(self, thread_ids: Sequence[str], scope: Scope) -> lifecycle.Counts:
        selections = [Selection(scope, thread_id=thread_id) for thread_id in thread_ids]
        return lifecycle.delete([*self._datasets, *self._attached], *selections)

    def _delete_leftovers(self, call: SaverCall) -> None:
        """Delete what a run has stored in a hive's other parts since its thread was deleted."""
        if self._attached and self._thread_row(call.thread_id) is None:
            lifecycle.delete(self._attached, Selection(call.scope, thread_id=call.thread_id))

    def _warn_about_shared_threads(self, user: Selection, stacklevel: int = 3) -> None:
        if warning := dataset.describe_shared_threads(self._storage, user):
            warnings.warn(warning, stacklevel=stacklevel)

    def _prune(self, thread_ids: Collection[str], choose: pruning.Chooser) -> None:
        messages_key = self._options.messages_key
        pruner = pruning.Pruner(
            self._threads, self._dataset, self._options.current_scope(), messages_key
        )
        for thread_id in thread_ids:
            pruner.prune(thread_id, choose)
        self._storage.database.scrub()

    def _sweep(self) -> None:
        if lifecycle.sweep(self._dataset):
            with suppress(StorageError):  # The caller's write is saved. The next sweep tries again.
                self._dataset.delete_old_tombstones()


def _identifiers(values: Sequence[str], name: str) -> list[str]:
    if isinstance(values, str):
        raise ArgumentError(f"{name} must be a list, such as [{values!r}]")
    return [identifier(value, name) for value in values]
