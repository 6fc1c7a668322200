"""The manual's commands and Python examples run as they are printed, in order, with a toy in place of each model."""

import functools
import re
import shutil
import sys
from contextlib import chdir
from pathlib import Path

import pytest
from jsonargparse import ArgumentParser

import lit_reason
from lit_reason.cli import main
from lit_reason.data import sources
from lit_reason.data.benchmarks import BENCHMARKS
from tests.episodes import world
from tests.faulty_server import FaultyServer
from tests.guesser import save_chain
from tests.logs import entries
from tests.manual import PAGES, ROOT, Command, File, Python, examples, page_id
from tests.runs.sorter import save_rows
from tests.serve.running import with_command
from tests.tiny import byte_tokenizer

MEASUREMENTS = ("study.md", "performance.md")  # their commands need real data, so they are only parsed
GUIDES = [page for page in PAGES if page.name not in MEASUREMENTS and any(examples(page))]
ALL_RUN = ("agents.md", "deploying.md")  # toys can also run the commands of their shell blocks
HUB_MODEL = re.compile(r"\b(?:Qwen|HuggingFaceTB|hbx|deepseek-ai)/[\w.-]*\w")
ROWS = [{"question": f"What is {n} - {n} + 7?", "answer": "7"} for n in range(100)]
ANSWER = "Answer1: \\boxed{7}"
LOG = [entries.pair(row["question"], "It has 7.") for row in ROWS]

EVALUATING = ["--budget.eval_tokens=32", "--trainer.accelerator=cpu"]
TRAINING = [*EVALUATING, "--budget.tokens=24", "--data.prompts_per_step=4", "--rollout.group_size=4"]
FREE = ["--baselines.limits=[1]", "--baselines.problems_per_prompt=[]", "--baselines.allowance=1"]
LEARNING = ["--trainer.max_steps=4", "--trainer.val_check_interval=4", "--optim.lr=0.02", "--margin=0.3"]
NOT_PRUNED = ("--config", "--task.tools", "--task.environment")
TOY_SIZE = {
    "compress": [*TRAINING, *FREE, *LEARNING, "--general_instructions=false"],
    "fit": [*TRAINING, "--trainer.max_steps=1"],
    "check": [*TRAINING, "--check.prompts=1"],
    "baselines": [*EVALUATING, *FREE],
    "scale": [*EVALUATING, "--scale.problems_per_prompt=[1,2]", "--scale.budgets=[32]"],
    **dict.fromkeys(["validate", "test", "predict"], EVALUATING),
}


def save_toy(folder):
    """It says "hmm" a few times, and then answers 7."""
    follows = {"hmm\n": {"hmm\n": 0.75, ANSWER: 0.25}, ANSWER: {"<|end|>": 1.0}}
    save_chain(folder, {"hmm\n": 1.0}, follows)


def save_agent(folder):
    """The same, but a turn may end in a call of one of the guide's tools."""
    calls = [world.call("price", item="tea"), world.call("pour", litres=1)]
    follows = {"hmm\n": {"hmm\n": 0.46} | dict.fromkeys([ANSWER, *calls], 0.18)}
    follows |= {ending: {"<|end|>": 1.0} for ending in (ANSWER, *calls)}
    save_chain(folder, {"hmm\n": 1.0}, follows)
    Path(folder, "chat_template.jinja").write_text(world.TEMPLATE)


def runs(command, page):
    return page in GUIDES and (command.runs_anywhere or page.name in ALL_RUN)


def verify(*flags):
    """On a server that has the name in the command, and answers at once."""
    named = dict(flag.split("=", 1) for flag in flags if "=" in flag)
    with FaultyServer(
        lambda _: ANSWER, byte_tokenizer(words=[ANSWER]), models=[named.get("--sampler.model", "m")]
    ) as server:
        main(["verify", *flags, f"--sampler.urls={server.url}"])


def run_command(command, *flags):
    if command == "serve":
        return with_command(lambda caller, _: caller.ask("What is 3 + 4?"), *flags, *EVALUATING)
    if command == "verify":
        return verify(*flags)
    is_default = command == "compress" and not any(flag.startswith(NOT_PRUNED) for flag in flags)
    fewer = ["--methods.problems=8"] if is_default or "recommended" in flags else []
    try:
        main([command, *flags, *TOY_SIZE.get(command, []), *fewer])
    except SystemExit as stop:  # toys that were trained for one step may get any verdict
        may_be_unshown = command == "compare" or any(flag.startswith("--task.environment") for flag in flags)
        assert may_be_unshown and stop.code in (3, 4), f"lit-reason {command} {' '.join(flags)}"


