"""The agent and the savers that the checkpoint benchmarks share.

Each turn is a question, a tool call, a 2 KB result and an answer. The text is real English that
never repeats: the docstrings of Python's standard library.
"""

import ast
import sqlite3
import sysconfig
import uuid
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph
from langgraph.graph.message import _messages_delta_reducer, add_messages

from langchain_hivemem import HiveSaver

QUESTION, RESULT, ANSWER = 60, 2000, 200  # The length of each, in characters.


@cache
def prose():
    """Return the distinct lines of the standard library's docstrings, as one text."""
    lines = {}
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                lines |= dict.fromkeys(map(str.strip, (ast.get_docstring(node) or "").split("\n")))
    return " ".join(lines)


def text_of(turn, offset, size):
    """Return a slice of the text that belongs to a turn."""
    start = turn * (QUESTION + RESULT + ANSWER) + offset
    assert start + size <= len(prose()), "there is not enough text for this many turns"
    return prose()[start : start + size]


class NoSaver(BaseCheckpointSaver):
    """Serializes and stores nothing, which shows how long LangGraph's own work takes."""

    latest = None

    def get_tuple(self, config):
        return self.latest

    def put(self, config, checkpoint, metadata, new_versions):
        saved = {"configurable": {"thread_id": "t", "checkpoint_id": checkpoint["id"]}}
        self.latest = CheckpointTuple(saved, checkpoint, metadata, None, [])
        return saved

    def put_writes(self, config, writes, task_id, task_path=""):
        pass


@contextmanager
def official(location):
    """Open LangGraph's saver for a location. On SQLite it syncs each commit, as ours does."""
    if isinstance(location, str):
        with PostgresSaver.from_conn_string(location) as saver:
            saver.setup()
            yield saver
    else:
        with closing(sqlite3.connect(location / "db", timeout=60, check_same_thread=False)) as db:
            db.execute("PRAGMA synchronous = FULL")
            yield SqliteSaver(db)


def ours(location):
    return HiveSaver(location)


def agent(saver, *, delta=False):
    reducer = DeltaChannel(_messages_delta_reducer) if delta else add_messages

    class State(TypedDict):
        messages: Annotated[list, reducer]

    def model(state):
        turn = (len(state["messages"]) - 1) // 4
        if state["messages"][-1].type == "tool":
            return {"messages": [AIMessage(text_of(turn, QUESTION + RESULT, ANSWER))]}
        call = {"name": "search", "args": {"page": turn}, "id": f"call_{uuid.uuid4().hex[:24]}"}
        return {"messages": [AIMessage("", tool_calls=[call])]}

    def tools(state):
        [call] = state["messages"][-1].tool_calls
        result = text_of(call["args"]["page"], QUESTION, RESULT)
        return {"messages": [ToolMessage(result, tool_call_id=call["id"], name="search")]}

    builder = StateGraph(State).add_node(model).add_node(tools)
    builder.add_edge(START, "model").add_edge("tools", "model")
    builder.add_conditional_edges(
        "model", lambda s: "tools" if s["messages"][-1].tool_calls else END
    )
    return builder.compile(checkpointer=saver)


def question(turn):
    return {"messages": [HumanMessage(text_of(turn, 0, QUESTION))]}


def on(thread_id):
    return {"configurable": {"thread_id": thread_id}}
