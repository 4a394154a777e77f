"""Elementwise ops that a product takes as its epilogue give the bits of separate kernels."""

import numpy as np
import pytest

import weir.core as mx
import weir.nn as nn

# Relative to the norm of the result, after a few roundings.
ERROR = {"float16": 1.5e-3, "bfloat16": 1e-2, "float32": 1e-6}


def normal(*shape, dtype="float32"):
    array = mx.random.normal(shape).astype(getattr(mx, dtype))
    mx.eval(array)
    return array


def wide(a):
    return np.array(a.astype(mx.float32)).astype(np.float64)


def sigmoid(m, x):
    return 1 / (1 + m.exp(-x))


# Each takes a module, the product, and two arrays of its shape.
EPILOGUES = {
    "activation": lambda m, y, a, b: [y * sigmoid(m, y)],
    "product kept": lambda m, y, a, b: [y, m.maximum(y, 0)],
    "residual": lambda m, y, a, b: [a + y],
    "row and column": lambda m, y, a, b: [y * a[0] + b[..., :1]],
    "two results": lambda m, y, a, b: [y * a, m.tanh(b) * y],
    "wider and narrower": lambda m, y, a, b: [y + m.zeros((), m.float32), m.isnan(y) | (a > 0)],
    "position": lambda m, y, a, b: [m.where(m.arange(y.shape[-1]) % 3 == 0, y, a)],
    "part of a whole": lambda m, y, a, b: [m.concatenate([a[..., :3], y * 2], -1)],
}


def assert_fuses_exactly(product, epilogue, *others):
    """Returns the results, and the product as it is alone."""
    alone = product()
    mx.eval(alone)
    apart = epilogue(mx, alone, *others)
    mx.eval(apart)
    fused = epilogue(mx, product(), *others)
    mx.eval(fused)
    for got, want in zip(fused, apart, strict=True):
        assert got.dtype == want.dtype
        assert mx.array_equal(got, want).item()
    return fused, alone


def sizes(device):
    """Ragged, and on a GPU enough to fill it."""
    return (4099, 208, 1096) if device == mx.gpu else (331, 272, 264)


@pytest.mark.parametrize("name", EPILOGUES)
@pytest.mark.parametrize("dtype", ERROR)
def test_matmul(device, name, dtype):
    mx.random.seed(0)
    (m, k, n), epilogue = sizes(device), EPILOGUES[name]
    x, w, bias = normal(m, k, dtype=dtype) / 16, normal(n, k, dtype=dtype), normal(n, dtype=dtype)
    a, b, stored = normal(m, n, dtype=dtype), normal(m, n, dtype=dtype), mx.contiguous(w.T)
    mx.eval(x, stored)
    assert_fuses_exactly(lambda: x @ stored, epilogue, a, b)
    results, _ = assert_fuses_exactly(lambda: mx.addmm(bias, x, w.T), epilogue, a, b)
    exact = wide(x[-40:]) @ wide(w).T + wide(bias)
    rows = [wide(a[-40:]), wide(b[-40:])]
    if name == "row and column":
        rows[0] = wide(a[:40])
    for got, want in zip(results, epilogue(np, exact, *rows), strict=True):
        assert np.linalg.norm(wide(got[-40:]) - want) <= ERROR[dtype] * np.linalg.norm(want)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("dtype", "steps"), [("bfloat16", (8, 16)), ("float32", (4, 1))])
