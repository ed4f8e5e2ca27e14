import pytest

from langchain_hivemem import HiveStore, Notes


@pytest.fixture
def ada():
    return Notes(HiveStore(":memory:", index=False), project="shop", user_id="ada")
