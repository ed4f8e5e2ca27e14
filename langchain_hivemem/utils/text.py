"""Text to bytes and back.

Unicode normalization in linear time.

Keeping the passwords in URLs out of messages and logs.
"""

import json
import re
import unicodedata
from dataclasses import dataclass
from math import inf
from typing import Any, Literal
from urllib.parse import unquote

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


# Python sorts each run of combining marks in quadratic time, and holds the GIL meanwhile. A mark is
# never a word character, but the two halfwidth sound marks decompose into marks.
_LONG_RUN = re.compile(r"((?:[^\w\x00-\u02ff]|[\uff9e\uff9f]){64})")


def normalize(form: Literal["NFC", "NFD", "NFKC", "NFKD"], text: str) -> str:
    """As `unicodedata.normalize`, but a run of marks that no language has is sorted in pieces."""
    if text.isascii():
        return text
    return "".join(unicodedata.normalize(form, piece) for piece in _LONG_RUN.split(text))


# The first form reaches to the last "@", because people leave that sign unescaped in passwords.
_PASSWORD = re.compile(r"(://[^:/@]*:)(.*)(?=@)|((?:password|token)\s*=\s*)([^&\s]+)", re.I | re.S)


def redact(url: str) -> str:
    """Return `url` with `***` for its password."""
    return _PASSWORD.sub(lambda found: f"{found[1] or found[3]}***", url)


def redact_message(message: str, url: str) -> str:
    """Return a client library's `message` without any part of the password in `url`."""
    passwords = [found[2] or found[4] or "" for found in _PASSWORD.finditer(url)]
    # A client that misreads the URL quotes pieces of the password as a host, a port or a path.
    pieces = [piece for password in passwords for piece in re.split(r"[@/:?#&=,\s]", password)]
    for secret in sorted({*passwords, *map(unquote, passwords), *pieces} - {""}, key=len)[::-1]:
        message = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", message)
    return message
