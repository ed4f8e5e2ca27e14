"""What a search of an artifact returns."""

from collections.abc import Mapping
from dataclasses import dataclass

from langchain_hivemem.conventions.display import Displayed
from langchain_hivemem.search.passages import Found


@dataclass(frozen=True)
class Passage(Displayed):
    """A part of an artifact's text, which starts at the character `offset`."""

    offset: int
    text: str
    score: float

    def _cells(self) -> Mapping[str, object]:
        return {"offset": self.offset, "score": self.score, "text": self.text}


def passages_of(text: str, found: Found) -> list[Passage]:
    return [Passage(start, text[start:stop], score) for (start, stop), score in found.spans.items()]
