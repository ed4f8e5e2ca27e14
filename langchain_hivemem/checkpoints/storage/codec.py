"""From values to the bytes of a row: serialized, compressed and, if `serde` says so, encrypted.

The user's `serde` is taken apart, so that a row is compressed before it is encrypted.

A fast form for the usual message: a built-in class that holds only plain values.

Each step hands the saver the whole conversation, and each run asks for all of it. LangGraph's
serializer takes about five times as long as this, in both directions.
"""

import gc
import logging
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import ormsgpack
import zstandard
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import EXT_PYDANTIC_V2

from langchain_hivemem.compat import serializer
from langchain_hivemem.compat.checkpoints import is_stock_serializer
from langchain_hivemem.errors import HiveMemError, StorageError
from langchain_hivemem.utils.compression import QUICK, compress, decompress
from langchain_hivemem.utils.concurrency import guarded

logger = logging.getLogger(__name__)

Typed = Sequence[Any]
"""What a serializer makes of a value: the name of an encoding, and bytes."""

MAGIC = zstandard.FRAME_HEADER
_EXTENDED = "hivemem-msgpack"


class UnreadableThread(StorageError):
    """A thread's rows are damaged, or were written with another serializer or key."""


class Unserializable(HiveMemError, TypeError):
    """A value is of a type that the serializer does not know."""


class Undecodable(Exception):
    """Stored bytes do not give a value. `Threads` names the thread."""


class _Decoding:
    """Around the decoding of stored bytes. A cipher or a serializer may raise anything."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, _NOT_DAMAGE):
            raise Undecodable(f"{type(error).__name__}: {error}") from error


_NOT_DAMAGE = (Undecodable, HiveMemError, NameError, MemoryError, ImportError, RecursionError)
decoding = _Decoding()


class Codec:
    def __init__(self, serde: SerializerProtocol) -> None:
        self.given = serde
        self._cipher, self.encrypts = None, isinstance(serde, EncryptedSerializer)
        if type(serde) is EncryptedSerializer:
            self._cipher, serde = serde.cipher, serde.serde
        self._serde = serde
        # For plain values LangGraph's serializer is msgpack itself. Any other may do more.
        self.is_stock = is_stock_serializer(serde)

    def dumps(self, value: object) -> Typed:
        try:
            encoding, data = self._serde.dumps_typed(value)
        except ormsgpack.MsgpackEncodeError as error:
            if not self.is_stock:
                raise
            try:
                return _EXTENDED, serializer.dumps(value)
            except (ormsgpack.MsgpackEncodeError, RecursionError):
                raise Unserializable(
                    f"a value in the graph's state or config cannot be stored ({error}); make it "
                    "plain data, or pass serde=JsonPlusSerializer(pickle_fallback=True)"
                ) from error
        return encoding, bytes(data)  # A bytearray comes back as itself, and could still change.

    def loads(self, typed: Typed) -> Any:
        with decoding:
            encoding, data = typed
            if encoding == _EXTENDED:
                return serializer.loads(data, self._serde)
            value = self._serde.loads_typed((encoding, data))
            if encoding == "msgpack" and b"model_validate_json" in data:
                ormsgpack.unpackb(data, ext_hook=_check_class, option=ormsgpack.OPT_NON_STR_KEYS)
            return value

    def seal(self, record: object, level: int = QUICK) -> bytes:
        """Return a record of plain values as a row's body."""
        body = compress(record, level)
        return ormsgpack.packb(self._cipher.encrypt(body)) if self._cipher else body

    def unseal(self, body: bytes) -> Any:
        with decoding:
            if not body.startswith(MAGIC):
                cipher_name, encrypted = ormsgpack.unpackb(body)
                if self._cipher is None:
                    raise Undecodable(f"it is encrypted with {cipher_name}")
                body = self._cipher.decrypt(cipher_name, encrypted)
            return decompress(body)


def _check_class(code: int, data: bytes) -> None:
    """Warn of a pydantic object that the serializer has, in silence, returned as a dict."""
    inner = ormsgpack.unpackb(data, ext_hook=_check_class, option=ormsgpack.OPT_NON_STR_KEYS)
    if code == EXT_PYDANTIC_V2 and not hasattr(sys.modules.get(inner[0]), inner[1]):
        _warn_of_missing(f"{inner[0]}.{inner[1]}")


