"""SQL on artifacts, through `TaskMemory.sql` and the `memory_sql` tool."""

import json
import subprocess
import sys
from datetime import UTC, date, datetime

import pytest

from langchain_hivemem import HiveMemError
from langchain_hivemem.tables import client
from tests.support.processes import run_python
from tests.task_memory.samples import MARKER, call_memory_tool, handle_in

SMALL = "n\n1\n2\n"


def test_a_german_spreadsheet_gives_an_exact_sum(stored):
    text = "Umsätze;;\n\nOrt;Betrag;Tag\n" + "Köln;0,10;31.01.2024\n" * 6000
    handle = stored.put(text.encode("cp1252"))

    rows = stored.sql(handle, "SELECT Ort, Tag, sum(Betrag) AS total FROM data GROUP BY ALL")

    assert rows == [{"Ort": "Köln", "Tag": date(2024, 1, 31), "total": 600}]


def test_nested_json_becomes_structs_and_lists_and_keys_cannot_inject_sql(memory):
    sql_key = 'a"; DROP TABLE data; --'
    records = [
        {
            sql_key: 1,
            "user": {sql_key: "Ann", "tags": ["x"]},
            "at": "2024-01-01T02:00:00+02:00",
            "any": 1,
        },
        {sql_key: 2, "user": None, "any": {"b": [1.10, "\ud83d"]}},
    ]

    first, second = memory.sql(memory.put(records), "SELECT * FROM data;")

    assert first == records[0] | {"at": datetime(2024, 1, 1, tzinfo=UTC), "any": "1"}
    assert json.loads(second["any"]) == {"b": [1.1, "?"]}


def test_one_line_of_json_can_be_sliced_searched_and_queried(memory):
    items = [
        {"id": n, "name": f"item {n}", "note": "in stock. " * 5 + "Ships today."}
        for n in range(12_000)
    ]
    items[7777]["note"] = "recalled for a faulty valve"
    handle = memory.put({"items": items})
    assert memory.load(handle).size > 1_000_000

    [passage, *_] = memory.search(handle, "faulty valves")
    read = call_memory_tool(memory, "memory_read", handle=handle, offset=passage.offset, limit=1000)
    answer = call_memory_tool(
        memory, "memory_sql", handle=handle, query="SELECT id FROM data WHERE note ^@ 'rec'"
    )

    assert '"id": 7777' in passage.text
    assert "faulty valve" in read.content
    assert answer.content == "id\n7777\n"


@pytest.mark.parametrize(
    "statement",
    [
        "SELECT * FROM read_text('{folder}/private.csv')",
        "SELECT * FROM '{folder}/private.csv'",
        "ATTACH '{folder}/new.db'",
        "COPY data TO '{folder}/new.csv'",
        "SELECT 1; SET enable_external_access = true",
        "WITH gone AS (DELETE FROM data RETURNING n) SELECT * FROM gone",
    ],
)
def test_a_query_cannot_access_files_or_change_data(memory, tmp_path, statement):
    folder = tmp_path / "files"
    folder.mkdir()
    (folder / "private.csv").write_text(f"a\n{MARKER}\n")

    message = call_memory_tool(
        memory, "memory_sql", handle=memory.put(SMALL), query=statement.format(folder=folder)
    )

    assert message.status == "error"
    assert MARKER not in message.content
    assert [path.name for path in folder.iterdir()] == ["private.csv"]


@pytest.mark.parametrize(
    ("limits", "statement", "cause"),
    [
        (
            {"query_seconds": 0.2},
            "SELECT sum(a.range * b.range % 7) FROM range(100000000) a, range(100000000) b",
            "0.2 seconds",
        ),
        ({"megabytes": 200}, "SELECT len(repeat('x', 900000000 + n)) FROM data", "200 MB"),
        ({"rows": 10}, "SELECT * FROM range(1000000000000)", "more than 10 rows"),
        ({"result_megabytes": 1}, "SELECT repeat('x', 2000000)", "over 1 MB"),
    ],
    ids=["time", "memory", "rows", "bytes"],
)
def test_a_query_past_a_limit_is_stopped_with_a_short_error(
    memory, monkeypatch, limits, statement, cause
):
    monkeypatch.setattr(client, "QUERY_LIMITS", client.QueryLimits(**limits))

    message = call_memory_tool(memory, "memory_sql", handle=memory.put(SMALL), query=statement)

    assert message.status == "error"
    assert cause in message.content
    assert len(message.content) < 200


