"""`check`: what would go wrong in `fit` with the same settings. It writes nothing."""

import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace

from lit_reason.config import Config
from lit_reason.errors import require
from lit_reason.methods.step import Step
from lit_reason.preflight import costs, findings, fitting
from lit_reason.preflight.trial import run_trial
from lit_reason.preparing import check_learning
from lit_reason.step.episodes.workers import keeping_tools
from lit_reason.storage.checkpoint_file import read_checkpoint
from lit_reason.workflows.machine import Machine, checked_llm


@dataclass
class CheckSettings:
    """What is checked.

    Args:
        prompts: How many of the run's prompts to sample. With 0 no weights are loaded.
        card: Plan for GPUs of this many GB, such as 24, 48 or 80. It needs no GPU and loads no weights.
    """

    prompts: int = 16
    card: float | None = None

    def __post_init__(self) -> None:
        require(self.prompts >= 0, "--check.prompts must be 0 or more")
        sized = self.card is None or 1 <= self.card <= 1024
        require(sized, "--check.card is a GPU's memory in GB: set a number such as 24, 48 or 80")


def check(config: Config, settings: CheckSettings) -> Iterator[findings.Finding]:
    """Those that need no weights come first."""
    config = _without_gpus(config) if settings.card else config
    llm = checked_llm(config, "fit", may_sample=False)
    machine, data = Machine.of(config, "fit"), config.data
    step, steps = config.start.step if config.start else 0, machine.trainer.max_steps
    collector = llm.collector(data.task, data.tasks)
    check_learning(config, steps)
    with closing(config.task.grader), llm.sampler, keeping_tools():
        yield findings.prompt_finding(collector, data.prompts(step)[0], llm.source.stop_ids)
        named = "the training set" if len(data.train_sets) == 1 else "the training set {}"
        sets = {named.format(name): problems for name, problems in data.train_sets.items()}
        yield findings.gold_finding(collector, sets | data.eval_sets)
        hardware, name = machine.hardware(), "device"
        if settings.card:
            hardware, name = (
                fitting.card(settings.card, machine.dtype, machine.world_size),
                f"{settings.card:g} GB card",
            )
        _restore_callbacks(config)
        validates = bool(data.eval_sets and machine.trainer.limit_val_batches)
        run = fitting.run_of(config, llm, hardware, machine.sharded, validates)
        samples = settings.prompts and not settings.card
        waits = samples and config.budget.needs_calibration  # the trial will measure the budget
        if not waits:
            yield fitting.memory_finding(run, name)
        if not samples:
            yield from findings.audit_findings(collector, sets, [])
            return
        # The model is whole, whatever the strategy: no other process is started.
        llm = llm.loaded(machine.device, machine.dtype, learns=True).trained(config.checkpoint_path)
        trial = run_trial(Step(replace(llm, step=step), [], data, config, steps), settings.prompts, machine.world_size)
        yield findings.reply_finding(trial)
        if config.uses_rl:
            yield findings.signal_finding(trial, config.rollout.dynamic_sampling)
        yield findings.budget_finding(trial)
        yield from findings.audit_findings(collector, sets, trial.groups)
        if waits:
            yield fitting.memory_finding(run, name)
        left, interval = max(steps - step, 0), machine.trainer.val_check_interval
        between = max(left - 1, 0) // interval if isinstance(interval, int) else 0
        yield costs.time_finding(config, trial, left, (step == 0) + between + (left > 0), machine.world_size)


def _without_gpus(config: Config) -> Config:
    devices = config.trainer["devices"]
    if isinstance(devices, list) or "," in str(devices):  # GPUs by their numbers
        devices = len(re.findall(r"\d+", str(devices)))
    precision = config.trainer["precision"] or "bf16-mixed"
    return config.changed("trainer", accelerator="cpu", devices=devices, precision=precision)


def _restore_callbacks(config: Config) -> None:
    stored = read_checkpoint(config.start.path).get("callbacks", {}) if config.start else {}
    for callback in (config.budget, config.pass_ratio):
        if state := stored.get(callback.state_key):
            callback.load_state_dict(state)
