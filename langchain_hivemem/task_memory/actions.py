"""What each of the model's tools does with an artifact."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.messages import image_blocks
from langchain_hivemem.messages.llm import ChatModel
from langchain_hivemem.messages.tokens import MAX_CHARACTERS_PER_TOKEN, fits, head
from langchain_hivemem.search.passages import Finder
from langchain_hivemem.tables.formats import CSV, JSON
from langchain_hivemem.tables.query import answer_query
from langchain_hivemem.task_memory import exports, summaries
from langchain_hivemem.task_memory.archive import Archive
from langchain_hivemem.task_memory.artifact import ArtifactRow
from langchain_hivemem.task_memory.content import Content, from_text
from langchain_hivemem.task_memory.parsed import ParsedArtifact
from langchain_hivemem.task_memory.passages import Passage, passages_of
from langchain_hivemem.utils.text import printable

_MAX_IMAGE_SIDE = 1024
_SHOWN_PASSAGES, _READ_PASSAGES = 3, 12
_READ_WHOLE = 10_000
_FOOTER_TOKENS = 60


@dataclass(frozen=True)
class Product:
    """Text that a tool has made, which the model gets either as it is or by a handle."""

    text: str
    media_type: str = "text/plain"
    remark: str = ""
    """Goes to the model with the text or its handle, unless that is sealed."""
    for_storage: Callable[[], Content] | None = None

    def content(self) -> Content:
        return self.for_storage() if self.for_storage else from_text(self.text, self.media_type)


@dataclass(frozen=True)
class Actions:
    archive: Archive
    finder: Finder
    answer_tokens: int
    llm: ChatModel | None
    save_dir: Path | None
    offered: Sequence[str]
    """The names of the tools that the model has."""

    def read(self, artifact: ParsedArtifact, offset: int | None, limit: int | None) -> Any:
        if artifact.entry.characters is None and artifact.entry.media_type.startswith("image/"):
            return self._picture(artifact.entry)
        total, tokens = artifact.characters, self.answer_tokens - _FOOTER_TOKENS
        start = offset or 0
        if start < 0:
            start = max(total + start, 0)
        if start >= max(total, 1):
            raise ArgumentError(f"offset {start} is past the end; it has {total} characters")
        most = tokens * MAX_CHARACTERS_PER_TOKEN
        text = head(artifact.text(start, start + min(limit or most, most)), tokens)
        stop = start + len(text)
        place = f"characters {start} to {stop} of {total}{_pages(artifact, start, text)}"
        rest = "this is the end" if stop == total else f"next offset: {stop}"
        return f"{printable(text)}\n[{place}; {rest}]"

    def search(self, artifact: ParsedArtifact, query: str) -> Product:
        text = artifact.text()
        found = self.finder.find(artifact.entry.namespace, text, query, _SHOWN_PASSAGES)
        if not found.spans:
            return Product("No passage has those words; try others.")
        room = self.answer_tokens - _FOOTER_TOKENS
        shown = [
            f"[offset {one.offset}{_pages(artifact, one.offset, one.text)}]\n{one.text}"
            for one in passages_of(artifact, text, found)
        ]
        while len(shown) > 1 and not fits("".join(shown), room):
            shown.pop()
        remarks = ["memory_read from an offset shows more."] * ("memory_read" in self.offered)
        if found.unread:
            remarks.append(f"{found.unread:.0%} of the text was searched by its words alone.")
        return Product(head("\n\n".join(shown), room), remark=_bracketed(remarks))

    def sql(
        self, artifact: ParsedArtifact, query: str, open_handle: Callable[[str], ParsedArtifact]
    ) -> Product:
        answer = answer_query(query, artifact.source(), lambda other: open_handle(other).source())
        return Product(
            exports.as_csv([answer.columns, *answer.rows], for_spreadsheets=False),
            remark=_bracketed(answer.doubts if answer.rows else ["No rows.", *answer.doubts]),
            for_storage=partial(_table, answer.columns, answer.rows),
        )

    def query(self, artifact: ParsedArtifact, question: str) -> Product:
        text = artifact.text()
        passages = [Passage(0, text, 1.0, artifact.page_at(0))]
        if len(text) > _READ_WHOLE:
            found = self.finder.find(artifact.entry.namespace, text, question, _READ_PASSAGES)
            passages = passages_of(artifact, text, found)
        if not passages:
            return Product("No passage has the question's words; try others.")
        return Product(summaries.answer(self._model(), question, passages))

    def summarize(self, artifact: ParsedArtifact) -> Product:
        summary = summaries.summarize(self._model(), artifact.text(), artifact.page_at)
        return Product(summary or "It is empty.")

    def extract(self, artifact: ParsedArtifact, format: str, fields: list[str]) -> Product:
        names = list(dict.fromkeys(fields))
        records = summaries.extract(self._model(), artifact.text(), names, artifact.page_at)
        if format == "json":
            return Product(json.dumps(records, ensure_ascii=False), JSON)
        rows = [names, *(list(record.values()) for record in records)]
        return Product(exports.as_csv(rows, for_spreadsheets=True), CSV)

    def save(self, artifact: ParsedArtifact, path: str) -> str:
        assert self.save_dir is not None
        return f"Saved as {exports.save(self.save_dir, path, self.archive.data(artifact.entry))}."

    def _model(self) -> ChatModel:
        assert self.llm is not None
        return self.llm

    def _picture(self, entry: ArtifactRow) -> list[dict[str, Any]]:
        picture = image_blocks.scale_down(self.archive.data(entry), _MAX_IMAGE_SIDE)
        if picture is None:
            raise ArgumentError(f"{entry.handle} is damaged, or too large to show as an image")
        return [picture.block()]


def _pages(artifact: ParsedArtifact, start: int, text: str) -> str:
    if (first := artifact.page_at(start)) is None:
        return ""
    last = artifact.page_at(start + max(len(text) - 1, 0))
    return f", page {first}" if first == last else f", pages {first} to {last}"


def _bracketed(remarks: Sequence[str]) -> str:
    return f"[{head(' '.join(remarks), 150)}]" if remarks else ""


def _table(columns: list[str], rows: Sequence[Sequence[Any]]) -> Content:
    """Return a query's rows as CSV to save, with their own values for other queries and tools."""
    content = from_text(exports.as_csv([columns, *rows], for_spreadsheets=True), CSV)
    typed = (lambda: (exports.as_json(columns, rows), JSON)) if rows else None
    return replace(content, typed=typed)
