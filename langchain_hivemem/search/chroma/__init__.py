"""Chroma as an index of the store's vectors, which are in SQL: embedded, or on a server.

It is given only ids and vectors, because deleted text would stay in its files. It is never asked to
filter with `where`, which takes a hundred times as long as a plain query.
"""

from urllib.parse import urlsplit

from langchain_hivemem import settings
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.utils.text import redact


def resolve_address(chroma: object) -> object:
    """Return a server's URL, a client, or None for the embedded index."""
    if chroma is None:
        chroma = settings.get("chroma")
    if chroma is None or hasattr(chroma, "get_or_create_collection"):
        return chroma
    if isinstance(chroma, str) and _is_http(chroma.strip()):
        return chroma.strip()
    shown = repr(redact(f"://{chroma}" if "://" not in str(chroma) else str(chroma)).lstrip(":/"))
    raise ArgumentError(
        f"chroma is {shown}; it must be a chromadb client or a server's URL such as "
        "http://localhost:8000, with signs in a password percent-encoded"
    )


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_server = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    # An "@" past the host is a password's, cut short by a "/", "?" or "#".
    whole = url.count("@") == parts.netloc.count("@")
    return parts.scheme in ("http", "https") and has_server and whole
