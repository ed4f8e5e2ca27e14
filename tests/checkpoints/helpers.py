"""Test data, and ways to inspect what a saver has stored."""

import random

from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from langchain_hivemem.database import Database


def noise(size, seed=0):
    """Return random text, which compresses poorly."""
    return "".join(map(chr, random.Random(seed).choices(range(33, 127), k=size)))


def turns(questions):
    """Return each question, followed by the answer that `chat_graph` gives to it."""
    return [text for question in questions for text in (question, f"re {question}")]


def encrypted(key=b"k" * 16):
    return EncryptedSerializer.from_pycryptodome_aes(key=key)


def thread_ids(saver, **filters):
    return [thread.thread_id for thread in saver.threads(**filters)]


def stored_bytes(location):
    """Return the total size of the rows that hold threads' content."""
    tables = ("checkpoints", "checkpoint_writes", "checkpoint_blocks", "checkpoint_transcripts")
    with Database(location).read() as tx:
        return sum(tx.value(f"SELECT sum(length(body)) FROM {table}") or 0 for table in tables)
