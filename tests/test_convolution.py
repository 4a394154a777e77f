"""Convolutions against NumPy, finite differences and MLX."""

import itertools

import numpy as np
import pytest

import weir.core as mx
from oracle import check_against_mlx, library, rows, scope
from switches import may_use_cooperative_matrices, switched

TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}


def taps(x, w, stride=1, padding=0, kernel_dilation=1, input_dilation=1, groups=1, flip=False):
    """A padded and dilated copy of `x`, where `x` lies in it, and each tap with its window."""
    rank = x.ndim - 2
    before, after = padding if isinstance(padding, tuple) else (padding, padding)
    stride, before, after, dilation, spacing = (
        np.broadcast_to(option, rank)
        for option in (stride, before, after, kernel_dilation, input_dilation)
    )
    spread, sizes = (np.array(x.shape[1:-1]) - 1) * spacing + 1, np.array(w.shape[1:-1])
    lengths = (spread + before + after - (sizes - 1) * dilation - 1) // stride + 1
    first = np.maximum(before, 0)
    padded = np.zeros((len(x), *(first + spread + np.maximum(after, 0)), x.shape[-1]))
    inside = (slice(None), *map(slice, first, first + spread, spacing))
    padded[inside] = x
    windows = []
    for tap in np.ndindex(*sizes):
        start = first - before + tap * dilation
        window = map(slice, start, start + (lengths - 1) * stride + 1, stride)
        windows.append(((slice(None), *(sizes - 1 - tap if flip else tap)), (slice(None), *window)))
    return padded, inside, windows


