"""Exporting and erasing a user's threads."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypedDict
from zipfile import ZipFile

import pytest
from langchain_core.messages import HumanMessage, RemoveMessage
from langgraph.graph import START, StateGraph

from langchain_hivemem import Hive, HiveSaver
from tests.checkpoints.graphs import chat_graph, graph_that_calls, on, say, shown, state_with
from tests.checkpoints.helpers import encrypted, noise, stored_bytes


@pytest.fixture
def export(tmp_path):
    """Return a function that exports user "u" through a hive."""

    def export(location, saver):
        with Hive(location, saver=saver) as hive:
            counts = hive.export_user("u", tmp_path / "u.zip")
        with ZipFile(tmp_path / "u.zip") as archive:
            lines = archive.read("threads.jsonl").decode().splitlines()
        return Export(
            counts["threads"], [json.loads(line, parse_constant=reject) for line in lines]
        )

    return export


@dataclass(frozen=True)
class Export:
    thread_count: int
    records: list

    @property
    def text(self):
        return "".join(map(json.dumps, self.records))


def reject(constant):
    raise AssertionError(f"{constant} is not valid JSON")


def test_an_export_contains_everything_that_erasing_deletes(location, channel, export):
    saver = HiveSaver(location, serde=encrypted(), encryption_key=bytes(32))
    config = on("a", user_id="u", team="red team")
    graph = chat_graph(saver, channel)
    say(graph, "another user's", on("b", user_id="v"))
    graph.invoke({"messages": [HumanMessage("withdrawn", id="1")], "extra": "small"}, config)
    graph.update_state(config, {"messages": [RemoveMessage("1")], "extra": ["large" * 50]})
    graph.update_state(config, {"extra": [b"\xff", float("nan")]})
    say(graph, "ask", config)
    exported = export(location, saver)
    messages = [r["value"]["content"] for r in exported.records if r["type"] == "message"]
    assert messages == ["re withdrawn", "ask", "call ask"]
    for text in ['"withdrawn"', "small", "large" * 50, "red team", "go on?", "NaN"]:
        assert text in exported.text
    assert "another" not in exported.text
    assert exported.thread_count == saver.delete_user("u") == 1
    assert export(location, saver).records == []


def test_an_export_grows_linearly_with_the_turns(folder, export):
    saver, sizes = HiveSaver(folder), []
    for turn in range(60):
        update = {"messages": [noise(100, turn)], "extra": noise(200, -turn)}
        chat_graph(saver).invoke(update, on("a", user_id="u"))
        if turn in (19, 59):
            sizes.append(len(export(folder, saver).text))
    assert sizes[1] < 3.3 * sizes[0]


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("is_new", [True, False])
def test_a_run_stores_nothing_after_its_user_is_erased(location, durability, is_new):
    saver, config = HiveSaver(location), on("a", user_id="u")
    if not is_new:
        say(chat_graph(saver), "1", config)
    graph = graph_that_calls(saver, "add_messages", lambda: HiveSaver(location).delete_user("u"))
    assert say(graph, "2", config, durability=durability)[-1] == "done"
    assert (saver.threads(), stored_bytes(location)) == ([], 0)
    say(chat_graph(saver), "3", config)
    assert shown(graph, config) == ["3", "re 3"]


@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_an_erased_users_run_does_not_write_to_a_new_thread_with_the_same_id(
    location, durability, export
):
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
    assert '"erased"' not in export(location, saver).text


@pytest.mark.parametrize(
    "odd", [{"a": [HumanMessage("hi")]}, [{"role": "tool", "content": "it has no call"}]]
)
def test_a_thread_with_invalid_messages_does_not_break_export_search_or_replay(folder, odd, export):
    saver = HiveSaver(folder, lookback_days=1, history_key="k")
    builder = StateGraph(TypedDict("State", {"messages": object}))
    builder.add_node("n", lambda _: {}).add_edge(START, "n")
    builder.compile(saver).invoke({"messages": odd}, on("odd", user_id="u"))
    assert say(chat_graph(saver), "kite", on("a", user_id="u")) == ["kite", "re kite"]
    assert {result.thread_id for result in saver.search("kite", user_id="u")} == {"a"}
    assert '"odd"' in export(folder, saver).text
