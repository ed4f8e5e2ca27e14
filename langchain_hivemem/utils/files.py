"""Deleting and replacing files, which Windows refuses while any process has them open."""

import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_RETRY_SECONDS = 5.0
_PAUSE_SECONDS = 0.02


def retry_while_open(change: Callable[[], object]) -> None:
    """Delete or replace files, and give another process a few seconds to close them."""
    deadline = time.monotonic() + _RETRY_SECONDS
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            change()
            return
        time.sleep(_PAUSE_SECONDS)
    change()


def remove_folder(folder: Path) -> None:
    """Delete a folder with its contents, if it exists."""
    if folder.is_dir():
        retry_while_open(lambda: shutil.rmtree(folder))
