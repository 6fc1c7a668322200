"""All that is known of a model before its weights are loaded, so that bad settings are refused first."""

# ruff: noqa: PTH111, PTH112, PTH113 (pathlib raises on a name that is too long, or an unknown ~user)

import hashlib
import json
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from peft import LoraConfig, PeftConfig
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
from transformers.utils import find_adapter_config_file

from lit_reason.errors import UserError, require

_UNSUPPORTED_LORA_OPTIONS = (
    "use_dora",
    "lora_bias",
    "modules_to_save",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
)
_UNREPEATABLE_STARTS = ("pissa_niter", "corda", "loftq")  # they change the base, by chance or by data that we lack
_SAMPLES = 4  # of each tensor, for a fingerprint
_SAMPLE_BYTES = 4096


@dataclass(frozen=True)
class ModelSource:
    base: str  # where the full weights are
    adapter: str | None  # a LoRA adapter on top of them
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    stop_ids: frozenset[int]

    @property
    def context_window(self) -> int:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize

    @property
    def quantisation(self) -> dict[str, Any]:
        """How the stored weights are quantised. It is empty if they are not."""
        return getattr(self.config, "quantization_config", None) or {}

    @property
    def rope_switch(self) -> int | None:
        """The length past which LongRoPE gives every token, the earlier ones too, other rotary frequencies."""
        rope = getattr(self.config.get_text_config(), "rope_parameters", None) or {}
        return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def model_class(config: PreTrainedConfig) -> Any:
    """What loads the whole of a checkpoint. `AutoModelForCausalLM` would drop some models' vision towers."""
    return AutoModelForImageTextToText if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING else AutoModelForCausalLM


def read_source(name: str) -> ModelSource:
    """Read the small files of a model or an adapter, from a folder or the Hub."""
    name = _model_name(name)
    try:
        adapter = name if find_adapter_config_file(name) else None
        base = _base_of(adapter) if adapter else name
        # Unless told, transformers stops to ask whether it may run a model's own code.
        config = AutoConfig.from_pretrained(base, trust_remote_code=False)
        with_tokenizer = name if Path(name, "tokenizer_config.json").is_file() else base
        tokenizer = _tokenizer(with_tokenizer)
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"cannot read the model {name!r}: set --policy.name to a Hub id or a folder ({cause})"
        ) from error
    writes_text = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    require(
        writes_text and not getattr(config, "is_encoder_decoder", False),
        f"{name} is a {config.model_type} model: set --policy.name to a causal language model",
    )
    require(tokenizer.encode("1", add_special_tokens=False), f"{name} has no tokenizer: save one in its folder")
    return ModelSource(base, adapter, config, tokenizer, _stop_ids(base, config, tokenizer))


def read_served_source(name: str) -> ModelSource:
    """For a model that a server runs, a tokenizer is enough: transformers need not know its architecture."""
    name = _model_name(name)
    with suppress(UserError):
        return read_source(name)
    cure = "set --policy.name to the served model's Hub id or folder, or set --sampler.route=chat"
    try:
        tokenizer = _tokenizer(name)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"cannot read the tokenizer of {name!r}: {cure}") from error
    require(tokenizer.encode("1", add_special_tokens=False), f"{name} has no tokenizer: {cure}")
    return ModelSource(name, None, PreTrainedConfig(), tokenizer, _stop_ids(name, PreTrainedConfig(), tokenizer))


def unread_source(name: str) -> ModelSource:
    """A model that is known only by its name: it has no tokenizer, no stop token and no context window."""
    return ModelSource(_model_name(name), None, PreTrainedConfig(), None, frozenset())


def tokenizer_fingerprint(source: ModelSource) -> str:
    """Of the vocabulary and the chat template. It is empty where there is no tokenizer."""
    if source.tokenizer is None:
        return ""
    content = json.dumps([source.tokenizer.get_vocab(), source.tokenizer.chat_template], sort_keys=True)
    return hashlib.sha256(content.encode()).hexdigest()[:16]


