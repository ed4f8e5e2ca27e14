"""Forgetting across the parts: a note takes its turns with it, and a turn takes its notes.

`Forgetter` serves `Hive.forget`, `Notes.forget` under a hive, the command line and the MCP server.
`forgetting_tools` gives it to a model.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby
from typing import Annotated

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langchain_core.tools import BaseTool

from langchain_hivemem.checkpoints.forgetting import StoredTurn, ThreadTurns
from langchain_hivemem.checkpoints.search import ThreadSource
from langchain_hivemem.compat.runs import chat_history_of, current_config, in_subgraph, state_value
from langchain_hivemem.core.scope import Scope, Selection
from langchain_hivemem.database.users import Owner
from langchain_hivemem.errors import AccessError, ArgumentError
from langchain_hivemem.messages.llm import as_tool, report_argument_errors, strip_brackets
from langchain_hivemem.messages.turns import newest_turn, speaker_role
from langchain_hivemem.notes.attribution import AGENT
from langchain_hivemem.notes.context import fit_notes, format_block
from langchain_hivemem.notes.note import Note
from langchain_hivemem.notes.notebook import Notebook
from langchain_hivemem.notes.turn_matching import best_matching
from langchain_hivemem.recall.quoting import quote_messages
from langchain_hivemem.recall.records import Hit, ThreadFilter
from langchain_hivemem.utils.text import count_text

_MAX_IDS = 100
_MIN_UNIQUE_ID_LENGTH = 16
_CLOSE_MESSAGES_TOKENS = 700
_CLOSE_NOTES_TOKENS = 400
_MAX_CLOSE_NOTES = 5
_CLOSE_NOTE_SCORE = 0.45
_MAX_SUBJECTS = 3


@dataclass
class Forgotten:
    """What one call has forgotten."""

    turns: list[StoredTurn] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)

    @property
    def turn_count(self) -> int:
        """A turn that is in several copies of a thread counts once."""
        return len({turn.origin for turn in self.turns})

    def describe(self) -> str:
        """Return sentences for a model or a person. They quote none of the text."""
        parts = [note.id for note in self.notes]
        if count := self.turn_count:
            parts.append(f"{count_text(count, 'turn')} of conversation")
        text = f"Forgot {' and '.join(parts)}." if parts else "That was forgotten already."
        if any(note.supersedes for note in self.notes):
            text += " The older note that it replaced stays superseded, and does not come back."
        return text


@dataclass(frozen=True)
class Forgetter:
    """Forgets turns and notes at one location. Each call takes the caller's `Notebook`."""

    source: ThreadSource

    def forget_messages(self, notebook: Notebook, ids: Collection[str]) -> Forgotten:
        """Forget the turns that have these messages, in the threads that the caller may access."""
        selection = self._selection(notebook.scope)
        turns, unreadable = self._turns.find(selection, ids)
        missing = set(ids).difference(*(turn.ids for turn in turns))
        # Recall reports a message that has no id by its reference.
        referenced = {id: self._turns.at_reference(selection, id) for id in missing}
        turns += self._with_copies(notebook.scope, list(chain(*referenced.values())))
        if unreadable and not all(referenced.values()):
            raise AccessError(
                f"the thread {unreadable[0].thread_id!r} cannot be read, so a message may have "
                "been missed and nothing was forgotten; use a saver that has its serde and key"
            )
        for id in ids:
            matches = [turn for turn in turns if id in turn.ids]
            thread_ids = sorted({turn.thread.thread_id for turn in matches})
            if len(thread_ids) > 1 and len({turn.origin for turn in matches}) > 1:
                raise ArgumentError(
                    f"the threads {thread_ids[0]!r} and {thread_ids[1]!r} have different messages "
                    f"with the id {id!r}, so nothing was forgotten; pass user_id, or give the id "
                    "of the reply"
                )
        return self._forget_turns(notebook, turns)

    def forget_note(self, notebook: Notebook, note_id: str) -> Forgotten | None:
        """Forget a note and the turns that it came from. Return None if there is no such note."""
        if (note := notebook.own_note(note_id)) is None:
            return None
        # The turns go first. If this is interrupted, the note is still there to try again with.
        turns = self._source_turns(notebook, note, forget_unreadable=True)
        result = self._forget_turns(notebook, turns, keep=note)
        self.delete_note(notebook, note)
        result.notes.insert(0, note)
        return result

    def forget_found(
        self, notebook: Notebook, visible: ThreadFilter, ids: Sequence[str]
    ) -> Forgotten:
        """Forget the turns of messages that a model names as recall shows them."""
        turns = []
        for reference in ids:
            hits = self.source.search.read_around(visible, reference, neighbours=0)
            if not hits:
                raise ArgumentError(
                    f"there is no message {reference[:80]!r}, so no earlier turn was "
                    "forgotten; search_conversations gives ids"
                )
            turns += self._turns.at_reference(Selection(Scope()), hits[0].reference)
        return self._forget_turns(notebook, self._with_copies(notebook.scope, turns))

    def forget_running_turn(self, scope: Scope) -> None:
        """Forget the turn in which a model is asked to forget, as it repeats the fact."""
        for messages in self._running_turns(scope) if scope.thread_id else ():
            self._turns.forget_running(str(scope.thread_id), messages)

    def running_ids(self, scope: Scope) -> tuple[str, ...]:
        """Return the ids that a note gets as its sources, if it is saved in the current run."""
        messages = (message for turn in self._running_turns(scope) for message in turn)
        return tuple(dict.fromkeys(m.id for m in messages if m.id and speaker_role(m)))

    def delete_note(self, notebook: Notebook, note: Note) -> bool:
        """Delete a note, and its text from the tool results that quote it."""
        self._turns.remove_quotes_of_note(note.id, note.tenant_id)
        return notebook.forget(note.id)

    def _running_turns(self, scope: Scope) -> list[list[BaseMessage]]:
        """Return the turn in the current graph's state and, for a subagent, the thread's too."""
        config = current_config()
        turn = newest_turn(state_value(config, self.source.messages_key))
        turns = [turn] if turn else []
        if chain_run := getattr(chat_history_of(config), "_chain_run", None):
            turns.append([HumanMessage("", id=chain_run.question_id)])  # It is stored at the end.
        if scope.thread_id and (in_subgraph(config) or not turn):
            for stored in self._turns.of_thread(scope.thread_id)[-1:]:
                last = stored.entries[-1].message
                if not isinstance(last, AIMessage) or last.tool_calls:  # It is not answered yet.
                    turns.append([entry.message for entry in stored.entries])
        return turns

    def message_ids(self, thread_id: str) -> set[str]:
        return {id for turn in self._turns.of_conversation(thread_id) for id in turn.ids}

    @property
    def _turns(self) -> ThreadTurns:
        return ThreadTurns(self.source.threads, self.source.messages_key)

    def _selection(self, scope: Scope) -> Selection:
        return Selection(scope.as_visitor(self.source.options.separates_visitors))

    def _with_copies(self, scope: Scope, turns: Sequence[StoredTurn]) -> list[StoredTurn]:
        """Add the same turns in the threads that `copy_thread` has made."""
        identities = {turn.origin for turn in turns}
        ids = {id for turn in turns for id in turn.ids}
        found, _ = self._turns.find(self._selection(scope), ids)
        copies = [turn for turn in found if turn.origin in identities]
        return _distinct([*turns, *copies])

    def _forget_turns(
        self, notebook: Notebook, turns: Sequence[StoredTurn], keep: Note | None = None
    ) -> Forgotten:
        """Forget turns, and then the notes that came from forgotten turns alone."""
        for turn in turns:
            self._turns.forget(turn)
        result = Forgotten([turn for turn in turns if not turn.is_forgotten])
        ids = {id for turn in turns for id in turn.ids}
        without_ids = {turn.thread.thread_id for turn in turns if not turn.ids}

        def may_be_from_turns(note: Note) -> bool:
            return bool(ids.intersection(note.sources)) or note.session in without_ids

        for owner in {
            Owner(
                turn.thread.user_id or notebook.user_id,
                turn.thread.tenant_id or notebook.scope.tenant_id,
            )
            for turn in turns
        }:
            owners_notes = notebook.of_owner(owner)
            for note in owners_notes.owned_where(may_be_from_turns):
                if note == keep:
                    continue
                sources = self._source_turns(owners_notes, note)
                if sources and all(turn.is_forgotten for turn in sources):
                    self.delete_note(owners_notes, note)
                    result.notes.append(note)
        return result

    def _source_turns(
        self, notebook: Notebook, note: Note, *, forget_unreadable: bool = False
    ) -> list[StoredTurn]:
        """Return the stored turns that a note came from."""
        owner = Scope().as_owner(note).restricted()
        # `Notes(user_id=...)` also takes notes in the runs that have no user.
        own = [
            turn
            for turn in (self._turns.of_conversation(note.session) if note.session else [])
            if owner.allows(turn.thread, shared=True)
        ]
        # Format 2's `remember_note` recorded no sources, but its call is in the turn.
        turns = [turn for turn in own if turn.saved_note(note.text) or turn.ids & {*note.sources}]
        if not turns and note.author == AGENT:  # A state of dicts or tuples has no ids to record.
            turns = [turn for turn in own if not turn.ids]
        found, unreadable = self._turns.find(Selection(owner), note.sources)
        for turn in found:
            shared_ids = turn.ids.intersection(note.sources)
            if turn.thread.thread_id == note.session or any(map(is_unique_id, shared_ids)):
                turns.append(turn)
        if forget_unreadable and note.sources:
            has_all = {id for turn in turns for id in turn.ids} >= set(note.sources)
            in_session = [row for row in unreadable if row.thread_id == note.session]
            for row in in_session if in_session or has_all else unreadable:
                self._turns.forget_unreadable(row, note.sources)
        turns = sorted(_distinct(turns), key=lambda turn: (turn.thread.conversation, turn.position))
        exact = [turn for turn in turns if turn.saved_note(note.text)]
        # A note that format 2 learned lists every turn that was read. Those follow each other.
        best = [
            run[index]
            for run in _consecutive_runs([turn for turn in turns if turn not in exact])
            for index in best_matching(notebook.catalog, note, [turn.text for turn in run])
        ]
        return self._with_copies(owner, [*exact, *best])


