"""`Notes`, the public class for long-term memory. It finds the caller and uses a `Notebook`."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import date, datetime, timedelta
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakSet

from langchain_hivemem.compat.runs import current_config, run_checkpointer
from langchain_hivemem.core import lifecycle, worker
from langchain_hivemem.core.arguments import identifier, lifetime, optional, whole_number
from langchain_hivemem.core.clock import Clock, Since
from langchain_hivemem.core.part import Part
from langchain_hivemem.core.scope import Scope
from langchain_hivemem.core.storage import parse_key
from langchain_hivemem.database import Location
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.notes.learning.queue import QueueDataset
from langchain_hivemem.notes.note import Note, NoteType
from langchain_hivemem.notes.notebook import Notebook, NoteDataset, NoteRules, Stats
from langchain_hivemem.notes.saving import InvalidNote
from langchain_hivemem.search.index import Mode
from langchain_hivemem.store.store import HiveStore

if TYPE_CHECKING:
    from langchain.agents.middleware import AgentMiddleware
    from langchain_core.messages import MessageLikeRepresentation
    from langchain_core.tools import BaseTool

    from langchain_hivemem.notes.learning.extraction import Llm
    from langchain_hivemem.notes.learning.learner import Learner
    from langchain_hivemem.prompt.pipeline import PromptSource

# A hive's rules apply to every `Notes` on its store, such as one that is made for each user.
_rules_by_store: WeakKeyDictionary[HiveStore, NoteRules] = WeakKeyDictionary()


class Notes(Part):
    """Typed long-term memory for a project, searched by keyword and by meaning.

    ```python
    notes = Notes(project="shop")
    notes.remember("Sessions live in Redis", type="decision", reason="They must expire")
    notes.search("where are logins kept?")
    ```

    Args:
        store: A `HiveStore` or a location. Default: the `location` setting.
        project: Default: the `project` setting, or else the current git repository.
        author: Default: "agent" in a user's run and for learned notes. Otherwise git's
            `user.name`, or else the login name.
        session: Default: the run's thread id, or else one id for the process.
        user_id: The user to act as. Default: the current run's user. A user's new notes are
            private, and a user reads their own notes and the shared ones.
        tenant_id: The organization to act in. Default: the current run's. It has its own users and
            its own shared notes.
        require_user: Refuse a run that has no user.
        retention: Delete a note that this object saves once it has been unused for this long.
        encryption_key: 32 bytes or their base64 text, for an encrypted location. Default: the
            store's, or else the setting.
        clock: Returns the time, as an aware `datetime`.
    """

    def __init__(
        self,
        store: HiveStore | Location | None = None,
        *,
        project: str | None = None,
        author: str | None = None,
        session: str | None = None,
        user_id: str | None = None,
        tenant_id: str | None = None,
        require_user: bool = False,
        retention: timedelta | None = None,
        encryption_key: bytes | str | None = None,
        clock: Callable[[], datetime] | None = None,
    ) -> None:
        # The arguments are validated first, because opening the store may create its location.
        own_clock = clock and Clock(clock)
        names = {"project": project, "author": author, "session": session}
        Scope().acting_for(user_id, tenant_id)
        for name, value in names.items():
            optional(identifier, value, name)
        optional(lifetime, retention, "retention")
        self._require_user, self._given_project = require_user, project
        self._is_in_hive = False
        self._learners: WeakSet[Learner] = WeakSet()  # The worker keeps a busy one alive.
        self._owns_store = not isinstance(store, HiveStore)
        if not isinstance(store, HiveStore):
            store = HiveStore(store, encryption_key=encryption_key, clock=clock)
        self._store, self._storage = store, store._storage
        if encryption_key is not None:
            self._storage.database.use_key(parse_key(encryption_key))
        # The queue is erased first, so that a note that is learned meanwhile is erased too.
        self._datasets = [QueueDataset(self._storage), NoteDataset(self._storage)]
        self._notebook = Notebook.open(
            self._store._catalog,
            project=project,
            user_id=user_id,
            tenant_id=tenant_id,
            author=author,
            session=session,
            retention=retention,
            clock=own_clock,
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
        """Save a note and return it. If the same note already exists, return that one.

        >>> notes.remember("Deploy hangs", type="error", solution="Raise the pool size")

        A decision takes `reason` and `alternatives` (each "option: why not"). An error takes
        `solution` and `prevention`. A learning, a pattern or a fact takes `category`.

        `supersedes` is the id of an older note, which `search` and `context` then leave out. A
        `pinned` note comes first in every `context`.
        """
        record = {
            "text": text,
            "type": type,
            "reason": reason,
            "alternatives": alternatives,
            "solution": solution,
            "prevention": prevention,
            "category": category,
            "supersedes": supersedes,
            "pinned": pinned,
            "created_at": created_at,
        }
        [result] = self._current().save([record])
        return result.note

    def remember_many(self, records: Iterable[Mapping[str, Any]]) -> int:
        """Save several notes, all or none, and return how many of them are new.

        >>> notes.remember_many([{"text": "Likes tea", "type": "fact"}, {"text": "Use Redis"}])

        Each record is a dict of `remember`'s arguments.
        """
        try:
            return sum(result.is_new for result in self._current().save(records))
        except InvalidNote as error:
            raise ArgumentError(f"records[{error.position}]: {error}. Nothing was saved.") from None

    def learn(self, messages: "Iterable[MessageLikeRepresentation]", *, llm: "Llm") -> list[Note]:
        """Extract notes from a conversation with one call to a chat model. Return the new ones.

        >>> notes.learn([("human", "I moved to Berlin")], llm=model)

        The model is shown the related notes that already exist, and it can supersede them.
        """
        from langchain_hivemem.notes.learning.extraction import learn_from_messages

        return learn_from_messages(self._current(), messages, llm)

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

        >>> notes.search("caching", type="decision", since="30d")

        `mode` is "hybrid", "keyword" or "semantic". `since` is a timedelta, a date, a datetime or
        text such as "30d". Notes that score less than `min_score` are left out.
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

        >>> notes.context("When does my parcel arrive?", max_tokens=500)

        Pinned notes come first, in up to half of the tokens. Next are the notes that are relevant
        to `query`, then facts, decisions and solved errors, and then the rest. A user's own notes
        get half of the tokens that the pinned notes leave.
        """
        return self._current().context(query, max_tokens)

    def history(self, *, since: Since | None = None, limit: int = 50) -> list[Note]:
        """Return the project's notes, including superseded ones, newest first."""
        return self._current().history(since, limit)

    def stats(self) -> Stats:
        """Count the project's notes: `total`, `superseded`, `pinned`, `by_type` and `by_author`."""
        return self._current().stats()

    def get(self, id: str) -> Note | None:
        """Return the note with this id, in any project, or None."""
        return self._current().get(id)

    def forget(self, id: str) -> bool:
        """Delete a note permanently, and return whether it existed.

        On a hive's store, the turns that it came from are forgotten too.
        """
        notebook = self._current()
        return bool((notebook.rules.forget or Notebook.forget)(notebook, id))

    def delete_user(self, user_id: str, *, tenant_id: str | None = None) -> int:
        """Erase a user's notes and their vectors, in all projects. Return how many there were."""
        user = lifecycle.of_user(user_id, tenant_id or self._notebook.scope.tenant_id)
        return lifecycle.erase(self._datasets, user)["notes"]

    def tools(self) -> "list[BaseTool]":
        """Return the tools `remember_note` and `search_notes`, for a model to call."""
        from langchain_hivemem.notes.tools import note_tools

        return note_tools(
            lambda: self._for_model(Scope.current()), lambda: _is_temporary(Scope.current())
        )

    def middleware(
        self, *, max_tokens: int = 1000, llm: "Llm | None" = None
    ) -> "AgentMiddleware[Any, Any, Any]":
        """Return middleware that adds the tools, and puts `context` in the system message.

        >>> agent = create_agent(model, middleware=[notes.middleware()])

        With `llm`, a chat model or its name, it also learns from each run in the background.
        """
        from langchain_hivemem.prompt.middleware import middleware_for
        from langchain_hivemem.prompt.pipeline import Memory

        source = self._prompt_source(whole_number(max_tokens, "max_tokens", minimum=1), llm)
        return middleware_for(Memory([source]), "NotesMiddleware")

    def close(self) -> None:
        """Wait up to 30 seconds for learning, and close the store unless it was passed in."""
        self._wait_for_learning()
        if self._owns_store:
            self._store.close()

    def _join_hive(self, project: str, rules: NoteRules, *, require_user: bool) -> None:
        """Follow a hive's rules. A stricter setting of these notes stays."""
        if self._notebook.rules.separates_visitors:
            rules = replace(rules, separates_visitors=True)
        self._given_project, self._is_in_hive = project, True
        self._require_user |= require_user
        self._notebook = replace(self._notebook, project=project, rules=rules)
        _rules_by_store[self._store] = rules

    def _notebook_for(self, scope: Scope) -> Notebook:
        notebook = self._notebook.for_caller(scope)
        rules = None if self._is_in_hive else _rules_by_store.get(self._store)
        return replace(notebook, rules=rules) if rules else notebook

    def _wait_for_learning(self) -> None:
        deadline = time.monotonic() + worker.FINISH_SECONDS
        for learner in list(self._learners):
            learner.wait(deadline)

    def _prompt_source(
        self,
        max_tokens: int,
        llm: "Llm | None",
        *,
        is_temporary: Callable[[Scope], bool] | None = None,
        in_hive: bool = False,
    ) -> "PromptSource":
        from langchain_hivemem.notes.learning.learner import Learner
        from langchain_hivemem.notes.source import NotesSource

        learner = (
            None if llm is None else Learner(self._notebook, llm, shares_facts=self._is_in_hive)
        )
        if learner:
            self._learners.add(learner)
        return NotesSource(
            self._storage,
            notebook_for=self._for_model,
            max_tokens=max_tokens,
            learner=learner,
            is_temporary=is_temporary or _is_temporary,
            in_hive=in_hive,
        )

    def _current(self) -> Notebook:
        """Return the notes for a call that the application's code makes, in a run or outside."""
        scope = Scope.current().with_default(self._notebook.scope, "this Notes object")
        notebook = self._notebook_for(scope)
        is_in_runnable = scope.started_at is not None  # Also in a chain that names no thread.
        notebook.scope.require_user(self._require_user and is_in_runnable)
        return notebook

    def _for_model(self, scope: Scope) -> Notebook:
        """Return the notes for a prompt or for a tool call."""
        return self._notebook_for(scope.restricted().require_user(self._require_user))


def _is_temporary(scope: Scope) -> bool:
    """Return whether a run is temporary. A `HiveSaver` also checks how its thread began."""
    ask_saver = getattr(run_checkpointer(current_config()), "_is_temporary", None)
    return bool(ask_saver(scope)) if ask_saver else scope.temporary
