"""Read the sheets of an Excel or OpenDocument workbook as rows of text cells."""

import io
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from functools import cache, partial
from typing import Any

from langchain_hivemem.documents import cell_styles
from langchain_hivemem.documents.archives import open_package, reading_archive
from langchain_hivemem.documents.cell_styles import CellStyle, StyleReader
from langchain_hivemem.documents.document import (
    LOCKED_MESSAGE,
    MAX_CELLS,
    MAX_CHARACTERS,
    DocumentError,
    check_size,
    damaged,
    short_list,
)
from langchain_hivemem.documents.sheets import (
    NO_STYLES_REMARK,
    FormattedCell,
    Merge,
    Sheet,
    apply_merges,
)
from langchain_hivemem.utils.text import count_text

_KIND = "a workbook"
_MAX_UNZIPPED_BYTES = 1_000_000_000
_SAMPLE_BYTES = 1_000_000
_FILLED_CELL = re.compile(rb'<c r="([A-Z]{1,3})(\d{1,7})"[^<>/]*+><(?:v|is)>')
# Libraries that write workbooks save a formula without a value, for a spreadsheet to compute.
_UNCOMPUTED_FORMULA = re.compile(rb'(?<!t="str")><f>[^<]*+</f>(?:<v ?/>|<v></v>)?</c>')
_AMBIGUOUS_NUMBER = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?(?:e[-+]\d+)?")


def read_workbook(data: bytes) -> Iterator[Sheet]:
    """Yield the sheets that are not empty. Hidden sheets come last."""
    import python_calamine as calamine

    cell_count = character_count = 0
    package = open_package(data, _KIND, _MAX_UNZIPPED_BYTES) if data.startswith(b"PK") else None
    with reading_archive(_KIND):
        doubts = _inspect_package(package) if package else []
    has_comments = package and any(name.startswith("xl/comments") for name in package.namelist())
    reads_merges = not (package and "content.xml" in package.namelist())  # Calamine cannot for ODS.
    try:
        workbook = calamine.CalamineWorkbook.from_filelike(io.BytesIO(data))
        read_styles = cache(partial(_style_reader, data, package))
        is_hidden = {
            metadata.name: metadata.visible != calamine.SheetVisibleEnum.Visible
            for metadata in workbook.sheets_metadata
            if metadata.typ == calamine.SheetTypeEnum.WorkSheet
        }
        for name in sorted(is_hidden, key=lambda name: is_hidden[name]):
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=reads_merges)
            if not sheet.start:
                continue
            cell_count += sheet.height * sheet.width
            check_size(cell_count, MAX_CELLS, "cells")
            rows = []
            for values in sheet.iter_rows():
                row = list(map(_cell_text, values[-sheet.width :]))
                rows.append(row)
                character_count += sum(map(len, row))
                check_size(character_count, MAX_CHARACTERS, "characters")
            remarks = ["The sheet is hidden."] if is_hidden[name] else []
            if has_comments:
                remarks.append("The workbook has comments on cells, which are not read.")
            merged = sheet.merged_cell_ranges if reads_merges else []
            styles = _styles_of(name, read_styles, remarks)
            style_doubts = _apply_styles(rows, sheet, merged, styles)
            yield Sheet(
                rows,
                name,
                remark=" ".join(remarks),
                doubts=[*doubts, *style_doubts],
                is_hidden=is_hidden[name],
            )
    except calamine.CalamineError as error:
        is_encrypted = "EncryptedPackage".encode("utf-16-le") in data
        if is_encrypted or isinstance(error, calamine.PasswordError):
            raise DocumentError(LOCKED_MESSAGE) from None
        raise damaged(_KIND) from None


def _style_reader(data: bytes, package: zipfile.ZipFile | None) -> StyleReader:
    if not package:
        return cell_styles.xls_styles(data)
    if "xl/workbook.xml" in package.namelist():
        return cell_styles.xlsx_styles(package)
    return cell_styles.ods_styles(package)  # This fails for xlsb, whose styles are binary.


