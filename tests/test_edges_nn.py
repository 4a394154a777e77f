"""Activations, losses and layers at zeros, ties, infinities and the ends of each dtype."""

import math
from fractions import Fraction

import numpy as np
import pytest

import weir.core as mx
import weir.nn as nn
from extremes import FLOATS, HALVES, assert_rounded, largest, name_of, slope, smallest, wide
from oracle import rows
from switches import on_wgpu

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
inf, nan, log = math.inf, math.nan, math.log
each_float = pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
each_half = pytest.mark.parametrize("dtype", HALVES, ids=name_of)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gated(gate, gate_slope):
    return lambda x: x * gate(x), lambda x: gate(x) + x * gate_slope(x)


def sigmoid_gated(inner, inner_slope):
    return gated(
        lambda x: sigmoid(inner(x)),
        lambda x: sigmoid(inner(x)) * sigmoid(-inner(x)) * inner_slope(x),
    )


def sides(left, left_slope, right=1.0):
    """A function that is `left` up to 0, and a line beyond."""
    return (
        lambda x: np.where(x > 0, right * x, left(x)),
        lambda x: np.where(x > 0, right, left_slope(x)),
    )


def clipped(low, high):
    return lambda x: np.clip(x, low, high), lambda x: 1.0 * ((low < x) & (x < high))


SELU, SELU_ALPHA, TANH_GAIN = 1.0507009873554805, 1.6732632423543772, math.sqrt(8 / math.pi)
# A value and a slope for each.
ACTIVATIONS = {
    "Sigmoid()": (sigmoid, lambda x: sigmoid(x) * sigmoid(-x)),
    "Tanh()": (np.tanh, lambda x: np.cosh(x) ** -2),
    "ReLU()": sides(lambda x: np.maximum(x, 0), lambda x: 0),
    "ReLU2()": (lambda x: np.maximum(x, 0) ** 2, lambda x: 2 * np.maximum(x, 0)),
    "ReLU6()": clipped(0, 6),
    "HardTanh()": clipped(-1, 1),
    "LeakyReLU(0.25)": (lambda x: np.maximum(x, x / 4), lambda x: np.where(x < 0, 0.25, 1)),
    "LeakyReLU(2.0)": (lambda x: np.minimum(x, 2 * x), lambda x: np.where(x < 0, 2, 1)),
    "LeakyReLU(0.0)": (lambda x: np.maximum(x, 0), lambda x: x >= 0),
    "PReLU()": sides(lambda x: x / 4, lambda x: 0.25),
    "ELU()": sides(np.expm1, np.exp),
    "CELU(0.5)": sides(lambda x: np.expm1(2 * x) / 2, lambda x: np.exp(2 * x)),
    "SELU()": sides(
        lambda x: SELU * SELU_ALPHA * np.expm1(x), lambda x: SELU * SELU_ALPHA * np.exp(x), SELU
    ),
    "Softplus()": (lambda x: np.logaddexp(x, 0), sigmoid),
    "LogSigmoid()": (lambda x: -np.logaddexp(-x, 0), lambda x: sigmoid(-x)),
    "Softsign()": (lambda x: x / (1 + abs(x)), lambda x: (1 + abs(x)) ** -2),
    "Softshrink()": (lambda x: x - np.clip(x, -0.5, 0.5), lambda x: 1.0 * (abs(x) > 0.5)),
    "Softshrink(0.0)": (lambda x: x, np.ones_like),
    "HardShrink()": (lambda x: np.where(abs(x) <= 0.5, 0, x), lambda x: 1.0 * (abs(x) > 0.5)),
    "Hardswish()": gated(lambda x: np.clip(x / 6 + 0.5, 0, 1), lambda x: (abs(x) < 3) / 6),
    "SiLU()": sigmoid_gated(lambda x: x, lambda x: 1),
    "Mish()": gated(
        lambda x: np.tanh(np.logaddexp(x, 0)),
        lambda x: sigmoid(x) * np.cosh(np.logaddexp(x, 0)) ** -2,
    ),
    "GELU()": gated(
        np.vectorize(lambda x: math.erfc(-x / 2**0.5) / 2),
        lambda x: np.exp(-x * x / 2) / math.sqrt(2 * math.pi),
    ),
    "GELU('tanh')": sigmoid_gated(
        lambda x: TANH_GAIN * (x + 0.044715 * x**3), lambda x: TANH_GAIN * (1 + 0.134145 * x * x)
    ),
    "GELU('fast')": sigmoid_gated(lambda x: 1.702 * x, lambda x: 1.702),
}