def is_unique_id(message_id: str) -> bool:
    """Return whether an id looks generated. An application may number each thread from 1."""
    return len(message_id) >= _MIN_UNIQUE_ID_LENGTH


def _distinct(turns: Sequence[StoredTurn]) -> list[StoredTurn]:
    return list(
        {(turn.thread.conversation, turn.entries[0].number): turn for turn in turns}.values()
    )


def _consecutive_runs(turns: Sequence[StoredTurn]) -> Iterator[list[StoredTurn]]:
    for _, run in groupby(
        enumerate(turns), lambda t: (t[1].thread.conversation, t[1].position - t[0])
    ):
        yield [turn for _, turn in run]


def forgetting_tools(
    forgetter: Forgetter,
    get_notebook: Callable[[], Notebook],
    visible_threads: Callable[[], ThreadFilter],
    *,
    by_author: bool = False,
) -> list[BaseTool]:
    """Return the tools `forget_note` and `forget_messages`.

    With `by_author`, a caller that has no user can delete the shared notes that its author wrote.
    """

    def forget_note(id: Annotated[str, "As it is shown in brackets."]) -> str:
        """Delete a note permanently, when it is wrong or the user asks. To update, supersede."""
        notebook = get_notebook()
        forgetter.forget_running_turn(notebook.scope)
        with report_argument_errors():
            note = notebook.get(strip_brackets(id))
            if note is None or note.project != notebook.project:
                raise ArgumentError("there is no note with that id; search for the id")
            if note.user_id is None:
                if not (by_author and notebook.scope.allows(note, strict=True)):
                    raise ArgumentError("that note is shared; only private notes can be deleted")
                if note.author != notebook.get_author():
                    raise ArgumentError("that note is another author's; supersede it instead")
            result = forgetter.forget_note(notebook, note.id) or Forgotten()
        return result.describe() + close_matches(notebook, [note.text])

    def forget_messages(ids: Annotated[list[str], "As they are shown in brackets."]) -> str:
        """Forget earlier messages, and the rest of their turns, when the user asks."""
        notebook, visible = get_notebook(), visible_threads()
        with report_argument_errors():
            try:
                if not 0 < len(ids) <= _MAX_IDS:
                    raise ArgumentError(f"give from 1 to {_MAX_IDS} ids")
                result = forgetter.forget_found(notebook, visible, list(map(strip_brackets, ids)))
            finally:  # This comes second, because the ids may be those of the running turn.
                forgetter.forget_running_turn(notebook.scope)
        subjects = [turn.entries[0].message.text for turn in result.turns]
        return result.describe() + close_matches(notebook, subjects)

    def close_matches(notebook: Notebook, subjects: Sequence[str]) -> str:
        """Return text that lists the messages and notes which may hold the same fact."""
        search, threads = forgetter.source.search, visible_threads()
        min_score = notebook.catalog.threshold(_CLOSE_NOTE_SCORE)
        hits: dict[str, Hit] = {}
        notes: dict[str, Note] = {}
        for subject in filter(str.strip, subjects[:_MAX_SUBJECTS]):
            hits |= {hit.reference: hit for hit in search.close_matches(threads, subject)}
            similar = notebook.similar(
                subject, _MAX_CLOSE_NOTES, owned_only=True, min_score=min_score
            )
            notes |= {note.id: note for note in similar}
        blocks = [
            quote_messages(hits.values(), _CLOSE_MESSAGES_TOKENS, search.today()).text,
            format_block(fit_notes(notes.values(), _CLOSE_NOTES_TOKENS)),
        ]
        if not any(blocks):
            return ""
        advice = " These are close matches. Forget any that hold the same fact too."
        return "\n".join([advice, *filter(None, blocks)])

    return [as_tool(forget_note), as_tool(forget_messages)]
