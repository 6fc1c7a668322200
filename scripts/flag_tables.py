"""Write docs/flags.md from the parsers behind `--help`. Run `python -m scripts.flag_tables` after changing a flag."""

import argparse
import contextlib
import json
import pkgutil
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from jsonargparse import ArgumentParser

from lit_reason import cli
from lit_reason.recipes import contents, shipped
from lit_reason.runs.flags import PACE

PAGE = Path(__file__).parents[1] / "docs/flags.md"
LONGEST_DEFAULT = 40
COMMANDS = """# Flags

<!-- Written by `python -m scripts.flag_tables` from the settings' docstrings. Edit those, and not this page. -->

These are the defaults before any [recipe](configuration.md#recipes-and-precedence), and `compress` starts from
`recommended`. An empty default is null. Add `--print_config` to a command to see the values that it would use. A flag
marked † [only sets the pace](configuration.md#flags-that-only-set-the-pace).

## Commands
"""
GROUPS = """## Groups

Every command that runs a model takes these flags. It also takes `--config`,
[`--trust_code`](configuration.md#files-from-other-people), and Lightning's other flags under `trainer`. `--task` is
short for `--task.name`, and `--slices=a,b` for `--data.slices`.
"""
CLASSES = """## Classes

A recipe can put one of these classes in a group, which then takes these flags.
"""
# The others are Lightning's own, and mean what its manual says.
TRAINER_FLAGS = {
    "max_steps": "The steps to train for. A step may make several updates.",
    "val_check_interval": "The steps between two validations; null validates only at the start and at the end.",
    "accelerator": "`cpu` or `cuda`.",
    "devices": "The ranks on each node; `auto` is every GPU, or one CPU process.",
    "num_nodes": "The nodes. Under `torchrun` or SLURM it is taken from the launcher.",
    "strategy": "`ddp` or `fsdp`; `auto` is `ddp` on several devices.",
    "precision": "`bf16-mixed` or `32`; null is the first on a GPU that has bf16.",
    "logger": "A Lightning logger, beside the run folder's `metrics.csv`.",
    "enable_progress_bar": "False hides the progress.",
}

Flags = dict[str, argparse.Action]


def flags_of(parser: argparse.ArgumentParser) -> Flags:
    """Those that hold a setting, by name."""
    return {
        action.option_strings[0] if action.option_strings else action.dest.upper(): action
        for action in parser._actions
        if action.default is not argparse.SUPPRESS and action.dest != "config" and action.help != argparse.SUPPRESS
    }


def command_flags(command: str) -> Flags:
    with mock.patch.object(ArgumentParser, "print_help", autospec=True) as shown, contextlib.suppress(SystemExit):
        cli.main([command, "--help", "all"])
    return flags_of(shown.call_args.args[0])


def class_flags(class_path: str, group: str) -> Flags:
    parser = ArgumentParser()
    parser.add_class_arguments(pkgutil.resolve_name(class_path), group)
    return flags_of(parser)


def named_classes(config: Any, group: str = "") -> Iterator[tuple[str, str]]:
    """Each of our classes that a config names, with the group that it is given to."""
    if isinstance(config, list):
        for item in config:
            yield from named_classes(item, group)
    elif isinstance(config, dict):
        if config.get("class_path", "").startswith("lit_reason."):
            yield config["class_path"], group
        for key, value in config.items():
            yield from named_classes(value, group if key == "init_args" else f"{group}.{key}".lstrip("."))


def shared_groups(flags: Flags) -> dict[str, Flags]:
    groups: dict[str, Flags] = defaultdict(dict)
    for name, action in flags.items():
        group, dot, own_name = action.dest.partition(".")
        if class_path := getattr(action.default, "class_path", None):
            groups[group] |= class_flags(class_path, group)
        elif group != "trainer":
            groups[group if dot else "general"][name] = action
        elif own_name in TRAINER_FLAGS:
            action.help = TRAINER_FLAGS[own_name]
            groups[group][name] = action
    return groups


def markdown(text: str) -> str:
    """Help as one line, with each flag in backticks."""
    line = " ".join(text.replace("%%", "%").split())
    return re.sub(r"`[^`]*`|(--\w+(?:\.\w+)*)", lambda found: f"`{found[1]}`" if found[1] else found[0], line)


def default_cell(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value)
    if len(text) > LONGEST_DEFAULT:
        return "see `--help=all`"
    return "" if text in ("null", "") else f"`{text}`"


def row(name: str, action: argparse.Action) -> str:
    cells = [f"`{name}` †" if name in PACE else f"`{name}`", default_cell(action.default), markdown(action.help or "")]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def section(title: str, flags: Flags, text: str = "") -> str:
    table = ["| Flag | Default | Meaning |", "|---|---|---|", *(row(*flag) for flag in flags.items())]
    return "\n\n".join(filter(None, [f"### {title}", text, "\n".join(table) if flags else ""])) + "\n"


def without(flags: Flags, known: Flags) -> Flags:
    return {name: action for name, action in flags.items() if name not in known}


def command_sections(shared: Flags) -> Iterator[str]:
    for command, (_, summary) in cli.COMMANDS.items():
        flags = command_flags(command)
        text = markdown(f"{summary[0].upper()}{summary[1:]}.")
        if shared.keys() <= flags.keys():
            flags = without(flags, shared)
            text += " It takes the [groups](#groups) below" + (", and these flags." if flags else ".")
        yield section(command, flags, text)


def class_sections(groups: dict[str, Flags]) -> Iterator[str]:
    recipes_of = defaultdict(list)
    for recipe in shipped():
        for found in dict.fromkeys(named_classes(contents(recipe)[-1])):
            recipes_of[found].append(f"`{recipe}`")
    for (class_path, group), recipes in recipes_of.items():
        if flags := without(class_flags(class_path, group), groups.get(group, {})):
            text = f"`{class_path}`, in the group `{group}`. Recipes: {', '.join(recipes)}."
            yield section(class_path.rpartition(".")[2], flags, text)


def page() -> str:
    shared = command_flags("fit")
    groups = shared_groups(shared)
    group_sections = [section(group, flags) for group, flags in groups.items() if flags]
    return "\n".join([COMMANDS, *command_sections(shared), GROUPS, *group_sections, CLASSES, *class_sections(groups)])


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
