"""Making a note, not yet saved, out of what a caller or a file gives."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from langchain_hivemem.core.arguments import identifier
from langchain_hivemem.core.clock import Clock
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.notes.note import (
    CONTENT,
    Note,
    checked_content,
    checked_list,
    checked_pin,
    checked_time,
)

ARGUMENTS = (*CONTENT, "supersedes", "pinned", "created_at")
"""What `remember` takes."""
IDENTIFIERS = ("id", "project", "session", "author", "user_id", "supersedes", "superseded_by")


@dataclass(frozen=True)
class NoteOrigin:
    """Where a note belongs and who writes it, unless it says so itself."""

    project: str
    user_id: str | None
    author: str
    session: str


def arguments(*values: object) -> dict[str, object]:
    """Name `remember`'s arguments, given in its order."""
    return dict(zip(ARGUMENTS, values, strict=False))


def draft(record: object, allowed: Collection[str], origin: NoteOrigin, clock: Clock) -> Note:
    """Return a checked note. Its id is empty unless the record has one."""
    if not isinstance(record, Mapping):
        raise ArgumentError(
            f'a note must have fields, as in {{"text": "..."}}; this is a {type(record).__name__}'
        )
    if unknown := [name for name in record if name not in allowed]:
        raise ArgumentError(f"a note has no field {unknown[0]!r}; use {', '.join(allowed)}")
    given = {name: record[name] for name in IDENTIFIERS if record.get(name) not in (None, "")}
    fields: dict[str, Any] = {
        "id": "",
        **vars(origin),
        **{name: identifier(value, name) for name, value in given.items()},
        **checked_content(record),
        "pinned": checked_pin(record.get("pinned")),
        "sources": checked_list(record.get("sources"), "sources", "a message's id"),
    }
    return Note(**fields, created_at=checked_time(record.get("created_at"), clock))
