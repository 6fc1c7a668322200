"""A language model whose forward pass gives the log-probs of a micro-batch, not logits."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lit_reason.model.attention import Attend, Causal, packed_attention, register_attention
from lit_reason.model.fused import fuse
from lit_reason.model.logprobs import LogitShape, token_logprobs
from lit_reason.model.probe import MAX_GAP, InFloat32, plain_pass
from lit_reason.model.shared_prefix import SharedPrefix, by_prefix, share
from lit_reason.records import MicroBatch


class Scorer(nn.Module):
    """It is the root of FSDP's units, and is ready once `calibrate` has passed."""

    def __init__(
        self, model: PreTrainedModel, dtype: torch.dtype, whole_on_cpu: bool, packs: bool, rope_switch: int | None
    ) -> None:
        super().__init__()
        self.model = model
        self.dtype = dtype
        self._rope_switch = rope_switch
        self.packs = packs  # it runs on our attention; else a micro-batch must hold one rollout
        # Sharded ranks must take the same passes, on a GPU one more pass may cost more than a prompt, and bf16 would
        # round the gathered gradients.
        self._shares_prefix = whole_on_cpu and packs and dtype == torch.float32
        tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
        self._head_in_place = whole_on_cpu and tied
        self.compiled = False  # its layers go through torch.compile
        self.scale: float = 1.0
        self.cap: float | None = None
        self.eval()

    def train(self, mode: bool = True) -> Self:
        """Dropout stays off: it would move the ratio from 1 with no change of weights."""
        return super().train(False)

    @torch.no_grad()
    def calibrate(self, batch: MicroBatch, fused: bool) -> bool:
        """Run the model as it came, switch to our own forward pass, and say whether their log-probs agree."""
        if self.packs and getattr(self.model.config.get_text_config(), "attn_logit_softcapping", None):
            self.model.set_attn_implementation("eager")  # transformers' default leaves the cap out
        with compute_in(self.dtype, batch.tokens.device), InFloat32() if fused else nullcontext():
            plain = plain_pass(self.model, batch)
        self.scale, self.cap = plain.scale, plain.cap
        if self.packs:
            self.model.set_attn_implementation(register_attention())
        if fused:
            fuse(self.model)
        gap = (self._logprobs(batch, 1.0, None)[0] - plain.logprobs).abs().mean().item()
        return gap <= MAX_GAP[self.dtype]

    def forward(
        self, batch: MicroBatch, temperature: float, prefix: SharedPrefix | None = None
    ) -> tuple[Tensor, Tensor]:
        """[C] log-probs of the sampled tokens, and [C] entropies."""
        return self._logprobs(batch, temperature, prefix)

    def in_turn(self, batches: Sequence[MicroBatch], temperature: float) -> Iterator[tuple[Tensor, Tensor]]:
        """Each batch's forward pass. If one gets a backward pass, all must, each before the next is asked for."""
        for alike in by_prefix(batches) if self._shares_prefix else ([batch] for batch in batches):
            prefixes = [None] if len(alike) == 1 else share(self._prefix(alike[0]), len(alike))
            for batch, prefix in zip(alike, prefixes, strict=True):
                yield self(batch, temperature, prefix)

    def _logprobs(self, batch: MicroBatch, temperature: float, prefix: SharedPrefix | None) -> tuple[Tensor, Tensor]:
        rest = slice(0 if prefix is None else len(prefix.hidden), None)
        hidden = self._hidden(batch, rest, packed_attention(batch, prefix))
        hidden = hidden if prefix is None else torch.cat([prefix.hidden, hidden])
        head = self.model.get_output_embeddings()
        shape = LogitShape(self.dtype, temperature, self.scale, self.cap, self._head_in_place)
        return token_logprobs(hidden[batch.logit_indices], head.weight, head.bias, batch.targets, shape)

    def _prefix(self, batch: MicroBatch) -> SharedPrefix:
        seen: list[tuple[Tensor, Tensor]] | None = []

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, causal: Causal) -> Tensor:
            if seen is not None:
                seen.append((key, value))
            return causal(query, key, value, scale)

        hidden = self._hidden(batch, slice(batch.sequence_lengths[0]), attend)
        prefix = SharedPrefix(hidden, *zip(*seen or (), strict=True))
        seen = None  # a checkpointed layer keeps `attend`, and calls it again in the backward pass
        return prefix

    def _hidden(self, batch: MicroBatch, part: slice, attend: Attend) -> Tensor:
        tokens = batch.tokens[None, part]
        positions = batch.positions[None, part]
        switch = self._rope_switch
        # A sparse gradient is added into the one that a tied head has left, which saves a tensor of its size.
        self.model.get_input_embeddings().sparse = self._head_in_place
        with compute_in(self.dtype, tokens.device):
            if self.packs:
                how = {"attend": attend, "compiled": self.compiled, "use_cache": False}
                hidden = self.model.base_model(tokens, position_ids=positions, **how)[0]
            else:
                hidden = self._head_input(tokens[:, :switch])
            if switch:  # a short rollout takes the second pass too, since sharded ranks must take the same passes
                later = self._head_input(tokens if tokens.shape[1] > switch else tokens[:, :1])
                hidden = torch.cat([hidden, later[:, switch:]], 1)
        self.model.get_input_embeddings().sparse = False  # or DDP would take the whole gradient to be sparse
        return hidden.squeeze(0)

    def _head_input(self, tokens: Tensor) -> Tensor:
        """What the model's own forward pass gives its head. The head then gets one token of it, to save the logits."""
        seen = []

        def keep(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            seen.append(inputs[0])
            return inputs[0][:, :1]

        with self.model.get_output_embeddings().register_forward_pre_hook(keep):
            self.model(input_ids=tokens, use_cache=False)
        return seen.pop()


def compute_in(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    """Autocast, with no cache of cast weights: it would go stale at the first update."""
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16, cache_enabled=False)
