"""The commands that `compress` runs in turn. All have one command line, one split of the data and one task."""

import copy
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning.pytorch.cli import LightningArgumentParser

from lit_reason.cli import arguments
from lit_reason.cli.baselines import BaselinesCLI
from lit_reason.compression.hardware import RECIPES, Recipes, pick_recipes
from lit_reason.compression.sets import SplitDataModule
from lit_reason.errors import CleanStop, UserError, require
from lit_reason.preflight import fitting, memory
from lit_reason.settings import EvalProtocol
from lit_reason.strategies import ShardedStrategy, compute_type
from lit_reason.tasks import Task
from lit_reason.tasks.choosing import TaskSettings, make_task, stored_settings

_RECIPES_OWN = {"policy": ("name",), "data": ("train", "val", "test")}
_OF_A_METHOD = {"reward", "advantage", "loss"}  # a recipe that sets one of these is a method
_STEPS_BETWEEN_CANDIDATES = 8  # the papers' recipes validate only at the end, which would leave nothing to choose


@dataclass
class Request:
    """What the user asked for. From Python, the task and the sources may be objects that no flag can name."""

    flags: list[str]
    task: Task | None = None
    sources: dict[str, Any] = field(default_factory=dict)
    from_python: bool = False


class StageCLI(BaselinesCLI):
    """`first` is an earlier stage, whose problems and task this one takes."""

    datamodule: SplitDataModule
    own_flags = ("baselines", "time_limit")

    def __init__(
        self, request: Request, recipes: Recipes, first: "StageCLI | None", command: str = "compress", *flags: str
    ) -> None:
        self.request, self.recipes, self.first = request, recipes, first
        super().__init__([command, *request.flags, *flags], "fit" if command in ("compress", "fit") else "validate")

    def next_stage(self, command: str, output: Path, *flags: str) -> "StageCLI":
        gc.collect()  # the stage before must let go of its model
        torch.cuda.empty_cache()
        samples = f"--eval.samples={self.datamodule.split.choosing_size.samples}"
        return StageCLI(self.request, self.recipes, self, command, f"--output={output}", samples, *flags)

    def prepare_arguments(self, flags: list[str]) -> list[str]:
        """Weakest first: `recommended` without its model and data, the hardware, the user's configs, their flags.

        Another method's recipe takes the place of `recommended`, as a mix of the two would be neither.
        """
        shipped, (configs, own) = arguments.recipes(), arguments.configs_and_flags(flags)
        # A recipe is known by its content, since it may be named, extended, or given by a path.
        known = {name: _read(arguments.layers(path)[-1]) for name, path in shipped.items()}
        named = [name for config in map(_read, configs) for name in known if known[name] == config]
        self.named_recipes = [name for name in RECIPES if name in named]
        self.methods = [name for name in named if name != "recommended" and _OF_A_METHOD & known[name].keys()]
        trainer = {"val_check_interval": _STEPS_BETWEEN_CANDIDATES}
        trainer |= {"devices": 1} if self.request.from_python else {}
        defaults: dict[str, Any] = {"checkpoint": {"best": "tokens"}, "trainer": trainer}
        defaults |= {"task": stored_settings(self.request.task)} if self.request.task else {}
        self.trust.allow(defaults)
        hardware = [layer for name in self.recipes for layer in arguments.layers(shipped[name])]
        method = [] if self.methods else arguments.layers(shipped["recommended"])
        layers = [yaml.safe_dump(defaults), *map(_without_model_and_data, method), *hardware]
        layers += [layer for layer in configs if _read(layer) != known["recommended"]]
        return [*(f"--config={layer}" for layer in layers), *own]

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument("--time_limit", type=str | int | float | None, help="For the whole command, as in 45m.")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        if self.command == "fit":
            return super().parse_arguments(parser, args)
        self.config, self.start, self.checkpoint = parser.parse_args(args), None, None

    def before_instantiate_classes(self) -> None:
        config, trainer = self.config, self.config.trainer
        require(not config.budget.force_answer, "`compress` tries forcing itself: leave --budget.force_answer out")
        require(
            config.ckpt_path in (None, "last"),
            "`compress` goes on by itself, so leave --ckpt_path out: to start from a checkpoint, export it first",
        )
        require(config.data.holdout_by != "position", "`compress` splits by content: leave --data.holdout_by out")
        require(trainer.max_steps != 0, "`compress` has to train: raise --trainer.max_steps, or use `baselines`")
        require(
            trainer.enable_checkpointing is not False and trainer.limit_val_batches is None,
            "`compress` chooses a checkpoint by whole validations: "
            "leave --trainer.enable_checkpointing and --trainer.limit_val_batches out",
        )

    def make_datamodule(self, protocol: EvalProtocol, seed: int, data: dict[str, Any]) -> SplitDataModule:
        module = SplitDataModule(protocol, seed, **data | self.request.sources)
        module.margin, module.earlier = self.config.margin, self.first.datamodule if self.first else None
        return module

    def make_task(self, settings: TaskSettings) -> Task:
        if self.first:
            return self.first.model.task
        if not self.request.task:
            return make_task(settings)
        task = copy.copy(self.request.task)
        require(settings.name == stored_settings(task)["name"], "two tasks were given: leave --task out of the flags")
        task.pass_score, task.timeout = settings.pass_score, settings.timeout
        return task

    @property
    def world_size(self) -> int:
        return self.trainer.num_devices * self.trainer.num_nodes

    def planned_run(self) -> memory.Run:
        trainer = self.trainer
        machine = trainer.strategy.root_device, compute_type(trainer), self.world_size, trainer.num_devices
        sharded = isinstance(trainer.strategy, ShardedStrategy)
        return fitting.run_of(self.model, fitting.this_machine(*machine), sharded, validates=True)

    @contextmanager
    def all_ranks(self) -> Iterator[None]:
        """Lightning would start the other ranks at the first evaluation, but they must agree on the folder before."""
        strategy = self.trainer.strategy
        if self.world_size > 1:
            strategy.connect(self.model)
            if strategy.launcher:
                strategy.launcher.launch(lambda: None, trainer=self.trainer)
            strategy.setup_environment()
        started = getattr(strategy.launcher, "procs", [])
        try:
            yield
        except (UserError, CleanStop) as error:
            others = started.copy()
            started.clear()  # or Lightning would kill this rank when they end, and its message would be lost
            for process in others if isinstance(error, UserError) else ():
                process.kill()  # they may be waiting for this one
            raise


