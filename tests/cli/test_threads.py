import json
from datetime import UTC, datetime, timedelta

import pytest

from langchain_hivemem import HiveSaver, TaskMemory
from tests.checkpoints.graphs import chat_graph, on, say
from tests.support.processes import hivemem


@pytest.fixture(autouse=True)
def stored(location, monkeypatch):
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
    assert list(recent) == ["thread_id", "history_key", "user_id", "created_at", "updated_at"]
    assert hivemem("threads", "--user", "old user").stdout.startswith("old\t\told user\t20")


def test_a_threads_messages_are_shown_and_cannot_drive_the_terminal():
    lines = hivemem("threads", "new").stdout.splitlines()
    assert lines[:2] == ["human\tlook \\x1b[2J", "ai\tcall look \\x1b[2J look({})"]
    assert [message["type"] for message in listed("new")] == ["human", "ai", "tool", "ai"]
    missing = hivemem("threads", "nothing")
    assert (missing.returncode, "no thread 'nothing'" in missing.stderr) == (1, True)


@pytest.mark.parametrize("answer", ["n\n", ""])
def test_expire_asks_first(answer):
    done = hivemem("expire", "--older-than", "30d", stdin=answer)
    assert (done.returncode, len(listed())) == (1, 2)
    assert "Delete 1 thread and 1 artifact" in done.stderr


def test_expire_deletes_what_is_idle_in_every_memory():
    done = hivemem("expire", "--older-than", "30d", "--yes")
    assert done.stdout == "Deleted 1 thread and 1 artifact.\n"
    assert [thread["thread_id"] for thread in listed()] == ["new"]
    assert [len(TaskMemory(name=name).artifacts()) for name in ("old", "new")] == [0, 1]
    assert "Nothing" in hivemem("expire", "--older-than", "30d").stdout


def test_a_span_that_cannot_be_read_is_wrong_usage():
    done = hivemem("expire", "--older-than", "30", "--yes")
    assert (done.returncode, "such as 30d" in done.stderr, len(listed())) == (2, True, 2)
