"""An evaluation on disk: its settings, its checks, and for each set a row for each problem and sample."""

import json
import logging
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, NoReturn
from urllib.parse import quote

from pydantic import ConfigDict, TypeAdapter, ValidationError

from lit_reason.errors import UserError, require
from lit_reason.records import EvalSample
from lit_reason.storage.files import replace_file, replacing, require_version
from lit_reason.storage.json_lines import append_records, read_records
from lit_reason.terminal import one_line

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
SETTINGS_FILE = "settings.json"
CHECKS_FILE = "checks.json"
_DESCRIBED = ("prompt", "grader")  # in `made_by`, these are readable, and the others are fingerprints
_SCORING = (*_DESCRIBED, "task's code")  # two evaluations that differ in these do not measure the same thing
_IN_WORDS = {"problems": "the problems, their order or their golds", "weights": "the model's weights"}


@dataclass(frozen=True)
class EvalSettings:
    """Everything that decides what an evaluation measures."""

    policy: str
    checkpoint: str | None
    step: int
    samples: int  # for each problem
    problems_per_prompt: int
    temperature: float
    top_p: float
    token_limit: int  # for a whole rollout
    lenient: bool
    brief: bool
    thinking: bool
    prompt_format: str  # a fingerprint of the wording and the worked example
    seed: int
    sets: dict[str, int]  # each set's name and number of problems
    grader: str = "Grader"  # its class
    task: str = "math"  # its name, with any settings that change a score
    # What the names above stood for: see `step/fingerprints.py`.
    made_by: dict[str, str] = field(default_factory=dict)
    brief_text: str = ""
    force_answer: bool = False
    answer_tokens: int | None = None


@dataclass(frozen=True)
class ProblemFacts:
    """What a verdict needs to know of a problem, besides its rows."""

    cluster: str = ""  # the same for related problems
    columns: dict[str, str | float] = field(default_factory=dict)  # its short cells, to slice by
    fault: Literal["cannot pass", "cannot fail"] | None = None  # whatever the reply is


@dataclass(frozen=True)
class Checks:
    """What `checks.json` holds. An evaluation from before there was one has the defaults."""

    finished: bool = True
    doubts: list[str] = field(default_factory=list)  # about what was sampled, each a sentence with its cure
    scorer_doubts: list[str] = field(default_factory=list)
    slices: list[str] = field(default_factory=list)  # the columns that --slices named
    problems: dict[str, list[ProblemFacts]] = field(default_factory=dict)  # by set
    unscored_traffic: float = 0.0  # of a log: the share of its requests that the problems do not stand for


@dataclass(frozen=True)
class Evaluation:
    """A finished evaluation. Each set's rows are in order of problem, then sample."""

    settings: EvalSettings
    sets: dict[str, list[EvalSample]]
    folder: Path = Path()
    checks: Checks = field(default_factory=Checks)

    @property
    def doubts(self) -> list[str]:
        return [*self.checks.doubts, *self.checks.scorer_doubts]


_STRICT = ConfigDict(strict=True, revalidate_instances="always")  # pydantic takes no config for a bare dataclass
_RECORD_TYPES = {kind: TypeAdapter(kind | None, config=_STRICT) for kind in list[Any]([EvalSettings, EvalSample])}
_CHECKS_FILE_TYPE = TypeAdapter(Checks)


class Unfinished(UserError):
    """The evaluation was interrupted, or is still running."""


