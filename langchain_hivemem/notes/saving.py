"""Saving notes in one transaction: skipping duplicates, and marking the superseded notes."""

import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from langchain_hivemem.core import lifecycle
from langchain_hivemem.core.clock import Clock, machine_now
from langchain_hivemem.core.scope import Scope
from langchain_hivemem.database import Transaction, users
from langchain_hivemem.errors import AccessError, ArgumentError
from langchain_hivemem.notes.note import (
    CONTENT_FIELDS,
    Note,
    from_item,
    is_note,
    notes_namespace,
    to_item,
)
from langchain_hivemem.store.catalog import Catalog, Entries, Guard, ItemFilter, Lookup
from langchain_hivemem.store.dataset import item_erasure_key
from langchain_hivemem.store.entries import Namespace, NewItem, StoredItem

Value = TypeVar("Value")
Result = TypeVar("Result")

_MAX_SOURCES = 500


@dataclass(frozen=True)
class SaveResult:
    note: Note
    outcome: Literal["new", "duplicate", "updated", "user_erased"]
    """An "updated" note existed already, and this save changed its pin or what it supersedes."""

    @property
    def is_new(self) -> bool:
        return self.outcome == "new"

    def confirmation(self) -> str:
        """Describe the outcome to a model or a person."""
        if self.outcome == "user_erased":
            return "Not saved: this user's memory was erased during this run."
        if self.is_new:
            return f"Remembered as {self.note.id}."
        effect = "nothing was added" if self.outcome == "duplicate" else "it was updated"
        return f"Already remembered as {self.note.id}; {effect}."


class InvalidNote(ArgumentError):
    """A note in a batch cannot be saved. `position` is its index in the batch."""

    position = 0


def map_batch(function: Callable[[Value], Result], values: Iterable[Value]) -> list[Result]:
    """Apply a function to each value, and turn an `ArgumentError` into an `InvalidNote`."""
    results: list[Result] = []
    try:
        for value in values:
            results.append(function(value))
    except ArgumentError as error:
        invalid = InvalidNote(str(error))
        invalid.position = len(results)
        raise invalid from None
    return results


def save_notes(
    catalog: Catalog,
    scope: Scope,
    drafts: Sequence[Note],
    *,
    ttl: int | None,
    guard: Guard | None = None,
) -> list[SaveResult]:
    """Save all of the drafts, or none of them.

    Nothing is saved if their user was erased after the caller's run started. `guard` runs in the
    transaction that commits them.
    """
    if not all(map(scope.allows, drafts)):
        raise AccessError(
            "a note can be saved only for the current user; leave out its user_id and tenant_id"
        )
    by_namespace: defaultdict[Namespace, list[Note]] = defaultdict(list)
    for draft in drafts:
        by_namespace[_namespace_of(draft)].append(draft)
    owners = {users.key_of(draft): draft for draft in drafts}
    results: list[SaveResult] = []

    def plan(stored: Mapping[Namespace, list[StoredItem]]) -> Entries:
        changes = {
            namespace: _NamespaceChanges(stored[namespace], catalog.clock, ttl)
            for namespace in by_namespace
        }
        results[:] = map_batch(lambda draft: changes[_namespace_of(draft)].add(draft), drafts)
        return {
            (namespace, item.key): item
            for namespace in changes
            for item in changes[namespace].items_to_write()
        }

    def check_before_commit(tx: Transaction) -> None:
        for key in sorted(owners):
            lifecycle.check_not_erased(tx, "notes", owners[key], scope.started_at)
        if guard:
            guard(tx)

    lookups = {namespace: _lookup_for(notes) for namespace, notes in by_namespace.items()}
    try:
        catalog.revise(lookups, plan, check_before_commit)
    except lifecycle.UserErased:
        return [SaveResult(_ensure_id(draft), "user_erased") for draft in drafts]
    return results


def delete_note(catalog: Catalog, note: Note) -> None:
    """Delete a note, and update the notes that refer to it. Those that it superseded stay so."""
    namespace, clock = _namespace_of(note), catalog.clock
    keys = {
        item.key
        for field in ("supersedes", "superseded_by")
        for item in catalog.newest(ItemFilter([namespace], {field: note.id}), 10, by_creation=False)
    }

    def plan(stored: Mapping[Namespace, list[StoredItem]]) -> Entries:
        entries: dict[tuple[Namespace, str], NewItem | None] = {}
        for item in filter(is_note, stored[namespace]):
            other = from_item(item, clock)
            if other.supersedes == note.id:
                other = replace(other, supersedes=note.supersedes)
            if other.superseded_by == note.id:
                newer = note.superseded_by if note.superseded_by != note.id else None
                other = replace(other, superseded_by=newer or other.id)
            entries[namespace, item.key] = to_item(other, clock, item.ttl)
        return entries | {(namespace, note.id): None}

    def record_erasure(tx: Transaction) -> None:
        erased_at = max(machine_now(), clock.now())
        users.record_erasures(tx, [item_erasure_key(namespace, note.id)], erased_at)

    catalog.revise({namespace: Lookup(keys)}, plan, record_erasure)


