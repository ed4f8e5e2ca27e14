"""Chat histories that are stored in a database."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from langchain_core.messages import AIMessage, HumanMessage

from langchain_hivemem import HiveChatMessageHistory, HiveMemError, MessageWindow
from langchain_hivemem.database import Database
from tests.history.samples import chat, image, picture, texts
from tests.support.files import files_holding
from tests.support.processes import output_of, start_python

WRITER = """
    import sys
    from langchain_hivemem import HiveChatMessageHistory

    for line in sys.stdin:
        history = HiveChatMessageHistory("shared", line.strip())
        for number in range(30):
            text = f"{sys.argv[1]} {number}"
            history.add_messages([("human", text), ("ai", text)])
"""


def test_a_session_stores_every_message_and_is_isolated_from_other_sessions(location):
    with HiveChatMessageHistory("ann", location, capacity=2) as history:
        history.add_messages(chat(50))
    for other in ("Ann", "ann ", "a%", "' OR 1=1 --", 7):
        with HiveChatMessageHistory(other, location) as history:
            assert history.messages == []
            history.add_user_message("mine")
            history.clear()

    with HiveChatMessageHistory("ann", location, capacity=70) as history:
        assert history.transcript() == chat(50)
        assert history.messages == chat(50)[-70:]


def test_processes_that_share_a_session_lose_no_messages(folder, postgres_url):
    with ExitStack() as stack:
        writers = [stack.enter_context(start_python(WRITER, name)) for name in "abc"]
        for writer in writers:
            print(folder, postgres_url, sep="\n", file=writer.stdin, flush=True)
        for writer in writers:
            output_of(writer)

    for location in (folder, postgres_url):
        stored = texts(HiveChatMessageHistory("shared", location).transcript())
        assert stored[::2] == stored[1::2]
        for name in "abc":
            written = [text for text in stored[::2] if text.startswith(name)]
            assert written == [f"{name} {number}" for number in range(30)]


def test_a_session_that_is_cleared_during_a_read_is_not_mixed_with_the_next(location):
    other = HiveChatMessageHistory("s", location)
    other.add_messages(chat(100))

    def count_and_clear(messages):
        if texts(messages) == ["q99"]:
            other.clear()
            other.add_messages(["new"] * 200)
        return len(messages)

    window = MessageWindow(max_tokens=500, token_counter=count_and_clear)
    assert HiveChatMessageHistory("s", location, window=window).messages == []


def test_readers_see_whole_turns_while_others_add_prune_and_clear(location):
    def work(number):
        history = HiveChatMessageHistory("s", location, capacity=None)
        history.add_messages([HumanMessage([f"{number}", image()]), AIMessage(f"{number}")] * 20)
        if number % 4 == 0:
            (history.clear if number % 8 else history.prune_images)()
        return [message.text.partition("[")[0] for message in history.messages]

    with ThreadPoolExecutor(4) as pool:
        for window_texts in pool.map(work, range(16)):
            assert len(window_texts) % 40 == 0
            assert window_texts[::2] == window_texts[1::2]


def test_a_history_works_through_pgbouncer(pgbouncer, postgres_url):
    with HiveChatMessageHistory("s", pgbouncer.pooled(postgres_url), capacity=None) as history:
        history.add_messages(chat(50))

        assert history.messages == chat(50)


def test_clear_leaves_no_trace_in_the_files(folder):
    rng = random.Random(1)
    histories = [HiveChatMessageHistory(f"<name {n}>", folder) for n in range(20)]
    for _ in range(1000):
        n = rng.randrange(20)
        histories[n].add_user_message(f"<secret {n}> " * rng.choice([1, 3, 10, 40, 100]))
    assert files_holding(folder, "<secret 0>")

    for n, history in enumerate(histories):
        history.clear()
        assert files_holding(folder, f" {n}>") == []


def test_pruned_images_leave_no_trace_in_the_files(folder):
    block = image(picture(200, 200, noise=True))
    pieces = [block["base64"][start : start + 40] for start in (0, 50_000, 150_000)]
    history = HiveChatMessageHistory("s", folder)
    history.add_messages([*chat(40), HumanMessage([block]), *chat(1)])
    assert all(files_holding(folder, piece) for piece in pieces)

    history.prune_images()

    assert not any(files_holding(folder, piece) for piece in pieces)
    assert len(history.transcript()) == 83


def test_no_message_is_added_if_one_cannot_be_stored(location):
    history = HiveChatMessageHistory("s", location)

    with pytest.raises(HiveMemError, match="it holds a object"):
        history.add_messages(["q", AIMessage("a", additional_kwargs={"x": object()})])
    assert history.transcript() == []


def test_a_damaged_message_raises_an_error_only_when_it_is_read(location):
    history = HiveChatMessageHistory("ann", location)
    history.add_messages(chat(20))
    with Database(location).write() as tx:
        tx.run("UPDATE history_messages SET message = ? WHERE position = 20", b"\xff{")

    assert history.messages == chat(20)[-5:]
    with pytest.raises(HiveMemError, match="message 20 of the session 'ann'"):
        history.transcript()
    history.clear()
    assert history.transcript() == []


def test_a_closed_history_raises_an_error(location):
    with HiveChatMessageHistory("s", location) as history:
        pass

    with pytest.raises(HiveMemError, match="is closed"):
        history.add_user_message("q")
