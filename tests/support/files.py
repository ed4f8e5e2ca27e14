"""Looking at what a location left on disk."""

import shutil
import subprocess
import tempfile
from pathlib import Path


def contents(folder):
    """Return the bytes of every file under `folder`, by relative path."""
    # Another process makes the copy: closing a file here would drop SQLite's locks on it.
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch) / "copy"
        subprocess.run([shutil.which("cp"), "-R", folder, copy], check=True)
        files = (path for path in copy.rglob("*") if path.is_file())
        return {str(path.relative_to(copy)): path.read_bytes() for path in files}


def files_holding(folder, text):
    return [name for name, data in contents(folder).items() if text.encode() in data]
