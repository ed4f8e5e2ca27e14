"""Chroma inside this process, made safe for many processes.

Embedded Chroma supports only one process. With more, a reader misses what another process added
and writers lose vectors. A kill can also leave its files unreadable. So every use takes a file lock
and reads a state file, and the client is reopened if another process has written. The state file is
deleted for the duration of a write, so a crash leads to a rebuild.

Windows cannot delete a file that any process has open. So the state file is deleted first, and each
process closes its client when it sees that the file is gone.
"""

import ctypes
import json
import os
import secrets
import sqlite3
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple
from pathlib import Path
from time import monotonic
from typing import Any
from weakref import WeakSet, WeakValueDictionary, finalize, ref

from filelock import FileLock, Timeout

from langchain_hivemem import settings
from langchain_hivemem.compat.chroma import zero_empty_index
from langchain_hivemem.database import Database
from langchain_hivemem.errors import HiveMemError
from langchain_hivemem.search.chroma.index import (
    ChromaBusy,
    ChromaCallFailed,
    ChromaIndex,
    ChromaUnavailable,
    OpenCollection,
    collection_options,
)
from langchain_hivemem.search.vectors import Position
from langchain_hivemem.utils.concurrency import guarded, on_fork
from langchain_hivemem.utils.files import remove_folder, retry_while_open

_LOCK_WAIT_SECONDS = 0.5
_WATCH_SECONDS = 0.5
_IDLE_SECONDS = 300  # Each open client has threads, and keeps its vectors in memory.
_OLDEST_SQLITE = (3, 35)


class EmbeddedIndex(ChromaIndex):
    """Collections on this machine's disk, each in a folder of its own."""

    small_batch = 64  # Chroma holds the GIL during a call, which blocks every other thread.

    def __init__(self, database: Database) -> None:
        self._folders: dict[str, _Folder] = {}
        self._remove_temporary: Callable[[], object] | None = None
        if database.folder:
            self._root = database.folder / "chroma"
        elif database.dialect == "postgres":
            self._root = settings.config_file().parent / "chroma"
        else:
            self._root = Path(tempfile.mkdtemp(prefix="hivemem-"))
            self._remove_temporary = finalize(self, _remove_temporary, self._root, self._folders)
        self.name = str(self._root)

    @guarded
    def open(self, name: str, *, wait: bool = False) -> Iterator[OpenCollection]:
        if _Folder.chroma_pid not in (None, os.getpid()):
            raise ChromaUnavailable(
                "embedded Chroma cannot run in a fork of a process that has used it; "
                "fork before the first search, or use a Chroma server"
            )
        if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
            raise ChromaUnavailable(
                f"embedded Chroma needs SQLite 3.35, and this Python has {sqlite3.sqlite_version}"
            )
        folder = self._folder(name)
        with folder.locked(wait):
            try:
                folder.load()
                yield folder
                folder.record_files()
            except BaseException as error:
                folder.disconnect()
                # A panic in Chroma's Rust code is not an `Exception`, so it is converted here too.
                if isinstance(error, HiveMemError | KeyboardInterrupt | SystemExit):
                    raise
                raise ChromaCallFailed(
                    f"the index in {folder.path} gave an error: {error}"
                ) from error

    def names(self) -> list[str]:
        return [path.name for path in self._root.glob("hivemem-*") if not path.suffix]

    def drop(self, name: str) -> None:
        if (self._root / name).exists():
            folder = self._folder(name)
            with folder.locked(wait=True):
                folder.remove()

    def close(self) -> None:
        for folder in list(self._folders.values()):
            folder.open_indexes.discard(self)
            if not folder.open_indexes:
                with folder.client_lock:
                    folder.disconnect()
        if self._remove_temporary:
            self._remove_temporary()

    def _folder(self, name: str) -> "_Folder":
        if name not in self._folders:
            path = self._root / name
            folder = self._folders[name] = _folders.setdefault(path, _Folder(path))
            folder.open_indexes.add(self)
            if folder not in _recent_folders:
                _recent_folders.append(folder)
        return self._folders[name]


