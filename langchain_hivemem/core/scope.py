"""Who is calling, and which records they may access.

The access rule is the same for threads, chat histories, notes and artifacts:

    A caller can access the records that its user owns. A run with no user can access the records
    that have no owner. A call outside a run that names no user comes from the application itself,
    and is unrestricted.

All of that holds within one *tenant*: a caller reaches only the records of its own tenant, and
having none counts as a tenant too. Only the application, if it names no tenant, reaches them all.

A chat history, note or artifact with no owner is also *shared*: any user may read it. But many apps
tell visitors apart by thread only, so under a hive a run with no user is a *visitor*, who shares
nothing with other threads, unless the hive has a `history_key` or `lookback_days`.

`Scope.allows` applies the rule to one record, and `Scope.where` applies it in SQL. Every listing,
count, deletion and export builds its SQL from a `Selection`, which includes that filter.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from langchain_hivemem.compat.runs import (
    calling_config,
    chat_history_of,
    configurable_of,
    current_config,
    is_history_wrapper,
    run_context,
    run_start,
)
from langchain_hivemem.core.arguments import identifier, optional
from langchain_hivemem.core.clock import machine_now
from langchain_hivemem.database.sql import Sql, either, every
from langchain_hivemem.database.users import Owned
from langchain_hivemem.errors import AccessError

NO_USER = NO_TENANT = ""
"""The columns of a record with no owner or tenant. Unlike NULL, this can be matched by equality."""


@dataclass(frozen=True)
class Scope:
    """The caller. The default is the application itself, outside any run."""

    user_id: str | None = None
    tenant_id: str | None = None
    thread_id: str | None = None
    """In a chain that names no thread, this is the id of its stored chat history."""
    history_key: str | None = None
    temporary: bool = False
    """The run asks for a thread that is never replayed, searched or learned from."""
    in_run: bool = False
    started_at: int | None = None
    """When the run started, by the machine's clock. It is compared with when users were erased."""
    user_in_context: bool = False
    """The user or tenant came from a `context` only, which a call like `get_state` cannot pass."""
    is_visitor: bool = False
    """The run has no user, and reaches only the records of its own thread or its history key."""

    @classmethod
    def of(cls, config: Mapping[str, Any] | None) -> Self:
        """Read the caller from a config and its context. A model cannot change either of them."""
        configurable = configurable_of(config)
        configured, in_context = _read_id(config, "user_id")
        configured_tenant, context_tenant = _read_id(config, "tenant_id")
        thread_id, started_at = configurable.get("thread_id"), run_start(config)
        if thread_id in (None, ""):
            thread_id = getattr(chat_history_of(config), "_session_id", None)
        return cls(
            user_id=configured or in_context,
            tenant_id=configured_tenant or context_tenant,
            thread_id=None if thread_id in (None, "") else str(thread_id),
            history_key=optional(identifier, configurable.get("history_key"), "history_key"),
            temporary=bool(configurable.get("temporary")),
            in_run=started_at is not None,
            started_at=started_at,
            user_in_context=bool(in_context and not configured)
            or bool(context_tenant and not configured_tenant),
        )

    @classmethod
    def current(cls) -> Self:
        """Return the caller of the graph or chain that this code is running in, if any.

        A chain counts as a run when its config names a thread or a chat history. LangChain does
        not record when a chain started, so the time of this call is used.
        """
        if (config := current_config()) is None:
            return cls()
        scope = cls.of(config)
        if scope.in_run:
            return scope
        in_run = scope.thread_id is not None or is_history_wrapper(config)
        return replace(scope, in_run=in_run, started_at=machine_now())

    @property
    def is_unrestricted(self) -> bool:
        """Whether the application is calling. It is still limited to a tenant that it names."""
        return self.user_id is None and not self.in_run

    def configurable(self) -> dict[str, Any]:
        """Return the keys of a config that name the same caller."""
        return {
            "user_id": self.user_id,
            "tenant_id": self.tenant_id,
            "history_key": self.history_key,
        }

    def restricted(self) -> Self:
        """Return this scope as a run's. Use it for anything that a model reads or asks for."""
        return self if self.in_run else replace(self, in_run=True)

    def acting_for(self, user_id: object, tenant_id: object = None) -> Self:
        """Return this scope for a call that may name a user or a tenant. A run has only its own."""
        named = replace(
            self,
            user_id=optional(identifier, user_id, "user_id") or self.user_id,
            tenant_id=optional(identifier, tenant_id, "tenant_id") or self.tenant_id,
        )
        if not self.allows(named):
            raise AccessError(
                "a run can act only for its own user and tenant; make this call outside the run"
            )
        return named

    def with_default(self, owner: Owned, holder: str | None = None) -> Self:
        """Return this scope with the user and tenant that an object was given, if it has none.

        If `holder` names that object, it is an error for the two to differ. Otherwise an object of
        another tenant gives no default, because its user's id is another person's in this tenant.
        """
        for name in ("user_id", "tenant_id") if holder else ():
            given, own = getattr(owner, name), getattr(self, name)
            if given and own and given != own:
                raise AccessError(
                    f"{holder} has the {name} {given!r}, which is not the current run's; "
                    f"create one with no {name}, or make this call outside the run"
                )
        if self.tenant_id and owner.tenant_id not in (None, self.tenant_id):
            return self
        return replace(
            self, user_id=self.user_id or owner.user_id, tenant_id=self.tenant_id or owner.tenant_id
        )

    def as_owner(self, record: Owned) -> Self:
        """Return this scope with a record's user and tenant. The caller must check its access."""
        return replace(self, user_id=record.user_id, tenant_id=record.tenant_id)

    def describe(self) -> str:
        """Return the caller as an error message names it."""
        caller = f"user {self.user_id!r}" if self.user_id else "a run with no user_id"
        return f"{caller} of tenant {self.tenant_id!r}" if self.tenant_id else caller

    def as_visitor(self, separates_visitors: bool) -> Self:
        """Return this scope under a hive, which may keep the runs that have no user apart."""
        is_visitor = separates_visitors and self.in_run and self.user_id is None
        return replace(self, is_visitor=True) if is_visitor else self

    def require_user(self, is_required: bool) -> Self:
        """Return this scope, or raise `AccessError` if it has no user and needs one."""
        if is_required and self.user_id is None:
            raise AccessError(
                "require_user is set, but this run has no user_id; "
                'pass one in its context, or in its config: {"configurable": {"user_id": ...}}'
            )
        return self

    def allows(self, record: Owned, *, shared: bool = False, strict: bool = False) -> bool:
        """Apply the access rule to one record.

        Args:
            shared: If the record has no owner, every user may access it.
            strict: The application is not exempt, and has to name the record's owner too.
        """
        if self.is_unrestricted and not strict:
            return self.allows_tenant_of(record)
        if record.tenant_id != self.tenant_id:
            return False
        if self.is_visitor and not self.shares_thread_with(record):
            return False
        return record.user_id == self.user_id or (shared and record.user_id is None)

    def allows_tenant_of(self, record: Owned) -> bool:
        """Return whether this caller may reach a record's tenant, whoever owns the record."""
        if self.is_unrestricted and self.tenant_id is None:
            return True
        return record.tenant_id == self.tenant_id

    def shares_thread_with(self, record: object) -> bool:
        """Return whether a record is from this caller's thread, or has its history key."""
        is_same_key = self.history_key and getattr(record, "history_key", None) == self.history_key
        return bool(is_same_key) or getattr(record, "thread_id", None) == self.thread_id

    def where(self, *, shared: bool = False) -> Sql:
        """Return the access rule as a SQL condition on the columns `tenant_id` and `user_id`."""
        if self.is_unrestricted:
            return ("tenant_id = ?", [self.tenant_id]) if self.tenant_id else ("TRUE", [])
        tenant = self.tenant_id or NO_TENANT
        if shared and self.user_id is not None:
            return "tenant_id = ? AND user_id IN (?, ?)", [tenant, self.user_id, NO_USER]
        return "tenant_id = ? AND user_id = ?", [tenant, self.user_id or NO_USER]


