"""The upgrade to format 3 corrects the media types that format 1 gave to artifacts."""

import gzip
import io
import random
import shutil
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import pandas
import psycopg
import pytest
import zstandard

from langchain_hivemem import TaskMemory
from langchain_hivemem.database.migrations import artifact_types
from langchain_hivemem.errors import StorageError
from tests.tables.files import docx, email, ods, outlook_message, pdf, xls, xlsx, zipped

CHUNK_SIZE = 65_536
UNKNOWN, ZIP, PDF = "application/octet-stream", "application/zip", "application/pdf"
PARQUET = "application/vnd.apache.parquet"
XLS = "application/vnd.ms-excel"
XLSX = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"
XLSM = "application/vnd.ms-excel.sheet.macroenabled.12"
ODS = "application/vnd.oasis.opendocument.spreadsheet"

OUTLOOK = "application/vnd.ms-outlook"
DOCX = "application/vnd.openxmlformats-officedocument.wordprocessingml.document"

SHEETS = {"Sales": [["k", "n"], ["a", 1], ["b", 2]]}
CSV = "k,n\na,1\nb,2\n"
HTML_TABLE = "<table><tr><th>k<th>n<tr><td>a<td>1<tr><td>b<td>2</table>"
PARQUET_FILE = pandas.DataFrame({"n": [1, 2]}).to_parquet()


class Format1:
    """The format 1 sample, to which a test adds artifacts before it is upgraded."""

    def __init__(self, location):
        self.location = location
        self.count = 0
        sample = Path(__file__).with_name("1")
        if isinstance(location, str):
            with psycopg.connect(location) as connection:
                connection.execute((sample / "postgres.sql").read_bytes())
        else:
            location.mkdir()
            shutil.copy(sample / "hivemem.db", location)

    def run(self, sql, *rows):
        if isinstance(self.location, str):
            with psycopg.connect(self.location) as connection:
                connection.cursor().executemany(sql.replace("?", "%s"), rows)
        else:
            with closing(sqlite3.connect(self.location / "hivemem.db")) as connection, connection:
                connection.executemany(sql, rows)

    def add(self, media_type, *, text=None, original=None):
        """Insert an artifact's row and chunks as format 1 did, and return its handle."""
        self.count += 1
        namespace = f"{self.count:032x}"
        size = len(text.encode() if original is None else original)
        characters = None if text is None else len(text)
        self.run(
            "INSERT INTO artifacts (namespace, memory, sealed, media_type, size, characters,"
            " has_original, created_at, used_at) VALUES (?, 'TaskMemory', 0, ?, ?, ?, ?, 0, 0)",
            (namespace, media_type, size, characters, int(original is not None)),
        )
        chunks = []
        for form, content in (("text", text or ""), ("original", original or b"")):
            for number, start in enumerate(range(0, len(content), CHUNK_SIZE)):
                piece = content[start : start + CHUNK_SIZE]
                data = piece.encode() if isinstance(piece, str) else piece
                compressed = zstandard.ZstdCompressor(write_checksum=True).compress(data)
                chunks.append((namespace, form, number, compressed))
        self.run("INSERT INTO artifact_chunks VALUES (?, ?, ?, ?)", *chunks)
        return f"hive://TaskMemory/{namespace}"

    def upgrade(self):
        return TaskMemory(self.location, embeddings=False)


@pytest.fixture
def old(location):
    return Format1(location)


def with_member(archive, size):
    """Return a zip archive with an additional member of random bytes."""
    file = io.BytesIO(archive)
    with zipfile.ZipFile(file, "a") as opened:
        opened.writestr("padding.bin", random.Random(0).randbytes(size))
    return file.getvalue()


