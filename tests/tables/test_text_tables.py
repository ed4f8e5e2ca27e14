"""Parsing CSV, TSV, Markdown and JSON in the many forms in which people save them."""

import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from langchain_hivemem.tables import delimited
from langchain_hivemem.tables.formats import detect_text_type
from langchain_hivemem.tables.schema import TableError, sql_name
from tests.tables.reading import connection, read, read_table

CLEAN = "name,amount,day\nJosé Roy,1234.5,2024-03-04\nBob,-20.25,2024-03-15\nEve,7,2024-12-01\n"
HEADER, *ROWS = CLEAN.splitlines(keepends=True)
BODY = "".join(ROWS)
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
RECORDS = [
    {"name": "José Roy", "amount": 1234.5, "day": "2024-03-04"},
    {"name": "Bob", "amount": -20.25, "day": "2024-03-15"},
    {"name": "Eve", "amount": 7, "day": "2024-12-01"},
]


def read_column(*cells, separator="\t"):
    rows = [f"id{separator}x", *(f"a{separator}{cell}" for cell in cells)]
    columns, notes = read("\n".join(rows))
    return *columns["x"], notes


def test_a_clean_table_is_typed_and_has_no_notes():
    assert read(CLEAN) == (
        {
            "name": ("VARCHAR", ["José Roy", "Bob", "Eve"]),
            "amount": ("DECIMAL(38,4)", ["1234.5", "-20.25", "7"]),
            "day": ("DATE", ["2024-03-04", "2024-03-15", "2024-12-01"]),
        },
        "",
    )


