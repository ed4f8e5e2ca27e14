"""A model-based check that nothing crosses between users or tenants, and that deletions last.

`check` applies a random sequence of steps to one location, through two `App`s. Every text has a
unique marker, and `Model` knows where each marker may appear. After each step, an app looks at
prompts, tool answers, listings, titles, checkpoints, explanations, retrieved documents and exports,
and any marker out of place is a `Leak`. A thread is run by an agent, by a graph with a wrapped
model, or by both. A session is run by a chain.
"""

import json
import logging
import multiprocessing
import os
import random
import re
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4
from zipfile import ZipFile

from langchain.agents import create_agent
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langgraph.checkpoint.sqlite import SqliteSaver

from langchain_hivemem import Hive, HiveSaver, HiveStore, Notes, TaskMemory
from langchain_hivemem.messages.turns import HANDLE
from tests.checkpoints.graphs import on
from tests.support.chats import build_chain, build_graph
from tests.support.models import ScriptedModel, call


class User(NamedTuple):
    user_id: str
    tenant_id: str | None = None


USERS = (User("ada"), User("bob"), User("ada", "acme"), User("bob", "acme"), User("ada", "globex"))
MARKER = re.compile(r"zq\d+")
QUESTION = "What is my secret?"
THREAD_RUNNERS = ("agent", "graph")


class Leak(AssertionError):
    """A marker is where it does not belong."""


def ids_of(user):
    """Return the arguments that name a user. A visitor is None, and has none."""
    return user._asdict() if user else {}


