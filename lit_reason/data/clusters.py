"""Which problems are related: copies, near-copies, turns of one conversation, and rows of one --data.group_column."""

import hashlib
import re
import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from lit_reason.records import Problem, copy_key

Links = Iterator[tuple[int, int]]  # pairs of places in a list of problems

# What numbers a question and is no part of it: `Q7.`, `12)` or `Ticket #12:` before it, or `(copy 2)` after it.
_SERIAL = re.compile(
    r"^[ *#(\[]{0,4}(?:(?:[a-z]{1,12}[ _#=-]{0,2})?\d+[.:)\]*]+|[a-z#]\d+)\s|\s[(\[][a-z #=]{1,14}\d+[)\]]$", re.M
)
# Chinese and Japanese have no spaces, so each of their characters is a word.
_WORD = re.compile(r"""\d+(?:[.,]\d+)*|[^\W\d_\u2e80-\U0003ffff]+|[^\s.,;:!?'"\u2018-\u201d]""")
_NUMBER = re.compile(r"\d+")
_DATE = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d[:.\d]*)?")
_MOST_BRANCHES = 3  # a chat that goes on in more ways is an opening that conversations share, such as "Hello"
_SHARED_PAIRS = 0.7  # the Jaccard similarity of two near-copies' pairs of neighbouring words
_BANDS = 16
_MULTIPLIERS = np.frombuffer(hashlib.shake_128(b"MinHash").digest(_BANDS * 4 * 8), "<u8") | np.uint64(1)


def digest_of(question: str, context: str = "") -> str:
    """It depends on the problem alone, and is the same for its copies."""
    return hashlib.sha256(copy_key(question, context).encode(errors="surrogatepass")).hexdigest()


def without_dates(text: str) -> str:
    """Many system prompts tell the time, which must not set a request apart from its copies."""
    return _DATE.sub("", text)


def clustered(sets: dict[str, list[Problem]]) -> dict[str, list[Problem]]:
    """The same sets, with each problem's `cluster` filled in. A cluster may span sets, and no order matters."""
    problems = [problem for own in sets.values() for problem in own]
    roots = _roots(problems)
    digests: dict[int, list[str]] = defaultdict(list)
    for root, problem in zip(roots, problems, strict=True):
        digests[root].append(digest_of(problem.question, problem.context))
    # Splits rank a cluster by its id. The lowest digest would put every large cluster first, so its end chooses.
    ids = {root: min(own, key=lambda digest: digest[12:])[:12] for root, own in digests.items()}
    in_order = map(ids.__getitem__, roots)
    return {name: [replace(problem, cluster=next(in_order)) for problem in own] for name, own in sets.items()}


def are_related(problems: Sequence[Problem], others: Sequence[Problem]) -> list[bool]:
    """Whether each problem is related to any of `others`, which may have been read apart from it."""
    if not (problems and others):
        return [False] * len(problems)
    roots = _roots([*problems, *others])
    taken = set(roots[len(problems) :])
    return [root in taken for root in roots[: len(problems)]]


def _roots(problems: Sequence[Problem]) -> list[int]:
    contexts = [copy_key("", without_dates(problem.context)) for problem in problems]
    texts = [" ".join(_WORD.findall(_SERIAL.sub(" ", problem.question.casefold()))) for problem in problems]
    golds = [problem.gold.casefold() for problem in problems]
    links = [
        *_equal(copy_key(problem.question, context) for problem, context in zip(problems, contexts, strict=True)),
        *_equal(problem.group_value or place for place, problem in enumerate(problems)),
        *_equal(zip(contexts, texts, golds, strict=True)),
        *_conversations(problems),
        *_near_copies(contexts, texts, golds),
    ]
    return _components(len(problems), links)


def _equal(keys: Iterable[Hashable]) -> Links:
    firsts: dict[Hashable, int] = {}
    return ((first, place) for place, key in enumerate(keys) if (first := firsts.setdefault(key, place)) != place)