class EvaluationWriter:
    """Opens a new evaluation, or goes on with an interrupted one. One process writes."""

    def __init__(self, folder: Path, settings: EvalSettings) -> None:
        self.folder, self.settings = folder, settings
        self._doubts: list[str] | None = None
        discard_if_outdated(folder, settings.made_by)
        if (folder / SETTINGS_FILE).exists():
            changes = "; ".join(describe_changes(read_settings(folder), settings).values())
            require(not changes, f"{folder} holds an evaluation with other settings ({changes}): choose a new --output")
        else:
            require(
                not any(_rows_path(folder, name).exists() for name in settings.sets),
                f"{folder} holds results but no {SETTINGS_FILE} that describes them: choose a new --output",
            )
            replace_file(folder / SETTINGS_FILE, json.dumps({"version": FORMAT_VERSION, **asdict(settings)}, indent=2))
        for name in settings.sets:
            whole = self.whole_prompts(name)
            with replacing(_rows_path(folder, name)) as file:
                append_records(file, whole)

    def add(self, set_name: str, samples: Iterable[EvalSample]) -> None:
        """Append and flush. If a problem and sample is repeated, as by a rank's filler, readers take the first."""
        with _rows_path(self.folder, set_name).open("ab") as file:
            append_records(file, samples)

    def add_doubts(self, doubts: Iterable[str]) -> None:
        """Call it before rows are added, even with no doubt. The evaluation is then unfinished until `finish`."""
        if (doubts := list(doubts)) != self._doubts:
            earlier = _read_checks(self.folder).doubts
            self._write_checks(Checks(finished=False, doubts=list(dict.fromkeys(earlier + doubts))))
            self._doubts = doubts

    def finish(self, checks: Checks) -> None:
        """The doubts under which any row was sampled stay, whatever samples the others."""
        self._write_checks(replace(checks, doubts=_read_checks(self.folder).doubts))

    def _write_checks(self, checks: Checks) -> None:
        replace_file(self.folder / CHECKS_FILE, json.dumps({"version": FORMAT_VERSION, **vars(checks)}, default=vars))

    def whole_prompts(self, set_name: str) -> list[EvalSample]:
        """The rows of the prompts that are saved with all their samples."""
        rows = sorted(_read_rows(_rows_path(self.folder, set_name)), key=attrgetter("prompt", "sample", "position"))
        counts = Counter(row.prompt for row in rows)
        return [row for row in rows if counts[row.prompt] == row.prompt_size * self.settings.samples]


def what_changed(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str]:
    """Plain words for each key of two `made_by` that differs. A key that only one of them has says nothing."""
    words = {key: _IN_WORDS.get(key, f"the {key}") for key in old if new.get(key, old[key]) != old[key]}
    both = {key: f"{old[key] or 'built-in'} -> {new[key] or 'built-in'}" for key in _DESCRIBED if key in words}
    return words | {key: f"{key}: {values}" for key, values in both.items()}


def discard_if_outdated(folder: Path, made_by: Mapping[str, str]) -> None:
    """Remove an unfinished evaluation that something else made, so that no rows are mixed. Refuse a finished one."""
    if not (folder / SETTINGS_FILE).exists():
        return
    stored = read_settings(folder)
    if changed := one_line("; ".join(what_changed(stored.made_by, made_by).values())):
        refusal = f"{folder} holds a finished evaluation, but something has changed since ({changed})"
        require(not any(_finished([folder])), f"{refusal}: choose a new --output")
        log.warning(f"{folder} starts anew, because something has changed since it was interrupted ({changed}).")
        # The settings go last, so that a kill leaves no rows without them.
        for path in [*(_rows_path(folder, name) for name in stored.sets), folder / CHECKS_FILE, folder / SETTINGS_FILE]:
            path.unlink(missing_ok=True)


def read_evaluation(path: Path | str) -> Evaluation:
    """Read an `eval/step-*` folder, or the latest finished evaluation of a run folder."""
    folders = evaluation_folders(path)
    require(folders, f"{path} holds no evaluation: make one with `lit-reason validate`")
    return next(_finished(folders[::-1]), None) or _read_folder(folders[-1])  # which says what is missing


def skipped_note(path: Path | str, latest: Evaluation) -> list[str]:
    """A warning if `latest` stands in for a later evaluation that is unfinished."""
    later = evaluation_folders(path)[-1]
    return [] if later == latest.folder else [f"{later} is unfinished, so {latest.folder.name} stands in for it."]


def read_first_and_last(path: Path | str) -> tuple[Evaluation, Evaluation]:
    """A run's earliest and latest finished evaluations: the same object if it has only one."""
    last, folders = read_evaluation(path), evaluation_folders(path)
    return next(_finished(folders[: folders.index(last.folder)]), last), last


def _finished(folders: list[Path]) -> Iterator[Evaluation]:
    for folder in folders:
        with suppress(Unfinished):
            yield _read_folder(folder)


def evaluation_folders(path: Path | str, patterns: Iterable[str] = (".", "eval/*", "step-*")) -> list[Path]:
    """The evaluations that `path` stands for, finished or not, in order of name, with 10 after 9."""
    path = Path(path).expanduser()
    require(path.is_dir(), f"{path} is not a folder: give a run folder or one of its eval/step-* folders")
    folders = [file.parent for pattern in patterns for file in path.glob(f"{pattern}/{SETTINGS_FILE}")]
    return sorted(folders, key=lambda folder: re.sub(r"\d+", lambda digits: digits[0].zfill(20), folder.name))


