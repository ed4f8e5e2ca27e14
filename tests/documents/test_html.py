"""The text and the places of the cells in HTML tables."""

import pytest

from langchain_hivemem.tables.formats import HTML
from tests.tables.reading import cells_of, parse, read


def read_cell(html, head=""):
    """Return a cell's value, the table's notes and the page's text."""
    parsed, [table] = parse(f"{head}<table><tr><th>k<th>n<tr><td>a<td>{html}</table>", HTML)
    return table["n"][1][0], " ".join(parsed.outline.tables[0].notes()), parsed.text


@pytest.mark.parametrize(
    "html",
    [
        '<span style="text-decoration:line-through">120</span> 100',
        '<span style="top:0;TEXT-DECORATION-LINE: underline line-through"><b>120</b></span>100',
        "<s>120</s> 100",
        "<strike>120</strike><br>100",
        "100 <del>120</del>",
        '<span class="was">120</span> 100',
        '<span class="text-sm line-through">120</span> 100',
    ],
)
def test_a_struck_out_price_is_left_out_and_the_text_shows_the_strike(html):
    style = "<style>/* Sale */ a:unknown(, .x {text-decoration: line-through}"
    style += "@media screen {td .was {text-decoration: line-through}}</style>"

    value, notes, text = read_cell(html, style)

    assert value == "100"
    assert "Struck-out text is left out of 1 cell" in notes
    assert "~~120~~" in text


def test_a_row_that_is_struck_out_is_not_summed_as_numbers():
    rows = '<tr><td>a<td>1<tr style="text-decoration: line-through"><td>b<td>2'

    columns, _ = read(f"<table><tr><th>k<th>n{rows}</table>", HTML)

    assert columns["n"] == ("VARCHAR", ["1", "~~2~~"])


@pytest.mark.parametrize(
    "text",
    [r"C:\app\_build", r"\\host\share\*", "a*b*_c_ [d](e) `f` #1", "x | y", "1. one", "&lt;b&gt;"],
)
def test_a_cell_has_no_markdown_escapes(text):
    assert read_cell(text)[0] == text.replace("&lt;", "<").replace("&gt;", ">")


def test_a_backslash_is_unchanged_in_the_text():
    assert parse(r"<title>a\b</title><p>C:\app\_build</p>", HTML)[0].text == "C:\\app\\_build\n"


@pytest.mark.parametrize(
    ("html", "expected"),
    [
        ('<span class="old">120</span> 100', "120; 100"),
        ("<span>120</span> <span>100</span>", "120; 100"),
        ('<span class="a">120</span><span class="b">100</span>', "120; 100"),
        ('<span class="price">120</span><span class="price">100</span>', "120; 100"),
        ('<a href="/1">120</a><a href="/2">100</a>', "120; 100"),
        ("<math><mfrac><mn>1</mn><mn>2</mn></mfrac></math>", "1; 2"),
        ("<p>120</p><p>100</p>", "120; 100"),
        ("<ul><li>120<li>100</ul>", "120; 100"),
        ("<div>red</div><div>blue</div>", "red blue"),
        ("120 100", "120100"),
        ("<b>1</b><b>200</b>", "1200"),
        ("<b>1</b>&nbsp;<i>200</i>", "1200"),
        ('<span class="whole">12</span><span class="cents">.50</span>', "12.5"),
        ('<span style="display: none">0005</span>5<script>go(1)</script><!-- 2 -->', "5"),
        ('<a href="/x"><code>v_1</code></a><sup>[2]</sup>', "v_1"),
        ('<img src="ok.png" alt="yes">', "yes"),
        ('<input value="7"><input type="hidden" value="1">', "7"),
        ("<select><option>1<option selected>2</select>", "2"),
    ],
)
def test_a_cell_reads_as_it_is_shown_and_separate_numbers_stay_apart(html, expected):
    assert read_cell(html)[0] == expected