def reference(x, w, cotangent_like=None, **options):
    """The output. Given a maker of cotangents: also one of those, and the two gradients."""
    padded, inside, windows = taps(x, w, **options)
    groups = options.get("groups", 1)

    def by_group(places):
        return places.reshape(-1, groups, places.shape[-1] // groups).transpose(1, 0, 2)

    def matrices(tap):
        return w[tap].reshape(groups, -1, w.shape[-1])

    out = sum(by_group(padded[window]) @ matrices(tap).swapaxes(1, 2) for tap, window in windows)
    places = padded[windows[0][1]].shape[:-1]
    out = out.swapaxes(0, 1).reshape(*places, -1)
    if cotangent_like is None:
        return out
    cotangent, dx, dw = cotangent_like(out.shape), np.zeros_like(padded), np.zeros_like(w)
    for tap, window in windows:
        dx[window] += (by_group(cotangent) @ matrices(tap)).swapaxes(0, 1).reshape(*places, -1)
        dw[tap] = (by_group(cotangent).swapaxes(1, 2) @ by_group(padded[window])).reshape(
            len(w), -1
        )
    return out, cotangent, dx[inside], dw


def doubles(a):
    return np.array(a.astype(mx.float64, stream=mx.cpu))


def assert_close(got, want, dtype="float64", what=""):
    assert (got.dtype, got.shape) == (getattr(mx, dtype), want.shape), what
    bound = TOLERANCES[dtype] * max(np.abs(want).max(), 1)
    np.testing.assert_allclose(doubles(got), want, 0, bound, err_msg=what)


def check(rng, dtype, x_shape, w_shape, options):
    def numbers(shape):
        # These are exact in every dtype.
        return rng.integers(-64, 65, shape) / 64

    x, w = numbers(x_shape), numbers(w_shape)
    out, cotangent, dx, dw = reference(x, w, numbers, **options)
    *primals, cotangent = (mx.array(a, getattr(mx, dtype)) for a in (x, w, cotangent))
    outputs, gradients = mx.vjp(lambda x, w: mx.conv_general(x, w, **options), primals, [cotangent])
    for got, want, name in zip(
        [*outputs, *gradients], [out, dx, dw], ["y", "dx", "dw"], strict=True
    ):
        assert_close(got, want, dtype, f"{name} of {x_shape}, {w_shape}, {options}")


# Between them these reach every kernel, with several blocks of each kind and ragged last ones.
LAYERS = {
    "plain": ((2, 20, 19, 16), (24, 3, 3, 16), {"padding": 1}),
    "stem": ((2, 33, 30, 3), (32, 7, 7, 3), {"padding": 3, "stride": 2}),
    "deep": ((1, 6, 7, 400), (150, 3, 3, 400), {"padding": 1}),
    "wide": ((1, 9, 5), (600, 2, 5), {}),
    "many places": ((3, 40, 41, 8), (8, 3, 3, 8), {"padding": ([0, 0], [1, 1]), "stride": [1, 2]}),
    "pointwise": ((2, 5, 6, 16), (8, 1, 1, 16), {}),
    "strided pointwise": ((2, 9, 8, 16), (8, 1, 1, 16), {"stride": 2}),
    "patches": ((2, 17, 16, 3), (16, 4, 4, 3), {"stride": 4}),
    "atrous": ((1, 15, 14, 8), (16, 3, 3, 8), {"padding": 2, "kernel_dilation": 2}),
    "grouped": ((2, 9, 9, 24), (32, 3, 3, 6), {"padding": 1, "groups": 4}),
    "depthwise": ((2, 26, 25, 40), (40, 3, 3, 1), {"padding": 1, "groups": 40}),
    "wide depthwise": ((1, 7, 7, 555), (555, 3, 3, 1), {"padding": 1, "stride": 2, "groups": 555}),
    "long depthwise": ((1, 500, 3), (3, 401, 1), {"padding": ([400], [0]), "groups": 3}),
    "multiplier": ((2, 8, 8, 5), (10, 3, 3, 1), {"groups": 5}),
    "large multiplier": ((2, 8, 8, 3), (24, 3, 3, 1), {"groups": 3}),
    "few features": ((1, 12, 11, 64), (3, 3, 3, 64), {"padding": 1}),
    "signal": ((1, 3000, 1), (1, 801, 1), {"padding": 800, "flip": True}),
    "volume": ((2, 6, 7, 8, 8), (16, 3, 2, 3, 8), {"padding": 1, "stride": [2, 1, 2]}),
    "upsampling": ((2, 7, 6, 16), (8, 4, 4, 16), {"padding": 2, "input_dilation": 2, "flip": True}),
    "grey": ((3, 25, 24, 1), (32, 3, 3, 1), {"padding": 1}),
    "pairs": ((2, 26, 25, 38), (38, 3, 3, 2), {"padding": 1, "groups": 19}),
    "many triples": ((1, 30, 333), (222, 150, 3), {"padding": 70, "groups": 111}),
    "odd tiles": ((3, 9, 11, 70), (75, 3, 3, 70), {"padding": ([0, 3], [2, -1])}),
    "grouped tiles": ((2, 24, 23, 18), (26, 3, 3, 9), {"padding": 1, "groups": 2, "flip": True}),
    "tiny tiles": ((40, 2, 2, 136), (8, 3, 3, 136), {"padding": 1}),
    "depthwise 7 x 7": ((3, 17, 23, 24), (24, 7, 7, 1), {"padding": 3, "groups": 24}),
    "strided depthwise": (
        (2, 16, 21, 72),
        (72, 5, 5, 1),
        {"padding": 2, "stride": 2, "groups": 72},
    ),
    "causal depthwise": ((2, 700, 48), (48, 4, 1), {"padding": ([3], [0]), "groups": 48}),
    "conformer": ((3, 90, 34), (34, 31, 1), {"padding": 15, "groups": 34}),
    "wide stem": ((3, 19, 23, 4), (136, 3, 3, 4), {"padding": 1}),
    "head": ((3, 13, 18, 72), (4, 3, 2, 72), {"padding": ([2, 0], [1, 3]), "kernel_dilation": 2}),
    "large patches": ((2, 32, 42, 3), (24, 16, 14, 3), {"stride": [16, 14]}),
    "tubelets": ((2, 4, 6, 12, 3), (16, 2, 3, 4, 3), {"stride": [2, 3, 4]}),
    "cropping": ((2, 9, 9, 8), (8, 2, 3, 8), {"padding": ([-1, 4], [3, -2])}),
}


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("layer", LAYERS)
def test_layers_and_their_gradients(device, rng, layer, dtype):
    if device == mx.gpu and dtype in ("float16", "float64") and layer not in ("stem", "depthwise"):
        pytest.skip("on a GPU these dtypes repeat the others' paths, and are slow to compile")
    check(rng, dtype, *LAYERS[layer])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((67, 32, 31, 16), (16, 3, 3, 16), {"padding": 1}),
        ((70, 31, 31, 16), (16, 3, 3, 4), {"padding": 1, "groups": 4}),
        ((5, 301, 250, 3), (12, 3, 2, 3), {"padding": 1, "stride": 2}),
        ((9, 30_000, 1), (4, 5, 1), {"padding": 2}),
        ((6, 75, 74, 40), (40, 3, 3, 1), {"padding": 1, "groups": 40}),
    ],
    ids=["plain", "grouped", "stem", "signals", "depthwise"],
)
def test_large_batches_with_few_channels(device, rng, x_shape, w_shape, options, dtype):
    check(rng, dtype, x_shape, w_shape, options)


