"""Teach a small agent a look-up task, and put it through `compress`. See docs/agents.md.

    python scripts/small_agent.py --seeds 0 1 2 --output=runs/agent

The same command goes on after an interruption. Other flags go to `compress`.
"""

import argparse
import json
from pathlib import Path

from studying.agent import teach
from studying.wiki import Walk

import lit_reason
from lit_reason.analysis.verdict import Outcome
from lit_reason.cli import main as run_command
from lit_reason.terminal import table

_PROBLEMS = 3000
_FLAGS = (
    "--task=number",
    "--task.environment=studying.wiki.Wiki",
    "--task.max_turns=8",
    "--general_instructions=false",  # it knows no other words
    "--trainer.accelerator=cpu",
    "--trainer.enable_progress_bar=false",
    "--sampler.max_rollouts=256",
    "--sampler.merge=false",  # weights this small gain nothing from a prepacked copy
    "--policy.lora_rank=0",
    "--data.prompts_per_step=24",  # the recipe's own, which the settings for a CPU would lower
    "--trainer.max_steps=48",
)


def result_row(seed: int, run: Path) -> list[str]:
    result = lit_reason.compare(run)
    figures = result.as_dict()
    episodes = figures["episodes"]

    def both(form: str, base: dict[str, float], tuned: dict[str, float]) -> str:
        return f"{base['value']:{form}} to {tuned['value']:{form}}"

    return [
        str(seed),
        result.outcome,
        both(".1f", figures["base"]["tokens_per_problem"], figures["tuned"]["tokens_per_problem"]),
        both(".1%", figures["base"]["accuracy"], figures["tuned"]["accuracy"]),
        both(".3f", episodes["turns"]["base"], episodes["turns"]["tuned"]),
        f"{episodes['cost_of_1000']['ratio']['value'] - 1:+.0%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--output", type=Path, default=Path("runs/agent"))
    parser.add_argument("--teaching-steps", type=int, default=1500)
    args, flags = parser.parse_known_args()
    model, problems = args.output / "model", args.output / "walks.jsonl"
    if not (model / "tokenizer.json").exists():
        teach(model, args.teaching_steps)
    if not problems.exists():
        problems.write_text("".join(json.dumps(Walk.drawn(wiki).row) + "\n" for wiki in range(_PROBLEMS)))
    rows = [["seed", "verdict", "tokens", "solved", "turns", "cost"]]
    for seed in args.seeds:
        run = args.output / f"seed-{seed}"
        own = f"--policy.name={model}", f"--data.train={problems}", f"--seed_everything={seed}", f"--output={run}"
        try:
            run_command(["compress", *_FLAGS, *own, *flags])
        except SystemExit as end:
            if end.code not in [outcome.value for outcome in Outcome]:
                raise
        rows.append(result_row(seed, run))
    print(table(rows))


if __name__ == "__main__":
    main()
