"""Writes `summary.csv`, `results.md` and the plots from every finished run of a study."""

from collections.abc import Iterable, Iterator, Mapping
from statistics import fmean

from lit_reason.analysis.verdict import DEFAULT_MARGIN, Outcome
from studying.arms import ARMS, BASE
from studying.claims import claim_rows
from studying.commands import compare_with_base
from studying.folder import Study
from studying.measures import Results, free_scores, in_words, over_seeds, read_results
from studying.plots import draw_plots
from studying.task import LEVELS


def summarise(study: Study) -> str:
    results = read_results(study)
    rows = (
        f"{arm},{seed},{run.accuracy:.4f},{run.tokens:.3f}\n" for arm in results for seed, run in results[arm].items()
    )
    (study.folder / "summary.csv").write_text("recipe,seed,accuracy,tokens_per_problem\n" + "".join(rows))
    if study.split == "tune":
        text = _table(["Arm", "Flag", "Trials: accuracy at tokens", "Best"], _tuning_rows(results))
    else:
        draw_plots(results, study)
        header = ["Arm", "Accuracy, %", "At level 6", "Tokens a problem", "Against base", "Seeds with a saving shown"]
        claims = _table(["Claim", "Check", "Wanted", "Found", "Verdict"], claim_rows(results))
        free = _table(["Untrained", *(f"Level {level}" for level in LEVELS), "All"], _free_rows(study))
        text = "\n\n".join([_table(header, _arm_rows(study, results)), claims, free])
    (study.folder / "results.md").write_text(text + "\n")
    return text


def best_trial(trials: Mapping[float, tuple[float, float]]) -> float:
    """Given (accuracy, tokens) for each: the fewest tokens among those within the margin of the most accurate."""
    floor = max(accuracy for accuracy, _ in trials.values()) - DEFAULT_MARGIN
    near = {value: (round(tokens, 1), -accuracy) for value, (accuracy, tokens) in trials.items() if accuracy >= floor}
    return min(near, key=near.__getitem__)


def _arm_rows(study: Study, results: Results) -> Iterator[list[str]]:
    for arm, runs in results.items():
        accuracy = over_seeds([100 * run.accuracy for run in runs.values()])
        tokens = over_seeds([run.tokens for run in runs.values()])
        against_base = ["", ""]
        if arm != BASE and (seeds := sorted(runs.keys() & results[BASE].keys())):
            change = fmean(runs[seed].tokens / results[BASE][seed].tokens for seed in seeds) - 1
            shown = sum(compare_with_base(study, arm, seed) is Outcome.SHOWN for seed in seeds)
            against_base = [f"{change:+.0%}", f"{shown} of {len(seeds)}"]
        hardest = f"{100 * fmean(run.accuracy_at(LEVELS[-1]) for run in runs.values()):.1f}"
        yield [f"`{arm}`", in_words(accuracy, ".1f"), hardest, in_words(tokens, ".1f"), *against_base]


def _free_rows(study: Study) -> Iterator[list[str]]:
    for name, scores in free_scores(study).items():
        parts = [*(scores[scores.difficulty == level] for level in LEVELS), scores]
        yield [f"`{name}`", *(f"{part.accuracy.mean():.0%} at {part.tokens.mean():.0f}" for part in parts)]


def _tuning_rows(results: Results) -> Iterator[list[str]]:
    for arm in ARMS.values():
        trials = {
            trial.knob.chosen: (
                fmean(run.accuracy for run in runs.values()),
                fmean(run.tokens for run in runs.values()),
            )
            for trial in arm.trials()
            if trial.knob and (runs := results.get(trial.name))
        }
        if arm.knob and trials:
            cells = (f"{value:g}: {accuracy:.1%} at {tokens:.1f}" for value, (accuracy, tokens) in trials.items())
            yield [f"`{arm.name}`", f"`{arm.knob.flag}`", "; ".join(cells), f"{best_trial(trials):g}"]


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))
