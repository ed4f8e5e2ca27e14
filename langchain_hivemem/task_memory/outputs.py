"""Diverting a tool's output: storing it as an artifact, and writing the preview that replaces it.

A tool can return text, bytes, content blocks, a data frame, a `ToolMessage` or a `Command`.
`Diverter` finds the content in each of these, and leaves the rest of the result as it is.

"Attachment" means LangChain's `ToolMessage.artifact`, which is not one of our artifacts.
"""

import re
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, fields, is_dataclass, replace
from io import BytesIO
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage
from langchain_core.messages.tool import ToolOutputMixin
from langgraph.types import Command, Send
from pydantic import BaseModel

from langchain_hivemem.core.display import size_text
from langchain_hivemem.errors import HiveMemError
from langchain_hivemem.messages import image_blocks
from langchain_hivemem.messages.tokens import count_tokens, fits_in_tokens, truncate_to_tokens
from langchain_hivemem.messages.turns import HANDLE
from langchain_hivemem.tables import formats
from langchain_hivemem.tables.formats import DOCUMENT_TYPES, HTML_TYPES, is_frame, is_table
from langchain_hivemem.tables.schema import Outline, Table, TableError, excerpt
from langchain_hivemem.task_memory.archive import Archive
from langchain_hivemem.task_memory.artifact import ArtifactRow
from langchain_hivemem.task_memory.content import (
    BYTES_TYPES,
    Content,
    as_text,
    block_payload,
    from_bytes,
    from_frame,
    from_text,
    is_block_list,
    is_inline_block,
    is_media_block,
    join_text_blocks,
    repeats_structured_result,
    to_message_content,
    warn_about_encoding,
)
from langchain_hivemem.task_memory.options import ToolRun
from langchain_hivemem.task_memory.parsed import ParsedArtifact
from langchain_hivemem.utils.text import count_text, printable

# The docs promise at most 250 tokens. The margin covers the error of an estimated count.
_PREVIEW_TOKENS = 200
# The token budget for the excerpt that shows how the content starts.
_MAX_EXCERPT_TOKENS = 60
_MIN_EXCERPT_TOKENS = 15
# A single JSON object larger than this many bytes is not described as a one-row table.
_MAX_OBJECT_SIZE = 1_000_000
_TYPE_LABELS = {
    "text/plain": "text",
    formats.CSV: "CSV",
    formats.TSV: "TSV",
    formats.JSON: "JSON",
    formats.JSON_LINES: "JSON Lines",
    formats.XML: "XML",
    formats.PDF: "PDF",
    formats.PARQUET: "Parquet",
    formats.EMAIL: "email",
    formats.OUTLOOK: "Outlook email",
    formats.ZIP: "zip archive",
    formats.TAR: "tar archive",
    formats.GZIP: "gzip file",
    formats.ENCRYPTED: "Office file",
    **dict.fromkeys(HTML_TYPES, "HTML"),
    **{media_type: f"{name} workbook" for media_type, name in formats.WORKBOOKS.items()},
    **{
        media_type: "Word document" if name.startswith("doc") else "PowerPoint presentation"
        for media_type, name in formats.OFFICE_DOCUMENTS.items()
    },
}
_PROSE_TYPES = {*HTML_TYPES, *formats.OFFICE_DOCUMENTS, formats.EMAIL, formats.OUTLOOK}
_ENCODING_LABELS = {"cp1252": "Windows-1252", "utf_16": "UTF-16"}
_PREVIEW_START = re.compile(rf"(?:Stored|Sealed) as (?P<handle>{HANDLE.pattern})")
_SEALED_PREVIEW = re.compile(
    rf"Sealed as {HANDLE.pattern}(?: \([\w .+/-]{{1,30}}, [\d.]+ \w+\))?\. "
    r"Pass this handle to a tool\."
)

# The keys that a sealed message keeps when it is a dict. LangChain would store any other key as
# metadata, where it could expose content.
_SEALED_MESSAGE_KEYS = ("role", "type", "id", "name", "tool_call_id", "status")
# The key under which an MCP tool's attachment holds its `structuredContent`.
_STRUCTURED_KEY = "structured_content"
# How many levels of a command's update are searched for tool messages.
_MAX_SEARCH_DEPTH = 5


