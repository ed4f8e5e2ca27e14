"""Windows' documented behavior, imposed on a Linux process. Each function lasts until it exits."""

import errno
import os
import sys
import time
from contextlib import suppress
from pathlib import Path


def lock_open_files():
    """Refuse to delete, rename or replace a file that any process has open."""

    def check(event, arguments):
        if event == "os.remove":
            name, folder = arguments
            paths = [name if folder == -1 else Path(f"/proc/self/fd/{folder}", name)]
        else:
            paths = arguments[:2] if event == "os.rename" else []
        for path in map(os.path.realpath, paths):
            if not path.endswith(".lock") and path in open_files():
                raise PermissionError(errno.EACCES, "The file is used by another process", path)

    sys.addaudithook(check)


def open_files():
    files = set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            for link in (process / "fd").iterdir():
                with suppress(OSError):
                    files.add(str(link.readlink()))
    return files


def coarsen_clock():
    """Advance the system time only 64 times a second. Call it before importing the package."""
    time_ns, tick = time.time_ns, 15_625_000
    time.time_ns = lambda: time_ns() // tick * tick
    time.time = lambda: time.time_ns() / 1e9


def limit_local_time():
    """Refuse local times before 1970 and after 3000. Call it before importing the package."""
    localtime = time.localtime

    def limited(seconds=None):
        if seconds is not None and not 0 <= seconds < 32_535_216_000:
            raise OSError(errno.EINVAL, "Invalid argument")
        return localtime(seconds)

    time.localtime = limited
    # Only the pure Python `datetime` calls `time.localtime`.
    sys.modules.pop("datetime", None)
    sys.modules["_datetime"] = None
