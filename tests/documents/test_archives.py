"""gzip, zip and tar files of the other formats."""

import gzip
import io
import tarfile
import zipfile

import pandas
import pytest

from langchain_hivemem.documents import archives
from langchain_hivemem.tables.schema import TableError
from tests.tables.files import docx, email, pdf, xlsx, zipped
from tests.tables.reading import parse_file

ROWS = [["k", "n"], ["a", 1], ["b", 2]]
CSV = b"k,n\na,1\nb,2\n"
FILES = {
    "t.csv": CSV,
    "utf-16.txt": CSV.decode().replace(",", "\t").encode("utf-16"),
    "column.csv": b"n\n1\n2\n",
    "t.jsonl": b'{"n": 1}\n{"n": 2}\n',
    "t.xml": b"<rows><row><n>1</n></row><row><n>2</n></row></rows>",
    "t.html": b"<table><tr><th>k<th>n<tr><td>a<td>1<tr><td>b<td>2</table>",
    "t.xlsx": xlsx({"S": ROWS}),
    "t.docx": docx("Offer", ROWS),
    "t.parquet": pandas.DataFrame({"n": [1, 2]}).to_parquet(),
    "t.eml": email("Hello", {"t.csv": CSV}),
    "t.csv.gz": gzip.compress(CSV),
    "t.zip": zipped({"t.csv": CSV}),
}


def tarred(files):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as tar:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return file.getvalue()


def gzipped(files):
    return gzip.compress(*files.values())


@pytest.mark.parametrize("pack", [gzipped, zipped, tarred])
@pytest.mark.parametrize("name", FILES)
def test_a_packed_file_gives_its_table(name, pack):
    [table] = parse_file(pack({name: FILES[name]}))[1]

    assert table["n"] == ("BIGINT", ["1", "2"])


def test_a_gzip_file_keeps_its_pages_and_a_log_in_one_is_only_text():
    log = "12:00 the first job has started\n12:01 the disk is nearly full\n"
    parsed, tables = parse_file(gzip.compress(log.encode()))

    assert (parsed.text, tables) == (log, [])
    assert len(parse_file(gzip.compress(pdf("One", "Two")))[0].outline.pages) == 2


def test_each_file_of_a_zip_is_a_table_or_text_or_is_named_as_unreadable():
    files = {
        "2023/sales.csv": CSV,
        "2024/sales.csv": "k;n\nKöln;3\n".encode("cp1252"),
        "__MACOSX/2023/._sales.csv": b"\0\5",
        "empty/": b"",
        "README.txt": b"The figures are final.",
        "ragged.csv": CSV + b"c,3,4\n",
        "old.xlsx": FILES["t.xlsx"][:3000],
    }

    parsed, _ = parse_file(zipped(files))

    assert [(table.label, table.source) for table in parsed.outline.tables] == [
        ("2023_sales", "file 2023/sales.csv"),
        ("2024_sales", "file 2024/sales.csv"),
    ]
    assert "[File README.txt]\nThe figures are final.\n" in parsed.text
    unread, guess, ragged, listing = parsed.outline.notes
    assert unread == "Not read: old.xlsx (it is damaged, or is not a workbook)."
    assert guess == "In 2024/sales.csv: It is read as Windows-1252, which is a guess."
    assert ragged.startswith("In ragged.csv: It cannot be queried: line 4 has 3 cells")
    assert listing.startswith("It holds 5 files")


def with_password(archive):
    start = archive.index(b"PK\1\2") + 8
    return archive[:start] + b"\1" + archive[start + 1 :]


def nested(depth):
    return gzip.compress(nested(depth - 1)) if depth else CSV


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (gzip.compress(CSV * 99)[:-12], "damaged, or is not a gzip file"),
        (zipped({"t.csv": CSV})[:-30], "damaged, or is not a zip file"),
        (gzip.compress(gzip.decompress(tarred({"t.csv": CSV * 99}))[:900]), "not a tar file"),
        (with_password(zipped({"t.csv": CSV})), "locked with a password"),
        (zipped({}), "holds no files"),
        (gzip.compress(bytes(100_001)), "more than 100,000 bytes"),
        (zipped({"a": bytes(60_000), "b": bytes(60_000)}), "more than 100,000 bytes"),
        (zipped(dict.fromkeys(map(str, range(2001)), b"")), "more than 2,000 files"),
        (nested(7), "packed more than 6 times"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_archive_is_refused_with_its_cause(monkeypatch, data, cause):
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 100_000)

    with pytest.raises(TableError, match=cause) as raised:
        parse_file(data)
    assert cause in raised.value.safe_message


def test_archives_inside_an_archive_share_its_limit(monkeypatch):
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 100_000)
    inner = gzip.compress(b"k,n\n" + b"a,1\n" * 15_000)

    parsed, tables = parse_file(zipped({"a.csv.gz": inner, "b.csv.gz": inner}))

    assert len(tables) == 1
    assert "b.csv.gz (it expands to more than 100,000 bytes" in parsed.outline.notes[0]


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_damaged_member_gets_the_same_refusal_with_each_compression_method(method):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        archive.writestr("t.csv", CSV * 9)
    data = bytearray(file.getvalue())
    data[48] ^= 255

    with pytest.raises(TableError, match="it is damaged"):
        parse_file(bytes(data))
