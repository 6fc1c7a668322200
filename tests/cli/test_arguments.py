import pytest

from lit_reason.cli.arguments import prepare
from lit_reason.errors import UserError
from lit_reason.recipes import shipped


@pytest.mark.parametrize(
    ("given", "prepared"),
    [
        (["--optim.lr", "1e-3", "--reward.wrong", "-1"], ["--optim.lr=1e-3", "--reward.wrong=-1"]),
        (["--rollout.group_size=4.0", "--reward.beta=None"], ["--rollout.group_size=4", "--reward.beta=null"]),
        (["--output=1.0", "--prompt.instruction", "a = b"], ["--output=1.0", "--prompt.instruction=a = b"]),
        (["--print_config", "--output", "x", "-h"], ["--print_config", "--output=x", "-h"]),
    ],
)
def test_flags_are_written_one_way(given, prepared):
    assert prepare(given) == prepared


def test_config_files_come_first_and_in_their_order():
    lora, bcr = shipped()["lora"], shipped()["bcr"]
    flags = prepare(["--optim.lr=1", "--config", "lora", "-c", "bcr.yaml"])
    assert flags == [f"--config={lora}", f"--config={bcr}", "--optim.lr=1"]


def test_a_file_wins_over_a_recipe_but_a_folder_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bcr.yaml").touch()
    (tmp_path / "lora").mkdir()
    assert prepare(["--config=bcr.yaml", "--config=lora"]) == ["--config=bcr.yaml", f"--config={shipped()['lora']}"]


def test_an_unknown_recipe_lists_the_known_ones():
    with pytest.raises(UserError, match=r"neither a file nor a recipe: choose from .*qlora"):
        prepare(["--config=qlura"])


@pytest.mark.parametrize(
    ("text", "message"), [("a: [1", "cannot be read as YAML"), ("# lit-reason settings, format 2\n", "has a newer")]
)
def test_a_broken_or_newer_file_is_named(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=rf"mine\.yaml {message}"):
        prepare([f"--config={tmp_path / 'mine.yaml'}"])


def test_a_config_comes_after_those_that_it_extends(tmp_path):
    (tmp_path / "shared.yaml").write_text("extends: lora\nmargin: 0.1")
    (tmp_path / "mine.yaml").write_text("extends: [bcr, shared.yaml]\ntask: number")
    layers = [shipped()["bcr"], shipped()["lora"], "margin: 0.1\n", "task:\n  name: number\n"]
    assert prepare([f"--config={tmp_path / 'mine.yaml'}"]) == [f"--config={layer}" for layer in layers]


@pytest.mark.parametrize(
    ("bases", "message"), [("mine.yaml", "extends itself"), ("[lura]", "extends lura, which is neither"), ("3", "list")]
)
def test_a_bad_extends_is_named(tmp_path, bases, message):
    (tmp_path / "mine.yaml").write_text(f"extends: {bases}")
    with pytest.raises(UserError, match=message):
        prepare([f"--config={tmp_path / 'mine.yaml'}"])
