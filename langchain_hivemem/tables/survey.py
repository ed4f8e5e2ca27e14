"""Deciding a column's type from every one of its cells.

A column that can be read in two ways stays text, and a note says why.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from langchain_hivemem.tables.columns import Column, cell_text, quoted
from langchain_hivemem.tables.grid import distinct_names, excerpt
from langchain_hivemem.tables.readings import (
    COMMA,
    DATES,
    MISSING,
    POINT,
    TRUTH,
    UNIT,
    Reading,
)

_MAX_FIELDS = 100
_MAX_DEPTH = 6
_NARROW_TO_WIDE = (
    *("BOOLEAN", "BIGINT", "DECIMAL", "HUGEINT", "DOUBLE"),
    *("DATE", "TIMESTAMP", "TIMESTAMPTZ"),
)
_SHAPE = str.maketrans("23456789", "11111111")
_FIGURE = re.compile(r"\W{0,3}\d[\d., ]{0,30}(?:\W{0,2}| ?[^\W\d]{1,4})")
_DATE_NAME = re.compile(r"(?<![a-z])(?:date|day|datum)(?![a-z])", re.IGNORECASE)
_SERIAL = re.compile(r"[2-5]\d{4}")
_ADDRESS = re.compile(r"(?:(?:25[0-5]|2[0-4]\d|1?\d?\d)(?:\.(?!\Z)|\Z)){4}")
# Postal codes, phone numbers, versions and IP addresses.
_CODE = re.compile(rf"[0+][\d ]+|\d+\.\d\d?\.\d{{1,3}}|{_ADDRESS.pattern}")
_PADDED = re.compile(r" \S.{0,60}|.{0,60}\S ")
_SHORT_DATE = re.compile(r"\d\d?([-/.])\w{1,3}\1\d\d(?: .*)?")


class Survey:
    """What has been seen of a column so far."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._kinds: set[type] = set()
        self._types: dict[Reading, set[str]] = {
            reading: set() for reading in (POINT, COMMA, TRUTH, *DATES)
        }
        self._units: set[str] = set()
        self._example: str | None = None
        self.disputed: str | None = None
        self._missing: str | None = None
        self._misfit: str | None = None
        self._mostly_figures = False
        self._padded: str | None = None
        self._item: Survey | None = None
        self._fields: dict[str, Survey] = {}

    def see(self, cells: Sequence[Any]) -> None:
        self._kinds |= set(map(type, cells)) - {type(None)}
        if not self._kinds & {list, dict}:
            distinct = set(cells) - {None}
            self._see_texts(set(map(cell_text, distinct)) if bool in self._kinds else distinct)
        elif self._kinds == {list} and self._depth < _MAX_DEPTH:
            self._item = self._item or Survey(self._depth + 1)
            self._item.see([item for cell in cells if cell for item in cell])
        elif self._kinds == {dict} and self._depth < _MAX_DEPTH:
            self._see_objects([cell for cell in cells if cell])

    def decimal_mark(self) -> Reading | None:
        """Return the reading of numbers that this column proves, if it proves one."""
        fitting = self._types.keys() & {POINT, COMMA}
        return fitting.pop() if len(fitting) == 1 else None

    def decide(self, name: str, decimal_mark: Reading | None, *, from_json: bool) -> Column:
        if self._kinds & {list, dict}:
            return self._nested(name)
        column = self._scalar(decimal_mark, from_json=from_json)
        if column.type == "VARCHAR" and self._padded and not column.doubt:
            return replace(column, doubt=f"has spaces around values, as in {excerpt(self._padded)}")
        if (
            column.type == "BIGINT"
            and _DATE_NAME.search(name)
            and _SERIAL.fullmatch(self._example or "")
        ):
            return replace(column, doubt="may count days from 1899-12-30, as spreadsheets do")
        return column

    def _scalar(self, decimal_mark: Reading | None, *, from_json: bool) -> Column:
        if self._example is None:
            return Column("VARCHAR")
        example, fitting = excerpt(self._example), list(self._types)
        if from_json and self._kinds == {str} and not self._types.keys() & set(DATES):
            quoted = POINT in fitting or COMMA in fitting
            return _as_text(f"its numbers are in quotes, as {example}; cast it" if quoted else None)
        if fitting == [POINT, COMMA]:
            if self.disputed and not decimal_mark:
                return _as_text(
                    f"{excerpt(self.disputed)} may have a decimal mark or a thousands mark; "
                    "replace() the mark and cast it"
                )
            fitting = [decimal_mark or POINT]
        if len(fitting) > 1:
            return _as_text(f"{example} may be day first or month first; use strptime()")
        if not fitting or len(self._units) > 1:
            return _as_text(self._why_unreadable())
        return self._typed(fitting[0])

    def _see_objects(self, objects: list[dict[str, Any]]) -> None:
        for key in dict.fromkeys(key for cell in objects for key in cell):
            if len(self._fields) > _MAX_FIELDS:
                return
            if key not in self._fields:
                self._fields[key] = Survey(self._depth + 1)
            self._fields[key].see([cell.get(key) for cell in objects])

    def _see_texts(self, cells: set[str]) -> None:
        stripped = set(map(str.strip, cells))
        self._padded = self._padded or min(
            filter(_PADDED.fullmatch, cells - stripped), default=None
        )
        if self._types:
            self._see_scalars(stripped)

    def _see_scalars(self, cells: set[str]) -> None:
        missing = set(filter(MISSING.fullmatch, cells))
        self._missing = self._missing or max(missing, default=None)
        if not (cells := cells - missing):
            return
        earlier, self._example = self._example, self._example or min(cells)
        if earlier is None and all(map(_ADDRESS.fullmatch, cells)):
            # 192.168.100.200 would pass for a number with points between its thousands.
            self._types, self._misfit = {}, self._example
            return
        joined = "\n".join(cells)
        shapes = set(joined.translate(_SHAPE).split("\n"))
        by_shape = shapes if joined.count("\n") < len(cells) else cells
        before = list(self._types)
        for reading in before:
            self._try(reading, by_shape if reading.by_shape else cells)
        self._units.update(UNIT.findall("".join(shapes)))
        if not self._types:
            self._find_misfit(before, cells, fitted_before=earlier is not None)
        elif self._types.keys() == {POINT, COMMA} and any(map(_is_disputed, shapes)):
            self.disputed = self.disputed or min(filter(_is_disputed, cells))

    def _try(self, reading: Reading, cells: Iterable[str]) -> None:
        for cell in cells:
            if (value := reading.read(cell)) is None:
                del self._types[reading]
                return
            self._types[reading].add(reading.type_of(value))

    def _find_misfit(
        self, readings: list[Reading], cells: set[str], *, fitted_before: bool
    ) -> None:
        misfits = min(
            ([cell for cell in cells if reading.read(cell) is None] for reading in readings),
            key=len,
        )
        self._misfit = min(misfits)
        figures = max(len(cells) - len(misfits), sum(map(bool, map(_FIGURE.fullmatch, cells))))
        self._mostly_figures = fitted_before or figures * 2 >= len(cells)

    def _why_unreadable(self) -> str | None:
        if self._misfit is None:
            return f"it mixes the units {' and '.join(sorted(self._units))}"
        if _SHORT_DATE.fullmatch(self._misfit):
            return f"{excerpt(self._misfit)} fits several dates; use strptime()"
        if not self._mostly_figures or _CODE.fullmatch(self._misfit):
            return None
        return f"{excerpt(self._misfit)} is not a plain number or date; use TRY_CAST"

    def _typed(self, reading: Reading) -> Column:
        types = self._types[reading]
        widest = max(types, key=_NARROW_TO_WIDE.index)
        if {"DECIMAL", "HUGEINT"} <= types:
            widest = "DOUBLE"
        remarks = [f"is read without its {unit}" for unit in self._units - {"%"}]
        if self._missing:
            remarks.append(f"has NULL for {excerpt(self._missing)}")
        doubt = "is read without its %, so 5% is 5" if "%" in self._units else None
        sql_type = "DECIMAL(38,4)" if widest == "DECIMAL" else widest
        return Column(sql_type, reading, doubt, " and ".join(remarks) or None)

    def _nested(self, name: str) -> Column:
        if self._kinds == {list} and self._item:
            item = self._item.decide(name, POINT, from_json=True)
            return Column(f"{item.type}[]", item=item, doubt=item.doubt)
        if self._kinds != {dict} or not 0 < len(self._fields) <= _MAX_FIELDS:
            return Column("JSON")
        names = distinct_names(list(self._fields))
        fields = {
            key: (name, survey.decide(name, POINT, from_json=True))
            for name, (key, survey) in zip(names, self._fields.items(), strict=True)
        }
        listed = ", ".join(f"{quoted(name)} {column.type}" for name, column in fields.values())
        doubts = (f"has a field {name} that {c.doubt}" for name, c in fields.values() if c.doubt)
        return Column(f"STRUCT({listed})", fields=fields, doubt=next(doubts, None))


def _as_text(reason: str | None) -> Column:
    return Column("VARCHAR", doubt=reason and f"is text, because {reason}")


def _is_disputed(cell: str) -> bool:
    return POINT.read(cell) != COMMA.read(cell)
