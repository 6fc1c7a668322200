"""DLER, DOT and on-policy SFT, on values worked by hand."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from lit_reason.errors import UserError
from lit_reason.records import Prompt, Rollout
from lit_reason.rl.dler import HardLimit, StepAdvantage
from lit_reason.rl.dot import CutOutliers, KLCov
from lit_reason.rl.filters import GroupFilter
from lit_reason.rl.losses import LossInputs
from lit_reason.rl.micro_batches import samples_of
from lit_reason.rl.on_policy_sft import CorrectAndFinished, CrossEntropy
from lit_reason.rl.revisers import Reviser
from lit_reason.step import revising
from tests.groups import make_group
from tests.step.test_collector import END, PROMPT, SAMPLING, Scripted, bytewise, collector_for, graded
from tests.step.test_learner import learner_for, weights, with_rollouts
from tests.tiny import load_policy


def reply(length, answer=7, stopped=True, answer_first=False):
    """Of exactly `length` tokens."""
    box = f"\nAnswer 1: \\boxed{{{answer}}}\n"
    musing = "m" * (length - len(box) - stopped)
    return bytewise(box + musing if answer_first else musing + box) + [END] * stopped


def revise(reviser, *replies, budget=999):
    group = graded(*replies, prompt=Prompt(PROMPT.problems[:1], 0))
    return group, revising.revise(collector_for(Scripted([])), [group], reviser, budget, SAMPLING)[0]


def losses(loss, new, old, sampler, advantage):
    new, old, sampler, advantage = (torch.tensor(each, dtype=torch.float32) for each in (new, old, sampler, advantage))
    values = loss.per_token(LossInputs(new.requires_grad_(), old, new.detach(), sampler, advantage, (len(new),)))
    values["loss"].sum().backward()
    return values, new.grad.tolist()


def test_dler_fails_a_cut_rollout_that_had_answered_and_so_keeps_its_group():
    before, after = revise(HardLimit(), reply(30), reply(60, stopped=False), budget=60)
    assert (before.scores.tolist(), after.scores.tolist()) == ([[1], [1]], [[1], [0]])
    assert after.correct.tolist() == [[True], [False]]
    assert (GroupFilter()(before), GroupFilter()(after)) == (False, True)


def test_dler_gives_a_cut_rollout_no_more_than_its_task_did():
    group = replace(make_group([0] * 3, stopped=False), scores=np.array([[0.5], [-1], [np.nan]]))
    assert HardLimit()(group, 5, None).scores.tolist() == [[0], [-1], [0]]


@pytest.mark.parametrize(
    ("third", "lengths", "scores"),
    [
        (reply(50), [30, 30, 30, 30], [1, 0, 0, 0]),  # three of four are right
        (reply(50, answer=8), [30, 31, 50, 40], [1, 1, 0, 0]),  # a half is not more than a half
        (reply(60, stopped=False), [30, 31, 60, 40], [1, 1, 0, 0]),  # a right answer that met the budget does not count
    ],
)
def test_difficulty_aware_dler_halves_the_limit_of_an_easy_problem(third, lengths, scores):
    after = revise(HardLimit(easy_share=0.5), reply(30), reply(31), third, reply(40, answer=8), budget=60)[1]
    assert (after.lengths.tolist(), after.scores[:, 0].tolist()) == (lengths, scores)


def test_dler_divides_every_group_by_one_std():
    rewards = [np.array([1.0, 0, 0, 0]), np.array([1, 0, np.nan]), np.array([1.0, 1])]
    centred = [0.75, -0.25, -0.25, -0.25, 0.5, -0.5, 0, 0, 0]  # eight are scored, and their squares sum to 1.25
    assert np.concatenate(StepAdvantage()(rewards, [], False)).tolist() == centred
    assert np.concatenate(StepAdvantage()(rewards, [], True)) == pytest.approx(np.array(centred) / 0.42268, abs=1e-4)
    assert StepAdvantage()([np.array([np.nan, 1])], [], True)[0].tolist() == [0, 0]


# Fifteen rollouts of 30 tokens and one of 190 have a mean of 40 and a sample std of 40, so the cut is at 160.
@pytest.mark.parametrize(("answer_first", "score"), [(False, 0), (True, 1)])
def test_dot_cuts_the_outlier_and_grades_what_is_left(answer_first, score):
    before, after = revise(CutOutliers(margin=30), reply(190, answer_first=answer_first), *[reply(30)] * 15)
    assert (after.lengths.tolist(), after.scores[:, 0].tolist()) == ([160] + [30] * 15, [score] + [1] * 15)
    cut = after.rollouts[0]
    assert (cut.tokens.tolist(), len(cut.logprobs)) == (before.rollouts[0].tokens[:160].tolist(), 160)
    assert (cut.stopped, after.well_formed[0], after.spans[0, 0, 1], len(after.texts[0][0])) == (False, False, 160, 160)
    assert (before.lengths[0], before.scores[0, 0]) == (190, 1)


@pytest.mark.parametrize(("margin", "answer"), [(31, 7), (30, 8)], ids=["within the margin", "one is wrong"])
def test_dot_leaves_other_groups_alone(margin, answer):
    before, after = revise(CutOutliers(margin=margin), reply(190), reply(30, answer), *[reply(30)] * 14)
    assert after is before


@pytest.mark.parametrize(
    ("reviser", "size", "budget", "warning"),
    [
        (CutOutliers(), 10, 8192, "more than 2.85 standard deviations"),
        (CutOutliers(), 11, 8192, ""),
        (CutOutliers(stds=2), 8, 8192, ""),
        (CutOutliers(), 16, 161, "at most 30 tokens"),  # 1 and 161 lie as far apart as 30 and 190
        (CutOutliers(margin=30), 16, 161, ""),
    ],
)
def test_dot_warns_if_it_can_never_cut(caplog, reviser, size, budget, warning):
    reviser.check(size, budget)
    assert warning in caplog.text if warning else not caplog.text


def test_kl_cov_holds_the_token_of_highest_covariance():
    # The means are 0 and -2, so the covariances are 1, 0, -2 and 3.
    sampler, advantage = [-1.0, -2, 0, -5], [1.0, 1, -1, -1]
    rollouts = [Rollout(np.zeros(2), np.array(part), True) for part in (sampler[:2], sampler[2:])]
    loss = KLCov(clip_low=math.inf, clip_high=math.inf, cov_weight=3).for_update(rollouts, np.array([1.0, -1]))
    values, gradient = losses(loss, sampler + np.log([2, 1, 0.5, 0.5]), sampler, sampler, advantage)
    assert values["loss"].tolist() == pytest.approx([-2, -1, 0.5, 0.5 + 3 * math.log(2)])
    assert gradient == pytest.approx([-2, -1, 0.5, 0.5 - 3])
    half = KLCov(cov_share=0.5).for_update(rollouts, np.array([1.0, -1]))
    assert losses(half, sampler, sampler, sampler, advantage)[0]["held_fraction"].tolist() == [1, 0, 0, 1]


def test_sft_takes_the_rollouts_that_are_right_and_stopped_in_any_group():
    groups = [make_group([1, 1, 0], stopped=[True, False, True]), make_group([1, 1]), make_group([[1, 1], [1, 0]])]
    assert [each.tolist() for each in CorrectAndFinished()([], groups, True)] == [[1, 0, 0], [1, 1], [1, 0]]


def test_sft_is_the_mean_cross_entropy_of_the_chosen_tokens():
    loss = CrossEntropy(average="token").for_update([], np.array([1.0, 0, 1]))
    assert loss.token_weights(np.array([1, 9, 3]), 10).tolist() == [0.25, 0, 0.25]
    values, gradient = losses(loss, [-0.5, -3], [-2, -2], [-2, -2], [1, 1])  # far past any clip
    assert (values["loss"].tolist(), gradient) == ([0.5, 3], [-1, -1])


@pytest.mark.parametrize("loss", [KLCov(cov_share=0.25), CrossEntropy(average="token")], ids=["dot", "sft"])
def test_no_split_into_micro_batches_changes_what_is_learned(tiny_llama, loss):
    rng, policy, moves = np.random.default_rng(0), load_policy(tiny_llama), []
    rollouts = [Rollout(rng.integers(0, 256, n), rng.uniform(-6, -5, n).astype(np.float32), True) for n in (2, 9, 5)]
    groups, advantages = [with_rollouts(np.array([1, 2]), rollouts)] * 2, [np.array([1.0, 0, -0.5])] * 2
    start, saved = weights(policy.model), {name: value.clone() for name, value in policy.trained_state().items()}
    for tokens in (1, 1000):
        policy.load_trained_state(saved)
        metrics = learner_for(policy, loss, micro_batch_tokens=tokens, prompts_per_update=1).learn(
            samples_of(groups, advantages), 9
        )
        moves.append(weights(policy.model) - start)
        assert not isinstance(loss, KLCov) or metrics[1]["train/held_fraction"] > 0
    assert (moves[0] - moves[1]).norm() < 1e-3 * moves[0].norm()


@pytest.mark.parametrize(
    ("call", "message"),
    [(lambda cut: None, "must give a Group"), (lambda cut: cut(-1), "leave each at least 1")],
)
def test_a_faulty_reviser_is_refused(call, message):
    faulty = type("Faulty", (Reviser,), {"__call__": lambda self, group, budget, cut: call(cut)})
    with pytest.raises(UserError, match=message):
        revise(faulty(), reply(30))
