"""Counting, deleting and exporting a user's artifacts, and deleting idle ones, in every memory."""

import mimetypes
from collections.abc import Iterator
from typing import Any

from langchain_hivemem.core.clock import Clock
from langchain_hivemem.database import Database
from langchain_hivemem.task_memory import chunks, deletion, queries
from langchain_hivemem.task_memory.queries import ArtifactFilter


def count(database: Database, user_id: str) -> int:
    return deletion.count(database, deletion.of_user(user_id))


def delete(database: Database, user_id: str) -> int:
    return deletion.delete_rows(database, deletion.of_user(user_id))


def count_idle(database: Database, before: int) -> int:
    return deletion.count(database, ArtifactFilter(used_before=before))


def delete_idle(database: Database, before: int) -> int:
    return deletion.delete_rows(database, ArtifactFilter(used_before=before))


def export(database: Database, user_id: str) -> Iterator[tuple[dict[str, Any], Iterator[bytes]]]:
    """Yield each artifact's record and its bytes, oldest first. `file` is a safe name for them."""
    with database.read() as tx:
        entries = queries.entries(tx, deletion.of_user(user_id))
    clock, types = Clock(), mimetypes.MimeTypes()
    for entry in reversed(entries):
        extension = types.guess_extension(entry.media_type, strict=False) or ""
        record = {
            "handle": entry.handle,
            "file": entry.namespace + extension,
            "media_type": entry.media_type,
            "size": entry.size,
            "sealed": bool(entry.sealed),
            "user_id": entry.user_id,
            "thread_id": entry.thread_id,
            "tool": entry.tool,
            "created_at": clock.moment(entry.created_at).isoformat(),
            "used_at": clock.moment(entry.used_at).isoformat(),
        }
        yield record, chunks.read_data(database, entry)
