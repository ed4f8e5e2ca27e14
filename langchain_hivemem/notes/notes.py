"""`Notes`: what an agent or a team has decided, got wrong and learned."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date, datetime, timedelta
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from langchain_hivemem import settings
from langchain_hivemem.compat.runs import current_config, run_start
from langchain_hivemem.core.arguments import identifier, lifetime, optional, whole_number
from langchain_hivemem.core.clock import Clock, Since
from langchain_hivemem.core.scope import user_of
from langchain_hivemem.database import Closeable, Location, erasures
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.notes import attribution, note, user_data
from langchain_hivemem.notes.note import Note, NoteType
from langchain_hivemem.notes.notebook import Notebook
from langchain_hivemem.notes.saving import NoteRefused
from langchain_hivemem.notes.stats import Stats
from langchain_hivemem.search.erasure import erase_vectors
from langchain_hivemem.search.ranking import Mode
from langchain_hivemem.store.store import HiveStore, catalog_of

if TYPE_CHECKING:
    from langchain.agents.middleware import AgentMiddleware
    from langchain_core.messages import MessageLikeRepresentation
    from langchain_core.tools import BaseTool

    from langchain_hivemem.notes.learning.extraction import Llm
    from langchain_hivemem.notes.learning.learner import Learner
    from langchain_hivemem.notes.middleware import HiveRules


class Notes(Closeable):
    """Typed long-term memory for a project, searched by words and by meaning.

        notes = Notes(project="shop")
        notes.remember("Sessions live in Redis", type="decision", reason="They must expire")
        notes.search("where are logins kept?")

    `store` is a `HiveStore` or a location. `project` and `author` default to git's view of the
    working directory, and `session` to the run's thread id. With a `user_id`, here or in a run's
    config or context, new notes are private to that user. `require_user` refuses a run that has
    none. With `retention`, a note saved here is deleted once it has not been recalled for so long.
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
        retention: timedelta | None = None,
        clock: Callable[[], datetime] | None = None,
    ) -> None:
        folder = Path.cwd()
        if project is None:
            project = settings.get("project") or attribution.project(folder)
        project, author = identifier(project, "project"), optional(identifier, author, "author")
        session = optional(identifier, session, "session")
        user_id = optional(identifier, user_id, "user_id")
        kept_for = optional(lifetime, retention, "retention")
        self._require_user = require_user
        self._learners: WeakSet[Learner] = WeakSet()  # One at work is held by its thread.
        self._owns_store = not isinstance(store, HiveStore)
        self._store = store if isinstance(store, HiveStore) else HiveStore(store, clock=clock)
        self._notebook = Notebook(
            store=self._store,
            clock=catalog_of(self._store).clock if clock is None else Clock(clock),
            project=project,
            user_id=user_id,
            author=cache(lambda: author or attribution.author(folder)),
            session=session,
            retention=kept_for,
        )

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
        pinned: bool = False,
        created_at: datetime | date | str | None = None,
    ) -> Note:
        """Save a note and return it. If the same note is there already, return that one.

            notes.remember("Deploy hangs", type="error", solution="Raise the pool size")

        A decision takes `reason` and `alternatives` (each "option: why not"), an error `solution`
        and `prevention`, and a learning, a pattern or a fact `category`. `supersedes` is the id
        of an older note, which then leaves `search` and `context`. A `pinned` note comes first in
        every `context`.
        """
        content = text, type, reason, alternatives, solution, prevention, category
        record = note.arguments(*content, supersedes, pinned, created_at)
        return self._current().save([record])[0].note

    def remember_many(self, records: Iterable[Mapping[str, Any]]) -> int:
        """Save dicts of `remember`'s arguments, all or none. Return how many notes are new."""
        try:
            return sum(saved.is_new for saved in self._current().save(records))
        except NoteRefused as error:
            raise ArgumentError(f"records[{error.position}]: {error}. Nothing was saved.") from None

    def learn(self, messages: "Iterable[MessageLikeRepresentation]", *, llm: "Llm") -> list[Note]:
        """Make notes from a conversation, in one call to a chat model. Return the new ones.

            notes.learn([("human", "I moved to Berlin")], llm="openai:gpt-4o-mini")

        The model sees the nearest notes, and can supersede them.
        """
        from langchain_hivemem.notes.learning import extraction

        return extraction.learn_now(self._current(), messages, llm)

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
        """Return the most relevant and the most recent matches, the most relevant first.

            notes.search("caching", type="decision", since="30d")

        `mode` is "hybrid", "keyword" or "semantic". `since` is a timedelta, a date, a time, or
        text such as "30d". With `min_score`, notes that score less are left out.
        """
        return self._current().search(
            query,
            mode=mode,
            type=type,
            author=author,
            since=since,
            all_projects=all_projects,
            limit=limit,
            min_score=min_score,
        )

    def context(self, query: str | None = None, *, max_tokens: int = 1000) -> str:
        """Return the most useful notes as text for a prompt, or "" if there are none.

        Pinned notes come first, in up to half of it. Next are those relevant to `query`, then
        facts, decisions and solved errors, then the rest. A user's own get half of that room.
        """
        return self._current().context(query, max_tokens)

    def history(self, *, since: Since | None = None, limit: int = 50) -> list[Note]:
        """Return the project's notes, superseded ones too, newest first."""
        return self._current().history(since, limit)

    def stats(self) -> Stats:
        """Count the project's notes: `total`, `superseded`, `pinned`, `by_type` and `by_author`."""
        return self._current().stats()

    def get(self, id: str) -> Note | None:
        """Return the note with this id, in any project, or None."""
        return self._current().get(id)

    def forget(self, id: str) -> bool:
        """Delete a note for good. Return whether there was one."""
        return self._current().forget(id)

    def delete_user(self, user_id: str) -> int:
        """Erase a user's notes and their vectors, in all projects. Return how many there were."""
        user_id, catalog = identifier(user_id, "user_id"), self._notebook.catalog
        database = catalog.database
        delete = partial(user_data.delete, database, user_id)
        try:
            return erasures.erase(database, user_id, [delete])[0]
        finally:  # Vectors go even if the rewrite of the file is still owed.
            erase_vectors(database, catalog.chroma)

    def tools(self) -> "list[BaseTool]":
        """Return the tools `remember_note` and `search_notes`, for a model to call."""
        from langchain_hivemem.notes.tools import note_tools

        return note_tools(self._for_run)

    def middleware(
        self, *, max_tokens: int = 1000, llm: "Llm | None" = None
    ) -> "AgentMiddleware[Any, Any, Any]":
        """Return middleware that adds the tools, and `context` to the system message.

        With `llm`, a chat model or its name, it also learns from each run, in the background.
        """
        return self._middleware(max_tokens, llm, None)

    def close(self) -> None:
        """Wait for learning, and close the store unless it was passed in."""
        self._wait()
        if self._owns_store:
            self._store.close()

    def _project(self) -> str:
        return self._notebook.project

    def _wait(self) -> None:
        for learner in list(self._learners):
            learner.wait()

    def _middleware(
        self, max_tokens: int, llm: "Llm | None", rules: "HiveRules | None"
    ) -> "AgentMiddleware[Any, Any, Any]":
        from langchain_hivemem.notes.learning.learner import Learner
        from langchain_hivemem.notes.middleware import LearningNotesMiddleware, NotesMiddleware

        max_tokens = whole_number(max_tokens, "max_tokens", minimum=1)
        if llm is None:
            return NotesMiddleware(self._for_run, max_tokens, rules)
        self._learners.add(learner := Learner(self._notebook, llm))
        return LearningNotesMiddleware(self._for_run, max_tokens, rules, learner)

    def _current(self) -> Notebook:
        """Return the notebook for a developer's call: the object's user wins over the run's."""
        # A node or a tool that calls these methods in a user's run must not publish their words.
        run = current_config()
        run_start(run)  # An erasure from now on is one during the run.
        required = self._require_user and run is not None
        return self._notebook.as_user(self._notebook.user_id or user_of(run, required=required))

    def _for_run(self) -> Notebook:
        """Return the notebook for a call by a model: the run's user wins over the object's."""
        run_start(run := current_config())
        user_id = user_of(run, required=self._require_user)
        return self._notebook.as_user(user_id or self._notebook.user_id)


def notebook_of(notes: Notes) -> Notebook:
    """Return what `notes` reads and writes, for the rest of the package."""
    return notes._current()


def project_of(notes: Notes) -> str:
    return notes._project()


def wait_for_learning(notes: Notes) -> None:
    """Return once each finished run has been learned from, or has failed to be."""
    notes._wait()


def hive_middleware(
    notes: Notes, *, max_tokens: int, llm: "Llm | None", rules: "HiveRules"
) -> "AgentMiddleware[Any, Any, Any]":
    """Return the middleware as a `Hive` uses it, which needs a window's middleware after it."""
    return notes._middleware(max_tokens, llm, rules)
