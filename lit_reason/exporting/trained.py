"""What a checkpoint says of its run, read before any weights are loaded."""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from torch import Tensor

from lit_reason.errors import UserError, require
from lit_reason.grading.prompt_format import PromptEncoder
from lit_reason.model.source import ModelSource, read_source, tokenizer_fingerprint, weights_fingerprint
from lit_reason.records import Chat, EvalSample, Problem
from lit_reason.runs.changes import stored_holdout, warn_of_changes
from lit_reason.settings import PolicySettings
from lit_reason.storage.checkpoint_file import read_checkpoint
from lit_reason.storage.evaluation import Evaluation, read_evaluation
from lit_reason.storage.run_folder import RunFolder
from lit_reason.storage.trust import Trust, is_own
from lit_reason.stored_config import build
from lit_reason.tasks import Task
from lit_reason.tasks.choosing import BUILT_IN, FUNCTION, make_task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trained:
    checkpoint: Path
    step: int
    config: dict[str, Any]
    weights: dict[str, Tensor]  # only the trained ones
    settings: PolicySettings
    source: ModelSource
    encoder: PromptEncoder
    trained_on: str  # the fingerprint of the starting weights, where it is known
    before: Evaluation | None  # of step 0, if the checkpoint still lies in its run folder
    validation: Evaluation | None  # of this step's whole change
    is_own: bool  # the user trained it here, so its export may name the same code
    strength: float  # how many times the trained change it stands for

    @property
    def after(self) -> Evaluation | None:
        """A run evaluates only its whole change, so there is none at another strength."""
        return self.validation if self.strength == 1 else None

    @property
    def replies(self) -> list[EvalSample]:
        """Of both validations."""
        return [row for each in (self.before, self.validation) if each for rows in each.sets.values() for row in rows]

    @property
    def uses_tools(self) -> bool:
        """In episodes, or in the chats of its data."""
        in_data = any("role" not in part for row in self.replies for part in json.loads(row.context or "[]"))
        return in_data or any(map(self.config["task"].get, ("tools", "environment")))

    @property
    def has_own_task_class(self) -> bool:
        name = self.config["task"]["name"]
        return name not in BUILT_IN and not name.startswith(FUNCTION)

    def require_starting_weights(self) -> None:
        """An export is checked against the checkpoint on these same weights, so that check cannot find wrong ones."""
        found = weights_fingerprint(self.source)
        require(
            not (self.trained_on and found) or found == self.trained_on,
            f"{self.settings.name} does not hold the weights that the checkpoint was trained on: "
            "give the folder or Hub id of those weights in --base",
        )

    def chat(self, question: str) -> Chat:
        """A question as it was put in training. A user's own task is not imported, and counts as a plain chat."""
        stored = self.config["task"]
        task = make_task(stored) if stored["name"] == "label" else BUILT_IN.get(stored["name"], Task)()
        wording = self.encoder.wording
        return Chat(task.prompt([Problem(question, "")], wording), wording.thinking)


def read_trained(path: Path, base: str | None, trust: Trust, strength: float = 1.0) -> Trained:
    """`base` says where the starting model is now, if it has moved."""
    checkpoint = read_checkpoint(path)
    config = yaml.safe_load(checkpoint["config"])
    step = checkpoint["global_step"]
    trust.admit(config, path)
    trust.check_imports({"prompt": config["prompt"]})  # nothing else of it is built
    name = config["policy"]["name"]
    config["task"] = checkpoint.get("task", {"name": "math"})
    own = is_own(config)
    config["task"].pop("url", None)  # an export may be published, and a judge's address is private
    settings = PolicySettings(**config["policy"] | {"name": base or name, "activation_checkpointing": False})
    try:
        source = read_source(base or name)
    except UserError as error:
        raise UserError(str(error).replace("--policy.name", "--base")) from error
    encoder = PromptEncoder(build("prompt", config["prompt"]), source.tokenizer, source.stop_ids)
    warn_of_changes(checkpoint.get("made_by", {}), {"tokenizer": tokenizer_fingerprint(source)})
    holdout = stored_holdout(checkpoint, path)
    if holdout:
        config["data"]["holdout_by"] = holdout.by
    trained_on = checkpoint.get("made_by", {}).get("weights") or _weights_before_move(name, base)
    before = _evaluation(path, name, 0)
    after = _evaluation(path, name, step)
    weights = checkpoint["state_dict"]
    return Trained(path, step, config, weights, settings, source, encoder, trained_on, before, after, own, strength)


def _weights_before_move(name: str, base: str | None) -> str:
    """The first release stored no fingerprint, but the starting model may still be in its old place."""
    found = ""
    if base:
        with suppress(UserError):
            found = weights_fingerprint(read_source(name))
        if not found:
            log.warning(f"The checkpoint is too old to say whether {base} holds the weights that it was trained on.")
    return found


def _evaluation(checkpoint: Path, policy: str, step: int) -> Evaluation | None:
    if checkpoint.resolve().parent.name == "checkpoints":
        with suppress(UserError):  # the step was not evaluated, or not to the end
            evaluation = read_evaluation(RunFolder(checkpoint.resolve().parents[1]).evaluation(step))
            return evaluation if evaluation.settings.policy == policy else None
    return None
