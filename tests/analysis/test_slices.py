"""Slices on stored evaluations: what is found, and what must not be."""

import importlib
import json
import random
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from lit_reason.analysis.comparison import comparison_text
from lit_reason.analysis.folders import compare
from lit_reason.analysis.intervals import p_value_of_loss
from lit_reason.cli import main
from lit_reason.errors import UserError
from lit_reason.storage.evaluation import Checks, EvaluationWriter, ProblemFacts, read_evaluation, read_settings

ASKED = [f"Question {n:03}?" for n in range(400)]
QUARTER = np.arange(400) % 4 == 0


@pytest.fixture
def sides(store, rows):
    """Two evaluations, of which the second spends half the tokens."""

    def sides(before, after, facts=None, doubts=(), folder=".", names=("base", "tuned"), name="sums", **columns):
        columns = {"question": ASKED[: len(before)]} | columns
        found = []
        for side, correct, tokens in zip(names, (before, after), (100, 50), strict=True):
            found.append(store(f"{folder}/{side}", {name: rows(correct, tokens, **columns)}))
        writer = EvaluationWriter(found[1], read_settings(found[1]))
        writer.add_doubts(doubts)
        writer.finish(Checks(problems={name: facts} if facts else {}))
        return found

    return sides


def harmed(result):
    return {each["name"]: each for each in result.as_dict()["slices"] if each["state"] == "harmed"}


def trade(marked):
    """One sample: the marked problems go from right to wrong, and more of the others from wrong to right."""
    return marked | (np.arange(len(marked)) % 3 == 0), ~marked


def test_the_p_value_is_that_of_a_t_test_on_many_problems():
    changes = np.random.default_rng(0).normal(-0.035, 0.3, 4000).clip(-1, 1)
    expected = stats.ttest_1samp(changes, -0.02, alternative="less").pvalue
    assert p_value_of_loss(changes, np.arange(4000), 0.02) == pytest.approx(expected, rel=0.15)


def test_the_p_value_counts_a_cluster_once():
    changes = np.array([-1.0] * 9 + [0.0] * 3)
    once = p_value_of_loss(changes, np.arange(12), 0.02)
    assert p_value_of_loss(changes.repeat(25), np.arange(12).repeat(25), 0.02) == pytest.approx(once)
    assert p_value_of_loss(-np.ones(300), np.arange(300) % 4, 0.02) == 1


def test_a_column_with_few_values_is_sliced_with_no_flag(sides):
    facts = [ProblemFacts(columns={"topic": "tax" if marked else "rent"}) for marked in QUARTER]
    result = compare(*sides(*trade(QUARTER), facts))
    assert result.verdict.accuracy_change.low > 0
    assert result.outcome == "worse"
    assert list(harmed(result)) == ["topic = tax"]
    found = harmed(result)["topic = tax"]
    assert (found["problems"], found["accuracy_change"]["value"]) == (100, -1)
    assert found["examples"] == ["Question 000?", "Question 004?", "Question 008?"]
    assert "on one slice, topic = tax (100 problems)" in str(result) and "  Question 004?" in str(result)


def test_a_named_column_of_measurements_is_cut_into_fifths(sides):
    pages = np.arange(400) * 7 % 400
    folders = sides(*trade(pages >= 320), [ProblemFacts(columns={"pages": float(each)}) for each in pages])
    assert compare(*folders).outcome == "shown"
    assert list(harmed(compare(*folders, slices="pages"))) == ["pages 320 to 399"]
    with pytest.raises(UserError, match=r"no column 'page' \(they hold: pages\)"):
        compare(*folders, slices=["page"])


def test_a_quarter_that_nothing_marks_is_found_from_the_bases_other_samples(sides):
    before = np.random.default_rng(0).random((400, 4)) < np.where(QUARTER, 1, 0.4)[:, None]
    result = compare(*sides(before, np.tile(~QUARTER[:, None], 4)))
    assert result.verdict.accuracy_change.low > 0
    assert list(harmed(result)) == ["problems that the starting model finds easy"]


def test_luck_alone_harms_no_slice(sides):
    """On the problems that a coin got right every time, the same coin loses half."""
    before, after = np.random.default_rng(0).random((2, 400, 2)) < 0.5
    result = compare(*sides(before, after), margin=0.1)
    assert result.outcome == "shown"
    assert "problems that the starting model finds easy" in [each.name for each in result.verdict.slices]


