"""The short message that stands in for an artifact in the prompt.

Replacing what a tool returned, in whichever shape, with stand-ins for it.
"""

import re
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, fields, is_dataclass, replace
from io import BytesIO
from operator import is_
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage
from langchain_core.messages.tool import ToolOutputMixin
from langgraph.types import Command, Send
from pydantic import BaseModel

from langchain_hivemem.core.display import size_text
from langchain_hivemem.errors import HiveMemError
from langchain_hivemem.messages import image_blocks
from langchain_hivemem.messages.tokens import count_tokens, fits, head
from langchain_hivemem.messages.turns import HANDLE
from langchain_hivemem.tables.formats import (
    CSV,
    JSON,
    JSON_LINES,
    PARQUET,
    PDF,
    TSV,
    WORKBOOKS,
    is_frame,
)
from langchain_hivemem.tables.schema import Outline, Table, TableError
from langchain_hivemem.task_memory.archive import Archive
from langchain_hivemem.task_memory.artifact import ArtifactRow
from langchain_hivemem.task_memory.content import (
    BYTES_TYPES,
    HTML_TYPES,
    PARSEABLE_FILE_TYPES,
    Content,
    as_text,
    block_payload,
    from_bytes,
    from_frame,
    from_text,
    is_block_list,
    is_inline_block,
    is_media_block,
    is_table,
    join_text_blocks,
    repeats_structured_result,
    to_message_content,
    warn_about_encoding,
)
from langchain_hivemem.task_memory.parsed import ParsedArtifact
from langchain_hivemem.task_memory.runs import ToolRun
from langchain_hivemem.utils.text import printable

# Below the promised 250, which must hold when tokens are estimated too.
_TOKENS = 200
_START_TOKENS = 60
_LARGE_OBJECT = 1_000_000
_KINDS = {
    **{CSV: "CSV", TSV: "TSV", JSON: "JSON", JSON_LINES: "JSON Lines"},
    **dict.fromkeys(HTML_TYPES, "HTML"),
    **{kind: f"{name} workbook" for kind, name in WORKBOOKS.items()},
    **{"text/plain": "text", PDF: "PDF", PARQUET: "Parquet"},
}
_ENCODINGS = {"cp1252": "Windows-1252", "utf_16": "UTF-16"}
_OPENING = re.compile(rf"(?:Stored|Sealed) as (?P<handle>{HANDLE.pattern})")
_SEALED = re.compile(
    rf"Sealed as {HANDLE.pattern}(?: \([\w .+/-]{{1,30}}, [\d.]+ \w+\))?\. "
    r"Pass this handle to a tool\."
)


def is_sealed_stand_in(value: object) -> bool:
    return isinstance(value, str) and bool(_SEALED.fullmatch(value))


def handle_in_stand_in(content: object) -> str | None:
    """Return the handle of the stand-in that content begins with, if it does."""
    first = content[0].get("text") if isinstance(content, list) and content else content
    found = _OPENING.match(first) if isinstance(first, str) else None
    return found["handle"] if found else None


def sealed_stand_in(entry: ArtifactRow, *, derived: bool) -> str:
    """Name a sealed artifact. The size of one made from sealed content would tell of that."""
    facts = "" if derived else f" ({_kind(entry)}, {size_text(entry.size)})"
    return f"Sealed as {entry.handle}{facts}. Pass this handle to a tool."


def stand_in(artifact: ParsedArtifact, content: Content) -> str:
    entry, kind = artifact.entry, content.media_type
    outline, start, problem = Outline(), content.text or "", ""
    try:
        if is_table(kind) or kind in HTML_TYPES | PARSEABLE_FILE_TYPES:
            outline = artifact.outline()
        if kind in HTML_TYPES | PARSEABLE_FILE_TYPES and kind != PARQUET:
            start = artifact.text(0, 2000)
    except HiveMemError as error:  # It is stored, and the model needs its handle all the same.
        if isinstance(error, TableError) and not is_table(kind):  # For those, a query will say.
            problem = f"It cannot be read: {error}."
    lines = [f"Stored as {entry.handle} ({', '.join(_facts(entry, content, outline))})."]
    if outline.title:
        lines.append(f"Title: {_clipped(' '.join(outline.title.split()), 25)}")
    if remarks := problem or " ".join(outline.notes):
        lines.append(_clipped(remarks, 80 if problem else 35))
    tables = [t for t in outline.tables if not (t.is_one_object and entry.size > _LARGE_OBJECT)]
    # A page is mostly read, so its opening comes before the columns of its tables.
    room = _room(lines) - (_START_TOKENS if kind in HTML_TYPES else 0)
    lines += _table_lines(tables, room)
    room = min(_START_TOKENS, _room(lines))
    if start and room >= 15:
        start = head(start, room)
        if tables and start.count("\n") > 1:  # Half a cell reads as another value.
            start = start[: start.rindex("\n") + 1]
        lines.append(f"It starts:\n{start}…")
    return printable("\n".join(lines))