class _NamespaceChanges:
    """Computes what to write to one namespace, given the stored notes that the drafts affect."""

    def __init__(self, stored: Sequence[StoredItem], clock: Clock, ttl: int | None) -> None:
        notes = [from_item(item, clock) for item in stored if is_note(item)]
        self._clock, self._ttl = clock, ttl
        self._by_id = {note.id: note for note in notes}
        self._active_by_content = {_content(note): note for note in notes if not note.superseded_by}
        self._stored_ttls = {item.key: item.ttl for item in stored}
        self._changed: dict[str, Note] = {}

    def add(self, draft: Note) -> SaveResult:
        duplicate = None if draft.superseded_by else self._active_by_content.get(_content(draft))
        existing = self._by_id.get(draft.id, duplicate)
        if existing and _content(existing) != _content(draft):
            raise ArgumentError(
                f"the id {draft.id} belongs to a note that says something else; "
                'to replace that note, rename "id" to "supersedes"'
            )
        note = _merge_duplicate(existing, draft) if existing else _ensure_id(draft)
        has_superseded = False
        if draft.supersedes is not None and draft.supersedes != note.id:
            # A draft with an id comes from an export. The older note may have been deleted since.
            has_superseded = self._supersede(draft.supersedes, note, strict=not draft.id)
        if has_superseded and not note.supersedes:
            note = replace(note, supersedes=draft.supersedes)
        is_changed = has_superseded or note != existing
        if has_new_sources := not set(draft.sources) <= set(note.sources):
            sources = tuple(dict.fromkeys([*note.sources, *draft.sources]))
            note = replace(note, sources=sources[-_MAX_SOURCES:])
        # Writing an unchanged note again restarts its time to live.
        if is_changed or has_new_sources or self._stored_ttls.get(note.id) is not None:
            self._put(note)
        if not existing:
            return SaveResult(note, "new")
        return SaveResult(note, "updated" if is_changed else "duplicate")

    def items_to_write(self) -> list[NewItem]:
        """Return the changed notes. A note that was already stored keeps its own time to live."""
        return [
            to_item(note, self._clock, self._stored_ttls.get(note.id, self._ttl))
            for note in self._changed.values()
        ]

    def _supersede(self, older_id: str, newer: Note, *, strict: bool) -> bool:
        """Mark a note as superseded, and return whether that changed it.

        With `strict`, it is an error if the note is missing or another note has superseded it.
        """
        older = self._by_id.get(older_id)
        if older and not older.superseded_by:
            self._put(replace(older, superseded_by=newer.id))
            return True
        if strict and not older:
            kind = "shared note" if newer.user_id is None else "note of this user's own"
            raise ArgumentError(
                f"supersedes is {older_id!r}, but the project {newer.project} has no {kind} "
                "with that id; search for the id, or leave supersedes out"
            )
        if strict and older and older.superseded_by != newer.id:
            raise ArgumentError(
                f"the note {older_id} is already superseded by {older.superseded_by}; "
                "supersede that one instead"
            )
        return False

    def _put(self, note: Note) -> None:
        self._by_id[note.id] = self._changed[note.id] = note
        content = _content(note)
        if not note.superseded_by:
            self._active_by_content[content] = note
        elif (active := self._active_by_content.get(content)) and active.id == note.id:
            del self._active_by_content[content]


def _lookup_for(drafts: Sequence[Note]) -> Lookup:
    """Select the stored notes that a draft refers to by id, or that have a draft's text."""
    ids = {note_id for draft in drafts for note_id in (draft.id, draft.supersedes) if note_id}
    return Lookup(keys=ids, texts={draft.text for draft in drafts})


def _merge_duplicate(existing: Note, draft: Note) -> Note:
    """Return a stored note after it is saved again. A note that supersedes itself is unpinned."""
    pinned = draft.pinned or (existing.pinned and draft.supersedes != existing.id)
    return replace(
        existing, pinned=pinned, superseded_by=existing.superseded_by or draft.superseded_by
    )


def _namespace_of(note: Note) -> Namespace:
    return notes_namespace(note, note.project)


def _ensure_id(draft: Note) -> Note:
    return draft if draft.id else replace(draft, id=secrets.token_hex(8))


def _content(note: Note) -> tuple[object, ...]:
    return tuple(getattr(note, name) for name in CONTENT_FIELDS)
