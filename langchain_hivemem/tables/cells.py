"""The formats in which a cell's text can be a number, a date or a boolean.

Each `CellFormat` checks in Python whether a cell matches it, and builds the SQL that converts a
column of matching cells. A pattern that both use must be valid in Python and in DuckDB's RE2.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import partial

from langchain_hivemem.documents.sheets import UNIT
from langchain_hivemem.tables.schema import sql_let, sql_literal

PADDING = " \t\r\n\xa0\u202f\ufeff\0\x1a\u200b\u200e\u200f\u202a\u202b\u202c\u202d\u202e"
"""The spaces and invisible marks that are stripped from both ends of a cell."""
MISSING = re.compile(
    r"(?i)|n/?a|nan|nat|null|none|nil|\\N|[-–—?.:…]|--|\.\.\.?|#(?:n/a|div/0!|value!|ref!|num!|name\?|null!)"
    r"|[$£¥€] *-|- *€"  # A spreadsheet's accounting format shows an empty amount this way.
)
"""An empty cell, or a marker for a missing value."""

_HOUR_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
_INTEGER = r"-?(?:0|[1-9]\d{0,%d})"
_ISO_DATE = r"[1-9]\d{3}-\d\d-\d\d"
_ISO_TIMESTAMP = rf"{_ISO_DATE}[T ]{_HOUR_MINUTE}:[0-5]\d(?:\.\d+)?"
CASTABLE = {
    "BOOLEAN": "(?i:true|false)",
    "BIGINT": _INTEGER % 17,
    "DECIMAL": _INTEGER % 17 + r"(?:\.\d{1,4})?",
    "HUGEINT": _INTEGER % 37,
    "DOUBLE": _INTEGER % 37 + r"(?:\.\d+)?(?:[eE][-+]?\d{1,3})?",
    "DATE": _ISO_DATE,
    "TIMESTAMP": _ISO_TIMESTAMP,
    "TIMESTAMPTZ": _ISO_TIMESTAMP + r"(?:Z|[+-](?:0\d|1[0-4]):[0-5]\d)",
}
"""For each SQL type, the pattern of the cells that need only a cast. Narrower types come first."""
TIME_OF_DAY = rf"(?:{_HOUR_MINUTE}|\b\d:[0-5]\d)(?::[0-5]\d(?:\.\d+)?)?"

# Full-width and typographic characters in numbers, and the ASCII character for each.
_TYPOGRAPHIC = "０１２３４５６７８９．，－＋（）％−–’\xa0\u202f\u2009"
_ASCII = "0123456789.,-+()%--'   "
_TO_ASCII = str.maketrans(_TYPOGRAPHIC, _ASCII)
_ACCOUNTING_NEGATIVE = re.compile(r"\((.+)\)|(.+)-")
_NO_CENTS = "[.,]--?"  # This matches the ends of "12,-" and "12.-".
_SIGN_WITH_SPACE = re.compile(r"^([-+]) +")

# The names in the calendar module are not used, because they depend on the locale.
_MONTH_NAMES = (  # noqa: SIM905
    "january february march april may june july august september october november december"
).split()
_MONTH_NUMBERS = {
    spelling: number
    for number, name in enumerate(_MONTH_NAMES, 1)
    for spelling in (name, name[:3], name[:4], str(number), f"{number:02}")
}
_YEAR = r"(?P<year>\d{4})"
_MONTH = r"(?P<month>\d\d?)"
_MONTH_NAME = r"(?P<month>[a-z]{3,9})\.?"
_DAY = r"(?P<day>\d\d?)"
_OPTIONAL_TIME = (
    r"(?:(?:T|,? )(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?P<fraction>\.\d+)?)?"
    r" ?(?P<half>[AP]M)?(?P<zone>Z|UTC|[+-](?:0\d|1[0-4])(?::?[0-5]\d)?)?)?"
)


@dataclass(frozen=True)
class CellFormat:
    """One way to read all the cells of a column, such as numbers with a decimal comma."""

    type_of: Callable[[str], str | None]
    """Returns the narrowest SQL type for a cell, or None if the cell is not in this format."""
    to_sql: Callable[[str], str]
    """Takes the SQL expression of a matching cell, and returns SQL for text that can be cast."""


def _number_format(decimal_mark: str, group_marks: str) -> CellFormat:
    # A leading zero indicates a code, and a plus before many digits indicates a phone number.
    # Neither matches, so both stay text.
    ungrouped = r"(?:-|\+(?!\d{7,}\Z))?(?:0|[1-9]\d{0,37})"
    grouped = rf"[-+]?[1-9]\d{{0,2}}(?P<mark>[{group_marks}])(?:\d{{2,3}}(?P=mark))*\d{{3}}"
    point = re.escape(decimal_mark)
    pattern = re.compile(
        rf"(?P<whole>{ungrouped}|{grouped}|[-+]?(?={point}\d))(?:{point}(?P<fraction>\d+))?"
        r"(?P<power>e[-+]?\d{1,3})?|[-+]?inf(?:inity)?",
        re.ASCII | re.IGNORECASE,
    )

    def type_of(cell: str) -> str | None:
        match = pattern.fullmatch(cell) or pattern.fullmatch(cell := _strip_unit(cell))
        # Indian numbers have groups of two digits, but only with commas. 10.20.300 is not a number.
        if not match or re.search(r"\.\d\d\.", cell):
            return None
        if match["whole"] is None or match["power"]:
            return "DOUBLE"
        digits = sum(map(str.isdigit, match["whole"]))
        if match["fraction"] is None:
            return "BIGINT" if digits <= 18 else "HUGEINT" if digits <= 38 else "DOUBLE"
        # Amounts of money are decimals, so that their sum has no rounding error.
        return "DECIMAL" if len(match["fraction"]) <= 4 and digits <= 18 else "DOUBLE"

    def to_sql(cell: str) -> str:
        translated = f"translate({cell}, {sql_literal(_TYPOGRAPHIC)}, {sql_literal(_ASCII)})"
        # A cell with as many bytes as characters is already ASCII.
        as_ascii = f"CASE WHEN strlen({cell}) = length({cell}) THEN {cell} ELSE {translated} END"
        decorations = sql_literal(f"{UNIT.pattern}|{_NO_CENTS}|[{group_marks}+)]")
        stripped = f"regexp_replace({as_ascii}, {decorations}, '', 'g')"
        return rf"replace(regexp_replace({stripped}, '^\((.*)|^(.*)-$', '-\1\2'), ',', '.')"

    return CellFormat(type_of, to_sql)


def _strip_unit(cell: str) -> str:
    """Remove a number's unit, and rewrite negatives such as `(20)` and `20-` as `-20`."""
    before, *after = UNIT.split(cell.translate(_TO_ASCII), maxsplit=1)
    if after and any(map(str.isdigit, before)) and any(map(str.isdigit, after[0])):
        return cell  # The unit is between two numbers.
    cell = (before.removeprefix("+") + after[0] if after else before).strip(" ")
    cell = re.sub(rf"(?<=\d){_NO_CENTS}$", "", cell)
    if negative := _ACCOUNTING_NEGATIVE.fullmatch(cell):
        return "-" + (negative[1] or negative[2]).strip(" ")
    return _SIGN_WITH_SPACE.sub(r"\1", cell)


