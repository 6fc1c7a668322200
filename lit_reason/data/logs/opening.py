"""Any source as a log, and whether it has golds."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from lit_reason.data import names
from lit_reason.data.cells import whole_text
from lit_reason.data.chats import turns_of
from lit_reason.data.layout import Layout
from lit_reason.data.logs.files import Place, Rows, log_files, numbered, rows_of
from lit_reason.data.logs.formats import are_raw, has_gold, is_api_log, is_chat
from lit_reason.data.rows import Row, Skipped
from lit_reason.data.sources import OpenSource, local_path, safe_name
from lit_reason.data.tables import without_gz
from lit_reason.errors import UserError

_FIRST_ROWS = 50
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
    if local and (isinstance(source, Files) or _are_logged(_sample(source, encoding), named)):
        return local
    opened = OpenSource(source, named, training, encoding)
    if _are_logged(opened.columns.sample, named):
        return OpenLog(opened.name, opened.count, numbered(opened.name, opened.columns.table))
    return OpenLog(opened.name, opened.count, _as_requests(opened))


def is_logged(source: Any, encoding: str | None) -> bool:
    """Whether it is a local source of an API's rows or of chats with their replies."""
    return _are_logged(_sample(source, encoding), {})


def lacks_golds(source: Any, encoding: str | None, only_raw: bool) -> bool:
    """Whether it is a raw log, or else chats or questions with no column that could hold golds."""
    rows = _sample(source, encoding)
    if (is_raw := are_raw(rows)) or only_raw:
        return is_raw
    keys = {names.column_key(str(name)) for row in rows for name in row}
    may_be_golds = keys & names.ALL_ANSWER or any(word in key for key in keys for word in _GOLD_WORDS)
    return bool(keys & names.ALL_QUESTION) and not (may_be_golds or any(map(has_gold, rows)))


def _sample(source: Any, encoding: str | None) -> list[Row]:
    """Nothing is downloaded to tell, and a fault is left for the full reading to report."""
    if isinstance(source, Sized) and not isinstance(source, str | Mapping):  # rows in memory
        rows: Iterable[Any] = source  # type: ignore[assignment]
        return [row for row in islice(rows, _FIRST_ROWS) if isinstance(row, dict)]
    with suppress(UserError):
        if local := _as_files(source, encoding):
            return [row for _, row in islice(local.rows, _FIRST_ROWS) if row]
    return []


def _are_logged(rows: Sequence[Row], named: dict[str, str | None]) -> bool:
    """Rows of an API are read as such, whatever columns the user names."""
    return any(map(is_api_log, rows)) or (any(map(is_chat, rows)) and not any(named.values()))


def _as_files(source: Any, encoding: str | None) -> OpenLog | None:
    if isinstance(source, Files):
        files = log_files(source.names)
        return OpenLog(safe_name(without_gz(files[0]).stem), None, rows_of(files, encoding))
    if not (found := local_path(source)):
        return None
    path, count = found
    name = safe_name(path.name if path.is_dir() else without_gz(path).stem)
    return OpenLog(name, count, rows_of(log_files([path]), encoding))


def _as_requests(opened: OpenSource) -> Iterator[tuple[Place, Row | None]]:
    columns = opened.columns
    if columns.absent:
        raise columns.missing(next(iter(columns.absent)))
    layout = Layout(columns, None)
    replies = columns.find("answer", (names.MODEL_OUTPUT,))
    for line, row, problem in layout.read():
        if isinstance(problem, Skipped):
            yield (opened.name, line), None
            continue
        cell = replies(row)
        reply = turns[-1] if (turns := turns_of(cell)) else {"role": "assistant", "content": whole_text(cell)}
        request = {"model": row.get("model"), "messages": problem.messages, "tools": list(problem.tools)}
        has_reply = reply["content"] or reply.get("tool_calls")
        yield (opened.name, line), {**row, "request": request, "response": reply if has_reply else None}
