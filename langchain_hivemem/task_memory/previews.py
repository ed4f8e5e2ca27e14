"""The short message that stands in for an artifact in the prompt."""

import re
from contextlib import suppress

from langchain_hivemem.conventions.text import printable
from langchain_hivemem.messages.handles import HANDLE
from langchain_hivemem.messages.tokens import count_tokens, head
from langchain_hivemem.tables.columns import quoted
from langchain_hivemem.tables.grid import TableError
from langchain_hivemem.tables.table import Table, read_table
from langchain_hivemem.task_memory.artifact import ArtifactRow, size_text
from langchain_hivemem.task_memory.content import TABLES, Content

# Below the promised 250, which must hold when tokens are estimated too.
_TOKENS = 200
_START_TOKENS = 60
_KINDS = TABLES | {"text/plain": "text", "text/html": "HTML"}
_ENCODINGS = {"cp1252": "Windows-1252", "utf_16": "UTF-16"}
_NEEDLESS_QUOTES = re.compile(r'"([A-Za-z_]\w*)"')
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


def stand_in(entry: ArtifactRow, content: Content) -> str:
    facts = [_kind(entry), size_text(entry.size)]
    if content.encoding:
        facts.append(f"read as {_ENCODINGS.get(content.encoding, content.encoding)}")
    message = f"Stored as {entry.handle} ({', '.join(facts)})."
    if content.text is None:
        return message
    if entry.media_type in TABLES:
        with suppress(TableError):  # A query will say what is wrong with it.
            message += _table_preview(
                read_table(content.text, frugal=True), _TOKENS - count_tokens(message)
            )
    room = min(_START_TOKENS, _TOKENS - count_tokens(message))
    if room < 15:
        return message
    start = head(content.text, room)
    if entry.media_type in TABLES and start.count("\n") > 1:  # Half a cell reads as another value.
        start = start[: start.rindex("\n") + 1]
    return f"{message}\nIt starts:\n{printable(start)}…"


def _kind(entry: ArtifactRow) -> str:
    return _KINDS.get(entry.media_type, entry.media_type[:30])


def _table_preview(table: Table, tokens: int) -> str:
    notes = " ".join(table.notes())
    if len(shown := head(notes, tokens // 3)) < len(notes):
        notes = shown + "…"
    opening = f"\nTable data, {table.row_count:,} row{'s' * (table.row_count != 1)}: "
    columns = ", ".join(f"{quoted(name)} {column.type}" for name, column in table.columns.items())
    columns = _NEEDLESS_QUOTES.sub(r"\1", columns).replace("(38,4)", "")
    listed = head(columns, tokens - count_tokens(opening + notes) - 15)
    if len(listed) < len(columns):
        listed = listed.rpartition(", ")[0]
        listed += f"… ({len(table.columns)} columns; DESCRIBE data lists them)"
    return f"{opening}{listed}. {printable(notes)}".rstrip()
