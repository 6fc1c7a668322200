"""Any source as a log, and whether it has golds."""

import glob
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from lit_reason.data import names
from lit_reason.data.cells import whole_text
from lit_reason.data.chats import turns_of
from lit_reason.data.columns import Column
from lit_reason.data.layout import Layout
from lit_reason.data.logs.files import Rows, log_files, rows_of
from lit_reason.data.logs.formats import batch_half, is_api_log, is_chat
from lit_reason.data.rows import Row, Skipped
from lit_reason.data.sources import OpenSource, parse_source, safe_name
from lit_reason.data.tables import without_gz
from lit_reason.errors import UserError

_FIRST_ROWS = 50
_GOLDS = frozenset().union(*names.ANSWER[:5])
# Words in the name of a column that may hold golds, or what another task needs in their place.
_GOLD_WORDS = ("answer", "gold", "truth", "label", "expect", "result", "correct", "reference", "test", "rubric")


@dataclass(frozen=True)
class Files:
    """Several files that are one log, as a batch's input and output are."""

    names: tuple[str, ...]


@dataclass(frozen=True)
class OpenLog:
    name: str
    count: int | None  # the K of `[:K]`
    rows: Rows


def open_log(source: Any, training: bool, named: dict[str, str | None], encoding: str | None) -> OpenLog:
    """A table of questions is a log too, and may have a column of responses. `named` is as in `OpenSource`."""
    local = _as_files(source, encoding)
    if local and _are_logged(_first_rows(local.rows), named):
        return _as_files(source, encoding) or local
    opened = OpenSource(source, named, training, encoding)
    if not _are_logged(opened.columns.sample, named):
        return OpenLog(opened.name, opened.count, _as_requests(opened))
    rows = (
        ((opened.name, entry.line), None) if isinstance(entry, Skipped) else ((opened.name, entry[0]), entry[1])
        for entry in opened.columns.table.rows
    )
    return OpenLog(opened.name, opened.count, rows)


def is_raw_log(source: Any, encoding: str | None) -> bool:
    """Whether it has an API's requests or responses, and no golds beside them."""
    rows = _sample(source, encoding)
    return _mostly(is_api_log, rows) and not _keys(rows) & _GOLDS


def lacks_golds(source: Any, encoding: str | None) -> bool:
    """Whether it is a raw log, or else chats or questions with no column that could hold golds."""
    rows = _sample(source, encoding)
    keys = _keys(rows)
    may_be_golds = keys & (_GOLDS | names.ANSWER[-1]) or any(word in key for key in keys for word in _GOLD_WORDS)
    return is_raw_log(source, encoding) or (bool(keys & names.ALL_QUESTION) and not may_be_golds)


def is_half_of_batch(source: Any, encoding: str | None) -> bool:
    rows = _sample(source, encoding)
    return bool(rows) and None not in (halves := set(map(batch_half, rows))) and len(halves) == 1


def _sample(source: Any, encoding: str | None) -> list[Row]:
    """Nothing is downloaded to tell, and a fault is left for the full reading to report."""
    if isinstance(source, list | tuple):
        return [row for row in source[:_FIRST_ROWS] if isinstance(row, dict)]
    with suppress(UserError):
        return _first_rows(local.rows) if (local := _as_files(source, encoding)) else []
    return []


def _first_rows(rows: Rows) -> list[Row]:
    return [row for _, row in islice(rows, _FIRST_ROWS) if row]


def _keys(rows: Sequence[Row]) -> set[str]:
    """Of the columns, and of the fields in which verl keeps its golds."""
    keys = {names.column_key(str(name)) for row in rows for name in row}
    return keys | ({"groundtruth"} if "rewardmodel" in keys else set())


def _mostly(test: Any, rows: Sequence[Row]) -> bool:
    return 2 * sum(map(test, rows)) > len(rows)


def _are_logged(rows: Sequence[Row], named: dict[str, str | None]) -> bool:
    """Rows of an API are read as such, whatever columns the user names."""
    return any(map(is_api_log, rows)) or (any(map(is_chat, rows)) and not any(named.values()))


def _as_files(source: Any, encoding: str | None) -> OpenLog | None:
    """None for a benchmark, a Hub id, a saved Dataset, a sheet, or rows in memory."""
    if isinstance(source, Files):
        files = log_files(source.names)
        return OpenLog(safe_name(without_gz(files[0]).stem), None, rows_of(files, encoding))
    if not isinstance(source, str | os.PathLike):
        return None
    location, parts, count = parse_source(os.fspath(source))
    path = Path(os.path.abspath(os.path.expanduser(location)))  # noqa: PTH100, PTH111 (as in `sources`)
    is_dataset = any(os.path.lexists(path / name) for name in ("state.json", "dataset_dict.json"))
    if parts or is_dataset or not (os.path.lexists(path) or glob.glob(str(path))):  # noqa: PTH207
        return None
    name = safe_name(path.name if path.is_dir() else without_gz(path).stem)
    return OpenLog(name, count, rows_of(log_files([location]), encoding))


def _as_requests(opened: OpenSource) -> Iterator[tuple[tuple[str, int], Row | None]]:
    columns = opened.columns
    if columns.absent:
        raise columns.missing(next(iter(columns.absent)))
    layout = Layout(columns, None)
    replies: Column = columns.find("answer", (names.MODEL_OUTPUT,))
    for line, row, problem in layout.read():
        if isinstance(problem, Skipped):
            yield (opened.name, line), None
            continue
        cell = replies(row)
        reply = turns[-1] if (turns := turns_of(cell)) else {"role": "assistant", "content": whole_text(cell)}
        request = {"model": row.get("model"), "messages": problem.messages, "tools": list(problem.tools)}
        has_reply = reply["content"] or reply.get("tool_calls")
        yield (opened.name, line), {**row, "request": request, "response": reply if has_reply else None}
