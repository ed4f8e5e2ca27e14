"""Listing, copying, pruning, deleting and expiring threads."""

from datetime import timedelta

import pytest
from langchain_core.messages import AIMessage, RemoveMessage
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from langchain_hivemem import HiveMemError, HiveSaver
from langchain_hivemem.database import Database
from tests.checkpoints.graphs import chat_graph, graph_that_calls, on, say, shown, state_with
from tests.checkpoints.helpers import noise, stored_bytes, thread_ids
from tests.support.files import files_holding


def test_pruning_leaves_one_checkpoint_with_the_complete_state(location, channel):
    saver = HiveSaver(location)
    graph = chat_graph(saver, channel)
    for turn in "123456":
        say(graph, turn, "a")
    before, size = say(graph, "ask", "a"), stored_bytes(location)
    saver.prune(["a"])
    assert len(list(saver.list(on("a")))) == 1
    assert stored_bytes(location) < size / 2
    chat_graph(HiveSaver(location), channel).invoke(Command(resume="yes"), on("a"))
    assert shown(graph, "a") == [*before, "yes", "re yes"]


@pytest.mark.parametrize("channel", ["add_messages", "transcript"])
def test_pruning_erases_a_message_that_was_removed(folder, channel):
    saver, text = HiveSaver(folder), noise(16)
    graph = chat_graph(saver, channel)
    say(graph, text, "a")
    say(graph, "2", "a")
    first_turn = graph.get_state(on("a")).values["messages"][:2]
    graph.update_state(on("a"), {"messages": [RemoveMessage(m.id) for m in first_turn]})
    assert files_holding(folder, text)
    saver.prune(["a"])
    assert not files_holding(folder, text)
    graph.update_state(on("a"), {"messages": first_turn})
    assert shown(chat_graph(HiveSaver(folder), channel), "a") == ["2", "re 2", text, f"re {text}"]


def test_deleting_runs_leaves_the_other_runs_intact(location, channel):
    saver = HiveSaver(location)
    graph = chat_graph(saver, channel)
    for run in "123":
        say(graph, run, on("a") | {"metadata": {"run_id": run}})
    saver.delete_for_runs(["1", "3"])
    assert {saved.metadata["run_id"] for saved in saver.list(on("a"))} == {"2"}
    assert say(graph, "4", "a") == ["1", "re 1", "2", "re 2", "4", "re 4"]


def test_a_copy_is_independent_of_its_source(location, channel):
    saver = HiveSaver(location)
    graph = chat_graph(saver, channel)
    say(graph, "1", "a")
    saver.copy_thread("a", "b")
    say(graph, "2", "a")
    with pytest.raises(HiveMemError, match="'b' exists already"):
        saver.copy_thread("a", "b")
    saver.delete_thread("a")
    assert say(graph, "3", "b") == ["1", "re 1", "3", "re 3"]


def test_a_deleted_threads_text_is_removed_from_the_files_and_its_space_is_reused(folder):
    saver, text = HiveSaver(folder), noise(16)
    graph, sizes = chat_graph(saver), []
    for round_ in range(3):
        say(graph, text, text)
        say(graph, noise(300_000, round_), text)
        assert files_holding(folder, text)
        saver.delete_thread(text)
        assert not files_holding(folder, text)
        sizes.append((folder / "hivemem.db").stat().st_size)
    assert sizes[2] < sizes[0] + 50_000


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("ending", ["answer", "interrupt"])
def test_a_thread_that_is_deleted_during_a_run_stays_deleted(location, channel, durability, ending):
    saver = HiveSaver(location)
    say(chat_graph(saver, channel), "1", "a")

    def delete(_):
        HiveSaver(location).delete_thread("a")
        return {"messages": [AIMessage("deleted")]}

    builder = StateGraph(state_with(channel)).add_edge(START, "delete")
    builder.add_sequence(
        [
            delete,
            ("subgraph", chat_graph(None, channel)),
            ("last", lambda _: interrupt("wait") if ending == "interrupt" else {"extra": 1}),
        ]
    )
    say(builder.compile(checkpointer=saver), "2", "a", durability=durability)
    with Database(location).read() as tx:
        assert (tx.value("SELECT count(*) FROM threads"), stored_bytes(location)) == (0, 0)
    assert say(chat_graph(saver, channel), "3", "a") == ["3", "re 3"]
    assert shown(chat_graph(HiveSaver(location), channel), "a") == ["3", "re 3"]


