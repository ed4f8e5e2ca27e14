"""The table in CSV or TSV text, without what people put around and between its rows.

DuckDB's own sniffer is not used, because it misreads in silence: it takes `Title,,` for the
header, a header of years for data, and a ragged row for a new layout.
"""

import re
from collections.abc import Iterator
from itertools import islice, zip_longest

from langchain_hivemem.conventions.batches import batched
from langchain_hivemem.tables.dialects import Row, dialect_of
from langchain_hivemem.tables.grid import (
    Batch,
    Grid,
    TableError,
    check_width,
    distinct_names,
    excerpt,
)
from langchain_hivemem.tables.headers import figures, find_header, labels, usual_width

_BATCH_CELLS = 40_000
_RULE = re.compile(r":?-{3,}:?")
_TOTAL = re.compile(
    r"(?:(?:grand |sub-?)?totals?|sum|summe|gesamt(?:summe)?|totaal|totale|итого|合计|合計|总计):?",
    re.IGNORECASE,
)
_MAYBE_TOTAL = re.compile(
    rf"{_TOTAL.pattern}|(?:grand |sub-?)?total\b.{{1,30}}|.{{1,30}} total|(?:average|mean):?",
    re.IGNORECASE,
)
_PROSE = re.compile(r"<[!a-z]|# |(?:\S++\s++){4}\S", re.IGNORECASE)


def separator_if_tabular(text: str) -> str | None:
    """Return the separator of text that is plainly a table, as prose and code are not."""
    dialect = dialect_of(text)
    sample = dialect.sample(text)
    if not any(len(cells) > 1 for _, cells in sample):
        return None
    header = find_header(sample)
    width = len(header.names)
    body = [cells for _, cells in sample[header.rows_before_data :] if cells]
    named = all(len(name) <= 80 and len(name.split()) <= 8 for name in header.names)
    regular = sum(1 < len(cells) <= width for cells in body) >= 0.9 * len(body)
    # A log's lines split in two at the comma in their time: "12:00:01,250 started".
    named = named and (any(header.names) or width > 2)
    named = named and not header.names[-1].endswith((".", "!", "?"))
    # A survey's columns are named by whole questions, but one of figures shows it to be a table.
    named = named or (any(header.names) and _has_figure_column(body))
    filled = width > 4 or usual_width(body) * 2 > width
    tabular = body and named and regular and filled
    return dialect.separator if tabular else None


def read_delimited(text: str) -> Grid:
    dialect = dialect_of(text)
    sample = dialect.sample(text)
    if not any(cells for _, cells in sample):
        dialect.check(text)
        raise TableError("it is empty, so it holds no table")
    header = find_header(sample)
    if _is_prose([cells for _, cells in sample if cells], len(header.names)):
        raise TableError("it is prose or markup and holds no table; search it or read it instead")
    check_width(len(header.names))
    names = distinct_names(header.names)
    doubts = {"header": " ".join(header.doubts)} if header.doubts else {}

    def batches() -> Iterator[tuple[int, Batch]]:
        if any(header.names):
            yield 0, {name: () for name, own in zip(names, header.names, strict=True) if own}
        rows = islice(dialect.rows(text), header.rows_before_data, None)
        for batch in batched(_data_rows(rows, header.names, doubts), _BATCH_CELLS // len(names)):
            columns = zip(names, zip_longest(*batch, fillvalue=""), strict=False)
            yield len(batch), {name: cells for name, cells in columns if any(cells)}

    return Grid(batches, names, dialect.separator, layout=header.title, doubts=doubts)


def _has_figure_column(body: list[list[str]]) -> bool:
    return bool(body and set.intersection(*map(figures, body)))


def _is_prose(rows: list[list[str]], width: int) -> bool:
    """Say whether most rows, the first too, hold sentences or tags that form no columns."""
    wordy = [any(map(_PROSE.match, cells)) for cells in rows]
    in_columns = sum(1 < len(cells) <= width for cells in rows)
    return wordy[0] and sum(wordy) * 2 > len(rows) and in_columns <= max(1, len(rows) / 2)


def _data_rows(
    rows: Iterator[Row], header: list[str], doubts: dict[str, str]
) -> Iterator[list[str]]:
    """Leave out empty rows, repeats of the header, and the totals and remarks at the end."""
    width = len(header)
    held: list[Row] = []  # Rows that are data only if more data follows them.
    last: Row | None = None
    unlabelled = 0
    after_gap = False
    for row in rows:
        line, cells = row
        if len(cells) > width:
            raise TableError(
                f"line {line:,} has {len(cells)} cells but the header has {width}; name every "
                "column, and put quotes around a value that holds the separator"
            )
        if not cells:
            after_gap = True
        elif (cells == header and width > 1) or ("---" in cells[-1] and _is_rule(cells)):
            continue
        elif _is_total(cells) or (len(cells) == 1 < width and _is_remark(cells, after_gap, held)):
            held.append(row)
        else:
            if held:
                doubts.setdefault("row", _doubt(held[0]))
                yield from (kept for _, kept in held)
            held, after_gap, last = [], False, row
            unlabelled += not cells[0]
            yield cells
    if held:
        doubts["below"] = f"{_quoted(held[0])} starts totals or remarks, which are left out."
    elif last and _may_sum_up(last[1], width, others_labelled=unlabelled == 1):
        doubts.setdefault("row", _doubt(last))


def _may_sum_up(last: list[str], width: int, *, others_labelled: bool) -> bool:
    """Say whether the last row could be a remark, or a total with an odd label or with none."""
    bare = others_labelled and not last[0] and not labels(last)
    return bare or len(last) == 1 < width or any(map(_MAYBE_TOTAL.fullmatch, last[:2]))


def _is_rule(cells: list[str]) -> bool:
    return all(_RULE.fullmatch(cell) for cell in cells if cell)


def _is_total(cells: list[str]) -> bool:
    if not _TOTAL.fullmatch(cells[0] or next(filter(None, cells))):
        return False
    return len(labels(cells)) == 1 and bool(figures(cells))


def _is_remark(cells: list[str], after_gap: bool, held: list[Row]) -> bool:
    return (after_gap or bool(held) or cells[0].startswith("#")) and not figures(cells)


def _doubt(row: Row) -> str:
    return f"{_quoted(row)} is counted as a row, but may be a total or a remark."


def _quoted(row: Row) -> str:
    return f"Line {row[0]:,} ({excerpt(next(filter(None, row[1])))})"
