"""AdamW, with a state that moves between world sizes and a rate that depends on the step alone."""

from typing import Any

import torch
from torch.optim import Optimizer

from lit_reason.model.policy import Policy
from lit_reason.model.shards import for_saving, laid_out_like
from lit_reason.settings import OptimSettings


def learning_rate(settings: OptimSettings, policy: Policy, steps_done: int) -> float:
    peak = settings.lr if settings.lr is not None else 1e-5 if policy.lora_config else 1e-6
    return peak * min(1, (steps_done + 1) / max(settings.warmup_steps, 1))


def build_optimizer(settings: OptimSettings, policy: Policy) -> Optimizer:
    parameters = list(policy.trained_parameters().values())
    optimizer: Optimizer
    if settings.eight_bit:
        from bitsandbytes.optim import AdamW8bit

        optimizer = AdamW8bit(parameters, weight_decay=settings.weight_decay)
    else:
        optimizer = torch.optim.AdamW(parameters, weight_decay=settings.weight_decay, fused=True)
    return optimizer


def optimizer_state(optimizer: Optimizer, policy: Policy) -> dict[str, dict[str, Any]]:
    """Whole tensors, by parameter name. Settings are left out, so that a resumed run follows its own flags."""
    return {
        name: {key: for_saving(value) for key, value in optimizer.state.get(parameter, {}).items()}
        for name, parameter in policy.trained_parameters().items()
    }


def load_optimizer_state(optimizer: Optimizer, policy: Policy, saved: dict[str, dict[str, Any]]) -> None:
    for name, parameter in policy.trained_parameters().items():
        optimizer.state[parameter] = {
            key: laid_out_like(value, parameter).to(parameter.device) if torch.is_tensor(value) else value
            for key, value in saved[name].items()
        }
