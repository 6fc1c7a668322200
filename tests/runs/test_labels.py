"""`--task=label`, from a file of tickets to an export."""

from pathlib import Path

import pytest
import yaml

from lit_reason import Predictor
from lit_reason.grading.prompt_format import PromptEncoder
from lit_reason.storage.evaluation import read_evaluation
from tests.guesser import fit
from tests.runs.sorter import save_rows, save_sorter
from tests.tiny import lit_reason


@pytest.mark.slow
def test_every_command_asks_with_the_same_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = save_sorter(tmp_path / "sorter")
    for name, labels in {"train": ["Spam", "Ham"], "val": ["Spam", "Scam"], "later": ["Ham"]}.items():
        rows = [{"text": f"Mail {name} {n}", "label": labels[n % len(labels)]} for n in range(8)]
        save_rows(Path(f"{name}.jsonl"), rows)
    asked = set()
    encode = PromptEncoder.encode

    def record(self, chat):
        if (said := chat.messages[-1]["content"]).startswith("Mail"):
            asked.add(said.partition("\n\n")[2])
        return encode(self, chat)

    monkeypatch.setattr(PromptEncoder, "encode", record)
    fit(model, "train.jsonl", "run", task="label", data__val="val.jsonl", trainer__max_steps=1)
    lit_reason("fit", output="run", ckpt_path="last", trainer__max_steps=2)
    lit_reason("validate", ckpt_path="run/checkpoints/last.ckpt", data__val="later.jsonl", output="later")
    lit_reason("export", "run", output="model")
    with Predictor("model") as predictor:
        answers = {each.answer for each in predictor.predict([f"Mail new {n}" for n in range(16)])}

    assert asked == {"Answer with one of these labels: Ham, Scam, Spam."}
    assert answers == {"Ham", "Spam"}
    assert read_evaluation("later").settings.task == read_evaluation("run").settings.task
    assert yaml.safe_load(Path("model/lit_reason.yaml").read_text())["task"]["args"] == {
        "labels": ["Ham", "Scam", "Spam"]
    }
