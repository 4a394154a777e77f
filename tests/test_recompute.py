"""Under a memory limit, values are dropped and computed again, and the bits stay the same."""

import gc
import re

import numpy as np
import pytest

import weir.core as mx
import weir.nn as nn

MIB = 1 << 20
LAYERS = 32


def make_step(reads_inside):
    def loss_fn(weights, x):
        for depth, w in enumerate(weights):
            hidden = nn.gelu(mx.fast.layer_norm(x, None, None, 1e-5) @ w)
            x = x + (hidden * mx.random.bernoulli(0.9, x.shape)) @ w.T
            if reads_inside and depth in (LAYERS // 2, LAYERS - 1):
                assert x.max().item() > 0
        return mx.square(x).mean()

    return mx.value_and_grad(loss_fn)


def peak_and_bytes(step, rng):
    weights = [mx.array(rng.normal(0, 0.1, (32, 32)).astype(np.float32)) for _ in range(LAYERS)]
    x = mx.array(rng.normal(size=(8192, 32)).astype(np.float32))
    mx.eval([w + 0 for w in [x, *weights]])
    gc.collect()
    mx.synchronize()
    before = mx.get_active_memory()

    def measure():
        mx.random.seed(0)
        mx.reset_peak_memory()
        loss, gradients = step(weights, x)
        mx.eval(loss, gradients)
        return mx.get_peak_memory() - before, [np.array(a).tobytes() for a in [loss, *gradients]]

    return before, measure


@pytest.mark.parametrize("form", ["plain", "compiled", "reads inside"])
@pytest.mark.parametrize("setter", [mx.set_memory_limit, mx.set_memory_cap])
def test_a_step_fits_a_third_of_its_memory_with_the_same_bits(device, rng, form, setter):
    step = make_step(reads_inside=form == "reads inside")
    if form == "compiled":
        step = mx.compile(step, inputs=mx.random.state, outputs=mx.random.state)
    before, measure = peak_and_bytes(step, rng)
    free_peak, expected = measure()
    old = setter(before + free_peak // 3)
    try:
        peak, results = measure()
    finally:
        setter(old)
    assert free_peak > 100 * MIB and peak <= free_peak / 3
    assert results == expected
    assert measure()[0] == free_peak


def test_a_refusal_says_how_much_would_be_enough(device, rng):
    before, measure = peak_and_bytes(make_step(reads_inside=False), rng)
    try:
        mx.set_memory_cap(before + 4 * MIB)
        with pytest.raises(MemoryError, match="would fit in") as refusal:
            measure()
        enough = float(re.search(r"would fit in ([\d.]+) MiB", str(refusal.value))[1]) * MIB
        mx.set_memory_cap(int(enough))
        assert measure()[0] < 50 * MIB
    finally:
        mx.set_memory_cap(None)


def test_no_cap_is_refused_above_one_that_is_enough(device, rng):
    """The convolution's workspace is memory too, beside that of the plan's arrays."""
    filters = mx.array(rng.normal(size=(512, 12, 512)).astype(np.float32))
    step = make_step(reads_inside=False)

    def with_convolution(weights, x):
        loss, gradients = step(weights, x)
        return loss + mx.conv1d(x.reshape(1, -1, 512)[:, :64], filters).sum(), gradients

    before, measure = peak_and_bytes(with_convolution, rng)
    free_peak, expected = measure()
    try:
        for cap in [*range(free_peak // 3, free_peak, 20 * MIB), free_peak - 4096]:
            mx.set_memory_cap(before + cap)
            assert measure()[1] == expected
    finally:
        mx.set_memory_cap(None)


def block(hidden, w):
    return hidden + mx.tanh(mx.tanh(hidden @ w) @ w.T)


def checked_block(hidden, w):
    hidden = block(hidden, w)
    assert not mx.isnan(hidden).any()
    return hidden


def fft_block(hidden, w):
    return mx.fft.irfft(mx.fft.rfft(block(hidden, w)))


def svd_block(hidden, w):
    """Spectral normalization. A GPU hands the factorization to the CPU."""
    _, values, _ = mx.linalg.svd(mx.stop_gradient(w))
    return block(hidden, w / values[0])


def cpu_block(hidden, w):
    """A step on the CPU that depends on the activations, and so ends a GPU's launch."""
    with mx.stream(mx.cpu):
        scale = mx.cos(hidden[0, 0])
    return block(hidden, w * scale)


@pytest.mark.parametrize("layer", [checked_block, fft_block, svd_block, cpu_block])
def test_recomputation_sees_through_reads_and_other_devices(device, layer):
    mx.random.seed(0)
    weights = [mx.random.normal((16, 16)) * 0.2 for _ in range(LAYERS)]
    x = mx.random.normal((16384, 16))
    mx.eval(weights, x)

    def loss(weights):
        hidden = x
        for w in weights:
            hidden = layer(hidden, w)
        return hidden.square().mean()

    gc.collect()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    free = np.array(mx.stack(mx.grad(loss)(weights)))
    assert mx.get_peak_memory() - before > 90 * MIB
    try:
        mx.set_memory_cap(before + 60 * MIB)
        np.testing.assert_array_equal(mx.stack(mx.grad(loss)(weights)), free)
    finally:
        mx.set_memory_cap(None)


def test_a_value_that_was_evicted_can_be_read_by_a_custom_rule(device):
    seen = []

    @mx.custom_function
    def double(x):
        return x * 2

    @double.vjp
    def double_vjp(x, cotangent, _):
        seen.append(x[0].item())
        return cotangent * 2

    def loss(x):
        for _ in range(16):
            x = double(mx.sin(mx.sin(mx.sin(x))))
            assert x[0].item() > 0
        return x.sum()

    x = mx.full((MIB // 4,), 0.5) + mx.array(np.zeros(MIB // 4, np.float32))
    free = np.array(mx.grad(loss)(x))
    expected, seen[:] = seen[:], []
    gc.collect()
    try:
        mx.set_memory_cap(mx.get_active_memory() + 56 * MIB)
        np.testing.assert_array_equal(mx.grad(loss)(x), free)
    finally:
        mx.set_memory_cap(None)
    assert seen == expected


def test_a_long_step_is_planned_once(device):
    """It has about 100,000 nodes, in several launches."""
    # Pending arrays that an earlier test's traceback holds would join the first launch.
    gc.collect()
    w, x = mx.random.normal((8, 8)) * 0.1, mx.random.normal((4, 8))
    mx.eval(w, x)

    def loss(w):
        hidden = x
        for _ in range(6000):
            hidden = mx.tanh(mx.tanh(hidden @ w) @ w.T) + hidden * 0.5
        return hidden.sum()

    mx.eval(mx.grad(loss)(w))
    before = mx.memory_stats()["plan_misses"]
    mx.eval(mx.grad(loss)(w))
    assert mx.memory_stats()["plan_misses"] == before


@pytest.mark.parametrize("wrap", [lambda function: function, mx.compile])
@pytest.mark.parametrize("spare", [24, 32, 48, 64])
def test_a_read_under_a_limit_keeps_no_value_from_inside_an_op(device, rng, wrap, spare):
    """Softmax and a compiled call are several nodes to the planner, and one array to the tape."""
    w = mx.array(rng.standard_normal((32, 32), np.float32) / 6)
    x = mx.array(rng.standard_normal((64, 32), np.float32))
    layer = wrap(lambda h, w: (mx.softmax(h, axis=-1) + h) @ w)

    def loss(w):
        hidden = layer(x @ w, w)
        value = mx.square(hidden + hidden).mean()
        assert value.item() > 0
        return value

    free = np.array(mx.grad(loss)(w))
    limit = mx.set_memory_limit(mx.get_active_memory() + spare * 1024)
    try:
        np.testing.assert_array_equal(mx.grad(loss)(w), free)
    finally:
        mx.set_memory_limit(limit)