class _Folder(OpenCollection):
    """One collection on disk, and this process's client for it."""

    chroma_pid: int | None = None
    """The process that started Chroma. A fork lacks Chroma's threads, so a call would hang."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.open_indexes: WeakSet[EmbeddedIndex] = WeakSet()
        self.thread_lock = threading.Lock()
        self.client_lock = threading.Lock()
        """Held while the client is in use, and not while a thread waits for the file lock."""
        self._disconnected = threading.Event()
        self._state_file = path / "state.json"
        self.client: Any = None
        self._state: dict[str, Any] = {}
        self._just_opened = False
        self._last_used = monotonic()

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting():  # By then, Chroma's modules may be gone.
            self.disconnect()

    @guarded
    def locked(self, wait: bool) -> Iterator[None]:
        timeout = -1 if wait else _LOCK_WAIT_SECONDS
        if not self.thread_lock.acquire(timeout=timeout):
            raise ChromaBusy(f"{self.path} is in use")
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            file_lock = FileLock(f"{self.path}.lock", thread_local=False)
            with file_lock.acquire(timeout, poll_interval=0.005), self.client_lock:
                yield
        except Timeout:
            raise ChromaBusy(f"{self.path} is in use") from None
        except OSError as error:
            raise ChromaUnavailable(
                f"cannot use the index in {self.path}: {error.strerror}"
            ) from error
        finally:
            self.thread_lock.release()

    def load(self) -> None:
        """Open the collection on disk, unless it is already open or may be damaged."""
        self.position, self.damaged = None, self.path.exists()
        try:
            state = json.loads(self._state_file.read_bytes())
            current = (state["data"], state["position"])
        except (OSError, ValueError, KeyError, TypeError):
            return
        if not self.client or current != (self._state["data"], self._state["position"]):
            self.disconnect()
            # Chroma does not check its vector files, and can crash the process on a damaged one.
            if state.get("files") != self._file_stats():
                return
            self._connect(state)
            self.collection = self.client.get_collection(self.path.name, None)
        self.position, self.damaged = Position(*state["position"]), False

    def record_files(self) -> None:
        """Record the vector files again, because Chroma may write them at the first query."""
        if self._just_opened and self.position and self._state["files"] != self._file_stats():
            self._save_state(self.position)
        self._just_opened, self._last_used = False, monotonic()

    def reset(self) -> None:
        self.remove()
        self.path.mkdir()
        # The folder gets a new name, because Chroma caches a client by path even if it failed.
        self._connect({"data": secrets.token_hex(8)})
        self.collection = self.client.create_collection(**collection_options(self.path.name))
        self._save_state(Position())

    @contextmanager
    def updating_to(self, position: Position) -> Iterator[None]:
        retry_while_open(self._state_file.unlink)
        yield
        self._save_state(position)

    def remove(self) -> None:
        self.disconnect()
        if self.path.is_dir():
            retry_while_open(lambda: self._state_file.unlink(missing_ok=True))
            remove_folder(self.path)
        self.path.unlink(missing_ok=True)

    def disconnect(self) -> None:
        if self.client and self.chroma_pid == os.getpid():
            client, self.client = self.client, None
            self._disconnected.set()
            client.close()

    def disconnect_if_stale(self) -> None:
        with self.client_lock:
            is_unused = monotonic() - self._last_used > _IDLE_SECONDS
            if is_unused or not os.access(self._state_file, os.F_OK):
                self.disconnect()

    def _connect(self, state: dict[str, Any]) -> None:
        import chromadb

        _Folder.chroma_pid = os.getpid()
        options = chromadb.config.Settings(anonymized_telemetry=False)
        self.client = chromadb.PersistentClient(self.path / state["data"], options)
        self._state, self._just_opened = state, True
        self._disconnected = threading.Event()
        threading.Thread(
            target=_watch, args=(ref(self), self._disconnected), name="hivemem-chroma", daemon=True
        ).start()

    def _save_state(self, position: Position) -> None:
        for header in self.path.glob("*/*/header.bin"):
            zero_empty_index(header.parent)
        self._state |= {"position": list(astuple(position)), "files": self._file_stats()}
        self._state_file.write_text(json.dumps(self._state))
        self.position = position

    def _file_stats(self) -> dict[str, list[int]]:
        """Return the size and modification time of each vector file."""
        stats = {file.name: file.stat() for file in self.path.glob("*/*/*")}
        return {name: [stat.st_size, stat.st_mtime_ns] for name, stat in stats.items()}


def _watch(reference: "ref[_Folder]", disconnected: threading.Event) -> None:
    """Close a client that is long unused, or whose files another process starts to change."""
    while not disconnected.wait(_WATCH_SECONDS) and (folder := reference()):
        folder.disconnect_if_stale()
        del folder  # This thread must not keep it alive.


def _remove_temporary(root: Path, folders: dict[str, _Folder]) -> None:
    for folder in folders.values():
        folder.disconnect()
    with suppress(OSError):
        remove_folder(root)


# Chroma allows one client per path in a process, so indexes share a `_Folder`. The newest are kept
# alive, because a server may create a `Notes` for each request and never close it.
_folders: WeakValueDictionary[Path, _Folder] = WeakValueDictionary()
_recent_folders: deque[_Folder] = deque(maxlen=4)


def _after_fork() -> None:
    for folder in _folders.values():
        folder.thread_lock, folder.client_lock = threading.Lock(), threading.Lock()
        if folder.client:
            # Never free the client: that would wait for threads that do not exist in a fork.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(folder.client))


on_fork(after_in_child=_after_fork)