def random_problem(rng):
    rank, groups = int(rng.integers(1, 4)), int(rng.choice([1, 1, 2, 9]))
    channels, features = rng.choice([1, 1, 2, 3, 8, 17], 2)

    def draw(*choices):
        return rng.choice(choices, rank)

    taps, dilation, spacing = draw(1, 2, 3, 4), draw(1, 1, 2, 3), draw(1, 1, 1, 1, 2, 3)
    lengths, before = draw(1, 2, 5, 8), draw(-2, 0, 0, 1, 3)
    least = (taps - 1) * dilation - (lengths - 1) * spacing - before
    options = {
        "stride": draw(1, 1, 2, 3, 4).tolist(),
        "padding": (before.tolist(), np.maximum(draw(-2, 0, 0, 1, 3), least).tolist()),
        "kernel_dilation": dilation.tolist(),
        "input_dilation": spacing.tolist(),
        "groups": groups,
        "flip": bool(rng.integers(2)),
    }
    x_shape = (rng.integers(1, 4), *lengths, groups * channels)
    return x_shape, (groups * features, *taps, channels), options


@pytest.mark.parametrize("seed", range(6))
def test_random_geometries(device, seed):
    rng = np.random.default_rng(seed)
    for _ in range(25):
        check(rng, "bfloat16" if seed == 0 else "float32", *random_problem(rng))


def random_options(rng, taps, stride):
    """An input's lengths, and options. The padding may crop, or be wider than the taps."""
    dilation = np.where(np.array(stride) == 1, rng.choice([1, 1, 2, 3], len(taps)), 1)
    lengths, (before, after) = rng.integers(3, 30, len(taps)), rng.integers(-1, 9, (2, len(taps)))
    after = np.maximum(after, (np.array(taps) - 1) * dilation + 1 - lengths - before)
    padding = (before.tolist(), after.tolist())
    return lengths, {"stride": stride, "padding": padding, "kernel_dilation": dilation.tolist()}


@pytest.mark.parametrize(
    ("dtype", "taps", "stride"),
    [
        ("bfloat16", [3, 3], [1, 1]),
        ("bfloat16", [3, 3], [2, 2]),
        ("float32", [2, 5], [2, 1]),
        ("float32", [1, 4], [2, 2]),
        ("float32", [4], [1]),
        ("float16", [5], [2]),
    ],
)
def test_random_depthwise_layers(device, rng, dtype, taps, stride):
    for _ in range(10):
        (lengths, options), groups = random_options(rng, taps, stride), 8 * int(rng.integers(1, 20))
        x_shape = (rng.integers(1, 4), *lengths, groups)
        check(rng, dtype, x_shape, (groups, *taps, 1), options | {"groups": groups})


