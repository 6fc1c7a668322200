"""Telling a reply that goes round in circles from one that is only long."""

from collections.abc import Sequence

import numpy as np

_WINDOW = 256  # the last tokens
_PHRASE = 4  # tokens
_MOST_NEW = 0.4  # a loop that counts up still has some new phrases


def is_looping(tokens: Sequence[int] | np.ndarray) -> bool:
    tail = np.asarray(tokens[-_WINDOW:])
    if len(tail) < _WINDOW // 2:
        return False
    phrases = np.lib.stride_tricks.sliding_window_view(tail, _PHRASE)
    return len(np.unique(phrases, axis=0)) < _MOST_NEW * len(phrases)