@dataclass(frozen=True)
class Selection:
    """The records that a caller may access and that match every field that is not None."""

    scope: Scope
    user_id: str | None = None
    """A user of `tenant_id`, or else of the caller's own tenant, or else of none."""
    tenant_id: str | None = None
    key: str | None = None
    """The record's own id, such as a session id."""
    thread_id: str | None = None
    history_key: str | None = None
    temporary: bool | None = None
    single_user: bool | None = None
    """No user other than its owner has written to the thread."""
    used_since: int | None = None
    idle_since: int | None = None
    live_at: int | None = None
    """The record has not expired by this time."""
    expired_at: int | None = None
    """The record has expired by this time."""

    def where(self, conditions: Mapping[str, str], *, shared: bool = False) -> Sql:
        """Return the SQL condition for one table, given that table's condition for each field.

        A field that the table has no condition for matches nothing. So deleting by history key,
        for example, cannot delete every row of a table that does not store the key.
        """
        parts = [self.scope.where(shared=shared)]
        if self.user_id is not None or self.tenant_id is not None:
            parts.append(("tenant_id = ?", [self.tenant_id or self.scope.tenant_id or NO_TENANT]))
        if self.scope.is_visitor:
            own = {"thread_id": self.scope.thread_id, "history_key": self.scope.history_key}
            choices: list[Sql] = [
                (conditions[name], [value]) for name, value in own.items() if value
            ]
            parts.append(either(choices))
        for name in _FILTERS:
            if (value := getattr(self, name)) is not None:
                condition = conditions.get(name, "FALSE")
                parameter = int(value) if isinstance(value, bool) else value
                parts.append((condition, [parameter] * condition.count("?")))
        return every(parts)


_FILTERS = [field.name for field in fields(Selection) if field.name not in ("scope", "tenant_id")]


def _read_id(config: Mapping[str, Any] | None, name: str) -> tuple[str | None, str | None]:
    """Return a run's `user_id` or `tenant_id` as its config has it, and as its context does.

    A run that has neither takes that of the run that started it, which counts as its context's.
    It does not take the user of another tenant, because the same id is then another person's.
    """
    configurable, context = configurable_of(config), run_context(config)
    value = configurable.get(name)
    # LangGraph Server sets both of these to "" when it has no authentication.
    is_unset = name == "user_id" and value == "" == configurable.get("langgraph_auth_user_id")
    configured = None if is_unset else optional(identifier, value, name)
    value = context.get(name) if isinstance(context, Mapping) else getattr(context, name, None)
    # A context schema often uses "" as its default for none.
    in_context = None if value in (None, "") else identifier(value, f"the context's {name}")
    if configured and in_context and configured != in_context:
        raise AccessError(
            f"this run's config has the {name} {configured!r}, and its context has "
            f"{in_context!r}; pass one of them, or the same in both"
        )
    caller = None if configured or in_context else calling_config(config)
    if caller and (
        name == "tenant_id" or _id_of(config, "tenant_id") == _id_of(caller, "tenant_id")
    ):
        in_context = _id_of(caller, name)
    return configured, in_context


def _id_of(config: Mapping[str, Any] | None, name: str) -> str | None:
    return next(filter(None, _read_id(config, name)), None)
