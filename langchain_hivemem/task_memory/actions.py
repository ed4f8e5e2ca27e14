"""What each of the model's tools does with an artifact."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from langchain_hivemem.conventions.text import printable
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.messages import image_blocks
from langchain_hivemem.messages.llm import ChatModel
from langchain_hivemem.messages.tokens import MAX_CHARACTERS_PER_TOKEN, fits, head
from langchain_hivemem.search.passages import Finder
from langchain_hivemem.tables.query import run_query
from langchain_hivemem.task_memory import exports, summaries
from langchain_hivemem.task_memory.archive import Archive
from langchain_hivemem.task_memory.artifact import ArtifactRow
from langchain_hivemem.task_memory.content import CSV, JSON
from langchain_hivemem.task_memory.passages import Passage, passages_of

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
    for_storage: Callable[[], str] | None = None


@dataclass(frozen=True)
class Actions:
    archive: Archive
    finder: Finder
    answer_tokens: int
    llm: ChatModel | None
    save_dir: Path | None

    def read(self, entry: ArtifactRow, offset: int | None, limit: int | None) -> Any:
        if entry.characters is None:
            return self._picture(entry)
        total, tokens = entry.characters, self.answer_tokens - _FOOTER_TOKENS
        start = offset or 0
        if start < 0:
            start = max(total + start, 0)
        if start >= max(total, 1):
            raise ArgumentError(f"offset {start} is past the end; it has {total} characters")
        most = tokens * MAX_CHARACTERS_PER_TOKEN
        text = head(self.archive.text(entry, start, start + min(limit or most, most)), tokens)
        stop = start + len(text)
        rest = "this is the end" if stop == total else f"next offset: {stop}"
        return f"{printable(text)}\n[characters {start} to {stop} of {total}; {rest}]"

    def search(self, entry: ArtifactRow, query: str) -> Product:
        text = self.archive.text(entry)
        found = self.finder.find(entry.namespace, text, query, _SHOWN_PASSAGES)
        if not found.spans:
            return Product("No passage has those words; try others.")
        room = self.answer_tokens - _FOOTER_TOKENS
        shown = [
            f"[offset {passage.offset}]\n{passage.text}" for passage in passages_of(text, found)
        ]
        while len(shown) > 1 and not fits("".join(shown), room):
            shown.pop()
        remark = "memory_read from an offset shows more."
        if found.unread:
            remark += f" {found.unread:.0%} of the text was searched by its words alone."
        return Product(head("\n\n".join(shown), room), remark=f"[{remark}]")

    def sql(self, entry: ArtifactRow, query: str) -> Product:
        answer = run_query(self.archive.text(entry), query)
        rows = [answer.columns, *answer.rows]
        notes = answer.doubts if answer.rows else ["No rows.", *answer.doubts]
        return Product(
            exports.as_csv(rows, for_spreadsheets=False),
            CSV,
            remark=f"[{head(' '.join(notes), 150)}]" if notes else "",
            for_storage=lambda: exports.as_csv(rows, for_spreadsheets=True),
        )

    def query(self, entry: ArtifactRow, question: str) -> Product:
        text = self.archive.text(entry)
        passages = [Passage(0, text, 1.0)]
        if len(text) > _READ_WHOLE:
            passages = passages_of(
                text, self.finder.find(entry.namespace, text, question, _READ_PASSAGES)
            )
        if not passages:
            return Product("No passage has the question's words; try others.")
        return Product(summaries.answer(self._model(), question, passages))

    def summarize(self, entry: ArtifactRow) -> Product:
        return Product(
            summaries.summarize(self._model(), self.archive.text(entry)) or "It is empty."
        )

    def extract(self, entry: ArtifactRow, format: str, fields: list[str]) -> Product:
        names = list(dict.fromkeys(fields))
        records = summaries.extract(self._model(), self.archive.text(entry), names)
        if format == "json":
            return Product(json.dumps(records, ensure_ascii=False), JSON)
        rows = [names, *(list(record.values()) for record in records)]
        return Product(exports.as_csv(rows, for_spreadsheets=True), CSV)

    def save(self, entry: ArtifactRow, path: str) -> str:
        assert self.save_dir is not None
        return f"Saved as {exports.save(self.save_dir, path, self.archive.data(entry))}."

    def _model(self) -> ChatModel:
        assert self.llm is not None
        return self.llm

    def _picture(self, entry: ArtifactRow) -> list[dict[str, Any]]:
        if not entry.media_type.startswith("image/"):
            raise entry.not_text()
        picture = image_blocks.scale_down(self.archive.data(entry), _MAX_IMAGE_SIDE)
        if picture is None:
            raise ArgumentError(f"{entry.handle} is damaged, or too large to show as an image")
        return [picture.block()]
