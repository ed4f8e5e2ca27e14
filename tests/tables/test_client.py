"""The tables that a query can use, and the worker process that runs it."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import duckdb
import psutil
import pytest

from langchain_hivemem.tables import client
from langchain_hivemem.tables.client import TableSource, answer_query
from langchain_hivemem.tables.formats import PARQUET, detect_file_type
from langchain_hivemem.tables.schema import TableError
from langchain_hivemem.tables.workspace import MemoryFile, confine, connect
from tests.tables.files import xlsx
from tests.tables.reading import parse

SALES = "k,n\na,1\nb,2\n"
OTHER = "hive://TaskMemory/" + "a" * 32


def source(content, loaded=None):
    media_type = detect_file_type(content) if isinstance(content, bytes) else "text/plain"
    parsed = cache(lambda: parse(content, media_type)[0])

    def table(position):
        if loaded is not None:
            loaded.append(position)
        return parsed().tables[position]

    return TableSource(lambda: parsed().outline, table, lambda: content)


def rows(query, content, other=None):
    return answer_query(query, source(content), lambda handle: source(other)).rows


def test_a_query_joins_another_handle_and_each_doubt_names_its_table():
    opened = []

    def open_handle(handle):
        opened.append(handle)
        return source("k,price\na,10\nb,100\nTotal,110\n")

    query = f"SELECT sum(n * price) FROM data JOIN '{OTHER}' USING (k) WHERE k <> 'hive://x/y'"
    answer = answer_query(query, source(SALES), open_handle)

    assert (answer.rows, opened) == ([(210,)], [OTHER])
    assert answer.doubts[0].startswith(f"In \"{OTHER}\": Line 4 ('Total')")


def test_a_cte_named_data_can_combine_data_with_another_handle():
    query = f'WITH data AS (FROM data UNION ALL BY NAME FROM "{OTHER}") SELECT sum(n) FROM data'

    assert rows(query, SALES, other='{"items": [{"n": 4}]}') == [(7,)]


def test_only_the_sheets_that_a_query_names_are_loaded():
    book = xlsx({name: [["n"], [n]] for n, name in enumerate(["Sales", "Cost centres", "Rest"])})
    loaded = []

    answer = answer_query('FROM "cost centres", data_3', source(book, loaded), None)

    assert (answer.rows, sorted(loaded)) == ([(1, 2)], [1, 2])
    assert rows("SHOW TABLES", book) == [("Cost centres",), ("Rest",), ("data",)]


def test_text_that_is_not_a_table_can_be_queried_as_lines():
    log = '"started, at last\r\n\r\n' + "12:01 ERROR disk, full\n" * 60_000 + "end"
    query = (
        "WITH RECURSIVE one(n) AS (SELECT 1 UNION SELECT n FROM one)"
        " SELECT count(*) FILTER (text ~ '.*ERROR.*full'), min(number) FILTER (text = ''),"
        " max(number) FILTER (text = 'end') FROM lines, one"
    )

    assert rows(query, log) == [(60_000, 2, 60_003)]
    with pytest.raises(TableError, match="the table lines"):
        rows("FROM data", log)


@pytest.mark.parametrize(
    ("text", "total"),
    [
        ('town,n\nA,"1,200,000"\nB,50\nC,(D)\n', 1_200_050),
        ('k,n\nA,(D)\nB,"1,200,000"\nC,(S)\nD,x\n', 1_200_000),
        ("Ort;n\nA;1.200,50 €\nB;(50)\nC;k. A.\n", 1150.5),
        ('[{"n": "$1,200.50"}, {"n": "2"}]', 1202.5),
    ],
)
def test_the_advice_for_a_text_column_gives_the_correct_sum(text, total):
    [note] = parse(text)[0].outline.tables[0].doubts()
    advised = note[note.index("to_number(") :].partition(")")[0] + ")"

    assert rows(f"SELECT sum({advised}) FROM data", text) == [(total,)]


def test_to_number_returns_null_for_a_cell_that_it_would_misread():
    query = "SELECT to_number(text) FROM lines"

    assert rows(query, "2,5\n1,23\n12 kg\n1,00,000\n") == [(None,), (None,), (None,), (100_000,)]
    assert rows(query, "1+2\n$1 $200\n3.-\n(3)\n") == [(None,), (None,), (3,), (-3,)]


def test_a_number_too_long_for_parquet_keeps_every_digit():
    assert rows("SELECT n + 1 FROM data", f"n\n{10**30}\n") == [(10**30 + 1,)]


def test_a_confined_connection_cannot_open_another_connections_file():
    allowed, other = MemoryFile(b"mine"), MemoryFile(b"theirs")
    with connect() as connection, connect() as other_connection:
        confine(connection, [allowed], 100)
        confine(other_connection, [other], 100)
        query = "SELECT content FROM read_text({})"
        assert connection.execute(query.format(allowed.path_sql)).fetchall() == [("mine",)]
        with pytest.raises(duckdb.PermissionException):
            connection.execute(query.format(other.path_sql))


def test_an_idle_worker_keeps_no_table_and_no_content():
    client.stop_idle_workers()
    assert rows(f"SELECT sum(n) FROM '{OTHER}'", "", other=SALES) == [(3,)]
    assert rows("SHOW TABLES", SALES) == [("data",)]
    children = psutil.Process().children()
    [worker] = [child for child in children if "tables.worker" in str(child.cmdline())]
    before = worker.memory_info().rss

    with pytest.raises(TableError, match="damaged"):
        client.parse(bytes(150_000_000), PARQUET)

    assert worker.memory_info().rss - before < 100_000_000


@pytest.mark.skipif(sys.platform != "linux", reason="It uses prlimit")
def test_a_worker_writes_nothing_to_any_file():
    client.stop_idle_workers()
    client.parse(SALES, "text/csv")
    children = psutil.Process().children()
    [worker] = [child for child in children if "tables.worker" in str(child.cmdline())]
    worker.rlimit(psutil.RLIMIT_FSIZE, (0, 0))
    book = xlsx({"Sales": [["k", "n"], ["a", 1], ["b", 2]]})

    for content, media_type in [
        (SALES, "text/csv"),
        ('{"items": [{"n": 1}, {"n": 2}]}', "application/json"),
        (book, detect_file_type(book)),
    ]:
        assert client.parse(content, media_type).outline.tables[0].row_count == 2
    assert rows("SELECT sum(n), max(number) FROM data, lines", SALES) == [(9, 3)]

    assert worker.is_running()
    client.stop_idle_workers()


def test_parsing_is_stopped_at_its_limit_and_the_next_request_succeeds(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(client, "PARSE_LIMITS", client.JobLimits(60, 20, "stopped {}"))
        with pytest.raises(TableError, match="20 MB of memory"):
            client.parse(SALES + "c,3\n" * 500_000, "text/csv")

    assert rows("SELECT sum(n) FROM data", SALES) == [(3,)]


def test_queries_in_several_threads_get_their_own_answers():
    def count(n):
        return rows("SELECT count(*) FROM lines", "x\n" * n)[0][0]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(count, range(9))) == list(range(9))
