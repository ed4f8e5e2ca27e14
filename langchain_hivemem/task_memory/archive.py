"""One named memory's artifacts in the database.

A large artifact is written in several transactions, and is a hidden draft until the last. So a
crash leaves all of it or none.
"""

import re
import secrets
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain

from langchain_hivemem.core.clock import Clock, SweepTimer
from langchain_hivemem.database import Database, erasures
from langchain_hivemem.errors import StorageError
from langchain_hivemem.messages.turns import MEMORY_NAME
from langchain_hivemem.task_memory import queries
from langchain_hivemem.task_memory.artifact import ArtifactRow, NotText, UnknownHandle
from langchain_hivemem.task_memory.content import Content
from langchain_hivemem.task_memory.parsed import ParsedArtifact
from langchain_hivemem.task_memory.queries import ArtifactFilter
from langchain_hivemem.task_memory.runs import ToolRun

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
    def __init__(self, database: Database, name: str, clock: Clock, retention: int | None) -> None:
        self.database, self.name, self.clock = database, name, clock
        self.retention = retention
        self._sweeps = SweepTimer(clock)

    def add(self, content: Content, run: ToolRun, *, sealed: bool) -> ArtifactRow:
        self._sweep()
        now = self.clock.now()
        entry = ArtifactRow(
            namespace=secrets.token_hex(16),
            memory=self.name,
            user_id=run.user_id,
            thread_id=run.thread_id,
            tool=run.tool,
            sealed=int(sealed),
            media_type=content.media_type,
            size=content.size,
            characters=None if content.text is None else len(content.text),
            has_original=int(content.original is not None),
            created_at=now,
            used_at=now,
            retention=self.retention,
            expires_at=None if self.retention is None else now + self.retention,
        )
        try:
            self._write(entry, content, run)
        except StorageError:
            with suppress(StorageError):  # A draft may be what fills the disk.
                queries.delete_selected_rows(self.database, ArtifactFilter("", entry.namespace))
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

    def open(self, handle: object, run: ToolRun | None) -> ArtifactRow:
        """Find an artifact for a run, or for the operator if `run` is None, and mark it used."""
        namespace = self.namespace(handle)
        found = self.entries(ArtifactFilter(self.name, namespace))
        # Another user's handle gets the same answer as one that never existed.
        if not found or (run and found[0].user_id not in (None, run.user_id)):
            raise UnknownHandle(
                f"there is no artifact hive://{self.name}/{namespace}; check that the handle is "
                "copied exactly, or call the tool that made it again"
            )
        now = self.clock.now()
        if now - found[0].used_at >= _TOUCH_AFTER:
            # Reading must go on when the disk is full.
            with suppress(StorageError), self.database.write(queries.lock(namespace)) as tx:
                queries.touch(tx, namespace, now)
        return found[0]

    def entries(self, selection: ArtifactFilter) -> list[ArtifactRow]:
        self._sweep()
        with self.database.read() as tx:
            return queries.entries(tx, replace(selection, live_at=self.clock.now()))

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
        original = self.data(entry) if entry.has_original else None
        return Content(entry.media_type, entry.size, text, original)

    def _write(self, entry: ArtifactRow, content: Content, run: ToolRun) -> None:
        packed = chain(
            queries.packed(queries.TEXT, content.text or ""),
            queries.packed(queries.ORIGINAL, content.original or b""),
        )
        batches = queries.in_batches(packed, lambda chunk: len(chunk[2]))
        for number, (batch, is_last) in enumerate(batches):
            row = entry if is_last else queries.as_draft(entry, self.clock.now() + _DRAFT_LIFETIME)
            with self.database.write(queries.lock(entry.namespace)) as tx:
                erasures.admit(tx, run.user_id, run.began)
                if number == 0:
                    queries.insert(tx, row)
                elif not queries.update_draft(tx, row):
                    raise StorageError("the artifact was deleted while it was being stored")
                queries.insert_chunks(tx, entry.namespace, batch)

    def _sweep(self) -> None:
        if self._sweeps.due():
            expired = ArtifactFilter(expired_at=self.clock.now())
            with suppress(StorageError):  # They are hidden already, and can go the next time.
                with self.database.read() as tx:
                    found = queries.count(tx, expired, with_hidden=True)
                if found:
                    queries.delete_selected(self.database, expired)
