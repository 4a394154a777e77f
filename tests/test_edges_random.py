"""Distributions over wide ranges, in their tails and in 16 bits. All draws are seeded."""

import math

import numpy as np
import pytest

import weir.core as mx
from extremes import FLOATS, assert_rounded, largest, name_of, slope, wide
from oracle import library

COUNT, inf = 20_000, math.inf
each_float = pytest.mark.parametrize("dtype", FLOATS, ids=name_of)


def key():
    return mx.random.key(7)


def assert_even(classes, count):
    """A chi-squared test that each of `count` classes is equally likely."""
    seen, mean = np.bincount(classes, minlength=count), len(classes) / count
    assert len(seen) == count
    assert ((seen - mean) ** 2 / mean).sum() < count + 6 * math.sqrt(2 * count)


RANGES = [
    (0, 10**7, mx.int32),
    (0, 1 << 24, mx.int32),
    (0, 2**31 - 1, mx.int32),
    (-(2**31), 2**31, mx.int32),
    (0, 3 << 30, mx.uint32),
    (10**7, 10**7 + 24, mx.int32),
    (-(2**62) - 24, -(2**62), mx.int64),
    (-(2**63), 2**63, mx.int64),
    (0, 3 << 62, mx.uint64),
    (2**64 - 25, 2**64 - 1, mx.uint64),
    (-128, 128, mx.int8),
    (-1000, 100_000, mx.int32),
]


def test_neighbouring_integers_are_equally_likely(device):
    """Rounding float32 draws would give some of these 16 of its steps, and others 17."""
    high = 2**25 // 33
    assert_even(np.array(mx.random.randint(0, high, (1 << 25,), key=key())), high)


