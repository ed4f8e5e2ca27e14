"""A project's notes as one user sees them. `Notes`, its tools and the command line all use this."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Self, get_args

from langchain_hivemem.compat.runs import current_config
from langchain_hivemem.conventions.arguments import identifier, optional, whole_number
from langchain_hivemem.conventions.clock import Clock, Since
from langchain_hivemem.conventions.display import Listing
from langchain_hivemem.conventions.users import thread_of
from langchain_hivemem.errors import AccessError, ArgumentError
from langchain_hivemem.notes import attribution, drafts, finding, prompt, stats
from langchain_hivemem.notes.namespaces import of_notes
from langchain_hivemem.notes.note import Note, NoteType, checked_type, from_item, is_note
from langchain_hivemem.notes.saving import SavedNote, each, save
from langchain_hivemem.search.ranking import Mode
from langchain_hivemem.store.catalog import Catalog, ItemFilter
from langchain_hivemem.store.entries import StoredItem
from langchain_hivemem.store.store import HiveStore, catalog_of


@dataclass(frozen=True)
class Notebook:
    store: HiveStore
    clock: Clock
    project: str
    user_id: str | None
    author: Callable[[], str]
    """Asked only for a save, because the default takes a call to git."""
    session: str | None

    @property
    def catalog(self) -> Catalog:
        return catalog_of(self.store)

    def as_user(self, user_id: str | None) -> Self:
        return replace(self, user_id=user_id)

    def save(
        self, records: Iterable[object], allowed: Sequence[str] = drafts.ARGUMENTS
    ) -> list[SavedNote]:
        """Save records with the `allowed` fields, all or none."""
        session = self.session or thread_of(current_config()) or attribution.session()
        origin = drafts.NoteOrigin(self.project, self.user_id, self.author(), session)
        checked = each(lambda record: drafts.draft(record, allowed, origin, self.clock), records)
        return save(self.catalog, checked, self.catalog.default_ttl)

    def search(
        self,
        query: str,
        *,
        mode: Mode = "hybrid",
        type: NoteType | None = None,
        author: str | None = None,
        since: Since | None = None,
        all_projects: bool = False,
        limit: int = 10,
    ) -> list[Note]:
        if not isinstance(query, str) or not query.strip():
            raise ArgumentError(f"the query is {query!r}; say what to look for")
        if mode not in get_args(Mode):
            raise ArgumentError(f"mode is {mode!r}; use one of {', '.join(get_args(Mode))}")
        if mode == "semantic" and self.catalog.embeddings is None:
            raise ArgumentError(
                "semantic search needs embeddings, which index=False or the setting "
                "embedding.provider has turned off; search by keyword, or turn them on"
            )
        wanted = {
            "type": type and checked_type(type),
            "author": optional(identifier, author, "author"),
        }
        selection = self.selection(all_projects, since)
        selection = replace(selection, filter={name: one for name, one in wanted.items() if one})
        hits = finding.search(self.catalog, selection, query, mode, whole_number(limit, "limit"))
        notes = self._as_notes([item for item, _, _ in hits])
        return Listing(
            replace(note, score=score, found_by=found_by)
            for note, (_, score, found_by) in zip(notes, hits, strict=True)
        )

    def context(self, query: str | None, max_tokens: int) -> str:
        if not isinstance(query, str | None):
            raise ArgumentError(f"the query must be text, not {query!r}")
        most = whole_number(max_tokens, "max_tokens", minimum=1) // prompt.MIN_LINE_TOKENS + 1
        useful = finding.by_usefulness(self.catalog, self.selection(), query or "", most)
        return prompt.block((from_item(item, self.clock) for item in useful), max_tokens)

    def history(self, since: Since | None, limit: int) -> list[Note]:
        limit = min(whole_number(limit, "limit"), sys.maxsize)
        newest = finding.newest(self.catalog, self.selection(since=since), limit)
        return Listing(self._as_notes(list(islice(newest, limit))))

    def stats(self) -> stats.Stats:
        everything = finding.newest(self.catalog, self.selection(), sys.maxsize)
        return stats.count(self.project, (from_item(item, self.clock) for item in everything))

    def get(self, id: str) -> Note | None:
        return next(iter(self._as_notes(self._find(id)[:1])), None)

    def forget(self, id: str) -> bool:
        if not (found := self._find(id)):
            return False
        if from_item(found[0], self.clock).user_id != self.user_id:
            raise AccessError(f"the note {id} is shared; a user can forget only their own notes")
        self.store.delete(found[0].namespace, found[0].key)
        self.catalog.database.scrub()
        return True

    def selection(self, all_projects: bool = False, since: Since | None = None) -> ItemFilter:
        project = None if all_projects else self.project
        prefixes = [of_notes(user_id, project) for user_id in {self.user_id, None}]
        return ItemFilter(prefixes, since=None if since is None else self.clock.since(since))

    def _find(self, id: str) -> list[StoredItem]:
        """Return the visible notes with an id, which an import can repeat: the nearest first."""
        prefixes = self.selection(all_projects=True).prefixes
        found = filter(is_note, self.catalog.get(prefixes, identifier(id, "id"), nested=True))
        home = of_notes(self.user_id, self.project)
        return sorted(found, key=lambda item: item.namespace != home)

    def _as_notes(self, read: Sequence[StoredItem]) -> list[Note]:
        if (self.store.ttl_config or {}).get("refresh_on_read", True):
            self.catalog.refresh(read)
        return [from_item(item, self.clock) for item in read]
