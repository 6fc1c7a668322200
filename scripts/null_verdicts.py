"""Count the verdicts of `compress` over runs in which training changes nothing. None of them should be "shown".

    python scripts/null_verdicts.py --policy.name=MODEL --data.train=FILE [--runs=20] [more flags of compress]

Each run has its own seed and a learning rate of 0. The exit code is 1 if more than one run in twenty is "shown".
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

from lit_reason import compress
from lit_reason.errors import UserError

CHEAP = ["--optim.lr=0", "--trainer.max_steps=1", "--baselines.allowance=1", "--trainer.enable_progress_bar=false"]


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--output", help="A folder to keep the runs in. By default they are thrown away.")
    own, flags = parser.parse_known_args(argv)
    counts = Counter(shown=0, worse=0, inconclusive=0)
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(own.runs):
            folder = Path(own.output or scratch, f"seed-{seed}")
            result = compress(output=folder, flags=[*CHEAP, *flags, f"--seed_everything={seed}"])
            counts[result.verdict] += 1
            found = json.loads((result.folder / "verdict.json").read_bytes())
            accuracy, tokens = found["accuracy_change"]["value"], found["token_ratio"]["value"]
            print(f"seed {seed}: {result.verdict}, accuracy {accuracy:+.1%}, tokens {tokens - 1:+.1%}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.items()), f"in {own.runs} runs")
    return int(counts["shown"] > own.runs / 20)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
