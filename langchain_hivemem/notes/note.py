"""The namespaces of the store that hold notes.

A note: its fields, what makes them valid, and its form as an item of the store.

Making a note, not yet saved, out of what a caller or a file gives.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import date, datetime, time
from typing import Any, Literal
from urllib.parse import unquote

from langchain_hivemem.core.arguments import identifier
from langchain_hivemem.core.clock import Clock
from langchain_hivemem.core.display import Displayed
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.store import entries
from langchain_hivemem.store.entries import Namespace, NewItem, StoredItem

_SHARED = "notes"
# A root of their own, so that a search of the store under "notes" finds nobody's private notes.
_PRIVATE = "user_notes"


def of_notes(user_id: str | None, project: str | None = None) -> Namespace:
    """Return where a user's notes, or the shared ones, are kept: for a project, or for all."""
    root = (_SHARED,) if user_id is None else (_PRIVATE, _escaped(user_id))
    return root if project is None else (*root, _escaped(project))


def of_all_users() -> Namespace:
    return (_PRIVATE,)


def of_all_notes() -> tuple[Namespace, ...]:
    return (_SHARED,), (_PRIVATE,)


def owner(namespace: Namespace) -> tuple[str | None, str] | None:
    """Return the user and the project whose notes a namespace holds, if it holds notes."""
    if namespace[:-1] == (_SHARED,):
        return None, unquote(namespace[1])
    if namespace[:-2] == (_PRIVATE,):
        return unquote(namespace[1]), unquote(namespace[2])
    return None


def _escaped(text: str) -> str:
    return re.sub("[%.]", lambda found: f"%{ord(found[0]):X}", text)


NoteType = Literal["decision", "error", "learning", "pattern", "fact"]
FoundBy = Literal["relevance", "recency", "both"]

MAX_CHARACTERS = 100_000
FIELDS_BY_TYPE = {
    "decision": ("reason", "alternatives"),
    "error": ("solution", "prevention"),
    "learning": ("category",),
    "pattern": ("category",),
    "fact": ("category",),
}
TYPED_FIELDS = ("reason", "alternatives", "solution", "prevention", "category")
CONTENT = ("text", "type", *TYPED_FIELDS)
_OF_A_SEARCH = ("score", "found_by")
_LISTS = ("alternatives", "sources")
_TEXTS = ("text", "type", "reason", "solution", "prevention", "category")
_TEXTS_IN_VALUE = (*_TEXTS, "author", "session", "supersedes", "superseded_by")


@dataclass(frozen=True, kw_only=True)
class Note(Displayed):
    """Something worth remembering, with who noted it and when.

    A decision has a `reason` and `alternatives`, an error a `solution` and a `prevention`, and a
    learning, a pattern or a fact a `category`. A `pinned` note comes first in every context.
    `sources` are the ids of the messages that it was learned from. Only a search sets `score`
    and `found_by`.
    """

    id: str
    text: str
    type: NoteType = "learning"
    reason: str | None = None
    alternatives: tuple[str, ...] = ()
    solution: str | None = None
    prevention: str | None = None
    category: str | None = None
    project: str
    session: str | None = None
    author: str | None = None
    user_id: str | None = None
    created_at: datetime
    supersedes: str | None = None
    superseded_by: str | None = None
    pinned: bool = False
    sources: tuple[str, ...] = ()
    score: float | None = None
    found_by: FoundBy | None = None

    def __post_init__(self) -> None:
        for name in _LISTS:  # A checkpoint hands a tuple back as a list.
            if isinstance(value := getattr(self, name), list):
                object.__setattr__(self, name, tuple(value))

    def _cells(self) -> Mapping[str, object]:
        return {
            "id": self.id,
            "date": self.created_at,
            "type": self.type,
            "note": "\n".join([self.text, *details(self)]),
            "author": self.author,
            "project": self.project,
            "user": self.user_id,
            "score": self.score,
            "found by": self.found_by,
            "pinned": "pinned" if self.pinned else None,
            "source messages": len(self.sources) or None,
        }


def details(note: Note) -> list[str]:
    """Return a line for each field beyond the text, such as "Reason: it is faster"."""
    labelled = [
        ("Reason", note.reason),
        *(("Rejected", alternative) for alternative in note.alternatives),
        ("Solution", note.solution),
        ("Prevention", note.prevention),
        ("Category", note.category),
        ("Superseded by", note.superseded_by),
    ]
    return [f"{label}: {value}" for label, value in labelled if value]


