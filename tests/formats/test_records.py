"""Records that users put in a graph's state are stored under their module's name."""

import pickle
from importlib import import_module

import pytest


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("checkpoints.listing", "ThreadSummary"),
        ("notes.note", "Note"),
        ("notes.stats", "Stats"),
        ("task_memory.artifact", "Artifact"),
        ("task_memory.passages", "Passage"),
    ],
)
def test_a_record_keeps_the_name_that_checkpoints_and_allowlists_know(module, name):
    module = f"langchain_hivemem.{module}"
    assert getattr(import_module(module), name).__module__ == module


def test_a_listing_that_format_1_pickled_loads():
    assert pickle.loads(b"clangchain_hivemem.display\nListing\n)R(K\x01K\x02e.") == [1, 2]
