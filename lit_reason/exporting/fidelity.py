"""How close an export, loaded as its users will load it, is to the trained policy."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import PeftModel
from torch import Tensor
from transformers import AutoConfig

from lit_reason.errors import require
from lit_reason.exporting.trained import Trained
from lit_reason.model.loading import load_model
from lit_reason.model.policy import Policy
from lit_reason.model.source import model_class
from lit_reason.records import Rollout
from lit_reason.rl.micro_batches import TrainingSample, pack

MOST_OF_THE_CHANGE = 0.25
AS_STORED = "With the weights in bfloat16, as they are stored"
_FLOAT32_NOISE = 1e-4  # two orders of summation differ by less
_REPLIES = 4
_REPLY_TOKENS = 256
_QUESTION = "A shelf holds 3 rows of 14 jars, and 9 jars are sold. How many are left?"
_REPLY = (
    "### Problem 1\nThe shelf starts with 3 * 14 = 42 jars. After 9 are sold, 42 - 9 = 33 are left. Wait, let me "
    "check that: 33 + 9 = 42, as it should be.\nAnswer 1: \\boxed{33}"
)

Probe = tuple[list[int], list[int]]  # a prompt's tokens and a reply's


@dataclass(frozen=True)
class Fidelity:
    """Mean distances between log-probs of the same tokens, in nats. All are computed in float32."""

    tokens: int
    change: float  # from the starting model to the trained policy
    gap: float  # from the trained policy to the export
    other_gaps: dict[str, float]  # the same, for other ways in which people load it
    tolerance: float

    def fault(self, gap: float) -> str | None:
        """A small gap is not enough: when training moved the model little, the untrained one would pass."""
        if not gap <= self.tolerance:
            return f"is past the tolerance of {self.tolerance:g}"
        if gap > max(MOST_OF_THE_CHANGE * self.change, _FLOAT32_NOISE):
            return f"is more than {MOST_OF_THE_CHANGE:.0%} of the trained change, so rounding hides what was learned"
        return None

    def lines(self) -> list[str]:
        before = " before rounding" if AS_STORED in self.other_gaps else ""
        return [
            f"Log-prob gap to the trained policy{before}: {self.gap:.2g} nats a token, over {self.tokens} tokens.",
            f"Training changed these log-probs by {self.change:.2g}.",
            *map(self._line, self.other_gaps),
        ]

    def warnings(self) -> list[str]:
        return [self._line(way) for way, gap in self.other_gaps.items() if self.fault(gap)]

    def _line(self, way: str) -> str:
        gap = self.other_gaps[way]
        line = f"{way}, the gap is {gap:.2g}."
        if not (fault := self.fault(gap)):
            return line
        if way != AS_STORED:
            return f"{line} Avoid that: it {fault}."
        return (
            f"{line} That is large beside the trained change of {self.change:.2g}. The rounding keeps the change on "
            "average, but only an evaluation of the export itself holds for it."
        )


def probes(trained: Trained) -> list[Probe]:
    """A fixed reply, and a few of the model's own where this step was evaluated."""
    rows = [row for rows in trained.after.sets.values() for row in rows] if trained.after else []
    own = [(row.question, row.response) for row in rows if row.response and row.position == row.sample == 0]
    found = []
    for question, reply in [(_QUESTION, _REPLY), *own[:_REPLIES]]:
        prompt = trained.encoder.encode(trained.chat(question))
        room = max(min(_REPLY_TOKENS, trained.source.context_window - len(prompt)), 0)
        if len(prompt) <= (switch := trained.source.rope_switch or 0):  # one plain pass cannot score both sides of it
            room = min(room, switch + 1 - len(prompt))
        found.append((prompt, trained.source.tokenizer.encode(reply, add_special_tokens=False)[:room]))
    found = [probe for probe in found if probe[1]]
    require(found, "the prompt fills the context window, so the export cannot be checked: train with a shorter prompt")
    return found


@torch.no_grad()
def policy_logprobs(policy: Policy, texts: list[Probe]) -> Tensor:
    """Through the trainer's own forward pass."""
    samples = [
        TrainingSample(None, np.array(prompt), Rollout(np.array(reply), np.zeros(len(reply)), False), 0.0, 0.0)
        for prompt, reply in texts
    ]
    return torch.cat([policy(pack([sample], policy.device), 1.0)[0] for sample in samples])


def adapter_logprobs(folder: Path, trained: Trained, texts: list[Probe]) -> tuple[Tensor, dict[str, Tensor]]:
    """Through PEFT: on the base that it was trained on, and on the other likely one."""
    nf4 = trained.settings.nf4
    others = {}
    if nf4 and not trained.source.quantisation:
        others["On the unquantised base"] = _plain_logprobs(_with_adapter(folder, trained, False), texts)
    return _plain_logprobs(_with_adapter(folder, trained, nf4), texts), others


@torch.no_grad()
def merged_logprobs(folder: Path, policy: Policy, texts: list[Probe], dtype: str) -> tuple[Tensor, dict[str, Tensor]]:
    """Through plain transformers: without any rounding to bfloat16, and with it."""
    kind = model_class(AutoConfig.from_pretrained(folder))
    model = kind.from_pretrained(folder, dtype=torch.float32, use_kernels=False)
    as_stored = _plain_logprobs(model, texts)
    if dtype == "float16":
        return as_stored, {}
    if dtype == "float32":
        for parameter in model.parameters():  # most servers do this to a float32 model without being asked
            parameter.data = parameter.data.bfloat16().float()
        return as_stored, {"With its weights rounded to bfloat16": _plain_logprobs(model, texts)}
    # Only the rounding is undone, so a weight that was merged or saved wrongly still shows in the gap.
    for name, exact in policy.merged_weights():
        stored = model.get_parameter(name)
        only_rounded = stored.isclose(exact.float(), rtol=torch.finfo(torch.bfloat16).eps)
        stored.data = torch.where(only_rounded, exact.float(), stored)
    return _plain_logprobs(model, texts), {AS_STORED: as_stored}


def _with_adapter(folder: Path, trained: Trained, nf4: bool) -> PeftModel:
    base = load_model(trained.source, replace(trained.settings, nf4=nf4), torch.float32, torch.device("cpu"))
    for parameter in base.parameters():
        if type(parameter) is torch.nn.Parameter:  # not the 4-bit ones
            parameter.data = parameter.data.float()
    return PeftModel.from_pretrained(base, folder, torch_device="cpu").eval()


@torch.no_grad()
def _plain_logprobs(model: Any, texts: list[Probe]) -> Tensor:
    parts = []
    for prompt, reply in texts:
        logits = model(input_ids=torch.tensor([prompt + reply[:-1]]), use_cache=False).logits[0, -len(reply) :]
        parts.append(logits.log_softmax(-1)[range(len(reply)), reply])
    return torch.cat(parts)
