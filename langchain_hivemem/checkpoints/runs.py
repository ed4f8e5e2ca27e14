"""Reading a config: the checkpoint that it names, and the run's user."""

from dataclasses import dataclass
from typing import Any

from langchain_core.runnables import RunnableConfig

from langchain_hivemem.checkpoints.storage.thread import Thread
from langchain_hivemem.compat.runs import is_new_subgraph_call
from langchain_hivemem.conventions.arguments import identifier
from langchain_hivemem.conventions.users import user_of
from langchain_hivemem.errors import AccessError, ArgumentError


@dataclass(frozen=True)
class SaverOptions:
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


class _ThreadIdWithUser(str):
    """A thread id that carries the user whose access to the thread was checked.

    `get_state(subgraphs=True)` reads each subgraph with a new config, into which it copies only
    the thread id, and not `user_id`.
    """

    user_id: str


@dataclass(frozen=True)
class Run:
    options: SaverOptions
    thread_id: str
    namespace: str
    checkpoint_id: str | None
    user_id: str | None
    history_key: str | None
    is_new_call: bool = False
    """A node is calling a subgraph with new input, which discards whatever it left unfinished."""

    @classmethod
    def of(cls, config: RunnableConfig, options: SaverOptions) -> "Run":
        configurable = config.get("configurable") or {}
        thread_id, key = configurable.get("thread_id"), configurable.get("history_key")
        if thread_id is None:
            raise ArgumentError(
                'the config has no thread_id; pass {"configurable": {"thread_id": ...}}'
            )
        namespace = configurable.get("checkpoint_ns") or ""
        inherited = (
            thread_id.user_id if namespace and type(thread_id) is _ThreadIdWithUser else None
        )
        return cls(
            options,
            identifier(str(thread_id), "thread_id"),
            namespace,
            checkpoint_id_in(config),
            user_of(config, required=options.require_user and not inherited) or inherited,
            options.history_key if key is None else identifier(key, "history_key"),
            is_new_subgraph_call(configurable),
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
            thread_id = _ThreadIdWithUser(self.thread_id)
            thread_id.user_id = self.user_id
            configurable.update(thread_id=thread_id, user_id=self.user_id)
        return {"configurable": configurable}
