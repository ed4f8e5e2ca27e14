"""Moving everything from LangGraph's savers and stores, or another location, into the location."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from langchain_hivemem.checkpoints import importing
from langchain_hivemem.checkpoints.importing import source_for
from langchain_hivemem.checkpoints.runs import SaverOptions
from langchain_hivemem.compat.serializer import passthrough_serializer
from langchain_hivemem.core.arguments import identifier, optional
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.database import inspect_location, users
from langchain_hivemem.database.database import backend_for, resolve_location
from langchain_hivemem.database.migrations import FORMAT
from langchain_hivemem.database.sqlite import FILE_NAME, SIZE
from langchain_hivemem.errors import ArgumentError, HiveMemError, StorageError
from langchain_hivemem.store import importing as items
from langchain_hivemem.store.catalog import Catalog
from langchain_hivemem.transfer import rows as copying
from langchain_hivemem.transfer.rows import Tables, Tally
from langchain_hivemem.utils.batches import Progress
from langchain_hivemem.utils.text import redact, redact_message

# The conditions leave out what is being written or deleted.
HISTORIES = Tables("history_sessions", "session_id", {"history_messages": "session"})
ARTIFACTS = Tables(
    "artifacts", "namespace", {"artifact_chunks": "namespace"}, "memory != ''", can_grow=False
)
_SAVER_TABLES = ("checkpoints", "writes", "checkpoint_blobs", "checkpoint_writes")
_STORE_TABLES = ("store", "store_vectors")


@dataclass
class Migrated:
    source: str
    target: str
    source_size: int = 0
    target_size: int = 0
    tallies: dict[str, Tally] = field(default_factory=dict)


@dataclass(frozen=True)
class _Official:
    """A database that LangGraph's savers and stores may have written, open for reading only."""

    dialect: str
    connection: Any
    tables: set[str]
    size: int

    def open(self, package: str, kind: str, **options: Any) -> Any:
        try:
            module = import_module(f"langgraph.{package}.{self.dialect}")
        except ImportError as error:
            raise HiveMemError(
                "reading that source needs the package that wrote it; "
                f"install it with: pip install langgraph-checkpoint-{self.dialect}"
            ) from error
        return getattr(module, f"{self.dialect.title()}{kind}")(self.connection, **options)


def migrate(source: str, history_key: str | None, *, upgrade: bool, progress: Progress) -> Migrated:
    """Copy what the location lacks. `history_key` is for LangGraph's threads that have none."""
    place = resolve_location(source)
    if isinstance(place, Path) and place.name == FILE_NAME:
        place = place.parent
    is_file = isinstance(place, Path) and place.is_file()
    name, is_target = redact(str(place)), place == resolve_location(None)
    stored = None if is_file or is_target else inspect_location(place)
    if stored and 0 < stored.format < FORMAT and not upgrade:
        raise ArgumentError(
            f"{name} has format {stored.format}, and reading it would upgrade it to {FORMAT}; back "
            "it up, stop its workers and pass --upgrade-source, or migrate from a copy"
        )
    with _official(place) as official:
        if not official and not (stored and stored.format):
            reason = (
                "is the location itself" if is_target else "holds no threads, items or location"
            )
            raise ArgumentError(
                f"{name} {reason}; give a SQLite file or a PostgreSQL URL of LangGraph's savers "
                "and stores, or another location"
            )
        options = SaverOptions(history_key=optional(identifier, history_key, "history_key"))
        with closing(Storage(None)) as target:
            target.progress = progress
            done = Migrated(name, target.database.name)
            if official:
                done.source_size += official.size
                _from_official(official, target, options, done.tallies)
            if stored and stored.format:
                done.source_size += stored.size
                with closing(Storage(place)) as location:
                    _from_location(location, target, done.tallies)
    done.target_size = inspect_location(None).size
    return done


