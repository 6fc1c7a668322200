"""`scale`: one evaluation for each model, N and budget, and the cheapest setting among them."""

import gc
import itertools
import logging
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from lit_reason.analysis.scaling import conclude_scaling
from lit_reason.config import Config
from lit_reason.errors import UserError, require
from lit_reason.evaluation.evaluator import evaluate
from lit_reason.evaluation.suite import Suite
from lit_reason.preparing import check_sampler
from lit_reason.runs.lineage import restored
from lit_reason.sampling.server import ServerSampler
from lit_reason.settings import PolicySettings
from lit_reason.step.prompting import read_model
from lit_reason.storage.checkpoint_file import read_checkpoint
from lit_reason.storage.migrate import stored_config
from lit_reason.storage.run_folder import RunFolder
from lit_reason.terminal import printable
from lit_reason.workflows.fit import listed
from lit_reason.workflows.folders import evaluations_folder
from lit_reason.workflows.machine import Machine, checked_llm
from lit_reason.workflows.tracking import log_scaling

log = logging.getLogger(__name__)


@dataclass
class ScaleSettings:
    """The settings to measure. Every model is evaluated at every N and every budget.

    Args:
        models: Models, adapters, checkpoints or run folders, the reference first; null is the one model that
            --policy.name or --ckpt_path names.
        problems_per_prompt: The values of N.
        budgets: Limits on a whole rollout's tokens; null is --budget.eval_tokens.
    """

    models: list[str] | None = None
    problems_per_prompt: list[int] = field(default_factory=lambda: [1, 2, 3, 4, 5])
    budgets: list[int] | None = None

    def __post_init__(self) -> None:
        for name in ("problems_per_prompt", "budgets"):
            values = getattr(self, name)
            require(values is None or min(values, default=0) >= 1, f"--scale.{name} must list numbers of 1 or more")


@dataclass(frozen=True)
class Model:
    """Models differ only in these, so that all meet the same problems, prompts and sampling."""

    policy: dict[str, Any]  # its --policy flags
    checkpoint: Path | None


def listed_models(names: list[str] | None) -> list[Model]:
    found = [_model(name) for name in names or ()]
    return [model for number, model in enumerate(found) if model not in found[:number]]


def scale(config: Config, settings: ScaleSettings) -> str | None:
    """Rank 0 gets the closing text."""
    models = listed_models(settings.models)
    _check_models(config, [model.policy["name"] for model in models])
    models = models or [Model(asdict(config.policy), config.checkpoint_path)]
    checked_llm(config, "validate")
    config.data.check_packing(max(settings.problems_per_prompt))
    machine = Machine.of(config, "validate")
    with machine.started(), evaluations_folder(config, "scale") as run:
        for number, model in enumerate(models, 1):
            gc.collect()  # the model before must be gone when this one loads
            log.info(f"Model {number} of {len(models)}")
            _measure(config.changed("policy", **model.policy), model.checkpoint, settings, machine, run, number)
        if not machine.is_first:
            return None
        conclusion = conclude_scaling(run.path, config.margin)
        log_scaling(listed(config.trainer["logger"]), run)
        return f"{conclusion}\n\n{printable(f'Saved in {run.path}')}"


def _measure(
    config: Config, checkpoint: Path | None, settings: ScaleSettings, machine: Machine, run: RunFolder, number: int
) -> None:
    budgets = sorted(set(settings.budgets or [config.budget.eval_tokens]), reverse=True)
    with machine.running(config.open_llm(), config.task, run.path) as llm:
        llm = restored(llm, checkpoint, config.data)
        suite = Suite.of(config.data, config.own_parts, machine.trainer.max_steps)
        for size, budget in itertools.product(sorted(set(settings.problems_per_prompt)), budgets):
            log.info(f"N = {size}, budget {budget}")
            folder = run.path / "scale" / f"model-{number}-n-{size}-budget-{budget}"
            evaluate(llm.limited(tokens=budget), suite.asked(problems_per_prompt=size), folder)


def _check_models(config: Config, names: list[str]) -> None:
    """For all the listed models now, and not after the first ones have taken hours."""
    check_sampler(config, "validate")
    try:
        for name in names:
            read_model(name, config.sampler)
    except UserError as error:
        raise UserError(str(error).replace("--policy.name", "each of --scale.models")) from error
    if isinstance(config.sampler, ServerSampler) and len(names) > 1:
        require(
            len(set(map(config.sampler.served_name, names))) == len(names),
            "all of --scale.models would be answered by one served model: serve each under its name in that list "
            "and leave --sampler.model out, or scale one at a time",
        )


def _model(name: str) -> Model:
    path = Path(name).expanduser()
    checkpoint = RunFolder(path).checkpoint("last") if (path / "run.json").is_file() else path
    if checkpoint.suffix == ".ckpt" or checkpoint.is_file():
        return Model(stored_config(read_checkpoint(checkpoint))["policy"], checkpoint)
    return Model(asdict(PolicySettings(name=str(path) if path.is_dir() else name)), None)
