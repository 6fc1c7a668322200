import json
from dataclasses import replace

import pytest

from lit_reason.errors import UserError
from lit_reason.storage.evaluation import EvaluationWriter, discard_if_outdated, read_evaluation


def saved(writer):
    return {row.prompt for row in writer.whole_prompts("sums")}


def test_rows_come_back_as_written(store, rows):
    written = rows([[1, 0], [0, 0], [1, 1]], response="line\u2028break\r\n\ud800 \x00 é", difficulty=[1.5, None, 3])
    evaluation = read_evaluation(store("e", {"org/set": written, "../up": written}))
    assert evaluation.sets == {"org/set": written, "../up": written}
    assert {file.name for file in evaluation.folder.iterdir()} == {"settings.json", "org%2Fset.jsonl", "..%2Fup.jsonl"}


def test_an_interruption_at_any_byte_loses_only_the_unfinished_prompt(store, rows):
    written = rows([[1, 0]] * 5, problems_per_prompt=2)
    folder = store("e", written)
    whole, path = read_evaluation(folder), folder / "sums.jsonl"
    content = path.read_bytes()
    ends = [index for index, byte in enumerate(content) if byte == ord("\n")]
    for cut in sorted({0, *(end + step for end in ends for step in (-40, -1, 0, 1))}):
        path.write_bytes(content[:cut])
        writer = EvaluationWriter(folder, whole.settings)
        done = saved(writer)
        assert done == {prompt for prompt, last_row in enumerate([3, 7, 9]) if cut >= ends[last_row]}
        writer.add("sums", [row for row in written if row.prompt not in done])
        assert saved(writer) == {0, 1, 2}
        assert path.read_bytes() == content


def test_a_prompt_is_done_only_with_all_its_samples(tmp_path, rows, settings):
    written = rows([[1, 0], [1, 1]], problems_per_prompt=2)
    writer = EvaluationWriter(tmp_path, settings({"sums": written}))
    writer.add("sums", written[:3])
    assert saved(writer) == set()
    writer.add("sums", written[3:])
    assert saved(writer) == {0}


def test_other_settings_are_refused_and_nothing_is_lost(store, rows):
    folder = store("e", rows([1, 0]))
    before = read_evaluation(folder)
    with pytest.raises(UserError, match=r"temperature: 0\.6 -> 1\.0"):
        EvaluationWriter(folder, replace(before.settings, temperature=1.0))
    assert read_evaluation(folder) == before


MADE_BY = {"problems": "a", "weights": "a", "served model": "a", "grader": ""}


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("problems", "their golds"),
        ("weights", "the model's weights"),
        ("served model", "the served model"),
        ("grader", "grader: built-in -> b"),
    ],
)
def test_rows_that_something_else_made_are_never_mixed_in(tmp_path, rows, settings, caplog, key, words):
    old, new = rows([1, 1, 1]), rows([0, 0])
    EvaluationWriter(tmp_path, settings({"old": old}, made_by=MADE_BY)).add("old", old[:2])
    changed = settings({"sums": new}, made_by=MADE_BY | {key: "b"})
    writer = EvaluationWriter(tmp_path, changed)
    assert saved(writer) == set()
    assert [words in message and "starts anew" in message for message in caplog.messages] == [True]
    writer.add("sums", new)
    finished = read_evaluation(tmp_path)
    assert (finished.settings, finished.sets) == (changed, {"sums": new})
    assert {path.name for path in tmp_path.iterdir()} == {"settings.json", "sums.jsonl"}

    with pytest.raises(UserError, match="holds a finished evaluation, but something has changed"):
        EvaluationWriter(tmp_path, replace(changed, made_by=MADE_BY))
    assert read_evaluation(tmp_path) == finished


def test_the_check_before_loading_warns_once_and_the_same_rows_are_then_sampled_again(tmp_path, rows, settings, caplog):
    written = rows([1, 1])
    discard_if_outdated(tmp_path / "missing", MADE_BY)
    EvaluationWriter(tmp_path, settings({"sums": written}, made_by=MADE_BY)).add("sums", written[:1])
    discard_if_outdated(tmp_path, {"weights": "b"})
    assert saved(EvaluationWriter(tmp_path, settings({"sums": written}, made_by={"weights": "b"}))) == set()
    assert len(caplog.messages) == 1


@pytest.mark.parametrize("stored", [{}, MADE_BY, {"tokenizer": "a"}])
def test_an_evaluation_goes_on_where_no_fingerprint_differs(tmp_path, rows, settings, caplog, stored):
    written = rows([1, 1])
    EvaluationWriter(tmp_path, settings({"sums": written}, made_by=stored)).add("sums", written[:1])
    assert saved(EvaluationWriter(tmp_path, settings({"sums": written}, made_by=MADE_BY))) == {0}
    assert not caplog.messages


def test_a_run_folder_gives_its_latest_finished_evaluation(store, rows, tmp_path):
    for step in (0, 999_999, 1_000_000, 1_000_001):
        last = store(f"run/eval/step-{step:06}", rows([1, 0]), step=step)
    (last / "sums.jsonl").write_text("")
    assert read_evaluation(tmp_path / "run").settings.step == 1_000_000
    assert read_evaluation(tmp_path / "run/eval").settings.step == 1_000_000
    with pytest.raises(UserError, match=r"unfinished \(sums has 0 of 2 rows\)"):
        read_evaluation(last)


def test_files_saved_by_an_editor_read_the_same(store, rows):
    folder = store("e", rows([1, 0]))
    before = read_evaluation(folder)
    for file in folder.iterdir():
        text = file.read_bytes().replace(b"\n", b"\r\n\r\n").replace(b"100.0", b'100, "my note": 1').rstrip()
        file.write_bytes(b"\xef\xbb\xbf" + text)
    assert read_evaluation(folder) == before


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("sums.jsonl", '"correct": true', '"correct": "no"', "line 1, is damaged.*correct is str"),
        ("sums.jsonl", '"gold": "1", ', "", "line 1, is damaged.*gold"),
        ("settings.json", '"sums": 2', '"sums": "2"', "cannot be read.*sets is str"),
        ("sums.jsonl", '"tokens": 100.0', '"tokens": NaN', "line 1, is damaged"),
        ("sums.jsonl", '"tokens": 100.0', '"tokens": -1', "line 1, is damaged"),
        ("sums.jsonl", '{"problem": 0', "{", "line 1, is damaged"),
        ("settings.json", '"version": 1', '"version": 2', "format 2, not 1"),
        ("settings.json", '"sums": 2', '"sums": 1', "does not hold 1 samples of 1 problems"),
        ("settings.json", '"samples": 1', '"samples": 0', "cannot be read"),
        ("settings.json", "{", "[", "cannot be read"),
    ],
)
def test_damage_is_named(store, rows, file, old, new, message):
    folder = store("e", rows([1, 0]))
    (folder / file).write_text((folder / file).read_text().replace(old, new, 1))
    with pytest.raises(UserError, match=message):
        read_evaluation(folder)


def test_other_folders_are_refused(tmp_path):
    with pytest.raises(UserError, match="is not a folder"):
        read_evaluation(tmp_path / "missing")
    with pytest.raises(UserError, match="holds no evaluation"):
        read_evaluation(tmp_path)


def test_the_stored_names_are_stable(store, rows):
    row = json.loads((store("e", rows([1])) / "sums.jsonl").read_text())
    assert " ".join(row) == (
        "problem sample prompt position prompt_size question gold difficulty answer correct tokens segment_tokens "
        "prompt_tokens truncated response context score scored turns tool_calls tool_errors tool_outages "
        "observation"
    )
