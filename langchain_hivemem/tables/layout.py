"""Find a table's header and footer among its rows.

`find_header` finds the column names. They are below any titles, and never below a row of data.
`find_footer` finds the totals and remarks after the last row of data. Both write a note that counts
the cells which they leave out.

A cell is *numeric* if it looks like a number, a date or a time. Any other cell that is not empty is
a *label*. A *name* is a label that could head a numeric column, which `..` or `unknown` could not.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import filterfalse, islice, pairwise, takewhile, zip_longest

from langchain_hivemem.documents.sheets import UNIT, FormattedCell
from langchain_hivemem.tables.cells import MISSING
from langchain_hivemem.tables.dialect import SAMPLE_ROWS, Row
from langchain_hivemem.tables.schema import MAX_COLUMNS, TableError, check_column_count, excerpt
from langchain_hivemem.utils.text import count_text

Cells = list[str]

EMPTY_MESSAGE = "it is empty, so it holds no table"
POSSIBLE_TOTAL_MESSAGE = "is counted as a row, but may be a total, a heading or a remark."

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

_MAX_TOP_ROWS = 10_000
_NUMERIC_CELL = re.compile(
    rf"[-+−( ]{{0,2}}(?:{UNIT.pattern})?[-+−( \xa0]{{0,2}}\d[\d.,:/'’ \xa0\u202f-]*"
    rf"(?:[eET][-+\d:.Z]+)?\)?(?:{UNIT.pattern})?\)?"
)
_DATE = re.compile(r"\d[-/]\d|\d\.\d+\.\d{4}")
_YEAR = re.compile(r"(?:18|19|20|21)\d\d")
_UNIT_CELL = re.compile(r"[(\[].{1,12}[)\]]|[$€£¥%]|°[CF]|-")
# Text such as "about 3" or "unknown" takes the place of a number, so it is not a column name.
_NUMBER_SUBSTITUTE = re.compile(
    r"^(?:about|approx|ca|over|under|up to|(?:less|more) than)\b.*\d|^(?:unknown|missing|pending"
    r"|absent|closed|cancell?ed|sold out|suppressed|tb[acd]|n\.[ad]\.?|not? .*|free|error|x)$",
    re.IGNORECASE,
)
_PROSE = re.compile(r"<[!a-z]|# |(?:\S++\s++){4}\S", re.IGNORECASE)

REMARK_LABEL = re.compile(
    r"(?:(?:foot)?notes?|(?:data )?sources?|remarks?|n\.?b\.?|quelle|hinweis|anmerkung(?:en)?"
    r"|fuente|fonte|notas?|remarque|bron|注|出典|资料来源) ?\d?[:：]",
    re.IGNORECASE,
)
_FOOTNOTE = re.compile(r"[#*†‡©]|[(\[]?\w[)\]] \S|\(?\d+ rows?\b")
_SENTENCE = re.compile(r"(?:\S++\s++){4}\S|[a-z]\S*+ .*\.$")


@dataclass(frozen=True)
class Header:
    """A table's column names, and where its data starts."""

    names: Cells
    """The names as they are written. They are all empty if the table has no header."""
    last_line: int
    """The last line before the data."""
    body: list[Cells]
    """The first rows of data."""
    doubts: list[str]
    title: str | None = None
    title_note: str | None = None
    """A note on the lines above the header, when they are certainly not part of the table."""


@dataclass(frozen=True)
class Footer:
    """The totals and remarks that follow a table's data."""

    line: int | None = None
    """The line on which the footer starts, or None if there is no footer."""
    doubts: Sequence[str] = ()


def filled(cells: Cells) -> Cells:
    return list(filter(None, cells))


def is_full(cells: Cells) -> bool:
    """Return whether a row has several cells, which a title, a remark or a blank row has not."""
    return len(cells) - cells.count("") > 1


def numeric_positions(cells: Cells) -> set[int]:
    """Return the positions of the cells that contain a number, a date or a time."""
    return {position for position, cell in enumerate(cells) if _NUMERIC_CELL.fullmatch(cell)}


def numeric_columns(rows: Sequence[Cells]) -> dict[int, Cells]:
    """Return the values of each column that is at least half numeric, by its position."""
    columns = zip_longest(*rows, fillvalue="")
    values = (list(filterfalse(MISSING.fullmatch, column)) for column in columns)
    return {
        position: cells
        for position, cells in enumerate(values)
        if cells and len(numeric_positions(cells)) * 2 >= len(cells)
    }


