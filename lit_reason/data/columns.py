"""Which column holds what, judged from a table's first rows."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from lit_reason.data.cells import is_blank, is_total, stored, text_of
from lit_reason.data.names import column_key
from lit_reason.data.rows import SAMPLE_ROWS, Row, Skipped, Table
from lit_reason.errors import UserError, require

_FLAGGED = ("question", "answer", "difficulty", "gold", "response")


class Column:
    """A key, or the keys that lead into an object, such as `reward_model.ground_truth`. False if it was not found."""

    def __init__(self, path: tuple[str, ...] = (), synonyms: frozenset[str] = frozenset()) -> None:
        self.path, self.name, self.key = path, ".".join(path), column_key(".".join(path))
        self.synonyms = synonyms  # for rows that name it otherwise, as in joined files

    def __bool__(self) -> bool:
        return bool(self.path)

    def __call__(self, row: Row) -> Any:
        if not self.path or self.path[0] not in row:
            return next((row[name] for name in row if column_key(name) in self.synonyms), None)
        value = row[self.path[0]]
        for key in self.path[1:]:
            value = outer.get(key) if isinstance(outer := stored(value), dict) else None
        return value


class JoinedColumn(Column):
    """Several columns as one text, each after its name as the user typed it. An empty one is left out."""

    def __init__(self, parts: dict[str, Column]) -> None:
        super().__init__((",".join(parts),))
        self.parts = parts

    def __call__(self, row: Row) -> str:
        cells = {name: text for name, part in self.parts.items() if (text := _written(part(row)))}
        if len(cells) == 1 and is_total(*cells.values()):
            return ""
        return "\n".join(f"{name}: {text}" for name, text in cells.items())


class Columns:
    """The columns of a table's first rows, which are put back. `named` maps a role to the column the user asked for.

    A named column that the table lacks is listed in `absent`, and the usual names are tried: the same flags serve
    several sources.
    """

    flag = "--{0}_column (--data.{0}_column in commands that load a model)"

    def __init__(self, table: Table, named: Mapping[str, str | None], location: object) -> None:
        top = list(islice(table.rows, SAMPLE_ROWS))
        table.rows = chain(top, table.rows)
        require(top, f"{location} has no rows: it needs one for each problem, under a header if it is a table")
        self.table, self.location = table, location
        self.sample = [entry[1] for entry in top if not isinstance(entry, Skipped)]
        if isinstance(top[0], Skipped):
            require(self.sample, f"{location} has no usable row ({top[0].describe(table.unit)}): correct its rows")
        paths: dict[tuple[str, ...], None] = {}
        for name, value in chain.from_iterable(row.items() for row in self.sample):
            paths[(name,)] = None
            if isinstance(value := stored(value), dict):
                paths.update(dict.fromkeys((name, inner) for inner in value if isinstance(inner, str)))
        self.all = list(map(Column, paths))
        self.chosen = {role: column for role, name in named.items() if name and (column := self._named(name))}
        parts = {name: self._named(name) for name in map(str.strip, (named.get("question") or "").split(","))}
        if "question" not in self.chosen and all(parts.values()):
            self.chosen["question"] = JoinedColumn(parts)
        self.absent = {role: name for role, name in named.items() if name and role not in self.chosen}
        self.used = dict(self.chosen)  # by role

    def _named(self, name: str) -> Column:
        """The column that the user means: as typed, else in any letter case and spacing."""
        key = column_key(name)
        found = [c for c in self.all if c.name == name] or [c for c in self.all if key and c.key == key]
        return Column(found[0].path, frozenset([key])) if found else Column()

    def unused(self) -> list[Column]:
        """The column that groups the rows may be a part of the problem too, as a passage is."""
        used = [column for role, column in self.used.items() if role != "group"]
        used += [part for column in used if isinstance(column, JoinedColumn) for part in column.parts.values()]
        taken = {column.path for column in used}
        return [column for column in self.all if column.path not in taken]

    def find(self, role: str, ranks: Sequence[frozenset[str]]) -> Column:
        """The column that the user named, else the one of the first rank that has one. Two of one rank must agree."""
        if role in self.used:
            return self.used[role]
        ranked = [(keys, self._candidates(role, keys)) for keys in ranks]
        filled = [(keys, list(filter(self.values, found))) for keys, found in ranked]
        # An empty `input` still follows its instruction, while an empty `answer` gives way to a `label`.
        for keys, found in filled + ranked if role == "answer" else chain(*zip(filled, ranked, strict=True)):
            if not found:
                continue
            for other in found[1:]:
                if role in _FLAGGED and any(a != b for a, b in self._pairs(found[0], other)):
                    raise UserError(
                        f"{self.location}: both {found[0].name!r} and {other.name!r} could be the {role}, "
                        f"and they differ: choose one with {self.flag.format(role)}"
                    )
            return self.used.setdefault(role, Column(found[0].path, keys))
        # A column that the sample lacks may still begin later, as in joined files.
        return self.used.setdefault(role, Column((), frozenset().union(*ranks) - {c.key for c in self.all}))

    def missing(self, role: str) -> UserError:
        missing = f"no column {self.absent[role]!r}" if role in self.absent else f"no {role} column"
        how_many = "one, or several with commas between them," if role == "question" else "one"
        cure = f"name {how_many} with {self.flag.format(role)}, or give the table a header if it has none"
        return UserError(f"{self.location}: found {missing} among {listed(self.all)}: {cure}")

    def rival(self, role: str, keys: frozenset[str], *, may_wrap: bool = True) -> Column:
        """An unused column with one of these names that does not just hold the same text, or wrap it."""
        for other in self._candidates(role, keys):
            pairs = self._pairs(self.used[role], other)
            if any(a not in b and b not in a if may_wrap else a != b for a, b in pairs):
                return other
        return Column()

    def describe(self) -> dict[str, str]:
        """What each part of a problem is read from."""
        return {role: column.name for role, column in self.used.items() if self.values(column)}

    def values(self, column: Column) -> list[Any]:
        return [value for value in map(column, self.sample) if not is_blank(value)]

    def _candidates(self, role: str, keys: frozenset[str]) -> list[Column]:
        found = [column for column in self.unused() if column.key in keys]
        return [column for column in found if role != "question" or self._may_ask(column)]

    def _may_ask(self, column: Column) -> bool:
        """Beside a question, `problem` may be its number, and `question` an object that holds it."""
        return {isinstance(v, float | dict) or str(v).isdigit() for v in self.values(column)} != {True}

    def _pairs(self, one: Column, other: Column) -> Iterator[tuple[str, str]]:
        for row in self.sample:
            if not is_blank(a := one(row)) and not is_blank(b := other(row)):
                yield _flat(a), _flat(b)


def listed(columns: Sequence[Column]) -> str:
    return ", ".join(repr(column.name[:40]) for column in columns[:20]) + (", ..." if columns[20:] else "")


def _written(value: Any) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return text_of(value) if value is None or isinstance(value, float) else str(value).strip()


def _flat(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_flat, value))
    return _flat(list(value.values())) if isinstance(value, dict) else " ".join(str(value).split()).removesuffix(".0")
