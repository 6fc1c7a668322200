import csv

import numpy as np
import pytest

from lit_reason.analysis.scaling import conclude_scaling
from lit_reason.errors import UserError

PROBLEMS = 600
ORDER = np.random.default_rng(0).permutation(PROBLEMS)


@pytest.fixture
def measure(store, rows, tmp_path):
    """Store the next point. `wrong` are places in the shuffle: the first half chooses, the second confirms."""

    def measure(n, tokens, wrong=(), budget=1000, **changes):
        correct = ~np.isin(np.arange(PROBLEMS), ORDER[list(wrong)])
        number = len(list(tmp_path.glob("scale/*")))
        store(f"scale/{number}", rows(correct, tokens, n, ORDER), token_limit=budget, **changes)

    return measure


def test_the_cheapest_confirmed_setting_is_recommended(measure, tmp_path):
    measure(1, 90, budget=500)
    measure(1, 100)
    measure(2, 70)
    measure(3, 60, wrong=[0, 599])
    measure(4, 40, wrong=range(0, 600, 5))
    text = conclude_scaling(tmp_path, 0.05)
    assert "Reference: tiny at N = 1 with a budget of 1,000." in text
    assert text.endswith("Recommendation: tiny at N = 3 with a budget of 1,000.")
    with (tmp_path / "scale.csv").open() as file:
        stored = [(r["problems_per_prompt"], r["accuracy"], r["tokens_per_problem"]) for r in csv.DictReader(file)]
    assert stored == [
        ("1", "1", "90"),
        ("1", "1", "100"),
        ("2", "1", "70"),
        ("3", "0.996667", "60"),
        ("4", "0.8", "40"),
    ]
    assert (tmp_path / "scale.png").read_bytes().startswith(b"\x89PNG")


def test_a_setting_that_was_lucky_on_the_choosing_half_gives_way_to_a_safer_one(measure, tmp_path):
    measure(1, 100)
    measure(2, 70)
    measure(3, 50, wrong=[0, 3, 6, *range(300, 600, 4)])
    measure(4, 30, wrong=range(0, 48, 4))
    *_, safe, lucky, last, advice = conclude_scaling(tmp_path, 0.05).splitlines()
    assert safe.startswith("- tiny at N = 2") and safe.endswith("Confirmed.")
    assert lucky.startswith("- tiny at N = 3") and "Not confirmed. Worse: accuracy fell" in lucky
    assert last == "- tiny at N = 4 with a budget of 1,000: not tried."
    assert advice == "Recommendation: tiny at N = 2 with a budget of 1,000."


def test_a_prompt_across_the_divide_does_not_confirm(measure, tmp_path):
    measure(1, 100)
    measure(7, 50)
    text = conclude_scaling(tmp_path, 0.1)
    assert "the 300 problems used to choose" in text and f"on {600 - 43 * 7} problems:" in text


def test_a_setting_that_leaves_its_failures_unscored_is_not_recommended(measure, store, rows, tmp_path):
    measure(1, 100)
    easy = [bool(problem % 5) for problem in range(PROBLEMS)]
    store("scale/1", rows(easy, 50, 2, ORDER, scored=easy))
    text = conclude_scaling(tmp_path, 0.05)
    assert "only one side left unscored" in text and "Recommendation: keep the reference" in text
    with (tmp_path / "scale.csv").open() as file:
        assert [(row["accuracy"], row["unscored"]) for row in csv.DictReader(file)] == [("1", "0"), ("1", "120")]


@pytest.mark.parametrize(
    ("correct", "columns", "said"),
    [(0, {}, "probably misread"), (1, {"question": [f"Is it {n % 16}?" for n in range(PROBLEMS)]}, "count as 8.")],
)
def test_copies_and_misread_golds_confirm_nothing(store, rows, tmp_path, correct, columns, said):
    for number, tokens in enumerate((100, 10)):
        store(f"scale/{number}", rows([correct] * PROBLEMS, tokens, order=ORDER, **columns), token_limit=tokens)
    text = conclude_scaling(tmp_path, 0.05)
    assert said in text and "Recommendation: keep the reference" in text


def test_without_evidence_the_reference_stays(measure, tmp_path):
    measure(1, 100)
    measure(2, 100)
    assert conclude_scaling(tmp_path, 0.01).endswith("Recommendation: keep the reference.")
    measure(5, 50)
    text = conclude_scaling(tmp_path, 0.01)
    assert text.endswith("keep the reference, as no cheaper setting is confirmed.")
    assert "so give `scale` about 3,400" in text  # 2 halves * 5 problems * 3.2 / 0.01 prompts, rounded up


def test_models_keep_apart_and_their_names_stay_text(measure, tmp_path):
    measure(1, 100, policy="=cmd|$x^$")
    measure(1, 80, checkpoint="a.ckpt", step=5)
    measure(1, 70, checkpoint="b.ckpt", step=5)
    conclude_scaling(tmp_path, 0.05)
    with (tmp_path / "scale.csv").open() as file:
        models = [row["model"] for row in csv.DictReader(file)]
    assert models == ["'=cmd|$x^$", "tiny, step 5 (a.ckpt)", "tiny, step 5 (b.ckpt)"]


def test_other_problems_are_refused(measure, store, rows, tmp_path):
    with pytest.raises(UserError, match="holds no evaluation"):
        conclude_scaling(tmp_path, 0.02)
    measure(1, 100)
    store("scale/1", rows([1] * 10))
    with pytest.raises(UserError, match="other problems"):
        conclude_scaling(tmp_path, 0.02)
