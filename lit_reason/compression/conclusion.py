"""From the finished evaluations to the verdict, the report, the export and the closing text."""

import json
from dataclasses import dataclass
from pathlib import Path

from lit_reason.analysis.folders import judged_strength
from lit_reason.analysis.report import PAGE
from lit_reason.analysis.wording import strict_json
from lit_reason.compression.candidate import hand_over
from lit_reason.compression.findings import read_findings
from lit_reason.compression.folder import Folder
from lit_reason.exporting.serving import serving_text
from lit_reason.exporting.trained import read_trained
from lit_reason.storage.files import replace_file
from lit_reason.terminal import printable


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


def conclude(folder: Folder, margin: float, notes: list[str], sizes: dict[str, int]) -> str:
    """Gives the closing text. verdict.json is written last, so all the rest is there once it is."""
    findings = read_findings(folder.path, margin, training=notes)
    page = findings.write_report(folder.path / "report")
    model = "No model was exported."
    if hand_over(folder, findings.result):
        trained = read_trained(folder.checkpoint, None, folder.trust, judged_strength(folder.path) or 1.0)
        model = f"Model: {folder.model}\n\n{serving_text(trained, folder.model, folder.path, judged=True)}"
    replace_file(folder.verdict, strict_json(findings.record() | {"split": sizes}) + "\n")
    return printable(f"{findings.text()}\n\nReport: {page}\n{model}")
