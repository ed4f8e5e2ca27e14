"""The saver's options, and what it reads from the config of each call."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from langchain_core.runnables import RunnableConfig

from langchain_hivemem.compat.runs import (
    configurable_of,
    current_config,
    is_new_subgraph_call,
    is_run,
)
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
        """Whether a run with no user may recall other threads that have no owner.

        Many apps tell visitors apart by thread only, so this has to be asked for explicitly.
        """
        return self.history_key is not None or self.lookback_days is not None

    @property
    def default_history_key(self) -> str | None:
        return self.history_key or self.project

    @property
    def separates_visitors(self) -> bool:
        return self.project is not None and not self.links_anonymous_threads

    def current_scope(self, user_id: object = None, tenant_id: object = None) -> Scope:
        """Return the caller of a listing or a deletion, or the user or tenant that it names."""
        return Scope.current().acting_for(user_id, tenant_id).as_visitor(self.separates_visitors)

    def check_user(self, scope: Scope) -> Scope:
        """Return `scope`, or raise `AccessError` if it needs a user and has none."""
        is_exempt = self.check_owner == "runs" and not scope.in_run
        return scope.require_user(self.require_user and not is_exempt)


@dataclass(frozen=True)
class SaverCall:
    """One call to the saver, from a graph's run or from a method such as `get_state`."""

    options: SaverOptions
    scope: Scope
    """The caller. If the config has no history key, this has the saver's."""
    thread_id: str
    namespace: str = ""
    checkpoint_id: str | None = None
    is_new_subgraph_call: bool = False
    """A node is calling a subgraph with new input, which discards its unfinished work."""
    is_in_anonymous_run: bool = False
    """The call is not a run's own, but a node or tool of a run with no user makes it."""
    is_import: bool = False
    """The checkpoint is from another saver, whose other threads may not be here."""

    @classmethod
    def of(cls, config: RunnableConfig, options: SaverOptions) -> "SaverCall":
        configurable, scope = configurable_of(config), Scope.of(config)
        if (thread_id := configurable.get("thread_id")) is None:
            raise ArgumentError(
                'the config has no thread_id; pass {"configurable": {"thread_id": ...}}'
            )
        namespace = configurable.get("checkpoint_ns") or ""
        if namespace and type(thread_id) is _ThreadIdWithUser and scope.user_id is None:
            scope = scope.as_owner(thread_id)
        if scope.history_key is None and options.default_history_key is not None:
            scope = replace(scope, history_key=options.default_history_key)
        return cls(
            options,
            scope=options.check_user(scope),
            thread_id=identifier(str(thread_id), "thread_id"),
            namespace=namespace,
            checkpoint_id=checkpoint_id_in(config),
            is_new_subgraph_call=is_new_subgraph_call(configurable),
        )

    def in_current_run(self) -> "SaverCall":
        """Give a `get_state` or `update_state` the user of the graph or chain that makes it."""
        if self.scope.in_run:
            return self
        run = Scope.current()
        if run.tenant_id and self.scope.tenant_id is None:
            scope = replace(self.scope, tenant_id=run.tenant_id, started_at=run.started_at)
            return replace(self, scope=scope).in_current_run()
        if not run.allows(replace(run, tenant_id=self.scope.tenant_id)):
            raise AccessError(
                "this call's tenant_id is not the current run's; make the call outside the run"
            )
        if run.user_id is None:
            return replace(self, is_in_anonymous_run=is_run(current_config()))
        if self.scope.user_id is None:
            scope = replace(self.scope, user_id=run.user_id, user_in_context=run.user_in_context)
            return replace(self, scope=replace(scope, started_at=run.started_at))
        if self.scope.user_id != run.user_id and self.options.check_owner:
            raise AccessError(
                "this call's user_id is not the current run's user; make the call outside the run"
            )
        return self

    @property
    def caller(self) -> Scope:
        """The scope whose access to an existing thread is checked."""
        return self.scope.restricted() if self.is_in_anonymous_run else self.scope

    def config(self, checkpoint_id: str) -> RunnableConfig:
        """Return the config of a checkpoint in this call's thread and namespace."""
        configurable: dict[str, Any] = {
            "thread_id": self.thread_id,
            "checkpoint_ns": self.namespace,
            "checkpoint_id": checkpoint_id,
        }
        user_id, tenant_id = self.scope.user_id, self.scope.tenant_id
        if self.options.check_owner and (user_id or tenant_id) and not self.scope.user_in_context:
            thread_id = _ThreadIdWithUser(self.thread_id)
            thread_id.user_id, thread_id.tenant_id = user_id, tenant_id
            named = {"thread_id": thread_id, "user_id": user_id, "tenant_id": tenant_id}
            configurable.update({key: value for key, value in named.items() if value})
        return {"configurable": configurable}


class _ThreadIdWithUser(str):
    """A thread id that carries the user whose access to the thread was checked.

    `get_state(subgraphs=True)` reads each subgraph with a new config, into which it copies the
    thread id but not `user_id`.
    """

    user_id: str | None
    tenant_id: str | None


def checkpoint_id_in(config: RunnableConfig | None) -> str | None:
    checkpoint_id = configurable_of(config).get("checkpoint_id")
    return identifier(checkpoint_id, "checkpoint_id") if checkpoint_id else None


def text_version(number: int) -> str:
    """Return a channel version in the form that LangGraph's own savers use, which sorts as text."""
    return f"{number:032}"
