"""Where top-p cuts a distribution, found without sorting the vocabulary."""

import torch
from torch import Tensor

_HEAD = 64  # a nucleus is nearly always among this many words
_ROWS = 32  # at a time: the selection takes about 30 bytes for each word of a row
_ONE = 2.0**44  # masses are added as integers, whose sum is the same in any order


def nucleus_floor(masses: Tensor, wanted: Tensor) -> Tensor:
    """[rows, 1] the least mass among the likeliest words that make up `wanted`. Masses are float32, from 0 to 1."""
    if torch.compiler.is_compiling():
        return search(masses, wanted)
    if not masses.is_cpu:  # looking at the data would stall an accelerator
        return torch.cat([radix_select(*part) for part in zip(masses.split(_ROWS), wanted.split(_ROWS), strict=True)])
    head = masses.topk(min(_HEAD, masses.shape[1]), 1).values
    floor = head.gather(1, (head.cumsum(1) < wanted).sum(1, keepdim=True).clamp(max=head.shape[1] - 1))
    if (flat := head.sum(1) < wanted[:, 0]).any():
        floor[flat] = radix_select(masses[flat], wanted[flat])
    return floor


def search(masses: Tensor, wanted: Tensor) -> Tensor:
    """The floor's 30 bits, three at a time. Compiled, a round's sums are one pass, which stores and sorts nothing."""
    bits = masses.view(torch.int32)
    floor = torch.zeros_like(wanted, dtype=torch.int32)
    for shift in range(27, -1, -3):
        sums = (masses.where(bits >= floor + (digit << shift), 0).sum(1, keepdim=True) for digit in range(1, 8))
        floor = floor + (1 << shift) * sum((at_least >= wanted).int() for at_least in sums)
    return floor.view(torch.float32)


def radix_select(masses: Tensor, wanted: Tensor) -> Tensor:
    """Positive floats are ordered as their bits are, so three histograms give the floor's 30 bits, ten at a time."""
    bits = masses.view(torch.int32)
    weights = (masses * _ONE).long()
    floor = torch.zeros_like(bits[:, :1])
    above = torch.zeros_like(weights[:, :1])
    for shift in (20, 10, 0):  # `floor` holds the bits found so far, and `above` the mass of words with higher ones
        digits = (bits >> shift) & 1023
        candidates = (bits >> (shift + 10)) == floor
        histogram = weights.new_zeros(len(bits), 1024).scatter_add_(1, digits.long(), weights * candidates)
        at_least = above + histogram.flip(1).cumsum(1).flip(1)
        digit = (at_least[:, 1:].float() >= wanted * _ONE).sum(1, keepdim=True)
        floor = floor * 1024 + digit.int()
        above = (at_least - histogram).gather(1, digit)
    return floor.view(torch.float32)