def _date_format(date_pattern: str) -> CellFormat:
    pattern = re.compile(f"(?i)^{date_pattern}{_OPTIONAL_TIME}$", re.ASCII)
    return CellFormat(partial(_date_type, pattern), partial(_date_sql, pattern))


def _date_type(pattern: re.Pattern[str], cell: str) -> str | None:
    match = pattern.fullmatch(cell)
    if not match or not (month := _MONTH_NUMBERS.get(match["month"].lower())):
        return None
    hour, minute, second = (int(match[part] or 0) for part in ("hour", "minute", "second"))
    try:
        datetime(int(match["year"]), month, int(match["day"]), hour, minute, second)
    except ValueError:
        return None
    return "TIMESTAMPTZ" if match["zone"] else "TIMESTAMP" if match["hour"] else "DATE"


def _date_sql(pattern: re.Pattern[str], cell: str) -> str:
    months = [name[:3] for name in _MONTH_NAMES]
    iso_text = f"""concat(
        p.year, '-', coalesce(list_position({months}, lower(p.month[:3])), p.month::INT),
        '-', p.day,
        CASE WHEN p.hour <> '' THEN concat(
            ' ', CASE upper(p.half) WHEN '' THEN p.hour::INT
                WHEN 'AM' THEN p.hour::INT % 12 ELSE p.hour::INT % 12 + 12 END,
            ':', p.minute, ':', lpad(p.second, 2, '0'), p.fraction,
            replace(upper(p.zone), 'UTC', 'Z')
        ) END
    )"""
    parts = f"regexp_extract({cell}, {sql_literal(pattern.pattern)}, {list(pattern.groupindex)})"
    return sql_let("p", parts, iso_text)


DECIMAL_POINT = _number_format(decimal_mark=".", group_marks=", '")
DECIMAL_COMMA = _number_format(decimal_mark=",", group_marks=". '")
BOOLEAN = CellFormat(lambda cell: "BOOLEAN" if cell.lower() in ("true", "false") else None, str)
# The year-first format must be first. No format has a two-digit year, whose century is unknown.
DATE_FORMATS = (
    _date_format(f"{_YEAR}[-/.]{_MONTH}[-/.]{_DAY}"),
    _date_format(f"{_DAY}[-/.]{_MONTH}[-/.]{_YEAR}"),
    _date_format(f"{_MONTH}[-/.]{_DAY}[-/.]{_YEAR}"),
    _date_format(rf"{_DAY}\.?[- ]{_MONTH_NAME}[- ]{_YEAR}"),
    _date_format(f"{_MONTH_NAME} {_DAY},? {_YEAR}"),
)


def to_number_macro() -> str:
    """Return the SQL that defines `to_number`, which reads the numbers in a text column.

    The macro returns NULL for a cell that contains two numbers, and for a cell whose thousands
    mark is misplaced, such as `2,5` when the decimal mark is a point. It returns a number
    unchanged.
    """

    def number_sql(cell_format: CellFormat, group_marks: str) -> str:
        invalid = sql_literal(
            rf"\d[{group_marks}](?:\d|\d{{4,}})(?:\D|$)|\d[{group_marks}]\d\d(?:[^\d,]|$)"
            rf"|\d *(?:[+)]|{_NO_CENTS}|{UNIT.pattern}) *\d"
        )
        number = cell_format.to_sql("cell")
        return f"CASE WHEN NOT regexp_matches(cell, {invalid}) THEN {number} END"

    with_point = number_sql(DECIMAL_POINT, ", ")
    with_comma = number_sql(DECIMAL_COMMA, ". ")
    text = f"CASE mark WHEN '.' THEN {with_point} WHEN ',' THEN {with_comma} END"
    return f"""CREATE MACRO to_number
        (cell VARCHAR, mark := '.') AS TRY_CAST({text} AS DECIMAL(38,10)),
        (cell, mark := '.') AS cell"""
