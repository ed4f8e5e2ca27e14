"""Text to bytes and back."""

import json
from dataclasses import dataclass
from math import inf
from typing import Any

_COMPACT = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))


@dataclass(frozen=True)
class Decoded:
    text: str
    encoding: str


def decode(data: bytes, charset: str | None = None) -> Decoded | None:
    """Read bytes from outside, such as a user's file. Return None if they are not text."""
    from charset_normalizer import from_bytes

    # Left to choose among all encodings, it reads a small German table as Big5.
    encodings = [charset] if charset else ["utf_8", "utf_16", "cp1252"]
    # Its `best()` goes by looks, and takes mixed scripts in valid UTF-8 for Windows-1252.
    # Almost any bytes are valid in that one, so there alone looks tell text from binary data.
    matches = from_bytes(data, cp_isolation=encodings, threshold=inf)
    texts = (one for one in matches if charset or one.encoding != "cp1252" or one.chaos < 0.5)
    match = min(texts, key=lambda one: one.encoding == "cp1252", default=None)
    return None if match is None else Decoded(str(match), match.encoding)


def to_stored(text: str) -> bytes:
    """Encode any Python string for a BLOB column. TEXT cannot hold NUL or a lone surrogate."""
    return text.encode("utf-8", "surrogatepass")


def from_stored(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def printable(text: str) -> str:
    """Return text with `?` for half of a surrogate pair, which DuckDB and providers refuse."""
    return text.encode(errors="replace").decode()


def json_to_stored(value: object) -> bytes:
    return to_stored(_COMPACT.encode(value))


def json_from_stored(data: bytes) -> Any:
    return json.loads(from_stored(data))
