"""Infer each column's type from all of its cells, and write the typed table as Parquet.

A `ColumnProfile` collects what is known about one column. Python profiles a sample first, and
`write_table` converts the table in DuckDB on that basis. If DuckDB meets a cell that could change a
profile, the conversion fails. DuckDB then returns one example of each shape of such cells, Python
adds them to the profiles, and the conversion runs again.

A column that can be read in two ways stays text, with a doubt that explains why.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from operator import itemgetter
from typing import Any

import duckdb

from langchain_hivemem.documents.sheets import UNIT
from langchain_hivemem.tables.cells import (
    BOOLEAN,
    CASTABLE,
    DATE_FORMATS,
    DECIMAL_COMMA,
    DECIMAL_POINT,
    MISSING,
    PADDING,
    TIME_OF_DAY,
    CellFormat,
)
from langchain_hivemem.tables.layout import EMPTY_MESSAGE
from langchain_hivemem.tables.schema import (
    Column,
    Table,
    TableError,
    distinct_names,
    excerpt,
    quote_name,
    sql_let,
    sql_literal,
    sql_name,
)
from langchain_hivemem.tables.workspace import Workspace

_FETCH_ROWS = 20_000
_MAX_STRUCT_FIELDS = 100
_MAX_DEPTH = 6
_UNPROFILED_ERROR = "a cell has not been profiled"
_NUMBER_FORMATS = (DECIMAL_POINT, DECIMAL_COMMA)
_PARQUET_TYPES = {"DECIMAL": "DECIMAL(38,4)", "HUGEINT": "DECIMAL(38,0)"}  # Parquet has no HUGEINT.

_CASTABLE_CELL = re.compile("|".join(CASTABLE.values()), re.ASCII)
# Numbers that differ only in their digits from 1 to 9 have the same shape, and so the same type.
_TO_SHAPE = str.maketrans("23456789", "11111111")
_NUMBER_LIKE = re.compile(r"\W{0,3}\d[\d., ]{0,30}(?:\W{0,2}| ?[^\W\d]{1,4})")
# Official statistics print markers such as "(D)" or "x" for a value that is withheld.
_WITHHELD_MARKER = re.compile(r"[(\[][A-Za-z]{1,3}[)\]]|\W{1,3}|[xX]")
_DATE_COLUMN_NAME = re.compile(r"(?<![a-z])(?:date|day|datum)(?![a-z])", re.IGNORECASE)
_SERIAL_DATE = re.compile(r"[2-5]\d{4}")
_IP_ADDRESS = re.compile(r"(?:(?:25[0-5]|2[0-4]\d|1?\d?\d)(?:\.(?!\Z)|\Z)){4}")
# This matches postal codes, phone numbers, versions and IP addresses.
_CODE = re.compile(rf"[0+][\d ]+|\d+\.\d\d?\.\d{{1,3}}|{_IP_ADDRESS.pattern}")
_PADDED_CELL = re.compile(r" \S.{0,60}|.{0,60}\S ")
_DATE_WITH_SHORT_YEAR = re.compile(r"\d\d?([-/.])\w{1,3}\1\d\d(?: .*)?")
_DECIMAL_POINT_CURRENCIES = {"$", "US$", "£", "¥", "￥", "円", "₹", "₩"}
_DECIMAL_MARK_ADVICE = (
    "to_number({0}) takes a point for the decimal mark, and to_number({0}, ',') a comma"
)


@dataclass(frozen=True)
class RawColumn:
    """A column whose cells are still text."""

    name: str
    """The name as it is written. A CSV column that has no name and no values is left out."""
    cell_sql: str
    """The SQL expression for the text of one of its cells."""
    profile: "ColumnProfile | JsonProfile"
    unit_note: str | None = None
    """What the number format of a sheet's column shows, which the cells' text does not."""


@dataclass(frozen=True)
class _TableContext:
    """The facts about a whole table that affect how one column is converted."""

    separator: str | None
    """None for JSON."""
    proven_formats: frozenset[CellFormat] = frozenset()
    """The number formats that some column of the table certainly has."""
    all_profiled: bool = False
    """Whether the profiles have seen every cell, and not only one of each shape."""
    verify: bool = False
    """Whether the conversion must fail on any cell that could change a profile."""


@dataclass(frozen=True)
class _Conversion:
    """A column's description, and the SQL that converts its text."""

    column: Column
    sql: str


