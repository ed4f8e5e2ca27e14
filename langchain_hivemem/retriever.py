"""The retriever that `Hive.as_retriever` returns."""

from collections.abc import Callable
from typing import Any

from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import RunnableConfig

from langchain_hivemem.compat.runs import (
    current_config,
    is_tool_node,
    state_value,
    use_config,
    within_run,
)
from langchain_hivemem.core.scope import Scope
from langchain_hivemem.messages.llm import TOOL_RESULT_TOKENS
from langchain_hivemem.messages.turns import newest_turn
from langchain_hivemem.notes.context import fit_notes, format_block
from langchain_hivemem.notes.note import Note, detail_lines
from langchain_hivemem.notes.notebook import Notebook
from langchain_hivemem.recall.quoting import quote_messages
from langchain_hivemem.recall.records import ThreadFilter
from langchain_hivemem.recall.search import ConversationSearch
from langchain_hivemem.utils.concurrency import run_in_thread


class HiveRetriever(BaseRetriever):
    """Searches the conversations and notes that a caller may see, and returns the best first."""

    conversations: ConversationSearch
    get_scope: Callable[[], Scope]
    visible_to: Callable[[Scope], ThreadFilter]
    notebook_for: Callable[[Scope], Notebook]
    limit: int
    messages_key: str

    # `BaseRetriever` does not make its config the current one, from which the user is read.

    def invoke(
        self, input: str, config: RunnableConfig | None = None, **kwargs: Any
    ) -> list[Document]:
        with use_config(within_run(config)):
            return super().invoke(input, config, **kwargs)

    async def ainvoke(
        self, input: str, config: RunnableConfig | None = None, **kwargs: Any
    ) -> list[Document]:
        with use_config(within_run(config)):
            return await super().ainvoke(input, config, **kwargs)

    async def _aget_relevant_documents(self, query: str, *, run_manager: object) -> list[Document]:
        return await run_in_thread(self._get_relevant_documents, query, run_manager=run_manager)

    def _get_relevant_documents(self, query: str, *, run_manager: object) -> list[Document]:
        scope = self.get_scope()
        if not query.strip():  # The question may be an image.
            return []
        hits = self.conversations.search(self.visible_to(scope), query, None, None, self.limit).hits
        notes = self.notebook_for(scope).search(query, limit=self.limit)
        documents = [*map(_note_document, notes), *(hit.document() for hit in hits)]
        if self._answers_tool_call():
            # A tool's result is stored. In this format, it is redacted when its source is deleted.
            today = self.conversations.today()
            texts = [format_block(fit_notes([note], TOOL_RESULT_TOKENS)) for note in notes]
            texts += [quote_messages([hit], TOOL_RESULT_TOKENS, today).text for hit in hits]
            for document, text in zip(documents, texts, strict=True):
                document.page_content = text
        return sorted(documents, key=lambda document: -document.metadata["score"])[: self.limit]

    def _answers_tool_call(self) -> bool:
        """Return whether this runs in a node for tools, which a graph may give any name."""
        config = current_config()
        turn = newest_turn(state_value(config, self.messages_key))
        return is_tool_node(config) or bool(turn and getattr(turn[-1], "tool_calls", None))


def _note_document(note: Note) -> Document:
    metadata = {
        "kind": "note",
        "id": note.id,
        "score": note.score or 0.0,
        "at": note.created_at.isoformat(),
        "type": note.type,
    }
    return Document("\n".join([note.text, *detail_lines(note)]), id=note.id, metadata=metadata)
