"""`compress` on a model that gives long replies: by pruning, and by RL that is interrupted once."""

import json
import os
import signal
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from gpu_checking import teaching
from gpu_checking.qwen3 import device_of
from gpu_checking.tables import verdict
from lit_reason.analysis.runs import read_metrics
from lit_reason.analysis.verdict import Outcome
from lit_reason.cli import main

_INTERRUPTED_STEP = 3
_LEAST_RISE = 3
_NOT_WORSE = (Outcome.SHOWN.value, Outcome.INCONCLUSIVE.value)
_FULL = "--margin=0.05"
_FULL_RL = "--trainer.max_steps=24 --time_limit=5m"
_TOY = "--margin=0.3 --budget.eval_tokens=32 --general_instructions=false --baselines.allowance=1"
_TOY_PRUNING = "--methods.problems=64 --optim.lr=3e-3"
_TOY_RL = "--trainer.max_steps=4 --trainer.val_check_interval=4"


class Interrupt(Callback):
    """A run that began again, in place of going on, would be interrupted again."""

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step == _INTERRUPTED_STEP:
            os.kill(os.getpid(), signal.SIGTERM)


def exit_status(argv: list[str]) -> object:
    try:
        main(argv)
    except SystemExit as stop:
        return stop.code
    return 0


def expect(passed: bool, claim: str) -> bool:
    print(f"{verdict(passed)}: {claim}")
    return passed


def prunes(command: list[str], output: Path, toy: bool) -> bool:
    status = exit_status([*command, f"--output={output}", *(_TOY_PRUNING if toy else "").split()])
    if not expect(status in _NOT_WORSE, f"pruning gets a verdict other than worse (its status is {status})"):
        return False
    first, *_, last = read_metrics(output / "fit")["val/tokens_per_problem"].values()
    return expect(last < first, f"pruning shortens the replies ({first:,.0f} to {last:,.0f})")


def resumes_rl(command: list[str], output: Path, toy: bool, shortest: int) -> bool:
    command = [
        *command,
        "--config=brevity",  # it takes many steps, and finds its own rate
        *(_TOY_RL if toy else _FULL_RL).split(),
        f"--output={output}",
        f"--trainer.callbacks+={__name__}.Interrupt",
    ]
    status = exit_status(command)
    if not expect(status == 128 + signal.SIGTERM, f"the first run stops at SIGTERM (its status is {status})"):
        return False
    status = exit_status(command)
    if not expect(status in _NOT_WORSE, f"the second goes on to a verdict other than worse (its status is {status})"):
        return False
    metrics = read_metrics(output / "fit")
    first, *_, last = metrics["val/tokens_per_problem"].values()
    floor, *later = metrics["train/lr"].values()
    long = expect(first >= shortest, f"replies start at {shortest:,} tokens or more ({first:,.0f})")
    rose = expect(max(later) >= _LEAST_RISE * floor, f"the rate leaves its floor ({floor:.1e} to {max(later):.1e})")
    shorter = expect(last < first, f"training shortens the replies (to {last:,.0f})")
    return long and rose and shorter


def run(folder: Path, toy: bool) -> bool:
    lesson = teaching.TOY if toy else teaching.FULL
    data = folder / "boxes.jsonl"
    data.write_text("".join(json.dumps(teaching.problem(box)) + "\n" for box in range(60 if toy else 3000)))
    command = [
        "compress",
        *(_TOY if toy else _FULL).split(),
        f"--policy.name={teaching.teach(folder / 'model', lesson, device_of(toy))}",
        f"--data.train={data}",
    ]
    pruned = prunes(command, folder / "pruned", toy)
    return resumes_rl(command, folder / "rl", toy, lesson.shortest) and pruned
