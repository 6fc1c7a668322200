"""Problems from a source: a benchmark's name, a Hub id, a file or a folder, written `SOURCE[:CONFIG][:SPLIT][[:K]]`."""

# ruff: noqa: PTH100, PTH111, PTH112, PTH113 (pathlib raises on a name that is too long, or an unknown ~user)

import difflib
import glob
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lit_reason.data.benchmarks import BENCHMARKS
from lit_reason.data.columns import Columns
from lit_reason.data.generated import generate_problems
from lit_reason.data.gold_warnings import gold_warnings
from lit_reason.data.hub import SPLITS, read_dataset, read_loaded
from lit_reason.data.layout import Layout
from lit_reason.data.layout_warnings import layout_warnings
from lit_reason.data.logs.formats import are_raw
from lit_reason.data.rows import Skipped, Table
from lit_reason.data.stories import story_problems
from lit_reason.data.tables import SUFFIXES, open_table, without_gz
from lit_reason.errors import UserError, require
from lit_reason.records import MAY_LACK_GOLD, Golds, Problem
from lit_reason.terminal import one_line

Source = str | os.PathLike[str] | Iterable[Any]  # the last is a list of dicts, a Dataset or a DatasetDict
_RESETS = 4096  # empty rows, for an environment that draws its own tasks


@dataclass(frozen=True)
class ProblemSet:
    """What was read from one source. `name` is safe as a file name and a metric name."""

    name: str
    problems: list[Problem]
    skipped: list[Skipped] = field(default_factory=list)
    unit: str = "row"  # what the numbers in `skipped` count: line, row or item
    columns: dict[str, str] = field(default_factory=dict)  # where the question, answer and so on were found
    absent_columns: list[str] = field(default_factory=list)  # asked for, but not in this source
    notes: list[str] = field(default_factory=list)  # guesses that the user should hear of
    is_log: bool = False

    def warning(self) -> str | None:
        """One line about the skipped rows and any guess, or None if all was clear."""
        parts = list(self.notes)
        if self.skipped:
            shown = [row.describe(self.unit) for row in self.skipped[:3]]
            shown += ["`lit-reason inspect` lists more"] if len(self.skipped) > len(shown) else []
            total = len(self.skipped) + len(self.problems)
            parts.insert(0, f"skipped {len(self.skipped):,} of {total:,} rows ({'; '.join(shown)})")
        return one_line(f"{self.name}: {'; '.join(parts)}") if parts else None


def read_problems(
    source: Source,
    *,
    golds: Golds = "final",
    training: bool = False,
    question_column: str | None = None,
    answer_column: str | None = None,
    difficulty_column: str | None = None,
    group_column: str | None = None,
    encoding: str | None = None,
) -> ProblemSet:
    """Read a source. `training` picks the train split where there is a choice; `[:K]` keeps the first K problems."""
    named = {
        "question": question_column,
        "answer": answer_column,
        "difficulty": difficulty_column,
        "group": group_column,
    }
    if isinstance(source, str) and (resets := re.fullmatch(r"resets(?:\[:([1-9]\d{0,5})\])?", source)):
        return ProblemSet("resets", [Problem("", "")] * int(resets[1] or _RESETS))
    opened = OpenSource(source, named, training, encoding)
    is_log = are_raw(opened.columns.sample)
    require(
        not is_log or golds in MAY_LACK_GOLD or "answer" in opened.columns.chosen,
        f"{opened.location} is a log, which has no golds: use --task=agree, or name a column of golds with "
        f"{opened.columns.flag.format('answer')}",
    )
    columns, layout, unit = opened.columns, Layout(opened.columns, golds), opened.columns.table.unit
    problems: dict[int, Problem] = {}
    skipped: list[Skipped] = []
    for line, _, found in layout.read():
        if isinstance(found, Skipped):
            skipped.append(found)
        else:
            problems[line] = replace(found, difficulty=None) if found.difficulty in opened.unrated else found
        if len(problems) == opened.count:
            break
    if not problems:
        raise UserError(f"{opened.location} has no usable row ({skipped[0].describe(unit)}): correct its rows")
    notes = [*layout_warnings(layout), *(gold_warnings(problems, unit) if golds == "final" else ())]
    absent = list(columns.absent.values())
    return ProblemSet(opened.name, list(problems.values()), skipped, unit, columns.describe(), absent, notes, is_log)


