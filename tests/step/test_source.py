import json
import shutil

import pytest

from lit_reason.errors import UserError
from lit_reason.model.source import read_source


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def change(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.parametrize(("named", "expected"), [([258, 5], {257, 258, 5}), (0, {257, 0}), (None, {257, 9})])
def test_stop_ids_come_from_the_tokenizer_and_the_generation_config_or_else_the_config(folder, named, expected):
    change(folder / "config.json", eos_token_id=9)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": named}))
    assert read_source(str(folder)).stop_ids == expected


def test_a_home_folder_that_the_shell_did_not_expand(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    source = read_source("~/model")
    assert (source.base, source.context_window) == (str(folder), 2048)


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("config.json", "{", "cannot read the model"),
        ("tokenizer.json", "{}", "cannot read the model"),
        ("config.json", '{"model_type": "t5"}', "causal language model"),
        ("config.json", '{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}', "custom code"),
        ("run.json", "{}", "--ckpt_path"),
    ],
)
def test_a_folder_that_is_no_usable_model_is_refused(folder, file, text, message, capsys):
    (folder / file).write_text(text)
    with pytest.raises(UserError, match=message):
        read_source(str(folder))
    assert not capsys.readouterr().out  # no question was asked