@pytest.mark.parametrize("dtype", [*FLOATS, mx.float64], ids=name_of)
@pytest.mark.parametrize("code", ACTIVATIONS)
def test_activation(device, code, dtype):
    layer, (value, derivative) = eval(code, vars(nn)), ACTIVATIONS[code]
    layer.set_dtype(dtype)
    sizes = [8 * smallest(dtype), 1e-3, 0.5, 1, 3, 6, 12, 50, 300, 2e4, largest(dtype), inf]
    x = mx.array(np.array([0, *sizes, *(-size for size in sizes)]), dtype)
    # Past 1e100 each function is a constant, a line or a parabola.
    near = np.clip(wide(x), -1e100, 1e100)

    def far(f):
        return np.where(abs(f(near)) > 1e90, f(near) * (wide(x) / near), f(near))

    values = np.where(far(value) > 1e190, inf, far(value)) if code == "ReLU2()" else far(value)
    eps = mx.finfo(mx.float64 if dtype == mx.float64 else mx.float32).eps
    assert_rounded(layer(x), values, dtype, floor=4 * eps if code == "GELU()" else 1e-50)
    # Slopes are checked to a rounding of 1 if their rule reads a rounded result.
    floor = mx.finfo(dtype).eps if code in ("Sigmoid()", "Tanh()") else 16 * eps
    assert_rounded(slope(layer, x), far(derivative), dtype, floor)
    assert_rounded(mx.jvp(layer, [x], [mx.ones_like(x)])[1][0], far(derivative), dtype, floor)
    assert mx.isnan(layer(mx.array([nan], dtype))).item()


@pytest.mark.parametrize(
    "code", ["Softplus()", "LogSigmoid()", "SiLU()", "Mish()", "GELU()", "GELU('tanh')"]
)
def test_curvature_of_smooth_activations(device, code):
    layer, derivative = eval(code, vars(nn)), ACTIVATIONS[code][1]
    x = np.array([-1e30, -200, -1, 0, 2, 200, 1e30])
    want = (derivative(x + 1e-6) - derivative(x - 1e-6)) / 2e-6
    got = slope(lambda x: slope(layer, x), mx.array(x))
    assert_rounded(got, want, mx.float32, floor=1e-6)


@pytest.mark.parametrize("function", [nn.silu, nn.gelu, nn.gelu_approx, nn.mish, nn.hardswish])
def test_scaled_float16_gradient_does_not_overflow(device, function):
    x, scaled = mx.array([-900, 900], mx.float16), mx.full(2, 4096, mx.float16)
    assert mx.vjp(function, [x], [scaled])[1][0].tolist() == [0, 4096]


def test_unsigned_integers_are_not_negated_in_their_own_dtype(device):
    x = mx.array([0, 1], mx.uint8)
    assert_rounded(nn.log_sigmoid(x), np.log(sigmoid(wide(x))), mx.float32)
    assert_rounded(nn.softmin(x), sigmoid(np.array([1, -1])), mx.float32)


