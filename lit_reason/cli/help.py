"""The flags that matter first. The full parser needs torch and Lightning, which take seconds to import."""

from lit_reason.recipes import shipped

_OTHERS = "baselines check fit validate test scale predict serve"
COMMANDS = _EVERY = f"compress {_OTHERS}"
_TRAINING, _EVALUATING, _USING = "compress check fit", "baselines validate test scale", "predict serve"
TRUST_CODE = "Let someone else's checkpoint, export or run name code to run and servers to use."
# (flag, the commands that show it, what it sets)
FLAGS = [
    ("--config", _EVERY, "A recipe or a YAML file. It may be repeated, and flags win over it."),
    ("--policy.name", _EVERY, "The model: a Hub id, a folder or a LoRA adapter."),
    ("--task", _EVERY, "math (the default), number, choice, label, exact, json, code, judge, agree or module.name."),
    ("--task.pass_score", f"{_TRAINING} {_EVALUATING}", "The score from which a reply counts as correct: 1."),
    ("--data.train", _TRAINING, "The problems to train on: a file, a Hub id or a benchmark's name."),
    ("--data.route", "compress baselines", "Of a log, take only this route, as `audit` names it."),
    ("--margin", "compress fit baselines scale", "The loss of accuracy that you accept, as a share: 0.02."),
    ("--time_limit", "compress", "A limit on the whole command, such as 45m or 8h. Training stops in time to judge."),
    ("--data.val", "compress", "The problems to choose a checkpoint and to judge on. By default some of --data.train."),
    ("--data.test", "compress", "Sets of other skills. Each is a slice of the verdict, and has no say in the saving."),
    ("--data.val", f"check fit {_EVALUATING}", "The problems to validate on. By default some of --data.train."),
    ("--data.test", "test", "The problems to test on. By default --data.val."),
    ("--data.predict", "predict", "The questions to answer."),
    ("--data.problems_per_prompt", f"check fit validate test {_USING}", "N, the problems that share a prompt: 1."),
    ("--host", "serve", "The address to listen on: 127.0.0.1. Keys go in the variable LIT_REASON_SERVE_KEYS."),
    ("--port", "serve", "The port to listen on: 8400. With 0 a free one is chosen."),
    ("--hold_ms", "serve", "How long a request waits for others to share its prompt: 100."),
    ("--data.prompts_per_step", "check fit", "The prompts of one step: 8."),
    ("--rollout.group_size", "check fit", "G, the rollouts of each prompt: 8."),
    ("--budget.tokens", "check fit", "The limit on a rollout's tokens in training. By default the median length."),
    ("--budget.eval_tokens", _OTHERS, "The limit on a rollout's tokens outside training: 32768."),
    ("--budget.eval_tokens", "compress", "The limit on a reply's tokens in evaluation. By default it is measured."),
    ("--budget.force_answer", f"validate test scale {_USING}", "Make a reply that meets that limit answer: false."),
    ("--policy.lora_rank", "check fit", "The rank of the LoRA adapter. 0, the default, trains every weight."),
    ("--optim.lr", "check fit", "The learning rate: 1e-6, or 1e-5 with LoRA."),
    ("--trainer.max_steps", "check fit", "The steps to train for: 500."),
    ("--check.prompts", "check", "How many of the run's prompts to sample: 16."),
    ("--eval.samples", _EVALUATING, "The rollouts of each prompt: 1."),
    ("--scale.models", "scale", "The models, checkpoints or run folders to measure."),
    ("--scale.problems_per_prompt", "scale", "The values of N: [1,2,3,4,5]."),
    ("--scale.budgets", "scale", "The limits on a rollout's tokens."),
    ("--baselines.prompts", "baselines", "Your own requests for brevity, to try beside ours."),
    ("--baselines.hour_price", "compress baselines", "The price of an hour of training, for the payback."),
    ("--baselines.output_price", "compress baselines", "The price of a million sampled tokens, for the payback."),
    ("--baselines.monthly_requests", "compress", "The requests that you serve in a month, for the report."),
    ("--output", f"fit {_EVALUATING} predict", "The run folder. If it is taken, a number is added."),
    ("--output", "compress", "The folder for all results: runs/compress. The same command goes on in it."),
    ("--ckpt_path", _OTHERS, "A checkpoint to start from, or `last` or `best` in --output."),
    ("--trust_code", _EVERY, TRUST_CODE),
]


def short_help(command: str, summary: str) -> str:
    lines = [f"  {flag:<30}{text}" for flag, commands, text in FLAGS if command in commands.split()]
    more = "--help=all lists every flag, and --print_config shows the settings that a command would use."
    recipe_names = f"Recipes: {', '.join(shipped())}."
    return "\n".join([f"usage: lit-reason {command} [FLAGS]: {summary}", "", *lines, "", recipe_names, more])
