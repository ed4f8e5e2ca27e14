"""The sheets of an Excel or OpenDocument workbook as rows of cells."""

import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from datetime import timedelta
from functools import reduce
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
_FILLED = re.compile(rb'<c r="([A-Z]{1,3})(\d{1,7})"[^<>/]*+><(?:v|is)>')
# Libraries that write workbooks save a formula, and leave its value to the spreadsheet.
_UNCOMPUTED = re.compile(rb'(?<!t="str")><f>[^<]*+</f>(?:<v ?/>|<v></v>)?</c>')
_LIKE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")


def read_workbook(data: bytes) -> Iterator[Sheet]:
    """Give the sheets that hold anything, the hidden ones last."""
    import python_calamine as calamine

    cells = characters = 0
    try:
        doubt = _check_zip(zipfile.ZipFile(io.BytesIO(data))) if data.startswith(b"PK") else None
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(data))
        listed = [
            (one.visible != calamine.SheetVisibleEnum.Visible, position, one.name)
            for position, one in enumerate(book.sheets_metadata)
            if one.typ == calamine.SheetTypeEnum.WorkSheet
        ]
        for is_hidden, _, name in sorted(listed):
            sheet = book.get_sheet_by_name(name)
            if not sheet.start:
                continue
            check_size(cells := cells + sheet.height * sheet.width, MAX_CELLS, "cells")
            rows = []
            for values in sheet.iter_rows():
                rows.append(row := list(map(_text, values[-sheet.width :])))
                check_size(
                    characters := characters + sum(map(len, row)), MAX_CHARACTERS, "characters"
                )
            _fill_merged(rows, sheet)
            yield Sheet(rows, name, "The sheet is hidden." if is_hidden else None, doubt)
    except (calamine.CalamineError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        is_encrypted = "EncryptedPackage".encode("utf-16-le") in data
        if is_encrypted or isinstance(error, calamine.PasswordError):
            raise DocumentError("it is locked with a password; get a copy without one") from None
        raise DocumentError("it is damaged, or is not a workbook; get the file again") from None


def _check_zip(archive: zipfile.ZipFile) -> str | None:
    """Refuse a file that unzips too far. Return the doubt of formulas that have no value."""
    members, doubt = archive.infolist(), None
    check_size(sum(member.file_size for member in members), _MAX_UNZIPPED_BYTES, "bytes")
    for member in members:
        if member.filename.startswith("xl/worksheets/"):
            with archive.open(member) as sheet:
                start = sheet.read(_SAMPLE_BYTES)
            # The library makes room for every cell up to the farthest before it can be asked.
            check_size(_area(_FILLED.findall(start)), MAX_CELLS, "cells")
            if _UNCOMPUTED.search(start):
                doubt = "The workbook has formulas that were never computed, which are NULL."
    return doubt


def _area(cells: list[tuple[bytes, bytes]]) -> int:
    """Return the size of the rectangle around some cells, each given by its column and row."""
    if not cells:
        return 0
    columns = {reduce(lambda n, letter: n * 26 + letter - 64, one, 0) for one, _ in cells}
    rows = {int(row) for _, row in cells}
    return (max(columns) - min(columns) + 1) * (max(rows) - min(rows) + 1)


def _fill_merged(rows: list[list[str]], sheet: Any) -> None:
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        if top < len(rows) and 0 <= left - sheet.start[1] < sheet.width:
            fill_down(rows, top, bottom, left - sheet.start[1])


def _text(value: object) -> str:
    if isinstance(value, float):
        # A spreadsheet shows 15 digits, so that 0.1 + 0.2 is 0.3.
        text = str(int(value)) if value.is_integer() and abs(value) < 1e18 else f"{value:.15g}"
        # A fourth decimal shows the point to be no thousands mark.
        return text + "0" if _LIKE_THOUSANDS.fullmatch(text) else text
    if isinstance(value, timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        return f"{'-' * (value.days < 0)}{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"
    return str(value).lower() if isinstance(value, bool) else str(value)
