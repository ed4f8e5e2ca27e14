"""The project, the author and the session of a note, when nobody names them."""

import getpass
import os
import re
import secrets
import subprocess
from pathlib import Path

from langchain_hivemem import settings
from langchain_hivemem.core.arguments import identifier
from langchain_hivemem.utils.text import normalize, printable

_GIT_SECONDS = 5
_MAX_CLONE_HOPS = 5
# "scheme://login@host:port/path" and "login@host:path". A drive's one letter is no host.
_REMOTE = re.compile(
    r"(?!file:)[\w+]+://(?:.*@)?(?P<host>[^/:]+)(?::\d*)?/(?P<path>.+)"
    r"|(?!file:)(?:[^/]*@)?(?P<scp_host>[^/:]{2,}):(?P<scp_path>.+)"
)
_sessions: dict[int, str] = {}


def resolve_project(project: str | None) -> str:
    """Return the project that was given, or else the setting, or else the git repository's."""
    if project is None:
        project = settings.get("project") or project_at(Path.cwd())
    return identifier(project, "project")


def project_at(folder: Path) -> str:
    """Name the repository at `folder` alike in all of its clones and worktrees.

    That is its remote, as in "github.com/acme/news", or else the name of its main folder.
    """
    for _ in range(_MAX_CLONE_HOPS):
        if not (shared := _git(folder, "rev-parse", "--git-common-dir")):
            break
        repository = (folder / shared).resolve()
        folder = repository.parent if repository.name == ".git" else repository
        if not (url := _remote_url(folder)):
            break
        if found := _REMOTE.fullmatch(url):
            host, path = found["host"] or found["scp_host"], found["path"] or found["scp_path"]
            return f"{host}/{path.strip('/').removesuffix('.git')}".lower()
        # A clone of a folder is the project that the folder is.
        folder = (folder / url.removeprefix("file://")).resolve()
    return _storable(folder.name.removesuffix(".git") or "default")


def author(folder: Path) -> str:
    """Return git's `user.name` at `folder`, or else the login name."""
    try:
        return _storable(_git(folder, "config", "user.name") or getpass.getuser())
    except (KeyError, OSError):  # A container's user may have no name.
        return "unknown"


def session() -> str:
    own = _sessions.setdefault(os.getpid(), secrets.token_hex(6))
    return os.environ.get("HIVEMEM_SESSION") or own


def _remote_url(folder: Path) -> str | None:
    lines = _git(folder, "config", "--local", "--get-regexp", r"^remote\..*\.url$").splitlines()
    urls = dict(line.partition(" ")[::2] for line in reversed(lines))
    return urls.get("remote.origin.url") or (lines[0].partition(" ")[2] if lines else None)


def _git(folder: Path, *arguments: str) -> str:
    """Return what git prints, or "" if it fails or is not installed."""
    try:
        done = subprocess.run(
            ["git", *arguments],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return os.fsdecode(done.stdout).strip()


def _storable(name: str) -> str:
    # macOS and Linux may spell one accented folder name in two ways.
    return normalize("NFC", printable(name))
