"""`hivemem migrate`: copying all that a source holds into the configured location.

The source is a database of LangGraph's savers and stores, or another location. One PostgreSQL
database can be both. Search indexes are not copied: the target builds its own from the records.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from langchain_hivemem import settings
from langchain_hivemem.checkpoints.importing import (
    FORGOTTEN_TURNS,
    RebuiltThreads,
    StoredThreads,
    was_deleted_after_import,
)
from langchain_hivemem.checkpoints.runs import SaverOptions
from langchain_hivemem.compat.serializer import passthrough_serializer
from langchain_hivemem.conversations import sessions
from langchain_hivemem.core import forgotten
from langchain_hivemem.core.arguments import identifier, optional
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.database import Location, Row, Transaction, inspect_location, users
from langchain_hivemem.database.backend import LocationInfo
from langchain_hivemem.database.database import backend_for, resolve_location
from langchain_hivemem.database.migrations import FORMAT
from langchain_hivemem.database.sqlite import FILE_NAME, SIZE
from langchain_hivemem.errors import ArgumentError, EncryptionKeyError, HiveMemError, StorageError
from langchain_hivemem.history.sessions import delete_derived
from langchain_hivemem.notes.learning.queue import QueueDataset
from langchain_hivemem.store import importing as store_importing
from langchain_hivemem.store.catalog import Catalog
from langchain_hivemem.task_memory.queries import ArtifactDataset
from langchain_hivemem.transfer.loop import CopyResult, copy_records
from langchain_hivemem.transfer.rows import FlatTable, RecordTables, StoredRecords, StoredRows
from langchain_hivemem.utils.batches import Progress
from langchain_hivemem.utils.text import redact, redact_message

_HISTORIES = RecordTables(
    name="histories",
    head="history_sessions",
    key="session_id",
    content={"history_messages": "session", "history_quotes": "session"},
    lock_name=sessions.lock_name,
    changed_at="used_at",
    created_at="used_at",
    on_replace=delete_derived,
)
_ARTIFACTS = RecordTables(
    name="artifacts",
    head="artifacts",
    key="namespace",
    content={"artifact_content": "namespace"},
    # A deleted artifact keeps its key until it is purged, so a purge must not run at the same time.
    lock_name=lambda _: ArtifactDataset.lock,
    changed_at="created_at",
    visible="deleted_at IS NULL AND memory <> ''",
    is_immutable=True,
)
_FLAT_TABLES = [
    FlatTable(
        name="the learning queue",
        table="learning_queue",
        key=("user_id", "digest"),
        # The claims are dropped, because their workers will never finish at the target.
        columns="user_id, digest, project, session, position, encoding, message, queued_at,"
        " due_at, held, failures, NULL, NULL, turn_digest, tenant_id",
        encrypted=(6, 13),
        was_deleted=lambda tx, row: _is_queued_message_deleted(tx, row),
    ),
    FORGOTTEN_TURNS,
    # These two keep runs that are still in progress from writing deleted data back.
    FlatTable(name="thread deletions", table="deleted_threads", key=("thread_digest",)),
    FlatTable(
        name="erasures",
        table="erasures",
        key=("digest",),
        on_conflict="DO UPDATE SET erased_at = excluded.erased_at"
        " WHERE erasures.erased_at < excluded.erased_at",
    ),
]
_LANGGRAPH_TABLES = [
    "checkpoints",
    "writes",
    "checkpoint_blobs",
    "checkpoint_writes",
    "store",
    "store_vectors",
]


@dataclass
class MigrationReport:
    source: str
    target: str
    source_size: int = 0
    target_size: int = 0
    results: dict[str, CopyResult] = field(default_factory=dict)
    """What happened to each kind of record, by its plural noun."""

    def add(self, name: str, result: CopyResult) -> None:
        self.results.setdefault(name, CopyResult()).add(result)


@dataclass(frozen=True)
class _LangGraphDatabase:
    """A connection to a database that LangGraph's savers and stores may have written."""

    dialect: str
    connection: Any
    tables: set[str]
    size: int

    def open(self, package: str, class_suffix: str, **options: Any) -> Any:
        """Return LangGraph's saver or store for this database, such as a `SqliteSaver`."""
        try:
            module = import_module(f"langgraph.{package}.{self.dialect}")
        except ImportError as error:
            raise HiveMemError(
                "reading that source needs the package that wrote it; "
                f"install it with: pip install langgraph-checkpoint-{self.dialect}"
            ) from error
        return getattr(module, f"{self.dialect.title()}{class_suffix}")(self.connection, **options)


def migrate(
    source: str,
    history_key: str | None,
    *,
    upgrade: bool,
    source_key: str | None,
    progress: Progress,
) -> MigrationReport:
    """Copy the records that the configured location lacks.

    Args:
        history_key: The history key for LangGraph's threads that have none.
        upgrade: Allow a source location in an older format to be upgraded, which opening it does.
        source_key: The key of an encrypted source. Default: the target's, from the settings.
    """
    address = resolve_location(source)
    if isinstance(address, Path) and address.name == FILE_NAME:
        address = address.parent
    name = redact(str(address))
    is_file = isinstance(address, Path) and address.is_file()
    is_target = address == resolve_location(None)
    location = None if is_file or is_target else inspect_location(address)
    if location and 0 < location.format < FORMAT and not upgrade:
        raise ArgumentError(
            f"{name} has format {location.format}, and reading it would upgrade it to {FORMAT}; "
            "back it up, stop its workers and pass --upgrade-source, or migrate from a copy"
        )
    with _open_langgraph_database(address) as langgraph:
        if not langgraph and not (location and location.format):
            problem = "is the location itself" if is_target else "holds no threads or items"
            raise ArgumentError(
                f"{name} {problem}; pass a SQLite file or a PostgreSQL URL of LangGraph's savers "
                "and stores, or another location"
            )
        options = SaverOptions(history_key=optional(identifier, history_key, "history_key"))
        with ExitStack() as opened:
            # The source is opened first, so that a wrong key leaves no new location behind.
            stored = None
            if location and location.format:
                stored = opened.enter_context(closing(_open_source(address, location, source_key)))
            target = opened.enter_context(closing(Storage(None)))
            target.progress = progress
            report = MigrationReport(source=name, target=target.database.name)
            if langgraph:
                report.source_size += langgraph.size
                _copy_from_langgraph(langgraph, target, options, report)
            if stored and location:
                report.source_size += location.size
                _copy_from_location(stored, target, report)
    report.target_size = inspect_location(None).size
    return report


