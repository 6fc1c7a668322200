"""From the folders that a user names to one verdict."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from lit_reason.analysis import comparison
from lit_reason.analysis.comparison import Comparison, Prices
from lit_reason.analysis.episodes import stored_prices
from lit_reason.analysis.frontier import shared_points
from lit_reason.analysis.ranking import Ranking, rank
from lit_reason.analysis.runs import holds_baselines, read_baselines, short_names, unfinished_baselines
from lit_reason.analysis.standing import standing_against
from lit_reason.analysis.verdict import DEFAULT_MARGIN, ONLY_LOOK, Look, Outcome, check_margin, overruled
from lit_reason.analysis.wording import column_names
from lit_reason.errors import UserError, require
from lit_reason.storage.evaluation import (
    Evaluation,
    evaluation_folders,
    read_evaluation,
    read_first_and_last,
    skipped_note,
)

_COMPRESS_FILE = "compress.json"
# Where `compress` stores its evaluations of both models: on the test set, on --data.test and on general instructions.
TEST_SET, OTHER_SETS = "judging", ("test", "general")


def compare(
    base: str | os.PathLike[str],
    *tuned: str | os.PathLike[str],
    margin: float | None = None,
    slices: str | Sequence[str] = (),
) -> Comparison:
    """The verdict of `lit-reason compare`, from stored evaluations. Bad input raises a `UserError`.

    Args:
        base: A run folder or an evaluation's. Alone, it is a folder of `compress`, or a run with two evaluations.
        tuned: The folders to compare with it.
        margin: The loss of accuracy that you accept, as a share. By default 0.02, or that of the `compress` run.
        slices: More columns to slice by.
    """
    return rank_folders([base, *tuned], margin, column_names(slices)).comparison


def rank_folders(
    paths: Sequence[str | os.PathLike[str]], margin: float | None, columns: Sequence[str], prices: Prices | None = None
) -> Ranking:
    check_margin(margin or 0)
    folders = [Path(path).expanduser() for path in paths]
    if is_one_compress(folders):
        ranking = rank_compressed(folders[0], margin, columns, prices)
        ranking.comparison.notes.extend(training_notes(folders[0], ranking.comparison))
        return ranking
    baselines = [each for each in folders if holds_baselines(each)]
    others = [each for each in folders if each not in baselines]
    require(len(baselines) <= 1, "two folders of `baselines` were given: give the one of the starting model")
    require(others, f"{paths[0]} holds only the free alternatives: add a run, or compare two folders in its baselines/")
    free = read_baselines(baselines[0]) if baselines else {}
    read = list(map(read_evaluation, others))
    latest = dict(zip(short_names(others), read, strict=True))
    notes = [note for path, evaluation in zip(others, read, strict=True) for note in skipped_note(path, evaluation)]
    base, tuned = _sides(others, latest, free)
    for evaluation in tuned.values() or [base[1]]:
        refusal = f"both sides are {base[1].folder}: give two evaluations, or a run that has finished two."
        require(not base[1].folder.samefile(evaluation.folder), " ".join([refusal, *notes]))
    ranking = rank(base, tuned, free, DEFAULT_MARGIN if margin is None else margin, columns, prices)
    notes += [note for folder in baselines for note in unfinished_baselines(folder, free)]
    ranking.comparison.notes.extend(notes)
    return ranking


def _sides(
    folders: list[Path], latest: dict[str, Evaluation], free: dict[str, Evaluation]
) -> tuple[tuple[str, Evaluation], dict[str, Evaluation]]:
    """The base with its name, and the tuned ones. The baselines' own base serves where no other is given."""
    (name, first), *later = latest.items()
    if len(folders) == 1 and ((start := read_first_and_last(folders[0])[0]).folder != first.folder or not free):
        return (f"{name}, step {start.settings.step}", start), latest
    if free and not (later and comparison.same_model(first, free["base"])):
        return ("base", free["base"]), latest
    return (name, first), dict(later)


def holds_compress(folder: Path) -> bool:
    return (folder / _COMPRESS_FILE).is_file()


def is_one_compress(folders: Sequence[Path]) -> bool:
    """Its verdict rests on sets of its own, which no other folder has."""
    for folder in filter(holds_compress, folders):
        cure = f"give it alone, or give {folder / TEST_SET / 'trained'}"
        require(len(folders) == 1, f"{folder} is a folder of `compress`, which has its own base: {cure}")
    return any(map(holds_compress, folders))


