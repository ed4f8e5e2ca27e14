"""Find the layout of a table in CSV, TSV or Markdown text.

`detect_dialect` finds the separator and the quoting. `find_header` finds the column names, below
any titles and comments. `find_footer` finds the totals and remarks after the last row of data.

In this module, a cell is *numeric* if it looks like a number, a date or a time. Any other cell that
is not empty is a *label*.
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
from langchain_hivemem.tables.schema import MAX_COLUMNS, TableError, check_column_count, excerpt

SAMPLE_CHARACTERS = 200_000
EMPTY_MESSAGE = "it is empty, so it holds no table"
POSSIBLE_TOTAL_MESSAGE = "is counted as a row, but may be a total or a remark."

# Both Python and DuckDB use the next three patterns.
HORIZONTAL_RULE = "[:+]*[-=_]{3}[-=_:+]*"
TOTAL_LABEL = (
    r"(?i)\**(?:"
    "(?:grand |sub-?)?totals?|total g[eé]n[eé]ral|total geral|sum|(?:zwischen|gesamt)?summe"
    "|(?:ins)?gesamt|gesamtergebnis|totaal|totale|totalt|i alt|yhteensä|razem|ogółem|celkem"
    "|összesen|toplam|итого|всего|[合总總総小]?[计計]|합계|총계"
    r"):?\**"
)
"""A label that certainly marks a total. A last row with this label is left out."""
POSSIBLE_TOTAL_LABEL = (
    rf"{TOTAL_LABEL}|(?:(?:grand |sub-?)?totals?\b.{{1,30}}|.{{1,30}} (?:sub-?)?total"
    "|sum of .{1,30}|all(?: [a-z]+)?|both sexes|overall|ensemble|summ?a|average|mean"
    "|(?:(?:opening|closing|ending) )?balance):?"
)
"""A label that may mark a total. Its row is kept, and the table gets a doubt."""

_SAMPLE_ROWS = 200
# These are in order of preference. The comma is last, because it is the most common inside values.
_SEPARATORS = "\t;|,"
_EXCEL_SEPARATOR_LINE = re.compile(r'\s*"?sep=([^\r\n"])"?[\r\n]', re.IGNORECASE)
_NUMBER_OR_EMPTY = re.compile(r"-?[\d.]+(?:,\d+)?|")
# This does not match a column named "#", a rank such as "#1", or a color such as "#ff0000".
_COMMENT = re.compile(r'"?#(?![,;|\t\d]|[0-9a-fA-F]{6}\b)')
_MARKDOWN_RULE = re.compile(r"(?=.*\|)\s*+\|?(?:\s*+:?-++:?\s*+(?:\||$))++\s*+")
_UNESCAPED_BAR = re.compile(r"(?<!\\)\|")

_MAX_ROWS_ABOVE_HEADER = 100
_NUMERIC_CELL = re.compile(
    rf"[-+−( ]{{0,2}}(?:{UNIT.pattern})?[-+−( \xa0]{{0,2}}\d[\d.,:/'’ \xa0\u202f-]*"
    rf"(?:[eET][-+\d:.Z]+)?\)?(?:{UNIT.pattern})?\)?"
)
_DATE = re.compile(r"\d[-/]\d|\d\.\d+\.\d{4}")
_YEAR = re.compile(r"(?:18|19|20|21)\d\d")
_UNIT_CELL = re.compile(r"[(\[].{1,12}[)\]]|[$€£¥%]|°[CF]")
# Text such as "about 3" or "unknown" takes the place of a number, so it is not a column name.
_NUMBER_SUBSTITUTE = re.compile(
    r" [\d.,]*\d(?<!\d{4})$|^(?:unknown|missing|pending|tb[acd]|n\.[ad]\.?|not? .*|free|error)$",
    re.IGNORECASE,
)
_PROSE = re.compile(r"<[!a-z]|# |(?:\S++\s++){4}\S", re.IGNORECASE)

_REMARK_LABEL = re.compile(
    r"(?:(?:foot)?notes?|(?:data )?sources?|remarks?|n\.?b\.?|quelle|hinweis|anmerkung(?:en)?"
    r"|fuente|fonte|notas?|remarque|bron|注|出典|资料来源) ?\d?[:：]",
    re.IGNORECASE,
)
_FOOTNOTE = re.compile(r"[#*†‡©]|[(\[]?\w[)\]] \S|\(?\d+ rows?\b")
_SENTENCE = re.compile(r"(?:\S++\s++){4}\S|[a-z]\S*+ .*\.$")


class Row(NamedTuple):
    """One row of text. It is a named tuple, because millions of these may be created."""

    line: int
    last_line: int
    """This differs from `line` when a quoted cell contains a line break."""
    cells: list[str]
    """The stripped cells, without the empty ones at the end."""
    width: int
    """The number of cells, including the empty ones at the end."""


@dataclass(frozen=True)
class Dialect:
    """The rules for splitting a text's lines into cells."""

    separator: str
    quoted: bool = True
    is_markdown: bool = False
    skipped_lines: int = 0
    """The number of lines at the top that are comments or Excel's `sep=` line."""

    def rows(self, lines: Iterable[str], first_line: int = 1) -> Iterator[Row]:
        """Split lines into rows. `first_line` is the line number of the first one."""
        line = first_line
        try:
            for lines_read, raw_cells in self._split(lines):
                cells = [cell.strip(PADDING) for cell in raw_cells]
                while cells and not cells[-1]:
                    cells.pop()
                last_line = first_line + lines_read - 1
                yield Row(line, last_line, cells, len(raw_cells))
                line = last_line + 1
        except csv.Error as error:
            raise TableError(
                f"the row on line {line:,} has a quote that is not closed where its cell ends "
                f'({error}); write a quote inside a quoted cell as ""'
            ) from None

    def sample_rows(self, lines: list[str]) -> list[Row]:
        """Return the first rows of a text, up to any row that cannot be split."""
        rows: list[Row] = []
        with suppress(TableError):
            rows.extend(islice(self._unskipped_rows(lines), _SAMPLE_ROWS))
        return rows

    def validate(self, lines: list[str]) -> None:
        """Raise `TableError` if any row cannot be split."""
        deque(self._unskipped_rows(lines), maxlen=0)

    def _unskipped_rows(self, lines: list[str]) -> Iterator[Row]:
        return self.rows(lines[self.skipped_lines :], self.skipped_lines + 1)

    def _split(self, lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
        """For each row, yield the number of lines read so far and the row's cells."""
        if self.is_markdown:
            return enumerate(map(_markdown_cells, lines), 1)
        reader = csv.reader(
            lines,
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=True,  # Otherwise an unclosed quote turns all later rows into one cell.
        )
        return ((reader.line_num, cells) for cells in reader)


@dataclass(frozen=True)
class Header:
    """A table's column names, and where its data starts."""

    names: list[str]
    """The names as they are written. They are all empty if the table has no header."""
    last_line: int
    """The last line before the data."""
    body: list[list[str]]
    """The first rows of data."""
    doubts: list[str]
    title_note: str | None = None
    """A note on the lines above the header, when they are certainly not part of the table."""


@dataclass(frozen=True)
class Footer:
    """The totals and remarks that follow a table's data."""

    line: int | None = None
    """The line on which the footer starts, or None if there is no footer."""
    note: str | None = None
    doubt: str | None = None
    """A warning about a row that was kept, but may not be data."""


def split_lines(text: str) -> list[str]:
    """Split text at LF, CR and CRLF only, and keep the line endings."""
    return io.StringIO(text, newline="").readlines()


def numeric_positions(cells: list[str]) -> set[int]:
    """Return the positions of the cells that contain a number, a date or a time."""
    return {position for position, cell in enumerate(cells) if _NUMERIC_CELL.fullmatch(cell)}


def usual_width(rows: list[list[str]]) -> int:
    """Return the most common number of cells among the rows that have more than one."""
    widths = Counter(len(cells) for cells in rows if len(cells) > 1)
    return max(widths, key=lambda width: (widths[width], width), default=1)


def _label_positions(cells: list[str]) -> set[int]:
    return {position for position, cell in enumerate(cells) if cell} - numeric_positions(cells)


def _name_positions(cells: list[str]) -> set[int]:
    """Return the positions of the cells that could be the name of a numeric column."""
    return {
        position
        for position, cell in enumerate(cells)
        if cell[:1].isalpha()
        and not MISSING.fullmatch(cell)
        and not _NUMBER_SUBSTITUTE.search(cell)
    }


def detect_dialect(lines: list[str]) -> Dialect:
    """Return the dialect of a text, given its first lines."""
    if match := _EXCEL_SEPARATOR_LINE.match("".join(lines[:5])):
        return Dialect(match[1], skipped_lines=len(split_lines(match[0])))
    first_uncommented = next(
        (index for index, line in enumerate(lines) if line.strip() and not _COMMENT.match(line)), 0
    )
    comments = [index for index in range(first_uncommented) if lines[index].strip()]
    # The last comment is not skipped, because it may be the header.
    skipped = comments[-1] if comments else 0
    sample = [line.strip() for line in lines[skipped : skipped + _SAMPLE_ROWS] if line.strip()]
    for line, next_line in pairwise(sample[:30]):
        if "|" in line and _MARKDOWN_RULE.fullmatch(next_line):
            return Dialect("|", is_markdown=True, skipped_lines=skipped)
    # A single column of numbers may contain decimal commas, which are not separators.
    has_title = len(sample) > 3 and not _NUMBER_OR_EMPTY.fullmatch(sample[1])
    name, *values = (sample[1:] if has_title else sample) or [""]
    if set(name).isdisjoint(_SEPARATORS) and all(map(_NUMBER_OR_EMPTY.fullmatch, values)):
        return Dialect(";" if "," in "".join(sample) else ",", skipped_lines=skipped)
    start = skipped + 1 if comments and len(sample) > 2 else skipped
    dialect = Dialect(_detect_separator(lines[start:]), skipped_lines=skipped)
    # Many programs write TSV without quoting, so a quote in it may be an ordinary character.
    if dialect.separator == "\t" and not _has_valid_quotes(dialect, lines):
        return Dialect("\t", quoted=False, skipped_lines=skipped)
    return dialect


def _has_valid_quotes(dialect: Dialect, lines: list[str]) -> bool:
    """Return whether the sample can be split without running into a stray quote."""
    rows = dialect.sample_rows(lines)
    lines_read = rows[-1].last_line if rows else dialect.skipped_lines
    # `lines` may end inside a quoted cell, so a failure after much valid text does not count.
    has_read_enough = sum(map(len, lines[:lines_read])) > SAMPLE_CHARACTERS // 8
    return lines_read == len(lines) or len(rows) == _SAMPLE_ROWS or has_read_enough


def _markdown_cells(line: str) -> list[str]:
    line = line.strip()
    if _MARKDOWN_RULE.fullmatch(line):
        return []
    cells = _UNESCAPED_BAR.split(line.removeprefix("|"))
    return [cell.replace("\\|", "|") for cell in (cells if cells[-1] else cells[:-1])]


def _detect_separator(lines: list[str]) -> str:
    """Among the separators that split most rows, return the one that gives the cleanest table."""
    rows = {}
    for separator in _SEPARATORS:
        if any(separator in line for line in lines):
            sample = Dialect(separator, quoted=separator != "\t").sample_rows(lines)
            rows[separator] = [row.cells for row in sample if row.cells]
    split_rows = {separator: sum(len(cells) > 1 for cells in rows[separator]) for separator in rows}
    likely = [
        separator for separator, count in split_rows.items() if count * 2 > max(split_rows.values())
    ]
    return min(likely, key=lambda separator: _split_penalty(rows[separator]), default=",")


def _split_penalty(rows: list[list[str]]) -> tuple[bool, float]:
    """Return a sort key: whether the rows are ragged, then the share of cells with a separator."""
    cells = [cell for row in rows for cell in row]
    unsplit = [cell for cell in cells if not set(cell).isdisjoint(_SEPARATORS)]
    share = sum(not _NUMBER_OR_EMPTY.fullmatch(cell) for cell in unsplit) / len(cells)
    return not all(1 < len(row) <= len(rows[0]) for row in rows), share


def find_header(dialect: Dialect, lines: list[str]) -> Header:
    """Find the header in a text's first lines. Raise `TableError` if they contain no table."""
    sample = dialect.sample_rows(lines)
    rows = [row.cells for row in sample]
    if not any(rows):
        dialect.validate(lines)
        raise TableError(EMPTY_MESSAGE)
    check_column_count(max(map(len, rows)))
    is_spaced = [f"{dialect.separator} " in lines[row.line - 1] for row in sample]
    first, last, names = _join_header_rows(rows, _header_index(rows, is_spaced))
    line, last_line = sample[first].line, sample[last].last_line
    # A spreadsheet may save thousands of empty columns.
    width = min(max(row.width for row in sample[first : last + 1]), MAX_COLUMNS)
    if _is_prose(list(filter(None, rows)), len(names)):
        raise TableError("it is prose or markup and holds no table; search it or read it instead")
    comments = [[text.strip()] for text in lines[: dialect.skipped_lines] if text.startswith("#")]
    above = comments + [cells for cells in rows[:first] if cells]
    below = rows[last + 1 :]
    body = [cells for cells in below if cells]
    doubts, title_note = [], None
    if above:
        first_cell = excerpt(next(filter(None, above[0])))
        note = f"What is above line {line} ({first_cell}) is not part of the table."
        if _is_title(above, names, body):
            title_note = note
        else:
            doubts.append(note)
    if first == last and _is_data_row(names, body):
        doubts.append(f"Line {line} holds data and not names, so the columns are numbered.")
        width = max(width, *map(len, [names, *body]))
        return Header([""] * width, line - 1, [names, *body], doubts)
    if len(body) > 1 and _is_units_row(below[0], list(takewhile(bool, below[1:])) or body[1:]):
        units = excerpt(" ".join(filter(None, below[0])))
        doubts.append(f"Line {last_line + 1} holds units ({units}) and is left out.")
        last_line, body = sample[last + 1].last_line, body[1:]
    return Header(names + [""] * (width - len(names)), last_line, body, doubts, title_note)


def _is_prose(rows: list[list[str]], width: int) -> bool:
    """Return whether the first row and most others are sentences or tags, and form no columns."""
    has_prose = [any(map(_PROSE.match, cells)) for cells in rows]
    tabular_rows = sum(1 < len(cells) <= width for cells in rows)
    return has_prose[0] and sum(has_prose) * 2 > len(rows) and tabular_rows <= max(1, len(rows) / 2)


def _header_index(rows: list[list[str]], is_spaced: list[bool]) -> int:
    """Return the index of the first row that is not a title, a comment or export details.

    `is_spaced` tells for each row whether a space follows a separator, as it does in a sentence.
    """
    width = usual_width(rows)
    nonempty = [index for index, cells in enumerate(rows) if cells]
    if width == 1 or (len(nonempty) > 3 and all(len(rows[index]) == 1 for index in nonempty[2:])):
        return _single_column_header_index(rows, nonempty)
    candidates = [
        index
        for index, cells in enumerate(rows[:_MAX_ROWS_ABOVE_HEADER])
        if _is_mostly_filled(cells, width)
    ]
    if not candidates:
        return nonempty[0]
    # The first candidate is the header, unless a later row of names is a better one.
    for previous, index in pairwise(candidates):
        cells = rows[index]
        if len(cells) < width or numeric_positions(cells):
            continue
        above = [row for row in rows[candidates[0] : previous + 1] if row]
        has_gap = index > previous + 1
        follows_sentence = (
            len(above) == 1 and is_spaced[previous] and not any(is_spaced[index : index + 2])
        )
        numeric = numeric_positions(rows[index + 1]) if index + 1 < len(rows) else set()
        if not numeric:
            follows_comments = all(row[0].startswith("# ") for row in above)
            if follows_comments or (follows_sentence and width == 2 and has_gap):
                return index
            continue
        if cells not in above and _is_preamble(above, cells, has_gap=has_gap):
            return index
        # If this row names the numbers below it, the row above is a title or names their groups.
        if len(above) == 1 and numeric <= _name_positions(cells) and len(set(cells)) == len(cells):
            later = [row for row in rows[index + 1 :] if row]
            is_last_row_of_names = len(later) > 1 and not any(
                numeric & _name_positions(row) for row in later
            )
            if follows_sentence or (is_last_row_of_names and (width == 2 or len(numeric) > 1)):
                return index
        break
    return candidates[0]


def _single_column_header_index(rows: list[list[str]], nonempty: list[int]) -> int:
    """Return the index of the column's name: the row above the numbers, or after a blank row."""
    for previous, index in pairwise(nonempty[:5]):
        below = [rows[later] for later in nonempty if later > index]
        if not below or len(rows[index]) > 1 or not _name_positions(rows[index]):
            break
        if all(map(numeric_positions, below[:20])):
            return index
        has_no_gap_below = nonempty[-1] - index == len(below)
        if index > previous + 1 and has_no_gap_below and not rows[index][0].endswith("."):
            return index
    return nonempty[0]


def _join_header_rows(rows: list[list[str]], index: int) -> tuple[int, int, list[str]]:
    """Extend the header at `index`. Return the indexes of its first and last row, and its names.

    Rows are joined when one row does not distinguish the columns, as with `Sales` above `2023`
    and `2024`.
    """
    first = last = index
    names = rows[index]
    while len(body := list(filter(None, rows[last + 2 : last + 12]))) > 1:
        if not _is_subheader(names, rows[last + 1], body):
            break
        last += 1
        names = _join_names(names, rows[last])
    while first and _has_duplicates(names) and 1 < len(rows[first - 1]) <= len(names):
        # The rows of one header do not give the first column two different names.
        first_column_names = {names[0], rows[first - 1][0]} - {""}
        if len(first_column_names) > 1 or _is_data_row(names, rows[last + 1 :]):
            break
        first -= 1
        names = _join_names(rows[first], names)
    return first, last, names


def _is_subheader(upper: list[str], lower: list[str], body: list[list[str]]) -> bool:
    """Return whether `lower` has no row label, and has names or years above the numeric columns."""
    if len(lower) < 2 or (lower[0] and upper[0] not in ("", lower[0])) or lower == upper:
        return False
    numeric = set().union(*map(numeric_positions, body))
    filled = {position for position, cell in enumerate(lower) if cell and position}
    if not filled & numeric or not all(row[0] for row in body) or _is_data_row(upper, body):
        return False
    if len(numeric_positions(lower)) == 1:  # A single "1987" may be the count of unlabeled items.
        return False
    for position in filled & numeric:
        below = [row[position] for row in body if position < len(row)]
        if _YEAR.fullmatch(lower[position]):
            if any(map(_YEAR.fullmatch, below)):
                return False
        elif position not in _name_positions(lower) or _name_positions(below):
            return False
    upper_names_groups = _has_duplicates(upper) or not all(upper[1:]) or len(upper) < len(lower)
    return upper_names_groups or (bool(numeric_positions(lower)) and lower[0] in ("", upper[0]))


def _has_duplicates(names: list[str]) -> bool:
    filled = list(filter(None, names))
    return len(set(filled)) < len(filled)


def _join_names(upper: list[str], lower: list[str]) -> list[str]:
    """Join two header rows. A merged heading is written only above its first column."""
    names, group = [], ""
    for position, (above, below) in enumerate(zip_longest(upper, lower, fillvalue="")):
        above = above or (group if below else "")
        names.append(" ".join(dict.fromkeys(filter(None, [above, below]))))
        group = above if below and position else ""
    return names


def _is_mostly_filled(cells: list[str], width: int) -> bool:
    # A header may leave its first cell empty above a column of row labels. That counts as filled.
    filled = sum(map(bool, cells)) + (cells[:1] == [""] and len(cells) >= width)
    return filled * 2 > width + (len(cells) < width)


def _is_preamble(above: list[list[str]], names: list[str], *, has_gap: bool) -> bool:
    """Return whether the rows above `names` are comments, export details or group names."""
    return (
        all(re.match("#.|.*:$", cells[0]) for cells in above)
        or all(sum(map(bool, cells)) < len(names) - (not cells[0]) for cells in above)
        or (len(above) == 1 and len(set(above[0])) < len(above[0]) == len(set(names)))
        or (len(names) == 2 and (has_gap or all(not cells[0] for cells in above)))
    )


def _is_title(above: list[list[str]], names: list[str], body: list[list[str]]) -> bool:
    """Return whether the rows above `names` are single cells, and `names` is clearly the header."""
    are_single = all(sum(map(bool, cells)) == 1 or cells[0].startswith("# ") for cells in above)
    has_numbers_below = any(map(numeric_positions, body[:1]))
    return are_single and len(names) > 1 and not numeric_positions(names) and has_numbers_below


def _is_data_row(cells: list[str], body: list[list[str]]) -> bool:
    """Return whether a row resembles the rows below it, and so is not a header."""
    columns = [
        [row[position] for row in body if position < len(row) and row[position]]
        for position in range(len(cells))
    ]
    numeric_columns = {
        position
        for position, column in enumerate(columns)
        if len(numeric_positions(column)) * 2 > len(column)
    }
    numeric = numeric_positions(cells)
    if not numeric or not numeric <= numeric_columns:
        return False
    labels = [cells[position] for position in _label_positions(cells) & numeric_columns]
    if not all(map(MISSING.fullmatch, labels)):
        return False
    # Column names are often years, dates or consecutive numbers.
    values = [cells[position] for position in sorted(numeric)]
    for matches in (_YEAR.fullmatch, _DATE.search):
        if all(map(matches, values)):
            return all(matches(cell) for position in numeric for cell in columns[position][:5])
    numbers = [int(value) for value in values if value.isdecimal() and len(value) < 5]
    are_consecutive = all(right - left == 1 for left, right in pairwise(numbers))
    return not (len(numbers) == len(values) > 2 and are_consecutive)


def _is_units_row(cells: list[str], body: list[list[str]]) -> bool:
    """Return whether a row contains the columns' units, or column numbers such as (1) and (2)."""
    filled = list(filter(None, cells))
    if len(filled) > 1 and filled == [f"({number})" for number in range(1, len(filled) + 1)]:
        return True
    if len(cells) > 2 and cells == [str(number) for number in range(1, len(cells) + 1)]:
        return all(0 in _label_positions(row) for row in body)
    labels, numeric = _label_positions(cells), set().union(*map(numeric_positions, body[:5]))
    if numeric_positions(cells) or not labels & numeric:
        return False
    units = [cells[position] for position in labels if cells[position] != "-"]  # A count has "-".
    if units and all(map(_UNIT_CELL.fullmatch, units)):
        return True
    # A unit may be long only when the row has no label and all the rows below it have one.
    max_length = 6 if cells[0] or not all(row[0] for row in body) else 30
    are_short = all(len(cell) <= max_length and not MISSING.fullmatch(cell) for cell in filled)
    has_labels_below = any(labels & _label_positions(row) for row in body)
    return are_short and labels <= numeric and not has_labels_below


def find_footer(rows: Iterable[Row], header: Header) -> Footer:
    """Find the footer among a table's last rows."""
    names = [name for name in header.names if name]
    width = len(names) or max(map(len, header.body), default=1)
    pending: list[Row] = []  # These rows are the footer, unless more data follows them.
    last_data: Row | None = None
    doubt = None
    unlabeled_rows = 0
    after_gap = False
    for row in rows:
        cells = row.cells
        if not cells or (len(cells) == 1 and cells[0].startswith("___")):
            after_gap = True
        elif list(filter(None, cells)) == names or re.fullmatch(HORIZONTAL_RULE, "".join(cells)):
            continue
        elif after_gap and numeric_positions(cells) and cells[1:] == header.names[1:] != []:
            pending.append(row)  # A header of years is repeated, so another table starts here.
        elif _is_total(cells) or (width > 1 and _is_remark(cells, after_gap, pending, last_data)):
            pending.append(row)
        else:
            if pending and not doubt:
                doubt = f"{_describe_row(pending[0])} {POSSIBLE_TOTAL_MESSAGE}"
            pending, after_gap, last_data = [], False, row
            unlabeled_rows += not cells[0]
    if last_data and _may_be_footer(last_data.cells, width, unlabeled_rows):
        doubt = doubt or f"{_describe_row(last_data)} {POSSIBLE_TOTAL_MESSAGE}"
    if not pending:
        return Footer(doubt=doubt)
    note = f"{_describe_row(pending[0])} starts totals or remarks, which are left out."
    return Footer(pending[0].line, note, doubt)


def _is_total(cells: list[str]) -> bool:
    """Return whether a row starts with a label such as "Total", and otherwise has only numbers."""
    labels = [cells[position] for position in sorted(_label_positions(cells))]
    labels = [label for label in labels if not MISSING.fullmatch(label)]
    if labels != [next(filter(None, cells))]:
        return False
    return bool(re.fullmatch(TOTAL_LABEL, labels[0]) and numeric_positions(cells))


def _is_remark(
    cells: list[str], after_gap: bool, pending: list[Row], last_data: Row | None
) -> bool:
    """Return whether a row is a remark, given the footer so far and the last row of data."""
    numeric = numeric_positions(cells)
    follows_numbers = last_data is not None and bool(numeric_positions(last_data.cells))
    if len(cells) > 1:
        # A remark that contains commas is split into cells, and one of them may be a year.
        resembles_data = last_data is not None and numeric == numeric_positions(last_data.cells)
        if _REMARK_LABEL.match(cells[0]):
            return after_gap or not resembles_data
        if cells[0].endswith(":") and (after_gap or pending):  # An example is "Closing balance:".
            return last_data is not None and not last_data.cells[0].endswith(":")
        follows_remark = any(_REMARK_LABEL.match(row.cells[0]) for row in pending)
        # A footnote may start with its number.
        return follows_remark and follows_numbers and numeric <= {0} and not resembles_data
    if numeric:
        return False
    if after_gap or pending or cells[0].startswith("#") or _REMARK_LABEL.match(cells[0]):
        return True
    return follows_numbers and any(
        pattern.match(cells[0]) and last_data and not pattern.match(last_data.cells[0])
        for pattern in (_FOOTNOTE, _SENTENCE)
    )


def _may_be_footer(cells: list[str], width: int, unlabeled_rows: int) -> bool:
    """Return whether the last row could be a remark, or a total with an unusual label or none."""
    is_only_unlabeled_row = unlabeled_rows == 1 and not cells[0] and not _label_positions(cells)
    has_total_label = any(re.fullmatch(POSSIBLE_TOTAL_LABEL, cell) for cell in cells[:2])
    return is_only_unlabeled_row or len(cells) == 1 < width or has_total_label


def _describe_row(row: Row) -> str:
    return f"Line {row.line:,} ({excerpt(next(filter(None, row.cells)))})"