# An expression of x, then x, the value and the gradient. `A` makes an array of the dtype under
# test, `big` is its largest number, `s` is the sigmoid, and `along` runs a layer along a vector.
CASES = """
log_softmax(x) : [0, -inf, 0] : [-log(2), -inf, -log(2)] : [-0.5, 1, -0.5]
log_softmax(x) : [big, big] : -log(2) : 0
log_softmax(x)[0] : [[0, 0], [-inf, -inf]] : -log(2) : 0
log_softmax(x)[1] : [0.125, -24] : -24.125 : [-1, 1]
glu(x) : [big, -inf] : 0 : 0
cross_entropy(x, I(0)) : [0, -inf, 0] : log(2) : [-0.5, 0, 0.5]
cross_entropy(x, I(0)) : [big, big] : log(2) : [-0.5, 0.5]
cross_entropy(x, A([1, 0, 0])) : [0, -inf, 0] : log(2) : [-0.5, 0, 0.5]
cross_entropy(x, A([0.5, 0.5, 0])) : [big, big, -big] : log(2) : 0
cross_entropy(x, A([[0, 0], [0, 0]])) : [[1, 2], [-inf, -inf]] : 0 : 0
cross_entropy(x, I([1, 0, 1]), A([0, 0, 0])) : [[0, -inf], [-inf, -inf], [nan, inf]] : 0 : 0
cross_entropy(x, I([0]), A([0]), label_smoothing=0.5) : [[0, -inf]] : 0 : 0
cross_entropy(x, I(0), label_smoothing=0.5) : [0, -inf] : inf : [0.25, -0.25]
cross_entropy(x, I(0), label_smoothing=0.375) : [0, -big, -big] : big / 4 : [0.25, -0.125, -0.125]
cross_entropy(A([[0, 0]]), I([0]), x) : [0] : 0 : log(2)
cross_entropy(A([0, 0]), x) : [1, 0] : log(2) : log(2)
bce(x, A([1, 0, 1, 0])) : [inf, -inf, big, big] : [0, 0, 0, big] : [0, 0, 0, 1]
bce(x, A([0.25])) : [0] : log(2) : 0.25
bce(x, A([1, 0])) : [12, -12] : -log(s(12)) : [-s(-12), s(-12)]
bce(x, A([0, 1, 1]), A([0, 0, 0])) : [inf, -inf, nan] : 0 : 0
bce(x, A([0, 1, 1, 0]), with_logits=False) : [0, 1, 0, 1] : [0, 0, 100, 100] : [1, -1, 0, 0]
bce(x, A([0]), with_logits=False) : [2**-13] : -log(1 - 2**-13) : 1 / (1 - 2**-13)
l1_loss(x, A([-big / 2, 0, 0, 0])) : [big / 4, 0, 0, 0] : big * 0.1875 : [0.25, 0, 0, 0]
mse_loss(x, A([0] * 16)) : [512] + [0] * 15 : 16384 : [64] + [0] * 15
nll_loss(x, I([0])) : [[-1, -inf]] : 1 : [[-1, 0]]
gaussian_nll_loss(x, A([0]), A([big])) : [big] : (big + log(big)) / 2 : 1
gaussian_nll_loss(A([0]), A([0]), x) : [0] : log(1e-6) / 2 : 0
kl_div_loss(x, A([-inf, 0, -inf])) : [-1, -2, -inf] : 2 : [0, -1, 0]
kl_div_loss(A([-1, -2, -inf]), x) : [-inf, 0, -inf] : 2 : [0, 3, 0]
smooth_l1_loss(x, A([0] * 4), 1.0, "none") : [0, 1, -big, inf] : [0, 0.5, big, inf] : [0, 1, -1, 1]
smooth_l1_loss(x, A([0, 0]), 0.0, "none") : [0, -2] : [0, 2] : [0, -1]
huber_loss(x, 0, 0.5) : [0, 2**-7, 0.5, -big] : [0, 2**-15, 0.125, big / 2] : [0, 2**-7, 0.5, -0.5]
huber_loss(x, 0, inf) : [3] : 4.5 : 3
log_cosh_loss(x, 0) : [0, 2**-11, -big, inf] : [0, 2**-23, big, inf] : [0, 2**-11, -1, 1]
hinge_loss(x, A([1, 1, -1])) : [inf, -big, 0] : [0, big, 1] : [0, -1, 1]
margin_ranking_loss(x, A([-big, big]), A([1, 1])) : [big, 0] : [0, big] : [0, -1]
triplet_loss(x, x, A([0, 0])) : [big / 2, big / 4] : 0 : 0
triplet_loss(A([0, 0]), x, A([0, 0]), eps=0) : [0, 0] : 1 : 0
triplet_loss(A([0, 0]), x, A([0, 0]), margin=0, eps=0) : [big / 2, 0] : big / 2 : [1, 0]
cosine_similarity_loss(x, A([[0, big]])) : [[big / 2, big / 2]] : 0.5**0.5 : ~
cosine_similarity_loss(x, A([[0, 0]])) : [[0, 0]] : 0 : 0
cosine_similarity_loss(x, A([[0, 0]])) : [[big, 1]] : 0 : 0
cosine_similarity_loss(x, A([[1, 0]]), eps=0.5) : [[0, 0]] : 0 : [[2, 0]]
cosine_similarity_loss(x, A([[2**-13, 0]])) : [[0, 2**-13]] : 0 : [[2**13, 0]]
along(MaxPool1d(2, 1), x) : [inf, inf, -big, -inf] : [inf, inf, -big] : [0.5, 1.5, 1, 0]
along(AvgPool1d(2, 1), x) : [big / 2, big / 2, 0] : [big / 2, big / 4] : [0.5, 1, 0.5]
along(InstanceNorm(1), x) : [big / 4, -big / 4] : [1, -1] : 0
along(InstanceNorm(1), x) : [big, big] : 0 : 0
GroupNorm(1, 2, affine=False)(x) : [[big / 4, -big / 4], [0, 0]] : [[1, -1], [0, 0]] : 0
LayerNorm(2, affine=False)(x) : [[big, -big], [0, 0]] : [[1, -1], [0, 0]] : 0
BatchNorm(2, affine=False)(x) : [[4096, 3], [-4096, 3]] : [[1, 0], [-1, 0]] : 0
BatchNorm(2, affine=False)(x) : [[big, big], [-big, big]] : [[1, 0], [-1, 0]] : 0
ALiBi()(x[None, None, None], 2**17).flatten() : [0, 1] : [-512, 2**-8 - 511] : 1
"""


