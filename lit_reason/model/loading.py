"""Loading a model's weights: 4-bit storage, precision, activation checkpointing and sharding."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint
from transformers import BitsAndBytesConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from lit_reason.errors import UserError, require
from lit_reason.model.lora import round_merged
from lit_reason.model.source import ModelSource, model_class
from lit_reason.settings import PolicySettings

_WIDENED_ON_LOADING = ("fp8", "mxfp4")


def check_quantisation(
    source: ModelSource, settings: PolicySettings, dtype: torch.dtype, learns: bool, sharded: bool
) -> None:
    """Refuse what cannot be done with a model that was published with quantised weights."""
    stored = source.quantisation
    cure = "or name the unquantised model in --policy.name"
    if stored.get("load_in_4bit"):
        require(settings.lora_rank or not learns, f"{source.base} has 4-bit weights: add --config lora, {cure}")
        storage = getattr(torch, stored.get("bnb_4bit_quant_storage") or "uint8")
        require(
            storage == dtype or not sharded, f"{source.base} has 4-bit weights that fsdp cannot shard: use ddp, {cure}"
        )
    elif stored:
        quantised = f"{source.base} is quantised with {stored.get('quant_method')}"
        require(
            stored.get("quant_method") in _WIDENED_ON_LOADING,
            f"{quantised}: use --config server to evaluate it, {cure}",
        )
        require(not settings.nf4, f"{quantised} already: use --config lora in place of qlora, {cure}")


def load_model(
    source: ModelSource, settings: PolicySettings, dtype: torch.dtype, device: torch.device
) -> PreTrainedModel:
    """The base's weights. They stay in the type that they were stored in, and so mapped from disk, until `place`."""
    config = copy.deepcopy(source.config)
    options: dict[str, Any] = {"dtype": "auto"}
    if source.quantisation.get("load_in_4bit"):
        config.quantization_config["bnb_4bit_compute_dtype"] = dtype
        options = {"dtype": dtype, "device_map": {"": device}}
    elif source.quantisation:
        config.quantization_config["dequantize"] = True
    elif settings.nf4:
        # FSDP can shard only floating-point storage.
        nf4 = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype, bnb_4bit_quant_storage=dtype
        )
        options = {"quantization_config": nf4, "dtype": dtype, "device_map": {"": device}}
    options["use_kernels"] = False  # on a GPU, transformers would fetch layers from the Hub and run them
    try:
        model, report = model_class(config).from_pretrained(
            source.base, config=config, output_loading_info=True, **options
        )
    except OSError as error:
        cure = "check --policy.name, or download the model again"
        raise UserError(f"cannot load the weights of {source.base} ({error}): {cure}") from error
    missing = sorted(report["missing_keys"])
    require(not missing, f"{source.base} lacks weights such as {missing[:1]}: save the whole causal language model")
    model.generation_config = GenerationConfig()  # its top-k and penalties must not reach our samples
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):  # in eval mode bitsandbytes would repack it for inference only
            layer.support_avx512bf16_for_cpu = False
    return model


def skeleton(config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """An unquantised model whose weights take no memory."""
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        model = model_class(config).from_config(config, dtype=dtype)
    model.generation_config = GenerationConfig()
    return model


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def has_experts(model: nn.Module) -> bool:
    return any(name.endswith(".experts") for name, _ in model.named_modules())


def is_traceable(model: nn.Module) -> bool:
    """torch.compile cannot follow the routing of experts on every card, nor bitsandbytes' weights."""
    return not has_experts(model) and not any(hasattr(layer, "quant_state") for layer in model.modules())


def checkpoint_activations(model: PreTrainedModel) -> None:
    """Unlike transformers' own switch, this works in eval mode, which we need to keep dropout off."""
    for layer in decoder_layers(model):
        layer.forward = functools.partial(_checkpointed, layer.forward)


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():  # setting a checkpoint up would take a tenth of a small model's decode step
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)


def place(
    root: nn.Module, dtype: torch.dtype, mesh: DeviceMesh | None, merge: bool, widen: bool, keep_matrices: bool
) -> None:
    """Give trained weights float32 and frozen ones `dtype`. With a mesh, shard each layer before widening the next.

    `merge` adds a starting adapter into the weights on the way. Buffers keep their type, so rotary frequencies stay
    float32. Without `widen` every weight gets `dtype`, for a model that will only be sampled from. With
    `keep_matrices`, for fused layers, frozen matrices keep the type that they were stored in.
    """
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for index, unit in enumerate([*decoder_layers(root), root]):
        for name, layer in list(unit.named_modules()):
            if merge and isinstance(layer, LoraLayer):
                layer.float().merge()
                unit.set_submodule(name, base := layer.get_base_layer())
                if not widen:
                    base.weight.data = round_merged(base.weight.data, dtype, f"{index}.{name}")
        for parameter in unit.parameters():
            kept = keep_matrices and parameter.dim() == 2 and not parameter.requires_grad
            if type(parameter) is nn.Parameter and not kept:  # neither 4-bit nor already sharded
                parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad and widen else dtype)
        if mesh is not None:
            fully_shard(unit, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