@pytest.mark.parametrize(("low", "high", "dtype"), RANGES, ids=name_of)
def test_integers_are_even_in_their_high_and_low_digits(device, low, high, dtype):
    draws = mx.random.randint(low, high, (COUNT,), dtype, key()).tolist()
    assert_even([(draw - low) * 8 // (high - low) for draw in draws], 8)
    for modulus in (3, 8):
        assert_even([draw % modulus for draw in draws], modulus)
    bounds = mx.array(low), mx.array(high)
    assert mx.random.randint(*bounds, (COUNT,), dtype, key()).tolist() == draws


def test_a_wide_range_has_more_than_32_random_bits(device):
    draws = np.array(mx.random.randint(0, 2**62, (300_000,), mx.int64, key()))
    assert len(np.unique(draws)) == len(draws)


@pytest.mark.parametrize(("low", "high"), [(0, 0), (5, -5), (2**40, 2**40), (2**40, -(2**40))])
def test_an_empty_range_gives_its_start(device, low, high):
    for bounds in [(low, high), (mx.array(low), mx.array(high))]:
        assert mx.random.randint(*bounds, (2,), mx.int64).tolist() == [low, low]


@pytest.mark.parametrize(("low", "high", "dtype"), [(0, 2**32, None), (-1, 9, mx.uint8)])
def test_a_range_that_its_dtype_cannot_hold_raises(low, high, dtype):
    with pytest.raises(ValueError, match="does not fit"):
        mx.random.randint(low, high, dtype=dtype)
    with pytest.raises(ValueError, match="does not fit"):
        mx.random.randint(mx.array(low), mx.array(high), dtype=dtype).item()


def test_array_bounds_may_span_all_of_a_narrow_dtype(device):
    draws = mx.random.randint(mx.array(-128), mx.array(128), (4096,), mx.int8)
    assert (draws.min().item(), draws.max().item()) == (-128, 127)


@each_float
def test_uniform_numbers_stay_below_their_bound(device, dtype):
    big, eps = largest(dtype), mx.finfo(dtype).eps
    for low, high in [(1, 2), (-1 - 4 * eps, -1), (4, 4 + 8 * eps), (-big, big), (-1, 1)]:
        draws = wide(mx.random.uniform(low, high, (COUNT,), dtype, key()))
        assert low <= draws.min() < draws.max() < high
        bounds = mx.array(low, dtype), mx.array(high, dtype)
        assert (wide(mx.random.uniform(*bounds, (COUNT,), dtype, key())) == draws).all()
    assert mx.random.uniform(3, 3, (), dtype).item() == 3


def log_tail(x):
    """The logarithm of the normal distribution's mass above `x`."""
    if x < 30:
        return math.log(math.erfc(x / 2**0.5) / 2)
    return -x * x / 2 - math.log(math.sqrt(2 * math.pi) * (x + 1 / (x + 2 / (x + 3 / x))))


def truncated_quantile(low, high, share):
    if high < -low:
        return -truncated_quantile(-high, -low, 1 - share)
    top = min(high, max(low, 0) + 50)
    target = log_tail(low) + math.log(1 - share + share * math.exp(log_tail(top) - log_tail(low)))
    left, right = max(low, -50), top
    for _ in range(60):
        middle = (left + right) / 2
        left, right = (middle, right) if log_tail(middle) > target else (left, middle)
    return left


BOUNDS = [(-inf, inf), (-2, 2), (2, 50), (3, 3.25), (4, inf), (-7, -6), (40, 41), (-inf, -1000)]


@each_float
@pytest.mark.parametrize(("low", "high"), BOUNDS)
def test_truncated_normal_inverts_its_distribution_function(device, low, high, dtype):
    shares = wide(mx.random.uniform(shape=(COUNT,), key=key()))
    draws = mx.random.truncated_normal(low, high, (COUNT,), dtype, key())
    order = np.argsort(shares)
    chosen = [*order[:10], *order[::500], *order[-10:]]
    want = [truncated_quantile(low, high, share) for share in shares[chosen]]
    # In the bulk the draws are MLX's, whose levels are rounded to the dtype.
    error = {mx.float32: 3e-4, mx.float16: 0.03, mx.bfloat16: 0.08}[dtype]
    error = error if min(abs(low), abs(high)) < 4 or low < 0 < high else 0
    rtol = max(mx.finfo(dtype).eps, 5e-5)
    np.testing.assert_allclose(wide(draws)[chosen], want, rtol, error)
    bounds = mx.array(low, dtype), mx.array(high, dtype)
    assert mx.array_equal(mx.random.truncated_normal(*bounds, (COUNT,), dtype, key()), draws)


@pytest.mark.parametrize("low", [-9.0, 1.0, 6.0])
def test_truncated_normal_has_a_slope_by_its_bound(device, low):
    shares = wide(mx.random.uniform(shape=(8,), key=key()))
    got = slope(lambda low: mx.random.truncated_normal(low, inf, key=key()), mx.full(8, low))
    above, below = (
        np.array([truncated_quantile(low + step, inf, share) for share in shares])
        for step in (1e-5, -1e-5)
    )
    np.testing.assert_allclose(got, (above - below) / 2e-5, 1e-3, 1e-5)


def test_truncated_normal_at_the_end_of_its_dtype(device):
    assert_rounded(mx.random.truncated_normal(3e38, inf, (4,)), 3e38, mx.float32)


@each_float
@pytest.mark.parametrize(
    ("name", "beyond", "mass"),
    [("gumbel", 8, math.exp(-8)), ("laplace", 8, math.exp(-8) / 2), ("normal", 3.5, 2.326e-4)],
)
def test_tails_are_not_cut_off(device, name, beyond, mass, dtype):
    draws = wide(getattr(mx.random, name)((400_000,), dtype, key=key()))
    assert np.isfinite(draws).all()
    assert (draws > beyond).mean() == pytest.approx(mass, rel=0.4)


@each_float
def test_certain_events(device, dtype):
    draws = mx.random.bernoulli(mx.array([0, 1], dtype), (COUNT, 2), key())
    assert draws.sum(0).tolist() == [0, COUNT]


@each_float
@pytest.mark.parametrize("rows", [1, 2])
def test_classes_with_equal_logits_are_equally_likely(device, rows, dtype):
    for logit in (0, largest(dtype), -largest(dtype), inf):
        logits = mx.array([[-inf, logit, -inf, logit, logit, -inf]] * rows, dtype)
        draws = np.array(mx.random.categorical(logits, num_samples=3000, key=key())).ravel()
        assert set(draws) == {1, 3, 4}
        assert_even(np.searchsorted([1, 3, 4], draws), 3)


def test_singular_and_indefinite_covariances(device):
    def draw(covariance):
        return wide(mx.random.multivariate_normal(mx.ones(2), mx.array(covariance), (999,)))

    assert (draw([[0.0, 0], [0, 0]]) == 1).all()
    twins = draw([[1e30, 1e30], [1e30, 1e30]]) / 1e15
    assert abs(twins[:, 0] - twins[:, 1]).max() < 0.01 < 0.8 < twins.std() < 1.2
    with pytest.raises((ValueError, RuntimeError), match="positive definite"):
        draw([[1.0, 2], [2, 1]])


@pytest.mark.parametrize(
    "code",
    [
        "randint(0, 50257, (9999,))",
        "randint(-3, 60000, (9999,))",
        "randint(0, 2**24, (9999,))",
        "randint(1990, 2030, (9999,))",
        "uniform(-0.1, 0.1, (9999,), mx.float16)",
        "categorical(mx.arange(60.0).reshape(3, 20) / 9, num_samples=999)",
        "categorical(mx.arange(20.0) / 9, num_samples=999)",
    ],
)
def test_draws_that_mlx_has_right_are_the_same(code):
    def draw(core):
        core.random.seed(3)
        return [eval(code, vars(core.random) | {"mx": core}).tolist() for _ in range(2)]

    assert draw(mx) == draw(library("mlx").mx)


@pytest.mark.parametrize(("high", "dtype"), [(inf, mx.float32), (1e5, mx.float16)])
def test_uniform_refuses_bounds_that_its_dtype_cannot_hold(high, dtype):
    with pytest.raises(ValueError, match="must be finite"):
        mx.random.uniform(0, high, (2,), dtype)


DRAWS = {
    "plain": mx.random.categorical,
    "many": lambda logits: mx.random.categorical(logits, num_samples=3),
    "first axis": lambda logits: mx.random.categorical(logits.T, 0),
    "compiled": mx.compile(lambda logits: mx.random.categorical(logits * 2)),
    "mapped": mx.vmap(mx.random.categorical),
    "mapped and compiled": mx.compile(mx.vmap(mx.random.categorical)),
}


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("how", DRAWS)
def test_logits_that_are_no_distribution_fail_when_the_draws_are_read(device, how, rows):
    good = [-inf, -inf, -1e30]
    for bad in [-inf] * 3, [0, math.nan, 1], [inf, 0, math.nan]:
        draws = DRAWS[how](mx.array([good] * (rows - 1) + [bad], mx.bfloat16)) + 1
        with pytest.raises(ValueError, match=r"\[categorical\] .* NaN, or only -inf"):
            draws.tolist()
    assert (np.array(DRAWS[how](mx.array([good] * rows, mx.bfloat16))) == 2).all()


def test_a_probability_of_nan_fails(device):
    with pytest.raises(ValueError, match="NaN"):
        mx.random.bernoulli(math.nan)
    draws = mx.random.bernoulli(mx.array([1, math.nan]), (3, 2))
    with pytest.raises(ValueError, match=r"\[bernoulli\] .* NaN"):
        draws.tolist()


@pytest.mark.parametrize("how", ["plain", "compiled"])
def test_draws_that_are_masked_afterwards_pass_without_index_errors(device, how):
    before = mx.set_index_errors(False)
    try:
        padded, real = DRAWS[how](mx.array([[-inf, -inf], [-inf, 0]])).tolist()
        assert (padded in (0, 1), real) == (True, 1)
        assert mx.random.bernoulli(mx.array([math.nan, 1]))[1].item()
    finally:
        mx.set_index_errors(before)
