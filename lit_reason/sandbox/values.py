"""Values as JSON, for the way between a program and its tests. This file runs in both sandboxes.

Decoding builds only the types listed here, so whatever a program sends, the tests compare real values.
"""

from __future__ import annotations

import collections
import importlib

TYPE_CHECKING = False  # importing `typing` would slow every program's start
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def _fields(names: str) -> Callable[[Any], list[Any]]:
    return lambda value: [getattr(value, name) for name in names.split()]


_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)}
_MAPPINGS = {kind.__name__: kind for kind in (collections.Counter, collections.OrderedDict, dict)}
_MAPPINGS_AS_DICTS = (collections.ChainMap, collections.UserDict, type(vars(dict)))
_TYPES = {kind.__name__: kind for kind in (bool, int, float, complex, str, bytes, list, tuple, set, frozenset, dict)}
_NAMED_TUPLES: dict[str, Any] = {}  # by their fields, since each takes long to make
# The arguments that build each type again. Its module is imported only when such a value comes.
_ARGUMENTS: dict[str, Callable[[Any], list[Any]]] = {
    "builtins.complex": _fields("real imag"),
    "builtins.range": _fields("start stop step"),
    "builtins.slice": _fields("start stop step"),
    "builtins.bytes": lambda value: [list(value)],
    "builtins.bytearray": lambda value: [list(value)],
    "array.array": lambda value: [value.typecode, value.tolist()],
    "decimal.Decimal": lambda value: [str(value)],
    "fractions.Fraction": _fields("numerator denominator"),
    "datetime.date": _fields("year month day"),
    "datetime.time": _fields("hour minute second microsecond tzinfo"),
    "datetime.datetime": _fields("year month day hour minute second microsecond tzinfo"),
    "datetime.timedelta": _fields("days seconds microseconds"),
    "datetime.timezone": lambda value: [value.utcoffset(None)],
}
_VIEWS = {"dict_keys": lambda keys: dict.fromkeys(keys).keys(), "dict_items": lambda items: dict(items).items()}


def encode(value: Any, handle_of: Callable[[Any], int]) -> Any:
    """A subclass goes as its plain base. Any other object stays where it is, and goes as the number of a handle."""
    if value is None or isinstance(value, bool | float | str):
        return value
    if isinstance(value, int):
        return value if int.bit_length(value) < 64 else ["int", hex(value)]  # Python limits decimal digits
    if type(value) is type and value in _TYPES.values():
        return ["type", value.__name__]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return ["namedtuple", " ".join(value._fields), *[encode(part, handle_of) for part in value]]
    if type(value).__module__ == "numpy" and hasattr(value, "ndim"):
        return ["numpy.array", encode(value.tolist(), handle_of)] if value.ndim else encode(value.item(), handle_of)
    value = dict(value) if isinstance(value, _MAPPINGS_AS_DICTS) else value
    for kind in type(value).__mro__:
        name, full_name = kind.__name__, f"{kind.__module__}.{kind.__name__}"
        if kind is _MAPPINGS.get(name):
            parts = [part for item in value.items() for part in item]
        elif kind is _COLLECTIONS.get(name) or name in _VIEWS:
            parts = list(value)
        elif full_name in _ARGUMENTS:
            name, parts = full_name, _ARGUMENTS[full_name](value)
        else:
            continue
        return [name, *[encode(part, handle_of) for part in parts]]
    return ["handle", handle_of(value)]


def decode(data: Any, object_of: Callable[[int], Any]) -> Any:
    if not isinstance(data, list):
        return data
    name, *parts = data
    if name in ("int", "handle"):
        return int(parts[0], 16) if name == "int" else object_of(int(parts[0]))
    parts = [decode(part, object_of) for part in parts]
    if name == "type":
        return _TYPES[parts[0]]
    if name == "namedtuple":
        if (fields := parts.pop(0)) not in _NAMED_TUPLES:
            _NAMED_TUPLES[fields] = collections.namedtuple("Named", fields, rename=True)
        return _NAMED_TUPLES[fields](*parts)
    if name in _MAPPINGS:
        return _MAPPINGS[name](dict(zip(parts[::2], parts[1::2], strict=True)))
    if name in _ARGUMENTS or name == "numpy.array":
        module, _, kind = name.partition(".")
        return getattr(importlib.import_module(module), kind)(*parts)
    return _VIEWS[name](parts) if name in _VIEWS else _COLLECTIONS[name](parts)
