"""Where a run keeps its files. A new run never takes an old one's folder."""

import csv
import itertools
import json
import logging
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import yaml
from filelock import FileLock, Timeout

from lit_reason.errors import UserError
from lit_reason.storage.evaluation import CHECKS_FILE, SETTINGS_FILE, read_settings
from lit_reason.storage.files import DRAFT_SUFFIX, replace_file, replacing, require_version
from lit_reason.storage.ownership import remove_files
from lit_reason.storage.shard_folders import remove_unused_shards
from lit_reason.storage.trust import remember

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
# Every name that a command may replace in its folder. Others, such as a scheduler's log, do not make a folder taken.
_RUN_FILES = (
    *("metrics.csv", "predictions.jsonl", "verdicts.jsonl", "wandb/id"),
    *("baselines.csv", "baselines.png", "forecast.json", "scale.csv", "scale.png", "recommendation.txt"),
    *("config.yaml", "run.json"),
)
_RUN_FOLDERS = ("checkpoints", "eval", "rollouts", "scale", "predict", "baselines")

_lock = ExitStack()  # a process holds one folder at a time


def evaluation_files(folder: Path) -> list[Path]:
    """What an evaluation wrote. The settings come last, so that a killed removal leaves no rows without them."""
    with suppress(UserError):  # with no settings, nothing here is known to be ours
        sets = read_settings(folder).sets
        rows = [path for path in folder.glob("*.jsonl") if path.stem in sets or unquote(path.stem) in sets]
        return [*rows, folder / "summary.json", folder / CHECKS_FILE, folder / SETTINGS_FILE]
    return []


class RunFolder:
    """Only rank 0 claims the folder and writes to it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.id = uuid.uuid4().hex[:12]

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def predictions(self) -> Path:
        return self.path / "predictions.jsonl"

    def checkpoint(self, name: str) -> Path:
        return self.path / "checkpoints" / f"{name}.ckpt"

    def evaluation(self, step: int) -> Path:
        return self.path / "eval" / f"step-{step:06d}"

    def rollouts(self, step: int) -> Path:
        return self.path / "rollouts" / f"step-{step:06d}.jsonl"

    def status(self) -> dict[str, Any]:
        """What `run.json` says; nothing if there is no run here."""
        path = self.path / "run.json"
        if not path.is_file():
            return {}
        try:
            status = dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise UserError(f"{path} is damaged: restore it, or choose another --output") from error
        require_version(path, status.get("version"), FORMAT_VERSION)
        return status

    def read_metrics(self) -> dict[int, dict[str, str]]:
        """The cells of `metrics.csv` by step and column. A row that is cut short is left out."""
        lines = self.metrics.read_bytes().splitlines(keepends=True) if self.metrics.is_file() else []
        try:
            rows = list(csv.DictReader(line.decode("utf-8-sig") for line in lines))
            if any(None in row for row in rows):
                raise ValueError("a row is longer than the header")
            return {int(row.pop("step")): row for row in rows if None not in row.values()}
        except (KeyError, ValueError, csv.Error) as error:
            raise UserError(f"{self.metrics} is damaged ({error!r}): restore it, or move it away") from error

    def mark(self, command: str, finished: bool) -> None:
        status = {"version": FORMAT_VERSION, "id": self.id, "command": command, "finished": finished}
        replace_file(self.path / "run.json", json.dumps(status, indent=2) + "\n")

    def candidates(self) -> Iterator["RunFolder"]:
        """This folder, and then its numbered neighbours."""
        path = self.path if self.path.name not in ("", "..") else self.path.resolve() / "run"
        return itertools.chain([self], (RunFolder(path.with_name(f"{path.name}-{n}")) for n in itertools.count(2)))

    def hold(self) -> bool:
        """Lock the folder until `release` or the end of the process. False if a living run has it."""
        self.release()
        try:
            _lock.enter_context(FileLock(self.path / ".lock", blocking=False, thread_local=False))
        except OSError as error:
            return not isinstance(error, Timeout)  # `claim` deals with a path that cannot be written
        return True

    @staticmethod
    def release() -> None:
        _lock.close()

    def is_taken(self) -> bool:
        return self.path.is_file() or any((self.path / name).exists() for name in _RUN_FILES + _RUN_FOLDERS)

    def claim(self) -> bool:
        """Take the folder if it holds nothing. Of two runs that try at once, one fails."""
        try:
            if self.is_taken():
                return False
            self.path.mkdir(parents=True, exist_ok=True)
            self.config.touch(exist_ok=False)
        except OSError as error:
            if self.config.is_file():
                return False
            raise UserError(f"cannot make the folder {self.path} ({error.strerror}): change --output") from error
        return True

    def open_new(self, command: str, config: str) -> "RunFolder":
        """This folder or the first of its numbered neighbours that is free, for work that is never taken up again."""
        folder = next(each for each in self.candidates() if each.claim())
        folder.mark(command, finished=False)
        replace_file(folder.config, config)
        remember(yaml.safe_load(config))
        return folder

    def is_unfinished(self, command: str) -> bool:
        if status := self.status():
            return status.get("command") == command and not status.get("finished")
        return self.config.is_file() and not self.config.stat().st_size  # killed just after its claim

    def rewind(self, step: int) -> None:
        """Take the run up again at a step, and remove what came after it: the run will make that anew."""
        self.id = self.status().get("id", self.id)
        remove_files(self._files_after(step), self.path)
        for draft in self.path.glob(f"checkpoints/*.ckpt{DRAFT_SUFFIX}"):
            draft.unlink()
        for name in ("last", "best"):
            remove_unused_shards(self.checkpoint(name))

    def _files_after(self, step: int) -> Iterator[Path]:
        for path in [*self.path.glob("eval/step-*"), *self.path.glob("rollouts/step-*.jsonl")]:
            found = re.fullmatch(r"step-(\d{6,})(\.jsonl)?", path.name)
            if found and int(found[1]) > step:
                yield from [path] if path.parent.name == "rollouts" else evaluation_files(path)

    def results(self) -> list[Path]:
        """The files that commands have written here and may remove or replace, but for checkpoints and logs."""
        evaluations = [*self.path.glob("baselines/*"), *self.path.glob("scale/*")]
        return [
            *self._files_after(-1),
            *(path for folder in evaluations for path in evaluation_files(folder)),
            *self.path.glob("rollouts/rank-*[0-9].jsonl"),
            *(self.path / name for name in _RUN_FILES if (self.path / name).is_file()),
        ]

    def keep_checkpoint(self, name: str, step: int) -> None:
        """Copy a checkpoint to a name with its step, so that it outlives the next save. Shards are not copied."""
        path = self.checkpoint(name)
        kept = self.checkpoint(f"{name}-step-{step:06d}")
        if not kept.exists():
            with path.open("rb") as source, replacing(kept) as copy:
                shutil.copyfileobj(source, copy)
            log.info(f"{path.name} of step {step} is kept as {kept.name}.")
