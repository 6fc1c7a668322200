"""Slices that no column names, found from the questions' text."""

import re
import zlib
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from lit_reason.records import EvalSample

# Chinese and Japanese have no spaces, so each of their characters is a word. Symbols are words too.
_WORD = re.compile(r"[^\W\d_\u2e80-\U0003ffff]+|\S")
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
_LONGEST_TEXT = 4000  # characters that are read of a question, and of the end of its context
_RAREST_TERM = 3  # questions
_MOST_PREDICTORS = 1000
_COMPONENTS = 200
_FOLDS = 20
_RIDGE = 300.0
_SHAPE_SCALE = 1.5  # a length or a count of numbers says more of a problem than most words do


def count_numbers(question: str) -> int:
    return len(_NUMBER.findall(question))


def questions_by_term(rows: Sequence[EvalSample]) -> dict[str, np.ndarray]:
    """The indices of the problems that have each word or pair of words, the commonest first. Every number is a 0."""
    found = defaultdict(list)
    for index, row in enumerate(rows):
        text = f"{row.context[-_LONGEST_TEXT:]} {row.asked[:_LONGEST_TEXT]}"
        words = _WORD.findall(_NUMBER.sub("0", text.casefold()))
        for term in {*words, *map(" ".join, pairwise(words))}:
            found[term].append(index)
    useful = [term for term, own in found.items() if _RAREST_TERM <= len(own) <= len(rows) - _RAREST_TERM]
    useful.sort(key=lambda term: (-len(found[term]), term))
    return {term: np.array(found[term]) for term in useful}


def predicted_ranks(
    rows: Sequence[EvalSample],
    shapes: Sequence[np.ndarray],
    terms: Sequence[np.ndarray],
    changes: np.ndarray,
    blocks: np.ndarray,
) -> np.ndarray:
    """For each problem, the share of problems that are predicted to lose more. It is 1 where there is no prediction.

    Each shape and term lists the problems that have it. A ridge regression on the earlier folds predicts the next one,
    so no problem's own change, nor any later one, decides its rank. Plain cross-validation would raise false alarms.
    """
    features = [*shapes, *terms][:_MOST_PREDICTORS]
    design = np.zeros((len(rows), len(features)), np.float32)
    for column, members in enumerate(features):
        design[members, column] = _SHAPE_SCALE if column < len(shapes) else 1
    design = _components(design - design.mean(axis=0))
    folds = _folds(rows, blocks)
    ranks = np.ones(len(rows))
    gram = _RIDGE * np.eye(design.shape[1], dtype=np.float32)
    for fold in range(1, _FOLDS):
        latest = design[folds == fold - 1]
        gram += latest.T @ latest
        if not (seen := folds < fold).any():
            continue
        deviations = np.where(seen, changes - changes[seen].mean(), 0).astype(np.float32)
        predicted = design @ np.linalg.solve(gram, deviations @ design)
        # Only unseen problems set the scale, as the predictions for the others are fitted to their noise.
        unseen = np.sort(predicted[~seen])
        own = predicted[folds == fold]
        ties = np.searchsorted(unseen, own, "left") + np.searchsorted(unseen, own, "right")
        ranks[folds == fold] = ties / 2 / max(len(unseen), 1)
    return ranks


def _components(design: np.ndarray) -> np.ndarray:
    """The main principal components, with the strongest stretched: those are topics, and the weak ones are wording."""
    is_wide = len(design) < design.shape[1]
    variances, vectors = np.linalg.eigh(design @ design.T if is_wide else design.T @ design)
    variances = variances[-_COMPONENTS:].clip(min=0)
    components = vectors[:, -_COMPONENTS:] * np.sqrt(variances) if is_wide else design @ vectors[:, -_COMPONENTS:]
    return components * np.sqrt(1 + variances * variances.sum() / (variances**2).sum())


def _folds(rows: Sequence[EvalSample], blocks: np.ndarray) -> np.ndarray:
    """A block stays whole, and the order of the file does not matter."""
    hashes = [zlib.crc32((row.context + row.question).encode(errors="replace")) for row in rows]
    lowest = np.full(blocks.max() + 1, 2**32)
    np.minimum.at(lowest, blocks, hashes)
    return lowest[blocks] % _FOLDS
