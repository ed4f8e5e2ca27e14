"""A note's project, owner, author and session, and the defaults that git and the process give."""

import getpass
import os
import re
import secrets
import subprocess
from dataclasses import dataclass
from pathlib import Path

from langchain_hivemem import settings
from langchain_hivemem.core.arguments import identifier
from langchain_hivemem.utils.text import normalize, printable

AGENT = "agent"
"""The default author of what is learned, or saved in a user's run."""

_GIT_TIMEOUT_SECONDS = 5
_MAX_LOCAL_CLONES = 5  # How long a chain of clones of local folders is followed.
# Matches "scheme://login@host:port/path" and "login@host:path". A host has two characters or more,
# so that a Windows drive letter is not mistaken for one.
_REMOTE_URL = re.compile(
    r"(?!file:)[\w+]+://(?:.*@)?(?P<host>[^/:]+)(?::\d*)?/(?P<path>.+)"
    r"|(?!file:)(?:[^/]*@)?(?P<scp_host>[^/:]{2,}):(?P<scp_path>.+)"
)

_sessions_by_pid: dict[int, str] = {}


@dataclass(frozen=True)
class Attribution:
    """The values that a new note gets, unless an imported record has its own."""

    project: str
    user_id: str | None
    tenant_id: str | None
    author: str
    session: str


def resolve_project(project: str | None) -> str:
    """Return the project from the argument, the setting or the git repository, in that order."""
    if project is None:
        project = settings.get("project") or _repository_name(Path.cwd())
    return identifier(project, "project")


def is_from_repository(project: str | None) -> bool:
    """Return whether `resolve_project` takes the name from git."""
    return project is None and not settings.get("project")


def repository_folder(folder: Path) -> str:
    """Return the name that a repository has while it has no remote."""
    common_dir = _run_git(folder, "rev-parse", "--git-common-dir")
    return _clean_name((folder / common_dir).resolve().parent.name if common_dir else folder.name)


def default_author(folder: Path) -> str:
    """Return git's `user.name` in `folder`, or else the login name."""
    try:
        return _clean_name(_run_git(folder, "config", "user.name") or getpass.getuser())
    except (KeyError, OSError):  # A container's user may have no name.
        return "unknown"


def default_session() -> str:
    """Return `$HIVEMEM_SESSION`, or else a random id that is fixed for this process."""
    process_session = _sessions_by_pid.setdefault(os.getpid(), secrets.token_hex(6))
    return os.environ.get("HIVEMEM_SESSION") or process_session


def _repository_name(folder: Path) -> str:
    """Return a name for the repository that is the same in all of its clones and worktrees.

    The name is its remote, such as "github.com/acme/news", or else the name of its main folder.
    """
    for _ in range(_MAX_LOCAL_CLONES):
        if not (common_dir := _run_git(folder, "rev-parse", "--git-common-dir")):
            break
        repository = (folder / common_dir).resolve()
        folder = repository.parent if repository.name == ".git" else repository
        if not (url := _remote_url(folder)):
            break
        if match := _REMOTE_URL.fullmatch(url):
            host, path = match["host"] or match["scp_host"], match["path"] or match["scp_path"]
            return f"{host}/{path.strip('/').removesuffix('.git')}".lower()
        # A clone of a local folder belongs to the same project as that folder.
        folder = (folder / url.removeprefix("file://")).resolve()
    return _clean_name(folder.name.removesuffix(".git") or "default")


def _remote_url(folder: Path) -> str | None:
    """Return the URL of the remote named "origin", or else of the first remote."""
    output = _run_git(folder, "config", "--local", "--get-regexp", r"^remote\..*\.url$")
    urls: dict[str, str] = {}
    for line in output.splitlines():
        key, _, url = line.partition(" ")
        urls.setdefault(key, url)
    return urls.get("remote.origin.url") or next(iter(urls.values()), None)


def _run_git(folder: Path, *arguments: str) -> str:
    """Return git's output, or "" if git fails or is not installed."""
    try:
        result = subprocess.run(
            ["git", *arguments],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_TIMEOUT_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return os.fsdecode(result.stdout).strip()


def _clean_name(name: str) -> str:
    # macOS and Linux may encode the same accented folder name in different ways.
    return normalize("NFC", printable(name))