@pytest.mark.parametrize("is_stem", [True, False])
def test_random_layers_with_few_channels_on_one_side(device, rng, is_stem):
    for _ in range(12):
        taps = rng.integers(1, 6, rng.choice([1, 2, 2])).tolist()
        lengths, options = random_options(rng, taps, rng.choice([1, 1, 1, 3], len(taps)).tolist())
        sizes = [rng.integers(1, 8), 8 * rng.integers(2, 18)]
        channels, features = sizes if is_stem else sizes[::-1]
        x_shape = (rng.integers(1, 4), *lengths, channels)
        check(rng, "bfloat16", x_shape, (features, *taps, channels), options)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_random_layers_of_3_by_3_taps(rng, dtype):
    for _ in range(12):
        groups, (channels, features) = int(rng.choice([1, 1, 3])), rng.choice([8, 13, 32, 67], 2)
        x_shape = (rng.integers(1, 5), *rng.integers(5, 19, 2), groups * channels)
        padding = tuple(rng.integers(-1, 4, (2, 2)).tolist())
        options = {"padding": padding, "groups": groups, "flip": bool(rng.integers(2))}
        with mx.stream(mx.cpu):
            check(rng, dtype, x_shape, (groups * features, 3, 3, channels), options)


def cpu_layer(x, w, cotangent):
    """The output and both gradients in float32, with a padding of 1."""
    with mx.stream(mx.cpu):
        *primals, cotangent = (mx.array(a, mx.float32) for a in (x, w, cotangent))
        out, gradients = mx.vjp(lambda x, w: mx.conv2d(x, w, padding=1), primals, [cotangent])
        return [np.array(a) for a in (*out, *gradients)]


@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_numbers_that_are_not_finite_reach_only_their_own_sums(rng, operand, value):
    shapes = [(3, 9, 10, 72), (20, 3, 3, 72), (3, 9, 10, 20)]
    x, w, cotangent = operands = [rng.standard_normal(shape) for shape in shapes]
    clean = cpu_layer(*operands)
    operands[operand][1, 1, 1, 5] = value
    with np.errstate(invalid="ignore"):
        out, _, dx, dw = reference(x, w, lambda _: cotangent, padding=1)
    results = cpu_layer(*operands)
    for got, want in zip(results, [out, dx, dw], strict=True):
        np.testing.assert_allclose(got, want, 0, 1e-3)
    if operand != 1:
        for got, want in zip(results[:2], clean[:2], strict=True):
            np.testing.assert_array_equal(got[::2], want[::2])


@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize("value", [np.inf, np.nan])
@pytest.mark.parametrize("layer", ["depthwise 7 x 7", "strided depthwise", "wide stem", "head"])
def test_a_corner_that_is_not_finite_reaches_only_its_own_sums(device, rng, layer, operand, value):
    x_shape, w_shape, options = LAYERS[layer]
    y_shape = reference(np.zeros(x_shape), np.zeros(w_shape), **options).shape
    operands = [rng.integers(1, 65, shape) / 64 for shape in (x_shape, w_shape, y_shape)]

    def wanted(x, w, cotangent):
        out, _, dx, dw = reference(x, w, lambda _: cotangent, **options)
        return out, dx, dw

    corner = np.zeros_like(operands[operand])
    corner[1, 0, 0, 0] = 1
    reached = wanted(*(corner if i == operand else a for i, a in enumerate(operands)))
    *primals, cotangent = (
        mx.array(np.where(corner, value, a) if i == operand else a, mx.bfloat16)
        for i, a in enumerate(operands)
    )
    out, gradients = mx.vjp(lambda x, w: mx.conv_general(x, w, **options), primals, [cotangent])
    results = zip([2, 0, 1], [*out, *gradients], wanted(*operands), reached, strict=True)
    for role, got, want, reach in results:
        got, is_reached = doubles(got), (reach > 0) & (role != operand)
        np.testing.assert_array_equal(got[is_reached], value)
        # Implicit GEMMs multiply by the padding, so other sums of the same channel may be NaN.
        skips_padding = device == mx.gpu and "depthwise" in layer
        is_plain = ~is_reached if skips_padding or operand == 0 else ~is_reached & ~np.isnan(got)
        np.testing.assert_allclose(got[is_plain], want[is_plain], TOLERANCES["bfloat16"])