def read_settings(folder: Path) -> EvalSettings:
    path = folder / SETTINGS_FILE
    try:
        stored = json.loads(path.read_bytes())
        require_version(path, stored["version"], FORMAT_VERSION)
        settings: EvalSettings = _checked(EvalSettings, stored)
        if not settings.sets or min(settings.samples, *settings.sets.values()) < 1:
            raise ValueError("nothing was evaluated")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} cannot be read ({error!r}): evaluate again into a new folder") from error
    return settings


def describe_changes(old: EvalSettings, new: EvalSettings) -> dict[str, str]:
    """`name: old -> new` for each setting that differs, by name. The fingerprints in `made_by` are not settings."""
    before, after = asdict(old), asdict(new)
    names = [name for name in before if before[name] != after[name] and name != "made_by"]
    changes = {name: f"{name}: {before[name]} -> {after[name]}" for name in names}
    changes |= {key: words for key, words in what_changed(old.made_by, new.made_by).items() if key in _SCORING}
    if changes.pop("prompt_format", None) and "prompt" not in changes:  # two hashes would tell the user nothing
        changes["prompt_format"] = "the prompt's class, template, instruction or worked example differs"
    return changes


def _read_folder(folder: Path) -> Evaluation:
    settings, sets = read_settings(folder), {}
    for name, problems in settings.sets.items():
        path = _rows_path(folder, name)
        rows = sets[name] = sorted(_read_rows(path), key=lambda row: (row.problem, row.sample))
        if len(rows) < (expected := problems * settings.samples):
            raise Unfinished(f"{folder} is unfinished ({name} has {len(rows)} of {expected} rows): rerun its command")
        require(
            list(Counter(row.problem for row in rows).values()) == [settings.samples] * problems,
            f"{path} does not hold {settings.samples} samples of {problems} problems: evaluate again into a new folder",
        )
    checks = _read_checks(folder)
    if not checks.finished:
        raise Unfinished(f"{folder} is unfinished (its task has not been tried on wrong replies): rerun its command")
    require(
        not checks.problems or {name: len(own) for name, own in checks.problems.items()} == settings.sets,
        f"{folder / CHECKS_FILE} describes other problems than the rows: evaluate again into a new folder",
    )
    return Evaluation(settings, sets, folder, checks)


def _read_checks(folder: Path) -> Checks:
    if not (path := folder / CHECKS_FILE).exists():
        return Checks()
    try:
        stored = json.loads(path.read_bytes())
        require_version(path, stored["version"], FORMAT_VERSION)
        return _CHECKS_FILE_TYPE.validate_python(stored)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} cannot be read: restore it, or evaluate again into a new folder") from error


def _rows_path(folder: Path, set_name: str) -> Path:
    return folder / (re.sub(r"[^\w.,+=@ -]", lambda found: quote(found[0], safe=""), set_name) + ".jsonl")


def _read_rows(path: Path) -> list[EvalSample]:
    def refuse(line: int, error: Exception) -> NoReturn:
        raise UserError(f"{path}, line {line}, is damaged ({error!r}): delete the line and rerun the evaluation")

    rows: dict[tuple[int, int], EvalSample] = {}
    with suppress(FileNotFoundError), path.open("rb") as file:
        for _, row in read_records(file, _parse_row, refuse):
            rows.setdefault((row.problem, row.sample), row)
    return list(rows.values())


def _parse_row(stored: Any) -> EvalSample:
    row: EvalSample = _checked(EvalSample, stored)
    if not all(0 <= count < math.inf for count in (row.tokens, row.segment_tokens, row.prompt_tokens)):
        raise ValueError("its token counts are not counts")
    return row


def _checked(record: Any, stored: Any) -> Any:
    """The record, if its fields have the right types. Keys that it does not know are ignored."""
    known = {name: stored[name] for name in record.__dataclass_fields__ if name in stored}
    try:
        return _RECORD_TYPES[record].validate_python(record(**known))
    except ValidationError as error:
        fault = error.errors()[0]
        raise TypeError(f"{fault['loc'][0]} is {type(fault['input']).__name__}") from None
