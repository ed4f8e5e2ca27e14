"""Splitting lines of CSV, TSV or Markdown into rows of cells, whichever separator they have.

Finding a table's header among its first rows.

Finding the totals and remarks that follow a table's last row.
"""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, pairwise, takewhile, zip_longest
from typing import NamedTuple

from langchain_hivemem.tables.cells import MISSING, PADDING, UNIT
from langchain_hivemem.tables.schema import MAX_COLUMNS, TableError, check_width, excerpt

SAMPLE_CHARACTERS = 200_000
_SAMPLE_ROWS = 200
# In order of preference: a comma is the one most often found inside a value.
_SEPARATORS = "\t;|,"
_EXCEL_HINT = re.compile(r'\s*"?sep=([^\r\n"])"?[\r\n]', re.IGNORECASE)
_ONE_NUMBER = re.compile(r"-?[\d.]+(?:,\d+)?|")
# Not a column called #, a rank or a colour.
_COMMENT = re.compile(r'"?#(?![,;|\t\d]|[0-9a-fA-F]{6}\b)')
_MARKDOWN_RULE = re.compile(r"(?=.*\|)\s*+\|?(?:\s*+:?-++:?\s*+(?:\||$))++\s*+")
_BAR = re.compile(r"(?<!\\)\|")


