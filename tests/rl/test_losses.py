import math

import numpy as np
import pytest
import torch

from lit_reason.rl.losses import Loss, LossInputs


def run(loss, ratios, advantage, lengths=None, reference=None, sampler=0.0):
    """The losses and their gradients, where the old log-probs are 0."""
    new = torch.tensor(ratios, dtype=torch.float64).log().float().requires_grad_()
    reference = new.detach() if reference is None else torch.tensor(reference)
    zeros = torch.zeros(len(ratios))
    sampled = zeros + torch.tensor(sampler)
    result = loss.per_token(LossInputs(new, zeros, reference, sampled, torch.tensor(advantage), lengths or (len(new),)))
    result["loss"].sum().backward()
    return result, new.grad.tolist()


def test_the_clip_binds_only_where_the_ratio_moved_with_the_advantage():
    result, gradient = run(Loss(clip_high=0.28), [1.5, 1.25, 0.5, 1.5, 0.5], [2.0, 2, 2, -1, -1])
    assert result["loss"].tolist() == pytest.approx([-2.56, -2.5, -1, 1.5, 0.8])
    assert gradient == pytest.approx([0, -2.5, -1, 1.5, 0])
    assert result["clip_fraction"].tolist() == [True, False, False, False, True]


def test_an_unchanged_policy_gets_the_whole_policy_gradient():
    assert run(Loss(), [1, 1], [2.0, -1])[1] == [-2, 1]


def test_kl_term():
    result, gradient = run(Loss(kl=0.1), [1, 1, 1], [0.0, 0, 0], reference=[0, math.log(2), -math.log(2)])
    assert result["kl"].tolist() == pytest.approx([0, 0.306853, 0.193147], abs=1e-6)
    assert result["loss"].tolist() == pytest.approx([0, 0.0306853, 0.0193147], abs=1e-6)
    assert gradient == pytest.approx([0, -0.1, 0.05])


def test_gspo_has_one_ratio_for_each_rollout():
    # The geometric means are 1.1, which is free although both its tokens would be clipped, and 2.
    result, gradient = run(Loss(ratio="rollout"), [2.2, 0.55, 4, 1, 2], [1.0] * 5, lengths=(2, 3))
    assert result["loss"].tolist() == pytest.approx([-1.1, -1.1, -1.2, -1.2, -1.2])
    assert gradient == pytest.approx([-1.1, -1.1, 0, 0, 0])


def test_the_sampler_weight_is_by_token_and_at_most_two():
    gradient = run(Loss(), [1, 1, 1], [1.0, 1, 1], sampler=[math.log(2), -math.log(1.5), -math.inf])[1]
    assert gradient == pytest.approx([-0.5, -1.5, -2])


@pytest.mark.parametrize(
    ("average", "weights"), [("rollout", [1 / 2, 1 / 6]), ("token", [1 / 4, 1 / 4]), ("budget", [1 / 20, 1 / 20])]
)
def test_token_weights(average, weights):
    assert Loss(average=average).token_weights(np.array([1, 3]), budget=10) == pytest.approx(weights)


@pytest.mark.parametrize("average", ["rollout", "token", "budget"])
@pytest.mark.parametrize("lengths", [[], [0], [0, 3]])
def test_empty_rollouts_have_finite_weights(average, lengths):
    assert np.isfinite(Loss(average=average).token_weights(np.array(lengths), budget=10)).all()


@pytest.mark.parametrize("ratio", ["token", "rollout"])
def test_a_huge_log_ratio_with_no_weight_leaves_the_gradient_clean(ratio):
    new = torch.tensor([0.0, 1e4, -1e4], requires_grad=True)
    zeros = torch.zeros(3)
    result = Loss(kl=0.1, ratio=ratio).per_token(LossInputs(new, zeros, zeros, zeros, -torch.ones(3), (1, 0, 1, 1)))
    total = (result["loss"] * torch.tensor([1, 0, 0])).sum()
    total.backward()
    assert (total.item(), new.grad.tolist()) == (1, [1, 0, 0])