def write_table(
    workspace: Workspace,
    rows_sql: str,
    columns: Sequence[RawColumn],
    separator: str | None,
    *,
    all_profiled: bool,
) -> Table:
    """Convert the rows that `rows_sql` selects, and write them to `workspace.output`.

    `separator` is None for JSON. `all_profiled` is false if the profiles have seen only a sample.
    """
    if not all_profiled:
        # The sample is usually representative, so one pass can both verify and convert.
        try:
            return _convert(workspace, rows_sql, columns, _TableContext(separator, verify=True))
        except duckdb.InvalidInputException as error:
            if _UNPROFILED_ERROR not in str(error):
                raise
        _profile_remaining_cells(workspace, rows_sql, columns)
    context = _TableContext(separator, all_profiled=all_profiled)
    return _convert(workspace, rows_sql, columns, context)


def _profile_remaining_cells(
    workspace: Workspace, rows_sql: str, columns: Sequence[RawColumn]
) -> None:
    """Add to each profile one example of each shape of cell that could change it."""
    profiles: list[ColumnProfile] = []
    lists = [
        sql
        for column in columns
        for sql in column.profile.unprofiled_cells_sql(column.cell_sql, profiles)
    ]
    result = workspace.connection.execute(
        f"SELECT profile, min(cell) AS cell FROM (SELECT unnest(flatten([{', '.join(lists)}]),"
        f" recursive := true) FROM {rows_sql}) GROUP BY profile, shape ORDER BY profile, cell"
    )
    while batch := result.fetchmany(_FETCH_ROWS):
        for index, rows in groupby(batch, itemgetter(0)):
            profiles[index].add(cell for _, cell in rows)


def _convert(
    workspace: Workspace, rows_sql: str, columns: Sequence[RawColumn], context: _TableContext
) -> Table:
    proven_formats = [
        raw.profile.proven_number_format()
        for raw in columns
        if isinstance(raw.profile, ColumnProfile)
    ]
    context = replace(context, proven_formats=frozenset(filter(None, proven_formats)))
    typed_columns: dict[str, Column] = {}
    values, empty_checks = [], []
    for name, raw in zip(distinct_names([raw.name for raw in columns]), columns, strict=True):
        if not raw.name and isinstance(raw.profile, ColumnProfile) and raw.profile.is_empty:
            empty_checks.append(f"{raw.cell_sql} IS NULL")
            continue
        conversion = raw.profile.conversion(sql_name(name), raw.cell_sql, context)
        unit_note = conversion.column.unit_note or raw.unit_note
        typed_columns[name] = replace(conversion.column, unit_note=unit_note)
        values.append(f"{conversion.sql} AS {quote_name(name)}")
    if not typed_columns:
        raise TableError(EMPTY_MESSAGE)
    if context.verify and empty_checks:  # Those columns may have values outside the sample.
        rows_sql = f"(FROM {rows_sql} WHERE {_verified_sql(' AND '.join(empty_checks), 'true')})"
    [(row_count,)] = workspace.connection.execute(
        f"COPY (SELECT {', '.join(values)} FROM {rows_sql}) TO {workspace.output.path_sql}"
        " (FORMAT parquet, PARQUET_VERSION v2, COMPRESSION zstd, COMPRESSION_LEVEL 1,"
        " WRITE_BLOOM_FILTER false, ROW_GROUP_SIZE 40960, USE_TMP_FILE false)"
    ).fetchall()
    return Table(typed_columns, row_count)


def _verified_sql(condition: str, value: str) -> str:
    """Return SQL that gives `value`, and that fails the conversion if `condition` is false."""
    return f"CASE WHEN {condition} THEN {value} ELSE error('{_UNPROFILED_ERROR}') END"


