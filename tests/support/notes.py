"""Fixtures and helpers for tests of notes and the store."""

import pytest

from langchain_hivemem import HiveStore, Notes
from langchain_hivemem.core import worker
from langchain_hivemem.search import semantic
from langchain_hivemem.search.chroma import shards
from tests.support.embeddings import WordEmbeddings


@pytest.fixture
def store(location, clock):
    """A store with no embeddings, for tests that need no semantic search."""
    with HiveStore(location, index=False, clock=clock) as opened:
        yield opened


@pytest.fixture
def notes(store):
    return Notes(store, project="shop", author="Ada")


@pytest.fixture
def words():
    return WordEmbeddings()


@pytest.fixture
def open_notes(words):
    """Return a function that opens notes with fake embeddings. They are closed after the test."""
    stores = []

    def open_at(location, embed=words, chroma=None, **options):
        stores.append(HiveStore(location, index={"embed": embed}, chroma=chroma))
        return Notes(stores[-1], project="shop", author="Ada", **options)

    yield open_at
    for store in stores:
        store.close()


@pytest.fixture
def small_shards(monkeypatch):
    """Give every namespace a Chroma collection, however small it is."""
    monkeypatch.setattr(shards, "LARGE_NAMESPACE", {"sqlite": 1, "postgres": 1})


@pytest.fixture
def only_chroma(small_shards, monkeypatch, caplog):
    """Fail a test in which a search warns, or scores vectors without Chroma."""
    monkeypatch.delattr(semantic._VectorSearch, "without_index")
    yield
    assert caplog.get_records("call") == []


def wait_for_background_jobs():
    """Wait for the indexing that this process has started, and return how many jobs there were."""
    jobs = [job for job in list(worker._process.jobs.values()) if job.timer is None]
    for job in jobs:
        assert job.wait(60)
    return len(jobs)


def nearest(notes, query):
    return notes.search(query, mode="semantic")[0].text


def texts(notes):
    return [note.text for note in notes]


def keys(items):
    return [item.key for item in items]
