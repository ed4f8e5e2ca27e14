"""Writing conversations, and looking at their index."""

from itertools import cycle

from langchain_core.messages import AIMessage, HumanMessage
from langgraph.graph import START, StateGraph

from langchain_hivemem.database import Database
from tests.checkpoints.graphs import on, state_with

TABLES = ("threads", "namespaces", "items", "postings", "terms", "vectors")


def recorder(saver, channel="add_messages"):
    builder = StateGraph(state_with(channel)).add_node("listen", lambda _: None)
    return builder.add_edge(START, "listen").compile(checkpointer=saver)


def write(saver, thread_id, *said, channel="add_messages", **configurable):
    """Add messages to a thread in one run. Texts are said by a person and the model in turn."""
    messages = [
        kind(each) if isinstance(each, str) else each
        for kind, each in zip(cycle([HumanMessage, AIMessage]), said)
    ]
    recorder(saver, channel).invoke({"messages": messages}, on(thread_id, **configurable))


def said(found):
    return [str(each.message.text) for each in found]


def index_rows(location):
    database = Database(location)
    with database.read() as tx:
        counts = {name: tx.value(f"SELECT COUNT(*) FROM conversation_{name}") for name in TABLES}
    database.close()
    return counts


def indexed_terms(location):
    database = Database(location)
    with database.read() as tx:
        rows = tx.all(
            "SELECT term FROM conversation_postings UNION SELECT term FROM conversation_terms"
        )
    database.close()
    return {term for (term,) in rows}
