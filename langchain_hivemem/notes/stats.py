"""A count of a project's notes."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime

from langchain_hivemem.conventions.display import Displayed
from langchain_hivemem.notes.note import Note


@dataclass(frozen=True)
class Stats(Displayed):
    """`total`, `by_type` and `by_author` count the notes that are not superseded."""

    project: str
    total: int
    superseded: int
    by_type: dict[str, int]
    by_author: dict[str, int]
    oldest: datetime | None
    newest: datetime | None

    def _cells(self) -> Mapping[str, object]:
        return {
            "project": self.project,
            "notes": self.total,
            "superseded": self.superseded,
            "by type": _counts(self.by_type),
            "by author": _counts(self.by_author),
            "oldest": self.oldest,
            "newest": self.newest,
        }


def count(project: str, newest_first: Iterable[Note]) -> Stats:
    types: Counter[str] = Counter()
    authors: Counter[str] = Counter()
    superseded, oldest, newest = 0, None, None
    for note in newest_first:
        oldest, newest = note.created_at, newest or note.created_at
        if note.superseded_by:
            superseded += 1
        else:
            types[note.type] += 1
            authors[note.author or "unknown"] += 1
    by_type, by_author = dict(types.most_common()), dict(authors.most_common())
    return Stats(project, types.total(), superseded, by_type, by_author, oldest, newest)


def _counts(counts: Mapping[str, int]) -> str | None:
    return ", ".join(f"{name} {number:,}" for name, number in counts.items()) or None
