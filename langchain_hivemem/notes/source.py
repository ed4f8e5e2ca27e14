"""Notes as a source of prompts: adding the useful ones, and learning from each turn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from langchain_core.messages import BaseMessage

from langchain_hivemem.core.scope import Scope
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.notes import prompt as formatting
from langchain_hivemem.notes.learning.learner import Learner
from langchain_hivemem.notes.notebook import Notebook
from langchain_hivemem.notes.prompt import NoteLine
from langchain_hivemem.notes.tools import forget_tool, note_tools
from langchain_hivemem.prompt.pipeline import (
    Addition,
    AdditionText,
    Prompt,
    PromptSource,
    TurnCache,
)


@dataclass(frozen=True)
class _TurnNotes:
    lines: Sequence[NoteLine]
    message_count: int
    """How many messages there were when the notes were chosen."""
    started_at: int | None
    """When the run that chose them started."""


class NotesSource(PromptSource):
    """Chooses notes once for each turn, and queues the turn for learning.

    Args:
        notebook_for: Returns the notes that a caller sees.
        is_temporary: Returns whether a run is temporary, and so must not save or teach anything.
        in_hive: Put only the pinned notes in the system message, and the rest after the question.
            Also offer `forget_note`.
        learns_without_user: Learn shared notes from runs that have no user.
    """

    def __init__(
        self,
        storage: Storage,
        notebook_for: Callable[[Scope], Notebook],
        max_tokens: int,
        learner: Learner | None,
        is_temporary: Callable[[Scope], bool],
        *,
        in_hive: bool,
        learns_without_user: bool,
    ) -> None:
        def current_notebook() -> Notebook:
            return notebook_for(Scope.current())

        tools = note_tools(current_notebook, lambda: is_temporary(Scope.current()))
        self.tools = [*tools, forget_tool(current_notebook)] if in_hive else tools
        self.observes_turns = learner is not None
        self._notebook_for, self._max_tokens, self._learner = notebook_for, max_tokens, learner
        self._is_temporary, self._in_hive = is_temporary, in_hive
        self._learns_without_user = learns_without_user
        self._turns = TurnCache[_TurnNotes](storage)

    def extend(self, scope: Scope, prompt: Prompt) -> Prompt:
        # The turn so far is queued now, because the run may fail, or a summary may replace it.
        self._queue_turn(scope, prompt.conversation, run_ended=False)
        chosen = self._choose(self._notebook_for(scope), prompt.messages)
        if not self._in_hive:
            prompt = prompt.without_reasoning_before(chosen.message_count)
            return prompt.with_system_text(formatting.block(chosen.lines))
        pinned = [line for line in chosen.lines if line.leads]
        others = [line.note for line in chosen.lines if not line.leads]
        # The room is the same in every turn, so that the window does not have to move for it.
        room = self._max_tokens - formatting.tokens(pinned) if others else 0

        def supply(_: Sequence[BaseMessage], max_tokens: int) -> AdditionText:
            shown = formatting.fitted(others, min(max_tokens, room))
            return AdditionText(
                formatting.block(shown), [line.note.id for line in (*pinned, *shown)]
            )

        prompt = prompt.with_system_text(formatting.block(pinned))
        return prompt.with_addition(Addition("notes", room, supply))

    def finish_turn(self, scope: Scope, conversation: Sequence[BaseMessage]) -> None:
        self._queue_turn(scope, conversation, run_ended=True)

    def _choose(self, notes: Notebook, messages: Sequence[BaseMessage]) -> _TurnNotes:
        started_at = notes.scope.started_at

        def find(query: str) -> _TurnNotes:
            lines = notes.recall(query, self._max_tokens, lean=self._in_hive)
            return _TurnNotes(lines, len(messages), started_at)

        chosen = self._turns.get(notes.scope, messages, find)
        # A resumed run keeps its turn's notes, unless one of them has been deleted since.
        if chosen.started_at == started_at or all(notes.get(line.note.id) for line in chosen.lines):
            return chosen
        return self._turns.get(notes.scope, messages, find, variant=started_at)

    def _queue_turn(
        self, scope: Scope, conversation: Sequence[BaseMessage], *, run_ended: bool
    ) -> None:
        if self._learner is None or (scope.user_id is None and not self._learns_without_user):
            return
        if not self._is_temporary(scope):
            self._learner.queue_turn(self._notebook_for(scope), conversation, run_ended=run_ended)
