"""`Hive`: the four parts on one location, and what spans them."""

import json
import os
import shlex
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from langchain_core.runnables import RunnableConfig

from langchain_hivemem.checkpoints import user_data as threads
from langchain_hivemem.checkpoints.saver import (
    HiveSaver,
    encrypts,
    is_temporary_run,
    options_of,
    storage_of,
)
from langchain_hivemem.checkpoints.search.methods import conversations_of
from langchain_hivemem.checkpoints.search.scope import SearchScope
from langchain_hivemem.compat.runs import current_config
from langchain_hivemem.core.arguments import duration, identifier, lifetime, optional, whole_number
from langchain_hivemem.core.clock import Clock
from langchain_hivemem.core.scope import user_of
from langchain_hivemem.database import Closeable, Database, Location, erasures
from langchain_hivemem.database.database import refuse_overwriting, resolve
from langchain_hivemem.errors import ArgumentError, HiveMemError, StorageError
from langchain_hivemem.history import user_data as histories
from langchain_hivemem.history.window import MessageWindow, for_hive
from langchain_hivemem.messages.llm import ChatModel, chat_model
from langchain_hivemem.notes import user_data as user_notes
from langchain_hivemem.notes.note import owner
from langchain_hivemem.notes.notes import Notes, hive_middleware, project_of, wait_for_learning
from langchain_hivemem.search.erasure import erase_vectors
from langchain_hivemem.store import user_data as items
from langchain_hivemem.store.entries import Namespace, check
from langchain_hivemem.store.store import HiveStore, catalog_of
from langchain_hivemem.task_memory import queries
from langchain_hivemem.task_memory.memory import TaskMemory, archive_of, finder_of

if TYPE_CHECKING:
    from langchain.agents.middleware import AgentMiddleware

Counts = dict[str, int]

artifacts: Any = SimpleNamespace(
    count=queries.count_user,
    delete=queries.delete_user,
    count_idle=queries.count_idle,
    delete_idle=queries.delete_idle,
)
_EXPIRING = {"threads": threads, "histories": histories, "artifacts": artifacts}
_PARTS = {**_EXPIRING, "notes": user_notes}
_MAX_TOKENS = 8000
# Notes and recalled messages each get one in so many of a prompt's tokens, up to a limit.
_NOTES_SHARE, _MAX_NOTES_TOKENS = 12, 1000
_RECALL_SHARE, _MAX_RECALL_TOKENS = 6, 700


