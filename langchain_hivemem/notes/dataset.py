"""Users' private notes as a `Dataset`: how they are erased and exported."""

from collections.abc import Sequence
from datetime import UTC, datetime

from langchain_hivemem.core.clock import Clock
from langchain_hivemem.core.lifecycle import Record
from langchain_hivemem.core.scope import Selection
from langchain_hivemem.notes.note import as_record, from_item, is_note, of_notes
from langchain_hivemem.store.dataset import ItemDataset
from langchain_hivemem.store.entries import Namespace, StoredItem

_UTC_CLOCK = Clock(lambda: datetime.now(UTC))


class NoteDataset(ItemDataset):
    """The selected user's notes, in every project. Shared notes are never selected."""

    name = "notes"

    def prefixes(self, selection: Selection) -> Sequence[Namespace]:
        is_allowed = selection.user_id is not None and selection.scope.allows(selection)
        return [of_notes(selection.user_id)] if is_allowed else []

    def record_of(self, item: StoredItem) -> Record:
        """Return a note in the form that `hivemem import` reads."""
        if is_note(item):
            return as_record(from_item(item, _UTC_CLOCK))
        # Other code may write to the same namespaces.
        return {"namespace": list(item.namespace), "key": item.key, "value": item.value}
