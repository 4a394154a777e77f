"""Ops on many elements, and their derivatives, at ties, zeros, masks and each dtype's extremes."""

import numpy as np
import pytest

import weir.core as mx
from edges import FLOATS, array, check, exact, inf, jvp, limits, nan, vjp

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
WEIGHTS = np.array([1, -2, 0.5, 3, 0.25, 2, -1])


def ratio(a, b):
    return np.where(a == 0, 0, a / b)


def mean(x):
    return x.mean(-1, keepdims=True)


def centered(x):
    return x - x[:, :1] - mean(x - x[:, :1])


def rms(x, eps=0):
    return np.sqrt(mean(x * x) + eps)


def p_norm(power):
    def value(x):
        return (abs(x) ** power).sum(-1, keepdims=True) ** (1 / np.longdouble(power))

    def slope(x):
        return np.where(x == 0, 0, np.sign(x) * (abs(x) / value(x)) ** (power - 1))

    return lambda x: mx.linalg.norm(x, power, -1, True), value, slope


def normalization(op, center):
    def value(x):
        return center(x) / rms(center(x), 2.0**-20)

    def slope(x):
        along = value(x) * mean(value(x) * WEIGHTS)
        return (center(WEIGHTS[None]) - along) / rms(center(x), 2.0**-20)

    return op, value, slope


# For each op on rows: the op, its value, and its gradient, given WEIGHTS if it keeps the row.
ROWS = {
    "mean": (lambda x: x.mean(-1, True), mean, lambda x: 1 / np.longdouble(7)),
    "var": (
        lambda x: x.var(-1, True),
        lambda x: mean(centered(x) ** 2),
        lambda x: centered(x) / 3.5,
    ),
    "std": (
        lambda x: x.std(-1, True),
        lambda x: rms(centered(x)),
        lambda x: ratio(centered(x), 7 * rms(centered(x))),
    ),
    "norm": p_norm(2),
    "3-norm": p_norm(3),
    "0.5-norm": p_norm(0.5),
    "rms_norm": normalization(lambda x: mx.fast.rms_norm(x, None, 2.0**-20), lambda x: x),
    "layer_norm": normalization(lambda x: mx.fast.layer_norm(x, None, None, 2.0**-20), centered),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ROWS)
def test_sums_and_squares_stay_in_range(device, name, dtype):
    info, (op, value, slope) = limits(dtype), ROWS[name]
    shapes = [[1] * 7, [1, 0.75, 0, 0.5, 1, 0.25, 0.75], [1, -1, 1, 1, 0, 1, 1]]
    sizes = [0, 16 * info.tiny, info.small, 1, 1000.1, info.big, info.max / 8, info.max]
    x = array([np.multiply(shape, size) for size in sizes for shape in shapes], info)
    host, keeps_row = exact(x), name.endswith("_norm")

    # Centering cancels digits, so errors are measured against a row's largest result.
    def slack(want):
        return 8 * info.eps * abs(want * np.ones(7)).max(-1, keepdims=True) * (dtype[-2:] != "16")

    want = value(host)
    check(op(x), want, info, "value", atol=slack(want) * keeps_row)
    want, fits = slope(host), abs(want) <= info.max
    cotangent = WEIGHTS if keeps_row else 1
    check(vjp(op, x, cotangent), want, info, "vjp", where=fits, atol=slack(want))
    tangent = WEIGHTS if keeps_row else np.eye(7)[1]
    want = want if keeps_row else np.broadcast_to(want, x.shape)[:, 1:2]
    check(jvp(op, x, tangent), want, info, "jvp", where=fits, atol=slack(want))


@pytest.mark.parametrize("name", ["std", "norm", "rms_norm", "layer_norm"])
def test_second_derivatives_of_statistics(device, rng, name):
    op, _, slope = ROWS[name]
    host, step = rng.standard_normal((2, 3, 7))
    want = (slope(host + 1e-6 * step) - slope(host - 1e-6 * step)) / 2e-6

    def gradient(x):
        return vjp(op, x, WEIGHTS if name.endswith("_norm") else 1)

    for outer in (vjp, jvp):
        np.testing.assert_allclose(outer(gradient, mx.array(host), step), want, 1e-4, 1e-4)


