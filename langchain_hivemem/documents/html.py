"""Convert a web page to Markdown, and its tables to rows of cells."""

import re
from itertools import groupby
from typing import Any

from langchain_hivemem.documents.document import (
    MAX_CELLS,
    Document,
    Sheet,
    check_size,
    clean_title,
    fill_down,
)

_FRONT_MATTER = re.compile(r"\A---\n.*?\n---\n", re.DOTALL)
_INLINE_TAGS = ["a", "b", "strong", "i", "em", "u", "code", "mark", "abbr", "small"]
# This matches superscripts such as [1] or [note 2]. Others are kept, so 10² does not become 102.
_FOOTNOTE_MARK = re.compile(r"\s*\^\\?\[[\w ]{1,12}\\?\]\^")
_LINE_BREAK = re.compile(r"\s*(?:<br>\s*)+")
# If this break became a space, 100 above 200 would be read as the single number 100 200.
_LINE_BREAK_BETWEEN_DIGITS = re.compile(rf"(?<=\d){_LINE_BREAK.pattern}(?=\d)")


def read_html(html: str) -> Document:
    """Return a page's text as Markdown, and a sheet for each table with more than one row."""
    page = _convert(html, inline_data_media="alt_text_only")
    text = _FRONT_MATTER.sub("", page.content or "").strip() + "\n"
    title = clean_title(page.metadata.document.title)
    notes = [] if text.strip() else ["The page has no text; its scripts may be what draws it."]
    if any("depth" in str(warning.kind).lower() for warning in page.warnings):
        notes = ["Part of the page is nested too deeply, and is left out."]
    if not re.search("<table", html, re.IGNORECASE):
        return Document(text, title, notes=notes)
    # Convert the page again, to get cells without the Markdown for links and emphasis.
    tables = _convert(
        html,
        include_document_structure=True,
        strip_tags=_INLINE_TAGS,
        skip_images=True,
        br_in_tables=True,
    ).tables
    grids = [table.grid for table in tables if table.grid.rows > 1]
    check_size(sum(grid.rows * grid.cols for grid in grids), MAX_CELLS, "cells")
    return Document(text, title, sheets=[Sheet(_table_rows(grid)) for grid in grids], notes=notes)


def _convert(html: str, **options: Any) -> Any:
    from html_to_markdown import ConversionOptions, PreprocessingOptions, convert

    # Forms are kept, because some sites put the whole page inside one.
    preprocessing = PreprocessingOptions(remove_forms=False)
    return convert(
        html,
        ConversionOptions(
            preprocessing=preprocessing, compact_tables=True, sup_symbol="^", **options
        ),
    )


def _table_rows(grid: Any) -> list[list[str]]:
    """Return a table's rows, with its header rows joined into one."""
    cells = _cells_with_columns(grid)
    width = max((column + max(cell.col_span, 1) for cell, column in cells), default=0)
    check_size(grid.rows * width, MAX_CELLS, "cells")
    rows = [[""] * width for _ in range(grid.rows)]
    header_count = _count_header_rows(cells)
    for cell, column in cells:
        # A heading above a group of columns is repeated in each of them. A title is not.
        is_group_heading = cell.row < header_count - 1 and cell.col_span < width
        span = max(cell.col_span, 1) if is_group_heading else 1
        rows[cell.row][column : column + span] = [_cell_text(cell.content)] * span
        if cell.row >= header_count and cell.row_span > 1:
            fill_down(rows, cell.row, cell.row + cell.row_span - 1, column)
    titles = [row for row in rows[: max(header_count - 1, 0)] if not any(row[1:])]
    header_rows = [row for row in rows[:header_count] if row not in titles]
    header = [" ".join(filter(None, parts)) for parts in zip(*header_rows, strict=True)]
    return [*titles, *filter(None, [header]), *rows[header_count:]]


def _cell_text(markdown: str) -> str:
    text = _FOOTNOTE_MARK.sub("", markdown).replace("\\|", "|").strip()
    return _LINE_BREAK.sub(" ", _LINE_BREAK_BETWEEN_DIGITS.sub("; ", text)).strip()


def _count_header_rows(cells: list[tuple[Any, int]]) -> int:
    """Count the rows above the data. A row below the names with only a left heading is data."""
    filled = [(cell, column) for cell, column in cells if cell.content]
    first_data_row = min((cell.row for cell, _ in filled if not cell.is_header), default=1)
    last_row_of_names = max(
        (cell.row for cell, column in filled if column and cell.row < first_data_row),
        default=first_data_row,
    )
    return int(min(first_data_row, last_row_of_names + 1))


def _cells_with_columns(grid: Any) -> list[tuple[Any, int]]:
    """Pair each cell with its column. The library's column numbers ignore spans from above."""
    pairs = []
    next_free_row: dict[int, int] = {}
    for row, cells in groupby(grid.cells, lambda cell: cell.row):
        column = 0
        for cell in cells:
            while next_free_row.get(column, 0) > row:
                column += 1
            pairs.append((cell, column))
            end = column + max(cell.col_span, 1)
            next_free_row.update(dict.fromkeys(range(column, end), row + cell.row_span))
            column = end
    return pairs