class Row(NamedTuple):
    line: int
    last_line: int
    cells: list[str]
    """Up to the last one that is filled."""
    width: int
    """The number of cells, the empty ones at the end included."""


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoted: bool = True
    is_markdown: bool = False
    skipped: int = 0
    """The lines at the top that are not split: Excel's `sep=`, or comments."""

    def rows(self, lines: Iterable[str], line: int = 1) -> Iterator[Row]:
        """Split lines, the first of which has the number `line`."""
        before = line - 1
        try:
            for count, written in self._split(lines):
                cells = [cell.strip(PADDING) for cell in written]
                while cells and not cells[-1]:
                    cells.pop()
                yield Row(line, before + count, cells, len(written))
                line = before + count + 1
        except csv.Error as error:
            raise TableError(
                f"the row on line {line:,} has a quote that is not closed where its cell ends "
                f'({error}); write a quote inside a quoted cell as ""'
            ) from None

    def sample(self, lines: list[str]) -> list[Row]:
        """Return the first rows, as far as they can be read."""
        rows: list[Row] = []
        with suppress(TableError):
            rows.extend(islice(self.rows(lines[self.skipped :], self.skipped + 1), _SAMPLE_ROWS))
        return rows

    def check(self, lines: list[str]) -> None:
        deque(self.rows(lines[self.skipped :], self.skipped + 1), maxlen=0)

    def _split(self, lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
        """Give each row's cells, after the number of lines that have been read."""
        if self.is_markdown:
            return enumerate(map(_markdown_cells, lines), 1)
        reader = csv.reader(
            lines,
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=True,  # Otherwise a quote that is never closed swallows the rows after it.
        )
        return ((reader.line_num, cells) for cells in reader)


def lines_of(text: str) -> list[str]:
    return io.StringIO(text, newline="").readlines()


def dialect_of(lines: list[str]) -> Dialect:
    """Return the dialect of a text, given its first lines."""
    if hint := _EXCEL_HINT.match("".join(lines[:5])):
        return Dialect(hint[1], skipped=len(lines_of(hint[0])))
    # The last comment is kept, since it may be the header.
    above = (at for at, line in enumerate(lines) if line.strip() and not _COMMENT.match(line))
    comments = [at for at in range(next(above, 0)) if lines[at].strip()]
    skipped = comments[-1] if comments else 0
    top = [line.strip() for line in lines[skipped : skipped + _SAMPLE_ROWS] if line.strip()]
    for names, rule in pairwise(top[:30]):
        if "|" in names and _MARKDOWN_RULE.fullmatch(rule):
            return Dialect("|", is_markdown=True, skipped=skipped)
    # One column, with commas in its numbers, and perhaps with a title.
    titled = len(top) > 3 and not _ONE_NUMBER.fullmatch(top[1])
    name, *rest = top[titled:] or [""]
    if set(name).isdisjoint(_SEPARATORS) and all(map(_ONE_NUMBER.fullmatch, rest)):
        return Dialect(";" if "," in "".join(top) else ",", skipped=skipped)
    separator = _separator(lines[skipped + (len(top) > 2 and bool(comments)) :])
    # Many writers of TSV never quote.
    quoted, unquoted = (Dialect(separator, one, skipped=skipped) for one in (True, False))
    if separator == "\t" and not _samples_whole(quoted, lines):
        return unquoted
    return quoted


def _samples_whole(dialect: Dialect, lines: list[str]) -> bool:
    """Say whether no stray quote ends the sample. The lines themselves may end inside a cell."""
    rows = dialect.sample(lines)
    read = rows[-1].last_line if rows else dialect.skipped
    cut_short = sum(map(len, lines[:read])) > SAMPLE_CHARACTERS // 8
    return read == len(lines) or len(rows) == _SAMPLE_ROWS or cut_short


def _markdown_cells(line: str) -> list[str]:
    line = line.strip()
    if _MARKDOWN_RULE.fullmatch(line):
        return []
    cells = _BAR.split(line.removeprefix("|"))
    return [cell.replace("\\|", "|") for cell in (cells if cells[-1] else cells[:-1])]


def _separator(lines: list[str]) -> str:
    """Of the separators that split most rows, return the one that gives the best table."""
    rows = {
        mark: [row.cells for row in Dialect(mark, quoted=mark != "\t").sample(lines) if row.cells]
        for mark in _SEPARATORS
        if any(mark in line for line in lines)
    }
    split = {mark: sum(len(cells) > 1 for cells in rows[mark]) for mark in rows}
    likely = [mark for mark in rows if split[mark] * 2 > max(split.values())]
    return min(likely, key=lambda mark: _flaws(rows[mark]), default=",")


def _flaws(rows: list[list[str]]) -> tuple[bool, float]:
    """Say whether rows are ragged, and what share of their cells still holds a separator."""
    cells = [cell for row in rows for cell in row]
    unsplit = [cell for cell in cells if not set(cell).isdisjoint(_SEPARATORS)]
    share = sum(not _ONE_NUMBER.fullmatch(cell) for cell in unsplit) / len(cells)
    return not all(1 < len(row) <= len(rows[0]) for row in rows), share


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


RULE = "[:+]*[-=_]{3}[-=_:+]*"
# These two are for Python and for DuckDB. A last row with a label of the first kind is left out.
_TOTAL_WORDS = (
    "(?:grand |sub-?)?totals?|total g[eé]n[eé]ral|total geral|sum|(?:zwischen|gesamt)?summe"
    "|(?:ins)?gesamt|gesamtergebnis|totaal|totale|totalt|i alt|yhteensä|razem|ogółem|celkem"
    "|összesen|toplam|итого|всего|[合总總総小]?[计計]|합계|총계"
)
TOTAL = rf"(?i)\**(?:{_TOTAL_WORDS}):?\**"
MAYBE_TOTAL = (
    rf"{TOTAL}|(?:(?:grand |sub-?)?totals?\b.{{1,30}}|.{{1,30}} (?:sub-?)?total|sum of .{{1,30}}"
    "|all(?: [a-z]+)?|both sexes|overall|ensemble|summ?a|average|mean"
    "|(?:(?:opening|closing|ending) )?balance):?"
)
MAY_BE_TOTAL = "is counted as a row, but may be a total or a remark."
_LABELLED_REMARK = re.compile(
    r"(?:(?:foot)?notes?|(?:data )?sources?|remarks?|n\.?b\.?|quelle|hinweis|anmerkung(?:en)?"
    r"|fuente|fonte|notas?|remarque|bron|注|出典|资料来源) ?\d?[:：]",
    re.IGNORECASE,
)
_FOOTNOTE = re.compile(r"[#*†‡©]|[(\[]?\w[)\]] \S|\(?\d+ rows?\b")
_SENTENCE = re.compile(r"(?:\S++\s++){4}\S|[a-z]\S*+ .*\.$")


@dataclass(frozen=True)
class Footer:
    line: int | None = None
    """Where it starts, if there is one."""
    note: str | None = None
    doubt: str | None = None
    """Of a row that is counted, but may not be data."""


def find_footer(rows: Iterable[Row], header: Header) -> Footer:
    """Find the footer among a table's last rows."""
    names = [name for name in header.names if name]
    width = len(names) or max(map(len, header.body), default=1)
    held: list[Row] = []  # Rows that are data only if more data follows them.
    last: Row | None = None
    doubt = None
    unlabelled = 0
    after_gap = False
    for row in rows:
        cells = row.cells
        if not cells or (len(cells) == 1 and cells[0].startswith("___")):
            after_gap = True
        elif list(filter(None, cells)) == names or re.fullmatch(RULE, "".join(cells)):
            continue
        elif after_gap and figures(cells) and cells[1:] == header.names[1:] != []:
            held.append(row)  # The years above another table.
        elif _is_total(cells) or (width > 1 and _is_remark(cells, after_gap, held, last)):
            held.append(row)
        else:
            doubt = doubt or (f"{_quoted(held[0])} {MAY_BE_TOTAL}" if held else None)
            held, after_gap, last = [], False, row
            unlabelled += not cells[0]
    if last and _may_sum_up(last.cells, width, others_labelled=unlabelled == 1):
        doubt = doubt or f"{_quoted(last)} {MAY_BE_TOTAL}"
    if not held:
        return Footer(doubt=doubt)
    note = f"{_quoted(held[0])} starts totals or remarks, which are left out."
    return Footer(held[0].line, note, doubt)


def _is_total(cells: list[str]) -> bool:
    named = [cells[at] for at in sorted(labels(cells)) if not MISSING.fullmatch(cells[at])]
    is_first = named == [next(filter(None, cells))]
    return is_first and bool(re.fullmatch(TOTAL, named[0]) and figures(cells))


def _is_remark(cells: list[str], after_gap: bool, held: list[Row], last: Row | None) -> bool:
    """Say whether a row is a remark, given the rows held before it and the last one of data."""
    below_figures = last is not None and bool(figures(last.cells))
    if len(cells) > 1:
        # A remark with commas in it is split as a row is, and may hold a year.
        opened = any(_LABELLED_REMARK.match(row.cells[0]) for row in held)
        is_like_data = last is not None and figures(cells) == figures(last.cells)
        if _LABELLED_REMARK.match(cells[0]):
            return after_gap or not is_like_data
        if cells[0].endswith(":") and (after_gap or held):  # Such as "Closing balance:".
            return last is not None and not last.cells[0].endswith(":")
        # A footnote may start with its number.
        return opened and below_figures and figures(cells) <= {0} and not is_like_data
    if figures(cells):
        return False
    if after_gap or held or cells[0].startswith("#") or _LABELLED_REMARK.match(cells[0]):
        return True
    return below_figures and any(
        kind.match(cells[0]) and last and not kind.match(last.cells[0])
        for kind in (_FOOTNOTE, _SENTENCE)
    )


def _may_sum_up(last: list[str], width: int, *, others_labelled: bool) -> bool:
    """Say whether the last row could be a remark, or a total with an odd label or with none."""
    bare = others_labelled and not last[0] and not labels(last)
    return bare or len(last) == 1 < width or any(re.fullmatch(MAYBE_TOTAL, c) for c in last[:2])


def _quoted(row: Row) -> str:
    return f"Line {row.line:,} ({excerpt(next(filter(None, row.cells)))})"