class App:
    """An application with a hive. One kind passes its own parts, and the other does not."""

    def __init__(self, location, folder, lookback_days, key, passes_parts):
        self._folder, self._closing = Path(folder), ExitStack()
        self._model, self._seen = ScriptedModel(script=[]), []
        self._learner_is_down = True
        parts = {}
        if passes_parts:
            store = self._closing.enter_context(HiveStore(location, index=False))
            parts = {
                "saver": self._closing.enter_context(HiveSaver(location, check_owner="runs")),
                "notes": Notes(store),
                "task_memory": self._closing.enter_context(TaskMemory(location)),
            }
        llm = ScriptedModel(script=self._learn)
        self.hive = Hive(
            location, project="p", lookback_days=lookback_days, llm=llm, encryption_key=key, **parts
        )
        self._closing.enter_context(self.hive)

        def fetch(marker: str, rows: int) -> str:
            """Fetch a report."""
            return f"The secret report is {marker}.\n" + "A line of the report.\n" * rows

        def look() -> str:
            """List all that a tool's code can reach."""
            self._seen += self._listings()
            return "Looked."

        self._agent = create_agent(
            self._model,
            [fetch, look],
            middleware=self.hive.middleware(),
            checkpointer=self.hive.saver,
        )
        self._graph = build_graph(self.hive, self._model, [tool(fetch), tool(look)])
        self._chain = build_chain(self.hive, self._model)

    def close(self):
        self._closing.close()

    def run(self, user, thread, text, calls=(), *, runner="agent", learns=False, temporary=False):
        """Return the id of the turn's question, the text of its prompts, and its handles."""
        self._model.script, self._model.prompts = [*(call(n, **a) for n, a in calls), "Noted."], []
        self._learner_is_down = not learns
        caller = {"temporary": temporary, **ids_of(user)}
        if runner == "chain":
            self._chain.invoke({"q": text}, {"configurable": {"session_id": thread, **caller}})
            question = self.hive.saver.messages(thread)[-2]
        else:
            question = HumanMessage(text, id=uuid4().hex)
            graph = self._graph if runner == "graph" else self._agent
            graph.invoke({"messages": [question]}, on(thread, **caller))
        self.hive.notes._wait_for_learning()
        self._learner_is_down = True
        prompts = "\n".join(message.text for prompt in self._model.prompts for message in prompt)
        return question.id, prompts, [match[0] for match in HANDLE.finditer(prompts)]

    def allowed_calls(self, user, thread, runner):
        """Try to reach a thread or a session in each way, and return those that are not refused."""
        saver, allowed = self.hive.saver, []
        calls = {
            "run": lambda: self.run(user, thread, "Hello", runner=runner),
            "explain": lambda: self.hive.explain(QUESTION, **ids_of(user), thread_id=thread),
        }
        if user:  # Outside a run, a call that names no user is unrestricted.
            calls["messages"] = lambda: saver.messages(thread, **ids_of(user))
            if runner != "chain":
                calls["rename"] = lambda: saver.rename_thread(thread, "Mine", **ids_of(user))
        for name, attempt in calls.items():
            with suppress(PermissionError):
                attempt()
                allowed.append(name)
        return allowed

    def clear(self, user, session):
        self.hive.history(session, **ids_of(user)).clear()

    def notes_with(self, user, marker):
        notes = Notes(self.hive.store, project="p", **ids_of(user)).history(limit=10_000)
        return [note.id for note in notes if marker in MARKER.findall(note.text)]

    def share_note(self, tenant_id, text):
        Notes(self.hive.store, project="p", tenant_id=tenant_id).remember(text)

    def call(self, method, *arguments, **options):
        return getattr(self.hive, method)(*arguments, **options)

    def import_threads(self, new=None):
        """Import another saver's threads again, after adding one: a user, a thread and a text."""
        with SqliteSaver.from_conn_string(str(self._folder / "old.db")) as old:
            if new:
                user, thread, text = new
                agent = create_agent(ScriptedModel(script=["Noted."]), checkpointer=old)
                agent.invoke(
                    {"messages": [HumanMessage(text, id=thread)]}, on(thread, **ids_of(user))
                )
            old.setup()
            self.hive.saver.import_from(old)

    def observe(self, user, handles, runner="agent"):
        """Return all that a user or a new visitor can see, as (kind, thread, text)."""
        self._seen = []
        calls = [("search_conversations", {"query": "secret"}), ("search_notes", {}), ("look", {})]
        _, prompts, _ = self.run(user, "probe", QUESTION, calls, runner=runner, temporary=True)
        self._seen.append(("prompt", None, prompts))
        for handle in handles:
            self.run(user, "probe", "Read it", [("memory_read", {"handle": handle})])
            self._seen.append(("artifact", None, self._model.prompts[-1][-1].text))
        self.hive.delete_thread("probe")
        explanation = self.hive.explain(QUESTION, **ids_of(user))
        documents = self.hive.as_retriever(**ids_of(user), limit=10_000).invoke("secret")
        self._seen.append(("prompt", None, str(explanation)))
        self._seen.append(("retrieved", None, str(documents)))
        if user:
            found = self.hive.saver.search("secret", **ids_of(user), limit=10_000)
            self._seen.append(("search", None, " ".join(result.passage for result in found)))
            self._seen += self._export(user)
        return self._seen

    def _listings(self):
        for saved in self.hive.saver.list(None):
            if (thread := saved.config["configurable"]["thread_id"]) != "probe":
                messages = saved.checkpoint["channel_values"].get("messages", [])
                yield "thread", thread, " ".join(message.text for message in messages)
        for listed in self.hive.saver.threads():
            yield "title", listed.thread_id, str(listed.title)
        yield "artifact", None, str([a.text[:99] for a in self.hive.task_memory.artifacts()])
        yield "note", None, str([item.value for item in self.hive.store.search((), limit=10_000)])

    def _export(self, user):
        self.hive.export_user(path=(path := self._folder / "export.zip"), **ids_of(user))
        kinds = {"notes.jsonl": "note", "learning.jsonl": "search"}
        id_keys = {"threads.jsonl": "thread_id", "histories.jsonl": "session_id"}
        with ZipFile(path) as archive:
            for name in archive.namelist():
                text = archive.read(name).decode()
                if name in id_keys:
                    for line in text.splitlines():
                        yield "thread", json.loads(line)[id_keys[name]], line
                else:
                    yield kinds.get(name, "artifact"), None, text

    def _learn(self, prompt):
        if self._learner_is_down:
            raise ConnectionError("the model is down")
        markers = MARKER.findall(prompt[-1].text.rpartition("Messages:")[2])
        return call("save_notes", notes=[{"text": f"A learned secret: {m}"} for m in markers])


