"""Deciding a column's type from every one of its cells.

Python sees a sample. Of the other cells, DuckDB passes over those that could not change the
decision, and hands over one of each form. A column that can be read in two ways stays text, and a
note says why.

The survey of a JSON column, whose values may be lists and objects.

Checking and converting every cell in DuckDB, which writes the typed table as Parquet.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import duckdb

from langchain_hivemem.tables.cells import (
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
from langchain_hivemem.tables.layout import EMPTY
from langchain_hivemem.tables.schema import (
    Column,
    Table,
    TableError,
    bound,
    distinct_names,
    excerpt,
    literal,
    quoted,
    sql_name,
)
from langchain_hivemem.tables.workspace import Workspace, path_sql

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


_MAX_FIELDS = 100
_MAX_DEPTH = 6


class Number(str):
    """A JSON number as it was written, which tells it from a number in quotes."""


class NestedSurvey:
    """What has been seen of a JSON value so far. In SQL, a list or an object is its JSON text."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._kinds: set[type] = set()
        self._scalars = Survey()
        self._item: NestedSurvey | None = None
        self._fields: dict[str, NestedSurvey] = {}

    def see(self, values: Sequence[Any]) -> None:
        self._kinds |= set(map(type, values)) - {type(None)}
        if self._is_scalar():
            self._scalars.see(str(one).lower() if isinstance(one, bool) else one for one in values)
        elif self._kinds == {list} and self._depth < _MAX_DEPTH:
            self._item = self._item or NestedSurvey(self._depth + 1)
            self._item.see([item for value in values if value for item in value])
        elif self._kinds == {dict} and self._depth < _MAX_DEPTH:
            see_objects(self._fields, list(filter(None, values)), self._depth + 1, _MAX_FIELDS)

    def is_json(self) -> bool:
        """Say whether its values are too unlike each other for any type but JSON."""
        is_list = self._kinds == {list} and self._item is not None
        is_struct = self._kinds == {dict} and 0 < len(self._fields) <= _MAX_FIELDS
        return not (self._is_scalar() or is_list or is_struct)

    def unsettled(self, cell: str, surveys: list[Survey]) -> list[str]:
        """As `Survey.unsettled`, for every scalar inside the value."""
        if self._is_scalar():
            return self._scalars.unsettled(cell, surveys)
        if self.is_json():
            return []
        inner = f"inner{self._depth}"
        if self._item:
            return [
                f"flatten(list_transform({self._items(cell)}, lambda {inner}: {entries}))"
                for entries in self._item.unsettled(inner, surveys)
            ]
        texts, cells = members(self._fields, cell, inner)
        lists = [
            entries
            for field, member in zip(self._fields.values(), cells, strict=True)
            for entries in field.unsettled(member, surveys)
        ]
        return [bound(texts, inner, f"flatten([{', '.join(lists)}])")] if lists else []

    def decide(self, name: str, cell: str, style: Style) -> Conversion:
        if self._is_scalar():
            return self._scalars.decide(name, cell, style, in_quotes=self._kinds == {str})
        if self.is_json():
            return Conversion(Column("JSON"), f"CAST(nullif({cell}, 'null') AS JSON)")
        inner = f"inner{self._depth}"
        if self._item:
            item = self._item.decide(f"{name}[1]", inner, style)
            sql = f"list_transform({self._items(cell)}, lambda {inner}: {item.sql})"
            return Conversion(Column(f"{item.column.type}[]", item.column.doubt), sql)
        texts, cells = members(self._fields, cell, inner)
        types, values, doubts = [], [], []
        names = distinct_names(list(self._fields))
        for own, survey, member in zip(names, self._fields.values(), cells, strict=True):
            field = survey.decide(f"{name}.{sql_name(own)}", member, style)
            types.append(f"{sql_name(own)} {field.column.type}")
            values.append(f"{quoted(own)} := {field.sql}")
            if field.column.doubt:
                doubts.append(f"has a field {sql_name(own)} that {field.column.doubt}")
        struct = bound(texts, inner, f"struct_pack({', '.join(values)})")
        column = Column(f"STRUCT({', '.join(types)})", next(iter(doubts), None))
        return Conversion(column, f"CASE WHEN {cell} IS NOT NULL THEN {struct} END")

    def _is_scalar(self) -> bool:
        return not self._kinds & {list, dict}

    def _items(self, cell: str) -> str:
        extract = "json_extract" if self._item and self._item.is_json() else "json_extract_string"
        return f"{extract}({cell}, '$[*]')"


