"""Every setting of a command, as one value. Each field is the group of flags with its name."""

import copy
import dataclasses
import inspect
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import yaml
from jsonargparse import ArgumentParser

from lit_reason.analysis.verdict import DEFAULT_MARGIN, check_margin
from lit_reason.callbacks.budget import BudgetEnforcer
from lit_reason.callbacks.checkpoints import Checkpointer
from lit_reason.callbacks.entropy import EntropyLogger
from lit_reason.callbacks.objective import Objective
from lit_reason.callbacks.pass_ratio import PassRatioEMA
from lit_reason.callbacks.plateau import Plateau
from lit_reason.data.datamodule import ProblemDataModule
from lit_reason.errors import require
from lit_reason.grading.grader import Grader
from lit_reason.grading.prompt_format import PromptFormat
from lit_reason.llm import LLM
from lit_reason.methods.method import Method, method_at
from lit_reason.methods.rl import RL
from lit_reason.methods.step import Training
from lit_reason.rl.advantages import Advantage
from lit_reason.rl.filters import GroupFilter
from lit_reason.rl.losses import Loss
from lit_reason.rl.revisers import Reviser
from lit_reason.rl.rewards import Reward
from lit_reason.runs.start import Start
from lit_reason.sampling.builtin import BuiltinSampler
from lit_reason.sampling.sampler import Sampler
from lit_reason.settings import EvalProtocol, OptimSettings, PolicySettings, RolloutSettings, init_args, is_plain
from lit_reason.step.fingerprints import own_arguments
from lit_reason.tasks import MathTask, Task
from lit_reason.tasks.choosing import stored_settings

# The groups whose class is fixed.
SETTINGS: dict[str, type] = {
    "policy": PolicySettings,
    "rollout": RolloutSettings,
    "optim": OptimSettings,
    "budget": BudgetEnforcer,
    "pass_ratio": PassRatioEMA,
    "entropy": EntropyLogger,
    "plateau": Plateau,
}
# Each of these may be swapped for a subclass, by its `class_path`.
PARTS: dict[str, type] = {
    "prompt": PromptFormat,
    "grader": Grader,
    "reviser": Reviser,
    "filter": GroupFilter,
    "reward": Reward,
    "advantage": Advantage,
    "loss": Loss,
}


