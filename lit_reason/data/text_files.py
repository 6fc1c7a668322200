"""A text file as lines, whatever its encoding and line ends."""

import gzip
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import chardet

from lit_reason.data.rows import MAX_ROW_CHARACTERS
from lit_reason.errors import UserError, require

# What Windows and spreadsheets write. Offering every code page makes short files ambiguous.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1255", "cp1256", "cp932", "cp949", "gb18030", "big5"),
)
_SAMPLE_BYTES = 2**21
_CURE = "name its encoding with --encoding (--data.encoding in commands that load a model)"


def detect_encoding(path: Path) -> tuple[str, list[str]]:
    """chardet's guess, with a warning if it is a code page."""
    with _open(path, "rb") as file:
        found = chardet.detect(file.read(_SAMPLE_BYTES), max_bytes=_SAMPLE_BYTES, include_encodings=_ENCODINGS)
    encoding = "utf-8" if found["encoding"] in (None, "ascii") else str(found["encoding"])
    warning = f"it is not UTF-8 and was read as {encoding}: if letters look wrong, {_CURE}"
    return encoding, [] if encoding.lower().startswith("utf") else [warning]


def read_lines(path: Path, encoding: str, limit: int = MAX_ROW_CHARACTERS) -> Iterator[str]:
    """Each line with `\\n` for its end. Bytes that are not text come as surrogates, and spoil only their own row."""
    try:
        with _open(path, "rt", encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
                require(len(line) <= limit, f"{path}: line {number} has more than {limit:,} characters: split its rows")
                yield line.removeprefix("\ufeff")  # joined files have a mark at each seam
    except (UnicodeError, LookupError) as error:
        raise UserError(f"{path} cannot be read as {encoding} text: {_CURE}") from error


def _open(path: Path, mode: str, **options: Any) -> IO[Any]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, mode, **options)
