"""Storing an artifact's parsed tables, and joining the tables of several artifacts."""

import pandas
import pytest

from langchain_hivemem import TaskMemory
from langchain_hivemem.database import Database
from langchain_hivemem.tables import schema
from langchain_hivemem.task_memory import parsed, queries
from langchain_hivemem.utils.concurrency import KeyedSemaphore
from tests.task_memory.samples import MARKER, UNKNOWN_HANDLE, call_memory_tool, handle_in
from tests.task_memory.test_formats import SALES

SUM = "SELECT sum(n) AS n FROM data"
TABLE = "id,n\n1,10\n2,20\n"
PARQUET = pandas.DataFrame({"n": [10, 20]}).to_parquet()


@pytest.fixture
def parses(monkeypatch):
    """List the parsed media types. A function appended to the list runs during the next parse."""
    media_types, parse = [], parsed.parse

    def record_parse(content, media_type, **options):
        result = parse(content, media_type, **options)
        if media_types and callable(media_types[-1]):
            media_types.pop()()
        media_types.append(media_type)
        return result

    monkeypatch.setattr(parsed, "parse", record_parse)
    return media_types


def chunk_forms(location):
    with Database(location).read() as tx:
        rows = tx.all("SELECT DISTINCT form FROM artifact_content")
    return sorted(form.rpartition("/")[2] for (form,) in rows)


def test_a_table_is_parsed_once_and_is_deleted_with_its_artifact(stored, location, parses):
    handle = stored.put(TABLE)

    with TaskMemory(location) as other:
        assert stored.sql(handle, SUM) == other.sql(handle, SUM) == [{"n": 30}]

    assert (parses, chunk_forms(location)) == (["text/csv"], ["0", "parsed", "text"])
    stored.delete(handle)
    assert chunk_forms(location) == []


def test_parquet_is_not_stored_twice(stored, location):
    handle = stored.put(PARQUET)

    assert stored.sql(handle, SUM) == stored.sql(handle, SUM) == [{"n": 30}]
    assert chunk_forms(location) == ["original", "parsed"]


def test_nothing_remains_of_an_artifact_that_is_deleted_while_it_is_parsed(
    stored, location, parses
):
    handle = stored.put(TABLE)
    parses.append(lambda: stored.delete(handle))

    stored.sql(handle, SUM)

    assert chunk_forms(location) == []


def test_only_one_of_two_concurrent_parses_is_stored(stored, location, parses, monkeypatch):
    monkeypatch.setattr(queries, "TRANSACTION_BYTES", 1)
    monkeypatch.setattr(parsed, "_parsing", KeyedSemaphore(2))  # This stands for two processes.
    handle = stored.put(SALES)
    parses.append(lambda: stored.load(handle).readable)

    assert stored.load(handle).readable == stored.load(handle).readable
    assert (len(parses), chunk_forms(location)) == (2, ["0", "1", "original", "parsed", "text"])


def test_newer_readers_replace_a_stored_table_and_keep_a_frames_types(
    stored, location, monkeypatch
):
    handle = stored.put(pandas.DataFrame({"n": ["10", "9"]}))
    monkeypatch.setattr(schema, "_READER_VERSION", -1)

    for _ in range(2):
        assert stored.sql(handle, "SELECT max(n) AS n FROM data") == [{"n": "9"}]
    assert chunk_forms(location) == ["0", "parsed", "text"]


def join_with(memory, other, configurable=None, select="sum(n)", **options):
    query = f"SELECT {select} AS n FROM data JOIN '{other}' USING (id)"
    return call_memory_tool(
        memory, "memory_sql", configurable, handle=memory.put(TABLE), query=query, **options
    )


def test_a_joined_handle_is_checked_for_its_user(memory):
    anns_handle = memory.put("id,name\n2,Ann\n", user_id="ann")

    refused = join_with(memory, anns_handle, {"user_id": "bob"})

    assert join_with(memory, anns_handle, {"user_id": "ann"}).text == "n\n20\n"
    assert refused.text == join_with(memory, UNKNOWN_HANDLE).text.replace(
        UNKNOWN_HANDLE, anns_handle
    )
    assert refused.status == "error"


def test_a_sealed_handle_seals_the_answer_and_the_errors_of_a_join(memory):
    sealed = memory.put(f"id,name\n2,{MARKER}\n", off_prompt=True)

    answer = join_with(memory, sealed, select="name")
    error = join_with(memory, sealed, select="name::INT")

    assert answer.text == f"Sealed as {handle_in(answer)}. Pass this handle to a tool."
    assert memory.load(handle_in(answer)).text == f"n\n{MARKER}\n"
    assert (error.status, MARKER in error.text) == ("error", False)
    assert MARKER in join_with(memory, sealed, select="name::INT", off_prompt=False).text


@pytest.mark.filterwarnings("ignore:.*code is text")
def test_a_stored_answer_keeps_its_values_for_the_next_query(memory):
    rows = "('+1 555', '12', 1.25), ('@ann', '7', NULL), ('Total', '19', 1.25)"
    query = f"FROM (VALUES {rows}) AS t(who, code, n)"
    handle = memory.put(TABLE)

    stored = call_memory_tool(memory, "memory_sql", handle=handle, query=query, as_handle=True)

    assert memory.sql(handle_in(stored), "FROM data") == memory.sql(handle, query)
    assert "'@ann" in memory.load(handle_in(stored)).text
