"""An artifact's record, and the artifact as its owner sees it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime

from langchain_hivemem.core.display import Displayed, size_text
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.task_memory.content import PARSEABLE_FILE_TYPES, Content


class UnknownHandle(ArgumentError):
    """A handle is malformed, or opens nothing for whoever gave it."""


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
    has_original_bytes: int
    created_at: int
    used_at: int
    retention: int | None
    expires_at: int | None

    @property
    def handle(self) -> str:
        return f"hive://{self.memory}/{self.namespace}"


class NotText(ArgumentError):
    """An artifact has nothing to read. What to do with it depends on who asks."""

    def __init__(self, entry: ArtifactRow, is_table: bool = False) -> None:
        super().__init__(entry, is_table)
        self.entry, self.is_table = entry, is_table

    def __str__(self) -> str:
        return f"{self.entry.handle} holds {self.entry.media_type}, which is not text"


@dataclass(frozen=True)
class Artifact(Displayed):
    """Something that a `TaskMemory` holds. `size` is in bytes.

    ```python
    artifact = memory.load(handle)
    print(artifact.media_type, artifact.size, artifact.text[:100])
    ```
    """

    handle: str
    media_type: str
    size: int
    _entry: ArtifactRow = field(repr=False, compare=False)
    _created_at: datetime = field(repr=False, compare=False)
    _start: str | None = field(repr=False, compare=False)
    _content: Callable[[], Content] = field(repr=False, compare=False)
    _readable: Callable[[], str] = field(repr=False, compare=False)

    @property
    def text(self) -> str:
        """The content as text. An image or other binary content has none, which is an error."""
        if self._entry.characters is None:
            others = ".data" + " or .readable" * (self.media_type in PARSEABLE_FILE_TYPES)
            raise ArgumentError(f"{self.handle} holds {self.media_type}, not text; use {others}")
        return self._content().text or ""

    @property
    def readable(self) -> str:
        """What is read and searched: a PDF's text, a page as Markdown, or else the text itself."""
        return self._readable()

    @property
    def data(self) -> bytes:
        """The bytes exactly as they were given. Text is in UTF-8."""
        return self._content().data

    def _cells(self) -> Mapping[str, object]:
        return {
            "handle": self.handle,
            "type": self.media_type,
            "size": size_text(self.size),
            "tool": self._entry.tool,
            "thread": self._entry.thread_id,
            "user": self._entry.user_id,
            "created": self._created_at,
            "content": "(sealed)" if self._entry.sealed else self._start,
        }