@dataclass(frozen=True)
class Diverter:
    """Diverts the output of one tool call."""

    archive: Archive
    run: ToolRun
    threshold: int
    sealed: bool
    from_sealed: bool = False
    """Whether the output was computed from sealed content."""
    call_id: str | None = None
    media_type: str | None = None
    """The media type that the developer declared for the tool's text or bytes."""

    def divert(self, result: Any) -> Any:
        """Return a tool's result with previews in place of its large, binary or sealed content."""
        if isinstance(result, ToolMessage):
            return self._divert_message(result)
        if isinstance(result, Command):
            return self._divert_command(result)
        if isinstance(result, list) and any(isinstance(item, ToolOutputMixin) for item in result):
            return [self.divert(item) for item in result]
        return self._divert_content(result)

    def divert_with_attachment(self, content: Any, attachment: Any) -> tuple[Any, Any]:
        """Divert a message's content and its attachment, which reaches checkpoints but no model."""
        diverted = self.divert(content)
        is_structured = isinstance(attachment, dict) and list(attachment) == [_STRUCTURED_KEY]
        if not is_structured or diverted is content:
            return diverted, self._divert_attachment(attachment)

        # An MCP tool often repeats its text as structured content. Store that only once.
        structured = attachment[_STRUCTURED_KEY]
        if repeats_structured_result(content, structured):
            handle = _handle_in_preview(diverted)
            if handle:
                return diverted, handle if self.sealed else {_STRUCTURED_KEY: handle}
        if self.sealed or fits_in_tokens(as_text(structured, repr), self.threshold):
            return diverted, self._divert_attachment(attachment)
        return diverted, {_STRUCTURED_KEY: self._store_value(structured)}

    def store(self, content: Content) -> str:
        """Store content as an artifact, and return its preview."""
        row = self._add_artifact(content)
        if self.sealed:
            return _sealed_preview(row, from_sealed=self.from_sealed)
        return _preview(self.archive.parsed(row), content)

    def _divert_attachment(self, attachment: Any) -> Any:
        """Replace the attachment of a sealed output with a handle."""
        is_handle = isinstance(attachment, str) and HANDLE.fullmatch(attachment)
        if not self.sealed or attachment is None or is_handle:
            return attachment
        return self._store_value(attachment)

    def _divert_message(self, message: ToolMessage) -> ToolMessage:
        content, attachment = self.divert_with_attachment(message.content, message.artifact)
        update = {"content": content, "artifact": attachment}
        if self.sealed:
            update |= {"additional_kwargs": {}, "response_metadata": {}}
        return message.model_copy(update=update)

    def _divert_command(self, command: Command[Any]) -> Command[Any]:
        update = _map_tool_messages(command.update, self._divert_command_message)
        if self.sealed and update is command.update and command.graph is None:
            # No message has this call's id. LangGraph rejects such a command with an error that
            # quotes all of it, so every tool message in it must be sealed.
            for_any_call = replace(self, call_id=None)
            update = _map_tool_messages(update, for_any_call._divert_command_message)
        goto = _map_tool_messages(command.goto, self._divert_command_message)
        return replace(command, update=update, goto=goto)

    def _divert_command_message(self, message: Any) -> Any:
        """Divert a command's tool message or its dict, unless it belongs to another call."""
        if isinstance(message, ToolMessage):
            if self.call_id not in (None, message.tool_call_id):
                return message
            return self._divert_message(message)
        if self.call_id not in (None, message.get("tool_call_id")):
            return message
        diverted = {
            key: message[key] for key in message if key in _SEALED_MESSAGE_KEYS or not self.sealed
        }
        diverted["content"] = self._divert_content(message["content"])
        if "artifact" in message:
            diverted["artifact"] = self._divert_attachment(message["artifact"])
        return diverted

    def _divert_content(self, content: Any) -> Any:
        """Divert message content. Its text blocks become one artifact, and each file another."""
        blocks = [content] if is_inline_block(content) else content
        if not is_block_list(blocks):
            return self._divert_value(content)
        text_blocks = [block for block in blocks if not is_media_block(block)]
        media_blocks = [block for block in blocks if is_media_block(block)]
        text = join_text_blocks(text_blocks)
        diverted_text = self._divert_value(text) if text_blocks else text
        diverted_media = [self._divert_media_block(block) for block in media_blocks]
        if diverted_text is not text:
            return to_message_content([diverted_text, *diverted_media])
        if all(new is old for new, old in zip(diverted_media, media_blocks, strict=True)):
            return blocks
        return to_message_content([*text_blocks, *diverted_media])

    def _divert_media_block(self, block: Any) -> Any:
        if isinstance(block, BYTES_TYPES):
            return self._divert_value(block)
        if image_blocks.is_image(block) and not self.sealed:
            return block
        data, media_type = block_payload(block)
        if not data:
            return self._divert_value(block)
        return self.store(from_bytes(data, media_type or self.media_type))

    def _divert_value(self, value: Any) -> Any:
        """Divert any Python value. Bytes and data frames that are nested in it are diverted too."""
        if isinstance(value, BytesIO):
            value = value.getvalue()
        if isinstance(value, BYTES_TYPES):
            return self.store(from_bytes(bytes(value), self.media_type))
        if is_frame(value):
            return self._divert_frame(from_frame(value))
        if self.sealed and isinstance(value, str) and _SEALED_PREVIEW.fullmatch(value):
            return value  # An inner call has already sealed this output.
        has_nested_content = False

        def divert_nested(nested: Content) -> str:
            nonlocal has_nested_content
            has_nested_content = True
            if nested.typed_table:
                return self._divert_frame(nested)
            return self._add_artifact(nested).handle

        text = as_text(value, divert_nested)
        if self.sealed or not fits_in_tokens(text, self.threshold):
            return self.store(from_text(text, self.media_type if text is value else None))
        return text if has_nested_content else value

    def _divert_frame(self, frame: Content) -> str:
        """Return all of a data frame's rows, or its preview. The frame's own `str` omits rows."""
        text = frame.text or ""
        if self.sealed or not fits_in_tokens(text, self.threshold):
            return self.store(frame)
        return text

    def _store_value(self, value: Any) -> str:
        """Store any Python value as an artifact, and return only its handle."""
        if isinstance(value, BYTES_TYPES):
            content = from_bytes(bytes(value))
        elif is_frame(value):
            content = from_frame(value)
        else:
            content = from_text(as_text(value, lambda nested: self._add_artifact(nested).handle))
        return self._add_artifact(content).handle

    def _add_artifact(self, content: Content) -> ArtifactRow:
        warn_about_encoding(content, self.run.tool)
        return self.archive.add(content, self.run.scope, tool=self.run.tool, sealed=self.sealed)