class ColumnProfile:
    """What is known so far about the cells of one column of text."""

    def __init__(self) -> None:
        self.is_empty = True
        # These are the formats that match every value so far, each with the SQL types it has seen.
        self._formats: dict[CellFormat, set[str]] = {
            cell_format: set() for cell_format in (*_NUMBER_FORMATS, BOOLEAN, *DATE_FORMATS)
        }
        # These match all the column's numbers, even if it also contains other text.
        self._number_formats = set(_NUMBER_FORMATS)
        self._has_numbers = False
        self._has_number_without_mark = False
        self._has_trailing_zero = False  # An ambiguous number ends in 0, as 1.200 does.
        self._is_mostly_numeric = False
        self._is_castable = True
        self._is_trimmed_ascii = True
        self._units: set[str] = set()
        # The rest are example cells, which are also quoted in doubts and remarks.
        self._example: str | None = None
        self._ambiguous_number: str | None = None  # It matches both formats, as 1.234 does.
        self._annotated_number: str | None = None  # It has extra text, as "110 p" does.
        self._missing_marker: str | None = None
        self._mismatch: str | None = None  # It ruled out the last remaining format.
        self._padded_cell: str | None = None

    def add(self, cells: Iterable[str | None]) -> None:
        """Update the profile with more of the column's cells."""
        raw = {cell for cell in cells if cell is not None}
        stripped = {cell.strip(PADDING) for cell in raw}
        self.is_empty = self.is_empty and not any(stripped)
        self._is_trimmed_ascii = (
            self._is_trimmed_ascii and raw == stripped and all(map(str.isascii, raw))
        )
        if not self._padded_cell:
            self._padded_cell = min(filter(_PADDED_CELL.fullmatch, raw - stripped), default=None)
        if not self._can_change():
            return
        self._is_castable = self._is_castable and all(map(_CASTABLE_CELL.fullmatch, raw))
        missing = set(filter(MISSING.fullmatch, stripped))
        self._missing_marker = self._missing_marker or max(missing, default=None)
        if values := stripped - missing:
            self._add_values(values)

    def unprofiled_cells_sql(self, cell: str, profiles: "list[ColumnProfile]") -> list[str]:
        """Return SQL for a list that contains the cell and its shape if it could change a profile.

        The profile appends itself to `profiles`, and the SQL refers to it by its index there.
        """
        if not self._can_change():
            return []
        if self._formats.keys() & DATE_FORMATS:
            # Every digit of a date affects whether it is valid, so only the time is ignored.
            shape = f"regexp_replace({cell}, {sql_literal(TIME_OF_DAY)}, 'T')"
        else:
            shape = f"translate({cell}, '23456789', '11111111')"
        profiles.append(self)
        entry = f"{{profile: {len(profiles) - 1}, shape: {shape}, cell: {cell}}}"
        return [f"CASE WHEN NOT ({self._fits_sql(cell)}) THEN [{entry}] END"]

    def proven_number_format(self) -> CellFormat | None:
        """Return the number format of this column, if exactly one matches all its values."""
        matching = self._formats.keys() & _NUMBER_FORMATS
        return matching.pop() if len(matching) == 1 else None

    def conversion(
        self, name: str, cell: str, context: _TableContext, *, is_json_string: bool = False
    ) -> _Conversion:
        """Choose the column's type. `name` and `cell` are the SQL for its name and for a cell."""
        cell_format, doubt = self._choose_format(name, context, is_json_string)
        if cell_format:
            conversion = self._typed_conversion(name, cell, cell_format, doubt)
        else:
            conversion = self._text_conversion(cell, context, doubt)
        if context.verify and self._can_change():
            return replace(conversion, sql=_verified_sql(self._fits_sql(cell), conversion.sql))
        return conversion

    def _can_change(self) -> bool:
        """Return whether more cells could change the column's type or its doubt."""
        return bool(self._formats) or self._is_mostly_numeric

    def _fits_sql(self, cell: str) -> str:
        """Return an SQL condition that is true for a cell that would not change the profile."""
        cell_format = next(iter(self._formats), DECIMAL_POINT)
        if self._example is None or cell_format in DATE_FORMATS[1:]:
            return f"{cell} IS NULL"
        sql_type = self._widest_type(cell_format) if self._formats else "DOUBLE"
        if cell_format in _NUMBER_FORMATS and self._number_formats != {DECIMAL_POINT}:
            sql_type = "BIGINT"  # A cell with a point could decide which mark the column uses.
        fits = f"regexp_full_match({cell}, '{CASTABLE[sql_type]}')"
        if cell_format in DATE_FORMATS:
            fits += f" AND TRY_CAST({cell} AS {sql_type}) IS NOT NULL"
        return f"{cell} IS NULL OR {fits}"

    def _add_values(self, values: set[str]) -> None:
        had_values = self._example is not None
        self._example = self._example or min(values)
        if not had_values and all(map(_IP_ADDRESS.fullmatch, values)):
            # 192.168.100.200 would otherwise be read as a number with thousands marks.
            self._formats, self._mismatch = {}, self._example
            return
        by_shape = {value.translate(_TO_SHAPE): value for value in sorted(values, reverse=True)}
        examples = by_shape.values()
        previous_formats = list(self._formats)
        for cell_format in previous_formats:
            for value in values if cell_format in DATE_FORMATS else examples:
                if (sql_type := cell_format.type_of(value)) is None:
                    del self._formats[cell_format]
                    break
                self._formats[cell_format].add(sql_type)
        if previous_formats and not self._formats:
            self._record_mismatch(previous_formats, values, had_values=had_values)
        if self._formats.keys() & _NUMBER_FORMATS or self._is_mostly_numeric:
            self._add_numbers(sorted(examples))

    def _add_numbers(self, values: list[str]) -> None:
        for value in values:
            matching = {candidate for candidate in _NUMBER_FORMATS if candidate.type_of(value)}
            if not matching:
                if any(map(str.isdigit, value)) and not value.startswith("~~"):
                    self._annotated_number = self._annotated_number or value
                continue
            self._has_numbers = True
            self._number_formats &= matching
            self._units.update(UNIT.findall(value))
            if len(matching) == 2 and re.search(r"\d[.,]\d", value):
                self._ambiguous_number = self._ambiguous_number or value
                self._has_trailing_zero |= bool(re.search(r"[.,]\d\d0", value))
            elif len(matching) == 2:
                self._has_number_without_mark = True

    def _record_mismatch(
        self, cell_formats: list[CellFormat], values: set[str], *, had_values: bool
    ) -> None:
        """Record a value that the closest format does not match, now that no format is left."""
        mismatches_by_format = [
            [value for value in values if cell_format.type_of(value) is None]
            for cell_format in cell_formats
        ]
        mismatches = min(mismatches_by_format, key=len)
        self._mismatch = min(mismatches)
        number_like = sum(bool(_NUMBER_LIKE.fullmatch(value)) for value in values)
        numeric = max(len(values) - len(mismatches), number_like)
        withheld = sum(bool(_WITHHELD_MARKER.fullmatch(value)) for value in mismatches)
        is_majority = numeric > 0 and numeric * 2 >= len(values) - withheld
        self._is_mostly_numeric = had_values or is_majority

    def _choose_format(
        self, name: str, context: _TableContext, is_json_string: bool
    ) -> tuple[CellFormat | None, str | None]:
        """Return the column's format and any doubt, or None and the reason why it stays text."""
        if self._example is None:
            return None, None
        example, matching = excerpt(self._example), list(self._formats)
        if is_json_string and not self._formats.keys() & DATE_FORMATS:
            if self._formats.keys() & _NUMBER_FORMATS:
                return None, f"its numbers are in quotes, as {example}; {self._advice(name)}"
            return None, None
        if matching and len(self._units) > 1:
            return None, self._advice(name)
        if matching == [DECIMAL_POINT, DECIMAL_COMMA]:
            if self._ambiguous_number:
                return self._resolve_decimal_mark(name, self._ambiguous_number, context)
            return DECIMAL_POINT, None
        if matching == [DECIMAL_COMMA] and self._ambiguous_number and not context.separator:
            return None, "it mixes JSON's numbers and decimal commas"
        if len(matching) > 1:
            return None, f"{example} may be day first or month first; use strptime()"
        if matching:
            return matching[0], None
        mismatch = self._mismatch or ""
        if _DATE_WITH_SHORT_YEAR.fullmatch(mismatch):
            return None, f"{excerpt(mismatch)} fits several dates; use strptime()"
        if not self._is_mostly_numeric or _CODE.fullmatch(mismatch):
            return None, None
        return None, f"{excerpt(mismatch)} is not a plain number or date; {self._advice(name)}"

    def _resolve_decimal_mark(
        self, name: str, number: str, context: _TableContext
    ) -> tuple[CellFormat | None, str | None]:
        """Choose the format of a column such as `1.234`, `5.678`, which matches both formats."""
        if not context.separator and "," not in number:
            return DECIMAL_POINT, None
        if "," in number and self._units and self._units <= _DECIMAL_POINT_CURRENCIES:
            return DECIMAL_POINT, None
        example, has_comma = excerpt(number), "," in number
        as_decimal, as_thousands = _NUMBER_FORMATS[::-1] if has_comma else _NUMBER_FORMATS
        reading = f"is read with the {'comma' if has_comma else 'point'} in {example} as a"
        decimal_doubt = f"{reading} decimal mark, not for thousands"
        # Spreadsheets separate cells with semicolons in locales that have a decimal comma.
        expected = {",": DECIMAL_POINT, ";": DECIMAL_COMMA}.get(context.separator or ",")
        proven, has_whole_number = context.proven_formats, self._has_number_without_mark
        if proven == {as_thousands}:
            return as_thousands, None
        # A program that writes 1.2 as 1.200 would also write 950 as 950.000.
        if has_whole_number and self._has_trailing_zero and not has_comma:
            if expected is as_decimal:
                return as_decimal, decimal_doubt
            return as_thousands, f"{reading} thousands mark"
        if proven == {as_decimal}:
            is_doubtful = has_whole_number or expected is as_thousands
            return as_decimal, decimal_doubt if is_doubtful else None
        if proven or expected is DECIMAL_COMMA or has_comma:
            reason = f"{example} may have a decimal mark or a thousands mark"
            return None, f"{reason}; {_DECIMAL_MARK_ADVICE.format(name)}"
        is_certain = expected and not has_whole_number and self._units <= {"%"}
        return DECIMAL_POINT, None if is_certain else decimal_doubt

    def _advice(self, name: str) -> str:
        """Return advice on how a query can convert a column that stays text."""
        if len(self._units) > 1:
            units = " and ".join(sorted(self._units))
            return f"it mixes the units {units}; filter by unit before adding up to_number({name})"
        if not self._has_numbers:
            return "use regexp_extract() or try_strptime()"
        if not self._number_formats:
            return "it mixes decimal points and decimal commas"
        if len(self._number_formats) == 2 and self._ambiguous_number:
            return _DECIMAL_MARK_ADVICE.format(name)
        has_points = DECIMAL_POINT in self._number_formats
        call = f"to_number({name})" if has_points else f"to_number({name}, ',')"
        if self._annotated_number:
            return (
                f"{call} gives NULL for {excerpt(self._annotated_number)} too, so first remove "
                "what is beside such a figure with regexp_replace()"
            )
        return f"{call} gives its numbers, and NULL for the rest"

    def _widest_type(self, cell_format: CellFormat) -> str:
        sql_types = self._formats[cell_format]
        if {"DECIMAL", "HUGEINT"} <= sql_types:  # Neither of the two can hold the other.
            return "DOUBLE"
        return max(sql_types, key=list(CASTABLE).index)

    def _typed_conversion(
        self, name: str, cell: str, cell_format: CellFormat, doubt: str | None
    ) -> _Conversion:
        sql_type = self._widest_type(cell_format)
        unit_note = next((f"is in {unit}" for unit in self._units - {"%"}), None)
        remark = f"has NULL for {excerpt(self._missing_marker)}" if self._missing_marker else None
        if "%" in self._units:
            doubt = " and ".join(filter(None, [doubt, "is read without its %, so 5% is 5"]))
        is_named_as_date = sql_type == "BIGINT" and _DATE_COLUMN_NAME.search(name)
        if is_named_as_date and _SERIAL_DATE.fullmatch(self._example or ""):
            doubt = doubt or "may count days from 1899-12-30, as spreadsheets do"
        if not self._is_castable or cell_format is DECIMAL_COMMA:
            castable = CASTABLE["BIGINT" if cell_format is DECIMAL_COMMA else sql_type]
            trimmed = f"trim({cell}, {sql_literal(PADDING)})"
            cell = f"""CASE WHEN regexp_full_match({cell}, '{castable}') THEN {cell}
                WHEN NOT regexp_full_match({trimmed}, {sql_literal(MISSING.pattern)})
                THEN {cell_format.to_sql(trimmed)} END"""
        parquet_type = _PARQUET_TYPES.get(sql_type, sql_type)
        query_type = sql_type if sql_type == "HUGEINT" else parquet_type
        column = Column(query_type, doubt, remark, unit_note)
        return _Conversion(column, f"CAST({cell} AS {parquet_type})")

    def _text_conversion(
        self, cell: str, context: _TableContext, reason: str | None
    ) -> _Conversion:
        doubt = None
        if reason:
            doubt = f"is text, because {reason}"
        elif self._padded_cell and not context.separator:
            doubt = f"has spaces around values, as in {excerpt(self._padded_cell)}"
        # Skip needless SQL, because in a wide table planning it takes longer than running it.
        is_clean = context.all_profiled and self._is_trimmed_ascii
        sql = cell if is_clean else _normalized_text_sql(cell, trim=bool(context.separator))
        return _Conversion(Column("VARCHAR", doubt), sql)


