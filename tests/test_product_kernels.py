"""CUDA's kernels for one product agree to the bit, at the sizes where each takes over.

That includes cuBLASLt, whose order of summation NVIDIA does not promise.
"""

import numpy as np
import pytest

import weir.core as mx

pytestmark = pytest.mark.skipif(not mx.cuda.is_available(), reason="this machine has no CUDA GPU")

# Relative to the norm of the result.
ERROR = {"float16": 4e-4, "bfloat16": 3e-3, "float32": 2.5e-7, "float64": 1e-14}


def normal(rng, *shape, dtype="bfloat16"):
    return mx.array(rng.standard_normal(shape, np.float32)).astype(getattr(mx, dtype))


def wide(a):
    return np.array(a if a.dtype == mx.float64 else a.astype(mx.float32)).astype(np.float64)


def assert_same_rows(product, *arrays, counts=(1, 7, 33, 64, 65, 200)):
    """The last rows give alone what they give among all. Returns the whole result."""
    whole = product(*arrays)
    for count in counts:
        part = product(*(array[-count:] for array in arrays))
        np.testing.assert_array_equal(wide(part), wide(whole[-count:]), f"{count} rows")
    return whole


def assert_near(got, want, dtype):
    assert np.linalg.norm(wide(got) - want) <= ERROR[dtype] * np.linalg.norm(want)


@pytest.mark.parametrize("dtype", ERROR)
@pytest.mark.parametrize("transposed", [True, False], ids=["x@w.T", "x@w"])
@pytest.mark.parametrize(("m", "k", "n"), [(1400, 2064, 1160), (700, 4096, 328), (300, 20000, 40)])
def test_dense(rng, m, k, n, transposed, dtype):
    x, bias = normal(rng, m, k, dtype=dtype), normal(rng, n, dtype=dtype)
    w = normal(rng, n, k, dtype=dtype).T if transposed else normal(rng, k, n, dtype=dtype)
    whole = assert_same_rows(lambda x: mx.addmm(bias, x, w) if transposed else x @ w, x)
    assert_near(whole[:50], wide(x[:50]) @ wide(w) + transposed * wide(bias), dtype)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(200))
def test_the_library_agrees_at_random_sizes(seed):
    rng = np.random.default_rng(seed)
    m, n, k = (int(2 ** rng.uniform(6, 13)) // step * step for step in (1, 8, 16))
    batch = [int(rng.integers(2, 20))] * (max(m, n, k) < 1500)
    dtype = mx.float16 if seed % 5 == 0 else mx.bfloat16
    mx.random.seed(seed)
    x, w = mx.random.normal((*batch, m, k), dtype), mx.random.normal((*batch, k, n), dtype)
    w = w.reshape(*batch, n, k).swapaxes(-1, -2) if seed % 2 else w
    c = mx.random.normal((n,) if seed % 4 < 2 else (*batch, m, n), dtype)
    # Factors other than 1 go to weir's own kernel, and these change no bit but the exponent.
    got, own = (x @ w, mx.addmm(c, x, w, 2.0, 0.0))
    if seed % 3 == 0:
        got, own = mx.addmm(c, x, w), mx.addmm(c, x, w, 2.0, 2.0)
    differs = (2 * got != own) & (mx.abs(got) > 1e-4)
    assert not differs.any().item(), (batch, m, k, n, differs.mean().item())


def test_an_extreme_float32_changes_only_its_own_row_and_column(rng):
    x, w = normal(rng, 1400, 1100, dtype="float32"), normal(rng, 1100, 1160, dtype="float32")
    plain = wide(x @ w)
    x[-3, 5], x[-40, 1099], w[7, 9] = 1e-30, 1e20, 1e-35
    whole = wide(assert_same_rows(lambda x: x @ w, x))
    rows, columns = np.ix_(np.delete(np.arange(1400), [-3, -40]), np.delete(np.arange(1160), 9))
    np.testing.assert_array_equal(whole[rows, columns], plain[rows, columns])


@pytest.mark.parametrize(
    ("mode", "bits", "dtype", "transposed"),
    [
        ("affine", 4, "bfloat16", True),
        ("affine", 4, "bfloat16", False),
        ("affine", 6, "float16", True),
        ("mxfp4", 4, "bfloat16", True),
        ("affine", 8, "float32", True),
    ],
)
def test_quantized(rng, mode, bits, dtype, transposed):
    options = {"mode": mode, "bits": bits}
    parts = mx.quantize(normal(rng, 2100, 1152, dtype=dtype), **options)
    w = wide(mx.dequantize(parts[0], *map(widen_floats, parts[1:]), **options, dtype=mx.float32))
    w = w.T if transposed else w
    x = normal(rng, 2000, len(w), dtype=dtype)
    whole = assert_same_rows(
        lambda x: mx.quantized_matmul(x, *parts, transpose=transposed, **options), x
    )
    assert_near(whole[:50], wide(x[:50]) @ w, dtype)


def widen_floats(a):
    return a if a.dtype == mx.uint8 else a.astype(mx.float32)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_experts(rng, dtype):
    parts = mx.quantize(normal(rng, 16, 1030, 768, dtype=dtype))
    x = normal(rng, 3000, 1, 768, dtype=dtype)
    chosen = mx.array(np.sort(rng.choice(16, 3000, p=rng.dirichlet(np.ones(16)))))
    whole = assert_same_rows(
        lambda x, chosen: mx.gather_qmm(x, *parts, rhs_indices=chosen, sorted_indices=True),
        x,
        chosen,
        counts=(1, 8, 40, 500),
    )
    w = wide(mx.dequantize(parts[0], *map(widen_floats, parts[1:]))).swapaxes(1, 2)
    assert_near(whole[::150], wide(x[::150]) @ w[np.array(chosen)[::150]], dtype)


@pytest.mark.parametrize("rows", [1, 20])
def test_products_that_share_a_launch(rng, rows):
    x = normal(rng, rows, 512)
    weights = [mx.quantize(normal(rng, n, 512)) for n in (300, 16, 70, 1000, 33)]
    mx.eval(x, weights)
    together = [mx.quantized_matmul(x, *parts) for parts in weights]
    mx.eval(together)
    for got, parts in zip(together, weights, strict=True):
        np.testing.assert_array_equal(wide(got), wide(mx.quantized_matmul(x, *parts)))


@pytest.mark.parametrize("rows", [1001, 4099])
def test_a_linear_layer_at_a_count_of_rows_that_is_not_round(device, rng, rows):
    x, w, cotangent = (
        mx.array(rng.standard_normal(shape), mx.bfloat16)
        for shape in [(rows, 256), (384, 256), (rows, 384)]
    )
    (out,), gradients = mx.vjp(lambda x, w: x @ w.T, [x, w], [cotangent])
    x, w, cotangent = (np.array(each.astype(mx.float32), np.float64) for each in (x, w, cotangent))
    for got, want in zip([out, *gradients], [x @ w.T, cotangent @ w, cotangent.T @ x], strict=True):
        np.testing.assert_allclose(got.astype(mx.float32), want, atol=np.abs(want).max() / 200)
