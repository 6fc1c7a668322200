"""The Lightning trainers that can run the module: their strategies, precision and checkpoint plugin."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, SingleDeviceStrategy, Strategy

from lit_reason.errors import require
from lit_reason.model.shards import for_saving
from lit_reason.sampling.sampler import Sampler
from lit_reason.settings import OptimSettings
from lit_reason.storage.checkpoint_file import (
    put_back,
    read_checkpoint,
    take_sharded,
    write_checkpoint,
    write_sharded_checkpoint,
)
from lit_reason.storage.shard_folders import remove_unused_shards

SHARDED_FROM_BYTES = 10**10  # below this, one file that can be copied alone is worth the gathering


class CheckpointFile(TorchCheckpointIO):
    """Written whole or not at all, and read with errors that name their cure."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        write_checkpoint(checkpoint, Path(path))

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return read_checkpoint(Path(path))


class ShardedStrategy(ModelParallelStrategy):
    """FSDP2 over every rank.

    With `sharded_checkpoints`, each rank saves its own shards; without, rank 0 gathers them into one file. None
    chooses by size. Either way the module reads its own state back, so loading is as for one process.
    """

    def __init__(self, sharded_checkpoints: bool | None = None, **options: Any) -> None:
        super().__init__(tensor_parallel_size=1, **options)
        self.sharded_checkpoints = sharded_checkpoints

    def setup_environment(self) -> None:
        self._data_parallel_size = self.world_size
        super().setup_environment()

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return False

    def block_backward_sync(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # holding gradients back would keep them unsharded

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.lightning_module is not None
        return {name: weight.detach() for name, weight in self.lightning_module.state_dict(keep_vars=True).items()}

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return {}

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        rest, tensors = take_sharded(checkpoint)
        local = "://" not in str(filepath)
        sharded = self.sharded_checkpoints
        if sharded is None:
            sharded = local and sum(each.numel() * each.itemsize for each in tensors.values()) >= SHARDED_FROM_BYTES
        require(local or not sharded, f"shards cannot be written to {filepath}: save to a shared file system")
        for keys, tensor in list(tensors.items()):
            if not (sharded and tensor.placements[0].is_shard()):  # another optimiser may keep partial sums
                put_back(rest, keys, for_saving(tensors.pop(keys)))
        if sharded:
            write_sharded_checkpoint(rest, tensors, Path(filepath))
        else:
            Strategy.save_checkpoint(self, rest, filepath)

    def remove_checkpoint(self, filepath: Any) -> None:
        super().remove_checkpoint(filepath)
        if self.is_global_zero:
            remove_unused_shards(Path(filepath))

    load_model_state_dict = Strategy.load_model_state_dict
    load_checkpoint = Strategy.load_checkpoint


def compute_type(trainer: Trainer) -> torch.dtype:
    return torch.bfloat16 if trainer.precision == "bf16-mixed" else torch.float32


def check_trainer(trainer: Trainer, optim: OptimSettings, sampler: Sampler, lag: int = 0) -> None:
    """Refuse what would train wrongly, or for ever."""
    require(
        trainer.precision in ("32-true", "bf16-mixed"),
        f"--trainer.precision={trainer.precision} loses small updates or gradients: use bf16-mixed or 32",
    )
    require(
        isinstance(trainer.strategy, ShardedStrategy | DDPStrategy | SingleDeviceStrategy)
        and "MultiProcessing" not in type(trainer.strategy.launcher).__name__,  # spawn and fork lose the weights
        "this --trainer.strategy is not supported: use auto, ddp or fsdp (in Python, lit_reason.ShardedStrategy())",
    )
    require(trainer.strategy.root_device.type in ("cpu", "cuda"), "--trainer.accelerator must be cpu or cuda")
    if lag:
        sampler.check_lag(trainer.strategy.root_device)
    if isinstance(trainer.strategy, ShardedStrategy):
        require(not optim.eight_bit, "8-bit AdamW cannot step sharded weights: set --optim.eight_bit=false, or use ddp")
        require(
            getattr(sampler, "merge", None) is not False,
            "sharded ranks cannot sample different lengths from the policy itself: set --sampler.merge=true",
        )
    ends = trainer.max_steps >= 0 or trainer.max_epochs == -1 or isinstance(trainer.limit_train_batches, int)
    require(ends or trainer.state.fn != "fit", "training has no epochs, and would never end: set max_steps")
    for limit in (trainer.limit_val_batches, trainer.limit_test_batches):
        all_or_none = not limit or (limit == 1 and isinstance(limit, float))  # the int 1 is one batch
        require(all_or_none, "an evaluation cannot stop after some batches: use --data.val='SOURCE[:K]' for less")
