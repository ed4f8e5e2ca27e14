import pytest

from langchain_hivemem import HiveStore, Notes
from langchain_hivemem.search import semantic
from tests.support.embeddings import WordEmbeddings


@pytest.fixture
def store(location, clock):
    """A store with no embeddings, for tests in which meaning plays no part."""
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
    """Opens notes that a stand-in for a paid service embeds, and closes them after the test."""
    stores = []

    def open_at(location, embed=words, chroma=None, **options):
        stores.append(HiveStore(location, index={"embed": embed}, chroma=chroma))
        return Notes(stores[-1], project="shop", author="Ada", **options)

    yield open_at
    for store in stores:
        store.close()


@pytest.fixture
def only_chroma(monkeypatch, caplog):
    """Fails a test in which a search warns, or scores vectors without Chroma."""
    monkeypatch.delattr(semantic._Search, "without_index")
    yield
    assert caplog.get_records("call") == []


def nearest(notes, query):
    return notes.search(query, mode="semantic")[0].text


def texts(found):
    return [note.text for note in found]


def keys(found):
    return [item.key for item in found]
