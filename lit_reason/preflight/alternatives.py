"""The free alternatives that `baselines` tries: each is a few settings of an ordinary evaluation."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lit_reason.analysis.cost import Prices
from lit_reason.errors import require
from lit_reason.evaluation.allowance import Allowance
from lit_reason.evaluation.suite import Suite
from lit_reason.llm import LLM
from lit_reason.storage.evaluation import Evaluation

_ONE_SENTENCE = "Answer in one short sentence."
_LIMITS = 4


@dataclass
class BaselineSettings:
    """What is tried beside the model as it is, and the prices for the payback.

    Args:
        prompts: Your own requests for brevity, each tried as --prompt.brief_text.
        limits: The limits for budget forcing; null takes four from the lengths of the rollouts.
        problems_per_prompt: The values of N for packing.
        allowance: The most tokens to sample in all, as a multiple of one `validate`.
        hour_price: The price of an hour on the machine that would train.
        output_price: The price of a million sampled tokens in production.
        input_price: The price of a million prompt tokens; null is a quarter of `output_price`.
        monthly_requests: The requests that you serve in a month, for the report's saving.
    """

    prompts: list[str] | str | None = None
    limits: list[int] | None = None
    problems_per_prompt: list[int] = field(default_factory=lambda: [2, 4])
    allowance: float = 4.0
    hour_price: float | None = None
    output_price: float | None = None
    input_price: float | None = None
    monthly_requests: float | None = None

    def __post_init__(self) -> None:
        self.prompts = [self.prompts] if isinstance(self.prompts, str) else self.prompts
        require(all(map(str.strip, self.prompts or ())), "--baselines.prompts holds an empty text: take it out")
        require(min(self.limits or [1]) >= 1, "--baselines.limits must list numbers of 1 or more")
        require(min(self.problems_per_prompt or [2]) >= 2, "--baselines.problems_per_prompt must list numbers above 1")
        require(self.allowance >= 1, "--baselines.allowance must be 1 or more: the model as it is takes 1")
        self.prices = Prices(self.hour_price, self.output_price, self.input_price, self.monthly_requests)


@dataclass(frozen=True)
class Alternative:
    """What differs from the model as it is."""

    name: str
    wording: dict[str, Any] = field(default_factory=dict)  # --prompt flags
    limit: int | None = None  # at which answers are forced
    problems_per_prompt: int | None = None

    def applied(self, llm: LLM, suite: Suite) -> tuple[LLM, Suite]:
        if self.wording:
            llm = llm.prompted(**self.wording)
        if self.limit:
            llm = llm.limited(tokens=self.limit, force_answer=True)
        return llm, suite.asked(problems_per_prompt=self.problems_per_prompt or suite.protocol.problems_per_prompt)


BASE = Alternative("base")


def alternatives(settings: BaselineSettings, base: Evaluation) -> Iterator[Alternative]:
    """The most telling come first, as the allowance may not last for all."""
    own = base.settings

    def asking(name: str, text: str) -> Alternative:
        return Alternative(name, {"brief_text": f"{own.brief_text} {text}".strip()})

    if not own.brief:
        yield Alternative("brief", {"brief": True})
    yield asking("brief_sentence", _ONE_SENTENCE)
    yield from (asking(f"brief_{_tag(text)}", text) for text in dict.fromkeys(settings.prompts or ()))
    limits = forcing_limits(rollout_lengths(base)) if settings.limits is None else sorted(set(settings.limits))
    forced = [Alternative(f"forced_{limit}", limit=limit) for limit in limits]
    yield from forced[:3]
    if own.thinking:
        yield Alternative("no_thinking", {"thinking": False})
    for size in sorted(set(settings.problems_per_prompt) - {own.problems_per_prompt}):
        yield Alternative(f"packed_{size}", problems_per_prompt=size)
    yield from forced[3:]


def forcing_limits(lengths: Sequence[float]) -> list[int]:
    """In equal ratios, from an eighth of the median, where little is left, to a length that four in five stay under."""
    median, long = np.quantile(np.maximum(lengths, 1), [0.5, 0.8])
    return sorted({round(limit) for limit in np.geomspace(max(median / 8, 1), long, _LIMITS)})


def rollout_lengths(evaluation: Evaluation) -> list[float]:
    return [row.tokens * row.prompt_size for rows in evaluation.sets.values() for row in rows if not row.position]


def allowance_for(
    alternative: Alternative, base: Evaluation, tokens: float, endings: Mapping[str, tuple[int, int]]
) -> Allowance:
    """A row is first taken to be as long as the base. Forcing reuses the base, and samples only its endings.

    `endings` has, for each set, the tokens that are written for a forced answer, and the most that are sampled.
    """
    expected, reused = defaultdict[tuple[str, int], float](float), defaultdict[tuple[str, int], float](float)
    for name, rows in base.sets.items():
        written, most = endings[name]
        for row in rows:
            if not alternative.limit:
                expected[name, row.problem] += row.tokens
                continue
            share = alternative.limit / row.prompt_size
            cut = row.truncated or row.tokens > share
            expected[name, row.problem] += most * cut
            reused[name, row.problem] += min(row.tokens, share) + written * cut
    return Allowance(tokens, dict(expected), dict(reused))


def _tag(text: str) -> str:
    """A name that stays with its text, whichever other prompts are given."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]
