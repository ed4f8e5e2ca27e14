"""The `Note` record: its fields, their validation, and how a note is stored as a store item.

Shared notes are stored under the namespace `("notes", project)`, and a user's private notes under
`("user_notes", user_id, project)`. A tenant's are under `("hivemem_tenants", tenant_id)` and the
same labels.
"""

import json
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
from langchain_hivemem.database.users import Owned
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.notes.attribution import Attribution
from langchain_hivemem.store import entries
from langchain_hivemem.store.entries import (
    PRIVATE_ROOT,
    SHARED_ROOT,
    TENANTS_ROOT,
    Namespace,
    NewItem,
    StoredItem,
)

NoteType = Literal["decision", "error", "learning", "pattern", "fact"]
FoundBy = Literal["relevance", "recency", "both"]

NOTE_ROOTS = (SHARED_ROOT, PRIVATE_ROOT, TENANTS_ROOT)

FIELDS_BY_TYPE = {
    "decision": ("reason", "alternatives"),
    "error": ("solution", "prevention"),
    "learning": ("category",),
    "pattern": ("category",),
    "fact": ("category",),
}
_TYPE_SPECIFIC_FIELDS = ("reason", "alternatives", "solution", "prevention", "category")
# The names that models use for a type, although its schema does not list them.
_OTHER_TYPE_NAMES = {
    "fact": "preference personal profile identity goal plan event habit constraint instruction "
    "reminder relationship info information",
    "decision": "choice agreement",
    "error": "bug problem issue fix solution mistake failure",
    "learning": "lesson insight observation tip note",
    "pattern": "convention practice workflow",
}

CONTENT_FIELDS = ("text", "type", *_TYPE_SPECIFIC_FIELDS)
"""Two notes are duplicates if they are equal in these fields."""

REMEMBER_FIELDS = (*CONTENT_FIELDS, "supersedes", "pinned", "created_at")
"""The arguments of `Notes.remember`."""

_ID_FIELDS = (
    "id",
    "project",
    "session",
    "author",
    "user_id",
    "tenant_id",
    "supersedes",
    "superseded_by",
)
_SEARCH_RESULT_FIELDS = ("score", "found_by")
_LIST_FIELDS = ("alternatives", "sources")
_TEXT_FIELDS = ("text", "type", "reason", "solution", "prevention", "category")
_STORED_TEXT_FIELDS = (*_TEXT_FIELDS, "author", "session", "supersedes", "superseded_by")
_MAX_CHARACTERS = 100_000


@dataclass(frozen=True, kw_only=True)
class Note(Displayed):
    """A piece of long-term memory, with its author and date.

    A decision has a `reason` and `alternatives`. An error has a `solution` and a `prevention`. A
    learning, a pattern or a fact has a `category`. A `pinned` note comes first in every context.
    `sources` are the ids of the messages in the turns that the note came from. `superseded_by` is
    the note's own id if the newer note has been forgotten. `score` and `found_by` are set only on
    search results.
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
    tenant_id: str | None = None
    created_at: datetime
    supersedes: str | None = None
    superseded_by: str | None = None
    pinned: bool = False
    sources: tuple[str, ...] = ()
    score: float | None = None
    found_by: FoundBy | None = None

    def __post_init__(self) -> None:
        for name in _LIST_FIELDS:  # A tuple is loaded from a checkpoint as a list.
            if isinstance(value := getattr(self, name), list):
                object.__setattr__(self, name, tuple(value))

    def _cells(self) -> Mapping[str, object]:
        return {
            "id": self.id,
            "date": self.created_at,
            "type": self.type,
            "note": "\n".join([self.text, *detail_lines(self)]),
            "author": self.author,
            "project": self.project,
            "user": self.user_id,
            "score": self.score,
            "found by": self.found_by,
            "pinned": "pinned" if self.pinned else None,
            "source messages": len(self.sources) or None,
            "tenant": self.tenant_id,
        }


def detail_lines(note: Note) -> list[str]:
    """Return a line for each field that adds to the text, such as "Reason: it is faster"."""
    details = [
        ("Reason", note.reason),
        *(("Rejected", alternative) for alternative in note.alternatives),
        ("Solution", note.solution),
        ("Prevention", note.prevention),
        ("Category", note.category),
        (
            "Superseded by",
            "a forgotten note" if note.superseded_by == note.id else note.superseded_by,
        ),
    ]
    return [f"{label}: {value}" for label, value in details if value]


def to_record(note: Note) -> dict[str, Any]:
    """Return a note's stored fields as a JSON object."""
    record = asdict(note)
    record["created_at"] = note.created_at.isoformat()
    for name in _LIST_FIELDS:
        record[name] = list(record[name])
    for name in _SEARCH_RESULT_FIELDS:
        del record[name]
    return record