@each_float
@pytest.mark.parametrize("row", rows(CASES))
def test_closed_form(device, row, dtype):
    """A gradient of `~` only has to be finite."""
    names = vars(nn) | vars(nn.losses) | {"inf": inf, "nan": nan, "log": log, "s": sigmoid}
    names |= {"A": lambda values: mx.array(values, dtype), "I": mx.array, "big": largest(dtype)}
    names["along"] = lambda layer, x: layer(x[None, :, None]).flatten()
    names["bce"] = lambda *args, **kwargs: nn.losses.binary_cross_entropy(
        *args, reduction="none", **kwargs
    )
    code, x, value, gradient = row.split(" : ")
    function, x = eval(f"lambda x: {code}", names), mx.array(eval(x, names), dtype)
    assert_rounded(function(x), eval(value, names), dtype)
    if gradient == "~":
        assert mx.isfinite(slope(function, x)).all()
    else:
        assert_rounded(slope(function, x), eval(gradient, names), dtype, floor=1e-7)


@pytest.mark.parametrize("loss", [nn.losses.huber_loss, nn.losses.smooth_l1_loss])
def test_parabolas_have_their_curvature_at_zero(device, loss):
    zero = mx.zeros(1)
    assert slope(lambda x: slope(lambda x: loss(x, zero), x), zero).item() == 1


def test_losses_of_integers_do_not_wrap(device):
    dark, light = mx.array([0, 10], mx.uint8), mx.array([200, 0], mx.uint8)
    assert nn.losses.l1_loss(dark, light).item() == 105
    assert nn.losses.mse_loss(dark, light, "none").tolist() == [40000, 100]
    assert nn.losses.mse_loss(mx.array([1 << 20]), mx.array([0])).item() == 2**40


def test_float64_cross_entropy_keeps_its_digits(device):
    logits = mx.array(np.array([0.1, 0.7]), mx.float64)
    assert_rounded(nn.losses.cross_entropy(logits, mx.array(0)), -log(sigmoid(-0.6)), mx.float64)


