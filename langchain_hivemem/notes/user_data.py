"""Counting, exporting and deleting a user's notes, and their messages that wait to be learned."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from langchain_hivemem.core.clock import Clock
from langchain_hivemem.database import Database
from langchain_hivemem.notes.learning import queue
from langchain_hivemem.notes.note import as_record, from_item, is_note, of_notes
from langchain_hivemem.store import user_data as stored
from langchain_hivemem.store.queries import items


def count(database: Database, user_id: str) -> int:
    """Return how many notes `delete` would delete."""
    return stored.count(database, [of_notes(user_id)])


def delete(database: Database, user_id: str) -> int:
    """Delete a user's notes in all projects, and return how many there were."""
    # The queue first: a note that is learned meanwhile is then there for the next step to delete.
    queue.delete_user(database, user_id)
    return stored.delete(database, [of_notes(user_id)])


def export(database: Database, user_id: str) -> Iterator[dict[str, Any]]:
    """Yield a user's notes as `hivemem import` reads them."""
    clock = Clock(lambda: datetime.now(UTC))
    for item in items.stream(database, [of_notes(user_id)], items.EVER):
        if is_note(item):
            yield as_record(from_item(item, clock))
        else:  # Other code may write to the same namespaces.
            yield {"namespace": list(item.namespace), "key": item.key, "value": item.value}


def export_learning(database: Database, user_id: str) -> Iterator[dict[str, Any]]:
    """Yield the rest of what `delete` would delete: the user's rows of the learning queue."""
    return queue.export(database, user_id)
