"""Reading a config: the checkpoint that it names, its user, and the threads that open to it."""

from dataclasses import dataclass
from typing import Any, Literal

from langchain_core.runnables import RunnableConfig

from langchain_hivemem.checkpoints.storage.queries import ThreadRow, UserSource
from langchain_hivemem.checkpoints.storage.thread import Thread, ThreadOrigin
from langchain_hivemem.compat.runs import configurable_of, is_new_subgraph_call, is_run, run_start
from langchain_hivemem.core.arguments import identifier
from langchain_hivemem.core.scope import configured_user, is_temporary, user_of
from langchain_hivemem.errors import AccessError, ArgumentError

OwnerCheck = Literal["always", "runs"]


@dataclass(frozen=True)
class SaverOptions:
    """What a saver was created with."""

    lookback_days: int | None
    history_key: str | None
    messages_key: str
    require_user: bool
    retention: int | None
    check_owner: OwnerCheck | None
    """None for no check."""

    def caller(self, config: RunnableConfig, inherited: str | None = None) -> str | None:
        """Return a config's user. Refuse one that has none, if it must."""
        is_exempt = inherited or (self.check_owner == "runs" and not is_run(config))
        return user_of(config, required=self.require_user and not is_exempt) or inherited


def checkpoint_id_in(config: RunnableConfig | None) -> str | None:
    found = configurable_of(config).get("checkpoint_id")
    return identifier(found, "checkpoint_id") if found else None


def text_version(number: int) -> str:
    """Return a channel's version in the form of LangGraph's own savers, which sorts as text."""
    return f"{number:032}"


class _ThreadIdWithUser(str):
    """A thread id that carries the user whose access to the thread was checked.

    `get_state(subgraphs=True)` reads each subgraph with a new config, into which it copies only
    the thread id, and not `user_id`.
    """

    user_id: str


@dataclass(frozen=True)
class Run:
    """A graph's run, or a call such as `get_state`."""

    options: SaverOptions
    thread_id: str
    namespace: str
    checkpoint_id: str | None
    user_id: str | None
    history_key: str | None
    is_new_call: bool = False
    """A node is calling a subgraph with new input, which discards whatever it left unfinished."""
    user_source: UserSource = UserSource.CONFIG
    is_temporary: bool = False
    began: int | None = None
    """None for a call that is no run."""

    @classmethod
    def of(cls, config: RunnableConfig, options: SaverOptions) -> "Run":
        configurable = configurable_of(config)
        thread_id, key = configurable.get("thread_id"), configurable.get("history_key")
        if thread_id is None:
            raise ArgumentError(
                'the config has no thread_id; pass {"configurable": {"thread_id": ...}}'
            )
        namespace = configurable.get("checkpoint_ns") or ""
        inherited = (
            thread_id.user_id if namespace and type(thread_id) is _ThreadIdWithUser else None
        )
        user_id, began = options.caller(config, inherited), run_start(config)
        if user_id is None:
            source = UserSource.PENDING if began is None else UserSource.CONFIG
        else:
            is_configured = user_id == inherited or configured_user(config)
            source = UserSource.CONFIG if is_configured else UserSource.CONTEXT
        return cls(
            options,
            identifier(str(thread_id), "thread_id"),
            namespace,
            checkpoint_id_in(config),
            user_id,
            options.history_key if key is None else identifier(key, "history_key"),
            is_new_subgraph_call(configurable),
            source,
            is_temporary(config),
            began,
        )

    @property
    def origin(self) -> ThreadOrigin:
        return ThreadOrigin(
            *(self.history_key, self.user_id, self.options.retention),
            *(self.is_temporary, self.user_source, self.began),
        )

    def check(self, thread: Thread) -> None:
        if not self.may_open(thread.row):
            asked = f"user {self.user_id!r}" if self.user_id else "a run with no user_id"
            raise AccessError(
                f"thread {self.thread_id!r} does not belong to {asked}; "
                "pass the user_id that it began with, or use a new thread_id"
            )

    def may_open(self, row: ThreadRow) -> bool:
        check = self.options.check_owner
        if check is None or row.user_id == self.user_id:
            return True
        if self.user_source == UserSource.PENDING:  # `get_state` and the like take no context.
            return check == "runs" or row.user_source == UserSource.CONTEXT
        is_from_context = self.user_source == UserSource.CONTEXT
        if row.user_source == UserSource.PENDING:
            return check == "runs" or is_from_context
        return is_from_context and row.user_id is None and row.user_source == UserSource.FORMAT_1

    def claims(self, row: ThreadRow) -> bool:
        """Say whether this is the first run on a thread that `update_state` began with no user."""
        return row.user_source == UserSource.PENDING and self.began is not None

    def config(self, checkpoint_id: str) -> RunnableConfig:
        """Return the config of a checkpoint in this run's thread and namespace."""
        configurable: dict[str, Any] = {
            "thread_id": self.thread_id,
            "checkpoint_ns": self.namespace,
            "checkpoint_id": checkpoint_id,
        }
        if self.options.check_owner and self.user_id and self.user_source == UserSource.CONFIG:
            thread_id = _ThreadIdWithUser(self.thread_id)
            thread_id.user_id = self.user_id
            configurable.update(thread_id=thread_id, user_id=self.user_id)
        return {"configurable": configurable}
