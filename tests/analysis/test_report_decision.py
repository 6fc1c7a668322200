"""The report of a `compress` folder, whose requests have 20 prompt tokens, and replies that fall from 100 to 40."""

import json
import re

import numpy as np
import pytest

from lit_reason import compare
from lit_reason.cli import main
from tests.analysis.test_report import MARKUP, Page

PRICES = {"output_price": 10, "input_price": 5, "monthly_requests": 3e6, "hour_price": 30}
GOLDS = np.array(["sport", "<i>news", "art", "law"] * 100)


@pytest.fixture
def page_of(store, rows, tmp_path):
    def page_of(correct, *flags, prices=PRICES):
        words = {"gold": GOLDS, "response": MARKUP, "answer": MARKUP}
        named = {"task": "label", "policy": "org/<i>tiny"}
        store("judging/base", rows([1] * 400, **words), **named)
        store("judging/trained", rows(correct, 40, **words), **named)
        store("free/baselines/base", rows([1] * 20))
        store("free/baselines/forced_7", rows([0] * 20, 9), token_limit=7, force_answer=True)
        store("free/baselines/brief_sentence", rows([0] * 20, 50), brief_text="<i>Hurry.")
        state = {"config": {"margin": 0.05, "baselines": prices}, "seconds": {"run": 7200}}
        (tmp_path / "compress.json").write_text(json.dumps(state))
        main(["report", str(tmp_path), *flags])
        return (tmp_path / "report/report.html").read_text("utf-8")

    return page_of


def test_the_first_screen_has_the_money_and_text_stays_text(page_of):
    page = Page(page_of([1] * 400))
    first = page.text.partition("Did any kind of problem suffer?")[0]
    # A month costs 3 * (20 * 5 + 100 * 10), and 3 * 60 * 10 of it is saved. Two hours cost a thirtieth of that.
    for said in (
        "<i>tiny on sums: 60% fewer tokens",
        "Saved each month1,800",
        "of a bill of 3,300",
        "The run cost60.00",
        "pays back in 24.0 hours, or 100,000 requests",
        "2 ways to save tokens without training",
        "What was not",
    ):
        assert said in first
    assert "example" not in first and "forced_7" not in page.text
    assert "made to answer after 7 tokens" in page.text and "told “<i>Hurry.”" in page.text
    assert MARKUP in page.text and not page.tags & {"script", "i"}


def test_prices_that_are_only_examples_are_called_so(page_of):
    text = Page(page_of([1] * 400, "--output_price=4", prices={"output_price": 10})).text
    assert "Saved each month (example)240.00" in text and "in --monthly_requests, --input_price, --hour_price." in text


def test_no_money_is_counted_for_the_part_of_a_log_that_was_not_scored(page_of, tmp_path):
    page_of([1] * 400)
    (tmp_path / "judging/base/checks.json").write_text('{"version": 1, "unscored_traffic": 0.25}')
    main(["report", str(tmp_path)])
    assert "Saved each month1,350" in Page((tmp_path / "report/report.html").read_text("utf-8")).text


def test_each_slice_is_plotted_with_its_interval_and_a_loss_promises_no_money(page_of, tmp_path):
    html = page_of((GOLDS != "<i>news") | (np.arange(400) % 8 == 1))
    assert "Saved each monthNone shown" in Page(html).text and "pays back" not in html
    ticks = {float(label): float(x) for x, label in re.findall(r'<text x="([\d.]+)%"[^>]*>(.*?)<', html)}
    points, places = zip(*sorted(ticks.items()), strict=True)
    row = r'(?s)<span>([^<]*) <small>\(.*?"interval" x1="([\d.]+)%" x2="([\d.]+)%".*?<circle cx="([\d.]+)%"'
    drawn = {Page(name).text: np.interp(list(map(float, at)), places, points) for name, *at in re.findall(row, html)}
    verdict = compare(tmp_path).verdict
    changes = {"all problems": verdict.accuracy_change} | {each.name: each.accuracy_change for each in verdict.slices}
    assert drawn.keys() == changes.keys() and drawn["gold = <i>news"][2] == pytest.approx(-50, abs=0.2)
    for name, change in changes.items():
        assert drawn[name] == pytest.approx(100 * np.array([change.low, change.high, change.value]), abs=0.2)
