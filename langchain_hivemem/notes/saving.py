"""Saving notes: each once, and a newer one in place of the one that it supersedes."""

import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from langchain_hivemem.conventions.clock import Clock
from langchain_hivemem.database import Transaction
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.notes.namespaces import of_notes
from langchain_hivemem.notes.note import CONTENT, Note, from_item, is_note, to_entry
from langchain_hivemem.search.queries import postings
from langchain_hivemem.store import filters
from langchain_hivemem.store.catalog import Catalog
from langchain_hivemem.store.namespaces import Namespace
from langchain_hivemem.store.queries import items

Given = TypeVar("Given")
Made = TypeVar("Made")


@dataclass(frozen=True)
class SavedNote:
    note: Note
    is_new: bool

    def confirmation(self) -> str:
        if self.is_new:
            return f"Remembered as {self.note.id}."
        return f"Already remembered as {self.note.id}; nothing was added."


class NoteRefused(ArgumentError):
    """One of several notes cannot be saved."""

    position = 0


def each(step: Callable[[Given], Made], values: Iterable[Given]) -> list[Made]:
    """Apply `step` to every value. A `Refusal` says which one was wrong."""
    made: list[Made] = []
    try:
        for value in values:
            made.append(step(value))
    except ArgumentError as error:
        refusal = NoteRefused(str(error))
        refusal.position = len(made)
        raise refusal from None
    return made


def save(catalog: Catalog, drafts: Sequence[Note], ttl: int | None) -> list[SavedNote]:
    """Save all of `drafts`, or none."""
    by_home: defaultdict[Namespace, list[Note]] = defaultdict(list)
    for draft in drafts:
        by_home[_home(draft)].append(draft)
    clock = catalog.clock
    with catalog.changing() as changes:
        books = {home: _Book(_related(changes.tx, home, by_home[home], clock)) for home in by_home}
        saved = each(lambda draft: books[_home(draft)].add(draft), drafts)
        for home, book in books.items():
            for note in book.changed.values():
                changes.entries[home, note.id] = to_entry(note, clock, ttl)
    return saved


def _home(note: Note) -> Namespace:
    return of_notes(note.user_id, note.project)


def _related(tx: Transaction, home: Namespace, drafts: list[Note], clock: Clock) -> list[Note]:
    """Return the stored notes that some draft names, or has the text of."""
    scope = items.scope_of(tx, [home], clock.now(), nested=False)
    named = {key for draft in drafts for key in (draft.id, draft.supersedes) if key}
    alike = postings.holders(tx, scope, {filters.tag(("text",), draft.text) for draft in drafts})
    found = [*items.by_key(tx, scope, named), *items.by_id(tx, alike)]
    return [from_item(item, clock) for item in found if is_note(item)]


class _Book:
    """Some notes of one project and user, and what adding to them changes."""

    def __init__(self, notes: Sequence[Note]) -> None:
        self._by_id = {note.id: note for note in notes}
        self._current = {_content(note): note for note in notes if not note.superseded_by}
        self.changed: dict[str, Note] = {}

    def add(self, draft: Note) -> SavedNote:
        same = None if draft.superseded_by else self._current.get(_content(draft))
        existing = self._by_id.get(draft.id, same)
        if existing and _content(existing) != _content(draft):
            raise ArgumentError(
                f"the id {draft.id} belongs to a note that says something else; "
                'to replace that note, rename "id" to "supersedes"'
            )
        note = existing or replace(draft, id=draft.id or secrets.token_hex(8))
        if draft.supersedes and draft.supersedes != note.id:
            # An export is a record of the past, in which the older note may have been forgotten.
            self._supersede(draft.supersedes, note, strict=not draft.id)
        if not existing:
            self._put(note)
        elif draft.superseded_by and not existing.superseded_by:
            self._put(replace(existing, superseded_by=draft.superseded_by))
        return SavedNote(note, is_new=not existing)

    def _supersede(self, older_id: str, newer: Note, *, strict: bool) -> None:
        older = self._by_id.get(older_id)
        if older and not older.superseded_by:
            self._put(replace(older, superseded_by=newer.id))
        elif strict and not older:
            whose = "shared note" if newer.user_id is None else "note of this user's own"
            raise ArgumentError(
                f"supersedes is {older_id!r}, but the project {newer.project} has no {whose} "
                "with that id; search for the id, or leave supersedes out"
            )
        elif strict and older and older.superseded_by != newer.id:
            raise ArgumentError(
                f"the note {older_id} is already superseded by {older.superseded_by}; "
                "supersede that one instead"
            )

    def _put(self, note: Note) -> None:
        self._by_id[note.id] = self.changed[note.id] = note
        if not note.superseded_by:
            self._current[_content(note)] = note
        elif (current := self._current.get(_content(note))) and current.id == note.id:
            del self._current[_content(note)]


def _content(note: Note) -> tuple[object, ...]:
    return tuple(getattr(note, name) for name in CONTENT)
