"""Putting LoRA adapters into a model: a new one, or one from a folder, which must fit key for key."""

import dataclasses
import re

from peft import LoraConfig, PeftModel, get_peft_model, load_peft_weights, set_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lit_reason.errors import UserError, require
from lit_reason.model.source import ModelSource
from lit_reason.settings import PolicySettings

TRAINED_ADAPTER = "default"
REFERENCE_ADAPTER = "reference"
_MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")  # PEFT refuses their `out_proj`
_MERGE_IT = "merge it with PEFT and name the merged folder"


def text_prefix(model: PreTrainedModel) -> str:
    """How the names in a multimodal model's language model start. It is empty for a model that has only text."""
    if model.config.get_text_config() is model.config:
        return ""
    return next(name and f"{name}." for name, module in model.named_modules() if module is model.get_decoder())


def new_adapter(model: PreTrainedModel, settings: PolicySettings) -> LoraConfig:
    """By default on the language model's linear layers. PEFT's `all-linear` would add experts and vision towers."""
    prefix = text_prefix(model)
    ends = (".out_proj",) if model.config.model_type in _MAMBA_TYPES else ()
    linear = [name for name, layer in model.named_modules() if is_inner_linear(layer, model)]
    targets = settings.lora_targets or [name for name in linear if name.startswith(prefix) and not name.endswith(ends)]
    config = LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha or 2 * settings.lora_rank,
        target_modules=targets,
        exclude_modules=f"(?!{re.escape(prefix)}).*" if prefix else None,
        task_type="CAUSAL_LM",
    )
    _inject(model, config, "--policy.lora_targets must name linear layers of the model")
    if any(hasattr(module, "experts") for module in model.modules()):
        config.target_modules = set(targets)  # PEFT has shortened them to names that the experts have too
    return config


def load_adapter(model: PreTrainedModel, source: ModelSource, reference: bool) -> LoraConfig:
    """The source's adapter, and a frozen copy of it if a reference is needed."""
    config = LoraConfig.from_pretrained(source.adapter)
    config.inference_mode = False
    config.init_lora_weights = config.init_lora_weights or True
    changes_base = str(config.init_lora_weights).lower() in ("pissa", "olora")
    in_4_bits = getattr(model, "is_loaded_in_4bit", False)
    require(
        not (changes_base and in_4_bits),
        f"{source.adapter} changes its base weights (PiSSA or OLoRA), but they are in 4 bits here: {_MERGE_IT}",
    )
    misfit = f"{source.adapter} does not fit {source.base}"
    try:
        weights = load_peft_weights(source.adapter, device="cpu")
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read the weights of {source.adapter}: save the adapter again") from error
    other = [key for key in weights if not re.search(r"\.lora_[AB]\.weight$", key)]
    require(not other, f"{source.adapter} holds more than plain LoRA on inner layers, such as {other[:1]}: {_MERGE_IT}")
    prefix = text_prefix(model) or "model."  # the adapter may have been trained on the language model alone
    weights = {key.replace(".model.model.layers.", f".model.{prefix}layers."): value for key, value in weights.items()}
    adapted = _inject(model, config, misfit)
    if reference:
        # With the config's own start, PiSSA and OLoRA would change the base a second time.
        adapted.add_adapter(REFERENCE_ADAPTER, dataclasses.replace(config, init_lora_weights=True))
    for name in adapted.peft_config:
        try:
            loaded = set_peft_model_state_dict(adapted, dict(weights), name)
        except RuntimeError as error:
            raise UserError(f"{misfit}, as their sizes differ: name its own base in adapter_config.json") from error
        own = (key for key in loaded.missing_keys if f".{name}." in key and text_prefix(model) in key)
        unmatched = [*loaded.unexpected_keys, *own]
        require(not unmatched, f"{misfit}, as only one has {unmatched[:1]}: name its own base in adapter_config.json")
    return config


def outline_adapter(model: PreTrainedModel, source: ModelSource) -> None:
    """Layers of the shapes that the source's adapter has, with none of its weights."""
    config = LoraConfig.from_pretrained(source.adapter)
    config.inference_mode = False
    config.init_lora_weights = True
    _inject(model, config, f"{source.adapter} does not fit {source.base}")


def _inject(model: PreTrainedModel, config: LoraConfig, fault: str) -> PeftModel:
    head = model.get_output_embeddings()
    try:
        adapted = get_peft_model(model, config)
    except ValueError as error:
        raise UserError(f"{fault}: {str(error).splitlines()[0][:200]}") from error
    for name, layer in model.named_modules():
        if isinstance(layer, LoraLayer):
            base = layer.get_base_layer()
            require(
                isinstance(base, nn.Linear | Conv1D) and base is not head and not layer.lora_variant,
                f"only plain LoRA on inner linear layers is supported, not on the embeddings, the head or the experts "
                f"({name}): choose other --policy.lora_targets, or merge a starting adapter with PEFT first",
            )
    return adapted


def is_inner_linear(layer: nn.Module, model: PreTrainedModel) -> bool:
    return isinstance(layer, nn.Linear | Conv1D) and layer is not model.get_output_embeddings()