@pytest.mark.parametrize("span", ["0", "2", "99"])
def test_a_row_span_ends_with_its_section(span):
    html = f"""<table><thead><tr><th>region<th>k<th>n<tfoot><tr><td>Total<td><td>42
        <tbody><tr><td rowspan="{span}">North<td>a<td>12<tr><td>b<td>18
        <tbody><tr><td>South<td>c<td>12</table>"""

    parsed, [table] = parse(html, HTML)

    assert cells_of(table) == {
        "region": ["North", "North", "South"],
        "k": ["a", "b", "c"],
        "n": ["12", "18", "12"],
    }
    assert "|  | b | 18 |" in parsed.text


@pytest.mark.parametrize("tag", ["th", "td"])
def test_an_amount_that_is_split_into_cells_is_in_the_column_of_its_heading(tag):
    html = f"""<table><tr><{tag}>Item<{tag} colspan=2>Q1<{tag}><{tag} colspan=2>Q2<{tag}>
        <tr><td>Sales<td>€<td>1,500.5<td><td>€<td>750<td>
        <tr><td>Costs<td><td>(20<td>)<td colspan=2>30<td></table>"""

    columns, notes = read(html, HTML)

    assert cells_of(columns) == {
        "Item": ["Sales", "Costs"],
        "Q1": ["1500.5", "-20"],
        "Q2": ["750", "30"],
    }
    assert "Q2 is in €" in notes


def test_a_heading_over_several_values_names_each_of_them():
    html = "<table><tr><th>k<th colspan=3>Q2<tr><td>a<td>1<td>2<td>3<tr><td>b<td>4<td>5<td>6"

    assert list(read(html, HTML)[0]) == ["k", "Q2", "Q2_2", "Q2_3"]


def test_a_missing_amount_beside_a_currency_sign_is_null():
    html = "<table><tr><th>k<th colspan=2>Q2<tr><td>a<td>€<td>750<tr><td>b<td>€<td>n/a"

    assert read(html, HTML)[0]["Q2"] == ("BIGINT", ["750", None])


def test_numbers_in_heading_cells_are_names():
    assert list(read("<table><tr><th>k<th>1<th>5<tr><td>a<td>2<td>3", HTML)[0]) == ["k", "1", "5"]


def test_inner_tables_come_first_and_hidden_ones_last_and_each_has_its_title():
    def table(name, attributes="", cell="1"):
        return f"<table {attributes}><tr><th>{name}<th>n<tr><td>a<td>{cell}</table>"

    inner = table("inner").replace("<tr>", "<caption>Fees</caption><tr>", 1)
    html = f"<nav>{table('menu')}</nav>{table('tab', 'hidden')}<h2>Rates</h2>"
    html += table("outer", cell=inner) + "<table><tr><td>one<td>row</table>"

    outline = parse(html, HTML)[0].outline

    names = [(next(iter(table.columns)), table.title, table.layout) for table in outline.tables]
    assert names == [
        ("inner", "Fees", None),
        ("outer", "Rates", None),
        ("menu", None, None),
        ("tab", None, "The table is hidden."),
    ]
    assert outline.notes == ["Tables of prose or of one row are only in the text (2 cells)."]


def test_a_hidden_cell_below_a_merged_one_does_not_move_its_row():
    rows = '<tr><td rowspan="2">a<td>1<tr><td style="display: none">a<td>2<tr><td>b<td>3'

    columns, notes = read(f"<table><tr><th>k<th>n{rows}</table>", HTML)

    assert cells_of(columns) == {"k": ["a", "a", "b"], "n": ["1", "2", "3"]}
    assert "Hidden cells are left out (1 cell)." in notes


def test_a_hidden_column_is_kept():
    columns, notes = read("<table><tr><th hidden>id<th>k<tr><td hidden>7<td>a</table>", HTML)

    assert (cells_of(columns), notes) == ({"id": ["7"], "k": ["a"]}, "")