@each_half
@pytest.mark.parametrize("size", [3.0, 900.0])
def test_running_statistics_of_16_bit_batch_norm_converge(device, dtype, size):
    layer = nn.BatchNorm(1, momentum=0.01)
    layer.set_dtype(dtype)
    x = mx.array([[size], [3 * size]], dtype)
    for _ in range(300):
        assert layer(x).dtype == dtype
    share = 1 - 0.99**300
    mean, variance = share * wide(x).mean(), 1 - share + share * wide(x).var(ddof=1)
    assert layer.running_mean.item() == pytest.approx(mean, rel=1e-4)
    assert layer.running_var.item() == pytest.approx(variance, rel=1e-4)
    assert_rounded(layer.eval()(x), (wide(x) - mean) / variance**0.5, dtype)


def test_empty_batch_leaves_the_running_statistics_alone(device):
    layer = nn.BatchNorm(2)
    assert layer(mx.zeros((0, 2))).shape == (0, 2)
    assert (layer.running_mean.tolist(), layer.running_var.tolist()) == ([0, 0], [1, 1])


@pytest.mark.parametrize("pool", [nn.MaxPool1d, nn.AvgPool1d])
def test_gradients_of_many_overlapping_windows_add_up(device, pool):
    x = mx.zeros((1, 95, 4), mx.bfloat16)
    assert_rounded(slope(pool(48, 1), x)[0, 47], 1, mx.bfloat16)


def test_means_of_many_overlapping_windows_do_not_overflow(device):
    assert_rounded(nn.AvgPool2d(3, 1)(mx.full((1, 40, 40, 2), 2.0**127)), 2.0**127, mx.float32)


def test_padding_never_wins_a_maximum(device):
    assert not nn.MaxPool1d(2, padding=1)(mx.zeros((1, 2, 1), mx.bool_)).any()


@each_float
def test_dropout_zeroes_infinities_and_scales_exactly(device, dtype):
    mx.random.seed(0)
    x = mx.tile(mx.array([inf, nan, 1.5, 1.75], dtype), 16)
    kept = wide(mx.random.bernoulli(0.7, x.shape))
    mx.random.seed(0)
    [y], [gradient] = mx.vjp(nn.Dropout(0.3), [x], [x])
    for got in (y, gradient):
        assert_rounded(got, np.where(kept, wide(x) / 0.7, 0), dtype)
    assert not nn.Dropout(1 - 1e-9)(mx.zeros(4, dtype)).any()


@each_float
def test_position_encodings_far_from_the_start(device, dtype):
    x, angle = mx.array([[[1, 0]]], dtype), 60000
    assert_rounded(nn.RoPE(2)(x, angle), [math.cos(angle), math.sin(angle)], dtype, 1e-6)
    got = nn.SinusoidalPositionalEncoding(2)(mx.array([0, 32768], dtype))
    assert_rounded(got, [[0, 1], [math.sin(32768), math.cos(32768)]], mx.float32, 1e-6)


@each_half
def test_recurrent_state_adds_up_small_changes(device, dtype):
    x, lstm, gru = mx.zeros((48, 1), dtype), nn.LSTM(1, 1), nn.GRU(1, 1)
    lstm.update({"Wh": mx.zeros((4, 1)), "bias": mx.array([30, 30, 30, 30.0])}).set_dtype(dtype)
    _, cells = lstm(x, cell=mx.array([2048], dtype))
    assert_rounded(cells[-1], 2048 + 48, dtype)
    gru.update({"Wh": mx.zeros((3, 1)), "b": mx.array([0, 9, 0.0]), "bhn": mx.zeros(1)})
    gru.set_dtype(dtype)
    assert_rounded(gru(x, mx.ones(1, dtype))[-1], sigmoid(9) ** 48, dtype)


@each_float
@pytest.mark.parametrize("layer", [nn.RNN, nn.GRU, nn.LSTM])
def test_saturated_recurrent_layers_have_no_slope(device, layer, dtype):
    layer = layer(1, 1).apply(lambda a: mx.full(a.shape, 2, dtype))
    x = mx.array([[largest(dtype)], [-largest(dtype)]], dtype)
    assert_rounded(slope(lambda x: layer(x)[0], x), 0, dtype)