# Notes as store items


@dataclass(frozen=True)
class NoteNamespace:
    """The owner and the project of the notes in a namespace."""

    user_id: str | None
    tenant_id: str | None
    project: str


def notes_namespace(owner: Owned, project: str | None = None) -> Namespace:
    """Return the namespace of a user's notes or, with no user, of a tenant's shared notes.

    With no project, return the prefix that covers every project.
    """
    root = entries.notes_prefix(owner)
    return root if project is None else (*root, entries.escape_label(project))


def parse_namespace(namespace: Namespace) -> NoteNamespace | None:
    """Return whose notes a namespace holds, or None if it is not a namespace for notes."""
    tenant_id = None
    if namespace[:1] == TENANTS_ROOT and len(namespace) > 2:
        tenant_id, namespace = unquote(namespace[1]), namespace[2:]
    if namespace[:-1] == SHARED_ROOT:
        return NoteNamespace(None, tenant_id, project=unquote(namespace[1]))
    if namespace[:-2] == PRIVATE_ROOT:
        return NoteNamespace(unquote(namespace[1]), tenant_id, project=unquote(namespace[2]))
    return None


def is_note(item: StoredItem) -> bool:
    """Return whether an item can be read as a note. Other code may write to the same namespaces."""
    return isinstance(item.value.get("text"), str) and parse_namespace(item.namespace) is not None


def from_item(item: StoredItem, clock: Clock) -> Note:
    """Read an item that passes `is_note`. A field of the wrong type is ignored."""
    namespace = parse_namespace(item.namespace)
    assert namespace is not None
    fields: dict[str, Any] = {"pinned": item.value.get("pinned") is True}
    for name in _STORED_TEXT_FIELDS:
        if isinstance(text := item.value.get(name), str):
            fields[name] = text
    for name in _LIST_FIELDS:
        if isinstance(values := item.value.get(name), list):
            fields[name] = tuple(map(str, values))
    return Note(
        id=item.key,
        project=namespace.project,
        user_id=namespace.user_id,
        tenant_id=namespace.tenant_id,
        created_at=clock.moment(item.created_at),
        **fields,
    )


def to_item(note: Note, clock: Clock, ttl: int | None) -> NewItem:
    namespace = notes_namespace(note, note.project)
    entries.check_namespace(namespace, writing=True)
    names = (*_STORED_TEXT_FIELDS, *_LIST_FIELDS, "pinned")
    value = {name: field for name in names if (field := getattr(note, name))}
    # The fields are indexed as one text, so that a query is compared with the whole note.
    parts = [note.text, note.reason, *note.alternatives, note.solution, note.prevention]
    text = "\n".join(filter(None, [*parts, note.category]))
    indexed_texts = [] if note.superseded_by else [text]
    return NewItem(namespace, note.id, value, indexed_texts, ttl, clock.stamp(note.created_at))


# Validation


