"""How checkpoints are stored: size, caching, serializers, encryption and damaged rows."""

import json
import logging
import random
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import END, START, StateGraph
from pydantic import BaseModel

from langchain_hivemem import HiveMemError, HiveSaver
from langchain_hivemem.conversations.threads.thread import Thread
from langchain_hivemem.database import Database
from tests.checkpoints.graphs import chat_graph, on, say, shown, state_with, texts
from tests.checkpoints.helpers import encrypted, noise, stored_bytes
from tests.support.files import files_holding


def loop_graph(saver, node, steps):
    builder = StateGraph(state_with("add_messages")).add_node("node", node).add_edge(START, "node")
    builder.add_conditional_edges("node", lambda s: "node" if len(s["messages"]) < steps else END)
    return builder.compile(checkpointer=saver)


@pytest.mark.parametrize("serde", [None, encrypted()], ids=["plain", "encrypted"])
def test_a_channel_that_never_changes_is_stored_once(location, serde):
    data = random.Random(0).randbytes(1_000_000)
    graph = loop_graph(HiveSaver(location, serde=serde), lambda _: {"messages": ["step"]}, 100)
    graph.invoke({"messages": ["go"], "extra": data}, on("a"))
    assert graph.get_state(on("a")).values["extra"] == data
    assert stored_bytes(location) < 1_100_000


@pytest.mark.parametrize("cache_mb", [0, 64])
def test_size_grows_linearly_with_the_turns(folder, channel, cache_mb):
    graph = chat_graph(HiveSaver(folder, cache_mb=cache_mb), channel)
    sizes = []
    for turn in range(60):
        # A large value between the messages splits the ranges of their item numbers.
        graph.invoke({"messages": [noise(500, turn)], "extra": noise(200, -turn)}, on("a"))
        sizes.append(stored_bytes(folder))
    assert sizes[59] < 3.3 * sizes[19]
    assert shown(chat_graph(HiveSaver(folder), channel), "a")[::2] == [
        noise(500, n) for n in range(60)
    ]


@pytest.mark.parametrize("change", [{"n": True}, {"n": 1.0}, {"n": 1, "more": 2}])
def test_a_change_made_in_place_affects_only_the_new_checkpoint(location, change):
    def edit(state):
        state["messages"][0].additional_kwargs.update(change)
        return {"messages": [state["messages"][0], AIMessage("done")]}

    graph = loop_graph(HiveSaver(location), edit, 2)
    question = HumanMessage("q", additional_kwargs={"n": 1})
    graph.invoke({"messages": [question]}, on("a"), durability="sync")
    latest, earlier, _ = graph.get_state_history(on("a"))
    assert repr(latest.values["messages"][0].additional_kwargs) == repr(change)
    assert repr(earlier.values["messages"][0].additional_kwargs) == "{'n': 1}"


def test_changing_what_was_read_changes_nothing_stored(location):
    graph = chat_graph(HiveSaver(location))
    say(graph, "look", "a")
    graph.get_state(on("a")).values["messages"][1].tool_calls[0]["args"]["x"] = 1
    assert graph.get_state(on("a")).values["messages"][1].tool_calls[0]["args"] == {}


def test_savers_that_take_turns_on_a_thread_see_each_others_work(location, channel):
    graphs = [chat_graph(HiveSaver(location), channel) for _ in range(2)]
    for turn in range(40):
        state = say(graphs[turn % 2], str(turn), "a")
        if turn == 20:
            graphs[0].checkpointer.prune(["a"])
    assert state[::2] == [str(turn) for turn in range(40)]


@pytest.mark.parametrize("channel", ["add_messages", "transcript"])
def test_runs_that_overlap_on_one_thread_each_keep_their_messages(location, channel):
    graph = chat_graph(HiveSaver(location), channel)
    say(graph, "first", "a")
    with ThreadPoolExecutor(6) as threads:
        results = list(threads.map(lambda n: say(graph, f"n{n}", "a"), range(24)))
    history = [texts(step.values["messages"]) for step in graph.get_state_history(on("a"))]
    assert [result for result in results if result not in history] == []


