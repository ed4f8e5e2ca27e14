"""One named memory's artifacts in the database.

A large artifact is written in several transactions, and is a hidden draft until the last. So a
crash leaves all of it or none.
"""

import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain

from langchain_hivemem.core import lifecycle
from langchain_hivemem.core.scope import Scope, Selection
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.errors import StorageError
from langchain_hivemem.messages.turns import MEMORY_NAME
from langchain_hivemem.task_memory import queries
from langchain_hivemem.task_memory.artifact import ArtifactRow, NotText, UnknownHandle
from langchain_hivemem.task_memory.content import Content
from langchain_hivemem.task_memory.parsed import ParsedArtifact
from langchain_hivemem.task_memory.queries import ArtifactDataset

_DRAFT_LIFETIME = 600_000_000
_TOUCH_AFTER = 1_000_000
# Models put a handle in quotes or brackets, end it with a period, and leave out its start.
_REFERENCE = re.compile(
    rf"""[\s"'`<(\[“‘\\]*(?:(?:hive://)?(?P<name>{MEMORY_NAME.pattern})/|hive://)?"""
    r"""(?P<namespace>[0-9a-f]{32})[\s"'`>)\]”’\\.,/]*""",
    re.IGNORECASE | re.ASCII,
)


@dataclass(frozen=True)
class ParsedHandle:
    name: str | None
    namespace: str


def parse_handle(handle: object) -> ParsedHandle | None:
    found = _REFERENCE.fullmatch(handle) if isinstance(handle, str) and len(handle) < 200 else None
    return ParsedHandle(found["name"], found["namespace"].lower()) if found else None


class Archive:
    def __init__(
        self, storage: Storage, name: str, retention: int | None, on_delete: Callable[[], None]
    ) -> None:
        self.database, self.clock = storage.database, storage.clock
        self.name, self.retention = name, retention
        self.own_artifacts = ArtifactDataset(storage, name, on_delete)
        self.all_artifacts = ArtifactDataset(storage, None, on_delete)
        """Those of every memory at the location."""

    def add(self, content: Content, scope: Scope, *, tool: str | None, sealed: bool) -> ArtifactRow:
        lifecycle.sweep(self.all_artifacts)
        now = self.clock.now()
        entry = ArtifactRow(
            namespace=secrets.token_hex(16),
            memory=self.name,
            user_id=scope.user_id,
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
        )
        try:
            self._write(entry, content, scope)
        except StorageError:
            with suppress(StorageError):  # A draft may be what fills the disk.
                lifecycle.delete_rows(self.all_artifacts, Selection(Scope(), key=entry.namespace))
            raise
        if content.typed_table:
            self.parsed(entry).store_typed_table(content.typed_table)
        return entry

    def namespace(self, handle: object) -> str:
        """Return the namespace in a handle of this memory."""
        reference = parse_handle(handle)
        if reference is None:
            raise UnknownHandle(
                f"{str(handle)[:80]!r} is not a handle; copy one exactly as it was given: "
                f"hive://{self.name}/ and 32 hex digits"
            )
        if reference.name and reference.name.lower() != self.name.lower():
            raise UnknownHandle(
                f"that handle belongs to the memory {reference.name}, and this one is {self.name}"
            )
        return reference.namespace

    def open(self, handle: object, scope: Scope) -> ArtifactRow:
        """Return an artifact that the caller may read, and record that it was used."""
        namespace, now = self.namespace(handle), self.clock.now()
        lifecycle.sweep(self.all_artifacts)
        with self.database.read() as tx:
            entry = queries.find(tx, self.name, namespace, now)
        # Another user's handle gets the same answer as one that never existed.
        if entry is None or not scope.allows(entry, shared=True):
            raise UnknownHandle(
                f"there is no artifact hive://{self.name}/{namespace}; check that the handle is "
                "copied exactly, or call the tool that made it again"
            )
        if now - entry.used_at >= _TOUCH_AFTER:
            # Reading must go on when the disk is full.
            with suppress(StorageError), self.database.write(queries.lock(namespace)) as tx:
                queries.touch(tx, namespace, now)
        return entry

    def entries(self, selection: Selection) -> list[ArtifactRow]:
        lifecycle.sweep(self.all_artifacts)
        return self.own_artifacts.rows(replace(selection, live_at=self.clock.now()))

    def parsed(self, entry: ArtifactRow) -> ParsedArtifact:
        return ParsedArtifact(self.database, entry)

    def text(self, entry: ArtifactRow, stop: int | None = None) -> str:
        """Return the text as it was given, or its start."""
        if entry.characters is None:
            raise NotText(entry)
        stop = entry.characters if stop is None else min(stop, entry.characters)
        return "".join(queries.read_text(self.database, entry, queries.TEXT, stop))

    def data(self, entry: ArtifactRow) -> bytes:
        return b"".join(queries.read_data(self.database, entry))

    def content(self, entry: ArtifactRow) -> Content:
        text = None if entry.characters is None else self.text(entry)
        original = self.data(entry) if entry.has_original_bytes else None
        return Content(entry.media_type, entry.size, text, original)

    def _write(self, entry: ArtifactRow, content: Content, scope: Scope) -> None:
        packed = chain(
            queries.packed(queries.TEXT, content.text or ""),
            queries.packed(queries.ORIGINAL, content.original or b""),
        )
        batches = queries.in_batches(packed, lambda chunk: len(chunk[2]))
        for number, (batch, is_last) in enumerate(batches):
            row = entry if is_last else queries.as_draft(entry, self.clock.now() + _DRAFT_LIFETIME)
            with self.database.write(queries.lock(entry.namespace)) as tx:
                lifecycle.check_not_erased(tx, scope.user_id, scope.started_at)
                if number == 0:
                    queries.insert(tx, row)
                elif not queries.update_draft(tx, row):
                    raise StorageError("the artifact was deleted while it was being stored")
                queries.insert_chunks(tx, entry.namespace, batch)