def test_random_sizes_and_addresses(device, dtype, steps, seed):
    rng = np.random.default_rng(seed)
    mx.random.seed(seed)
    n, k = (int(2 ** rng.uniform(6, 10)) // step * step for step in steps)
    m = (1 << 22 if device == mx.gpu else 1 << 16) // n + int(rng.integers(1, 300))

    def shifted(*shape):
        """It starts at an address that only its elements are aligned to."""
        shift = int(rng.integers(0, 3))
        return normal(np.prod(shape) + shift, dtype=dtype)[shift:].reshape(shape)

    x, bias, a, b = shifted(m, k), shifted(n), shifted(m, n), shifted(m, n)
    w = shifted(n, k).T if seed % 2 else shifted(k, n)
    mx.eval(x, w, bias, a, b)
    # A CUDA graph is made of a launch that repeats.
    for _ in range(5):
        assert_fuses_exactly(lambda: mx.addmm(bias, x, w), EPILOGUES["two results"], a, b)


@pytest.mark.parametrize(
    "shape", [(40, 1, 64, 48), (5, 9, 300, 130), (1, 35, 20, 2100), (1, 700, 3, 16)]
)
@pytest.mark.parametrize("name", ["product kept", "row and column", "position", "part of a whole"])
def test_batches_and_extreme_shapes(device, name, shape):
    mx.random.seed(0)
    batch, m, k, n = shape
    x, w, (a, b) = normal(batch, m, k), normal(batch, n, k), normal(2, batch, m, n)
    assert_fuses_exactly(lambda: x @ w.swapaxes(1, 2), EPILOGUES[name], a, b)


@pytest.mark.parametrize("name", ["two results", "row and column", "wider and narrower"])
@pytest.mark.parametrize(
    "shape", [(1, 9001, 40, 132), (5, 333, 24, 700), (9, 40, 33, 3000), (7, 190, 1100, 804)]
)
def test_float32_tiles(device, name, shape):
    """Each size of CUDA's tiles, by FMAs and by tensor cores, with ragged edges inside a batch."""
    mx.random.seed(0)
    batch, m, k, n = shape
    x, w, c = normal(batch, m, k) / k**0.5, normal(batch, k, n), normal(batch, m, n)
    # Addresses that only an element is aligned to.
    a, b = normal(2 * batch * m * n + 1)[1:].reshape(2, batch, m, n)
    # Tensor cores compute such a row again in float64.
    x[-1, 5, 3] = 1e-30
    mx.eval(x, a, b)
    results, _ = assert_fuses_exactly(lambda: mx.addmm(c, x, w, 2, -1), EPILOGUES[name], a, b)
    exact = EPILOGUES[name](np, 2 * wide(x) @ wide(w) - wide(c), wide(a), wide(b))
    for got, want in zip(results, exact, strict=True):
        assert np.linalg.norm(wide(got) - want) <= ERROR["float32"] * np.linalg.norm(want)


def test_zeros_keep_their_signs_and_nans_their_places(device):
    m, k, n = sizes(device)
    x, w = mx.zeros((m, k), mx.bfloat16), -mx.abs(normal(k, n, dtype="bfloat16"))
    x[5, 7], x[-1, -1] = float("nan"), float("inf")
    mx.eval(x, w)
    assert_fuses_exactly(lambda: x @ w, lambda m, y: [m.where(m.isnan(y), 1, y).view(m.uint16)])


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_residual_is_updated_in_place(device, dtype):
    m, k, n = sizes(device)
    x, w, total = (normal(*shape, dtype=dtype) for shape in [(m, k), (k, n), (m, n)])
    product = x @ w
    want = total + product + product
    mx.eval(product, want)
    for _ in range(2):
        total = total + x @ w
        mx.eval(total)
    assert mx.array_equal(total, want).item()


@pytest.mark.parametrize("name", ["activation", "product kept", "residual", "row and column"])
@pytest.mark.parametrize(
    "kind", ["plain", "strided", "grouped", "depthwise", "transposed", "with gaps", "quantized"]
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_other_producers(device, dtype, kind, name):
    mx.random.seed(0)
    x, w = normal(3, 30, 33, 64, dtype=dtype), normal(64, 3, 3, 64, dtype=dtype) / 24
    packed = mx.quantize(w[:, 0, 0])
    product = {
        "plain": lambda: mx.conv2d(x, w, 1, 1),
        "strided": lambda: mx.conv2d(x[..., :48], w[..., :48], 2),
        "grouped": lambda: mx.conv2d(x, w[..., :2], 1, 1, groups=32),
        "depthwise": lambda: mx.conv2d(x, w[..., :1], 1, 1, groups=64),
        "transposed": lambda: mx.conv_transpose2d(x[..., :32], w[..., :32], 2),
        "with gaps": lambda: mx.conv_transpose2d(x, w[:, :1, :1], 2),
        "quantized": lambda: mx.quantized_matmul(x, *packed),
    }[kind]
    a, b = normal(2, *product().shape, dtype=dtype)
    assert_fuses_exactly(product, EPILOGUES[name], a, b)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_gradients_of_a_gated_layer(device, dtype):
    mx.random.seed(0)
    m, k, n = sizes(device)
    x = normal(m, k, dtype=dtype)
    weights = [normal(*shape, dtype=dtype) / 16 for shape in [(k, n), (k, n), (n, k)]]

    def gradients(keep):
        def loss(gate, up, down):
            hidden = nn.silu(keep(x @ gate)) * keep(x @ up)
            return (keep(hidden) @ down).astype(mx.float32).square().sum()

        return mx.grad(loss, (0, 1, 2))(*weights)

    @mx.custom_function
    def stored(y):
        mx.eval(y)
        return y

    @stored.vjp
    def _(primal, cotangent, output):
        mx.eval(cotangent)
        return cotangent

    for got, want in zip(gradients(lambda y: y), gradients(stored), strict=True):
        assert mx.array_equal(got, want).item()


@pytest.mark.parametrize("name", EPILOGUES)
@pytest.mark.parametrize(
    ("batch", "m", "k", "n", "dtype"),
    [
        ((), 64, 4, 33, "float32"),
        ((2, 3), 5, 32, 4, "bfloat16"),
        ((), 40, 20_000, 3, "float32"),
        ((), 7, 1, 5, "float16"),
    ],
)
def test_thin_weights(device, name, batch, m, k, n, dtype):
    """CUDA reduces these by columns, by rows, in two launches, and over a single term."""
    mx.random.seed(0)
    x, w = normal(*batch, m, k, dtype=dtype) / k**0.5, normal(*batch, n, k, dtype=dtype).mT
    bias, (a, b) = normal(n, dtype=dtype), normal(2, *batch, m, n, dtype=dtype)
    mx.eval(x, w, a, b)
    results, _ = assert_fuses_exactly(lambda: mx.addmm(bias, x, w), EPILOGUES[name], a, b)
    exact = EPILOGUES[name](np, wide(x) @ wide(w) + wide(bias), wide(a), wide(b))
    for got, want in zip(results, exact, strict=True):
        assert np.linalg.norm(wide(got) - want) <= ERROR[dtype] * np.linalg.norm(want)


@pytest.mark.parametrize(
    "shape",
    [(1, 301, 1100), (3, 301, 1100), (8, 512, 96), (20, 40, 130), (32, 256, 70), (2, 9000, 32)],
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_weights_that_are_widened_have_the_bits_of_their_cast(device, dtype, shape):
    mx.random.seed(0)
    m, k, n = shape
    rows, bias, w = normal(m, k), normal(n), normal(n + 1, k, dtype=dtype)[1:]
    rows[0, 0] = 1e-30
    layouts = [(rows, w.T), (rows, mx.contiguous(w.T)), (mx.contiguous(rows.T).T, w.T)]
    mx.eval(layouts)
    for x, weights in layouts:
        cast = weights.astype(mx.float32)
        mx.eval(cast)
        got = mx.addmm(bias, x, weights)
        assert mx.array_equal(got, mx.addmm(bias, x, cast)).item()
        want = wide(x) @ wide(weights) + wide(bias)
        assert np.linalg.norm(wide(got) - want) <= ERROR["float32"] * np.linalg.norm(want)


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 5, 1), (1, 300, 1), (1, 5, 3), (3, 5, 1)])
@pytest.mark.parametrize("dtype", ERROR)
def test_results_of_one_row_or_column(device, shape, dtype):
    mx.random.seed(0)
    m, k, n = shape
    x, w = normal(m, k, dtype=dtype), normal(k, n, dtype=dtype)
    a, b = normal(m, n, dtype=dtype), normal(m, n, dtype=dtype)
    for epilogue in EPILOGUES.values():
        _, product = assert_fuses_exactly(lambda: x @ w, epilogue, a, b)
    np.testing.assert_allclose(wide(product), wide(x) @ wide(w), 0, ERROR[dtype] * 4 * k**0.5)
