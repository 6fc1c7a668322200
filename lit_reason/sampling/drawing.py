"""Drawing one token from each row of logits: exact, and cheap over a large vocabulary.

A draw inverts the cumulative distribution at a number that the caller brings. So a rollout depends on its own seed
alone, not on its batch or its rank, and no random number is made for each word of the vocabulary.
"""

import math

from torch import Tensor

from lit_reason.kernels.nucleus import nucleus_floor


def draw(logits: Tensor, uniforms: Tensor, temperature: float, top_p: float) -> tuple[Tensor, Tensor]:
    """[rows] tokens and their log-probs before top-p, from [rows, V] logits, which are overwritten."""
    masses = masses_of(logits, None if temperature in (0, 1) else temperature)
    return draw_from(masses, uniforms if temperature else None, top_p if top_p < 1 else None)


def masses_of(logits: Tensor, temperature: float | Tensor | None) -> Tensor:
    """Probabilities, scaled so that each row's highest is 1. They take the place of the logits."""
    logits = logits.float()
    logits.sub_(logits.amax(1, keepdim=True))
    return (logits if temperature is None else logits.div_(temperature)).exp_()


def draw_from(masses: Tensor, uniforms: Tensor | None, top_p: float | Tensor | None) -> tuple[Tensor, Tensor]:
    """Without `uniforms` it is greedy. It overwrites the masses."""
    # Two short cumulative sums, over blocks and then inside one block, stand in for a long one.
    blocks = masses.view(len(masses), -1, _block_size(masses.shape[1]))
    block_masses = blocks.sum(2)
    total = block_masses.sum(1, keepdim=True)
    if uniforms is None:
        tokens = masses.argmax(1, keepdim=True)
    else:
        if top_p is not None:
            block_masses = masses.mul_(masses >= nucleus_floor(masses, top_p * total)).view_as(blocks).sum(2)
        block, remainder = _invert(block_masses, uniforms[:, None])
        inside = blocks.gather(1, block[..., None].expand(-1, 1, blocks.shape[2]))[:, 0]
        tokens = block * blocks.shape[2] + _invert(inside, remainder)[0]
    return tokens[:, 0], (masses.gather(1, tokens) / total).log()[:, 0]


def _block_size(vocabulary: int) -> int:
    return next(size for size in range(int(math.sqrt(vocabulary)), 0, -1) if vocabulary % size == 0)


def _invert(masses: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
    """The column in which `share` of each row's mass is passed, and how far through that column."""
    edges = masses.double().cumsum(1)
    point = share.clamp(0, 1 - 1e-12) * edges[:, -1:]
    column = (edges <= point).sum(1, keepdim=True).clamp(max=masses.shape[1] - 1)
    width = masses.gather(1, column)
    return column, 1 - (edges.gather(1, column) - point) / width
