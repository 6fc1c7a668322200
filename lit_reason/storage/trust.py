"""One rule for what a stored file may name: lit-reason's own parts, and what the user names in the same command.

A checkpoint, an export or a run folder may be a stranger's. A config that was written here is known by a receipt
outside its folder, which no download can bring along.
"""

import hashlib
import importlib.util
import json
import os
import pkgutil
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from lit_reason.errors import UserError
from lit_reason.terminal import one_line

# Stored configs are read by flag, as `reward.terms` or `data.train.task`, however they nest or abbreviate it.
_NESTING = re.compile(r"\.(init_args|dict_kwargs)\b|\+")
# The parser takes a text under these flags for a class, or for a file that names more. Any group of flags is one too.
_CLASS_FLAGS = re.compile(
    r"(?!(output|ckpt_path|time_limit|host|slices)$)\w+|reward\.terms|prompt\.example"
    r"|trainer\.(accelerator|strategy|profiler|callbacks|plugins)"
)
_PLAIN_WORDS = re.compile(r"auto|cpu|cuda|gpu|fsdp|ddp|ddp_find_unused_parameters_true|simple|advanced|pytorch")
_OWN_CLASS = re.compile(r"lit_reason(\.[a-z]\w*)*\.[A-Z]\w*")
_LOGGING_FLAGS = re.compile(r"trainer\.(logger(\..+)?|model_registry)")
_TASK_FLAGS = re.compile(r"task(\.name)?")
_REACHING_FLAGS = re.compile(r"task(\.args)?\.url|sampler\.(urls|launch|args)")
_DEFAULT_SERVER = "http://localhost:8000"
_UNUSED_FUNCTION = "function:"  # a reward function is not imported to prompt a model or to read its reply


class _Name(NamedTuple):
    """Code to run, or a place to send data to."""

    flag: str
    value: str


@dataclass
class Trust:
    """What one command may use. `everything` is --trust_code."""

    everything: bool = False
    _allowed: set[_Name] = field(default_factory=set)
    _strangers: list[str] = field(default_factory=list)

    def allow(self, config: Mapping[str, Any]) -> None:
        """Call this with the user's own flags and config files."""
        # A stored file may never extend another, which would then pass for the user's own.
        self._allowed.update(name for name in _names(config) if name.flag != "extends")

    def admit(self, config: Mapping[str, Any], path: object, task: Mapping[str, Any] | None = None) -> None:
        """Call this with each stored config as it was read. One that was written here counts as the user's own.

        `task` is the one that a checkpoint stores beside its config.
        """
        if is_own(config):
            self.allow(config)
        else:
            self._strangers.append(str(path))
        if task:
            self.admit({**config, "task": task}, path)

    def check_imports(self, config: Mapping[str, Any]) -> None:
        """Call this before a stored config is parsed, as parsing imports its classes."""
        self._check(_imports(config))

    def check(self, config: Mapping[str, Any], scores: bool = True) -> None:
        """Call this on the settings that will be used, so that a stored one which a flag replaces does not count."""
        self._check(_uses(config, scores))

    def covers(self, config: Mapping[str, Any]) -> bool:
        """Whether another command could use all of it, and not only the part that this one has checked."""
        return not self._refused(_uses(config, scores=True))

    def _refused(self, names: Iterator[_Name]) -> list[_Name]:
        if self.everything or not self._strangers:
            return []
        return [name for name in dict.fromkeys(names) if name not in self._allowed]

    def _check(self, names: Iterator[_Name]) -> None:
        if refused := self._refused(names):
            listed = one_line(", ".join(f"--{flag}={value}" for flag, value in refused), 300)
            raise UserError(
                f"{' or '.join(dict.fromkeys(self._strangers))} names code to run or a place to send data to "
                f"({listed}), and is not known to be your own: if you trust it, name the same yourself or add "
                "--trust_code (in Python, trust_code=True)"
            )


