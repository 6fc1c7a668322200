"""What has changed since a checkpoint was saved, and what that outdates."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Callback

from lit_reason.callbacks.budget import BudgetEnforcer
from lit_reason.callbacks.checkpoints import Checkpointer
from lit_reason.callbacks.objective import Objective
from lit_reason.callbacks.plateau import Plateau
from lit_reason.data.holdout import HOLDOUT, Holdout, rank_of
from lit_reason.errors import UserError, require
from lit_reason.storage.evaluation import read_first_and_last, what_changed
from lit_reason.storage.run_folder import upgraded
from lit_reason.terminal import one_line

log = logging.getLogger(__name__)

# The flags and the fingerprints that a validation's scores depend on, and those that an `auto` budget depends on.
_PROMPTS = ("--task.name", "--task.args", "--prompt.", "prompt", "weights", "tokenizer")
_LIMITS = ("--budget.eval_tokens", "--budget.force_answer", "--budget.answer_tokens")
_SCORES = ("--task.pass_score", "task", "--eval.", *_LIMITS, "--grader.class_path", "grader")
_VALIDATION = (*_PROMPTS, *_SCORES, "validation problems")
_BUDGET = (*_PROMPTS, "--data.problems_per_prompt", "training source")
# Under other values of these, a run that had stopped gaining may gain again.
_SIGNAL = ("--reviser.", "--filter.", "--reward.", "--advantage.", "--loss.")
_LEARNING = (*_SIGNAL, "--data.", "--rollout.", "--budget.", "--optim.", "training problems")
# What a config from before these flags stood for.
_ADDED: dict[str, Any] = {"--budget.force_answer": False, "--budget.answer_tokens": None, "--prompt.brief_text": ""}
_ADDED |= dict.fromkeys(("--task.url", "--task.model", "--task.workers", "--optim.target_kl", "--plateau.patience"))
_ADDED |= {"--margin": 0.02, "--data.group_column": None}


def stored_config(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    return upgraded(yaml.safe_load(checkpoint["config"]))


def changed_flags(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    """`--name: old -> new` for each flag that two configs have with different values."""
    before, after = _ADDED | dict(_flags(old)), dict(_flags(new))
    names = [name for name in before if after.get(name, before[name]) != before[name]]
    return {n: one_line(f"{n}: {before[n]} -> {after[n]}", 200) for n in names if n not in ("--output", "--ckpt_path")}


def same_flags(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    return _ADDED | dict(_flags(old)) == _ADDED | dict(_flags(new))


def _flags(config: Mapping[str, Any], prefix: str = "--") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if isinstance(value, dict) and (prefix == "--" or name == "init_args"):
            yield from _flags(value, prefix if name == "init_args" else f"{prefix}{name}.")
        elif name != "holdout_by":  # a checkpoint keeps its own split
            yield f"{prefix}{name}", value


def require_same_weights(config: Mapping[str, Any], then: Mapping[str, str], name: str, now: Mapping[str, str]) -> None:
    """Naming another model is the user's wish. Other weights under the checkpoint's own name for them are not."""
    same_name = Path(name).resolve() == Path(config["policy"]["name"]).resolve()
    require(
        not (same_name and "weights" in what_changed(then, now)),
        f"the weights in {name} have changed since the checkpoint was trained on them: "
        "put the old ones back, or give their new place in --policy.name",
    )


def warn_of_changes(then: Mapping[str, str], now: Mapping[str, str]) -> dict[str, str]:
    if changed := what_changed(then, now):
        log.warning(one_line(f"Changed since the checkpoint: {'; '.join(changed.values())}."))
    return changed


def stored_holdout(checkpoint: Mapping[str, Any], path: Any) -> Holdout | None:
    """None if its run held nothing out. A checkpoint of the first release does not say, but its evaluations do."""
    if "holdout" in checkpoint:
        return checkpoint["holdout"] and Holdout(**checkpoint["holdout"])
    rows = []
    with suppress(UserError, IndexError):
        rows = read_first_and_last(Path(path or ".").resolve().parents[1])[0].sets.get(HOLDOUT, [])
    return Holdout("position", drawn=list(dict.fromkeys(rank_of(row.question) for row in rows)))


def outdated_callbacks(
    checkpoint: Mapping[str, Any], config: dict[str, Any], made_by: Mapping[str, str]
) -> tuple[type[Callback], ...]:
    """Name all that differs in a resume, and give the kinds of callback whose stored state no longer holds."""
    flags, content = changed_flags(stored_config(checkpoint), config), checkpoint.get("made_by")
    if flags:
        log.info(f"Flags that differ from the checkpoint's: {'; '.join(flags.values())}.")
    changed = warn_of_changes(content or {}, made_by)
    causes = [*flags, *changed]
    # Without fingerprints, another name is taken to mean other content.
    if not content and flags.keys() & {"--data.val", "--data.train", "--policy.name"}:
        causes.append("validation problems")
    if "--data.train" in flags and (not content or "training problems" in changed):
        causes.append("training source")
    outdated: tuple[type[Callback], ...] = ()
    if any(cause.startswith(_VALIDATION) for cause in causes):
        log.warning("Earlier validations measured something else, so the objective and best.ckpt start anew.")
        outdated += (Objective, Checkpointer)
    if any(cause.startswith(_VALIDATION + _LEARNING) for cause in causes):
        outdated += (Plateau,)
    budget = config["budget"]
    if any(cause.startswith(_BUDGET) for cause in causes) and (
        budget["tokens"] in ("auto", "follow") or budget["tighten"]
    ):
        log.warning("The budget was measured on other prompts, so it is measured again, on the policy as it is now.")
        outdated += (BudgetEnforcer,)
    return outdated