class OpenSource:
    """A source's table and its columns. `named` maps a role, such as `question`, to the column the user asked for."""

    def __init__(self, source: Source, named: Mapping[str, str | None], training: bool, encoding: str | None) -> None:
        self.name, self.location, self._named = "problems", "the data", named
        self.count: int | None = None  # K
        self.unrated: tuple[float, ...] = ()  # difficulties that stand for "not rated"
        if isinstance(source, str | os.PathLike):
            self.location, parts, self.count = _parse(source if isinstance(source, str) else os.path.abspath(source))
            table = self._open(parts, training, encoding)
        else:
            table = read_loaded(source, training)
        self.columns = Columns(table, self._named, self.location)

    def _open(self, parts: list[str], training: bool, encoding: str | None) -> Table:
        # A single part is a split if it has a split's usual name, and else a config.
        config, split, *_ = (None, *parts) if ":".join(parts) in SPLITS else (*(p or None for p in parts), None, None)
        location, path = self.location, Path(os.path.expanduser(self.location))
        self.name = safe_name(
            without_gz(path).stem if os.path.isfile(path) else Path(os.path.abspath(path)).name, *parts
        )
        if location == "generated":
            require(parts in ([], ["train"], ["test"]), "generated has the splits train and test, and no configs")
            return self._built_in(generate_problems(parts == ["train"] if parts else training))
        if location == "stories" and not os.path.lexists(path):  # a user's own folder of that name comes first
            require(not parts, "stories has no splits or configs: write stories, and validate on holdout")
            return self._built_in(story_problems())
        if benchmark := BENCHMARKS.get(location.lower()):
            self.name, self.unrated = safe_name(location.lower(), *parts), benchmark.unrated
            self._named = {**self._named, "question": benchmark.question, "answer": benchmark.answer, "difficulty": ""}
            usual = (benchmark.train or benchmark.test) if training else (benchmark.test or benchmark.train)
            table = read_dataset(benchmark.hub_id, [config] if config else benchmark.configs, split or usual, training)
            if training and not benchmark.train:
                table.notes.append("it is meant for evaluation: scores on it mean nothing after training on it")
            return table
        if os.path.isdir(path):
            return read_dataset(os.path.abspath(path), [config], split, training)
        if os.path.lexists(path) or without_gz(path).suffix.lower() in SUFFIXES:
            return open_table(path, ":".join(parts) or None, list(filter(None, self._named.values())), encoding)
        if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", location, re.ASCII):
            known = [*BENCHMARKS, "generated", "stories"]
            close = difflib.get_close_matches(location[:100].lower(), known, n=1)
            hint = f"did you mean {close[0]}?" if close else f"give a path, a Hub id (owner/name) or {', '.join(known)}"
            raise UserError(f"{location[:200]} is not a file, a folder or a benchmark: {hint}")
        return read_dataset(location, [config], split, training)

    def _built_in(self, problems: list[Problem]) -> Table:
        self._named = {"owner": self._named.get("owner")}
        rows = [{"question": each.question, "gold": each.gold, "difficulty": each.difficulty} for each in problems]
        return read_loaded(rows, training=False)


def local_path(source: object) -> tuple[Path, int | None] | None:
    """The file, folder or pattern that a source names as a whole, and its K. None for any other source."""
    if not isinstance(source, str | os.PathLike):
        return None
    location, parts, count = _parse(os.fspath(source))
    path = os.path.abspath(os.path.expanduser(location))
    is_dataset = any(os.path.lexists(Path(path, name)) for name in ("state.json", "dataset_dict.json"))
    is_there = os.path.lexists(path) or glob.glob(path)  # noqa: PTH207
    return (Path(path), count) if is_there and not (parts or is_dataset) else None


def _parse(source: str) -> tuple[str, list[str], int | None]:
    """The location, the parts after colons, and K. A path that exists is taken whole, whatever it contains."""
    require("://" not in source, f"{source} is an address: download the file, or give a Hub id such as openai/gsm8k")
    count = None
    if not _exists(source) and (found := re.search(r"\[([-\d\s%]*:[-\d\s%:]*)\]$", source)):
        count = int(first[1]) if (first := re.fullmatch(r"0?:\s*(\d{1,18})", found[1])) else 0
        require(count, f"{source}: write [:K] for the first K problems, with K above 0")
        source = source[: found.start()]
    location, parts = source, list[str]()
    while ":" in location and len(parts) < 2 and not _exists(location):
        location, _, part = location.rpartition(":")
        parts.insert(0, part)
    require(location.strip(), "the source is empty: give a benchmark's name, a Hub id or a file")
    return location, parts, count


def _exists(location: str) -> bool:
    return os.path.lexists(os.path.expanduser(location))


def safe_name(*words: str) -> str:
    return re.sub(r"[^\w.-]+", "_", "_".join(filter(None, words)))[:60].strip("._-") or "problems"
