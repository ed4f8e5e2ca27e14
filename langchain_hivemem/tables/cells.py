"""The ways in which a cell's text can be a number, a date or a truth value.

Each reading says in Python whether a cell fits it, and gives the SQL that converts a column of
cells that do. Patterns that both use keep to what Python and DuckDB's RE2 have in common.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import partial

from langchain_hivemem.tables.schema import bound, literal

PADDING = " \t\r\n\xa0\u202f\ufeff\0\x1a"
# Unicode's currency signs, then those that are written in letters.
UNIT = re.compile(
    "(?:US|AU|CA|NZ|HK|MX|NT|[ACRS])?\\$|[%¢-¥֏؋৲৳૱௹฿៛₠-⃀﷼﹩＄￠￡￥￦円元원]"
    r"|zł|Kč|Ft|lei|kr\.?|Rs\.?|Rp\.?|RM|руб\.?|грн|лв\.?|S?Fr\.|TL|KSh"
    "|USD|EUR|GBP|JPY|CNY|CHF|CAD|AUD|NZD|INR|BRL|MXN|SEK|NOK|DKK|PLN|CZK|HUF|ZAR|KRW|SGD|HKD"
    "|AED|ILS|TRY|RUB|UAH|THB|IDR|MYR|VND|TWD|PKR|NGN|KES|EGP|ARS|CLP"
)
MISSING = re.compile(
    r"(?i)|n/?a|nan|nat|null|none|nil|\\N|[-–—?.:…]|--|\.\.\.?|#(?:n/a|div/0!|value!|ref!|num!|name\?|null!)"
    r"|[$£¥€] *-|- *€"  # A spreadsheet's accounting format shows nothing this way.
)
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_WHOLE = r"-?(?:0|[1-9]\d{0,%d})"
_ISO_DAY = r"[1-9]\d{3}-\d\d-\d\d"
_ISO_MOMENT = rf"{_ISO_DAY}[T ]{_CLOCK}:[0-5]\d(?:\.\d+)?"
PLAIN = {
    "BOOLEAN": "(?i:true|false)",
    "BIGINT": _WHOLE % 17,
    "DECIMAL": _WHOLE % 17 + r"(?:\.\d{1,4})?",
    "HUGEINT": _WHOLE % 37,
    "DOUBLE": _WHOLE % 37 + r"(?:\.\d+)?(?:[eE][-+]?\d{1,3})?",
    "DATE": _ISO_DAY,
    "TIMESTAMP": _ISO_MOMENT,
    "TIMESTAMPTZ": _ISO_MOMENT + r"(?:Z|[+-](?:0\d|1[0-4]):[0-5]\d)",
}
"""The cells of each type as programs write them, which need only a cast. Narrow types are first."""
TIME_OF_DAY = rf"(?:{_CLOCK}|\b\d:[0-5]\d)(?::[0-5]\d(?:\.\d+)?)?"

_TYPESET, _KEYED = (
    "０１２３４５６７８９．，－＋（）％−–’\xa0\u202f\u2009",
    "0123456789.,-+()%--'   ",
)
_AS_KEYED = str.maketrans(_TYPESET, _KEYED)
_ACCOUNTED = re.compile(r"\((.+)\)|(.+)-")
_NO_CENTS = "[.,]--?"  # As in 12,- and 12.-
_SPACED_SIGN = re.compile(r"^([-+]) +")
# Not the calendar module's names, which follow the locale.
_MONTH_NAMES = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_MONTHS = {
    spelling: number
    for number, name in enumerate(_MONTH_NAMES, 1)
    for spelling in (name, name[:3], name[:4], str(number), f"{number:02}")
}
_TIME = (
    r"(?:(?:T|,? )(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?P<fraction>\.\d+)?)?"
    r" ?(?P<half>[AP]M)?(?P<zone>Z|UTC|[+-](?:0\d|1[0-4])(?::?[0-5]\d)?)?)?"
)


@dataclass(frozen=True)
class Reading:
    """One way to read a whole column."""

    type_of: Callable[[str], str | None]
    """Returns the narrowest SQL type of a cell, or None if it cannot be read this way."""
    to_sql: Callable[[str], str]
    """Given the SQL of a cell that fits, returns that of the text which DuckDB can cast."""


def _numbers(decimal: str, groups: str) -> Reading:
    # A leading zero marks a code, and a plus before many digits a phone number. Both stay text.
    ungrouped = r"(?:-|\+(?!\d{7,}\Z))?(?:0|[1-9]\d{0,37})"
    grouped = rf"[-+]?[1-9]\d{{0,2}}(?P<mark>[{groups}])(?:\d{{2,3}}(?P=mark))*\d{{3}}"
    point = re.escape(decimal)
    pattern = re.compile(
        rf"(?P<whole>{ungrouped}|{grouped}|[-+]?(?={point}\d))(?:{point}(?P<fraction>\d+))?"
        r"(?P<power>e[-+]?\d{1,3})?|[-+]?inf(?:inity)?",
        re.ASCII | re.IGNORECASE,
    )

    def type_of(cell: str) -> str | None:
        found = pattern.fullmatch(cell) or pattern.fullmatch(cell := _without_unit(cell))
        # Lakhs are grouped by two, but only with commas: 10.20.300 is no number.
        if not found or re.search(r"\.\d\d\.", cell):
            return None
        if found["whole"] is None or found["power"]:
            return "DOUBLE"
        digits = sum(map(str.isdigit, found["whole"]))
        if found["fraction"] is None:
            return "BIGINT" if digits <= 18 else "HUGEINT" if digits <= 38 else "DOUBLE"
        # Amounts are decimals, so that their sum has no rounding error.
        return "DECIMAL" if len(found["fraction"]) <= 4 and digits <= 18 else "DOUBLE"

    def to_sql(cell: str) -> str:
        keyed = f"translate({cell}, {literal(_TYPESET)}, {literal(_KEYED)})"
        keyed = f"CASE WHEN strlen({cell}) = length({cell}) THEN {cell} ELSE {keyed} END"
        marks = literal(f"{UNIT.pattern}|{_NO_CENTS}|[{groups}+)]")
        bare = f"regexp_replace({keyed}, {marks}, '', 'g')"
        return rf"replace(regexp_replace({bare}, '^\((.*)|^(.*)-$', '-\1\2'), ',', '.')"

    return Reading(type_of, to_sql)


def _without_unit(cell: str) -> str:
    """Return a number without its currency, and with its sign as programs write it."""
    before, *after = UNIT.split(cell.translate(_AS_KEYED), maxsplit=1)
    if after and any(map(str.isdigit, before)) and any(map(str.isdigit, after[0])):
        return cell
    cell = (before.removeprefix("+") + after[0] if after else before).strip(" ")
    cell = re.sub(rf"(?<=\d){_NO_CENTS}$", "", cell)
    if negative := _ACCOUNTED.fullmatch(cell):
        return "-" + (negative[1] or negative[2]).strip(" ")
    return _SPACED_SIGN.sub(r"\1", cell)


def _dates(pattern: str) -> Reading:
    compiled = re.compile(f"(?i)^{pattern}{_TIME}$", re.ASCII)
    return Reading(partial(_date_type, compiled), partial(_date_sql, compiled))


def _date_type(pattern: re.Pattern[str], cell: str) -> str | None:
    found = pattern.fullmatch(cell)
    if not found or not (month := _MONTHS.get(found["month"].lower())):
        return None
    clock = (int(found[part] or 0) for part in ("hour", "minute", "second"))
    try:
        datetime(int(found["year"]), month, int(found["day"]), *clock)  # type: ignore[arg-type]
    except ValueError:
        return None
    return "TIMESTAMPTZ" if found["zone"] else "TIMESTAMP" if found["hour"] else "DATE"


def _date_sql(pattern: re.Pattern[str], cell: str) -> str:
    months = [name[:3] for name in _MONTH_NAMES]
    iso = f"""concat(
        p.year, '-', coalesce(list_position({months}, lower(p.month[:3])), p.month::INT),
        '-', p.day,
        CASE WHEN p.hour <> '' THEN concat(
            ' ', CASE upper(p.half) WHEN '' THEN p.hour::INT
                WHEN 'AM' THEN p.hour::INT % 12 ELSE p.hour::INT % 12 + 12 END,
            ':', p.minute, ':', lpad(p.second, 2, '0'), p.fraction,
            replace(upper(p.zone), 'UTC', 'Z')
        ) END
    )"""
    parts = f"regexp_extract({cell}, {literal(pattern.pattern)}, {list(pattern.groupindex)})"
    return bound(parts, "p", iso)


_YEAR, _MONTH, _DAY = r"(?P<year>\d{4})", r"(?P<month>\d\d?)", r"(?P<day>\d\d?)"
_NAMED_MONTH = r"(?P<month>[a-z]{3,9})\.?"
POINT = _numbers(".", ", '")
COMMA = _numbers(",", ". '")
TRUTH = Reading(lambda cell: "BOOLEAN" if cell.lower() in ("true", "false") else None, str)
# A year of two digits has no reading: its century would be a guess.
DATES = (
    _dates(f"{_YEAR}[-/.]{_MONTH}[-/.]{_DAY}"),
    _dates(f"{_DAY}[-/.]{_MONTH}[-/.]{_YEAR}"),
    _dates(f"{_MONTH}[-/.]{_DAY}[-/.]{_YEAR}"),
    _dates(rf"{_DAY}\.?[- ]{_NAMED_MONTH}[- ]{_YEAR}"),
    _dates(f"{_NAMED_MONTH} {_DAY},? {_YEAR}"),
)


def to_number_macro() -> str:
    """Return the SQL that defines `to_number`, which notes advise for numbers in a text column.

    It gives NULL for a cell whose other mark does not group thousands, as in `2,5` or `1.2.3`,
    and for one with two numbers in it.
    """

    def number(reading: Reading, groups: str) -> str:
        misfit = literal(
            rf"\d[{groups}](?:\d|\d{{4,}})(?:\D|$)|\d[{groups}]\d\d(?:[^\d,]|$)"
            rf"|\d *(?:[+)]|{_NO_CENTS}|{UNIT.pattern}) *\d"
        )
        return f"CASE WHEN NOT regexp_matches(cell, {misfit}) THEN {reading.to_sql('cell')} END"

    text = f"CASE mark WHEN '.' THEN {number(POINT, ', ')} WHEN ',' THEN {number(COMMA, '. ')} END"
    return f"CREATE MACRO to_number(cell, mark := '.') AS TRY_CAST({text} AS DECIMAL(38,10))"
