"""Divide the rows of a sheet or a text into regions, each of which holds one table.

Tables that stand side by side have an empty column between them, and stacked tables each have a
header. But one table can also have empty columns and rows, so the rows are divided only where the
second part is a table in its own right. Every cell belongs to exactly one region.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import dropwhile, islice, pairwise, takewhile, zip_longest

from langchain_hivemem.tables.dialect import SAMPLE_ROWS, Row
from langchain_hivemem.tables.layout import (
    REMARK_LABEL,
    Cells,
    filled,
    has_values,
    is_full,
    is_period,
    is_rule,
    named_columns,
    numeric_columns,
    numeric_positions,
    usual_width,
)

_TOP_ROWS = 20
_SAMPLE_COLUMNS = 20
_MAX_DETAIL_ROWS = 20
# Two tables that are longer than this do not start and end on the same rows by chance.
_MAX_ALIGNED_ROWS = 30
_PAGE_NUMBER = re.compile(
    r"\W*(?:page|seite|página|pagina) \d+(?: ?(?:of|von|de|/) ?\d+)?\W*", re.I
)


@dataclass(frozen=True)
class Regions:
    """The regions of a sheet or a text."""

    tables: list[list[Row]]
    """The main table, and then the others from top to bottom."""
    details: list[list[Row]]
    """Short lists of labels and values, such as the date and the author of an export."""


def find_regions(rows: list[Row], *, is_sheet: bool = False) -> Regions:
    """Divide the rows of a sheet, or of a text."""
    regions = list(_divide(rows, is_sheet))
    regions.sort(key=lambda region: next((row.line for row in _full_rows(region)), 0))
    tables = [region for region in regions if not _holds_details(region)]
    tables = tables or [max(regions, key=lambda region: len(list(_full_rows(region))))]
    details = [region for region in regions if not any(region is table for table in tables)]
    # The main table is the largest. In a series of similar tables, it is the first.
    sizes = list(map(_weight, tables)) if len(tables) > 1 else [1]
    main = next(index for index, size in enumerate(sizes) if size * 2 > max(sizes))
    return Regions([tables.pop(main), *tables], details)


def _divide(rows: list[Row], is_sheet: bool) -> Iterator[list[Row]]:
    is_used = list(map(any, zip_longest(*(row.cells for row in _full_rows(rows)))))
    if is_used and (margin := is_used.index(True)):
        rows, is_used = [_without_margin(row, margin) for row in rows], is_used[margin:]
    parts = _split_side_by_side(rows, is_used)
    if len(parts) == 1:
        parts = split_stacked(rows, is_sheet)
    if len(parts) == 1:
        yield rows
    else:
        for part in parts:
            yield from _divide(part, is_sheet)


def _without_margin(row: Row, margin: int) -> Row:
    if any(row.cells[:margin]):  # A title may be further left than its table.
        return Row(row.line, row.last_line, filled(row.cells), max(row.width - margin, 1))
    return _slice(row, margin)


def _full_rows(rows: Iterable[Row]) -> Iterator[Row]:
    return (row for row in rows if is_full(row.cells))


def _slice(row: Row, start: int | None, stop: int | None = None) -> Row:
    cells = row.cells[start:stop]
    while cells and not cells[-1]:
        cells.pop()
    return Row(row.line, row.last_line, cells, len(range(row.width)[start:stop]))


def _columns(rows: list[Row], start: int, stop: int) -> list[Row]:
    """Return the rows that are full within a range of columns, cut down to it."""
    return list(_full_rows(_slice(row, start, stop) for row in rows))


def _pairs(rows: list[Row]) -> list[Cells]:
    """Return the rows of a short list of labels and values, or [] for any other region."""
    pairs = [filled(row.cells) for row in islice(_full_rows(rows), _MAX_DETAIL_ROWS + 1)]
    return pairs if len(pairs) <= _MAX_DETAIL_ROWS and set(map(len, pairs)) == {2} else []


def _holds_details(rows: list[Row]) -> bool:
    """Return whether rows are pairs without a header, or with a date among other values."""
    if not (pairs := _pairs(rows)):
        return False
    (label, heading), *rest = pairs
    is_pair = label.endswith(":") and not heading.endswith(":")
    has_header = not is_pair and (is_period(heading) or not has_values(pairs[0]))
    dates = [bool(is_period(value) and not value.isdigit()) for _, value in rest]
    return not has_header or dates == [True] or 0 < sum(dates) * 2 <= len(dates)


def _weight(rows: list[Row]) -> int:
    """Count a table's cells. Pairs that are not all numbers may be details, and count as one."""
    if any(not has_values(pair) and not is_period(pair[1]) for pair in _pairs(rows)[2:]):
        return 1
    return 1 + sum(len(row.cells) for row in _full_rows(rows))


