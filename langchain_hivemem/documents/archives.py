"""Unpack gzip, zip and tar files, within a limit on what they expand to."""

import gzip
import io
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath

from langchain_hivemem.documents.document import (
    LOCKED_MESSAGE,
    Document,
    DocumentError,
    File,
    check_size,
    damaged,
)

MAX_UNPACKED_BYTES = 250_000_000
MAX_FILES = 2000

_ARCHIVE_ERRORS = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    OSError,
    UnicodeDecodeError,
)
_ENCRYPTED_FLAG = 1


class Unpacker:
    """Unpacks the archives of one artifact. Archives inside others count toward the same limits."""

    def __init__(self) -> None:
        self._size = 0
        self._file_count = 0

    def gunzip(self, data: bytes) -> bytes:
        with reading_archive("a gzip file"), gzip.open(io.BytesIO(data)) as file:
            content = file.read(max(MAX_UNPACKED_BYTES - self._size, 0) + 1)
        self._add(len(content), file_count=0)
        return content

    def unzip(self, data: bytes) -> Document:
        with reading_archive("a zip file"), zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = [
                member
                for member in archive.infolist()
                if not member.filename.endswith("/") and _is_content(member.filename)
            ]
            if any(member.flag_bits & _ENCRYPTED_FLAG for member in members):
                raise DocumentError(LOCKED_MESSAGE)
            # `zipfile` never returns more than the size that a member declares.
            self._add(sum(member.file_size for member in members), len(members))
            return _as_document([File(member.filename, archive.read(member)) for member in members])

    def untar(self, data: bytes) -> Document:
        files = []
        with (
            reading_archive("a tar file"),
            tarfile.open(fileobj=io.BytesIO(data), mode="r:") as tar,
        ):
            for member in tar:
                if member.isfile() and _is_content(member.name):
                    # The other members were counted with the tar file itself.
                    self._add(member.size if member.issparse() else 0, file_count=1)
                    content = tar.extractfile(member)
                    files.append(File(member.name, content.read() if content else b""))
        return _as_document(files)

    def _add(self, size: int, file_count: int) -> None:
        self._size += size
        self._file_count += file_count
        check_size(self._size, MAX_UNPACKED_BYTES, "bytes")
        check_size(self._file_count, MAX_FILES, "files")


def open_package(data: bytes, kind: str, max_xml_bytes: int) -> zipfile.ZipFile:
    """Open the zip file that an Office document is, unless its XML expands past a limit."""
    with reading_archive(kind):
        package = zipfile.ZipFile(io.BytesIO(data))
    members = [member for member in package.infolist() if "/media/" not in member.filename]
    check_size(sum(member.file_size for member in members), max_xml_bytes, "bytes")
    return package


@contextmanager
def reading_archive(kind: str) -> Iterator[None]:
    """Turn the errors of a damaged archive into `DocumentError`."""
    try:
        yield
    except _ARCHIVE_ERRORS:
        raise damaged(kind) from None
    except NotImplementedError:
        raise DocumentError(
            "it uses a compression method that cannot be read; zip it again with Deflate"
        ) from None


def _as_document(files: list[File]) -> Document:
    if not files:
        raise DocumentError("it holds no files")
    return Document("", files=files)


def _is_content(name: str) -> bool:
    """Return whether a member is a user's file, and not one that a file manager added."""
    path = PurePosixPath(name)
    is_metadata = path.name.startswith("._") or path.name in (".DS_Store", "Thumbs.db")
    return not is_metadata and "__MACOSX" not in path.parts
