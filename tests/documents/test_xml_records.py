"""The records in XML."""

import pytest

from langchain_hivemem.tables.formats import XML, detect_text_type
from langchain_hivemem.tables.schema import TableError
from tests.tables.reading import cells_of, parse_file

FORMS = {
    "elements": "<a><r><k>ö</k><n>1</n></r><r><k>b</k><n>2</n></r></a>",
    "a title": "<a>Report<r><k>ö</k><n>1</n></r><r><k>b</k><n>2</n></r></a>",
    "attributes": '<a><r k="ö" n="1"/><r k="b" n="2"/></a>',
    "text": '<a><n k="ö">1</n><n k="b">2</n></a>',
    "nested values": "<a><b><r><x><k>ö</k></x><n>1</n></r><r><x><k>b</k></x><n>2</n></r></b></a>",
    "named fields": '<a><r><field name="k">ö</field><field name="n">1</field></r>'
    '<r><field name="k">b</field><field name="n">2</field></r></a>',
    "namespaces": '<?xml version="1.0"?>\n<p:a xmlns:p="urn:p" xmlns="urn:q"><!-- rows -->\n'
    "<r>\n <k><![CDATA[ö]]></k>\n <n> 1 </n>\n</r><r><k>b</k><n>2</n></r></p:a>\n",
    "a root named table": '<?xml version="1.0"?><table><r k="ö" n="1"/><r k="b" n="2"/></table>',
    "no declaration": '<table>\n<r k="ö" n="1"/><r k="b" n="2"/></table>',
    "a schema": '<a xmlns:xs="http://www.w3.org/2001/XMLSchema"><xs:schema><xs:element name="k"/>'
    '<xs:element name="n"/></xs:schema><r k="ö" n="1"/><r k="b" n="2"/></a>',
}
EXPECTED = {"k": ("VARCHAR", ["ö", "b"]), "n": ("BIGINT", ["1", "2"])}


@pytest.mark.parametrize("form", FORMS)
def test_records_are_a_typed_table(form):
    assert detect_text_type(FORMS[form]) == XML
    assert parse_file(FORMS[form].encode())[1] == [EXPECTED]


def test_records_inside_records_are_a_table_that_can_be_joined():
    xml = b"""<export next="c2"><orders>
        <order id="7"><buyer><name>Ann</name></buyer><seller><name>Eve</name></seller>
            <lines><line sku="a">1</line><line sku="b">2</line></lines></order>
        <order id="9"><buyer><name>Bob</name></buyer><note>Leave it <b>outside</b></note>
            <lines><line sku="c">3</line></lines></order></orders></export>"""

    parsed, (orders, lines) = parse_file(xml)

    assert cells_of(orders) == {
        "id": ["7", "9"],
        "buyer_name": ["Ann", "Bob"],
        "seller_name": ["Eve", None],
        "order_row": ["1", "2"],
        "note": [None, "Leave it outside"],
    }
    assert cells_of(lines) == {
        "order_row": ["1", "1", "2"],
        "sku": ["a", "b", "c"],
        "line": ["1", "2", "3"],
    }
    first, second = parsed.outline.tables
    assert (first.beside, second.name) == ('next: "c2"', "line")


def test_a_single_record_has_the_same_columns_as_several():
    [table] = parse_file(b"<a><r><k>b</k><n>2</n></r></a>")[1]

    assert cells_of(table) == {"k": ["b"], "n": ["2"]}


def test_a_workbook_in_excels_xml_format_is_read_as_sheets():
    xml = b"""<?xml version="1.0"?><Workbook xmlns="urn:schemas-microsoft-com:office:spreadsheet"
        xmlns:ss="urn:schemas-microsoft-com:office:spreadsheet"><Worksheet ss:Name="Sales"><Table>
        <Row><Cell><Data>k</Data></Cell><Cell><Data>m</Data></Cell><Cell><Data>n</Data></Cell></Row>
        <Row><Cell><Data>a</Data></Cell><Cell ss:Index="3"><Data>5</Data></Cell></Row>
        </Table></Worksheet></Workbook>"""

    parsed, [table] = parse_file(xml)

    assert (parsed.outline.tables[0].label, cells_of(table)) == (
        "Sales",
        {"k": ["a"], "m": [None], "n": ["5"]},
    )


LAUGHS = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(10))


@pytest.mark.parametrize(
    ("xml", "cause"),
    [
        ("<a>\n<r></a>", "mismatched tag on line 2"),
        ("<a><r>1</r><r>", "not valid XML"),
        (f'<!DOCTYPE a [<!ENTITY e0 "ha">{LAUGHS}]><a>&e10;</a>', "amplification"),
        ('<!DOCTYPE a [<!ENTITY e SYSTEM "other.txt">]><a>&e;</a>', "undefined entity"),
        ("<a>" * 200 + "</a>" * 200, "nested more than 100"),
    ],
    ids=lambda value: value[:20],
)
def test_broken_xml_is_refused_with_its_cause(xml, cause):
    with pytest.raises(TableError, match=cause):
        parse_file(f'<?xml version="1.0"?>{xml}'.encode())


def test_text_that_only_starts_with_a_tag_is_not_xml():
    assert (
        detect_text_type("<result>ok</result> That went well.\n" + "More.\n" * 99) == "text/plain"
    )


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ('<r p:id="1" id="2"/>', {"id": "1", "id_2": "2"}),
        ('<r><net value="1"/><tax value="2"/></r>', {"net_value": "1", "tax_value": "2"}),
        ('<r><d>See <a href="x.pdf">this</a></d></r>', {"d": "See this (href: x.pdf)"}),
    ],
)
def test_every_attribute_is_kept_under_a_name_that_tells_it_apart(record, expected):
    _, [table] = parse_file(f'<a xmlns:p="urn:p">{record * 2}</a>'.encode())

    assert {name: cells[0] for name, cells in cells_of(table).items()} == expected


def test_a_record_with_text_before_its_elements_keeps_its_values_apart():
    data = b"<a><r>Ann<age>3</age><pay>40</pay></r><r>Bob<age>5</age><pay>60</pay></r></a>"

    assert cells_of(parse_file(data)[1][0]) == {
        "r": ["Ann", "Bob"],
        "age": ["3", "5"],
        "pay": ["40", "60"],
    }