def _kind(entry: ArtifactRow) -> str:
    return _KINDS.get(entry.media_type, entry.media_type[:30])


def _facts(entry: ArtifactRow, content: Content, outline: Outline) -> list[str]:
    facts, text = [_kind(entry), size_text(entry.size)], content.text
    if outline.pages:
        facts.append(_counted(len(outline.pages), "page"))
    elif text and not is_table(content.media_type) and content.media_type not in HTML_TYPES:
        facts.append(_counted(text.count("\n") + (not text.endswith("\n")), "line"))
    if content.encoding:
        name = _ENCODINGS.get(content.encoding, content.encoding)
        facts.append(f"read as {name}" + ", which is a guess" * content.needs_charset)
    elif content.needs_charset:
        facts.append("perhaps text, but not in UTF-8, UTF-16 or Windows-1252")
    return facts


def _table_lines(tables: list[Table], tokens: int) -> list[str]:
    """Name as many tables as fit, and then share out what is left among their columns."""
    openings: list[str] = []
    for table in tables:
        sheet = f" (sheet {table.label})" if table.label and table.name == "data" else ""
        opening = f"Table {_clipped(table.name + sheet, 25)}, {_counted(table.row_count, 'row')}"
        if openings and count_tokens("\n".join([*openings, opening])) > tokens // 2:
            break
        openings.append(opening)
    more = [f"SHOW TABLES lists all {len(tables)}."] * (len(openings) < len(tables))
    tokens -= count_tokens(".\n".join([*openings, *more]))
    lines = []
    for position, opening in enumerate(openings):
        left = len(openings) - position
        details = _details(tables[position], tokens // (left if position else min(left, 2)))
        tokens -= count_tokens(details)
        lines.append(opening + details)
    return lines + more


def _details(table: Table, tokens: int) -> str:
    notes = f" {_clipped(' '.join(table.notes()), tokens // 3)}".rstrip()
    columns = ", ".join(table.column_definitions())
    # A cursor is often long, and is of no use if it is cut.
    spare = max(tokens // 3, tokens - count_tokens(notes + head(columns, tokens)) - 10)
    beside = f" Beside the rows: {_clipped(table.beside, spare)}" if table.beside else ""
    tokens -= count_tokens(notes + beside)
    if len(head(columns, tokens)) < len(columns):
        advice = f"… ({len(table.columns)} columns; DESCRIBE {table.name} lists them)"
        if tokens < count_tokens(advice):
            return f".{notes}{beside}"
        columns = head(columns, tokens - count_tokens(advice)).rpartition(", ")[0] + advice
    return f": {columns}.{notes}{beside}"


def _room(lines: list[str]) -> int:
    return _TOKENS - count_tokens("\n".join(lines))


def _clipped(text: str, tokens: int) -> str:
    shown = head(text, max(tokens, 0))
    return shown if len(shown) == len(text) else f"{shown}…"


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


# What a sealed message keeps if it is written as a dict. LangChain keeps any other key as metadata.
_PLAIN_KEYS = ("role", "type", "id", "name", "tool_call_id", "status")
_MAX_DEPTH = 5
_STRUCTURED = "structured_content"  # Where an MCP tool's attachment has `structuredContent`.


@dataclass(frozen=True)
class Diverter:
    """Diverts the output of one call."""

    archive: Archive
    run: ToolRun
    threshold: int
    sealed: bool
    derived: bool = False
    """Whether the output was made from sealed content."""
    call_id: str | None = None
    media_type: str | None = None
    """What the tool's text or bytes are declared to be."""

    def result(self, result: Any) -> Any:
        if isinstance(result, ToolMessage):
            return self._message(result)
        if isinstance(result, Command):
            return self._command(result)
        if isinstance(result, list) and any(isinstance(item, ToolOutputMixin) for item in result):
            return [self.result(item) for item in result]
        return self._content(result)

    def with_attachment(self, content: Any, attachment: Any) -> tuple[Any, Any]:
        """Divert content and its `ToolMessage.artifact`, which only checkpoints keep."""
        diverted = self.result(content)
        is_structured = isinstance(attachment, dict) and list(attachment) == [_STRUCTURED]
        if not is_structured or diverted is content:
            return diverted, self._attachment(attachment)
        structured = attachment[_STRUCTURED]
        if repeats_structured_result(content, structured) and (
            handle := handle_in_stand_in(diverted)
        ):
            return diverted, handle if self.sealed else {_STRUCTURED: handle}
        if self.sealed or fits(as_text(structured, repr), self.threshold):
            return diverted, self._attachment(attachment)
        return diverted, {_STRUCTURED: self._handle_of(structured)}

    def keep(self, content: Content) -> str:
        """Store content, and return what stands in for it."""
        entry = self._add(content)
        if self.sealed:
            return sealed_stand_in(entry, derived=self.derived)
        return stand_in(self.archive.parsed(entry), content)

    def _attachment(self, attachment: Any) -> Any:
        is_handle = isinstance(attachment, str) and HANDLE.fullmatch(attachment)
        keeps = not self.sealed or attachment is None or is_handle
        return attachment if keeps else self._handle_of(attachment)

    def _message(self, message: ToolMessage) -> ToolMessage:
        content, attachment = self.with_attachment(message.content, message.artifact)
        update = {"content": content, "artifact": attachment}
        if self.sealed:
            update |= {"additional_kwargs": {}, "response_metadata": {}}
        return message.model_copy(update=update)

    def _command(self, command: Command[Any]) -> Command[Any]:
        update = map_tool_messages(command.update, self._update)
        if self.sealed and update is command.update and command.graph is None:
            # No message has this call's id. LangGraph refuses that, and quotes the whole command.
            update = map_tool_messages(update, replace(self, call_id=None)._update)
        return replace(command, update=update, goto=map_tool_messages(command.goto, self._update))

    def _update(self, update: Any) -> Any:
        """Divert this call's message in a command's update, which may hold earlier ones too."""
        if isinstance(update, ToolMessage):
            return self._message(update) if self.call_id in (None, update.tool_call_id) else update
        if self.call_id not in (None, update.get("tool_call_id")):
            return update
        diverted = {key: update[key] for key in update if key in _PLAIN_KEYS or not self.sealed}
        diverted["content"] = self._content(update["content"])
        if "artifact" in update:
            diverted["artifact"] = self._attachment(update["artifact"])
        return diverted

    def _content(self, content: Any) -> Any:
        items = [content] if is_inline_block(content) else content
        if not is_block_list(items):
            return self._value(content)
        rest = [item for item in items if not is_media_block(item)]
        media = [item for item in items if is_media_block(item)]
        joined = join_text_blocks(rest)
        text = self._value(joined) if rest else joined
        kept = [self._medium(item) for item in media]
        if text is joined and all(map(is_, kept, media)):
            return items
        return to_message_content([*(rest if text is joined else [text]), *kept])

    def _medium(self, item: Any) -> Any:
        if isinstance(item, BYTES_TYPES):
            return self._value(item)
        if image_blocks.is_image(item) and not self.sealed:
            return item
        data, media_type = block_payload(item)
        return (
            self.keep(from_bytes(data, media_type or self.media_type))
            if data
            else self._value(item)
        )

    def _value(self, value: Any) -> Any:
        if isinstance(value, BytesIO):
            value = value.getvalue()
        if isinstance(value, BYTES_TYPES):
            return self.keep(from_bytes(bytes(value), self.media_type))
        if is_frame(value):
            return self._table(from_frame(value))
        if self.sealed and is_sealed_stand_in(value):  # From a tool within this one.
            return value
        parts: list[str] = []

        def keep_part(part: Content) -> str:
            parts.append(self._table(part) if part.typed_table else self._add(part).handle)
            return parts[-1]

        text = as_text(value, keep_part)
        if self.sealed or not fits(text, self.threshold):
            return self.keep(from_text(text, self.media_type if text is value else None))
        return text if parts else value

    def _table(self, frame: Content) -> str:
        """Return every row of a data frame, or its stand-in. Its own `str` leaves rows out."""
        text = frame.text or ""
        return self.keep(frame) if self.sealed or not fits(text, self.threshold) else text

    def _handle_of(self, value: Any) -> str:
        if isinstance(value, BYTES_TYPES):
            return self._add(from_bytes(bytes(value))).handle
        if is_frame(value):
            return self._add(from_frame(value)).handle
        return self._add(from_text(as_text(value, lambda part: self._add(part).handle))).handle

    def _add(self, content: Content) -> ArtifactRow:
        warn_about_encoding(content, self.run.tool)
        return self.archive.add(content, self.run, sealed=self.sealed)


def map_tool_messages(value: Any, change: Callable[[Any], Any], depth: int = 0) -> Any:
    """Return `value` with `change` applied to each tool message, which may be written as a dict.

    Whatever holds no changed message is returned as the same object.
    """
    match value:
        case ToolMessage() | {"role": "tool", "content": _} | {"type": "tool", "content": _}:
            return change(value)
    parts = {} if depth == _MAX_DEPTH or isinstance(value, BaseMessage) else _parts(value)
    mapped = {key: map_tool_messages(part, change, depth + 1) for key, part in parts.items()}
    changed = {key: part for key, part in mapped.items() if part is not parts[key]}
    if not changed:
        return value
    if isinstance(value, dict):
        return mapped
    if isinstance(value, list | tuple):
        return type(value)(mapped.values())
    if isinstance(value, BaseModel):
        return value.model_copy(update=changed)
    if isinstance(value, Send):
        value = copy(value)
        value.arg = changed["arg"]
        return value
    return replace(value, **changed)


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict):
        return value
    if type(value) in (list, tuple):
        return dict(enumerate(value))
    if isinstance(value, Send):
        return {"arg": value.arg}
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in fields(value) if field.init}
    return dict(value) if isinstance(value, BaseModel) else {}
