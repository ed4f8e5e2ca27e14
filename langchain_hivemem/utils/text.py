"""Text utilities: decoding files, encoding for storage, normalization, splitting, redaction."""

import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, Literal
from urllib.parse import unquote

_COMPACT_JSON = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))
# A combining mark is never a word character, but the two halfwidth sound marks decompose into one.
_LONG_RUN_OF_MARKS = re.compile(r"((?:[^\w\x00-\u02ff]|[\uff9e\uff9f]){64})")
# The first alternative extends to the last "@", because people do not escape it in passwords.
_PASSWORD = re.compile(r"(://[^:/@]*:)(.*)(?=@)|((?:password|token)\s*=\s*)([^&\s]+)", re.I | re.S)


@dataclass(frozen=True)
class Decoded:
    """Decoded text, and the name of the encoding that was used."""

    text: str
    encoding: str


def decode(data: bytes, charset: str | None = None) -> Decoded | None:
    """Decode external bytes, such as a user's file. Return None if they are not text.

    Without `charset`, the encoding is UTF-8, UTF-16 with a byte-order mark, or Windows-1252. The
    last is only a guess.
    """
    from charset_normalizer import from_bytes

    # With all encodings to choose from, the library reads a small German table as Big5.
    encodings = [charset] if charset else ["utf_8", "utf_16", "cp1252"]
    # `best()` cannot be used. It ranks by `chaos`, which is high for mixed scripts, so it reads
    # valid UTF-8 such as "the →" as Windows-1252. No argument of `from_bytes` changes that ranking.
    matches = from_bytes(data, cp_isolation=encodings, threshold=inf)
    match = min(matches, key=lambda match: match.encoding == "cp1252", default=None)
    # Almost any bytes are valid Windows-1252, so there only `chaos` reveals binary data.
    if match is None or (match.encoding == "cp1252" and not charset and match.chaos >= 0.5):
        return None
    return Decoded(str(match), match.encoding)


def to_stored(text: str) -> bytes:
    """Encode any Python string for a BLOB column. TEXT cannot store NUL or a lone surrogate."""
    return text.encode("utf-8", "surrogatepass")


def from_stored(data: bytes) -> str:
    """Decode the result of `to_stored`."""
    return data.decode("utf-8", "surrogatepass")


def json_to_stored(value: object) -> bytes:
    """Encode a value as compact JSON for a BLOB column."""
    return to_stored(_COMPACT_JSON.encode(value))


def json_from_stored(data: bytes) -> Any:
    """Decode the result of `json_to_stored`."""
    return json.loads(from_stored(data))


def printable(text: str) -> str:
    """Replace each lone surrogate with `?`, because DuckDB and model providers reject them."""
    return text.encode(errors="replace").decode()


def count_text(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 row" or "1,200 rows"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def normalize(form: Literal["NFC", "NFD", "NFKC", "NFKD"], text: str) -> str:
    """Apply `unicodedata.normalize` in linear time.

    Python sorts a run of combining marks in quadratic time, and holds the GIL while it does. So a
    run that is longer than any language needs is normalized in pieces.
    """
    if text.isascii():
        return text
    return "".join(unicodedata.normalize(form, piece) for piece in _LONG_RUN_OF_MARKS.split(text))


def split_spans(
    text: str, size: int, breaks: Sequence[str], overlap: int = 0
) -> Iterator[tuple[int, int]]:
    """Split text into parts of at most `size` characters, and yield each one's start and stop.

    Args:
        breaks: Regular expressions for the places to split at, from best to worst. A part ends
            after the last match of the best one that matches in its second half.
        overlap: If a part ends at the worst kind of break or at none, the next part repeats at
            least this many characters of it. Keep it under a quarter of `size`.
    """
    *good_breaks, worst_break = (re.compile(f"(?s).*(?:{pattern})") for pattern in breaks)
    start = 0
    while len(text) - start > size:
        middle, limit = start + size // 2, start + size
        good_match = next(filter(None, (p.match(text, middle, limit) for p in good_breaks)), None)
        match = good_match or worst_break.match(text, middle, limit)
        stop = match.end() if match else limit
        yield start, stop
        if good_match:
            start = stop
        else:
            earlier_match = worst_break.match(text, stop - 2 * overlap, stop - overlap)
            start = earlier_match.end() if earlier_match else stop - overlap
    yield start, len(text)


def redact(url: str) -> str:
    """Return `url` with its password or token replaced by `***`."""
    return _PASSWORD.sub(lambda match: f"{match[1] or match[3]}***", url)


def redact_message(message: str, url: str) -> str:
    """Remove every part of the password in `url` from a client library's error message."""
    passwords = [match[2] or match[4] or "" for match in _PASSWORD.finditer(url)]
    # A client that misparses the URL quotes pieces of the password as a host, a port or a path.
    pieces = [piece for password in passwords for piece in re.split(r"[@/:?#&=,\s]", password)]
    secrets = {*passwords, *map(unquote, passwords), *pieces} - {""}
    for secret in sorted(secrets, key=len, reverse=True):
        message = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", message)
    return message
