"""Adding, opening and reading the artifacts of one named memory.

A large artifact is written in several transactions, and is a hidden draft until the last one. So
after a crash, it is either complete or absent.
"""

import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import chain

from langchain_hivemem.core import lifecycle
from langchain_hivemem.core.scope import Scope, Selection
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.errors import StorageError
from langchain_hivemem.task_memory import queries
from langchain_hivemem.task_memory.artifact import ArtifactRow, NotText, UnknownHandle, parse_handle
from langchain_hivemem.task_memory.content import Content
from langchain_hivemem.task_memory.parsed import ParsedArtifact
from langchain_hivemem.task_memory.queries import ArtifactDataset

# Both times are in microseconds.
_DRAFT_LIFETIME = 600_000_000
_USED_AT_RESOLUTION = 1_000_000  # Opening an artifact again within this time writes nothing.


class Archive:
    """The stored artifacts of one named memory.

    Args:
        on_delete: Called after artifacts are deleted, to drop what is cached about them.
    """

    def __init__(
        self, storage: Storage, name: str, retention: int | None, on_delete: Callable[[], None]
    ) -> None:
        self.database, self.clock = storage.database, storage.clock
        self.name, self.retention = name, retention
        self.separates_visitors = False
        """Set by a hive. What a run with no user stores then opens only in its own thread."""
        self.artifacts = ArtifactDataset(storage, name, on_delete)
        self.all_artifacts = ArtifactDataset(storage, None, on_delete)
        """The artifacts of every memory at the location."""

    def add(self, content: Content, scope: Scope, *, tool: str | None, sealed: bool) -> ArtifactRow:
        """Store a new artifact that belongs to the caller."""
        lifecycle.sweep(self.all_artifacts)
        now = self.clock.now()
        row = ArtifactRow(
            namespace=secrets.token_hex(16),
            memory=self.name,
            user_id=scope.user_id,
            tenant_id=scope.tenant_id,
            thread_id=scope.thread_id,
            tool=tool,
            sealed=int(sealed),
            media_type=content.media_type,
            size=content.size,
            characters=None if content.text is None else len(content.text),
            has_original_bytes=int(content.original is not None),
            created_at=now,
            used_at=now,
            retention=self.retention,
            expires_at=None if self.retention is None else now + self.retention,
            history_key=scope.history_key,
        )
        try:
            self._write(row, content, scope)
        except StorageError:
            with suppress(StorageError):  # The draft may be what filled the disk.
                lifecycle.mark_and_purge(self.all_artifacts, Selection(Scope(), key=row.namespace))
            raise
        if content.typed_table:
            self.parsed(row).store_typed_table(content.typed_table)
        return row

    def namespace_of(self, handle: object) -> str:
        """Return a handle's namespace. Raise if it is malformed, or names another memory."""
        parsed = parse_handle(handle)
        if parsed is None:
            raise UnknownHandle(
                f"{str(handle)[:80]!r} is not a handle; copy one exactly as it was given: "
                f"hive://{self.name}/ and 32 hex digits"
            )
        if parsed.name and parsed.name.lower() != self.name.lower():
            raise UnknownHandle(
                f"that handle belongs to the memory {parsed.name}, and this one is {self.name}"
            )
        return parsed.namespace

    def open(self, handle: object, scope: Scope) -> ArtifactRow:
        """Return an artifact that the caller may read, and record that it was used."""
        namespace, now = self.namespace_of(handle), self.clock.now()
        lifecycle.sweep(self.all_artifacts)
        with self.database.read() as tx:
            row = queries.find(tx, self.name, namespace, now)
        # Another user's handle gets the same error as one that never existed.
        if row is None or not self._may_open(scope, row):
            raise UnknownHandle(
                f"there is no artifact hive://{self.name}/{namespace}; check that the handle is "
                "copied exactly, or call the tool that made it again"
            )
        if now - row.used_at >= _USED_AT_RESOLUTION:
            # Reading must still work when the disk is full.
            with suppress(StorageError), self.database.write(queries.lock_name(namespace)) as tx:
                queries.touch(tx, namespace, now)
        return row

    def rows(self, selection: Selection) -> list[ArtifactRow]:
        """Return the selected artifacts that have not expired, newest first."""
        lifecycle.sweep(self.all_artifacts)
        return self.artifacts.rows(replace(selection, live_at=self.clock.now()))

    def parsed(self, row: ArtifactRow) -> ParsedArtifact:
        return ParsedArtifact(self.database, row)

    def text(self, row: ArtifactRow, stop: int | None = None) -> str:
        """Return the original text, or its first `stop` characters."""
        if row.characters is None:
            raise NotText(row)
        stop = row.characters if stop is None else min(stop, row.characters)
        return "".join(queries.read_text(self.database, row, queries.TEXT, stop))

    def data(self, row: ArtifactRow) -> bytes:
        """Return the original bytes."""
        return b"".join(queries.read_data(self.database, row))

    def content(self, row: ArtifactRow) -> Content:
        text = None if row.characters is None else self.text(row)
        original = self.data(row) if row.has_original_bytes else None
        return Content(row.media_type, row.size, text, original)

    def current_scope(self) -> Scope:
        """Return the caller of a listing or a deletion."""
        return Scope.current().as_visitor(self.separates_visitors)

    def _may_open(self, scope: Scope, row: ArtifactRow) -> bool:
        is_from_visitor = row.user_id is None and (
            row.thread_id is not None or row.tool is not None
        )
        if self.separates_visitors and is_from_visitor and not scope.is_unrestricted:
            return scope.allows(row, shared=True) and scope.shares_thread_with(row)
        return scope.allows(row, shared=True)

    def _write(self, row: ArtifactRow, content: Content, scope: Scope) -> None:
        chunks = chain(
            queries.compress(queries.TEXT, content.text or ""),
            queries.compress(queries.ORIGINAL, content.original or b""),
        )
        batches = queries.chunk_batches(chunks)
        for number, (batch, is_last) in enumerate(batches):
            draft_expires_at = self.clock.now() + _DRAFT_LIFETIME
            current = row if is_last else queries.as_draft(row, draft_expires_at)
            with self.database.write(queries.lock_name(row.namespace)) as tx:
                lifecycle.check_not_erased(tx, ArtifactDataset.name, scope, scope.started_at)
                if number == 0:
                    queries.insert(tx, current)
                elif not queries.update_draft(tx, current):
                    raise StorageError("the artifact was deleted while it was being stored")
                queries.insert_chunks(tx, row.namespace, batch)
