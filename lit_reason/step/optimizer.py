"""The optimiser: AdamW unless the user has configured another, with a state that moves between world sizes."""

import logging
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer

from lit_reason.errors import require
from lit_reason.model.policy import Policy
from lit_reason.model.shards import laid_out_like, whole
from lit_reason.settings import OptimSettings
from lit_reason.storage.shard_files import StoredTensor

log = logging.getLogger(__name__)

USUAL_RATES = (1e-6, 1e-5)  # for all weights, and for an adapter


def peak_rate(settings: OptimSettings, policy: Policy, usual: tuple[float, float] = USUAL_RATES) -> float:
    return usual[bool(policy.lora_config)] if settings.lr is None else settings.lr


def build_optimizer(settings: OptimSettings, policy: Policy) -> Optimizer:
    parameters, rate = list(policy.trained_parameters().values()), peak_rate(settings, policy)
    if settings.eight_bit:
        from bitsandbytes.optim import AdamW8bit

        return AdamW8bit(parameters, rate, weight_decay=settings.weight_decay)
    return torch.optim.AdamW(parameters, rate, weight_decay=settings.weight_decay, fused=True)


@dataclass
class Updater:
    """All that the learner needs of Lightning."""

    module: LightningModule
    max_grad_norm: float

    def accumulating(self, more_to_come: bool) -> AbstractContextManager[Any]:
        """Ranks share their gradients only after an update's last pass."""
        hold = getattr(self.module.trainer.strategy, "block_backward_sync", None)
        return hold() if more_to_come and hold else nullcontext()

    def backward(self, loss: torch.Tensor) -> None:
        self.module.manual_backward(loss)

    def update(self) -> float:
        """Clip and step. The norm is the same on every rank, so all skip a non-finite gradient together.

        Lightning's wrapper of the optimiser would count each update as a step, so we call its hooks ourselves.
        """
        trainer: Any = self.module.trainer
        optimizer = trainer.optimizers[0]
        for callback in trainer.callbacks:
            callback.on_before_optimizer_step(trainer, self.module, optimizer)
        self.module.on_before_optimizer_step(optimizer)
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        norm = whole(torch.nn.utils.clip_grad_norm_(parameters, self.max_grad_norm)).item()
        if np.isfinite(norm):
            optimizer.step()
        for callback in trainer.callbacks:
            callback.on_before_zero_grad(trainer, self.module, optimizer)
        self.module.zero_grad()
        return norm


def check_optimizers(trainer: Trainer, settings: OptimSettings, ours: bool) -> None:
    """`ours` is false where a subclass has configured its own."""
    schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
    one = len(trainer.optimizers) == 1
    require(one, "configure_optimizers must give one optimiser: put the groups of weights in it")
    plateau = any(isinstance(each, torch.optim.lr_scheduler.ReduceLROnPlateau) for each in schedulers)
    require(not plateau, "ReduceLROnPlateau is not supported: use a scheduler that depends on the step alone")
    if settings.adapts and (schedulers or not ours):
        log.warning("Your own optimiser or scheduler sets the learning rate, so --optim.target_kl does not.")


def to_store(optimizer: Optimizer, policy: Policy) -> dict[str, Any]:
    """For a checkpoint. The state is by name, and without settings, so that a resumed run follows its own flags."""
    trained = policy.trained_parameters()
    return {
        "optimizer_states": [],  # Lightning's are by position
        "optimizer": {name: dict(optimizer.state.get(parameter, {})) for name, parameter in trained.items()},
        "rates": [float(group["lr"]) for group in optimizer.param_groups],
    }


def restore(trainer: Trainer, policy: Policy, checkpoint: dict[str, Any]) -> None:
    optimizer, saved = trainer.optimizers[0], policy.with_current_names(checkpoint.get("optimizer", {}))
    for name, parameter in policy.trained_parameters().items():
        if saved.get(name):
            optimizer.state[parameter] = {
                key: laid_out_like(value, parameter).to(parameter.device)
                if isinstance(value, torch.Tensor | StoredTensor)
                else value
                for key, value in saved[name].items()
            }
    rates = checkpoint.get("rates", ()) if trainer.lr_scheduler_configs else ()
    for group, rate in zip(optimizer.param_groups, rates, strict=False):
        group["lr"] = rate
