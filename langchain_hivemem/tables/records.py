"""Finding the rows in JSON or JSON Lines. They are parsed one at a time, to bound memory."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

from langchain_hivemem.tables.grid import (
    Batch,
    Grid,
    Number,
    TableError,
    check_width,
    excerpt,
)

_MAX_DEPTH = 3
_BATCH_CHARACTERS = 300_000
_ONE_ROW = "The whole object is one row; unnest(column) turns a list in it into rows."
_DECODER = json.JSONDecoder(
    parse_float=Number, parse_int=Number, parse_constant=Number, strict=False
)
_SPACE = re.compile(r"(?:[\s\ufeff]|//[^\r\n]*)*+")
# A log's "[12:00] started" and a template's "{name}" do not pass.
_START = re.compile(
    _SPACE.pattern + r'(?:\{\s*(?:"[^"\n]*"\s*:|\})|\[\s*[\[{"\]]'
    r"|\[\s*(?:-?\d[\d.eE+-]*|true|false|null)\s*(?:,|\]\s*\Z))"
)


class _Cursor:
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

    def value(self) -> Any:
        self.peek()
        try:
            value, self.position = _DECODER.raw_decode(self.text, self.position)
        except json.JSONDecodeError as error:
            raise self._error(error.msg, error.pos) from None
        except RecursionError:
            raise self._error("It is nested too deeply", self.position) from None
        return value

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


@dataclass(frozen=True)
class _List:
    path: str
    start: int
    length: int


def starts_as_json(text: str) -> bool:
    return bool(_START.match(text))


def has_json_lines(text: str) -> bool:
    """Say whether text that starts as JSON has a whole value on its first line, and more below."""
    return bool(re.match(r"\s*[\[{][^\r\n]*[\]}][ \t]*[\r\n]\s*[\[{]", text))


def read_records(text: str) -> Grid:
    cursor, whole = _Cursor(text), Grid(partial(_batches, text, 0, _top_level_rows))
    if cursor.peek() == "[":
        return whole
    lists = sorted(_lists(cursor, ()), key=lambda found: -found.length)
    if cursor.peek():
        return whole
    if lists and lists[0].length >= 5 * sum(other.length for other in lists[1:]):
        items = partial(_batches, text, lists[0].start, _items)
        note = f"The rows are the items of {excerpt(lists[0].path)}."
        return Grid(items, doubts={"rows": note}) if lists[1:] else Grid(items, layout=note)
    if _is_keyed(text):
        keyed = partial(_batches, text, 0, _keyed_rows)
        return Grid(keyed, layout="The rows are the object's values, each with its key.")
    return replace(whole, is_one_object=True, doubts={"rows": _ONE_ROW} if "[" in text else {})


def _batches(
    text: str, start: int, rows: Callable[[_Cursor], Iterator[Any]]
) -> Iterator[tuple[int, Batch]]:
    cursor = _Cursor(text, start)
    records: list[dict[str, Any]] = []
    full_at = start + _BATCH_CHARACTERS
    for row in rows(cursor):
        records.append(row if isinstance(row, dict) else {"value": row})
        if cursor.position > full_at:
            yield _by_column(records)
            records, full_at = [], cursor.position + _BATCH_CHARACTERS
    yield _by_column(records)


def _by_column(records: list[dict[str, Any]]) -> tuple[int, Batch]:
    keys = dict.fromkeys(key for record in records for key in record)
    check_width(len(keys))
    return len(records), {key: [record.get(key) for record in records] for key in keys}


def _lists(cursor: _Cursor, path: tuple[str, ...]) -> Iterator[_List]:
    """Pass over a value, giving the lists of objects in it, as in `{"items": [...]}`."""
    opener, start = cursor.peek(), cursor.position
    if opener == "{" and len(path) < _MAX_DEPTH:
        for key in cursor.entries():
            yield from _lists(cursor, (*path, key))
    elif opener != "[":
        cursor.value()
    elif sum(isinstance(item, dict) for item in _items(cursor)):
        yield _List(".".join(path), start, cursor.position - start)


def _items(cursor: _Cursor) -> Iterator[Any]:
    return (cursor.value() for _ in cursor.entries())


def _top_level_rows(cursor: _Cursor) -> Iterator[Any]:
    if cursor.peek() == "[" and not has_json_lines(cursor.text):
        yield from _items(cursor)
    while cursor.peek():
        yield cursor.value()
        cursor.take(",")


def _is_keyed(text: str) -> bool:
    """Say whether an object maps ids to records, as `{"a1": {...}, "a2": {...}}` does."""
    values: list[Any] = []
    with suppress(TableError):  # The sample may end inside a value.
        values.extend(islice(_items(_Cursor(text[:_BATCH_CHARACTERS])), 20))
    if len(values) < 2 or not all(isinstance(value, dict) for value in values):
        return False
    return bool(set(values[0]).intersection(*values))


def _keyed_rows(cursor: _Cursor) -> Iterator[Any]:
    for key in cursor.entries():
        value = cursor.value()
        record = value if isinstance(value, dict) else {"value": value}
        yield {"_key" if "key" in record else "key": key, **record}