def _normalized_text_sql(cell: str, *, trim: bool) -> str:
    """Return the SQL equivalent of `normalize_text`, which skips the cells that do not need it."""
    needs_cleaning, trimmed = f"strlen({cell}) <> length({cell})", cell
    if trim:
        needs_cleaning += f" OR {cell} < '!' OR {cell}[-1] < '!'"
        trimmed = f"nullif(trim({cell}, {sql_literal(PADDING)}), '')"
    normalized = f"replace(nfc_normalize({trimmed}), chr(160), ' ')"
    return f"CASE WHEN {needs_cleaning} THEN {normalized} ELSE {cell} END"


class JsonNumber(str):
    """The text of a JSON number. The class distinguishes it from a number in quotes."""


class JsonProfile:
    """What is known so far about a JSON column, whose values may be lists and objects.

    In the SQL that it builds, a cell that is a list or an object is its JSON text.
    """

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._python_types: set[type] = set()
        self._scalars = ColumnProfile()
        self._items: JsonProfile | None = None
        self._fields: dict[str, JsonProfile] = {}

    def add(self, values: Sequence[Any]) -> None:
        """Update the profile with more of the column's decoded values."""
        self._python_types |= set(map(type, values)) - {type(None)}
        if self._is_scalar():
            self._scalars.add(
                str(value).lower() if isinstance(value, bool) else value for value in values
            )
        elif self._python_types == {list} and self._depth < _MAX_DEPTH:
            self._items = self._items or JsonProfile(self._depth + 1)
            self._items.add([item for value in values if value for item in value])
        elif self._python_types == {dict} and self._depth < _MAX_DEPTH:
            objects = list(filter(None, values))
            profile_objects(self._fields, objects, self._depth + 1, _MAX_STRUCT_FIELDS)

    def stays_json(self) -> bool:
        """Return whether the values are too irregular for any SQL type other than JSON."""
        is_list = self._python_types == {list} and self._items is not None
        is_struct = self._python_types == {dict} and 0 < len(self._fields) <= _MAX_STRUCT_FIELDS
        return not (self._is_scalar() or is_list or is_struct)

    def unprofiled_cells_sql(self, cell: str, profiles: list[ColumnProfile]) -> list[str]:
        """Apply `ColumnProfile.unprofiled_cells_sql` to every scalar inside the value."""
        if self._is_scalar():
            return self._scalars.unprofiled_cells_sql(cell, profiles)
        if self.stays_json():
            return []
        variable = f"inner{self._depth}"
        if self._items:
            return [
                f"flatten(list_transform({self._items_sql(cell)}, lambda {variable}: {sql}))"
                for sql in self._items.unprofiled_cells_sql(variable, profiles)
            ]
        extraction, field_cells = extract_fields_sql(self._fields, cell, variable)
        lists = [
            sql
            for profile, field_cell in zip(self._fields.values(), field_cells, strict=True)
            for sql in profile.unprofiled_cells_sql(field_cell, profiles)
        ]
        return [sql_let(variable, extraction, f"flatten([{', '.join(lists)}])")] if lists else []

    def conversion(self, name: str, cell: str, context: _TableContext) -> _Conversion:
        """Choose the column's type: a scalar type, a list, a struct or JSON."""
        if self._is_scalar():
            is_json_string = self._python_types == {str}
            return self._scalars.conversion(name, cell, context, is_json_string=is_json_string)
        if self.stays_json():
            return _Conversion(Column("JSON"), f"CAST(nullif({cell}, 'null') AS JSON)")
        variable = f"inner{self._depth}"
        if self._items:
            item = self._items.conversion(f"{name}[1]", variable, context)
            sql = f"list_transform({self._items_sql(cell)}, lambda {variable}: {item.sql})"
            return _Conversion(Column(f"{item.column.type}[]", item.column.doubt), sql)
        extraction, field_cells = extract_fields_sql(self._fields, cell, variable)
        definitions, values, doubts = [], [], []
        keys = distinct_names(list(self._fields))
        for key, profile, field_cell in zip(keys, self._fields.values(), field_cells, strict=True):
            field = profile.conversion(f"{name}.{sql_name(key)}", field_cell, context)
            definitions.append(f"{sql_name(key)} {field.column.type}")
            values.append(f"{quote_name(key)} := {field.sql}")
            if field.column.doubt:
                doubts.append(f"has a field {sql_name(key)} that {field.column.doubt}")
        struct = sql_let(variable, extraction, f"struct_pack({', '.join(values)})")
        column = Column(f"STRUCT({', '.join(definitions)})", next(iter(doubts), None))
        return _Conversion(column, f"CASE WHEN {cell} IS NOT NULL THEN {struct} END")

    def _is_scalar(self) -> bool:
        return not self._python_types & {list, dict}

    def _items_sql(self, cell: str) -> str:
        keeps_json = self._items and self._items.stays_json()
        function = "json_extract" if keeps_json else "json_extract_string"
        return f"{function}({cell}, '$[*]')"


def profile_objects(
    fields: dict[str, JsonProfile], objects: list[dict[str, Any]], depth: int, max_fields: int
) -> None:
    """Add each key's values to its profile in `fields`. Stop once there are over `max_fields`."""
    for key in dict.fromkeys(key for record in objects for key in record):
        if len(fields) > max_fields:
            return
        if key not in fields:
            fields[key] = JsonProfile(depth)
        fields[key].add([record.get(key) for record in objects])


def extract_fields_sql(
    fields: dict[str, JsonProfile], cell: str, variable: str
) -> tuple[str, list[str]]:
    """Return SQL that extracts all of an object's fields as a list, and the SQL for each field.

    The SQL for the fields expects that list to be named `variable`.
    """
    pointers = [sql_literal("/" + key.replace("~", "~0").replace("/", "~1")) for key in fields]
    field_cells = [
        f"json_extract({cell}, {pointer})" if profile.stays_json() else f"{variable}[{index}]"
        for index, (pointer, profile) in enumerate(zip(pointers, fields.values(), strict=True), 1)
    ]
    return f"json_extract_string({cell}, [{', '.join(pointers)}])", field_cells
