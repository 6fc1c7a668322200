"""Problems from a source: a benchmark's name, a Hub id, a file or a folder, written `SOURCE[:CONFIG][:SPLIT][[:K]]`."""

# ruff: noqa: PTH100, PTH111, PTH112, PTH113 (pathlib raises on a name that is too long, or an unknown ~user)

import difflib
import gc
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path

from lit_reason.data.benchmarks import BENCHMARKS, Benchmark
from lit_reason.data.cells import Unusable
from lit_reason.data.doubts import Doubts
from lit_reason.data.hub import read_dataset
from lit_reason.data.layout import Layout
from lit_reason.data.rows import SAMPLE_ROWS, Skipped, Table
from lit_reason.data.tables import SUFFIXES, open_table
from lit_reason.errors import UserError, require
from lit_reason.records import Problem
from lit_reason.terminal import one_line

_SPLIT = re.compile(r"train|test|validation|valid|val|dev")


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

    def warning(self) -> str | None:
        """One line about the skipped rows and any guess, or None if all was clear."""
        parts = list(self.notes)
        if self.skipped:
            shown = [f"{self.unit} {row.line}: {row.reason}" for row in self.skipped[:3]]
            shown += ["`lit-reason inspect` lists more"] if len(self.skipped) > len(shown) else []
            total = len(self.skipped) + len(self.problems)
            parts.insert(0, f"skipped {len(self.skipped):,} of {total:,} rows ({'; '.join(shown)})")
        return one_line(f"{self.name}: {'; '.join(parts)}") if parts else None


def read_problems(
    source: str,
    *,
    training: bool = False,
    question_column: str | None = None,
    answer_column: str | None = None,
    difficulty_column: str | None = None,
) -> ProblemSet:
    """Read a source. `training` picks the train split where there is a choice; `[:K]` keeps the first K problems."""
    asked = {"question": question_column, "answer": answer_column, "difficulty": difficulty_column}
    named = {role: name for role, name in asked.items() if name}
    location, parts, count = _parse(source)
    path = Path(os.path.expanduser(location))
    name = _safe_name(path.stem if os.path.isfile(path) else Path(os.path.abspath(path)).name, *parts)
    if location == "generated":
        from lit_reason.data.generated import generate_problems

        require(parts in ([], ["train"], ["test"]), "generated has the splits train and test, and no configs")
        return ProblemSet(name, generate_problems(parts == ["train"] if parts else training)[:count])
    if location.lower() in BENCHMARKS:
        return _read_benchmark(location.lower(), parts, count, training)
    return _collect(_open(location, parts, training, named.values()), name, location, named, count)


def open_rows(source: str, named: dict[str, str]) -> tuple[Table, dict[str, str]]:
    """A source's rows as they stand, and `named` with a benchmark's own columns. `[:K]` keeps the first K rows."""
    location, parts, count = _parse(source)
    if location == "generated":
        rows = ({"question": problem.question, "gold": problem.gold} for problem in read_problems(source).problems)
        return Table(enumerate(rows, 1)), named
    if benchmark := BENCHMARKS.get(location.lower()):
        table, named = _open_benchmark(benchmark, parts, training=False), named | {"question": benchmark.question}
    else:
        table = _open(location, parts, False, named.values())
    return replace(table, rows=islice(table.rows, count)), named


def _open(location: str, parts: list[str], training: bool, named: Collection[str]) -> Table:
    path = Path(os.path.expanduser(location))
    config, split = _config_and_split(parts)
    if os.path.isdir(path):
        return read_dataset(os.path.abspath(path), [config], split, training)
    if os.path.lexists(path) or path.suffix.lower() in SUFFIXES:
        return open_table(path, ":".join(parts) or None, named)
    _require_hub_id(location)
    return read_dataset(location, [config], split, training)


