"""Overviews of a project's notes: their count, and their history."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime

from langchain_hivemem.core.display import Displayed, Listing
from langchain_hivemem.notes.note import Note


@dataclass(frozen=True)
class Stats(Displayed):
    """`total`, `pinned`, `by_type` and `by_author` count the notes that are not superseded.

    `private_left_out` is how many notes of users a count of the shared ones leaves out.
    """

    project: str
    total: int
    superseded: int
    by_type: dict[str, int]
    by_author: dict[str, int]
    oldest: datetime | None
    newest: datetime | None
    pinned: int = 0
    private_left_out: int = 0

    def _cells(self) -> Mapping[str, object]:
        return {
            "project": self.project,
            "notes": self.total,
            "superseded": self.superseded,
            "pinned": self.pinned or None,
            "by type": _counts(self.by_type),
            "by author": _counts(self.by_author),
            "oldest": self.oldest,
            "newest": self.newest,
            "left out": _private(self.private_left_out) if self.private_left_out else None,
        }


class NoteHistory(Listing[Note]):
    """A list of notes that says, when it is displayed, how many private ones it leaves out."""

    private_left_out = 0

    def _repr_html_(self) -> str | None:
        table = super()._repr_html_()
        if not self.private_left_out:
            return table
        return f"{table or ''}<p>Left out: {_private(self.private_left_out)}.</p>"


def count(project: str, newest_first: Iterable[Note], private_left_out: int) -> Stats:
    types: Counter[str] = Counter()
    authors: Counter[str] = Counter()
    superseded, pinned, oldest, newest = 0, 0, None, None
    for note in newest_first:
        oldest, newest = note.created_at, newest or note.created_at
        if note.superseded_by:
            superseded += 1
        else:
            pinned += note.pinned
            types[note.type] += 1
            authors[note.author or "unknown"] += 1
    by_type, by_author = dict(types.most_common()), dict(authors.most_common())
    counts = types.total(), superseded, by_type, by_author
    return Stats(project, *counts, oldest, newest, pinned, private_left_out)


def _private(number: int) -> str:
    return f"{number:,} private {'note' if number == 1 else 'notes'} of users"


def _counts(counts: Mapping[str, int]) -> str | None:
    return ", ".join(f"{name} {number:,}" for name, number in counts.items()) or None
