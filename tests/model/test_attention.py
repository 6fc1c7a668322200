import pytest
import torch

from lit_reason.model.attention import causal_attention
from tests.devices import DEVICE


@pytest.mark.parametrize(("own", "before"), [(5, 0), (3, 9), (9, 3), (520, 3), (600, 1200)])
def test_the_masked_and_the_square_kernels_both_give_plain_attention(own, before):
    torch.manual_seed(0)
    query = torch.randn(1, 2, own, 8, device=DEVICE)
    key, value = torch.randn(2, 1, 1, before + own, 8, device=DEVICE)
    places = torch.arange(before + own, device=DEVICE)
    scores = (0.3 * query @ key.mT).masked_fill(places > places[before:, None], -torch.inf)
    torch.testing.assert_close(causal_attention(query, key, value, 0.3), scores.softmax(3) @ value, atol=1e-4, rtol=0)
