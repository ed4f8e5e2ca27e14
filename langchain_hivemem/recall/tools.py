"""The tools with which a model searches and reads conversations.

No argument of a tool can name a user or a history key.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated

from langchain_core.tools import BaseTool, ToolException

from langchain_hivemem.messages.llm import (
    TOOL_RESULT_TOKENS,
    as_tool,
    report_argument_errors,
    strip_brackets,
)
from langchain_hivemem.messages.tokens import truncate_to_tokens
from langchain_hivemem.recall.quoting import quote_messages
from langchain_hivemem.recall.records import Hit, ThreadFilter
from langchain_hivemem.recall.search import ConversationSearch

_PAGE_TOKENS = 1000
_NEIGHBOURS = 4
_NEIGHBOUR_CHARACTERS = 500


def conversation_tools(
    conversations: ConversationSearch, visible_threads: Callable[[], ThreadFilter]
) -> list[BaseTool]:
    """Return the search tools. Each tool call asks `visible_threads` which threads it may see."""

    def search_conversations(
        query: str,
        since: Annotated[str | None, "A span such as 30d, or a date."] = None,
        until: Annotated[str | None, "A span, or the last date to include."] = None,
    ) -> str:
        """Search this and earlier conversations and their tool results, by words, meaning, date."""
        threads = visible_threads()
        with report_argument_errors():
            results = conversations.search(threads, query, since or None, until or None)
        answer = quote_messages(results.hits, TOOL_RESULT_TOKENS, conversations.today()).text
        answer = answer or "No message matches."
        if not results.is_complete:
            answer += "\nSearch by meaning does not cover all conversations yet."
        return answer

    def read_conversation(
        id: Annotated[str, "A message's id, as shown in brackets."],
        offset: Annotated[int, "The character of a long message to read from."] = 0,
    ) -> str:
        """Read a message that a search found, with the messages before and after it."""
        reference = strip_brackets(id)
        hits = conversations.read_around(visible_threads(), reference, _NEIGHBOURS)
        target = next((hit for hit in hits if reference in (hit.reference, hit.message.id)), None)
        if target is None:
            raise ToolException("Error: there is no such message; search_conversations gives ids")
        if not 0 <= offset < (length := len(target.message.text)):
            raise ToolException(f"Error: offset must be from 0 to {length - 1}")
        shown = [_page(target, offset)]
        if offset == 0:
            # The nearest come first, so that the most distant are dropped if not all fit.
            middle = hits.index(target)
            by_distance = sorted(range(len(hits)), key=lambda index: abs(index - middle))
            shown += [_preview(hits[index]) for index in by_distance if index != middle]
        return quote_messages(
            shown, TOOL_RESULT_TOKENS, conversations.today(), oldest_first=True
        ).text

    return [as_tool(search_conversations), as_tool(read_conversation)]


def _page(hit: Hit, offset: int) -> Hit:
    """Limit a hit to the page of its text that starts at `offset`."""
    max_tokens = _PAGE_TOKENS
    while True:
        text = truncate_to_tokens(hit.message.text[offset:], max_tokens)
        page = replace(hit, span=(offset, offset + len(text)))
        if quote_messages([page], TOOL_RESULT_TOKENS, hit.at.date()).hits:
            return page
        max_tokens //= 2  # Quoting indents each line, so a page of many short lines may not fit.


def _preview(hit: Hit) -> Hit:
    """Limit a hit to the beginning of its text."""
    return replace(hit, span=(0, min(len(hit.message.text), _NEIGHBOUR_CHARACTERS)))