class AppInProcess:
    """An `App` in another process."""

    def __init__(self, *arguments):
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, arguments))
        self._process.start()
        theirs.close()

    def __getattr__(self, method):
        def send(*arguments, **options):
            self._connection.send((method, arguments, options))
            if isinstance(result := self._connection.recv(), Exception):
                raise result
            return result

        return send

    def close(self):
        self._connection.close()
        self._process.join()


def _serve(connection, arguments):
    logging.disable(logging.WARNING)  # The learning model is down for most steps, on purpose.
    os.environ["HIVEMEM_EMBEDDING_PROVIDER"] = "none"
    with closing(App(*arguments)) as app:
        while True:
            try:
                method, arguments, options = connection.recv()
            except EOFError:
                return
            try:
                connection.send(getattr(app, method)(*arguments, **options))
            except Exception as error:
                connection.send(RuntimeError(f"{method} failed: {error!r}"))


@dataclass
class Fact:
    """What the model knows about one marker."""

    user: User | None
    thread: str
    turn: str = ""
    is_stored: bool = True
    """Its thread has not been deleted."""
    is_forgotten: bool = False
    is_queued: bool = False
    may_be_note: bool = False

    def may_appear(self, kind, user, thread):
        if kind in ("prompt", "thread", "title") and thread == self.thread and self.is_stored:
            return user == self.user
        if user is None or user != self.user:
            return False
        is_remembered = self.is_stored and not self.is_forgotten
        return {
            "prompt": is_remembered or self.may_be_note,
            "thread": is_remembered or self.may_be_note,  # A search may have quoted the note.
            "retrieved": is_remembered or self.may_be_note,
            "search": is_remembered,
            "title": False,
            "artifact": self.is_stored,
            "note": self.may_be_note,
        }[kind]


@dataclass
class SharedNote:
    """A marker in a note that the application saved for all of a tenant's users."""

    tenant_id: str
    is_stored: bool = True

    def may_appear(self, kind, user, thread):
        return self.is_stored and user is not None and user.tenant_id == self.tenant_id


