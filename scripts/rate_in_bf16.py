"""The automatic learning rate of each step in float32 and in bf16, on replies of a given length.

    python scripts/rate_in_bf16.py 50 1500 8000

The model is tiny and random, and has no stop token that it would draw, so every reply runs to its limit.
"""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.runs.long_replies import learning_rates


def main(lengths: list[int]) -> None:
    for length in lengths:
        with tempfile.TemporaryDirectory() as folder:
            rates = {kind: learning_rates(Path(folder), length, kind, steps=8) for kind in ("32-true", "bf16-mixed")}
        for kind, values in rates.items():
            print(f"{length:>6} tokens  {kind:<11}", *(f"{value:.2e}" for value in values))
        print(f"{'ratio':>20}      ", *(f"{narrow / wide:8.2f}" for wide, narrow in zip(*rates.values(), strict=True)))


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])))
