"""The learning pass with compiled layers, against the same policy with plain ones."""

import numpy as np
import pytest
import torch

from lit_reason.model import compiled
from lit_reason.records import Rollout
from lit_reason.rl.micro_batches import TrainingSample, pack
from tests.devices import DEVICE
from tests.tiny import load_policy


def batch_of(*lengths):
    rng = np.random.default_rng(lengths)
    prompt = rng.integers(250, size=5)
    rollouts = [Rollout(rng.integers(250, size=length), np.zeros(length), True) for length in lengths]
    return pack([TrainingSample((0, 0), prompt, rollout) for rollout in rollouts], torch.device(DEVICE))


def results(policy, batch):
    """Log-probs with gradients and without, and the gradients."""
    policy.zero_grad()
    logprobs, _ = policy(batch, 0.7)
    logprobs.sum().backward()
    with torch.no_grad():
        scored, _ = policy(batch, 0.7)
    return logprobs, scored, torch.cat([weight.grad.flatten() for weight in policy.trained_parameters().values()])


@pytest.mark.slow
@pytest.mark.parametrize(("lora_rank", "dtype", "error"), [(0, torch.float32, 1e-4), (3, torch.bfloat16, 0.05)])
def test_compiled_layers_give_the_plain_gradients_and_compile_only_at_start_up(
    tiny_llama, graphs, lora_rank, dtype, error
):
    adapter = {"lora_rank": lora_rank, "lora_targets": ["v_proj", "down_proj"]} if lora_rank else {}
    plain, fast = (load_policy(tiny_llama, dtype, DEVICE, compile=each, **adapter) for each in (False, True))
    fast.load_trained_state(moved := {name: weight + 0.02 for name, weight in plain.trained_state().items()})
    plain.load_trained_state(moved)
    assert fast.scorer.compiled and not plain.scorer.compiled
    for batch in batch_of(7), batch_of(3, 20, 11):
        for found, expected in zip(results(fast, batch), results(plain, batch), strict=True):
            assert (found - expected).norm() <= error * expected.norm()
    assert len(graphs) == 8  # four parts of a layer, with gradients and without, which all layers share
    if lora_rank:  # the code that was compiled with the adapter must not serve the reference
        [found], [expected] = (policy.reference_logprobs([batch], 0.7) for policy in (fast, plain))
        assert (found - expected).norm() < (found - results(fast, batch)[1]).norm() / 4


def wrong(forward, **_):
    return lambda *args, **kwargs: 1.5 * forward(*args, **kwargs)


def broken(*_, **__):
    raise ImportError("no such compiler")


@pytest.mark.parametrize(("compiler", "cause"), [(wrong, "off by 50%"), (broken, "ImportError: no such compiler")])
def test_a_compiler_that_fails_its_check_is_left_out(tiny_llama, monkeypatch, caplog, compiler, cause):
    monkeypatch.setattr(compiled, "compiled", compiler)
    plain, checked = (load_policy(tiny_llama, device=DEVICE, compile=each) for each in (False, True))
    assert "Learning is not compiled" in caplog.text and cause in caplog.text
    torch.testing.assert_close(results(checked, batch_of(7)), results(plain, batch_of(7)))
