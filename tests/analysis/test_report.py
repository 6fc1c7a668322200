import base64
import os
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest

from lit_reason.analysis.comparison import compare
from lit_reason.analysis.examples import before_and_after
from lit_reason.analysis.runs import read_metrics, read_runs
from lit_reason.analysis.scaling import conclude_scaling
from lit_reason.cli import main
from lit_reason.errors import UserError
from lit_reason.storage.evaluation import read_evaluation

MARKUP = "</div><script>document.title = 'ran'</script><img src=x onerror=\"document.title = 'ran'\"> {{ 7 * 7 }} $a^$"
METRICS = """step,train/reward,train/entropy,budget/tokens,pass_ratio/simple,pass_ratio/hard,val/accuracy
0,,,,,,0.5
1,0.4,1.2,200,0.25,0.75,
2,0.6,1.1,190,0.5,0.5,0.6
"""


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def run(store, rows, tmp_path):
    """A training run with markup in every place that takes a user's or a model's text."""
    random = np.random.default_rng(0)
    words = {"response": f"Wait, {MARKUP}\ud800", "answer": MARKUP, "gold": MARKUP, "question": MARKUP}
    for step, tokens in ((0, 100), (2, 60)):
        made = rows(random.random((12, 4)) < 0.7, random.poisson(tokens, (12, 4)), 2, **words)
        store(f"<b>run/eval/step-{step:06}", {"<i>$a^$ 数": made}, step=step, policy=MARKUP)
    (tmp_path / "<b>run/metrics.csv").write_text(METRICS)
    return tmp_path / "<b>run"


@pytest.mark.filterwarnings("error")
def test_a_report_is_one_page_with_its_plots_and_text_stays_text(run):
    main(["report", str(run)])
    page = Page((run / "report/report.html").read_text(encoding="utf-8"))
    plots = {file.stem: file.read_bytes() for file in (run / "report").glob("*.png")}
    assert set(plots) == {"accuracy-tokens", "training", "length-bins", "reflection"}
    assert {base64.b64decode(source.removeprefix("data:image/png;base64,")) for source in page.sources} == {
        *plots.values()
    }
    assert not page.tags & {"script", "i", "link"}
    for said in (f"Wait, {MARKUP}\\ud800", "<b>run, step 0 (base) against <b>run, step 2", "Segment 2", "a proxy"):
        assert said in page.text


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_chromium_shows_a_script_as_text_even_without_the_pages_policy(run, tmp_path):
    main(["report", str(run)])
    path = run / "report/report.html"
    path.write_bytes(path.read_bytes().replace(b'http-equiv="Content-Security-Policy"', b""))
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom" + (" no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else "")
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}/b", path.as_uri()]
    shown = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout
    assert "<title>lit-reason: &lt;b&gt;run</title>" in shown
    assert MARKUP in Page(shown).text
    assert "script" not in Page(shown).tags


def test_several_runs_of_every_kind(store, rows, tmp_path):
    store("base/eval/step-000000", rows([1] * 200))
    store("brief/eval/step-000000", rows([1] * 200, 50), brief=True)
    store("unrelated/eval/step-000000", rows([0], question="Another?", response="On its own."))
    for n in (1, 2):
        store(f"curve/scale/{n}", rows([1] * 200, 100 / n, n))
    conclude_scaling(tmp_path / "curve", 0.1)
    (store("running/eval/step-000000", rows([1])) / "sums.jsonl").write_text("")
    (tmp_path / "running/metrics.csv").write_text(METRICS)
    folders = [str(tmp_path / name) for name in ("base", "brief", "unrelated", "curve", "running")]
    main(["report", *folders, f"--output={tmp_path}/new/out"])
    text = Page((tmp_path / "new/out/report.html").read_text(encoding="utf-8")).text
    for said in (
        "Saving shown: 50% fewer tokens, and accuracy is within 2 points.",
        "base and unrelated share no problem",
        "On its own.",
        "Recommendation: tiny at N = 2",
        "step-000000 is unfinished",
        "needs two or more samples",
    ):
        assert said in text


@pytest.mark.filterwarnings("error")
def test_any_task_is_reported_with_its_unscored_samples(store, rows, tmp_path):
    free = {"gold": "", "answer": "Dear customer, " * 500, "context": '[{"role": "system", "content": "Be kind."}]'}
    some = rows([[1, 0], [0, 0], [0, 0]], scored=[[True, True], [True, False], [False, False]], **free)
    for step in (0, 1):
        sets = {"some": some, "none": rows([[0, 0]] * 3, scored=False, **free)}
        store(f"run/eval/step-{step:06}", sets, step=step, task="support.is_kind")
    store("blank/eval/step-000000", rows([0] * 3, question="Another?", scored=False))
    store("blank/scale/1", rows([0] * 3, scored=False))
    main(["report", str(tmp_path / "blank"), str(tmp_path / "run")])
    text = Page((tmp_path / "run/report/report.html").read_text(encoding="utf-8")).text
    for said in ("task support.is_kind", "9 unscored samples", "unscored, 100 tokens", "Be kind.", "25.0%"):
        assert said in text
    assert "Gold answer: \n" not in text and "nan" not in text and text.count("Dear customer") < 200


def test_examples_show_the_worst_loss_with_its_whole_rollout(store, rows):
    base = read_evaluation(store("base", rows(np.ones((4, 2)))))
    tuned = read_evaluation(store("tuned", rows([[1, 1], [1, 1], [1, 1], [1, 0]], [10, 50, 60, 90], 2)))
    found = before_and_after(compare(base, tuned, 0.02))
    assert [rollouts[0][0].problem for rollouts in found.values()] == [2, 0, 3]
    (_, before), (_, after) = found["The largest loss of accuracy"]
    assert [(row.problem, row.correct) for row in before] == [(3, True)]
    assert [(row.problem, row.sample, row.correct) for row in after] == [(2, 1, True), (3, 1, False)]


def test_metrics_survive_a_resume_an_interruption_and_a_spreadsheet(tmp_path):
    path = tmp_path / "metrics.csv"
    path.write_bytes(b"\xef\xbb\xbfa,step,b\r\n,0,1\r\n5,2,nan\r\n3,1,\r\n\r\n6,2,x\r\n7,3")
    assert read_metrics(tmp_path) == {"a": {1: 3, 2: 6}, "b": {0: 1}}
    path.write_text("a;step\n1;1\n")
    with pytest.raises(UserError, match=r"is damaged.*step"):
        read_metrics(tmp_path)


def test_runs_of_one_name_are_told_apart(store, rows, tmp_path):
    folders = [store(f"{method}/seed-1/eval/step-000000", rows([1])).parents[1] for method in ("bcr", "grpo")]
    assert [run.name for run in read_runs([*folders, folders[0]])] == ["bcr/seed-1", "grpo/seed-1"]


def test_bad_input_is_one_line(store, rows, tmp_path, capsys):
    good = store("good", rows([1]))
    for arguments, message in (
        ([tmp_path / "missing"], "is not a folder"),
        ([tmp_path], "has no eval/"),
        ([good, f"--output={good}/settings.json"], "change --output"),
    ):
        with pytest.raises(SystemExit, match="2"):
            main(["report", *map(str, arguments)])
        assert message in capsys.readouterr().err
