"""Converting values to the bytes of a row, which are serialized, compressed and maybe encrypted.

An `EncryptedSerializer` is split into its serializer and its cipher, so that a row is compressed
before it is encrypted.

A *plain message* is an instance of a built-in message class that holds only values that msgpack
supports. Plain messages have a faster encoding, because each step passes the whole conversation to
the saver and each run loads all of it. LangGraph's serializer takes about five times as long, in
both directions. Any other message goes through that serializer at each step, and is still stored
once.
"""

import logging
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

import ormsgpack
import zstandard
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import EXT_PYDANTIC_V2, JsonPlusSerializer

from langchain_hivemem.compat import serializer
from langchain_hivemem.compat.checkpoints import is_stock_serializer
from langchain_hivemem.database.cipher import AlteredData, Cipher
from langchain_hivemem.errors import HiveMemError, StorageError
from langchain_hivemem.utils.compression import QUICK, compress, decompress

logger = logging.getLogger(__name__)

Payload = Sequence[Any]
"""A serialized value: the name of its encoding, and its bytes."""

# The encoding of values that LangGraph's serializer rejects, such as very large integers.
_EXTENDED_ENCODING = "hivemem-msgpack"

_MESSAGE_CLASSES: dict[str, type[BaseMessage]] = {
    "human": HumanMessage,
    "ai": AIMessage,
    "tool": ToolMessage,
    "system": SystemMessage,
}
_MESSAGE_KINDS: dict[type, str] = {cls: kind for kind, cls in _MESSAGE_CLASSES.items()}
_MESSAGE_FIELDS = {kind: set(cls.model_fields) for kind, cls in _MESSAGE_CLASSES.items()}
# With no `default` function, these options make packing fail on any value that would be unpacked
# as another type.
_REJECT_LOSSY_TYPES = (
    ormsgpack.OPT_PASSTHROUGH_DATACLASS
    | ormsgpack.OPT_PASSTHROUGH_DATETIME
    | ormsgpack.OPT_PASSTHROUGH_ENUM
    | ormsgpack.OPT_PASSTHROUGH_SUBCLASS
    | ormsgpack.OPT_PASSTHROUGH_UUID
)
_build_message, _extra_fields = serializer.fastest_message_builder()
_unpackb = ormsgpack.unpackb


class UnreadableThread(StorageError):
    """A thread's rows are damaged, or were written with another serializer or key."""


class Unserializable(HiveMemError, TypeError):
    """The serializer does not support a value's type."""


class Undecodable(Exception):
    """Stored bytes cannot be decoded. `Threads` converts this to `UnreadableThread`."""


class _Decoding:
    """Converts errors to `Undecodable`, because a cipher or a serializer may raise anything."""

    _UNRELATED = (Undecodable, HiveMemError, NameError, MemoryError, ImportError, RecursionError)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, self._UNRELATED):
            raise Undecodable(f"{type(error).__name__}: {error}") from error


decoding = _Decoding()
"""Use `with decoding:` around code that decodes stored bytes."""


class Codec:
    """Serializes values and encodes rows with one of LangGraph's serializers.

    In an encrypted location, the location's cipher then encrypts each row, whatever the serializer.
    """

    def __init__(self, serde: SerializerProtocol, location_cipher: Cipher) -> None:
        self.serde, self.location_cipher = serde, location_cipher
        self.encrypts = isinstance(serde, EncryptedSerializer)
        self._cipher = None
        if type(serde) is EncryptedSerializer:
            self._cipher, serde = serde.cipher, serde.serde
        self._inner_serde = serde
        # LangGraph's own serializer is only msgpack for plain values, so those can bypass it.
        # Any other serializer has to see every value.
        self.is_stock = is_stock_serializer(serde)

    @classmethod
    def stock(cls, location_cipher: Cipher) -> "Codec":
        """Return the codec of a saver that was given no serializer."""
        return cls(JsonPlusSerializer(), location_cipher)

    def dumps(self, value: object) -> Payload:
        try:
            encoding, data = self._inner_serde.dumps_typed(value)
        except ormsgpack.MsgpackEncodeError as error:
            if not self.is_stock:
                raise
            try:
                return _EXTENDED_ENCODING, serializer.dumps(value)
            except (ormsgpack.MsgpackEncodeError, RecursionError):
                raise Unserializable(
                    f"a value in the graph's state or config cannot be stored ({error}); make it "
                    "plain data, or pass serde=JsonPlusSerializer(pickle_fallback=True)"
                ) from error
        # The serializer does not copy a bytearray, which the caller could change later.
        return encoding, bytes(data)

    def loads(self, payload: Payload) -> Any:
        with decoding:
            encoding, data = payload
            if encoding == _EXTENDED_ENCODING:
                return serializer.loads(data, self._inner_serde)
            value = self._inner_serde.loads_typed((encoding, data))
            if encoding == "msgpack" and b"model_validate_json" in data:
                ormsgpack.unpackb(data, ext_hook=_check_class, option=ormsgpack.OPT_NON_STR_KEYS)
            return value

    def encode(self, record: object, level: int = QUICK) -> bytes:
        """Return a row's body: a record of plain values, compressed and then maybe encrypted."""
        body = compress(record, level)
        if self._cipher:
            body = ormsgpack.packb(self._cipher.encrypt(body))
        return self.location_cipher.encrypt(body)

    def encode_like(self, record: object, old_body: bytes) -> bytes:
        """Return a body to replace another. The serializer encrypts it only if it did that one."""
        if self._decrypt(old_body).startswith(zstandard.FRAME_HEADER):
            return self.location_cipher.encrypt(compress(record))
        return self.encode(record)

    def decode(self, body: bytes) -> Any:
        """Return the record in a row's body."""
        body = self._decrypt(body)
        with decoding:
            if not body.startswith(zstandard.FRAME_HEADER):
                cipher_name, encrypted = ormsgpack.unpackb(body)
                if self._cipher is None:
                    raise Undecodable(f"it is encrypted with {cipher_name}")
                body = self._cipher.decrypt(cipher_name, encrypted)
            return decompress(body)

    def _decrypt(self, body: bytes) -> bytes:
        try:
            return self.location_cipher.decrypt(body)
        except AlteredData:
            raise Undecodable("an encrypted row is damaged or has been altered") from None


