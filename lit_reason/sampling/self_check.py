"""The check at start-up: a fast path samples a few tokens, whose log-probs must be those of a plain forward pass."""

import logging
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from lit_reason.kernels.compiler import first_line
from lit_reason.kernels.devices import Backend
from lit_reason.kernels.kv_cache import BLOCK_SIZE
from lit_reason.records import Rollout
from lit_reason.sampling.fallback import Batching
from lit_reason.sampling.sampler import Request, Sampling

log = logging.getLogger(__name__)

SAMPLING = Sampling(temperature=1.0, top_p=0.95, stop_ids=frozenset())
# Each is compiled apart. From the check's sizes, a resumed run gets the same kernels, and so the same rounding.
OTHER_DRAWS = [Sampling(1.0, 1.0, frozenset()), Sampling(0.0, 1.0, frozenset())]
_LIMIT = 6

Candidate = Backend | Batching


def trial_requests(text: list[int], context_window: int) -> list[Request]:
    """Two rollouts that share a block, and two so short that a batch pads them.

    They end at different times, so that a CUDA graph runs with an idle row, and a second one is captured.
    """
    long = np.resize(text, min(BLOCK_SIZE + 3, context_window - _LIMIT))
    return [Request(long, (0, 1), _LIMIT), Request(long[:3], (2,), 4), Request(long[:5], (3,), 2)]


def logprob_gap(
    requests: list[Request], groups: list[list[Rollout]], plain_logits: Callable[[list[int]], Tensor]
) -> float:
    """The mean distance from the log-probs of a forward pass over each whole rollout."""
    gaps = []
    for request, group in zip(requests, groups, strict=True):
        for rollout in group:
            tokens = rollout.tokens.tolist()
            logits = plain_logits(request.prompt_tokens.tolist() + tokens[:-1])[-len(tokens) :].float().cpu()
            gaps += list(logits.log_softmax(1)[range(len(tokens)), tokens].numpy() - rollout.logprobs)
    return float(np.abs(gaps).mean())


def fastest_that_agrees(
    candidates: Sequence[Candidate], gap_of: Callable[[Candidate], float], max_gap: float
) -> Candidate:
    """`candidates` go from the fastest to the reference, which is not tried. One warning names all that fail."""
    *fast, chosen = candidates
    failures = []
    for candidate in fast:
        try:
            if (gap := gap_of(candidate)) <= max_gap:
                chosen = candidate
                break
            cause = f"its log-probs are off by {gap:.2g}"
        except torch.OutOfMemoryError:  # a slower path needs no less
            raise
        except Exception as error:  # a compiler or a driver may raise anything
            cause = first_line(error)
        failures.append(f"{candidate.name} ({cause})")
    if failures:
        log.warning(
            "Sampling uses %s, which is slower, since a faster way failed its check: %s.",
            chosen.name,
            "; ".join(failures),
        )
    return chosen