def _split_side_by_side(rows: list[Row], is_used: list[bool]) -> list[list[Row]]:
    """Split rows at each empty column that has a table on both sides."""
    ends = [at for at, pair in enumerate(pairwise([*is_used, False]), 1) if pair == (True, False)]
    cuts = [0]
    for end, next_end in pairwise(ends):
        left_end = min(end, cuts[-1] + _SAMPLE_COLUMNS)
        left = _columns(rows, cuts[-1], left_end)
        right = _columns(rows, is_used.index(True, end), next_end)
        if len(left) > 1 and len(right) > 1 and _stands_apart(left, right):
            cuts.append(end)
    if len(cuts) == 1:
        return [rows]
    return [[_slice(row, *bounds) for row in rows] for bounds in zip_longest(cuts, cuts[1:])]


def _stands_apart(left: list[Row], right: list[Row]) -> bool:
    """Return whether `right` is a table of its own, and not more columns of `left`."""
    if _has_header_beside_data(left, right) or _has_header_beside_data(right, left):
        return True
    if left[0].cells[0] == right[0].cells[0] != "":  # Both have a column such as "Month".
        return True
    left_numeric, numeric = (_numeric_below(rows) for rows in (left, right))
    keys = numeric.get(0, [])
    ids = [int(key) for key in keys if key.isdecimal() and len(key) < 10]
    are_ids = len(ids) > 2 and all(later - earlier == 1 for earlier, later in pairwise(ids))
    if not are_ids and sum(map(is_period, keys)) * 2 < len(keys):
        return False  # It has no column that labels its rows.
    width = usual_width([row.cells for row in left])
    left = [row for row in left if row.line >= right[0].line or len(row.cells) >= width]
    shared = len({row.line for row in left} & {row.line for row in right})
    if shared < 0.9 * max(len(left), len(right)):
        # Optional columns, such as comments, are filled only here and there.
        return len(right) > 0.7 * (right[-1].line - right[0].line + 1)
    has_own_labels = len({row.cells[0] for row in right}) == len(right)
    have_numbers = bool(set(numeric) - {0} and set(left_numeric) - {0})
    return shared <= _MAX_ALIGNED_ROWS and has_own_labels and have_numbers


def _numeric_below(rows: list[Row]) -> dict[int, Cells]:
    """Return the numeric columns below a header, which may have several rows."""
    body = [row.cells for row in rows[1:_TOP_ROWS]]
    return numeric_columns(list(dropwhile(lambda cells: not has_values(cells), body)) or body)


def _has_header_beside_data(rows: list[Row], neighbor: list[Row]) -> bool:
    data_lines = {row.line for row in neighbor[:SAMPLE_ROWS] if has_values(row.cells)}
    top = takewhile(lambda row: not has_values(row.cells), rows[:_TOP_ROWS])
    numeric = _numeric_below(rows)
    return any(row.line in data_lines and named_columns(row.cells, numeric) for row in top)


def split_stacked(rows: list[Row], is_sheet: bool = False) -> list[list[Row]]:
    """Split rows above each header that follows a table. A header's titles go with it."""
    indexes = [index for index, row in enumerate(rows) if is_full(row.cells) and not _is_drawn(row)]
    if not indexes:
        return [rows]
    previous = indexes[0]
    starts, table = [0], _Top.of(rows, 0, previous)
    for index in indexes[1:]:
        if previous != table.index and _starts_table(rows, previous, index, table, is_sheet):
            starts.append(index - len(_titles(rows[previous + 1 : index])))
            table = _Top.of(rows, starts[-1], index)
        elif not rows[index - 1].cells and _may_be_title(rows[index].cells, table):
            continue
        previous = index
    return [rows[start:stop] for start, stop in pairwise([*starts, None])]


def _titles(between: list[Row]) -> list[Row]:
    """Return the rows between two tables that belong to the second."""
    # Remarks follow their table directly, or have a label such as "Source:".
    rows = list(dropwhile(lambda row: row.cells, between)) or between
    return list(dropwhile(lambda row: not row.cells or REMARK_LABEL.match(_text(row)), rows))


def _may_be_title(cells: Cells, table: "_Top") -> bool:
    """Return whether a row of several cells is short and has no numbers, unlike the data."""
    is_short = len(filled(cells)) < len(filled(table.header))
    return is_short and bool(table.numeric) and not has_values(cells)


