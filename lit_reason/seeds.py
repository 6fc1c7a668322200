"""Every random choice is a function of the run's seed and its place in the run, so a resume needs no RNG state."""

import hashlib


def derive_seed(*place: int | str) -> int:
    """A 63-bit seed that is the same on every machine and in every release."""
    return int.from_bytes(hashlib.blake2b(repr(place).encode(), digest_size=8).digest()) >> 1
