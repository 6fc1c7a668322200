"""From the finished evaluations to the verdict, the report, the export and the closing text."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from lit_reason.analysis.comparison import Comparison, compare, comparison_json, comparison_tables, describe_pairs
from lit_reason.analysis.frontier import points_table, shared_points
from lit_reason.analysis.report import PAGE, Sections, write_report
from lit_reason.analysis.runs import Run, read_baselines, read_metrics
from lit_reason.analysis.verdict import Outcome
from lit_reason.analysis.wording import Table, strict_json
from lit_reason.compression.folder import Folder
from lit_reason.compression.rival import DOES_AS_WELL, against_rival, standing_against, why_no_rival
from lit_reason.errors import UserError
from lit_reason.export.exporter import export_model
from lit_reason.export.trained import read_trained
from lit_reason.storage.evaluation import evaluation_folders, read_evaluation
from lit_reason.storage.files import replace_file
from lit_reason.terminal import one_line, printable, table

_START, _TRAINED = "starting model", "trained model"
_TOLERANCE = 0.05  # nats, as in `export`


@dataclass(frozen=True)
class CompressResult:
    """What `compress` found. The plots are PNG files beside the report."""

    verdict: str  # shown, worse or inconclusive
    folder: Path
    report: Path
    model: Path | None  # exported only if the saving is shown
    summary: str


def finished_result(folder: Folder, summary: str | None) -> CompressResult | None:
    """None unless all that a finished run leaves is there."""
    report = folder.path / "report" / PAGE
    if not (summary and folder.verdict.is_file() and report.is_file()):
        return None
    try:
        verdict = json.loads(folder.verdict.read_bytes())["verdict"]
    except (ValueError, LookupError, TypeError):
        return None
    model = folder.model if verdict == "shown" else None
    return None if model and not model.is_dir() else CompressResult(verdict, folder.path, report, model, summary)


def conclude(folder: Folder, margin: float, rival: str | None, notes: list[str], sizes: dict[str, int]) -> str:
    """Gives the closing text. verdict.json is written last, so all the rest is there once it is."""
    result = _compare(folder.path / "judging", margin)
    test = _compare(folder.path / "test", margin) if sizes["test"] else None
    result.notes.extend(notes)
    untrained = {"base": result.base} | ({rival: read_evaluation(folder.path / "judging" / rival)} if rival else {})
    found = shared_points(untrained, {"trained": result.tuned})
    result = replace(result, standing=standing_against(*found[1:])) if rival else result
    tried = read_baselines(folder.free)
    choosing = shared_points(tried, {})
    free = against_rival(found[0], found[1], found[2], margin) if rival else why_no_rival(*choosing)
    # A missing alternative flatters training.
    begun = [each.name for each in evaluation_folders(folder.free, ["baselines/*"]) if each.name not in tried]
    free += f" Too costly to measure (see --baselines.allowance): {', '.join(begun)}." * bool(begun)
    first = [free] if result.standing and result.standing.standing in DOES_AS_WELL else []
    second = _second_set(test) if test else []

    sections: Sections = {"How the checkpoint was chosen": [*notes]}
    if second:
        sections["The second set"] = second
    where = "At most one of them is put on the judging set. These are the results on the choosing set:"
    sections["The free alternatives"] = [free, where, points_table(choosing, choosing[0])]
    # The running pass ratio is DeepCompress's, and its fall from 1 looks like a loss of accuracy.
    metrics = {name: each for name, each in read_metrics(folder.fit.path).items() if not name.startswith("pass_ratio/")}
    runs = [
        Run(_START, {_START: result.base}, {}, [], [], first),
        Run(_TRAINED, {_TRAINED: result.tuned}, metrics, [], [], []),
    ]
    page = write_report(runs, folder.path / "report", margin, found, sections)
    places = [f"Report: {page}", f"Model: {folder.model}" if _export(folder, result) else "No model was exported."]

    record = json.loads(comparison_json(result, None, found))
    record["reasons"].append(free)
    record |= {"step": result.tuned.settings.step, "split": sizes, "test": test and _test_record(test)}
    replace_file(folder.verdict, strict_json(record) + "\n")

    figures = [f"On the judging set: {describe_pairs(result)}", *map(table, _tables(result))]
    verdict = list(map(one_line, result.verdict.reasons))
    other = [part if isinstance(part, str) else table(part) for part in second]
    blocks = [first, figures, [*map(one_line, result.notes), *[free] * (not first)], other, verdict, places]
    return printable("\n\n".join("\n".join(lines) for lines in blocks if lines))


def _compare(folder: Path, margin: float) -> Comparison:
    return compare(read_evaluation(folder / "base"), read_evaluation(folder / "trained"), margin)


def _tables(result: Comparison) -> list[Table]:
    (_, *rows), *others = comparison_tables(result)
    return [[["", _START, _TRAINED, "change"], *rows], *others]


def _second_set(test: Comparison) -> list[str | Table]:
    change = test.verdict.accuracy_change
    moved = "fell" if change.high < 0 else "rose" if change.low > 0 else "did not clearly change"
    heading = f"On --data.test, which has no say in the verdict: {describe_pairs(test)}"
    return [heading, *_tables(test), f"Accuracy on this set {moved}.", *map(one_line, test.notes)]


def _test_record(test: Comparison) -> dict[str, object]:
    """Its figures, with no verdict that a script could take for the run's."""
    dropped = ("verdict", "reasons", "margin", "problems_needed", "free_alternative", "points", "frontier")
    return {key: value for key, value in json.loads(comparison_json(test)).items() if key not in dropped}


def _export(folder: Folder, result: Comparison) -> bool:
    if result.verdict.outcome is not Outcome.SHOWN:
        folder.clear_from("model")
        return False
    if not folder.model.is_dir():
        try:
            trained = replace(read_trained(folder.checkpoint, None), judged=result)
            export_model(trained, folder.model, adapter=False, dtype="float32", tolerance=_TOLERANCE)
        except UserError as error:
            command = f"lit-reason export {folder.checkpoint} --output={folder.model}"
            raise UserError(f"the saving is shown, but the export failed ({error}): run `{command}`") from error
    return True
