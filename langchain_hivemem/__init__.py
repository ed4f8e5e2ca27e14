"""Memory for LangChain and LangGraph agents: history, checkpoints, notes and task memory.

The names exported here are the whole public API. Every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from langchain_hivemem.core import stored_records
from langchain_hivemem.errors import HiveMemError

if TYPE_CHECKING:
    from langchain_hivemem.checkpoints.saver import HiveSaver
    from langchain_hivemem.history.chat_history import HiveChatMessageHistory
    from langchain_hivemem.history.window import MessageWindow
    from langchain_hivemem.hive import Hive
    from langchain_hivemem.messages.images import prune_images_from_messages
    from langchain_hivemem.notes.note import Note
    from langchain_hivemem.notes.notes import Notes
    from langchain_hivemem.search.embeddings.local import LocalEmbeddings
    from langchain_hivemem.store.store import HiveStore
    from langchain_hivemem.task_memory.artifact import Artifact
    from langchain_hivemem.task_memory.memory import TaskMemory

__all__ = [
    "Artifact",
    "Hive",
    "HiveChatMessageHistory",
    "HiveMemError",
    "HiveSaver",
    "HiveStore",
    "LocalEmbeddings",
    "MessageWindow",
    "Note",
    "Notes",
    "TaskMemory",
    "prune_images_from_messages",
]

stored_records.register_modules()

# Each name loads on first use, so one part never pays for another's dependencies.
_MODULES = {
    "Artifact": "task_memory.artifact",
    "Hive": "hive",
    "HiveChatMessageHistory": "history.chat_history",
    "HiveSaver": "checkpoints.saver",
    "HiveStore": "store.store",
    "LocalEmbeddings": "search.embeddings.local",
    "MessageWindow": "history.window",
    "Note": "notes.note",
    "Notes": "notes.notes",
    "TaskMemory": "task_memory.memory",
    "prune_images_from_messages": "messages.images",
}

if not TYPE_CHECKING:  # A type checker would take this to mean that every name exists.

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
