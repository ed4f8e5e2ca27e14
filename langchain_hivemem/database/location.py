"""From a `location` argument to the backend that serves it."""

import os
import re
from pathlib import Path

from langchain_hivemem import settings
from langchain_hivemem.conventions.urls import redact
from langchain_hivemem.database.backend import Backend
from langchain_hivemem.database.sqlite import FILE_NAME, SQLite
from langchain_hivemem.errors import ArgumentError, HiveMemError

Location = str | os.PathLike[str]

MEMORY = ":memory:"
_FORMS = 'a folder, a postgresql:// URL or ":memory:"'
_POSTGRES_SCHEME = re.compile(r"^postgres(?:ql)?(?:\+\w+)?://", re.IGNORECASE)
# A URL that went through `Path` has one slash left, and "host=... password=..." has none.
_NOT_A_FOLDER = re.compile(r"^[a-z][\w+.-]+:/|\b(?:host|dbname|password)=", re.IGNORECASE)


def refuse_overwriting(path: Path) -> None:
    """Keep an export from replacing a location's own files."""
    if path.resolve().name in (FILE_NAME, f"{FILE_NAME}-wal", f"{FILE_NAME}-shm"):
        raise ArgumentError(f"{path} is a location's database; export to another file")


class InMemory:
    """One database in memory. Objects that are given the same one share it."""

    def __fspath__(self) -> str:
        return MEMORY

    __str__ = __fspath__


Target = Path | str | InMemory


def resolve(location: Location | None) -> Target:
    """Return an absolute folder, a PostgreSQL URL or a database in memory."""
    if location is None:
        location = settings.get("location")
    if not isinstance(location, str | os.PathLike):
        raise ArgumentError(f"location must be {_FORMS}, not a {type(location).__name__}")
    text = os.fspath(location)
    if text == MEMORY:
        return location if isinstance(location, InMemory) else InMemory()
    if _POSTGRES_SCHEME.match(text.strip()):
        return _POSTGRES_SCHEME.sub("postgresql://", text.strip())
    if not text.strip() or "\0" in text or _NOT_A_FOLDER.search(text):
        shown = redact(re.sub(r":/(?!/)", "://", text, count=1))
        raise ArgumentError(f"location is {shown!r}; it must be {_FORMS} (a URL as a str)")
    return Path(text).expanduser().resolve()


def backend_for(target: Target) -> Backend:
    if isinstance(target, Path):
        return SQLite(target)
    if isinstance(target, InMemory):
        return SQLite(None)
    try:
        from langchain_hivemem.database.postgres import Postgres
    except ImportError as error:
        raise HiveMemError(
            f"{redact(target)} needs the PostgreSQL driver; "
            'install it with: pip install "psycopg[binary]" (the "postgres" extra)'
        ) from error
    return Postgres(target)
