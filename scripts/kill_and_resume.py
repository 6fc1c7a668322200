"""Kill a tiny run with SIGKILL at seeded random moments, resume it, and compare it with an unbroken run.

    python -m scripts.kill_and_resume --kills 20

Every second kill falls inside the writing of a checkpoint. The others fall anywhere in the run's processor time.
"""

import argparse
import contextlib
import io
import os
import random
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch

from tests.runs.workshop import assert_same_outcome, fit, furnish, last, start_process

FLAGS = (
    "--ckpt_path=last",
    "--trainer.max_steps=4",
    "--trainer.val_check_interval=2",
    "--checkpoint.every_steps=1",
    "--budget.tokens=auto",
    "--budget.tighten=true",
    "--budget.calibration_prompts=2",
    "--reward.alpha=0.2",
    "--pass_ratio.start=first",
    "--loss.kl=0.1",
)
_WRITES = 7  # at least: one for each step, one for each of two validations, and the first best.ckpt


def _die(*_: Any) -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def _fit(config: Path, run: Path) -> None:
    with contextlib.redirect_stdout(io.StringIO()), run.with_suffix(".log").open("a") as log:
        os.dup2(log.fileno(), 2)
        fit(config, run, *FLAGS)
    run.with_suffix(".seconds").write_text(str(time.process_time()))


def _fit_until(config: Path, run: Path, seconds: float) -> None:
    signal.signal(signal.SIGPROF, _die)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    _fit(config, run)


def _fit_until_write(config: Path, run: Path, number: int, share: float) -> None:
    save, writes = torch.save, iter(range(1, number + 1))

    def torn_save(checkpoint: Any, file: BinaryIO) -> None:
        save(checkpoint, file)
        if next(writes) == number:
            file.truncate(int(share * file.tell()))
            _die()

    torch.save = torn_save  # type: ignore[assignment]
    _fit(config, run)


def _status(work: Callable[..., None], *arguments: Any) -> int:
    process = start_process(work, *arguments)
    process.join()
    return process.exitcode


def kill_and_resume(folder: Path, kills: int, seed: int) -> Iterator[str]:
    """A line for each kill. It raises if a resumed run differs in any weight, moment, metric, rollout or evaluation."""
    rng, config, unbroken = random.Random(seed), furnish(folder), folder / "unbroken"
    assert _status(_fit, config, unbroken) == 0, unbroken.with_suffix(".log").read_text()
    seconds = float(unbroken.with_suffix(".seconds").read_text())
    for kill in range(kills):
        run, status = folder / f"killed-{kill}", 0
        while not status:  # a run may end a little before its moment
            shutil.rmtree(run, ignore_errors=True)
            write, share = rng.randint(1, _WRITES), rng.random()
            if kill % 2:
                moment, status = f"checkpoint write {write}", _status(_fit_until_write, config, run, write, share)
            else:
                moment, status = "the run", _status(_fit_until, config, run, share * seconds)
        assert status == -signal.SIGKILL, run.with_suffix(".log").read_text()
        step = last(run)["global_step"] if (run / "checkpoints/last.ckpt").exists() else 0
        assert _status(_fit, config, run) == 0, run.with_suffix(".log").read_text()
        assert_same_outcome(run, unbroken)
        assert not any(run.rglob("*.partial"))
        yield f"killed {share:.0%} through {moment}, resumed after step {step}: identical"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for number, line in enumerate(kill_and_resume(Path(folder), flags.kills, flags.seed), 1):
            print(f"{number:2} {line}", flush=True)


if __name__ == "__main__":
    main()
