"""Read the table in JSON or JSON Lines. Python locates the rows, and DuckDB reads them.

The rows may be the top-level list, or a list inside a *wrapper* such as
`{"items": [...], "has_more": true}`. A *grid* is a list whose rows are lists and not objects.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice, zip_longest
from typing import Any, Literal

import duckdb

from langchain_hivemem.tables.formats import is_json_lines
from langchain_hivemem.tables.inference import (
    JsonNumber,
    JsonProfile,
    RawColumn,
    extract_fields_sql,
    profile_objects,
    write_table,
)
from langchain_hivemem.tables.layout import numeric_positions
from langchain_hivemem.tables.schema import (
    MAX_COLUMNS,
    Table,
    TableError,
    check_column_count,
    distinct_names,
    excerpt,
)
from langchain_hivemem.tables.workspace import MemoryFile, Workspace
from langchain_hivemem.utils.text import printable

_JsonFormat = Literal["array", "newline_delimited"]
_RowReader = Callable[["_Cursor"], Iterator[Any]]

_MAX_WRAPPER_DEPTH = 6
_MAX_WRAPPER_ITEMS = 4
_MAX_METADATA_CHARACTERS = 300
_SAMPLE_BYTES = 300_000
_SAMPLE_ROWS = 500
_DEFAULT_ROW_BYTES = 2_000_000
_ONE_ROW_MESSAGE = "The whole object is one row; unnest(column) turns a list in it into rows."
_TOO_DEEP_MESSAGE = "It is nested too deeply"

_PAGING_KEY = re.compile(r"more|next|cursor|page|total|count|offset|token|trunc|incomplete", re.I)
# APIs use these keys for their rows, and for secondary lists, which may be longer than the rows.
_ROWS_PATH = re.compile(
    r"(?:^|\.)(?:data|items|results?|records|rows|values?|edges|hits|features)$"
)
_SECONDARY_PATH = re.compile(
    r"(?:^|\.)_?(?:links|included|includes|errors|warnings|facets|meta)(?:\.|$)"
)
_COLUMNS_KEY = re.compile(r"columns|cols|fields|headers?|column_?(?:names|headers)", re.IGNORECASE)

_DECODER = json.JSONDecoder(strict=False)
_NUMBER_TEXT_DECODER = json.JSONDecoder(
    parse_float=JsonNumber, parse_int=JsonNumber, parse_constant=JsonNumber
)
_WHITESPACE = re.compile(r"(?:\s|\xef\xbb\xbf|//[^\r\n]*)*+", re.ASCII)
_LIST_OF_OBJECTS = re.compile(r"\[(?:\s|null\s*,)*+\{")
_LIST_OF_LISTS = re.compile(r"\[\s*\[\s*[^\s\[\]{]")
# This matches a list that is up to eight levels deep, and skips it much faster than a decoder.
_TOKEN = r'[^"\[\]{}]++|"[^"\\]*+(?:\\.[^"\\]*+)*+"'
_WHOLE_LIST = re.compile(rf"[\[{{](?:{_TOKEN}|" * 8 + "(?!)" + r")*+[\]}]" * 8)


class _Cursor:
    """A position in JSON text. The text is decoded as Latin-1, so positions are byte offsets."""

    def __init__(self, text: str, position: int = 0) -> None:
        self.text = text
        self.position = position

    def peek(self) -> str:
        """Skip whitespace and comments, and return the next character, or "" at the end."""
        if match := _WHITESPACE.match(self.text, self.position):
            self.position = match.end()
        return self.text[self.position : self.position + 1]

    def consume(self, character: str) -> bool:
        """Move past `character` if it is next, and return whether it was."""
        is_next = self.peek() == character
        if is_next:
            self.position += 1
        return is_next

    def skip_value(self) -> None:
        if self.peek() == "[" and (match := _WHOLE_LIST.match(self.text, self.position)):
            self.position = match.end()
        elif self.peek() == "[" and _LIST_OF_OBJECTS.match(self.text, self.position):
            for _ in self.entries():  # Decoding one item at a time needs less memory.
                self.read_value()
        else:
            self.read_value()

    def read_value(self) -> Any:
        self.peek()
        start = self.position
        try:
            value, self.position = _DECODER.raw_decode(self.text, start)
            if (source := self.text[start : self.position]).isascii():
                return value
            return _DECODER.decode(source.encode("latin-1").decode(errors="replace"))
        except json.JSONDecodeError as error:
            raise self._error(error.msg, error.pos) from None
        except RecursionError:
            raise self._error(_TOO_DEEP_MESSAGE, start) from None

    def entries(self) -> Iterator[str]:
        """Enter a list or an object, and yield each key. The caller must consume each value."""
        closer = "]" if self.peek() == "[" else "}"
        self.position += 1
        while not self.consume(closer):
            key = "" if closer == "]" else str(self.read_value())
            if closer == "}" and not self.consume(":"):
                raise self._error("Expecting ':'", self.position)
            yield key
            if not self.consume(",") and self.peek() != closer:
                raise self._error(f"Expecting ',' or '{closer}'", self.position)

    def _error(self, reason: str, position: int) -> TableError:
        located_error = json.JSONDecodeError(reason, self.text, position)
        return TableError(f"it is not valid JSON. {located_error}")


@dataclass(frozen=True)
class _JsonList:
    """A list inside a wrapper."""

    path: str
    """The keys that lead to it, joined by periods."""
    span: range
    """Its byte offsets in the file."""


@dataclass
class _Wrapper:
    """The lists and scalars that were found in a wrapper."""

    record_lists: list[_JsonList] = field(default_factory=list)
    grids: list[_JsonList] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)
    """The value at each path. It is `...` for a list that is too long to show."""
    columns: Any = None
    """The value of a key such as "columns", which may name the columns of a grid."""

    def scan(self, cursor: _Cursor, keys: tuple[str, ...] = ()) -> None:
        """Record the value at the cursor, which `keys` lead to, and move past it."""
        opener, start, path = cursor.peek(), cursor.position, ".".join(keys)
        if opener == "{" and len(keys) < _MAX_WRAPPER_DEPTH:
            for key in cursor.entries():
                self.scan(cursor, (*keys, key))
        elif opener in ("{", "["):
            cursor.skip_value()
            is_short = cursor.position - start <= _MAX_METADATA_CHARACTERS
            self.values[path] = _Cursor(cursor.text, start).read_value() if is_short else ...
            if _LIST_OF_OBJECTS.match(cursor.text, start):
                self.record_lists.append(_JsonList(path, range(start, cursor.position)))
            elif _LIST_OF_LISTS.match(cursor.text, start) and _ROWS_PATH.search(path):
                self.grids.append(_JsonList(path, range(start, cursor.position)))
            if self.columns is None and keys and _COLUMNS_KEY.fullmatch(keys[-1]):
                self.columns = _Cursor(cursor.text, start).read_value()
        else:
            self.values[path] = cursor.read_value()

    def beside(self, rows: _JsonList) -> str | None:
        """Describe everything in the wrapper other than the rows."""
        values = {path: value for path, value in self.values.items() if path != rows.path}
        return describe_values({path: value for path, value in values.items() if value != []})

    def main_list(self) -> _JsonList | None:
        """Return the list of rows: the one with a name such as "items", or by far the longest."""
        if not self.record_lists:
            return None
        primary = [item for item in self.record_lists if not _SECONDARY_PATH.search(item.path)]
        if len(primary) == 1 and _ROWS_PATH.search(primary[0].path):
            return primary[0]
        longest, *others = sorted(self.record_lists, key=lambda item: -len(item.span))
        return longest if len(longest.span) >= 5 * sum(len(item.span) for item in others) else None


def describe_values(values: dict[str, Any]) -> str | None:
    """Return the values beside a table's rows as one short line, with those about paging first."""
    parts: list[str] = []
    for key in sorted(values, key=lambda key: not _PAGING_KEY.search(key))[:50]:
        value = "…" if values[key] is ... else json.dumps(values[key], ensure_ascii=False)
        # A truncated paging cursor is useless, so a value that does not fit is omitted.
        for part in (f"{key}: {value}", f"{key}: …"):
            if len(", ".join([*parts, part])) <= _MAX_METADATA_CHARACTERS:
                parts.append(part)
                break
    if len(parts) < len(values):
        parts.append(f"and {len(values) - len(parts):,} more")
    return printable(", ".join(parts)) or None


