"""Parquet files and Arrow tables, whose columns have types."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from d3gen.errors import InputError
from d3gen.problems.columns import SAMPLE_ROW_COUNT, ColumnResolver
from d3gen.problems.source import Rows

BATCH_SIZE = 4096


def _convert_column(column: pa.Array) -> list:
    if pa.types.is_float32(column.type):  # widened directly, 0.1 would read 0.10000000149011612
        column = column.cast(pa.string()).cast(pa.float64())
    return column.to_pylist()


def _list_text_columns(schema: pa.Schema) -> list[str]:
    """The uniquely named columns of strings, or of lists of strings."""
    return [
        field.name
        for field in schema
        if getattr(field.type, "value_type", field.type) in (pa.string(), pa.large_string())
        and schema.names.count(field.name) == 1
    ]


def _read_batches(
    batches: Iterable[pa.RecordBatch], names: list[str], location: str, samples: list[dict[str, Any]]
) -> Rows:
    """`samples` holds further cells of the first rows."""
    number = 0
    for batch in batches:
        for cells in zip(*(_convert_column(batch[name]) for name in names), strict=True):
            number += 1
            row = dict(zip(names, cells, strict=True))
            yield f"{location}, row {number}", samples[number - 1] | row if number <= len(samples) else row


def read_table(table: pa.Table, location: str, resolver: ColumnResolver) -> Rows:
    names = resolver.select_keys(table.column_names, location)
    samples = table.select(_list_text_columns(table.schema)).slice(0, SAMPLE_ROW_COUNT).to_pylist()
    return _read_batches(table.select(names).to_batches(BATCH_SIZE), names, location, samples)


def read_parquet(path: Path, resolver: ColumnResolver) -> Rows:
    """After the first rows, only the columns in use are read: others often hold long model outputs."""
    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            names = resolver.select_keys(file.schema_arrow.names, str(path))
            head = next(
                file.iter_batches(SAMPLE_ROW_COUNT, columns=_list_text_columns(file.schema_arrow)), None
            )
            samples = head.to_pylist() if head else []
            yield from _read_batches(file.iter_batches(BATCH_SIZE, columns=names), names, str(path), samples)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read {path} as Parquet: {error}") from error
