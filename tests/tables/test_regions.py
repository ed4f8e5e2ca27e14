"""Sheets and texts that hold several tables, and the rule that no cell is dropped in silence."""

import csv
import io
import random
import re
from itertools import count, zip_longest

import pytest

from langchain_hivemem.tables import delimited
from langchain_hivemem.tables.formats import CSV, HTML, detect_file_type, detect_text_type
from langchain_hivemem.tables.schema import TableError
from tests.tables.files import xlsx
from tests.tables.reading import cells_of, parse, parse_file


def as_csv(rows):
    width = max(map(len, rows))
    csv.writer(text := io.StringIO()).writerows(row + [None] * (width - len(row)) for row in rows)
    return text.getvalue(), CSV


def as_workbook(rows):
    data = xlsx({"S": rows})
    return data, detect_file_type(data)


def as_html(rows):
    cells = ("".join(f"<td>{'' if cell is None else cell}" for cell in row) for row in rows)
    return f"<table><tr>{'<tr>'.join(cells)}</table>", HTML


def rows_of(text):
    """Return the rows of CSV that has a slash between its lines."""
    lines = (line.split(",") for line in text.split("/"))
    return [[int(cell) if cell.isdigit() else cell or None for cell in line] for line in lines]


def shapes(parsed):
    return [(",".join(table.columns), table.row_count) for table in parsed.outline.tables]


