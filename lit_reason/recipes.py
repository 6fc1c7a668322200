"""Recipes and config files: finding them by name, and reading what they extend."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from lit_reason.errors import UserError, require
from lit_reason.storage.migrate import upgraded, with_one_margin
from lit_reason.storage.settings_file import check_format

_PACKAGE = Path(__file__).parent
# The wheel carries the recipes inside the package, and a checkout has them beside it.
_RECIPES = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_WRITTEN_BY_A_RUN = b"# lightning.pytorch=="

Layer = Path | str  # a config file, or YAML where it had to be rewritten


def shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_RECIPES.rglob("*.yaml")) if path.parent.name != "sweeps"}


def contents(name: str) -> list[Any]:
    """The settings of a recipe or a file, after those that it extends."""
    return [read(layer) for _, layer in layers(find_config(name))]


def read(layer: Layer) -> Any:
    return yaml.safe_load(layer if isinstance(layer, str) else layer.read_bytes())


def layers(path: Path, extended_by: tuple[Path, ...] = ()) -> Iterator[tuple[Path, Layer]]:
    """The configs that a file `extends`, and then its own, each with its file."""
    require(path.resolve() not in extended_by, f"{path} extends itself, directly or through others: correct `extends`")
    try:  # jsonargparse would not say which file is broken
        config = yaml.safe_load(text := path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"{path} cannot be read as YAML: correct it ({error})") from error
    check_format(path, text)
    if not isinstance(config, dict):
        yield path, path
        return
    own = with_one_margin({key: value for key, value in config.items() if key != "extends"})
    if isinstance(own.get("task"), str):  # short for its name, as --task is
        own["task"] = {"name": own["task"]}
    if text.startswith(_WRITTEN_BY_A_RUN) and {"data", "eval"} <= own.keys():
        own = upgraded(own)
    names = [config["extends"]] if isinstance(config.get("extends"), str) else config.get("extends") or []
    require(
        isinstance(names, list) and all(isinstance(name, str) for name in names),
        f"`extends` in {path} must list recipes or files, as in `extends: [recommended, lora]`",
    )
    bases = [find_config(name, path.parent, f"{path} extends {name}, which") for name in names]
    for base in bases:
        yield from layers(base, (*extended_by, path.resolve()))
    yield path, path if own == config else yaml.safe_dump(own, sort_keys=False)


def find_config(name: str, folder: Path = Path(), subject: str | None = None) -> Path:
    if (path := folder / Path(name).expanduser()).is_file():
        return path
    recipes, stem = shipped(), name.removesuffix(".yaml")
    subject = subject or f"--config {name}"
    require(stem in recipes, f"{subject} is neither a file nor a recipe: choose from {', '.join(recipes)}")
    return recipes[stem]
