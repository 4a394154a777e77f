"""A product followed by cross-entropy is made a few rows at a time, with the bits of the whole."""

import numpy as np
import pytest

import weir.core as mx
import weir.nn as nn

WIDTH = 64


def head(device, dtype):
    """Features, weights, a bias and labels, whose logits are just large enough to be tiled."""
    if device == mx.gpu and not mx.cuda.is_available():
        pytest.skip("Vulkan and Metal GPUs do not tile products")
    rows, logits_bytes = (8300, 1 << 30) if device == mx.gpu else (2100, 64 << 20)
    classes = logits_bytes // dtype.size // (rows - 100) // 8 * 8
    mx.random.seed(0)
    x, w, bias = (
        mx.random.normal(shape).astype(dtype) / 4
        for shape in [(4, rows // 4, WIDTH), (classes, WIDTH), (classes,)]
    )
    labels = mx.random.randint(0, classes, x.shape[:2])
    mx.eval(x, w, bias, labels)
    return x, w, bias, labels, logits_bytes


def with_peak(run):
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    results = run()
    mx.eval(results)
    return results, mx.get_peak_memory() - before


def wide(a):
    return np.array(a.astype(mx.float32)).astype(np.float64)


PRODUCTS = {
    "linear": lambda x, w, bias: mx.addmm(bias, x, w.T),
    "stored by columns": lambda x, w, bias: x @ mx.contiguous(w.T),
    "soft-capped": lambda x, w, bias: 30 * mx.tanh(x @ w.T / 30),
    "quantized": lambda x, w, bias: mx.quantized_matmul(x, *mx.quantize(mx.stop_gradient(w))),
}


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_a_step_holds_few_logits_and_has_the_bits_of_the_whole(device, dtype, name):
    x, w, bias, labels, logits_bytes = head(device, dtype)

    def loss(x, w, bias, after_product=lambda logits: None):
        logits = PRODUCTS[name](x, w, bias)
        after_product(logits)
        losses = nn.losses.cross_entropy(logits.astype(mx.float32), labels)
        return (losses * (labels % 5 > 0)).sum() / (labels % 5 > 0).sum()

    step = mx.value_and_grad(loss, (0, 1, 2))
    (value, gradients), peak = with_peak(lambda: step(x, w, bias))
    alone, peak_alone = with_peak(lambda: loss(x, w, bias))
    assert max(peak, peak_alone) < 0.7 * logits_bytes

    whole_value, whole_gradients = step(x, w, bias, mx.eval)
    assert value.item() == alone.item() == whole_value.item()
    for got, want in zip(gradients, whole_gradients, strict=True):
        assert mx.array_equal(got, want).item()


@pytest.mark.parametrize(("dtype", "error"), [(mx.float32, 2e-6), (mx.bfloat16, 6e-3)], ids=str)
def test_gradients_against_float64(device, dtype, error):
    x, w, bias, labels, _ = head(device, dtype)

    def loss(x, w, bias):
        return nn.losses.cross_entropy(mx.addmm(bias, x, w.T).astype(mx.float32), labels).sum()

    of_x, of_w, of_bias = mx.grad(loss, (0, 1, 2))(x, w, bias)
    # The gradients of a few classes and a few rows need only each row's normalizer from the rest.
    normalizers = wide(mx.logsumexp(mx.addmm(bias, x, w.T).astype(mx.float32), -1)).ravel()
    x, w, bias, labels = wide(x).reshape(-1, WIDTH), wide(w), wide(bias), np.array(labels).ravel()

    def slopes(rows, classes):
        logits = x[rows] @ w[classes].T + bias[classes]
        is_label = labels[rows, None] == np.arange(len(w))[classes]
        return np.exp(logits - normalizers[rows, None]) - is_label

    rows, classes, everything = slice(None, None, 97), slice(None, None, 61), slice(None)
    for got, want in [
        (of_x.reshape(-1, WIDTH)[rows], slopes(rows, everything) @ w),
        (of_w[classes], slopes(everything, classes).T @ x),
        (of_bias[classes], slopes(everything, classes).sum(0)),
    ]:
        assert np.linalg.norm(wide(got) - want) <= error * np.linalg.norm(want)


def test_a_gradient_that_needs_the_whole_loss_first_is_right(device):
    x, w, _, labels, _ = head(device, mx.float32)

    def loss(x, w):
        return nn.losses.cross_entropy(x @ w.T, labels, reduction="mean")

    value, plain = mx.value_and_grad(loss, (0, 1))(x, w)
    squared = mx.grad(lambda x, w: loss(x, w) ** 2, (0, 1))(x, w)
    for got, want in zip(squared, plain, strict=True):
        want = 2 * value.item() * wide(want)
        assert np.linalg.norm(wide(got) - want) <= 1e-6 * np.linalg.norm(want)


@pytest.mark.parametrize("width", [1, 3, 20, 70])
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_tiles_do_not_change_the_bits_of_a_sum_on_the_cpu(dtype, width):
    with mx.stream(mx.cpu):
        slopes, *_ = head(mx.cpu, dtype)
        slopes = mx.tile(slopes.reshape(-1, WIDTH), (1, 512 // dtype.size))
        x = mx.random.normal((len(slopes), width)).astype(dtype)
        for a, b in [(slopes, x), (x, slopes)]:
            # Few columns of the wide operand are too few to be tiled.
            few = a[:, :100].T @ b[:, :100]
            assert mx.array_equal((a.T @ b)[:100, :100], few).item()
