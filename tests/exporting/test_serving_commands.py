"""The commands that an export prints, as a shell reads them."""

import json
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from lit_reason import export
from lit_reason.exporting.serving import Serving, serving_text
from lit_reason.exporting.trained import read_trained
from lit_reason.storage.trust import Trust

RELEASED = Path(__file__).parents[1] / "fixtures/released"
PROGRAMS = "vllm python llama-server OLLAMA_NEW_ENGINE=1 ollama lit-reason vllm curl"
AWKWARD = 'it\'s $(echo ran) `echo ran`; "é" \\ \x1b[2J\x85\n```'


@pytest.fixture
def trained(monkeypatch):
    monkeypatch.chdir(RELEASED)
    return read_trained(Path("fit/checkpoints/last.ckpt"), None, Trust(), strength=0.5)


def words_of(line):
    printed = subprocess.run(["sh", "-c", f"printf '%s\\0' {line}"], capture_output=True, encoding="utf-8", check=True)
    return printed.stdout.split("\0")[:-1]


def test_a_users_text_and_paths_stay_text(trained):
    trained.encoder.wording.instruction = AWKWARD
    lines = serving_text(trained, Path("-my $(model)"), Path("a run;")).splitlines()
    commands = [words_of(line) for line in lines if line.startswith("  ")]
    assert " ".join(words[0] for words in commands) == PROGRAMS
    assert commands[0][:3] == ["vllm", "serve", "./-my $(model)"]
    assert commands[5][1:] == ["export", "a run;", "--adapter", "--strength=0.5", "--output=-my $(model)-adapter"]
    assert json.loads(commands[-1][-1])["messages"][0] == {"role": "system", "content": AWKWARD}


def test_the_context_holds_twice_the_longest_prompt_and_a_whole_reply(trained):
    trained.config["budget"]["eval_tokens"] = 4000
    next(iter(trained.validation.sets.values())).append(replace(trained.replies[0], prompt_tokens=700, prompt_size=2))
    for window, context in ((32768, "7168"), (5000, "5000")):
        trained.source.config.max_position_embeddings = window
        words = shlex.split(Serving(trained).vllm(Path())[0])
        assert words[words.index("--max-model-len") + 1] == context


def test_no_command_is_given_that_would_serve_another_model(trained):
    in_4_bits = replace(trained, settings=replace(trained.settings, nf4=True))
    assert "--enable-lora" not in serving_text(in_4_bits, Path("model"), Path("run"))
    trained.config["task"]["tools"] = "mine.tools"
    assert "ollama" not in serving_text(trained, Path("model"), Path("run"))


def test_the_files_that_a_cards_commands_name_are_there(tmp_path, monkeypatch):
    monkeypatch.chdir(RELEASED)
    export("compress", output=str(tmp_path / "out"))
    card = (tmp_path / "out/README.md").read_text()
    assert "\nollama create model-short --file Modelfile" in card and "\nlit-reason verify RUN --sampler.urls=" in card
    assert "--output=ADAPTER --base=BASE\nvllm serve BASE --enable-lora" in card
    assert "PARAMETER temperature 0.6\n" in (tmp_path / "out/Modelfile").read_text()
