"""`Hive`: the four parts on one `Storage`, and the operations that span them."""

import os
import shlex
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig

from langchain_hivemem import settings
from langchain_hivemem.checkpoints import reading
from langchain_hivemem.checkpoints.dataset import may_open
from langchain_hivemem.checkpoints.forgetting import DeletionFilter
from langchain_hivemem.checkpoints.runs import SaverCall, SaverOptions
from langchain_hivemem.checkpoints.saver import HiveSaver
from langchain_hivemem.compat.runs import use_config
from langchain_hivemem.conversations import sessions
from langchain_hivemem.core import lifecycle
from langchain_hivemem.core.arguments import identifier, lifetime, optional, whole_number
from langchain_hivemem.core.clock import Clock
from langchain_hivemem.core.lifecycle import Counts, Dataset
from langchain_hivemem.core.part import Closeable, Part, agree
from langchain_hivemem.core.scope import Scope, Selection
from langchain_hivemem.core.storage import Storage, parse_key
from langchain_hivemem.database import Location
from langchain_hivemem.database.cipher import EncryptionKey
from langchain_hivemem.database.database import resolve_location
from langchain_hivemem.errors import AccessError, ArgumentError
from langchain_hivemem.explanation import Explanation, explain
from langchain_hivemem.forgetting import Forgetter, forgetting_tools, is_unique_id
from langchain_hivemem.history.cuts import RecentCuts
from langchain_hivemem.history.saved_cuts import SavedCuts
from langchain_hivemem.history.sessions import SessionDataset, SessionRules
from langchain_hivemem.history.window import MessageWindow, PromptWindow
from langchain_hivemem.messages.llm import ChatModel, chat_model
from langchain_hivemem.messages.turns import as_messages
from langchain_hivemem.notes.note import Note, notes_namespace, parse_namespace
from langchain_hivemem.notes.notebook import NoteRules
from langchain_hivemem.notes.notes import Notes
from langchain_hivemem.prompt.model import MemoryModel, ModelCalls
from langchain_hivemem.prompt.pipeline import WINDOW_KEY, Memory
from langchain_hivemem.store import queries
from langchain_hivemem.store.dataset import ItemDataset
from langchain_hivemem.store.entries import Namespace, check_namespace
from langchain_hivemem.store.store import HiveStore
from langchain_hivemem.task_memory.memory import TaskMemory

if TYPE_CHECKING:
    from langchain.agents.middleware import AgentMiddleware
    from langchain_core.retrievers import BaseRetriever
    from langchain_core.tools import BaseTool

    from langchain_hivemem.history.chat_history import HiveChatMessageHistory


class _Default(int):
    """A default that can be told from an argument of the same value."""


_MAX_TOKENS = _Default(8000)
# Notes get a twelfth of a prompt's tokens and recalled messages a sixth, each up to a maximum.
_NOTES_SHARE, _MAX_NOTES_TOKENS = 12, 1000
_RECALL_SHARE, _MAX_RECALL_TOKENS = 6, 4000