def pack_message(message: Any) -> bytes | None:
    """Return the bytes of a plain message, or None for any other value.

    The saver compares these bytes to find out whether a message has changed. Comparing objects
    would miss a change that was made in place, and `==` treats `1` and `True` as equal.
    """
    kind = _MESSAGE_KINDS.get(type(message))
    return _try_pack((kind, message.__dict__, _extra_fields(message))) if kind else None


def unpack_message(packed: bytes) -> BaseMessage:
    """Return a new message that shares no objects with any other."""
    kind, fields, extra = _unpackb(packed)
    # Another version of langchain-core may have written other fields.
    build = _build_message if fields.keys() == _MESSAGE_FIELDS[kind] else serializer.build_validated
    message: BaseMessage = build(_MESSAGE_CLASSES[kind], fields, extra)
    return message


def pack_group(messages: Sequence[Any]) -> bytes | None:
    """Pack several plain messages in one call, which is four times as fast as `pack_message`."""
    kinds = list(map(_MESSAGE_KINDS.get, map(type, messages)))
    if None in kinds:
        return None
    fields = [message.__dict__ for message in messages]
    return _try_pack((kinds, fields, list(map(_extra_fields, messages))))


def split_group(group: bytes) -> list[bytes]:
    """Return what `pack_message` returns for each message of a group."""
    return list(map(ormsgpack.packb, zip(*_unpackb(group), strict=True)))


def validate_message(packed: bytes) -> tuple[bytes | None, str | None]:
    """Return the bytes of a message after validation, or None if it is not plain, and its id.

    LangGraph's serializer loads a message by passing its fields to the class, which can change
    fields that were assigned without validation. The saver has to return the same message.
    """
    kind, fields, extra = _unpackb(packed)
    try:
        validated = pack_message(serializer.build_validated(_MESSAGE_CLASSES[kind], fields, extra))
    except Exception:  # An invalid message is left to the serializer, which has its own fallback.
        validated = None
    # Returning the same object lets the caller test for a change with `is`.
    return packed if validated == packed else validated, message_id_of(fields)


def message_id_of(message: object) -> str | None:
    """Return the id of a message, which may be an object or a dict."""
    message_id = message.get("id") if isinstance(message, dict) else getattr(message, "id", None)
    return message_id if isinstance(message_id, str) else None


def _try_pack(record: object) -> bytes | None:
    try:
        return ormsgpack.packb(record, None, _REJECT_LOSSY_TYPES)
    except ormsgpack.MsgpackEncodeError:
        return None


def _check_class(code: int, data: bytes) -> None:
    """Warn if a pydantic class is missing, because the serializer then silently returns a dict."""
    content = ormsgpack.unpackb(data, ext_hook=_check_class, option=ormsgpack.OPT_NON_STR_KEYS)
    if code == EXT_PYDANTIC_V2 and not hasattr(sys.modules.get(content[0]), content[1]):
        _warn_once_about_class(f"{content[0]}.{content[1]}")


@cache
def _warn_once_about_class(name: str) -> None:
    logger.warning("%s cannot be imported, so a checkpoint returns its fields as a dict", name)
