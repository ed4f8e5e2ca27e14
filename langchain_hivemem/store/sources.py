"""Reading every item of another store, a few at a time and without changing it."""

import asyncio
import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import count
from typing import Any

from langgraph.store.base import BaseStore

from langchain_hivemem.compat.checkpoints import event_loop_of
from langchain_hivemem.core.clock import Clock
from langchain_hivemem.errors import ArgumentError, StorageError
from langchain_hivemem.store.namespaces import Namespace

_PAGE = 200
_SQL_STORES = {
    ("langgraph.store.sqlite.base", "BaseSqliteStore"): "?",
    ("langgraph.store.postgres.base", "BasePostgresStore"): "%s",
}


@dataclass(frozen=True)
class SourceItem:
    namespace: Namespace
    key: str
    value: object
    created_at: int
    updated_at: int
    ttl_minutes: float | None = None
    expires_at: int | None = None


def read(source: BaseStore) -> Iterator[SourceItem]:
    """Yield each item at least once, in any order."""
    loop = event_loop_of(source)
    if loop and _runs_here(loop):
        raise ArgumentError(
            "an async store cannot be read from its own event loop; "
            "call await asyncio.to_thread(store.import_from, source)"
        )
    for (module, name), mark in _SQL_STORES.items():
        if module in sys.modules and isinstance(source, getattr(sys.modules[module], name)):
            return _from_table(lambda *query: _fetch(source, loop, *query), mark)
    return _from_searches(source)


def _from_searches(source: BaseStore) -> Iterator[SourceItem]:
    def pages(ask: Callable[..., Sequence[Any]], *prefix: Namespace, **options: Any) -> Any:
        # A store may cap a page below the limit, so only an empty one is the last.
        offset = 0
        while page := ask(*prefix, limit=_PAGE, offset=offset, **options):
            offset += len(page)
            yield from page

    for root in pages(source.list_namespaces, max_depth=1):
        for item in pages(source.search, root, refresh_ttl=False):
            times = _stamp(item.created_at), _stamp(item.updated_at)
            yield SourceItem(tuple(item.namespace), item.key, item.value, *times)


def _from_table(
    fetch: Callable[[str, Sequence[str]], list[Mapping[str, Any]]], mark: str
) -> Iterator[SourceItem]:
    """Read the table itself: items do not show their expiry, and pages of a search can overlap."""
    after: Sequence[str] = ()
    for number in count():
        where = f"WHERE (prefix, key) > ({mark}, {mark})" if number else ""
        if not (
            rows := fetch(f"SELECT * FROM store {where} ORDER BY prefix, key LIMIT {_PAGE}", after)
        ):
            return
        after = rows[-1]["prefix"], rows[-1]["key"]
        yield from map(_from_row, rows)


def _from_row(row: Mapping[str, Any]) -> SourceItem:
    namespace, key, value = tuple(row["prefix"].split(".")), row["key"], row["value"]
    try:
        value = json.loads(value) if isinstance(value, str | bytes) else value
    except (UnicodeDecodeError, json.JSONDecodeError):
        raise StorageError(f"the source's item {key!r} in {namespace} is damaged") from None
    # An old table has no columns for expiry.
    expiry = row.get("expires_at") and _stamp(row["expires_at"])
    times = _stamp(row["created_at"]), _stamp(row["updated_at"])
    return SourceItem(namespace, key, value, *times, row.get("ttl_minutes"), expiry)


def _fetch(
    source: Any, loop: asyncio.AbstractEventLoop | None, sql: str, parameters: Sequence[str]
) -> list[Mapping[str, Any]]:
    """Run a query on the store's connection or pool. Its own methods would first set it up."""
    is_pool = hasattr(source.conn, "getconn")

    async def ask() -> tuple[Any, Any]:
        async with source.lock, AsyncExitStack() as stack:
            connection = source.conn
            if is_pool:
                connection = await stack.enter_async_context(connection.connection())
            cursor = await connection.execute(sql, parameters)
            return await cursor.fetchall(), cursor.description

    try:
        if loop:
            rows, columns = asyncio.run_coroutine_threadsafe(ask(), loop).result()
        else:
            with source.lock, ExitStack() as stack:
                connection = (
                    stack.enter_context(source.conn.connection()) if is_pool else source.conn
                )
                cursor = connection.execute(sql, parameters)
                rows, columns = cursor.fetchall(), cursor.description
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise StorageError(f"cannot read the source's table of items: {reason}") from error
    names = [column[0] for column in columns]
    return [row if isinstance(row, dict) else dict(zip(names, row, strict=True)) for row in rows]


def _runs_here(loop: asyncio.AbstractEventLoop) -> bool:
    try:
        return asyncio.get_running_loop() is loop
    except RuntimeError:
        if not loop.is_running():
            raise ArgumentError("the async store's event loop is not running") from None
        return False


def _stamp(moment: datetime | str) -> int:
    """`SqliteStore` keeps UTC, and does not say so."""
    moment = datetime.fromisoformat(moment) if isinstance(moment, str) else moment
    return Clock().stamp(moment if moment.tzinfo else moment.replace(tzinfo=UTC))
