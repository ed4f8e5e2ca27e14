import pytest

from langchain_hivemem import TaskMemory


@pytest.fixture
def memory():
    """For tests of what does not depend on the database."""
    with TaskMemory(":memory:", embeddings=False) as memory:
        yield memory


@pytest.fixture
def stored(location, clock):
    """A memory on each database in turn."""
    with TaskMemory(location, embeddings=False, clock=clock) as memory:
        yield memory
