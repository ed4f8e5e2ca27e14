"""Deciding a column's type from every one of its cells.

Python sees a sample. Of the other cells, DuckDB passes over those that could not change the
decision, and hands over one of each form. A column that can be read in two ways stays text, and a
note says why.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from langchain_hivemem.tables.errors import excerpt
from langchain_hivemem.tables.names import literal
from langchain_hivemem.tables.outline import Column
from langchain_hivemem.tables.readings import (
    COMMA,
    DATES,
    MISSING,
    PADDING,
    PLAIN,
    POINT,
    TIME_OF_DAY,
    TRUTH,
    UNIT,
    Reading,
)

UNSURVEYED = "a cell has not been surveyed"
_STORED_AS = {"DECIMAL": "DECIMAL(38,4)", "HUGEINT": "DECIMAL(38,0)"}  # Parquet has no HUGEINT.
_ANY_PLAIN = re.compile("|".join(PLAIN.values()), re.ASCII)
_SHAPE = str.maketrans("23456789", "11111111")
_FIGURE = re.compile(r"\W{0,3}\d[\d., ]{0,30}(?:\W{0,2}| ?[^\W\d]{1,4})")
# What statistics print for a figure that is withheld.
_FLAG = re.compile(r"[(\[][A-Za-z]{1,3}[)\]]|\W{1,3}|[xX]")
_DATE_NAME = re.compile(r"(?<![a-z])(?:date|day|datum)(?![a-z])", re.IGNORECASE)
_SERIAL = re.compile(r"[2-5]\d{4}")
_ADDRESS = re.compile(r"(?:(?:25[0-5]|2[0-4]\d|1?\d?\d)(?:\.(?!\Z)|\Z)){4}")
# Postal codes, phone numbers, versions and IP addresses.
_CODE = re.compile(rf"[0+][\d ]+|\d+\.\d\d?\.\d{{1,3}}|{_ADDRESS.pattern}")
_PADDED = re.compile(r" \S.{0,60}|.{0,60}\S ")
_SHORT_DATE = re.compile(r"\d\d?([-/.])\w{1,3}\1\d\d(?: .*)?")
_WRITTEN_WITH_A_POINT = {"$", "US$", "£", "¥", "￥", "円", "₹", "₩"}
_EITHER_MARK = "to_number({0}) takes a point for the decimal mark, and to_number({0}, ',') a comma"


@dataclass(frozen=True)
class Style:
    """What the rest of a table says about how its cells are written."""

    separator: str | None
    """None for JSON."""
    proven_marks: frozenset[Reading] = frozenset()
    all_seen: bool = False
    """Whether the survey has seen every cell itself, and not only one of each form."""
    checked: bool = False
    """Whether the conversion is to fail at any cell that the survey would have to see."""


@dataclass(frozen=True)
class Conversion:
    column: Column
    sql: str


class Survey:
    """What has been seen of a column of text so far."""

    def __init__(self) -> None:
        self.is_empty = True
        self._types: dict[Reading, set[str]] = {
            reading: set() for reading in (POINT, COMMA, TRUTH, *DATES)
        }
        self._marks = {POINT, COMMA}  # Those that fit its numbers, whatever else it holds.
        self._has_numbers = self._has_unmarked = self._has_round = self._mostly_figures = False
        self._is_plain = self._is_tidy = True
        self._units: set[str] = set()
        self._example: str | None = None
        self._disputed: str | None = None
        self._missing: str | None = None
        self._misfit: str | None = None
        self._padded: str | None = None
        self._annotated: str | None = None  # A figure with more beside it, such as `110 p`.

    def see(self, written: Iterable[str | None]) -> None:
        raw = {cell for cell in written if cell is not None}
        cells = {cell.strip(PADDING) for cell in raw}
        self.is_empty = self.is_empty and not any(cells)
        self._is_tidy = self._is_tidy and raw == cells and all(map(str.isascii, raw))
        self._padded = self._padded or min(filter(_PADDED.fullmatch, raw - cells), default=None)
        if not self._is_open():
            return
        self._is_plain = self._is_plain and all(map(_ANY_PLAIN.fullmatch, raw))
        missing = set(filter(MISSING.fullmatch, cells))
        self._missing = self._missing or max(missing, default=None)
        if cells := cells - missing:
            self._see_values(cells)

    def unsettled(self, cell: str, surveys: "list[Survey]") -> list[str]:
        """Return the SQL of a list that holds `cell` if it has to be seen, with its form.

        The survey adds itself to `surveys`, and the list names it by its position there.
        """
        if not self._is_open():
            return []
        # Numbers that differ only in their digits from 1 to 9 are read alike. Days are not.
        form = f"translate({cell}, '23456789', '11111111')"
        if self._types.keys() & DATES:
            form = f"regexp_replace({cell}, {literal(TIME_OF_DAY)}, 'T')"
        surveys.append(self)
        entry = f"{{survey: {len(surveys) - 1}, form: {form}, cell: {cell}}}"
        return [f"CASE WHEN NOT ({self._settled(cell)}) THEN [{entry}] END"]

    def decimal_mark(self) -> Reading | None:
        """Return the reading of numbers that this column proves, if it proves one."""
        fitting = self._types.keys() & {POINT, COMMA}
        return fitting.pop() if len(fitting) == 1 else None

    def decide(self, name: str, cell: str, style: Style, *, in_quotes: bool = False) -> Conversion:
        """Return the column that a query types as `name`, and the SQL that makes it of `cell`."""
        reading, doubt = self._reading(name, style, in_quotes)
        if reading:
            decided = self._typed(name, cell, reading, doubt)
        else:
            doubt = doubt and f"is text, because {doubt}"
            if self._padded and not doubt and not style.separator:
                doubt = f"has spaces around values, as in {excerpt(self._padded)}"
            # In a wide table, planning the SQL takes longer than running it.
            as_it_is = style.all_seen and self._is_tidy
            sql = cell if as_it_is else _text(cell, trim=bool(style.separator))
            decided = Conversion(Column("VARCHAR", doubt), sql)
        if not (style.checked and self._is_open()):
            return decided
        settled, failure = self._settled(cell), f"error('{UNSURVEYED}')"
        return replace(decided, sql=f"CASE WHEN {settled} THEN {decided.sql} ELSE {failure} END")

    def _is_open(self) -> bool:
        return bool(self._types) or self._mostly_figures

    def _settled(self, cell: str) -> str:
        """Return the SQL that says whether a cell would leave the survey as it is."""
        reading = next(iter(self._types), POINT)
        if self._example is None or reading in DATES[1:]:
            return f"{cell} IS NULL"
        kind = self._widest(reading) if self._types else "DOUBLE"
        if reading in (POINT, COMMA) and self._marks != {POINT}:
            kind = "BIGINT"  # A point would be news.
        fits = f"regexp_full_match({cell}, '{PLAIN[kind]}')"
        if reading in DATES:
            fits += f" AND TRY_CAST({cell} AS {kind}) IS NOT NULL"
        return f"{cell} IS NULL OR {fits}"

    def _see_values(self, cells: set[str]) -> None:
        earlier, self._example = self._example, self._example or min(cells)
        if earlier is None and all(map(_ADDRESS.fullmatch, cells)):
            # 192.168.100.200 would pass for a number with points between its thousands.
            self._types, self._misfit = {}, self._example
            return
        shapes = {cell.translate(_SHAPE): cell for cell in sorted(cells, reverse=True)}.values()
        before = list(self._types)
        for reading in before:
            self._try(reading, cells if reading in DATES else shapes)
        if before and not self._types:
            self._find_misfit(before, cells, fitted_before=earlier is not None)
        if POINT in self._types or COMMA in self._types or self._mostly_figures:
            self._see_numbers(sorted(shapes))

    def _try(self, reading: Reading, cells: Iterable[str]) -> None:
        for cell in cells:
            if (kind := reading.type_of(cell)) is None:
                del self._types[reading]
                return
            self._types[reading].add(kind)

    def _see_numbers(self, cells: list[str]) -> None:
        for cell in cells:
            if not (marks := {mark for mark in (POINT, COMMA) if mark.type_of(cell)}):
                if any(map(str.isdigit, cell)):
                    self._annotated = self._annotated or cell
                continue
            self._has_numbers = True
            self._marks &= marks
            self._units.update(UNIT.findall(cell))
            if len(marks) == 2 and re.search(r"\d[.,]\d", cell):
                self._disputed = self._disputed or cell
                self._has_round = self._has_round or bool(re.search(r"\.\d\d0", cell))
            elif len(marks) == 2:
                self._has_unmarked = True

    def _find_misfit(
        self, readings: list[Reading], cells: set[str], *, fitted_before: bool
    ) -> None:
        misfits = min(
            ([cell for cell in cells if reading.type_of(cell) is None] for reading in readings),
            key=len,
        )
        self._misfit = min(misfits)
        figures = max(len(cells) - len(misfits), sum(map(bool, map(_FIGURE.fullmatch, cells))))
        flags = sum(map(bool, map(_FLAG.fullmatch, misfits)))
        self._mostly_figures = fitted_before or 0 < figures * 2 >= len(cells) - flags

    def _reading(
        self, name: str, style: Style, in_quotes: bool
    ) -> tuple[Reading | None, str | None]:
        """Return how to read the cells and any doubt of it, or None and why they stay text."""
        if self._example is None:
            return None, None
        example, fitting = excerpt(self._example), list(self._types)
        if in_quotes and not self._types.keys() & DATES:
            if self._types.keys() & {POINT, COMMA}:
                return None, f"its numbers are in quotes, as {example}; {self._advice(name)}"
            return None, None
        if fitting and len(self._units) > 1:
            return None, self._advice(name)
        if fitting == [POINT, COMMA]:
            return self._disputed_reading(name, style) if self._disputed else (POINT, None)
        if fitting == [COMMA] and self._disputed and not style.separator:
            return None, "it mixes JSON's numbers and decimal commas"
        if len(fitting) > 1:
            return None, f"{example} may be day first or month first; use strptime()"
        if fitting:
            return fitting[0], None
        misfit = self._misfit or ""
        if _SHORT_DATE.fullmatch(misfit):
            return None, f"{excerpt(misfit)} fits several dates; use strptime()"
        if not self._mostly_figures or _CODE.fullmatch(misfit):
            return None, None
        return None, f"{excerpt(misfit)} is not a plain number or date; {self._advice(name)}"

    def _disputed_reading(self, name: str, style: Style) -> tuple[Reading | None, str | None]:
        """Read a column such as `1.234`, `5.678`, which cannot tell by itself what its mark is."""
        disputed = self._disputed or ""
        if not style.separator and "," not in disputed:
            return POINT, None
        if "," in disputed and self._units and self._units <= _WRITTEN_WITH_A_POINT:
            return POINT, None
        if len(style.proven_marks) == 1:
            return next(iter(style.proven_marks)), None
        shown = excerpt(disputed)
        # Semicolons are what spreadsheets write where a point groups thousands.
        if style.proven_marks or style.separator == ";" or "," in disputed:
            why = f"{shown} may have a decimal mark or a thousands mark"
            return None, f"{why}; {_EITHER_MARK.format(name)}"
        # Whatever writes 1.2 as 1.200 also writes 950 as 950.000.
        if self._has_unmarked and self._has_round and style.separator != ",":
            return COMMA, f"is read with the point in {shown} as a thousands mark"
        if self._has_unmarked or style.separator != "," or self._units - {"%"}:
            return POINT, f"is read with the point in {shown} as a decimal mark, not for thousands"
        return POINT, None

    def _advice(self, name: str) -> str:
        """Say how to get at the values of a column that stays text."""
        if len(self._units) > 1:
            return f"it mixes the units {' and '.join(sorted(self._units))}"
        if not self._has_numbers:
            return "use regexp_extract() or try_strptime()"
        if not self._marks:
            return "it mixes decimal points and decimal commas"
        if len(self._marks) == 2 and self._disputed:
            return _EITHER_MARK.format(name)
        call = f"to_number({name})" if POINT in self._marks else f"to_number({name}, ',')"
        if self._annotated:
            return (
                f"{call} gives NULL for {excerpt(self._annotated)} too, so first remove what is "
                "beside such a figure with regexp_replace()"
            )
        return f"{call} gives its numbers, and NULL for the rest"

    def _widest(self, reading: Reading) -> str:
        types = self._types[reading]
        return "DOUBLE" if {"DECIMAL", "HUGEINT"} <= types else max(types, key=list(PLAIN).index)

    def _typed(self, name: str, cell: str, reading: Reading, doubt: str | None) -> Conversion:
        kind = self._widest(reading)
        remarks = [f"is read without its {unit}" for unit in self._units - {"%"}]
        if self._missing:
            remarks.append(f"has NULL for {excerpt(self._missing)}")
        if "%" in self._units:
            doubt = " and ".join(filter(None, [doubt, "is read without its %, so 5% is 5"]))
        if kind == "BIGINT" and _DATE_NAME.search(name) and _SERIAL.fullmatch(self._example or ""):
            doubt = doubt or "may count days from 1899-12-30, as spreadsheets do"
        if not self._is_plain or reading is COMMA:
            plain = PLAIN["BIGINT" if reading is COMMA else kind]
            trimmed = f"trim({cell}, {literal(PADDING)})"
            cell = f"""CASE WHEN regexp_full_match({cell}, '{plain}') THEN {cell}
                WHEN NOT regexp_full_match({trimmed}, {literal(MISSING.pattern)})
                THEN {reading.to_sql(trimmed)} END"""
        stored = _STORED_AS.get(kind, kind)
        column = Column(kind if kind == "HUGEINT" else stored, doubt, " and ".join(remarks) or None)
        return Conversion(column, f"CAST({cell} AS {stored})")


def _text(cell: str, *, trim: bool) -> str:
    """Return the SQL of a text cell as `as_typed` gives it. Most need nothing done to them."""
    untidy, tidied = f"strlen({cell}) <> length({cell})", cell
    if trim:
        untidy += f" OR {cell} < '!' OR {cell}[-1] < '!'"
        tidied = f"nullif(trim({cell}, {literal(PADDING)}), '')"
    return (
        f"CASE WHEN {untidy} THEN replace(nfc_normalize({tidied}), chr(160), ' ') ELSE {cell} END"
    )