def usual_width(rows: Sequence[Cells]) -> int:
    """Return the most common length among the rows that have several cells."""
    widths = Counter(len(cells) for cells in rows if is_full(cells))
    return max(widths, key=lambda width: (widths[width], width), default=1)


def is_period(cell: str) -> bool:
    """Return whether a cell is a year or a date, which can label a row or a column."""
    return bool(_YEAR.fullmatch(cell) or (_DATE.search(cell) and _NUMERIC_CELL.fullmatch(cell)))


def is_rule(cells: Cells) -> bool:
    """Return whether a row only draws a line, as `---,---` does."""
    return all(re.fullmatch(HORIZONTAL_RULE, cell) for cell in filled(cells))


def has_values(cells: Cells) -> bool:
    """Return whether a row has a number, other than a year, or a marker for a missing one."""
    return any(
        MISSING.fullmatch(cell) or (_NUMERIC_CELL.fullmatch(cell) and not _YEAR.fullmatch(cell))
        for cell in filled(cells[1:])
    )


def named_columns(cells: Cells, numeric: dict[int, Cells], min_years: int = 2) -> set[int]:
    """Return the numeric columns that a row names, or none if it has a value in any of them."""
    headings = {at: cells[at] for at in numeric if at < len(cells) and cells[at]}
    years = [int(cell) for cell in headings.values() if _YEAR.fullmatch(cell)]
    # A count can look like a year, so years must form a series.
    if years and (len(years) < min_years or max(years) - min(years) > 10 * (len(years) - 1)):
        return set()
    are_names = all(
        _is_name(cell) or (is_period(cell) and not any(map(is_period, numeric[at][:3])))
        for at, cell in headings.items()
    )
    return set(headings) if are_names else set()


def left_out_size(rows: Iterable[Row]) -> str:
    """Return text such as "3 cells", for a note on rows that are in no table."""
    return count_text(sum(len(filled(row.cells)) for row in rows), "cell")


def describe_row(row: Row) -> str:
    return f"Line {row.line:,} ({excerpt(filled(row.cells)[0])})"


def _is_name(cell: str) -> bool:
    is_label = any(map(str.isalpha, cell)) and not cell[0].isdigit()
    is_value = cell[:1] in "<>~(" or MISSING.fullmatch(cell) or _NUMBER_SUBSTITUTE.search(cell)
    return is_label and not is_value and not _NUMERIC_CELL.fullmatch(cell)


def _label_positions(cells: Cells) -> set[int]:
    return {position for position, cell in enumerate(cells) if cell} - numeric_positions(cells)


def _has_duplicates(cells: Cells) -> bool:
    return len(set(filled(cells))) < len(filled(cells))


def find_header(rows: Iterable[Row]) -> Header:
    """Find the header in a table's first rows. Raise `TableError` if they contain no table."""
    sample = list(islice((row for row in rows if row.cells), _MAX_TOP_ROWS))
    if not sample:
        raise TableError(EMPTY_MESSAGE)
    start = _first_full_row(sample)
    sample = sample[: start + SAMPLE_ROWS]
    cells = [row.cells for row in sample]
    check_column_count(max(map(len, cells)))
    last = start
    while last < len(sample) - 2 and _has_better_header_below(sample[last:]):
        last += 1
    first = last
    names, body = _spread(cells[last], cells[last + 1 :]), cells[last + 1 :]
    if _is_prose(cells[start:], len(names)):
        raise TableError("it is prose or markup and holds no table; search it or read it instead")
    doubts = []
    if _is_data_row(names, body):
        line = sample[last].line
        doubts.append(f"Line {line} holds data and not names, so the columns are numbered.")
        names, body, last_line = [], cells[last:], line - 1
        width = max(sample[last].width, *map(len, body))
    else:
        while first and _continues_header(sample[first - 1], sample[first], names, body):
            first -= 1
            names = _join_names(_spread(cells[first], body), names)
        # A spreadsheet may save thousands of empty columns.
        width = min(max(row.width for row in sample[first : last + 1]), MAX_COLUMNS)
        last_line = sample[last].last_line
        if len(body) > 1 and _is_units_row(names, body[0], body[1:]):
            units, text = sample[last + 1], excerpt(" ".join(filled(body.pop(0))))
            size, last_line = left_out_size([units]), units.last_line
            doubts.append(f"Line {units.line} holds units ({text}) and is left out ({size}).")
    names = names + [""] * (width - len(names))
    if not (above := sample[:first]):
        return Header(names, last_line, body, doubts)
    title = " / ".join(" ".join(filled(row.cells)) for row in above[-3:])
    note = (
        f"What is above line {sample[first].line} ({excerpt(filled(cells[0])[0])}) "
        f"is not part of the table ({left_out_size(above)})."
    )
    are_titles = all(len(filled(row)) == 1 or row[0].startswith("# ") for row in cells[:first])
    if are_titles and is_full(names) and named_columns(names, numeric_columns(body)):
        return Header(names, last_line, body, doubts, title, note)
    return Header(names, last_line, body, [note, *doubts], title)