def parse_record(
    record: object, allowed_fields: Collection[str], defaults: Attribution, clock: Clock
) -> Note:
    """Validate a record and return it as a draft: a note that is not saved yet.

    The draft's id is empty unless the record has one.
    """
    if not isinstance(record, Mapping):
        raise ArgumentError(
            f'a note must have fields, as in {{"text": "..."}}; this is a {type(record).__name__}'
        )
    if unknown := [name for name in record if name not in allowed_fields]:
        raise ArgumentError(f"a note has no field {unknown[0]!r}; use {', '.join(allowed_fields)}")
    fields: dict[str, Any] = {"id": "", **vars(defaults)}
    for name in _ID_FIELDS:
        if record.get(name) not in (None, ""):
            fields[name] = identifier(record[name], name)
    return Note(
        **fields,
        **_check_content(record),
        pinned=_check_pinned(record.get("pinned")),
        sources=_check_list(record.get("sources"), "sources", example="a message's id"),
        created_at=_check_created_at(record.get("created_at"), clock),
    )


def check_type(note_type: object) -> str:
    if not isinstance(note_type, str) or note_type not in FIELDS_BY_TYPE:
        raise ArgumentError(f"type is {note_type!r}; use one of {', '.join(FIELDS_BY_TYPE)}")
    return note_type


def nearest_type(name: object) -> object:
    """Return the type that a model means by a name such as "preference", or else the name."""
    words = re.findall(r"[a-z]+", name.lower()) if isinstance(name, str) else []
    for word in reversed(words):
        for note_type, others in _OTHER_TYPE_NAMES.items():
            if word.removesuffix("s") in (note_type, *others.split()):
                return note_type
    return name


def as_list(value: object) -> object:
    """Return the list that a model means by JSON text or a single text, or else the value."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(value), list | None):
            return parsed
    return [value]


def _check_content(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return the validated `CONTENT_FIELDS`, with the whitespace around each text removed."""
    note_type = check_type("learning" if record.get("type") is None else record["type"])
    texts = {name: _check_text(record.get(name), name) for name in _TEXT_FIELDS if name != "type"}
    alternatives = _check_list(record.get("alternatives"), "alternatives", "option: why not")
    if not texts["text"]:
        raise ArgumentError("the note's text is empty; say what to remember")
    size = sum(len(text or "") for text in (*texts.values(), *alternatives))
    if size > _MAX_CHARACTERS:
        raise ArgumentError(
            f"the note is {size:,} characters long; the limit is {_MAX_CHARACTERS:,}, "
            "so split it into several notes"
        )
    content = {**texts, "type": note_type, "alternatives": alternatives}
    for name in _TYPE_SPECIFIC_FIELDS:
        if content[name] and name not in FIELDS_BY_TYPE[note_type]:
            types = " or ".join(other for other, names in FIELDS_BY_TYPE.items() if name in names)
            raise ArgumentError(
                f"a note of type {note_type} has no {name}; it takes "
                f"{' and '.join(FIELDS_BY_TYPE[note_type])}, and {name} belongs to type {types}"
            )
    return content


def _check_text(value: object, name: str) -> str | None:
    if not isinstance(value, str | None):
        raise ArgumentError(f"{name} must be text, not {type(value).__name__}")
    return (value or "").strip() or None


def _check_list(value: object, name: str, example: str) -> tuple[str, ...]:
    values = [value] if isinstance(value, str | None) else value
    if not isinstance(values, Sequence):
        raise ArgumentError(
            f'{name} must be a list such as ["{example}"], not {type(value).__name__}'
        )
    return tuple(text for element in values if (text := _check_text(element, f"each of {name}")))


def _check_pinned(value: object) -> bool:
    if not isinstance(value, bool | None):
        raise ArgumentError(f"pinned must be true or false, not {value!r}")
    return bool(value)


def _check_created_at(value: object, clock: Clock) -> datetime:
    """Return the time as it will be read back from the store. The default is the current time."""
    if value is None:
        return clock.moment(clock.now())
    with suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(value.strip()) if isinstance(value, str) else value
        if isinstance(moment, date):
            moment = moment if isinstance(moment, datetime) else datetime.combine(moment, time.min)
            return clock.moment(clock.stamp(moment))
    raise ArgumentError(f"created_at is {value!r}; write a time such as 2026-01-31T09:30:00Z")
