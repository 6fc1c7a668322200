"""Runs side by side, in processes of one thread each: a model this small gains nothing from more."""

import contextlib
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from lit_reason.errors import UserError
from studying.arms import Arm
from studying.commands import measure_free_alternatives, train_and_evaluate
from studying.folder import Study

_SIGNALLED = 128  # a command that a signal stopped exits with more than this


def run_all(study: Study, arms: Sequence[Arm], seeds: Sequence[int], jobs: int) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
    try:
        if not study.model.exists():
            pool.submit(_teach, study).result()
        runs = {pool.submit(_run, study, arm, seed): f"{arm.name}, seed {seed}" for seed in seeds for arm in arms}
        if study.split == "test":
            runs[pool.submit(_measure, study)] = "the free alternatives"
        for count, run in enumerate(as_completed(runs), 1):
            print(f"{count}/{len(runs)} {runs[run]}: {run.result():.0f} s", flush=True)
    except BaseException:
        for worker in multiprocessing.active_children():
            worker.kill()  # every command goes on from its last checkpoint
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def _teach(study: Study) -> None:
    from studying.teaching import teach

    draft = study.model.with_suffix(".partial")
    teach(draft, study.teaching_steps)
    draft.rename(study.model)


def _run(study: Study, arm: Arm, seed: int) -> float:
    return _logged(study.run(arm.name, seed) / "log.txt", lambda: train_and_evaluate(study, arm, seed))


def _measure(study: Study) -> float:
    return _logged(study.folder / "free.txt", lambda: measure_free_alternatives(study))


def _logged(log: Path, work: Callable[[], None]) -> float:
    """Gives the seconds that it took."""
    started = time.monotonic()
    try:
        with _output_to(log):
            work()
    except SystemExit as end:
        if isinstance(end.code, int) and end.code > _SIGNALLED:
            raise KeyboardInterrupt from end
        raise UserError(f"a run failed: see {log}") from end
    return time.monotonic() - started


@contextlib.contextmanager
def _output_to(path: Path) -> Iterator[None]:
    """By descriptor, because log handlers keep the streams that they were made with."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    try:
        yield
    finally:
        sys.stdout.flush()
