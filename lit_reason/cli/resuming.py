"""Which checkpoint a command starts from, what it inherits from it, and which run folder it writes to."""

import itertools
import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from lit_reason.changes import changed_flags, same_flags, stored_config
from lit_reason.errors import UserError, require
from lit_reason.settings import OptimSettings, PolicySettings
from lit_reason.storage.checkpoint_file import read_checkpoint
from lit_reason.storage.ownership import require_apart
from lit_reason.storage.run_folder import RunFolder
from lit_reason.storage.settings_file import read_settings
from lit_reason.storage.trust import Trust
from lit_reason.terminal import one_line

log = logging.getLogger(__name__)

_MACHINE_FLAGS = ("accelerator", "devices", "num_nodes")


@dataclass(frozen=True)
class Start:
    """What the command line needs to know of the checkpoint that it starts from."""

    path: Path
    step: int
    validated: bool  # the step's validation, if it had one, was finished
    config: dict[str, Any]
    made_by: dict[str, str]
    task: dict[str, Any] | None  # of its first source

    def inherited(self, stage: str, replaced: Collection[str]) -> dict[str, Any]:
        """Its run's settings, but for the machines, and for the `replaced` ones of Lightning's flags."""
        config: dict[str, Any] = self.config | {"output": None, "ckpt_path": None}
        trainer = config.pop("trainer", {})
        if stage == "predict" and self.task:  # as from its export
            config["task"] = self.task
        if stage != "fit" and self.task and self.task["name"] == config["task"]["name"] == "label":
            config["task"] = self.task  # other data may not have all the labels that it was trained on
        if stage == "fit":
            config["trainer"] = {name: v for name, v in trainer.items() if name not in (*_MACHINE_FLAGS, *replaced)}
            config["output"] = str(self.path.parent.parent) if self.path.parent.name == "checkpoints" else None
        return config

    def check_resumable(self, policy: PolicySettings, optim: OptimSettings) -> None:
        """Refuse the flags that the saved tensors cannot follow, before any file of the run is touched."""
        for name in ("lora_rank", "lora_targets"):
            require(
                getattr(policy, name) == self.config["policy"][name],
                f"--policy.{name} cannot change in a resume: use the --policy flags of its own run, or export it first",
            )
        require(
            optim.eight_bit == self.config["optim"]["eight_bit"],
            "the checkpoint was made by another optimiser: set --optim.eight_bit as it was in that run",
        )

    def warn_of_another_model(self, policy: PolicySettings) -> None:
        """A recipe names a model too, and an adapter fits any base of the same shape. A base may also have moved."""
        for name in ("name", "lora_alpha", "nf4"):
            if (now := getattr(policy, name)) != (then := self.config["policy"][name]):
                log.warning(f"The checkpoint was trained with --policy.{name}={then}, but this command uses {now}.")

    def is_last_of(self, folder: RunFolder) -> bool:
        return folder.checkpoint("last").is_file() and folder.checkpoint("last").samefile(self.path)


def less_repeats(stored: Any, own: Any, joined: Any) -> Any:
    """The stored config, less what a requeued command's `+=` added before. `joined` is the command on top of it."""
    if isinstance(stored, dict) and isinstance(own, dict) and isinstance(joined, dict):
        return {name: less_repeats(value, own.get(name), joined.get(name)) for name, value in stored.items()}
    appended = isinstance(stored, list) and isinstance(own, list) and own and joined == stored + own
    return stored[: -len(own)] if appended and stored[-len(own) :] == own else stored


def warn_of_another_split(model: str, rule: str, group_column: str | None) -> None:
    """An export may have been trained on what another rule holds out. Older ones name their rule only by their keys."""
    with suppress(UserError):  # only `predict` needs that file
        if not (settings := read_settings(model, Trust())):
            return
        own = {"holdout_by": "content" if "task" in settings else "position"} | settings.get("data", {})
        if (own["holdout_by"], own.get("group_column")) != (rule, group_column):
            flags = one_line(" ".join(f"--data.{name}={value}" for name, value in own.items()))
            log.warning(f"{model} was trained under another holdout: add {flags} to use that one.")