def _is_prose(rows: list[Cells], width: int) -> bool:
    """Return whether the first row and most others are sentences or tags, and form no columns."""
    has_prose = [any(map(_PROSE.match, cells)) for cells in rows]
    tabular_rows = sum(1 < len(cells) <= width for cells in rows)
    return has_prose[0] and sum(has_prose) * 2 > len(rows) and tabular_rows <= max(1, len(rows) / 2)


def _first_full_row(rows: list[Row]) -> int:
    """Return the index of the first row that fills most columns, which a title does not."""
    start = sum(1 for _ in takewhile(lambda row: row.cells[0].startswith("#"), rows[:-1]))
    start = max(start - 1, 0)  # The last comment may be the header.
    sample = [row.cells for row in rows[start : start + SAMPLE_ROWS]]
    if len(sample) > 3 and usual_width(sample[2:]) == 1:
        return start
    width = usual_width(sample)
    # Empty columns only space the others out, and so does an empty cell above the row labels.
    count = sum(map(any, zip_longest(*(cells[:width] for cells in sample))))
    sample = [_spread(cells, sample) if is_full(cells) else cells for cells in sample]
    sizes = [len(filled(cells)) + (not cells[0] and len(cells) >= width) for cells in sample]
    for first, cells in enumerate(sample):
        is_detail = len(cells) == 2 and cells[0].endswith(":") and not cells[1].endswith(":")
        if sizes[first] * 2 > count + (len(cells) < width) and not is_detail:
            break
    else:
        return start
    # Remarks can fill several cells too, so a fuller row that is above all data is better.
    top = takewhile(lambda index: not has_values(sample[index]), range(first, len(sample) - 1))
    fullest = max(top, key=lambda index: (sizes[index], len(set(sample[index]))), default=first)
    is_header = named_columns(sample[fullest], numeric_columns(sample[fullest + 1 :]))
    return start + (fullest if is_header else first)


def _column(rows: list[Cells], position: int) -> Cells:
    return filled([cells[position] for cells in rows if position < len(cells)])


def _has_better_header_below(rows: list[Row]) -> bool:
    """Return whether the first row is a title or names groups of the second row's columns."""
    upper, lower, *below = rows
    body = [row.cells for row in below if row.cells != lower.cells]
    if not body or lower.cells == upper.cells or _is_data_row(upper.cells, [lower.cells, *body]):
        return False
    if _has_merged_groups(upper.cells, lower.cells):
        return True
    is_sentence = upper.is_spaced and not (lower.is_spaced or below[0].is_spaced)
    if not (numeric := numeric_columns(body)):
        is_set_apart = lower.line > upper.last_line + 1 and below[0].line == lower.last_line + 1
        is_title = is_set_apart and (is_sentence or len(lower.cells) == len(body[-1]) == 1)
        is_comment = upper.cells[0].startswith("# ") and len(lower.cells) >= usual_width(body)
        return is_comment or (is_title and not lower.cells[0].endswith("."))
    if not (named := named_columns(lower.cells, numeric)):
        return False
    needed = named | ({0} if lower.cells[0] else set())
    has_gaps = not all(_column([upper.cells], position) for position in needed)
    is_incomplete = has_gaps or _has_duplicates(upper.cells)
    is_title = is_sentence or is_incomplete or upper.cells[0].startswith("#")
    if not is_title and len(lower.cells) > 1 and _is_units_row(upper.cells, lower.cells, body):
        return False
    if lower.cells[0] in ("", upper.cells[0]):
        return len(lower.cells) > 1 and (is_incomplete or bool(numeric_positions(lower.cells)))
    # A row with a label of its own may be data that has words in place of its numbers.
    if named != set(numeric) or any(any(map(_is_name, numeric[at])) for at in named):
        return False
    is_clear = len(lower.cells) <= 2 or (len(named) > 1 and not _has_duplicates(lower.cells))
    return is_title or (is_clear and not _is_marked_as_header(upper.cells))


