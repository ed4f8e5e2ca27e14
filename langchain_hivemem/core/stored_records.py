"""The module names under which the package's records are stored.

A user can put a record, such as a `Note`, in a graph's state. The checkpoint then refers to the
class by its module's name, and so may a serializer's allowlist. That name must keep working
wherever the class is defined, so every public record that is not defined there is listed here.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import TypeVar

Class = TypeVar("Class", bound=type)

_PACKAGE = "langchain_hivemem"
# For each class: the module that defines it, then the names it is stored under, oldest first.
_RECORDS = {
    "FoundMessage": ("recall.records", "checkpoints.search.results"),
    "Listing": ("core.display", "display", "conventions.display"),
    "NoteHistory": ("notes.notebook", "notes.stats"),
    "Passage": ("task_memory.actions", "task_memory.passages"),
    "Stats": ("notes.notebook", "notes.stats"),
    "ThreadSummary": ("checkpoints.sidebar", "checkpoints.listing"),
}


def stored_record(cls: Class) -> Class:
    """Decorate a class that is in the table, so that it is stored under its listed name."""
    cls.__module__ = f"{_PACKAGE}.{_RECORDS[cls.__name__][-1]}"
    return cls


def register_modules() -> None:
    """Make the stored names importable, without importing the classes yet."""
    sys.modules[f"{_PACKAGE}.conventions"] = ModuleType(f"{_PACKAGE}.conventions")
    for _, *stored_names in _RECORDS.values():
        for name in stored_names:
            sys.modules[f"{_PACKAGE}.{name}"] = _StoredModule(f"{_PACKAGE}.{name}")


class _StoredModule(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name not in _RECORDS:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{_PACKAGE}.{_RECORDS[name][0]}"), name)
