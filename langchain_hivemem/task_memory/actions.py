"""What a search of an artifact returns.

Asking the developer's model about text of any length, a part at a time.

What each of the model's tools does with an artifact.

The memory tools' names, descriptions and arguments. They are in every prompt, so are short.

Limits are checked by validators, because Claude's strict mode refuses them in a schema.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, field_validator

from langchain_hivemem.core.arguments import whole_number
from langchain_hivemem.core.display import Displayed
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.messages import image_blocks
from langchain_hivemem.messages.llm import PART_CHARACTERS, ChatModel, ask, parts
from langchain_hivemem.messages.tokens import MAX_CHARACTERS_PER_TOKEN, fits, head
from langchain_hivemem.search.passages import Finder, Found
from langchain_hivemem.tables.client import answer_query
from langchain_hivemem.tables.formats import CSV, JSON
from langchain_hivemem.task_memory import exports
from langchain_hivemem.task_memory.archive import Archive
from langchain_hivemem.task_memory.artifact import ArtifactRow
from langchain_hivemem.task_memory.content import Content, from_text
from langchain_hivemem.task_memory.parsed import ParsedArtifact
from langchain_hivemem.utils.batches import batched
from langchain_hivemem.utils.text import printable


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


PageAt = Callable[[int], int | None]

_EXTRACTION_PART = 8000  # Small, because the reply can be as long as the part.
_SUMMARIZE = "Summarize the text in at most 300 words. Keep the key facts, names and figures."
_MERGE = "These summarize consecutive parts of one text. Merge them in at most 300 words."
_ANSWER = "Answer the question from the passages alone. If they do not answer it, say so."
_CITE = " Give the page of each fact; a line such as [Page 3] starts one."
_EXTRACT = (
    "List every record in the text as a JSON array of objects with exactly these keys: {}. "
    "Use null for a value that the text does not give, and [] if it has no record. "
    "Reply with the array alone."
)


def answer(llm: ChatModel, question: str, passages: Sequence[Passage]) -> str:
    ordered = sorted(passages, key=lambda passage: passage.offset)
    material = "\n\n".join(f"<passage>\n{_on_page(p.text, p.page)}\n</passage>" for p in ordered)
    cite = _CITE if ordered[0].page else ""
    return ask(llm, _ANSWER + cite, [f"{material}\n\nQuestion: {question}"])[0]


def summarize(llm: ChatModel, text: str, page_at: PageAt) -> str:
    cite, keep = (_CITE, " Keep the page numbers.") if page_at(0) else ("", "")
    summaries = ask(llm, _SUMMARIZE + cite, _parts(text, PART_CHARACTERS, page_at))
    while len(summaries) > 1:
        # At least two go into each merge, so this ends however long the model's replies are.
        size = max(2, PART_CHARACTERS // (max(map(len, summaries)) + 2))
        groups = batched(summaries, size)
        summaries = ask(llm, _MERGE + keep, ["\n\n".join(group) for group in groups])
    return "".join(summaries)


def extract(
    llm: ChatModel, text: str, fields: Sequence[str], page_at: PageAt
) -> list[dict[str, Any]]:
    instruction = _EXTRACT.format(json.dumps(list(fields), ensure_ascii=False))
    pieces = _parts(text, _EXTRACTION_PART, page_at)
    records: list[dict[str, Any]] = []
    for number, reply in enumerate(ask(llm, instruction, pieces)):
        found = _records(reply, fields)
        if found is None:
            found = _records(ask(llm, instruction, [pieces[number]])[0], fields)
        if found is None:
            raise ArgumentError(
                "the model that extracts did not reply with a JSON array of those fields, twice; "
                "try fewer or plainer fields"
            )
        records += found
    return records


def _parts(text: str, size: int, page_at: PageAt) -> list[str]:
    labelled, offset = [], 0
    for part in parts(text, size):
        offset = text.index(part, offset)
        labelled.append(_on_page(part, page_at(offset)))
        offset += len(part)
    return labelled


def _on_page(text: str, page: int | None) -> str:
    """Return text that names its page, even if it starts in the middle of one."""
    mark = f"[Page {page}]"
    return text if page is None or text.startswith(mark) else f"{mark}\n{text}"


def _records(reply: str, fields: Sequence[str]) -> list[dict[str, Any]] | None:
    """Return the records in a reply, or None if it is cut short or holds something else."""
    try:
        found = json.loads(reply[reply.index("[") : reply.rindex("]") + 1], strict=False)
    except ValueError:
        return None
    if not all(isinstance(record, dict) for record in found):
        return None
    folded = [{key.casefold(): value for key, value in record.items()} for record in found]
    if any(record and record.keys().isdisjoint(map(str.casefold, fields)) for record in folded):
        return None
    return [{name: record.get(name.casefold()) for name in fields} for record in folded if record]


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
        answer = answer_query(
            query, artifact.table_source(), lambda other: open_handle(other).table_source()
        )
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
        return Product(answer(self._model(), question, passages))

    def summarize(self, artifact: ParsedArtifact) -> Product:
        summary = summarize(self._model(), artifact.text(), artifact.page_at)
        return Product(summary or "It is empty.")

    def extract(self, artifact: ParsedArtifact, format: str, fields: list[str]) -> Product:
        names = list(dict.fromkeys(fields))
        records = extract(self._model(), artifact.text(), names, artifact.page_at)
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
    return replace(content, typed_table=typed)


_MAX_FIELDS = 100


class _Handle(BaseModel):
    handle: str


class _Making(_Handle):
    as_handle: bool | None = Field(None, description="Store the result, to save or pass on")


class _Read(_Handle):
    offset: int | None = Field(None, description="In characters; below 0 counts from the end")
    limit: int | None = Field(None, description="In characters")

    @field_validator("limit")
    @classmethod
    def _positive(cls, limit: int | None) -> int | None:
        return None if limit is None else whole_number(limit, "limit", minimum=1)


class _Search(_Handle):
    query: str


class _Sql(_Making):
    query: str


class _Query(_Handle):
    question: str


class _Extract(_Making):
    format: Literal["csv", "json"]
    fields: list[str] = Field(description=f"1 to {_MAX_FIELDS} names")

    @field_validator("fields")
    @classmethod
    def _few(cls, fields: list[str]) -> list[str]:
        if not 0 < len(fields) <= _MAX_FIELDS:
            raise ValueError(f"give 1 to {_MAX_FIELDS} fields")
        return fields

    @field_validator("format", mode="before")
    @classmethod
    def _in_any_case(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value


class _Save(_Handle):
    path: str = Field(description="A relative path that is not taken")


@dataclass(frozen=True)
class Spec:
    description: str
    arguments: type[BaseModel]
    action: Callable[..., Any]
    needs: Literal["llm", "save_dir"] | None = None


TOOLS = {
    "memory_read": Spec(
        "Read a slice of the text, or see the image, behind a hive:// handle.", _Read, Actions.read
    ),
    "memory_search": Spec(
        "Find the passages behind a hive:// handle that best match a query.",
        _Search,
        Actions.search,
    ),
    "memory_sql": Spec(
        "Run one DuckDB SELECT over what is behind a hive:// handle. Its table is `data`, and any "
        "text is `lines` (number, text). To join another handle's table, write 'hive://…' as one.",
        _Sql,
        Actions.sql,
    ),
    "memory_query": Spec(
        "Answer a question from the text behind a hive:// handle.", _Query, Actions.query, "llm"
    ),
    "memory_summarize": Spec(
        "Summarize all the text behind a hive:// handle.", _Making, Actions.summarize, "llm"
    ),
    "memory_extract": Spec(
        "Extract records with the given fields from all the prose behind a hive:// handle.",
        _Extract,
        Actions.extract,
        "llm",
    ),
    "memory_save": Spec(
        "Save the content behind a hive:// handle as a file.", _Save, Actions.save, "save_dir"
    ),
}