def test_a_failed_write_leaves_nothing_in_the_cache_that_is_not_stored(location):
    saver = HiveSaver(location)
    say(chat_graph(saver), "1", "a")
    latest = saver.get_tuple(on("a"))
    message = HumanMessage("new", id="new")
    values = {"messages": [message], "late": object()}
    with pytest.raises((TypeError, HiveMemError), match="serializable"):
        saver.put(
            latest.config, latest.checkpoint | {"channel_values": values}, {}, {"messages": 9}
        )
    chat_graph(saver).invoke({"messages": [message]}, on("a"))
    assert shown(chat_graph(HiveSaver(location)), "a") == ["1", "re 1", "new", "re new"]


async def test_one_saver_serves_sync_and_async_calls_inside_a_running_loop(location, channel):
    graph = chat_graph(HiveSaver(location), channel)
    say(graph, "1", "a")
    await graph.ainvoke({"messages": [HumanMessage("2")]}, on("a"))
    assert shown(graph, "a") == ["1", "re 1", "2", "re 2"]
    history = [step async for step in graph.aget_state_history(on("a"))]
    assert history == list(graph.get_state_history(on("a")))


def test_a_thread_moved_from_langgraphs_saver_can_be_continued(location):
    theirs, ours = InMemorySaver(), HiveSaver(location)
    say(chat_graph(theirs), "1", "a")
    for saved in reversed(list(theirs.list(None))):
        ours.put(saved.parent_config or on("a"), saved.checkpoint, saved.metadata, {})
    assert say(chat_graph(ours), "2", "a") == ["1", "re 1", "2", "re 2"]


def test_a_filter_key_is_not_interpreted_as_sql(location):
    saver = HiveSaver(location)
    say(chat_graph(saver), "1", on("a", team="red"))
    assert list(saver.list(None, filter={"a') OR 1=1 --": 1})) == []
    assert len(list(saver.list(None, filter={"team": "red"}, limit=2))) == 2


def test_with_encryption_no_message_or_metadata_is_on_disk(tmp_path, channel):
    text, token = noise(16, 1), noise(16, 2)
    for name, serde in [("plain", None), ("encrypted", encrypted())]:
        saver = HiveSaver(tmp_path / name, serde=serde, lookback_days=1, history_key="k")
        say(chat_graph(saver, channel), text, on("a", api_token=token))
        assert shown(chat_graph(saver, channel), "b") == [text, f"re {text}"]
    for secret in (text, token):
        assert files_holding(tmp_path / "plain", secret)
        assert not files_holding(tmp_path / "encrypted", secret)


@pytest.mark.parametrize("serde", [None, encrypted(b"x" * 16)], ids=["no key", "wrong key"])
def test_an_encrypted_thread_needs_its_key(location, serde):
    say(chat_graph(HiveSaver(location, serde=encrypted())), "1", "a")
    with pytest.raises(HiveMemError, match=r"thread 'a' cannot be read.*serde and key"):
        shown(chat_graph(HiveSaver(location, serde=serde)), "a")


def test_a_custom_serializer_sees_every_value(folder):
    class Reversing(JsonPlusSerializer):
        def dumps_typed(self, obj):
            encoding, data = super().dumps_typed(obj)
            return encoding, data[::-1]

        def loads_typed(self, data):
            return super().loads_typed((data[0], data[1][::-1]))

    text = noise(16)
    say(chat_graph(HiveSaver(folder, serde=Reversing())), text, "a")
    assert shown(chat_graph(HiveSaver(folder, serde=Reversing())), "a") == [text, f"re {text}"]
    assert files_holding(folder, text[::-1])
    assert not files_holding(folder, text)


class Ticket(BaseModel):
    title: str


def test_each_copy_of_a_saver_uses_its_own_allowlist(location):
    strict = HiveSaver(location, serde=JsonPlusSerializer(allowed_msgpack_modules=None))
    lenient = strict.with_allowlist([(Ticket.__module__, "Ticket")])
    chat_graph(strict).invoke({"messages": ["1"], "extra": Ticket(title="t" * 200)}, on("a"))
    kinds = [type(s.get(on("a"))["channel_values"]["extra"]) for s in (strict, lenient, strict)]
    assert kinds == [dict, Ticket, dict]


