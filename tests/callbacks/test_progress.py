import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tests.guesser import fit, save_guesser, save_problems
from tests.tiny import read_metrics


def read_until_closed(descriptor):
    data = b""
    with suppress(OSError), os.fdopen(descriptor, "rb", buffering=0) as screen:  # Linux ends it with an error
        while chunk := screen.read(4096):
            data += chunk
    return data.decode()


def test_the_bar_shows_stage_accuracy_and_tokens_even_in_a_terminal_of_no_stated_size(tmp_path, monkeypatch):
    model, problems = save_guesser(tmp_path / "model"), save_problems(tmp_path / "problems.jsonl", 20)
    screen, terminal = os.openpty()
    with ThreadPoolExecutor(1) as pool:
        shown = pool.submit(read_until_closed, screen)
        with os.fdopen(terminal, "w", encoding="utf-8") as stderr, monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", stderr)
            run = fit(model, problems, tmp_path / "run", data__val="holdout")
    step = read_metrics(run)[1]
    figures = f"accuracy {step['train/accuracy']:.1%}, {step['train/tokens_per_problem']:.1f} tokens/problem"
    frames = shown.result().split("\r")
    for stage in ("sample", "grade", "learn"):
        assert any(re.match(rf"step 1/2 \|.*, {stage}, {figures}", frame) for frame in frames)
    assert any(re.match(r"evaluation 0/\d+ \|", frame) for frame in frames)
    assert "step 1/2:" not in shown.result()  # the plain line is for logs
