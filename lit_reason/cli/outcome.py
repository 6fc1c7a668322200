"""What `fit`, `validate` and `test` print when they end."""

from lit_reason.analysis.metrics import headline, summary_text
from lit_reason.analysis.wording import measure_of
from lit_reason.storage.evaluation import (
    Evaluation,
    describe_changes,
    evaluation_folders,
    read_first_and_last,
    what_changed,
)
from lit_reason.storage.run_folder import RunFolder
from lit_reason.terminal import printable, table


def outcome_text(run: RunFolder, trained: bool) -> str:
    where = printable(f"Saved in {run.path}")
    if not evaluation_folders(run.path):
        return where
    first, last = read_first_and_last(run.path)
    # A resumed run may have changed its validation, and then the two columns would not be alike.
    alike = trained and set(describe_changes(first.settings, last.settings)) == {"step"}
    alike = alike and not what_changed(first.settings.made_by, last.settings.made_by)
    return f"{_before_and_after(first, last) if alike else summary_text(last)}\n\n{where}"


def _before_and_after(first: Evaluation, last: Evaluation) -> str:
    before, after = headline(first), headline(last)
    measure = measure_of(last.settings.task)
    rows = [["", f"step {first.settings.step}", f"step {last.settings.step}", "change"]]
    for prefix in ["", *(f"{name}/" for name in last.sets if len(last.sets) > 1)]:
        old, new = before[f"{prefix}accuracy"], after[f"{prefix}accuracy"]
        rows.append([prefix + measure, f"{old:.1%}", f"{new:.1%}", f"{100 * (new - old):+.1f} points"])
        old, new = before[f"{prefix}tokens_per_problem"], after[f"{prefix}tokens_per_problem"]
        rows.append([f"{prefix}tokens per problem", f"{old:.1f}", f"{new:.1f}", f"{new / old - 1:+.1%}" if old else ""])
    settings = last.settings
    size = f"{sum(settings.sets.values())} problems x {settings.samples} samples, N = {settings.problems_per_prompt}"
    return f"Validation: {size}\n{table(rows)}"
