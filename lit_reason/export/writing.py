"""The files of an export."""

import copy
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, GenerationConfig

from lit_reason.errors import UserError
from lit_reason.export.settings_file import SETTINGS_FILE, settings_text
from lit_reason.export.trained import Trained
from lit_reason.model.policy import Policy


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A draft that becomes `path` when the block ends well. A rename never replaces a folder that holds anything."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", suffix=".partial", dir=path.parent) as private:
            draft = Path(private, "model")
            draft.mkdir()
            yield draft
            for file in filter(Path.is_file, draft.rglob("*")):
                file.chmod(draft.stat().st_mode & 0o666)  # safetensors lets only the owner read
                with file.open("rb") as written:
                    os.fsync(written.fileno())
            draft.rename(path)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"cannot write {path} ({cause}): make room, or choose another --output") from error


def write_merged(policy: Policy, folder: Path, dtype: torch.dtype) -> None:
    config = copy.deepcopy(policy.source.config)
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config, dtype=dtype)
    weights = {name: weight.to(dtype).contiguous() for name, weight in policy.merged_weights()}
    stored = skeleton.state_dict()
    weights |= {name: buffer for name, buffer in policy.model.named_buffers() if name in stored}
    skeleton.generation_config = GenerationConfig()
    skeleton.save_pretrained(folder, state_dict=weights)


def write_adapter(policy: Policy, folder: Path, dtype: torch.dtype) -> None:
    config: Any = copy.deepcopy(policy.lora_config)
    base = Path(policy.source.base)
    config.base_model_name_or_path = str(base.resolve()) if base.is_dir() else policy.source.base
    config.inference_mode = True
    config.save_pretrained(folder)
    weights = {f"base_model.model.{name}": weight.to(dtype) for name, weight in policy.trained_state().items()}
    save_file(weights, folder / "adapter_model.safetensors", metadata={"format": "pt"})


def write_settings(trained: Trained, folder: Path, adapter: bool) -> None:
    """The tokenizer with its chat template, and the run's evaluation settings for `generate` and for `validate`."""
    trained.source.tokenizer.save_pretrained(folder)
    _generation_config(trained).save_pretrained(folder)
    settings = {name: trained.config[name] for name in ("prompt", "eval", "grader")}
    settings["budget"] = {"eval_tokens": trained.config["budget"]["eval_tokens"]}
    if adapter and trained.settings.nf4:  # it was trained on these weights, not on the unquantised ones
        settings["policy"] = {"nf4": True, "lora_rank": trained.settings.lora_rank}
    (folder / SETTINGS_FILE).write_text(settings_text(settings), encoding="utf-8")


def _generation_config(trained: Trained) -> GenerationConfig:
    protocol, tokenizer, stop_ids = trained.config["eval"], trained.source.tokenizer, sorted(trained.source.stop_ids)
    # top_k = 0 turns off the cut that transformers would apply by default.
    sampling = {"do_sample": True, "temperature": protocol["temperature"], "top_p": protocol["top_p"], "top_k": 0}
    return GenerationConfig(
        **(sampling if protocol["temperature"] else {"do_sample": False}),
        max_new_tokens=min(trained.config["budget"]["eval_tokens"], trained.source.context_window),
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=stop_ids,
        pad_token_id=stop_ids[0] if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
    )