def see_objects(
    fields: dict[str, NestedSurvey], objects: list[dict[str, Any]], depth: int, limit: int
) -> None:
    """Show each key's values to its survey, until there are more keys than `limit`."""
    for key in dict.fromkeys(key for one in objects for key in one):
        if len(fields) > limit:
            return
        if key not in fields:
            fields[key] = NestedSurvey(depth)
        fields[key].see([one.get(key) for one in objects])


def members(fields: dict[str, NestedSurvey], cell: str, name: str) -> tuple[str, list[str]]:
    """Return the SQL that lists an object's members, and that of each once the list is `name`."""
    pointers = [literal("/" + key.replace("~", "~0").replace("/", "~1")) for key in fields]
    cells = [
        f"json_extract({cell}, {pointer})" if field.is_json() else f"{name}[{position}]"
        for position, (pointer, field) in enumerate(zip(pointers, fields.values(), strict=True), 1)
    ]
    return f"json_extract_string({cell}, [{', '.join(pointers)}])", cells


_BATCH = 20_000


@dataclass(frozen=True)
class RawColumn:
    name: str
    """As written. A column of CSV that has neither a name nor a value is left out."""
    cell: str
    """The SQL of its cells' text."""
    survey: Survey | NestedSurvey


def write_table(
    workspace: Workspace,
    rows: str,
    columns: Sequence[RawColumn],
    separator: str | None,
    *,
    surveyed: bool,
) -> Table:
    """Type the relation `rows`. Unless all is `surveyed`, the surveys have seen only a sample."""
    if not surveyed:
        # In most tables the sample has shown everything, and one pass both checks and converts.
        try:
            return _write(workspace, rows, columns, Style(separator, checked=True))
        except duckdb.InvalidInputException as error:
            if UNSURVEYED not in str(error):
                raise
        _survey_the_rest(workspace, rows, columns)
    return _write(workspace, rows, columns, Style(separator, all_seen=surveyed))


def _survey_the_rest(workspace: Workspace, rows: str, columns: Sequence[RawColumn]) -> None:
    surveys: list[Survey] = []
    lists = [one for column in columns for one in column.survey.unsettled(column.cell, surveys)]
    found = workspace.connection.execute(
        f"SELECT survey, min(cell) AS cell FROM (SELECT unnest(flatten([{', '.join(lists)}]),"
        f" recursive := true) FROM {rows}) GROUP BY survey, form ORDER BY survey, cell"
    )
    while batch := found.fetchmany(_BATCH):
        cells = defaultdict(list)
        for position, cell in batch:
            cells[position].append(cell)
        for position, own in cells.items():
            surveys[position].see(own)


def _write(workspace: Workspace, rows: str, columns: Sequence[RawColumn], style: Style) -> Table:
    marks = (raw.survey.decimal_mark() for raw in columns if isinstance(raw.survey, Survey))
    style = replace(style, proven_marks=frozenset(filter(None, marks)))
    decided: dict[str, Column] = {}
    values = []
    for name, raw in zip(distinct_names([raw.name for raw in columns]), columns, strict=True):
        if not raw.name and isinstance(raw.survey, Survey) and raw.survey.is_empty:
            if style.checked:
                check = f"CASE WHEN {raw.cell} IS NULL THEN true ELSE error('{UNSURVEYED}') END"
                rows = f"(FROM {rows} WHERE {check})"
            continue
        conversion = raw.survey.decide(sql_name(name), raw.cell, style)
        decided[name] = conversion.column
        values.append(f"{conversion.sql} AS {quoted(name)}")
    if not decided:
        raise TableError(EMPTY)
    [(row_count,)] = workspace.connection.execute(
        f"COPY (SELECT {', '.join(values)} FROM {rows}) TO {path_sql(workspace.typed)}"
        " (FORMAT parquet, PARQUET_VERSION v2, COMPRESSION zstd, COMPRESSION_LEVEL 1,"
        " WRITE_BLOOM_FILTER false, ROW_GROUP_SIZE 40960, USE_TMP_FILE false)"
    ).fetchall()
    return Table(decided, row_count)
