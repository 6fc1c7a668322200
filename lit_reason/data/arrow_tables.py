"""Parquet files, and the Arrow batches that `datasets` gives."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from lit_reason.data.rows import MAX_FILE_BYTES, Row
from lit_reason.errors import UserError, require

BATCH_ROWS = 1024


def read_parquet(path: Path) -> Iterator[tuple[int, Row]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            size = sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
            require(size <= MAX_FILE_BYTES, f"{path} unpacks to more than {MAX_FILE_BYTES >> 30} GiB: split it")
            yield from number_rows(file.iter_batches(BATCH_ROWS))
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UserError(f"{path} is not a readable Parquet file ({error}): save or download it again") from error


def number_rows(batches: Iterable[Any]) -> Iterator[tuple[int, Row]]:
    return enumerate(chain.from_iterable(map(_rows, batches)), 1)


def _rows(batch: Any) -> list[Row]:
    columns = map(_values, batch.columns)
    return [dict(zip(batch.column_names, row, strict=True)) for row in zip(*columns, strict=True)]


def _values(column: Any) -> list[Any]:
    """A column as the values that JSON has."""
    import pyarrow
    from pyarrow import types

    if types.is_float32(column.type):  # widened directly, 0.1 would become 0.10000000149
        return column.cast(pyarrow.string()).cast(pyarrow.float64()).to_pylist()
    if types.is_temporal(column.type) or types.is_decimal(column.type):
        return column.cast(pyarrow.string()).to_pylist()
    if types.is_binary(column.type) or types.is_large_binary(column.type):  # some writers store text so
        return [value and value.decode(errors="surrogateescape") for value in column.to_pylist()]
    return column.to_pylist()
