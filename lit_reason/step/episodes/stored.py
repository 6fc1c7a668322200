"""An episode as JSON, so that one which has been played is read again without its tools."""

from dataclasses import asdict
from typing import Any

import numpy as np

from lit_reason.records import Episode, Rollout, Turn
from lit_reason.sampling.sampler import TextRollout


def stored_episode(rollout: Rollout, limit: int) -> dict[str, Any]:
    """`limit` is that of its request."""
    assert rollout.episode
    turns = [asdict(turn) | {"given": turn.given.tolist()} for turn in rollout.episode.turns]
    episode = {"turns": turns, "observation": rollout.episode.observation, "grade": rollout.episode.grade}
    ending = {"stopped": rollout.stopped, "unsampled": rollout.unsampled}
    return {"limit": limit, "tokens": rollout.tokens.tolist(), **ending, **episode}


def replayed_episode(stored: dict[str, Any], limit: int) -> Rollout | None:
    """None if it could have gone otherwise under this limit. An episode cannot be cut, as its score would change."""
    turns = tuple(
        Turn(**turn | {"given": np.array(turn["given"], np.int32), "results": tuple(turn["results"])})
        for turn in stored["turns"]
    )
    length = sum(turn.length for turn in turns)
    if limit != stored["limit"] and length + stored["unsampled"] >= min(limit, stored["limit"]):
        return None
    episode = Episode(turns, stored["observation"], stored["grade"] and tuple(stored["grade"]))
    shared = {"stopped": stored["stopped"], "unsampled": stored["unsampled"], "episode": episode}
    if length and not stored["tokens"]:
        return TextRollout(text=turns[-1].text, length=length, prompt_length=episode.prompt_length, **shared)
    tokens = np.array(stored["tokens"], np.int32)
    return Rollout(tokens, np.full(len(tokens), np.nan, np.float32), **shared)
