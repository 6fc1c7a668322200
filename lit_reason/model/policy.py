"""The policy and its reference, which score the tokens of a micro-batch."""

import dataclasses
import gc
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
from peft import LoraConfig
from peft.functional import set_adapter
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import register_fsdp_forward_method
from transformers import PreTrainedModel

from lit_reason.errors import UserError, require
from lit_reason.kernels.compiler import compiles
from lit_reason.model import loading
from lit_reason.model.adapters import REFERENCE_ADAPTER, TRAINED_ADAPTER, load_adapter, new_adapter, text_prefix
from lit_reason.model.attention import why_not_served
from lit_reason.model.compiled import PROBE_COPIES, compile_layers
from lit_reason.model.fused import can_fuse
from lit_reason.model.lora import dequantised, fuse_adapters, round_merged
from lit_reason.model.probe import probe_batch
from lit_reason.model.scorer import Scorer, compute_in
from lit_reason.model.shards import for_saving, laid_out_like, own_part, whole
from lit_reason.model.source import ModelSource
from lit_reason.records import MicroBatch
from lit_reason.settings import PolicySettings

Value = TypeVar("Value")


class Policy(nn.Module):
    """The model being trained, with the starting model as its reference when one is asked for."""

    def __init__(
        self,
        source: ModelSource,
        settings: PolicySettings,
        *,
        dtype: torch.dtype,
        device: torch.device,
        mesh: DeviceMesh | None = None,
        reference: bool = False,
        learns: bool = True,
    ) -> None:
        super().__init__()
        self.source = source
        self.dtype = dtype
        self.device = device
        if source.adapter and source.quantisation.get("load_in_4bit") and not learns:  # it cannot be merged into 4 bits
            settings = dataclasses.replace(settings, lora_rank=1)
        loading.check_quantisation(source, settings, dtype, learns, sharded=mesh is not None)
        self.lora_config: LoraConfig | None = None
        self.obstacle = why_not_served(source.config)  # what keeps it off our attention and our engine, if anything
        scorer = self._load(settings, mesh, reference, learns)
        if scorer is None and not self.obstacle:
            self.obstacle = "the engine's log-probs differ from those of the model's own forward pass"
            gc.collect()
            scorer = self._load(settings, mesh, reference, learns)
        copied = reference and not settings.lora_rank
        frozen_copy = self._load(settings, mesh, reference, learns, frozen=True) if scorer and copied else None
        if scorer is None or (copied and frozen_copy is None):
            raise UserError(
                f"{source.base} is not supported, as its log-probs are not finite, or are not those of a causal model "
                "with a linear head: choose another --policy.name, or evaluate this one with --config server"
            )
        self.scorer = scorer
        self.frozen_copy = frozen_copy

    def _load(
        self, settings: PolicySettings, mesh: DeviceMesh | None, reference: bool, learns: bool, frozen: bool = False
    ) -> Scorer | None:
        """None if its log-probs are not those of the model's own forward pass."""
        source = self.source
        dtype = self.dtype
        adapted = settings.lora_rank > 0
        model = loading.load_model(source, settings, dtype, self.device)
        if adapted:
            config = load_adapter(model, source, reference) if source.adapter else new_adapter(model, settings)
            self.lora_config = config
        elif source.adapter:
            load_adapter(model, source, reference=False)  # `place` merges it
            del model.peft_config
            model.requires_grad_(True)
        freeze_untrained(model.requires_grad_(False) if frozen else model)
        whole_on_cpu = mesh is None and self.device.type == "cpu"
        packs = self.obstacle is None
        self.fused = adapted and packs and whole_on_cpu and dtype == torch.float32 and can_fuse(model)
        if adapted and not self.fused:
            fuse_adapters(model)
        scorer = Scorer(model, dtype, whole_on_cpu, packs, source.rope_switch)
        # Unsharded, the policy adds its residuals in float32, and only the same types give a KL of exactly 0.
        stored = torch.float32 if frozen and mesh is None else dtype
        loading.place(scorer, stored, mesh, merge=not adapted, widen=learns or adapted, keep_matrices=self.fused)
        register_fsdp_forward_method(scorer.to(self.device), "calibrate")
        try:
            agrees = scorer.calibrate(probe_batch(source, self.device), self.fused)
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise UserError(f"{source.base} cannot score plain text ({cause}): choose another --policy.name") from error
        traceable = packs and not self.fused and loading.is_traceable(model)
        if agrees and learns and traceable and compiles(settings.compile, self.device.type):
            scorer.compiled = compile_layers(scorer, probe_batch(source, self.device, PROBE_COPIES))
        if settings.activation_checkpointing:
            loading.checkpoint_activations(model)
        return scorer if agrees else None

    @property
    def model(self) -> PreTrainedModel:
        return self.scorer.model

    def forward(self, batch: MicroBatch, temperature: float) -> tuple[Tensor, Tensor]:
        return self.scorer(batch, temperature)

    @torch.no_grad()
    def reference_logprobs(self, batches: Sequence[MicroBatch], temperature: float) -> list[Tensor]:
        if self.frozen_copy is not None:
            return [logprobs for logprobs, _ in self.frozen_copy.in_turn(batches, temperature)]
        self._activate([REFERENCE_ADAPTER] if self.source.adapter else [])
        try:
            return [logprobs for logprobs, _ in self.scorer.in_turn(batches, temperature)]
        finally:
            self._activate([TRAINED_ADAPTER])

    def _activate(self, adapters: list[str]) -> None:
        trained = self.trained_parameters().values()
        set_adapter(self.model, adapters, inference_mode=True)
        for parameter in trained:  # PEFT has frozen them, and FSDP would remember that
            parameter.requires_grad_(True)

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        """By their names in a Hugging Face model or a PEFT adapter."""
        named = self.model.named_parameters()
        return {name.replace(f".{TRAINED_ADAPTER}.", "."): p for name, p in named if p.requires_grad}

    def copy_of_trained(self) -> list[Tensor]:
        """This rank's part of each trained weight, on the host."""
        return [own_part(weight.detach()).to("cpu", copy=True) for weight in self.trained_parameters().values()]

    @contextmanager
    def trained_set_to(self, other: list[Tensor]) -> Iterator[None]:
        """Swap the policy's trained weights with a `copy_of_trained` for the length of the block."""
        self._exchange(other)
        try:
            yield
        finally:
            self._exchange(other)

    @torch.no_grad()
    def _exchange(self, other: list[Tensor]) -> None:
        for parameter, theirs in zip(self.trained_parameters().values(), other, strict=True):
            ours = own_part(parameter.detach())
            held = ours.clone()
            ours.copy_(theirs)
            theirs.copy_(held)

    def trained_state(self) -> dict[str, Tensor]:
        return {name: for_saving(parameter.detach()) for name, parameter in self.trained_parameters().items()}

    def adapter_weights(self) -> Iterator[tuple[str, Tensor]]:
        """The trained ones, and any that a starting adapter has on a vision tower."""
        for name, parameter in self.model.named_parameters():
            if f".{TRAINED_ADAPTER}." in name:
                yield name.replace(f".{TRAINED_ADAPTER}.", "."), whole(parameter.detach())

    def with_current_names(self, saved: Mapping[str, Value]) -> dict[str, Value]:
        """A multimodal model's format 1 checkpoint lists its vision tower, or takes its text part for the whole."""
        prefix = text_prefix(self.model)
        if not any(name.startswith(prefix) for name in saved):
            saved = {re.sub(r"^model\.", prefix, name): value for name, value in saved.items()}
        return {name: value for name, value in saved.items() if name.startswith((prefix, "lm_head."))}

    @torch.no_grad()
    def load_trained_state(self, state: Mapping[str, Tensor]) -> None:
        parameters = self.trained_parameters()
        state = self.with_current_names(state)
        require(
            {name: p.shape for name, p in parameters.items()} == {name: saved.shape for name, saved in state.items()},
            "the checkpoint holds other weights than this policy trains: use the --policy flags of its own run",
        )
        for name, parameter in parameters.items():
            parameter.copy_(laid_out_like(state[name], parameter))

    @torch.no_grad()
    def merged_weights(self, dtype: torch.dtype = torch.float32) -> Iterator[tuple[str, Tensor]]:
        """Each weight of the plain model in turn: whole, unquantised, and with LoRA added into a new tensor of `dtype`.

        Tied weights come once. A weight that needs no change is the policy's own tensor, not a copy.
        """
        for name, parameter in self.model.named_parameters():
            if ".lora_" in name:
                continue
            weight = whole(parameter.detach())
            owner = self.model.get_submodule(name.rpartition(".")[0])
            if getattr(owner, "quant_state", None) is not None and name.endswith(".weight"):
                weight = dequantised(weight, owner)
            if name.endswith(".base_layer.weight"):
                layer = self.model.get_submodule(name.removesuffix(".base_layer.weight"))
                weight = round_merged(_add_lora(weight, layer), dtype, name)
            yield name.replace(".base_layer.", "."), weight


def freeze_untrained(model: PreTrainedModel) -> None:
    """The reference's adapter, and a vision tower: it would get no gradient, which DDP refuses."""
    text = (text_prefix(model), "lm_head.")
    for name, parameter in model.named_parameters():
        if not name.startswith(text) or f".{REFERENCE_ADAPTER}." in name:
            parameter.requires_grad_(False)


def _add_lora(weight: Tensor, layer: LoraLayer) -> Tensor:
    down, up = (whole(part[TRAINED_ADAPTER].weight.detach()) for part in (layer.lora_A, layer.lora_B))
    left, right = (down.T, up.T) if getattr(layer, "fan_in_fan_out", False) else (up, down)
    with compute_in(torch.float32, weight.device):
        return torch.addmm(weight.float(), left, right, alpha=layer.scaling[TRAINED_ADAPTER])