@pytest.mark.parametrize("name", [*ROWS, "softmax", "logsumexp", "max", "prod", "cumprod"])
def test_rows_left_out_of_a_loss_get_no_gradient(device, name):
    op = ROWS[name][0] if name in ROWS else lambda x: getattr(mx, name)(x, axis=-1)
    rows = [[-inf] * 3, [0] * 3, [-inf, 0, 1], [3e38, 3e38, 1]]
    if name != "softmax":
        rows += [[inf, 0, 1], [nan, 0, 1]]
    assert vjp(op, mx.array(rows), 0).tolist() == [[0] * 3] * len(rows)


@pytest.mark.parametrize("dtype", FLOATS)
def test_masked_and_extreme_logits(device, dtype):
    info = limits(dtype)
    rows = [[-inf] * 3, [-inf, 1, 1], [info.max, info.max, -info.max], [-info.max] * 3]
    x, third = array(rows, info), 1 / np.longdouble(3)
    weights = np.array([[0, 0, 0], [0, 0.5, 0.5], [0.5, 0.5, 0], [third] * 3])
    check(mx.softmax(x, -1), weights, info)
    check(mx.logsumexp(x, -1), [-inf, 1 + np.log(np.longdouble(2)), info.max, -info.max], info)
    check(vjp(lambda x: mx.logsumexp(x, -1), x), weights, info)
    want = weights * ([0, 0, 1] - weights[:, 2:])
    check(vjp(lambda x: mx.softmax(x, -1), x, [0, 0, 1]), want, info)
    got = vjp(lambda x: mx.fast.cross_entropy(x, mx.array([2] * 4)), x, [0, 1, 1, 1])
    check(got, (weights - [0, 0, 1]) * [[0], [1], [1], [1]], info, ulps=8)
    check(vjp(lambda x: mx.logcumsumexp(x, -1), x[:2]), [[0, 0, 0], [0, 1.5, 0.5]], info)


@pytest.mark.parametrize("name", ["logsumexp", "softmax", "max"])
def test_a_temperature_on_masked_logits_has_a_derivative(device, name):
    def loss(logits):
        return lambda scale: getattr(mx, name)(mx.array(logits) * scale).reshape(-1)[-1]

    for mode in (vjp, jvp):
        want = mode(loss([1.0, 2.0]), mx.array(0.5)).item()
        assert mode(loss([-inf, 1.0, 2.0]), mx.array(0.5)).item() == pytest.approx(want, 1e-6)


@pytest.mark.parametrize("mask", ["bool", "additive", "causal"])
def test_composed_attention_gives_zeros_to_a_query_that_sees_no_key(device, rng, mask):
    """Forward and second derivatives, and a mask's gradient, do not use the attention kernels."""
    q, k, v = (mx.array(rng.standard_normal((1, 1, n, 4), np.float32)) for n in (3, 2, 2))
    seen = mx.tri(3, 2, -1, mx.bool_)
    masks = {"bool": seen, "additive": mx.where(seen, 0, -inf), "causal": "causal"}

    def attend(q, mask=masks[mask]):
        return mx.fast.scaled_dot_product_attention(q, k, v, scale=1, mask=mask)

    results = [jvp(attend, q), vjp(lambda q: vjp(attend, q), q)]
    results.append(vjp(lambda mask: attend(q, mask), masks["additive"][None, None]))
    for got in map(np.array, results):
        assert np.isfinite(got).all()
        assert not got[0, 0, 0].any()
        assert got[0, 0, 2].any()


def test_products_may_leave_float16s_range_and_come_back(device):
    info = limits("float16")
    check(mx.prod(array([2.0**15] * 6 + [2.0**-14] * 6, info)), 64, info)
    a, b = array([300, 300, 0], info), array([300, -299, 0], info)
    check(mx.vecdot(a, b), 300, info)
    check(mx.einsum("i,i,i->", a, a, 1 / (a + 212)), 90000 / 256, info)
    check(mx.einsum("i,j->", a * 200, array([2.0**-10], info)), 120000 / 1024, info)
    check(mx.linalg.cross(a, abs(b)), [0, 0, -300], info)
    got = vjp(lambda a: mx.addmm(a[:1], a[None], b[:, None], 2.0**-10, 0), a, 1024)
    check(got, exact(b), info)


