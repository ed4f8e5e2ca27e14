"""What each memory tool does with an artifact.

`TOOLS`, at the end, gives each tool's name, description, arguments and method of `Actions`.
`tools.py` turns these into LangChain tools, and handles access, sealing and errors.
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
from langchain_hivemem.core.stored_records import stored_record
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.messages import image_blocks
from langchain_hivemem.messages.llm import CHUNK_CHARACTERS, ChatModel, ask_each, split_text
from langchain_hivemem.messages.tokens import (
    MAX_CHARACTERS_PER_TOKEN,
    fits_in_tokens,
    truncate_to_tokens,
)
from langchain_hivemem.search.passages import PassageFinder, PassageMatches
from langchain_hivemem.tables.client import answer_query
from langchain_hivemem.tables.formats import CSV, JSON
from langchain_hivemem.task_memory import exports
from langchain_hivemem.task_memory.archive import Archive
from langchain_hivemem.task_memory.artifact import ArtifactRow
from langchain_hivemem.task_memory.content import Content, from_text
from langchain_hivemem.task_memory.parsed import ParsedArtifact
from langchain_hivemem.utils.batches import batched
from langchain_hivemem.utils.text import printable

_MAX_IMAGE_SIDE = 1024
_MAX_FIELDS = 100
# The tokens of an answer that are reserved for its footer, such as the next offset.
_FOOTER_TOKENS = 60
_MAX_NOTE_TOKENS = 300
# How many passages `memory_search` shows, and how many `memory_query` sends to the LLM.
_SEARCH_PASSAGES = 3
_QUERY_PASSAGES = 12
# `memory_query` sends a text of up to this many characters whole, without searching it.
_MAX_WHOLE_TEXT = 10_000
# Extraction uses small parts, because the LLM's reply can be as long as the part.
_EXTRACTION_PART_CHARACTERS = 8000

_SUMMARIZE_PROMPT = (
    "Summarize the text in at most 300 words. Keep the key facts, names and figures."
)
_MERGE_PROMPT = "These summarize consecutive parts of one text. Merge them in at most 300 words."
_ANSWER_PROMPT = "Answer the question from the passages alone. If they do not answer it, say so."
_CITE_PAGES = " Give the page of each fact; a line such as [Page 3] starts one."
_KEEP_PAGES = " Keep the page numbers."
_EXTRACT_PROMPT = (
    "List every record in the text as a JSON array of objects with exactly these keys: {}. "
    "Use null for a value that the text does not give, and [] if it has no record. "
    "Reply with the array alone."
)


@stored_record
@dataclass(frozen=True)
class Passage(Displayed):
    """A part of an artifact's `readable` text, which starts at the character `offset`.

    ```python
    for passage in memory.search(handle, "refund policy"):
        print(passage.offset, passage.text)
    ```
    """

    offset: int
    text: str
    score: float
    page: int | None = None
    """The page on which the passage starts, if the artifact is a PDF or a presentation."""

    def _cells(self) -> Mapping[str, object]:
        page = {"page": self.page} if self.page else {}
        return {"offset": self.offset, **page, "score": self.score, "text": self.text}


def to_passages(artifact: ParsedArtifact, text: str, found: PassageMatches) -> list[Passage]:
    """Convert the spans that a search found in an artifact's text to passages."""
    return [
        Passage(start, text[start:stop], score, artifact.page_at(start))
        for (start, stop), score in found.spans.items()
    ]


@dataclass(frozen=True)
class TextResult:
    """Text that an action computed. The model gets either the text or a handle to it."""

    text: str
    media_type: str = "text/plain"
    footer: str = ""
    """A note that follows the text or its preview. It is left out if the result is sealed."""
    build_content: Callable[[], Content] | None = None
    """Builds the content to store, if that differs from `text`."""

    def content(self) -> Content:
        return self.build_content() if self.build_content else from_text(self.text, self.media_type)


