"""`lit-reason scale`: one evaluation for each model, N and budget, and the cheapest setting among them."""

import gc
import itertools
import logging
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.loggers.logger import DummyLogger

from lit_reason.analysis.scaling import conclude_scaling
from lit_reason.analysis.verdict import check_margin
from lit_reason.cli.tracking import log_scaling
from lit_reason.cli.trainer import ReasoningCLI
from lit_reason.errors import UserError, require
from lit_reason.sampling.sampler import Sampler
from lit_reason.sampling.server import ServerSampler
from lit_reason.settings import PolicySettings
from lit_reason.step.prompting import read_model
from lit_reason.storage.checkpoint_file import read_checkpoint
from lit_reason.storage.run_folder import OneEvaluation, RunFolder
from lit_reason.terminal import printable

log = logging.getLogger(__name__)


@dataclass
class ScaleSettings:
    """The settings to measure. Every model is evaluated at every N and every budget.

    Args:
        models: Models, adapters, checkpoints or run folders, the reference first; null is the one model that
            --policy.name or --ckpt_path names.
        problems_per_prompt: The values of N.
        budgets: Limits on a whole rollout's tokens; null is --budget.eval_tokens.
        margin: The loss of accuracy that you accept, as a share; null is --margin.
    """

    models: list[str] | None = None
    problems_per_prompt: list[int] = field(default_factory=lambda: [1, 2, 3, 4, 5])
    budgets: list[int] | None = None
    margin: float | None = None

    def __post_init__(self) -> None:
        for name in ("problems_per_prompt", "budgets"):
            values = getattr(self, name)
            require(values is None or min(values, default=0) >= 1, f"--scale.{name} must list numbers of 1 or more")
        check_margin(self.margin or 0)


@dataclass(frozen=True)
class _Model:
    policy: dict[str, Any]  # its --policy flags
    checkpoint: Path | None


class ScaleCLI(ReasoningCLI):
    """Models differ only in their --policy flags, so that all meet the same problems, prompts and sampling."""

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(ScaleSettings, "scale")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """The first listed checkpoint passes on its run's settings, as --ckpt_path would."""
        flags = parser.parse_args(args)
        listed = [_listed_model(name) for name in flags.scale.models or ()]
        self.models = [model for number, model in enumerate(listed) if model not in listed[:number]]
        first = next((model.checkpoint for model in self.models if model.checkpoint), None)
        super().parse_arguments(parser, [*args, f"--ckpt_path={first}"] if first and not flags.ckpt_path else args)
        self.models = self.models or [_Model(self.config.policy.as_dict(), self.checkpoint)]
        self.config.policy.name = self.config.policy.name or self.models[0].policy["name"]
        if self.config.scale.margin is None:  # stored as a number, so that a folder from before --margin goes on
            self.config.scale.margin = self.config.margin
        self._unchecked = [model.policy["name"] for model in self.models] if listed else []

    def check_sampler(self, sampler: Sampler) -> None:
        """For all the listed models now, and not after the first ones have taken hours."""
        super().check_sampler(sampler)
        names, self._unchecked = self._unchecked, []
        try:
            for name in names:
                read_model(name, sampler)
        except UserError as error:
            raise UserError(str(error).replace("--policy.name", "each of --scale.models")) from error
        if isinstance(sampler, ServerSampler) and len(names) > 1:
            require(
                len(set(map(sampler.served_name, names))) == len(names),
                "all of --scale.models would be answered by one served model: serve each under its name in that list "
                "and leave --sampler.model out, or scale one at a time",
            )

    def measure(self, model: _Model, folder: Path, number: int) -> None:
        """The module keeps its weights from one evaluation to the next. Saved prompts are not sampled again."""
        self.config.update(model.policy, "policy")
        self.checkpoint = model.checkpoint
        self.instantiate_classes()
        gc.collect()  # the model before must be gone when this one loads
        self.trainer.loggers, self.model.metrics_file = [], DummyLogger()  # one row a step cannot hold a curve
        settings: ScaleSettings = self.config_init.scale
        self.datamodule.check_packing(max(settings.problems_per_prompt))
        budgets = sorted(set(settings.budgets or [self.model.budget.eval_tokens]), reverse=True)
        self.model.sizes_sampler = False  # so that a server which is started for the first setting serves them all
        with self.model.collector.sampler:
            for size, budget in itertools.product(sorted(set(settings.problems_per_prompt)), budgets):
                log.info(f"Model {number} of {len(self.models)}, N = {size}, budget {budget}")
                self.datamodule.protocol.problems_per_prompt, self.model.budget.eval_tokens = size, budget
                self.model.run = OneEvaluation(folder / f"model-{number}-n-{size}-budget-{budget}")
                self.run_stage()


def _listed_model(name: str) -> _Model:
    path = Path(name).expanduser()
    checkpoint = RunFolder(path).checkpoint("last") if (path / "run.json").is_file() else path
    if checkpoint.suffix == ".ckpt" or checkpoint.is_file():
        return _Model(yaml.safe_load(read_checkpoint(checkpoint)["config"])["policy"], checkpoint)
    return _Model(asdict(PolicySettings(name=str(path) if path.is_dir() else name)), None)


def run(argv: list[str]) -> None:
    cli = ScaleCLI(argv, stage="validate")
    folder, loggers, writes = cli.run, cli.trainer.loggers, cli.trainer.is_global_zero
    try:
        if writes:
            cli.open_run_folder()
        for number, model in enumerate(cli.models, 1):
            cli.measure(model, folder.path / "scale", number)
        if writes:
            conclusion = conclude_scaling(folder.path, cli.config.scale.margin)
            folder.mark(cli.command, finished=True)
            print(f"{conclusion}\n\n{printable(f'Saved in {folder.path}')}")
            log_scaling(loggers, folder)
    finally:
        folder.release()
