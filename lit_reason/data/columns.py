"""Which column holds what, judged from a table's first rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lit_reason.data.header import is_blank
from lit_reason.data.names import ALL_QUESTION, column_key
from lit_reason.data.rows import Row
from lit_reason.errors import UserError


@dataclass(frozen=True)
class Column:
    """A key, or the keys that lead into an object, such as `reward_model.ground_truth`."""

    path: tuple[str, ...]
    synonyms: frozenset[str] = frozenset()  # for rows that name it otherwise, as in joined files

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def key(self) -> str:
        return column_key(self.name)

    def __call__(self, row: Row) -> Any:
        if not self.path or self.path[0] not in row:
            for name in row:
                if column_key(name) in self.synonyms:
                    return row[name]
            return None
        value: Any = row
        for key in self.path:
            value = value.get(key) if isinstance(value, dict) else None
        return value


class Columns:
    """The columns that a sample of rows has."""

    def __init__(self, sample: Sequence[Row]) -> None:
        self.sample = sample
        paths: dict[tuple[str, ...], None] = {}
        for row in sample:
            for name, value in row.items():
                paths[(name,)] = None
                if isinstance(value, dict):
                    paths.update(dict.fromkeys((name, inner) for inner in value))
        self.all = list(map(Column, paths))

    def __str__(self) -> str:
        names = [repr(column.name[:40]) for column in self.all[:20]]
        return ", ".join(names) + (", ..." if len(self.all) > len(names) else "")

    def named(self, name: str) -> Column | None:
        """The column that the user means: as typed, else in any letter case and spacing."""
        exact = [column for column in self.all if column.name == name]
        key = column_key(name)
        found = exact or [column for column in self.all if key and column.key == key]
        return Column(found[0].path, frozenset([key])) if found else None

    def ranked(self, ranks: Sequence[frozenset[str]], role: str, taken: Sequence[Column] = ()) -> Column | None:
        """The column of the first rank that has one. Two of one rank must agree wherever both have a value."""
        free = [column for column in self.all if all(column.path != other.path for other in taken)]
        for keys in ranks:
            found = [column for column in free if column.key in keys]
            if role == "question":  # beside a question, `problem` may be its number
                found = [column for column in found if not self._is_numeric(column)]
            found = [column for column in found if not self.is_empty(column)] or found
            if not found:
                continue
            for other in found[1:]:
                if role in ("question", "answer", "difficulty") and self._differ(found[0], other):
                    raise UserError(
                        f"both {found[0].name!r} and {other.name!r} could be the {role}, and they differ: "
                        f"choose one with {flag(role)}"
                    )
            return Column(found[0].path, keys)
        return None

    def optional(self, ranks: Sequence[frozenset[str]], role: str, taken: Sequence[Column]) -> Column | None:
        """Like `ranked`, but a column that the sample lacks may still begin later, as in joined files."""
        keys = frozenset().union(*ranks)
        if any(column.key in keys for column in self.all):
            return self.ranked(ranks, role, taken)
        return Column((), keys)

    def rival(self, used: Column, keys: frozenset[str], taken: Sequence[Column]) -> Column | None:
        """Another column with one of these names that does not just hold the same text, or wrap it."""
        for other in self.all:
            if other.key in keys and all(other.path != column.path for column in taken):
                if used.key in ALL_QUESTION and self._is_numeric(other):
                    continue
                if any(a not in b and b not in a for a, b in self._pairs(used, other)):
                    return other
        return None

    def is_empty(self, column: Column) -> bool:
        return all(is_blank(column(row)) for row in self.sample)

    def _is_numeric(self, column: Column) -> bool:
        values = [value for value in map(column, self.sample) if not is_blank(value)]
        return bool(values) and all(isinstance(value, (int, float)) or str(value).isdigit() for value in values)

    def _differ(self, one: Column, other: Column) -> bool:
        return any(a != b for a, b in self._pairs(one, other))

    def _pairs(self, one: Column, other: Column) -> Iterator[tuple[str, str]]:
        for row in self.sample:
            if not is_blank(a := one(row)) and not is_blank(b := other(row)):
                yield _flat(a), _flat(b)


def _flat(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_flat, value))
    return _flat(list(value.values())) if isinstance(value, dict) else " ".join(str(value).split()).removesuffix(".0")


def flag(role: str) -> str:
    return f"--{role}_column (--data.{role}_column in fit, validate and predict)"
