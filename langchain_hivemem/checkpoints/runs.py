"""What a config says: which checkpoint it means, and whose run it is."""

from dataclasses import dataclass
from typing import Any

from langchain_core.runnables import RunnableConfig

from langchain_hivemem.arguments import identifier
from langchain_hivemem.checkpoints.storage.thread import Thread
from langchain_hivemem.errors import AccessError, ArgumentError
from langchain_hivemem.users import user_of

NO_USER = ""


@dataclass(frozen=True)
class Options:
    """What a saver was created with."""

    lookback_days: int | None
    history_key: str | None
    messages_key: str
    require_user: bool
    retention: int | None

    @property
    def guards_threads(self) -> bool:
        return self.lookback_days is not None or self.require_user


def checkpoint_id_in(config: RunnableConfig | None) -> str | None:
    found = ((config or {}).get("configurable") or {}).get("checkpoint_id")
    return identifier(found, "checkpoint_id") if found else None


class _OpenedThreadId(str):
    """A thread id that vouches for its user, in the configs that LangGraph makes from ours.

    `get_state(subgraphs=True)` reads each subgraph with a new config, into which it copies only
    this object.
    """

    user_id: str


@dataclass(frozen=True)
class Run:
    options: Options
    thread_id: str
    namespace: str
    checkpoint_id: str | None
    user_id: str
    history_key: str | None
    is_new_call: bool = False
    """A node is calling a subgraph with new input, which discards whatever it left unfinished."""

    @classmethod
    def of(cls, config: RunnableConfig, options: Options) -> "Run":
        configurable = config.get("configurable") or {}
        thread_id, key = configurable.get("thread_id"), configurable.get("history_key")
        if thread_id is None:
            raise ArgumentError(
                'the config has no thread_id; pass {"configurable": {"thread_id": ...}}'
            )
        namespace = configurable.get("checkpoint_ns") or ""
        vouched = thread_id.user_id if namespace and type(thread_id) is _OpenedThreadId else None
        return cls(
            options,
            identifier(str(thread_id), "thread_id"),
            namespace,
            checkpoint_id_in(config),
            user_of(config, required=options.require_user and not vouched) or vouched or NO_USER,
            options.history_key if key is None else identifier(key, "history_key"),
            "__pregel_task_id" in configurable and not configurable.get("__pregel_resuming"),
        )

    def check(self, thread: Thread) -> None:
        if self.options.guards_threads and thread.row.user_id != self.user_id:
            asked = f"user {self.user_id!r}" if self.user_id else "a run with no user_id"
            raise AccessError(
                f"thread {self.thread_id!r} does not belong to {asked}; "
                "pass the user_id that it began with, or use a new thread_id"
            )

    def config(self, checkpoint_id: str) -> RunnableConfig:
        """Return the config of a checkpoint in this run's thread and namespace."""
        configurable: dict[str, Any] = {
            "thread_id": self.thread_id,
            "checkpoint_ns": self.namespace,
            "checkpoint_id": checkpoint_id,
        }
        if self.options.guards_threads and self.user_id:
            thread_id = _OpenedThreadId(self.thread_id)
            thread_id.user_id = self.user_id
            configurable.update(thread_id=thread_id, user_id=self.user_id)
        return {"configurable": configurable}
