"""Finding a table's header among its first rows."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise, takewhile, zip_longest

from langchain_hivemem.tables.dialects import Dialect
from langchain_hivemem.tables.errors import TableError, excerpt
from langchain_hivemem.tables.names import MAX_COLUMNS, check_width
from langchain_hivemem.tables.readings import MISSING, UNIT

EMPTY = "it is empty, so it holds no table"
_MAX_ROWS_ABOVE = 100
_FIGURE = re.compile(
    rf"[-+−( ]{{0,2}}(?:{UNIT.pattern})?[-+−( \xa0]{{0,2}}\d[\d.,:/'’ \xa0\u202f-]*"
    rf"(?:[eET][-+\d:.Z]+)?\)?(?:{UNIT.pattern})?\)?"
)
_DATE = re.compile(r"\d[-/]\d|\d\.\d+\.\d{4}")
_YEAR = re.compile(r"(?:18|19|20|21)\d\d")
_UNIT = re.compile(r"[(\[].{1,12}[)\]]|[$€£¥%]|°[CF]")
# What stands in for a figure: "about 3", or a word for one that is not there.
_NO_NAME = re.compile(
    r" [\d.,]*\d(?<!\d{4})$|^(?:unknown|missing|pending|tb[acd]|n\.[ad]\.?|not? .*|free|error)$",
    re.IGNORECASE,
)
_PROSE = re.compile(r"<[!a-z]|# |(?:\S++\s++){4}\S", re.IGNORECASE)


@dataclass(frozen=True)
class Header:
    names: list[str]
    """As written. All are empty if the table has no header."""
    last_line: int
    """The last line before the data."""
    body: list[list[str]]
    """The first rows of data."""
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


def find_header(dialect: Dialect, lines: list[str]) -> Header:
    """Find the header among a text's first lines, or raise `TableError` if they hold no table."""
    sample = dialect.sample(lines)
    rows = [row.cells for row in sample]
    if not any(rows):
        dialect.check(lines)
        raise TableError(EMPTY)
    check_width(max(map(len, rows)))
    spaced = [f"{dialect.separator} " in lines[row.line - 1] for row in sample]
    position = _position(rows, spaced)
    first, position, names = _headings(rows, position)
    line, last_line = sample[first].line, sample[position].last_line
    width = max(row.width for row in sample[first : position + 1])
    width = min(width, MAX_COLUMNS)  # A spreadsheet may save thousands of empty ones.
    if _is_prose(list(filter(None, rows)), len(names)):
        raise TableError("it is prose or markup and holds no table; search it or read it instead")
    comments = [[one.strip()] for one in lines[: dialect.skipped] if one.startswith("#")]
    above = comments + [cells for cells in rows[:first] if cells]
    below = rows[position + 1 :]
    body = [cells for cells in below if cells]
    doubts, title = [], None
    if above:
        opening = excerpt(next(filter(None, above[0])))
        note = f"What is above line {line} ({opening}) is not part of the table."
        if _is_title(above, names, body):
            title = note
        else:
            doubts.append(note)
    if first == position and _is_data(names, body):
        doubts.append(f"Line {line} holds data and not names, so the columns are numbered.")
        width = max(width, *map(len, [names, *body]))
        return Header([""] * width, line - 1, [names, *body], doubts)
    if len(body) > 1 and _is_units(below[0], list(takewhile(bool, below[1:])) or body[1:]):
        units = excerpt(" ".join(filter(None, below[0])))
        doubts.append(f"Line {last_line + 1} holds units ({units}) and is left out.")
        last_line, body = sample[position + 1].last_line, body[1:]
    return Header(names + [""] * (width - len(names)), last_line, body, doubts, title)


def _is_prose(rows: list[list[str]], width: int) -> bool:
    """Say whether most rows, the first too, hold sentences or tags that form no columns."""
    wordy = [any(map(_PROSE.match, cells)) for cells in rows]
    in_columns = sum(1 < len(cells) <= width for cells in rows)
    return wordy[0] and sum(wordy) * 2 > len(rows) and in_columns <= max(1, len(rows) / 2)


def _position(rows: list[list[str]], spaced: list[bool]) -> int:
    """Return the position of the first row that is not a title, a comment or export details.

    `spaced` says of each row whether a space follows a separator in it, as in a sentence.
    """
    width = usual_width(rows)
    filled = [at for at, cells in enumerate(rows) if cells]
    if width == 1 or sum(len(rows[at]) > 1 for at in filled[2:]) == 0 < len(filled) - 3:
        return _position_in_one_column(rows, filled)
    full = [at for at, cells in enumerate(rows[:_MAX_ROWS_ABOVE]) if _is_full(cells, width)]
    if not full:
        return filled[0]
    for previous, at in pairwise(full):
        cells, following = rows[at], rows[at + 1 : at + 2]
        if len(cells) < width or figures(cells):
            continue
        above = [row for row in rows[full[0] : previous + 1] if row]
        sentence = len(above) == 1 and spaced[previous] and not any(spaced[at : at + 2])
        commented = all(row[0].startswith("# ") for row in above)
        if not any(map(figures, following)):
            if commented or (sentence and width == 2 and at > previous + 1):
                return at
            continue
        if cells not in above and _is_preamble(above, cells, gap=at > previous + 1):
            return at
        # Names stand above the figures, so the row before them is a title or names their groups.
        numeric = figures(following[0])
        if len(above) == 1 and numeric <= _names_in(cells) and len(set(cells)) == len(cells):
            later = [row for row in rows[at + 1 :] if row]
            is_only = len(later) > 1 and not any(numeric & _names_in(row) for row in later)
            if sentence or (is_only and (width == 2 or len(numeric) > 1)):
                return at
        break
    return full[0]


