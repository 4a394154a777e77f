"""Float32 products that are large enough for a GPU's tensor cores keep float32's accuracy."""

import numpy as np
import pytest

import weir.core as mx
from switches import on_wgpu

ROWS, COLUMNS = 1300, 1100


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def assert_product(got, a, b, addend=0.0):
    """Each element is within a few roundings of the sum of its terms' sizes."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    error = np.abs(np.array(got) - (a @ b + addend))
    assert np.all(error <= 1.5e-6 * (np.abs(a) @ np.abs(b) + np.abs(addend)) + 1e-43)


@pytest.mark.parametrize("sizes", [(ROWS, 200, COLUMNS), (ROWS + 1, 67, COLUMNS + 3)])
@pytest.mark.parametrize("scale", [1.0, 1e-30])
def test_every_layout(device, rng, sizes, scale):
    rows, inner, columns = sizes
    a, b = normal(rng, rows, inner) * np.float32(scale), normal(rng, inner, columns)
    for left in (mx.array(a), mx.array(a.T.copy()).T):
        for right in (mx.array(b), mx.array(b.T.copy()).T):
            assert_product(left @ right, a, b)


def test_a_batch_with_an_addend(device, rng):
    a, b, c = normal(rng, 3, 10, 250, 96), normal(rng, 10, 96, 252), normal(rng, 250, 1)
    assert_product(mx.addmm(*map(mx.array, (c, a, b)), alpha=0.5, beta=2.0), a / 2, b, 2.0 * c)


@pytest.mark.parametrize("powers", [(0, 0), (-12, 12), (-18, -17), (-36, 30), (-21, -21), (17, 17)])
def test_positive_and_badly_scaled_operands(device, rng, powers):
    if on_wgpu() and sum(powers) < -38:
        pytest.skip("a Vulkan or Metal driver may flush subnormal results to zero")
    a, b = (rng.uniform(0.5, 1, shape) for shape in [(ROWS, 128), (128, COLUMNS)])
    a[::3] *= 10.0 ** powers[0]
    b[:, ::5] *= 10.0 ** powers[1]
    a, b = a.astype(np.float32), b.astype(np.float32)
    assert_product(mx.array(a) @ mx.array(b), a, b)


def test_the_identity_changes_no_bit(device, rng):
    a = normal(rng, ROWS, COLUMNS)
    np.testing.assert_array_equal(mx.array(a) @ mx.eye(COLUMNS), a)
    np.testing.assert_array_equal(mx.eye(ROWS) @ mx.array(a), a)


def test_infinities_and_nans_reach_only_their_own_results(device, rng):
    a, b = normal(rng, ROWS, 128), normal(rng, 128, COLUMNS)
    a[3, 127], a[700, 0], b[50, 900], b[127, 5] = np.inf, np.nan, -np.inf, 0
    a[400, 9], b[9, 300] = 1e30, -1e30
    with np.errstate(all="ignore"):
        want = (a.astype(np.float64) @ b.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(mx.array(a) @ mx.array(b), want, 1e-5, 1e-4)
