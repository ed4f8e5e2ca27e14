"""Helpers for writing conversations and inspecting their search index."""

from itertools import cycle

from langchain_core.messages import AIMessage, HumanMessage
from langgraph.graph import START, StateGraph

from langchain_hivemem.database import Database
from langchain_hivemem.recall.index import ConversationIndex
from tests.checkpoints.graphs import on, state_with

TABLES = ("versions", "namespaces", "items", "vectors")


def recorder(saver, channel="add_messages"):
    """Return a graph that saves its input messages and adds nothing."""
    builder = StateGraph(state_with(channel)).add_node("listen", lambda _: None)
    return builder.add_edge(START, "listen").compile(checkpointer=saver)


def write(saver, thread_id, *contents, channel="add_messages", **configurable):
    """Add messages to a thread in one run. Strings alternate between human and AI messages."""
    messages = [
        kind(content) if isinstance(content, str) else content
        for kind, content in zip(cycle([HumanMessage, AIMessage]), contents)
    ]
    recorder(saver, channel).invoke({"messages": messages}, on(thread_id, **configurable))


def texts(results):
    return [str(result.message.text) for result in results]


def index_rows(location):
    """Return the number of rows in each table of the index."""
    database = Database(location)
    with database.read() as tx:
        counts = {name: tx.value(f"SELECT COUNT(*) FROM conversation_{name}") for name in TABLES}
    database.close()
    return counts


def indexed_terms(location):
    database = Database(location)
    with database.read() as tx:
        rows = tx.all("SELECT terms FROM conversation_items")
    database.close()
    return {term for (terms,) in rows for term in terms.decode().split()}


def before_next_index_write(monkeypatch, action):
    """Run `action` once, after a search has read its threads and before it copies them."""
    read_updates, actions = ConversationIndex._read_updates, [action]

    def read_then_act(*arguments):
        updates = list(read_updates(*arguments))
        if actions:
            actions.pop()()
        return updates

    monkeypatch.setattr(ConversationIndex, "_read_updates", read_then_act)
