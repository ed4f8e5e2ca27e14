"""The table in JSON or JSON Lines. Python finds where the rows are, and DuckDB reads them."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import duckdb

from langchain_hivemem.tables.formats import has_json_lines
from langchain_hivemem.tables.inference import (
    NestedSurvey,
    Number,
    RawColumn,
    members,
    see_objects,
    write_table,
)
from langchain_hivemem.tables.layout import figures
from langchain_hivemem.tables.schema import (
    MAX_COLUMNS,
    Table,
    TableError,
    check_width,
    distinct_names,
    excerpt,
)
from langchain_hivemem.tables.workspace import PIECE, Workspace, mapped, path_sql
from langchain_hivemem.utils.text import printable

_MAX_DEPTH = 6
_MAX_WRAPPER_ITEMS = 4
_SAMPLE_BYTES = 300_000
_SAMPLE_ROWS = 500
_ROW_BYTES = 2_000_000
_BESIDE_CHARACTERS = 300
_ONE_ROW = "The whole object is one row; unnest(column) turns a list in it into rows."
_TOO_DEEP = "It is nested too deeply"
_PAGING = re.compile(r"more|next|cursor|page|total|count|offset|token|trunc|incomplete", re.I)
# What APIs call their rows, and the lists beside the rows, which may be the longer ones.
_ROWS = re.compile(r"(?:^|\.)(?:data|items|results?|records|rows|values?|edges|hits|features)$")
_ASIDE = re.compile(r"(?:^|\.)_?(?:links|included|includes|errors|warnings|facets|meta)(?:\.|$)")
_COLUMNS = re.compile(r"columns|cols|fields|headers?|column_?(?:names|headers)", re.IGNORECASE)
_DECODER = json.JSONDecoder(strict=False)
_AS_WRITTEN = json.JSONDecoder(parse_float=Number, parse_int=Number, parse_constant=Number)
_SPACE = re.compile(r"(?:\s|\xef\xbb\xbf|//[^\r\n]*)*+", re.ASCII)
_LIST_OF_OBJECTS = re.compile(r"\[(?:\s|null\s*,)*+\{")
_LIST_OF_LISTS = re.compile(r"\[\s*\[\s*[^\s\[\]{]")
# A list with up to eight levels in it. This passes over one much faster than a decoder does.
_TOKEN = r'[^"\[\]{}]++|"[^"\\]*+(?:\\.[^"\\]*+)*+"'
_LIST = re.compile(rf"[\[{{](?:{_TOKEN}|" * 8 + "(?!)" + r")*+[\]}]" * 8)


class _Cursor:
    """A position in JSON whose characters are its bytes, so that offsets are those in the file."""

    def __init__(self, text: str, position: int = 0) -> None:
        self.text, self.position = text, position

    def peek(self) -> str:
        if space := _SPACE.match(self.text, self.position):
            self.position = space.end()
        return self.text[self.position : self.position + 1]

    def take(self, sign: str) -> bool:
        found = self.peek() == sign
        self.position += found
        return found

    def skip(self) -> None:
        if self.peek() == "[" and (found := _LIST.match(self.text, self.position)):
            self.position = found.end()
        elif self.peek() == "[" and _LIST_OF_OBJECTS.match(self.text, self.position):
            for _ in self.entries():
                self.value()
        else:
            self.value()

    def value(self) -> Any:
        self.peek()
        start = self.position
        try:
            value, self.position = _DECODER.raw_decode(self.text, start)
            if (written := self.text[start : self.position]).isascii():
                return value
            return _DECODER.decode(written.encode("latin-1").decode(errors="replace"))
        except json.JSONDecodeError as error:
            raise self._error(error.msg, error.pos) from None
        except RecursionError:
            raise self._error(_TOO_DEEP, start) from None

    def entries(self) -> Iterator[str]:
        """Enter an array or an object. Stop at each value, for the caller to read, with its key."""
        closer = "]" if self.peek() == "[" else "}"
        self.position += 1
        while not self.take(closer):
            key = "" if closer == "]" else str(self.value())
            if closer == "}" and not self.take(":"):
                raise self._error("Expecting ':'", self.position)
            yield key
            if not self.take(",") and self.peek() != closer:
                raise self._error(f"Expecting ',' or '{closer}'", self.position)

    def _error(self, reason: str, position: int) -> TableError:
        where = json.JSONDecodeError(reason, self.text, position)
        return TableError(f"it is not valid JSON. {where}")


@dataclass
class _Wrapper:
    """What is in JSON such as `{"items": [...], "has_more": true}`, by each value's path."""

    lists: list[tuple[str, range]] = field(default_factory=list)
    scalars: dict[str, Any] = field(default_factory=dict)
    grids: list[tuple[str, int]] = field(default_factory=list)
    """Where each list starts whose rows are lists too."""
    columns: Any = None

    def scan(self, cursor: _Cursor, path: tuple[str, ...] = ()) -> None:
        opener, start = cursor.peek(), cursor.position
        if opener == "{" and len(path) < _MAX_DEPTH:
            for key in cursor.entries():
                self.scan(cursor, (*path, key))
        elif opener in ("{", "["):
            cursor.skip()
            if _LIST_OF_OBJECTS.match(cursor.text, start):
                self.lists.append((".".join(path), range(start, cursor.position)))
            elif _LIST_OF_LISTS.match(cursor.text, start) and _ROWS.search(".".join(path)):
                self.grids.append((".".join(path), start))
            if self.columns is None and path and _COLUMNS.fullmatch(path[-1]):
                self.columns = _Cursor(cursor.text, start).value()
        else:
            self.scalars[".".join(path)] = cursor.value()

    def rows(self) -> tuple[str, range] | None:
        """Return the list that holds the rows: the one that is named so, or by far the longest."""
        lists = sorted(self.lists, key=lambda found: -len(found[1]))
        main = [found for found in lists if not _ASIDE.search(found[0])]
        if len(main) == 1 and _ROWS.search(main[0][0]):
            return main[0]
        is_longest = lists and len(lists[0][1]) >= 5 * sum(len(span) for _, span in lists[1:])
        return lists[0] if is_longest else None

    def beside(self) -> str | None:
        shown: list[str] = []
        for key in sorted(self.scalars, key=lambda key: not _PAGING.search(key))[:50]:
            one = f"{key}: {json.dumps(self.scalars[key], ensure_ascii=False)}"
            # Half of a cursor is of no use, so a value that does not fit is only named.
            for form in (one, f"{key}: …"):
                if len(", ".join([*shown, form])) <= _BESIDE_CHARACTERS:
                    shown.append(form)
                    break
        return printable(", ".join(shown)) or None