def weights_fingerprint(source: ModelSource) -> str:
    """Of the base's and the adapter's weights, wherever they lie. It is empty until they are on this machine."""
    parts = [_weight_files(source.base, "config.json", "model*.safetensors", "pytorch_model*.bin")]
    if source.adapter:
        parts.append(
            _weight_files(source.adapter, "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
        )
    digests = [sorted(digest for file in files for digest in _digests(file)) for files in parts]
    return hashlib.sha256(repr(digests).encode()).hexdigest()[:16] if all(parts) else ""


def _weight_files(name: str, config: str, *patterns: str) -> list[Path]:
    """The files of the first pattern that has any, in a folder or in the Hub's cache."""
    with suppress(ValueError):  # a served model's name may be no Hub id
        found = str(Path(name, config)) if os.path.isdir(name) else try_to_load_from_cache(name, config)
        if isinstance(found, str) and (os.path.isdir(name) or _is_downloaded(Path(found).parent)):
            return next(filter(None, (list(Path(found).parent.glob(pattern)) for pattern in patterns)), [])
    return []


def _is_downloaded(snapshot: Path) -> bool:
    """A job may be stopped between two shards, and half of them would look like other weights."""
    indices = [json.loads(index.read_bytes()) for index in snapshot.glob("model.safetensors.index.json")]
    return all((snapshot / shard).exists() for index in indices for shard in set(index["weight_map"].values()))


def _digests(file: Path) -> Iterator[str]:
    """Of each tensor's name, type and shape, and of evenly spaced samples, which cover a small tensor whole."""
    size = file.stat().st_size
    spans = {}
    count = _SAMPLES
    with file.open("rb") as opened:
        start = 8 + int.from_bytes(opened.read(8), "little")
        with suppress(ValueError):
            header = json.loads(opened.read(start - 8) if start <= size else b"")
            header.pop("__metadata__", None)
            spans = {repr((name, t["dtype"], t["shape"])): t["data_offsets"] for name, t in header.items()}
        if not spans:  # it is a pickle, so the whole file is sampled
            start = 0
            spans = {"": (0, size)}
            count = 1024
        for label, (first, end) in spans.items():
            digest = hashlib.sha256(label.encode())
            length = min(_SAMPLE_BYTES, end - first)
            for sample in range(count):
                opened.seek(start + first + (end - first - length) * sample // (count - 1))
                digest.update(opened.read(length))
            yield digest.hexdigest()


def _tokenizer(name: str) -> PreTrainedTokenizerBase:
    """Transformers rebuilds some tokenizers from their class's name. If that loses spaces, the file is used."""
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if tokenizer.decode(tokenizer.encode("a b", add_special_tokens=False)) == "ab":
        return PreTrainedTokenizerFast.from_pretrained(name)
    return tokenizer


def _model_name(name: str) -> str:
    name = os.path.expanduser(name)
    require(
        not name.endswith(".ckpt") and not os.path.isfile(Path(name, "run.json")),
        f"{name} is a run or its checkpoint, not a model: give its .ckpt file to --ckpt_path, or export it first",
    )
    return name


def _base_of(adapter: str) -> str:
    config = PeftConfig.from_pretrained(adapter)
    plain = (
        isinstance(config, LoraConfig)
        and config.bias == "none"
        and not str(config.init_lora_weights).startswith(_UNREPEATABLE_STARTS)
    )
    require(
        plain and not any(getattr(config, option, None) for option in _UNSUPPORTED_LORA_OPTIONS),
        f"{adapter} is not a plain LoRA adapter: merge it with PEFT and name the merged folder",
    )
    require(config.base_model_name_or_path, f"{adapter} names no base model: set one in its adapter_config.json")
    return config.base_model_name_or_path


def _stop_ids(base: str, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    """Chat models often have two, and name only one of them in the tokenizer."""
    named = getattr(config.get_text_config(), "eos_token_id", None)
    with suppress(OSError):
        for_generation = GenerationConfig.from_pretrained(base).eos_token_id
        named = named if for_generation is None else for_generation
    ids = frozenset([tokenizer.eos_token_id, *(named if isinstance(named, list) else [named])]) - {None}
    require(ids, f"{base} names no end token: set eos_token in its tokenizer_config.json")
    return ids