LAYOUTS = {
    "a table beside the data": (
        "item,qty/a,1/b,2/c,3,,region,rate/d,4,,N,5/e,5,,S,6",
        [("item,qty", 5), ("region,rate", 2)],
    ),
    "level tables": (
        "item,qty,,region,rate/a,1,,N,5/b,2,,S,6",
        [("item,qty", 2), ("region,rate", 2)],
    ),
    "the main table on the right": (
        "k,n,,item,qty,cost/x,1,,a,1,5/y,2,,b,2,6/,,,c,3,7/,,,d,4,8",
        [("item,qty,cost", 4), ("k,n", 2)],
    ),
    "two years side by side": ("2023,,,2024/k,n,,k,n/a,1,,a,5/b,2,,b,6", [("k,n", 2), ("k,n", 2)]),
    "two years stacked": ("2023/k,n/a,1/b,2//2024/k,n/a,5/b,6/c,7", [("k,n", 2), ("k,n", 3)]),
    "stacked without a blank row": ("Old/k,n/a,1/b,2/New/k,n/a,5", [("k,n", 2), ("k,n", 1)]),
    "a title in two cells": (
        "k,j,n/a,x,1/b,y,2//Next year,draft/k,j,n/a,x,5/b,y,6",
        [("k,j,n", 2), ("k,j,n", 2)],
    ),
    "stacked with totals": (
        "k,n/a,1/b,2/Total,3/Source: us//region,rate/N,5/S,6/Total,11",
        [("k,n", 2), ("region,rate", 2)],
    ),
    "years as headings": (
        "In,2023,2024/a,1,2/b,3,4/Out,2023,2024/a,5,6/b,7,8",
        [("In,2023,2024", 2), ("Out,2023,2024", 2)],
    ),
    "text tables": (
        "Staff/name,city/Ann,Oslo/Bob,Rome//Sites/code,land/no,Norway/it,Italy",
        [("name,city", 2), ("code,land", 2)],
    ),
    "text tables of two widths": (
        "name,city,team/Ann,Oslo,red/Bob,Rome,blue//code,land/no,Norway/it,Italy",
        [("name,city,team", 2), ("code,land", 2)],
    ),
    "a wide table above two narrow ones": (
        "k,p,q,r,s/a,1,2,3,4/b,5,6,7,8/c,1,1,1,1//x,n,,y,m/d,1,,f,3/e,2,,g,4",
        [("k,p,q,r,s", 3), ("x,n", 2), ("y,m", 2)],
    ),
    "a spacer and a row of missing values": (
        "k,In,,,Out/,m,f,,m,f/a,1,2,,3,4/b,1,2,,3,4/c,1,2,,3,4/d,1,2,,3,4/e,..,..,,..,../f,5,6,,7,8",
        [("k,In m,In f,Out m,Out f", 6)],
    ),
    "a spacer and few values": (
        ",Persons,,Share/Area,Number,,Percent/a,1,,3/b,1,,3/c,1,,3/d,1,,3/e,..,,../f,5,,7",
        [("Area,Number,Percent", 6)],
    ),
    "a spacer under years and units": (
        ",2023,,2024/Area,EUR,,EUR/a,1,,2/b,1,,2/c,1,,2/d,1,,2/e,..,,../f,3,,4",
        [("Area,2023 EUR,2024 EUR", 6)],
    ),
    "a year in the corner": (
        "2023,Q1,Q2/a,1,2/b,3,4/2024,Q1,Q2/a,5,6/b,7,8",
        [("2023,Q1,Q2", 2), ("2024,Q1,Q2", 2)],
    ),
    "details without a date": (
        "Report,Sales/Rows,1/By,Ann/For,Bob/Unit,kg//k,j,n/a,x,1",
        [("k,j,n", 1), ("Report,Sales", 4)],
    ),
    "a spacer before comments": (
        "k,n,,note,by/a,1,,late,Ann/b,2/c,3/d,4/e,5,,lost,Bob",
        [("k,n,note,by", 5)],
    ),
    "a spacer before values that repeat": (
        "name,pay,,team,bonus/Ann,10,,red,1/Bob,20,,blue,2/Cy,30,,red,3",
        [("name,pay,team,bonus", 3)],
    ),
    "a section that starts with an amount like a year": (
        "k,n/Fixed/a,1500/b,2300//Variable/c,2000/d,1650/e,1770",
        [("k,n", 7)],
    ),
    "a section of text": (
        "name,role,city/Ann,Dev,Rome/Bob,Ops,Oslo//Contractors/Di,QA,Riga/Ed,Dev,Kyiv",
        [("name,role,city", 5)],
    ),
    "a group of text without its last column": (
        "name,role,note/Ann,Dev,new/Bob,Ops,left//Di,QA/Ed,Dev",
        [("name,role,note", 4)],
    ),
    "blank rows between groups": ("k,n/a,1/b,2//c,unknown/d,4//e,5/f,6", [("k,n", 6)]),
    "a blank row after each row": ("k,n//a,1//b,few//c,3//d,4", [("k,n", 4)]),
    "the pages of a report": ("Sales/k,n/a,1/b,2//Page 2/Sales/k,n/c,3", [("k,n", 5)]),
    "export details": ("Account,12345/From,2024-01-01//k,n/a,1/b,2", [("k,n", 2)]),
    "remarks in several cells": (
        "made,by,the,office/,for,all,staff/k,p,q,r,s/a,1,2,3,4/b,5,6,7,8",
        [("k,p,q,r,s", 2)],
    ),
}


@pytest.mark.parametrize("save", [as_csv, as_workbook, as_html])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_table_of_a_layout_is_found_with_all_its_rows(layout, save):
    text, expected = LAYOUTS[layout]

    assert shapes(parse(*save(rows_of(text)))[0]) == expected


def test_text_whose_rows_differ_in_length_holds_two_tables():
    text = LAYOUTS["a table beside the data"][0].replace("/", "\n")

    parsed, (main, side) = parse(text, detect_text_type(text))

    assert detect_text_type(text) == CSV
    assert cells_of(main)["qty"] == ["1", "2", "3", "4", "5"]
    assert cells_of(side) == {"region": ["N", "S"], "rate": ["5", "6"]}
    assert parsed.outline.tables[0].doubts() == ["data is one of 2 tables. Line 4 starts data_2."]


def test_each_sheet_keeps_its_number_and_its_other_tables_come_last():
    years = rows_of(LAYOUTS["two years stacked"][0])
    parsed, _ = parse_file(xlsx({"Sales": years, "Staff": years, "data_5": [["k"], ["a"]]}))

    assert [(table.name, table.source, table.title) for table in parsed.outline.tables] == [
        ("data", "sheet Sales", "2023"),
        ("Staff", "sheet Staff", "2023"),
        ("data_5_2", "sheet data_5", None),
        ("data_4", "sheet Sales", "2024"),
        ("data_5", "sheet Staff", "2024"),
    ]