def remember(config: Mapping[str, Any]) -> None:
    """Leave a receipt for a config of the user's own. Where that fails, its run needs --trust_code to go on."""
    with suppress(OSError, RuntimeError):
        if receipt := _receipt(config):
            receipt.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            receipt.touch()


def is_own(config: Mapping[str, Any]) -> bool:
    with suppress(OSError, RuntimeError):
        return bool((receipt := _receipt(config)) and receipt.is_file())
    return False


def _receipt(config: Mapping[str, Any]) -> Path | None:
    """None if it names nothing that needs one. In another working folder, the same name may stand for other code."""
    names = sorted(_names(config))
    if not names:
        return None
    content = json.dumps([sorted(map(repr, _leaves(config))), [_place_of(name.value) for name in names]])
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state").absolute()
    return state / "lit-reason" / "own-configs" / hashlib.sha256(content.encode()).hexdigest()


def _place_of(name: str) -> list[str]:
    """The files of the modules or the program that a name would stand for. Nothing is imported."""
    places = [shutil.which(name)]
    if re.fullmatch(r"\w+([.:]\w+)+", name):
        top, *inner = re.split("[.:]", name)
        with suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(top)
            while spec:
                places.append(spec.origin)
                folders = list(spec.submodule_search_locations or ())
                spec = PathFinder.find_spec(inner.pop(0), folders) if inner else None
    return [os.path.realpath(place) for place in places if place]


def _names(config: Mapping[str, Any]) -> set[_Name]:
    return {*_imports(config), *_uses(config, scores=True)}


def _imports(config: Mapping[str, Any]) -> Iterator[_Name]:
    """What the parser would import or open, and where a logger would send the run."""
    for key, value in _leaves(config):
        flag = key.removesuffix(".class_path")
        if _CLASS_FLAGS.fullmatch(flag) and isinstance(value, str):
            harmless = _is_own_class(value) or (flag.startswith("trainer.") and _PLAIN_WORDS.fullmatch(value))
        else:
            harmless = flag == key and not _LOGGING_FLAGS.fullmatch(flag)
        if not harmless:
            yield _Name(flag, str(value))


def _uses(config: Mapping[str, Any], scores: bool) -> Iterator[_Name]:
    """The tasks, programs and servers that a command would use. Without `scores`, it grades no reply."""
    for key, value in _leaves(config):
        flag = re.sub(r"^data\.\w+\.(?=task)", "", key)  # a source may have its own task
        text = str(value)
        if _TASK_FLAGS.fullmatch(flag) and "." in text:
            if scores or not text.startswith(_UNUSED_FUNCTION):
                yield _Name("task", text.removeprefix(_UNUSED_FUNCTION))
        elif flag in ("task.tools", "task.environment"):  # they run even where nothing is scored
            yield _Name(flag, text)
        elif _REACHING_FLAGS.fullmatch(flag):
            is_unused = flag.startswith("task") and not scores
            if not is_unused and (flag, text) != ("sampler.urls", _DEFAULT_SERVER):
                yield _Name(flag, text)


def _leaves(value: Any, flag: str = "") -> Iterator[tuple[str, Any]]:
    """Each value that is set, with its flag. The parser reads a text as YAML too, so what it spells counts as well."""
    if isinstance(value, Mapping):
        for key, each in value.items():
            yield from _leaves(each, _NESTING.sub("", f"{flag}.{key}" if flag else str(key)))
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _leaves(each, flag)
    elif value:
        yield flag, value
        if isinstance(value, str) and (spelt := _spelt(value)) != value:
            yield from _leaves(spelt, flag)


def _spelt(text: str) -> Any:
    from jsonargparse import get_loader

    with suppress(yaml.YAMLError, ValueError):
        return get_loader("yaml")(text)
    return text


def _is_own_class(name: str) -> bool:
    """Our modules also hold the libraries that they import, so the name alone does not tell."""
    with suppress(ImportError, AttributeError):
        found = pkgutil.resolve_name(name) if _OWN_CLASS.fullmatch(name) else None
        return isinstance(found, type) and found.__module__.startswith("lit_reason.")
    return False