@dataclass(frozen=True)
class Actions:
    """The work of the memory tools, with one method for each tool."""

    archive: Archive
    finder: PassageFinder
    answer_tokens: int
    """The token budget of one answer."""
    llm: ChatModel | None
    save_dir: Path | None
    offered: Sequence[str]
    """The names of the memory tools that the model has."""

    def read(self, artifact: ParsedArtifact, offset: int | None, limit: int | None) -> Any:
        if artifact.row.characters is None and artifact.row.media_type.startswith("image/"):
            return self._read_image(artifact.row)
        total = artifact.characters
        start = offset or 0
        if start < 0:
            start = max(total + start, 0)
        if start >= max(total, 1):
            raise ArgumentError(f"offset {start} is past the end; it has {total} characters")
        budget = self.answer_tokens - _FOOTER_TOKENS
        max_length = budget * MAX_CHARACTERS_PER_TOKEN
        length = min(limit or max_length, max_length)
        text = truncate_to_tokens(artifact.text(start, start + length), budget)
        stop = start + len(text)
        position = f"characters {start} to {stop} of {total}{_page_range(artifact, start, text)}"
        continuation = "this is the end" if stop == total else f"next offset: {stop}"
        return f"{printable(text)}\n[{position}; {continuation}]"

    def search(self, artifact: ParsedArtifact, query: str) -> TextResult:
        text = artifact.text()
        found = self.finder.find(artifact.row.namespace, text, query, _SEARCH_PASSAGES)
        if not found.spans:
            return TextResult("No passage has those words; try others.")
        sections = []
        for passage in to_passages(artifact, text, found):
            pages = _page_range(artifact, passage.offset, passage.text)
            sections.append(f"[offset {passage.offset}{pages}]\n{passage.text}")
        budget = self.answer_tokens - _FOOTER_TOKENS
        while len(sections) > 1 and not fits_in_tokens("".join(sections), budget):
            sections.pop()
        notes = []
        if "memory_read" in self.offered:
            notes.append("memory_read from an offset shows more.")
        if found.unembedded_share:
            share = found.unembedded_share
            notes.append(f"{share:.0%} of the text was searched by its words alone.")
        return TextResult(
            truncate_to_tokens("\n\n".join(sections), budget), footer=_format_footer(notes)
        )

    def sql(
        self, artifact: ParsedArtifact, query: str, open_handle: Callable[[str], ParsedArtifact]
    ) -> TextResult:
        answer = answer_query(
            query, artifact.table_source(), lambda handle: open_handle(handle).table_source()
        )
        notes = [*answer.doubts, *answer.remarks]
        return TextResult(
            exports.rows_to_csv([answer.columns, *answer.rows], escape_formulas=False),
            footer=_format_footer(notes if answer.rows else ["No rows.", *notes]),
            build_content=partial(_table_content, answer.columns, answer.rows),
        )

    def query(self, artifact: ParsedArtifact, question: str) -> TextResult:
        text = artifact.text()
        if len(text) <= _MAX_WHOLE_TEXT:
            passages = [Passage(offset=0, text=text, score=1.0, page=artifact.page_at(0))]
        else:
            found = self.finder.find(artifact.row.namespace, text, question, _QUERY_PASSAGES)
            passages = to_passages(artifact, text, found)
        if not passages:
            return TextResult("No passage has the question's words; try others.")
        return TextResult(_answer_question(self._require_llm(), question, passages))

    def summarize(self, artifact: ParsedArtifact) -> TextResult:
        return TextResult(_summarize(self._require_llm(), artifact) or "It is empty.")

    def extract(self, artifact: ParsedArtifact, format: str, fields: list[str]) -> TextResult:
        unique_fields = list(dict.fromkeys(fields))
        records = _extract_records(self._require_llm(), artifact, unique_fields)
        if format == "json":
            return TextResult(json.dumps(records, ensure_ascii=False), JSON)
        rows = [unique_fields, *(list(record.values()) for record in records)]
        return TextResult(exports.rows_to_csv(rows, escape_formulas=True), CSV)

    def save(self, artifact: ParsedArtifact, path: str) -> str:
        assert self.save_dir is not None  # Without it, the tool is not offered.
        saved_path = exports.save_file(self.save_dir, path, self.archive.data(artifact.row))
        return f"Saved as {saved_path}."

    def _require_llm(self) -> ChatModel:
        assert self.llm is not None  # Without it, the tools that call this are not offered.
        return self.llm

    def _read_image(self, row: ArtifactRow) -> list[dict[str, Any]]:
        image = image_blocks.scale_down(self.archive.data(row), _MAX_IMAGE_SIDE)
        if image is None:
            raise ArgumentError(f"{row.handle} is damaged, or too large to show as an image")
        return [image.block()]


