"""A route is one use of a model: by default a model, a system prompt and a set of tools."""

import functools
import hashlib
from typing import Any, NamedTuple

from lit_reason.data.cells import id_of
from lit_reason.data.clusters import without_dates
from lit_reason.data.logs.formats import Exchange
from lit_reason.data.logs.responses import parsed, text_in
from lit_reason.data.rows import Row

_SHOWN_CHARACTERS = 600


class Route(NamedTuple):
    name: str  # a hash, which quotes nothing of the log, or the value of the user's column
    model: str
    system: str  # its start
    tools: tuple[str, ...]


def route_of(exchange: Exchange, column: str | None) -> Route:
    first = exchange.messages[0] if exchange.messages else {}
    system = text_in(first.get("content")) if first.get("role") in ("system", "developer") else ""
    route = _route(exchange.model, system, tuple(map(_name_of, exchange.tools)))
    return route._replace(name=id_of(cell_of(exchange.row, column)) or "none") if column else route


def cell_of(row: Row, column: str) -> Any:
    """`request.metadata.team` is a field of an object, which may have been flattened to text."""
    if column in row:
        return row[column]
    cell: Any = row
    for name in column.split("."):
        cell = record.get(name) if isinstance(record := parsed(cell), dict) else None
    return cell


def _name_of(tool: Any) -> str:
    if not isinstance(tool, dict):
        return str(tool)
    function = tool.get("function")
    return str((function if isinstance(function, dict) else tool).get("name") or tool.get("type"))


@functools.lru_cache(256)
def _route(model: str, system: str, tools: tuple[str, ...]) -> Route:
    tools = tuple(sorted(set(tools)))
    wording = without_dates(system.replace("\r", "")).strip()
    digest = hashlib.sha256("\0".join([model, wording, *tools]).encode(errors="replace")).hexdigest()
    return Route(f"r{digest[:9]}", model, system[:_SHOWN_CHARACTERS], tools)  # YAML would take digits for a number
