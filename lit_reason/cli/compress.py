"""`compress`, as a command and as a function. Both put `recommended` and a hardware recipe under the flags."""

import copy
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch
import yaml

from lit_reason.analysis.verdict import Outcome
from lit_reason.cli import arguments
from lit_reason.cli.trainer import ReasoningCLI
from lit_reason.compression.clock import Clock
from lit_reason.compression.conclusion import CompressResult
from lit_reason.compression.recipe import RECOMMENDED, default_recipe
from lit_reason.config import Config
from lit_reason.data.datamodule import Source, default_task
from lit_reason.errors import require
from lit_reason.preflight.alternatives import BaselineSettings
from lit_reason.recipes import contents, read, shipped
from lit_reason.runs.flags import flat_flags
from lit_reason.tasks import Task
from lit_reason.tasks.choosing import AnyTask, make_task, stored_settings
from lit_reason.workflows import compress as workflow
from lit_reason.workflows.compressing.job import SIZED, CompressSettings
from lit_reason.workflows.machine import Machine

_HARDWARE = ("cpu", "lora", "qlora", "fsdp")
_OF_A_METHOD = {"methods", "reward", "advantage", "loss"}  # a recipe that sets one of these is a method
_STEPS_BETWEEN_CANDIDATES = 8  # the papers' recipes validate only at the end, which would leave nothing to choose


@dataclass
class _Own:
    """The whole command.

    Args:
        time_limit: A limit on its time, as in 45m.
        general_instructions: Also check that the model still follows some general instructions.
        test_size: Judge on exactly this many problems and samples, as in 200x4, and in one round. By default the test
            set is sized for --margin, and judging stops once the verdict is clear.
    """

    time_limit: str | int | float | None = None
    general_instructions: bool = True
    test_size: str | int | None = None


def compress(
    policy: str | os.PathLike[str] | None = None,
    train: Any = None,
    *,
    task: AnyTask | None = None,
    tools: Sequence[Callable[..., Any]] | None = None,
    environment_factory: Any = None,
    margin: float | None = None,
    output: str | os.PathLike[str] | None = None,
    val: Any = None,
    test: Any = None,
    time_limit: str | None = None,
    trust_code: bool = False,
    flags: Sequence[str] = (),
) -> CompressResult:
    """Train a model to spend fewer tokens, judge it on unseen problems, and export it if the saving is shown.

    An argument that is left out is taken from `flags`, or else has the command's default. Bad input, and a model that
    solves almost nothing, raise a `UserError`.

    Args:
        policy: A Hub id or a folder.
        train: A path, a Hub id, a list of dicts, a `datasets.Dataset`, or a list of `Source`.
        task: A task's name, a reward function or a `Task`. By default `agree` for a log, and otherwise `math`.
        tools: Functions that the model may call, as TRL takes them. Replies are then episodes.
        environment_factory: An environment's class, as TRL takes it.
        margin: The loss of accuracy that you accept, as a share. By default 0.02.
        output: The folder for all results. The same call goes on in it after an interruption.
        val: The problems to choose a checkpoint and to judge on. By default some of `train`.
        test: A second set, which is evaluated before and after. `Source(rows, task=...)` gives it its own task.
        time_limit: A limit on the whole call, such as "45m".
        trust_code: Let someone else's run or export, given as a --config in `flags`, name code and servers.
        flags: More flags of the command, such as ["--config=mine.yaml", "--optim.lr=1e-5"].
    """
    require(not isinstance(flags, str), 'flags must be a list, as in flags=["--optim.lr=1e-5"]')
    sources = {"train": train, "val": val, "test": test}
    paths = {name: os.fspath(source) for name, source in sources.items() if isinstance(source, str | os.PathLike)}
    default = None if train is None or "train" in paths else default_task({"train": train}, "compress")
    own = None if task is None or isinstance(task, str) else copy.copy(make_task(task))
    named = {
        "policy": policy and {"name": os.fspath(policy)},
        "data": paths or None,
        "task": stored_settings(own) if own else task and {"name": task},
        "margin": margin,
        "output": output and os.fspath(output),
        "time_limit": time_limit,
    }
    argv = ["compress", f"--trust_code={trust_code}", *map(str, flags)]
    from_python = {key: value for key, value in named.items() if value is not None}
    has_tools = bool(tools or environment_factory or (own and own.tool_use))
    config, settings = _parse(argv, from_python, own, "math" if has_tools else default, has_tools)
    for name, source in sources.items():
        if source is not None and name not in paths:
            setattr(
                config.data, name, Source(**source) if isinstance(source, Mapping) and "source" in source else source
            )
    if own:
        given = config.written["task"]
        require(given["name"] == stored_settings(own)["name"], "two tasks were given: leave --task out of the flags")
        own.pass_score = given["pass_score"]
        own.timeout = given["timeout"]
    if tools or environment_factory:
        flagged = {name: config.written["task"][name] for name in ("max_turns", "concurrency")}
        own = make_task(config.task, tools=tools, environment=environment_factory, **flagged)
        config = replace(config, task=own, written=config.written | {"task": stored_settings(own)})
    require(
        Machine.of(config, "fit").world_size == 1,
        "from Python `compress` uses one device, as Lightning would run your program again for each other one: "
        "leave --trainer.devices out, or use the command `lit-reason compress`",
    )
    result = workflow.compress(config, settings, Clock())
    assert result is not None
    return result


