"""Chroma on a server, which any number of machines can sync at the same time.

They need no lock, because applying a change twice is harmless and the position is recorded after
the writes. At worst a removed vector stays in Chroma, but every result is checked against SQL.

Chroma's client has no timeout, and one that the user passed is not ours to configure. So each
request runs in a thread, which is left behind if the server stalls.
"""

import os
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from time import monotonic
from typing import Any
from urllib.parse import unquote, urlsplit

import chromadb
import httpx
from chromadb.errors import InternalError, NotFoundError

from langchain_hivemem.compat.chroma import set_timeout
from langchain_hivemem.database import Database
from langchain_hivemem.errors import HiveMemError
from langchain_hivemem.search.chroma.index import (
    BATCH_SIZE,
    ChromaCallFailed,
    ChromaIndex,
    ChromaUnavailable,
    OpenCollection,
    collection_options,
)
from langchain_hivemem.search.chroma.shards import Shard
from langchain_hivemem.search.vectors import Position
from langchain_hivemem.utils.concurrency import call_with_timeout
from langchain_hivemem.utils.text import redact, redact_message

_CONNECT_SECONDS = 3
_CALL_SECONDS = 30
_SEARCH_SECONDS = 5  # This is for all of a search's requests, but each gets the minimum.
_MIN_CALL_SECONDS = 1
# Chroma Cloud's limit on the records in a request or a response. Servers do not announce it.
_CLOUD_MAX_RECORDS = 300
_COLLECTIONS_PER_PAGE = 100
_NETWORK_ERRORS = (httpx.TransportError, TimeoutError)


class ServerIndex(ChromaIndex):
    """Collections on a server, given its URL or a `chromadb` client."""

    small_batch = _CLOUD_MAX_RECORDS

    def __init__(self, chroma: Any) -> None:
        self._url = chroma if isinstance(chroma, str) else ""
        self._supplied_client = None if self._url else chroma
        self._clients: dict[int, Any] = {}  # By process id, because a fork must not share a socket.
        self.name = redact(self._url) or "the given Chroma client"
        self._max_records = BATCH_SIZE

    @contextmanager
    def open(self, name: str, *, wait: bool = False) -> Iterator[OpenCollection]:
        with self._client(None if wait else monotonic() + _SEARCH_SECONDS) as client:
            yield _Collection(client, name, self._max_records)

    def names(self) -> list[str]:
        names: list[str] = []
        with self._client() as client:
            while page := client.list_collections(_COLLECTIONS_PER_PAGE, len(names)):
                names += [collection.name for collection in page]
        return names

    def is_intact(self, database: Database, shard: Shard) -> bool:
        with self.open(shard.name) as opened:
            count = opened.collection.count()
        with database.read() as tx:
            return count >= shard.count(tx, opened.position or Position())

    def drop(self, name: str) -> None:
        with self._client() as client:
            _delete_collection(client, name)

    def close(self) -> None:
        if client := self._clients.pop(os.getpid(), None):
            client.close()

    @contextmanager
    def _client(self, deadline: float | None = None) -> Iterator[Any]:
        """Yield a connected client whose calls time out, and convert their errors."""
        client = self._supplied_client or self._clients.get(os.getpid())
        try:
            if client is None:
                connected = _call(deadline, _connect, self._url)
                client = self._clients.setdefault(os.getpid(), connected)
            yield _Timed(client, deadline)
        except HiveMemError:
            raise
        except Exception as error:
            reached = client is not None and not isinstance(error, _NETWORK_ERRORS)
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
        was_limited = self._max_records == _CLOUD_MAX_RECORDS
        self._max_records = _CLOUD_MAX_RECORDS
        return was_limited and not isinstance(error, InternalError | NotFoundError)


class _Timed:
    """A Chroma client or collection whose methods time out."""

    def __init__(self, target: object, deadline: float | None) -> None:
        self._target, self._deadline = target, deadline

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._target, name)
        return partial(_call, self._deadline, value) if callable(value) else value


def _call(deadline: float | None, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    seconds = _CALL_SECONDS if deadline is None else max(deadline - monotonic(), _MIN_CALL_SECONDS)
    result = call_with_timeout(seconds, partial(method, *args, **kwargs))
    return _Timed(result, deadline) if isinstance(result, chromadb.Collection) else result


class _Collection(OpenCollection):
    def __init__(self, client: Any, name: str, max_records: int) -> None:
        self._client, self._name, self.max_records = client, name, max_records
        if (existing := _find_collection(client, name)) is None:
            self._create()
        else:
            self.collection = existing
        # The position is stored as text, because numbers in metadata may be rounded to floats.
        recorded = str((self.collection.metadata or {}).get("position", ""))
        self.position = Position(*map(int, recorded.split()))

    def reset(self) -> None:
        _delete_collection(self._client, self._name)
        self._create()
        self.position = Position()

    @contextmanager
    def updating_to(self, position: Position) -> Iterator[None]:
        yield
        self.collection.modify(metadata={"position": f"{position.id} {position.stamp}"})
        self.position = position

    def _create(self) -> None:
        self.collection = self._client.get_or_create_collection(**collection_options(self._name))


def _find_collection(client: Any, name: str) -> Any:
    try:
        return client.get_collection(name, None)
    except NotFoundError:
        return None


def _delete_collection(client: Any, name: str) -> None:
    with suppress(NotFoundError):
        client.delete_collection(name)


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

    options = chromadb.config.Settings(anonymized_telemetry=False)
    client: Any = chromadb.HttpClient(address, headers=headers, settings=options)
    set_timeout(client, httpx.Timeout(_CALL_SECONDS, connect=_CONNECT_SECONDS))
    return client
