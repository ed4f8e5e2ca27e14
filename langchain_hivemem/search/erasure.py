"""Removing deleted vectors from Chroma's files."""

from collections.abc import Iterable
from functools import partial

from langchain_hivemem.database import Database
from langchain_hivemem.errors import StorageError
from langchain_hivemem.search.chroma import address
from langchain_hivemem.search.queries import vectors
from langchain_hivemem.search.queries.scope import Corpus
from langchain_hivemem.search.queries.vectors import EmbeddingModel
from langchain_hivemem.utils.concurrency import uninterrupted


def erase_vectors(
    database: Database, chroma: object = None, corpora: Iterable[Corpus] = vectors.CORPORA
) -> None:
    """Drop every index that may hold a deleted vector. By default `chroma` is the setting.

    Chroma keeps a deleted vector in its files, so the index goes whole. Searches score the vectors
    in SQL while it is rebuilt.
    """
    for corpus in corpora:
        with database.read() as tx:
            models = [each for each in vectors.models(tx, corpus) if vectors.has_removals(tx, each)]
        for model in models:
            with database.write() as tx:
                vectors.lock(tx, corpus)
                head = vectors.restart_log(tx, model)
            uninterrupted(partial(_drop, database, model, chroma))
            # Only now, so that an erasure which was cut short is seen to be owed.
            with database.write() as tx:
                vectors.lock(tx, corpus)
                vectors.forget_removals(tx, model, head)


def _drop(database: Database, model: EmbeddingModel, chroma: object) -> None:
    from langchain_hivemem.search.semantic_search import index_for  # It loads NumPy.

    # An embedded index may be left from before the server was set up.
    servers = dict.fromkeys([address.resolve(chroma), address.resolve(None)])
    for place in [None, *filter(None, servers)]:
        index = index_for(database, place)
        try:
            index.drop(model)
        except StorageError as error:
            raise StorageError(
                f"the rows are deleted, but their vectors may not be: {error}; "
                "erase the user again once that is mended"
            ) from None
        finally:
            index.close()