def test_a_header_that_is_repeated_after_a_blank_row_starts_a_table_only_in_a_sheet():
    rows = rows_of("k,n/a,1/b,2//k,n/c,3")
    text, _ = parse(*as_csv(rows))

    assert shapes(parse(*as_workbook(rows))[0]) == [("k,n", 2), ("k,n", 1)]
    assert shapes(text) == [("k,n", 3)]
    assert "Line 5 repeats the header" in text.outline.tables[0].doubts()[0]


def test_a_table_far_down_a_long_text_is_found():
    text = "2023\nk,n\n" + "north,1\n" * 30_000 + "\n2024\nk,n\n" + "south,2\n" * 20_000

    assert shapes(parse(text, CSV)[0]) == [("k,n", 30_000), ("k,n", 20_000)]


def test_a_text_too_long_to_divide_counts_the_cells_above_its_table(monkeypatch):
    monkeypatch.setattr(delimited, "_MAX_DIVIDED_BYTES", 0)
    text = "Account,12345\nFrom,2024-01-01\n\nk,n\n" + "north,1\n" * 30_000

    [table] = parse(text, CSV)[0].outline.tables

    assert table.row_count == 30_000
    assert table.doubts() == ["Line 1 ('Account') starts text that is in no table (4 cells)."]


def test_a_row_that_only_resembles_the_header_or_a_rule_is_kept():
    [table] = parse("ab,c,n\na,bc,n\n-,-,-\nx,y,1\nx,y,2\nx,y,n\n", CSV)[1]

    assert cells_of(table)["c"] == ["bc", "-", "y", "y", "y"]


def random_grid(rng):
    """Return blocks of cells at random places. No two cells are equal, apart from some totals."""
    serial = count(3001)
    kinds = {
        "number": lambda: next(serial),
        "word": lambda: f"w{next(serial)}x",
        "sentence": lambda: f"This is a remark on w{next(serial)}x.",
        "remark": lambda: f"Source: w{next(serial)}x",
        "empty": lambda: None,
    }
    grid = [[None] * 9 for _ in range(16)]
    for _ in range(rng.randint(1, 5)):
        top, left = rng.choice([0, rng.randrange(12)]), rng.choice([0, 0, rng.randrange(7)])
        columns = rng.choices(["word", "number", "number"], k=rng.randint(1, 4))
        for offset, row in enumerate(grid[top : top + rng.randint(1, 7)]):
            for column, usual in zip(range(left, 9), columns, strict=False):
                kind = (
                    rng.choice(list(kinds)) if rng.random() < 0.15 else usual if offset else "word"
                )
                row[column] = kinds[kind]()
    if rng.random() < 0.3:
        grid[rng.randrange(16)][0] = "Total"
    return grid


@pytest.mark.parametrize("save", [as_csv, as_workbook, as_html])
def test_every_cell_is_in_a_table_or_a_header_or_is_counted_in_a_note(save):
    rng = random.Random(save.__name__)
    for _ in range(120):
        grid = random_grid(rng)
        try:
            parsed, tables = parse(*save(grid))
        except TableError as error:  # The model is told that there is no table at all.
            assert "no table" in str(error)  # noqa: PT017
            continue
        notes = [note for table in parsed.outline.tables for note in table.notes()]
        counts = re.findall(r"\((\d+) cells?\)", " ".join([*parsed.outline.notes, *notes]))
        kept = str([(name, cells) for table in tables for name, (_, cells) in table.items()])
        missing = [cell for row in grid for cell in row if cell and str(cell) not in kept]
        assert len(missing) == sum(map(int, counts)), grid


def test_a_paragraph_with_commas_does_not_make_text_a_table():
    text = "f(a, b, c)\nx = y\ny = z\ng(d, e, f)\n\n" + "".join(
        f"add({name}, {name})\n" for name in "ghijklm"
    )

    assert detect_text_type(text) == "text/plain"


