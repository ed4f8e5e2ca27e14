"""Storing artifacts: crashes, concurrency, damage and handles."""

import hashlib
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from langchain_hivemem import HiveMemError
from langchain_hivemem.database import Database
from langchain_hivemem.task_memory import queries
from tests.support.processes import output_of, start_python
from tests.task_memory.samples import LONG, call_memory_tool

# This forks a writer for each round, because a new interpreter takes seconds to start.
WRITER = """
    import hashlib, os, random, signal, sys, time
    from langchain_hivemem import TaskMemory

    for round in range(6):
        ready, signal_ready = os.pipe()
        if (child := os.fork()) == 0:
            memory = TaskMemory(sys.argv[1], embeddings=False)
            body = random.Random(round).randbytes(400_000).hex()
            text = hashlib.sha256(body.encode()).hexdigest() + body
            while True:
                os.write(1, f"{memory.put(text, media_type='text/plain')}\\n".encode())
                os.write(signal_ready, b"!")
        os.read(ready, 1)
        time.sleep(random.Random(round).uniform(0, 0.05))
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
"""


def test_after_sigkill_an_artifact_is_complete_or_absent(stored, location):
    acknowledged = output_of(start_python(WRITER, location)).split()

    artifacts = stored.artifacts()

    assert len(acknowledged) >= 6
    assert set(acknowledged) <= {artifact.handle for artifact in artifacts}
    for artifact in artifacts:
        assert hashlib.sha256(artifact.text[64:].encode()).hexdigest() == artifact.text[:64]
    with Database(location).read() as tx:
        assert tx.value("SELECT count(DISTINCT namespace) FROM artifact_content") == len(artifacts)


def test_threads_can_write_read_and_delete_at_once(stored):
    def work(number):
        handle = stored.put(f"{number} {LONG}")
        text = stored.load(handle).text
        stored.delete(handle)
        return text

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(18))) == [f"{number} {LONG}" for number in range(18)]


def test_a_damaged_chunk_raises_an_error(stored, location):
    handle = stored.put("a few words")
    with Database(location).write() as tx:
        data = tx.value("SELECT data FROM artifact_content")
        tx.run("UPDATE artifact_content SET data = ?", data.replace(b"few", b"new"))

    with pytest.raises(HiveMemError, match="damaged"):
        stored.load(handle)


@pytest.mark.parametrize(
    "template", ['"{}"', "'{}'", "`{}`", "<{}>", " {}.\n", "“{}”", "{bare}", "TaskMemory/{bare}"]
)
def test_a_handle_is_accepted_in_the_forms_that_models_write(memory, template):
    handle = memory.put("found")
    written_handle = template.format(handle, bare=handle[-32:])

    assert call_memory_tool(memory, "memory_read", handle=written_handle).content.startswith(
        "found"
    )


@pytest.mark.parametrize(
    "handle",
    ["hive://TaskMemory/" + "a" * 32, "hive://x", "", "x" * 10**6],
    ids=["unknown", "truncated", "empty", "huge"],
)
def test_a_wrong_handle_gets_a_short_error_that_says_what_to_do(memory, handle):
    message = call_memory_tool(memory, "memory_read", handle=handle)

    assert message.status == "error"
    assert "exactly" in message.content
    assert len(message.content) < 250


@pytest.fixture
def large(monkeypatch):
    """Content that is stored in five transactions."""
    monkeypatch.setattr(queries, "TRANSACTION_BYTES", 150_000)
    return random.Random(0).randbytes(600_000)


def count_rows(location):
    """Return the number of artifacts and of chunks in the database, including hidden ones."""
    with Database(location).read() as tx:
        return [
            tx.value(f"SELECT count(*) FROM {table}") for table in ("artifacts", "artifact_content")
        ]


def before_third_transaction(monkeypatch, action):
    """Call `action` once, after two transactions of a large artifact have been committed."""
    batch_numbers, chunk_batches = itertools.count(), queries.chunk_batches

    def batches_with_action(chunks):
        for batch in chunk_batches(chunks):
            if next(batch_numbers) == 2:
                action()
            yield batch

    monkeypatch.setattr(queries, "chunk_batches", batches_with_action)


def interrupt():
    raise KeyboardInterrupt


def test_a_partly_stored_artifact_is_hidden_and_does_not_block_other_writes(
    stored, location, large, monkeypatch
):
    seen = []

    def write_and_list():
        stored.put("small")
        seen.extend([[artifact.size for artifact in stored.artifacts()], count_rows(location)])

    before_third_transaction(monkeypatch, write_and_list)

    assert stored.load(stored.put(large)).data == large
    assert seen == [[5], [2, 5]]


def test_a_sweep_deletes_the_draft_of_an_interrupted_write(
    stored, location, clock, large, monkeypatch
):
    before_third_transaction(monkeypatch, interrupt)
    with pytest.raises(KeyboardInterrupt):
        stored.put(large)

    assert (stored.artifacts(), count_rows(location)) == ([], [1, 4])
    clock.advance(hours=1)
    assert (stored.artifacts(), count_rows(location)) == ([], [0, 0])


def test_erasing_a_user_deletes_a_partly_stored_artifact(stored, location, large, monkeypatch):
    before_third_transaction(monkeypatch, lambda: stored.delete_user("ann"))

    with pytest.raises(HiveMemError, match="deleted while"):
        stored.put(large, user_id="ann")
    assert count_rows(location) == [0, 0]


def test_a_sweep_finishes_an_interrupted_deletion(stored, location, clock, large, monkeypatch):
    handle = stored.put(large)
    transaction_numbers, delete_chunks = itertools.count(), queries.delete_chunks

    def interrupt_third_transaction(tx, keys):
        if next(transaction_numbers) == 2:
            interrupt()
        delete_chunks(tx, keys)

    monkeypatch.setattr(queries, "delete_chunks", interrupt_third_transaction)
    with pytest.raises(KeyboardInterrupt):
        stored.delete(handle)

    assert (stored.artifacts(), count_rows(location)) == ([], [1, 6])
    clock.advance(minutes=2)
    assert (stored.artifacts(), count_rows(location)) == ([], [0, 0])