@cache
def _warn_of_missing(name: str) -> None:
    logger.warning("%s cannot be imported, so a checkpoint gives its fields as a dict", name)


_CLASSES: dict[str, type[BaseMessage]] = {
    "human": HumanMessage,
    "ai": AIMessage,
    "tool": ToolMessage,
    "system": SystemMessage,
}
_KINDS: dict[type, str] = {cls: kind for kind, cls in _CLASSES.items()}
_FIELDS = {kind: set(cls.model_fields) for kind, cls in _CLASSES.items()}
# With no `default`, these make packing fail on whatever would not come back as it is.
_ONLY_PLAIN = (
    ormsgpack.OPT_PASSTHROUGH_DATACLASS
    | ormsgpack.OPT_PASSTHROUGH_DATETIME
    | ormsgpack.OPT_PASSTHROUGH_ENUM
    | ormsgpack.OPT_PASSTHROUGH_SUBCLASS
    | ormsgpack.OPT_PASSTHROUGH_UUID
)
_build, _extra_of = serializer.fastest_message_builder()
_unpackb = ormsgpack.unpackb
_RAISED_THRESHOLD = 50_021  # Unlike any that a program would choose.


def pack_message(message: Any) -> bytes | None:
    """Return a message's bytes, or None if it is not plain.

    Equal bytes mean an unchanged message. Comparing objects would miss a change made in place,
    and `==` takes `1` for `True`.
    """
    kind = _KINDS.get(type(message))
    return _packed((kind, message.__dict__, _extra_of(message))) if kind else None


def pack_group(messages: Sequence[Any]) -> bytes | None:
    """As `pack_message`, for several messages in one call, which takes a quarter of the time."""
    kinds = list(map(_KINDS.get, map(type, messages)))
    if None in kinds:
        return None
    return _packed((kinds, [m.__dict__ for m in messages], list(map(_extra_of, messages))))


def split_group(together: bytes) -> list[bytes]:
    """Return what `pack_message` would have given for each message."""
    return list(map(ormsgpack.packb, zip(*_unpackb(together), strict=True)))


def _packed(record: object) -> bytes | None:
    try:
        return ormsgpack.packb(record, None, _ONLY_PLAIN)
    except ormsgpack.MsgpackEncodeError:
        return None


def validate_message(packed: bytes) -> tuple[bytes | None, str | None]:
    """Return a message as LangGraph's serializer would load it, if that is plain, and its id.

    The serializer passes the fields to the class, which may change ones that were assigned.
    """
    kind, fields, extra = _unpackb(packed)
    try:
        loaded = pack_message(serializer.build_validated(_CLASSES[kind], fields, extra))
    except Exception:  # The serializer has its own way with these.
        loaded = None
    return packed if loaded == packed else loaded, id_of(fields)


def id_of(message: object) -> str | None:
    found = message.get("id") if isinstance(message, dict) else getattr(message, "id", None)
    return found if isinstance(found, str) else None


@guarded
def fewer_collections() -> Iterator[None]:
    """Hold back Python's garbage collector while many messages are made.

    Each 150 would start a collection and age the others, and old objects bring on full collections.
    Raising the threshold leaves `gc.enable` and `gc.disable` to the program, and a threshold that
    it sets meanwhile stays. Of threads that overlap here, only one that raised it puts it back.
    """
    usual = gc.get_threshold()[0]
    raises = 0 < usual < _RAISED_THRESHOLD
    try:
        if raises:
            gc.set_threshold(_RAISED_THRESHOLD)
        yield
    finally:
        if raises and gc.get_threshold()[0] == _RAISED_THRESHOLD:
            gc.set_threshold(usual)


def unpack_message(packed: bytes) -> BaseMessage:
    """Return a new message that shares nothing with any other."""
    kind, fields, extra = _unpackb(packed)
    # Another version of langchain-core may have written other fields.
    build = _build if fields.keys() == _FIELDS[kind] else serializer.build_validated
    message: BaseMessage = build(_CLASSES[kind], fields, extra)
    return message