def _is_marked_as_header(cells: Cells) -> bool:
    return any(isinstance(cell, FormattedCell) and cell.is_heading for cell in cells)


def _has_merged_groups(upper: Cells, lower: Cells) -> bool:
    """Return whether each merged heading has a different name for each of its columns below it."""
    groups = [
        lower[start : start + cell.span]
        for start, cell in enumerate(upper)
        if isinstance(cell, FormattedCell) and cell.span > 1
    ]
    are_named = all(len(set(filled(group))) == len(group) > 1 for group in groups)
    return bool(groups) and are_named and lower[0] in ("", upper[0]) and not has_values(lower)


def _continues_header(upper: Row, lower: Row, names: Cells, body: list[Cells]) -> bool:
    """Return whether `names` needs the row above, as `2023` and `2024` need `Sales`."""
    is_adjacent = upper.last_line + 1 == lower.line
    # The rows of one header do not give the first column two different names.
    has_one_label = len({names[0], upper.cells[0]} - {""}) <= 1
    has_unnamed_column = any(_column(body, at) for at, name in enumerate(names) if not name)
    is_needed = _has_duplicates(names) or has_unnamed_column or names[0] == upper.cells[0] != ""
    is_heading = len(upper.cells) > 1 and not _is_data_row(upper.cells, body)
    return is_adjacent and has_one_label and is_needed and is_heading


def _spread(cells: Cells, body: list[Cells]) -> Cells:
    """Repeat each merged heading above those of its columns that have values."""
    names = dict(enumerate(cells))
    for start, cell in enumerate(cells):
        if isinstance(cell, FormattedCell) and cell.span > 1:
            covered = range(start, start + cell.span)
            names |= {at: cell for at in covered if any(any(row[at : at + 1]) for row in body)}
    return [names.get(position, "") for position in range(max(names) + 1)]


def _join_names(upper: Cells, lower: Cells) -> Cells:
    """Join two header rows. A merged heading is written only above its first column."""
    names, group = [], ""
    for position, (above, below) in enumerate(zip_longest(upper, lower, fillvalue="")):
        above = above or (group if below else "")
        names.append(" ".join(dict.fromkeys(filter(None, [above, below]))))
        group = above if below and position else ""
    return names


def _is_data_row(cells: Cells, body: list[Cells]) -> bool:
    """Return whether a row resembles the rows below it, and so is not a header."""
    if _is_marked_as_header(cells) or not (numeric := numeric_positions(cells)):
        return False
    columns = numeric_columns(body)
    labels = [cells[position] for position in _label_positions(cells) & set(columns)]
    if not numeric <= set(columns) or not all(map(MISSING.fullmatch, labels)):
        return False
    # Column names are often years, dates or consecutive numbers.
    values = [cells[position] for position in sorted(numeric)]
    for matches in (_YEAR.fullmatch, _DATE.search):
        if all(map(matches, values)):
            return all(matches(cell) for position in numeric for cell in columns[position][:5])
    numbers = [int(value) for value in values if value.isdecimal() and len(value) < 5]
    are_consecutive = all(right - left == 1 for left, right in pairwise(numbers))
    return not (len(numbers) == len(values) > 2 and are_consecutive)


def _is_units_row(names: Cells, cells: Cells, body: list[Cells]) -> bool:
    """Return whether a row contains the columns' units, or column numbers such as (1) and (2)."""
    units, numeric = filled(cells), set(numeric_columns(body[:20]))
    if len(units) > 1 and units == [f"({number})" for number in range(1, len(units) + 1)]:
        return True
    if len(cells) > 2 and cells == [str(number) for number in range(1, len(cells) + 1)]:
        return all(0 in _label_positions(row) for row in body)
    labels = _label_positions(cells)
    if numeric_positions(cells) or not labels & numeric or all(map(MISSING.fullmatch, units)):
        return False
    if all(map(_UNIT_CELL.fullmatch, units)):
        return True
    # A unit is short, unless it is in the only row without a label.
    is_only_unlabeled = not cells[0] and all(row[0] for row in body[:2])
    max_length = 30 if is_only_unlabeled else min(6, max(map(len, names)))
    are_short = all(len(unit) <= max_length and not MISSING.fullmatch(unit) for unit in units)
    has_labels_below = any(_is_name(cell) for at in labels for cell in _column(body[:2], at))
    return are_short and labels <= numeric and not has_labels_below


