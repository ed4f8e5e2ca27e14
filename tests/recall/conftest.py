import pytest

from langchain_hivemem import HiveSaver


@pytest.fixture
def open_saver(words, clock):
    """Opens savers that a stand-in for a paid service embeds, and closes them after the test."""
    savers = []

    def open_at(location, embed=words, chroma=None, **options):
        savers.append(HiveSaver(location, clock=clock, **options))
        savers[-1]._storage.set_vectors(embed, chroma)
        return savers[-1]

    yield open_at
    for saver in savers:
        saver.close()
