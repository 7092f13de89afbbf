"""Reads the rows of a Parquet file as records, a few at a time."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from dsv3.errors import require
from dsv3.files import file_error, printable, refuse_lfs_pointer

SUFFIXES = (".parquet", ".pq")
_ROWS_AT_ONCE = 256


def is_parquet(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return path.suffix.lower() in SUFFIXES or file.read(5) == b"PAR1\x15"
    return False


def parquet_records(path: Path, wanted: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Yields each row's place and its `wanted` columns. The others' values are None."""
    purpose = f"Reading {printable(path)}"
    arrow, parquet = (require(name, "parquet", purpose) for name in ("pyarrow", "pyarrow.parquet"))
    number = 0
    try:
        with path.open("rb") as file:
            refuse_lfs_pointer(path, file.read(64))
            table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            names = table.schema_arrow.names
            if not (columns := [name for name in names if name in wanted]):
                columns = names  # The refusal of the first row then lists them.
            for rows in table.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False):
                for row in rows.to_pylist(maps_as_pydicts="lossy"):
                    number += 1
                    record = {name: _without_nulls(value) for name, value in row.items()}
                    yield f"row {number}", dict.fromkeys(names) | record
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        place = f"{path}, after row {number}" if number else path
        cause = f"not a whole Parquet file ({str(error).strip().rstrip('.')})."
        raise file_error(place, f"{cause} If it was cut off, copy or download it again.") from None


def _without_nulls(value: Any) -> Any:
    """A column of objects gives each the keys of all, so one tool would get another's arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
