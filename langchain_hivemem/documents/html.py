"""A web page as Markdown, and its tables as rows of cells."""

import re
from itertools import groupby
from typing import Any

from langchain_hivemem.documents.document import (
    MAX_CELLS,
    Document,
    Sheet,
    check_size,
    fill_down,
    title_of,
)

_FRONT_MATTER = re.compile(r"\A---\n.*?\n---\n", re.DOTALL)
_INLINE_TAGS = ["a", "b", "strong", "i", "em", "u", "code", "mark", "abbr", "small"]
# Such as [1] or [note 2]. Any other raised text stays, so that 10² does not become 102.
_FOOTNOTE_MARK = re.compile(r"\s*\^\\?\[[\w ]{1,12}\\?\]\^")
_BREAK = re.compile(r"\s*(?:<br>\s*)+")
# With a space in its place, 100 above 200 would be read as 100 200.
_BREAK_IN_FIGURES = re.compile(rf"(?<=\d){_BREAK.pattern}(?=\d)")


def read_html(html: str) -> Document:
    page = _convert(html, inline_data_media="alt_text_only")
    text = _FRONT_MATTER.sub("", page.content or "").strip() + "\n"
    title = title_of(page.metadata.document.title)
    notes = [] if text.strip() else ["The page has no text; its scripts may be what draws it."]
    if any("depth" in str(warning.kind).lower() for warning in page.warnings):
        notes = ["Part of the page is nested too deeply, and is left out."]
    if not re.search("<table", html, re.IGNORECASE):
        return Document(text, title, notes=notes)
    # Once more, for cells that hold no links or emphasis.
    tables = _convert(
        html,
        include_document_structure=True,
        strip_tags=_INLINE_TAGS,
        skip_images=True,
        br_in_tables=True,
    ).tables
    grids = [table.grid for table in tables if table.grid.rows > 1]
    check_size(sum(grid.rows * grid.cols for grid in grids), MAX_CELLS, "cells")
    return Document(text, title, sheets=[Sheet(_rows(grid)) for grid in grids], notes=notes)


def _convert(html: str, **options: Any) -> Any:
    from html_to_markdown import ConversionOptions, PreprocessingOptions, convert

    # Some sites put the whole page in a form.
    cleaning = PreprocessingOptions(remove_forms=False)
    return convert(
        html,
        ConversionOptions(preprocessing=cleaning, compact_tables=True, sup_symbol="^", **options),
    )


def _rows(grid: Any) -> list[list[str]]:
    """Return a table's rows, with several rows of headings joined into one."""
    placed = _placed(grid)
    width = max((column + max(cell.col_span, 1) for cell, column in placed), default=0)
    check_size(grid.rows * width, MAX_CELLS, "cells")
    rows = [[""] * width for _ in range(grid.rows)]
    headings = _heading_rows(placed)
    for cell, column in placed:
        text = _FOOTNOTE_MARK.sub("", cell.content).replace("\\|", "|").strip()
        text = _BREAK.sub(" ", _BREAK_IN_FIGURES.sub("; ", text)).strip()
        is_group = cell.row < headings - 1 and cell.col_span < width
        span = max(cell.col_span, 1) if is_group else 1
        rows[cell.row][column : column + span] = [text] * span
        if cell.row >= headings and cell.row_span > 1:
            fill_down(rows, cell.row, cell.row + cell.row_span - 1, column)
    titles = [row for row in rows[: max(headings - 1, 0)] if not any(row[1:])]
    names = zip(*(row for row in rows[:headings] if row not in titles), strict=True)
    header = [" ".join(filter(None, parts)) for parts in names]
    return [*titles, *filter(None, [header]), *rows[headings:]]


def _heading_rows(placed: list[tuple[Any, int]]) -> int:
    """Count the rows above the data. Below the names, a heading on the left alone is a row's."""
    filled = [(cell, column) for cell, column in placed if cell.content]
    end = min((cell.row for cell, _ in filled if not cell.is_header), default=1)
    named = max((cell.row for cell, column in filled if column and cell.row < end), default=end)
    return int(min(end, named + 1))


def _placed(grid: Any) -> list[tuple[Any, int]]:
    """Return each cell with its column. The library's own leave out the spans from rows above."""
    placed = []
    taken_until: dict[int, int] = {}
    for row, cells in groupby(grid.cells, lambda cell: cell.row):
        column = 0
        for cell in cells:
            while taken_until.get(column, 0) > row:
                column += 1
            placed.append((cell, column))
            end = column + max(cell.col_span, 1)
            taken_until.update(dict.fromkeys(range(column, end), row + cell.row_span))
            column = end
    return placed