def _page_range(artifact: ParsedArtifact, start: int, text: str) -> str:
    """Return a suffix such as ", pages 2 to 3" for a slice, or "" if there are no pages."""
    first = artifact.page_at(start)
    if first is None:
        return ""
    last = artifact.page_at(start + max(len(text) - 1, 0))
    return f", page {first}" if first == last else f", pages {first} to {last}"


def _format_footer(notes: Sequence[str]) -> str:
    text = " ".join(notes)
    start = truncate_to_tokens(text, _MAX_NOTE_TOKENS)
    rest = "" if start == text else "… Select fewer columns to see the other notes."
    return f"[{start}{rest}]" if notes else ""


def _table_content(columns: list[str], rows: Sequence[Sequence[Any]]) -> Content:
    """Return a query's rows as CSV for saving, with a typed copy for later queries and tools."""
    content = from_text(exports.rows_to_csv([columns, *rows], escape_formulas=True), CSV)
    typed_table = (lambda: (exports.rows_to_json(columns, rows), JSON)) if rows else None
    return replace(content, typed_table=typed_table)


# Calls to the LLM


def _answer_question(llm: ChatModel, question: str, passages: Sequence[Passage]) -> str:
    in_order = sorted(passages, key=lambda passage: passage.offset)
    context = "\n\n".join(
        f"<passage>\n{_label_page(passage.text, passage.page)}\n</passage>" for passage in in_order
    )
    instruction = _ANSWER_PROMPT + (_CITE_PAGES if in_order[0].page else "")
    return ask_each(llm, instruction, [f"{context}\n\nQuestion: {question}"])[0]


