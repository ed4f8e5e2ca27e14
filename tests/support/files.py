"""Looking at what a location left on disk."""

import re
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import zstandard

from langchain_hivemem.utils import compression


def contents(folder):
    """Return the bytes of every file under `folder`, by relative path."""
    # Another process makes the copy: closing a file here would drop SQLite's locks on it.
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch) / "copy"
        subprocess.run([shutil.which("cp"), "-R", folder, copy], check=True)
        files = (path for path in copy.rglob("*") if path.is_file())
        return {str(path.relative_to(copy)): path.read_bytes() for path in files}


def files_holding(folder, text):
    """Return the files in which `text` stands, as it is or in a small compressed row."""
    return [
        name
        for name, data in contents(folder).items()
        if any(text.encode() in found for found in (data, *decompressed(data)))
    ]


def decompressed(data):
    decompressor = zstandard.ZstdDecompressor(compression.DICTIONARY)
    for frame in re.finditer(re.escape(zstandard.FRAME_HEADER), data):
        with suppress(zstandard.ZstdError):
            yield decompressor.decompressobj().decompress(
                data[frame.start() : frame.start() + 4096]
            )
