"""An artifact's handle, its database row, and the public `Artifact` record.

A handle has the form `hive://NAME/NAMESPACE`. The name is the memory's, and the *namespace* is the
artifact's random id of 32 hex digits.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime

from langchain_hivemem.core.display import Displayed, size_text
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.messages.turns import MEMORY_NAME
from langchain_hivemem.tables.formats import FILE_TYPES
from langchain_hivemem.task_memory.content import Content

_MAX_HANDLE_LENGTH = 200
# Models put a handle in quotes or brackets, end it with a period, or leave out its prefix.
_WRITTEN_HANDLE = re.compile(
    rf"""[\s"'`<(\[“‘\\]*(?:(?:hive://)?(?P<name>{MEMORY_NAME.pattern})/|hive://)?"""
    r"""(?P<namespace>[0-9a-f]{32})[\s"'`>)\]”’\\.,/]*""",
    re.IGNORECASE | re.ASCII,
)


class UnknownHandle(ArgumentError):
    """A handle is malformed, or names no artifact that the caller may access."""


@dataclass(frozen=True)
class ParsedHandle:
    name: str | None
    """The memory's name, or None if it was left out."""
    namespace: str


def parse_handle(handle: object) -> ParsedHandle | None:
    """Parse a handle as a model may write it. Return None if the value is not a handle."""
    if not isinstance(handle, str) or len(handle) >= _MAX_HANDLE_LENGTH:
        return None
    match = _WRITTEN_HANDLE.fullmatch(handle)
    return ParsedHandle(match["name"], match["namespace"].lower()) if match else None


@dataclass(frozen=True)
class ArtifactRow:
    """A row of the table `artifacts`. The fields are its columns."""

    namespace: str
    memory: str
    user_id: str | None
    thread_id: str | None
    tool: str | None
    sealed: int
    media_type: str
    size: int
    characters: int | None
    """The length of the text, or None if the artifact is binary."""
    has_original_bytes: int
    """Whether bytes are stored as well as the text, or instead of it."""
    created_at: int
    used_at: int
    retention: int | None
    expires_at: int | None
    history_key: str | None = None
    tenant_id: str | None = None

    @property
    def handle(self) -> str:
        return f"hive://{self.memory}/{self.namespace}"


class NotText(ArgumentError):
    """An artifact has no text. The memory tools add advice for the model to this error."""

    def __init__(self, row: ArtifactRow, is_table: bool = False) -> None:
        super().__init__(row, is_table)
        self.row, self.is_table = row, is_table

    def __str__(self) -> str:
        return f"{self.row.handle} holds {self.row.media_type}, which is not text"


@dataclass(frozen=True)
class Artifact(Displayed):
    """A tool's output or other content that a `TaskMemory` stores. `size` is in bytes.

    ```python
    artifact = memory.load(handle)
    print(artifact.media_type, artifact.size, artifact.text[:100])
    ```
    """

    handle: str
    media_type: str
    size: int
    _row: ArtifactRow = field(repr=False, compare=False)
    _created_at: datetime = field(repr=False, compare=False)
    _text_start: str | None = field(repr=False, compare=False)
    _load_content: Callable[[], Content] = field(repr=False, compare=False)
    _load_readable: Callable[[], str] = field(repr=False, compare=False)

    @property
    def text(self) -> str:
        """The content as text. This raises an error for an image or other binary content."""
        if self._row.characters is None:
            others = ".data or .readable" if self.media_type in FILE_TYPES else ".data"
            raise ArgumentError(f"{self.handle} holds {self.media_type}, not text; use {others}")
        return self._load_content().text or ""

    @property
    def readable(self) -> str:
        """The text that is read and searched, such as a PDF's text or a web page as Markdown."""
        return self._load_readable()

    @property
    def data(self) -> bytes:
        """The original bytes. Content that was given as a string is encoded as UTF-8."""
        return self._load_content().data

    def _cells(self) -> Mapping[str, object]:
        return {
            "handle": self.handle,
            "type": self.media_type,
            "size": size_text(self.size),
            "tool": self._row.tool,
            "thread": self._row.thread_id,
            "user": self._row.user_id,
            "tenant": self._row.tenant_id,
            "created": self._created_at,
            "content": "(sealed)" if self._row.sealed else self._text_start,
        }
