"""Time and memory of reading a file of problems, at two sizes, in each format.

python scripts/benchmark_reading.py [--problems 100000] [--repeats 3] [--formats jsonl json csv parquet xlsx]

Each reading runs in a new process. Libraries are imported before the clock starts, and memory is the rise of the peak
resident size during the reading, so that fixed costs do not flatter the ratios. Time is that process's CPU time.
The two sizes take turns, and each figure is the median of its repeats.
"""

import argparse
import csv
import json
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import openpyxl
import pyarrow
import pyarrow.parquet

from lit_reason.data.sources import read_problems
from lit_reason.terminal import table

COLUMNS = ("question", "answer", "level")


def rows(count: int) -> Iterator[tuple[str, str, int]]:
    for n in range(count):
        question = (
            f"A depot holds {n} crates, and each of {n % 97} lorries brings {n % 13} more. How many are there then?"
        )
        yield question, str(n + n % 97 * (n % 13)), n % 5


def write(path: Path, count: int) -> None:
    records = (dict(zip(COLUMNS, row, strict=True)) for row in rows(count))
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(records)), path)
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook(write_only=True)
        sheet = book.create_sheet()
        for row in COLUMNS, *rows(count):
            sheet.append(row)
        book.save(path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([COLUMNS, *rows(count)])
    else:
        path.write_text(json.dumps(list(records)) if path.suffix == ".json" else "\n".join(map(json.dumps, records)))


def peak_mebibytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(path: Path, count: int, tiny: Path) -> tuple[float, float]:
    read_problems(str(tiny))  # whatever is imported late
    before, start = peak_mebibytes(), time.process_time()
    found = read_problems(str(path))
    seconds = time.process_time() - start
    assert len(found.problems) == count
    return seconds, peak_mebibytes() - before


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=100_000, help="the smaller size; the larger is ten times it")
    parser.add_argument("--repeats", type=int, default=3)
    formats = ["jsonl", "json", "csv", "parquet", "xlsx"]
    parser.add_argument("--formats", nargs="+", choices=formats, default=formats)
    options = parser.parse_args()
    sizes = options.problems, 10 * options.problems
    lines = [
        ["format", *(f"{unit}{size}" for unit in ("s", "MiB") for size in (*(f" at {n:,}" for n in sizes), " ratio"))]
    ]
    for suffix in options.formats:
        with tempfile.TemporaryDirectory() as folder:
            paths = {count: Path(folder, f"{count}.{suffix}") for count in (2, *sizes)}
            for count, path in paths.items():
                in_new_process(write, path, count)  # a child inherits its parent's peak, so that must stay low
            runs = [in_new_process(measure, paths[count], count, paths[2]) for count in sizes * options.repeats]
        results = [list(map(statistics.median, zip(*runs[turn::2], strict=True))) for turn in (0, 1)]
        figures = [(small, large, large / max(small, 1e-3)) for small, large in zip(*results, strict=True)]
        lines.append([suffix, *(f"{value:.1f}" for three in figures for value in three)])
    print(table(lines))


if __name__ == "__main__":
    main()
