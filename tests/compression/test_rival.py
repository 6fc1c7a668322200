"""Which free alternative is judged, and that what is said of it does not flatter training."""

import numpy as np
import pytest

from lit_reason.analysis.frontier import shared_points
from lit_reason.compression.clock import Costs
from lit_reason.compression.rival import against_rival, cheapest_share, choose_rival, why_no_rival
from lit_reason.storage.evaluation import Evaluation
from tests.analysis.conftest import rows_of, settings_of


def evaluation(percent, tokens):
    sets = {"sums": rows_of(np.arange(100) < percent, tokens)}
    return Evaluation(settings_of(sets), sets)


@pytest.mark.parametrize(
    ("base", "others", "margin", "rival"),
    [
        (80, {"brief": (80, 60), "packed_2": (3, 10)}, 0.02, "brief"),
        (80, {"brief": (77, 60), "packed_2": (3, 10)}, 0.02, "brief"),  # three problems may be luck
        (80, {"brief": (40, 60), "packed_2": (3, 10)}, 0.02, None),
        (15, {"brief": (15, 100), "packed_2": (3, 10)}, 0.15, None),  # within the margin, and still useless
    ],
)
def test_an_alternative_that_loses_the_accuracy_is_no_rival(base, others, margin, rival):
    free = {name: evaluation(*figures) for name, figures in ({"base": (base, 100)} | others).items()}
    assert choose_rival(free, 10, margin) == rival
    assert cheapest_share(free, margin) == pytest.approx(0.6 if rival else 0)


def test_it_says_why_there_is_no_rival():
    base, packed = shared_points({"base": evaluation(80, 100), "packed_2": evaluation(3, 10)}, {})
    assert why_no_rival(base) == "No free alternative was measured."
    assert why_no_rival(base, packed).endswith(
        "keeps accuracy. On the validation set the nearest, packed_2, scored 3%, and the starting model 80%."
    )


@pytest.mark.parametrize(
    ("rival", "trained", "words"),
    [
        ((40, 10), (80, 20), "did not keep accuracy on the test set"),
        ((80, 50), (50, 20), "spends fewer tokens than the best free alternative, brief (), but has a lower accuracy"),
        ((80, 50), (99, 90), "has a higher accuracy than the best free alternative, brief (), but spends more"),
        ((80, 50), (80, 20), "spends fewer tokens than the best free alternative, brief (): accuracy"),
        ((80, 20), (80, 20), "A free alternative does as well as training"),
    ],
)
def test_both_sides_of_the_standing_are_told(rival, trained, words):
    found = shared_points({"base": evaluation(80, 100), "brief": evaluation(*rival)}, {"trained": evaluation(*trained)})
    assert words in against_rival(*found, 0.02)


def test_time_is_kept_for_a_rival_that_is_longer_than_the_trained_model():
    assert Costs(0, judging=100, test=10, closing=1, rival=0.75).after_training(0.5) == 100 + 50 + 75 + 15 + 1