def test_tables_with_a_wrong_type_get_the_right_one_and_can_be_queried(old):
    # The tag starts in the first chunk and ends in the second.
    long_page = "<div>".ljust(CHUNK_SIZE - 3, "é") + HTML_TABLE
    expected = {
        old.add(ZIP, original=xlsx(SHEETS)): XLSX,
        old.add(ZIP, original=with_member(xlsx(SHEETS), 3 * CHUNK_SIZE)): XLSX,
        old.add("text/csv", original=xlsx(SHEETS)): XLSX,
        old.add(XLSM, original=xlsx(SHEETS)): XLSM,
        old.add(UNKNOWN, original=xls(SHEETS)): XLS,
        old.add(ZIP, original=ods(SHEETS)): ODS,
        old.add(UNKNOWN, original=PARQUET_FILE): PARQUET,
        old.add(PARQUET, text=PARQUET_FILE.decode("latin-1"), original=PARQUET_FILE): PARQUET,
        old.add(XLS, text=CSV): "text/plain",
        old.add(XLS, text=CSV, original=CSV.encode("utf-16")): "text/plain",
        old.add(XLS, text=HTML_TABLE): "text/html",
        old.add("text/plain", text=f"<div>{HTML_TABLE}</div>"): "text/html",
        old.add("text/plain", text=long_page): "text/html",
        old.add("application/msword", text=HTML_TABLE): "text/html",
        old.add(ZIP, original=docx("Offer", SHEETS["Sales"])): DOCX,
        old.add("application/x-zip-compressed", original=zipped({"t.csv": CSV})): ZIP,
        old.add("text/csv", original=gzip.compress(CSV.encode())): "application/gzip",
        old.add(
            "text/plain", text=email("Hello", {"t.csv": CSV.encode()}).decode()
        ): "message/rfc822",
        old.add(UNKNOWN, original=outlook_message("Hi", "Hello", "t.csv", CSV.encode())): OUTLOOK,
    }

    with old.upgrade() as memory:
        assert {handle: memory.load(handle).media_type for handle in expected} == expected
        for handle in expected:
            assert memory.sql(handle, "SELECT sum(n) AS n FROM data") == [{"n": 3}]


def test_other_artifacts_keep_their_type(old):
    artifacts = [
        ("text/plain", {"text": ""}),
        ("text/plain", {"text": "<div>A page without a table</div>"}),
        ("text/plain", {"text": f"An example: {HTML_TABLE}"}),
        ("text/markdown", {"text": HTML_TABLE}),
        (ZIP, {"original": with_member(b"", 10)}),
        (UNKNOWN, {"original": b"PK\3\4"}),
        (UNKNOWN, {"original": b"PAR1\0\0"}),
        ("application/msword", {"original": xls(SHEETS)[:8] + bytes(500)}),
        ("image/png", {"original": PARQUET_FILE}),
        (PDF, {"original": b""}),
        (PDF, {"original": pdf("Revenue", "Costs")}),
    ]
    expected = {old.add(media_type, **content): media_type for media_type, content in artifacts}

    with old.upgrade() as memory:
        assert {handle: memory.load(handle).media_type for handle in expected} == expected
        pages = memory.sql(list(expected)[-1], "FROM lines WHERE text LIKE '[Page%'")
        assert len(pages) == 2


def test_damaged_artifacts_do_not_fail_the_upgrade(old):
    workbook = with_member(xlsx(SHEETS), 2 * CHUNK_SIZE)
    garbled, huge, incomplete, intact = (old.add(ZIP, original=workbook) for _ in range(4))
    garbled_text = old.add("text/plain", text=HTML_TABLE)
    header_of_a_huge_frame = b"\x28\xb5\x2f\xfd\xe0" + (2**60).to_bytes(8, "little")
    old.run(
        "UPDATE artifact_chunks SET data = ? WHERE namespace = ?",
        (b"not zstd", garbled[-32:]),
        (b"not zstd", garbled_text[-32:]),
        (header_of_a_huge_frame, huge[-32:]),
    )
    old.run("DELETE FROM artifact_chunks WHERE namespace = ? AND number > 0", (incomplete[-32:],))

    with old.upgrade() as memory:
        assert memory.load(intact).media_type == XLSX
        with pytest.raises(StorageError, match="damaged"):
            _ = memory.load(garbled).data


def test_the_upgrade_reads_only_the_ends_of_a_large_artifact(old, monkeypatch):
    old.add(ZIP, original=with_member(xlsx(SHEETS), 20 * CHUNK_SIZE))
    old.add(UNKNOWN, original=bytes(20 * CHUNK_SIZE))
    old.add("text/plain", text="A log line\n" * 2 * CHUNK_SIZE)
    numbers, read_chunk = set(), artifact_types._read_chunk

    def record_read(tx, artifact, form, number):
        numbers.add(number)
        return read_chunk(tx, artifact, form, number)

    monkeypatch.setattr(artifact_types, "_read_chunk", record_read)
    with old.upgrade() as memory:
        memory.artifacts()

    assert numbers == {0, 20}
