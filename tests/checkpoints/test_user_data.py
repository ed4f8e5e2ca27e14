import json
from concurrent.futures import ThreadPoolExecutor
from typing import TypedDict

import pytest
from langchain_core.messages import HumanMessage, RemoveMessage
from langgraph.graph import START, StateGraph

from langchain_hivemem import HiveSaver
from langchain_hivemem.checkpoints import user_data
from langchain_hivemem.checkpoints.saver import storage_of
from tests.checkpoints.graphs import chat_graph, on, say, shown, state_with
from tests.checkpoints.test_deleting import during_a_run
from tests.checkpoints.test_storage import encrypted, noise, stored_bytes


def exported(saver, user_id="u"):
    return [json.dumps(r, allow_nan=False) for r in user_data.export(storage_of(saver), user_id)]


def test_an_export_holds_all_that_an_erase_deletes(location, channel):
    saver, config = HiveSaver(location, serde=encrypted()), on("a", user_id="u", team="red team")
    graph = chat_graph(saver, channel)
    say(graph, "another user's", on("b", user_id="v"))
    graph.invoke({"messages": [HumanMessage("withdrawn", id="1")], "extra": "small"}, config)
    graph.update_state(config, {"messages": [RemoveMessage("1")], "extra": ["large" * 50]})
    graph.update_state(config, {"extra": [b"\xff", float("nan")]})
    say(graph, "ask", config)
    lines = exported(saver)
    said = [r["value"]["content"] for r in map(json.loads, lines) if r["type"] == "message"]
    assert said == ["re withdrawn", "ask", "call ask"]
    for held in ['"withdrawn"', "small", "large" * 50, "red team", "go on?", "NaN"]:
        assert held in "".join(lines)
    assert "another" not in "".join(lines)
    assert user_data.count(storage_of(saver).database, "u") == saver.delete_user("u") == 1
    assert exported(saver) == []


def test_an_export_grows_in_line_with_the_turns(folder):
    saver, sizes = HiveSaver(folder), []
    for turn in range(60):
        update = {"messages": [noise(100, turn)], "extra": noise(200, -turn)}
        chat_graph(saver).invoke(update, on("a", user_id="u"))
        if turn in (19, 59):
            sizes.append(len("".join(exported(saver))))
    assert sizes[1] < 3.3 * sizes[0]


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("is_new", [True, False])
def test_a_run_does_not_write_its_erased_user_back(location, durability, is_new):
    saver, config = HiveSaver(location), on("a", user_id="u")
    if not is_new:
        say(chat_graph(saver), "1", config)
    graph = during_a_run(saver, "add_messages", lambda: HiveSaver(location).delete_user("u"))
    assert say(graph, "2", config, durability=durability)[-1] == "done"
    assert (saver.threads(), stored_bytes(location)) == ([], 0)
    say(chat_graph(saver), "3", config)
    assert shown(graph, config) == ["3", "re 3"]


@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_an_erased_run_stays_out_of_a_thread_that_began_again(location, durability):
    saver, config = HiveSaver(location), on("a", user_id="u")
    later = chat_graph(HiveSaver(location))

    def erase(_):
        saver.delete_user("u")
        with ThreadPoolExecutor() as outside_the_run:
            outside_the_run.submit(say, later, "2", config).result()
        return {"extra": "erased"}

    builder = StateGraph(state_with("add_messages")).add_node(erase).add_edge(START, "erase")
    say(builder.compile(checkpointer=saver), "erased", config, durability=durability)
    assert shown(later, config) == ["2", "re 2"]
    assert '"erased"' not in "".join(exported(saver))


@pytest.mark.parametrize(
    "odd", [{"a": [HumanMessage("hi")]}, [{"role": "tool", "content": "it has no call"}]]
)
def test_a_thread_that_holds_no_conversation_stops_no_export_search_or_replay(folder, odd):
    saver = HiveSaver(folder, lookback_days=1, history_key="k")
    builder = StateGraph(TypedDict("State", {"messages": object}))
    builder.add_node("n", lambda _: {}).add_edge(START, "n")
    builder.compile(saver).invoke({"messages": odd}, on("odd", user_id="u"))
    assert say(chat_graph(saver), "kite", on("a", user_id="u")) == ["kite", "re kite"]
    assert {found.thread_id for found in saver.search("kite", user_id="u")} == {"a"}
    assert any('"odd"' in line for line in exported(saver))
