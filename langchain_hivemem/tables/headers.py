"""Finding a table's header among its first rows."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from langchain_hivemem.tables.dialects import Row
from langchain_hivemem.tables.grid import excerpt
from langchain_hivemem.tables.readings import MISSING

_MAX_ROWS_ABOVE = 30
_FIGURE = re.compile(r"[-+−($€£¥ ]{0,3}\d[\d.,:/ \xa0\u202f-]*(?:[eET][-+\d:.Z]+)?[)%€ ]{0,2}")
_DATE = re.compile(r"\d[-/]\d|\d\.\d+\.\d{4}")
_YEAR = re.compile(r"(?:18|19|20|21)\d\d")
_UNIT = re.compile(r"[(\[].{1,12}[)\]]|[$€£¥%]|°[CF]")


@dataclass(frozen=True)
class Header:
    names: list[str]
    """As written. All are empty if the table has no header."""
    rows_before_data: int
    doubts: list[str]
    title: str | None = None
    """A note of what is above the header, if that is surely no part of the table."""


def figures(cells: list[str]) -> set[int]:
    """Return the positions of the cells that hold a number, a date or a time."""
    return {position for position, cell in enumerate(cells) if _FIGURE.fullmatch(cell)}


def labels(cells: list[str]) -> set[int]:
    """Return the positions of the cells that hold anything else."""
    return {position for position, cell in enumerate(cells) if cell} - figures(cells)


def usual_width(rows: list[list[str]]) -> int:
    widths = Counter(len(cells) for cells in rows if len(cells) > 1)
    return max(widths, key=lambda width: (widths[width], width), default=1)


def find_header(sample: list[Row]) -> Header:
    rows = [cells for _, cells in sample]
    position = _position(rows)
    line, names = sample[position]
    above = [cells for cells in rows[:position] if cells]
    below = rows[position + 1 :]
    body = [cells for cells in below if cells]
    doubts, title = [], None
    if above:
        first = excerpt(next(filter(None, above[0])))
        note = f"What is above line {line} ({first}) is not part of the table."
        if _is_title(above, names, body):
            title = note
        else:
            doubts.append(note)
    if _is_data(names, body):
        doubts.append(f"Line {line} holds data and not names, so the columns are numbered.")
        return Header([""] * max(map(len, [names, *body])), position, doubts)
    if len(body) > 1 and _is_units(below[0], body[1:]):
        units = excerpt(" ".join(filter(None, below[0])))
        doubts.append(f"Line {line + 1} holds units ({units}) and is left out.")
        return Header(names, position + 2, doubts, title)
    return Header(names, position + 1, doubts, title)


def _position(rows: list[list[str]]) -> int:
    """Return the position of the first row that is not a title, a comment or export details."""
    width = usual_width(rows)
    full = [at for at, cells in enumerate(rows[:_MAX_ROWS_ABOVE]) if _is_full(cells, width)]
    if not full:
        return next(at for at, cells in enumerate(rows) if cells)
    for previous, at in pairwise(full):
        cells, following = rows[at], rows[at + 1 : at + 2]
        if len(cells) < width or figures(cells) or not any(map(figures, following)):
            continue
        above = [row for row in rows[full[0] : previous + 1] if row]
        if cells not in above and _is_preamble(above, cells, gap=at > previous + 1):
            return at
        break
    return full[0]


def _is_full(cells: list[str], width: int) -> bool:
    # A header may leave its first cell empty, above a column of row names.
    filled = sum(map(bool, cells)) + (cells[:1] == [""] and len(cells) >= width)
    return filled * 2 > width + (len(cells) < width)


def _is_preamble(above: list[list[str]], names: list[str], *, gap: bool) -> bool:
    """Say whether rows are comments, details or group names, given a row of names below them."""
    return (
        all(cells[0].startswith("# ") or cells[0].endswith(":") for cells in above)
        or all(sum(map(bool, cells)) < len(names) - (not cells[0]) for cells in above)
        or (len(above) == 1 and len(set(above[0])) < len(above[0]) == len(set(names)))
        or (gap and len(names) <= 2)
    )


def _is_title(above: list[list[str]], names: list[str], body: list[list[str]]) -> bool:
    """Say whether rows are lone cells, above names that the figures below them prove."""
    lone = all(sum(map(bool, cells)) == 1 for cells in above)
    return lone and len(names) > 1 and not figures(names) and any(map(figures, body[:1]))


def _is_data(first: list[str], body: list[list[str]]) -> bool:
    """Say whether the first row is like those below it, and so is no header."""
    below = {at: [row[at] for row in body if row[at:] and row[at]] for at in range(len(first))}
    numeric = {at for at, cells in below.items() if len(figures(cells)) * 2 > len(cells)}
    own = sorted(figures(first))
    if not own or not numeric.issuperset(own):
        return False
    if any(not MISSING.fullmatch(first[at]) for at in labels(first) & numeric):
        return False
    # Names are often years, dates, or numbers that count up.
    for kind in (_YEAR.fullmatch, _DATE.search):
        if all(kind(first[at]) for at in own):
            return all(kind(cell) for at in own for cell in below[at][:5])
    numbers = [int(first[at]) for at in own if first[at].isdecimal() and len(first[at]) < 5]
    return not (len(numbers) == len(own) > 2 and all(b - a == 1 for a, b in pairwise(numbers)))


def _is_units(cells: list[str], body: list[list[str]]) -> bool:
    filled, numeric = labels(cells), set().union(*map(figures, body[:5]))
    if figures(cells) or not filled & numeric:
        return False
    if all(_UNIT.fullmatch(cells[at]) for at in filled):
        return True
    short = all(len(cells[at]) <= 6 and not MISSING.fullmatch(cells[at]) for at in filled)
    return short and filled <= numeric and not any(filled & labels(row) for row in body)
