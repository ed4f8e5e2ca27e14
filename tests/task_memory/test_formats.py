"""How task memory previews, reads and queries workbooks, documents, frames and logs."""

import gzip
import io
import json
import re
from datetime import date
from decimal import Decimal

import pandas
import polars
import pyarrow
import pytest
from fpdf import FPDF

from langchain_hivemem import HiveMemError, TaskMemory
from langchain_hivemem.messages.tokens import count_tokens
from tests.support.models import ScriptedModel
from tests.tables.files import docx, email, pptx, xlsx, zipped
from tests.task_memory.samples import (
    LONG,
    MARKER,
    call_memory_tool,
    call_tool,
    handle_in,
    png,
    returning,
)

PAGE = (
    "<html><head><title>Port  news</title><style>p { color: teal }</style></head><body>"
    "<script>track()</script><h1>Arrivals</h1>"
    "<table><tr><th>Ship<th>Tons<tr><td>Ida<td>1,200.50<tr><td>Vera<td>300</table>"
    f"<p>{LONG[:20_000]}</p><p>The lighthouse is closed.</p></body></html>"
)


def workbook(**sheets):
    return xlsx(sheets)


def pdf(*pages):
    document = FPDF()
    document.set_font("helvetica", size=6)
    for text in pages:
        document.add_page()
        document.multi_cell(0, 2, text)
    return bytes(document.output())


SALES = workbook(
    Sales=[["day", "group", "amount"], [date(2026, 1, 31), "a", 2.5], [date(2026, 2, 1), "b", 4]],
    **{"Cost centres": [["group", "owner"], ["a", "Ann"], ["b", "Bob"]]},
)
REPORT = pdf(LONG[:5000], LONG[:5000], f"{LONG[:2000]}The vault code is 7741.\n{LONG[:2000]}")


def model_text(memory, value, **options):
    """Return what the model sees when a wrapped tool returns `value`."""
    return call_tool(memory.wrap(returning(value), **options)).content


def test_a_workbook_names_its_sheets_and_keeps_its_bytes(stored):
    message = model_text(stored, SALES)
    handle = handle_in(message)
    query = 'SELECT owner, day FROM data JOIN "Cost centres" USING ("group") WHERE amount > 3'

    assert 'data (sheet Sales), 2 rows: day DATE, "group" VARCHAR' in message
    assert 'Table "Cost centres", 2 rows' in message
    assert stored.sql(handle, query) == [{"owner": "Bob", "day": date(2026, 2, 1)}]
    assert stored.load(handle).data == SALES
    assert "b,Bob" in stored.load(handle).readable


def test_a_workbook_of_many_wide_sheets_has_a_short_preview(memory):
    rows = [[f"Größe {n}" for n in range(30)], list(range(30))]
    message = model_text(memory, workbook(**{f"Region number {n}": rows for n in range(20)}))

    assert count_tokens(message) <= 250
    assert "SHOW TABLES lists all 20" in message


def test_a_pdf_is_read_and_searched_with_page_numbers(stored):
    message = model_text(stored, REPORT)
    handle = handle_in(message)
    best = stored.search(handle, "vault code")[0]

    assert re.search(r"\(PDF, .* kB, 3 pages\)\.\nIt starts:\n\[Page 1\]\s+Line 0 tells", message)
    assert best.page == 3
    assert stored.load(handle).readable[best.offset :].startswith(best.text)
    assert (
        ", page 3]"
        in call_memory_tool(stored, "memory_search", handle=handle, query="vault").content
    )
    assert ", pages 1 to 2; next" in call_memory_tool(stored, "memory_read", handle=handle).content
    with pytest.raises(HiveMemError, match=r"\.readable"):
        _ = stored.load(handle).text


def test_each_part_of_a_pdf_that_the_llm_reads_names_its_page():
    llm = ScriptedModel(script=lambda prompt: "[]")
    memory = TaskMemory(":memory:", llm=llm, embeddings=False)
    handle = memory.put(REPORT)

    call_memory_tool(memory, "memory_extract", handle=handle, format="csv", fields=["code"])
    starts = sorted(prompt[-1].text[:8] for prompt in llm.prompts)
    call_memory_tool(memory, "memory_query", handle=handle, question="What is the vault code?")
    call_memory_tool(memory, "memory_summarize", handle=handle)

    assert starts == ["[Page 1]", "[Page 2]", "[Page 3]"]
    assert re.search(r"<passage>\n\[Page 3\][^<]*7741", llm.prompts[-2][-1].text)
    assert all("Give the page" in prompt[0].text for prompt in llm.prompts[-2:])


