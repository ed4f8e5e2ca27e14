"""Every read, write and deletion of notes, limited to what the caller's `Scope` allows.

`Notes`, its tools, learning, the MCP server and the command line all go through a `Notebook`.
Erasing and exporting a user go through `NoteDataset`.

The store has no `user_id` column, so the access rule is applied by choosing namespaces: a caller
reads its user's namespace and the shared one, and writes to its user's (with no user, the shared).
Each tenant has its own set of those namespaces.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import islice
from math import inf, isnan
from numbers import Real
from pathlib import Path
from typing import Self, get_args

from langchain_hivemem.compat.runs import current_config, state_value
from langchain_hivemem.core.arguments import identifier, lifetime, optional, whole_number
from langchain_hivemem.core.clock import Clock, Since
from langchain_hivemem.core.display import Displayed, Listing
from langchain_hivemem.core.lifecycle import Record
from langchain_hivemem.core.scope import Scope, Selection
from langchain_hivemem.core.stored_records import stored_record
from langchain_hivemem.database.users import Owned
from langchain_hivemem.errors import AccessError, ArgumentError
from langchain_hivemem.messages.turns import newest_turn, speaker_role
from langchain_hivemem.notes.attribution import (
    AGENT,
    Attribution,
    default_author,
    default_session,
    is_from_repository,
    resolve_project,
)
from langchain_hivemem.notes.context import ContextBuilder, NoteLine, format_block
from langchain_hivemem.notes.note import (
    NOTE_ROOTS,
    REMEMBER_FIELDS,
    Note,
    NoteType,
    check_type,
    from_item,
    is_note,
    notes_namespace,
    parse_namespace,
    parse_record,
    to_record,
)
from langchain_hivemem.notes.projects import warn_if_renamed
from langchain_hivemem.notes.saving import SaveResult, delete_note, map_batch, save_notes
from langchain_hivemem.notes.search import find_notes, list_by_importance, list_newest
from langchain_hivemem.search.index import Mode
from langchain_hivemem.store import queries
from langchain_hivemem.store.catalog import Catalog, Guard, ItemFilter
from langchain_hivemem.store.dataset import ItemDataset
from langchain_hivemem.store.entries import PRIVATE_ROOT, Namespace, StoredItem, tenant_prefix
from langchain_hivemem.utils.batches import batched

_NAMESPACES_PER_QUERY = 200
_LISTING_BATCH = 200
_UTC_CLOCK = Clock(lambda: datetime.now(UTC))


def _ids_in_state(_: Scope) -> tuple[str, ...]:
    turn = newest_turn(state_value(current_config(), "messages"))
    return tuple(message.id for message in turn if message.id and speaker_role(message))


@dataclass(frozen=True)
class NoteRules:
    """What a hive changes about notes. The defaults are for notes that are used alone."""

    separates_visitors: bool = False
    """A run with no user cannot save a note, because every run would see it."""
    forget: "Callable[[Notebook, str], object] | None" = None
    """Forgets a note together with its turns."""
    running_ids: Callable[[Scope], tuple[str, ...]] = _ids_in_state
    """Returns the message ids of the turn that a run is in."""


@dataclass(frozen=True)
class Notebook:
    """One project's notes, as one caller sees them. `Notes` documents the methods."""

    catalog: Catalog
    clock: Clock
    project: str
    scope: Scope
    author: str | None
    default_author: Callable[[], str]
    """This is a function because it runs git, which a read should not wait for."""
    session: str | None
    retention: int | None
    rules: NoteRules = field(default_factory=NoteRules)
    refreshes_ttl: bool = True

    @classmethod
    def open(
        cls,
        catalog: Catalog,
        *,
        project: str | None = None,
        user_id: str | None = None,
        tenant_id: str | None = None,
        author: str | None = None,
        session: str | None = None,
        retention: timedelta | None = None,
        clock: Clock | None = None,
    ) -> Self:
        """Validate the arguments of `Notes`, and fill in their defaults."""
        folder, author = Path.cwd(), optional(identifier, author, "author")
        name = resolve_project(project)
        if is_from_repository(project):
            warn_if_renamed(catalog, name)
        return cls(
            catalog=catalog,
            clock=clock or catalog.clock,
            project=name,
            scope=Scope().acting_for(user_id, tenant_id),
            author=author,
            default_author=cache(lambda: default_author(folder)),
            session=optional(identifier, session, "session"),
            retention=optional(lifetime, retention, "retention"),
        )

    @property
    def user_id(self) -> str | None:
        return self.scope.user_id

    def for_caller(self, scope: Scope) -> Self:
        """Return the same project's notes for a caller. This notebook's owner is the default."""
        return replace(self, scope=scope.with_default(self.scope))

    def of_owner(self, owner: Owned) -> Self:
        """Return the notes as their owner sees them. The caller must have checked its access."""
        return replace(
            self,
            scope=self.scope.restricted().as_owner(owner),
            rules=replace(self.rules, separates_visitors=False),
        )

    @property
    def may_save(self) -> bool:
        return not self.scope.as_visitor(self.rules.separates_visitors).is_visitor

    def get_author(self) -> str:
        """Return the author of a new note. In a user's run, git would give the server's login."""
        is_users_run = self.scope.user_id is not None and self.scope.started_at is not None
        return self.author or (AGENT if is_users_run else self.default_author())

    def current_session(self) -> str:
        return self.session or self.scope.thread_id or default_session()

    # Writing

    def save(
        self, records: Iterable[object], allowed_fields: Sequence[str] = REMEMBER_FIELDS
    ) -> list[SaveResult]:
        """Validate the records, and save all of them or none."""
        return self.save_drafts(self.make_drafts(records, allowed_fields))

    def make_drafts(
        self, records: Iterable[object], allowed_fields: Sequence[str] = REMEMBER_FIELDS
    ) -> list[Note]:
        """Validate the records, and return them as notes that are not saved yet."""
        defaults = Attribution(
            project=self.project,
            user_id=self.user_id,
            tenant_id=self.scope.tenant_id,
            author=self.get_author(),
            session=self.current_session(),
        )
        drafts = map_batch(
            lambda record: parse_record(record, allowed_fields, defaults, self.clock), records
        )
        if self.scope.started_at is None:
            return drafts
        sources = self.rules.running_ids(self.scope)
        return [replace(draft, sources=draft.sources or sources) for draft in drafts]

    def save_drafts(self, drafts: Sequence[Note], guard: Guard | None = None) -> list[SaveResult]:
        if drafts and not self.may_save:
            raise AccessError(
                "this run has no user_id, so its note would be shared with everyone; "
                "pass a user_id, or give the Hive a history_key"
            )
        ttl = self.retention or self.catalog.default_ttl
        return save_notes(self.catalog, self.scope, drafts, ttl=ttl, guard=guard)

    def forget(self, id: str) -> bool:
        if (note := self.own_note(id)) is None:
            return False
        delete_note(self.catalog, note)
        self.catalog.database.scrub()
        return True

    def own_note(self, id: str) -> Note | None:
        """Return a note that the caller may delete, or None if it sees no note with that id."""
        if (item := self._find_item(id)) is None:
            return None
        note = self._to_note(item)
        if not (self.scope.allows(note, strict=True) and self.may_save):
            raise AccessError(f"the note {id} is shared; a user can forget only their own notes")
        return note

    def owned_where(self, is_wanted: Callable[[Note], bool]) -> list[Note]:
        """Return some of the caller's notes from every project. The application owns them all."""
        owned = ItemFilter([notes_namespace(self.scope)])
        if self.scope.is_unrestricted:
            owned = self._everything()
        notes = map(self._to_note, list_newest(self.catalog, owned, sys.maxsize))
        return list(filter(is_wanted, notes))

    # Reading

    def get(self, id: str) -> Note | None:
        if (item := self._find_item(id)) is None:
            return None
        self._refresh_ttl([item])
        return self._to_note(item)

    def has_all(self, notes: Sequence[Note]) -> bool:
        """Return whether none of some notes has been deleted."""
        addresses = {(notes_namespace(note, note.project), note.id) for note in notes}
        return len(self.catalog.get_many(addresses)) == len(addresses)

    def are_unchanged(self, notes: Sequence[Note]) -> bool:
        """Return whether none of some notes has been deleted, superseded or edited."""
        expected = {
            (notes_namespace(note, note.project), note.id): replace(note, score=None, found_by=None)
            for note in notes
        }
        stored = self.catalog.get_many(expected)
        return {address: self._to_note(item) for address, item in stored.items()} == expected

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
        conditions = {}
        if type:
            conditions["type"] = check_type(type)
        if author is not None:
            conditions["author"] = identifier(author, "author")
        hits = find_notes(
            self.catalog,
            replace(self._visible(all_projects=all_projects, since=since), filter=conditions),
            query,
            mode,
            limit=whole_number(limit, "limit"),
            min_score=-inf if min_score is None else min_score,
        )
        self._refresh_ttl([hit.item for hit in hits])
        return Listing(
            replace(self._to_note(hit.item), score=hit.score, found_by=hit.found_by) for hit in hits
        )

    def similar(
        self, text: str, limit: int, *, owned_only: bool = False, min_score: float = -inf
    ) -> list[Note]:
        """Return the notes that are most similar to a text, without refreshing their TTL."""
        item_filter = self._owned() if owned_only else self._visible()
        hits = find_notes(self.catalog, item_filter, text, "hybrid", limit, min_score)
        return [replace(self._to_note(hit.item), score=hit.score) for hit in hits]

    def most_important(self, limit: int) -> list[Note]:
        """Return the most important of the user's notes or, with no user, of the shared ones."""
        important = list_by_importance(self.catalog, self._owned(), limit)
        return [self._to_note(item) for item in islice(important, limit)]

    def active(self, *, type: NoteType | None = None, since: Since | None = None) -> Iterator[Note]:
        """Yield the notes that are not superseded, newest first: the user's, then the shared."""
        visible = self._visible(since=since)
        conditions = {"type": check_type(type)} if type else {}
        for prefix in visible.prefixes:
            item_filter = replace(visible, prefixes=[prefix], filter=conditions)
            notes = map(self._to_note, list_newest(self.catalog, item_filter, _LISTING_BATCH))
            yield from (note for note in notes if not note.superseded_by)

    def context(self, query: str | None, max_tokens: int) -> str:
        return format_block(self.context_lines(query, max_tokens))

    def context_lines(
        self, query: str | None, max_tokens: int, *, lean: bool = False
    ) -> list[NoteLine]:
        """Return the lines of a context. A `lean` one has few notes unrelated to the query."""
        if not isinstance(query, str | None):
            raise ArgumentError(f"the query must be text, not {query!r}")
        builder = ContextBuilder(
            self.catalog,
            self.clock,
            # With `may_lag`, a turn does not wait for a large import to be indexed.
            visible=replace(self._visible(), may_lag=True),
            private=replace(self._owned(), may_lag=True) if self.user_id else None,
            query=query or "",
            max_tokens=whole_number(max_tokens, "max_tokens", minimum=1),
        )
        lines = builder.build(lean=lean)
        self._refresh_ttl([builder.item_of(line) for line in lines])
        return lines

    def history(self, since: Since | None, limit: int) -> "NoteHistory":
        limit = min(whole_number(limit, "limit"), sys.maxsize)
        newest = list(islice(list_newest(self.catalog, self._visible(since=since), limit), limit))
        # In LangGraph, a listing refreshes the store's TTL. It does not extend a `retention`.
        if self.catalog.ttl_config:
            self._refresh_ttl(newest)
        history = NoteHistory(map(self._to_note, newest))
        history.private_left_out = self._count_private_notes()
        return history

    def stats(self) -> "Stats":
        types: Counter[str] = Counter()
        authors: Counter[str] = Counter()
        superseded = pinned = 0
        oldest = newest = None
        for note in map(self._to_note, list_newest(self.catalog, self._visible(), sys.maxsize)):
            oldest, newest = note.created_at, newest or note.created_at
            if note.superseded_by:
                superseded += 1
            else:
                pinned += note.pinned
                types[note.type] += 1
                authors[note.author or "unknown"] += 1
        return Stats(
            project=self.project,
            total=types.total(),
            superseded=superseded,
            by_type=dict(types.most_common()),
            by_author=dict(authors.most_common()),
            oldest=oldest,
            newest=newest,
            pinned=pinned,
            private_left_out=self._count_private_notes(),
        )

    def export(self, *, everything: bool) -> list[Record]:
        """Return the notes as JSON objects, oldest first.

        `everything` covers all projects and, if the caller is unrestricted, all users.
        """
        item_filter = self._visible(all_projects=everything)
        if everything and self.scope.is_unrestricted:
            item_filter = self._everything()
        newest_first = list_newest(self.catalog, item_filter, sys.maxsize)
        return [to_record(self._to_note(item)) for item in newest_first][::-1]

    # The access rule

    def _visible(self, *, all_projects: bool = False, since: Since | None = None) -> ItemFilter:
        """Select the notes that the caller can read: its user's and the shared ones."""
        project = None if all_projects else self.project
        owners = dict.fromkeys([self.scope, replace(self.scope, user_id=None)])
        prefixes = [notes_namespace(owner, project) for owner in owners]
        return ItemFilter(prefixes, since=None if since is None else self.clock.since(since))

    def _owned(self) -> ItemFilter:
        """Select the notes that the caller can change: its user's or, with no user, the shared."""
        return ItemFilter([notes_namespace(self.scope, self.project)])

    def _everything(self) -> ItemFilter:
        """Select what the application can reach: all notes, or all of the tenant that it names."""
        tenant_id = self.scope.tenant_id
        return ItemFilter([tenant_prefix(tenant_id)] if tenant_id else NOTE_ROOTS)

    def _count_private_notes(self) -> int:
        """Count all users' notes in the project. Only an unrestricted caller is told the number."""
        if not self.scope.is_unrestricted:
            return 0
        now, root = self.clock.now(), (*tenant_prefix(self.scope.tenant_id), *PRIVATE_ROOT)
        with self.catalog.database.read() as tx:
            namespaces = [
                namespace
                for namespace in queries.list_namespaces(tx, root, now)
                if (parsed := parse_namespace(namespace)) and parsed.project == self.project
            ]
            return sum(
                queries.item_set(tx, batch, now, nested=False).size
                for batch in batched(namespaces, _NAMESPACES_PER_QUERY)
            )

    def _find_item(self, id: str) -> StoredItem | None:
        """Return the visible note that has an id, in any project.

        An import can use the same id twice. Then the caller's own note in this project is chosen.
        """
        candidates = self.catalog.get(
            self._visible(all_projects=True).prefixes, identifier(id, "id")
        )
        owned = self._owned().prefixes
        return min(
            filter(is_note, candidates), key=lambda item: item.namespace not in owned, default=None
        )

    def _to_note(self, item: StoredItem) -> Note:
        return from_item(item, self.clock)

    def _refresh_ttl(self, read_items: Sequence[StoredItem]) -> None:
        if self.refreshes_ttl and (self.catalog.ttl_config or {}).get("refresh_on_read", True):
            self.catalog.refresh(read_items)


