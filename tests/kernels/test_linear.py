"""Products against torch's in float64."""

import itertools
import random

import pytest
import torch

from lit_reason.kernels.linear import Adapter, Linears, in_integers, multiply

pytestmark = pytest.mark.usefixtures("each_build")
TYPES = (torch.float32, torch.bfloat16, torch.float16)


def inside_nan(rows, columns, dtype=torch.float32, turned=False):
    """A random matrix, and the larger one that it is cut from: reading past its edge shows, and so does writing."""
    if turned:
        matrix, frame = inside_nan(columns, rows, dtype)
        return matrix.T, frame
    frame = torch.full((rows + 2, columns + 3), torch.nan, dtype=dtype)
    return frame[1:-1, 1:-2].normal_(), frame


def assert_close(found, expected):
    assert found.shape == expected.shape
    assert (found.double() - expected).abs().max() <= 1e-5 * max(expected.abs().max(), 1)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", TYPES)
def test_products_of_any_shape_and_layout(dtype):
    draw = random.Random(0).choice
    for left_turned, right_turned, add, _ in itertools.product([False, True], [False, True], [False, True], range(16)):
        rows, depth, columns = (
            draw([1, 2, 5, 7, 13, 150]),
            draw([1, 3, 8, 48, 77, 769, 1600]),
            draw([1, 7, 16, 33, 131]),
        )
        left, right = inside_nan(rows, depth, turned=left_turned)[0], inside_nan(depth, columns, dtype, right_turned)[0]
        out, frame = inside_nan(rows, columns)
        expected = left.double() @ right.double() + out * add
        multiply(out if add else out.fill_(torch.nan), left, right, add)
        assert_close(out, expected)
        assert frame.isfinite().sum() == out.numel()


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("dtype", TYPES[1:])
def test_every_16_bit_number_is_widened_exactly(dtype, turned):
    numbers = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(256, 256)
    numbers = numbers.nan_to_num(0, 0, 0).T if turned else numbers.nan_to_num(0, 0, 0)
    for rows in (256, 4):  # a few take another way
        out = torch.empty(256, 256)
        for part, ones in zip(out.split(rows), torch.eye(256).split(rows), strict=True):
            multiply(part, ones, numbers)
        assert torch.equal(out, numbers.float())


@pytest.mark.parametrize("tokens", [1, 9, 200])
def test_layers_with_unlike_adapters_and_their_gradients(tokens):
    weights = [torch.randn(outputs, 45).bfloat16() for outputs in (70, 3, 129)]
    adapters = [Adapter(torch.randn(5, 45), torch.randn(70, 5), 2.0), None]
    adapters.append(Adapter(torch.randn(33, 45), torch.randn(129, 33), 0.25))
    biases = [None, torch.randn(3), torch.randn(129)]
    linears, rows = Linears(weights, biases, adapters), torch.randn(tokens, 45)
    outputs, bottlenecks = linears.forward(rows)
    upstream = [torch.randn_like(output) for output in outputs]
    rows_grad, adapter_grads = linears.backward(rows, bottlenecks, upstream)

    leaves = x, a, b, c, d = [tensor.double().requires_grad_() for tensor in (rows, *linears.trained)]
    expected = [x @ (w.double() + delta).T for w, delta in zip(weights, (2 * b @ a, 0, d @ c / 4), strict=True)]
    expected = [output if bias is None else output + bias for output, bias in zip(expected, biases, strict=True)]
    expected_grads = torch.autograd.grad(expected, leaves, [grad.double() for grad in upstream])
    for pair in zip([*outputs, rows_grad, *adapter_grads], [*expected, *expected_grads], strict=True):
        assert_close(*pair)


def test_a_matrix_that_is_given_new_memory_is_followed():
    weight, down, up = torch.ones(1, 1), torch.ones(1, 1), torch.ones(1, 1)
    linears = Linears([weight], [None], [Adapter(down, up, 1.0)])
    assert linears.forward(torch.ones(1, 1))[0][0].item() == 2
    weight.data, up.data = torch.full((1, 1), 3, dtype=torch.bfloat16), torch.full((1, 1), 4.0)
    assert linears.forward(torch.ones(1, 1))[0][0].item() == 7


@pytest.mark.parametrize("dtype", TYPES[1:])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(8, 32, 1), (13, 2080, 23), (101, 64, 7)])
def test_products_in_integers_are_finer_than_bf16_and_never_overflow(dtype, rows, depth, columns):
    torch.manual_seed(0)
    left, right = inside_nan(rows, depth)[0], inside_nan(depth, columns, dtype, turned=True)[0]
    left[0] = 1e6 * right[:, 0].float()  # the largest sum that there can be
    left[1, 5] = 1e9  # and the largest entry
    left[2] = 0
    out, frame = inside_nan(rows, columns)
    with in_integers():
        multiply(out, left, right, scale=0.5)
    exact = 0.5 * left.double() @ right.double()
    usual = 0.5 * left.double().norm(dim=1)[:, None] * right.double().norm(dim=0) / depth**0.5
    assert ((out - exact).abs() <= 2**-8 * usual).all()
    assert frame.isnan().sum() == frame.numel() - out.numel()
    assert_close(multiply(out, left, right, scale=0.5)[3:], exact[3:])  # float32 again, outside the block
