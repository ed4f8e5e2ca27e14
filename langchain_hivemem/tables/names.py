"""Names and text as SQL takes them."""

import re

from langchain_hivemem.tables.errors import refusal
from langchain_hivemem.utils.text import normalize, printable

MAX_COLUMNS = 2000
_BARE = re.compile(r"[A-Za-z_]\w*")
# The keywords that DuckDB does not take for a column's name. A test compares them with its own.
_RESERVED = frozenset(
    """
    all analyse analyze and anti any array as asc asof asymmetric at authorization binary both by
    case cast check collate collation column concurrently constraint create cross default
    deferrable desc describe distinct do else end except false fetch for foreign freeze from full
    glob group having ilike in initially inner intersect into is isnull join lambda lateral
    leading left like limit natural not notnull null offset on only or order outer overlaps pivot
    pivot_longer pivot_wider placing positional primary qualify references returning right select
    semi show similar some summarize symmetric table tablesample then to trailing true union
    unique unpack unpivot using variadic verbose when where window with
    """.split()  # noqa: SIM905
)


def quoted(name: str) -> str:
    """Return a name as SQL takes it, whatever it holds."""
    return '"' + name.replace('"', '""') + '"'


def sql_name(name: str) -> str:
    """Return a name as a query must type it: in quotes only if it needs them."""
    return name if _BARE.fullmatch(name) and name.lower() not in _RESERVED else quoted(name)


def literal(text: str) -> str:
    """Return text as a constant in SQL, whatever it holds."""
    pieces = ["'" + piece.replace("'", "''") + "'" for piece in printable(text).split("\0")]
    return f"concat_ws(chr(0), {', '.join(pieces)})" if pieces[1:] else pieces[0]


def bound(value: str, name: str, expression: str) -> str:
    """Return SQL that computes `value` once, for an expression that uses it as `name`."""
    return f"list_transform([{value}], lambda {name}: {expression})[1]"


def check_width(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise refusal(f"it has more than {MAX_COLUMNS:,} columns, which is the limit")


def distinct_names(names: list[str]) -> list[str]:
    """Name the unnamed, and number the repeats. SQL does not tell names apart by case."""
    taken: dict[str, str] = {}
    for position, written in enumerate(names, 1):
        name = base = " ".join(as_typed(written).replace("\0", " ").split()) or f"column{position}"
        repeat = 1
        while name.lower() in taken:
            repeat += 1
            name = f"{base}_{repeat}"
        taken[name.lower()] = name
    return list(taken.values())


def as_typed(text: str) -> str:
    """Return text as a keyboard writes it, so that cells and queries that look alike are equal."""
    if text.isascii():
        return text
    return normalize("NFC", printable(text)).replace("\xa0", " ")