@pytest.mark.parametrize(
    ("data", "cause"),
    [(REPORT[:600], "damaged"), (SALES[:2500], "damaged"), (pdf(""), "scan")],
    ids=["pdf", "workbook", "scan"],
)
def test_an_unreadable_file_is_stored_and_its_preview_gives_the_cause(memory, data, cause):
    message = model_text(memory, data)

    assert cause in message
    assert cause in call_memory_tool(memory, "memory_read", handle=handle_in(message)).content
    assert memory.load(handle_in(message)).data == data


def test_a_page_is_read_as_markdown_and_its_tables_are_queried(memory):
    message = model_text(memory, PAGE)
    handle = handle_in(message)
    artifact, best = memory.load(handle), memory.search(handle, "lighthouse")[0]

    assert "Title: Port news" in message
    assert "# Arrivals" in message
    assert not re.search("teal|track", message + artifact.readable)
    assert artifact.text == PAGE
    assert artifact.readable[best.offset :].startswith(best.text)
    assert memory.sql(handle, "SELECT sum(Tons) AS n FROM data") == [{"n": Decimal("1500.5")}]


ROWS = [["k", "n"], ["a", 1], ["b", 2]]
TABLE = b"k,n\na,1\nb,2\n"


@pytest.mark.parametrize(
    ("make", "label"),
    [
        (lambda: docx("Offer", ROWS), "Word document"),
        (lambda: pptx("Offer", ROWS), "PowerPoint presentation"),
        (lambda: email("Offer", {"t.csv": TABLE}), "email"),
        (lambda: b'<?xml version="1.0"?><a><r k="a" n="1"/><r k="b" n="2"/></a>', "XML"),
        (lambda: gzip.compress(TABLE), "gzip file"),
        (lambda: zipped({"t.csv": TABLE}), "zip archive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_office_format_is_previewed_and_queried_and_is_stored_even_if_damaged(
    memory, make, label
):
    data = make()
    message, damaged = model_text(memory, data), model_text(memory, data[:-25])

    assert f"({label}, " in message
    assert "2 rows: k VARCHAR, n BIGINT" in message
    assert memory.sql(handle_in(message), "SELECT sum(n) AS n FROM data") == [{"n": 3}]
    assert re.search("It cannot be (read|queried)|cut off", damaged)
    assert memory.load(handle_in(damaged)).data == data[:-25]


def test_an_email_given_as_text_is_read_decoded(memory):
    artifact = memory.load(memory.put(email("Viele Grüße").decode()))

    assert "base64" in artifact.text
    assert artifact.readable.endswith("Subject: Größen\n\nViele Grüße\n")


def test_xml_is_read_in_the_encoding_that_it_declares(memory, recwarn):
    xml = '<?xml version="1.0" encoding="Shift_JIS"?><a><r k="緑茶"/><r k="紅茶"/></a>'

    assert memory.sql(memory.put(xml.encode("shift_jis")), "FROM data")[0] == {"k": "緑茶"}
    assert not recwarn.list


def test_the_model_is_told_of_a_sheets_other_tables_and_of_its_units(memory):
    def show_as_percent(book):
        for cell in ("B3", "B4"):
            book["S"][cell].number_format = "0.0%"

    rows = [[2023], ["k", "n"], ["a", 0.075], ["b", 0.5], [], [2024], *ROWS]
    message = model_text(memory, xlsx({"S": rows}, show_as_percent))
    query = "SELECT max(n) AS n FROM data"

    assert "Table data (sheet S, '2023'), 2 rows" in message
    assert "Table data_2 (sheet S, '2024'), 2 rows" in message
    assert call_memory_tool(memory, "memory_sql", handle=handle_in(message), query=query).text == (
        "n\n0.5\n[data ('2023') is one of 2 tables. Line 6 starts data_2 ('2024'). "
        "n is shown as a percentage, so 0.075 is 7.5%.]"
    )


def test_a_file_in_an_archive_is_queried_by_its_name_and_cannot_hide_data(memory):
    handle = memory.put(zipped({"a.csv": "n\n1\n", "data.csv": "n\n2\n", "in/b.csv": "n\n3\n"}))
    query = 'FROM data UNION ALL FROM "data.csv" UNION ALL FROM b UNION ALL FROM "in/b.csv"'

    assert [row["n"] for row in memory.sql(handle, query)] == [1, 2, 3, 3]
    assert [row["name"] for row in memory.sql(handle, "SHOW TABLES")] == ["b", "data", "data_2"]


def test_show_tables_has_every_note_on_what_is_left_out(memory):
    files = {f"a file with a long name, number {n}.csv": TABLE + b"c,3,4\n" for n in range(5)}
    handle = memory.put(zipped({"t.csv": TABLE} | files))

    answer = call_memory_tool(memory, "memory_sql", handle=handle, query="SHOW TABLES").text

    assert answer.count("It cannot be queried") == 5


def test_the_errors_of_a_sealed_archive_do_not_name_its_files(memory):
    handle = memory.put(zipped({f"{MARKER}.txt": b"Some words."}), off_prompt=True)

    answer = call_memory_tool(memory, "memory_sql", handle=handle, query="FROM data").text

    assert "holds no table" in answer
    assert MARKER not in answer


def test_to_number_returns_a_number_unchanged(memory):
    handle = memory.put("n,x\n1,1.5\n2,0.000000000001\n")
    query = "SELECT sum(to_number(n)) AS n, list(to_number(x, ',')) AS x FROM data"

    assert memory.sql(handle, query) == [{"n": 3, "x": [1.5, 1e-12]}]


def test_a_log_can_be_queried_by_line(memory):
    message = model_text(memory, LONG)
    query = "SELECT count(*) AS n, max(number) AS last FROM lines WHERE text LIKE '%9 tells%'"

    assert "2,000 lines" in message
    assert call_memory_tool(memory, "memory_sql", handle=handle_in(message), query=query).text == (
        "n,last\n200,2000\n"
    )


@pytest.mark.parametrize("make", [pandas.DataFrame, polars.DataFrame, pyarrow.table])
@pytest.mark.parametrize("nested", [False, True], ids=["alone", "in a dict"])
def test_a_small_frame_is_shown_whole_and_a_large_one_keeps_its_types(memory, make, nested):
    def result(count):
        frame = make({"code": [str(n) for n in range(count)], "n": list(range(count))})
        return model_text(memory, {"table": frame} if nested else frame)

    small, large = result(100), result(5000)

    assert all(f"{n},{n}" in small for n in range(100))
    assert "5,000 rows: code VARCHAR, n BIGINT" in large
    assert memory.sql(handle_in(large), "SELECT max(code) AS code FROM data") == [{"code": "999"}]


def test_a_sealed_frame_in_a_dict_is_sealed_too(memory):
    model_text(memory, {"table": pandas.DataFrame({"name": [MARKER]})}, off_prompt=True)

    answers = [
        call_memory_tool(memory, "memory_read", handle=artifact.handle).text
        for artifact in memory.artifacts()
    ]

    assert ["is sealed" in answer for answer in answers] == [True, True]


def test_the_preview_shows_the_json_values_next_to_the_rows(memory):
    page = {"items": [{"id": n} for n in range(3000)], "has_more": True, "next_cursor": "c2"}
    assert 'has_more: true, next_cursor: "c2"' in model_text(memory, json.dumps(page))


@pytest.mark.parametrize(
    ("text", "charset", "guess"),
    [
        ("町,金額\n東京都港区、本社,120\n大阪　支店,80\n", "shift_jis", "perhaps text"),
        ("Město,Částka\nBrno,120\nPlzeň,80\n", "cp1250", "Windows-1252, which is a guess"),
    ],
)
def test_an_undeclared_encoding_is_labelled_and_causes_a_warning(
    memory, recwarn, text, charset, guess
):
    data = text.encode(charset)

    declared = model_text(memory, data, media_type=f"text/csv; charset={charset}")

    assert (text in declared, "guess" in declared, recwarn.list) == (True, False, [])
    with pytest.warns(UserWarning, match=r"memory\.wrap\(fetch, media_type="):
        assert guess in model_text(memory, data)


@pytest.mark.parametrize(
    "text", ["a\1b\1c\n" * 50, "10%\b\b\b" * 50, "a,b\n" * 100 + "\0"], ids=len
)
def test_text_with_control_characters_is_text(memory, text):
    assert memory.load(memory.put(text.encode())).text == text


@pytest.mark.parametrize("data", [bytes(100), b"MAGIC" + bytes(10) + b"a header " * 20], ids=len)
def test_binary_data_that_is_valid_utf_8_is_not_text(memory, data):
    assert memory.load(memory.put(data)).media_type == "application/octet-stream"


def test_a_bad_media_type_is_refused_when_the_tool_is_wrapped(memory):
    with pytest.raises(ValueError, match="unknown charset"):
        memory.wrap(returning(b""), media_type="text/csv; charset=none")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_csv_file_declared_as_excel_is_text(memory, encoding):
    handle = memory.put("a,b\n1,2\n".encode(encoding), media_type="application/vnd.ms-excel")
    assert memory.load(handle).media_type == "text/csv"


@pytest.mark.parametrize(
    ("data", "options", "advice"),
    [
        (b"\0\1\2", {}, "give the user its handle"),
        (b"\0\1\2", {"save_dir": "out"}, "use memory_save"),
        (png(), {}, "see it with memory_read"),
        (pandas.DataFrame({"n": [1]}).to_parquet(), {}, "query it with memory_sql"),
    ],
    ids=["bytes", "bytes to save", "image", "parquet"],
)
def test_the_advice_for_bytes_names_only_a_tool_that_is_offered(data, options, advice):
    memory = TaskMemory(":memory:", embeddings=False, **options)

    answer = call_memory_tool(memory, "memory_search", handle=memory.put(data), query="a").text

    assert answer.endswith(advice)
    assert ("save" in answer) == bool(options)


@pytest.mark.parametrize("saved_as", ["shift_jis", "utf-8"])
def test_a_page_is_read_in_the_encoding_that_it_declares(memory, recwarn, saved_as):
    page = '<html><meta charset="Shift_JIS"><p>緑茶</p></html>'.encode(saved_as)

    assert memory.load(memory.put(page)).text.count("緑茶") == 1
    assert not recwarn.list


def test_a_bytesio_is_stored_as_its_bytes(memory):
    message = call_tool(memory.wrap(returning(io.BytesIO(b"\0\1"))))

    assert memory.load(handle_in(message)).data == b"\0\1"


def test_a_long_cursor_is_shown_whole(memory):
    page = {
        "items": [{"id": n} for n in range(2000)],
        "next": "https://a.example/?p=" + "aB3x" * 20,
    }

    assert page["next"] in call_tool(memory.wrap(returning(page))).text


@pytest.mark.parametrize("line", ["12:00:01,250 INFO took 5 ms, twice", "12:00:01 | INFO | done"])
def test_a_log_with_separators_in_its_lines_is_not_a_table(memory, line):
    assert memory.load(memory.put(f"2024-01-31 {line}\n" * 5)).media_type == "text/plain"


def test_a_pdf_may_follow_an_empty_line(memory):
    assert "Revenue" in memory.load(memory.put(b"\r\n" + pdf("Revenue"))).readable


def test_html_declared_as_plain_text_has_its_tables_and_an_error_names_them(memory):
    handle = memory.put("<div><table><tr><th>k<th>n<tr><td>a<td>3</table>", media_type="text/plain")

    assert memory.sql(handle, "SELECT n FROM data") == [{"n": 3}]
    assert (
        "Its tables are data."
        in call_memory_tool(memory, "memory_sql", handle=handle, query="FROM t").text
    )


@pytest.mark.parametrize(
    ("data", "declared", "stored_as"),
    [
        (xlsx({"S": [["k", "n"], ["a", 1]]}), "text/csv", "spreadsheetml.sheet"),
        (pandas.DataFrame({"n": [1]}).to_parquet(), "application/pdf", "parquet"),
        ("k,n\na,1\n", "application/vnd.ms-excel", "text/csv"),
        (b"<table><tr><th>k<th>n<tr><td>a<td>1</table>", "text/plain", "text/html"),
        (b"PAR1,n,k\na,1,PAR1", "text/csv", "text/csv"),
    ],
    ids=["workbook", "parquet", "csv", "html", "csv that looks like parquet"],
)
def test_a_table_is_stored_with_the_type_that_can_parse_it(memory, data, declared, stored_as):
    handle = memory.put(data, media_type=declared)

    assert memory.load(handle).media_type.endswith(stored_as)
    assert memory.sql(handle, "SELECT n FROM data") == [{"n": 1}]


@pytest.mark.parametrize(
    ("data", "media_type"),
    [
        (xlsx({"S": [["k", "n"], ["a", 1]]}), "application/xlsx"),
        (b"k,n\na,1\n", "binary/octet-stream"),
        (b"k,n\na,1\n", "application/csv"),
        (b'{"data": [{"k": "a", "n": 1}]}', "application/vnd.api+json"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_table_is_previewed_under_any_variant_of_its_media_type(memory, data, media_type):
    assert (
        "k VARCHAR, n BIGINT" in call_tool(memory.wrap(returning(data), media_type=media_type)).text
    )
