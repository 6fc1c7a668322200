"""Where a run keeps its files. A new run never takes an old one's folder."""

import fcntl
import itertools
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lit_reason.errors import UserError
from lit_reason.storage.files import replace_file, require_version

FORMAT_VERSION = 1

_lock = ExitStack()  # a process holds one folder at a time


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
        version = status.get("version")
        require_version(path, version, FORMAT_VERSION)
        return status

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
        if self.path.is_file():
            return True  # `claim` passes over it
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise self._unusable(error) from error
        _lock.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)  # some network file systems have no locks
        return True

    def release(self) -> None:
        _lock.close()

    def claim(self) -> bool:
        """Take the folder if it holds nothing. Of two runs that try at once, one fails."""
        try:
            if self.path.is_file() or (self.path.is_dir() and any(map(_belongs_to_a_run, self.path.iterdir()))):
                return False
            self.path.mkdir(parents=True, exist_ok=True)
            self.config.touch(exist_ok=False)
        except OSError as error:
            if self.config.is_file():
                return False
            raise self._unusable(error) from error
        return True

    def is_unfinished(self, command: str) -> bool:
        if status := self.status():
            return status.get("command") == command and not status.get("finished")
        return self.config.is_file() and not self.config.stat().st_size  # killed just after its claim

    def rewind(self, step: int) -> None:
        """Take the run up again at a step, and remove what came after it: the run will make that anew."""
        self.id = self.status().get("id", self.id)
        for path in [*self.path.glob("eval/step-*"), *self.path.glob("rollouts/step-*.jsonl")]:
            number = path.stem.removeprefix("step-")
            if number.isdigit() and int(number) > step:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        for draft in self.path.glob("checkpoints/*.ckpt.partial"):
            draft.unlink()

    def remove_evaluation(self, step: int) -> None:
        if self.evaluation(step).is_dir():
            shutil.rmtree(self.evaluation(step))

    def _unusable(self, error: OSError) -> UserError:
        return UserError(f"cannot make the folder {self.path} ({error.strerror}): choose another --output")


def _belongs_to_a_run(path: Path) -> bool:
    """Other files, such as a scheduler's log, do not make a folder taken."""
    files = ("config.yaml", "run.json", "metrics.csv", "predictions.jsonl")
    return path.name in (*files, "checkpoints", "eval", "rollouts", "scale", "predict")
