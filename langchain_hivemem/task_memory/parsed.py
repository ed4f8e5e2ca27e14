"""An artifact's outline, typed tables and readable text.

An artifact is parsed once, when one of these is first needed. The result is stored as additional
chunks of the artifact, so it is deleted with the artifact. Each parse writes its chunks under its
own id, and then writes a manifest that names that id. A reader sees all of one parse, or none.
"""

import json
import secrets
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import chain

from langchain_hivemem.database import Database
from langchain_hivemem.errors import HiveMemError, StorageError
from langchain_hivemem.tables.client import Payload, TableSource, parse
from langchain_hivemem.tables.formats import DOCUMENT_TYPES, EMAIL, FILE_TYPES, PARQUET
from langchain_hivemem.tables.schema import Outline, ParseResult, TableError
from langchain_hivemem.task_memory import queries
from langchain_hivemem.task_memory.artifact import ArtifactRow, NotText
from langchain_hivemem.task_memory.content import TypedTable
from langchain_hivemem.utils.concurrency import KeyedSemaphore, unlocked_cached_property

_MANIFEST_FORM = "parsed"
_parsing = KeyedSemaphore(1)


@dataclass(frozen=True)
class _Manifest:
    """The description of a stored parse. Its field names are part of the storage format."""

    id: str
    outline: str
    table_sizes: list[int | None]
    """The size of each table's Parquet data, or None if the artifact itself is that data."""
    characters: int | None
    """The length of the readable text, or None if the parse produced none."""
    is_typed: bool
    """Whether the table was stored with column types that the artifact's text does not contain."""

    def form(self, part: int | str) -> str:
        """Return the `form` of the chunks that contain a table, or the readable text."""
        return f"{self.id}/{part}"


@dataclass(frozen=True)
class _StoredParse:
    manifest: _Manifest
    outline: Outline


@dataclass(frozen=True)
class _StoredText:
    form: str
    characters: int