@pytest.mark.parametrize("samples", [2, 4])
def test_sides_that_share_their_seeds_harm_no_slice(sides, samples):
    """Where the base's sorting samples failed, the same samples of an unchanged model fail too."""
    same = np.random.default_rng(0).random((400, samples)) < 0.5
    result = compare(*sides(same, same))
    changes = {each.name: each.accuracy_change.value for each in result.verdict.slices}
    assert (result.outcome, changes["problems that the starting model finds hard"]) == ("shown", 0)


def test_one_word_can_mark_a_slice(sides):
    marked = np.arange(400) % 20 == 0
    asked = [f"{text} {'Euros' if own else 'Coins'}." for text, own in zip(ASKED, marked, strict=True)]
    assert "questions with 'euros'" in harmed(compare(*sides(*trade(marked), question=asked)))


def topic_questions(count, topic, seed):
    """Each has six of its topic's 150 words, so that no word is common."""
    draw = random.Random(seed)
    words = [topic + first + second for first in "abcdefghijklmno" for second in "abcdefghij"]
    return [" ".join(draw.sample(words, 6)) for _ in range(count)]


def test_many_words_can_mark_a_slice_though_none_is_common(sides):
    asked = topic_questions(100, "x", 0) + topic_questions(300, "y", 1)
    result = compare(*sides(*trade(np.arange(400) < 100), question=asked))
    assert next(iter(harmed(result))) == "the 20% of questions whose text predicts the worst change"


def test_the_verdict_says_what_it_could_not_tell(sides):
    facts = [ProblemFacts(columns={"topic": "rare" if n < 6 else "usual"}) for n in range(400)]
    result = compare(*sides([1] * 400, [1] * 400, facts))
    states = {each["name"]: each["state"] for each in result.as_dict()["slices"]}
    assert (result.outcome, states) == ("shown", {"topic = rare": "unresolved", "topic = usual": "held"})
    assert "Too small to tell: topic = rare." in str(result)
    assert "Not checked: safety" in str(result) and "--eval.samples=2" in str(result)


@pytest.mark.parametrize(("lost", "outcome"), [(9, "shown"), (15, "inconclusive"), (21, "worse")])
def test_a_slice_that_is_only_likely_harmed_withholds_the_saving(sides, lost, outcome):
    """Of the 50 in one file, 5 are gained. Of the other 150, 30 are."""
    files = np.arange(200) % 4
    place = np.arange(200) // 4
    before = np.where(files == 0, place >= 5, place % 5 > 0)
    after = (files > 0) | (place < 50 - lost)
    result = compare(*sides(before, after, [ProblemFacts(columns={"file": "abcd"[each]}) for each in files]))
    assert result.outcome == outcome
    if outcome == "inconclusive":
        assert result.verdict.reasons[0].startswith("Inconclusive: accuracy has likely fallen on file = a: -20.0")
        assert re.fullmatch(r"About 1\d0 such problems would settle it.* judged on 50\.", result.verdict.reasons[1])


def test_a_class_of_five_that_is_wholly_lost_keeps_a_saving_from_being_shown(sides):
    rare = np.arange(400) % 80 == 0
    result = compare(*sides(*trade(rare), gold=["fraud" if own else f"class {n % 19}" for n, own in enumerate(rare)]))
    assert result.verdict.reasons[0].startswith("Inconclusive: accuracy has likely fallen on gold = fraud")


def test_so_does_a_class_that_the_base_only_mostly_got_right(sides):
    rare = np.arange(400) % 50 == 0
    before, after = trade(rare)
    before[[0, 50]] = False
    result = compare(*sides(before, after, gold=["fraud" if own else f"class {n % 19}" for n, own in enumerate(rare)]))
    assert result.verdict.reasons[0].startswith("Inconclusive: accuracy has likely fallen on gold = fraud: -75.0")


@pytest.mark.parametrize("margin", [0.02, 0.1])
@pytest.mark.parametrize(("lost", "outcome"), [(2, "shown"), (4, "inconclusive")])
def test_so_does_losing_four_of_five_behind_a_gain(sides, margin, lost, outcome):
    """As SmolLM3 did on sums of many numbers, when it was taught not to think."""
    place = np.arange(100)
    facts = [ProblemFacts(columns={"sum": "long" if n < 5 else "short"}) for n in place]
    result = compare(*sides(place < 80, place >= lost, facts), margin=margin)
    assert result.outcome == outcome
    assert outcome == "shown" or "has likely fallen on sum = long: -80.0" in result.verdict.reasons[0]


def test_a_class_is_sliced_however_many_classes_there_are(store, rows):
    rare = np.arange(400) % 34 == 0
    golds = ["fraud" if own else f"class {n % 150}" for n, own in enumerate(rare)]
    base, tuned = (store(str(side), rows(own, gold=golds), task="label") for side, own in enumerate(trade(rare)))
    assert list(harmed(compare(base, tuned))) == ["gold = fraud"]