def _open_source(address: Location, info: LocationInfo, source_key: str | None) -> Storage:
    if not info.is_encrypted:
        return Storage(address, use_key_setting=False)
    if settings.get("encryption_key") is None:
        raise EncryptionKeyError(
            "the source is encrypted, and its copy would not be; set the encryption_key to write "
            "with, in HIVEMEM_ENCRYPTION_KEY or with: hivemem config set encryption_key"
        )
    try:
        return Storage(address, encryption_key=source_key)
    except EncryptionKeyError as error:
        raise EncryptionKeyError(f"{error}, which --source-key asks for") from None


def _copy_from_langgraph(
    source: _LangGraphDatabase, target: Storage, options: SaverOptions, report: MigrationReport
) -> None:
    if "checkpoints" in source.tables:
        serde = passthrough_serializer()
        saver = source.open("checkpoint", "Saver", serde=serde)
        threads = RebuiltThreads(
            saver, target.database, options, JsonPlusSerializer(), verifying_serde=serde
        )
        with closing(threads):
            report.add(threads.name, copy_records(threads, target.progress))
    if "store" in source.tables:
        report.add("items", store_importing.copy(Catalog(target), source.open("store", "Store")))


def _copy_from_location(source: Storage, target: Storage, report: MigrationReport) -> None:
    for records in (
        StoredThreads(source.database, target.database),
        StoredRecords(_HISTORIES, source.database, target.database),
        StoredRecords(_ARTIFACTS, source.database, target.database),
    ):
        report.add(records.name, copy_records(records, target.progress))
    report.add("items", store_importing.copy(Catalog(target), Catalog(source)))
    # These come last, because the source's erasures do not apply to what the source still has.
    for table in _FLAT_TABLES:
        copy_records(StoredRows(table, source.database, target.database), target.progress)
    with target.database.write() as tx:
        users.record_all(tx)  # Copying notes and queued messages does not record their owners.


def _is_queued_message_deleted(tx: Transaction, row: Row) -> bool:
    user_id, _, _, thread_id, _, _, _, queued_at, *_, turn_digest, tenant_id = row
    if users.was_erased_since(tx, users.Owner(user_id, tenant_id), QueueDataset.name, queued_at):
        return True
    return thread_id is not None and (
        was_deleted_after_import(tx, thread_id)
        or turn_digest in forgotten.read(tx, [thread_id])[thread_id]
    )


@contextmanager
def _open_langgraph_database(address: object) -> Iterator[_LangGraphDatabase | None]:
    """Open a file or a URL. Yield None if it has none of LangGraph's tables."""
    if isinstance(address, str):
        database = _open_postgres(address)
    elif isinstance(address, Path) and address.is_file():
        database = _open_sqlite(address)
    else:
        yield None
        return
    with closing(database.connection):
        yield database if database.tables & {"checkpoints", "store"} else None


def _open_sqlite(file: Path) -> _LangGraphDatabase:
    def authorize(action: int, name: str | None, *_: object) -> int:
        # The saver switches to WAL mode even to read, which fails on a read-only backup.
        sets_journal_mode = (action, name) == (sqlite3.SQLITE_PRAGMA, "journal_mode")
        return sqlite3.SQLITE_IGNORE if sets_journal_mode else sqlite3.SQLITE_OK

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
            f"{file} is a location's database; put it in a folder as {FILE_NAME}, "
            "and pass that folder"
        )
    return _LangGraphDatabase("sqlite", connection, tables, size)


def _open_postgres(url: str) -> _LangGraphDatabase:
    """Look for LangGraph's tables in the URL's `?schema=`, or else on the search path."""
    backend_for(url)  # This validates the schema name, and explains a missing driver.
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
        # Remove locations from the search path, because they also have a `checkpoints` table. A
        # location is first on the path if the role has the same name as its schema.
        connection.execute(
            "SELECT set_config('search_path',"
            " COALESCE(string_agg(quote_ident(name), ','), ''), FALSE)"
            " FROM unnest(current_schemas(FALSE)) AS name"
            " WHERE to_regclass(quote_ident(name) || '.checkpoint_blocks') IS NULL"
        )
        sizes = connection.execute(
            "SELECT name, pg_total_relation_size(to_regclass(name)) AS size"
            " FROM unnest(%s::text[]) AS name WHERE to_regclass(name) IS NOT NULL",
            [_LANGGRAPH_TABLES],
        ).fetchall()
    except psycopg.Error as error:
        reason = redact_message(" ".join(str(error).split()), url)
        raise StorageError(f"cannot read {redact(url)}: {reason}") from None
    return _LangGraphDatabase(
        "postgres", connection, {row["name"] for row in sizes}, sum(row["size"] for row in sizes)
    )