def find_footer(rows: Iterable[Row], header: Header) -> Footer:
    """Find the footer among a table's last rows."""
    names = filled(header.names)
    width = len(names) or max(map(len, header.body), default=1)
    pending: list[Row] = []  # These rows are the footer, unless more data follows them.
    last_data: Row | None = None
    doubt = repeat = ""
    unlabeled_rows = 0
    after_gap = False
    for row in rows:
        cells = row.cells
        if not cells or (len(cells) == 1 and re.fullmatch("_{3,}", cells[0])):
            after_gap = True
        elif filled(cells) == names and after_gap:
            repeat = f"Line {row.line:,} repeats the header, and the rows below it are included."
        elif filled(cells) == names or is_rule(cells):
            continue
        elif _is_total(cells) or (width > 1 and _is_remark(cells, after_gap, pending, last_data)):
            pending.append(row)
        else:
            is_set_apart = after_gap and last_data and len(cells) * 2 <= len(last_data.cells)
            if (pending or is_set_apart) and not doubt:
                doubt = f"{describe_row([*pending, row][0])} {POSSIBLE_TOTAL_MESSAGE}"
            pending, after_gap, last_data = [], False, row
            unlabeled_rows += not cells[0]
    if not doubt and last_data and _may_be_footer(last_data.cells, width, unlabeled_rows):
        doubt = f"{describe_row(last_data)} {POSSIBLE_TOTAL_MESSAGE}"
    doubts = filled([doubt or repeat])
    if not pending:
        return Footer(doubts=doubts)
    size = left_out_size(pending)
    note = f"{describe_row(pending[0])} starts totals or remarks, which are left out ({size})."
    return Footer(pending[0].line, [*doubts, note])


def _is_total(cells: Cells) -> bool:
    """Return whether a row starts with a label such as "Total", and otherwise has only numbers."""
    label, *values = filled(cells)
    values = list(filterfalse(MISSING.fullmatch, values))
    has_only_numbers = values and all(map(_NUMERIC_CELL.fullmatch, values))
    return bool(has_only_numbers and re.fullmatch(TOTAL_LABEL, label))


def _is_remark(cells: Cells, after_gap: bool, pending: list[Row], last_data: Row | None) -> bool:
    """Return whether a row is a remark, given the footer so far and the last row of data."""
    numeric = numeric_positions(cells)
    follows_numbers = last_data is not None and bool(numeric_positions(last_data.cells))
    if len(cells) > 1:
        # A remark that contains commas is split into cells, and one of them may be a year.
        resembles_data = last_data is not None and numeric == numeric_positions(last_data.cells)
        if REMARK_LABEL.match(cells[0]):
            return after_gap or not resembles_data
        if cells[0].endswith(":") and (after_gap or pending):  # An example is "Closing balance:".
            return last_data is not None and not last_data.cells[0].endswith(":")
        follows_remark = any(REMARK_LABEL.match(row.cells[0]) for row in pending)
        # A footnote may start with its number.
        return follows_remark and follows_numbers and numeric <= {0} and not resembles_data
    if numeric:
        return False
    if after_gap or pending or cells[0].startswith("#") or REMARK_LABEL.match(cells[0]):
        return True
    return follows_numbers and any(
        pattern.match(cells[0]) and last_data and not pattern.match(last_data.cells[0])
        for pattern in (_FOOTNOTE, _SENTENCE)
    )


def _may_be_footer(cells: Cells, width: int, unlabeled_rows: int) -> bool:
    """Return whether the last row could be a remark, or a total with an unusual label or none."""
    is_only_unlabeled_row = unlabeled_rows == 1 and not cells[0] and not _label_positions(cells)
    has_total_label = any(re.fullmatch(POSSIBLE_TOTAL_LABEL, cell) for cell in cells[:2])
    return is_only_unlabeled_row or len(cells) == 1 < width or has_total_label
