"""Timeouts for Chroma's HTTP client, which has none and takes none."""

from typing import Any

import httpx

from langchain_hivemem.compat.versions import UnsupportedVersion


def set_timeout(client: Any, timeout: httpx.Timeout) -> None:
    session = getattr(getattr(client, "_server", None), "_session", None)
    if not isinstance(session, httpx.Client):
        raise UnsupportedVersion("its client cannot be given a timeout", "chromadb")
    session.timeout = timeout
