"""Long lists of messages, which the saver compares in groups."""

import gc
from contextlib import ExitStack
from datetime import date

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.base import empty_checkpoint

from langchain_hivemem import HiveSaver
from langchain_hivemem.conversations.threads.items import fewer_garbage_collections
from tests.checkpoints.graphs import on


def conversation(length=150):
    return [
        HumanMessage(f"message {n}", id=str(n), additional_kwargs={"n": 1}) for n in range(length)
    ]


def save(saver, messages):
    checkpoint = empty_checkpoint() | {"channel_values": {"messages": messages}}
    return saver.put(on("a"), checkpoint, {}, {"messages": 1})


def read(saver, config):
    return saver.get(config)["channel_values"]["messages"]


@pytest.mark.parametrize(
    "edit",
    [
        lambda message: message.additional_kwargs.update(n=True),
        lambda message: message.additional_kwargs.update(n=date(2026, 1, 1)),
        lambda message: setattr(message, "content", message.content.replace("m", "M")),
        lambda message: setattr(message, "more", 1),
    ],
    ids=["equal value", "not plain", "same length", "extra field"],
)
def test_a_change_in_place_is_noticed_anywhere_in_a_long_list(folder, edit):
    saver, messages, saved = HiveSaver(folder), conversation(34), []
    for message in messages:
        saved.append((save(saver, messages), repr(messages)))
        edit(message)
    for reader in (saver, HiveSaver(folder)):
        assert [repr(read(reader, config)) for config, _ in saved] == [shown for _, shown in saved]


@pytest.mark.parametrize("cache_mb", [0, 64])
def test_a_message_is_stored_once_whatever_its_position_in_a_list(folder, cache_mb):
    saver, messages = HiveSaver(folder, cache_mb=cache_mb), conversation(80)
    messages[70] = AIMessage("dated", id="70", additional_kwargs={"on": date(2026, 1, 1)})
    for start in range(40):
        assert read(saver, save(saver, messages[start:])) == messages[start:]
    with saver._threads.existing("a") as thread:
        assert len(thread.items.index.digests) - 1 == 80
        assert len(thread.items.index.groups) <= 6


def test_messages_that_were_pruned_are_stored_again(location):
    saver, messages = HiveSaver(location), conversation()
    save(saver, messages)
    save(saver, messages[:5])
    saver.prune(["a"])
    assert read(HiveSaver(location), save(saver, messages)) == messages


def test_two_readers_of_a_long_list_share_nothing(folder):
    saver = HiveSaver(folder)
    config = save(saver, conversation())
    for message in read(saver, config):
        message.additional_kwargs["n"] = 2
        message.model_fields_set.clear()
    assert read(saver, config) == conversation()
    assert all(message.model_fields_set for message in read(saver, config))


@pytest.fixture
def collector():
    before = gc.get_threshold()
    yield
    gc.set_threshold(*before)
    gc.enable()


@pytest.mark.parametrize("threshold", [0, 700, 10**6])
@pytest.mark.parametrize("switch", [gc.enable, gc.disable])
def test_a_read_leaves_the_collector_as_it_was(folder, collector, threshold, switch):
    saver = HiveSaver(folder)
    config = save(saver, conversation())
    gc.set_threshold(threshold)
    switch()
    before = gc.get_threshold(), gc.isenabled()
    read(saver, config)
    assert (gc.get_threshold(), gc.isenabled()) == before


def test_settings_that_a_program_changes_during_a_read_are_kept(collector):
    with fewer_garbage_collections():
        gc.set_threshold(123)
        gc.disable()
    assert (gc.get_threshold()[0], gc.isenabled()) == (123, False)


def test_reads_that_overlap_restore_the_threshold(collector):
    gc.set_threshold(700)
    with ExitStack() as first, ExitStack() as second:
        first.enter_context(fewer_garbage_collections())
        second.enter_context(fewer_garbage_collections())
        assert gc.get_threshold()[0] > 700
        first.close()
    assert gc.get_threshold()[0] == 700
