"""Reading every item of another store, a few at a time and without changing it.

Copying the items of another store, with their dates and their expiry.
"""

import asyncio
import json
import sqlite3
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, closing, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import count
from typing import Any

from langgraph.store.base import BaseStore

from langchain_hivemem.compat.checkpoints import event_loop_of
from langchain_hivemem.core.clock import Clock
from langchain_hivemem.core.lifecycle import UserErased
from langchain_hivemem.errors import ArgumentError, StorageError
from langchain_hivemem.store import entries, queries
from langchain_hivemem.store.catalog import Catalog, Entries, Lookup, LookupResults, run_guard
from langchain_hivemem.store.entries import Namespace, NewItem
from langchain_hivemem.transfer.rows import Tally
from langchain_hivemem.utils.batches import Progress, batched, batched_by_size
from langchain_hivemem.utils.text import json_from_stored, json_to_stored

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


_BATCH_BYTES = 100_000


def copy(catalog: Catalog, source: BaseStore | Catalog, fields: Sequence[str] = ("$",)) -> Tally:
    """Copy the items that have not expired. Another catalog's keep the texts they are found by.

    Of two versions of an item, the later one is kept.
    """
    now, copied, progress = catalog.clock.now(), Tally(), catalog.storage.progress
    given = _of_catalog(source, now) if isinstance(source, Catalog) else _of(source, fields, now)
    # A listing gives the last written first, so they are written in the order of their dates. They
    # wait for that in a temporary file, which SQLite deletes.
    with closing(sqlite3.connect("")) as spool, suppress(UserErased):
        try:
            total = _spool(spool, given, progress)
            rows = spool.execute("SELECT item FROM items ORDER BY updated_at, rowid")
            for batch in batched_by_size((row[0] for row in rows), len, _BATCH_BYTES):
                progress("Copying items", copied.new + copied.known, total)
                new = _write(catalog, [_unspooled(row) for row in batch])
                copied = Tally(copied.new + new, copied.known + len(batch) - new)
        except sqlite3.Error as error:
            raise StorageError(
                f"cannot sort the items in a temporary file: {error}; free some space, "
                "or set TMPDIR, and import again"
            ) from None
        progress("Copying items", total, total)
    return copied


def _of(source: BaseStore, fields: Sequence[str], now: int) -> Iterator[NewItem]:
    for item in read(source):
        if item.expires_at is not None and item.expires_at <= now:
            continue
        try:
            yield replace(
                entries.make_item(item.namespace, item.key, item.value, fields),
                ttl=entries.parse_minutes(item.ttl_minutes),
                created_at=item.created_at,
                updated_at=item.updated_at,
                expires_at=item.expires_at,
            )
        except ArgumentError as error:
            raise ArgumentError(
                f"the item {item.key!r:.100} in {item.namespace} cannot be stored: {error}. "
                "Nothing was imported."
            ) from None


def _of_catalog(source: Catalog, now: int) -> Iterator[NewItem]:
    for batch in batched(queries.stream_items(source.database, [()], now), 100):
        with source.database.read() as tx:
            texts = queries.texts_of(tx, [item.id for item in batch])
        for item in batch:
            if item.id in texts:
                times = item.ttl, item.created_at, item.updated_at, item.expires_at
                yield NewItem(item.namespace, item.key, item.value, texts[item.id], *times)


def _spool(spool: sqlite3.Connection, given: Iterable[NewItem], progress: Progress) -> int:
    spool.execute("CREATE TABLE items (address BLOB UNIQUE, updated_at INTEGER, item BLOB)")
    for number, item in enumerate(given):
        if number % 1000 == 0:
            progress("Reading items", number, 0)
        address, whole = json_to_stored([item.namespace, item.key]), json_to_stored(vars(item))
        spool.execute("REPLACE INTO items VALUES (?, ?, ?)", (address, item.updated_at, whole))
    return int(spool.execute("SELECT COUNT(*) FROM items").fetchone()[0])


def _unspooled(row: bytes) -> NewItem:
    fields = json_from_stored(row)
    return NewItem(**fields | {"namespace": tuple(fields["namespace"])})


def _write(catalog: Catalog, batch: Sequence[NewItem]) -> int:
    """Write the items that the catalog lacks or has an older version of. Count the first kind."""
    keys: defaultdict[Namespace, set[str]] = defaultdict(set)
    for item in batch:
        keys[item.namespace].add(item.key)
    new = 0

    def plan(found: LookupResults) -> Entries:
        nonlocal new
        there = {(i.namespace, i.key): i.updated_at for each in found.values() for i in each}
        new = len(batch) - len(there)
        return {
            (item.namespace, item.key): item
            for item in batch
            if there.get((item.namespace, item.key), queries.INCLUDE_EXPIRED)
            < (item.updated_at or 0)
        }

    catalog.revise({namespace: Lookup(keys[namespace]) for namespace in keys}, plan, run_guard())
    return new