def _from_official(
    source: _Official, target: Storage, options: SaverOptions, tallies: dict[str, Tally]
) -> None:
    if "checkpoints" in source.tables:
        serde = passthrough_serializer()
        tallies["threads"] = importing.import_threads(
            source_for(source.open("checkpoint", "Saver", serde=serde)),
            target.database,
            options,
            JsonPlusSerializer(),
            checking_serde=serde,
            progress=target.progress,
        )
    if "store" in source.tables:
        tallies["items"] = items.copy(Catalog(target), source.open("store", "Store"))


def _from_location(source: Storage, target: Storage, tallies: dict[str, Tally]) -> None:
    old, new, progress = source.database, target.database, target.progress
    copied = {
        "threads": importing.copy_threads(old, new, progress),
        "histories": copying.copy(old, new, HISTORIES, "Histories", progress),
        "artifacts": copying.copy(old, new, ARTIFACTS, "Artifacts", progress),
    }
    copying.copy_table(old, new, "learning_queue")
    copied["items"] = items.copy(Catalog(target), Catalog(source))
    with new.write() as tx:
        users.record_all(tx)  # Notes and queued messages were copied without their users.
    for name, tally in copied.items():
        tallies[name] = tallies.get(name, Tally()) + tally


@contextmanager
def _official(place: object) -> Iterator[_Official | None]:
    """Open a file or a URL. Give None if it has no table of LangGraph's."""
    if isinstance(place, str):
        opened = _postgres(place)
    elif isinstance(place, Path) and place.is_file():
        opened = _sqlite(place)
    else:
        yield None
        return
    with closing(opened.connection):
        yield opened if opened.tables & {"checkpoints", "store"} else None


def _sqlite(file: Path) -> _Official:
    def authorize(action: int, name: str | None, *_: object) -> int:
        # The saver asks for WAL mode even to read, which fails on a backup that is not in it.
        is_switch = (action, name) == (sqlite3.SQLITE_PRAGMA, "journal_mode")
        return sqlite3.SQLITE_IGNORE if is_switch else sqlite3.SQLITE_OK

    try:
        connection = sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True, isolation_level=None)
        tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
        [(size,)] = connection.execute(SIZE)
    except sqlite3.Error as error:
        raise StorageError(f"cannot read {file} as a SQLite database: {error}") from None
    connection.set_authorizer(authorize)
    if "threads" in tables and "checkpoint_blocks" in tables:
        connection.close()
        raise ArgumentError(
            f"{file} is a location's database; put it in a folder as {FILE_NAME}, and give that"
        )
    return _Official("sqlite", connection, tables, size)


def _postgres(url: str) -> _Official:
    """LangGraph's tables are in the schema that `?schema=` names, or else on the search path."""
    backend_for(url)  # It checks the schema's name, and says how to install a missing driver.
    import psycopg
    from psycopg.rows import dict_row

    base, _, query = url.partition("?")
    options: dict[str, Any] = {"connect_timeout": 10} | dict(parse_qsl(query))
    schema = options.pop("schema", None)
    try:
        connection = psycopg.connect(
            base, autocommit=True, prepare_threshold=None, row_factory=dict_row, **options
        )
        if schema:
            connection.execute(f'SET search_path TO "{schema}"')
        # A role with the name of a location's schema has that first on its path, and the location
        # has a table `checkpoints` too.
        connection.execute(
            "SELECT set_config('search_path',"
            " COALESCE(string_agg(quote_ident(name), ','), ''), FALSE)"
            " FROM unnest(current_schemas(FALSE)) AS name"
            " WHERE to_regclass(quote_ident(name) || '.checkpoint_blocks') IS NULL"
        )
        sizes = connection.execute(
            "SELECT name, pg_total_relation_size(to_regclass(name)) AS size"
            " FROM unnest(%s::text[]) AS name WHERE to_regclass(name) IS NOT NULL",
            [[*_SAVER_TABLES, *_STORE_TABLES]],
        ).fetchall()
    except psycopg.Error as error:
        reason = redact_message(" ".join(str(error).split()), url)
        raise StorageError(f"cannot read {redact(url)}: {reason}") from None
    return _Official(
        "postgres", connection, {row["name"] for row in sizes}, sum(row["size"] for row in sizes)
    )
