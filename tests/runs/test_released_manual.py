"""The Python examples of the released manual still run. Only names of models, sizes and the port are changed."""

import json
import re
import runpy
from pathlib import Path

import pytest

from tests.guesser import save_chain
from tests.runs.sorter import mail, save_rows, save_sorter
from tests.serve.running import with_command
from tests.tiny import lit_reason, read_metrics

MANUAL = (Path(__file__).parents[1] / "fixtures/released-manual.txt").read_text("utf-8")
EXAMPLES = dict(re.findall(r"^## (.+?)\n\n```python\n(.*?)```", MANUAL, re.DOTALL | re.MULTILINE))
SMALL = ["--trainer.max_steps=2", "--data.prompts_per_step=2", "--budget.eval_tokens=24", "--baselines.allowance=1"]
SMALL += ["--trainer.accelerator=cpu"]
AT_TOY_SIZE = {"task=is_right": f"task=is_right, flags={[*SMALL, '--margin=0.5', '--methods.problems=8']}"}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def run(names, changes):
    """Run the examples as one script, and give its variables."""
    code = "\n".join(EXAMPLES[name] for name in names)
    for old, new in changes.items():
        assert old in code
        code = code.replace(old, new)
    Path("script.py").write_text(code)
    return runpy.run_path("script.py", run_name="__main__")


def save_sevens(folder, ending="7"):
    """It may muse, and then answers 7."""
    musing = {"hmm ": 0.5, ending: 0.5}
    return str(save_chain(Path(folder), musing, {"hmm ": musing, ending: {"<|end|>": 1.0}}))


def fit_on_mail(*flags):
    save_rows(Path("mail.jsonl"), [row | {"ground_truth": "spam"} for row in mail(4)])
    sizes = ["--trainer.max_steps=1", "--data.prompts_per_step=4", "--budget.tokens=8", "--trainer.accelerator=cpu"]
    model = save_sorter(Path("sorter"))
    lit_reason("fit", *sizes, *flags, policy__name=model, data__train="mail.jsonl", data__val="null", output="run")
    return read_metrics("run")[-1]


def test_every_example_is_run_below():
    own = Path(__file__).read_text("utf-8")
    assert len(EXAMPLES) == 9
    assert all(f'"{name}"' in own for name in EXAMPLES)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model", "changes"),
    [
        ("README.md 1", "Qwen/Qwen3-1.7B", {}),
        ("compress.md 1", "HuggingFaceTB/SmolLM2-135M-Instruct", {"for b in range(30)": "for b in [7 - a]"}),
    ],
)
def test_compress(name, model, changes):
    Path("mine.csv").write_text("question,answer\n" + "".join(f"What is {n} - {n} + 7?,7\n" for n in range(30)))
    result = run([name], {model: save_sevens("sevens")} | AT_TOY_SIZE | changes)["result"]
    verdict = json.loads((result.folder / "verdict.json").read_text())
    assert verdict["base"]["accuracy"]["value"] == 1
    assert verdict["verdict"] == result.verdict
    assert (result.model is not None) == (result.verdict == "shown")


@pytest.mark.slow
def test_a_trainer_of_ones_own():
    sizes = {"max_steps=300": "max_steps=2", "max_steps=100": "max_steps=1", "=4096": "=8", "=8192": "=8"}
    found = run(["python.md 1", "python.md 2"], {"Qwen/Qwen3-1.7B": str(save_sorter(Path("sorter")))} | sizes)
    assert type(found["model"].trainer.optimizers[0]).__name__ == "SGD"
    assert 0 < read_metrics("runs/validate")[-1]["val/accuracy"] < 1
    assert len([name for name in read_metrics("runs/fit-2")[-1] if name.startswith("reward/")]) >= 3


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("your-own-task.md 1", "my_rewards.is_right"),
        ("your-own-task.md 1", "my_rewards.compute_score"),
        ("your-own-task.md 2", "my_tasks.LastWord"),
    ],
)
def test_a_task_of_ones_own(name, task):
    Path(task.partition(".")[0] + ".py").write_text(EXAMPLES[name])
    assert 0.2 < fit_on_mail(f"--task={task}")["train/accuracy"] < 0.8  # the model guesses between two labels


def test_a_reward_term_of_ones_own():
    Path("my_reward.py").write_text(EXAMPLES["configuration.md 1"])
    term = ["--reward.terms+=my_reward.NoWaiting", "--reward.terms.weight=0.1", "--reward.terms.word=am"]
    metrics = fit_on_mail("--task=exact", "--data.answer_column=label", *term)
    [value] = [value for name, value in metrics.items() if "waiting" in name.lower()]
    assert -0.1 - 1e-6 <= value < -0.08  # both labels hold "am", and few replies are cut before theirs


def test_the_predictor(capsys):
    save_sevens("my-model", ending="Answer1: \\boxed{7}")
    run(["deploying.md 1"], {})["predictor"].close()
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["7", "7"]


def test_a_caller_of_the_gateway():
    def call(caller, _):
        return run(["deploying.md 2"], {"http://127.0.0.1:8400/v1": caller.url})["reply"]

    model = save_sevens("my-model", ending="Answer1: \\boxed{7}")
    reply = with_command(call, policy__name=model, data__problems_per_prompt=3)
    assert reply.choices[0].message.content.endswith("\\boxed{7}")