def run(argv: list[str]) -> None:
    age = time.time() - psutil.Process().create_time() if argv == sys.argv[1:] else 0  # the imports count too
    clock = Clock(started=time.monotonic() - age)
    if result := workflow.compress(*_parse(argv), clock):
        print(result.summary)
        if status := Outcome[result.verdict.upper()].value:
            sys.exit(status)


def _parse(
    argv: list[str],
    from_python: dict[str, Any] | None = None,
    task: Task | None = None,
    default: str | None = None,
    has_tools: bool = False,
) -> tuple[Config, CompressSettings]:
    """Weakest first: the default recipe without its model and data, the hardware, the user's configs, their flags."""
    layers, flags = arguments.configs_and_flags(argv[1:])
    # A recipe is known by its content, since it may be named, extended, or given by a path.
    known = {name: contents(name)[-1] for name in shipped()}
    named = [next((name for name in known if known[name] == read(layer)), "") for layer in layers]
    chosen = {name: value for name, _, value in (flag.partition("=") for flag in flags)}
    for layer, name in zip(reversed(layers), reversed(named), strict=True):
        chosen = ({} if name in (*_HARDWARE, RECOMMENDED) else dict(flat_flags(read(layer) or {}))) | chosen
    fixed = {name for name in SIZED if f"--{name}" in chosen}
    own_hardware = set(named) & set(_HARDWARE)
    if own_hardware:
        fixed |= {"policy.nf4", "trainer.strategy"}

    defaults: dict[str, Any] = {
        "checkpoint": {"best": "tokens"},
        "trainer": {"val_check_interval": _STEPS_BETWEEN_CANDIDATES},
    }
    if from_python is not None:
        defaults["trainer"]["devices"] = 1
    # Another method's recipe takes the place of `recommended`, as a mix of the two would be neither.
    others = (name for name in dict.fromkeys(named) if name not in ("", RECOMMENDED))
    below = [defaults]
    if methods := [name for name in others if _OF_A_METHOD & set(known[name])]:
        method = f"{' and '.join(methods)}, in place of {RECOMMENDED}"
    else:
        recipe, method = default_recipe(chosen | dict(flat_flags(from_python or {})), has_tools)
        below.append(_without_model_and_data(known[recipe]))
    if not torch.cuda.is_available() or "cpu" in named or chosen.get("--trainer.accelerator") == "cpu":
        below.append(known["cpu"])
    elif not own_hardware:
        below.append(known["lora"])
    configs = [
        *map(yaml.safe_dump, below),
        *(layer for layer, name in zip(layers, named, strict=True) if name != RECOMMENDED),
    ]
    configs += [yaml.safe_dump(from_python)] if from_python else []

    groups = {"baselines": BaselineSettings, "": _Own}
    layered = [*(f"--config={layer}" for layer in configs), *flags]
    cli = ReasoningCLI(argv, "fit", groups, layered, task, from_python, default)
    require(
        cli.config.ckpt_path in (None, "last"),
        "`compress` goes on by itself, so leave --ckpt_path out: to start from a checkpoint, export it first",
    )
    return cli.settings, CompressSettings(cli.own["baselines"], **vars(cli.own[""]), fixed=fixed, method=method)


def _without_model_and_data(recipe: dict[str, Any]) -> dict[str, Any]:
    data = {name: value for name, value in recipe["data"].items() if name != "train"}
    policy = {name: value for name, value in recipe["policy"].items() if name != "name"}
    return recipe | {"policy": policy, "data": data}