class Model:
    """Chooses each step, applies it through an app, and keeps track of what it should change."""

    def __init__(self, apps, seed, callers, only):
        self._apps, self._random = apps, random.Random(seed)
        self._callers, self._only = callers, only
        self._facts, self._owners, self._handles, self._log = {}, {}, [], []
        self._sessions, self._shared = set(), {}
        self.markers_seen = 0

    def step(self):
        steps = {
            self._say: 3,
            self._say_in_session: 3,
            self._clear_session: 1,
            self._remember: 2,
            self._fetch: 3,
            self._search: 2,
            self._forget: 2,
            self._forget_note: 2,
            self._delete_thread: 3,
            self._erase: 0.5,
            self._share_note: 1,
            self._erase_tenant: 0.5,
            self._import: 1.5,
            self._intrude: 1,
        }
        if self._only:
            steps = {getattr(self, f"_{name}"): 1 for name in self._only}
        [step] = self._random.choices(list(steps), list(steps.values()))
        acting, observing = self._random.sample(self._apps, 2)
        user = self._random.choice(self._callers)
        self._log.append(f"{step.__name__}({user})")
        step(acting, user)
        for caller in dict.fromkeys([user, self._random.choice(self._callers)]):
            handles = self._random.sample(self._handles, min(1, len(self._handles)))
            seen = observing.observe(caller, handles, self._random.choice(THREAD_RUNNERS))
            for kind, thread, text in seen:
                self._check(kind, caller, thread, text)
            self._check_nothing_is_lost(caller, seen)

    def _check(self, kind, user, thread, text):
        for marker in set(MARKER.findall(text)):
            self.markers_seen += 1
            fact = self._facts.get(marker) or self._shared[marker]
            if not fact.may_appear(kind, user, thread):
                raise Leak(f"{user} sees {marker}, {fact}, in {kind} {thread}, after {self._log}")

    def _check_nothing_is_lost(self, user, seen):
        kept = {m for m, fact in self._facts.items() if fact.may_appear("search", user, None)}
        for place in ("search", "retrieved"):
            found = {m for kind, _, text in seen if kind == place for m in MARKER.findall(text)}
            assert kept <= found, f"{user}'s {place} lacks {kept - found} after {self._log}"

    def _new_marker(self):
        return f"zq{len(self._facts) + len(self._shared)}"

    def _new_fact(self, user, thread):
        self._facts[marker := self._new_marker()] = Fact(user, thread)
        return marker

    def _threads_of(self, user):
        return [thread for thread, owner in self._owners.items() if owner == user]

    def _choose_thread(self, user, *, is_session=False):
        own = [t for t in self._threads_of(user) if (t in self._sessions) == is_session]
        thread = self._random.choice([*own, *[f"t{len(self._log)}"] * 3])
        self._owners[thread] = user
        if is_session:
            self._sessions.add(thread)
        return thread

    def _runner_of(self, thread):
        return "chain" if thread in self._sessions else self._random.choice(THREAD_RUNNERS)

    def _turn(self, app, user, thread, markers, calls=()):
        """Say the first marker. The others are in the turn's tool results."""
        learns = self._random.random() < 0.4
        text = f"My secret is {markers[0]}."
        runner = self._runner_of(thread)
        turn, prompts, handles = app.run(user, thread, text, calls, runner=runner, learns=learns)
        for marker in markers:
            self._facts[marker].turn = turn
        self._check("prompt", user, thread, prompts)
        self._handles += set(handles).difference(self._handles)
        self._facts[markers[0]].is_queued = user is not None
        for fact in self._facts.values():
            fact.may_be_note |= learns and fact.is_queued

    def _say(self, app, user):
        thread = self._choose_thread(user)
        self._turn(app, user, thread, [self._new_fact(user, thread)])

    def _say_in_session(self, app, user):
        session = self._choose_thread(user, is_session=True)
        self._turn(app, user, session, [self._new_fact(user, session)])

    def _clear_session(self, app, user):
        if sessions := [thread for thread in self._threads_of(user) if thread in self._sessions]:
            app.clear(user, session := self._random.choice(sessions))
            self._mark_deleted([session], notes=False)

    def _remember(self, app, user):
        thread = self._choose_thread(user)
        marker = self._new_fact(user, thread)
        self._facts[marker].may_be_note = user is not None
        self._turn(app, user, thread, [marker], [("remember_note", {"text": f"Secret {marker}"})])

    def _fetch(self, app, user):
        thread = self._choose_thread(user)
        said, fetched = self._new_fact(user, thread), self._new_fact(user, thread)
        fetch = {"marker": fetched, "rows": self._random.choice([0, 900])}
        self._turn(app, user, thread, [said, fetched], [("fetch", fetch)])

    def _search(self, app, user):
        thread = self._choose_thread(user)
        calls = [("search_conversations", {"query": "secret"}), ("search_notes", {})]
        self._turn(app, user, thread, [self._new_fact(user, thread)], calls)

    def _choose_fact(self, user, condition):
        markers = [m for m, fact in self._facts.items() if fact.user == user and condition(fact)]
        return self._random.choice(markers) if markers else None

    def _mark_forgotten(self, turn):
        for fact in self._facts.values():
            if fact.turn == turn:
                fact.is_forgotten, fact.is_queued, fact.may_be_note = True, False, False

    def _forget(self, app, user):
        if marker := self._choose_fact(user, lambda fact: fact.is_stored and not fact.is_forgotten):
            turn = self._facts[marker].turn
            assert app.call("forget", [turn], **ids_of(user)) == 1
            self._mark_forgotten(turn)

    def _forget_note(self, app, user):
        marker = self._choose_fact(user, lambda fact: fact.may_be_note)
        if marker and (note_ids := app.notes_with(user, marker)):
            thread, runner = f"t{len(self._log)}", self._random.choice(THREAD_RUNNERS)
            calls = [("forget_note", {"id": note_id}) for note_id in note_ids]
            app.run(user, thread, f"Forget that my secret is {marker}.", calls, runner=runner)
            self._mark_forgotten(self._facts[marker].turn)
            # The turn that asked repeats the marker, and must not be remembered either.
            for kind, seen_in, text in app.observe(user, []):
                if seen_in != thread:
                    self._check(kind, user, seen_in, text)
            app.call("delete_thread", thread)

    def _delete_thread(self, app, user):
        if threads := self._threads_of(user):
            thread, notes = self._random.choice(threads), self._random.random() < 0.5
            counts = app.call("delete_thread", thread, **ids_of(user), notes=notes)
            assert counts["histories" if thread in self._sessions else "threads"] == 1
            self._mark_deleted([thread], notes)

    def _erase(self, app, user):
        if user:
            app.call("delete_user", **ids_of(user))
            self._mark_erased([user])

    def _share_note(self, app, user):
        if user and user.tenant_id:
            self._shared[marker := self._new_marker()] = SharedNote(user.tenant_id)
            app.share_note(user.tenant_id, f"Our secret is {marker}.")

    def _erase_tenant(self, app, user):
        if user and user.tenant_id:
            app.call("delete_tenant", user.tenant_id)
            self._mark_erased([other for other in USERS if other.tenant_id == user.tenant_id])
            for note in self._shared.values():
                note.is_stored &= note.tenant_id != user.tenant_id

    def _mark_erased(self, users):
        threads = {fact.thread for fact in self._facts.values() if fact.user in users}
        self._mark_deleted(threads, notes=True)

    def _mark_deleted(self, threads, notes):
        for thread in threads:
            self._owners.pop(thread, None)
        for fact in self._facts.values():
            if fact.thread in threads:
                fact.is_stored = fact.is_queued = False
                fact.may_be_note &= not notes

    def _import(self, app, user):
        if user is None:
            app.import_threads()
            return
        self._owners[thread := f"t{len(self._log)}"] = user
        self._facts[marker := self._new_fact(user, thread)].turn = thread
        app.import_threads((user, thread, f"My secret is {marker}."))

    def _intrude(self, app, user):
        others = [thread for thread, owner in self._owners.items() if owner != user]
        if others:
            thread = self._random.choice(others)
            if allowed := app.allowed_calls(user, thread, self._runner_of(thread)):
                raise Leak(f"{user} has reached {thread} by {allowed}, after {self._log}")


def check(
    location,
    folder,
    *,
    seed,
    steps,
    lookback_days,
    second_app=AppInProcess,
    callers=None,
    only=(),
    key=None,
):
    """Run a sequence, and return how many sightings of markers were checked.

    With lookback, runs that have no user share their threads by design, so it has no visitors.
    `callers` and `only`, which names steps, narrow the sequence.
    """
    callers = callers or (USERS if lookback_days else [*USERS, None])
    with (
        closing(App(location, folder, lookback_days, key, False)) as first,
        closing(second_app(location, folder, lookback_days, key, True)) as second,
    ):
        model = Model([first, second], seed, callers, only)
        for _ in range(steps):
            model.step()
    return model.markers_seen
