"""`compress` on a model that gives long replies: it is interrupted once, and goes on to its verdict."""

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
_FULL = "--trainer.max_steps=24 --margin=0.05 --time_limit=5m"
_TOY = (
    "--trainer.max_steps=4 --margin=0.3 --budget.eval_tokens=32 --general_instructions=false "
    "--baselines.allowance=1 --trainer.val_check_interval=4"
)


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


def run(folder: Path, toy: bool) -> bool:
    lesson = teaching.TOY if toy else teaching.FULL
    data = folder / "boxes.jsonl"
    data.write_text("".join(json.dumps(teaching.problem(box)) + "\n" for box in range(60 if toy else 3000)))
    command = [
        "compress",
        "--config=brevity",  # it takes many steps, and finds its own rate
        *(_TOY if toy else _FULL).split(),
        f"--policy.name={teaching.teach(folder / 'model', lesson, device_of(toy))}",
        f"--data.train={data}",
        f"--output={folder}/out",
        f"--trainer.callbacks+={__name__}.Interrupt",
    ]
    status = exit_status(command)
    if not expect(status == 128 + signal.SIGTERM, f"the first run stops at SIGTERM (its status is {status})"):
        return False
    status = exit_status(command)
    judged = status in (Outcome.SHOWN.value, Outcome.INCONCLUSIVE.value)
    if not expect(judged, f"the second goes on to a verdict other than worse (its status is {status})"):
        return False
    metrics = read_metrics(folder / "out" / "fit")
    first, *_, last = metrics["val/tokens_per_problem"].values()
    floor, *later = metrics["train/lr"].values()
    long = expect(first >= lesson.shortest, f"replies start at {lesson.shortest:,} tokens or more ({first:,.0f})")
    rose = expect(max(later) >= _LEAST_RISE * floor, f"the rate leaves its floor ({floor:.1e} to {max(later):.1e})")
    shorter = expect(last < first, f"training shortens the replies (to {last:,.0f})")
    return long and rose and shorter
