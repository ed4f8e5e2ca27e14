import pytest

from langchain_hivemem import HiveSaver
from tests.checkpoints.graphs import CHANNELS


@pytest.fixture(params=CHANNELS)
def channel(request):
    return request.param


@pytest.fixture
def open_saver(words, clock):
    """Return a function that opens a saver with fake embeddings. The savers are closed later."""
    savers = []

    def open_at(location, embeddings=words, **options):
        savers.append(HiveSaver(location, clock=clock, **options))
        savers[-1]._storage.set_vectors(embeddings, None)
        return savers[-1]

    yield open_at
    for saver in savers:
        saver.close()
