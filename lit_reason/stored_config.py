"""The config that a checkpoint holds: written from a module's parts, and built into those parts again."""

import dataclasses
import inspect
from typing import Any

import yaml
from jsonargparse import ArgumentError, ArgumentParser, set_parsing_settings

from lit_reason.callbacks.budget import BudgetEnforcer
from lit_reason.callbacks.entropy import EntropyLogger
from lit_reason.callbacks.pass_ratio import PassRatioEMA
from lit_reason.callbacks.plateau import Plateau
from lit_reason.data.datamodule import ProblemDataModule
from lit_reason.errors import UserError
from lit_reason.grading.grader import Grader
from lit_reason.grading.prompt_format import PromptFormat
from lit_reason.rl.advantages import Advantage
from lit_reason.rl.filters import GroupFilter
from lit_reason.rl.losses import Loss
from lit_reason.rl.revisers import Reviser
from lit_reason.rl.rewards import Reward
from lit_reason.rl.terms import Term
from lit_reason.settings import EvalProtocol, OptimSettings, PolicySettings, RolloutSettings, init_args, is_plain
from lit_reason.storage.trust import Trust
from lit_reason.tasks.choosing import stored_settings

# Each is a group of flags, and an argument of the module.
SETTINGS: dict[str, type] = {
    "policy": PolicySettings,
    "rollout": RolloutSettings,
    "optim": OptimSettings,
    "budget": BudgetEnforcer,
    "pass_ratio": PassRatioEMA,
    "entropy": EntropyLogger,
    "plateau": Plateau,
}
# Each may be swapped for a subclass, by its `class_path`.
PARTS: dict[str, type] = {
    "prompt": PromptFormat,
    "grader": Grader,
    "reviser": Reviser,
    "filter": GroupFilter,
    "reward": Reward,
    "advantage": Advantage,
    "loss": Loss,
}


def allow_subclasses() -> None:
    """By default jsonargparse takes no subclass of a dataclass."""
    set_parsing_settings(subclasses_enabled=[PromptFormat, Reviser, GroupFilter, Reward, Term, Advantage, Loss])


def config_of(module: Any) -> dict[str, Any]:
    """As the command line would write it. Data that was given as objects is left out."""
    own = {"policy": module.policy_settings, "prompt": module.collector.encoder.wording, "grader": module.task.grader}
    config = {name: init_args(own.get(name) or getattr(module, name), kind) for name, kind in SETTINGS.items()}
    config |= {name: spec_of(own.get(name) or getattr(module, name)) for name in PARTS}
    data = init_args(module.data, ProblemDataModule)
    data |= {name: None for name in ("train", "val", "test") if not isinstance(data.get(name), str)}
    config |= {"task": stored_settings(module.task), "eval": init_args(module.data.protocol, EvalProtocol)}
    return {"seed_everything": data.pop("seed"), "data": data, **config}


def spec_of(part: Any) -> dict[str, Any]:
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


def build(name: str, spec: dict[str, Any]) -> Any:
    allow_subclasses()
    parser = ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(PARTS[name], name)
    try:
        return parser.instantiate(parser.parse_object({name: spec}))[name]
    except ArgumentError as error:
        raise UserError(
            f"cannot build the run's {name} {spec.get('class_path')}: work in a folder where it can be imported, "
            f"or in Python pass it as {name}= ({error})"
        ) from error


def arguments_from(checkpoint: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The module's arguments. A model that is given by its name says where the starting model is now.

    `given` may also hold `trust_code`.
    """
    config = yaml.safe_load(checkpoint["config"])
    given = dict(given)
    trust = Trust(bool(given.pop("trust_code", False)))
    trust.admit(config, "the checkpoint")
    used = {name: config[name] for name in (*PARTS, "task") if name in config and name not in given}
    trust.check_imports(used)
    trust.check(used)
    if not isinstance(given.get("policy"), PolicySettings | None):
        given = given | {"policy": PolicySettings(**config["policy"] | {"name": str(given["policy"])})}
    arguments = {name: kind(**config.get(name, {})) for name, kind in SETTINGS.items()}
    arguments |= {name: build(name, config[name]) for name in PARTS if name in config and name not in given}
    return arguments | {"task": config.get("task", "math")} | given