def test_quantized_weights_may_span_float16s_range(device):
    w = mx.linspace(-60000, 60000, 64, dtype=mx.float16)[None]
    np.testing.assert_allclose(mx.dequantize(*mx.quantize(w, bits=8), bits=8), w, 0, 500)


def test_long_runs_do_not_stall(device):
    zeros = mx.zeros(2**20)
    assert mx.logcumsumexp(zeros + 10)[-1].item() == pytest.approx(10 + np.log(2**20), 1e-5)
    assert mx.std(zeros + 1000.1).item() == 0


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("use", [lambda x: x, lambda x: x[:1], lambda x: x[mx.array([0, 1])]])
def test_an_array_that_is_used_many_times_keeps_every_gradient(device, dtype, use):
    info = limits(dtype)
    large = float(4 / info.eps)

    def loss(x):
        parts = [use(x).sum().astype(mx.float32) for _ in range(64)]
        return sum(parts) + use(x).sum().astype(mx.float32) * large

    check(mx.grad(loss)(mx.zeros(3, info.dtype))[0], large + 64, info, ulps=1)


def test_ranges_are_rounded_once(device):
    for count in (11, 24, 50):
        assert mx.linspace(0, count - 1, count, dtype=mx.int32).tolist() == list(range(count))
    info = limits("float32")
    check(mx.linspace(-info.max, info.max, 3), [-info.max, 0, info.max], info)
    check(mx.median(array([info.max] * 2, info)), info.max, info)
    check(mx.linspace(0, 60000, 70001, dtype=mx.float16)[-1], 60000, limits("float16"))


def cofactors(a):
    def minor(i, j):
        return (-1) ** (i + j) * np.linalg.det(np.delete(np.delete(a, i, 0), j, 1))

    return np.array([[minor(i, j) for j in range(len(a))] for i in range(len(a))])


@pytest.mark.parametrize("side", [2, 3, 4, 6])
def test_determinants_of_singular_matrices_have_derivatives(device, rng, side):
    full = rng.integers(-3, 4, (side, side)).astype(float)
    twins, hollow, flat = full.copy(), full.copy(), full.copy()
    twins[1], hollow[:, 0], flat[:2] = twins[0], 0, 0
    hosts = np.stack([full, twins, hollow, flat, np.eye(side, k=1), 0 * full])
    step = rng.standard_normal((side, side))
    a, want = mx.array(hosts), np.array([cofactors(host) for host in hosts])
    np.testing.assert_allclose(vjp(mx.linalg.det, a), want, 1e-5, 1e-5)
    np.testing.assert_allclose(jvp(mx.linalg.det, a, step), (want * step).sum((1, 2)), 1e-4, 1e-4)
    want = [
        (cofactors(m + 1e-4 * step) - cofactors(m - 1e-4 * step)) / 2e-4
        for m in hosts[[0, 2, 3, 4, 5]]
    ]
    for mode in (vjp, jvp):
        got = mode(lambda a: vjp(mx.linalg.det, a), a[mx.array([0, 2, 3, 4, 5])], step)
        np.testing.assert_allclose(got, want, 1e-4, 1e-4)


def assigned(target, index, values):
    target = mx.array(target)
    target[index] = values
    return target


PLACES = mx.array([2, 0, -1, 0, 1])
WRITES = {
    "index": lambda v: assigned(mx.zeros(3), PLACES, v),
    "rows": lambda v: assigned(mx.zeros((3, 2)), PLACES, v[:, None]).mean(1),
    "two indices": lambda v: assigned(mx.zeros((2, 3)), (PLACES * 0, PLACES), v),
    "columns": lambda v: assigned(mx.zeros((1, 3)), (slice(None), PLACES), v),
    "put_along_axis": lambda v: mx.put_along_axis(mx.zeros((1, 3)), PLACES[None], v[None], 1),
    "vmap": lambda v: mx.vmap(WRITES["index"])(v[None]),
}