def read_json(workspace: Workspace) -> Table:
    """Find the rows in the workspace's JSON source, and write them as a typed table."""
    sample = workspace.source.data[:_SAMPLE_BYTES].decode("latin-1")
    if is_json_lines(sample):
        return _read_file(workspace, workspace.source, "newline_delimited", _consecutive_values)
    if _Cursor(sample).peek() == "[" and not _is_wrapper_list(sample):
        if table := _read_grid(workspace, _Cursor(sample), None):
            return table
        return _read_file(workspace, workspace.source, "array", _top_level_rows)
    wrapper, cursor = _Wrapper(), _source_cursor(workspace)
    is_object = cursor.peek() == "{"
    if is_object:
        wrapper.scan(cursor)
    else:
        for _ in islice(cursor.entries(), _MAX_WRAPPER_ITEMS + 1):
            wrapper.scan(cursor)
    is_fully_scanned = not cursor.peek()
    if is_fully_scanned and len(wrapper.grids) == 1:
        [grid] = wrapper.grids
        cursor.position = grid.span.start
        if table := _read_grid(workspace, cursor, wrapper.columns):
            return replace(table, beside=wrapper.beside(grid), layout=_location_note(grid))
    del cursor  # This frees its copy of the content.
    if is_fully_scanned and (rows := wrapper.main_list()):
        return _read_wrapped_list(workspace, wrapper, rows)
    if not is_fully_scanned or not is_object:
        return _rewrite_and_read(workspace, _top_level_rows)
    if _is_keyed_by_id(sample):
        table = _rewrite_and_read(workspace, _keyed_rows)
        return replace(table, layout="The rows are the object's values, each with its key.")
    table = _rewrite_and_read(workspace, _consecutive_values)
    has_list = any("[]" in column.type for column in table.columns.values())
    return replace(table, is_one_object=True, row_doubts=[_ONE_ROW_MESSAGE] if has_list else [])