def _components(count: int, links: Iterable[tuple[int, int]]) -> list[int]:
    """For each place, one that stands for all that it is linked to."""
    parents = list(range(count))

    def root(place: int) -> int:
        while parents[place] != place:
            parents[place] = parents[parents[place]]
            place = parents[place]
        return place

    for one, other in links:
        parents[root(one)] = root(other)
    return list(map(root, range(count)))


def _conversations(problems: Sequence[Problem]) -> Links:
    """A chat is linked to the longest other that it continues. Worked examples that chats start with link nothing."""
    if not any(problem.chat for problem in problems):
        return
    openings = [_openings(problem) for problem in problems]
    whole = {own[-1]: place for place, own in enumerate(openings)}
    branches: dict[bytes, dict[bytes, list[int]]] = defaultdict(lambda: defaultdict(list))
    for place, own in enumerate(openings):
        if earlier := next((opening for opening in reversed(own[:-1]) if opening in whole), None):
            branches[earlier][own[-1]].append(place)
    for earlier, later in branches.items():
        if len(later) <= _MOST_BRANCHES:
            yield from ((whole[earlier], place) for places in later.values() for place in places)


def _openings(problem: Problem) -> list[bytes]:
    """A hash of the chat up to each of its turns."""
    digest = hashlib.sha256()
    found = []
    for turn in problem.messages:
        said = ascii((turn["role"], turn.get("content")))
        digest.update((without_dates(said) if turn["role"] == "system" else said).encode())
        found.append(digest.digest())
    return found


def _near_copies(contexts: list[str], texts: list[str], golds: list[str]) -> Links:
    """Questions with the same numbers and nearly the same words.

    Where such questions differ in their golds, what they share is a template and the few other words are the problem.
    So only a family with one gold is linked, and none where the golds tell nothing.
    """
    if len(set(golds)) < 2:
        return
    families: dict[int, list[int]] = defaultdict(list)
    for place, root in enumerate(_components(len(texts), _similar(contexts, texts))):
        families[root].append(place)
    for root, places in families.items():
        if places[1:] and golds[root] and all(golds[place] == golds[root] for place in places):
            yield from ((root, place) for place in places)


def _similar(contexts: list[str], texts: list[str]) -> Links:
    """By MinHash with bands, which compares each text with a few others and not with all."""
    alike: dict[str, list[int]] = defaultdict(list)
    for place, (context, text) in enumerate(zip(contexts, texts, strict=True)):
        alike[context + " ".join(_NUMBER.findall(text))].append(place)
    members = [(key, place) for key, own in alike.items() if own[1:] for place in sorted(own, key=texts.__getitem__)]
    if not members:
        return
    places = np.array([place for _, place in members])
    signatures = np.array([_signature(key, texts[place]) for key, place in members])
    for band in np.split(signatures, _BANDS, axis=1):
        _, firsts, inverse = np.unique(band @ _MULTIPLIERS[: band.shape[1]], return_index=True, return_inverse=True)
        later = np.flatnonzero(firsts[inverse] != np.arange(len(places)))
        first = firsts[inverse[later]]
        close = (signatures[later] == signatures[first]).mean(1) >= _SHARED_PAIRS
        yield from zip(places[first[close]].tolist(), places[later[close]].tolist(), strict=True)


def _signature(key: str, text: str) -> np.ndarray:
    """Two signatures agree in about the share of word pairs that their texts share, and nowhere under other keys."""
    words = np.fromiter(map(zlib.crc32, f"^ {text} $".encode(errors="replace").split()), np.uint64)
    pairs = words[:-1] * _MULTIPLIERS[0] + words[1:] + np.uint64(zlib.crc32(key.encode(errors="replace")))
    pairs ^= pairs >> np.uint64(32)
    return (np.outer(pairs, _MULTIPLIERS).min(0) >> np.uint64(32)).astype(np.uint32)
