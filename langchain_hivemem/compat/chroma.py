"""What Chroma has no setting for: a timeout for its client, and clean vector files."""

from pathlib import Path
from typing import Any

import httpx

from langchain_hivemem.compat.versions import UnsupportedVersion

_HEADER_BYTES, _COUNT = 100, slice(20, 28)


def set_timeout(client: Any, timeout: httpx.Timeout) -> None:
    session = getattr(getattr(client, "_server", None), "_session", None)
    if not isinstance(session, httpx.Client):
        raise UnsupportedVersion("its client cannot be given a timeout", "chromadb")
    session.timeout = timeout


def clear_unused(segment: Path) -> None:
    """Zero the files of a graph that has no vector on disk yet.

    Chroma fills them with memory that it has not cleared, which holds whatever the process freed:
    an erased user's vectors, or the text of an encrypted thread.
    """
    header = (segment / "header.bin").read_bytes()
    if len(header) == _HEADER_BYTES and not any(header[_COUNT]):
        for file in (segment / "data_level0.bin", segment / "length.bin"):
            if (data := file.read_bytes()).strip(b"\0"):
                with file.open("r+b") as opened:
                    opened.write(bytes(len(data)))
