"""The `PromptSource` that adds earlier messages to each question."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import date

from langchain_core.messages import BaseMessage

from langchain_hivemem.compat.runs import current_config, in_subgraph, is_run
from langchain_hivemem.core.scope import Scope
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.core.tracing import retriever_run
from langchain_hivemem.messages.turns import speaker_role, starts_turn
from langchain_hivemem.prompt.pipeline import (
    Addition,
    AdditionText,
    Considered,
    Item,
    Prompt,
    PromptSource,
    TurnCache,
)
from langchain_hivemem.recall.quoting import Quotation, quote_conversations
from langchain_hivemem.recall.records import Hit, Recalled, ThreadFilter
from langchain_hivemem.recall.search import ConversationSearch
from langchain_hivemem.recall.selection import over_budget
from langchain_hivemem.recall.tools import conversation_tools

_CONTEXT_CHARACTERS = 300
_RUN_NAME = "hivemem_recall"


@dataclass(frozen=True)
class _TurnRecall:
    """The result of the one search that is made for a turn."""

    recalled: Recalled
    today: date
    run_started_at: int | None
    tokens: int
    """The room that the window gave to `quotation`."""
    quotation: Quotation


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
        if not self._max_tokens:
            return prompt
        threads = replace(self._visible_to(scope), is_for_recall=True)
        is_subgraph = in_subgraph(current_config())

        def find(kept: Sequence[BaseMessage], query: str, max_tokens: int) -> _TurnRecall:
            in_prompt = _originals(kept, prompt.messages)
            recalled, search = Recalled([], self._max_tokens), self._conversations
            with retriever_run(_RUN_NAME, query) as documents:
                if query.strip():
                    context = previous_exchange(prompt.messages)
                    recalled = search.recall(
                        threads,
                        query,
                        context,
                        in_prompt,
                        self._max_tokens,
                        explain=prompt.is_explained,
                    )
                if not is_subgraph:  # A subgraph's state may not have the thread's messages at all.
                    hits = self._drop_removed(recalled.hits, scope, prompt.conversation)
                    recalled = replace(recalled, hits=hits)
                today = search.today()
                quotation = _quote(recalled, recalled.hits, max_tokens, today, scope)
                documents += [hit.document() for hit in quotation.hits]
            return _TurnRecall(recalled, today, scope.started_at, max_tokens, quotation)

        def render(kept: Sequence[BaseMessage], max_tokens: int) -> AdditionText:
            turn = self._turns.get(scope, prompt.messages, lambda q: find(kept, q, max_tokens))
            hits, today, quotation = turn.recalled.hits, turn.today, turn.quotation
            if hits and not starts_turn(prompt.messages[-1]):  # The search was made earlier.
                hits = self._conversations.source.still_stored(hits)
            # A run that resumes after an interrupt may have been paused for days.
            if turn.run_started_at != scope.started_at and is_run(current_config()):
                hits = [hit for hit in hits if self._still_exists(threads, hit)]
                today = self._conversations.today()
            if (len(hits), today, max_tokens) != (len(turn.recalled.hits), turn.today, turn.tokens):
                quotation = _quote(turn.recalled, hits, max_tokens, today, scope)
            text = _to_text(quotation)
            if prompt.is_explained:
                return replace(text, considered=_explain(turn.recalled, quotation, max_tokens))

            def select(items: Sequence[Item], max_tokens: int) -> AdditionText:
                some = _quote(turn.recalled, [i.value for i in items], max_tokens, today, scope)
                return replace(_to_text(some), select=select)

            # For these questions, the order of the messages or their heading is the answer.
            is_whole = turn.recalled.newest_first or turn.recalled.last_thread is not None
            return text if is_whole else replace(text, select=select)

        def is_current(items: Sequence[Item]) -> bool:
            hits = [item.value for item in items]
            kept = hits if is_subgraph else self._drop_removed(hits, scope, prompt.conversation)
            return len(kept) == len(hits) and self._conversations.are_unchanged(threads, hits)

        return prompt.with_addition(Addition("recalled", self._max_tokens, render, is_current))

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


def _originals(kept: Sequence[BaseMessage], messages: Sequence[BaseMessage]) -> list[BaseMessage]:
    """Return kept messages as they were before the window changed them, as by dating a replay."""
    wanted, originals = {message.id for message in kept if message.id}, {}
    for message in reversed(messages):
        if message.id in wanted:
            originals[message.id] = message
            if len(originals) == len(wanted):
                break
    return [originals.get(message.id or "", message) for message in kept]


def _quote(
    recalled: Recalled, hits: list[Hit], max_tokens: int, today: date, scope: Scope
) -> Quotation:
    return quote_conversations(
        hits,
        min(max_tokens, recalled.max_tokens),
        today=today,
        last_thread=recalled.last_thread,
        own_thread_id=scope.thread_id,
        newest_first=recalled.newest_first,
    )


def _to_text(quotation: Quotation) -> AdditionText:
    items = [Item(_id_of(hit), hit.reference, hit, hit.span) for hit in quotation.hits]
    return AdditionText(quotation.text, [*dict.fromkeys(item.id for item in items)], items=items)


def _id_of(hit: Hit) -> str:
    return hit.message.id or hit.reference


def _explain(recalled: Recalled, quotation: Quotation, max_tokens: int) -> list[Considered]:
    """Return one entry for each message: a passage of it that is quoted, or else its best one."""
    too_many = over_budget(min(max_tokens, recalled.max_tokens))
    reasons: list[tuple[Hit, str | None]] = [(hit, None) for hit in quotation.hits]
    reasons += [*((hit, too_many) for hit in recalled.hits), *recalled.left_out]
    considered: dict[str, Considered] = {}
    for hit, reason in reasons:
        entry = Considered(_id_of(hit), "message", hit.passage, hit.score, reason)
        considered.setdefault(hit.reference, entry)
    return list(considered.values())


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
