"""The order of an export: write a draft, load it again, and keep it only if it is the trained model."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import l1_loss

from lit_reason.errors import require
from lit_reason.exporting.fidelity import Fidelity, adapter_logprobs, merged_logprobs, policy_logprobs, probes
from lit_reason.exporting.model_card import model_card
from lit_reason.exporting.trained import Trained
from lit_reason.exporting.writing import new_folder, write_settings
from lit_reason.model.lora import round_merged
from lit_reason.model.policy import Policy
from lit_reason.model.saving import on_host, save_adapter, save_merged
from lit_reason.model.shards import own_part

SERVED_TYPE = "bfloat16"  # servers round a float32 model to this without being asked
TOLERANCE = 0.05  # nats a token


def export_model(trained: Trained, output: Path, *, adapter: bool, dtype: str, tolerance: float) -> Fidelity:
    require(trained.settings.lora_rank or not adapter, "this run trained every weight: export it without --adapter")
    texts = probes(trained)
    with new_folder(output) as draft:
        policy = Policy(trained.source, trained.settings, dtype=torch.float32, device=torch.device("cpu"))
        trained.require_starting_weights()  # only now are the Hub's weights sure to be here
        start = policy_logprobs(policy, texts)
        with at_strength(policy, trained.strength):
            policy.load_trained_state(trained.weights)
        target = policy_logprobs(policy, texts)
        require(
            target.isfinite().all(), f"{trained.checkpoint} gives log-probs that are not finite: use another checkpoint"
        )
        _write_weights(policy, draft, adapter, getattr(torch, dtype))
        write_settings(trained, draft, adapter)
        if adapter:
            del policy  # the base is about to be loaded again
            gc.collect()
            reloaded, others = adapter_logprobs(draft, trained, texts)
        else:
            reloaded, others = merged_logprobs(draft, policy, texts, dtype)
        other_gaps = {way: l1_loss(logprobs, target).item() for way, logprobs in others.items()}
        change = l1_loss(start, target).item()
        gap = l1_loss(reloaded, target).item()
        fidelity = Fidelity(len(target), change, gap, other_gaps, tolerance)
        fault = fidelity.fault(gap)
        rounded = dtype == "float16" or (adapter and dtype != "float32")
        cure = "leave --dtype out" if rounded else "check --tolerance, and --base if it was given"
        require(
            not fault,
            f"nothing was exported: in {dtype} the log-prob gap to the trained policy, {gap:.2g} against a "
            f"trained change of {change:.2g}, {fault}: {cure}",
        )
        (draft / "README.md").write_text(model_card(trained, fidelity, adapter, dtype), encoding="utf-8")
    return fidelity


@contextmanager
def at_strength(policy: Policy, strength: float) -> Iterator[None]:
    """Load trained weights inside the block. Of the change that they make, `strength` times is then left."""
    if strength == 1:
        yield
        return
    start = policy.copy_of_trained()
    yield
    # A new adapter's change is B @ A, and B starts at zero. Scaling both factors would square the strength.
    is_new_adapter = policy.lora_config is not None and not policy.source.adapter
    for (name, weight), before in zip(policy.trained_parameters().items(), start, strict=True):
        if not (is_new_adapter and ".lora_A." in name):
            trained = own_part(weight.detach())
            trained.copy_(before.to(trained.device).lerp(trained, strength))


def _write_weights(policy: Policy, folder: Path, adapter: bool, dtype: torch.dtype) -> None:
    if adapter:
        save_adapter(policy, on_host(policy.adapter_weights(), dtype), folder)
    else:
        save_merged(policy, on_host(_rounded_weights(policy, dtype), dtype), folder)


def _rounded_weights(policy: Policy, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """A weight that was trained whole is rounded as a merged one is: rounding to the nearest would undo its change."""
    trained = policy.trained_parameters()
    for name, weight in policy.merged_weights(dtype):
        if name in trained:
            matrix = weight.reshape(-1, weight.shape[-1] if weight.dim() else 1)
            weight = round_merged(matrix, dtype, name).view(weight.shape)
        yield name, weight
