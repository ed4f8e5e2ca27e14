"""Chroma on a server, which any number of machines can sync at the same time.

They need no lock, because applying a change twice is harmless and the position is recorded after
the writes. At worst a removed vector stays in Chroma, but every result is checked against SQL.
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
    BATCH_SIZE,
    ChromaCallFailed,
    ChromaIndex,
    ChromaUnavailable,
    OpenCollection,
    collection_name,
    collection_options,
)
from langchain_hivemem.search.vectors import EmbeddingModel, Position
from langchain_hivemem.utils.text import redact, redact_message

_CONNECT_SECONDS = 3
_CALL_SECONDS = 30
# Chroma Cloud's limit on the records in a request or a response. Servers do not announce it.
_CLOUD_MAX_RECORDS = 300


class ServerIndex(ChromaIndex):
    """Collections on a server, given its URL or a `chromadb` client."""

    def __init__(self, chroma: Any) -> None:
        self._url = chroma if isinstance(chroma, str) else ""
        self._supplied_client = None if self._url else chroma
        self._clients: dict[int, Any] = {}  # By process id, because a fork must not share a socket.
        self.name = redact(self._url) or "the given Chroma client"
        self._max_records = BATCH_SIZE

    @contextmanager
    def open(self, model: EmbeddingModel, *, wait: bool = False) -> Iterator[OpenCollection]:
        with self._client() as client:
            yield _Collection(client, model, self._max_records)

    def exists(self, model: EmbeddingModel) -> bool:
        with self._client() as client:
            return _find_collection(client, model) is not None

    def is_intact(self, database: Database, model: EmbeddingModel) -> bool:
        with self.open(model) as opened:
            count = opened.collection.count()
        with database.read() as tx:
            return count >= vectors.count(tx, model, opened.position)

    def drop(self, model: EmbeddingModel) -> None:
        with self._client() as client:
            _delete_collection(client, model)

    def close(self) -> None:
        if client := self._clients.pop(os.getpid(), None):
            client.close()

    @contextmanager
    def _client(self) -> Iterator[Any]:
        """Yield a connected client, and convert the errors of its calls."""
        client = self._supplied_client or self._clients.get(os.getpid())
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
            may_recover = reached and not self._is_refusal(error)
            error_type = ChromaCallFailed if may_recover else ChromaUnavailable
            raise error_type(f"cannot use Chroma at {self.name}: {reason}") from None

    def _is_refusal(self, error: Exception) -> bool:
        """Return whether the server refused a call, so that rebuilding would not help.

        The first error may come from a limit on batch size. It lowers the size, and does not count.
        """
        from chromadb.errors import InternalError, NotFoundError

        was_limited = self._max_records == _CLOUD_MAX_RECORDS
        self._max_records = _CLOUD_MAX_RECORDS
        return was_limited and not isinstance(error, InternalError | NotFoundError)


class _Collection(OpenCollection):
    def __init__(self, client: Any, model: EmbeddingModel, max_records: int) -> None:
        self._client, self._model, self.max_records = client, model, max_records
        if (existing := _find_collection(client, model)) is None:
            self._create()
        else:
            self.collection = existing
        # The position is stored as text, because numbers in metadata may be rounded to floats.
        recorded = str((self.collection.metadata or {}).get("position", ""))
        self.position = Position(*map(int, recorded.split()))

    def reset(self) -> None:
        _delete_collection(self._client, self._model)
        self._create()
        self.position = Position()

    @contextmanager
    def updating_to(self, position: Position) -> Iterator[None]:
        yield
        self.collection.modify(metadata={"position": f"{position.id} {position.stamp}"})
        self.position = position

    def _create(self) -> None:
        self.collection = self._client.get_or_create_collection(**collection_options(self._model))


def _find_collection(client: Any, model: EmbeddingModel) -> Any:
    from chromadb.errors import NotFoundError

    try:
        return client.get_collection(collection_name(model), None)
    except NotFoundError:
        return None


def _delete_collection(client: Any, model: EmbeddingModel) -> None:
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
    # Chroma's client connects with no timeout, so check first that the server responds.
    response = httpx.get(f"{address}/api/v2/heartbeat", headers=headers, timeout=_CONNECT_SECONDS)
    response.raise_for_status()

    import chromadb

    options = chromadb.config.Settings(anonymized_telemetry=False)
    client: Any = chromadb.HttpClient(address, headers=headers, settings=options)
    set_timeout(client, httpx.Timeout(_CALL_SECONDS, connect=_CONNECT_SECONDS))
    return client
