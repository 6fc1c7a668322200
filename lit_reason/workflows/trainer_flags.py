"""Settling Lightning's trainer flags, and refusing at start-up the ones that cannot work."""

import copy
import os
from typing import Any

import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

from lit_reason.errors import require
from lit_reason.strategies import ShardedStrategy

TRAINER_DEFAULTS = {
    "max_steps": 500,
    "logger": False,
    "check_val_every_n_epoch": None,
    "enable_model_summary": False,
    "use_distributed_sampler": False,
    "inference_mode": False,
}

# Lightning's flags that mean nothing in this trainer: their only harmless value, and what to use in their place.
_REPLACED = {
    "max_epochs": (None, "--trainer.max_steps"),
    "min_epochs": (None, "--trainer.max_steps"),
    "limit_train_batches": (None, "--trainer.max_steps"),
    "fast_dev_run": (False, "--trainer.max_steps=1"),
    "overfit_batches": (0, "--data.train='SOURCE[:K]'"),
    "check_val_every_n_epoch": (None, "--trainer.val_check_interval"),
    "accumulate_grad_batches": (1, "--optim.micro_batch_tokens"),
    "gradient_clip_val": (None, "--optim.max_grad_norm"),
    "gradient_clip_algorithm": (None, "--optim.max_grad_norm"),
    "limit_test_batches": (None, "--data.test='SOURCE[:K]'"),
    "use_distributed_sampler": (False, "its default"),
}


def settle_trainer_flags(flags: dict[str, Any]) -> dict[str, Any]:
    for name, (harmless, instead) in _REPLACED.items():
        require(flags[name] == harmless, f"--trainer.{name} does not apply here: use {instead}")
    require(flags["max_steps"] >= 0, "--trainer.max_steps must be 0 or more")
    interval = flags["val_check_interval"]
    require(
        interval is None or (isinstance(interval, int | float) and interval >= 1 and interval == int(interval)),
        "--trainer.val_check_interval counts steps: set a whole number, 1 or more",
    )
    accelerator = flags["accelerator"]
    if accelerator == "auto":
        accelerator = "cuda" if torch.cuda.is_available() else "cpu"
    require(accelerator in ("cpu", "cuda", "gpu"), "--trainer.accelerator must be cpu or cuda")
    require(accelerator == "cpu" or torch.cuda.is_available(), "there is no CUDA GPU: set --trainer.accelerator=cpu")
    fast_bf16 = accelerator != "cpu" and torch.cuda.is_bf16_supported(including_emulation=False)
    precision = str(flags["precision"] or ("bf16-mixed" if fast_bf16 else "32-true"))
    require(not precision.startswith("16"), "float16 loses gradients: use bf16-mixed or 32 for --trainer.precision")
    known = flags["strategy"] in ("auto", "fsdp", "ddp", "ddp_find_unused_parameters_true")
    require(
        known or not isinstance(flags["strategy"], str),
        "--trainer.strategy is not supported: use auto, ddp or fsdp",
    )
    return flags | {
        **_launched_ranks(flags),
        "accelerator": accelerator,
        "precision": {"bf16": "bf16-mixed", "32": "32-true"}.get(precision, precision),
        # An instance serves only one Trainer.
        "strategy": ShardedStrategy() if flags["strategy"] == "fsdp" else copy.deepcopy(flags["strategy"]),
        "val_check_interval": int(interval) if isinstance(interval, float) else interval,
    }


def _launched_ranks(flags: dict[str, Any]) -> dict[str, Any]:
    """Follow torchrun or srun. Left to Lightning's defaults, each of their processes might train alone."""
    if TorchElasticEnvironment.detect():
        launcher, per_node = "torchrun", int(os.environ["LOCAL_WORLD_SIZE"])
        nodes = int(os.environ["WORLD_SIZE"]) // per_node
    elif SLURMEnvironment.detect():
        launcher, nodes = "SLURM", int(os.environ.get("SLURM_NNODES", 1))
        per_node = int(os.environ["SLURM_NTASKS"]) // nodes
    else:
        return {}
    devices = flags["devices"]
    if str(devices) in ("auto", "-1"):
        devices = per_node
    named = devices if isinstance(devices, list) else str(devices).strip(",").split(",")
    count = str(len(named)) if isinstance(devices, list) or "," in str(devices) else str(devices)
    require(
        count == str(per_node) and flags["num_nodes"] in (1, nodes),
        f"{launcher} started {per_node} process(es) on each of {nodes} node(s): start one for each device, "
        "and leave --trainer.devices and --trainer.num_nodes out",
    )
    return {"devices": devices, "num_nodes": nodes}
