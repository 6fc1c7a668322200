"""A text file as lines, whatever its encoding and line ends."""

import codecs
from collections.abc import Iterator
from pathlib import Path

from lit_reason.data.rows import MAX_ROW_CHARACTERS
from lit_reason.errors import UserError

# What Windows and spreadsheets write. Offering every code page makes short files ambiguous.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1255", "cp1256", "cp932", "cp949", "gb18030", "big5"),
)
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_SAMPLE_BYTES = 2**16


def find_encoding(path: Path) -> str:
    sample = _telling_bytes(path)
    lines = sample.splitlines()
    is_wide = b"\0" in sample[:4] or sample.startswith(_WIDE_MARKS)
    # A few damaged lines do not make UTF-8 a code page: that would garble all the others.
    if not is_wide and 2 * sum(map(_is_utf8, lines)) >= len(lines):
        return "utf-8"
    import chardet

    return chardet.detect(sample, include_encodings=_ENCODINGS)["encoding"] or "utf-8"


def _telling_bytes(path: Path) -> bytes:
    """The start of a file of wide characters; else the first lines that are not ASCII, however late they come."""
    sample = b""
    with path.open("rb") as file:
        start = file.peek()[:4]
        if b"\0" in start or start.startswith(_WIDE_MARKS):
            return file.read(_SAMPLE_BYTES)
        while len(sample) < _SAMPLE_BYTES and (block := file.read(2**20) + file.readline(MAX_ROW_CHARACTERS)):
            if not block.isascii():
                sample += b"".join(line for line in block.splitlines(keepends=True) if not line.isascii())
    return sample


def _is_utf8(line: bytes) -> bool:
    try:
        line.decode()
    except UnicodeDecodeError:
        return False
    return True


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Each line with `\\n` for its end. Bytes that are not text come as surrogates, and spoil only their own row."""
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        try:
            for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_ROW_CHARACTERS:
                    raise UserError(
                        f"{path}: line {number} has more than {MAX_ROW_CHARACTERS:,} characters: put one row on a line"
                    )
                yield line.removeprefix("\ufeff")  # joined files have a mark at each seam
        except UnicodeError as error:
            raise UserError(f"{path} is not {encoding} text throughout: save it as UTF-8") from error
