"""Attention against a whole matrix of scores in float64."""

from types import SimpleNamespace

import pytest
import torch

from lit_reason.kernels.attention import NewTokenAttention, causal_attention

pytestmark = pytest.mark.usefixtures("each_build")


def plain_attention(query, key, value, scale):
    key, value = (tensor.double().repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    own, total = query.shape[2], key.shape[2]
    later = torch.ones(own, total, dtype=torch.bool).triu(total - own + 1)
    return (scale * query.double() @ key.mT).masked_fill(later, -torch.inf).softmax(3) @ value


def with_gradients(attention, inputs, scale, upstream):
    output = attention(*inputs, scale).float()
    return output, *torch.autograd.grad(output, inputs, upstream)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "own", "total", "scale"),
    [
        (1, 1, 2, 1, 1, 1.0),
        (9, 3, 64, 70, 70, 0.125),
        (4, 4, 20, 300, 300, 0.2),
        (6, 1, 128, 37, 530, 0.1),  # the first tokens' last block of keys is all hidden
        (100, 1, 8, 3, 257, 0.3),  # more heads than a block has rows
        (4, 2, 16, 280, 600, 5.0),  # scores of 100, whose exponentials overflow
    ],
)
def test_outputs_and_gradients(heads, kv_heads, width, own, total, scale):
    query = torch.randn(1, own, heads, width).transpose(1, 2).requires_grad_()
    key, value = (torch.randn(1, kv_heads, total, width, requires_grad=True) for _ in range(2))
    arguments = (query, key, value), scale, torch.randn_like(query)
    found = with_gradients(causal_attention, *arguments)
    for one, expected in zip(found, with_gradients(plain_attention, *arguments), strict=True):
        assert (one - expected).norm() <= 2e-5 * max(expected.norm(), 1)
    assert all(map(torch.equal, found, with_gradients(causal_attention, *arguments)))


def test_a_nan_in_a_key_reaches_the_tokens_that_see_it():
    query, key, value = torch.randn(3, 1, 1, 40, 8)
    key[0, 0, 25, 3] = torch.nan
    assert causal_attention(query, key, value, 1.0).isnan().any(3).flatten().tolist() == [False] * 25 + [True] * 15


def test_a_new_token_is_stored_and_sees_its_prompt_and_its_own_rollout():
    def store(lengths, room):
        tensors = torch.full((2, len(lengths), 2, room, 24), torch.nan)
        for slot, length in enumerate(lengths):
            tensors[:, slot, :, :length].normal_()
        return SimpleNamespace(keys=[tensors[0]], values=[tensors[1]])

    prompt_lengths, slots = torch.tensor([300, 0, 17]), torch.tensor([0, 0, 0, 2, 1, 1, 0, 2, 2, 2, 2])
    lengths = torch.tensor([0, 5, 255, 256, 0, 9, 299, 1, 1, 1, 40])
    prompts, own = store(prompt_lengths, 310), store(lengths, 300)
    query, (key, value) = torch.randn(11, 6, 1, 24), torch.randn(2, 11, 2, 1, 24)
    found = NewTokenAttention(prompts, own, slots, prompt_lengths[slots], lengths)(0, query, key, value, 0.2)
    for row, (slot, length) in enumerate(zip(slots, lengths, strict=True)):
        seen = []
        for prompt, rollout, new in ((prompts.keys, own.keys, key), (prompts.values, own.values, value)):
            assert torch.equal(rollout[0][row, :, length], new[row, :, 0])
            seen.append(torch.cat([prompt[0][slot, :, : prompt_lengths[slot]], rollout[0][row, :, : length + 1]], 1))
        expected = plain_attention(query[None, row], seen[0][None], seen[1][None], 0.2)
        torch.testing.assert_close(found[None, row], expected.float(), atol=2e-6, rtol=0)