def _is_wrapper_list(sample: str) -> bool:
    """Return whether a list has a list of records near its start, as in `[{"page": 1}, [...]]`."""
    cursor = _Cursor(sample)
    with suppress(TableError):  # The sample may end inside a value.
        for _ in islice(cursor.entries(), _MAX_WRAPPER_ITEMS):
            if cursor.peek() and _LIST_OF_OBJECTS.match(sample, cursor.position):
                return True
            cursor.skip_value()
    return False


def _is_keyed_by_id(sample: str) -> bool:
    """Return whether an object maps ids to records, as in `{"a1": {...}, "a2": {...}}`."""
    values: list[Any] = []
    with suppress(TableError):  # The sample may end inside a value.
        values.extend(islice(_items(_Cursor(sample)), 20))
    if len(values) < 2 or not all(isinstance(value, dict) for value in values):
        return False
    return bool(set(values[0]).intersection(*values))


def _read_wrapped_list(workspace: Workspace, wrapper: _Wrapper, rows: _JsonList) -> Table:
    workspace.rewritten.data = workspace.source.data[rows.span.start : rows.span.stop]
    table = _read_file(workspace, workspace.rewritten, "array", _items, rows.span.start)
    table = replace(table, beside=wrapper.beside(rows))
    if len(wrapper.record_lists) > 1:  # The user may have wanted one of the other lists.
        return replace(table, row_doubts=[_location_note(rows)])
    return replace(table, layout=_location_note(rows))


def _location_note(rows: _JsonList) -> str:
    return f"The rows are the items of {excerpt(rows.path) if rows.path else 'the inner list'}."


def _read_grid(workspace: Workspace, cursor: _Cursor, columns: Any) -> Table | None:
    """Read a list of lists. Return None unless `columns` or its first row names the columns."""
    start = cursor.position
    first_rows: list[Any] = []
    with suppress(TableError):  # The sample may end inside a value.
        if cursor.peek() and _LIST_OF_LISTS.match(cursor.text, cursor.position):
            first_rows.extend(islice(_items(cursor), 2))
    if not first_rows or not all(isinstance(row, list) for row in first_rows):
        return None
    names: list[Any]
    if isinstance(columns, list):
        names = [column.get("name") if isinstance(column, dict) else column for column in columns]
        header_rows = 0
    else:
        names, header_rows = first_rows[0], 1
    data_row = first_rows[-1]
    if not all(isinstance(name, str) for name in names) or len(names) < len(data_row):
        return None
    # The first row is a header only if it has no numbers and the next row has some.
    if header_rows and (
        numeric_positions(names) or not numeric_positions(list(map(str, data_row)))
    ):
        return None
    keys = distinct_names(names)

    def read_rows(cursor: _Cursor) -> Iterator[Any]:
        for number, row in enumerate(islice(_items(cursor), header_rows, None), 1):
            if not isinstance(row, list) or len(row) > len(keys):
                raise TableError(f"row {number:,} is not a list of at most {len(keys)} cells")
            yield dict(zip_longest(keys, row))

    return _rewrite_and_read(workspace, read_rows, start)


