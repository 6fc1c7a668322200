import json
import shlex
import socket

import pytest
import yaml

from lit_reason import audit
from lit_reason.cli import main
from lit_reason.data.logs import spending
from lit_reason.errors import UserError
from tests.logs.entries import pair, save

ESSAY = "Dear Sam, thank you for your letter, which came this morning."


@pytest.fixture
def log(tmp_path):
    rows = [pair(f"Ticket {n}", "billing", (100, 1000, 990), system="Sort <b>it</b>.") for n in range(8)]
    rows += [pair("Ticket 8", None, (100, 8000, 8000), "length", system="Sort <b>it</b>.", reasoning="Wait, no. " * 99)]
    rows += [pair("Reply to Sam", ESSAY, (2000, 30000, 20000), system="Draft it.")]
    rows[-1]["response"]["usage"]["prompt_tokens_details"] = {"cached_tokens": 1500}
    return save(tmp_path / "my log.jsonl", rows)


def test_totals_worked_by_hand(log):
    found = audit(log, input_price=2, output_price=10).as_dict()
    names = ("requests", "prompt_tokens", "completion_tokens", "thinking_tokens", "cut", "looping", "cost")
    # 9 * 100 + 2,000 prompt tokens at 2, and 8 * 1,000 + 8,000 + 30,000 written ones at 10.
    assert [found[name] for name in names] == pytest.approx([10, 2900, 46000, 35920, 1, 1, 0.0058 + 0.46])
    assert found["costs"] == pytest.approx({"prompts": 0.0058, "thinking": 0.3592, "replies": 0.1008})
    assert found["tail"] == {"median": 1000, "p99": 30000, "longest_tenth": 30000 / 46000}
    drafting, sorting = found["routes"]
    assert [sorting[name] for name in names] == pytest.approx([9, 900, 16000, 15920, 1, 1, 0.1618])
    assert (drafting["scorable"], sorting["scorable"]) == pytest.approx((0, 8 / 9))
    assert (found["start_with"], found["notes"]) == (sorting["name"], [])
    cached = audit(log, input_price=2, output_price=10, cached_price=0.5).as_dict()
    assert cached["costs"]["prompts"] == pytest.approx((1400 * 2 + 1500 * 0.5) / 1e6)
    assert "cost" not in audit(log).as_dict()


def test_what_the_log_does_not_count_is_called_an_estimate(tmp_path):
    uncounted = pair("q" * 40, "a" * 20, None, reasoning_content="t" * 60)
    inline = pair("q", f"<think>{'t' * 15}</think>{'a' * 10}", (5, 100, 0))
    for row, counts, note in ((uncounted, (10, 20, 15), "are estimates"), (inline, (5, 100, 75), "is an estimate")):
        bill = audit(save(tmp_path / "log.jsonl", [row]))
        assert (bill.total.prompt_tokens, bill.total.completion_tokens, bill.total.thinking_tokens) == counts
        assert note in str(bill)


def test_a_table_from_a_spreadsheet(tmp_path):
    lines = [
        "Prompt;Response;Prompt Tokens;Completion Tokens",
        "Tea?;Yes;1.200;3 400",
        "Any milk;No;;7",
        "Total;;1.200;3407",
    ]
    total = audit(save(tmp_path / "log.csv", lines)).total
    assert (total.requests, total.prompt_tokens, total.completion_tokens, total.estimated) == (2, 1202, 3407, 1)


def test_a_long_reply_is_no_loop(tmp_path):
    records = json.dumps([{"id": n**7, "city": f"{n**9:x}", "state": "checked and found in order"} for n in range(99)])
    counting = "".join(f"Step {n}: I check the sum again. " for n in range(99))
    for text, looping in ((records, 0), (spending.__doc__ * 40, 1), (counting, 1)):
        assert audit(save(tmp_path / "log.jsonl", [pair("Go", text, ending="length")])).total.looping == looping


def test_too_many_routes_lose_no_token_and_not_the_largest(tmp_path, monkeypatch):
    monkeypatch.setattr(spending, "_MOST_ROUTES", 3)
    rows = [pair("Hi", "Yes", (1, 2, 1), system=f"The user is number {n}.") for n in range(30)]
    found = audit(save(tmp_path / "log.jsonl", [*rows, pair("Hi", "Yes", (1, 500, 1)), *rows])).as_dict()
    assert len(found["routes"]) <= 7 and found["routes"][0]["completion_tokens"] == 500
    assert sum(route["completion_tokens"] for route in found["routes"]) == found["completion_tokens"] == 620


@pytest.mark.slow
def test_the_command_sends_nothing_and_quotes_the_log_only_on_its_page(log, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it connected"))
    main(["audit", log.name, "--input_price=2", "--output_price=10"])
    text = capsys.readouterr().out
    main(["audit", log.name, "--json"])
    record = capsys.readouterr().out
    route = json.loads(record)["start_with"]
    assert "it is the thinking: 0.359, or 77%" in text
    expected = ["compress", "--policy.name=MODEL", "--data.train=my log.jsonl", f"--data.route={route}"]
    assert shlex.split(text.splitlines()[-1])[1:] == expected
    assert not any(word in text + record for word in ("Sort", "Ticket", "billing", "Sam"))
    page = (tmp_path / "runs/audit/report.html").read_text()
    assert "Sort &lt;b&gt;it" in page and page.count("data:image/png") == 2


def test_the_printed_command_is_safe_to_paste(tmp_path):
    rows = [pair("Hi", "Yes") | {"team": name} for name in ("a; touch x", "b\x1b[2J")]
    rows[0]["request"]["model"] = "$(touch x)/m"
    paths = [save(tmp_path / name, [row]) for name, row in zip(("it's, a.jsonl", "b.jsonl"), rows, strict=True)]
    bill = audit(paths, route_column="team")
    flags = dict(word.split("=", 1) for word in shlex.split(bill.command)[2:])
    assert (flags["--policy.name"], flags["--data.route"]) == ("MODEL", "a; touch x")
    assert yaml.safe_load(flags["--data.train"]) == list(map(str, paths))
    assert "\x1b" not in str(bill)


def test_bad_input(log, tmp_path):
    labelled = save(tmp_path / "sums.jsonl", [{"question": "1 + 1?", "answer": "2"}])
    for source, options, message in (
        (tmp_path / "absent.jsonl", {}, "there is no log at"),
        (labelled, {}, "1 that have no response"),
        (log, {"input_price": 1}, "give both"),
        (log, {"input_price": 1, "output_price": -1}, "0 or more"),
        (log, {"route_column": "team"}, "no entry has a value in 'team'"),
    ):
        with pytest.raises(UserError, match=message):
            audit(source, **options)


def test_the_printed_command_reads_the_log_in_the_same_encoding(log):
    assert "--data.encoding=cp1251" in audit(log, encoding="cp1251").command
    assert "--data.encoding" not in audit(log).command
