"""The tools with which a model saves and searches notes.

No tool has an argument for the project or the user. Each one calls `get_notebook` when it runs,
and that returns the notes of the current caller.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Annotated, Any

from langchain_core.tools import BaseTool
from pydantic import BaseModel, BeforeValidator, Field

from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.messages.llm import (
    TOOL_RESULT_TOKENS,
    as_tool,
    report_argument_errors,
    strip_brackets,
)
from langchain_hivemem.notes.context import RELATED_SCORE, fit_notes, format_block
from langchain_hivemem.notes.note import Note, NoteType, as_list, nearest_type
from langchain_hivemem.notes.notebook import Notebook

_RESULTS = 10
_PAGE_FOOTER_TOKENS = 20
_MAX_PAGE_NOTES = 200  # This is more than can fit.
_MAX_OFFSET = 1_000_000
_MAX_SIMILAR_NOTES = 3
_SIMILAR_SCORE = 0.45
_SIMILAR_NOTES_TOKENS = 500

_TypeArgument = Annotated[NoteType, BeforeValidator(nearest_type)]


class NoteArguments(BaseModel):
    """Save a note that will be useful in later conversations."""

    text: str = Field(description="One fact, clear without this conversation.")
    type: _TypeArgument = Field("learning", description="A fact is about the user or the world.")
    reason: str | None = Field(None, description="For a decision.")
    alternatives: Annotated[list[str] | None, BeforeValidator(as_list)] = Field(
        None, description="For a decision: each 'option: why not'."
    )
    solution: str | None = Field(None, description="For an error.")
    prevention: str | None = Field(None, description="For an error.")
    category: str | None = Field(None, description="For a learning, a pattern or a fact.")
    supersedes: str | None = Field(None, description="The id of a note that this one replaces.")
    pinned: bool = Field(False, description="Only for what every reply to this user must respect.")


def note_tools(
    get_notebook: Callable[[], Notebook], is_temporary: Callable[[], bool] = lambda: False
) -> list[BaseTool]:
    """Return the tools `remember_note` and `search_notes`."""

    def remember_note(**record: Any) -> str:
        notebook = get_notebook()
        if is_temporary():
            return "Not saved: this conversation is temporary."
        if not notebook.may_save:
            return "Not saved: this visitor is not signed in, so notes are not kept."
        with report_argument_errors():
            [draft] = notebook.make_drafts([record])
            [result] = notebook.save_drafts([_apply_pin_rules(notebook, draft)])
        hint = _similar_notes_hint(notebook, result.note) if result.is_new else ""
        return result.confirmation() + hint

    def search_notes(
        query: Annotated[str | None, "Leave it out to list all notes."] = None,
        type: _TypeArgument | None = None,
        since: Annotated[str | None, "A span such as 30d, or a date."] = None,
        offset: int = 0,
    ) -> str:
        """Search the notes from earlier conversations, by words and by meaning."""
        notebook = get_notebook()
        with report_argument_errors():
            if not 0 <= offset <= _MAX_OFFSET:
                raise ArgumentError(f"offset must be from 0 to {_MAX_OFFSET}")
            if not query:
                return _list_page(notebook.active(type=type, since=since or None), offset)
            notes = notebook.search(query, type=type, since=since or None, limit=offset + _RESULTS)
        weak_below = notebook.catalog.threshold(RELATED_SCORE)
        lines = fit_notes(notes[offset:], TOOL_RESULT_TOKENS, weak_below)
        return format_block(lines) or "No note matches."

    return [as_tool(remember_note, args_schema=NoteArguments), as_tool(search_notes)]


def context_tool(get_notebook: Callable[[], Notebook]) -> BaseTool:
    """Return the tool `get_context`, for an agent that has no middleware to add its notes."""

    def get_context(query: Annotated[str | None, "The task at hand."] = None) -> str:
        """Get the notes to know before starting work: pinned ones, then the most useful."""
        return get_notebook().context(query, TOOL_RESULT_TOKENS) or "There are no notes yet."

    return as_tool(get_context)


def _list_page(notes: Iterator[Note], offset: int) -> str:
    """Return the notes from `offset` on that fit in a tool's result, and how to get the rest."""
    page = list(islice(notes, offset, offset + _MAX_PAGE_NOTES))
    lines = fit_notes(page, TOOL_RESULT_TOKENS - _PAGE_FOOTER_TOKENS)
    has_more = len(lines) < len(page)
    footer = f"For more, call again with offset={offset + len(lines)}." if has_more else ""
    return format_block(lines, footer) or "No note matches."


def _apply_pin_rules(notebook: Notebook, draft: Note) -> Note:
    """Stop a model from changing which shared notes are pinned.

    A private note that supersedes a pinned one is pinned too.
    """
    older_id = strip_brackets(draft.supersedes or "") or None
    older = notebook.get(older_id) if older_id else None
    was_pinned = bool(older and older.pinned and notebook.scope.allows(older, strict=True))
    if draft.user_id is None and draft.pinned:
        raise ArgumentError("only a user's private note can be pinned; save it without pinned")
    if draft.user_id is None and was_pinned:
        raise ArgumentError(
            f"the note {older_id} is shared and pinned, so a person must replace it; "
            "leave supersedes out"
        )
    return replace(draft, supersedes=older_id, pinned=draft.pinned or was_pinned)


def _similar_notes_hint(notebook: Notebook, new_note: Note) -> str:
    """Return text for the tool's result that lists the notes which a new note may replace."""
    matches = notebook.similar(
        new_note.text, _MAX_SIMILAR_NOTES + 1, owned_only=True, min_score=_SIMILAR_SCORE
    )
    others = [note for note in matches if note.id != new_note.id][:_MAX_SIMILAR_NOTES]
    similar = [
        note for note in others if (note.score or 0) >= notebook.catalog.threshold(_SIMILAR_SCORE)
    ]
    if not similar:
        return ""
    return (
        " These notes are similar. If the new one replaces one of them, call remember_note again "
        "with the same arguments, and its id as supersedes.\n"
        + format_block(fit_notes(similar, _SIMILAR_NOTES_TOKENS))
    )
