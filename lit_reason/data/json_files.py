"""JSON Lines and JSON documents. The first lines tell which, since each is often saved under the other's name."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from lit_reason.data.json_text import DECODER
from lit_reason.data.names import ALL_ANSWER, ALL_QUESTION, column_key
from lit_reason.data.rows import MAX_DOCUMENT_BYTES, MAX_NESTING, Entry, Row, Skipped, explained
from lit_reason.data.text_files import read_lines
from lit_reason.errors import UserError, require

_FAMILIAR = ALL_QUESTION | ALL_ANSWER
_TOO_DEEP = f"is nested more than {MAX_NESTING} levels deep: flatten it"


def read_json(path: Path, encoding: str, part: str | None) -> tuple[Iterator[Entry], str]:
    """The rows, and what their numbers count. `part` picks one of several lists of rows in a document."""
    size = path.stat().st_size
    first, second, *_ = *islice(filter(None, map(str.strip, read_lines(path, encoding, size))), 2), "", ""
    may_be_lines = path.suffix.lower() != ".json" or (second and first.endswith("}"))
    if may_be_lines and first != "{" and not first.startswith("["):
        require(part is None, f"{path} has no parts, such as sheets, to choose from: remove ':{part}'")
        return _lines(path, encoding), "line"
    require(size <= MAX_DOCUMENT_BYTES, f"{path} is a JSON document that is too large: save it as JSON Lines")
    with explained(f"{path} is not JSON", "correct it"):
        document = _decode("".join(read_lines(path, encoding, size)), str(path))
    items = _unwrap(document, path, part) if isinstance(document, dict) else document
    require(
        part is None or items is not document, f"{path} has no parts, such as sheets, to choose from: remove ':{part}'"
    )
    return (_row(number, item, f"{path}: item {number}") for number, item in enumerate(items, 1)), "item"


def _lines(path: Path, encoding: str) -> Iterator[Entry]:
    for number, line in enumerate(read_lines(path, encoding), 1):
        try:
            if line.strip():
                yield _row(number, _decode(line, place := f"{path}: line {number}"), place)
        except ValueError as error:
            cure = "write a backslash as \\\\" if "escape" in str(error) else str(error).partition(":")[0]
            yield Skipped(number, f"not JSON ({cure})")


def _decode(text: str, place: str) -> Any:
    with suppress(RecursionError):
        return DECODER.decode(text)
    raise UserError(f"{place} {_TOO_DEEP}")


def _unwrap(document: Row, path: Path, part: str | None) -> list[Any]:
    """The rows of a document that is one object, in the shapes that people and pandas write."""
    lists = {key: value for key, value in document.items() if isinstance(value, list) and dict in map(type, value)}
    if part is not None:
        require(part in lists, f"{path} has no list {part!r}: its lists are {', '.join(lists) or 'unnamed'}")
        return lists[part]
    if familiar := {key: value for key, value in lists.items() if _has_key(value[0], ALL_QUESTION)}:
        lists = familiar
    elif _has_key(document, _FAMILIAR - {"questions", "problems"}):
        lists = {}  # the document is itself a row, and its lists are messages or options
    if lists:
        first, *others = lists
        require(not others, f"{path} has several lists ({', '.join(lists)}): choose one, as in {path}:{first}")
        return lists[first]
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        return [dict(zip(map(str, document["columns"]), row, strict=True)) for row in document["data"]]
    by_id = set(map(type, document.values())) == {dict}
    if by_id and _has_key(document, _FAMILIAR - {"a", "q"}):  # columns, each by id
        ids = dict.fromkeys(key for column in document.values() for key in column)
        return [{name: column.get(key) for name, column in document.items()} for key in ids]
    return list(document.values()) if by_id else [document]


def _has_key(value: object, keys: frozenset[str]) -> bool:
    return isinstance(value, dict) and any(column_key(key) in keys for key in value)


def _row(number: int, value: object, place: str) -> Entry:
    level: list[Any] = [value]
    for _ in range(MAX_NESTING + 1):
        if not (level := [item for item in level if isinstance(item, dict | list)]):
            return (number, value) if isinstance(value, dict) else Skipped(number, "not a JSON object")
        level = [item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer)]
    raise UserError(f"{place} {_TOO_DEEP}")
