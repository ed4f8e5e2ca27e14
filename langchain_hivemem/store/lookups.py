"""Reading the items that a write depends on, and checking at its commit that they still hold."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from langchain_hivemem.database import Transaction
from langchain_hivemem.search import postings
from langchain_hivemem.search.corpus import last_id
from langchain_hivemem.store import filters
from langchain_hivemem.store.entries import Namespace, StoredItem
from langchain_hivemem.store.queries import items
from langchain_hivemem.utils.batches import batched

Found = Mapping[Namespace, list[StoredItem]]

_MAX_CHECKED = 5000


@dataclass(frozen=True)
class Lookup:
    """The items of one namespace that have one of some keys, or one of some texts as `text`."""

    keys: Collection[str] = ()
    texts: Collection[str] = ()

    def finds(self, item: StoredItem) -> bool:
        text = item.value.get("text")
        return item.key in self.keys or (isinstance(text, str) and text in self.texts)


class Outdated(Exception):
    """Another write has changed what a lookup found."""


def look_up(
    tx: Transaction, lookups: Mapping[Namespace, Lookup], now: int
) -> tuple[Found, Callable[[Transaction], None]]:
    """Return what the lookups find, and a check that raises `Outdated` once they would not."""
    found = {namespace: _find(tx, namespace, lookups[namespace], now) for namespace in lookups}
    ids = {item.id for each in found.values() for item in each}
    newest_id = last_id(tx, "store_items")
    # Past this many newer items, looking up again is quicker than checking them under the lock.
    most = max(_MAX_CHECKED, sum(len(one.keys) + len(one.texts) for one in lookups.values()))

    def verify(tx: Transaction) -> None:
        # An item that is written again gets a new id, and ids rise in the order of commits.
        written = items.after(tx, newest_id, most)
        if len(written) == most or items.count_of(tx, ids) != len(ids):
            raise Outdated
        newer = [item_id for item_id, namespace in written if namespace in lookups]
        if any(lookups[item.namespace].finds(item) for item in items.by_id(tx, newer)):
            raise Outdated

    return found, verify


def _find(tx: Transaction, namespace: Namespace, lookup: Lookup, now: int) -> list[StoredItem]:
    stored = items.item_set(tx, [namespace], now, nested=False)
    if not stored.size:
        return []
    found = {item.id: item for item in items.by_key(tx, stored, lookup.keys)}
    tags = {filters.tag(("text",), text) for text in lookup.texts}
    ids = [item_id for _, item_id, _ in postings.of_terms(tx, stored, tags)]
    if lookup.texts:  # Read these directly, because a write must not wait for indexing.
        ids += items.unindexed(tx, stored, lookup.texts)
    for chunk in batched(ids, 2000):
        found |= {item.id: item for item in items.by_id(tx, chunk) if lookup.finds(item)}
    return list(found.values())