class NoteDataset(ItemDataset):
    """The selected user's private notes, or all of the selected tenant's, in every project."""

    name = "notes"

    def prefixes(self, selection: Selection) -> Sequence[Namespace]:
        if not selection.scope.allows(selection):
            return []
        if selection.user_id:
            return [notes_namespace(selection)]
        return [tenant_prefix(selection.tenant_id)] if selection.tenant_id else []

    def record_of(self, item: StoredItem) -> Record:
        """Return a note in the form that `hivemem import` reads."""
        if is_note(item):
            return to_record(from_item(item, _UTC_CLOCK))
        # Other code may write to the same namespaces.
        return {"namespace": list(item.namespace), "key": item.key, "value": item.value}


@stored_record
@dataclass(frozen=True)
class Stats(Displayed):
    """The counts of a project's notes.

    `total`, `pinned`, `by_type` and `by_author` count the notes that are not superseded.
    `private_left_out` is the number of users' private notes that the counts do not include. It is
    0 for a user and inside a run.
    """

    project: str
    total: int
    superseded: int
    by_type: dict[str, int]
    by_author: dict[str, int]
    oldest: datetime | None
    newest: datetime | None
    pinned: int = 0
    private_left_out: int = 0

    def _cells(self) -> Mapping[str, object]:
        return {
            "project": self.project,
            "notes": self.total,
            "superseded": self.superseded,
            "pinned": self.pinned or None,
            "by type": _format_counts(self.by_type),
            "by author": _format_counts(self.by_author),
            "oldest": self.oldest,
            "newest": self.newest,
            "left out": _format_private(self.private_left_out) if self.private_left_out else None,
        }


@stored_record
class NoteHistory(Listing[Note]):
    """A list of notes. In Jupyter, it also shows how many private notes it does not include."""

    private_left_out = 0

    def _repr_html_(self) -> str | None:
        table = super()._repr_html_()
        if not self.private_left_out:
            return table
        return f"{table or ''}<p>Left out: {_format_private(self.private_left_out)}.</p>"


def _format_private(count: int) -> str:
    return f"{count:,} private {'note' if count == 1 else 'notes'} of users"


def _format_counts(counts: Mapping[str, int]) -> str | None:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items()) or None