def checked_content(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the text, the type and the type's own fields, tidied, or say what is wrong."""
    kind = checked_type("learning" if given.get("type") is None else given["type"])
    content = {name: _text(given.get(name), name) for name in _TEXTS}
    alternatives = checked_list(given.get("alternatives"), "alternatives", "option: why not")
    if not content["text"]:
        raise ArgumentError("the note's text is empty; say what to remember")
    size = sum(len(text or "") for text in (*content.values(), *alternatives))
    if (size := size - len(content["type"] or "")) > MAX_CHARACTERS:
        raise ArgumentError(
            f"the note is {size:,} characters long; the limit is {MAX_CHARACTERS:,}, "
            "so split it into several notes"
        )
    fields = {**content, "type": kind, "alternatives": alternatives}
    for name in TYPED_FIELDS:
        if fields[name] and name not in FIELDS_BY_TYPE[kind]:
            owners = " or ".join(each for each, own in FIELDS_BY_TYPE.items() if name in own)
            raise ArgumentError(
                f"a note of type {kind} has no {name}; it takes "
                f"{' and '.join(FIELDS_BY_TYPE[kind])}, and {name} belongs to type {owners}"
            )
    return fields


def checked_type(kind: object) -> str:
    if not isinstance(kind, str) or kind not in FIELDS_BY_TYPE:
        raise ArgumentError(f"type is {kind!r}; use one of {', '.join(FIELDS_BY_TYPE)}")
    return kind


def checked_pin(value: object) -> bool:
    if not isinstance(value, bool | None):
        raise ArgumentError(f"pinned must be true or false, not {value!r}")
    return bool(value)


def checked_list(value: object, name: str, example: str) -> tuple[str, ...]:
    listed = [value] if isinstance(value, str | None) else value
    if not isinstance(listed, Sequence):
        raise ArgumentError(
            f'{name} must be a list such as ["{example}"], not {type(value).__name__}'
        )
    return tuple(text for each in listed if (text := _text(each, f"each of {name}")))


def checked_time(value: object, clock: Clock) -> datetime:
    """Return `created_at` as it will read back. None is now."""
    if value is None:
        return clock.moment(clock.now())
    with suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(value.strip()) if isinstance(value, str) else value
        if isinstance(moment, date):
            moment = moment if isinstance(moment, datetime) else datetime.combine(moment, time.min)
            return clock.moment(clock.stamp(moment))
    raise ArgumentError(f"created_at is {value!r}; write a time such as 2026-01-31T09:30:00Z")


def to_entry(note: Note, clock: Clock, ttl: int | None) -> NewItem:
    fields = {name: getattr(note, name) for name in (*_TEXTS_IN_VALUE, *_LISTS, "pinned")}
    value = {name: field for name, field in fields.items() if field}
    parts = [note.text, note.reason, *note.alternatives, note.solution, note.prevention]
    # One text, so that a note is near a query as a whole. A superseded one is not searched.
    texts = [] if note.superseded_by else ["\n".join(filter(None, [*parts, note.category]))]
    namespace = of_notes(note.user_id, note.project)
    entries.check_namespace(namespace, writing=True)
    return NewItem(namespace, note.id, value, texts, ttl, clock.stamp(note.created_at))


def as_record(note: Note) -> dict[str, Any]:
    """Return the stored fields of a note, as JSON holds them."""
    record = {**asdict(note), "created_at": note.created_at.isoformat()}
    lists = {name: list(record[name]) for name in _LISTS}
    return {name: lists.get(name, record[name]) for name in record if name not in _OF_A_SEARCH}


def is_note(item: StoredItem) -> bool:
    """Say whether an item can be read as a note. Other code may write to the same namespaces."""
    return isinstance(item.value.get("text"), str) and owner(item.namespace) is not None


def from_item(item: StoredItem, clock: Clock) -> Note:
    user_id, project = owner(item.namespace) or (None, "")
    value = item.value
    known: dict[str, Any] = {
        **{name: value[name] for name in _TEXTS_IN_VALUE if isinstance(value.get(name), str)},
        **{name: tuple(map(str, value[name])) for name in _LISTS if type(value.get(name)) is list},
        "pinned": value.get("pinned") is True,
    }
    created_at = clock.moment(item.created_at)
    return Note(id=item.key, project=project, user_id=user_id, created_at=created_at, **known)


def _text(value: object, name: str) -> str | None:
    if not isinstance(value, str | None):
        raise ArgumentError(f"{name} must be text, not {type(value).__name__}")
    return (value or "").strip() or None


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
