"""The tools with which a model searches conversations. They cannot name a user or a key."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated

from langchain_core.tools import BaseTool, ToolException

from langchain_hivemem.checkpoints.search import prompt
from langchain_hivemem.checkpoints.search.conversations import Conversations
from langchain_hivemem.checkpoints.search.results import Hit
from langchain_hivemem.checkpoints.search.scope import SearchScope
from langchain_hivemem.messages.llm import ANSWER_TOKENS, as_tool, bare_id, correctable
from langchain_hivemem.messages.tokens import head

_PAGE_TOKENS = 1000
_NEIGHBOURS = 4
_NEIGHBOUR_CHARACTERS = 500


def conversation_tools(
    conversations: Conversations, scope: Callable[[], SearchScope]
) -> list[BaseTool]:
    """Return the tools. Each call sees what `scope` returns at that moment."""

    def search_conversations(
        query: str,
        since: Annotated[str | None, "A span such as 30d, or a date."] = None,
        until: Annotated[str | None, "A span, or the last date to include."] = None,
    ) -> str:
        """Search what was said in this and earlier conversations, by words, meaning and date."""
        seen = scope()
        with correctable():
            found = conversations.search(seen, query, since or None, until or None)
        answer = prompt.quote(found.hits, ANSWER_TOKENS).text or "No message matches."
        if found.behind:
            answer += f"\nSearch by {found.behind} does not cover all conversations yet."
        return answer

    def read_conversation(
        id: Annotated[str, "A message's id, as shown in brackets."],
        offset: Annotated[int, "The character of a long message to read from."] = 0,
    ) -> str:
        """Read a message that a search found, with the messages before and after it."""
        reference = bare_id(id)
        hits = conversations.finder.around(scope(), reference, _NEIGHBOURS, _NEIGHBOURS)
        middle = next((hit for hit in hits if reference in (hit.reference, hit.message.id)), None)
        if middle is None:
            raise ToolException("Error: there is no such message; search_conversations gives ids")
        if not 0 <= offset < (length := len(middle.message.text)):
            raise ToolException(f"Error: offset must be from 0 to {length - 1}")
        at = hits.index(middle)
        nearest = sorted(enumerate(hits), key=lambda pair: abs(pair[0] - at))[1:]
        beside = [_beginning(hit) for _, hit in nearest if not offset]
        return prompt.quote([_page(middle, offset), *beside], ANSWER_TOKENS, by_time=True).text

    return [as_tool(search_conversations), as_tool(read_conversation)]


def _page(hit: Hit, offset: int) -> Hit:
    """Quoting adds to each line, so a page of many short lines must be shorter."""
    tokens = _PAGE_TOKENS
    while True:
        page = replace(hit, span=(offset, offset + len(head(hit.message.text[offset:], tokens))))
        if prompt.quote([page], ANSWER_TOKENS).hits:
            return page
        tokens //= 2


def _beginning(hit: Hit) -> Hit:
    return replace(hit, span=(0, min(hit.span[1], _NEIGHBOUR_CHARACTERS)))