class ParsedArtifact:
    """Reads one artifact, and parses it when needed. An instance lasts for one call."""

    def __init__(self, database: Database, row: ArtifactRow) -> None:
        self.row = row
        self._database = database
        self._manifest_data: bytes | None = None

    def outline(self) -> Outline:
        """Return the outline. Raise `TableError` if parsing fails, or `NotText` for other bytes."""
        return self._parsed.outline

    def table_source(self) -> TableSource:
        return TableSource(self.outline, self._table, self._text_pieces)

    def text(self, start: int = 0, stop: int | None = None) -> str:
        """Return a slice of the readable text, loading only the chunks that contain it."""
        return "".join(self._text_pieces(start, stop))

    @property
    def characters(self) -> int:
        """The length of the readable text."""
        text = self._readable_text
        return len(text) if isinstance(text, str) else text.characters

    def page_at(self, offset: int) -> int | None:
        """Return the page or slide that contains an offset, or None if the artifact has none."""
        return self.outline().page_at(offset) if self.row.characters is None else None

    def store_typed_table(self, typed_table: TypedTable) -> None:
        """Store a table with its original column types. If that fails, its text is parsed later."""
        with suppress(HiveMemError):
            self._store(parse(*typed_table()), is_typed=True)

    @unlocked_cached_property
    def _readable_text(self) -> str | _StoredText:
        """The readable text itself if it was just parsed, or else where it is stored."""
        row = self.row
        if row.characters is None or row.media_type in DOCUMENT_TYPES:
            try:
                parsed = self._parsed
            except TableError as error:
                if row.characters is None:
                    raise _unreadable_error(row, error) from None
            else:
                if isinstance(parsed, ParseResult):
                    if parsed.text is not None:
                        return parsed.text
                elif parsed.manifest.characters is not None:
                    return _StoredText(parsed.manifest.form("text"), parsed.manifest.characters)
        if row.characters is None:
            raise NotText(row, is_table=True)
        return _StoredText(queries.TEXT, row.characters)

    def _text_pieces(self, start: int = 0, stop: int | None = None) -> Iterable[str]:
        text = self._readable_text
        if isinstance(text, str):
            return [text[start:stop]]
        stop = text.characters if stop is None else min(stop, text.characters)
        return queries.read_text(self._database, self.row, text.form, stop, start)

    def _table(self, position: int) -> bytes | Iterator[bytes]:
        parsed = self._parsed
        if isinstance(parsed, ParseResult):
            return parsed.tables[position]
        return self._stored_table(parsed.manifest, position)

    def _stored_table(self, manifest: _Manifest, position: int) -> Iterator[bytes]:
        if (size := manifest.table_sizes[position]) is None:
            return queries.read_data(self._database, self.row)
        return queries.read_bytes(self._database, self.row, manifest.form(position), size)

    @unlocked_cached_property
    def _parsed(self) -> ParseResult | _StoredParse:
        """The stored parse, or a new one if there is none from this version of the readers."""
        with _parsing.hold(self.row.namespace):  # Parallel calls then share one parse.
            return self._load_or_parse()

    def _load_or_parse(self) -> ParseResult | _StoredParse:
        with self._database.read() as tx:
            self._manifest_data = queries.read_single_chunk(tx, self.row.namespace, _MANIFEST_FORM)
        manifest = _Manifest(**json.loads(self._manifest_data)) if self._manifest_data else None
        if manifest and (outline := Outline.from_bytes(manifest.outline.encode())):
            return _StoredParse(manifest, outline)
        content: Payload
        if manifest and manifest.is_typed:
            # Parsing the artifact's text would lose the column types.
            content, media_type, is_typed = self._stored_table(manifest, 0), PARQUET, True
        else:
            content, media_type, is_typed = self._original_content(), self.row.media_type, False
        result = parse(content, media_type)
        with suppress(StorageError):  # Reading must still work when the disk is full.
            is_parquet_artifact = media_type == PARQUET and not is_typed
            self._store(result, is_typed=is_typed, is_parquet_artifact=is_parquet_artifact)
        return result

    def _original_content(self) -> Payload:
        """Return the bytes of a file that can be parsed, or else the artifact's text."""
        row = self.row
        if row.media_type in FILE_TYPES or row.media_type == EMAIL:
            return queries.read_data(self._database, row)
        if row.characters is None:
            raise NotText(row)
        return queries.read_text(self._database, row, queries.TEXT, row.characters)

    def _store(
        self, result: ParseResult, *, is_typed: bool, is_parquet_artifact: bool = False
    ) -> None:
        """Store a parse, and delete the chunks of any other. A Parquet artifact is not copied."""
        namespace = self.row.namespace
        tables = [] if is_parquet_artifact else result.tables
        manifest = _Manifest(
            id=secrets.token_hex(4),
            outline=result.outline.to_bytes().decode(),
            table_sizes=[None] if is_parquet_artifact else list(map(len, tables)),
            characters=None if result.text is None else len(result.text),
            is_typed=is_typed,
        )
        parts: dict[int | str, str | bytes] = {"text": result.text or ""}
        parts.update(enumerate(tables))
        chunks = chain.from_iterable(
            queries.compress(manifest.form(part), content) for part, content in parts.items()
        )
        for batch, is_last in queries.chunk_batches(chunks):
            with self._database.write(queries.lock_name(namespace)) as tx:
                if not queries.lock_row(tx, namespace):
                    return  # The artifact was deleted while it was being parsed.
                if queries.read_single_chunk(tx, namespace, _MANIFEST_FORM) != self._manifest_data:
                    return  # Another process stored its parse first.
                queries.insert_chunks(tx, namespace, batch)
                if is_last:
                    queries.delete_chunks(tx, [(namespace, _MANIFEST_FORM, 0)])
                    manifest_data = json.dumps(asdict(manifest)).encode()
                    manifest_chunk = queries.Chunk(_MANIFEST_FORM, 0, manifest_data)
                    queries.insert_chunks(tx, namespace, [manifest_chunk])
                    sizes = queries.chunk_sizes(tx, [namespace])
        current_forms = (queries.TEXT, queries.ORIGINAL, _MANIFEST_FORM, manifest.id)
        stale = {
            (namespace, form, number): size
            for (_, form, number), size in sizes.items()
            if not form.startswith(current_forms)
        }
        queries.delete_unused_chunks(self._database, stale)


def _unreadable_error(row: ArtifactRow, error: TableError) -> TableError:
    prefix = f"{row.handle} holds {row.media_type}, which is not text, and "
    return TableError(prefix + str(error), safe_message=prefix + error.safe_message)
