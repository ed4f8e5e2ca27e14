"""The tables of pandas, Polars and Arrow as text and as Parquet. None is a dependency."""

import csv
import io
from datetime import timedelta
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
    rows = _table(frame).to_dicts() if library == "polars" else frame.to_pylist()
    text = io.StringIO()
    names = _table(frame).columns if library == "polars" else frame.schema.names
    writer = csv.DictWriter(text, names, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def frame_as_parquet(frame: Any) -> bytes:
    """Return a frame with its own types, or raise `ArgumentError` if Parquet cannot hold them.

    Parquet would hold a duration as a number with no unit, so `took` becomes `took_seconds`.
    """
    write = {"pandas": _write_pandas, "polars": _write_polars}.get(
        _library(frame) or "", _write_arrow
    )
    try:
        write(_table(frame), file := io.BytesIO())
    except Exception as error:  # Each library has its own, and pandas needs pyarrow for this.
        raise ArgumentError(f"the table cannot be written as Parquet: {error}") from error
    return file.getvalue()


def _write_pandas(frame: Any, file: io.BytesIO) -> None:
    import pyarrow  # type: ignore[import-untyped]

    frame = frame.reset_index(drop=not _has_labels(frame), allow_duplicates=True)
    levels = (name if isinstance(name, tuple) else (name,) for name in frame.columns)
    frame = frame.set_axis(distinct_names([" ".join(map(str, one)) for one in levels]), axis=1)
    _write_arrow(pyarrow.Table.from_pandas(frame, preserve_index=False), file)


def _write_polars(frame: Any, file: io.BytesIO) -> None:
    import polars

    durations = [name for name, kind in frame.schema.items() if kind == polars.Duration]
    frame = frame.with_columns(polars.col(durations).dt.total_microseconds() / 1e6)
    frame.rename({name: f"{name}_seconds" for name in durations}).write_parquet(file)


def _write_arrow(frame: Any, file: io.BytesIO) -> None:
    import pyarrow
    from pyarrow import compute, parquet

    table = pyarrow.table(frame)
    for position, field in enumerate(table.schema):
        if pyarrow.types.is_duration(field.type):
            seconds = compute.divide(table[position], pyarrow.scalar(timedelta(seconds=1)))
            table = table.set_column(position, f"{field.name}_seconds", seconds)
    parquet.write_table(table, file)


def _library(value: object) -> str | None:
    for kind in type(value).__mro__:
        if kind.__name__ in _FRAMES.get(library := kind.__module__.partition(".")[0], ()):
            return library
    return None


def _table(frame: Any) -> Any:
    return frame.to_frame() if hasattr(type(frame), "to_frame") else frame


def _has_labels(frame: Any) -> bool:
    """Say whether a pandas index holds more than the rows' numbers."""
    return any(frame.index.names) or not frame.index.equals(frame.reset_index(drop=True).index)
