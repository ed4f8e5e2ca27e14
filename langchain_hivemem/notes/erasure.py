"""Erasing a user's notes, and every trace of them."""

from langchain_hivemem.database import Database
from langchain_hivemem.errors import StorageError
from langchain_hivemem.notes.namespaces import of_notes
from langchain_hivemem.search.queries import vectors
from langchain_hivemem.search.queries.counters import LOCK
from langchain_hivemem.store.catalog import Catalog
from langchain_hivemem.store.queries import items, writes


def count(database: Database, user_id: str) -> int:
    """Return how many notes `erase` would delete."""
    with database.read() as tx:
        return items.scope_of(tx, [of_notes(user_id)], 0).items


def erase(catalog: Catalog, user_id: str) -> int:
    """Delete a user's notes in all projects, and return how many there were.

    Chroma keeps a deleted vector in its files, so each index is deleted whole. That is done even
    if no note is left, because the user may have forgotten some, or an erasure was cut short.
    """
    from langchain_hivemem.search.semantic_search import index_for

    database = catalog.database
    with database.write(LOCK) as tx:
        ids = items.ids_in(tx, items.scope_of(tx, [of_notes(user_id)], 0))
        writes.delete(tx, ids)
        vectors.restart_log(tx)
        models = vectors.models(tx)
    database.scrub(rewrite=True)
    # An embedded index may be left from before the server was set up.
    for chroma in [None] if catalog.chroma is None else [None, catalog.chroma]:
        index = index_for(database, chroma)
        try:
            for model in models:
                index.drop(model)
        except StorageError as error:
            raise StorageError(
                f"the user's notes are deleted, but their vectors may not be: {error}; "
                "erase the user again once that is mended"
            ) from None
        finally:
            index.close()
    return len(ids)
