"""Reading a saver's config: which checkpoint it names, who is calling, and what they may open."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from langchain_core.runnables import RunnableConfig

from langchain_hivemem.checkpoints.storage.queries import ThreadRow, UserSource
from langchain_hivemem.compat.runs import configurable_of, is_new_subgraph_call
from langchain_hivemem.core.arguments import identifier
from langchain_hivemem.core.scope import Scope
from langchain_hivemem.errors import AccessError, ArgumentError

OwnerCheck = Literal["always", "runs"]


@dataclass(frozen=True)
class SaverOptions:
    """The arguments of a `HiveSaver`."""

    lookback_days: int | None = None
    history_key: str | None = None
    messages_key: str = "messages"
    require_user: bool = False
    retention: int | None = None
    check_owner: OwnerCheck | None = None
    project: str | None = None
    """The hive's project, which is the history key when none is given."""

    @property
    def links_anonymous_threads(self) -> bool:
        """Whether threads with no user are recalled in each other.

        Many apps tell visitors apart by thread only, so this has to be asked for explicitly.
        """
        return self.history_key is not None or self.lookback_days is not None

    @property
    def default_history_key(self) -> str | None:
        return self.history_key or self.project

    def check_user(self, scope: Scope) -> Scope:
        """Return `scope`, or raise `AccessError` if it needs a user and has none."""
        is_exempt = self.check_owner == "runs" and not scope.in_run
        return scope.require_user(self.require_user and not is_exempt)

    def may_open(self, scope: Scope, thread: ThreadRow) -> bool:
        """Apply the access rule to a thread, as far as `check_owner` asks for it."""
        if self.check_owner is None:  # As with LangGraph's savers, the id is enough.
            return True
        always = self.check_owner == "always"
        return scope.allows(
            thread,
            # A thread that `update_state` created without a user is open to its first run.
            shared=thread.user_source == UserSource.PENDING
            and (scope.user_in_context or not always),
            # `get_state` takes no context, so it cannot name a user who came from one.
            strict=always and thread.user_source != UserSource.CONTEXT,
        )

    def check_access(self, scope: Scope, thread: ThreadRow) -> None:
        if not self.may_open(scope, thread):
            caller = f"user {scope.user_id!r}" if scope.user_id else "a run with no user_id"
            advice = "pass the user_id that it was created with"
            if thread.user_id is None:
                advice = "give it an owner with assign_thread or hivemem assign"
            raise AccessError(
                f"thread {thread.thread_id!r} does not belong to {caller}; "
                f"{advice}, or use a new thread_id"
            )


@dataclass(frozen=True)
class SaverCall:
    """One call to the saver, from a graph's run or from a method such as `get_state`."""

    options: SaverOptions
    scope: Scope
    """Its history key is the config's, or else the saver's."""
    thread_id: str
    namespace: str = ""
    checkpoint_id: str | None = None
    is_new_call: bool = False
    """A node is calling a subgraph with new input, which discards whatever it left unfinished."""

    @classmethod
    def of(cls, config: RunnableConfig, options: SaverOptions) -> "SaverCall":
        configurable, scope = configurable_of(config), Scope.of(config)
        if (thread_id := configurable.get("thread_id")) is None:
            raise ArgumentError(
                'the config has no thread_id; pass {"configurable": {"thread_id": ...}}'
            )
        namespace = configurable.get("checkpoint_ns") or ""
        if namespace and type(thread_id) is _ThreadIdWithUser and scope.user_id is None:
            scope = replace(scope, user_id=thread_id.user_id)
        if scope.history_key is None and options.default_history_key is not None:
            scope = replace(scope, history_key=options.default_history_key)
        return cls(
            options,
            options.check_user(scope),
            identifier(str(thread_id), "thread_id"),
            namespace,
            checkpoint_id_in(config),
            is_new_subgraph_call(configurable),
        )

    def check_access(self, thread: ThreadRow) -> None:
        self.options.check_access(self.scope, thread)

    def claims(self, thread: ThreadRow) -> bool:
        """Return whether this is the first run on a thread that has no owner yet."""
        return thread.user_source == UserSource.PENDING and self.scope.in_run

    def config(self, checkpoint_id: str) -> RunnableConfig:
        """Return the config of a checkpoint in this call's thread and namespace."""
        configurable: dict[str, Any] = {
            "thread_id": self.thread_id,
            "checkpoint_ns": self.namespace,
            "checkpoint_id": checkpoint_id,
        }
        user_id = self.scope.user_id
        if self.options.check_owner and user_id and not self.scope.user_in_context:
            thread_id = _ThreadIdWithUser(self.thread_id)
            thread_id.user_id = user_id
            configurable.update(thread_id=thread_id, user_id=user_id)
        return {"configurable": configurable}


class _ThreadIdWithUser(str):
    """A thread id that carries the user whose access to the thread was checked.

    `get_state(subgraphs=True)` reads each subgraph with a new config, into which it copies only
    the thread id, and not `user_id`.
    """

    user_id: str


def checkpoint_id_in(config: RunnableConfig | None) -> str | None:
    checkpoint_id = configurable_of(config).get("checkpoint_id")
    return identifier(checkpoint_id, "checkpoint_id") if checkpoint_id else None


def text_version(number: int) -> str:
    """Return a channel's version in the form of LangGraph's own savers, which sorts as text."""
    return f"{number:032}"