def _styles_of(
    name: str, reader: Callable[[], StyleReader], remarks: list[str]
) -> Iterator[CellStyle]:
    """Yield a sheet's styles, or add a remark if that fails. The values are still worth having."""
    try:
        yield from reader()(name)
    except MemoryError:
        raise
    except Exception:  # The XML parser and xlrd raise many kinds of error for a damaged part.
        remarks.append(NO_STYLES_REMARK)


def _inspect_package(package: zipfile.ZipFile) -> list[str]:
    """Reject a workbook that is too large. Return a doubt if it has formulas without values."""
    doubts = []
    for member in package.infolist():
        if member.filename.startswith("xl/worksheets/"):
            with package.open(member) as sheet:
                xml = sheet.read(_SAMPLE_BYTES)
            # Calamine allocates a sheet's whole rectangle before it can report the sheet's size.
            check_size(_bounding_area(_FILLED_CELL.findall(xml)), MAX_CELLS, "cells")
            if _UNCOMPUTED_FORMULA.search(xml):
                doubts = ["The workbook has formulas that were never computed, which are NULL."]
    return doubts


def _bounding_area(cells: list[tuple[bytes, bytes]]) -> int:
    """Return the size of the rectangle around cells, which are given as column letters and row."""
    if not cells:
        return 0
    columns = {cell_styles.column_number(letters.decode()) for letters, _ in cells}
    rows = {int(row) for _, row in cells}
    return (max(columns) - min(columns) + 1) * (max(rows) - min(rows) + 1)


def _apply_styles(
    rows: list[list[str]], sheet: Any, merged: Iterable[Any], styles: Iterable[CellStyle]
) -> list[str]:
    """Give the cells their units and merges. Return doubts about merged or struck-out ones."""
    _, margin = sheet.start
    merges = [
        Merge(range(top, bottom + 1), range(left, right + 1))
        for (top, left), (bottom, right) in merged
    ]
    struck: list[int] = []
    edited: list[int] = []
    height, width = len(rows), sheet.width
    for row, position, unit, is_struck, text, merge in styles:
        if row >= height or not 0 <= (column := position - margin) < width:
            continue
        cell = text or rows[row][column]
        if unit and not unit.strip("0"):  # A postal code is saved as 501 and shown as 00501.
            cell, unit = cell.zfill(len(unit)) if cell.isdecimal() else cell, None
        is_amount = unit and _NUMBER.fullmatch(cell)
        rows[row][column] = FormattedCell(cell, unit=unit) if is_amount else cell
        if is_struck and cell:
            (edited if text else struck).append(row + 1)
        if merge:
            merges.append(merge)
    inside = []
    for merge in merges:
        columns = range(merge.columns.start - margin, min(merge.columns.stop - margin, width))
        if merge.rows.start < len(rows) and columns and columns.start >= 0:
            inside.append(Merge(merge.rows, columns))
    return apply_merges(rows, inside) + [
        f"Struck-out text is {outcome} {count_text(len(lines), 'cell')}, "
        f"on line {short_list(sorted(set(lines)))}."
        for outcome, lines in (("left out of", edited), ("still counted in", struck))
        if lines
    ]


def _cell_text(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, float):
        if value.is_integer() and abs(value) < 1e18:
            return str(int(value))
        text = f"{value:.15g}"  # A spreadsheet shows 15 digits, so 0.1 + 0.2 appears as 0.3.
        # A fourth decimal prevents the point in 1.234 from being read as a thousands mark.
        return text + "0" if text[-4:-3] == "." and _AMBIGUOUS_NUMBER.fullmatch(text) else text
    if isinstance(value, timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        sign = "-" if value.days < 0 else ""
        return f"{sign}{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"
    return str(value).lower() if isinstance(value, bool) else str(value)