def first_stage(request: Request) -> tuple[StageCLI, str]:
    """It has read the data and checked the flags, and loads no weights. The text names its recipes."""
    first = StageCLI(request, ("lora",) if torch.cuda.is_available() else ("cpu",), None)
    require(
        first.world_size == 1 or not request.from_python,
        "from Python `compress` uses one device, as Lightning would run your program again for each other one: "
        "leave --trainer.devices out, or use the command `lit-reason compress`",
    )

    def under(recipes: Recipes) -> StageCLI:
        return first if recipes == first.recipes else StageCLI(request, recipes, first)

    def shortfall(recipes: Recipes) -> str | None:
        try:
            return memory.shortfall(under(recipes).planned_run())
        except UserError as error:  # the user's own flags rule it out
            return str(error)

    gpus = first.world_size * (first.trainer.strategy.root_device.type == "cuda")
    recipes, reason = pick_recipes(gpus, first.named_recipes, shortfall)
    try:
        chosen = under(recipes)
    except UserError:
        chosen, reason = first, "your flags rule out the leaner recipes"
    names = " ".join(f"--config {name}" for name in dict.fromkeys([*chosen.recipes, *first.named_recipes]))
    method = (
        f"{' and '.join(dict.fromkeys(first.methods))}, in place of recommended" if first.methods else "recommended"
    )
    lines = [f"Method: {method}.", f"Hardware: {names}, because {reason}."]
    if "qlora" in chosen.recipes:
        run = chosen.planned_run()
        lines.append(
            f"That changes the model to 4-bit weights, and allows for training on replies of "
            f"{run.trained_length - run.prompt_tokens:,} tokens. With a lower --budget.tokens, lora alone may fit."
        )
    return chosen, "\n".join(lines)


def _read(layer: Path | str) -> Any:
    return yaml.safe_load(layer if isinstance(layer, str) else layer.read_bytes())


def _without_model_and_data(layer: Path | str) -> str:
    config = _read(layer)
    for group, names in _RECIPES_OWN.items():
        config[group] = {name: value for name, value in config.get(group, {}).items() if name not in names}
    return yaml.safe_dump({key: value for key, value in config.items() if value != {}}, sort_keys=False)
