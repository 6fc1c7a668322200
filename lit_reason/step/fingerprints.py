"""What made a result, by content and not by name. A stored result is reused only if these still match."""

import ast
import functools
import hashlib
import inspect
import json
import re
import textwrap
import tokenize
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from lit_reason.model.source import ModelSource, tokenizer_fingerprint, weights_fingerprint
from lit_reason.records import Problem
from lit_reason.sampling.sampler import Sampler
from lit_reason.settings import is_plain
from lit_reason.step.collector import Collector
from lit_reason.step.episodes.episode import EpisodeRequest
from lit_reason.tasks import Task
from lit_reason.tasks.choosing import BUILT_IN
from lit_reason.tasks.function import FunctionTask


def of_model(source: ModelSource, sampler: Sampler) -> dict[str, str]:
    """What is not known is left out, such as a server's weights."""
    weights = weights_fingerprint(source) if sampler.needs_weights else ""
    found = {"weights": weights, "tokenizer": tokenizer_fingerprint(source), "served model": sampler.identity()}
    return {name: value for name, value in found.items() if value}


def of_checkpoint(path: Any) -> dict[str, str]:
    """A checkpoint is a zip archive, which lists a checksum for each tensor. A sharded one has its weights' sums."""
    if not path or not zipfile.is_zipfile(path):
        return {}
    with zipfile.ZipFile(path) as archive:
        return {"checkpoint": _digest(each.CRC for each in archive.infolist() if "/data/" in each.filename)}


def of_problems(sets: Mapping[str, list[Problem]], collector: Collector) -> str:
    """Where a task may read other columns than the gold, the whole row counts."""
    return _digest(
        (p.question, p.gold, p.context, p.difficulty, dict(p.row) if reads_rows(collector.task_of(p)) else None)
        for problems in sets.values()
        for p in problems
    )


def task_descriptions(sets: Iterable[list[Problem]], collector: Collector) -> str:
    return ", ".join(sorted({collector.task_of(problems[0]).description for problems in sets}))


def of_task_code(sets: Iterable[list[Problem]], collector: Collector) -> dict[str, str]:
    """The user's own code. For a built-in task it is empty, or its `rules`."""
    tasks = [collector.task_of(problems[0]) for problems in sets]
    code = set(map(_code, tasks)) - {""}
    reader = max((task.reader_version for task in tasks), default=1)
    return {"task's code": _digest(sorted(code)) if code else "", "answer reader": str(reader)}


def of_episode(request: EpisodeRequest) -> str:
    """All that decides an episode and its score, besides the model, the prompt and the seed."""
    return _digest([request.task.description, _code(request.task), dict(request.problem.row), request.problem.gold])


def _is_built_in(task: Task) -> bool:
    return type(task) in BUILT_IN.values()


def reads_rows(task: Task) -> bool:
    return bool(task.rules or task.tool_use) or not _is_built_in(task)


def _code(task: Task) -> str:
    """With the arguments of a `functools.partial`. What it calls is not followed."""
    tools = "".join(map(_code_of, task.tool_use.code)) if task.tool_use else ""
    if _is_built_in(task):
        return task.rules + tools
    return tools + "".join(map(_code_of, task.functions if isinstance(task, FunctionTask) else [task]))


def _code_of(written: Any) -> str:
    bound = []
    if isinstance(written, functools.partial):
        written, bound = written.func, list(filter(is_plain, [*written.args, *sorted(written.keywords.items())]))
    written = inspect.unwrap(written)
    defined: Any = written if inspect.isroutine(written) or inspect.isclass(written) else type(written)
    return _source(defined) + "".join(map(repr, bound))


@functools.cache
def _source(written: Any) -> str:
    """Without its comments and layout. It is read once, as its file may be edited while the old code runs on."""
    with suppress(OSError, TypeError, SyntaxError, tokenize.TokenError):  # it has no source, as in a terminal
        return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(written))))
    return ""


def own_arguments(part: object, base: type, spec: Mapping[str, Any]) -> str:
    """Those that a subclass adds. Where the config lacks one, the attributes that the subclass adds stand in."""
    if type(part) is base:
        return ""
    own = spec.get("init_args") or {}
    parameters = inspect.signature(type(part)).parameters.values()
    if any(each.name not in own and each.kind is not each.VAR_KEYWORD for each in parameters):
        own = own | {name: value for name, value in vars(part).items() if is_plain(value)}
    shown = (f"{name}={own[name]!r}" for name in sorted(own.keys() - vars(base()).keys()))
    return f"{type(part).__qualname__}({', '.join(shown)})"


def _digest(values: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for value in values:
        # The text of an arbitrary object may hold its address, which differs from run to run.
        digest.update(json.dumps(value, default=lambda other: re.sub(r"0x\w+", "", str(other))).encode())
    return digest.hexdigest()[:16]
