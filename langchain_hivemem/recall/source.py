"""The `PromptSource` that adds earlier messages to each question."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import date

from langchain_core.messages import BaseMessage

from langchain_hivemem.compat.runs import current_config, in_subgraph
from langchain_hivemem.core.scope import Scope
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.messages.turns import speaker_role, starts_turn
from langchain_hivemem.prompt.pipeline import (
    Addition,
    AdditionText,
    Prompt,
    PromptSource,
    TurnCache,
)
from langchain_hivemem.recall.quoting import quote_conversations
from langchain_hivemem.recall.records import Hit, Recalled, ThreadFilter
from langchain_hivemem.recall.search import ConversationSearch
from langchain_hivemem.recall.tools import conversation_tools

_CONTEXT_CHARACTERS = 300


@dataclass(frozen=True)
class _TurnRecall:
    """The result of the one search that is made for a turn."""

    recalled: Recalled
    today: date
    run_started_at: int | None


class RecallSource(PromptSource):
    """Adds to each question the most relevant earlier messages that are not in its prompt.

    It searches once for each turn, so the prompt does not change during the turn's tool calls.
    With `max_tokens` of 0, it only provides the tools.
    """

    def __init__(
        self,
        storage: Storage,
        conversations: ConversationSearch,
        visible_to: Callable[[Scope], ThreadFilter],
        max_tokens: int,
    ) -> None:
        self.tools = conversation_tools(conversations, lambda: visible_to(Scope.current()))
        self._conversations, self._visible_to = conversations, visible_to
        self._max_tokens = max_tokens
        self._turns = TurnCache[_TurnRecall](storage)

    def extend(self, scope: Scope, prompt: Prompt) -> Prompt:
        threads, is_subgraph = self._visible_to(scope), in_subgraph(current_config())

        def find(kept: Sequence[BaseMessage], query: str) -> _TurnRecall:
            # The window changes the text of some messages. For example, it dates replayed ones.
            originals = {message.id: message for message in prompt.messages if message.id}
            in_prompt = [originals.get(message.id or "", message) for message in kept]
            recalled = Recalled([], self._max_tokens)
            if query.strip():
                context = previous_exchange(prompt.messages)
                recalled = self._conversations.recall(
                    threads, query, context, in_prompt, self._max_tokens
                )
            if not is_subgraph:  # A subgraph's state may not contain the thread's messages at all.
                hits = self._drop_removed(recalled.hits, scope, prompt.conversation)
                recalled = replace(recalled, hits=hits)
            return _TurnRecall(recalled, self._conversations.today(), scope.started_at)

        def render(kept: Sequence[BaseMessage], max_tokens: int) -> AdditionText:
            turn = self._turns.get(scope, prompt.messages, lambda query: find(kept, query))
            hits, today = turn.recalled.hits, turn.today
            if hits and not starts_turn(prompt.messages[-1]):  # The search was made earlier.
                hits = self._conversations.source.still_stored(hits)
            # A run that resumes after an interrupt may have been paused for days.
            if turn.run_started_at != scope.started_at:
                hits = [hit for hit in hits if self._still_exists(threads, hit)]
                today = self._conversations.today()
            quotation = quote_conversations(
                hits,
                min(max_tokens, turn.recalled.max_tokens),
                today=today,
                last_thread=turn.recalled.last_thread,
                own_thread_id=scope.thread_id,
                newest_first=turn.recalled.newest_first,
            )
            ids = dict.fromkeys(hit.message.id or hit.reference for hit in quotation.hits)
            return AdditionText(quotation.text, list(ids))

        return prompt.with_addition(Addition("recalled", self._max_tokens, render))

    def _still_exists(self, threads: ThreadFilter, hit: Hit) -> bool:
        stored = self._conversations.read_around(threads, hit.reference, neighbours=0)
        return [current.message for current in stored] == [hit.message]

    def _drop_removed(
        self, hits: list[Hit], scope: Scope, state: Sequence[BaseMessage]
    ) -> list[Hit]:
        """Leave out the messages that this run has removed from its thread, or forked away from."""
        thread_id = scope.thread_id
        ids_from_thread = {hit.message.id for hit in hits if hit.thread_id == thread_id}
        if thread_id is None or ids_from_thread <= {message.id for message in state}:
            return hits
        removed = self._conversations.source.removed_by_run(thread_id, state)
        return [hit for hit in hits if hit.thread_id != thread_id or hit.message.id not in removed]


def previous_exchange(messages: Sequence[BaseMessage]) -> str:
    """Return the start of the user's message before the newest one, and of the reply to it."""
    backward = reversed(messages)
    next(filter(starts_turn, backward), None)
    texts: dict[str, str] = {}
    for message in backward:
        if (role := speaker_role(message)) and (text := message.text.strip()):
            texts.setdefault(role, text[:_CONTEXT_CHARACTERS])
        if starts_turn(message):
            break
    return "\n".join(reversed(texts.values()))
