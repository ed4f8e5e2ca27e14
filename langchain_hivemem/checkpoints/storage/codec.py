"""The user's `serde`, taken apart so that rows are compressed before they are encrypted."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import ormsgpack
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import EXT_PYDANTIC_V2, JsonPlusSerializer

from langchain_hivemem.checkpoints.storage import compression
from langchain_hivemem.errors import HiveMemError, StorageError

logger = logging.getLogger(__name__)

Typed = Sequence[Any]
"""What a serializer makes of a value: the name of an encoding, and bytes."""


class UnreadableThread(StorageError):
    """A thread's rows are damaged, or were written with another serializer or key."""


class Codec:
    """Make one for each call: LangGraph swaps `serde` on copies of a saver, for its allowlist."""

    def __init__(self, serde: SerializerProtocol) -> None:
        self._cipher = None
        if type(serde) is EncryptedSerializer:
            self._cipher, serde = serde.cipher, serde.serde
        self._serde = serde
        # For plain values LangGraph's serializer is msgpack itself. Any other may do more.
        self.is_stock = type(serde) is JsonPlusSerializer and not serde._custom_unpack_ext_hook

    def dumps(self, value: object) -> Typed:
        encoding, data = self._serde.dumps_typed(value)
        return encoding, bytes(data)  # A bytearray comes back as itself, and could still change.

    def loads(self, typed: Typed) -> Any:
        encoding, data = typed
        value = self._serde.loads_typed((encoding, data))
        if encoding == "msgpack" and b"model_validate_json" in data:
            ormsgpack.unpackb(data, ext_hook=_check_class, option=ormsgpack.OPT_NON_STR_KEYS)
        return value

    def seal(self, record: object, level: int = 3) -> bytes:
        """Return a record of plain values as a row's body."""
        body = compression.compress(record, level)
        return ormsgpack.packb(self._cipher.encrypt(body)) if self._cipher else body

    def unseal(self, body: bytes) -> Any:
        if not body.startswith(compression.MAGIC):
            cipher_name, encrypted = ormsgpack.unpackb(body)
            if self._cipher is None:
                raise ValueError(f"it is encrypted with {cipher_name}")
            body = self._cipher.decrypt(cipher_name, encrypted)
        return compression.decompress(body)


@contextmanager
def decoding(thread_id: str) -> Iterator[None]:
    """Name the thread in whatever error its rows cause. A cipher may raise anything."""
    try:
        yield
    except HiveMemError:
        raise
    except Exception as error:
        raise UnreadableThread(
            f"thread {thread_id!r} cannot be read ({type(error).__name__}: {error}); open it with "
            "the serde and key that wrote it or, if this goes on, restore a backup or delete it"
        ) from error


def _check_class(code: int, data: bytes) -> None:
    """Warn of a pydantic object that the serializer has, in silence, returned as a dict."""
    inner = ormsgpack.unpackb(data, ext_hook=_check_class, option=ormsgpack.OPT_NON_STR_KEYS)
    if code == EXT_PYDANTIC_V2 and not hasattr(sys.modules.get(inner[0]), inner[1]):
        _warn_of_missing(f"{inner[0]}.{inner[1]}")


@cache
def _warn_of_missing(name: str) -> None:
    logger.warning("%s cannot be imported, so a checkpoint gives its fields as a dict", name)