@each_float
@pytest.mark.parametrize("hidden", ["False", "-inf", "lowest"])
def test_attention_ignores_padding_under_every_kind_of_mask(device, hidden, dtype):
    mx.random.seed(0)
    layer, x = nn.MultiHeadAttention(8, 2), mx.random.normal((1, 4, 8), dtype)
    layer.set_dtype(dtype)
    real = mx.arange(4) < 3
    mask = real[:, None] & real
    if hidden != "False":
        mask = mx.where(mask, mx.array(0, dtype), -inf if hidden == "-inf" else -largest(dtype))
    padded, plain = (lambda x: layer(x, x, x, mask)[:, :3]), (lambda x: layer(x, x, x))
    floor = 4 * mx.finfo(dtype).eps
    assert_rounded(padded(x), wide(plain(x[:, :3])), dtype, floor)
    want = np.pad(wide(slope(plain, x[:, :3])), [(0, 0), (0, 1), (0, 0)])
    assert_rounded(slope(padded, x), want, dtype, floor)
    assert hidden == "lowest" or not layer(x, x, x, mask)[0, 3].any()


def resize_matrix(old, scale, mode, align_corners, antialias):
    """Each output's weights, from the definition."""
    new, sharpness = int(old * scale), -0.5 if antialias else -0.75

    def kernel(d):
        if mode == "linear":
            return np.maximum(1 - d, 0)
        near = (sharpness + 2) * d**3 - (sharpness + 3) * d**2 + 1
        return np.where(d < 1, near, (d < 2) * sharpness * (d - 1) * (d - 2) ** 2)

    centers = (np.arange(new) + 0.5) / scale - 0.5
    if align_corners:
        centers = np.linspace(0, old - 1, new)
    sources = np.arange(old) if antialias else np.arange(-3, old + 3)
    weights = kernel(abs(sources - centers[:, None]) * (min(scale, 1) if antialias else 1))
    return weights / weights.sum(1, keepdims=True) @ np.eye(old)[np.clip(sources, 0, old - 1)]


@pytest.mark.parametrize("scale", [0.15, 0.6, 1.1, 1.5, 2.7])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("options", [(False, False), (True, False), (False, True)])
def test_resizing_by_a_fraction(device, scale, mode, options):
    layer, want = nn.Upsample(scale, mode, *options), resize_matrix(7, scale, mode, *options)
    assert_rounded(layer(mx.eye(7)[None])[0], want, mx.float32, 2e-6)
    assert_rounded(slope(layer, mx.ones((1, 7, 1))).flatten(), want.sum(0), mx.float32, 2e-6)


