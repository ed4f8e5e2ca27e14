"""The tools with which a model keeps and finds notes. They cannot name a project or a user."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

from langchain_core.tools import BaseTool, StructuredTool, ToolException

from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.notes import prompt
from langchain_hivemem.notes.drafts import arguments
from langchain_hivemem.notes.note import NoteType
from langchain_hivemem.notes.notebook import Notebook

# Below the size at which task memory takes a result off the prompt.
_ANSWER_TOKENS = 1800


def note_tools(for_run: Callable[[], Notebook]) -> list[BaseTool]:
    def remember_note(
        text: Annotated[str, "One fact, clear without this conversation."],
        type: NoteType = "learning",
        reason: Annotated[str | None, "For a decision."] = None,
        alternatives: Annotated[list[str] | None, "For a decision: each 'option: why not'."] = None,
        solution: Annotated[str | None, "For an error."] = None,
        prevention: Annotated[str | None, "For an error."] = None,
        category: Annotated[str | None, "For a learning or a pattern."] = None,
        supersedes: Annotated[str | None, "The id of a note that this one replaces."] = None,
    ) -> str:
        """Save a note that will be useful in later conversations."""
        older = supersedes and supersedes.strip("[] ")  # The model reads ids in brackets.
        record = arguments(text, type, reason, alternatives, solution, prevention, category, older)
        notes = for_run()
        with _correctable():
            return notes.save([record])[0].confirmation()

    def search_notes(
        query: str,
        type: NoteType | None = None,
        since: Annotated[str | None, "A span such as 30d, or a date."] = None,
    ) -> str:
        """Search the notes from earlier conversations, by words and by meaning."""
        notes = for_run()
        with _correctable():
            found = notes.search(query, type=type, since=since or None)
        return prompt.block(found, _ANSWER_TOKENS) or "No note matches."

    return [
        StructuredTool.from_function(function, handle_tool_error=True)
        for function in (remember_note, search_notes)
    ]


@contextmanager
def _correctable() -> Iterator[None]:
    """Tell the model what was wrong with its arguments. Any other error is the developer's."""
    try:
        yield
    except ArgumentError as error:
        raise ToolException(f"Error: {error}") from error
