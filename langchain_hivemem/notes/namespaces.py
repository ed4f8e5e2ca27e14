"""The namespaces of the store that hold notes."""

import re
from urllib.parse import unquote

from langchain_hivemem.store.namespaces import Namespace

_SHARED = "notes"
# A root of their own, so that a search of the store under "notes" finds nobody's private notes.
_PRIVATE = "user_notes"


def of_notes(user_id: str | None, project: str | None = None) -> Namespace:
    """Return where a user's notes, or the shared ones, are kept: for a project, or for all."""
    root = (_SHARED,) if user_id is None else (_PRIVATE, _escaped(user_id))
    return root if project is None else (*root, _escaped(project))


def of_all_users() -> Namespace:
    return (_PRIVATE,)


def of_all_notes() -> tuple[Namespace, ...]:
    return (_SHARED,), (_PRIVATE,)


def owner(namespace: Namespace) -> tuple[str | None, str] | None:
    """Return the user and the project whose notes a namespace holds, if it holds notes."""
    if namespace[:-1] == (_SHARED,):
        return None, unquote(namespace[1])
    if namespace[:-2] == (_PRIVATE,):
        return unquote(namespace[1]), unquote(namespace[2])
    return None


def _escaped(text: str) -> str:
    return re.sub("[%.]", lambda found: f"%{ord(found[0]):X}", text)
