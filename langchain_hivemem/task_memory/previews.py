"""The short message that stands in for an artifact in the prompt."""

import re

from langchain_hivemem.core.display import size_text
from langchain_hivemem.errors import HiveMemError
from langchain_hivemem.messages.tokens import count_tokens, head
from langchain_hivemem.messages.turns import HANDLE
from langchain_hivemem.tables.errors import TableError
from langchain_hivemem.tables.formats import CSV, JSON, JSON_LINES, PARQUET, PDF, TSV, WORKBOOKS
from langchain_hivemem.tables.outline import Outline, Table
from langchain_hivemem.task_memory.artifact import ArtifactRow
from langchain_hivemem.task_memory.content import FILES, PAGES, Content, is_table
from langchain_hivemem.task_memory.parsed import ParsedArtifact
from langchain_hivemem.utils.text import printable

# Below the promised 250, which must hold when tokens are estimated too.
_TOKENS = 200
_START_TOKENS = 60
_LARGE_OBJECT = 1_000_000
_KINDS = {
    **{CSV: "CSV", TSV: "TSV", JSON: "JSON", JSON_LINES: "JSON Lines"},
    **dict.fromkeys(PAGES, "HTML"),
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
        if is_table(kind) or kind in PAGES | FILES:
            outline = artifact.outline()
        if kind in PAGES | FILES and kind != PARQUET:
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
    room = _room(lines) - (_START_TOKENS if kind in PAGES else 0)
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
    elif text and not is_table(content.media_type) and content.media_type not in PAGES:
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
    columns = ", ".join(table.listing())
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