def test_large_numbers_do_not_overflow_on_the_way():
    x, w = np.full((2, 8, 8, 32), 3e38), np.full((32, 3, 3, 32), 2.0**-10)
    cotangent = np.full(x.shape, 2.0**-10)
    out, _, dx, dw = reference(x, w, lambda _: cotangent, padding=1)
    for got, want in zip(cpu_layer(x, w, cotangent), [out, dx, dw], strict=True):
        np.testing.assert_allclose(got, want, 1e-5)


@pytest.mark.parametrize("mean", [0, 3])
def test_float32_is_accurate_beside_a_huge_pixel(rng, mean):
    shapes = [(2, 12, 12, 64), (64, 3, 3, 64), (2, 12, 12, 64)]
    x, w, cotangent = (rng.normal(mean, 1, shape).astype(np.float32) for shape in shapes)
    x[0, 5, 6] *= 1e20
    wants = reference(x, w.astype(float), lambda _: cotangent.astype(float), padding=1)
    sizes = reference(abs(x), abs(w).astype(float), lambda _: abs(cotangent), padding=1)
    for got, index in zip(cpu_layer(x, w, cotangent)[:2], [0, 2], strict=True):
        # Plain float32 sums of these terms reach 1.7e-6.
        assert (abs(got - wants[index]) / sizes[index]).max() < 2e-6


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("masked", [np.s_[:, 2], np.s_[:, 1, 1], np.s_[19, 2, 0, 23]])
def test_a_weight_of_zero_hides_its_pixel_exactly(device, rng, dtype, masked):
    """Whatever meets only zeros may be of any size, in the output and in the input's gradient."""
    w, x, cotangent = (
        rng.normal(size=s) for s in [(20, 3, 3, 24), (2, 12, 12, 24), (2, 12, 12, 20)]
    )
    w[masked] = 0
    spike, cotangent_spike = np.zeros(x.shape), np.zeros(cotangent.shape)
    spike[:, 5, 6, 23] = cotangent_spike[:, 5, 6, 19] = 1e9

    def layer(x, w, cotangent):
        x, w, cotangent = (mx.array(a, getattr(mx, dtype)) for a in (x, w, cotangent))
        [out], [gradient] = mx.vjp(lambda x: mx.conv2d(x, w, padding=1), [x], [cotangent])
        return [np.array(a.astype(mx.float32)) for a in (out, gradient)]

    out, _, dx, _ = reference(spike, abs(w), lambda _: cotangent_spike, padding=1)
    spiked = layer(x + spike, w, cotangent + cotangent_spike)
    # Those take an image's bfloat16 as float16 at one scale, which the spike sets.
    last_bit = 2**-7 if dtype == "bfloat16" and may_use_cooperative_matrices() else 0
    for got, want, reach in zip(spiked, layer(x, w, cotangent), [out, dx], strict=True):
        np.testing.assert_allclose(got[reach == 0], want[reach == 0], last_bit)


SMALL = [
    ((2, 5, 4, 4), (6, 2, 3, 2), {"stride": [2, 1], "padding": ([1, 0], [0, 2]), "groups": 2}),
    ((2, 4, 4), (6, 3, 2), {"input_dilation": 2, "kernel_dilation": 3, "padding": 1, "groups": 2}),
]


def normal(rng, *shape):
    return mx.array(rng.standard_normal(shape), mx.float64)