def test_any_text_can_be_divided_and_detected():
    rng = random.Random(0)
    pieces = [
        *',,,,,\n\n\n;|\t"# :',
        "1",
        "2024",
        "a",
        "b c",
        "..",
        "---",
        "Total",
        "2024-01-31",
        "٣",
        "²",
    ]
    types = {
        detect_text_type("".join(rng.choices(pieces, k=rng.randrange(80)))) for _ in range(3000)
    }

    assert types == {CSV, "text/tab-separated-values", "text/plain"}


def random_table(rng, name):
    """Return a table as a statistics office may print it, its row count and its sum."""
    headings = [
        [[name, "p", "q", "r", "s"]],
        [[name, 2020, 2021, 2022, 2023]],
        [[name, "In", None, "Out", None], [None, 2023, 2024, 2023, 2024]],
        [[None, "In", None, "Out", None], [name, "men", "women", "men", "women"]],
        [[name, "p", "q", "r", "s"], [None, "kg", "kg", "kg", "kg"]],
    ]
    label = rng.choice([lambda row: f"town {'abcdefghi'[row]}", lambda row: 1990 + row])
    body = [[label(row), *rng.sample(range(3, 900), 4)] for row in range(rng.randint(4, 9))]
    if rng.random() < 0.5:
        rng.choice(body)[1:] = [rng.choice(["..", "n/a", "-"])] * 4
    total = sum(cell for row in body for cell in row[1:] if isinstance(cell, int))
    rows = rng.choice(headings) + body + rng.choice([[], [["Total", 1, 2, 3, 4]]])
    if rng.random() < 0.4:
        rows = [[*row[:3], None, *row[3:]] for row in rows]
    titles = rng.choice([[], [[f"Report on {name}"]], [[f"Report on {name}"], ["in tons"], []]])
    return titles + rows + rng.choice([[], [[], ["Source: the census"]]]), (len(body), total)


@pytest.mark.parametrize("is_stacked", [True, False], ids=["stacked", "side by side"])
def test_two_published_tables_keep_their_own_rows_and_sums(is_stacked):
    rng = random.Random(is_stacked)
    for _ in range(60):
        (first, first_facts), (second, second_facts) = (
            random_table(rng, name) for name in ("Town", "Area")
        )
        pairs = zip_longest(first, [[]] * rng.choice([0, 2]) + second, fillvalue=[])
        beside = [left + [None] * (7 - len(left)) + right for left, right in pairs]
        rows = [*first, [], *second] if is_stacked else beside

        facts = []
        for table in parse(*as_csv(rows))[1]:
            labels, *columns = cells_of(table).values()
            facts.append((len(labels), sum(int(cell or 0) for cells in columns for cell in cells)))

        assert sorted(facts) == sorted([first_facts, second_facts]), rows


def test_a_row_of_th_cells_is_the_header_even_above_a_row_of_words():
    page = "<table><tr><th>k<th>n<tr><td>a<td>excused<tr><td>b<td>5<tr><td>c<td>6</table>"

    assert shapes(parse(page, HTML)[0]) == [("k,n", 3)]


@pytest.mark.parametrize("body", ["a,1,2/b,3,4", "a,x,y/b,z,y"])
def test_the_row_below_a_merged_heading_names_its_columns(body):
    rows = rows_of(f"k,Cases/,Open,Closed/{body}")
    data = xlsx({"S": rows}, lambda book: book["S"].merge_cells("B1:C1"))

    assert shapes(parse_file(data)[0]) == [("k,Cases Open,Cases Closed", 2)]


def test_a_note_on_a_heading_does_not_hide_the_note_on_a_subtotal():
    rows = rows_of("k,n/Sales/a,100/b,50/Total sales,150//Costs/c,70/d,10/Total costs,80")

    [table] = parse(*as_workbook(rows))[0].outline.tables

    assert "'Total sales' is counted as a row" in " ".join(table.doubts())
