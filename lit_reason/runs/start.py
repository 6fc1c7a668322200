"""Which checkpoint a command starts from, and what it inherits from it."""

import logging
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lit_reason.errors import UserError, require
from lit_reason.settings import OptimSettings, PolicySettings
from lit_reason.storage.checkpoint_file import read_checkpoint
from lit_reason.storage.migrate import stored_config
from lit_reason.storage.run_folder import RunFolder
from lit_reason.storage.settings_file import read_settings
from lit_reason.storage.trust import Trust
from lit_reason.terminal import one_line

log = logging.getLogger(__name__)

_MACHINE_FLAGS = ("accelerator", "devices", "num_nodes")


@dataclass(frozen=True)
class Start:
    """What a command needs to know of the checkpoint that it starts from."""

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


def split_of_export(model: str) -> dict[str, Any]:
    """The --data flags that it was trained under; nothing for another model. Older ones say so only by their keys."""
    with suppress(UserError):  # only `predict` needs that file
        if settings := read_settings(model, Trust()):
            return {"holdout_by": "content" if "task" in settings else "position"} | settings.get("data", {})
    return {}


def warn_of_another_split(model: str, rule: str, group_column: str | None) -> None:
    """An export may have been trained on what another rule holds out."""
    own = split_of_export(model)
    if own and (own["holdout_by"], own.get("group_column")) != (rule, group_column):
        flags = one_line(" ".join(f"--data.{name}={value}" for name, value in own.items()))
        log.warning(f"{model} was trained under another holdout: add {flags} to use that one.")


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