@pytest.mark.parametrize(("x_shape", "w_shape", "options"), SMALL)
def test_derivatives_of_three_orders_match_finite_differences(
    device, rng, x_shape, w_shape, options
):
    def steepness(f):
        return lambda x, w: sum(mx.square(g).mean() for g in mx.grad(f, (0, 1))(x, w))

    def loss(x, w):
        return mx.sin(mx.conv_general(x, w, **options)).sum()

    x, w, dx, dw = (normal(rng, *shape) / 2 for shape in [x_shape, w_shape] * 2)
    for f in (loss, steepness(loss), steepness(steepness(loss))):
        step = 2.0**-20
        slope = (f(x + step * dx, w + step * dw) - f(x - step * dx, w - step * dw)) / (2 * step)
        of_x, of_w = mx.grad(f, (0, 1))(x, w)
        backward, forward = (of_x * dx).sum() + (of_w * dw).sum(), mx.jvp(f, [x, w], [dx, dw])[1][0]
        assert [backward.item(), forward.item()] == pytest.approx([slope.item()] * 2, rel=1e-5)


@pytest.mark.parametrize(("x_shape", "w_shape", "options"), SMALL)
def test_vmap_over_any_operands_of_the_output_and_the_gradients(
    device, rng, x_shape, w_shape, options
):
    def everything(x, w, cotangent):
        out, gradients = mx.vjp(lambda x, w: mx.conv_general(x, w, **options), [x, w], [cotangent])
        return *out, *gradients

    y_shape = reference(np.zeros(x_shape), np.zeros(w_shape), **options).shape
    stacks = [normal(rng, 3, *shape) for shape in (x_shape, w_shape, y_shape)]
    for axes in list(itertools.product([0, None], repeat=3))[:-1]:
        given = [a if axis == 0 else a[0] for a, axis in zip(stacks, axes, strict=True)]
        batched = mx.vmap(everything, axes)(*given)
        for i in range(3):
            one = [a[i if axis == 0 else 0] for a, axis in zip(stacks, axes, strict=True)]
            for got, want in zip(batched, everything(*one), strict=True):
                assert_close(got[i], doubles(want), what=str(axes))


def test_nested_vmap_pairs_every_input_with_every_weight(device, rng):
    x, w = normal(rng, 2, 1, 6, 3), normal(rng, 4, 5, 2, 3)
    got = mx.vmap(mx.vmap(mx.conv1d, (None, 0)), (0, None))(x, w)
    want = [[reference(a, b) for b in doubles(w)] for a in doubles(x)]
    assert_close(got, np.array(want))


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize("lengths", [(1, 1), (9, 4), (4, 9), (8, 5), (6, 6), (700, 90)])
def test_convolve(device, rng, mode, lengths):
    a, v = (normal(rng, length) for length in lengths)
    assert_close(mx.convolve(a, v, mode), np.convolve(doubles(a), doubles(v), mode))


@pytest.mark.parametrize(
    ("layer", "dtype"),
    [
        *itertools.product(
            ["plain", "deep", "many places", "depthwise", "few features"], [mx.float32]
        ),
        *itertools.product(["odd tiles", "grouped tiles", "grey", "pairs"], [mx.float32]),
        *itertools.product(
            ["strided depthwise", "causal depthwise", "wide stem", "head"], [mx.bfloat16]
        ),
    ],
    ids=str,
)
def test_bits_ignore_threads_alignment_and_layout(device, rng, layer, dtype):
    x_shape, w_shape, options = LAYERS[layer]
    x, w = (mx.array(rng.standard_normal(shape), dtype) for shape in (x_shape, w_shape))

    def bits(x, w, cotangent):
        out, gradients = mx.vjp(lambda x, w: mx.conv_general(x, w, **options), [x, w], [cotangent])
        return [doubles(a).tobytes() for a in (*out, *gradients)]

    def shifted(a):
        longer = mx.concatenate([mx.zeros(1, dtype), a.flatten()])
        mx.eval(longer)
        return longer[1:].reshape(a.shape)

    cotangent = mx.sin(mx.conv_general(x, w, **options))
    want = bits(x, w, cotangent)
    assert bits(shifted(x), shifted(w), shifted(cotangent)) == want
    assert bits(mx.contiguous(x.T).T, mx.contiguous(w.T).T, cotangent) == want
    for threads in (1, 7):
        with switched(threads=threads):
            assert bits(x, w, cotangent) == want


