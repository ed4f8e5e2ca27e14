"""Small graphs for tests, and shortcuts for calling them."""

import operator
from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.graph import END, START, StateGraph
from langgraph.graph.message import _messages_delta_reducer, add_messages
from langgraph.types import interrupt

CHANNELS = {
    "add_messages": add_messages,
    "delta": DeltaChannel(_messages_delta_reducer, snapshot_frequency=7),
    "transcript": TranscriptChannel,
}


def state_with(channel):
    reducer = operator.add if channel == "operator.add" else CHANNELS[channel]
    return TypedDict("State", {"messages": Annotated[list, reducer], "extra": object}, total=False)


def chat_graph(saver, channel="add_messages", seen=None):
    """Return a graph that answers "x" with "re x".

    For "look x" it calls a tool first, and for "ask x" it also interrupts in that tool. The list
    `seen` receives the messages of the last model call.
    """

    def model(state):
        if seen is not None:
            seen[:] = state["messages"]
        last = state["messages"][-1]
        if last.type == "human" and last.text.startswith(("look", "ask")):
            call = {"name": last.text.split()[0], "args": {}, "id": f"call {last.text}"}
            return {"messages": [AIMessage(f"call {last.text}", tool_calls=[call])]}
        return {"messages": [AIMessage(f"re {last.text}")]}

    def tools(state):
        [call] = state["messages"][-1].tool_calls
        result = interrupt("go on?") if call["name"] == "ask" else "result"
        return {"messages": [ToolMessage(result, tool_call_id=call["id"])]}

    def after_model(state):
        calls = any(getattr(message, "tool_calls", None) for message in state["messages"][-1:])
        return "tools" if calls else END

    builder = StateGraph(state_with(channel))
    builder.add_node("model", model).add_node("tools", tools)
    builder.add_edge(START, "model").add_edge("tools", "model")
    return builder.add_conditional_edges("model", after_model).compile(checkpointer=saver)


def graph_that_calls(saver, channel, action):
    """Return a graph whose only node calls `action` and answers "done"."""

    def node(_):
        action()
        return {"messages": [AIMessage("done")]}

    builder = StateGraph(state_with(channel)).add_node(node).add_edge(START, "node")
    return builder.compile(checkpointer=saver)


def on(thread_id, **configurable):
    """Return the config of a thread."""
    return {"configurable": {"thread_id": thread_id, **configurable}}


def say(graph, text, config, **options):
    """Send a message, and return the text of every message in the state after the run."""
    config = on(config) if isinstance(config, str) else config
    return texts(graph.invoke({"messages": [HumanMessage(text)]}, config, **options)["messages"])


def shown(graph, config):
    """Return the text of every message that `get_state` returns."""
    config = on(config) if isinstance(config, str) else config
    return texts(graph.get_state(config).values.get("messages", []))


def texts(messages):
    return [str(message.text) for message in messages]
