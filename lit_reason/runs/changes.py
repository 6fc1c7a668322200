"""What has changed since a checkpoint was saved, and what that outdates."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback

from lit_reason.callbacks.budget import BudgetEnforcer
from lit_reason.callbacks.checkpoints import Checkpointer
from lit_reason.callbacks.objective import Objective
from lit_reason.callbacks.plateau import Plateau
from lit_reason.data.holdout import HOLDOUT, Holdout, rank_of
from lit_reason.errors import UserError, require
from lit_reason.runs.flags import BUDGET, LEARNING, VALIDATION, changed_flags
from lit_reason.storage.evaluation import read_first_and_last, what_changed
from lit_reason.storage.migrate import stored_config
from lit_reason.terminal import one_line

log = logging.getLogger(__name__)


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
    flags = changed_flags(stored_config(checkpoint), config)
    content = checkpoint.get("made_by")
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
    if any(cause.startswith(VALIDATION) for cause in causes):
        log.warning("Earlier validations measured something else, so the objective and best.ckpt start anew.")
        outdated += (Objective, Checkpointer)
    if any(cause.startswith(VALIDATION + LEARNING) for cause in causes):
        outdated += (Plateau,)
    budget = config["budget"]
    if any(cause.startswith(BUDGET) for cause in causes) and (
        budget["tokens"] in ("auto", "follow") or budget["tighten"]
    ):
        log.warning("The budget was measured on other prompts, so it is measured again, on the policy as it is now.")
        outdated += (BudgetEnforcer,)
    return outdated
