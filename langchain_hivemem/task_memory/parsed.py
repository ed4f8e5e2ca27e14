"""What parsing makes of an artifact: its outline, its typed tables and its readable text.

These are made once, when they are first needed, and kept as more chunks of the artifact. So they
go when it is deleted, by any version of this package. Each parse writes forms of its own, and then
the index that names them, so that a reader sees all of one parse or none.
"""

import json
import secrets
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import chain

from langchain_hivemem.database import Database
from langchain_hivemem.errors import HiveMemError, StorageError
from langchain_hivemem.tables.client import TableSource, parse
from langchain_hivemem.tables.formats import PARQUET, detect_file_type
from langchain_hivemem.tables.schema import Outline, Parsed, TableError
from langchain_hivemem.task_memory import queries
from langchain_hivemem.task_memory.artifact import ArtifactRow, NotText
from langchain_hivemem.task_memory.content import HTML_TYPES, PARSEABLE_FILE_TYPES, Typed, is_media

_INDEX = "parsed"


@dataclass(frozen=True)
class _Index:
    id: str
    outline: str
    table_sizes: list[int | None]
    """None if the table is the artifact's own bytes."""
    characters: int | None
    is_typed: bool
    """Whether its table came with types that the artifact's text does not hold."""

    def form(self, part: int | str) -> str:
        return f"{self.id}/{part}"


class ParsedArtifact:
    """An artifact as the tools see it, for the length of one call."""

    def __init__(self, database: Database, entry: ArtifactRow) -> None:
        self._database, self.entry = database, entry
        self._stored_index: bytes | None = None

    def outline(self) -> Outline:
        """Raises `TableError` if the content cannot be parsed, and `NotText` for other bytes."""
        found = self._parse
        return found.outline if isinstance(found, Parsed) else found[1]

    def table_source(self) -> TableSource:
        return TableSource(self.outline, self._table, self._pieces)

    def text(self, start: int = 0, stop: int | None = None) -> str:
        """Return a slice of the readable text, loading only the chunks that hold it."""
        return "".join(self._pieces(start, stop))

    @property
    def characters(self) -> int:
        text = self._readable
        return len(text) if isinstance(text, str) else text[1]

    def page_at(self, offset: int) -> int | None:
        return self.outline().page_at(offset) if self.entry.characters is None else None

    def store_typed_table(self, typed: Typed) -> None:
        """Keep a table with its own types. If that fails, its text is parsed like any other."""
        with suppress(HiveMemError):
            self._keep(parse(*typed()), is_typed=True)

    @cached_property
    def _readable(self) -> str | tuple[str, int]:
        """The readable text if it is at hand, and else its form and its length."""
        entry = self.entry
        if entry.characters is None or entry.media_type in HTML_TYPES | PARSEABLE_FILE_TYPES:
            try:
                found = self._parse
            except TableError as error:
                if entry.characters is None:
                    raise _unreadable(entry, error) from None
            else:
                if isinstance(found, Parsed):
                    if found.text is not None:
                        return found.text
                elif found[0].characters is not None:
                    return found[0].form("text"), found[0].characters
        if entry.characters is None:
            raise NotText(entry, is_table=True)
        return queries.TEXT, entry.characters

    def _pieces(self, start: int = 0, stop: int | None = None) -> Iterable[str]:
        text = self._readable
        if isinstance(text, str):
            return [text[start:stop]]
        form, length = text
        stop = length if stop is None else min(stop, length)
        return queries.read_text(self._database, self.entry, form, stop, start)

    def _table(self, position: int) -> bytes | Iterator[bytes]:
        found = self._parse
        if isinstance(found, Parsed):
            return found.tables[position]
        return self._kept_table(found[0], position)

    def _kept_table(self, index: _Index, position: int) -> Iterator[bytes]:
        if (size := index.table_sizes[position]) is None:
            return queries.read_data(self._database, self.entry)
        return queries.read_bytes(self._database, self.entry, index.form(position), size)

    @cached_property
    def _parse(self) -> Parsed | tuple[_Index, Outline]:
        """A parse that is new, or the one that is kept."""
        with self._database.read() as tx:
            self._stored_index = queries.chunk(tx, self.entry.namespace, _INDEX)
        index = self._stored_index and _Index(**json.loads(self._stored_index))
        if index and (outline := Outline.from_bytes(index.outline.encode())):
            return index, outline
        is_typed = bool(index and index.is_typed)
        content, kind = (self._kept_table(index, 0), PARQUET) if index and is_typed else self._own()
        parsed = parse(content, kind)
        with suppress(StorageError):  # Reading must go on when the disk is full.
            self._keep(parsed, is_typed=is_typed, is_own=kind == PARQUET and not is_typed)
        return parsed

    def _own(self) -> tuple[bytes | Iterable[str | bytes], str]:
        """Return the content to parse, and its kind, which format 1 did not know for every file."""
        database, entry = self._database, self.entry
        has_text = entry.characters is not None
        if entry.media_type in PARSEABLE_FILE_TYPES or not (has_text or is_media(entry.media_type)):
            data = b"".join(queries.read_data(database, entry))
            if kind := detect_file_type(data):
                return data, kind
            if entry.media_type in PARSEABLE_FILE_TYPES and not has_text:
                return data, entry.media_type
        if entry.characters is None:
            raise NotText(entry)
        kind = "text/plain" if entry.media_type in PARSEABLE_FILE_TYPES else entry.media_type
        return queries.read_text(database, entry, queries.TEXT, entry.characters), kind

    def _keep(self, parsed: Parsed, *, is_typed: bool, is_own: bool = False) -> None:
        namespace, tables = self.entry.namespace, [] if is_own else parsed.tables
        index = _Index(
            secrets.token_hex(4),
            parsed.outline.to_bytes().decode(),
            [None] if is_own else list(map(len, tables)),
            None if parsed.text is None else len(parsed.text),
            is_typed,
        )
        packed = chain(
            queries.packed(index.form("text"), parsed.text or ""),
            *(queries.packed(index.form(at), table) for at, table in enumerate(tables)),
        )
        for batch, is_last in queries.in_batches(packed, lambda chunk: len(chunk[2])):
            with self._database.write(queries.lock(namespace)) as tx:
                # It may have been deleted, or another process may have kept its own parse.
                if not queries.hold(tx, namespace):
                    return
                if queries.chunk(tx, namespace, _INDEX) != self._stored_index:
                    return
                queries.insert_chunks(tx, namespace, batch)
                if is_last:
                    queries.delete_chunks(tx, [(namespace, _INDEX, 0)])
                    stored = json.dumps(asdict(index)).encode()
                    queries.insert_chunks(tx, namespace, [(_INDEX, 0, stored)])
                    sizes = queries.chunk_sizes(tx, [namespace])
        current = (queries.TEXT, queries.ORIGINAL, _INDEX, index.id)
        stale = {key: size for key, size in sizes.items() if not key[1].startswith(current)}
        queries.delete_unused_chunks(self._database, stale)


def _unreadable(entry: ArtifactRow, error: TableError) -> TableError:
    opening = f"{entry.handle} holds {entry.media_type}, which is not text, and "
    return TableError(opening + str(error), safe_message=opening + error.safe_message)