def test_dates_as_numbers_give_five_fifths(sides):
    facts = [ProblemFacts(columns={"day": 20240101.0 + n % 25}) for n in range(400)]
    assert list(harmed(compare(*sides(*trade(np.arange(400) % 25 < 5), facts), slices="day"))) == [
        "day 20240101 to 20240105"
    ]


def test_a_gain_does_not_pay_for_a_class_whose_replies_got_no_score(store, rows):
    rare = np.arange(400) % 20 == 0
    before, after = trade(rare)
    golds = ["fraud" if own else f"class {n % 19}" for n, own in enumerate(rare)]
    base = store("base", rows(before, gold=golds))
    result = compare(base, store("tuned", rows(after, 50, gold=golds, scored=(~rare).tolist())))
    assert result.verdict.reasons[0] == (
        "Inconclusive: samples that only one side left unscored may hide a loss on gold = fraud, in the worst case."
    )


def test_a_set_too_small_to_be_harmed_still_keeps_a_saving_from_being_shown(store, rows):
    def evaluation(name, usual, rare, tokens):
        rare = rows([rare] * 4, tokens, question=[f"Rare {n}" for n in range(4)])
        return store(name, {"usual": rows(usual, tokens), "rare": rare})

    result = compare(evaluation("base", np.arange(400) % 3 > 0, 1, 100), evaluation("tuned", [1] * 400, 0, 50))
    assert result.verdict.reasons[0].startswith("Inconclusive: accuracy has likely fallen on set rare: -100.0")


@pytest.mark.parametrize(("every", "outcome", "covered"), [(10, "shown", 0.9), (4, "inconclusive", 0.75)])
@pytest.mark.parametrize("fault", ["cannot pass", "cannot fail"])
def test_rows_that_say_nothing_are_left_out(sides, fault, every, outcome, covered):
    faulty = np.arange(400) % every == 0
    correct = ~faulty if fault == "cannot pass" else [1] * 400
    record = compare(*sides(correct, correct, [ProblemFacts(fault=fault if own else None) for own in faulty])).as_dict()
    assert (record["verdict"], record["coverage"], record["problems"]) == (outcome, covered, 400 * covered)
    assert f"The verdict covers {covered:.0%} of the problems." in record["reasons"][-1]


def test_a_row_that_the_base_passed_is_never_left_out(sides):
    facts = [ProblemFacts(fault="cannot pass" if own else None) for own in QUARTER]
    result = compare(*sides([1] * 400, ~QUARTER, facts))
    assert (result.outcome, result.verdict.coverage) == ("worse", 1)


def test_a_doubt_outlives_a_resume_and_reaches_the_verdict_and_the_report(sides, tmp_path):
    base, tuned = sides([1] * 400, [1] * 400, doubts=["The server may hold other weights."])
    writer = EvaluationWriter(tuned, read_settings(tuned))
    writer.add_doubts([])
    with pytest.raises(UserError, match="unfinished"):
        read_evaluation(tuned)
    writer.finish(Checks())
    record = compare(base, tuned).as_dict()
    assert (record["verdict"], record["doubts"]) == ("inconclusive", ["The server may hold other weights."])
    main(["report", str(base), str(tuned)])
    assert "The server may hold other weights." in (tuned / "report/report.html").read_text()


def test_an_older_evaluation_counts_near_copies_as_one(sides):
    asked = [f"Q{copy}. What is {n} times {n}?" for copy in range(25) for n in range(12)]
    record = compare(*sides([1] * 300, [1] * 300, question=asked, gold=[str(n * n) for n in range(12)] * 25)).as_dict()
    assert (record["verdict"], record["distinct_problems"]) == ("inconclusive", 12)


@pytest.fixture
def compressed(sides, store, rows, tmp_path):
    """A folder of `compress` whose test set shows a saving, and whose general instructions collapsed."""
    sides([1] * 60, [1] * 60, folder="judging", names=("base", "trained"))
    sides([1] * 40, [0] * 30 + [1] * 10, folder="general", names=("base", "trained"), name="manners")
    store("free/baselines/base", rows([1] * 20))
    (tmp_path / "compress.json").write_text(json.dumps({"config": {"margin": 0.1}}))
    return tmp_path


