"""A project's notes as one user sees them. `Notes`, its tools and the command line all use this."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache
from itertools import islice
from math import inf, isnan
from numbers import Real
from pathlib import Path
from typing import Self, get_args

from langchain_hivemem.core.arguments import identifier, lifetime, optional, whole_number
from langchain_hivemem.core.clock import Clock, Since
from langchain_hivemem.core.display import Listing
from langchain_hivemem.core.scope import Scope
from langchain_hivemem.errors import AccessError, ArgumentError
from langchain_hivemem.notes import attribution, finding, note, prompt, stats
from langchain_hivemem.notes.finding import ContextChoice
from langchain_hivemem.notes.note import (
    Note,
    NoteType,
    checked_type,
    from_item,
    is_note,
    of_all_users,
    of_notes,
    owner,
)
from langchain_hivemem.notes.saving import SavedNote, each, save
from langchain_hivemem.notes.stats import NoteHistory, Stats
from langchain_hivemem.search.index import Mode
from langchain_hivemem.store import queries
from langchain_hivemem.store.catalog import Catalog, Guard, ItemFilter
from langchain_hivemem.store.entries import StoredItem
from langchain_hivemem.utils.batches import batched


@dataclass(frozen=True)
class Notebook:
    catalog: Catalog
    clock: Clock
    project: str
    scope: Scope
    author: Callable[[], str]
    """Called only for a save, because the default runs git."""
    session: str | None
    retention: int | None

    @classmethod
    def open(
        cls,
        catalog: Catalog,
        *,
        project: str | None = None,
        user_id: str | None = None,
        author: str | None = None,
        session: str | None = None,
        retention: timedelta | None = None,
        clock: Clock | None = None,
    ) -> Self:
        """Check the arguments of `Notes`, and fill in their defaults."""
        folder, author = Path.cwd(), optional(identifier, author, "author")
        return cls(
            catalog=catalog,
            clock=clock or catalog.clock,
            project=attribution.resolve_project(project),
            scope=Scope(user_id=optional(identifier, user_id, "user_id")),
            author=cache(lambda: author or attribution.author(folder)),
            session=optional(identifier, session, "session"),
            retention=optional(lifetime, retention, "retention"),
        )

    @property
    def user_id(self) -> str | None:
        return self.scope.user_id

    def for_caller(self, scope: Scope) -> Self:
        """Return the same project's notes for a caller. This notebook's user is the default."""
        return replace(self, scope=replace(scope, user_id=scope.user_id or self.user_id))

    def save(
        self, records: Iterable[object], allowed: Sequence[str] = note.ARGUMENTS
    ) -> list[SavedNote]:
        """Save records with the `allowed` fields, all or none."""
        return self.save_drafts(self.drafted(records, allowed))

    def drafted(
        self, records: Iterable[object], allowed: Sequence[str] = note.ARGUMENTS
    ) -> list[Note]:
        """Return records as checked notes, not yet saved."""
        origin = note.NoteOrigin(self.project, self.user_id, self.author(), self.session_now())
        return each(lambda record: note.draft(record, allowed, origin, self.clock), records)

    def save_drafts(self, checked: Sequence[Note], guard: Guard | None = None) -> list[SavedNote]:
        ttl = self.retention or self.catalog.default_ttl
        return save(self.catalog, checked, ttl=ttl, began=self.scope.started_at, guard=guard)

    def session_now(self) -> str:
        return self.session or self.scope.thread_id or attribution.session()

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
        min_score: float | None = None,
    ) -> list[Note]:
        if not isinstance(query, str) or not query.strip():
            raise ArgumentError(f"the query is {query!r}; say what to look for")
        if mode not in get_args(Mode):
            raise ArgumentError(f"mode is {mode!r}; use one of {', '.join(get_args(Mode))}")
        if mode == "semantic" and not self.catalog.has_embeddings:
            raise ArgumentError(
                "semantic search needs embeddings, which index=False or the setting "
                "embedding.provider has turned off; search by keyword, or turn them on"
            )
        if min_score is not None and (not isinstance(min_score, Real) or isnan(min_score)):
            raise ArgumentError(f"min_score must be a number such as 0.3, not {min_score!r}")
        wanted = {
            "type": type and checked_type(type),
            "author": optional(identifier, author, "author"),
        }
        selection = self.selection(all_projects, since)
        selection = replace(selection, filter={name: one for name, one in wanted.items() if one})
        limit, lowest = whole_number(limit, "limit"), -inf if min_score is None else min_score
        hits = finding.search(self.catalog, selection, query, mode, limit, lowest)
        self._renew([item for item, _, _ in hits])
        return Listing(
            replace(from_item(item, self.clock), score=score, found_by=found_by)
            for item, score, found_by in hits
        )

    def nearest(
        self, text: str, limit: int, *, own: bool = False, min_score: float = -inf
    ) -> list[Note]:
        """Return the notes most like a text: all that are visible, or only the `own` ones."""
        selection = self._own() if own else self.selection()
        hits = finding.search(self.catalog, selection, text, "hybrid", limit, min_score)
        return [replace(from_item(item, self.clock), score=score) for item, score, _ in hits]

    def own_profile(self, limit: int) -> list[Note]:
        """Return the most important of the user's notes, or with no user of the shared ones."""
        useful = finding.by_importance(self.catalog, self._own(), limit)
        return [from_item(item, self.clock) for item in islice(useful, limit)]

    def context(self, query: str | None, max_tokens: int) -> str:
        return prompt.block(self.recall(query, max_tokens))

    def recall(
        self, query: str | None, max_tokens: int, lean: bool = False
    ) -> list[prompt.NoteLine]:
        """Return the lines of a context. A `lean` one has few that the query is not about."""
        if not isinstance(query, str | None):
            raise ArgumentError(f"the query must be text, not {query!r}")
        max_tokens = whole_number(max_tokens, "max_tokens", minimum=1)
        # No turn waits for a large import to be indexed.
        visible = replace(self.selection(), may_lag=True)
        own = replace(self._own(), may_lag=True) if self.user_id else None
        choice = ContextChoice(self.catalog, self.clock, visible, own, query or "", max_tokens)
        lines = choice.lines(lean=lean)
        self._renew([choice.item_of(line) for line in lines])
        return lines

    def history(self, since: Since | None, limit: int) -> NoteHistory:
        limit = min(whole_number(limit, "limit"), sys.maxsize)
        newest = finding.newest(self.catalog, self.selection(since=since), limit)
        found = list(islice(newest, limit))
        if self.catalog.ttl_config:  # LangGraph's rule. Listing does not prolong a `retention`.
            self._renew(found)
        listed = NoteHistory(from_item(item, self.clock) for item in found)
        listed.private_left_out = self._private_left_out()
        return listed

    def stats(self) -> Stats:
        everything = finding.newest(self.catalog, self.selection(), sys.maxsize)
        notes = (from_item(item, self.clock) for item in everything)
        return stats.count(self.project, notes, self._private_left_out())

    def get(self, id: str) -> Note | None:
        self._renew(found := self._find(id)[:1])
        return from_item(found[0], self.clock) if found else None

    def forget(self, id: str) -> bool:
        if not (found := self._find(id)):
            return False
        if not self.scope.allows(from_item(found[0], self.clock), strict=True):
            raise AccessError(f"the note {id} is shared; a user can forget only their own notes")
        self.catalog.write({(found[0].namespace, found[0].key): None}, lambda _: None)
        self.catalog.database.scrub()
        return True

    def selection(self, all_projects: bool = False, since: Since | None = None) -> ItemFilter:
        project = None if all_projects else self.project
        prefixes = [of_notes(user_id, project) for user_id in {self.user_id, None}]
        return ItemFilter(prefixes, since=None if since is None else self.clock.since(since))

    def _find(self, id: str) -> list[StoredItem]:
        """Return the visible notes with an id, which an import can repeat: the nearest first."""
        prefixes = self.selection(all_projects=True).prefixes
        found = filter(is_note, self.catalog.get(prefixes, identifier(id, "id")))
        home = of_notes(self.user_id, self.project)
        return sorted(found, key=lambda item: item.namespace != home)

    def _own(self) -> ItemFilter:
        return ItemFilter([of_notes(self.user_id, self.project)])

    def _private_left_out(self) -> int:
        """Count all users' notes in the project. A user is told nothing of the others."""
        if not self.scope.is_unrestricted:
            return 0
        now = self.clock.now()
        with self.catalog.database.read() as tx:
            spaces = queries.list_namespaces(tx, of_all_users(), now)
            here = (one for one in spaces if (whose := owner(one)) and whose[1] == self.project)
            return sum(
                queries.item_set(tx, some, now, nested=False).size for some in batched(here, 200)
            )

    def _renew(self, read: Sequence[StoredItem]) -> None:
        if (self.catalog.ttl_config or {}).get("refresh_on_read", True):
            self.catalog.refresh(read)
