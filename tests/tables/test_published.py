"""Tables in the layouts that statistics offices, banks, reports and APIs publish."""

import json

import pytest

from langchain_hivemem.tables.formats import HTML, detect_file_type, detect_text_type
from tests.tables.files import xlsx
from tests.tables.reading import parse, read, read_table

BODY = "a,1,2,3,4\nb,5,6,7,8\nc,9,1,1,1\n"


@pytest.mark.parametrize(
    "text",
    [
        "k;n\na;100\nb;250\nInsgesamt;350\n",
        "k,n\na,100\nb,250\n合計,350\n",
        "k;n\na;R$ 100,00\nb;R$ 250,00\nTotal;R$ 350,00\n",
        "k,rate,n\na,1,100 EUR\nb,2,250 EUR\nTotal,-,350 EUR\n",
        "k,n\n,1987\na,-1687\nb,50\n",
        'k,n\na,"$1,350"\nb,"-$1,000"\n',
        "Exported by,Ann\nk,n,k\na,100,x\nb,250,y\n",
        "k;n\na;100,-\nb;250,00\n",
        "k,n\na,100\nb,..\nc,:\nd,250\n",
        "day,text,n\n2024-01-13,a,100\n2024-01-14,b,250\n\nClosing balance:,,350\n",
        "k;n;m\na;100;1\nb;250;...\n__________\nRevised in 2011, and again later.\nAs of: May\n",
        'k,n,m\n,Persons,\na,100,1\nb,250,2\n\nFootnotes:\n1,"These are final."\n2,"So far."\n',
        "k,n,m\n,(1),(2)\na,100,1\nb,250,2\n",
        "k,n,m\n1,2,3\na,100,1\nb,250,2\n",
        " k | n\n---+---\n a | 100\n b | 250\n(2 rows)\n",
        "+---+---+\n| k | n |\n+---+---+\n| a | 100 |\n| b | 250 |\n+---+---+\n2 rows in set\n",
        "k,n,m\nNorth,,\na,50,1\nb,50,2\nSouth,,\nc,200,1\nd,50,1\n",
        json.dumps([["k", "n"], ["a", 100], ["b", 250]]),
        json.dumps({"columns": ["k", "n"], "rows": [["a", 100], ["b", 250]]}),
        json.dumps({"data": [["a", 100], ["b", 250]], "fields": [{"name": "k"}, {"name": "n"}]}),
        json.dumps({"range": "A1:B3", "values": [["n", "k"], [100], [250, "b"]]}),
        json.dumps({"items": [{"n": 100}, {"n": 250}], "links": [{"href": "/next" * 99}]}),
        json.dumps({"data": {"me": {"shop": {"nodes": [{"n": 100}, {"n": 250}]}}}}),
    ],
    ids=lambda text: text[-24:],
)
def test_a_published_table_is_detected_and_sums_correctly(text):
    sql_type, cells = read(text)[0]["n"]

    assert sql_type != "VARCHAR"
    assert sum(float(cell) for cell in cells if cell) == 350
    assert detect_text_type(text) != "text/plain"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("k,n\nPeru,601\na,100\nb,200\nc,300.9\n", "The first line, whose n is the sum"),
        ("k,n\na,100\nb,-20\nc,300\nNet,380\n", "The last line"),
        ("k,n\nAll ages,6\nyoung,1\nold,5\n", "'All ages'"),
        ("k,j,n\na,x,1\na Total,,1\nb,x,2\n", "'a Total'"),
        ("year,k,j,sex,n\n2020,a,x,Total,3\n2020,a,x,m,1\n2020,a,x,f,2\n", "sex is 'Total'"),
        ('[{"k": "Total", "n": 3}, {"k": "a", "n": 3}]', "'Total'"),
        ("k,2023,2024\na,1,5\nb,2,6\n\n,2023,2024\nx,10,1\ny,20,2\n", "Line 5"),
        ("k,n\na,1\nb,-9999\nc,3\n", "-9999, which may stand for a missing value"),
        ("k,j,n\nnorth,a,1\n,b,2\nsouth,c,3\n,d,4\n", "label above"),
        ("k,n\na,Rp15.000\nb,Rp250.000\n", "as a decimal mark"),
        ('[{"n": 1.234}, {"n": "2,5"}]', "mixes JSON's numbers"),
        ("k,n\na,100\nb,110 p\nc,120\n", "NULL for '110 p' too"),
    ],
    ids=lambda text: text[-12:],
)
def test_a_value_that_would_make_a_sum_wrong_raises_a_doubt(text, expected):
    assert expected in " ".join(read_table(text).doubts())


def test_small_numbers_that_happen_to_add_up_raise_no_doubt():
    assert read_table("k,n\na,1\nb,2\nc,3\nd,6\n").doubts() == []


@pytest.mark.parametrize(
    ("headings", "names"),
    [
        ("k,2023,,2024,\n,m,f,m,f\n", ["2023 m", "2023 f", "2024 m", "2024 f"]),
        ("k,in,,out,\n,2023,2024,2023,2024\n", ["in 2023", "in 2024", "out 2023", "out 2024"]),
        (",in,in,out,out\nk,2023,2024,2023,2024\n", ["in 2023", "in 2024", "out 2023", "out 2024"]),
        ("k,p,q,r,s\n,2023,2023,2024,2024\n", ["p 2023", "q 2023", "r 2024", "s 2024"]),
    ],
)
def test_several_header_rows_are_joined_into_one_name_per_column(headings, names):
    table = read_table(headings + BODY)

    assert (list(table.columns), table.row_count) == (["k", *names], 3)


def test_merged_headings_in_a_workbook_are_not_summed():
    def merge(book):
        for cells in ("A2:A3", "B2:C2", "D2:E2"):
            book["S"].merge_cells(cells)

    rows = [["Trade"], ["k", "Sales", None, "Cost"], [None, 2023, 2024, 2023, 2024]]
    rows += [["a", 1, 2, 5, 6], ["b", 3, 4, 7, 8]]
    data = xlsx({"S": rows}, merge)

    [table] = parse(data, detect_file_type(data))[1]

    assert (table["Sales 2023"][1], table["Cost 2024"][1]) == (["1", "3"], ["6", "8"])


def test_html_row_headings_stay_data_and_stacked_numbers_are_not_merged():
    rows = "<tr><th>k<th>n<tr><th colspan=2>North<tr><th>a<br>b<td>5<tr><th>c<td>100<br>200"

    assert read(f"<table>{rows}</table>", HTML)[0] == {
        "k": ("VARCHAR", ["North", "a b", "c"]),
        "n": ("VARCHAR", [None, "5", "100; 200"]),
    }
