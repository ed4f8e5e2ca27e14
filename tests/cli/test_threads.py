import json
from datetime import UTC, datetime, timedelta

import pytest

from langchain_hivemem import HiveSaver, TaskMemory
from tests.checkpoints.graphs import chat_graph, on, say
from tests.support.processes import hivemem


@pytest.fixture(autouse=True)
def old_and_new_records(location, monkeypatch):
    monkeypatch.setenv("HIVEMEM_LOCATION", str(location))
    for name, age in [("old", 40), ("new", 1)]:
        then = datetime.now(UTC) - timedelta(days=age)
        graph = chat_graph(HiveSaver(clock=lambda then=then: then))
        say(graph, "look \x1b[2J", on(name, user_id=f"{name} user"))
        TaskMemory(name=name, clock=lambda then=then: then).put(name)


def listed(*args):
    return json.loads(hivemem("threads", *args, "--json").stdout)


def test_threads_are_listed_with_their_fields():
    assert [thread["thread_id"] for thread in listed()] == ["new", "old"]
    [recent] = listed("--since", "30d")
    assert list(recent)[:5] == ["thread_id", "history_key", "user_id", "created_at", "updated_at"]
    assert (recent["title"], recent["waiting"]) == ("look \x1b[2J", False)
    assert hivemem("threads", "--user", "old user").stdout.startswith("old\t\told user\t20")


def test_a_threads_messages_are_shown_with_control_characters_escaped():
    lines = hivemem("threads", "new").stdout.splitlines()
    assert lines[:2] == ["human\tlook \\x1b[2J", "ai\tcall look \\x1b[2J look({})"]
    assert [message["type"] for message in listed("new")] == ["human", "ai", "tool", "ai"]
    missing = hivemem("threads", "nothing")
    assert (missing.returncode, "no thread 'nothing'" in missing.stderr) == (1, True)


@pytest.mark.parametrize("answer", ["n\n", ""])
def test_expire_deletes_nothing_without_confirmation(answer):
    done = hivemem("expire", "--older-than", "30d", stdin=answer)
    assert (done.returncode, len(listed())) == (1, 2)
    assert "Delete 1 thread and 1 artifact" in done.stderr


def test_expire_deletes_idle_threads_and_the_idle_artifacts_of_every_task_memory():
    done = hivemem("expire", "--older-than", "30d", "--yes")
    assert done.stdout == "Deleted 1 thread and 1 artifact.\n"
    assert [thread["thread_id"] for thread in listed()] == ["new"]
    assert [len(TaskMemory(name=name).artifacts()) for name in ("old", "new")] == [0, 1]
    assert "Nothing" in hivemem("expire", "--older-than", "30d").stdout


def test_an_invalid_duration_is_a_usage_error():
    done = hivemem("expire", "--older-than", "30", "--yes")
    assert (done.returncode, "such as 30d" in done.stderr, len(listed())) == (2, True, 2)


def test_assign_lets_only_the_new_owner_open_a_thread():
    say(chat_graph(HiveSaver()), "before", "t")
    graph = chat_graph(HiveSaver(check_owner="runs"))
    with pytest.raises(PermissionError):
        say(graph, "refused", on("t", user_id="ada"))

    done = hivemem("assign", "t", "--user", "ada")

    assert (done.returncode, done.stdout) == (0, "Assigned 't'.\n")
    assert say(graph, "after", on("t", user_id="ada"))[::2] == ["before", "after"]
    with pytest.raises(PermissionError):
        say(graph, "refused", on("t", user_id="bob"))
    assert hivemem("erase", "ada", "--yes").stdout.startswith("Erased 1 thread,")


def test_assign_sets_a_history_key_and_can_be_repeated():
    for _ in range(2):
        assert hivemem("assign", "new", "--user", "new user", "--history-key", "k").returncode == 0
    assert [thread["thread_id"] for thread in listed("--history-key", "k")] == ["new"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["new"], "pass --user, --tenant or --history-key"),
        (["missing", "--user", "ada"], "no thread 'missing'"),
        (["new", "--user", "ada", "--history-key", "k"], "already has another user_id"),
        (["new", "--history-key", ""], "history_key"),
    ],
)
def test_an_invalid_assignment_is_a_usage_error_and_changes_nothing(args, message):
    before = listed()
    done = hivemem("assign", *args)
    assert (done.returncode, message in done.stderr, listed()) == (2, True, before)
