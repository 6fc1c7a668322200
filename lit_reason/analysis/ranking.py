"""Several runs and the free alternatives in one comparison."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from lit_reason.analysis.choosing import among, best_on_half, choosing_half
from lit_reason.analysis.comparison import Comparison, Prices, compare, confounding_of
from lit_reason.analysis.frontier import Point, shared_points
from lit_reason.analysis.scores import known_mean
from lit_reason.analysis.standing import DOES_AS_WELL, standing
from lit_reason.analysis.verdict import Outcome
from lit_reason.analysis.wording import counted
from lit_reason.storage.evaluation import Evaluation


@dataclass(frozen=True)
class Ranking:
    points: list[Point]
    base: Point
    comparison: Comparison  # of the base and the chosen run


def rank(
    base: tuple[str, Evaluation],
    tuned: Mapping[str, Evaluation],
    free: Mapping[str, Evaluation],
    margin: float,
    columns: Collection[str] = (),
    prices: Prices | None = None,
) -> Ranking:
    """One verdict. Of several tuned models, one is chosen on half of the problems and judged on the rest."""
    name = next((name for name, each in free.items() if each.folder.resolve() == base[1].folder.resolve()), None)
    name = name or (f"{base[0]} (given)" if base[0] in free else base[0])
    untrained = {name: base[1], **free}
    found = shared_points(untrained, tuned)
    start, candidates, half = found[0], found[len(untrained) :], set[str]()
    chosen = candidates[0]
    if len(candidates) > 1:
        choosing = among(start.scores, half := choosing_half(start.scores))
        most_accurate = max(candidates, key=lambda each: known_mean(each.scores.accuracy[choosing]))
        chosen = best_on_half(start, candidates, margin) or most_accurate
    result = compare(base[1], chosen.evaluation, margin, half, columns, prices=prices)
    if half and (needed := result.verdict.problems_needed):
        result = _with_reason(result, f"Half of the problems go to choosing a run, so evaluate about {2 * needed:,}.")
    result = against_free(result, free, half)
    if half:
        result.notes.append(
            f"{chosen.name} was chosen from {counted(len(candidates), 'run')} on {counted(len(half), 'problem')}, "
            "so it is judged on the others."
        )
    return Ranking(found, start, result)


def against_free(result: Comparison, free: Mapping[str, Evaluation], half: Collection[str] = ()) -> Comparison:
    """The comparison, with how its tuned side stands against the free alternatives. Its outcome stays as it is."""
    if not free:
        return result
    base = next(iter(free.values()))
    if confounding := confounding_of(base, result.tuned):
        cure = "Run `baselines` with the flags of the trained model's evaluation."
        return _with_reason(result, f"The free alternatives cannot be compared with it, because {confounding}. {cure}")
    if base.settings.policy != result.base.settings.policy:
        result.notes.append(f"The free alternatives are those of another model, {base.settings.policy}.")
    *alternatives, trained = shared_points(free, {"": result.tuned})
    if not (found := standing(trained, alternatives, half)):
        return _with_reason(
            result, "There are too few scored problems to choose a free alternative and then judge against it."
        )
    if result.verdict.outcome is Outcome.SHOWN and found.standing in DOES_AS_WELL:
        result.notes.append("The verdict is against the starting model. A free alternative may do as well: see below.")
    return replace(_with_reason(result, str(found)), standing=found)


def _with_reason(result: Comparison, reason: str) -> Comparison:
    return replace(result, verdict=replace(result.verdict, reasons=[*result.verdict.reasons, reason]))
