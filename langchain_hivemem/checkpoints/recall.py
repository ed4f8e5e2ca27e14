"""Recall: each question brings the most relevant earlier messages that its prompt lacks."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain_core.messages import BaseMessage

from langchain_hivemem.checkpoints.search import prompt
from langchain_hivemem.checkpoints.search.conversations import Conversations
from langchain_hivemem.checkpoints.search.results import Hit
from langchain_hivemem.checkpoints.search.scope import SearchScope
from langchain_hivemem.checkpoints.search.tools import conversation_tools
from langchain_hivemem.compat.runs import current_config, in_subgraph, run_start
from langchain_hivemem.messages.additions import Addition, Supplied, TurnCache, with_addition

Request = ModelRequest[Any]
Response = ModelResponse[Any]

# What is recalled is new in each prompt, where no provider's cache holds it. So it is little.
_MAX_MESSAGES = 10
_MIN_SHARE_OF_BEST = 0.5
_PATIENCE_SECONDS = 1.0


class RecallMiddleware(AgentMiddleware[Any, Any, Any]):
    """Searches once per turn, so the prompt holds still through the turn's tool calls."""

    def __init__(
        self, conversations: Conversations, scope: Callable[[], SearchScope], max_tokens: int
    ) -> None:
        self.tools = conversation_tools(conversations, scope)
        self._conversations, self._scope, self._max_tokens = conversations, scope, max_tokens
        self._turns = TurnCache[tuple[int | None, list[Hit]]]()

    def wrap_model_call(self, request: Request, handler: Callable[[Request], Response]) -> Response:
        return handler(self._recalling(request))

    async def awrap_model_call(
        self, request: Request, handler: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        return await handler(self._recalling(request))

    def _recalling(self, request: Request) -> Request:
        scope, config = self._scope(), current_config()
        run = run_start(config)

        def find(kept: Sequence[BaseMessage], query: str) -> list[Hit]:
            # The window adds to some messages' text, such as a replayed one's date.
            originals = {message.id: message for message in request.messages if message.id}
            known = [originals.get(message.id or "", message) for message in kept]
            hits = self._search(scope, query, known) if query.strip() else []
            # A subgraph's state need not hold the thread's messages at all.
            return hits if in_subgraph(config) else self._not_withdrawn(hits, scope, request)

        def supply(kept: Sequence[BaseMessage], max_tokens: int) -> Supplied:
            found_in, hits = self._turns.get(
                scope, request.messages, lambda query: (run, find(kept, query))
            )
            if found_in != run:  # It resumes after an interrupt, which may have lasted for days.
                hits = [hit for hit in hits if self._still_exists(scope, hit)]
            quoted = prompt.quote(hits, max_tokens, by_time=True)
            return Supplied(quoted.text, [hit.message.id or hit.reference for hit in quoted.hits])

        addition = Addition("recalled", self._max_tokens, supply)
        return request.override(state=with_addition(request.state, addition))

    def _search(self, scope: SearchScope, query: str, known: list[BaseMessage]) -> list[Hit]:
        found = self._conversations.finder.find(
            scope, query, limit=_MAX_MESSAGES, known=known, patience=_PATIENCE_SECONDS
        )
        hits = found.hits if found.is_related else []
        return [hit for hit in hits if hit.score >= _MIN_SHARE_OF_BEST * hits[0].score]

    def _still_exists(self, scope: SearchScope, hit: Hit) -> bool:
        found = self._conversations.finder.around(scope, hit.reference, 0, 0)
        return [each.message for each in found] == [hit.message]

    def _not_withdrawn(self, hits: list[Hit], scope: SearchScope, request: Request) -> list[Hit]:
        """Leave out what this run has removed from its thread, or left behind in a fork."""
        state = request.state["messages"]
        own = {hit.message.id for hit in hits if hit.thread_id == scope.own_thread}
        if scope.own_thread is None or not own.difference(message.id for message in state):
            return hits
        withdrawn = self._conversations.withdrawn(scope.own_thread, state)
        return [h for h in hits if h.thread_id != scope.own_thread or h.message.id not in withdrawn]