def _text(row: Row) -> str:
    return "".join(row.cells)


def _is_drawn(row: Row) -> bool:
    return bool(row.cells) and row.cells[-1][-1] in "-=_:+" and is_rule(row.cells)


@dataclass(frozen=True)
class _Top:
    """The first rows of a table."""

    index: int
    """The index of its first full row, which is `header`."""
    titles: set[str]
    header: Cells
    body: list[Cells]
    numeric: dict[int, Cells]
    has_sections: bool

    @staticmethod
    def of(rows: list[Row], start: int, index: int) -> "_Top":
        full = [rows[index]]
        for row in rows[index + 1 : index + _TOP_ROWS]:
            has_data = len(full) > 3 or (len(full) > 1 and numeric_positions(full[-1].cells))
            if has_data and not row.cells:  # The table may end here.
                break
            if is_full(row.cells):
                full.append(row)
        header, *body = (row.cells for row in full)
        has_sections = any(len(filled(row.cells)) == 1 for row in rows[index + 1 : index + 3])
        titles = set(map(_text, rows[start:index]))
        return _Top(index, titles, header, body, _numeric_below(full), has_sections)


def _starts_table(rows: list[Row], previous: int, index: int, table: _Top, is_sheet: bool) -> bool:
    """Return whether the row at `index` is a header. `previous` is the full row above it."""
    cells = rows[index].cells
    between = [row for row in rows[previous + 1 : index] if not _is_drawn(row)]
    if not between and not _interrupts(table, rows[previous].cells, cells):
        return False
    texts = set(map(_text, between)) - {""}
    has_title = not all(map(_PAGE_NUMBER.fullmatch, texts - table.titles))
    if cells == table.header:
        # Text is often joined from pages that each have the header. A sheet is laid out by hand.
        has_more_headings = any(named_columns(row, table.numeric) for row in table.body[:1])
        return has_title or (bool(between) and (has_more_headings or (is_sheet and not texts)))
    is_double_spaced = not any(row.cells for row in rows[max(index - 3, 0) : index + 2 : 2])
    is_remark = REMARK_LABEL.match(cells[0]) or cells[0].endswith(":")
    if is_remark or (is_double_spaced and not has_title):
        return False
    return _is_other_table(_Top.of(rows, index, index), table, rows[previous].cells, has_title)


def _interrupts(table: _Top, previous: Cells, cells: Cells) -> bool:
    """Return whether a row that directly follows another may be a header. Nearly all are data."""
    if not table.numeric:
        return False
    if any(cells[at][-1:].isdigit() for at in table.numeric if at < len(cells)):
        has_same_names = len(cells) > 2 and cells[1:] == table.header[1:]
        return has_same_names and max(table.numeric) > 0 and not has_values(cells)
    named = named_columns(cells, table.numeric)
    is_wider = len(cells) > max(len(previous), len(table.header))
    is_clear = is_wider or (len(named) > 1 and len(set(cells)) == len(cells))
    return bool(named) and is_clear and has_values(previous)


def _is_other_table(top: _Top, above: _Top, previous: Cells, has_title: bool) -> bool:
    """Return whether `top` starts with a header, and not with more rows of the table above it."""
    header = top.header
    if not top.body or any(header[1:] == row[1:] for row in top.body):
        return False
    is_reshaped = len(header) != len(above.header)
    if top.numeric:
        # Among numbers with four digits, one that looks like a year is probably another of them.
        has_similar = any(len(cell) == 4 for cells in top.numeric.values() for cell in cells)
        is_titled = has_title and (not has_similar or any(map(is_period, above.header)))
        is_set_apart = is_titled or is_reshaped or header[0] == above.header[0] != ""
        return bool(named_columns(header, top.numeric, min_years=1 if is_set_apart else 2))
    if above.numeric:
        return all(named_columns(row, above.numeric) for row in [header, *top.body])
    # Both have only text. A column that has some of the same values in both is one column.
    rows_above = takewhile(lambda row: row is not header, above.body)
    columns = zip(zip_longest(*rows_above), zip_longest(header, *top.body), strict=False)
    if any(set(upper) & set(lower) - {"", None} for upper, lower in islice(columns, 1, None)):
        return header[0] == above.header[0] and has_title
    is_regular = all(len(row) == len(header) for row in top.body) and not numeric_positions(header)
    is_reshaped = is_reshaped and all(
        len(row) == len(above.header) for row in [previous, *above.body[:1]]
    )
    return is_regular and (is_reshaped or (has_title and not above.has_sections))
