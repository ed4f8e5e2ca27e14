"""`Notes`: what an agent or a team has decided, got wrong and learned."""

import copy
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import date, datetime
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, get_args

from langchain_core.runnables.config import var_child_runnable_config

from langchain_hivemem import settings
from langchain_hivemem.arguments import identifier, optional, whole_number
from langchain_hivemem.clock import Clock, Since
from langchain_hivemem.database import Closeable, Location
from langchain_hivemem.display import Listing
from langchain_hivemem.errors import AccessError, ArgumentError
from langchain_hivemem.notes import attribution, drafts, erasure, finding, namespaces, recall, stats
from langchain_hivemem.notes.catalog import Mode, Selection
from langchain_hivemem.notes.entries import Stored
from langchain_hivemem.notes.note import Note, NoteType, checked_type, from_item, is_note
from langchain_hivemem.notes.saving import Refusal, Saved, each, save
from langchain_hivemem.notes.store import HiveStore
from langchain_hivemem.users import user_of

if TYPE_CHECKING:
    from langchain.agents.middleware import AgentMiddleware
    from langchain_core.tools import BaseTool


class Notes(Closeable):
    """Typed long-term memory for a project, searched by words and by meaning.

        notes = Notes(project="shop")
        notes.remember("Sessions live in Redis", type="decision", reason="They must expire")
        notes.search("where are logins kept?")

    `store` is a `HiveStore` or a location. `project` and `author` default to git's view of the
    working directory, and `session` to the run's thread id. With a `user_id`, here or in a run's
    config, new notes are private to that user. `require_user` refuses a run that has none.
    """

    def __init__(
        self,
        store: HiveStore | Location | None = None,
        *,
        project: str | None = None,
        author: str | None = None,
        session: str | None = None,
        user_id: str | None = None,
        require_user: bool = False,
        clock: Callable[[], datetime] | None = None,
    ) -> None:
        self._folder = Path.cwd()
        if project is None:
            project = settings.get("project") or attribution.project(self._folder)
        self._project = identifier(project, "project")
        self._given_author = optional(identifier, author, "author")
        self._session = optional(identifier, session, "session")
        self._user_id = optional(identifier, user_id, "user_id")
        self._require_user = require_user
        self._owns_store = not isinstance(store, HiveStore)
        self._store = store if isinstance(store, HiveStore) else HiveStore(store, clock=clock)
        self._catalog = self._store._catalog
        self._clock = self._catalog.clock if clock is None else Clock(clock)

    @property
    def store(self) -> HiveStore:
        """The store that holds the notes, to pass to a graph as `store=`."""
        return self._store

    def remember(
        self,
        text: str,
        *,
        type: NoteType = "learning",
        reason: str | None = None,
        alternatives: Sequence[str] = (),
        solution: str | None = None,
        prevention: str | None = None,
        category: str | None = None,
        supersedes: str | None = None,
        created_at: datetime | date | str | None = None,
    ) -> Note:
        """Save a note and return it. If the same note is there already, return that one.

            notes.remember("Deploy hangs", type="error", solution="Raise the pool size")

        A decision takes `reason` and `alternatives` (each "option: why not"), an error `solution`
        and `prevention`, and a learning or a pattern `category`. `supersedes` is the id of an
        older note, which then leaves `search` and `context`.
        """
        record = drafts.arguments(
            text, type, reason, alternatives, solution, prevention, category, supersedes, created_at
        )
        return self._save([record])[0].note

    def remember_many(self, records: Iterable[Mapping[str, Any]]) -> int:
        """Save dicts of `remember`'s arguments, all or none. Return how many notes are new."""
        try:
            return sum(saved.is_new for saved in self._save(records))
        except Refusal as error:
            raise ArgumentError(f"records[{error.position}]: {error}. Nothing was saved.") from None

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
        """Return the most relevant and the most recent matches, the most relevant first.

            notes.search("caching", type="decision", since="30d")

        `mode` is "hybrid", "keyword" or "semantic". `since` is a timedelta, a date, a time, or
        text such as "30d".
        """
        if not isinstance(query, str) or not query.strip():
            raise ArgumentError(f"the query is {query!r}; say what to look for")
        if mode not in get_args(Mode):
            raise ArgumentError(f"mode is {mode!r}; use one of {', '.join(get_args(Mode))}")
        if mode == "semantic" and self._catalog.embeddings is None:
            raise ArgumentError(
                "semantic search needs embeddings, which index=False or the setting "
                "embedding.provider has turned off; search by keyword, or turn them on"
            )
        wanted = {
            "type": type and checked_type(type),
            "author": optional(identifier, author, "author"),
        }
        selection = self._selection(all_projects, since)
        selection = replace(selection, filter={name: one for name, one in wanted.items() if one})
        hits = finding.search(self._catalog, selection, query, mode, whole_number(limit, "limit"))
        notes = self._as_notes([item for item, _, _ in hits])
        return Listing(
            replace(note, score=score, found_by=found_by)
            for note, (_, score, found_by) in zip(notes, hits, strict=True)
        )

    def context(self, query: str | None = None, *, max_tokens: int = 1000) -> str:
        """Return the most useful notes as text for a prompt, or "" if there are none.

        Those relevant to `query` come first, then decisions and solved errors, then the rest.
        """
        if not isinstance(query, str | None):
            raise ArgumentError(f"the query must be text, not {query!r}")
        most = whole_number(max_tokens, "max_tokens", minimum=1) // recall.MIN_LINE_TOKENS + 1
        useful = finding.by_usefulness(self._catalog, self._selection(), query or "", most)
        return recall.block((from_item(item, self._clock) for item in useful), max_tokens)

    def history(self, *, since: Since | None = None, limit: int = 50) -> list[Note]:
        """Return the project's notes, superseded ones too, newest first."""
        limit = min(whole_number(limit, "limit"), sys.maxsize)
        newest = finding.newest(self._catalog, self._selection(since=since), limit)
        return Listing(self._as_notes(list(islice(newest, limit))))

    def stats(self) -> stats.Stats:
        """Count the project's notes: `total`, `superseded`, `by_type` and `by_author`."""
        everything = finding.newest(self._catalog, self._selection(), sys.maxsize)
        return stats.count(self._project, (from_item(item, self._clock) for item in everything))

    def get(self, id: str) -> Note | None:
        """Return the note with this id, in any project, or None."""
        return next(iter(self._as_notes(self._find(id)[:1])), None)

    def forget(self, id: str) -> bool:
        """Delete a note for good. Return whether there was one."""
        if not (found := self._find(id)):
            return False
        if from_item(found[0], self._clock).user_id != self._user():
            raise AccessError(f"the note {id} is shared; a user can forget only their own notes")
        self._store.delete(found[0].namespace, found[0].key)
        self._catalog.database.scrub()
        return True

    def delete_user(self, user_id: str) -> int:
        """Erase a user's notes and their vectors, in all projects. Return how many there were."""
        return erasure.erase(self._catalog, identifier(user_id, "user_id"))

    def tools(self) -> "list[BaseTool]":
        """Return the tools `remember_note` and `search_notes`, for a model to call."""
        from langchain_hivemem.notes.tools import note_tools

        return note_tools(self._for_run)

    def middleware(self, *, max_tokens: int = 1000) -> "AgentMiddleware[Any, Any, Any]":
        """Return middleware that adds the tools, and `context` to the system message."""
        from langchain_hivemem.notes.middleware import NotesMiddleware

        return NotesMiddleware(self._for_run, whole_number(max_tokens, "max_tokens", minimum=1))

    def close(self) -> None:
        """Close the store, unless it was passed in."""
        if self._owns_store:
            self._store.close()

    def _for_run(self) -> Self:
        """Return these notes as a model may see them: the run's user wins over the object's."""
        view = copy.copy(self)
        view._user_id = user_of(_run(), required=self._require_user) or self._user_id
        return view

    def _user(self) -> str | None:
        # A node or a tool that calls these methods in a user's run must not publish their words.
        run = _run()
        return self._user_id or user_of(run, required=self._require_user and run is not None)

    @cached_property
    def _author(self) -> str:
        return self._given_author or attribution.author(self._folder)

    def _thread_id(self) -> str:
        thread_id = ((_run() or {}).get("configurable") or {}).get("thread_id")
        return "" if thread_id is None else str(thread_id)

    def _save(
        self, records: Iterable[object], allowed: Sequence[str] = drafts.ARGUMENTS
    ) -> list[Saved]:
        session = self._session or self._thread_id() or attribution.session()
        origin = drafts.Origin(self._project, self._user(), self._author, session)
        checked = each(lambda record: drafts.draft(record, allowed, origin, self._clock), records)
        return save(self._catalog, checked, self._store._default_ttl)

    def _selection(self, all_projects: bool = False, since: Since | None = None) -> Selection:
        project = None if all_projects else self._project
        prefixes = [namespaces.of_notes(user_id, project) for user_id in {self._user(), None}]
        return Selection(prefixes, since=None if since is None else self._clock.since(since))

    def _find(self, id: str) -> list[Stored]:
        """Return the visible notes with an id, which an import can repeat: the nearest first."""
        prefixes = self._selection(all_projects=True).prefixes
        found = filter(is_note, self._catalog.get(prefixes, identifier(id, "id"), nested=True))
        home = namespaces.of_notes(self._user(), self._project)
        return sorted(found, key=lambda item: item.namespace != home)

    def _as_notes(self, read: Sequence[Stored]) -> list[Note]:
        if (self._store.ttl_config or {}).get("refresh_on_read", True):
            self._catalog.refresh(read)
        return [from_item(item, self._clock) for item in read]


def _run() -> Mapping[str, Any] | None:
    """Return the config of the run that this code is called in, if any."""
    return var_child_runnable_config.get()