@pytest.mark.parametrize("name", WRITES)
def test_overwritten_values_get_no_gradient(device, name):
    values = mx.arange(5.0)
    assert vjp(WRITES[name], values).tolist() == [0, 0, 1, 1, 1]
    assert jvp(WRITES[name], values, [7, 7, 1, 1, 1]).sum().item() == 3


@pytest.mark.parametrize("name", ["maximum", "minimum"])
def test_ties_in_a_scatter_share_its_gradient(device, name):
    def extreme(x):
        return getattr(x[:2].at[mx.array([0, 0, 0, 1])], name)(x[2:])

    assert vjp(extreme, mx.ones(6)).tolist() == [0.25, 0.5, 0.25, 0.25, 0.25, 0.5]
    assert jvp(extreme, mx.ones(6)).tolist() == [1, 1]


ON_INTEGERS = [
    "x[mx.array([0, 0, 2])]",
    "mx.take_along_axis(x, mx.array([1]), 0)",
    "assigned(x, mx.array([0, 0]), x[1:] * 2)",
    "x.at[mx.array([0, 0])].add(x[1:])",
    "x.at[mx.array([0, 0])].multiply(x[1:])",
    "mx.cumsum(x)",
    "mx.cumprod(x)",
    "mx.cummax(x)",
    "mx.prod(x) + mx.min(x) + x[0] + x[:1]",
    "mx.sort(x)[:2] + mx.topk(x, 1)",
    "x * 0.5",
    "x[::2] / x[1] + x[mx.array([1, 1])]",
    "mx.mean(x) + mx.std(x) + mx.var(x) + mx.median(x)",
    "mx.sqrt(mx.cumsum(x))",
    "mx.fast.rms_norm(x, mx.ones(3), 1e-5)",
]


@pytest.mark.parametrize("expression", ON_INTEGERS)
def test_integers_have_the_derivatives_of_the_same_floats(device, expression):
    def function(x):
        return eval(expression, globals(), {"x": x})

    x = mx.array([3, 2, 5])
    for mode in (vjp, jvp):
        want = mode(function, x.astype(mx.float32))
        np.testing.assert_allclose(mode(function, x), want, 1e-6, 1e-6)


def test_integer_derivatives_that_need_fractions(device):
    x = mx.array([2, 2])
    assert vjp(mx.max, x).sum().item() == jvp(mx.max, x).item() == 1
    for function in (lambda x: 2**x, lambda x: x.at[mx.array([0])].maximum(x[1:])):
        with pytest.raises(ValueError, match="Cast"):
            vjp(function, x)


def test_a_segment_sees_nothing_outside_it(device):
    a = mx.array([[2.0, np.inf, 3.0]])
    assert mx.segmented_mm(a, a.T, mx.array([[0, 1], [2, 3]])).tolist() == [[[4]], [[9]]]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("inclusive", [False, True])
def test_logcumsumexp_has_its_slopes_beside_a_finite_mask(device, reverse, inclusive):
    rows = [[-1e9, -1e9, -1e9, 0.5, -1e9, 1, -1e9], [-1e9] * 7, 1e7 + np.arange(7) % 3]
    x = np.array(rows, "f")
    sees = np.tri(7, k=inclusive - 1, dtype=bool)
    scores = np.where(sees.T if reverse else sees, x[:, None].astype(float), -inf)
    weights = np.nan_to_num(np.exp(scores - scores.max(-1, keepdims=True)))
    slopes = ratio(weights, weights.sum(-1, keepdims=True))

    def function(x):
        return mx.logcumsumexp(x, -1, reverse=reverse, inclusive=inclusive)

    at, along = [mx.array(x)], [mx.array(np.tile(WEIGHTS, (3, 1)))]
    np.testing.assert_allclose(mx.vjp(function, at, along)[1][0], WEIGHTS @ slopes, 0, 2e-6)
    np.testing.assert_allclose(mx.jvp(function, at, along)[1][0], slopes @ WEIGHTS, 0, 2e-6)