VARIANTS = {
    "byte-order mark": "\ufeff" + CLEAN,
    "windows line ends": CLEAN.replace("\n", "\r\n"),
    "old mac line ends": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": SEMICOLONS,
    "thousands points": SEMICOLONS.replace("1234,5", "1.234,5"),
    "thousands spaces": SEMICOLONS.replace("1234,5", "1\xa0234,5"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "sep line": "sep=;\n" + SEMICOLONS,
    "spaces": CLEAN.replace(",", " , "),
    "empty rows": f"\n{HEADER}\n{ROWS[0]},,\n  \n{ROWS[1]}{ROWS[2]},,\n\n",
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "repeated header": HEADER + ROWS[0] + HEADER + ROWS[1] + ROWS[2],
    "code fence": f"```csv\n{CLEAN}```\n",
    "markdown": "".join(
        f"| {row.replace(',', ' | ')} |\n"
        for row in [HEADER[:-1], "---,---,---", *BODY.splitlines()]
    ),
    "separate accents": CLEAN.replace("é ", "e\u0301\xa0"),
    "accountants' minus": CLEAN.replace("-20.25", "(20.25)"),
    "typographic minus": CLEAN.replace("-20.25", "−20.25"),
    "day first": CLEAN.replace("2024-03-04", "04.03.2024")
    .replace("2024-03-15", "15.03.2024")
    .replace("2024-12-01", "01.12.2024"),
    "json": json.dumps(RECORDS),
    "json with a byte-order mark": "\ufeff" + json.dumps(RECORDS, indent=2),
    "json lines": "\n\n".join(map(json.dumps, RECORDS)),
    "json with a comment and a last comma": "// export\n" + json.dumps(RECORDS)[:-1] + ",]",
}
VARIANTS_WITH_A_NOTE = {
    "title": ("Sales,,\n,,\n" + CLEAN, "Sales"),
    "title with commas": ("Sales, March\nby Ann, Bob\n" + SEMICOLONS, "Sales"),
    "export details": ("Exported by,Ann\nOn,2024-01-07\n\n" + CLEAN, "Exported by"),
    "comment": ("# made by a, b, c\n" + CLEAN, "made by"),
    "group names": ("Who,What,What\n" + CLEAN, "Who"),
    "units": (HEADER + ",EUR,\n" + BODY, "EUR"),
    "units with a dash": (HEADER + "-,$,\n" + BODY, "$"),
    "total": (CLEAN + "Total,1221.25,\n", "Total"),
    "remark": (CLEAN + "\nSource: the ledger\n", "Source"),
    "currency": (CLEAN.replace("1234.5", "$1234.5").replace("-20", "-$20"), "$"),
    "json in a wrapper": (json.dumps({"page": 1, "result": {"items": RECORDS}}), "result.items"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_reads_as_the_clean_table(variant):
    assert read(VARIANTS[variant]) == read(CLEAN)


@pytest.mark.parametrize("variant", VARIANTS_WITH_A_NOTE)
def test_a_note_names_what_is_left_out_of_a_table(variant):
    text, expected = VARIANTS_WITH_A_NOTE[variant]
    columns, notes = read(text)

    assert columns == read(CLEAN)[0]
    assert expected in notes


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["03/04/24", "05/06/24"], "several dates"),
        (["03/04/2024", "05/06/2024"], "day first or month first"),
        (["13/04/2024", "04/13/2024"], "not a plain number or date"),
        (["2024-01-31", "2024-02-30"], "2024-02-30"),
        (["1,234", "5,678"], "decimal mark or a thousands mark"),
        (["1.5", "2,5"], "not a plain number"),
        (["1", "2", "about 3"], "about 3"),
        (["12 kg", "7 kg"], "12 kg"),
        (["$5", "€6"], "mixes the units"),
        (["1"] * 6000 + ["many"], "many"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_ambiguous_column_stays_text_with_a_note_that_says_why(cells, cause):
    sql_type, values, notes = read_column(*cells)

    assert (sql_type, values) == ("VARCHAR", cells)
    assert cause in notes


@pytest.mark.parametrize(
    "cells",
    [
        ["10115"] * 6000 + ["01234"],
        ["+4930123456", "+4940123456"],
        ["NA", "DE", "-"],
        ["09:30", "17:45"],
    ],
    ids=["leading zero past any sample", "phone numbers", "codes", "times"],
)
def test_codes_stay_as_they_are_written(cells):
    assert read_column(*cells) == ("VARCHAR", cells, "")


@pytest.mark.parametrize(
    ("cells", "sql_type", "values"),
    [
        (["1", "", "n/a"], "BIGINT", ["1", None, None]),
        (["12345678901234567890123"], "HUGEINT", ["12345678901234567890123"]),
        (["1.5e3", "2"], "DOUBLE", ["1500.0", "2.0"]),
        (["1.234", "5.678"], "DECIMAL(38,4)", ["1.234", "5.678"]),
        (["TRUE", "false"], "BOOLEAN", ["true", "false"]),
        (["1/31/2024 2:05 PM"], "TIMESTAMP", ["2024-01-31T14:05:00"]),
        (["4 Mar 2024"], "DATE", ["2024-03-04"]),
        (["2024-03-04T10:00:00+02:00"], "TIMESTAMPTZ", ["2024-03-04T08:00:00+00:00"]),
    ],
)
def test_a_column_gets_the_type_that_all_its_cells_have(cells, sql_type, values):
    assert read_column(*cells)[:2] == (sql_type, values)


def test_another_column_decides_the_decimal_mark_in_a_semicolon_table():
    assert read_column("1.234", separator=";")[0] == "VARCHAR"
    assert read("price;units\n2,50;1.234\n")[0]["units"] == ("BIGINT", ["1234"])


@pytest.mark.parametrize(
    ("text", "names", "rows"),
    [
        ("country,2020,2021\nPeru,5,6\nChad,7,8\n", ["country", "2020", "2021"], 2),
        ("shop,2024-01-01\nA,5\nB,7\n", ["shop", "2024-01-01"], 2),
        (",a,b\n0,1,2\n1,3,4\n", ["column1", "a", "b"], 2),
        ("a,A,a\n1,2,3\n", ["a", "A_2", "a_3"], 1),
        ("Peru,5,6.5\nChad,7,8\n", ["column1", "column2", "column3"], 2),
        ("name,city,zip\nAnn\nBob,Oslo\nEve,Rome,1\n", ["name", "city", "zip"], 3),
        ("amount\n1,5\n2,25\n", ["amount"], 2),
        ("id,tags\n1,a;b\n2,c;d\n", ["id", "tags"], 2),
        ('title\tyear\n"Hi" she said\t1\n"Open\t2\n', ["title", "year"], 2),
        ("firm,sales\nTotal,5\nShell,6\n", ["firm", "sales"], 2),
        ("Ort;Preis, EUR;Art\nUlm;1,5;\nHof;2,5;x\n", ["Ort", "Preis, EUR", "Art"], 2),
        ("a,b\n", ["a", "b"], 0),
        ("who,n\nAnn,unknown\nBob,1\nEve,2\n", ["who", "n"], 3),
        ("n\nabout 3\n1\n2\n", ["n"], 3),
        ('{"a1": {"n": 1}, "a2": {"n": 2}}', ["key", "n"], 2),
        ('{"a": [{"n": 1}], "b": [{"n": 2}]}', ["a", "b"], 1),
        ("[1, 2, 3]", ["value"], 3),
    ],
)
def test_the_header_is_distinguished_from_the_rows(text, names, rows):
    table = read_table(text)
    assert (list(table.columns), table.row_count) == (names, rows)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN + "Smith, Ann,5,2024-01-01\n", "line 5 has 4 cells but the header has 3"),
        (HEADER + '"Ann,1,2024-01-01\n' + BODY, "line 2 has a quote that is not closed"),
        (json.dumps(RECORDS)[:-9], "not valid JSON"),
        ('{"a": 1}\n{"a": oops}\n', "line 2"),
        ("[" * 100_000, "nested too deeply"),
        (" \n", "empty"),
        (json.dumps([dict.fromkeys(range(2001), 1)]), "2,000 columns"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_table_is_refused_with_its_cause(text, cause):
    with pytest.raises(TableError, match=cause):
        read_table(text)


def test_json_strings_stay_text_with_a_note_if_they_look_like_numbers():
    columns, notes = read('[{"version": "1.10", "name": " Ann "}]')

    assert columns["version"] == ("VARCHAR", ["1.10"])
    assert "version is text" in notes
    assert "name has spaces" in notes


def test_spreadsheet_serial_dates_get_a_note():
    assert "1899-12-30" in read("day,n\n45355,1\n45366,2\n")[1]


def test_a_query_gets_the_notes_of_the_columns_that_it_uses():
    table = read_table("day,n\n03/04/24,1\n")

    assert table.notes("SELECT count(*), sum(n) FROM data") == []
    for query in ("SELECT max(DAY) FROM data", "SELECT * FROM data", "FROM data"):
        assert len(table.notes(query)) == 1


WORDS = st.text('ab ,;|\t"\né', max_size=8).map(lambda text: f"x{text}y")


@settings(max_examples=40)
@given(
    st.lists(st.tuples(WORDS, st.integers(-999, 999), WORDS), min_size=1), st.sampled_from(",;\t|")
)
def test_the_output_of_a_csv_writer_round_trips(rows, separator):
    out = io.StringIO()
    csv.writer(out, delimiter=separator).writerows([("name", "n", "remark"), *rows])

    columns, _ = read(out.getvalue())

    assert list(zip(*(cells for _, cells in columns.values()), strict=True)) == [
        (name, str(number), remark) for name, number, remark in rows
    ]


@pytest.mark.parametrize(
    "text",
    [
        *(
            VARIANTS_WITH_A_NOTE[variant][0]
            for variant in ("title", "currency", "json in a wrapper")
        ),
        CLEAN.replace(",7,", ",N/A,"),
        "app,version,host\na,1.2.3,10.0.0.1\nb,1.4.0,10.0.0.2\n",
        "a,b\n,1\n2,3\n,4\n",
        '{"a": 1, "b": 2}',
        '{"a1": {"n": 1}, "a2": {"n": 2}}',
        "How did you hear of us?,What would you like to change?\nFrom a friend of mine,Nothing\n",
        "review\nIt came late and was broken.\nI would buy this one again.\n",
    ],
    ids=lambda text: text[:20],
)
def test_a_harmless_table_raises_no_doubt(text):
    assert read_table(text).doubts() == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (CLEAN + ",1221.25,\n", "Line 5"),
        ("region,product,n\nnorth,a,1\nsouth,b,2\nTotal,all,3\n", "Line 4"),
        (CLEAN + "Average,407.08,\n", "Average"),
        ("name\nSmith, Ann\nRoy, Bob\n", "above line 2"),
        ("k,share\na,5%\nb,0.3\n", "5% is 5"),
        (json.dumps({"items": RECORDS, "tags": [{"a": 1}]}), "items"),
        ('{"items": []}', "one row"),
    ],
    ids=lambda text: text[-12:],
)
def test_a_table_that_can_be_read_in_another_way_raises_a_doubt(text, expected):
    assert expected in " ".join(read_table(text).doubts())


def test_ip_addresses_stay_text_and_do_not_decide_the_decimal_mark():
    columns, _ = read("host,load\n192.168.100.200,1.250\n172.160.100.100,2.500\n")

    assert columns["host"] == ("VARCHAR", ["192.168.100.200", "172.160.100.100"])
    assert columns["load"] == ("DECIMAL(38,4)", ["1.25", "2.5"])


@pytest.mark.parametrize(
    "text",
    [
        "The boats come in at dawn.\nThey leave again at dusk.\n",
        "# Harbour\n\nThe boats come in at dawn, and leave.\nThe old ones stay at home.\n",
        "<html>\n<body><p>Boats</p></body>\n</html>\n",
    ],
    ids=["prose", "markdown", "html"],
)
def test_prose_and_markup_are_refused_as_not_being_tables(text):
    with pytest.raises(TableError, match="holds no table; search it"):
        read_table(text)


@pytest.mark.parametrize(
    ("text", "total"),
    [
        ("Ort\tn\nA\t1.200\nB\t950\n", 2150),
        ("who,n\nA,+ $7.50\nB,- $2.00\n", 5.5),
        ("who,n\nA,+ ₪7.50\nB,- ₪2.00\nC,(₪1)\n", 4.5),
        ("who;n\nA;R$ 1.007,50\nB;-R$ 2,00\n", 1005.5),
        ("who;n\nA;1 007,50 zł\nB;2,00- zł\n", 1005.5),
        ("who,n\nA,Rs.50\nB,Rs. 2\n", 52),
        ("who,n\nA,+1234567.50\nB,１２\n", 1234579.5),
        ('# a "note, with; marks\n' * 300 + "k,n\na,1\nb,2\n", 3),
        ("#by\n#station,kind,height\n" * 15 + "k,n\na,1\nb,2\n", 3),
        ("Sales report\nn\n1\n2\n", 3),
        ("Sales, March\n\nn\n1,5\n2,5\n", 4),
        ("Sales, March\nk,n\na,1\nb,2\n", 3),
        ("Sales 2024,\nk,n\na,1\nb,2\n", 3),
        ("Details,Values\nk,n\na,1\nb,2\n", 3),
        (",Sales\nk,n\na,1\nb,2\n", 3),
        ("Item,n,\nTea,2.50,\nRefund,1.00,CR\n", 3.5),
        ("state,n\nA,1\nB,2\nNote: some count twice,\nso do not add them up.,\n", 3),
        ("state,n\nA,1\nB,2\nSource: the census, table 4, 2020\n* estimated\n", 3),
        ('Here it is:\n\n| k | n |\n|:-|-:|\n| a \\| b | 1 |\n| "c | 2 |\n\nAnything else?\n', 3),
        ('[{"page": 1, "total": 3}, [{"n": 1}, {"n": 2}, {"n": 3}]]', 6),
        ('k,n\na,  "1"\r\nb\nc,2,,\n', 3),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_an_irregular_table_sums_correctly(text, total):
    sql_type, cells = read(text)[0]["n"]

    assert sql_type != "VARCHAR"
    assert sum(float(cell) for cell in cells if cell) == total
    assert None not in cells or "b\n" in text


def test_a_point_that_may_group_thousands_always_raises_a_doubt():
    for text in ("k\tn\na\t1.200\nb\t950\n", "k,n\na,1.200\nb,950\n", "k|n\na|1.234\nb|5.678\n"):
        assert "the point in" in read_table(text).doubts()[0]


@pytest.mark.parametrize("separator", ";\t|,")
@pytest.mark.parametrize(
    ("first", "last"), [("2.500", "870"), ("2.517", "870"), ("2.500", "1.870")]
)
def test_decimals_in_another_column_do_not_silence_the_doubt_about_thousands(
    separator, first, last
):
    text = f"site;lat;visitors\nX;41.15;{first}\nY;38.72;{last}\n".replace(";", separator)

    doubts = " ".join(read_table(text).doubts("SELECT sum(visitors) FROM data"))

    assert ("thousands" in doubts) == (last == "870" or separator == ";")


def test_json_lists_beside_the_rows_are_shown_or_named():
    page = {"items": RECORDS * 9, "tags": ["a", "b"], "ids": list(range(200))}

    assert read_table(json.dumps(page)).beside == 'tags: ["a", "b"], ids: …'


def test_a_cell_under_an_empty_name_and_an_escaped_bar_are_kept():
    assert read("Item,n,\nTea,2,\nRefund,1,CR\n")[0]["column3"][1] == [None, "CR"]
    assert read("| k | n |\n|---|---|\n| a \\| b\\c | 1 |\n")[0]["k"][1] == ["a | b\\c"]


def test_a_cell_may_be_longer_than_duckdbs_buffers():
    assert read_table("k,n\n" + "x" * 2_100_000 + ",1\ny,2\n").row_count == 2


def test_a_short_table_with_remarks_is_detected_as_csv():
    text = "state,n\nA,1\nB,2\nNote: some count twice,\nso do not add them up.,\n"

    assert detect_text_type(text) == "text/csv"
    assert "Line 4 ('Note: some count twice') starts" in read_table(text).doubts()[0]


def test_json_metadata_is_kept_with_the_paging_keys_first():
    page = {"about": "x" * 400, "items": RECORDS, "has_more": True, "meta": {"next_cursor": "c2"}}

    metadata = read_table(json.dumps(page)).beside

    assert metadata == 'has_more: true, meta.next_cursor: "c2", about: …'


def test_column_names_are_quoted_when_sql_requires_it():
    keywords = connection().execute("SELECT keyword_name FROM duckdb_keywords()").fetchall()
    values = ", ".join(f'7 AS "{word}"' for (word,) in keywords)
    names = ", ".join(sql_name(word) for (word,) in keywords)

    assert set(connection().execute(f"SELECT {names} FROM (SELECT {values})").fetchone()) == {7}
    assert read_table("group,day,unit price\na,b,1\n").column_definitions() == [
        '"group" VARCHAR',
        "day VARCHAR",
        '"unit price" BIGINT',
    ]


@pytest.mark.parametrize(
    ("usual", "late", "sql_type", "value"),
    [
        ("1", "2.5", "DECIMAL(38,4)", "2.5"),
        ("1.5", "0.00001", "DOUBLE", "1e-05"),
        ("1", "N/A", "BIGINT", None),
        ("1", "007", "VARCHAR", "007"),
        ("1.234", "2,5", "DECIMAL(38,4)", "2.5"),
        ("", "5", "BIGINT", "5"),
        ("2024-01-31", "2024-02-30", "VARCHAR", "2024-02-30"),
        ("2024-01-31", "2024-02-01 9:30", "TIMESTAMP", "2024-02-01T09:30:00"),
        ("03/04/2024 10:00", "03/14/2024 12:05 AM", "TIMESTAMP", "2024-03-14T00:05:00"),
        ("true", "maybe", "VARCHAR", "maybe"),
    ],
)
def test_one_cell_far_from_both_ends_decides_the_type(monkeypatch, usual, late, sql_type, value):
    monkeypatch.setattr(delimited, "_SAMPLE_CELLS", 50)
    monkeypatch.setattr(delimited, "_TAIL_BYTES", 50)

    inferred_type, values, _ = read_column(*[usual] * 300, late, *[usual] * 300)

    assert (inferred_type, values[300], len(values)) == (sql_type, value, 601)


def test_a_long_table_drops_blank_rows_repeated_headers_and_its_total():
    rows = '"a\nb",1,\r\n' * 8000
    text = f"k,n,\r\n{rows},,\r\nk , n,\r\nSubtotal,8000,\r\nc,1,x\r\n{rows}Total,16001,\r\n"

    columns, notes = read(text)

    assert len(columns["n"][1]) == 16_002
    assert "x" in columns["column3"][1]
    assert "'Subtotal' is counted" in notes
    assert "Line 32,006 ('Total')" in notes


def test_every_record_counts_towards_the_columns_and_their_types():
    usual = [{"a": 1, "in": {"at": ["2024-01-31"], "n": 1}, "A": "x"}] * 600
    late = {"a": 2.5, "in": {"at": ["soon"], "n": "n/a", "~/": True}, "b": [1, {}]}

    columns, _ = read(json.dumps({"items": [*usual, late, *usual]}))

    assert {name: sql_type for name, (sql_type, _) in columns.items()} == {
        "a": "DECIMAL(38,4)",
        "in": 'STRUCT("at" VARCHAR[], n BIGINT, "~/" BOOLEAN)',
        "A_2": "VARCHAR",
        "b": "JSON[]",
    }
    assert columns["in"][1][600] == {"at": ["soon"], "n": None, "~/": True}


def test_invisible_direction_marks_around_a_number_are_ignored():
    columns, _ = read("k,n\na,\u200e-12\nb,\u202b1200\u202c\nc,\u200b7\n")

    assert columns["n"] == ("BIGINT", ["-12", "1200", "7"])
