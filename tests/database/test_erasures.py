"""Erasing that takes more than one call. `tests/together/test_erasing.py` has the usual case."""

import os
import resource
import signal
from unittest import mock

import pytest

from langchain_hivemem import Hive, HiveMemError, Notes, TaskMemory
from langchain_hivemem.database import Database
from tests.checkpoints.graphs import chat_graph, on, say
from tests.support import crashes


@pytest.fixture(autouse=True)
def no_model(monkeypatch):
    monkeypatch.setenv("HIVEMEM_EMBEDDING_PROVIDER", "none")


def test_erasing_from_one_part_does_not_skip_the_vacuum_that_another_part_needs(folder):
    with Hive(folder, project="p") as hive:
        say(chat_graph(hive.saver), "hello", on("chat", user_id="u1"))
        assert hive.task_memory.delete_user("u1") == 0
        hive.saver.delete_thread("chat")
        with mock.patch.object(Database, "scrub") as scrub:
            hive.delete_user("u1")
            hive.delete_user("u1")
    assert scrub.call_args_list == [mock.call(require_vacuum=True)]


def erase_on_a_nearly_full_disk(folder, pipe):
    os.environ["HIVEMEM_EMBEDDING_PROVIDER"] = "none"
    hive = Hive(folder, project="p")
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_500_000, resource.RLIM_INFINITY))
    try:
        hive.delete_user("u1")
    except HiveMemError as error:
        pipe.send(str(error))


def test_an_erase_with_no_room_for_a_large_deletion_does_the_rest_and_says_so(folder):
    with Notes(folder, project="p", user_id="u1") as notes, TaskMemory(folder) as memory:
        notes.remember("A note")
        memory.put(os.urandom(3_000_000), user_id="u1")
    process, reader = crashes.start(erase_on_a_nearly_full_disk, folder)
    [message] = crashes.received(reader)
    process.join()
    assert message.startswith("some of the user's rows are not deleted yet")
    with Hive(folder, project="p") as hive:
        left = hive.delete_user("u1")
    assert (left["artifacts"], left["notes"]) == (1, 0)
