"""Exporting content for other programs: rows as CSV or JSON, and files under `save_dir`.

The cells and the paths come from tools and models, so neither is trusted.
"""

import csv
import io
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import date, time
from decimal import Decimal
from pathlib import Path, PureWindowsPath
from typing import Any

from langchain_hivemem.errors import ArgumentError

_FORMULA_START = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
# These start as a formula does, but a spreadsheet reads them as a number or a dash.
_NEGATIVE_NUMBER_OR_DASH = re.compile(r"-\d[\d.,]*|-")
# On Windows, a colon names a drive or an alternate data stream, and "con" or "nul" is a device.
_UNSAFE_PATH_PART = re.compile(
    r"[\0-\x1f:\ud800-\udfff]|^(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$)|^[. ]+$", re.IGNORECASE
)


def rows_to_csv(rows: Iterable[Sequence[Any]], *, escape_formulas: bool) -> str:
    """Format rows as CSV.

    With `escape_formulas`, text that a spreadsheet would run as a formula gets a leading `'`.
    """
    buffer = io.StringIO()
    # The writer quotes a cell that holds a character of the line terminator. It must quote both
    # "\r" and "\n", so it writes "\r\n", which is then overwritten with "\n".
    writer = csv.writer(buffer, lineterminator="\r\n")
    for row in rows:
        writer.writerow(_csv_cell(value, escape_formulas) for value in row)
        buffer.seek(buffer.tell() - 2)
        buffer.write("\n")
    buffer.truncate()
    return buffer.getvalue()


def _csv_cell(value: Any, escape_formulas: bool) -> Any:
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if escape_formulas and isinstance(value, str) and _FORMULA_START.match(value):
        return value if _NEGATIVE_NUMBER_OR_DASH.fullmatch(value) else f"'{value}"
    return value


def rows_to_json(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Format rows as an array of objects. Unlike CSV, it distinguishes text, numbers and NULL."""
    encoder = json.JSONEncoder(ensure_ascii=False, default=_json_value, separators=(",", ":"))
    objects = (encoder.encode(dict(zip(columns, row, strict=True))) for row in rows)
    return "[" + ",\n".join(objects) + "]"


def _json_value(value: object) -> object:
    if isinstance(value, date | time):
        return value.isoformat()
    return float(value) if isinstance(value, Decimal) else str(value)


def save_file(folder: Path, path: str, data: bytes) -> str:
    """Write a new file inside `folder` at a path that the model chose, and return that path."""
    # A Windows path splits at either slash, and recognizes the roots of both Windows and POSIX.
    relative = PureWindowsPath(path)
    if relative.anchor or not relative.parts or any(map(_UNSAFE_PATH_PART.search, relative.parts)):
        raise ArgumentError(
            f"{path[:200]!r} is not allowed; give a relative path with no '..', such as report.md"
        )
    name = relative.as_posix()
    try:
        _write_new_file(folder, relative.parts, data)
    except FileExistsError:
        raise ArgumentError(f"{name} exists already; choose another name") from None
    except OSError as error:
        raise ArgumentError(f"cannot write {name[:200]}: {error.strerror}") from None
    return name


def _write_new_file(folder: Path, parts: Sequence[str], data: bytes) -> None:
    root = folder.resolve()
    target = root.joinpath(*parts)
    has_symlink = any(root.joinpath(*parts[: n + 1]).is_symlink() for n in range(len(parts)))
    # `is_symlink` does not detect a Windows junction, so the resolved path is checked too.
    if has_symlink or not target.resolve().is_relative_to(root):
        raise ArgumentError(f"{'/'.join(parts)} goes through a link; choose another path")
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.is_file() and target.stat().st_size == len(data) and target.read_bytes() == data:
        return  # A retried or resumed step saves the same content again, which is not an error.
    file = target.open("xb")
    try:
        with file:
            file.write(data)
    except OSError:
        with suppress(OSError):
            target.unlink()
        raise
