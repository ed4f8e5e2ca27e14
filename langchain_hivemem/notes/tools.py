"""The tools with which a model keeps and finds notes. They cannot name a project or a user."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any

from langchain_core.tools import BaseTool
from pydantic import BaseModel, Field

from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.messages.llm import (
    TOOL_RESULT_TOKENS,
    as_tool,
    report_argument_errors,
    strip_brackets,
)
from langchain_hivemem.notes import prompt
from langchain_hivemem.notes.note import Note, NoteType
from langchain_hivemem.notes.notebook import Notebook
from langchain_hivemem.notes.saving import SavedNote

_MAX_ALIKE = 3
_ALIKE_SCORE = 0.45
_ALIKE_TOKENS = 500


class NoteArguments(BaseModel):
    """Save a note that will be useful in later conversations."""

    text: str = Field(description="One fact, clear without this conversation.")
    type: NoteType = Field("learning", description="A fact is about the user or the world.")
    reason: str | None = Field(None, description="For a decision.")
    alternatives: list[str] | None = Field(
        None, description="For a decision: each 'option: why not'."
    )
    solution: str | None = Field(None, description="For an error.")
    prevention: str | None = Field(None, description="For an error.")
    category: str | None = Field(None, description="For a learning, a pattern or a fact.")
    supersedes: str | None = Field(None, description="The id of a note that this one replaces.")
    pinned: bool = Field(False, description="Only for what every reply to this user must respect.")


def note_tools(
    for_run: Callable[[], Notebook], is_temporary: Callable[[], bool] = lambda: False
) -> list[BaseTool]:
    """Return `remember_note` and `search_notes`."""

    def remember_note(**record: Any) -> str:
        notes = for_run()
        if is_temporary():
            return "Not saved: this conversation is temporary."
        with report_argument_errors():
            [draft] = notes.drafted([record])
            [saved] = notes.save_drafts([_permitted(notes, draft)])
        return saved.confirmation() + _alike(notes, saved)

    def search_notes(
        query: str,
        type: NoteType | None = None,
        since: Annotated[str | None, "A span such as 30d, or a date."] = None,
    ) -> str:
        """Search the notes from earlier conversations, by words and by meaning."""
        notes = for_run()
        with report_argument_errors():
            found = notes.search(query, type=type, since=since or None)
        return prompt.block(prompt.fitted(found, TOOL_RESULT_TOKENS)) or "No note matches."

    return [as_tool(remember_note, args_schema=NoteArguments), as_tool(search_notes)]


def context_tool(for_run: Callable[[], Notebook]) -> BaseTool:
    """Return `get_context`, for an agent that has no middleware to put notes in its prompt."""

    def get_context(query: Annotated[str | None, "The task at hand."] = None) -> str:
        """Get the notes to know before starting work: pinned ones, then the most useful."""
        return for_run().context(query, TOOL_RESULT_TOKENS) or "There are no notes yet."

    return as_tool(get_context)


def forget_tool(for_run: Callable[[], Notebook], *, by_author: bool = False) -> BaseTool:
    """Return `forget_note`, for a user's private notes or, if `by_author`, its author's too."""

    def forget_note(id: Annotated[str, "As it is shown in brackets."]) -> str:
        """Delete a note for good, when it is wrong or the user asks. To update, supersede."""
        notes = for_run()
        with report_argument_errors():
            note = notes.get(strip_brackets(id))
            if note is None or note.project != notes.project:
                raise ArgumentError("there is no note with that id; search for the id")
            if note.user_id is None and not (by_author and notes.user_id is None):
                raise ArgumentError("that note is shared; only a user's own can be forgotten")
            if note.user_id is None and note.author != notes.author():
                raise ArgumentError("that note is another author's; supersede it instead")
            notes.forget(note.id)
        return f"Forgot {note.id}."

    return as_tool(forget_note)


def _permitted(notes: Notebook, draft: Note) -> Note:
    """Keep a model from changing which shared notes are pinned. A user's pin passes on."""
    older_id = strip_brackets(draft.supersedes or "") or None
    older = notes.get(older_id) if older_id else None
    was_pinned = bool(older and older.pinned and older.user_id == notes.user_id)
    if notes.user_id is None and draft.pinned:
        raise ArgumentError("only a user's private note can be pinned; save it without pinned")
    if notes.user_id is None and was_pinned:
        raise ArgumentError(
            f"the note {older_id} is shared and pinned, so a person must replace it; "
            "leave supersedes out"
        )
    return replace(draft, supersedes=older_id, pinned=draft.pinned or was_pinned)


def _alike(notes: Notebook, saved: SavedNote) -> str:
    """Return the notes that a new one may have made untrue, as the end of the tool's answer."""
    if not saved.is_new:
        return ""
    near = notes.nearest(saved.note.text, _MAX_ALIKE + 1, own=True, min_score=_ALIKE_SCORE)
    others = [note for note in near if note.id != saved.note.id][:_MAX_ALIKE]
    others = [note for note in others if (note.score or 0) >= notes.catalog.threshold(_ALIKE_SCORE)]
    if not others:
        return ""
    return (
        " These notes are similar. If the new one replaces one of them, call remember_note again "
        "with the same arguments, and its id as supersedes.\n"
        + prompt.block(prompt.fitted(others, _ALIKE_TOKENS))
    )
