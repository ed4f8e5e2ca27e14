"""Notes as JSON Lines, for `hivemem export` and `hivemem import`."""

import json
import re
import sys
from collections.abc import Iterator
from dataclasses import fields

from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.notes import finding
from langchain_hivemem.notes.note import Note, as_record, from_item, of_all_notes
from langchain_hivemem.notes.notebook import Notebook
from langchain_hivemem.notes.saving import NoteRefused, SavedNote
from langchain_hivemem.store.catalog import ItemFilter
from langchain_hivemem.utils.text import decode

_FIELDS = [field.name for field in fields(Note)]
_LINE_END = re.compile(r"\r\n?|\n")  # `splitlines` also splits at signs that JSON's text may hold.


def export(notes: Notebook, *, everything: bool) -> list[str]:
    """Return a line for each note, oldest first: the project's, or all projects' and users'."""
    selection = notes.selection(all_projects=everything)
    if everything and notes.scope.is_unrestricted:
        selection = ItemFilter(of_all_notes())
    newest = finding.newest(notes.catalog, selection, sys.maxsize)
    return [json.dumps(as_record(from_item(item, notes.clock))) for item in newest][::-1]


def load(notes: Notebook, data: bytes, overrides: dict[str, str]) -> list[SavedNote]:
    """Save every note in a file, or none. `overrides` replace the fields that the file gives."""
    lines = dict(_lines(data))
    try:
        return notes.save((_record(line, overrides) for line in lines.values()), _FIELDS)
    except NoteRefused as error:
        number = list(lines)[error.position]
        raise ArgumentError(f"line {number}: {error}. Nothing was imported.") from None


def _lines(data: bytes) -> Iterator[tuple[int, str]]:
    if (decoded := decode(data)) is None:
        raise ArgumentError("the file is not text; save it as JSON Lines, in UTF-8")
    for number, line in enumerate(_LINE_END.split(decoded.text), start=1):
        # Files that were joined have a byte order mark at each seam.
        if line := line.lstrip("\ufeff").strip():
            yield number, line


def _record(line: str, overrides: dict[str, str]) -> object:
    try:
        record = json.loads(line, strict=False)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "too deep or too long")
        column = f" at column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
        raise ArgumentError(
            f"this is not valid JSON ({reason}{column}); each line must be one whole note, "
            'such as {"text": "..."}'
        ) from None
    return {**record, **overrides} if isinstance(record, dict) else record