def _summarize(llm: ChatModel, artifact: ParsedArtifact) -> str:
    """Summarize each part of an artifact, and merge the summaries until one is left."""
    text_parts = _split_text(artifact, CHUNK_CHARACTERS)
    has_pages = bool(artifact.page_at(0))
    summaries = ask_each(llm, _SUMMARIZE_PROMPT + (_CITE_PAGES if has_pages else ""), text_parts)
    merge_instruction = _MERGE_PROMPT + (_KEEP_PAGES if has_pages else "")
    while len(summaries) > 1:
        # Each merge takes at least two summaries, so the loop ends however long the replies are.
        group_size = max(2, CHUNK_CHARACTERS // (max(map(len, summaries)) + 2))
        groups = ["\n\n".join(group) for group in batched(summaries, group_size)]
        summaries = ask_each(llm, merge_instruction, groups)
    return "".join(summaries)


def _extract_records(
    llm: ChatModel, artifact: ParsedArtifact, fields: Sequence[str]
) -> list[dict[str, Any]]:
    """Extract records from each part of an artifact. An invalid reply is retried once."""
    instruction = _EXTRACT_PROMPT.format(json.dumps(list(fields), ensure_ascii=False))
    text_parts = _split_text(artifact, _EXTRACTION_PART_CHARACTERS)
    all_records: list[dict[str, Any]] = []
    for part, reply in zip(text_parts, ask_each(llm, instruction, text_parts), strict=True):
        records = _parse_records(reply, fields)
        if records is None:
            records = _parse_records(ask_each(llm, instruction, [part])[0], fields)
        if records is None:
            raise ArgumentError(
                "the extraction model failed twice to reply with a JSON array of those fields; "
                "try fewer or simpler fields"
            )
        all_records += records
    return all_records


def _parse_records(reply: str, fields: Sequence[str]) -> list[dict[str, Any]] | None:
    """Return the records in a reply, or None if it is truncated or holds something else."""
    try:
        items = json.loads(reply[reply.index("[") : reply.rindex("]") + 1], strict=False)
    except ValueError:
        return None
    if not all(isinstance(item, dict) for item in items):
        return None
    # Models often change the case of a key, so keys are compared without it.
    records = [{key.casefold(): value for key, value in item.items()} for item in items if item]
    if any(record.keys().isdisjoint(map(str.casefold, fields)) for record in records):
        return None
    return [{name: record.get(name.casefold()) for name in fields} for record in records]


def _split_text(artifact: ParsedArtifact, size: int) -> list[str]:
    """Split an artifact's text into parts of up to `size` characters, labelled with their page."""
    text = artifact.text()
    labelled = []
    offset = 0
    for part in split_text(text, size):
        offset = text.index(part, offset)
        labelled.append(_label_page(part, artifact.page_at(offset)))
        offset += len(part)
    return labelled


def _label_page(text: str, page: int | None) -> str:
    """Start text with its page's label, which it lacks if it begins in the middle of the page."""
    label = f"[Page {page}]"
    return text if page is None or text.startswith(label) else f"{label}\n{text}"


# The tools' schemas
#
# These are in every prompt, so their descriptions are short. Validators check the limits, because
# Claude's strict mode rejects limits in a schema.


class _HandleArguments(BaseModel):
    handle: str


class _AsHandleArguments(_HandleArguments):
    as_handle: bool | None = Field(None, description="Store the result, to save or pass on")


class _ReadArguments(_HandleArguments):
    offset: int | None = Field(None, description="In characters; below 0 counts from the end")
    limit: int | None = Field(None, description="In characters")

    @field_validator("limit")
    @classmethod
    def _check_limit(cls, limit: int | None) -> int | None:
        return None if limit is None else whole_number(limit, "limit", minimum=1)


class _SearchArguments(_HandleArguments):
    query: str


class _SqlArguments(_AsHandleArguments):
    query: str


class _QueryArguments(_HandleArguments):
    question: str


class _ExtractArguments(_AsHandleArguments):
    format: Literal["csv", "json"]
    fields: list[str] = Field(description=f"1 to {_MAX_FIELDS} names")

    @field_validator("fields")
    @classmethod
    def _check_field_count(cls, fields: list[str]) -> list[str]:
        if not 0 < len(fields) <= _MAX_FIELDS:
            raise ValueError(f"give 1 to {_MAX_FIELDS} fields")
        return fields

    @field_validator("format", mode="before")
    @classmethod
    def _lowercase_format(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value


class _SaveArguments(_HandleArguments):
    path: str = Field(description="A relative path that is not taken")


@dataclass(frozen=True)
class MemoryToolSpec:
    description: str
    args_schema: type[BaseModel]
    action: Callable[..., Any]
    requires: Literal["llm", "save_dir"] | None = None
    """The option of `TaskMemory` that must be set for the tool to be offered."""


TOOLS = {
    "memory_read": MemoryToolSpec(
        description="Read a slice of the text, or see the image, behind a hive:// handle.",
        args_schema=_ReadArguments,
        action=Actions.read,
    ),
    "memory_search": MemoryToolSpec(
        description="Find the passages behind a hive:// handle that best match a query.",
        args_schema=_SearchArguments,
        action=Actions.search,
    ),
    "memory_sql": MemoryToolSpec(
        description=(
            "Run one DuckDB SELECT over what is behind a hive:// handle. Its table is `data`, and "
            "any text is `lines` (number, text). To join another handle's table, write "
            "'hive://…' as one."
        ),
        args_schema=_SqlArguments,
        action=Actions.sql,
    ),
    "memory_query": MemoryToolSpec(
        description="Answer a question from the text behind a hive:// handle.",
        args_schema=_QueryArguments,
        action=Actions.query,
        requires="llm",
    ),
    "memory_summarize": MemoryToolSpec(
        description="Summarize all the text behind a hive:// handle.",
        args_schema=_AsHandleArguments,
        action=Actions.summarize,
        requires="llm",
    ),
    "memory_extract": MemoryToolSpec(
        description=(
            "Extract records with the given fields from all the prose behind a hive:// handle."
        ),
        args_schema=_ExtractArguments,
        action=Actions.extract,
        requires="llm",
    ),
    "memory_save": MemoryToolSpec(
        description="Save the content behind a hive:// handle as a file.",
        args_schema=_SaveArguments,
        action=Actions.save,
        requires="save_dir",
    ),
}
