"""The folder of a `compress`. It belongs to one set of settings, so nothing in it can be stale."""

import json
import logging
import os
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lit_reason.errors import UserError, require
from lit_reason.runs.flags import changed_results
from lit_reason.storage.evaluation import what_changed
from lit_reason.storage.files import replace_file, require_version
from lit_reason.storage.migrate import upgraded_compress_state
from lit_reason.storage.ownership import remove_files, require_apart
from lit_reason.storage.run_folder import RunFolder
from lit_reason.storage.trust import Trust
from lit_reason.terminal import one_line

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
STATE_FILE = "compress.json"
# What the stages write. Each part is claimed first, so one that is there unclaimed is the user's.
JUDGING_PARTS = ("strengths", "rollouts", "judging", "test", "general", "verdicts.jsonl", ".candidate")
CLOSING_PARTS = ("report", "model", "verdict.json")
_PARTS = ("free", "fit", *JUDGING_PARTS, *CLOSING_PARTS)


@dataclass
class State:
    """What `compress.json` holds: what the folder is for, and what its finished stages have settled."""

    config: dict[str, Any]
    made_by: dict[str, str]  # fingerprints of the model, the task's code and the problems
    seconds: dict[str, float] = field(default_factory=dict)  # of a validation, of loading, and of the run so far
    judged_replies: int | None = None  # the most, which is fixed before the test set is first used
    training_ended: str | None = None  # how, in a sentence
    chosen: dict[str, str] | None = None  # the fingerprint of the checkpoint that validation chose
    checkpoint: str | None = None  # its name
    strength: float = 1.0
    validation: str | None = None  # the folder of its evaluation on the validation set
    unjudged: str | None = None  # why validation chose nothing. The fields above are then the last checkpoint's
    rounds: list[dict[str, float]] = field(default_factory=list)  # each a `Round`, planned before the first
    round: int = 0  # the index of the present one
    summary: str | None = None
    fidelity: dict[str, Any] | None = None  # what the exporter measured of the candidate
    exported: str | None = None  # the checkpoint and the strength that the candidate has
    claimed: list[str] = field(default_factory=list)  # the parts that are this run's

    def differences(self, other: "State", sized: Collection[str]) -> str:
        """`sized` are the settings that the run works out for itself, and stores."""
        flags = [text for name, text in changed_results(self.config, other.config).items() if name[2:] not in sized]
        return one_line("; ".join(flags or what_changed(self.made_by, other.made_by).values()), 400)


@dataclass(frozen=True)
class Folder:
    path: Path
    trust: Trust = field(default_factory=Trust)  # what its checkpoints may name

    @property
    def free(self) -> Path:
        return self.path / "free"

    @property
    def base(self) -> Path:
        """The starting model's evaluation on the validation set."""
        return self.free / "baselines" / "base"

    @property
    def fit(self) -> RunFolder:
        return RunFolder(self.path / "fit")

    @property
    def checkpoint(self) -> Path:
        """The chosen one. Before the choice it is the best so far, or the last if none has held."""
        if (state := self.read()) and state.checkpoint:
            return self.fit.checkpoint(state.checkpoint)
        return best if (best := self.fit.checkpoint("best")).is_file() else self.fit.checkpoint("last")

    @property
    def rollouts(self) -> Path:
        return self.path / "rollouts"

    @property
    def verdict(self) -> Path:
        return self.path / "verdict.json"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def candidate(self) -> Path:
        """The export while it is judged. It becomes `model` if the saving is shown."""
        return self.path / ".candidate"

    def read(self) -> State | None:
        if not (path := self.path / STATE_FILE).is_file():
            return None
        try:
            stored = upgraded_compress_state(dict(json.loads(path.read_bytes())))
            require_version(path, stored.pop("version"), FORMAT_VERSION)
            return State(**stored)
        except (ValueError, TypeError, KeyError) as error:
            raise UserError(f"{path} is damaged: restore it, or choose another --output") from error

    def write(self, state: State) -> None:
        text = json.dumps({"version": FORMAT_VERSION, **asdict(state)}, indent=2, default=str)
        replace_file(self.path / STATE_FILE, text + "\n")

    def claim(self, state: State, *parts: str) -> None:
        """Call this before a part is first written: the user may have made one of that name since the run began."""
        foreign = self._foreign(state, parts)
        require(not foreign, f"{self.path} {foreign}, and run this again")
        state.claimed += [name for name in parts if name not in state.claimed]
        self.write(state)

    def _foreign(self, state: State, parts: tuple[str, ...]) -> str:
        names = [name for name in parts if name not in state.claimed and os.path.lexists(self.path / name)]
        return f"holds what `compress` did not write ({', '.join(names)}): move that away" if names else ""

    def remove_results(self, state: State, *parts: str) -> None:
        """Remove what was written to these run folders. Anything that the user has added to them stays."""
        results = [path for name in parts if name in state.claimed for path in RunFolder(self.path / name).results()]
        require_apart(state.config, results)
        # Without its status, a folder that still holds anything, such as half a checkpoint, would look like another's.
        remove_files((path for path in results if path.name != "run.json"), self.path)

    def take(self, wanted: State, locks: ExitStack, sized: Collection[str] = ()) -> State | str:
        """The state to go on from, with the folder locked until `locks` is closed; or why it cannot be used."""
        with ExitStack() as attempt:
            try:
                attempt.enter_context(FileLock(self.path / ".lock", blocking=False))
            except Timeout:
                return "is in use by another run: end that one"
            except OSError as error:
                raise UserError(f"cannot make the folder {self.path} ({error.strerror}): change --output") from error
            state = self.read()
            if not state and (RunFolder(self.path).is_taken() or self._foreign(wanted, _PARTS)):
                return "holds other work: move that away"
            if state and (foreign := self._foreign(state, _PARTS)):
                return foreign
            if state and (changed := state.differences(wanted, sized)):
                if state.training_ended or self.checkpoint.is_file():
                    return f"holds a run with other settings ({changed}): use those"
                log.warning(f"{self.path} starts anew, as nothing was trained yet and this has changed: {changed}.")
                wanted.claimed = state.claimed
                self.remove_results(wanted, "fit", "free")
                state = None
            self.write(state := state or wanted)
            RunFolder(self.path).mark("compress", finished=bool(state.summary))  # so that no other command takes it
            locks.enter_context(attempt.pop_all())
        return state


def open_folder(
    output: str | None, wanted: State, locks: ExitStack, sized: Collection[str] = ()
) -> tuple[Folder, State]:
    """Only the default folder gets a number: a script would read the old verdict from the one that it named."""
    candidates = RunFolder(Path(output or "runs/compress").expanduser()).candidates()
    trust = Trust()
    trust.allow(wanted.config)  # the command has checked it, and a receipt may be missing in a new container
    while True:
        folder = Folder(next(candidates).path, trust)
        if isinstance(found := folder.take(wanted, locks, sized), State):
            return folder, found
        require(not output, f"{folder.path} {found}, or choose another --output")
