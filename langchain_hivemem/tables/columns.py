"""A typed column, and the conversion of its cells for DuckDB."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from langchain_hivemem.tables.grid import Number, as_typed
from langchain_hivemem.tables.readings import Reading


@dataclass(frozen=True)
class Column:
    type: str
    reading: Reading | None = None
    doubt: str | None = None
    """Why a query on it may not mean what it seems to."""
    remark: str | None = None
    """What was tidied away, with no effect on the values."""
    item: "Column | None" = None
    fields: "dict[str, tuple[str, Column]] | None" = None
    """A struct's fields by their key in the source, each with its name in SQL."""

    def convert(self, cells: Sequence[Any]) -> Sequence[Any]:
        """Return cells as JSON values that DuckDB casts to this type."""
        if self.reading:
            read = self.reading.read
            known = {cell: read(cell_text(cell).strip()) for cell in set(cells) - {None}}
            return [known.get(cell) for cell in cells]
        return [self._convert(cell) for cell in cells]

    def as_text(self) -> Any:
        """Return the structure of what `convert` gives, in the form that `from_json` takes."""
        if self.fields:
            return {name: column.as_text() for name, column in self.fields.values()}
        return [self.item.as_text()] if self.item else "VARCHAR"

    def _convert(self, cell: Any) -> Any:
        if cell is None:
            return None
        if self.item:
            return self.item.convert(cell)
        if self.fields:
            return {
                name: column.convert([cell.get(key)])[0]
                for key, (name, column) in self.fields.items()
            }
        return _json(cell) if self.type == "JSON" else as_typed(cell_text(cell))


def quoted(name: str) -> str:
    """Return a name as SQL takes it, whatever it holds."""
    return '"' + name.replace('"', '""') + '"'


def cell_text(cell: str | bool) -> str:
    return cell if isinstance(cell, str) else str(cell).lower()


def _json(value: Any) -> str:
    if isinstance(value, dict):
        members = (f"{_json(key)}:{_json(item)}" for key, item in value.items())
        return "{" + ",".join(members) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_json, value)) + "]"
    return value if isinstance(value, Number) else json.dumps(value, ensure_ascii=False)