def _parse(source: str) -> tuple[str, list[str], int | None]:
    """The location, the parts after colons, and K. A path that exists is taken whole, whatever it contains."""
    require(source.strip() and "\0" not in source, "the source is empty: give a benchmark's name, a Hub id or a file")
    require(len(source) <= 4096, "the source is too long to be a name or a path: save the problems in a file")
    require("://" not in source, f"{source} is an address: download the file, or give a Hub id such as openai/gsm8k")
    count = None
    if not _exists(source) and (found := re.search(r"\[([-\d\s%]*:[-\d\s%:]*)\]$", source)):
        first = re.fullmatch(r"0?:\s*(\d{1,18})", found[1])
        if not first or not int(first[1]):
            raise UserError(f"{source}: write [:K] for the first K problems, with K above 0")
        source, count = source[: found.start()], int(first[1])
    location, parts = source, list[str]()
    while ":" in location and len(parts) < 2 and not _exists(location):
        location, _, part = location.rpartition(":")
        parts.insert(0, part)
    require(location, f"{source} has nothing before its colon: give a benchmark's name, a Hub id or a file")
    return location, parts, count


def _exists(location: str) -> bool:
    return os.path.lexists(os.path.expanduser(location))


def _config_and_split(parts: list[str]) -> tuple[str | None, str | None]:
    """A single part is a split if it has a split's usual name, and else a config."""
    if len(parts) == 1 and _SPLIT.fullmatch(parts[0]):
        return None, parts[0]
    config, split = [*parts, "", ""][:2]
    return config or None, split or None


def _safe_name(*words: str) -> str:
    return re.sub(r"[^\w.-]+", "_", "_".join(filter(None, words)))[:60].strip("._-") or "problems"


def _require_hub_id(location: str) -> None:
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", location, re.ASCII):
        known = [*BENCHMARKS, "generated"]
        close = difflib.get_close_matches(location[:100].lower(), known, n=1)
        hint = f"did you mean {close[0]}?" if close else f"give a path, a Hub id (owner/name) or {', '.join(known)}"
        raise UserError(f"{location} is not a file, a folder or a benchmark: {hint}")


def _open_benchmark(benchmark: Benchmark, parts: list[str], training: bool) -> Table:
    config, split = _config_and_split(parts)
    usual = (benchmark.train or benchmark.test) if training else (benchmark.test or benchmark.train)
    return read_dataset(benchmark.hub_id, [config] if config else benchmark.configs, split or usual, training)


def _read_benchmark(name: str, parts: list[str], count: int | None, training: bool) -> ProblemSet:
    benchmark = BENCHMARKS[name]
    table = _open_benchmark(benchmark, parts, training)
    if training and not benchmark.train:
        table.notes.append("it is meant for evaluation: scores on it mean nothing after training on it")
    named = {"question": benchmark.question, "answer": benchmark.answer}
    found = _collect(table, _safe_name(name, *parts), name, named, count)
    problems = [replace(p, difficulty=None) if p.difficulty in benchmark.unrated else p for p in found.problems]
    return replace(found, problems=problems, absent_columns=[])


@contextmanager
def _without_full_collections() -> Iterator[None]:
    """Each would walk all the problems read so far and free none. Young garbage is still collected."""
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0], thresholds[1], 2**30)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@_without_full_collections()
def _collect(table: Table, name: str, location: str, named: Mapping[str, str], count: int | None) -> ProblemSet:
    top = list(islice(table.rows, SAMPLE_ROWS))
    require(top, f"{location} has no rows: it needs a question and an answer in each, under a header if it is a table")
    sample = [entry[1] for entry in top if not isinstance(entry, Skipped)]
    if not sample:
        raise _nothing_usable(location, table, [entry for entry in top if isinstance(entry, Skipped)])
    try:
        layout = Layout(sample, named)
    except UserError as error:
        raise UserError(f"{location}: {error}") from error
    problems: list[Problem] = []
    skipped: list[Skipped] = []
    doubts = Doubts(table.unit)
    for entry in chain(top, table.rows):
        if isinstance(entry, Skipped):
            skipped.append(entry)
            continue
        try:
            problems.append(problem := layout.problem(entry[1]))
        except Unusable as reason:
            skipped.append(Skipped(entry[0], str(reason)))
            continue
        doubts.see(entry[0], problem.gold)
        if len(problems) == count:
            break
    if not problems:
        raise _nothing_usable(location, table, skipped)
    notes = [*table.notes, *layout.notes, *doubts.notes()]
    return ProblemSet(name, problems, skipped, table.unit, layout.columns, list(layout.absent.values()), notes)


def _nothing_usable(location: str, table: Table, skipped: list[Skipped]) -> UserError:
    first = skipped[0]
    return UserError(f"{location} has no usable row ({table.unit} {first.line}: {first.reason}): correct its rows")
