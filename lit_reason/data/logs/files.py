"""Log files as a stream of exchanges. What cannot be used is counted, and the rest goes on."""

import glob
import json
import os
import re
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from lit_reason.data.cells import Unusable, is_total
from lit_reason.data.logs.formats import MISSHAPEN, UNKNOWN, Exchange, batch_half, exchanges_in
from lit_reason.data.rows import MAX_DOCUMENT_BYTES, Row, Skipped, Table, explained
from lit_reason.data.tables import open_table, without_gz
from lit_reason.data.text_files import detect_encoding, read_lines
from lit_reason.errors import UserError, require

Place = tuple[str, int]  # a file's name, and a line or a row in it
Rows = Iterable[tuple[Place, Row | None]]  # None for one that is damaged

_DAMAGED = "are damaged or cut short"
_LINES = (".jsonl", ".ndjson", ".log")
_MOST_WAITING = 100_000  # halves of batch entries. OpenAI's largest batch has 50,000 requests
_MOST_CHATS = 500_000
_LONGEST_LINE = 2**27  # characters. A request may hold images
_DECODER = json.JSONDecoder(strict=False)


@dataclass
class Skips:
    """How many entries were left out for each reason, and where the first of them is."""

    counts: Counter[str] = field(default_factory=Counter)
    firsts: dict[str, Place] = field(default_factory=dict)

    def add(self, reason: str, place: Place, count: int = 1) -> None:
        if count:
            self.counts[reason] += count
            self.firsts.setdefault(reason, place)

    def __str__(self) -> str:
        listed = ((reason, count, *self.firsts[reason]) for reason, count in self.counts.most_common())
        return "; ".join(f"{count:,} that {reason} (first at {name}:{line})" for reason, count, name, line in listed)


def log_files(names: Sequence[str | os.PathLike[str]]) -> list[Path]:
    """Each name is a file, a folder or a pattern. A file that is named twice is read once."""
    found: dict[Path, Path] = {}
    for name in (os.path.expanduser(name) for name in names):  # noqa: PTH111 (pathlib raises on an unknown ~user)
        paths = [Path(name)] if os.path.lexists(name) else sorted(map(Path, glob.glob(name)))  # noqa: PTH207
        files = [file for path in paths for file in (_inside(path) if path.is_dir() else [path])]
        require(files, f"there is no log at {name[:200]}: give a file, a folder of files or a pattern")
        found |= {file.resolve(): file for file in files}
    return list(found.values())


def rows_of(files: Iterable[Path], encoding: str | None) -> Rows:
    for path in files:
        with explained(f"cannot read {path}", "check the path, and that the file is whole and what its ending says"):
            yield from _rows(path, encoding)


def numbered(name: str, table: Table) -> Rows:
    """A spreadsheet may have headings such as `Prompt Tokens`, and a row of totals."""
    for entry in table.rows:
        if isinstance(entry, Skipped):
            yield (name, entry.line), None
            continue
        line, row = entry
        first, *others = row.values() or [""]
        if not is_total(str(first)) or any(re.search(r"[^\W\d]", str(cell or "")) for cell in others):
            headings = {
                key.lower().replace(" ", "_"): row[key] for key in row if isinstance(key, str) and key[:1].isupper()
            }
            yield (name, line), headings | row


def read_exchanges(rows: Rows, skips: Skips) -> Iterator[tuple[Place, Exchange]]:
    """Each row of a conversation may repeat its earlier turns, and those count once."""
    seen: set[int] = set()
    for place, row in _with_batches_joined(rows):
        try:
            if row is None:
                raise Unusable(_DAMAGED)
            exchanges = exchanges_in(row)
        except Unusable as reason:
            skips.add(str(reason), place)
        except MISSHAPEN:
            skips.add(UNKNOWN, place)
        else:
            for exchange in exchanges:
                if not (exchange.is_earlier and exchange.chat_hash in seen):
                    yield place, exchange
                seen.add(exchange.chat_hash)
            if len(seen) > _MOST_CHATS:
                seen.clear()


def _inside(folder: Path) -> list[Path]:
    files = (path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("."))
    return sorted(path for path in files if _suffix(path) in (*_LINES, ".json", ".csv", ".parquet"))


def _suffix(path: Path) -> str:
    """Also of a rotated file, such as `app.jsonl.2.gz`."""
    return Path(re.sub(r"(?<=\w)\.[\d_-]+$", "", without_gz(path).name)).suffix.lower()


def _rows(path: Path, encoding: str | None) -> Rows:
    """JSON Lines are read here, as `open_table` limits their size and unpacks a copy."""
    name = path.name
    require(path.is_file(), f"{path} is not a regular file: give the path of a saved file")
    if _suffix(path) in (*_LINES, ".json") and _has_lines(path, own := encoding or detect_encoding(path)[0]):
        lines = enumerate(read_lines(path, own, _LONGEST_LINE), 1)
        yield from (((name, number), _row(line)) for number, line in lines if not line.isspace())
        return
    yield from numbered(name, open_table(path, encoding=encoding))


def _has_lines(path: Path, encoding: str) -> bool:
    """Else it is one document: an array, or an object that may hold the entries in a list."""
    lines = read_lines(path, encoding, MAX_DOCUMENT_BYTES)
    first, second, *_ = *islice(filter(None, map(str.strip, lines)), 2), "", ""
    may_be_lines = _suffix(path) != ".json" or (second and first.endswith("}"))
    return not first or bool(may_be_lines and first != "{" and not first.startswith("["))


def _row(line: str) -> Row | None:
    with suppress(ValueError, RecursionError):
        row: Any = _DECODER.decode(line)
        return row if isinstance(row, dict) else None
    return None


def _with_batches_joined(rows: Rows) -> Rows:
    """A half whose other half never comes goes on alone."""
    waiting: OrderedDict[str, tuple[Place, Row]] = OrderedDict()
    repeated: set[str] = set()
    for place, row in rows:
        if not (row and (half := batch_half(row))):
            yield place, row
            continue
        key = str(row["custom_id"])
        other = waiting.pop(key, None)
        if other and batch_half(other[1]) != half:
            if key in repeated:
                raise UserError(
                    f"{place[0]}:{place[1]} could belong to several requests or responses with its custom_id: "
                    "give each batch's output and error files right after its input file"
                )
            yield place, other[1] | {name: cell for name, cell in row.items() if cell}
            continue
        waiting[key] = place, row
        if other:
            repeated.add(key)
            yield other
        if len(waiting) > _MOST_WAITING:
            oldest = next(iter(waiting))
            repeated.discard(oldest)
            yield waiting.pop(oldest)
    yield from waiting.values()