def _read_file(
    workspace: Workspace,
    file: MemoryFile,
    json_format: _JsonFormat,
    read_rows: _RowReader,
    start: int = 0,
) -> Table:
    """Read a file with DuckDB. If that fails, rewriting it fixes the problem or reports it."""
    with suppress(duckdb.InvalidInputException):
        return _convert_records(workspace, file, json_format, _DEFAULT_ROW_BYTES)
    return _rewrite_and_read(workspace, read_rows, start)


def _rewrite_and_read(workspace: Workspace, read_rows: _RowReader, start: int = 0) -> Table:
    """Decode the rows at `start` in Python, write them as JSON Lines, and read that with DuckDB."""
    max_row_bytes = _DEFAULT_ROW_BYTES
    with workspace.rewritten.writer() as target:
        for row in read_rows(_source_cursor(workspace, start)):
            line = json.dumps(row, ensure_ascii=False).encode(errors="replace") + b"\n"
            max_row_bytes = max(max_row_bytes, target.write(line))
    return _convert_records(workspace, workspace.rewritten, "newline_delimited", max_row_bytes)


def _convert_records(
    workspace: Workspace, file: MemoryFile, json_format: _JsonFormat, max_row_bytes: int
) -> Table:
    """Profile the records in a file, and write them as a typed table."""
    records = f"""(
        SELECT CASE WHEN json::VARCHAR ^@ '{{' THEN json ELSE json_object('value', json) END
            AS record
        FROM read_json_objects(
            {file.path_sql}, format = '{json_format}', compression = 'uncompressed',
            maximum_object_size = {max_row_bytes}
        )
    )"""
    fields: dict[str, JsonProfile] = {}
    sampled = _profile_records(workspace, fields, f"FROM {records} LIMIT {_SAMPLE_ROWS}")
    all_profiled = sampled < _SAMPLE_ROWS
    if not all_profiled:
        # One record of each structure reveals every key, and every type of value under it.
        query = (
            f"SELECT min(record::VARCHAR) FROM {records} GROUP BY json_structure(record) ORDER BY 1"
        )
        _profile_records(workspace, fields, query)
    extraction, cells = extract_fields_sql(fields, "record", "texts")
    columns = [RawColumn(key, cell, fields[key]) for key, cell in zip(fields, cells, strict=True)]
    rows_sql = f"(SELECT record, {extraction} AS texts FROM {records})"
    return write_table(workspace, rows_sql, columns, separator=None, all_profiled=all_profiled)


def _profile_records(workspace: Workspace, fields: dict[str, JsonProfile], query: str) -> int:
    """Add the records that a query selects to the profiles in `fields`, and return their count."""
    result, count = workspace.connection.execute(query), 0
    while batch := result.fetchmany(_SAMPLE_ROWS):
        try:
            records = [_NUMBER_TEXT_DECODER.decode(record) for (record,) in batch]
        except json.JSONDecodeError:  # DuckDB accepts some JSON that Python rejects.
            raise duckdb.InvalidInputException from None
        except RecursionError:
            raise TableError(f"it is not valid JSON. {_TOO_DEEP_MESSAGE}") from None
        profile_objects(fields, records, depth=0, max_fields=MAX_COLUMNS)
        check_column_count(len(fields))
        count += len(batch)
    return count


def _source_cursor(workspace: Workspace, position: int = 0) -> _Cursor:
    return _Cursor(workspace.source.data.decode("latin-1"), position)


def _items(cursor: _Cursor) -> Iterator[Any]:
    """Yield the values of the list or object at the cursor."""
    return (cursor.read_value() for _ in cursor.entries())


def _consecutive_values(cursor: _Cursor) -> Iterator[Any]:
    """Yield the values up to the end of the text, which may be separated by commas."""
    while cursor.peek():
        yield cursor.read_value()
        cursor.consume(",")


def _top_level_rows(cursor: _Cursor) -> Iterator[Any]:
    if cursor.peek() == "[":
        yield from _items(cursor)
    yield from _consecutive_values(cursor)


def _keyed_rows(cursor: _Cursor) -> Iterator[Any]:
    """Yield each value of an object as a record that includes its key."""
    for key in cursor.entries():
        value = cursor.read_value()
        record = value if isinstance(value, dict) else {"value": value}
        yield {"_key" if "key" in record else "key": key, **record}
