"""Processes that write to all the stored parts, and a check that no write was lost."""

import hashlib
import multiprocessing
import os
import time
from contextlib import closing
from itertools import count
from uuid import uuid4

from langchain_hivemem import HiveChatMessageHistory, HiveSaver, HiveStore, Notes, TaskMemory
from langchain_hivemem.database import Database
from langchain_hivemem.search.chroma import shards
from tests.checkpoints.graphs import chat_graph, say, shown
from tests.support.embeddings import ArbitraryEmbeddings

# Children are forks of a server that has done the imports, which take seconds.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    [__name__, "chromadb", "psycopg", "langchain.agents", "langchain_openai"]
)


class Parts:
    """Each write is made from its label, so the label is enough to check it."""

    def __init__(self, location, chroma=None):
        if multiprocessing.parent_process():  # Chroma is used however few notes there are.
            shards.LARGE_NAMESPACE.update(sqlite=1, postgres=1)
        self.location = location
        self.graph = chat_graph(HiveSaver(location))
        store = HiveStore(location, index={"embed": ArbitraryEmbeddings()}, chroma=chroma)
        self.notes = Notes(store, project="crashes", author="writer")
        self.memory = TaskMemory(location, embeddings=False)

    def close(self):
        for part in (self.graph.checkpointer, self.notes.store, self.memory):
            part.close()

    def writes(self, writer):
        """Write forever, and yield a receipt when each call has returned."""
        history = HiveChatMessageHistory(writer, self.location)
        for number in count():
            label = f"{writer}n{number}"
            say(self.graph, label, writer)
            yield "turn", writer, label
            yield "note", self.notes.remember(label).id, label
            self.notes.search(label, mode="semantic")  # This is when Chroma is written.
            yield "artifact", self.memory.put(artifact(label)), label
            history.add_user_message(label)
            yield "message", writer, label

    def lost(self, receipts):
        return [receipt for receipt in receipts if not self._holds(*receipt)]

    def check_whole(self):
        """Read every record, including those whose writes were interrupted."""
        with closing(Database(self.location)) as database, database.read() as tx:
            assert tx.dialect != "sqlite" or tx.value("PRAGMA integrity_check") == "ok"
        for thread in self.graph.checkpointer.threads():
            shown(self.graph, thread.thread_id)
        for stored in self.memory.artifacts():
            assert stored.data == artifact(stored.data.partition(b" ")[0].decode())

    def _holds(self, kind, key, label):
        if kind == "turn":
            return f"re {label}" in shown(self.graph, key)
        if kind == "artifact":
            return self.memory.load(key).data == artifact(label)
        if kind == "message":
            with HiveChatMessageHistory(key, self.location) as history:
                return label in [message.content for message in history.transcript()]
        searches = (self.notes.search(label, mode=mode) for mode in ("keyword", "semantic"))
        return all(key in [note.id for note in found] for found in searches)


def artifact(label):
    return f"{label} ".encode() + hashlib.shake_128(label.encode()).digest(300_000)


def write(location, pipe, *, receipts=None, gate=None):
    if gate:
        gate.wait()
    for sent, receipt in enumerate(Parts(location).writes(uuid4().hex), 1):
        pipe.send(receipt)
        if sent == receipts:
            return


def _run_in(variables, target, /, *arguments, **options):
    # A fork would keep the environment of whichever test started the server.
    os.environ.clear()
    os.environ.update(variables)
    target(*arguments, **options)


def start(target, location, **options):
    reader, writer = PROCESSES.Pipe(duplex=False)
    arguments = (dict(os.environ), target, location, writer)
    process = PROCESSES.Process(target=_run_in, args=arguments, kwargs=options)
    process.start()
    writer.close()
    return process, reader


def received(reader):
    receipts = []
    while True:
        try:
            receipts.append(reader.recv())
        except EOFError:
            return receipts


def kill_while_writing(location, chance):
    """Kill two writers, each at a random moment, and return their receipts."""
    writers, receipts = [start(write, location) for _ in range(2)], []
    for process, reader in writers:
        receipts += [reader.recv() for _ in range(chance.randrange(7))]
        time.sleep(chance.uniform(0, 0.08))
        assert process.is_alive(), "a writer failed by itself"
        process.kill()
        process.join()
        receipts += received(reader)
    return receipts


def start_together(location):
    """Let four processes open a location at once and write to each part. Return the receipts."""
    gate = PROCESSES.Barrier(4)
    writers = [start(write, location, receipts=4, gate=gate) for _ in range(4)]
    receipts = [receipt for _, reader in writers for receipt in received(reader)]
    for process, _ in writers:
        process.join()
        assert process.exitcode == 0, "a writer failed"
    return receipts
