"""Without lookback, the saver returns the same results as `InMemorySaver`."""

from uuid import uuid4

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import (
    AIMessage,
    ChatMessage,
    HumanMessage,
    RemoveMessage,
    SystemMessage,
    ToolMessage,
)
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, Overwrite, Send

from langchain_hivemem import HiveSaver
from tests.checkpoints.graphs import chat_graph, on, texts

STEPS = st.lists(
    st.tuples(
        st.sampled_from(
            [
                "say",
                "look",
                "ask",
                "resume",
                "edit",
                "remove",
                "overwrite",
                "extra",
                "fork",
                "rerun",
            ]
        ),
        st.integers(0, 20),
        st.sampled_from(["sync", "async", "exit"]),
    ),
    min_size=4,
    max_size=12,
)


def take_step(graph, config, label, action, choice, durability):
    state = graph.get_state(config)
    messages, past = state.values.get("messages"), list(graph.get_state_history(config))
    question = {"messages": [HumanMessage(f"{action} {label}")]}
    if action in ("say", "look", "ask") or not messages:
        graph.invoke(question, config, durability=durability)
    elif action == "resume":
        graph.invoke(Command(resume=label) if state.interrupts else None, config)
    elif action in ("fork", "rerun"):
        earlier = past[choice % len(past)].config
        graph.invoke(question if action == "fork" else None, earlier, durability=durability)
    else:
        target = messages[choice % len(messages)]
        update = {
            "edit": {"messages": [target.model_copy(update={"content": label})]},
            "remove": {"messages": [RemoveMessage(target.id)] if len(messages) > 1 else []},
            "overwrite": {"messages": Overwrite(messages[choice % len(messages) :])},
            "extra": {"extra": label * choice * 10},
        }[action]
        graph.update_state(config, update, as_node="model")


def history(graph, config):
    steps = list(graph.get_state_history(config))
    ids = [step.config["configurable"]["checkpoint_id"] for step in steps]
    return [
        (
            texts(step.values.get("messages", [])),
            step.values.get("extra"),
            step.next,
            step.metadata,
            [pause.value for pause in step.interrupts],
            step.parent_config and ids.index(step.parent_config["configurable"]["checkpoint_id"]),
        )
        for step in steps
    ]


@settings(max_examples=12)
@given(steps=STEPS)
def test_random_graph_operations_give_the_same_history(location, channel, steps):
    config = on(str(uuid4()))
    ours, theirs = chat_graph(HiveSaver(location), channel), chat_graph(InMemorySaver(), channel)
    for number, step in enumerate(steps):
        for graph in (ours, theirs):
            take_step(graph, config, f"n{number}", *step)
    reopened = chat_graph(HiveSaver(location, cache_mb=0), channel)
    assert history(ours, config) == history(reopened, config) == history(theirs, config)
    ours.checkpointer.prune([config["configurable"]["thread_id"]])
    assert latest_state(reopened, config) == latest_state(theirs, config)


def latest_state(graph, config):
    state = graph.get_state(config)
    return texts(state.values.get("messages", [])), state.values.get("extra"), state.next


SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**63),
    st.floats(allow_nan=False),
    st.text(st.characters(exclude_categories=())),
    st.binary(),
    st.dates(),
    st.uuids(),
)
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner)
        | st.dictionaries(st.text(max_size=3) | st.integers(0, 3), inner, max_size=3)
    ),
    max_leaves=5,
)
FIELDS = st.dictionaries(st.sampled_from("abc"), VALUES, max_size=2)
COMMON = {
    "content": st.text() | st.lists(FIELDS, max_size=2),
    "id": st.none() | st.text(max_size=2),
}
CALLS = st.lists(st.fixed_dictionaries({"name": st.just("t"), "args": FIELDS, "id": st.just("c")}))
MESSAGES = st.one_of(
    st.builds(HumanMessage, **COMMON, additional_kwargs=FIELDS, unknown_field=VALUES),
    st.builds(SystemMessage, **COMMON, name=st.text(max_size=2)),
    st.builds(AIMessage, **COMMON, tool_calls=CALLS, response_metadata=FIELDS),
    st.builds(ToolMessage, **COMMON, tool_call_id=st.just("c"), artifact=VALUES),
    st.builds(ChatMessage, **COMMON, role=st.just("judge")),
    # These fields are assigned without validation, so loading the message converts them.
    st.just(ToolMessage("", tool_call_id="c").model_copy(update={"content": 7, "tool_call_id": 1})),
)


def describe(value):
    """Describe a value more exactly than `==` does, which treats `1` and `True` as equal."""
    messages = value if isinstance(value, list) else []
    return repr(value), [(vars(m), m.model_fields_set) for m in messages if hasattr(m, "type")]


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
@settings(max_examples=100)
@given(messages=st.lists(MESSAGES, max_size=4), other=VALUES)
def test_every_value_is_loaded_as_the_serializer_would_load_it(folder, messages, other):
    values = {
        "messages": messages,
        "nested": {"history": messages, "other": other},
        "sent": [Send("node", {"messages": messages}), Send("node", other)],
        "single": messages[0] if messages else other,
    }
    checkpoint = empty_checkpoint() | {"channel_values": values}
    saver = HiveSaver(folder)
    config = saver.put(on(str(uuid4())), checkpoint, {}, {})
    for reader in (saver, HiveSaver(folder)):
        for name, loaded in reader.get(config)["channel_values"].items():
            expected = saver.serde.loads_typed(saver.serde.dumps_typed(values[name]))
            assert describe(loaded) == describe(expected)