def _position_in_one_column(rows: list[list[str]], filled: list[int]) -> int:
    """Return the position of the name. A title is set off by a gap, or by the figures below."""
    first, top = filled[0], filled[:5]
    for previous, at in pairwise(top):
        below = [rows[one] for one in filled if one > at]
        if not below or len(rows[at]) > 1 or not _names_in(rows[at]):
            break
        gapless = filled[-1] - at == len(below)
        if all(map(figures, below[:20])):
            return at
        if at > previous + 1 and gapless and not rows[at][0].endswith("."):
            return at
    return first


def _headings(rows: list[list[str]], position: int) -> tuple[int, int, list[str]]:
    """Return the first and the last row of the header around a position, and its names.

    Rows are joined where one does not tell the columns apart, as `Sales` above `2023` and `2024`.
    """
    first = last = position
    names = rows[position]
    while len(body := list(filter(None, rows[last + 2 : last + 12]))) > 1:
        if not _is_lower_heading(names, rows[last + 1], body):
            break
        last += 1
        names = _joined(names, rows[last])
    while first and _has_repeats(names) and 1 < len(rows[first - 1]) <= len(names):
        corners = {names[0], rows[first - 1][0]} - {""}  # Headings name the first column once.
        if len(corners) > 1 or _is_data(names, rows[last + 1 :]):
            break
        first -= 1
        names = _joined(rows[first], names)
    return first, last, names


def _is_lower_heading(upper: list[str], lower: list[str], body: list[list[str]]) -> bool:
    """Say whether a row of names or years, with no label of its own, stands above the figures."""
    if len(lower) < 2 or (lower[0] and upper[0] not in ("", lower[0])) or lower == upper:
        return False
    numeric = set().union(*map(figures, body))
    own = {at for at, cell in enumerate(lower) if cell and at}
    if not own & numeric or not all(row[0] for row in body) or _is_data(upper, body):
        return False
    if len(figures(lower)) == 1:  # Such as a count of 1987, for the rows that have no label.
        return False
    for at in own & numeric:
        below = [row[at] for row in body if row[at:]]
        if _YEAR.fullmatch(lower[at]):
            if any(map(_YEAR.fullmatch, below)):
                return False
        elif at not in _names_in(lower) or _names_in(below):
            return False
    is_grouped = _has_repeats(upper) or not all(upper[1:]) or len(upper) < len(lower)
    return is_grouped or (bool(figures(lower)) and lower[0] in ("", upper[0]))


def _has_repeats(names: list[str]) -> bool:
    filled = list(filter(None, names))
    return len(set(filled)) < len(filled)


def _joined(upper: list[str], lower: list[str]) -> list[str]:
    """Join two rows of headings. A merged heading is written once, above its first column."""
    names, group = [], ""
    for position, (above, below) in enumerate(zip_longest(upper, lower, fillvalue="")):
        above = above or (group if below else "")
        names.append(" ".join(dict.fromkeys(filter(None, [above, below]))))
        group = above if below and position else ""
    return names


def _names_in(cells: list[str]) -> set[int]:
    """Return the positions of the cells that could name a column of figures."""
    return {
        at
        for at, cell in enumerate(cells)
        if cell[:1].isalpha() and not MISSING.fullmatch(cell) and not _NO_NAME.search(cell)
    }


def _is_full(cells: list[str], width: int) -> bool:
    # A header may leave its first cell empty, above a column of row names.
    filled = sum(map(bool, cells)) + (cells[:1] == [""] and len(cells) >= width)
    return filled * 2 > width + (len(cells) < width)


def _is_preamble(above: list[list[str]], names: list[str], *, gap: bool) -> bool:
    """Say whether rows are comments, details or group names, given a row of names below them."""
    return (
        all(re.match("#.|.*:$", cells[0]) for cells in above)
        or all(sum(map(bool, cells)) < len(names) - (not cells[0]) for cells in above)
        or (len(above) == 1 and len(set(above[0])) < len(above[0]) == len(set(names)))
        or (len(names) == 2 and (gap or all(not cells[0] for cells in above)))
    )


def _is_title(above: list[list[str]], names: list[str], body: list[list[str]]) -> bool:
    """Say whether rows are lone cells, above names that the figures below them prove."""
    lone = all(sum(map(bool, cells)) == 1 or cells[0].startswith("# ") for cells in above)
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
    """Say whether a row holds the columns' units, or their numbers: (1), (2) and so on."""
    written = list(filter(None, cells))
    if len(written) > 1 and written == [f"({n})" for n in range(1, len(written) + 1)]:
        return True
    if len(cells) > 2 and cells == [str(n) for n in range(1, len(cells) + 1)]:
        return all(0 in labels(row) for row in body)
    filled, numeric = labels(cells), set().union(*map(figures, body[:5]))
    if figures(cells) or not filled & numeric:
        return False
    # A dash is the unit of a count.
    if (units := [cells[at] for at in filled if cells[at] != "-"]) and all(
        map(_UNIT.fullmatch, units)
    ):
        return True
    longest = 6 if cells[0] or not all(row[0] for row in body) else 30
    short = all(len(cells[at]) <= longest and not MISSING.fullmatch(cells[at]) for at in filled)
    return short and filled <= numeric and not any(filled & labels(row) for row in body)