def compress_a_toy(compress, *arguments, **named):
    fewer = [] if named.keys() & {"tools", "environment_factory"} else ["--methods.problems=8"]
    return compress(*arguments, **named, flags=[*TOY_SIZE["compress"], *fewer])


def run_python(code, scope):
    code = re.sub(r"max_steps=\d+", "max_steps=1", re.sub(r"tokens=\d+", "tokens=8", code))
    if address := re.search(r"http://127.0.0.1:8400/v1", code):
        served = ["--policy.name=my-model", *EVALUATING]
        with_command(lambda caller, _: exec(code.replace(address[0], caller.url), scope), *served)
    else:
        exec(code, scope)


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    """What the pages take for granted. A folder with a Hub model's name is found before the Hub is asked."""
    folder = tmp_path_factory.mktemp("desk")
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", list(sys.path))  # a command adds the working folder
        save_toy(Path("toy"))
        texts = (path.read_text("utf-8") for path in [*GUIDES, *ROOT.glob("configs/*.yaml")])
        for name in {name for text in texts for name in HUB_MODEL.findall(text)}:
            shutil.copytree("toy", name)
        Path("mine.csv").write_text("question,answer\n" + "".join(f"{row['question']},7\n" for row in ROWS))
        save_rows(Path("mine.jsonl"), ROWS)
        save_rows(Path("replies.jsonl"), [row | {"response": ANSWER} for row in ROWS])
        save_rows(Path("logs.jsonl"), LOG)
        shutil.copy("mine.csv", "orders.csv")
        for name in ("new.csv", "questions.csv"):
            Path(name).write_text("question\nWhat is 3 + 4?\n")
        mine = ["--policy.name=Qwen/Qwen3-1.7B", "--data.train=mine.csv", "--task=number"]
        run_command("compress", *mine, "--output=runs/mine")
        run_command("fit", "--config=lora", *mine, "--output=runs/a")
        shutil.copytree("runs/mine/model", "my-model")
    return folder


@pytest.fixture
def at_the_desk(desk, tmp_path, monkeypatch):
    shutil.copytree(desk, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(lit_reason, "compress", functools.partial(compress_a_toy, lit_reason.compress))
    parse = sources._parse
    monkeypatch.setattr(sources, "_parse", lambda name: parse("mine.csv" if name in BENCHMARKS else name))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # a name with no toy fails at once
    yield
    for module in tmp_path.glob("*.py"):
        sys.modules.pop(module.stem, None)


@pytest.mark.slow
@pytest.mark.parametrize("page", GUIDES, ids=page_id)
def test_the_examples_run(page, desk, at_the_desk):
    scope = {"__name__": "example"}
    if page.name == "agents.md":
        save_agent("Qwen/Qwen3-1.7B")
    for example in examples(page):
        match example:
            case File(name, text):
                with Path(name).open("a") as file:  # a page shows only a few rows of a file on the desk
                    file.write(text.replace("randint(1, 9)", "randint(1, 1)"))  # a toy cannot read its task
            case Python(code):
                run_python(code, scope)
            case Command(argv) if runs(example, page):
                outputs = [Path(flag.partition("=")[2]) for flag in argv if flag.startswith("--output=")]
                for output in outputs:
                    if (desk / output).exists():  # the page makes its own
                        shutil.rmtree(output)
                if argv[0] == "compress" and not outputs:  # a folder belongs to one run
                    shutil.rmtree("runs/compress", ignore_errors=True)
                run_command(*argv)
                assert all(output.exists() for output in outputs)


class Parsed(Exception):
    pass


@pytest.mark.slow
def test_the_other_commands_have_valid_flags(at_the_desk, monkeypatch):
    parse = ArgumentParser.parse_args

    def parse_and_stop(parser, *args, **options):
        with monkeypatch.context() as patch:  # a class's flags have a parser of their own
            patch.setattr(ArgumentParser, "parse_args", parse)
            parse(parser, *args, **options)
        raise Parsed

    monkeypatch.setattr(ArgumentParser, "parse_args", parse_and_stop)
    for page in PAGES:
        for example in examples(page):
            if isinstance(example, Command) and not runs(example, page):
                with pytest.raises(Parsed):
                    main(example.argv)
