"""What a search of an artifact returns."""

from collections.abc import Mapping
from dataclasses import dataclass

from langchain_hivemem.core.display import Displayed
from langchain_hivemem.search.passages import Found
from langchain_hivemem.task_memory.parsed import ParsedArtifact


@dataclass(frozen=True)
class Passage(Displayed):
    """A part of an artifact's `readable` text, which starts at the character `offset`."""

    offset: int
    text: str
    score: float
    page: int | None = None
    """The page of a PDF on which it starts."""

    def _cells(self) -> Mapping[str, object]:
        page = {"page": self.page} if self.page else {}
        return {"offset": self.offset, **page, "score": self.score, "text": self.text}


def passages_of(artifact: ParsedArtifact, text: str, found: Found) -> list[Passage]:
    return [
        Passage(start, text[start:stop], score, artifact.page_at(start))
        for (start, stop), score in found.spans.items()
    ]
