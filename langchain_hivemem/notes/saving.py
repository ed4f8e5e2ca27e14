"""Saving notes: each once, and a newer one in place of the one that it supersedes."""

import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from langchain_hivemem.core import lifecycle
from langchain_hivemem.core.clock import Clock
from langchain_hivemem.database import Transaction
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.notes.note import CONTENT, Note, from_item, is_note, of_notes, to_entry
from langchain_hivemem.store.catalog import Catalog, Entries, Guard, Lookup
from langchain_hivemem.store.entries import Namespace, NewItem, StoredItem

Given = TypeVar("Given")
Made = TypeVar("Made")


@dataclass(frozen=True)
class SavedNote:
    note: Note
    outcome: Literal["new", "known", "changed", "erased"]
    """A "changed" one is known, and was pinned or replaced another. An "erased" one is unsaved."""

    @property
    def is_new(self) -> bool:
        return self.outcome == "new"

    def confirmation(self) -> str:
        if self.outcome == "erased":
            return "Not saved: this user's memory was erased while this run was going on."
        if self.is_new:
            return f"Remembered as {self.note.id}."
        effect = "nothing was added" if self.outcome == "known" else "it was updated"
        return f"Already remembered as {self.note.id}; {effect}."


class NoteRefused(ArgumentError):
    """One of several notes cannot be saved."""

    position = 0


def each(step: Callable[[Given], Made], values: Iterable[Given]) -> list[Made]:
    """Apply `step` to every value. A `NoteRefused` says which one was wrong."""
    made: list[Made] = []
    try:
        for value in values:
            made.append(step(value))
    except ArgumentError as error:
        refusal = NoteRefused(str(error))
        refusal.position = len(made)
        raise refusal from None
    return made


def save(
    catalog: Catalog,
    drafts: Sequence[Note],
    *,
    ttl: int | None,
    began: int | None,
    guard: Guard | None = None,
) -> list[SavedNote]:
    """Save all of `drafts`, or none.

    None is saved if their user was erased since their run `began`. `guard` runs in the
    transaction that commits them.
    """
    by_home: defaultdict[Namespace, list[Note]] = defaultdict(list)
    for draft in drafts:
        by_home[_home(draft)].append(draft)
    user_ids = sorted({draft.user_id for draft in drafts if draft.user_id})
    saved: list[SavedNote] = []

    def plan(found: Mapping[Namespace, list[StoredItem]]) -> Entries:
        books = {home: _Book(found[home], catalog.clock, ttl) for home in by_home}
        saved[:] = each(lambda draft: books[_home(draft)].add(draft), drafts)
        return {
            (home, entry.key): entry for home, book in books.items() for entry in book.entries()
        }

    def admit(tx: Transaction) -> None:
        for user_id in user_ids:
            lifecycle.check_not_erased(tx, user_id, began)
        if guard:
            guard(tx)

    try:
        catalog.revise({home: _lookup(own) for home, own in by_home.items()}, plan, admit)
    except lifecycle.UserErased:
        return [SavedNote(_with_id(draft), "erased") for draft in drafts]
    return saved


def _home(note: Note) -> Namespace:
    return of_notes(note.user_id, note.project)


def _lookup(drafts: Sequence[Note]) -> Lookup:
    """Ask for the stored notes that some draft names, or has the text of."""
    named = {key for draft in drafts for key in (draft.id, draft.supersedes) if key}
    return Lookup(keys=named, texts={draft.text for draft in drafts})


def _with_id(draft: Note) -> Note:
    return draft if draft.id else replace(draft, id=secrets.token_hex(8))


class _Book:
    """Some notes of one project and user, and what adding to them changes."""

    def __init__(self, stored: Sequence[StoredItem], clock: Clock, ttl: int | None) -> None:
        notes = [from_item(item, clock) for item in stored if is_note(item)]
        self._clock, self._ttl = clock, ttl
        self._by_id = {note.id: note for note in notes}
        self._current = {_content(note): note for note in notes if not note.superseded_by}
        self._stored_ttls = {item.key: item.ttl for item in stored}
        self._changed: dict[str, Note] = {}

    def entries(self) -> list[NewItem]:
        """Return what to write. A stored note keeps its own time to live, which starts again."""
        return [
            to_entry(note, self._clock, self._stored_ttls.get(note.id, self._ttl))
            for note in self._changed.values()
        ]

    def add(self, draft: Note) -> SavedNote:
        same = None if draft.superseded_by else self._current.get(_content(draft))
        existing = self._by_id.get(draft.id, same)
        if existing and _content(existing) != _content(draft):
            raise ArgumentError(
                f"the id {draft.id} belongs to a note that says something else; "
                'to replace that note, rename "id" to "supersedes"'
            )
        note = _repeated(existing, draft) if existing else _with_id(draft)
        # An export is a record of the past, in which the older note may have been forgotten.
        replaces = draft.supersedes not in (None, note.id) and self._supersede(
            str(draft.supersedes), note, strict=not draft.id
        )
        if replaces and not note.supersedes:
            note = replace(note, supersedes=draft.supersedes)
        changes = replaces or note != existing
        if changes or self._stored_ttls.get(note.id) is not None:
            self._put(note)
        return SavedNote(note, "new" if not existing else "changed" if changes else "known")

    def _supersede(self, older_id: str, newer: Note, *, strict: bool) -> bool:
        """Mark a note as superseded, and return whether it was current until now."""
        older = self._by_id.get(older_id)
        if older and not older.superseded_by:
            self._put(replace(older, superseded_by=newer.id))
            return True
        if strict and not older:
            whose = "shared note" if newer.user_id is None else "note of this user's own"
            raise ArgumentError(
                f"supersedes is {older_id!r}, but the project {newer.project} has no {whose} "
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
        if not note.superseded_by:
            self._current[_content(note)] = note
        elif (current := self._current.get(_content(note))) and current.id == note.id:
            del self._current[_content(note)]


def _repeated(existing: Note, draft: Note) -> Note:
    """Return a stored note as saying it again leaves it. It is unpinned by superseding itself."""
    pinned = draft.pinned or (existing.pinned and draft.supersedes != existing.id)
    return replace(
        existing, pinned=pinned, superseded_by=existing.superseded_by or draft.superseded_by
    )


def _content(note: Note) -> tuple[object, ...]:
    return tuple(getattr(note, name) for name in CONTENT)
