"""The `PromptSource` for notes, which adds them to prompts and queues turns for learning."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from langchain_core.messages import BaseMessage

from langchain_hivemem.core.scope import Scope
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.messages.turns import starts_turn
from langchain_hivemem.notes.context import (
    RELATED_SCORE,
    NoteLine,
    block_tokens,
    fit_notes,
    format_block,
)
from langchain_hivemem.notes.learning.learner import Learner
from langchain_hivemem.notes.notebook import Notebook
from langchain_hivemem.notes.tools import note_tools
from langchain_hivemem.prompt.pipeline import (
    Addition,
    AdditionText,
    Considered,
    Item,
    Prompt,
    PromptSource,
    TurnCache,
)
from langchain_hivemem.search.phrases import ASKS_FOR_PROFILE

_MAX_COUNTED_NOTES = 2000
_REST_LINE_TOKENS = 25
_EXPLAINED_NOTES = 10


@dataclass(frozen=True)
class _TurnNotes:
    lines: Sequence[NoteLine]
    message_count: int
    """How many messages there were when the notes were chosen."""
    total: int = 0
    """How many notes there are. It is counted only if the question asks for all that is known."""

    def describe_rest(self, shown: int) -> str:
        """Return a line that says how many notes are left out of the prompt, if that matters."""
        if self.total <= shown:
            return ""
        count = f"{'at least ' if self.total == _MAX_COUNTED_NOTES else ''}{self.total - shown}"
        return f"Notes not shown: {count} more. search_notes with no query lists them all."


class NotesSource(PromptSource):
    """Chooses notes once for each turn, and queues the turn for learning.

    Args:
        notebook_for: Returns the notes that a caller sees.
        is_temporary: Returns whether a run is temporary. Such a run saves no notes, and it is not
            learned from.
        in_hive: Put only the pinned notes in the system message, and the rest after the question.
    """

    def __init__(
        self,
        storage: Storage,
        *,
        notebook_for: Callable[[Scope], Notebook],
        max_tokens: int,
        learner: Learner | None,
        is_temporary: Callable[[Scope], bool],
        in_hive: bool,
    ) -> None:
        def current_notebook() -> Notebook:
            return notebook_for(Scope.current())

        self.tools = note_tools(current_notebook, lambda: is_temporary(Scope.current()))
        self.observes_turns = learner is not None
        self._notebook_for = notebook_for
        self._max_tokens = max_tokens
        self._learner = learner
        self._is_temporary = is_temporary
        self._in_hive = in_hive
        self._turns = TurnCache[_TurnNotes](storage)

    def extend(self, scope: Scope, prompt: Prompt) -> Prompt:
        # The turn so far is queued here, because the run may fail, or a summary may replace it.
        if not prompt.is_explained:
            self.observe_turn(scope, prompt.conversation, has_ended=False)
        notebook = replace(self._notebook_for(scope), refreshes_ttl=not prompt.is_explained)
        turn_notes = self._notes_for_turn(notebook, prompt.messages)
        if self._in_hive:
            return self._add_in_two_places(notebook, prompt, turn_notes)
        prompt = prompt.without_reasoning_before(turn_notes.message_count)
        rest = turn_notes.describe_rest(len(turn_notes.lines))
        return prompt.with_system_text(format_block(turn_notes.lines, rest))

    def observe_turn(
        self, scope: Scope, conversation: Sequence[BaseMessage], *, has_ended: bool
    ) -> None:
        notebook = self._notebook_for(scope)
        if self._learner and notebook.may_save and not self._is_temporary(scope):
            self._learner.queue_turn(notebook.scope, conversation, run_ended=has_ended)

    def _add_in_two_places(
        self, notebook: Notebook, prompt: Prompt, turn_notes: _TurnNotes
    ) -> Prompt:
        """Put the pinned notes in the system message, and have the window place the others."""
        pinned = [line for line in turn_notes.lines if line.is_always_shown]
        others = [line.note for line in turn_notes.lines if not line.is_always_shown]
        # The budget is the same in every turn, so that it does not make the window move.
        budget = self._max_tokens - block_tokens(pinned) if others else 0

        def render(_: Sequence[BaseMessage], max_tokens: int) -> AdditionText:
            reserved = _REST_LINE_TOKENS if turn_notes.total else 0
            shown = fit_notes(others, min(max_tokens, budget) - reserved)
            ids = [line.note.id for line in (*pinned, *shown)]
            text = format_block(shown, turn_notes.describe_rest(len(ids)))
            if prompt.is_explained:
                return AdditionText(text, ids, _explain(notebook, prompt, [*pinned, *shown]))
            lines = {_item_of(line): line for line in shown}

            def select(items: Sequence[Item], max_tokens: int) -> AdditionText:
                some = [lines[item] for item in items]
                while block_tokens(some) > max_tokens:
                    some.pop()
                some_ids = [line.note.id for line in (*pinned, *some)]
                return AdditionText(format_block(some), some_ids, (), items[: len(some)], select)

            # The number of notes that are not shown is true only of the whole block.
            return AdditionText(text, ids, items=[*lines], select=None if reserved else select)

        def is_current(items: Sequence[Item]) -> bool:
            return notebook.are_unchanged([item.value for item in items])

        prompt = prompt.with_system_text(format_block(pinned))
        return prompt.with_addition(Addition("notes", budget, render, is_current))

    def _notes_for_turn(self, notebook: Notebook, messages: Sequence[BaseMessage]) -> _TurnNotes:
        def choose_notes(query: str) -> _TurnNotes:
            max_tokens, total = self._max_tokens, 0
            if ASKS_FOR_PROFILE.search(query):
                total = sum(1 for _ in islice(notebook.active(), _MAX_COUNTED_NOTES))
                max_tokens = max(max_tokens - _REST_LINE_TOKENS, 1)
            lines = notebook.context_lines(query, max_tokens, lean=self._in_hive and not total)
            return _TurnNotes(lines, len(messages), total)

        turn_notes = self._turns.get(notebook.scope, messages, choose_notes)
        # A turn keeps its notes, unless one of them has been deleted since its first model call.
        notes = [line.note for line in turn_notes.lines]
        is_later_call = messages and not starts_turn(messages[-1])
        if notes and is_later_call and not notebook.has_all(notes):
            return self._turns.get(notebook.scope, messages, choose_notes, refresh=True)
        return turn_notes


def _item_of(line: NoteLine) -> Item:
    return Item(line.note.id, (line.note.id, line.note.user_id), line.note)


def _explain(notebook: Notebook, prompt: Prompt, shown: Sequence[NoteLine]) -> list[Considered]:
    """Return the notes in a prompt, and the best matches among the others."""
    matches = notebook.similar(prompt.messages[-1].text, len(shown) + _EXPLAINED_NOTES)
    scores = {note.id: note.score or 0.0 for note in matches}
    min_score = notebook.catalog.threshold(RELATED_SCORE)
    considered = {
        note.id: Considered(note.id, "note", note.text, scores.get(note.id, 0.0))
        for note in (line.note for line in shown)
    }
    for note in matches:
        is_related = scores[note.id] >= min_score
        reason = "the notes' token budget is full" if is_related else "not related to the question"
        considered.setdefault(
            note.id, Considered(note.id, "note", note.text, scores[note.id], reason)
        )
    return list(considered.values())
