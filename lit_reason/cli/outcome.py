"""What `fit`, `validate` and `test` print when they end."""

from lit_reason.analysis.evaluation import evaluation_folders, read_evaluation, read_first_and_last
from lit_reason.analysis.metrics import headline, summary_text
from lit_reason.storage.run_folder import RunFolder
from lit_reason.terminal import printable, table


def outcome_text(run: RunFolder, trained: bool) -> str:
    where = printable(f"Saved in {run.path}")
    if not evaluation_folders(run.path):
        return where
    return f"{_before_and_after(run) if trained else summary_text(read_evaluation(run.path))}\n\n{where}"


def _before_and_after(run: RunFolder) -> str:
    first, last = read_first_and_last(run.path)
    before, after = headline(first), headline(last)
    rows = [["", f"step {first.settings.step}", f"step {last.settings.step}", "change"]]
    names = [name for name in last.sets if name in first.sets]
    for prefix in ["", *(f"{name}/" for name in names if len(names) > 1)]:
        old, new = before[f"{prefix}accuracy"], after[f"{prefix}accuracy"]
        rows.append([f"{prefix}accuracy", f"{old:.1%}", f"{new:.1%}", f"{100 * (new - old):+.1f} points"])
        old, new = before[f"{prefix}tokens_per_problem"], after[f"{prefix}tokens_per_problem"]
        rows.append([f"{prefix}tokens per problem", f"{old:.1f}", f"{new:.1f}", f"{new / old - 1:+.1%}" if old else ""])
    settings = last.settings
    size = f"{sum(settings.sets.values())} problems x {settings.samples} samples, N = {settings.problems_per_prompt}"
    return f"Validation: {size}\n{table(rows)}"
