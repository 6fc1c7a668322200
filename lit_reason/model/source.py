"""All that is known of a model before its weights are loaded, so that bad settings are refused first."""

# ruff: noqa: PTH111, PTH113 (pathlib raises on a name that is too long, or an unknown ~user)

import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from peft import LoraConfig, PeftConfig
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.utils import find_adapter_config_file

from lit_reason.errors import UserError, require

_UNSUPPORTED_LORA_OPTIONS = ("use_dora", "lora_bias", "modules_to_save", "target_parameters", "trainable_token_indices")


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


def read_source(name: str) -> ModelSource:
    """Read the small files of a model or an adapter, from a folder or the Hub."""
    name = _model_name(name)
    try:
        adapter = name if find_adapter_config_file(name) else None
        base = _base_of(adapter) if adapter else name
        # Unless told, transformers stops to ask whether it may run a model's own code.
        config = AutoConfig.from_pretrained(base, trust_remote_code=False)
        with_tokenizer = name if Path(name, "tokenizer_config.json").is_file() else base
        tokenizer = AutoTokenizer.from_pretrained(with_tokenizer, trust_remote_code=False)
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"cannot read the model {name!r}: set --policy.name to a Hub id or a folder ({cause})"
        ) from error
    require(
        type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and not getattr(config, "is_encoder_decoder", False),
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
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"cannot read the tokenizer of {name!r}: {cure}") from error
    require(tokenizer.encode("1", add_special_tokens=False), f"{name} has no tokenizer: {cure}")
    return ModelSource(name, None, PreTrainedConfig(), tokenizer, _stop_ids(name, PreTrainedConfig(), tokenizer))


def unread_source(name: str) -> ModelSource:
    """A model that is known only by its name: it has no tokenizer, no stop token and no context window."""
    return ModelSource(_model_name(name), None, PreTrainedConfig(), None, frozenset())


def _model_name(name: str) -> str:
    name = os.path.expanduser(name)
    require(
        not name.endswith(".ckpt") and not os.path.isfile(Path(name, "run.json")),
        f"{name} is a run or its checkpoint, not a model: give its .ckpt file to --ckpt_path, or export it first",
    )
    return name


def _base_of(adapter: str) -> str:
    config = PeftConfig.from_pretrained(adapter)
    plain = isinstance(config, LoraConfig) and config.bias == "none"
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
