"""Preparing a command line for LightningCLI: recipes by name, and values as people and W&B agents write them."""

import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from lit_reason.errors import UserError, require
from lit_reason.storage.run_folder import upgraded
from lit_reason.storage.settings_file import check_format, is_settings_file
from lit_reason.storage.trust import Trust

_PACKAGE = Path(__file__).parents[1]
# The wheel carries the recipes inside the package, and a checkout has them beside it.
_RECIPES = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_WRITTEN_BY_A_RUN = b"# lightning.pytorch=="
_BESIDE_A_RUNS_CONFIG = ("run.json", "checkpoints", "eval", "baselines")
_TRUST_CODE = "--trust_code"
_CONFIG = ("--config=", "-c=")
_TEXT_FLAGS = re.compile(r"--(output|ckpt_path|policy\.name|prompt\.instruction|data\.(train|\w+_column))")


def recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_RECIPES.rglob("*.yaml")) if path.parent.name != "sweeps"}


def prepare(argv: list[str]) -> list[str]:
    """Write every flag as `--name=value`, with config files first, so that a flag wins wherever it stands."""
    configs, flags = configs_and_flags(argv)
    return [*(f"--config={layer}" for layer in configs), *flags]


def configs_and_flags(argv: list[str]) -> tuple[list[Path | str], list[str]]:
    """Without --trust_code, which is no setting: it is never stored, and no config can give it."""
    files, flags = _files_and_flags(argv)
    configs = [layer for file in files for layer in layers(file)]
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
    for path, _ in (found for file in files for found in _layers(file)):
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
    files = [_find_config(name, Path()) for name in names]
    return files, [_rewrite(flag) for flag in flags if not flag.startswith(_CONFIG)]


def _rewrite(flag: str) -> str:
    name, _, value = flag.partition("=")
    if flag == "--help=all":
        return "--help"
    if name == "--task":
        return f"--task.name={value}"
    if name in ("--data.train", "--data.val", "--data.test") and re.fullmatch(r"\{.*\bsource\b.*\}", value):
        return f"{name}=[{value}]"
    if value == "None":
        return f"{name}=null"
    if re.fullmatch(r"-?\d+\.0", value) and not _TEXT_FLAGS.fullmatch(name) and not name.startswith("--trainer.limit"):
        return f"{name}={value[:-2]}"
    return flag


def layers(path: Path) -> list[Path | str]:
    """The configs that a file `extends`, and then its own. Each is a path, or YAML where it had to be rewritten."""
    return [layer for _, layer in _layers(path)]


def _layers(path: Path, extended_by: tuple[Path, ...] = ()) -> Iterator[tuple[Path, Path | str]]:
    require(path.resolve() not in extended_by, f"{path} extends itself, directly or through others: correct `extends`")
    try:  # jsonargparse would not say which file is broken
        config = yaml.safe_load(text := path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"{path} cannot be read as YAML: correct it ({error})") from error
    check_format(path, text)
    if not isinstance(config, dict):
        yield path, path
        return
    own = {key: value for key, value in config.items() if key != "extends"}
    if isinstance(own.get("task"), str):  # short for its name, as --task is
        own["task"] = {"name": own["task"]}
    if text.startswith(_WRITTEN_BY_A_RUN) and {"data", "eval"} <= own.keys():
        own = upgraded(own)
    names = [config["extends"]] if isinstance(config.get("extends"), str) else config.get("extends") or []
    require(
        isinstance(names, list) and all(isinstance(name, str) for name in names),
        f"`extends` in {path} must list recipes or files, as in `extends: [recommended, lora]`",
    )
    bases = [_find_config(name, path.parent, f"{path} extends {name}, which") for name in names]
    for base in bases:
        yield from _layers(base, (*extended_by, path.resolve()))
    yield path, path if own == config else yaml.safe_dump(own, sort_keys=False)


def _find_config(name: str, folder: Path, subject: str | None = None) -> Path:
    if (path := folder / Path(name).expanduser()).is_file():
        return path
    shipped, stem, subject = recipes(), name.removesuffix(".yaml"), subject or f"--config {name}"
    require(stem in shipped, f"{subject} is neither a file nor a recipe: choose from {', '.join(shipped)}")
    return shipped[stem]
