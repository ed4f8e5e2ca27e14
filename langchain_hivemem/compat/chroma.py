"""Workarounds for two things that Chroma cannot configure: timeouts and zeroed index files."""

from pathlib import Path
from typing import Any

import httpx

from langchain_hivemem.errors import UnsupportedVersion

# The size of an HNSW index's header, and the position of the vector count in it.
_HEADER_BYTES = 100
_VECTOR_COUNT = slice(20, 28)


def set_timeout(client: Any, timeout: httpx.Timeout) -> None:
    """Set the timeout of a Chroma HTTP client's requests."""
    session = getattr(getattr(client, "_server", None), "_session", None)
    if not isinstance(session, httpx.Client):
        raise UnsupportedVersion("its client cannot be given a timeout", "chromadb")
    session.timeout = timeout


def zero_empty_index(segment: Path) -> None:
    """Zero the files of an HNSW index that has no vectors on disk yet.

    Chroma fills those files from uninitialized memory. It can contain anything that the process has
    freed, such as an erased user's vectors or the text of an encrypted thread.
    """
    header = (segment / "header.bin").read_bytes()
    if len(header) == _HEADER_BYTES and not any(header[_VECTOR_COUNT]):
        for file in (segment / "data_level0.bin", segment / "length.bin"):
            if (data := file.read_bytes()).strip(b"\0"):
                with file.open("r+b") as stream:
                    stream.write(bytes(len(data)))
