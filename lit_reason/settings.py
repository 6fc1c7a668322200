"""Groups of flags that are plain values. Each docstring is that group's `--help`."""

import inspect
import math
from dataclasses import dataclass
from typing import Any

from lit_reason.errors import require


def init_args(part: object, kind: type | None = None) -> dict[str, Any]:
    """The arguments that an object was built with, as far as it keeps them under their names and they are plain.

    `kind` is a base class whose arguments are wanted in place of its own.
    """
    names = inspect.signature(kind or type(part)).parameters
    kept = {name: getattr(part, name) for name in names if hasattr(part, name)}
    return {name: value for name, value in kept.items() if is_plain(value)}


def is_plain(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(is_plain, value.items() if isinstance(value, dict) else value))
    return value is None or type(value) in (str, int, float, bool)


def _require_finite(group: str, settings: object) -> None:
    """YAML reads `.inf` and `.nan` as numbers, and they would spoil the weights long after start-up."""
    for name, value in vars(settings).items():
        require(not isinstance(value, float) or math.isfinite(value), f"--{group}.{name} must be a finite number")


@dataclass
class PolicySettings:
    """The model, and which of its weights are trained.

    Args:
        name: A Hub id or a folder, of a model or of a LoRA adapter.
        lora_rank: The rank of the LoRA adapter to train; 0 trains every weight.
        lora_alpha: LoRA's scale times its rank; null is twice the rank.
        lora_targets: The layers that get an adapter; null is every linear layer but the head.
        nf4: Keep the frozen weights in 4 bits (QLoRA).
        activation_checkpointing: Recompute each layer in the backward pass, to save memory.
        compile: Put the layers of the learning pass through torch.compile; null is true on a GPU. It does not apply
            to 4-bit weights, a mixture of experts or fused layers.
    """

    name: str | None = None
    lora_rank: int = 0
    lora_alpha: float | None = None
    lora_targets: list[str] | None = None
    nf4: bool = False
    activation_checkpointing: bool = True
    compile: bool | None = None

    def __post_init__(self) -> None:
        _require_finite("policy", self)
        require(self.name, "no model was named: set --policy.name to a Hub id or a folder")
        require(self.lora_rank >= 0, "--policy.lora_rank must be 0 (train every weight) or more")
        require(self.lora_alpha is None or self.lora_alpha > 0, "--policy.lora_alpha must be above 0")
        require(self.lora_rank or not self.nf4, "4-bit weights cannot be trained: set --policy.lora_rank, as in qlora")


@dataclass
class RolloutSettings:
    """Sampling for training.

    Args:
        group_size: G, the rollouts of each prompt.
        temperature: Used in sampling and in every log-probability.
        top_p: Sample from the likeliest tokens that hold this share of the probability.
        dynamic_sampling: Replace groups in which no problem has both right and wrong answers.
        max_rounds: The most rounds of prompts that dynamic sampling draws in a step.
        lag: How many steps old a rollout's weights may be. With 1, the built-in sampler starts on the next step while
            this one's longest rollouts end, and vLLM samples the next step while this one learns.
    """

    group_size: int = 8
    temperature: float = 1.0
    top_p: float = 1.0
    dynamic_sampling: bool = False
    max_rounds: int = 10
    lag: int = 0

    def __post_init__(self) -> None:
        _require_finite("rollout", self)
        require(self.group_size >= 2, "--rollout.group_size must be 2 or more: advantages compare a group's rollouts")
        require(self.temperature > 0, "--rollout.temperature must be above 0, or a group's rollouts are all the same")
        require(0 < self.top_p <= 1, "--rollout.top_p must be above 0 and at most 1")
        require(self.max_rounds >= 1, "--rollout.max_rounds must be 1 or more")
        require(self.lag in (0, 1), "--rollout.lag must be 0 or 1")


@dataclass
class OptimSettings:
    """AdamW and its updates.

    Args:
        lr: The learning rate after warm-up; null is 1e-6, or 1e-5 with LoRA. In pruning it is 1e-5, or 4e-4.
        warmup_steps: Steps over which the rate rises linearly.
        weight_decay: AdamW's decay.
        max_grad_norm: Gradients are clipped to this norm.
        prompts_per_update: Split a step into updates of at most this many prompts; null makes one update.
        micro_batch_tokens: Tokens in one forward pass. It changes memory, not gradients. A longer rollout goes alone.
        eight_bit: Keep AdamW's state in 8 bits.
        target_kl: Where `lr` is null, raise the rate until a step moves the policy by this many nats a rollout. It
            takes the place of the warm-up.
    """

    lr: float | None = None
    warmup_steps: int = 0
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    prompts_per_update: int | None = None
    micro_batch_tokens: int = 8192
    eight_bit: bool = False
    target_kl: float | None = None

    @property
    def adapts(self) -> float | None:
        """The KL that the rate follows. A rate that the user has set wins."""
        return self.target_kl if self.lr is None else None

    def __post_init__(self) -> None:
        _require_finite("optim", self)
        for name in ("lr", "warmup_steps", "weight_decay"):
            require((getattr(self, name) or 0) >= 0, f"--optim.{name} must be 0 or more")
        for name in ("max_grad_norm", "prompts_per_update", "micro_batch_tokens", "target_kl"):
            require(getattr(self, name) is None or getattr(self, name) > 0, f"--optim.{name} must be above 0")


@dataclass
class EvalProtocol:
    """How a model is evaluated.

    Args:
        samples: k, the rollouts of each prompt.
        problems_per_prompt: N in evaluation.
        temperature: 0 is greedy.
        top_p: Sample from the likeliest tokens that hold this share of the probability.
        lenient: Also accept answers in prose ("the answer is ..."), for other people's models.
    """

    samples: int = 1
    problems_per_prompt: int = 1
    temperature: float = 0.6
    top_p: float = 0.9
    lenient: bool = False

    def __post_init__(self) -> None:
        _require_finite("eval", self)
        require(self.samples >= 1, "--eval.samples must be 1 or more")
        require(self.problems_per_prompt >= 1, "--eval.problems_per_prompt must be 1 or more")
        require(self.temperature >= 0, "--eval.temperature must be 0 (greedy) or more")
        require(0 < self.top_p <= 1, "--eval.top_p must be above 0 and at most 1")


@dataclass(frozen=True)
class Limits:
    """On a reply outside training. They are the --budget flags `eval_tokens`, `force_answer` and `answer_tokens`."""

    tokens: int
    force_answer: bool = False
    answer_tokens: int | None = None
