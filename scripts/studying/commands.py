"""The study's runs, each a few `lit-reason` commands. A finished command is never run again."""

import contextlib
import json
from pathlib import Path

from lit_reason.analysis.verdict import Outcome
from lit_reason.cli import main
from lit_reason.storage.run_folder import RunFolder
from studying.arms import BASE, SHARED_FLAGS, Arm
from studying.folder import Study

_STALLED = 1  # the status of a `fit` that had nothing left to learn from
_PROTOCOL = ("--eval.samples=2", "--eval.temperature=0.6", "--eval.top_p=1", "--budget.eval_tokens=512")
_FAST = (
    "--sampler.max_rollouts=256",
    "--sampler.merge=false",  # weights this small gain nothing from a prepacked copy
    "--trainer.accelerator=cpu",
    "--trainer.enable_progress_bar=false",
)


def train_and_evaluate(study: Study, arm: Arm, seed: int) -> None:
    folder, model = study.run(arm.name, seed), f"--policy.name={study.model}"
    common = (f"--seed_everything={seed}", *_FAST)
    if arm.name != BASE:
        tokens = study.training_tokens
        allowance = {"class_path": "studying.allowance.TokenAllowance", "init_args": {"tokens": tokens}}
        val = study.problems("val") if arm.validates else "null"
        data = (f"--data.train={study.problems('train')}", f"--data.val={val}", "--ckpt_path=last")
        flags = (f"--config={arm.config}", *SHARED_FLAGS, *arm.sizes, *arm.flags)
        flags += (f"--trainer.callbacks+={json.dumps(allowance)}",)
        _finish("fit", folder / "fit", *flags, model, *data, *common)
        best, last = map(RunFolder(folder / "fit").checkpoint, ("best", "last"))
        model = f"--ckpt_path={best if best.exists() else last}"
    evaluation = (model, f"--data.val={study.problems(study.split)}", *_PROTOCOL, *common)
    _finish("validate", folder / "validate", *evaluation)
    if arm.scaled and study.split == "test":
        _finish("scale", folder / "scale", *evaluation, "--eval.samples=1", "--scale.problems_per_prompt=[1,2,3,4,5]")


def measure_free_alternatives(study: Study) -> None:
    """Once for all seeds, as nothing is trained."""
    model, data = f"--policy.name={study.model}", f"--data.val={study.problems(study.split)}"
    extent = ("--baselines.limits=[8,16,24,32,48,72]", "--baselines.allowance=20")
    _finish("baselines", study.free, model, data, *_PROTOCOL, *extent, *_FAST)


def compare_with_base(study: Study, arm: str, seed: int) -> Outcome:
    sides = [str(study.run(name, seed) / "validate") for name in (BASE, arm)]
    with (study.run(arm, seed) / "compare.txt").open("w") as file, contextlib.redirect_stdout(file):
        try:
            main(["compare", *sides])
        except SystemExit as end:
            return Outcome(end.code)
    return Outcome.SHOWN


def _finish(command: str, folder: Path, *flags: str) -> None:
    run = RunFolder(folder)
    if run.status().get("finished"):
        return
    try:
        main([command, *flags, f"--output={folder}"])
    except SystemExit as end:
        if (command, end.code) != ("fit", _STALLED):
            raise
        run.id = run.status()["id"]
        run.mark(command, finished=True)  # a collapse is a result, and is evaluated as it stands
