import pytest
import torch
from transformers import TopPLogitsWarper

from lit_reason.kernels.nucleus import radix_select, search
from lit_reason.sampling.drawing import draw
from tests.devices import DEVICE


def drawn(logits, uniforms, temperature=1.0, top_p=1.0):
    uniforms = torch.as_tensor(uniforms, dtype=torch.float64, device=DEVICE)
    rows = torch.as_tensor(logits, dtype=torch.float32, device=DEVICE).expand(len(uniforms), -1).clone()
    return [result.cpu() for result in draw(rows, uniforms, temperature, top_p)]


def test_temperature_is_in_the_logprob():
    tokens, logprobs = drawn([0.0, 1.0], [0.1, 0.2], temperature=0.5)
    assert tokens.tolist() == [0, 1]
    assert logprobs.tolist() == pytest.approx([-2.1269, -0.1269], abs=1e-4)


@pytest.mark.parametrize("vocabulary", [2, 97, 360, 4096])
@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.6, 0.9), (3, 0.95), (1, 0.01)])
def test_it_inverts_the_plain_cumulative_distribution(vocabulary, temperature, top_p):
    torch.manual_seed(vocabulary)
    logits, uniforms = torch.randn(200, vocabulary) * 3, torch.rand(200, dtype=torch.float64)
    tempered = logits.double() / temperature
    kept = TopPLogitsWarper(top_p)(None, tempered.clone())
    expected = torch.searchsorted(kept.softmax(1).cumsum(1), uniforms[:, None])
    tokens, logprobs = drawn(logits, uniforms, temperature, top_p)
    assert tokens.tolist() == expected[:, 0].tolist()
    assert torch.allclose(logprobs.double(), tempered.log_softmax(1).gather(1, expected)[:, 0], atol=1e-5)


@pytest.mark.parametrize("top_p", [0.01, 0.9, 0.999])
def test_the_selection_that_a_gpu_uses_finds_the_mass_that_a_sort_would(top_p):
    torch.manual_seed(0)
    logits = torch.randn(6, 151_936, device=DEVICE) * torch.tensor([0, 0.1, 1, 3, 10, 100], device=DEVICE)[:, None]
    masses = (logits - logits.amax(1, keepdim=True)).exp()
    wanted, ranked = top_p * masses.sum(1, keepdim=True), masses.sort(1, descending=True).values
    expected = ranked.gather(1, (ranked.double().cumsum(1).float() < wanted).sum(1, keepdim=True))
    assert torch.equal(radix_select(masses, wanted), expected)
    # The compiled way adds in float32, which may move the cut past words with a millionth of the mass.
    kept, exact = ((masses.double() * (masses >= floor)).sum(1) for floor in (search(masses, wanted), expected))
    assert torch.allclose(kept, exact, rtol=2e-5)


def test_the_ends_of_the_interval_never_draw_an_impossible_token():
    logits = [-torch.inf] * 4 + [0.0, 0.0] + [-torch.inf] * 3
    assert drawn(logits, [0.0, 1 - 2**-53])[0].tolist() == [4, 5]


def test_temperature_zero_is_greedy():
    assert drawn([0.0, 2.0, 1.0], [0.01, 0.99], temperature=0)[0].tolist() == [1, 1]
