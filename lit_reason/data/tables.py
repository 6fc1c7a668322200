"""Any supported table file as numbered rows."""

import gzip
import shutil
import tempfile
import weakref
from collections.abc import Collection
from pathlib import Path

from lit_reason.data.arrow_tables import read_parquet
from lit_reason.data.delimited import read_delimited
from lit_reason.data.json_files import read_json
from lit_reason.data.rows import MAX_DOCUMENT_BYTES, MAX_FILE_BYTES, Table, explained
from lit_reason.data.text_files import detect_encoding
from lit_reason.data.workbooks import read_workbook
from lit_reason.errors import require

_JSON, _DELIMITED = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv", ".txt")
_PARQUET, _WORKBOOK = (".parquet", ".pq"), (".xlsx", ".xlsm")
SUFFIXES = (*_JSON, *_DELIMITED, *_PARQUET, *_WORKBOOK)


def open_table(path: Path, part: str | None = None, named: Collection[str] = (), encoding: str | None = None) -> Table:
    """`part` is a workbook's sheet or a JSON document's list. The columns in `named` help to find the header."""
    with explained(f"cannot read {path}", "check the path, and that the file is what its ending says"):
        if without_gz(path).suffix.lower() in SUFFIXES and path != without_gz(path):
            return _open_gzipped(path, part, named, encoding)
        size, suffix = path.stat().st_size, path.suffix.lower()
        require(path.is_file(), f"{path} is not a regular file: give the path of a saved file")
        require(suffix in SUFFIXES, f"{path} is not a kind of file that can be read: save it as {', '.join(SUFFIXES)}")
        require(size <= MAX_FILE_BYTES, f"{path} is larger than {MAX_FILE_BYTES >> 30} GiB: split it")
        require(
            part is None or suffix in _JSON + _WORKBOOK,
            f"{path} has no parts, such as sheets, to choose from: remove ':{part}'",
        )
        if suffix in _WORKBOOK:
            return Table(read_workbook(path, part, named))
        if suffix in _PARQUET:
            return Table(read_parquet(path), pads=True)
        encoding, notes = (encoding, []) if encoding else detect_encoding(path)
        if suffix in _JSON:
            return Table(*read_json(path, encoding, part), notes)
        return Table(read_delimited(path, encoding, named), "line", notes)


def without_gz(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


def _open_gzipped(path: Path, part: str | None, named: Collection[str], encoding: str | None) -> Table:
    """The readers go over a file more than once, so it is unpacked to one that lasts as long as the table."""
    require(path.is_file(), f"{path} is not a file: check the path")
    folder = tempfile.mkdtemp(prefix="lit-reason-")
    unpacked = Path(folder, without_gz(path).name)
    try:
        with gzip.open(path) as source, unpacked.open("wb") as copy:
            while chunk := source.read(2**20):
                copy.write(chunk)
                require(copy.tell() <= MAX_DOCUMENT_BYTES, f"{path} holds more than 1 GiB: unpack it yourself")
        table = open_table(unpacked, part, named, encoding)
    except BaseException:
        shutil.rmtree(folder)
        raise
    weakref.finalize(table, shutil.rmtree, folder, ignore_errors=True)
    return table
