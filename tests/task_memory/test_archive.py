import hashlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from langchain_hivemem import HiveMemError
from langchain_hivemem.database import Database
from tests.support.processes import output_of, start_python
from tests.task_memory.samples import LONG, use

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

    assert use(memory, "memory_read", handle=given).content.startswith("found")


@pytest.mark.parametrize(
    "wrong",
    ["hive://TaskMemory/" + "a" * 32, "hive://x", "", "x" * 10**6],
    ids=["unknown", "cut", "empty", "huge"],
)
def test_a_wrong_handle_gets_a_short_error_that_says_what_to_do(memory, wrong):
    message = use(memory, "memory_read", handle=wrong)

    assert message.status == "error"
    assert "exactly" in message.content
    assert len(message.content) < 250
