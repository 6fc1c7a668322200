"""From advantages to new weights: the updates of one step."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_reason.errors import UserError
from lit_reason.model.policy import Policy
from lit_reason.ranks import Ranks
from lit_reason.records import MicroBatch, Rollout
from lit_reason.rl.losses import MAX_IMPORTANCE_WEIGHT, Loss, LossInputs, importance_weight
from lit_reason.rl.micro_batches import TrainingSample, deal, pack
from lit_reason.settings import OptimSettings
from lit_reason.step.optimizer import Updater
from lit_reason.step.stages import Stages
from lit_reason.step.step_kl import StepKL

Groups = Sequence[Sequence[TrainingSample]]


@dataclass(frozen=True)
class _Pass:
    """A micro-batch with the [C] log-probs that are fixed before any update. None means the same as the new ones."""

    loss: Loss  # its update's
    samples: list[TrainingSample]
    batch: MicroBatch
    old: Tensor | None
    reference: Tensor | None


@dataclass
class Learner:
    updater: Updater
    policy: Policy
    loss: Loss
    optim: OptimSettings
    temperature: float
    ranks: Ranks
    stages: Stages
    max_gap: float = math.inf  # the sampler's
    step: int = 1
    weights_of: Callable[[Policy, int], AbstractContextManager[None]] | None = None  # an earlier version's, under lag
    expected_kl: float | None = None

    def learn(self, groups: Groups, budget: int) -> tuple[dict[tuple[int, int], np.ndarray], dict[str, float]]:
        """Take a step's updates. Gives the entropies of this rank's rollouts, and metrics over all ranks."""
        self._entropies: dict[tuple[int, int], np.ndarray] = {}
        self._sums: Counter[str] = Counter()  # over this rank's tokens
        step_kl = StepKL(self.policy, self.temperature, self.ranks) if self.optim.adapts else None
        with self.stages("score"):  # under FSDP no such pass may come between a backward pass and its update
            lagged = self._check_lagged(groups) if self.weights_of else {}
            updates = self._score(self._plan(groups, budget))
        norms = []
        for passes in updates:
            with self.stages("learn"):
                outputs = self.policy.scorer.in_turn([scored.batch for scored in passes], self.temperature)
                for number, (scored, (new, entropies)) in enumerate(zip(passes, outputs, strict=True)):
                    if step_kl and passes is updates[0]:
                        step_kl.keep(number, scored.samples, new)
                    with self.updater.accumulating(scored is not passes[-1]):
                        self._backward(scored, new, entropies)
            if passes is updates[0] and self.max_gap < math.inf:  # no weight has moved yet
                self._refuse_stale(self.ranks.total(self._sums))
            with self.stages("update"):
                norms.append(self.updater.update())
        sums = self.ranks.total(self._sums)
        self._refuse_stale(sums)
        metrics = self._metrics(sums, norms) | lagged
        if step_kl and np.isfinite(norms).any():
            with self.stages("score"):
                moved = step_kl.measure(self.expected_kl)
            metrics |= {"train/step_kl": moved} if math.isfinite(moved) else {}
        return self._entropies, metrics

    def _plan(self, groups: Groups, budget: int) -> list[tuple[Loss, list[TrainingSample]]]:
        """The loss and the samples of each update. Every rank makes the same plan.

        Updates are of even size, because Adam would take a full step on a remainder of one prompt.
        """
        if not groups:
            return []
        count = math.ceil(len(groups) / (self.optim.prompts_per_update or len(groups)))
        updates = []
        for part in np.array_split(np.arange(len(groups)), count):
            samples = [sample for index in part for sample in groups[index]]
            advantages = np.array([sample.mean_advantage for sample in samples])
            loss = self.loss.for_update(list(map(_learned_part, samples)), advantages)
            weights = loss.token_weights(np.array([sample.length for sample in samples]), budget)
            weighted = [replace(sample, weight=weight) for sample, weight in zip(samples, weights, strict=True)]
            updates.append((loss, [sample for sample in weighted if sample.length]))
        return updates

    @torch.no_grad()
    def _score(self, plan: list[tuple[Loss, list[TrainingSample]]]) -> list[list[_Pass]]:
        """All that needs the step's starting weights. Rollouts that can give no gradient are only measured here."""
        updates: list[list[_Pass]] = []
        idle = not any(sample.teaches for _, samples in plan for sample in samples)
        pulled = bool(self.loss.kl) and not idle  # the KL term has a gradient where the advantage has none
        measured = []
        for loss, samples in plan:
            measured += [sample for sample in samples if not (sample.teaches or pulled)]
            parts, batches = self._micro_batches([sample for sample in samples if sample.teaches or pulled])
            if parts:
                none = [None] * len(parts)
                # In the first update, the old log-probs are the new ones.
                has_old = updates and loss.needs_old(any(sample.on_policy for sample in samples))
                old = [new for new, _ in self.policy.scorer.in_turn(batches, self.temperature)] if has_old else none
                reference = self.policy.reference_logprobs(batches, self.temperature) if self.loss.kl else none
                updates.append(list(map(_Pass, [loss] * len(parts), parts, batches, old, reference)))
        parts, batches = self._micro_batches(measured)
        outputs = self.policy.scorer.in_turn(batches, self.temperature)
        for part, (logprobs, entropies) in zip(parts, outputs, strict=True):
            self._tally(part, entropies, **self._gaps(part, logprobs))
        return updates

    @torch.no_grad()
    def _check_lagged(self, groups: Groups) -> dict[str, float]:
        """The sampler's gap on a rollout of each group, under the weights that sampled it, so that it has no drift."""
        assert self.weights_of
        # The member varies, or one replica might have sampled them all.
        samples = [group[(index + self.step) % len(group)] for index, group in enumerate(groups)]
        versions, sums = [sample.rollout.version or 0 for sample in samples], Counter[str]()
        for version in sorted({int(each) for each in versions if each == int(each)}):  # the others span an update
            own = [sample for sample in samples if sample.rollout.version == version and sample.length]
            parts, batches = self._micro_batches(own)
            with self.weights_of(self.policy, version) if version < self.step - 1 else nullcontext():
                outputs = list(self.policy.scorer.in_turn(batches, self.temperature))
            for part, (logprobs, _) in zip(parts, outputs, strict=True):
                if part[0].key:
                    total: Any = (logprobs - self._sampler_logprobs(part)).abs().sum().item()
                    sums.update(sampler_gap=total, tokens=len(logprobs))
        self._refuse_stale(sums := self.ranks.total(sums))
        if not versions:
            return {}
        gap = {"train/sampler_gap": sums["sampler_gap"] / sums["tokens"]} if sums["tokens"] else {}
        mean = float(np.mean(versions))
        return gap | {"train/weights_version": mean, "train/lag": self.step - 1 - mean}

    def _gaps(self, samples: list[TrainingSample], old: Tensor) -> dict[str, Tensor]:
        """Under lag the two differ by a step of learning, which is no fault of the sampler."""
        if not samples[0].on_policy:
            return {}
        sampler = self._sampler_logprobs(samples)
        if not self.weights_of:
            return {"sampler_gap": (old - sampler).abs()}
        weight = importance_weight(old, sampler)
        capped = weight >= MAX_IMPORTANCE_WEIGHT
        return {"lag_drift": (old - sampler).abs(), "importance_weight": weight, "importance_capped": capped}

    def _micro_batches(self, samples: list[TrainingSample]) -> tuple[list[list[TrainingSample]], list[MicroBatch]]:
        max_tokens = self.optim.micro_batch_tokens if self.policy.scorer.packs else 0
        parts = deal(samples, max_tokens, self.ranks.rank, self.ranks.size)
        return parts, [pack(part, self.policy.device) for part in parts]

    def _sampler_logprobs(self, samples: list[TrainingSample]) -> Tensor:
        logprobs = np.concatenate([sample.learned(sample.rollout.logprobs) for sample in samples])
        return torch.from_numpy(logprobs).to(self.policy.device)

    def _backward(self, scored: _Pass, new: Tensor, entropies: Tensor) -> None:
        old = new.detach() if scored.old is None else scored.old
        reference = new.detach() if scored.reference is None else scored.reference
        samples = scored.samples
        sampler = self._sampler_logprobs(samples) if samples[0].on_policy else old
        advantage = torch.from_numpy(np.concatenate([each.learned(each.advantage) for each in samples])).to(new)
        weight = torch.from_numpy(np.concatenate([each.learned(each.weight) for each in samples])).to(new)
        values = scored.loss.per_token(LossInputs(new, old, reference, sampler, advantage, scored.batch.lengths))
        values = values | {"loss": weight * values["loss"]} | self._gaps(samples, old)
        self.updater.backward(values["loss"].sum() * self.ranks.size)  # ranks' gradients are averaged
        self._tally(scored.samples, entropies, **values)

    def _tally(self, samples: list[TrainingSample], entropies: Tensor, **by_token: Tensor) -> None:
        if samples[0].key is None:
            return
        parts = entropies.cpu().split([sample.length for sample in samples])
        for sample, part in zip(samples, parts, strict=True):
            if sample.key:  # an episode may come in several parts
                self._entropies[sample.key] = np.concatenate([self._entropies.get(sample.key, part[:0]), part])
        sums: Any = {name: values.detach().sum().item() for name, values in by_token.items()}
        self._sums.update(sums, tokens=len(entropies))

    def _refuse_stale(self, sums: Counter[str]) -> None:
        """Not a CleanStop, which would save: the EMA has taken these rollouts in, and the last checkpoint has not."""
        gap = sums["sampler_gap"] / max(sums["tokens"], 1)
        if gap > self.max_gap:
            raise UserError(
                f"the sampler's weights are stale or another model's: in step {self.step} its "
                f"log-probs are {gap:.3g} a token from the trainer's, and --sampler.max_gap is {self.max_gap:g}. "
                "Nothing of this step was saved: restart the server (or raise the limit, if it is quantised), "
                "and go on with --ckpt_path=last"
            )

    def _metrics(self, sums: Counter[str], norms: list[float]) -> dict[str, float]:
        finite = [norm for norm in norms if np.isfinite(norm)]
        metrics: dict[str, float] = {"updates": len(finite), "non_finite_updates": len(norms) - len(finite)}
        if sums["tokens"]:
            # Without a reference, a KL of 0 would be made up.
            means = {"clip_fraction", *sums} - {"tokens", "loss"} - (set() if self.loss.kl else {"kl"})
            metrics |= {name: sums[name] / sums["tokens"] for name in sorted(means)}
        if finite:
            metrics |= {"loss": sums["loss"] / len(norms), "grad_norm": float(np.mean(finite))}
        return {f"train/{name}": value for name, value in metrics.items()}


def _learned_part(sample: TrainingSample) -> Rollout:
    rollout = sample.rollout
    return replace(
        rollout, tokens=sample.learned(rollout.tokens).copy(), logprobs=sample.learned(rollout.logprobs).copy()
    )