def read_records(workspace: Workspace) -> Table:
    with mapped(workspace.source) as data:
        start = str(data[:_SAMPLE_BYTES], "latin-1")
    if has_json_lines(start):
        return _read(workspace, workspace.source, "newline_delimited", _lines)
    if _Cursor(start).peek() == "[" and not _may_wrap(start):
        if grid := _read_grid(workspace, _Cursor(start), None):
            return grid
        return _read(workspace, workspace.source, "array", _top_level_rows)
    wrapper, cursor = _Wrapper(), _cursor(workspace)
    is_object = cursor.peek() == "{"
    if is_object:
        wrapper.scan(cursor)
    else:
        for _ in islice(cursor.entries(), _MAX_WRAPPER_ITEMS + 1):
            wrapper.scan(cursor)
    is_whole = not cursor.peek()
    if is_whole and len(wrapper.grids) == 1:
        path, cursor.position = wrapper.grids[0]
        if grid := _read_grid(workspace, cursor, wrapper.columns):
            return replace(grid, beside=wrapper.beside(), layout=_rows_note(path))
    del cursor  # It holds a copy of the content.
    if is_whole and (found := wrapper.rows()):
        path, span = found
        with mapped(workspace.source) as data, workspace.rewritten.open("wb") as target:
            target.writelines(data[at : min(at + PIECE, span.stop)] for at in span[::PIECE])
        table = _read(workspace, workspace.rewritten, "array", _items, span.start)
        table, note = replace(table, beside=wrapper.beside()), _rows_note(path)
        return (
            replace(table, row_doubts=[note]) if wrapper.lists[1:] else replace(table, layout=note)
        )
    if not is_whole or not is_object:
        return _read_rewritten(workspace, _top_level_rows)
    if _is_keyed(start):
        table = _read_rewritten(workspace, _keyed_rows)
        return replace(table, layout="The rows are the object's values, each with its key.")
    table = _read_rewritten(workspace, _lines)
    has_list = any("[]" in column.type for column in table.columns.values())
    return replace(table, is_one_object=True, row_doubts=[_ONE_ROW] * has_list)


def _rows_note(path: str) -> str:
    return f"The rows are the items of {excerpt(path) if path else 'the inner list'}."


def _read_grid(workspace: Workspace, cursor: _Cursor, columns: Any) -> Table | None:
    """Read a list of lists if `columns` names their cells, or else its first row does."""
    position, top = cursor.position, list[Any]()
    with suppress(TableError):  # The sample may end inside a value.
        if cursor.peek() and _LIST_OF_LISTS.match(cursor.text, cursor.position):
            top.extend(islice(_items(cursor), 2))
    if not top or not all(isinstance(row, list) for row in top):
        return None
    names: list[Any]
    if isinstance(columns, list):
        names = [one.get("name") if isinstance(one, dict) else one for one in columns]
        skipped = 0
    else:
        names, skipped = top[0], 1
    if not all(isinstance(name, str) for name in names) or len(names) < len(top[-1]):
        return None
    if skipped and (figures(names) or not figures(list(map(str, top[-1])))):
        return None
    keys = distinct_names(names)

    def rows(cursor: _Cursor) -> Iterator[Any]:
        for number, row in enumerate(islice(_items(cursor), skipped, None), 1):
            if not isinstance(row, list) or len(row) > len(keys):
                raise TableError(f"row {number:,} is not a list of at most {len(keys)} cells")
            yield dict(zip_longest(keys, row))

    return _read_rewritten(workspace, rows, position)


