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

# It forks a writer for each round, because a new interpreter takes seconds to start.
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


def test_after_kill_9_an_artifact_is_whole_or_absent(stored, location):
    acknowledged = output_of(start_python(WRITER, location)).split()

    artifacts = stored.artifacts()

    assert len(acknowledged) >= 6
    assert set(acknowledged) <= {artifact.handle for artifact in artifacts}
    for artifact in artifacts:
        assert hashlib.sha256(artifact.text[64:].encode()).hexdigest() == artifact.text[:64]
    with Database(location).read() as tx:
        assert tx.value("SELECT count(DISTINCT namespace) FROM artifact_chunks") == len(artifacts)


def test_threads_can_write_read_and_delete_at_once(stored):
    def work(number):
        handle = stored.put(f"{number} {LONG}")
        text = stored.load(handle).text
        stored.delete(handle)
        return text

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(18))) == [f"{number} {LONG}" for number in range(18)]


def test_a_damaged_chunk_is_an_error_and_never_wrong_text(stored, location):
    handle = stored.put("a few words")
    with Database(location).write() as tx:
        data = tx.value("SELECT data FROM artifact_chunks")
        tx.run("UPDATE artifact_chunks SET data = ?", data.replace(b"few", b"new"))

    with pytest.raises(HiveMemError, match="damaged"):
        stored.load(handle)


@pytest.mark.parametrize(
    "written", ['"{}"', "'{}'", "`{}`", "<{}>", " {}.\n", "“{}”", "{bare}", "TaskMemory/{bare}"]
)
def test_a_handle_opens_as_models_write_it(memory, written):
    handle = memory.put("found")
    given = written.format(handle, bare=handle[-32:])

    assert call_memory_tool(memory, "memory_read", handle=given).content.startswith("found")


@pytest.mark.parametrize(
    "wrong",
    ["hive://TaskMemory/" + "a" * 32, "hive://x", "", "x" * 10**6],
    ids=["unknown", "cut", "empty", "huge"],
)
def test_a_wrong_handle_gets_a_short_error_that_says_what_to_do(memory, wrong):
    message = call_memory_tool(memory, "memory_read", handle=wrong)

    assert message.status == "error"
    assert "exactly" in message.content
    assert len(message.content) < 250


@pytest.fixture
def large(monkeypatch):
    """Content that takes five transactions."""
    monkeypatch.setattr(queries, "TRANSACTION_BYTES", 150_000)
    return random.Random(0).randbytes(600_000)


def rows(location):
    with Database(location).read() as tx:
        return [tx.value(f"SELECT count(*) FROM {t}") for t in ("artifacts", "artifact_chunks")]


def before_batch(monkeypatch, module, number, action):
    """Run `action` when a module has taken `number` batches and asks for the next."""
    taken, in_batches = itertools.count(), queries.in_batches

    def watched(*arguments):
        for batch in in_batches(*arguments):
            if next(taken) == number:
                action()
            yield batch

    monkeypatch.setattr(module, "in_batches", watched)


def die():
    raise KeyboardInterrupt


def test_others_write_while_a_large_artifact_is_stored_and_see_none_of_it(
    stored, location, large, monkeypatch
):
    seen = []

    def look():
        stored.put("small")
        seen.extend([[artifact.size for artifact in stored.artifacts()], rows(location)])

    before_batch(monkeypatch, chunks, 2, look)

    assert stored.load(stored.put(large)).data == large
    assert seen == [[5], [2, 5]]


def test_a_sweep_removes_what_a_dead_writer_left(stored, location, clock, large, monkeypatch):
    before_batch(monkeypatch, chunks, 2, die)
    with pytest.raises(KeyboardInterrupt):
        stored.put(large)

    assert (stored.artifacts(), rows(location)) == ([], [1, 4])
    clock.advance(hours=1)
    assert (stored.artifacts(), rows(location)) == ([], [0, 0])


def test_an_erasure_takes_an_artifact_that_is_half_stored(stored, location, large, monkeypatch):
    before_batch(monkeypatch, chunks, 2, lambda: stored.delete_user("ann"))

    with pytest.raises(HiveMemError, match="deleted while"):
        stored.put(large, user_id="ann")
    assert rows(location) == [0, 0]


def test_a_deletion_that_is_cut_short_is_finished_by_a_sweep(
    stored, location, clock, large, monkeypatch
):
    handle = stored.put(large)
    before_batch(monkeypatch, deletion, 2, die)
    with pytest.raises(KeyboardInterrupt):
        stored.delete(handle)

    assert (stored.artifacts(), rows(location)) == ([], [1, 6])
    clock.advance(minutes=2)
    assert (stored.artifacts(), rows(location)) == ([], [0, 0])
