"""Removing deleted vectors from Chroma's files.

Chroma keeps a deleted vector in its files, so the whole collection is dropped. Searches score the
vectors in SQL while it is rebuilt.
"""

from functools import partial

from langchain_hivemem.core.storage import Storage
from langchain_hivemem.errors import StorageError
from langchain_hivemem.search import vectors
from langchain_hivemem.search.chroma import resolve_address
from langchain_hivemem.search.corpus import CONVERSATIONS, STORE
from langchain_hivemem.search.vectors import EmbeddingModel
from langchain_hivemem.utils.concurrency import uninterrupted


def erase_store_vectors(storage: Storage) -> None:
    """Drop each of the store's collections that may hold a deleted vector."""
    database = storage.database
    with database.read() as tx:
        models = [model for model in vectors.models(tx, STORE) if vectors.has_removals(tx, model)]
    for model in models:
        with database.write(STORE.name) as tx:
            head = vectors.restart_log(tx, model)
        uninterrupted(partial(_drop_collection, storage, model))
        # This comes last, so that repeating an interrupted erase drops the collection.
        with database.write(STORE.name) as tx:
            vectors.forget_removals(tx, model, head)


def erase_conversation_vectors(storage: Storage) -> None:
    """Drop the collections in which format 2 indexed conversations, if any are left."""
    with storage.database.read() as tx:
        rows = tx.all("SELECT id FROM conversation_models WHERE has_collection = 1")
        models = [model for model in vectors.models(tx, CONVERSATIONS) if (model.id,) in rows]
    for model in models:
        uninterrupted(partial(_drop_collection, storage, model))
        with storage.database.write(CONVERSATIONS.name) as tx:
            tx.run("UPDATE conversation_models SET has_collection = 0 WHERE id = ?", model.id)


def _drop_collection(storage: Storage, model: EmbeddingModel) -> None:
    from langchain_hivemem.search.semantic import index_for  # It loads NumPy.

    servers = dict.fromkeys([storage.vectors and storage.vectors.chroma, resolve_address(None)])
    # None is the embedded index, which may be left from before a server was set up.
    for address in [None, *filter(None, servers)]:
        index = index_for(storage.database, address)
        try:
            index.drop(model)
        except StorageError as error:
            raise StorageError(
                f"the rows are deleted, but their vectors may still be in Chroma: {error}; "
                "fix that, then erase the user again"
            ) from None
        finally:
            index.close()
