"""Reading other checkpointers and stores, a little at a time and without changing them.

Any saver or store is read through its public methods. LangGraph's SQLite and PostgreSQL ones are
also queried directly, where those methods would use too much memory or leave something out.
"""

import asyncio
import json
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, nullcontext
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property, partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.store.base import BaseStore

from langchain_hivemem.compat.checkpoints import TranscriptRef, event_loop_of
from langchain_hivemem.core.clock import Clock
from langchain_hivemem.errors import ArgumentError, StorageError

_PAGE_SIZE = 200
_SQL_SAVER_MODULES = ("langgraph.checkpoint.sqlite", "langgraph.checkpoint.postgres")
# The module and base class of each of LangGraph's SQL stores, and its driver's placeholder.
_SQL_STORES = [
    ("langgraph.store.sqlite.base", "BaseSqliteStore", "?"),
    ("langgraph.store.postgres.base", "BasePostgresStore", "%s"),
]


class SaverReader:
    """Reads any checkpointer, through its public methods."""

    def __init__(self, saver: BaseCheckpointSaver[Any]) -> None:
        self.saver = saver

    @staticmethod
    def of(saver: BaseCheckpointSaver[Any]) -> "SaverReader":
        """Return the reader that suits a saver."""
        is_sql_saver = any(base.__module__ in _SQL_SAVER_MODULES for base in type(saver).__mro__)
        return _SqlSaverReader(saver) if is_sql_saver else SaverReader(saver)

    def thread_ids(self) -> list[str]:
        return sorted(self._configs_by_thread)

    def configs(self, thread_id: str) -> list[RunnableConfig]:
        """Return the config of each checkpoint in a thread and its subgraphs, oldest first."""
        configs = self._configs_by_thread[thread_id]
        return sorted(configs, key=lambda config: config["configurable"]["checkpoint_id"])

    def checkpoints(self, thread_id: str) -> Iterator[CheckpointTuple]:
        """Yield a thread's checkpoints, oldest first, with each transcript's messages loaded."""
        for saved in filter(None, map(self.saver.get_tuple, self.configs(thread_id))):
            values = saved.checkpoint["channel_values"]
            for channel, value in values.items():
                if isinstance(value, TranscriptRef):
                    transcript = self.saver.get_transcript(config=saved.config, ref=value)
                    values[channel] = [entry.value for entry in transcript.entries]
            yield saved

    @cached_property
    def _configs_by_thread(self) -> dict[str, list[RunnableConfig]]:
        configs = defaultdict(list)
        try:
            for saved in self.saver.list(None):
                configs[str(saved.config["configurable"]["thread_id"])].append(saved.config)
        except asyncio.InvalidStateError:
            raise ArgumentError(
                "an async saver cannot be read from its own event loop; "
                "call await asyncio.to_thread(saver.import_from, source)"
            ) from None
        return configs


class _SqlSaverReader(SaverReader):
    """Reads LangGraph's SQL savers, whose `list` would load or sort every state at once."""

    def thread_ids(self) -> list[str]:
        rows = self._query("SELECT DISTINCT thread_id FROM checkpoints")
        return [thread_id for (thread_id,) in rows]

    def configs(self, thread_id: str) -> list[RunnableConfig]:
        sql = "SELECT checkpoint_id, checkpoint_ns FROM checkpoints WHERE thread_id = ?"
        return [
            {"configurable": {"thread_id": thread_id, "checkpoint_ns": ns, "checkpoint_id": id_}}
            for id_, ns in sorted(self._query(sql, thread_id))
        ]

    def _query(self, sql: str, *parameters: str) -> list[tuple[Any, ...]]:
        saver: Any = self.saver
        if hasattr(saver, "cursor"):  # Only the SQLite saver has this method.
            with saver.cursor(transaction=False) as cursor:
                return list(map(tuple, cursor.execute(sql, parameters)))
        from psycopg.rows import tuple_row

        is_pool = not hasattr(saver.conn, "cursor")
        with (
            saver.conn.connection() if is_pool else nullcontext(saver.conn) as connection,
            connection.cursor(row_factory=tuple_row) as cursor,
        ):
            return list(cursor.execute(sql.replace("?", "%s"), parameters).fetchall())


@dataclass(frozen=True)
class SourceItem:
    """An item of another store. Its times are in microseconds since the epoch."""

    namespace: tuple[str, ...]
    key: str
    value: object
    created_at: int
    updated_at: int
    ttl_minutes: float | None = None
    expires_at: int | None = None