def _map_tool_messages(value: Any, convert: Callable[[Any], Any], depth: int = 0) -> Any:
    """Return `value` with `convert` applied to each tool message, including those in dict form.

    A container with no changed message is returned as the same object.
    """
    match value:
        case ToolMessage() | {"role": "tool", "content": _} | {"type": "tool", "content": _}:
            return convert(value)
    if depth == _MAX_SEARCH_DEPTH or isinstance(value, BaseMessage):
        return value
    children = _children_of(value)
    mapped = {key: _map_tool_messages(child, convert, depth + 1) for key, child in children.items()}
    changed = {key: child for key, child in mapped.items() if child is not children[key]}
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


def _children_of(value: Any) -> dict[Any, Any]:
    """Return the items or fields of a container, by key, index or name."""
    if isinstance(value, dict):
        return value
    if type(value) in (list, tuple):
        return dict(enumerate(value))
    if isinstance(value, Send):
        return {"arg": value.arg}
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in fields(value) if field.init}
    return dict(value) if isinstance(value, BaseModel) else {}


# Previews


def _preview(artifact: ParsedArtifact, content: Content) -> str:
    """Describe an artifact for the model: its handle, type, size, tables and first lines."""
    row, media_type = artifact.row, content.media_type
    is_document = media_type in DOCUMENT_TYPES
    outline = Outline()
    start = content.text or ""
    problem = ""
    try:
        if is_table(media_type) or is_document or media_type == formats.PARQUET:
            outline = artifact.outline()
        if is_document:
            start = artifact.text(0, 2000)
    except HiveMemError as error:
        # The artifact is stored, so the model needs its handle even if parsing fails. For a
        # table in text form, the first query reports the problem.
        if isinstance(error, TableError) and not is_table(media_type):
            problem = f"It cannot be read: {error}."
        elif isinstance(error, TableError) and media_type.endswith("xml"):
            problem = f"It cannot be queried: {error}."

    lines = [f"Stored as {row.handle} ({', '.join(_basic_facts(row, content, outline))})."]
    if outline.title:
        lines.append(f"Title: {_truncate(' '.join(outline.title.split()), 25)}")
    if problem:
        lines.append(_truncate(problem, 80))
    elif notes := " ".join(outline.notes):
        lines.append(_truncate(notes, 50))

    tables = [
        table
        for table in outline.tables
        if not (table.is_one_object and row.size > _MAX_OBJECT_SIZE)
    ]
    # Prose is usually read and not queried, so its excerpt has priority over its tables.
    is_prose = media_type in _PROSE_TYPES
    reserved = min(_MAX_EXCERPT_TOKENS, _tokens_left(lines) // 2) if is_prose else 0
    lines += _describe_tables(tables, _tokens_left(lines) - reserved)

    excerpt_tokens = min(_MAX_EXCERPT_TOKENS, _tokens_left(lines))
    if start and excerpt_tokens >= _MIN_EXCERPT_TOKENS:
        start = truncate_to_tokens(start, excerpt_tokens)
        if tables and start.count("\n") > 1:
            # End at a whole row, because a truncated cell would look like a different value.
            start = start[: start.rindex("\n") + 1]
        lines.append(f"It starts:\n{start}…")
    return printable("\n".join(lines))


def _sealed_preview(row: ArtifactRow, *, from_sealed: bool) -> str:
    # The size of a result that was computed from sealed content would reveal something about it.
    facts = "" if from_sealed else f" ({_type_label(row)}, {size_text(row.size)})"
    return f"Sealed as {row.handle}{facts}. Pass this handle to a tool."


def _handle_in_preview(content: object) -> str | None:
    """Return the handle of the preview that message content starts with, if there is one."""
    text = content[0].get("text") if isinstance(content, list) and content else content
    match = _PREVIEW_START.match(text) if isinstance(text, str) else None
    return match["handle"] if match else None


def _type_label(row: ArtifactRow) -> str:
    return _TYPE_LABELS.get(row.media_type, row.media_type[:30])


def _basic_facts(row: ArtifactRow, content: Content, outline: Outline) -> list[str]:
    """Return an artifact's type, size, number of pages or lines, and any unusual encoding."""
    facts = [_type_label(row), size_text(row.size)]
    text = content.text
    if outline.pages:
        facts.append(count_text(len(outline.pages), "page"))
    elif text and not is_table(content.media_type) and content.media_type not in DOCUMENT_TYPES:
        line_count = text.count("\n") + (0 if text.endswith("\n") else 1)
        facts.append(count_text(line_count, "line"))
    if content.encoding:
        label = _ENCODING_LABELS.get(content.encoding, content.encoding)
        caveat = ", which is a guess" if content.needs_charset else ""
        facts.append(f"read as {label}{caveat}")
    elif content.needs_charset:
        facts.append("perhaps text, but not in UTF-8, UTF-16 or Windows-1252")
    return facts


def _describe_tables(tables: list[Table], budget: int) -> list[str]:
    """Name the tables that fit in half of a token budget, and spend the rest on their columns."""
    headings: list[str] = []
    for table in tables:
        # A table that is named after its sheet or file, or is the only one, needs little more.
        origin = table.origin if len(tables) > 1 else table.source
        if table.label and table.name != "data":
            origin = table.title and excerpt(table.title)
        name = _truncate(table.name, 20) + (f" ({_truncate(origin, 20)})" if origin else "")
        heading = f"Table {name}, {count_text(table.row_count, 'row')}"
        if headings and count_tokens("\n".join([*headings, heading])) > budget // 2:
            break
        headings.append(heading)
    footer = []
    if rest := ", ".join(table.name for table in tables[len(headings) :]):
        is_short = fits_in_tokens(rest, budget // 5)
        footer = [f"Other tables: {rest}." if is_short else f"SHOW TABLES lists all {len(tables)}."]
    budget -= count_tokens(".\n".join([*headings, *footer]))

    lines = []
    for position, heading in enumerate(headings):
        remaining = len(headings) - position
        # The first table gets at least half of the budget, and the others share the rest equally.
        shares = min(remaining, 2) if position == 0 else remaining
        details = _describe_columns(tables[position], budget // shares)
        budget -= count_tokens(details)
        lines.append(heading + details)
    return lines + footer


def _describe_columns(table: Table, budget: int) -> str:
    """Return the text after a table's heading: its columns, notes and values beside the rows."""
    columns = ", ".join(table.column_definitions())
    spare = budget - count_tokens(truncate_to_tokens(columns, budget)) - 10
    note_tokens = max(budget // 3, spare // 2 if table.beside else spare)
    notes = f" {_truncate(' '.join(table.notes()), note_tokens)}".rstrip()
    # A pagination cursor is often long and is useless if truncated, so it gets any spare tokens.
    spare = max(budget // 3, spare - count_tokens(notes))
    beside = f" Beside the rows: {_truncate(table.beside, spare)}" if table.beside else ""
    budget -= count_tokens(notes + beside)
    if len(truncate_to_tokens(columns, budget)) < len(columns):
        hint = f"… ({len(table.columns)} columns; DESCRIBE {table.name} lists them)"
        if budget < count_tokens(hint):
            return f".{notes}{beside}"
        start = truncate_to_tokens(columns, budget - count_tokens(hint))
        columns = start.rpartition(", ")[0] + hint
    return f": {columns}.{notes}{beside}"


def _tokens_left(lines: list[str]) -> int:
    return _PREVIEW_TOKENS - count_tokens("\n".join(lines))


def _truncate(text: str, tokens: int) -> str:
    start = truncate_to_tokens(text, max(tokens, 0))
    return start if len(start) == len(text) else f"{start}…"
