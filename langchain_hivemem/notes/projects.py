"""Renaming a project's notes, and noticing that a repository's name has changed."""

import shlex
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from langchain_hivemem.database import Transaction
from langchain_hivemem.database.users import Owner
from langchain_hivemem.notes.attribution import repository_folder
from langchain_hivemem.notes.note import NOTE_ROOTS, notes_namespace, parse_namespace
from langchain_hivemem.store import importing, queries
from langchain_hivemem.store.catalog import Catalog, Entries, Lookup, LookupResults
from langchain_hivemem.store.entries import Address, Namespace, NewItem
from langchain_hivemem.utils.batches import batched

_NOTES_PER_WRITE = 200


def rename_notes(catalog: Catalog, old: str, new: str) -> int:
    """Move every user's notes, and the learning queue, to another project. Return how many notes.

    Each batch is moved in one transaction, so an interrupted call can be repeated.
    """
    with catalog.database.write() as tx:
        tx.run("UPDATE learning_queue SET project = ? WHERE project = ?", new, old)
    with catalog.database.read() as tx:
        namespaces = _note_namespaces(tx, catalog)
    moved = 0
    for namespace in namespaces:
        owner = parse_namespace(namespace)
        if owner is None or owner.project != old:
            continue
        items = importing.read_items(catalog, namespace, catalog.clock.now())
        for batch in batched(items, _NOTES_PER_WRITE):
            _move(catalog, batch, namespace, notes_namespace(owner, new))
            moved += len(batch)
    return moved


def _move(catalog: Catalog, items: Sequence[NewItem], source: Namespace, target: Namespace) -> None:
    """Move items, except those that have been deleted since they were read."""
    by_key = {item.key: item for item in items}

    def plan(stored: LookupResults) -> Entries:
        # An export may have been imported into the new project already.
        existing = {item.key for item in stored[target]}
        entries: dict[Address, NewItem | None] = {}
        for item in stored[source]:
            entries[source, item.key] = None
            if item.key not in existing:
                entries[target, item.key] = replace(
                    by_key[item.key], namespace=target, value=item.value
                )
        return entries

    catalog.revise(dict.fromkeys([source, target], Lookup(by_key)), plan, lambda _: None)


def warn_if_renamed(catalog: Catalog, project: str) -> None:
    """Warn if a repository's project is empty, and one that it may have been called is not.

    The name comes from the remote, so it changes when one is added, moved or removed.
    """
    if catalog.database.lacks_key:
        return
    with catalog.database.read() as tx:
        has_notes = queries.item_set(
            tx, [notes_namespace(Owner(), project)], catalog.clock.now()
        ).size
        if has_notes or tx.one("SELECT 1 FROM threads WHERE history_key = ? LIMIT 1", project):
            return
        owners = filter(None, map(parse_namespace, _note_namespaces(tx, catalog)))
        names = {owner.project for owner in owners}
        sql = "SELECT DISTINCT history_key FROM threads WHERE history_key IS NOT NULL"
        names.update(key for (key,) in tx.all(sql))
    if project in names or not names:
        return
    short_names = {_short_name(project), _short_name(repository_folder(Path.cwd()))}
    for old in sorted(name for name in names if _short_name(name) in short_names):
        warnings.warn(
            f"the project {project!r} is empty, but {old!r} is not; if that was this repository's "
            f"name, run: hivemem rename-project {shlex.quote(old)} {shlex.quote(project)}",
            stacklevel=4,
        )


def _short_name(project: str) -> str:
    return project.rpartition("/")[2].lower()


def _note_namespaces(tx: Transaction, catalog: Catalog) -> list[Namespace]:
    now = catalog.clock.now()
    return [
        namespace for root in NOTE_ROOTS for namespace in queries.list_namespaces(tx, root, now)
    ]
