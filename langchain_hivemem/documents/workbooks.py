"""Read the sheets of an Excel or OpenDocument workbook as rows of text cells."""

import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from langchain_hivemem.documents.document import (
    MAX_CELLS,
    MAX_CHARACTERS,
    DocumentError,
    Sheet,
    check_size,
    fill_down,
)

_MAX_UNZIPPED_BYTES = 1_000_000_000
_SAMPLE_BYTES = 1_000_000
_FILLED_CELL = re.compile(rb'<c r="([A-Z]{1,3})(\d{1,7})"[^<>/]*+><(?:v|is)>')
# Libraries that write workbooks save a formula without a value, for a spreadsheet to compute.
_UNCOMPUTED_FORMULA = re.compile(rb'(?<!t="str")><f>[^<]*+</f>(?:<v ?/>|<v></v>)?</c>')
_AMBIGUOUS_NUMBER = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")


def read_workbook(data: bytes) -> Iterator[Sheet]:
    """Yield the sheets that are not empty. Hidden sheets come last."""
    import python_calamine as calamine

    cell_count = character_count = 0
    try:
        doubt = _inspect_zip(zipfile.ZipFile(io.BytesIO(data))) if data.startswith(b"PK") else None
        workbook = calamine.CalamineWorkbook.from_filelike(io.BytesIO(data))
        is_hidden = {
            metadata.name: metadata.visible != calamine.SheetVisibleEnum.Visible
            for metadata in workbook.sheets_metadata
            if metadata.typ == calamine.SheetTypeEnum.WorkSheet
        }
        for name in sorted(is_hidden, key=lambda name: is_hidden[name]):
            sheet = workbook.get_sheet_by_name(name)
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
            _fill_merged_cells(rows, sheet)
            remark = "The sheet is hidden." if is_hidden[name] else None
            yield Sheet(rows, name, remark, doubt)
    except (calamine.CalamineError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        is_encrypted = "EncryptedPackage".encode("utf-16-le") in data
        if is_encrypted or isinstance(error, calamine.PasswordError):
            raise DocumentError("it is locked with a password; get a copy without one") from None
        raise DocumentError("it is damaged, or is not a workbook; get the file again") from None


def _inspect_zip(archive: zipfile.ZipFile) -> str | None:
    """Reject a workbook that is too large. Return a doubt if it has formulas without values."""
    members, doubt = archive.infolist(), None
    check_size(sum(member.file_size for member in members), _MAX_UNZIPPED_BYTES, "bytes")
    for member in members:
        if member.filename.startswith("xl/worksheets/"):
            with archive.open(member) as sheet:
                xml = sheet.read(_SAMPLE_BYTES)
            # Calamine allocates a sheet's whole rectangle before it can report the sheet's size.
            check_size(_bounding_area(_FILLED_CELL.findall(xml)), MAX_CELLS, "cells")
            if _UNCOMPUTED_FORMULA.search(xml):
                doubt = "The workbook has formulas that were never computed, which are NULL."
    return doubt


def _bounding_area(cells: list[tuple[bytes, bytes]]) -> int:
    """Return the size of the rectangle around cells, which are given as column letters and row."""
    if not cells:
        return 0
    columns = {_column_number(letters) for letters, _ in cells}
    rows = {int(row) for _, row in cells}
    return (max(columns) - min(columns) + 1) * (max(rows) - min(rows) + 1)


def _column_number(letters: bytes) -> int:
    """Return 1 for `A`, 27 for `AA`, and so on."""
    number = 0
    for letter in letters:
        number = number * 26 + letter - ord("A") + 1
    return number


def _fill_merged_cells(rows: list[list[str]], sheet: Any) -> None:
    _, first_column = sheet.start
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        if top < len(rows) and 0 <= left - first_column < sheet.width:
            fill_down(rows, top, bottom, left - first_column)


def _cell_text(value: object) -> str:
    if isinstance(value, float):
        # A spreadsheet shows 15 digits, so that 0.1 + 0.2 appears as 0.3.
        text = str(int(value)) if value.is_integer() and abs(value) < 1e18 else f"{value:.15g}"
        # A fourth decimal prevents the point in 1.234 from being read as a thousands mark.
        return text + "0" if _AMBIGUOUS_NUMBER.fullmatch(text) else text
    if isinstance(value, timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        sign = "-" if value.days < 0 else ""
        return f"{sign}{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"
    return str(value).lower() if isinstance(value, bool) else str(value)
