"""Test the papers' claims on a miniature, through `fit`, `validate`, `scale` and `compare`. See docs/study.md.

    python scripts/study.py --seeds=0,1,2 --output=runs/study
    python scripts/study.py --seeds=0 --recipes=bcr,deepcompress --output=runs/study
    python scripts/study.py --seeds=100,101 --tune --output=runs/tuning

The same command goes on after an interruption, and more seeds or recipes may be added to a folder later.
"""

import argparse
import os
import sys
from pathlib import Path

from studying.arms import ARMS, BASE
from studying.folder import Study
from studying.workers import run_all

from lit_reason.errors import UserError, require


def numbers(text: str) -> list[int]:
    return [int(word) for word in words(text)]


def words(text: str) -> list[str]:
    return list(dict.fromkeys(text.strip("[]").replace(",", " ").split()))


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--seeds", type=numbers, default=[0, 1, 2], help="default: 0,1,2")
    add("--recipes", type=words, default=list(ARMS), help=f"default: {','.join(ARMS)}")
    add("--output", type=Path, default=Path("runs/study"))
    add("--tune", action="store_true", help="run each arm's three trials, on other held-out problems")
    add("--jobs", type=int, default=min(os.cpu_count() or 1, 8), help="runs at once, each on one thread")
    add("--teaching-steps", type=int, default=4500)
    add("--training-tokens", type=int, default=120_000, help="sampled by each arm")
    add("--problems-per-level", type=int, default=100, help="held out, at each of five levels")
    args = parser.parse_args(argv)
    unknown = [name for name in args.recipes if name not in ARMS]
    require(not unknown, f"there is no recipe {', '.join(unknown)}: choose --recipes from {','.join(ARMS)}")
    require(args.seeds and all(0 <= seed < 2**32 for seed in args.seeds), "--seeds must list numbers, such as 0,1,2")
    for name in ("jobs", "teaching_steps", "training_tokens", "problems_per_level"):
        require(getattr(args, name) >= 1, f"--{name.replace('_', '-')} must be 1 or more")
    return args


def main(argv: list[str]) -> None:
    args = parse(argv)
    split = "tune" if args.tune else "test"
    study = Study(args.output.resolve(), split, args.teaching_steps, args.training_tokens, args.problems_per_level)
    chosen = [ARMS[name] for name in args.recipes if name != BASE]
    arms = [ARMS[BASE], *(trial for arm in chosen for trial in (arm.trials() if args.tune else [arm]))]
    with study.opened():
        run_all(study, arms, args.seeds, args.jobs)
        from studying.summary import summarise  # after the runs: it imports the plotting libraries

        print(f"\n{summarise(study)}\n\nSaved in {study.folder}")


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("stopped: the same command goes on from here", file=sys.stderr)
        sys.exit(130)
