"""A call that a node or a tool makes reaches only the threads of its run's user."""

from datetime import timedelta

import pytest
from langgraph.graph import START, StateGraph

from langchain_hivemem import HiveSaver
from tests.checkpoints.graphs import chat_graph, on, say, state_with, texts
from tests.checkpoints.helpers import thread_ids, turns

OWNERS = {"ada's": "ada", "bob's": "bob", "no owner": None}


@pytest.fixture(params=[None, "always"], ids=["no owner check", "owner check"])
def saver(request, location):
    """A saver with one thread for each of `OWNERS`. Each has one turn, whose text is its id."""
    saver = HiveSaver(location, history_key="k", check_owner=request.param)
    for thread_id, user_id in OWNERS.items():
        config = on(thread_id, user_id=user_id) | {"metadata": {"run_id": "first"}}
        say(chat_graph(saver), thread_id, config)
    return saver


@pytest.fixture(
    params=[
        ("ada's", {"config": on("run", user_id="ada")}),
        ("bob's", {"config": on("run"), "context": {"user_id": "bob"}}),
        ("no owner", {"config": on("run")}),
    ],
    ids=["user in config", "user in context", "no user"],
)
def run(request):
    return Run(*request.param)


class Run:
    """Calls a function in a node. `own` is the one thread that the run's user owns."""

    def __init__(self, own, invoke_options):
        self.own, self.others = own, OWNERS.keys() - {own}
        self._invoke_options = invoke_options

    def call(self, action):
        builder = StateGraph(state_with("add_messages")).add_edge(START, "node")
        builder.add_node("node", lambda _: {"extra": action()})
        return builder.compile().invoke({"messages": []}, **self._invoke_options)["extra"]


def checkpoint_counts(saver):
    listed = [saved.config["configurable"]["thread_id"] for saved in saver.list(None)]
    return {thread_id: listed.count(thread_id) for thread_id in listed}


def test_a_run_lists_and_reads_only_its_users_threads(saver, run):
    assert run.call(lambda: thread_ids(saver)) == [run.own]
    assert run.call(lambda: checkpoint_counts(saver)) == {run.own: 3}
    assert texts(run.call(lambda: saver.messages(run.own))) == turns([run.own])
    for other in run.others:
        with pytest.raises(PermissionError, match="does not belong"):
            run.call(lambda other=other: saver.messages(other))
        if user_id := OWNERS[other]:
            assert run.call(lambda user_id=user_id: thread_ids(saver, user_id=user_id)) == []
        assert texts(saver.messages(other)) == turns([other])


DELETIONS = {
    "delete_thread": lambda saver: [saver.delete_thread(thread_id) for thread_id in OWNERS],
    "delete_history": lambda saver: saver.delete_history("k"),
    "delete_for_runs": lambda saver: saver.delete_for_runs(["first"]),
    "expire": lambda saver: saver.expire(timedelta(microseconds=1)),
    "prune": lambda saver: saver.prune(list(OWNERS), strategy="delete"),
}


@pytest.mark.parametrize("saver", [None], indirect=True)
@pytest.mark.parametrize("method", DELETIONS)
def test_a_run_deletes_only_its_users_threads(saver, run, method):
    run.call(lambda: DELETIONS[method](saver))
    assert checkpoint_counts(saver) == dict.fromkeys(run.others, 3)


def test_a_run_prunes_and_copies_only_its_users_threads(saver, run):
    run.call(lambda: saver.prune(list(OWNERS)))
    run.call(lambda: [saver.copy_thread(source, f"copy of {source}") for source in OWNERS])
    expected = {run.own: 1, f"copy of {run.own}": 1} | dict.fromkeys(run.others, 3)
    assert checkpoint_counts(saver) == expected
    assert saver.threads()[0].user_id == OWNERS[run.own]


@pytest.mark.parametrize("saver", [None], indirect=True)
def test_a_run_cannot_erase_or_assign_to_another_user(saver, run):
    before = saver.threads()
    other_user = "bob" if run.own == "ada's" else "ada"
    with pytest.raises(PermissionError, match="only its own user"):
        run.call(lambda: saver.delete_user(other_user))
    for thread_id in OWNERS:
        with pytest.raises((PermissionError, ValueError)):
            run.call(lambda thread_id=thread_id: saver.assign_thread(thread_id, user_id=other_user))
    if user_id := OWNERS[run.own]:
        with pytest.raises(ValueError, match="there is no thread 'no owner'"):
            run.call(lambda: saver.assign_thread("no owner", user_id=user_id))
    assert saver.threads() == before
