"""The ways in which a cell's text can be a number, a date or a truth value."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import partial

UNIT = re.compile(r"[$€£¥₹₩₽%]")
MISSING = re.compile(
    r"|n/?a|nan|nat|null|none|nil|\\N|[-–—?.]|--|#(?:n/a|div/0!|value!|ref!|num!|name\?|null!)",
    re.IGNORECASE,
)

# A leading zero marks a code, and a plus before many digits a phone number. Both stay text.
_PLAIN = r"(?:-|\+(?!\d{7}))?(?:0|[1-9]\d{0,%d})"
_ACCOUNTED = re.compile(r"\((.+)\)|(.+)-")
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
    r" ?(?P<half>[AP]M)?(?P<zone>Z|UTC|[+-]\d\d(?::?\d\d)?)?)?"
)


@dataclass(frozen=True)
class Reading:
    """One way to read a whole column."""

    read: Callable[[str], str | None]
    """Returns a cell as SQL writes it, or None if it cannot be read this way."""
    type_of: Callable[[str], str]
    """Returns the narrowest SQL type for what `read` returned."""
    by_shape: bool = False
    """Whether cells that differ only in their digits from 1 to 9 are read alike."""


def _numbers(decimal: str, groups: str) -> Reading:
    grouped = rf"[-+]?[1-9]\d{{0,2}}(?P<mark>[{groups}])(?:\d{{2,3}}(?P=mark))*\d{{3}}"
    point = re.escape(decimal)
    pattern = re.compile(
        rf"(?:{_PLAIN % 37}|{grouped}|[-+]?(?={point}\d))(?:{point}\d+)?(?:e[-+]?\d{{1,3}})?"
        r"|[-+]?inf(?:inity)?",
        re.ASCII | re.IGNORECASE,
    )
    # Lakhs are grouped by two, but only with commas: 10.20.300 is no number.
    address = re.compile(r"\.\d\d\.")
    to_sql = str.maketrans(dict.fromkeys(groups + "+") | {decimal: "."})

    def read(cell: str) -> str | None:
        if not pattern.fullmatch(cell) and not pattern.fullmatch(cell := _without_currency(cell)):
            return None
        return None if address.search(cell) else cell.translate(to_sql)

    return Reading(read, _number_type, by_shape=True)


def _without_currency(cell: str) -> str:
    """Return a number without its currency, and with its sign as programs write it."""
    cell = UNIT.sub("", unicodedata.normalize("NFKC", cell)).strip()
    cell = cell.replace("−", "-").replace("–", "-").replace("’", "'")
    if negative := _ACCOUNTED.fullmatch(cell):
        return "-" + (negative[1] or negative[2]).strip()
    return cell


def _number_type(number: str) -> str:
    whole, point, fraction = number.lstrip("-").partition(".")
    if not (whole + fraction).isdigit():
        return "DOUBLE"
    if not point:
        return "BIGINT" if len(whole) <= 18 else "HUGEINT"
    # Amounts are decimals, so that their sum has no rounding error.
    return "DECIMAL" if len(fraction) <= 4 and len(whole) <= 18 else "DOUBLE"


def _dates(pattern: str) -> Reading:
    compiled = re.compile(pattern + _TIME, re.ASCII | re.IGNORECASE)
    return Reading(partial(_read_date, compiled), _date_type)


def _read_date(pattern: re.Pattern[str], cell: str) -> str | None:
    found = pattern.fullmatch(cell)
    if not found or not (month := _MONTHS.get(found["month"].lower())):
        return None
    hour = int(found["hour"] or 0)
    if found["half"]:
        hour = hour % 12 + 12 * (found["half"].upper() == "PM")
    try:
        moment = datetime(
            int(found["year"]),
            month,
            int(found["day"]),
            hour,
            int(found["minute"] or 0),
            int(found["second"] or 0),
        )
    except ValueError:
        return None
    if not found["hour"]:
        return moment.date().isoformat()
    zone = (found["zone"] or "").upper().replace("UTC", "Z")
    return moment.isoformat() + (found["fraction"] or "") + zone


def _date_type(moment: str) -> str:
    if len(moment) == len("2024-01-31"):
        return "DATE"
    return "TIMESTAMPTZ" if moment[19:].strip(".0123456789") else "TIMESTAMP"


def _read_truth(cell: str) -> str | None:
    return cell.lower() if cell.lower() in ("true", "false") else None


_YEAR, _DAY = r"(?P<year>\d{4})", r"(?P<day>\d\d?)"
POINT = _numbers(".", ", '")
COMMA = _numbers(",", ". '")
TRUTH = Reading(_read_truth, lambda _: "BOOLEAN")
# A year of two digits has no reading: its century would be a guess.
DATES = (
    _dates(rf"{_YEAR}([-/.])(?P<month>\d\d?)\2{_DAY}"),
    _dates(rf"{_DAY}([-/.])(?P<month>\d\d?)\2{_YEAR}"),
    _dates(rf"(?P<month>\d\d?)([-/.]){_DAY}\2{_YEAR}"),
    _dates(rf"{_DAY}\.?[- ](?P<month>[a-z]{{3,9}})\.?[- ]{_YEAR}"),
    _dates(rf"(?P<month>[a-z]{{3,9}})\.? {_DAY},? {_YEAR}"),
)
