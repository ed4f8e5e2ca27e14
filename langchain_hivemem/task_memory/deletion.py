"""Counting and deleting artifacts. A selection that names no memory reaches those of all."""

from datetime import timedelta

from langchain_hivemem.conventions.arguments import duration, identifier
from langchain_hivemem.conventions.clock import Clock
from langchain_hivemem.conventions.users import ANYONE
from langchain_hivemem.database import Database
from langchain_hivemem.task_memory import queries
from langchain_hivemem.task_memory.queries import ArtifactFilter


def of_user(user_id: object) -> ArtifactFilter:
    return ArtifactFilter(user_id=identifier(user_id, "user_id"))


def idle_for(older_than: timedelta, clock: Clock, memory: str | None = None) -> ArtifactFilter:
    return ArtifactFilter(memory, used_before=clock.now() - duration(older_than, "older_than"))


def count(database: Database, selection: ArtifactFilter) -> int:
    with database.read() as tx:
        return queries.count(tx, selection)


def delete(database: Database, selection: ArtifactFilter) -> int:
    """Delete artifacts, and their traces in SQLite's files. Return how many there were."""
    # The lock keeps two deletions from taking PostgreSQL's rows in opposite orders.
    with database.write(lock="artifacts") as tx:
        deleted = queries.delete(tx, selection)
    # An erasure rewrites even if it found nothing: an earlier deletion may have left traces.
    erasing = selection.user_id is not ANYONE
    if deleted or erasing:
        database.scrub(rewrite=erasing)
    return deleted
