"""Exporting content: rows as CSV or JSON, and files under `save_dir`."""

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

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_NUMBER = re.compile(r"-\d[\d.,]*|-")
# A colon names a drive or a hidden stream on Windows, where these names are devices too.
_UNSAFE = re.compile(
    r"[\0-\x1f:\ud800-\udfff]|^(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$)|^[. ]+$", re.IGNORECASE
)


def as_csv(rows: Iterable[Sequence[Any]], *, for_spreadsheets: bool) -> str:
    """Write rows as CSV. For spreadsheets, text that would run as a formula starts with `'`."""
    out = io.StringIO()
    # With both line ends declared, a cell that holds either is quoted.
    writer = csv.writer(out, lineterminator="\r\n")
    for row in rows:
        writer.writerow(_cell(value, for_spreadsheets) for value in row)
        out.seek(out.tell() - 2)
        out.write("\n")
    out.truncate()
    return out.getvalue()


def as_json(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Write rows as an array of objects. Unlike CSV, it tells text from numbers and from NULL."""
    encode = json.JSONEncoder(ensure_ascii=False, default=_plain, separators=(",", ":")).encode
    return "[" + ",\n".join(encode(dict(zip(columns, row, strict=True))) for row in rows) + "]"


def _plain(value: object) -> object:
    if isinstance(value, date | time):
        return value.isoformat()
    return float(value) if isinstance(value, Decimal) else str(value)


def _cell(value: Any, for_spreadsheets: bool) -> Any:
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    risky = for_spreadsheets and isinstance(value, str) and _FORMULA.match(value)
    return f"'{value}" if risky and not _NUMBER.fullmatch(value) else value


def save(folder: Path, path: str, data: bytes) -> str:
    """Write a new file at a path that the model chose, inside `folder`. Return that path."""
    relative = PureWindowsPath(path)  # It splits at either slash, and knows both kinds of root.
    if relative.anchor or not relative.parts or any(map(_UNSAFE.search, relative.parts)):
        raise ArgumentError(
            f"{path[:200]!r} is not allowed; give a relative path with no '..', such as report.md"
        )
    name = relative.as_posix()
    try:
        _write_new(folder, relative.parts, data)
    except FileExistsError:
        raise ArgumentError(f"{name} exists already; choose another name") from None
    except OSError as error:
        raise ArgumentError(f"cannot write {name[:200]}: {error.strerror}") from None
    return name


def _write_new(folder: Path, parts: Sequence[str], data: bytes) -> None:
    root = folder.resolve()
    target = root.joinpath(*parts)
    if any(root.joinpath(*parts[: n + 1]).is_symlink() for n in range(len(parts))) or (
        not target.resolve().is_relative_to(root)  # Windows' junctions are not symbolic links.
    ):
        raise ArgumentError(f"{'/'.join(parts)} goes through a link; choose another path")
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.is_file() and target.stat().st_size == len(data) and target.read_bytes() == data:
        return  # A step that is retried or resumed saves the same thing again.
    file = target.open("xb")
    try:
        with file:
            file.write(data)
    except OSError:
        with suppress(OSError):
            target.unlink()
        raise