@pytest.mark.parametrize("groups", [1, 8])
def test_a_long_weight_gradient_stays_accurate(device, groups):
    x, w = mx.full((4, 1 << 17, 8), 0.1), mx.ones((8, 2, 8 // groups))
    gradient = mx.grad(lambda w: mx.conv1d(x, w, groups=groups).sum())(w)
    np.testing.assert_allclose(np.array(gradient), 0.4 * ((1 << 17) - 1), 1e-4)


def test_taps_may_overhang_by_less_than_a_stride(device, rng):
    # MLX accepts this too, but its values change from run to run.
    x, w = normal(rng, 1, 5, 2), normal(rng, 3, 6, 2)
    assert_close(mx.conv1d(x, w, stride=2), reference(doubles(x), doubles(w)[:, :5]))


def test_float32_keeps_all_its_bits(device):
    x, w = mx.full((4, 16, 16, 64), 1 + 2.0**-15), mx.ones((64, 2, 2, 64))
    assert (mx.conv2d(x, w) == 256 + 2.0**-7).all().item()


@pytest.mark.parametrize(
    "expression",
    rows("""
    mx.conv1d(x(2, 9, 4), x(6, 3, 2), 2, 1, 2, 2)
    mx.conv1d(x(1, 5, 2), x(3, 2, 2), padding=-1)
    mx.conv1d(x(1, 5, 5, 2), x(3, 2, 2, 2))
    mx.conv1d(x(1, 5, 2).astype(mx.float16), ids(4, 3, 2, 2))
    mx.conv1d(x(1, 5, 2).astype(mx.float16), x(3, 2, 2).astype(mx.bfloat16))
    mx.conv1d(x(0, 5, 2), x(3, 2, 2))
    mx.conv1d(x(1, 0, 2), x(3, 2, 2), padding=2)
    mx.conv1d(x(1, 5, 2), x(0, 2, 2))
    mx.conv1d(x(1, 5, 2), x(3, 0, 2))
    mx.conv2d(x(2, 7, 6, 3), x(4, 3, 2, 3), (2, 1), [1, 2], (1, 2))
    mx.conv3d(x(1, 4, 5, 6, 2), x(3, 2, 3, 2, 2), (1, 2, 1), 1, (2, 1, 1))
    mx.conv_transpose1d(x(2, 5, 4), x(6, 3, 2), 2, 1, 2, 1, 2)
    mx.conv_transpose1d(x(1, 5, 2), x(3, 2, 2), stride=2, padding=3, output_padding=1)
    mx.conv_transpose1d(x(1, 5, 2), x(3, 2, 2), stride=2, padding=-1, output_padding=3)
    mx.conv_transpose1d(x(1, 5, 2), x(3, 3, 2), padding=1)
    mx.conv_transpose1d(x(1, 0, 1), x(1, 3, 1))
    mx.conv_transpose2d(x(2, 4, 5, 3), x(4, 3, 2, 3), (2, 3), (1, 0), (1, 2), (1, 2))
    mx.conv_transpose3d(x(1, 3, 4, 2, 2), x(3, 2, 3, 2, 2), (1, 2, 2), 0, 1, (0, 1, 0))
    mx.conv_general(x(1, 5, 5, 2), x(4, 2, 2, 2), stride=[], padding=[1, 2])
    mx.conv_general(x(1, 5, 5, 2), x(4, 2, 2, 2), [2], ([1], [2]), flip=True)
    mx.conv_general(x(1, 5, 5, 2), x(4, 2, 3, 2), 2, [[1, 0], [2, 0]], 2, 3)
    mx.convolve(x(6), x(4), "same")
    """),
)
def test_arguments_mean_what_they_do_in_mlx(device, expression):
    check_against_mlx(lambda lib, names: eval(expression, names))


@pytest.mark.parametrize("name", ["weir", "mlx"])
@pytest.mark.parametrize(
    "row",
    rows("""
    ValueError: mx.conv1d(ids(4, 1, 5, 2), x(3, 2, 2))
    ValueError: mx.conv1d(x(1, 5, 2) * 1j, x(3, 2, 2))
    ValueError: mx.conv1d(x(5, 2), x(3, 2, 2))
    ValueError: mx.conv1d(x(1, 5, 2), x(3, 2))
    ValueError: mx.conv2d(x(1, 5, 2), x(3, 2, 2))
    ValueError: mx.conv1d(x(1, 5, 2), x(3, 2, 3))
    ValueError: mx.conv1d(x(1, 5, 2), x(3, 6, 2))
    ValueError: mx.conv1d(x(1, 5, 2), x(3, 3, 2), dilation=3)
    ValueError: mx.conv1d(x(1, 5, 2), x(3, 2, 2), stride=0)
    ValueError: mx.conv1d(x(1, 5, 2), x(3, 2, 2), dilation=-1)
    ValueError: mx.conv1d(x(1, 5, 2), x(3, 2, 2), padding=-3)
    ValueError: mx.conv1d(x(1, 5, 2), x(3, 2, 2), groups=-1)
    ValueError: mx.conv1d(x(1, 5, 2), x(3, 2, 1), groups=2)
    ValueError: mx.conv1d(x(1, 5, 3), x(4, 2, 1), groups=2)
    ValueError: mx.conv_general(x(1, 2, 2, 2, 2, 2), x(4, 2, 2, 2, 2, 2))
    ValueError: mx.conv_general(x(1, 5, 5, 2), x(4, 2, 2, 2), padding=[1, 2, 3])
    ValueError: mx.conv_general(x(1, 5, 5, 2), x(4, 2, 2, 2), input_dilation=0)
    ValueError: mx.conv_transpose1d(x(1, 5, 1), x(1, 2, 1), padding=3)
    ValueError: mx.conv_transpose1d(x(1, 5, 1), x(1, 2, 1), stride=0)
    ValueError: mx.convolve(x(2), x(5), mode="circular")
    ValueError: mx.convolve(x(2, 2), x(5))
    ValueError: mx.convolve(x(2), x(0))
    ValueError: mx.convolve(ids(4, 3), ids(4, 2))
    TypeError: mx.conv1d(x(1, 5, 2), x(3, 2, 2), stride=(1,))
    TypeError: mx.conv2d(x(1, 5, 5, 2), x(3, 2, 2, 2), stride=(1,))
    TypeError: mx.conv2d(x(1, 5, 5, 2), x(3, 2, 2, 2), stride=1.0)
    TypeError: mx.conv_general(x(1, 5, 5, 2), x(4, 2, 2, 2), padding=(1, [2, 0]))
    """),
)
def test_bad_arguments_raise_as_in_mlx(name, row):
    error, expression = row.split(": ")
    names = scope(library(name))
    with pytest.raises(eval(error)):
        eval(expression, names)


@pytest.mark.parametrize("options", [{"groups": 0}, {"padding": 2**62}, {"input_dilation": 2**62}])
def test_absurd_sizes_are_refused(options):
    with pytest.raises(ValueError, match=r"\[conv\]"):
        mx.conv_general(mx.ones((1, 5, 2)), mx.ones((3, 2, 2)), **options)


def test_complex_weights_keep_both_parts(device, rng):
    x, re, im = (rng.standard_normal(shape) for shape in [(1, 5, 2), (3, 2, 2), (3, 2, 2)])
    got = mx.conv1d(mx.array(x), mx.array(re) + 1j * mx.array(im))
    np.testing.assert_allclose(np.array(got), reference(x, re) + 1j * reference(x, im), atol=1e-5)
