"""Records that users put in a graph's state are stored under their module's name."""

import pickle
import subprocess
import sys
from importlib import import_module

import pytest
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

RECORDS = [
    ("checkpoints.listing", "ThreadSummary"),
    ("checkpoints.search.results", "FoundMessage"),
    ("conventions.display", "Listing"),
    ("notes.note", "Note"),
    ("notes.stats", "NoteHistory"),
    ("notes.stats", "Stats"),
    ("task_memory.artifact", "Artifact"),
    ("task_memory.passages", "Passage"),
]


@pytest.mark.parametrize(("module", "name"), RECORDS)
def test_a_record_keeps_the_name_that_checkpoints_and_allowlists_know(module, name):
    module = f"langchain_hivemem.{module}"
    record = getattr(import_module(module), name)
    assert record.__module__ == module
    assert pickle.loads(pickle.dumps(record)) is record


@pytest.mark.parametrize("record", RECORDS[:3])
def test_a_stored_name_loads_in_a_process_that_has_not_imported_the_package(record):
    stored = "clangchain_hivemem.{}\n{}\n.".format(*record).encode()
    code = f"import pickle; print(pickle.loads({stored!r}).__name__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == record[1]


def test_an_allowlist_accepts_a_record_by_its_stored_name():
    name = ("langchain_hivemem.task_memory.passages", "Passage")
    passage = import_module(name[0]).Passage(offset=3, text="refunds", score=0.5)
    serde = JsonPlusSerializer(allowed_msgpack_modules=[name])
    assert serde.loads_typed(serde.dumps_typed(passage)) == passage


def test_a_listing_that_format_1_pickled_loads():
    assert pickle.loads(b"clangchain_hivemem.display\nListing\n)R(K\x01K\x02e.") == [1, 2]
