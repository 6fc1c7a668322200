"""How `compress` makes a run fit its GPUs, once it knows how long the replies are."""

import itertools
from collections.abc import Collection
from typing import Any

from lit_reason.errors import UserError
from lit_reason.preflight import fitting
from lit_reason.preflight.memory import Run, shortfall

_MOST_FOR_WEIGHTS = 0.8  # of a device, when it only samples


def fits_unquantised(run: Run) -> bool:
    """Whether a device can sample from the model without 4-bit weights."""
    return run.weights.count * run.hardware.dtype.itemsize <= _MOST_FOR_WEIGHTS * run.hardware.memory


def fitting_settings(run: Run, fixed: Collection[str]) -> tuple[dict[str, Any], str]:
    """The mildest changes with which the run fits, and why. The settings in `fixed` are the user's, and stay."""
    if not (cause := shortfall(run)):
        return {}, "it fits the GPU's memory by our estimate"
    # Smaller passes and sharding leave the model as it is, so they come before 4-bit weights.
    changes: dict[str, Any] = {"optim.micro_batch_tokens": min(run.optim.micro_batch_tokens, run.trained_length)}
    if run.hardware.ranks > 1 and not run.optim.eight_bit and getattr(run.sampler, "merge", None) is not False:
        changes["trainer.strategy"] = "fsdp"
    if run.policy.lora_rank and not run.source.quantisation:
        changes["policy.nf4"] = True
    free = [name for name in reversed(changes) if name not in fixed]
    for wanted in itertools.product((False, True), repeat=len(free)):
        chosen = {name: changes[name] for name in itertools.compress(free, wanted)}
        if not shortfall(run.with_flags(chosen)):
            return chosen, f"without that, {cause}"
    raise UserError(
        f"training on replies of {run.budget.eval_tokens:,} tokens does not fit by our estimate, as {cause}: "
        f"{fitting.advice(run)}, or add --config lora to try all the same"
    )