def test_delete_thread_and_delete_history_delete_replayed_copies(location):
    saver = HiveSaver(location, lookback_days=1, history_key="news")
    graph = chat_graph(saver)
    say(graph, "1", "a")
    say(graph, "2", "b")
    say(graph, "3", on("c", history_key="sport"))
    saver.delete_thread("a")
    assert (shown(graph, "b")[0], shown(graph, "new")[0]) == ("2", "2")
    assert saver.delete_history("news") == 1
    assert thread_ids(saver) == ["c"]


def test_threads_are_listed_newest_first_and_expire_by_idle_time(location, clock):
    saver, created_at = HiveSaver(location, clock=clock), clock()
    for config in [on("a", history_key="k"), on("b", user_id="u"), on("c"), on("a")]:
        say(chat_graph(saver), "1", config)
        clock.advance(days=1)
    first = saver.threads()[0]
    assert (first.history_key, first.user_id, first.created_at) == ("k", None, created_at)
    assert first.updated_at == created_at + timedelta(days=3)
    assert thread_ids(saver) == ["a", "c", "b"]
    assert thread_ids(saver, since="2d") == thread_ids(saver, limit=2) == ["a", "c"]
    assert (thread_ids(saver, history_key="k"), thread_ids(saver, user_id="u")) == (["a"], ["b"])
    assert saver.expire(timedelta(hours=36)) == 2
    assert thread_ids(saver) == ["a"]


def test_retention_deletes_only_idle_threads_that_were_written_with_it(location, clock):
    permanent = HiveSaver(location, clock=clock)
    expiring = chat_graph(HiveSaver(location, clock=clock, retention=timedelta(days=2)))
    say(chat_graph(permanent), "1", "kept")
    size = stored_bytes(location)
    for _ in range(3):
        state = say(expiring, "1", "expiring")
        clock.advance(days=1)
    assert len(state) == 6
    clock.advance(days=1)
    assert (thread_ids(permanent), shown(expiring, "expiring")) == (["kept"], [])
    clock.advance(hours=1)
    HiveSaver(location, clock=clock)
    assert stored_bytes(location) == size
    assert say(expiring, "2", "expiring") == shown(expiring, "expiring") == ["2", "re 2"]


def test_a_single_id_is_refused_where_a_list_is_expected(folder):
    with pytest.raises(ValueError, match=r"must be a list, such as \['abc'\]"):
        HiveSaver(folder).prune("abc", strategy="delete")


def test_a_run_that_outlasts_its_threads_retention_keeps_the_thread(location, channel, clock):
    saver = HiveSaver(location, retention=timedelta(days=1), clock=clock)
    say(chat_graph(saver, channel), "1", "a")
    clock.advance(hours=23, minutes=59)

    def take_long():
        clock.advance(minutes=5)
        HiveSaver(location, clock=clock)  # Opening a saver deletes expired threads.

    say(graph_that_calls(saver, channel, take_long), "2", "a", durability="exit")
    assert shown(chat_graph(saver, channel), "a") == ["1", "re 1", "2", "done"]


def test_an_erased_users_replay_is_not_saved_by_a_run_that_held_it(folder, channel):
    saver, text = HiveSaver(folder, lookback_days=1, history_key="k"), noise(16)
    say(chat_graph(saver, channel), text, on("a", user_id="u"))
    graph = graph_that_calls(saver, channel, lambda: saver.delete_user("u"))
    assert say(graph, "2", on("b", user_id="u"), durability="exit")[0] == text
    assert shown(graph, on("b", user_id="u")) == []
    assert not files_holding(folder, text)


def test_a_tombstone_is_deleted_after_a_week(location, clock):
    saver = HiveSaver(location, clock=clock)
    say(chat_graph(saver), "1", "a")
    saver.delete_thread("a")
    tombstones = []
    for _ in range(2):
        clock.advance(days=4)
        say(chat_graph(saver), "1", "b")
        with Database(location).read() as tx:
            tombstones.append(tx.value("SELECT count(*) FROM deleted_threads"))
    assert tombstones == [1, 0]


def test_a_deletion_does_not_wait_for_a_backup_to_finish(folder, caplog):
    saver = HiveSaver(folder)
    say(chat_graph(saver), "1", "a")
    with Database(folder).read() as backup:
        assert backup.value("SELECT count(*) FROM threads") == 1
        saver.delete_thread("a")
    assert (saver.threads(), "stays in its -wal file" in caplog.text) == ([], True)
