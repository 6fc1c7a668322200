"""The folder of a `compress`. It belongs to one set of settings, so nothing in it can be stale."""

import json
import logging
import shutil
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lit_reason.changes import changed_flags
from lit_reason.errors import UserError, require
from lit_reason.storage.evaluation import what_changed
from lit_reason.storage.files import replace_file, require_version
from lit_reason.storage.run_folder import RunFolder
from lit_reason.terminal import one_line

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
STATE_FILE = "compress.json"
# What the stages write, in their order. Each rests on those before it.
_PARTS = ("free", "fit", "rollouts", "judging", "test", "report", "model", "verdict.json")
# These say where or how fast the work is done, so a run may go on with others.
_SAMPLER = ("concurrency", "timeout", "patience", "urls", "launch", "gpus", "max_rollouts", "kv_gib", "merge")
_TRAINER = ("devices", "num_nodes", "strategy", "logger", "enable_progress_bar")
_MAY_CHANGE = {
    *(f"--sampler.{name}" for name in _SAMPLER),
    *(f"--trainer.{name}" for name in _TRAINER),
    *("--time_limit", "--optim.micro_batch_tokens", "--policy.activation_checkpointing", "--checkpoint.every_steps"),
    *("--task.url", "--task.workers", "--task.timeout", "--baselines.hour_price", "--baselines.output_price"),
}


@dataclass
class State:
    """What `compress.json` holds: what the folder is for, and what its finished stages have settled."""

    config: dict[str, Any]
    made_by: dict[str, str]  # fingerprints of the model, the task's code and the problems
    seconds: dict[str, float] = field(default_factory=dict)  # measured with the free alternatives
    judged_replies: int | None = None  # fixed before the judging set is first used
    training_ended: str | None = None  # how, in a sentence
    chosen: dict[str, str] | None = None  # the fingerprint of the checkpoint that training ended with
    summary: str | None = None

    def differences(self, other: "State") -> str:
        flags = [text for name, text in changed_flags(self.config, other.config).items() if name not in _MAY_CHANGE]
        return one_line("; ".join(flags or what_changed(self.made_by, other.made_by).values()), 400)


@dataclass(frozen=True)
class Folder:
    path: Path

    @property
    def free(self) -> Path:
        return self.path / "free"

    @property
    def fit(self) -> RunFolder:
        return RunFolder(self.path / "fit")

    @property
    def checkpoint(self) -> Path:
        """The chosen one. There is no best.ckpt if every validation was under the accuracy floor."""
        return best if (best := self.fit.checkpoint("best")).is_file() else self.fit.checkpoint("last")

    @property
    def verdict(self) -> Path:
        return self.path / "verdict.json"

    @property
    def model(self) -> Path:
        return self.path / "model"

    def read(self) -> State | None:
        if not (path := self.path / STATE_FILE).is_file():
            return None
        try:
            stored = dict(json.loads(path.read_bytes()))
            require_version(path, stored.pop("version"), FORMAT_VERSION)
            return State(**stored)
        except (ValueError, TypeError, KeyError) as error:
            raise UserError(f"{path} is damaged: restore it, or choose another --output") from error

    def write(self, state: State) -> None:
        text = json.dumps({"version": FORMAT_VERSION, **asdict(state)}, indent=2, default=str)
        replace_file(self.path / STATE_FILE, text + "\n")

    def clear_from(self, part: str) -> None:
        """Remove a part and all that rests on it, the verdict first."""
        for name in reversed(_PARTS[_PARTS.index(part) :]):
            shutil.rmtree(path) if (path := self.path / name).is_dir() else path.unlink(missing_ok=True)

    def take(self, wanted: State, locks: ExitStack) -> State | str:
        """The state to go on from, with the folder locked until `locks` is closed; or why it cannot be used."""
        with ExitStack() as attempt:
            try:
                attempt.enter_context(FileLock(self.path / ".lock", blocking=False))
            except Timeout:
                return "is in use by another run"
            except OSError as error:
                raise UserError(f"cannot make the folder {self.path} ({error.strerror}): change --output") from error
            state = self.read()
            if not state and any((self.path / name).exists() for name in (*_PARTS, "run.json", "config.yaml")):
                return "holds other work"
            if state and (changed := state.differences(wanted)):
                if state.training_ended or self.checkpoint.is_file():
                    return f"holds a run with other settings ({changed})"
                log.warning(f"{self.path} starts anew, as nothing was trained yet and this has changed: {changed}.")
                self.clear_from(_PARTS[0])
                state = None
            self.write(state := state or wanted)
            RunFolder(self.path).mark("compress", finished=bool(state.summary))  # so that no other command takes it
            locks.enter_context(attempt.pop_all())
        return state


def open_folder(output: str | None, wanted: State, locks: ExitStack) -> tuple[Folder, State]:
    """Only the default folder gets a number: a script would read the old verdict from the one that it named."""
    candidates = RunFolder(Path(output or "runs/compress").expanduser()).candidates()
    while True:
        folder = Folder(next(candidates).path)
        if isinstance(found := folder.take(wanted, locks), State):
            return folder, found
        require(not output, f"{folder.path} {found}: choose another --output")
