"""A language model as a value: its weights, its sampler, its prompt and its limits. It needs no training module.

A variant, such as a teacher, a brief prompt or a forced limit, is a copy with a field replaced.
"""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh

from lit_reason.errors import require
from lit_reason.grading.prompt_format import PromptEncoder, PromptFormat
from lit_reason.model.policy import Policy
from lit_reason.model.source import ModelSource
from lit_reason.ranks import Ranks
from lit_reason.rl.micro_batches import TrainingSample, deal, pack
from lit_reason.sampling.sampler import Sampler, Sampling
from lit_reason.settings import EvalProtocol, Limits, PolicySettings, RolloutSettings
from lit_reason.step import fingerprints
from lit_reason.step.collector import Collector
from lit_reason.step.forcing import NEEDS_TOKENS, Forcing
from lit_reason.step.prompting import connect, encoder_for
from lit_reason.step.stages import Stages
from lit_reason.storage.checkpoint_file import read_checkpoint
from lit_reason.tasks import Task


@dataclass(frozen=True)
class LLM:
    settings: PolicySettings
    source: ModelSource
    encoder: PromptEncoder
    sampler: Sampler
    limits: Limits
    made_by: dict[str, str]  # the fingerprints of the starting model
    weights: Policy | None = None  # None before `loaded`, and for a server that holds its own
    checkpoint: Path | None = None  # where the trained weights came from
    step: int = 0  # the steps that they have learned
    ranks: Ranks = field(default_factory=Ranks)
    stages: Stages = field(default_factory=Stages)

    @classmethod
    def open(cls, settings: PolicySettings, prompt: PromptFormat, sampler: Sampler, limits: Limits) -> Self:
        """It reads the model's small files, and no weights."""
        source, encoder = connect(str(settings.name), prompt, sampler)
        return cls(settings, source, encoder, sampler, limits, fingerprints.of_model(source, sampler))

    def __post_init__(self) -> None:
        cure = "set --sampler.route=completions, or leave --budget.force_answer out"
        require(self.sampler.needs_tokenizer or not self.limits.force_answer, f"{NEEDS_TOKENS}: {cure}")

    def loaded(
        self,
        device: torch.device,
        dtype: torch.dtype,
        mesh: DeviceMesh | None = None,
        *,
        learns: bool = False,
        reference: bool = False,
    ) -> Self:
        """With the starting model's weights, if the sampler needs any."""
        if not self.sampler.needs_weights:
            return self
        with self.stages("load"):
            weights = Policy(
                self.source, self.settings, dtype=dtype, device=device, mesh=mesh, reference=reference, learns=learns
            )
        # Only now are the Hub's weights sure to be on this machine.
        return replace(self, weights=weights, made_by=fingerprints.of_model(self.source, self.sampler))

    def trained(self, checkpoint: Path | None) -> Self:
        """With a checkpoint's weights. They are read into this one's, which is not to be used again."""
        if checkpoint is None:
            return self
        stored = read_checkpoint(checkpoint)
        self.policy.load_trained_state(stored["state_dict"])
        return replace(self, checkpoint=checkpoint, step=stored["global_step"])

    def prompted(self, **changes: Any) -> Self:
        """With some --prompt settings changed."""
        wording = copy.copy(self.encoder.wording)
        vars(wording).update(changes)
        return replace(self, encoder=encoder_for(wording, self.source, self.sampler))

    def limited(self, **changes: Any) -> Self:
        return replace(self, limits=replace(self.limits, **changes))

    @property
    def policy(self) -> Policy:
        assert self.weights is not None, "the weights are not loaded"
        return self.weights

    @property
    def forcing(self) -> Forcing | None:
        return Forcing(self.source.context_window, self.limits.answer_tokens) if self.limits.force_answer else None

    def limit_for(self, prompt_length: int) -> int:
        """The most tokens of a reply. It is 0 where the prompt fills the context window."""
        return max(0, min(self.limits.tokens, self.source.context_window - prompt_length))

    def sampling(self, settings: EvalProtocol | RolloutSettings) -> Sampling:
        return Sampling(settings.temperature, settings.top_p, self.source.stop_ids)

    def serving(self) -> ExitStack:
        """Give the sampler the present weights, until the stack is closed. All ranks call it together."""
        stack = ExitStack()
        with self.stages("sync"):
            stack.enter_context(self.sampler.serving(cast(Policy, self.weights)))
        return stack

    def collector(self, task: Task, tasks: Mapping[str, Task] | None = None, steps: int = 0) -> Collector:
        """What samples replies to prompts and grades them. `tasks` are by source, and `steps` is the run's length."""
        run = self.ranks, self.stages, tasks or {}, (self.step, steps)
        return Collector(self.encoder, self.sampler, task, *run, context_window=self.source.context_window)

    @torch.no_grad()
    def reference_logprobs(
        self, samples: Sequence[TrainingSample], temperature: float, batch_tokens: int
    ) -> list[np.ndarray]:
        """The starting model's log-probs of each sample's tokens. Ranks share the work, and each gets all."""
        policy = self.policy
        numbered = [replace(sample, key=(number, 0)) for number, sample in enumerate(samples)]
        parts = deal(numbered, batch_tokens if policy.scorer.packs else 0, self.ranks.rank, self.ranks.size)
        with self.stages("score"):
            outputs = policy.reference_logprobs([pack(part, policy.device) for part in parts], temperature)
        own = {
            (sample.key, sample.first_learned): values.cpu().numpy()
            for part, logprobs in zip(parts, outputs, strict=True)
            for sample, values in zip(part, logprobs.split([sample.length for sample in part]), strict=True)
        }
        shared = {place: values for share in self.ranks.gather(own) for place, values in share.items() if place[0]}
        found = defaultdict(list)  # an episode may have been scored in several parts
        for key, first in sorted(shared):
            found[key].append(shared[key, first])
        return [np.concatenate(found[sample.key]) for sample in numbered]