def test_a_class_that_cannot_be_imported_is_named_in_a_warning(folder, monkeypatch, caplog):
    module = types.ModuleType("retired")
    module.Order = type("Order", (Ticket,), {"__module__": "retired"})
    monkeypatch.setitem(sys.modules, "retired", module)
    serde = JsonPlusSerializer(allowed_msgpack_modules=[("retired", "Order")])
    graph = chat_graph(HiveSaver(folder, serde=serde))
    graph.invoke({"messages": ["1"], "extra": [module.Order(title="t")]}, on("a"))
    del module.Order
    with caplog.at_level(logging.WARNING):
        assert graph.get_state(on("a")).values["extra"] == [{"title": "t"}]
    assert "retired.Order cannot be imported" in caplog.text


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE checkpoints SET body = substr(body, 1, 30) WHERE thread = 1",
        "UPDATE checkpoint_blocks SET body = labels WHERE thread = 1",
        "UPDATE checkpoint_blocks SET labels = substr(labels, 2) WHERE thread = 1",
        "DELETE FROM checkpoint_blocks WHERE thread = 1",
    ],
)
def test_a_damaged_row_names_its_thread_and_others_still_open(location, damage, caplog):
    def open_graph():
        return chat_graph(HiveSaver(location, lookback_days=1, history_key="k"))

    say(open_graph(), "1", "damaged")
    say(open_graph(), "2", "intact")
    with Database(location).write() as tx:
        tx.run(damage)
    with pytest.raises(HiveMemError, match="thread 'damaged' cannot be read"):
        shown(open_graph(), "damaged")
    assert shown(open_graph(), "new") == ["2", "re 2"]
    assert "thread 'damaged'" in caplog.text
    open_graph().checkpointer.delete_thread("damaged")
    assert say(open_graph(), "3", "damaged") == ["2", "re 2", "3", "re 3"]


@pytest.mark.parametrize(
    "options",
    [
        {"lookback_days": -1},
        {"lookback_days": "7"},
        {"history_key": ""},
        {"retention": 30},
        {"serde": "json"},
    ],
    ids=str,
)
def test_a_bad_argument_is_named_before_anything_is_created(folder, options):
    with pytest.raises(ValueError, match=next(iter(options))) as caught:
        HiveSaver(folder, **options)
    assert isinstance(caught.value, HiveMemError)
    assert not folder.exists()


@pytest.mark.parametrize("bug", [NameError, KeyError, TypeError])
def test_a_programming_error_is_not_reported_as_a_damaged_thread(folder, monkeypatch, bug):
    graph = chat_graph(HiveSaver(folder))
    say(graph, "1", "a")

    def fail(*_):
        raise bug("oops")

    monkeypatch.setattr(Thread, "writes", fail)
    with pytest.raises(bug, match="oops"):
        shown(graph, "a")


@pytest.mark.parametrize(
    "serde",
    [None, encrypted(), JsonPlusSerializer(allowed_msgpack_modules=None)],
    ids=["plain", "encrypted", "strict"],
)
def test_values_that_langgraphs_serializer_refuses_are_stored(folder, channel, serde, caplog):
    arguments = {"n": 10**20, "more": [{"m": -(10**30)}], "deep": json.loads("[" * 300 + "]" * 300)}
    message = AIMessage("", tool_calls=[{"name": "add", "args": arguments, "id": "1"}], id="m")
    extra = [{10**20}, {10**20: 1}, 10**5000, 1j, Fraction(1, 3), range(3), np.float32(0.5)]
    graph, config = chat_graph(HiveSaver(folder, serde=serde), channel), on("a", n=10**20)
    graph.update_state(config, {"messages": [message], "extra": extra}, as_node="model")
    say(graph, "1", config)
    state = chat_graph(HiveSaver(folder, serde=serde), channel).get_state(config)
    assert (state.values["messages"][0], state.metadata["n"]) == (message, 10**20)
    assert type(state.values["messages"][0].tool_calls[0]["args"]["n"]) is int
    assert state.values["extra"] == extra
    assert caplog.text == ""


def test_the_allowlist_applies_to_a_value_that_also_holds_a_large_number(folder):
    graph = chat_graph(HiveSaver(folder, serde=JsonPlusSerializer(allowed_msgpack_modules=None)))
    graph.invoke({"messages": ["1"], "extra": [10**20, Ticket(title="t")]}, on("a"))
    assert graph.get_state(on("a")).values["extra"] == [10**20, {"title": "t"}]
