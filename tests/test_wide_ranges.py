"""bfloat16 keeps its whole range in products, convolutions and attention.

Vulkan's and Metal's matrix units take only float16, so there these inputs are scaled, or fall back.
"""

import numpy as np
import pytest

import weir.core as mx
from switches import on_lavapipe

pytestmark = pytest.mark.usefixtures("device")


def draw(rng, shape, powers=0):
    """Normal numbers times powers of two, in bfloat16."""
    return mx.array((rng.standard_normal(shape) * 2.0**powers).astype(np.float32), mx.bfloat16)


def wide(array):
    return np.array(array.astype(mx.float32), np.float64)


def assert_rounded(got, want, sizes):
    """Each result is within an ulp of its own size, and float32's error of its terms' `sizes`."""
    assert np.all(np.abs(wide(got) - want) <= 2.0**-7 * np.abs(want) + 2e-6 * sizes)


@pytest.mark.parametrize("kind", ["lines", "steps", "elements", "one-hot"])
@pytest.mark.parametrize("transposed", [False, True], ids=["x@w.T", "x.T@y"])
def test_a_badly_scaled_product(kind, transposed, rng):
    m, n, k = 40, 24, 1104
    shapes = {"lines": [(m, 1), (1, n)], "elements": [(m, k), (k, n)]}.get(kind)
    if shapes:
        a, b = (rng.integers(-50, 50, shape) for shape in shapes)
    else:
        a = rng.integers(-50, 50, k)
        b = -a[:, None]
    a, b = draw(rng, (m, k), a), draw(rng, (k, n), b)
    if kind == "one-hot":
        b = mx.eye(k, n, dtype=mx.bfloat16)
    left, right = (mx.contiguous(a.T).T, b) if transposed else (a, mx.contiguous(b.T).T)
    assert_rounded(left @ right, wide(a) @ wide(b), np.abs(wide(a)) @ np.abs(wide(b)))


def test_what_is_not_finite_reaches_only_its_own_results(rng):
    a, b = draw(rng, (40, 1104)), draw(rng, (24, 1104))
    a[3, 7], a[20, 0], a[30, 9] = np.inf, np.nan, 2.0**100
    b[1, 7], b[2, 7], b[5, 50], b[6, 9] = 0, 2.0**-90, -np.inf, -(2.0**100)
    with np.errstate(all="ignore"):
        want = (wide(a)[:, None] * wide(b)).sum(-1).astype(np.float32)
    np.testing.assert_allclose(wide(a @ b.T), want, 2.0**-7, 1e-3)


def test_a_wide_row_leaves_the_others_their_bits(rng):
    x, w = draw(rng, (40, 1104)), draw(rng, (24, 1104))
    expected = x @ w.T
    x[17] = draw(rng, 1104, rng.integers(-60, 60, 1104))
    assert mx.array_equal((x @ w.T)[:17], expected[:17])


def test_a_badly_scaled_convolution_and_its_gradients(rng):
    channels, features = (rng.integers(-30, 30, 16) for _ in "cf")
    x = draw(rng, (2, 40, 16), channels + np.array([-9, 30])[:, None, None])
    w = draw(rng, (24, 3, 16), rng.integers(-30, 30, (24, 1, 1)) - channels)
    pull = draw(rng, (2, 38, 24), np.resize(features, 24))

    def reference(x, w, pull):
        patches = np.stack([x[:, tap : tap + 38] for tap in range(3)], 2)
        of_x = sum(np.pad(pull @ w[:, tap], [(0, 0), (tap, 2 - tap), (0, 0)]) for tap in range(3))
        return (
            np.einsum("bptc,ftc->bpf", patches, w),
            of_x,
            np.einsum("bptc,bpf->ftc", patches, pull),
        )

    outputs, gradients = mx.vjp(mx.conv1d, [x, w], [pull])
    exact = [wide(array) for array in (x, w, pull)]
    wanted = zip(reference(*exact), reference(*map(np.abs, exact)), strict=True)
    for got, (want, sizes) in zip([*outputs, *gradients], wanted, strict=True):
        assert_rounded(got, want, sizes)


def test_a_large_convolution_has_the_bits_of_its_parts(rng):
    """wgpu compiles a large one's geometry into its shaders."""
    if on_lavapipe():
        pytest.skip("a convolution this large takes a software adapter too long")
    x = draw(rng, (8, 33, 31, 64), rng.integers(-30, 30, (8, 1, 1, 1)) + rng.integers(-9, 9, 64))
    w, pull = (
        draw(rng, (72, 3, 3, 64), rng.integers(-30, 30, (72, 1, 1, 1))),
        draw(rng, (8, 33, 31, 72)),
    )

    def with_gradients(x, pull):
        (out,), gradients = mx.vjp(lambda x, w: mx.conv2d(x, w, 1, 1), [x, w], [pull])
        return out, *gradients

    out, of_x, of_w = with_gradients(x, pull)
    for part, whole in zip(with_gradients(x[5:6], pull[5:6]), (out, of_x), strict=False):
        assert mx.array_equal(part, whole[5:6])
    padded = np.pad(wide(x), [(0, 0), (1, 1), (1, 1), (0, 0)])
    for i, j in np.ndindex(3, 3):
        a, b = wide(pull).reshape(-1, 72).T, padded[:, i : i + 33, j : j + 31].reshape(-1, 64)
        assert_rounded(of_w[:, i, j], a @ b, np.abs(a) @ np.abs(b))


def test_badly_scaled_attention_and_its_gradients(rng):
    """Each head is scaled in a way of its own."""
    heads, length, width = 6, 40, 32
    powers = np.zeros((4, 1, heads, length, width), int)
    q, k, v, pull = powers[:, 0]
    q[1], k[1], v[1], pull[1] = 30, -30, 40, -35
    q[2] = rng.integers(-40, 40, width)
    k[2] = -q[2]
    v[3] = rng.integers(-40, 40, width)
    pull[4] = rng.integers(-18, 0, (length, 1))
    pull[5] = rng.integers(-60, 0, (length, 1))
    arrays = [draw(rng, each.shape, each) for each in powers]

    def attend(q, k, v):
        return mx.fast.scaled_dot_product_attention(q, k, v, scale=0.125)

    outputs, gradients = mx.vjp(attend, arrays[:3], arrays[3:])
    q, k, v, pull = map(wide, arrays)
    weights = np.exp(0.125 * q @ k.mT)
    weights /= weights.sum(-1, keepdims=True)
    pulls = 0.125 * weights * (pull @ v.mT - (pull * (weights @ v)).sum(-1, keepdims=True))
    sizes = 0.125 * weights * (np.abs(pull) @ np.abs(v.mT))
    factors = [(weights, weights, v), (pulls, sizes, k), (pulls.mT, sizes.mT, q)]
    factors.append((weights.mT, weights.mT, pull))
    for got, (left, size, right) in zip([*outputs, *gradients], factors, strict=True):
        assert np.all(np.abs(wide(got) - left @ right) <= 2.0**-6 * (size @ np.abs(right)))
