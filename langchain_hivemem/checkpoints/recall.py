"""Recall: each question brings the most relevant earlier messages that its prompt lacks."""

import threading
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable, Sequence
from functools import partial
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain_core.messages import BaseMessage

from langchain_hivemem.checkpoints.search import prompt
from langchain_hivemem.checkpoints.search.conversations import Conversations
from langchain_hivemem.checkpoints.search.results import Hit
from langchain_hivemem.checkpoints.search.scope import SearchScope
from langchain_hivemem.checkpoints.search.tools import conversation_tools
from langchain_hivemem.messages.additions import Addition, Supplied, with_addition
from langchain_hivemem.messages.turns import starts_turn

Request = ModelRequest[Any]
Response = ModelResponse[Any]

# What is recalled is new in each prompt, where no provider's cache holds it. So it is little.
_MAX_MESSAGES = 10
_MIN_SHARE_OF_BEST = 0.5
_PATIENCE_SECONDS = 1.0
_MAX_TURNS = 256


class RecallMiddleware(AgentMiddleware[Any, Any, Any]):
    """Searches once per turn, so the prompt holds still through the turn's tool calls."""

    def __init__(
        self, conversations: Conversations, scope: Callable[[], SearchScope], max_tokens: int
    ) -> None:
        self.tools = conversation_tools(conversations, scope)
        self._conversations, self._scope, self._max_tokens = conversations, scope, max_tokens
        self._turns: OrderedDict[Hashable, list[Hit]] = OrderedDict()
        self._lock = threading.Lock()

    def wrap_model_call(self, request: Request, handler: Callable[[Request], Response]) -> Response:
        return handler(self._recalling(request))

    async def awrap_model_call(
        self, request: Request, handler: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        return await handler(self._recalling(request))

    def _recalling(self, request: Request) -> Request:
        supply = partial(self._supply, self._scope(), request.messages)
        addition = Addition("recalled", self._max_tokens, supply)
        return request.override(state=with_addition(request.state, addition))

    def _supply(
        self,
        scope: SearchScope,
        messages: Sequence[BaseMessage],
        kept: Sequence[BaseMessage],
        max_tokens: int,
    ) -> Supplied:
        question = next(filter(starts_turn, reversed(messages)), None)
        if question is None or not question.text.strip():
            return Supplied()
        turn = (scope, question.id, hash(question.text))
        with self._lock:
            hits = self._turns.get(turn)
        if hits is None or question is messages[-1]:
            # The window adds to some messages' text, such as a replayed one's date.
            originals = {message.id: message for message in messages if message.id}
            known = [originals.get(message.id or "", message) for message in kept]
            hits = self._search(scope, question.text, [*known, question])
            with self._lock:
                self._turns[turn] = hits
                if len(self._turns) > _MAX_TURNS:
                    self._turns.popitem(last=False)
        quoted = prompt.quote(hits, max_tokens, by_time=True)
        return Supplied(quoted.text, [hit.message.id or hit.reference for hit in quoted.hits])

    def _search(self, scope: SearchScope, query: str, known: list[BaseMessage]) -> list[Hit]:
        found = self._conversations.finder.find(
            scope, query, limit=_MAX_MESSAGES, known=known, patience=_PATIENCE_SECONDS
        )
        hits = found.hits if found.is_related else []
        return [hit for hit in hits if hit.score >= _MIN_SHARE_OF_BEST * hits[0].score]
