"""A policy's weights as files that transformers, PEFT and vLLM load."""

import copy
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers.utils import cached_file

from lit_reason.errors import UserError
from lit_reason.model.loading import skeleton
from lit_reason.model.policy import Policy


def save_merged(policy: Policy, weights: dict[str, Tensor], folder: Path) -> None:
    """`weights` are `merged_weights()` in one type. Transformers undoes its own renaming and fusing as it saves."""
    model = skeleton(policy.source.config, next(iter(weights.values())).dtype)
    stored = model.state_dict()
    buffers = {name: buffer.cpu() for name, buffer in policy.model.named_buffers() if name in stored}
    model.save_pretrained(folder, state_dict=weights | buffers)
    _let_others_read(folder)


def save_adapter(policy: Policy, weights: dict[str, Tensor], folder: Path) -> None:
    """`weights` are `trained_state()` in one type."""
    config: Any = copy.deepcopy(policy.lora_config)
    base = Path(policy.source.base)
    config.base_model_name_or_path = str(base.resolve()) if base.is_dir() else policy.source.base
    config.inference_mode = True
    config.save_pretrained(folder)
    named = {f"base_model.model.{name}": weight for name, weight in weights.items()}
    save_file(named, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    _let_others_read(folder)


def copy_files(model: str, names: Iterable[str], folder: Path) -> None:
    """Copy those of these files that a model has, from its folder or the Hub."""
    for name in names:
        found = None
        with suppress(OSError):  # no model has them all
            found = cached_file(model, name)
        if found:
            shutil.copyfile(found, folder / name)


def on_host(weights: Iterable[tuple[str, Tensor]], dtype: torch.dtype, keep: bool = True) -> dict[str, Tensor]:
    """A rank that keeps nothing still goes through them, since sharded weights are gathered on the way."""
    return {name: weight.to(dtype).cpu().contiguous() for name, weight in weights if keep}


@contextmanager
def naming_write_errors(path: Path, cure: str) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"cannot write {path} ({cause}): make room, or {cure}") from error


def _let_others_read(folder: Path) -> None:
    """As far as they may read the folder. Safetensors lets only the owner."""
    for file in folder.glob("*.safetensors"):
        file.chmod(folder.stat().st_mode & 0o666)
