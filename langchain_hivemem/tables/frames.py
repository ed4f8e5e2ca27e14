"""The tables of pandas, Polars and Arrow as text and as Parquet. None of these is imported here."""

import io
from typing import Any

from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.tables.names import distinct_names

_FRAMES = {
    "pandas": {"DataFrame", "Series"},
    "polars": {"DataFrame", "Series"},
    "pyarrow": {"Table", "RecordBatch"},
}


def is_frame(value: object) -> bool:
    """Say whether a value is a table whose `str` leaves out most of its rows."""
    return _library(value) is not None


def frame_as_csv(frame: Any) -> str:
    library = _library(frame)
    if library == "pandas":
        return str(frame.to_csv(index=_has_labels(frame), lineterminator="\n"))
    # Neither of the others writes lists or structs as CSV.
    import csv

    rows = _table(frame).to_dicts() if library == "polars" else frame.to_pylist()
    text = io.StringIO()
    names = _table(frame).columns if library == "polars" else frame.schema.names
    writer = csv.DictWriter(text, names, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def frame_as_parquet(frame: Any) -> bytes:
    """Return a frame with its own types, or raise `ArgumentError` if Parquet cannot hold them."""
    library, file = _library(frame), io.BytesIO()
    try:
        if library == "pandas":
            _flat(frame).to_parquet(file, index=False)
        elif library == "polars":
            _table(frame).write_parquet(file)
        else:
            import pyarrow.parquet  # type: ignore[import-untyped]

            pyarrow.parquet.write_table(pyarrow.table(frame), file)
    except Exception as error:  # Each library has its own, and pandas needs pyarrow for this.
        raise ArgumentError(f"the table cannot be written as Parquet: {error}") from error
    return file.getvalue()


def _library(value: object) -> str | None:
    for kind in type(value).__mro__:
        if kind.__name__ in _FRAMES.get(library := kind.__module__.partition(".")[0], ()):
            return library
    return None


def _table(frame: Any) -> Any:
    return frame.to_frame() if hasattr(type(frame), "to_frame") else frame


def _has_labels(frame: Any) -> bool:
    """Say whether a pandas index holds more than the rows' numbers."""
    return any(frame.index.names) or frame.index.dtype.kind != "i"


def _flat(frame: Any) -> Any:
    """Return a pandas table with its index as columns, and one distinct name for each column."""
    frame = _table(frame)
    frame = frame.reset_index(drop=not _has_labels(frame), allow_duplicates=True)
    levels = (name if isinstance(name, tuple) else (name,) for name in frame.columns)
    return frame.set_axis(distinct_names([" ".join(map(str, one)) for one in levels]), axis=1)