def test_a_query_in_a_code_fence_runs(memory):
    assert memory.sql(memory.put(SMALL), "```sql\nSELECT sum(n) AS n FROM data\n```") == [{"n": 3}]


def test_a_query_error_explains_why_the_column_is_text(memory):
    with pytest.raises(HiveMemError, match="n is text, because 'about 3'"):
        memory.sql(memory.put(SMALL + "about 3\n"), "SELECT sum(n) FROM data")


def test_a_long_result_is_stored_as_a_table_with_formulas_escaped(memory):
    statement = "SELECT range AS n, '=1+1' AS cell FROM range(5000)"

    message = call_memory_tool(memory, "memory_sql", handle=memory.put(SMALL), query=statement)

    assert "5,000 rows" in message.content
    assert memory.load(handle_in(message)).text.startswith("n,cell\n0,'=1+1\n")


@pytest.mark.parametrize(
    ("table", "statement"),
    [
        (f"name\n{MARKER}\n", "SELECT name::INT FROM data"),
        (f"{MARKER}\n1\n", "SELECT zq7 FROM data"),
        (f"{MARKER}\n\na,b\nx,y\n", "SELECT * FROM data"),
    ],
    ids=["a value in an error", "a column in an error", "a title in a note"],
)
def test_a_sealed_table_is_hidden_unless_the_tool_has_off_prompt_false(memory, table, statement):
    arguments = {"handle": memory.put(table, off_prompt=True), "query": statement}

    assert MARKER not in call_memory_tool(memory, "memory_sql", **arguments).content
    assert MARKER in call_memory_tool(memory, "memory_sql", off_prompt=False, **arguments).content


def test_the_worker_neither_reruns_the_script_nor_imports_from_the_working_folder(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "duckdb.py").write_text("raise SystemExit('the wrong duckdb')")
    (tmp_path / "script.py").write_text(
        "from langchain_hivemem.tables.client import TableSource, answer_query\n"
        f"source = TableSource(None, None, lambda: {SMALL!r})\n"
        "print(answer_query('SELECT count(*) FROM lines', source, None).rows)\n"
    )

    printed = subprocess.check_output([sys.executable, "../script.py"], cwd=tmp_path / "work")

    assert printed.strip() == b"[(3,)]"


def test_the_worker_does_not_import_langchain():
    modules = run_python(
        "import sys; from langchain_hivemem.tables import readers, worker; print(*sys.modules)"
    ).split()
    assert not {"langchain_core", "langgraph", "pydantic", "numpy"} & set(modules)


def test_the_application_process_does_not_import_duckdb():
    modules = run_python(
        "import sys; from langchain_hivemem import TaskMemory;"
        "memory = TaskMemory(':memory:', embeddings=False);"
        f"memory.sql(memory.put({SMALL!r}), 'FROM data'); print(*sys.modules)"
    ).split()
    assert "langchain_hivemem.tables.client" in modules
    assert "duckdb" not in modules


def test_a_doubt_is_reported_with_the_answer_and_a_title_is_not(memory, recwarn):
    query, table = "SELECT sum(n) AS total FROM data", "k,n\na,1\nb,2\n"

    titled = call_memory_tool(
        memory, "memory_sql", handle=memory.put("Sales\n" + table), query=query
    )
    assert titled.content == "total\n3\n"

    assert memory.sql(memory.put(table + "Total,3\n"), query) == [{"total": 3}]
    assert "'Total'" in str(recwarn.pop(UserWarning).message)
