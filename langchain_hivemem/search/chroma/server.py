"""Chroma on a server, which any number of machines keep up to date together.

They need no lock. A change can be applied twice, and the position is recorded after the writes,
so at worst a removed vector stays, and every hit is checked against SQL.
"""

import os
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import unquote, urlsplit

import httpx

from langchain_hivemem.compat.chroma import set_timeout
from langchain_hivemem.database import Database
from langchain_hivemem.errors import HiveMemError
from langchain_hivemem.search import vectors
from langchain_hivemem.search.chroma.index import (
    BATCH,
    ChromaIndex,
    Faulty,
    OpenIndex,
    Unavailable,
    collection_name,
    collection_options,
)
from langchain_hivemem.search.vectors import EmbeddingModel, Position
from langchain_hivemem.utils.text import redact, redact_message

_ANSWER_SECONDS = 3
_CALL_SECONDS = 30
# Chroma Cloud's limit on the records in a call and in its answer. No server states it beforehand.
_LIMITED_RECORDS = 300


class ServerIndex(ChromaIndex):
    def __init__(self, chroma: Any) -> None:
        self._url = chroma if isinstance(chroma, str) else ""
        self._given = None if self._url else chroma
        self._clients: dict[int, Any] = {}  # By process: a fork must not share a socket.
        self.name = redact(self._url) or "the given Chroma client"
        self._max_records = BATCH

    @contextmanager
    def open(self, model: EmbeddingModel, *, wait: bool = False) -> Iterator[OpenIndex]:
        with self._client() as client:
            yield _Collection(client, model, self._max_records)

    def exists(self, model: EmbeddingModel) -> bool:
        with self._client() as client:
            return _find(client, model) is not None

    def is_whole(self, database: Database, model: EmbeddingModel) -> bool:
        with self.open(model) as session:
            held = session.collection.count()
        with database.read() as tx:
            return held >= vectors.count(tx, model, session.position)

    def drop(self, model: EmbeddingModel) -> None:
        with self._client() as client:
            _delete(client, model)

    def close(self) -> None:
        if client := self._clients.pop(os.getpid(), None):
            client.close()

    @contextmanager
    def _client(self) -> Iterator[Any]:
        client = self._given or self._clients.get(os.getpid())
        try:
            client = client or self._clients.setdefault(os.getpid(), _connect(self._url))
            yield client
        except HiveMemError:
            raise
        except Exception as error:
            reached = client is not None and not isinstance(error, httpx.TransportError)
            if not reached:
                self._clients.pop(os.getpid(), None)
            reason = redact_message(str(error).partition("\n")[0] or repr(error), self._url)
            kind = Faulty if reached and not self._was_refused(error) else Unavailable
            raise kind(f"cannot use Chroma at {self.name}: {reason}") from None

    def _was_refused(self, error: Exception) -> bool:
        """Say whether an error is a refusal, not damage. A first one may be a limit on records."""
        from chromadb.errors import InternalError, NotFoundError

        was_limited, self._max_records = self._max_records == _LIMITED_RECORDS, _LIMITED_RECORDS
        return was_limited and not isinstance(error, InternalError | NotFoundError)


class _Collection(OpenIndex):
    def __init__(self, client: Any, model: EmbeddingModel, max_records: int) -> None:
        self._client, self._model, self.max_records = client, model, max_records
        if (found := _find(client, model)) is None:
            self._create()
        else:
            self.collection = found
        # As text, because numbers in metadata may pass through a float.
        recorded = str((self.collection.metadata or {}).get("position", ""))
        self.position = Position(*map(int, recorded.split()))

    def empty(self) -> None:
        _delete(self._client, self._model)
        self._create()
        self.position = Position()

    @contextmanager
    def advancing(self, position: Position) -> Iterator[None]:
        yield
        self.collection.modify(metadata={"position": f"{position.id} {position.stamp}"})
        self.position = position

    def _create(self) -> None:
        self.collection = self._client.get_or_create_collection(**collection_options(self._model))


def _find(client: Any, model: EmbeddingModel) -> Any:
    from chromadb.errors import NotFoundError

    try:
        return client.get_collection(collection_name(model), None)
    except NotFoundError:
        return None


def _delete(client: Any, model: EmbeddingModel) -> None:
    from chromadb.errors import NotFoundError

    with suppress(NotFoundError):
        client.delete_collection(collection_name(model))


def _connect(url: str) -> Any:
    parts = urlsplit(url)
    # The password goes in a header, because the HTTP client logs each URL.
    login, _, host = parts.netloc.rpartition("@")
    headers = {"Authorization": f"Basic {b64encode(unquote(login).encode()).decode()}"}
    headers = headers if login else {}
    address = f"{parts.scheme}://{host}{parts.path.rstrip('/').removesuffix('/api/v2')}"
    # Chroma's client has no timeout, and none can be passed to it.
    answer = httpx.get(f"{address}/api/v2/heartbeat", headers=headers, timeout=_ANSWER_SECONDS)
    answer.raise_for_status()

    import chromadb

    options = chromadb.config.Settings(anonymized_telemetry=False)
    client: Any = chromadb.HttpClient(address, headers=headers, settings=options)
    set_timeout(client, httpx.Timeout(_CALL_SECONDS, connect=_ANSWER_SECONDS))
    return client