@pytest.mark.parametrize(("old", "scale"), [(7, 1.5), (26, 0.85), (50_001, 0.7), (50_001, 1.7)])
def test_nearest_pixels_are_exact(device, old, scale):
    got = wide(nn.Upsample(scale)(mx.arange(old)[None, :, None])).ravel()
    new, places = len(got), np.arange(len(got))
    if new < old:
        np.testing.assert_array_equal(got, places * old // new)
    else:
        assert (abs((2 * got + 1) * new - (2 * places + 1) * old) <= new).all()


def test_long_signals_are_interpolated_at_the_right_places(device):
    x = (mx.arange(100_000) % 2).astype(mx.float32)[None, :, None]
    got = nn.Upsample(3, "linear")(x)[0, -8:-2, 0]
    centers = [Fraction(i - 1, 3) for i in range(300_000 - 8, 300_000 - 2)]
    assert_rounded(got, [float(1 - abs(center % 2 - 1)) for center in centers], mx.float32)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_pixels_of_weight_zero_may_be_infinite(device, mode):
    x = mx.array([1, -inf, 2]).reshape(1, 3, 1)
    assert nn.Upsample(1, mode)(x).tolist() == x.tolist()


@each_float
def test_initializers_at_the_ends_of_a_dtype(device, dtype):
    mx.random.seed(0)
    like, big = mx.zeros((64, 64)), largest(dtype)
    spread = wide(nn.init.uniform(-big, big, dtype)(like)) / big
    assert abs(spread.std() - 3**-0.5) < 0.02
    assert (nn.init.uniform(1, 1.0625, dtype)(like) < 1.0625).all()
    assert abs(np.median(abs(wide(nn.init.normal(0, big, dtype)(like)))) / big - 0.674) < 0.04
    assert not nn.init.sparse(1.0, dtype=dtype)(like).any()
    assert nn.init.sparse(0.0, 9.0, dtype=dtype)(like).all()


def test_float64_orthogonal_matrix_keeps_its_digits(device):
    q = nn.init.orthogonal(dtype=mx.float64)(mx.zeros((4, 4)))
    assert_rounded(q @ q.T, np.eye(4), mx.float64, 1e-14)


@each_half
def test_a_confident_softmax_keeps_its_slope(device, dtype):
    got = mx.grad(lambda x: mx.softmax(x)[0])(mx.array([9, 0], dtype))
    np.testing.assert_allclose(wide(got), sigmoid(9) * sigmoid(-9) * np.array([1, -1]), 1e-2)


def test_cross_entropy_of_a_fully_masked_row_is_infinite(device):
    assert nn.losses.cross_entropy(mx.full((1, 3), -inf), mx.array([1])).item() == inf


@pytest.mark.parametrize("shape", [(), (6,), (2, 4, 3)])
def test_group_norm_names_a_shape_that_it_cannot_split(shape):
    with pytest.raises(ValueError, match="Cannot split shape"):
        nn.GroupNorm(2, 6, affine=False)(mx.ones(shape))


def rope_of_unit_pairs(count, offset, dtype=mx.float32, scale=1.0, **periods):
    """The cosines and sines of 8 pairs, as complex numbers."""
    x = mx.array(np.tile([1.0, 0], (1, count, 8)), dtype)
    periods = {"base": None} | periods
    got = mx.fast.rope(x, 16, traditional=True, scale=scale, offset=offset, **periods)
    return np.array(got, float).view(complex)[0]


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("start", [0, 10**5, 2**24 - 2, 10**9, 2**31 - 3, 2**32 + 1, -(2**25)])
def test_rope_keeps_far_positions(device, start, given):
    periods = 5e5 ** (np.arange(8) / 8)
    if given:
        periods = np.append(periods[:6], [0.3, inf]).astype("f")
    how = {"freqs": mx.array(periods), "scale": 0.7} if given else {"base": 5e5, "scale": 0.7}
    want = np.exp(1j * np.outer(0.7 * (start + np.arange(200)), 1 / periods.astype(float)))
    # Without float64, a quotient has about 46 bits.
    tolerance = 1e-6 + abs(start) * (4e-14 if given and on_wgpu() else 1e-15)
    whole = rope_of_unit_pairs(200, start, **how)
    np.testing.assert_allclose(whole, want, 0, tolerance)
    for offset in start + 1, mx.array([start + 1]):
        np.testing.assert_array_equal(rope_of_unit_pairs(4, offset, **how), whole[1:5])


def test_rope_in_float64(device):
    want = np.exp(1j * np.outer(1000 + np.arange(3), 1e4 ** (-np.arange(8) / 8)))
    np.testing.assert_allclose(rope_of_unit_pairs(3, 1000, mx.float64, base=1e4), want, 0, 1e-12)


def test_ropes_derivative_by_its_periods(device):
    def sines(periods):
        x = mx.array([[[1.0, 0, 1, 0]]])
        turned = mx.fast.rope(x, 4, traditional=True, base=None, scale=1, offset=9, freqs=periods)
        return turned[..., 1::2].sum()

    periods = np.array([2, 7.0])
    want = -9 / periods**2 * np.cos(9 / periods)
    np.testing.assert_allclose(mx.grad(sines)(mx.array(periods)), want, 1e-5)
