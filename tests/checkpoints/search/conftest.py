import pytest

from langchain_hivemem import HiveSaver
from langchain_hivemem.checkpoints.search.methods import conversations_of


@pytest.fixture
def open_saver(words, clock):
    """Opens savers that a stand-in for a paid service embeds, and closes them after the test."""
    savers = []

    def open_at(location, embed=words, chroma=None, **options):
        savers.append(HiveSaver(location, clock=clock, **options))
        conversations_of(savers[-1]).use(embed, chroma)
        return savers[-1]

    yield open_at
    for saver in savers:
        saver.close()
