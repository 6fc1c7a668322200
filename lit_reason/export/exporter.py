"""The order of an export: write a draft, load it again, and keep it only if it is the trained model."""

import gc
from pathlib import Path

import torch
from torch import Tensor

from lit_reason.errors import require
from lit_reason.export.fidelity import Fidelity, Probe, distance, policy_logprobs, probes, reloaded_logprobs
from lit_reason.export.model_card import model_card
from lit_reason.export.trained import Trained
from lit_reason.export.writing import new_folder, write_adapter, write_merged, write_settings
from lit_reason.model.policy import Policy


def export_model(trained: Trained, output: Path, *, adapter: bool, dtype: str, tolerance: float) -> Fidelity:
    require(trained.settings.lora_rank or not adapter, "this run trained every weight: export it without --adapter")
    texts = probes(trained)
    with new_folder(output) as draft:
        start, target = _write_weights(trained, texts, draft, adapter, getattr(torch, dtype))
        gc.collect()  # the policy must be gone before its export is loaded
        write_settings(trained, draft, adapter)
        reloaded, others = reloaded_logprobs(draft, texts, adapter, trained.settings.nf4)
        other_gaps = {way: distance(logprobs, target) for way, logprobs in others.items()}
        fidelity = Fidelity(len(target), distance(start, target), distance(reloaded, target), other_gaps, tolerance)
        fault = fidelity.fault(fidelity.gap)
        cure = "use --dtype=float32" if dtype != "float32" else "check --tolerance, and --base if it was given"
        require(
            not fault,
            f"nothing was exported: in {dtype} the log-prob gap to the trained policy, {fidelity.gap:.2g} against a "
            f"trained change of {fidelity.change:.2g}, {fault}: {cure}",
        )
        (draft / "README.md").write_text(model_card(trained, fidelity, adapter, dtype), encoding="utf-8")
    return fidelity


def _write_weights(
    trained: Trained, texts: list[Probe], folder: Path, adapter: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Gives the log-probs of the starting model and of the trained policy."""
    policy = Policy(trained.source, trained.settings, dtype=torch.float32, device=torch.device("cpu"))
    start = policy_logprobs(policy, texts)
    policy.load_trained_state(trained.weights)
    target = policy_logprobs(policy, texts)
    require(
        target.isfinite().all(), f"{trained.checkpoint} gives log-probs that are not finite: use another checkpoint"
    )
    (write_adapter if adapter else write_merged)(policy, folder, dtype)
    return start, target