def judged_strength(folder: Path) -> float | None:
    """The multiple of the trained change that a `compress` puts on its test set. None if it has judged nothing."""
    with _stored_state(folder) as state:
        return None if state.get("unjudged") else float(state.get("strength", 1))


@contextmanager
def _stored_state(folder: Path) -> Iterator[dict[str, Any]]:
    try:
        yield dict(json.loads((folder / _COMPRESS_FILE).read_bytes()))
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UserError(f"{folder / _COMPRESS_FILE} is damaged: restore it") from error


def compare_compressed(
    folder: Path,
    margin: float | None = None,
    columns: Sequence[str] = (),
    prices: Prices | None = None,
    served: Path | None = None,
) -> Comparison:
    """The one verdict of a `compress` folder, for its summary, its report and its model's card.

    `served` holds a server's evaluations, which then take the place of the trained model's.
    """
    with _stored_state(folder) as state:
        margin = float(state["config"]["margin"]) if margin is None else margin
        prices = prices or stored_prices(state["config"].get("baselines", {}))
        if unjudged := state.get("unjudged"):
            validation = folder / state["validation"]
        look, size = _present_round(state)
    if unjudged:
        return _on_validation(folder, read_evaluation(validation), str(unjudged), margin, columns, prices)
    begun = [name for name in OTHER_SETS if (folder / name / "base").is_dir()]
    (base, trained), *others = (both_models(folder / name) for name in (TEST_SET, *begun))
    sizes = {(sum(each.settings.sets.values()), each.settings.samples) for each in (base, trained)}
    require(size is None or sizes == {size}, _unfinished(folder))
    if served:
        look = replace(look, progress=None)  # no later round could clear a slice that is still open
        trained = read_evaluation(served / TEST_SET)
        others = [(before, read_evaluation(served / name)) for name, (before, _) in zip(begun, others, strict=True)]
    return comparison.compare(base, trained, margin, columns=columns, others=others, look=look, prices=prices)


def _present_round(state: dict[str, Any]) -> tuple[Look, tuple[int, int] | None]:
    """With its problems and samples. A folder of format 1 was judged in one round, whose size it does not hold."""
    if not (rounds := state.get("rounds")):
        return ONLY_LOOK, None
    present = rounds[state["round"]]
    size, whole = ((each["problems"], each["samples"]) for each in (present, rounds[-1]))
    if not (0 < present["shown"] <= 1 and 0 < present["worse"] <= 1 and 0 < math.prod(size) <= math.prod(whole)):
        raise ValueError("a round's shares are no shares")
    progress = math.prod(size) / math.prod(whole) if len(rounds) > 1 else None
    return Look(present["shown"], present["worse"], progress), size


def _on_validation(
    folder: Path, trained: Evaluation, why: str, margin: float, columns: Sequence[str], prices: Prices
) -> Comparison:
    """The validation set can show a loss, but never a saving."""
    result = comparison.compare(
        read_baselines(folder / "free")["base"], trained, margin, columns=columns, prices=prices
    )
    verdict = result.verdict
    cure = "Try another --config, more steps or a wider --margin, with another --output."
    if verdict.outcome is Outcome.WORSE:
        verdict = replace(verdict, reasons=[*verdict.reasons, f"Nothing was put on the test set, as {why}.", cure])
    else:
        verdict = overruled(verdict, f"{why}, so nothing was put on the test set", cure)
    return replace(result, verdict=verdict)


def _unfinished(folder: Path) -> str:
    return f"`compress` has not finished judging in {folder}: run its command again"


def rank_compressed(
    folder: Path, margin: float | None, columns: Sequence[str], prices: Prices | None = None
) -> Ranking:
    """Its points are the starting model, the free alternative that was put on the test set if any, and the result."""
    result = compare_compressed(folder, margin, columns, prices)
    rivals = [each for each in evaluation_folders(folder, [f"{TEST_SET}/*"]) if each.name not in ("base", "trained")]
    untrained = {"base": result.base} | {each.name: read_evaluation(each) for each in rivals[:1]}
    points = shared_points(untrained, {"trained": result.tuned})
    return Ranking(points, points[0], replace(result, standing=standing_against(*points[1:]) if rivals else None))


def training_notes(folder: Path, result: Comparison) -> list[str]:
    """What only the stored verdict says: how training ended, and what was judged."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        stored = json.loads((folder / "verdict.json").read_bytes())["notes"]
        return [note for note in stored if note not in result.notes]
    return []


def both_models(part: Path) -> tuple[Evaluation, Evaluation]:
    require((part / "trained").is_dir(), _unfinished(part.parent))
    return read_evaluation(part / "base"), read_evaluation(part / "trained")