class Hive(Closeable):
    """All four kinds of memory for an agent, on one location.

    ```python
    hive = Hive(project="support", lookback_days=7)
    agent = create_agent(
        model, tools, checkpointer=hive.saver, store=hive.store, middleware=hive.middleware()
    )
    ```

    Args:
        location: A folder, a `postgresql://` URL or `":memory:"`. Default: that of the parts that
            are given, else the setting.
        project: The project of the notes. Default: the setting, else this git repository.
        history_key: Names the threads that follow on from each other. Default: the project.
        lookback_days: Replay the turns of today and of this many days before it.
        max_tokens: The most tokens in a prompt, with its notes and recalled messages.
        llm: A chat model or its name, to summarize what leaves the window and to learn notes.
        require_user: Refuse a run that has no `user_id`.
        retention: Delete threads and artifacts once they have been idle for this long.
        clock: Returns the time, as an aware `datetime`.
        saver, notes, task_memory, window: A part that you have set up, and will close.
    """

    def __init__(
        self,
        location: Location | None = None,
        *,
        project: str | None = None,
        history_key: str | None = None,
        lookback_days: int | None = None,
        max_tokens: int = _MAX_TOKENS,
        llm: ChatModel | str | None = None,
        require_user: bool = False,
        retention: timedelta | None = None,
        clock: Callable[[], datetime] | None = None,
        saver: HiveSaver | None = None,
        notes: Notes | None = None,
        task_memory: TaskMemory | None = None,
        window: MessageWindow | None = None,
    ) -> None:
        _check_part(saver, HiveSaver, "saver")
        _check_part(notes, Notes, "notes")
        _check_part(task_memory, TaskMemory, "task_memory")
        _check_part(window, MessageWindow, "window")
        self._llm, self._require_user = chat_model(llm), require_user
        whole_number(max_tokens, "max_tokens", minimum=1)
        self._steady = for_hive(
            window or MessageWindow(max_tokens=max_tokens), self._llm, Clock(clock)
        )
        self._window = window or self._steady
        self._max_tokens = self._window._options.max_tokens or max_tokens
        if window is not None and max_tokens != _MAX_TOKENS:
            _warn_unless_set(window._options, "window", max_tokens=max_tokens)
        kept_for = optional(lifetime, retention, "retention")
        if task_memory is not None:
            _warn_unless_set(archive_of(task_memory), "task_memory", retention=kept_for)
        if saver is not None:
            _warn_unless_set(
                options_of(saver),
                "saver",
                history_key=history_key,
                lookback_days=lookback_days,
                retention=kept_for,
            )
        if self._llm is not None and saver and encrypts(saver):
            warnings.warn(
                "the saver encrypts threads, but learned notes are not encrypted", stacklevel=2
            )

        with ExitStack() as opened:
            self._database = opened.enter_context(
                closing(_open(location, saver, notes, task_memory))
            )
            shared: dict[str, Any] = {"require_user": require_user, "clock": clock}
            here = self._database.location
            self._task_memory = task_memory or opened.enter_context(
                TaskMemory(here, llm=self._llm, retention=retention, **shared)
            )
            self._notes = notes or opened.enter_context(Notes(here, project=project, **shared))
            self._saver = saver or opened.enter_context(
                HiveSaver(
                    here,
                    lookback_days=lookback_days,
                    history_key=history_key if history_key is not None else project_of(self._notes),
                    retention=retention,
                    check_owner="runs",
                    **shared,
                )
            )
            self._opened = opened.pop_all()
        own = options_of(self._saver)
        # Many apps tell visitors apart by thread alone, and nothing may pass between those.
        self._links_threads = own.lookback_days is not None or (
            (history_key if saver is None else own.history_key) is not None
        )
        self._clock = storage_of(self._saver).clock if clock is None else Clock(clock)
        self._conversations, catalog = conversations_of(self._saver), catalog_of(self.store)
        self._conversations.use(catalog.embeddings, catalog.chroma)
        self._conversations.links_visitors = self._links_threads

    @property
    def saver(self) -> HiveSaver:
        """The checkpointer, to pass to a graph as `checkpointer=`."""
        return self._saver

    @property
    def store(self) -> HiveStore:
        """The store that holds the notes, to pass to a graph as `store=`."""
        return self._notes.store

    @property
    def notes(self) -> Notes:
        return self._notes

    @property
    def task_memory(self) -> TaskMemory:
        return self._task_memory

    @property
    def window(self) -> MessageWindow:
        return self._window

    def middleware(self) -> "list[AgentMiddleware[Any, Any, Any]]":
        """Return task memory, notes, recall and the window, in that order, with their tools.

        List it after other middleware, so that the window counts all that those add to a prompt.
        """
        from langchain_hivemem.checkpoints.recall import RecallMiddleware
        from langchain_hivemem.notes.middleware import HiveRules

        rules = HiveRules(self._may_learn, partial(is_temporary_run, self._saver))
        for_notes = min(self._max_tokens // _NOTES_SHARE + 1, _MAX_NOTES_TOKENS)
        for_recall = min(self._max_tokens // _RECALL_SHARE, _MAX_RECALL_TOKENS)
        return [
            self._task_memory.middleware(),
            hive_middleware(self._notes, max_tokens=for_notes, llm=self._llm, rules=rules),
            RecallMiddleware(self._conversations, self._scope, for_recall),
            self._steady.middleware(),
        ]

    def delete_user(self, user_id: str, *, namespaces: Sequence[Namespace] = ()) -> Counts:
        """Erase a user from every part, and return how much went from each.

        >>> hive.delete_user("u1", namespaces=[("memories", "u1")])

        `namespaces` are prefixes in the store under which your own code keeps the user's items.
        """
        user_id, prefixes = identifier(user_id, "user_id"), _prefixes(namespaces)
        deletions = {
            name: partial(part.delete, self._database, user_id) for name, part in _PARTS.items()
        }
        deletions["items"] = partial(items.delete, self._database, prefixes)
        try:
            counts = erasures.erase(self._database, user_id, list(deletions.values()))
        finally:  # Vectors go even if the rewrite of the file is still owed.
            finder_of(self._task_memory).forget()
            erase_vectors(self._database, catalog_of(self.store).chroma)
            self._conversations.tidy(erase=True)
        self._warn_of_other_items(user_id, prefixes)
        return dict(zip(deletions, counts, strict=True))

    def export_user(
        self, user_id: str, path: str | os.PathLike[str], *, namespaces: Sequence[Namespace] = ()
    ) -> Counts:
        """Write a zip of all that `delete_user` would erase, and return how much that is.

        >>> hive.export_user("u1", "u1.zip")

        Each part has a file of JSON Lines in it, and each artifact a file of its own.
        """
        user_id, prefixes = identifier(user_id, "user_id"), _prefixes(namespaces)
        database, messages_key = self._database, options_of(self._saver).messages_key
        with _new_zip(Path(path).expanduser()) as archive:
            described = []
            for record, pieces in queries.export(database, user_id):
                described.append(record | {"file": f"artifacts/{record['file']}"})
                _write(archive, described[-1]["file"], pieces)
            for name, records in {
                "threads": threads.export(storage_of(self._saver), user_id, messages_key),
                "histories": histories.export(database, user_id),
                "artifacts": described,
                "notes": user_notes.export(database, user_id),
                "learning": user_notes.export_learning(database, user_id),
                "items": items.export(database, prefixes),
            }.items():
                _write(archive, f"{name}.jsonl", map(_json_line, records))
        self._warn_of_other_items(user_id, prefixes)
        return count_user(self, user_id, prefixes)

    def expire(self, older_than: timedelta) -> Counts:
        """Delete the threads, histories and artifacts that have been idle for `older_than`."""
        before = self._clock.now() - duration(older_than, "older_than")
        counts = {
            name: part.delete_idle(self._database, before) for name, part in _EXPIRING.items()
        }
        if any(counts.values()):
            finder_of(self._task_memory).forget()
            self._conversations.tidy()
            self._database.scrub()
        return counts

    def close(self) -> None:
        """Wait for learning to finish, and close the parts that were not given."""
        with self._opened:
            wait_for_learning(self._notes)

    def _warn_of_other_items(self, user_id: str, prefixes: Sequence[Namespace]) -> None:
        for left in items.labelled(self._database, user_id):
            if owner(left) is None and not any(left[: len(one)] == one for one in prefixes):
                warnings.warn(
                    f"the store's items under {left!r} are left out; if they are this user's, "
                    f"pass namespaces=[{left!r}], or --namespace {shlex.quote('.'.join(left))}",
                    stacklevel=3,
                )

    def _scope(self) -> SearchScope:
        config = current_config()
        user_of(config, required=self._require_user)  # A part that was given may not ask for one.
        return self._conversations.scope_of(config)

    def _may_learn(self, config: RunnableConfig) -> bool:
        is_known = self._links_threads or user_of(config) is not None
        return is_known and not is_temporary_run(self._saver, config)


def database_of(hive: Hive) -> Database:
    return hive._database


def count_user(hive: Hive, user_id: str, namespaces: Sequence[Namespace]) -> Counts:
    """Return what `delete_user` would."""
    user_id, prefixes = identifier(user_id, "user_id"), _prefixes(namespaces)
    counts = {name: part.count(hive._database, user_id) for name, part in _PARTS.items()}
    return counts | {"items": items.count(hive._database, prefixes)}


def count_idle(hive: Hive, older_than: timedelta) -> Counts:
    """Return what `expire` would."""
    before = hive._clock.now() - duration(older_than, "older_than")
    return {name: part.count_idle(hive._database, before) for name, part in _EXPIRING.items()}


def _check_part(part: object, kind: type, name: str) -> None:
    if part is not None and not isinstance(part, kind):
        raise ArgumentError(f"{name} must be a {kind.__name__}, not a {type(part).__name__}")


def _warn_unless_set(options: object, part: str, **given: object) -> None:
    for name, value in given.items():
        if value is not None and value != getattr(options, name):
            warnings.warn(
                f"{name} does not reach a {part} that is given; set it there", stacklevel=3
            )


def _open(
    location: Location | None,
    saver: HiveSaver | None,
    notes: Notes | None,
    task_memory: TaskMemory | None,
) -> Database:
    """Open the one location that the arguments agree on."""
    given = {
        "saver": saver and storage_of(saver).database,
        "notes": notes and catalog_of(notes.store).database,
        "task_memory": task_memory and archive_of(task_memory).database,
    }
    places = {name: database.location for name, database in given.items() if database}
    if location is not None:
        places["location"] = resolve(location)
    first = next(iter(places), None)
    for name, place in places.items():
        if first and place != places[first]:
            raise ArgumentError(
                f"{first} and {name} are on different locations, so an erase would miss one; "
                'put every part on one location (each ":memory:" is a location of its own)'
            )
    return Database(places[first] if first else None)


def _prefixes(namespaces: Sequence[Namespace]) -> list[Namespace]:
    if not isinstance(namespaces, list | tuple | set) or not all(
        isinstance(n, tuple | list) and n for n in namespaces
    ):
        raise ArgumentError(
            'namespaces must be a list of prefixes such as [("memories", "u1")], '
            f"not {namespaces!r}"
        )
    for prefix in namespaces:
        check(prefix)
    return list(map(tuple, namespaces))


@contextmanager
def _new_zip(path: Path) -> Iterator[ZipFile]:
    """Write a zip that only its owner can read, and that appears only when it is whole."""
    refuse_overwriting(path)
    try:
        with TemporaryDirectory(dir=path.parent, prefix=".hivemem-") as folder:
            draft = Path(folder, "export.zip")
            draft.touch(0o600)
            with ZipFile(draft, "w", ZIP_DEFLATED) as archive:
                yield archive
            draft.replace(path)
    except OSError as error:
        if isinstance(error, HiveMemError):
            raise
        raise StorageError(f"cannot write {path}: {error.strerror}") from error


def _write(archive: ZipFile, name: str, pieces: Iterable[bytes]) -> None:
    entry = ZipInfo(name, time.localtime()[:6])
    entry.compress_type = archive.compression
    with archive.open(entry, "w", force_zip64=True) as file:
        file.writelines(pieces)


def _json_line(record: Mapping[str, Any]) -> bytes:
    # Half of a surrogate pair becomes the escape that JSON has for it.
    return f"{json.dumps(record, ensure_ascii=False)}\n".encode(errors="backslashreplace")