@dataclass(frozen=True, kw_only=True)
class Config(Training):
    policy: PolicySettings
    task: Task = field(default_factory=MathTask)
    prompt: PromptFormat = field(default_factory=PromptFormat)
    sampler: Sampler = field(default_factory=BuiltinSampler)
    grader: Grader | None = None  # None is the task's
    methods: list[Method] | None = None  # None is RL alone
    entropy: EntropyLogger = field(default_factory=EntropyLogger)
    plateau: Plateau = field(default_factory=Plateau)
    objective: Objective = field(default_factory=Objective)
    checkpoint: Checkpointer = field(default_factory=Checkpointer)
    data: ProblemDataModule = field(default_factory=ProblemDataModule)  # it holds --eval and the seed too
    trainer: dict[str, Any] = field(default_factory=dict)  # the arguments of Lightning's
    margin: float = DEFAULT_MARGIN
    output: Path | None = None
    start: Start | None = None  # the checkpoint at --ckpt_path
    resumes_last: bool = False  # --ckpt_path is `last`, whether or not there is one yet
    trusted: bool = False  # all the code and servers that it names are the user's own choice
    written: dict[str, Any] = field(default_factory=dict)  # as the command line gave it; empty in Python
    own_parts: dict[str, str] = field(default_factory=dict)  # describes a prompt or a grader of the user's own

    def __post_init__(self) -> None:
        check_margin(self.margin)
        self.task.grader = self.grader or self.task.grader
        require(all(each.steps for each in self.phases[:-1]), "each of --methods but the last needs its `steps`")
        only_rl = all(isinstance(each, RL) for each in self.phases)
        require(only_rl or not self.rollout.lag, "only RL can sample ahead: set --rollout.lag=0")
        if self.trainer.get("max_steps", 0) > self.last_step:
            object.__setattr__(self, "trainer", self.trainer | {"max_steps": self.last_step})
        # Only once, as a grader may fill a cache or count its calls later.
        for name, part in {"prompt": self.prompt, "grader": self.task.grader}.items():
            if name not in self.own_parts:
                self.own_parts[name] = own_arguments(part, PARTS[name], self.written.get(name) or spec_of(part))

    @property
    def phases(self) -> list[Method]:
        return self.methods or [RL()]

    @property
    def last_step(self) -> int:
        """That of the last method, if it has an end."""
        return sum(each.steps or 0 for each in self.phases) if self.phases[-1].steps else sys.maxsize

    @property
    def uses_rl(self) -> bool:
        return any(isinstance(each, RL) for each in self.phases)

    @property
    def prompts_per_step(self) -> int:
        """The mean over the run, for estimates."""
        steps = range(max(self.trainer.get("max_steps", 0), 1))
        counts = [method_at(self.phases, step)[0].prompts(self.data.prompts_per_step) for step in steps]
        return round(sum(counts) / len(counts))

    @property
    def needs_reference(self) -> bool:
        return self.loss.kl > 0 or any(each.needs_reference for each in self.phases)

    @property
    def checkpoint_path(self) -> Path | None:
        return self.start.path if self.start else None

    def open_llm(self) -> LLM:
        llm = LLM.open(self.policy, self.prompt, self.sampler, self.budget.limits)
        llm.stages.shown = self.trainer.get("enable_progress_bar") is not False
        return llm

    def changed(self, group: str, **values: Any) -> Self:
        """With some settings of one group changed, in what is stored too."""
        part = copy.copy(getattr(self, group))
        (part if isinstance(part, dict) else vars(part)).update(values)
        written = self.written and self.written | {group: self.written[group] | values}
        return replace(self, written=written, **{group: part})

    def writing_to(self, folder: Path) -> Self:
        return replace(self, output=folder, written=self.written and self.written | {"output": str(folder)})

    def as_dict(self) -> dict[str, Any]:
        """As `config.yaml` and checkpoints hold it. Data that Python gave as objects is left out."""
        if self.written:
            return copy.deepcopy(self.written)
        stored: dict[str, Any] = {name: init_args(getattr(self, name), kind) for name, kind in SETTINGS.items()}
        stored |= {name: spec_of(self.task.grader if name == "grader" else getattr(self, name)) for name in PARTS}
        data = init_args(self.data, ProblemDataModule)
        data |= {name: None for name in ("train", "val", "test") if not isinstance(data.get(name), str)}
        stored |= {"task": stored_settings(self.task), "eval": init_args(self.data.protocol, EvalProtocol)}
        stored |= {"methods": list(map(spec_of, self.methods)) if self.methods else None}
        return {"seed_everything": data.pop("seed"), "data": data, **stored}

    def as_yaml(self) -> str:
        return yaml.safe_dump(self.as_dict(), sort_keys=False)


def spec_of(part: Any) -> dict[str, Any]:
    """Its class, and those of its arguments that it keeps under their names."""
    parameters = inspect.signature(type(part)).parameters
    names = list(parameters)
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):  # jsonargparse sees where they are passed
        names = ArgumentParser().add_class_arguments(type(part), fail_untyped=False)
    arguments = {name: getattr(part, name) for name in names if hasattr(part, name)}
    if isinstance(part, Reward) and arguments.get("terms"):
        arguments["terms"] = list(map(spec_of, arguments["terms"]))
    if isinstance(part, PromptFormat) and arguments.get("example"):
        arguments["example"] = list(map(dataclasses.asdict, arguments["example"]))
    arguments = {name: value for name, value in arguments.items() if is_plain(value)}
    return {"class_path": f"{type(part).__module__}.{type(part).__qualname__}", "init_args": arguments}