class Hive(Closeable):
    """All four kinds of memory for an agent, a graph or a chain, on one location.

    ```python
    hive = Hive(project="support", lookback_days=7)
    agent = create_agent(
        model, tools, checkpointer=hive.saver, store=hive.store, middleware=hive.middleware()
    )
    ```

    Args:
        location: A folder, a `postgresql://` URL or `":memory:"`. Default: the location of any
            part that you pass, or else the `location` setting.
        project: The project of the notes. Default: the setting, or else this git repository.
        history_key: Threads with the same key share replay and recall. Default: the project.
        lookback_days: Replay the turns of today and of this many days before it.
        max_tokens: The token budget of a prompt, including its notes and recalled messages.
        recall_tokens: The most tokens of recalled messages in a prompt. 0 turns recall off.
            Default: a sixth of `max_tokens`, up to 4,000.
        llm: A chat model or its name, to summarize what leaves the window and to learn notes.
        require_user: Refuse a run that has no `user_id`.
        retention: Delete threads and artifacts once they have been idle for this long.
        encryption_key: 32 bytes or their base64 text, for an encrypted location. Default: the
            setting.
        clock: Returns the time, as an aware `datetime`.
        saver, notes, task_memory, window: A part that you created. It follows the hive's rules,
            and you must close it yourself.
    """

    def __init__(
        self,
        location: Location | None = None,
        *,
        project: str | None = None,
        history_key: str | None = None,
        lookback_days: int | None = None,
        max_tokens: int = _MAX_TOKENS,
        recall_tokens: int | None = None,
        llm: ChatModel | str | None = None,
        require_user: bool = False,
        retention: timedelta | None = None,
        encryption_key: bytes | str | None = None,
        clock: Callable[[], datetime] | None = None,
        saver: HiveSaver | None = None,
        notes: Notes | None = None,
        task_memory: TaskMemory | None = None,
        window: MessageWindow | None = None,
    ) -> None:
        _check_type(saver, HiveSaver, "saver")
        _check_type(notes, Notes, "notes")
        _check_type(task_memory, TaskMemory, "task_memory")
        _check_type(window, MessageWindow, "window")
        self._llm, self._require_user = chat_model(llm), require_user
        whole_number(max_tokens, "max_tokens", minimum=1)
        if recall_tokens is not None:
            whole_number(recall_tokens, "recall_tokens")
        rules = SaverOptions(
            lookback_days=optional(whole_number, lookback_days, "lookback_days"),
            history_key=optional(identifier, history_key, "history_key"),
            require_user=bool(require_user),
            retention=optional(lifetime, retention, "retention"),
        )
        project = optional(identifier, project, "project")
        if notes is not None:
            project = agree("project", "notes", project, notes._given_project)
        if saver is not None:
            project = agree("project", "saver", project, saver._options.project)
        given_tokens = None if max_tokens is _MAX_TOKENS else max_tokens
        if window is not None:
            given_tokens = agree("max_tokens", "window", given_tokens, window._options.max_tokens)
        given = {"saver": saver, "notes": notes, "task_memory": task_memory}
        time = saver._storage.clock if saver and clock is None else Clock(clock)
        location, key = _one_location(location, given), _one_key(encryption_key, given)
        if saver and saver._threads.codec.encrypts and key is None:
            raise ArgumentError(
                "the saver encrypts threads, but their tool outputs and notes would not be "
                "encrypted; pass encryption_key to the Hive, on a new location"
            )
        with ExitStack() as opened:
            storage = opened.enter_context(closing(Storage(location, time, key)))
            for shared in (storage, *(part._storage for part in given.values() if part)):
                shared.database.use_key(key)
            self._task_memory = task_memory or TaskMemory(storage)
            self._notes = notes or Notes(opened.enter_context(HiveStore(storage)), project=project)
            self._saver = saver or HiveSaver(storage)
            self._apply_rules(
                storage, replace(rules, project=project or self._notes._notebook.project)
            )
            self._storage, self._opened = storage, opened.pop_all()
        for part in filter(None, given.values()):
            if clock is not None:
                part._storage.clock.default_to(clock)
        # Conversations use the store's embeddings, unless the saver has searched with others.
        for shared in (storage, self._saver._storage):
            shared.vectors = shared.vectors or self._notes._storage.vectors
        self._hive_window = (window or MessageWindow(max_tokens=int(max_tokens)))._for_hive(
            storage, self._llm, given_tokens
        )
        self._window = window or self._hive_window
        self._max_tokens = self._hive_window._options.max_tokens or max_tokens
        default_recall_tokens = min(self._max_tokens // _RECALL_SHARE, _MAX_RECALL_TOKENS)
        self._recall_tokens = default_recall_tokens if recall_tokens is None else recall_tokens

    @property
    def saver(self) -> HiveSaver:
        """The checkpointer, to pass to a graph as `checkpointer=`."""
        return self._saver

    @property
    def store(self) -> HiveStore:
        """The store that holds the notes, to pass to a graph as `store=`."""
        return self._notes.store

    @property
    def notes(self) -> Notes:
        return self._notes

    @property
    def task_memory(self) -> TaskMemory:
        return self._task_memory

    @property
    def window(self) -> MessageWindow:
        return self._window

    def middleware(self) -> "list[AgentMiddleware[Any, Any, Any]]":
        """Return the middleware for task memory, notes, recall and the window, with their tools.

        List it after other middleware, so that the window counts the text that they add.
        """
        from langchain_hivemem.prompt.middleware import middleware_for

        return [self._task_memory.middleware(), middleware_for(self._memory, "HiveMiddleware")]

    def wrap(self, model: ChatModel | str) -> MemoryModel:
        """Return a Runnable to use in place of a chat model, in a graph of your own or a chain.

        >>> chat = hive.wrap(model.bind_tools(hive.tools()))
        >>> chat.invoke(["Where do I live?"], {"configurable": {"user_id": "u1"}})

        It gives the model the prompt that `middleware` would, and learns from the turn.
        """
        if (inner := chat_model(model, "model")) is None or isinstance(inner, MemoryModel):
            raise ArgumentError(f"wrap takes a chat model that is not wrapped yet, not {model!r}")
        return MemoryModel(inner, self._model_calls)

    def tools(self) -> "list[BaseTool]":
        """Return the tools that `middleware` provides, for a wrapped model and a `ToolNode`."""
        return [*self._task_memory.tools(), *self._memory.tools]

    def history(
        self, session_id: str, *, user_id: str | None = None, tenant_id: str | None = None
    ) -> "HiveChatMessageHistory":
        """Return a stored chat history, which is recalled, forgotten and deleted as a thread is.

        >>> RunnableWithMessageHistory(hive.wrap(model), hive.history)

        It belongs to the run's user, or to `user_id`. It has no capacity, because `wrap` trims it.
        """
        from langchain_hivemem.history.chat_history import HiveChatMessageHistory

        options = self._saver._options
        rules = SessionRules(
            history_key=str(options.default_history_key),
            require_user=options.require_user,
            separates_visitors=options.separates_visitors,
            attached=self._task_memory._datasets,
        )
        history = HiveChatMessageHistory(
            identifier(session_id, "session_id"),
            self._storage,
            capacity=None,
            user_id=user_id,
            tenant_id=tenant_id,
        )
        return history._join_hive(rules, options.retention)

    def as_retriever(
        self, *, user_id: str | None = None, tenant_id: str | None = None, limit: int = 10
    ) -> "BaseRetriever":
        """Return a retriever over the conversations and notes that a user may see.

        >>> hive.as_retriever(user_id="u1").invoke("my order number")

        Inside a run, the user is the run's. With no user, it sees what a run with no user would.
        """
        from langchain_hivemem.retriever import HiveRetriever

        Scope().acting_for(user_id, tenant_id)  # This raises for an invalid id.
        return HiveRetriever(
            conversations=self._saver._source.search,
            get_scope=lambda: Scope.current().acting_for(user_id, tenant_id),
            visible_to=self._saver._source.visible_to,
            notebook_for=self._notes._for_model,
            limit=whole_number(limit, "limit", minimum=1),
            messages_key=self._saver._options.messages_key,
        )

    def explain(
        self,
        question: str,
        *,
        user_id: str | None = None,
        tenant_id: str | None = None,
        thread_id: str | None = None,
    ) -> Explanation:
        """Return what memory would add to a question, and why the other matches are left out.

        >>> for candidate in hive.explain("Where do I live?", user_id="u1").candidates:
        ...     print(candidate.score, candidate.text, candidate.reason)

        The question is the next one in `thread_id`, or else the first of a new thread. This calls
        no chat model, and stores nothing but the search index.
        """
        if not isinstance(question, str) or not question.strip():
            raise ArgumentError(f"question must be some text, not {question!r:.80}")
        scope = self._caller(user_id, tenant_id)
        if scope.user_id is None and self._saver._options.require_user:
            raise AccessError("require_user is set, so explain needs a user_id")
        thread_id = optional(identifier, thread_id, "thread_id") or scope.thread_id or str(uuid4())
        config: RunnableConfig = {"configurable": scope.configurable() | {"thread_id": thread_id}}
        with use_config(config):
            earlier, window_state = self._conversation_of(config)
            options = replace(self._hive_window._options, summarizer=None)
            return explain(
                self._memory,
                PromptWindow(options, RecentCuts()),
                question,
                earlier=earlier,
                window_state=window_state,
                tools=self.tools(),
                max_tokens=self._max_tokens,
            )

    def forget(
        self,
        message_ids: Sequence[str],
        *,
        user_id: str | None = None,
        tenant_id: str | None = None,
    ) -> int:
        """Take the turns of some messages out of memory, and return how many turns there were.

        >>> hive.forget([hive.saver.search("my PIN", user_id="u1")[0].message.id], user_id="u1")

        A forgotten turn stays in its own thread, but is not searched, recalled, replayed,
        summarized or learned from. The notes that came from it alone are deleted. With `user_id`,
        only that user's threads are read.
        """
        if isinstance(message_ids, str) or not isinstance(message_ids, Iterable):
            raise ArgumentError(f"message_ids must be a list of ids, not {message_ids!r:.80}")
        ids = {identifier(message_id, "a message id") for message_id in message_ids}
        notebook = replace(self._notes._notebook, scope=self._caller(user_id, tenant_id))
        return self._forgetter.forget_messages(notebook, ids).turn_count

    def delete_thread(
        self,
        thread_id: str,
        *,
        user_id: str | None = None,
        tenant_id: str | None = None,
        notes: bool = False,
    ) -> Counts:
        """Delete a thread or a chat history, with its artifacts and copies. Return the counts.

        >>> hive.delete_thread("monday", user_id="u1", notes=True)

        With `notes`, the notes that came from it are deleted too. With `user_id`, this raises a
        `PermissionError` if the thread is not that user's.
        """
        thread_id, scope = identifier(thread_id, "thread_id"), self._caller(user_id, tenant_id)
        with self._storage.database.read() as tx:
            session = sessions.find(tx, thread_id)
        rows = list(
            filter(None, [self._saver._thread_row(thread_id), session if session.id else None])
        )
        row = next(filter(scope.allows, rows), None)
        if rows and row is None:
            # As the saver does, a run ignores another user's thread.
            if user_id is None and tenant_id is None:
                return {"threads": 0, "histories": 0, "artifacts": 0, "notes": 0}
            raise AccessError(f"thread {thread_id!r} does not belong to {scope.describe()}")
        notebook = replace(self._notes._notebook, scope=scope)
        message_ids = self._forgetter.message_ids(thread_id) if notes else set()
        # The thread goes first, so that no note can be learned from it afterwards.
        counts = self._saver._delete_threads([thread_id], scope) | {"notes": 0}
        if notes and notebook.may_save:
            if row and (row.user_id or row.tenant_id):
                notebook = notebook.of_owner(row)
            for note in notebook.owned_where(partial(_came_from, thread_id, message_ids)):
                counts["notes"] += self._forgetter.delete_note(notebook.of_owner(note), note)
        return counts

    def delete_user(
        self, user_id: str, *, tenant_id: str | None = None, namespaces: Sequence[Namespace] = ()
    ) -> Counts:
        """Erase a user from every part, and return how many records each part had.

        >>> hive.delete_user("u1", namespaces=[("memories", "u1")])

        `namespaces` are prefixes in the store under which your own code keeps the user's items.
        """
        return self._with_all_data(
            lifecycle.of_user(user_id, tenant_id), namespaces, lifecycle.erase
        )

    def delete_tenant(self, tenant_id: str, *, namespaces: Sequence[Namespace] = ()) -> Counts:
        """Erase an organization, with its users and its shared notes, and return the counts.

        >>> hive.delete_tenant("acme", namespaces=[("settings", "acme")])

        `namespaces` are prefixes in the store under which your own code keeps the tenant's items.
        """
        return self._with_all_data(lifecycle.of_tenant(tenant_id), namespaces, lifecycle.erase)

    def export_user(
        self,
        user_id: str,
        path: str | os.PathLike[str],
        *,
        tenant_id: str | None = None,
        namespaces: Sequence[Namespace] = (),
    ) -> Counts:
        """Write a zip of everything that `delete_user` would erase, and return the same counts.

        >>> hive.export_user("u1", "u1.zip")

        It holds a JSON Lines file for each part, and a file for each artifact.
        """
        export = partial(lifecycle.export, path=path)
        return self._with_all_data(lifecycle.of_user(user_id, tenant_id), namespaces, export)

    def expire(self, older_than: timedelta) -> Counts:
        """Delete the threads, histories and artifacts that have been idle for `older_than`."""
        idle = lifecycle.idle_for(older_than, self._storage.clock, self._caller())
        return lifecycle.delete(self._expiring_datasets(), idle)

    def close(self) -> None:
        """Wait up to 30 seconds for learning, and close the parts that this hive created."""
        with self._opened:
            self._notes._wait_for_learning()

    def _apply_rules(self, storage: Storage, rules: SaverOptions) -> None:
        """Make every part follow the hive's rules, whether the hive created it or not."""
        self._saver._join_hive(
            rules, attached=[SessionDataset(storage), *self._task_memory._datasets]
        )
        separates_visitors = self._saver._options.separates_visitors
        self._forgetter = Forgetter(self._saver._source)
        self._notes._join_hive(
            str(rules.project),
            NoteRules(separates_visitors, self._forgetter.forget_note, self._forgetter.running_ids),
            require_user=rules.require_user,
        )
        self._task_memory._join_hive(
            require_user=rules.require_user,
            retention=rules.retention,
            llm=self._llm,
            separates_visitors=separates_visitors,
        )

    @cached_property
    def _saved_cuts(self) -> SavedCuts:
        return SavedCuts(self._storage, lambda: self._saver._threads.codec)

    @cached_property
    def _model_calls(self) -> ModelCalls:
        key = self._saver._options.messages_key
        return ModelCalls(self._storage, self._memory, self._saved_cuts, key)

    @cached_property
    def _memory(self) -> Memory:
        notes = self._notes._prompt_source(
            min(self._max_tokens // _NOTES_SHARE + 1, _MAX_NOTES_TOKENS),
            self._llm,
            is_temporary=self._saver._is_temporary,
            in_hive=True,
        )
        recall = self._saver._prompt_source(self._recall_tokens)
        tools = forgetting_tools(
            self._forgetter,
            lambda: self._notes._for_model(Scope.current()),
            lambda: self._saver._source.visible_to(Scope.current()),
        )
        sources = [DeletionFilter(self._saver._threads, tools), notes, recall]
        return Memory(sources, self._hive_window._prompt_window(), self._require_user)

    def _caller(self, user_id: str | None = None, tenant_id: str | None = None) -> Scope:
        return self._saver._options.current_scope(user_id, tenant_id)

    def _conversation_of(self, config: RunnableConfig) -> tuple[list[BaseMessage], Any]:
        """Return the messages that a run with this config would start from, and its window."""
        options = self._saver._options
        call = SaverCall.of(config, options)
        scope = call.scope.restricted()
        # A chat history has no checkpoint, and a delta channel's messages are not in one.
        messages, row = (
            self._saver.messages(call.thread_id),
            self._saver._thread_row(call.thread_id),
        )
        is_session = bool(messages) and not (row and may_open(scope, row, "runs"))
        saved = (
            None if is_session else reading.get(self._saver._threads, replace(call, scope=scope))
        )
        values = saved.checkpoint["channel_values"] if saved else {}
        if isinstance(state := values.get(options.messages_key), list):
            messages = as_messages(state)
        return messages, values.get(WINDOW_KEY) or self._saved_cuts.load(scope, messages)

    def _expiring_datasets(self) -> list[Dataset]:
        histories = SessionDataset(self._storage)
        return [*self._saver._datasets, histories, *self._task_memory._datasets]

    def _user_datasets(self, namespaces: Sequence[Namespace]) -> list[Dataset]:
        own_items = ItemDataset(self._notes._storage, _prefixes(namespaces))
        return [*self._expiring_datasets(), *self._notes._datasets, own_items]

    def _with_all_data(
        self,
        owner: Selection,
        namespaces: Sequence[Namespace],
        action: Callable[[Sequence[Dataset], Selection], Counts],
    ) -> Counts:
        """Erase or export everything of a user's or a tenant's, and warn about what is left out."""
        self._saver._warn_about_shared_threads(owner, stacklevel=4)
        counts = action(self._user_datasets(namespaces), owner)
        self._warn_about_other_items(owner, _prefixes(namespaces))
        return counts

    def _warn_about_other_items(self, owner: Selection, prefixes: Sequence[Namespace]) -> None:
        """Warn about namespaces that contain the owner's id but were not in `namespaces`."""
        label, kind = (owner.user_id, "user") if owner.user_id else (owner.tenant_id, "tenant")
        with self._storage.database.read() as tx:
            labelled = sorted(
                n for n in queries.list_namespaces(tx, (), queries.INCLUDE_EXPIRED) if label in n
            )
        covered = [*prefixes, notes_namespace(owner)]
        for namespace in labelled:
            if parse_namespace(namespace) is None and not any(
                namespace[: len(p)] == p for p in covered
            ):
                warnings.warn(
                    f"the store's items under {namespace!r} are left out; if they are this "
                    f"{kind}'s, pass namespaces=[{namespace!r}], "
                    f"or --namespace {shlex.quote('.'.join(namespace))}",
                    stacklevel=4,
                )


def _came_from(thread_id: str, message_ids: set[str], note: Note) -> bool:
    # `Notes(session=...)` replaces the thread's id in a note, which leaves its sources.
    is_by_sources = message_ids >= set(note.sources) and any(map(is_unique_id, note.sources))
    return note.session == thread_id or is_by_sources


def _check_type(part: object, kind: type, name: str) -> None:
    if part is not None and not isinstance(part, kind):
        raise ArgumentError(f"{name} must be a {kind.__name__}, not a {type(part).__name__}")


def _one_location(location: Location | None, parts: Mapping[str, Part | None]) -> Location | None:
    """Return the location that the argument and the given parts agree on."""
    locations = {name: part._storage.database.location for name, part in parts.items() if part}
    if location is not None:
        locations["location"] = resolve_location(location)
    first = next(iter(locations), None)
    for name, other in locations.items():
        if first and other != locations[first]:
            raise ArgumentError(
                f"{first} and {name} are on different locations, so an erase would miss one; "
                'put every part on one location (each ":memory:" is a location of its own)'
            )
    return locations[first] if first else None


def _one_key(encryption_key: object, parts: Mapping[str, Part | None]) -> EncryptionKey | None:
    """Return the key that the argument and the given parts agree on, or else the setting."""
    key = parse_key(encryption_key)
    for name, part in parts.items():
        if part and (own := part._storage.database.cipher.key):
            if key not in (None, own):
                raise ArgumentError(
                    f"the hive and its {name} have different values of encryption_key; set only one"
                )
            key = own
    return key or parse_key(settings.get("encryption_key"))


def _prefixes(namespaces: Sequence[Namespace]) -> list[Namespace]:
    if not isinstance(namespaces, list | tuple | set) or not all(
        isinstance(n, tuple | list) and n for n in namespaces
    ):
        raise ArgumentError(
            'namespaces must be a list of prefixes such as [("memories", "u1")], '
            f"not {namespaces!r}"
        )
    for prefix in namespaces:
        check_namespace(prefix)
    return list(map(tuple, namespaces))
