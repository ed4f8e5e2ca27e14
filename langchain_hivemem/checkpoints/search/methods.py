"""The methods of `HiveSaver` that search."""

from asyncio import to_thread
from dataclasses import replace
from typing import TYPE_CHECKING

from langchain_hivemem.checkpoints.search.conversations import Conversations
from langchain_hivemem.checkpoints.search.results import FoundMessage
from langchain_hivemem.checkpoints.search.scope import SearchScope
from langchain_hivemem.checkpoints.storage.queries import ThreadFilter
from langchain_hivemem.compat.runs import current_config, is_run
from langchain_hivemem.core.arguments import identifier, optional, whole_number
from langchain_hivemem.core.clock import Since
from langchain_hivemem.core.display import Listing
from langchain_hivemem.core.scope import thread_of, user_filter, user_of
from langchain_hivemem.search import backlog

if TYPE_CHECKING:
    from langchain_core.tools import BaseTool


class SearchMethods:
    _conversations: Conversations

    def search(
        self,
        query: str,
        *,
        user_id: str | None = None,
        history_key: str | None = None,
        thread_id: str | None = None,
        since: Since | None = None,
        until: Since | None = None,
        limit: int = 10,
    ) -> list[FoundMessage]:
        """Find what people and the model said, best first, by words, meaning and date.

        >>> saver.search("which hotel did I book last month?", user_id="ada")[0].message

        None matches any user, key or thread, but inside a run it sees no more than `tools()` do.
        `since` and `until` are each a span back from now, a day or a time. A day is included.
        """
        narrowed = ThreadFilter(
            thread_id=optional(identifier, thread_id, "thread_id"),
            history_key=optional(identifier, history_key, "history_key"),
            user_id=user_filter(user_id),
        )
        config, scope = current_config(), SearchScope(is_operator=True)
        if is_run(config) or user_of(config) or thread_of(config):
            scope = self._conversations.scope_of(config)
        found = self._conversations.search(
            replace(scope, narrowed=narrowed), query, since, until, whole_number(limit, "limit")
        )
        if found.behind:
            backlog.warn(found.behind, "the conversations")
        return Listing(hit.public() for hit in found.hits)

    async def asearch(
        self,
        query: str,
        *,
        user_id: str | None = None,
        history_key: str | None = None,
        thread_id: str | None = None,
        since: Since | None = None,
        until: Since | None = None,
        limit: int = 10,
    ) -> list[FoundMessage]:
        """As `search`, on another thread."""
        return await to_thread(
            self.search,
            query,
            user_id=user_id,
            history_key=history_key,
            thread_id=thread_id,
            since=since,
            until=until,
            limit=limit,
        )

    def tools(self) -> "list[BaseTool]":
        """Return `search_conversations` and `read_conversation`.

        >>> create_agent("openai:gpt-4o-mini", saver.tools(), checkpointer=saver)

        They see the run's own thread, and the threads with the same user and history key. With
        neither a user nor a key, they see only its own.
        """
        from langchain_hivemem.checkpoints.search.tools import conversation_tools

        conversations = self._conversations
        return conversation_tools(conversations, lambda: conversations.scope_of(current_config()))


def conversations_of(saver: SearchMethods) -> Conversations:
    """Return a saver's search of conversations, for the rest of the package."""
    return saver._conversations
