"""Chroma, embedded or on a server, as an index of the store's vectors in SQL.

Chroma gets only ids and vectors, because deleted text would stay in its files. Queries never use
its `where` filter, which takes a hundred times as long as a plain query.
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
    if isinstance(chroma, str) and _is_http_url(chroma.strip()):
        return chroma.strip()
    # `redact` finds a password only after "://".
    url = str(chroma) if "://" in str(chroma) else f"://{chroma}"
    shown = repr(redact(url).lstrip(":/"))
    raise ArgumentError(
        f"chroma is {shown}; it must be a chromadb client or a server's URL such as "
        "http://localhost:8000, with special characters in a password percent-encoded"
    )


def _is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_server = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    # An "@" after the host means that a "/", "?" or "#" in the password ended the host early.
    is_login_complete = url.count("@") == parts.netloc.count("@")
    return parts.scheme in ("http", "https") and has_server and is_login_complete