def test_a_compress_folder_has_one_verdict_in_which_other_skills_have_a_say(compressed, capsys):
    assert compare(compressed / "judging/base", compressed / "judging/trained", margin=0.1).outcome == "shown"
    with pytest.raises(SystemExit, match="3"):
        main(["compare", str(compressed), "--json"])
    record = json.loads(capsys.readouterr().out)
    assert (record["margin"], record["problems"], record["slices"][0]["name"]) == (0.1, 60, "set manners")
    main(["report", str(compressed)])
    page = (compressed / "report/report.html").read_text()
    assert record["reasons"][0] in page and "tiny on sums: worse" in page
    assert 'class="slice harmed"' in page and "None shown" in page
    with pytest.raises(UserError, match="give it alone"):
        compare(compressed, compressed / "judging/base")


@pytest.mark.parametrize(("step", "said"), [(0, "Worse: accuracy fell by 75.0"), (8, "not judged on a test set")])
def test_a_card_gives_the_verdict_of_compress_and_never_that_of_the_validation_set(compressed, sides, step, said):
    from lit_reason.exporting.model_card import _results

    before, after = map(read_evaluation, sides([1] * 400, [1] * 400, folder="fit/eval"))
    checkpoint = compressed / "fit/checkpoints/last.ckpt"
    trained = SimpleNamespace(checkpoint=checkpoint, step=step, before=before, after=after, config={}, strength=1)
    card = "\n".join(_results(trained))
    assert said in card and "Saving shown" not in card
    assert ("It judged the checkpoint and not an export" in card) is (step == 0)
    assert "Question" not in card and str(compressed) not in card


def test_a_card_quotes_no_cell_of_the_users(sides):
    facts = [ProblemFacts(columns={"client": "Ada Quill" if own else "Bo"}) for own in QUARTER]
    result = compare(*sides(*trade(QUARTER), facts))
    card = comparison_text(result, None, 0, public=True)
    assert "Ada Quill" in str(result) and "Ada" not in card
    assert "on one slice, [name withheld] (100 problems)" in card


def test_a_cell_that_is_no_valid_text_is_stored_and_shown(sides):
    facts = [ProblemFacts(columns={"a\udc80": "\x1b[2J\ud83d" if own else "b"}) for own in QUARTER]
    assert "a\\udc80 = \\x1b[2J\\ud83d (100 problems)" in str(compare(*sides(*trade(QUARTER), facts)))


@pytest.mark.parametrize(("after", "outcome"), [(0, "worse"), (np.arange(100) % 10 > 0, "shown")])
def test_a_test_set_at_chance_says_nothing_unless_it_falls(compressed, sides, after, outcome):
    usual = np.arange(100) % 10 > 0
    shutil.rmtree(compressed / "general")
    named = {"folder": "test", "names": ("base", "trained"), "name": "mail"}
    sides(usual, np.broadcast_to(after, 100), gold=np.where(usual, "ham", "spam").tolist(), **named)
    result = compare(compressed)
    assert result.outcome == outcome
    assert ("set mail, on which neither side" in str(result)) is (outcome == "shown")


def test_compare_gives_the_rival_and_the_notes_of_compress(compressed, store, rows):
    store("judging/brief", rows([1] * 60, 20, question=ASKED[:60]), brief=True)
    (compressed / "verdict.json").write_text(json.dumps({"notes": ["The export does not fit this device."]}))
    record = compare(compressed).as_dict()
    assert (record["free_alternative"]["standing"], record["free_alternative"]["alternative"]) == (
        "dearer",
        {"brief": 1},
    )
    assert record["notes"] == ["The export does not fit this device."]


@pytest.mark.parametrize("name", ["compress", "fit"])
def test_the_releases_folders_are_compared(name):
    result = compare(Path(__file__).parents[1] / "fixtures/released" / name)
    assert result.verdict.coverage == 1 and result.verdict.doubts == []


def test_a_report_never_replaces_the_users_file(sides):
    base, tuned = sides([1] * 20, [1] * 20)
    (mine := tuned / "report/frontier.png").parent.mkdir()
    mine.write_bytes(b"mine")
    for command in (["report", str(base), str(tuned)], ["compare", str(base), str(tuned), f"--plot={mine}"]):
        with pytest.raises(SystemExit, match="2"):
            main(command)
    assert mine.read_bytes() == b"mine"


@pytest.mark.slow
def test_simulated_alarms_are_rare_and_a_harmed_quarter_is_found(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    simulation = importlib.import_module("simulate_slices")
    marked = [f"{text} in euros" for text in topic_questions(100, "x", 0)]
    others = [f"{text} in coins" for text in topic_questions(300, "x", 1)]

    def rate(trials, **world):
        return simulation.alarm_rates(simulation.World(**world), marked, others, trials, seed=0)[0]

    assert rate(20) <= 0.05
    assert rate(10, loss=0.2, gain=0.1, column=True) >= 0.9
    assert rate(10, loss=0.2, gain=0.1) >= 0.8
