"""A prediction's run folder: which one it is, and the files in it."""

import json
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lit_reason.analysis.wording import counted
from lit_reason.errors import UserError
from lit_reason.predict.input_rows import InputRows
from lit_reason.predict.journal import Journal
from lit_reason.runs.flags import PACE
from lit_reason.storage.evaluation import what_changed
from lit_reason.storage.files import replace_file, replacing, require_version
from lit_reason.storage.ownership import require_own
from lit_reason.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

FORMAT_VERSION = 1  # of predictions.jsonl and of the files in predict/
COMMAND = "predict"
NOT_ASKED = "the row has no usable question"


def open_folder(output: Path, settings: dict[str, Any]) -> RunFolder:
    """The unfinished prediction with these settings, else a new folder. It is now held by this process."""
    text = json.dumps({"version": FORMAT_VERSION, **settings}, indent=2, default=str) + "\n"
    passed_over = []
    for folder in RunFolder(output).candidates():
        if not folder.hold():
            passed_over.append(f"{folder.path} is in use by another run")
        elif folder.claim():
            break
        elif folder.is_unfinished(COMMAND):
            if not (changes := _changes(folder, json.loads(text))):
                folder.id, passed_over = folder.status().get("id", folder.id), []
                break
            passed_over.append(f"{folder.path} is unfinished, but differs in {', '.join(changes)}")
    for reason in passed_over:
        log.warning(f"{reason}, so this prediction starts afresh.")
    if not _file(folder, "summary.json").exists():  # it is written first, so these predictions are not ours
        require_own(folder.predictions)
    folder.mark(COMMAND, finished=False)
    replace_file(_file(folder, "settings.json"), text)
    return folder


def _changes(folder: RunFolder, settings: dict[str, Any]) -> list[str]:
    path = _file(folder, "settings.json")
    if not path.exists() and not _file(folder, "replies.jsonl").exists():
        return []  # it was killed before it began
    try:
        stored = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{path} is missing or damaged: restore it, or choose another --output") from error
    version = stored.get("version")
    require_version(path, version, FORMAT_VERSION)
    for side in (stored, settings):  # earlier releases stored these too, so they are dropped here
        side["policy"] = {
            name: value for name, value in side.get("policy", {}).items() if f"--policy.{name}" not in PACE
        }
    content = what_changed(stored.pop("made_by", {}), settings.pop("made_by", {}))
    return [name for name in stored | settings if stored.get(name) != settings.get(name)] + list(content.values())


@contextmanager
def open_journal(folder: RunFolder, rows: int) -> Iterator[Journal]:
    path = _file(folder, "replies.jsonl")
    try:
        with path.open("a+b") as file:
            yield Journal(file, rows)
    except OSError as error:
        raise UserError(f"cannot write {path} ({error.strerror or error}): make room, and run this again") from error


def write_predictions(folder: RunFolder, rows: InputRows, journal: Journal) -> dict[str, Any]:
    """Write `predictions.jsonl` whole, and give the summary that is saved with it."""
    count = len(rows.questions.problems)
    errors: Counter[str | None] = Counter()
    with replacing(folder.predictions) as file:
        predictions = (rows.questions.prediction(row, journal) for row in range(count))
        for row, (prediction, line) in enumerate(rows.lines(predictions)):
            errors[NOT_ASKED if row in rows.questions.faults else prediction.error] += 1
            file.write(line.encode())
        summary = {"version": FORMAT_VERSION, "rows": count, "answered": errors.pop(None, 0), "errors": dict(errors)}
        summary |= asdict(journal.spent) | {"renamed_columns": rows.renamed}
        replace_file(_file(folder, "summary.json"), json.dumps(summary, indent=2) + "\n")
    return summary


def summary_text(summary: dict[str, Any]) -> str:
    rows, tokens = summary["rows"], summary["tokens"]
    return "\n".join(
        [
            f"Answered {summary['answered']:,} of {counted(rows, 'row')} in {counted(summary['prompts'], 'prompt')}, "
            f"with {summary['retries']:,} retried alone.",
            *(f"  {count:,} with no answer: {error}" for error, count in summary["errors"].items()),
            f"Tokens spent: {tokens:,} sampled ({tokens / rows:,.1f} a row; {summary['retry_tokens']:,} in retries) "
            f"and {summary['prompt_tokens']:,} in prompts.",
        ]
    )


def _file(folder: RunFolder, name: str) -> Path:
    return folder.path / COMMAND / name
