"""The module's arguments from stored settings: a checkpoint's, or a recipe's."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass, replace
from typing import Any

import yaml
from jsonargparse import ArgumentError, ArgumentParser, set_parsing_settings

from lit_reason.config import PARTS, SETTINGS, Config
from lit_reason.errors import UserError, require
from lit_reason.methods.method import Method
from lit_reason.recipes import contents
from lit_reason.rl.terms import Term
from lit_reason.sampling.builtin import BuiltinSampler
from lit_reason.sampling.sampler import Sampler
from lit_reason.settings import PolicySettings
from lit_reason.storage.trust import Trust
from lit_reason.tasks.choosing import make_task

_OF_TOOLS = {"tools": "tools", "environment_factory": "environment", "max_turns": "max_turns"}  # as --task calls them
_ARGUMENTS = {*SETTINGS, *PARTS, "task", "sampler", "methods", "output", "lora_rank", *_OF_TOOLS}


def config_of(policy: object, lora_rank: int | None, groups: Mapping[str, Any]) -> Config:
    """From the module's arguments."""
    require(
        isinstance(policy, str | os.PathLike | PolicySettings),
        f"the policy must be a Hub id or a folder, and this is a {type(policy).__name__}: lit-reason loads the weights "
        "itself, so save a loaded model and its tokenizer with save_pretrained(FOLDER), and give FOLDER",
    )
    unknown = ", ".join(groups.keys() - _ARGUMENTS)
    require(not unknown, f"ReasoningModule has no argument {unknown}: use {', '.join(sorted(_ARGUMENTS))}")
    settings = policy if isinstance(policy, PolicySettings) else PolicySettings(str(policy))
    settings = replace(settings, name=str(settings.name))  # a checkpoint cannot hold a Path
    if lora_rank is not None:
        settings = replace(settings, lora_rank=lora_rank)
    given = {name: value for name, value in groups.items() if value is not None}
    tool_use = {flag: given.pop(name) for name, flag in _OF_TOOLS.items() if name in given}
    given["task"] = make_task(given.get("task", "math"), **tool_use)
    return Config(policy=settings, **given)


def recipe_arguments(names: str | Sequence[str], given: dict[str, Any]) -> dict[str, Any]:
    layers = [layer for name in ([names] if isinstance(names, str) else names) for layer in contents(name)]
    return _arguments(layers, given)


def checkpoint_arguments(checkpoint: Mapping[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """`given` may also hold `trust_code`."""
    config, given = yaml.safe_load(checkpoint["config"]), dict(given)
    trust = Trust(bool(given.pop("trust_code", False)))
    trust.admit(config, "the checkpoint")
    used = {name: config[name] for name in (*PARTS, "methods", "task") if name in config and name not in given}
    trust.check_imports(used)
    trust.check(used)
    return _arguments([{name: value for name, value in config.items() if name != "sampler"}], given)


def _arguments(layers: list[dict[str, Any]], given: dict[str, Any]) -> dict[str, Any]:
    """Later layers win, and each given argument replaces its group. A model's name replaces only the name."""

    def merged(name: str) -> dict[str, Any]:
        return {key: value for layer in layers for key, value in layer.get(name, {}).items()}

    given = {name: value for name, value in given.items() if value is not None}
    if isinstance(given.get("policy"), str | os.PathLike):
        given["policy"] = PolicySettings(**merged("policy") | {"name": os.fspath(given["policy"])})
    arguments = {name: kind(**merged(name)) for name, kind in SETTINGS.items() if name not in given}
    for name in (*PARTS, "methods", "sampler"):
        if name not in given and (specs := [layer[name] for layer in layers if layer.get(name)]):
            arguments[name] = build(name, *specs)
    return arguments | {"task": merged("task") or "math"} | given


def allow_subclasses() -> None:
    """By default jsonargparse takes no subclass of a dataclass."""
    set_parsing_settings(subclasses_enabled=[*filter(is_dataclass, PARTS.values()), Term, Method])


def add_part(parser: ArgumentParser, name: str) -> None:
    """The flags of a group that takes a class."""
    if name == "methods":
        parser.add_argument("--methods", type=list[Method] | None, help="The methods to take in turn; null is RL.")
        return
    default = BuiltinSampler if name == "sampler" else PARTS[name]
    base = Sampler if name == "sampler" else default
    parser.add_subclass_arguments(base, name, default={"class_path": f"{default.__module__}.{default.__name__}"})


def build(name: str, *specs: Any) -> Any:
    allow_subclasses()
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--config", action="config")
    add_part(parser, name)
    try:
        return parser.instantiate(parser.parse_args([f"--config={yaml.safe_dump({name: spec})}" for spec in specs]))[
            name
        ]
    except ArgumentError as error:
        named = specs[-1].get("class_path", "") if isinstance(specs[-1], dict) else ""
        raise UserError(
            f"cannot build the run's {name} {named}: work in a folder where it can be imported, "
            f"or in Python pass it as {name}= ({error})"
        ) from error
