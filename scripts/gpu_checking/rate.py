"""The automatic learning rate in bf16 against float32's. Rounding is felt only on long replies."""

from pathlib import Path

from gpu_checking.tables import print_header, print_row, verdict
from tests.runs.long_replies import learning_rates

_MOST_RATIO = 2
_LEAST_RISE = 5  # or two rates that both stayed at the floor would agree


def compare(folder: Path, length: int, steps: int) -> list[str]:
    wide, narrow = (learning_rates(folder, length, precision, steps) for precision in ("32-true", "bf16-mixed"))
    ratios = [ours / theirs for ours, theirs in zip(narrow, wide, strict=True)]
    agrees = all(1 / _MOST_RATIO <= ratio <= _MOST_RATIO for ratio in ratios)
    rose = wide[-1] >= _LEAST_RISE * wide[0]
    return [f"{wide[0]:.1e} to {wide[-1]:.1e}", " ".join(f"{ratio:.2f}" for ratio in ratios), verdict(agrees and rose)]


def run(folder: Path, toy: bool) -> bool:
    title = f"The automatic rate. bf16's must be within a factor of {_MOST_RATIO} of float32's at every step."
    print_header(title, "Tokens a reply", "In float32", "bf16's against it, by step", "Verdict")
    passed = True
    for length in [1500] if toy else [50, 1500, 8000]:
        passed &= print_row([str(length)], compare, folder / str(length), length, 3 if toy else 8)
    return passed