def run_of(command: dict[str, Any], output: Path) -> Path:
    """The run that `--ckpt_path=last` means. The same command may have gone to a numbered folder, as its own was taken.

    A run is the command's own if they differ at most in Lightning's flags, such as the number of steps.
    """
    own: list[tuple[int, bool, int, Path]] = []
    for folder in itertools.takewhile(lambda each: each.path.exists(), RunFolder(output).candidates()):
        with suppress(OSError, yaml.YAMLError, AttributeError):
            changed = changed_flags(yaml.safe_load(folder.config.read_bytes()), command)
            if folder.status().get("command") == "fit" and all(name.startswith("--trainer.") for name in changed):
                own.append((len(changed), not folder.is_unfinished("fit"), len(own), folder.path))
    return min(own)[-1] if own else output


def find_start(ckpt_path: str | None, output: Path, training: bool) -> Start | None:
    if not ckpt_path:
        return None
    path = RunFolder(output).checkpoint(ckpt_path) if ckpt_path in ("last", "best") else Path(ckpt_path).expanduser()
    if ckpt_path == "last" and training and not path.exists():
        return None
    checkpoint = read_checkpoint(path)
    step = checkpoint["global_step"]
    validated = checkpoint.get("callbacks", {}).get("StepClock", {}).get("validated_step") == step
    return Start(
        path, step, validated, stored_config(checkpoint), checkpoint.get("made_by", {}), checkpoint.get("task")
    )


@dataclass(frozen=True)
class FolderChoice:
    """Finds a command's folder. `config_for` gives the config.yaml that the command would write into one."""

    command: str
    training: bool
    start: Start | None
    asked_for_last: bool
    config_for: Callable[[RunFolder], str]
    reopens: bool = False  # the command only adds to its folder, so it goes on in a finished one too

    def choose(self, output: Path, data: dict[str, Any]) -> tuple[RunFolder, int | None]:
        """The folder, now held by this process, and the last step to keep in it; None if it is new."""
        folder, kept_step = self._find(output)
        require_apart(data, folder.results())
        resumed = self.start if self.training and kept_step is not None else None
        if resumed and not (resumed.validated or self._same_config(folder)):
            folder.remove_evaluation(resumed.step)
        return folder, kept_step

    def _find(self, output: Path) -> tuple[RunFolder, int | None]:
        candidates = RunFolder(output).candidates()
        while True:
            folder = next(candidates)
            resumes = self.training and self.start is not None and self.start.is_last_of(folder)
            restarts = self.training and self.start is None and self.asked_for_last
            if not folder.hold():
                # A requeued job must find its folder again, so it never moves to a numbered one.
                require(not (resumes or restarts), f"{folder.path} is in use: end that run, or choose another --output")
            elif folder.claim():
                return folder, None
            elif resumes:
                assert self.start is not None
                return folder, self.start.step
            elif restarts:
                require(
                    folder.is_unfinished(self.command) and not folder.checkpoint("best").exists(),
                    f"{folder.path} holds other work and no last.ckpt to resume from: choose another --output",
                )
                return folder, 0 if self._same_config(folder) else -1
            elif not self.training and self._same_config(folder) and self._goes_on(folder):
                return folder, self.start.step if self.start else 0

    def _goes_on(self, folder: RunFolder) -> bool:
        return folder.is_unfinished(self.command) or (self.reopens and folder.status().get("command") == self.command)

    def _same_config(self, folder: RunFolder) -> bool:
        with suppress(OSError, yaml.YAMLError, AttributeError):
            stored, own = folder.config.read_bytes(), self.config_for(folder).encode()
            return stored == own or same_flags(yaml.safe_load(stored), yaml.safe_load(own))
        return False
