"""Preparing a command line for LightningCLI: recipes by name, and values as people and W&B agents write them."""

import json
import re
from pathlib import Path

import yaml

from lit_reason.analysis.wording import column_names
from lit_reason.errors import require
from lit_reason.recipes import find_config, layers
from lit_reason.storage.settings_file import is_settings_file
from lit_reason.storage.trust import Trust

_BESIDE_A_RUNS_CONFIG = ("run.json", "checkpoints", "eval", "baselines")
_TRUST_CODE = "--trust_code"
_CONFIG = ("--config=", "-c=")
_TEXT_FLAGS = re.compile(r"--(output|ckpt_path|policy\.name|prompt\.instruction|data\.(train|\w+_column))")


def prepare(argv: list[str]) -> list[str]:
    """Write every flag as `--name=value`, with config files first, so that a flag wins wherever it stands."""
    configs, flags = configs_and_flags(argv)
    return [*(f"--config={layer}" for layer in configs), *flags]


def configs_and_flags(argv: list[str]) -> tuple[list[Path | str], list[str]]:
    """Without --trust_code, which is no setting: it is never stored, and no config can give it."""
    files, flags = _files_and_flags(argv)
    configs = [layer for file in files for _, layer in layers(file)]
    return configs, [flag for flag in flags if flag.partition("=")[0] != _TRUST_CODE]


def trust_in(argv: list[str]) -> Trust:
    """What the user has named. An export's settings and a run folder's config may be a stranger's, and are checked."""
    files, flags = _files_and_flags(argv)
    trust = Trust()
    for name, _, value in (flag.partition("=") for flag in flags):
        if name == _TRUST_CODE:
            require(value.lower() in ("", "true", "false"), f"{_TRUST_CODE} takes no value, or else true or false")
            trust.everything = value.lower() != "false"
        else:
            trust.allow({name.lstrip("-"): value})
    stored = []
    for path, _ in (found for file in files for found in layers(file)):
        text = path.read_bytes()
        if not isinstance(config := yaml.safe_load(text), dict):
            continue
        if is_settings_file(path, text) or _is_a_runs_config(path):
            trust.admit(config, path)
            stored.append(config)
        else:
            trust.allow(config)
    for config in stored:
        trust.check_imports(config)
    return trust


def _is_a_runs_config(path: Path) -> bool:
    return path.name == "config.yaml" and any(path.with_name(name).exists() for name in _BESIDE_A_RUNS_CONFIG)


def _files_and_flags(argv: list[str]) -> tuple[list[Path], list[str]]:
    flags: list[str] = []
    for word in argv:
        if flags and flags[-1].startswith("-") and "=" not in flags[-1] and not re.match(r"--|-[a-z]$", word):
            flags[-1] += f"={word}"
        else:
            flags.append(word)
    names = [value for name, equals, value in (flag.partition("=") for flag in flags) if name + equals in _CONFIG]
    files = [find_config(name) for name in names]
    return files, [_rewrite(flag) for flag in flags if not flag.startswith(_CONFIG)]


def _rewrite(flag: str) -> str:
    name, _, value = flag.partition("=")
    if flag == "--help=all":
        return "--help"
    if name == "--task":
        return f"--task.name={value}"
    if name == "--slices":
        return f"--data.slices={json.dumps(column_names(value))}"
    if name in ("--data.train", "--data.val", "--data.test") and re.fullmatch(r"\{.*\bsource\b.*\}", value):
        return f"{name}=[{value}]"
    if value == "None":
        return f"{name}=null"
    if re.fullmatch(r"-?\d+\.0", value) and not _TEXT_FLAGS.fullmatch(name) and not name.startswith("--trainer.limit"):
        return f"{name}={value[:-2]}"
    return flag