def _cursor(workspace: Workspace, position: int = 0) -> _Cursor:
    with mapped(workspace.source) as data:
        return _Cursor(str(data, "latin-1"), position)


def _read(
    workspace: Workspace,
    file: Path,
    form: str,
    rows: Callable[[_Cursor], Iterator[Any]],
    position: int = 0,
) -> Table:
    """Have DuckDB read a file as it is. If it cannot, the rewrite mends the fault or names it."""
    with suppress(duckdb.InvalidInputException):
        return _typed(workspace, file, form, _ROW_BYTES)
    return _read_rewritten(workspace, rows, position)


def _read_rewritten(
    workspace: Workspace, rows: Callable[[_Cursor], Iterator[Any]], position: int = 0
) -> Table:
    longest = _ROW_BYTES
    with workspace.rewritten.open("wb") as target:
        for row in rows(_cursor(workspace, position)):
            line = json.dumps(row, ensure_ascii=False).encode(errors="replace") + b"\n"
            longest = max(longest, target.write(line))
    return _typed(workspace, workspace.rewritten, "newline_delimited", longest)


def _typed(workspace: Workspace, file: Path, form: str, row_bytes: int) -> Table:
    records = f"""(
        SELECT CASE WHEN json::VARCHAR ^@ '{{' THEN json ELSE json_object('value', json) END
            AS record
        FROM read_json_objects(
            {path_sql(file)}, format = '{form}', compression = 'uncompressed',
            maximum_object_size = {row_bytes}
        )
    )"""
    fields: dict[str, NestedSurvey] = {}
    surveyed = _see(workspace, fields, f"FROM {records} LIMIT {_SAMPLE_ROWS}") < _SAMPLE_ROWS
    if not surveyed:
        # One record of each structure shows every key, and every kind of value under it.
        by_structure = "GROUP BY json_structure(record) ORDER BY 1"
        _see(workspace, fields, f"SELECT min(record::VARCHAR) FROM {records} {by_structure}")
    texts, cells = members(fields, "record", "texts")
    columns = [RawColumn(key, cell, fields[key]) for key, cell in zip(fields, cells, strict=True)]
    rows = f"(SELECT record, {texts} AS texts FROM {records})"
    return write_table(workspace, rows, columns, None, surveyed=surveyed)


def _see(workspace: Workspace, fields: dict[str, NestedSurvey], query: str) -> int:
    """Survey the records that a query gives, and count them."""
    found, count = workspace.connection.execute(query), 0
    while batch := found.fetchmany(_SAMPLE_ROWS):
        try:
            records = [_AS_WRITTEN.decode(record) for (record,) in batch]
        except json.JSONDecodeError:  # DuckDB takes more for JSON than Python does.
            raise duckdb.InvalidInputException from None
        except RecursionError:
            raise TableError(f"it is not valid JSON. {_TOO_DEEP}") from None
        see_objects(fields, records, 0, MAX_COLUMNS)
        check_width(len(fields))
        count += len(batch)
    return count


def _items(cursor: _Cursor) -> Iterator[Any]:
    return (cursor.value() for _ in cursor.entries())


def _lines(cursor: _Cursor) -> Iterator[Any]:
    while cursor.peek():
        yield cursor.value()
        cursor.take(",")


def _top_level_rows(cursor: _Cursor) -> Iterator[Any]:
    if cursor.peek() == "[":
        yield from _items(cursor)
    yield from _lines(cursor)


def _may_wrap(start: str) -> bool:
    """Say whether a list's first items hold a list of records, as `[{"page": 1}, [...]]` does."""
    cursor = _Cursor(start)
    with suppress(TableError):  # The sample may end inside a value.
        for _ in islice(cursor.entries(), _MAX_WRAPPER_ITEMS):
            if cursor.peek() and _LIST_OF_OBJECTS.match(start, cursor.position):
                return True
            cursor.skip()
    return False


def _is_keyed(start: str) -> bool:
    """Say whether an object maps ids to records, as `{"a1": {...}, "a2": {...}}` does."""
    values: list[Any] = []
    with suppress(TableError):  # The sample may end inside a value.
        values.extend(islice(_items(_Cursor(start)), 20))
    if len(values) < 2 or not all(isinstance(value, dict) for value in values):
        return False
    return bool(set(values[0]).intersection(*values))


def _keyed_rows(cursor: _Cursor) -> Iterator[Any]:
    for key in cursor.entries():
        value = cursor.value()
        record = value if isinstance(value, dict) else {"value": value}
        yield {"_key" if "key" in record else "key": key, **record}