def read_store(store: BaseStore) -> Iterator[SourceItem]:
    """Yield each item of a store at least once, in any order."""
    if loop := event_loop_of(store):
        _check_loop_is_usable(loop)
    for module, base, placeholder in _SQL_STORES:
        if module in sys.modules and isinstance(store, getattr(sys.modules[module], base)):
            return _read_store_table(store, placeholder)
    return _search_store(store)


def parse_utc(moment: datetime | str) -> datetime:
    """Return an aware time. One that has no time zone is in UTC, as `SqliteStore` writes it."""
    moment = datetime.fromisoformat(moment) if isinstance(moment, str) else moment
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _timestamp(moment: datetime | str) -> int:
    return Clock().stamp(parse_utc(moment))


def _check_loop_is_usable(loop: asyncio.AbstractEventLoop) -> None:
    """Raise if waiting for a call on an async store's event loop would block forever."""
    try:
        current_loop = asyncio.get_running_loop()
    except RuntimeError:
        current_loop = None
    if loop is current_loop:
        raise ArgumentError(
            "an async store cannot be read from its own event loop; "
            "call await asyncio.to_thread(store.import_from, source)"
        )
    if not loop.is_running():
        raise ArgumentError(
            "the async store's event loop is not running; import while the store is open"
        )


def _search_store(store: BaseStore) -> Iterator[SourceItem]:
    for root in _all_pages(partial(store.list_namespaces, max_depth=1)):
        for item in _all_pages(partial(store.search, root, refresh_ttl=False)):
            yield SourceItem(
                namespace=tuple(item.namespace),
                key=item.key,
                value=item.value,
                created_at=_timestamp(item.created_at),
                updated_at=_timestamp(item.updated_at),
            )


def _all_pages(get_page: Callable[..., Sequence[Any]]) -> Iterator[Any]:
    # A store may return fewer than `limit`, so only an empty page marks the end.
    offset = 0
    while page := get_page(limit=_PAGE_SIZE, offset=offset):
        offset += len(page)
        yield from page


def _read_store_table(store: BaseStore, placeholder: str) -> Iterator[SourceItem]:
    """Query the table, because items do not show their expiry and a search's pages can overlap."""
    sql = f"SELECT * FROM store {{}} ORDER BY prefix, key LIMIT {_PAGE_SIZE}"
    next_page = sql.format(f"WHERE (prefix, key) > ({placeholder}, {placeholder})")
    rows = _query_store(store, sql.format(""), ())
    while rows:
        yield from map(_parse_item, rows)
        rows = _query_store(store, next_page, (rows[-1]["prefix"], rows[-1]["key"]))


def _parse_item(row: Mapping[str, Any]) -> SourceItem:
    namespace, key, value = tuple(row["prefix"].split(".")), row["key"], row["value"]
    try:
        value = json.loads(value) if isinstance(value, str | bytes) else value
    except (UnicodeDecodeError, json.JSONDecodeError):
        raise StorageError(
            f"the source's item {key!r} in {namespace} is damaged; delete it, and import again"
        ) from None
    return SourceItem(
        namespace=namespace,
        key=key,
        value=value,
        created_at=_timestamp(row["created_at"]),
        updated_at=_timestamp(row["updated_at"]),
        # Tables that early versions of LangGraph created lack these two columns.
        ttl_minutes=row.get("ttl_minutes"),
        expires_at=_timestamp(row["expires_at"]) if row.get("expires_at") else None,
    )


def _query_store(store: Any, sql: str, parameters: Sequence[str]) -> list[Mapping[str, Any]]:
    """Run a query on the store's connection or pool. Its own methods would create its tables."""
    is_pool = hasattr(store.conn, "getconn")

    def query() -> tuple[Any, Any]:
        with store.lock, ExitStack() as stack:
            connection = stack.enter_context(store.conn.connection()) if is_pool else store.conn
            cursor = connection.execute(sql, parameters)
            return cursor.fetchall(), cursor.description

    async def aquery() -> tuple[Any, Any]:
        async with store.lock, AsyncExitStack() as stack:
            connection = store.conn
            if is_pool:
                connection = await stack.enter_async_context(connection.connection())
            cursor = await connection.execute(sql, parameters)
            return await cursor.fetchall(), cursor.description

    try:
        if loop := event_loop_of(store):
            rows, columns = asyncio.run_coroutine_threadsafe(aquery(), loop).result()
        else:
            rows, columns = query()
    except Exception as error:  # Each driver has its own exception classes.
        reason = str(error).strip().partition("\n")[0]
        raise StorageError(f"cannot read the source's table of items: {reason}") from error
    names = [column[0] for column in columns]
    return [row if isinstance(row, dict) else dict(zip(names, row, strict=True)) for row in rows]
