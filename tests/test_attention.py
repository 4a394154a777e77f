"""Attention against NumPy in float64, and the promises that its kernels keep."""

import numpy as np
import pytest

import weir.core as mx
from attention_case import TOLERANCES, Case, assert_close, assert_same_bits, attention, wide
from weir import _native

pytestmark = pytest.mark.usefixtures("device")

CASES = [
    *(
        Case(queries, keys, heads=heads, dtype=dtype, **options)
        for dtype in ("float32", "bfloat16")
        for queries, keys, heads in [(1, 1, 2), (1, 300, 6), (3, 70, 4), (17, 5, 2), (150, 215, 4)]
        for options in [{}, {"mask": "causal", "sinks": True}, {"mask": "causal", "window": 40}]
    ),
    *(
        Case(queries, 210, heads=4, dtype=dtype, mask=mask, window=window, sinks=window > 0)
        for dtype, mask in [("float32", "bools"), ("bfloat16", "bools"), ("float16", "numbers")]
        for queries, window in [(1, -1), (70, -1), (70, 150)]
    ),
    *(
        Case(queries, 260, heads=4, dtype="bfloat16", mask=mask)
        for mask in ("band", "documents")
        for queries in (14, 200)
    ),
    Case(1, 2100, batch=1, dtype="bfloat16", mask="bools"),
    Case(40, 1100, batch=1, heads=4, dtype="bfloat16", mask="causal", sinks=True),
    Case(70, 33, mask="numbers"),
    Case(1, 700, mask="numbers"),
    Case(4, 2, mask="causal"),
    Case(300, 20, heads=4, dtype="bfloat16", mask="causal", window=7),
    Case(300, 20, mask="causal", sinks=True),
    Case(200, 90, dtype="float16", mask="causal"),
    Case(130, 130, dtype="bfloat16", window=9),
    Case(2, 5000, batch=1, heads=4, groups=1, dtype="bfloat16", mask="causal"),
    Case(300, 300, batch=1, heads=3, groups=1, mask="causal"),
    Case(40, 50, batch=9, width=1, value_width=3, mask="causal"),
    Case(1, 50, width=20, value_width=7, dtype="float16"),
    Case(80, 80, width=80, value_width=40, dtype="float16", mask="causal"),
    Case(80, 80, width=128, value_width=128, dtype="bfloat16", mask="causal"),
    Case(70, 40, width=256, value_width=256),
    Case(70, 150, batch=1, width=256, value_width=192, dtype="bfloat16", mask="causal"),
    Case(140, 260, batch=1, width=128, value_width=128, dtype="float16", mask="documents"),
    # On Hopper: more jobs than blocks, rings that wrap, and tiles of each width.
    Case(70, 70, batch=70, dtype="bfloat16", mask="causal"),
    Case(300, 1200, batch=1, heads=6, width=128, value_width=128, dtype="bfloat16", mask="causal"),
    Case(330, 1100, batch=1, groups=1, width=256, value_width=256, dtype="float16", sinks=True),
    Case(260, 600, batch=1, width=184, value_width=128, dtype="bfloat16", mask="numbers"),
    Case(200, 700, batch=1, width=64, value_width=192, dtype="bfloat16", window=300),
    Case(2, 40, width=256, value_width=132, mask="causal", sinks=True),
    Case(9, 12, width=300, value_width=8),
    Case(5, 70, width=20, value_width=7, dtype="float64", mask="numbers"),
    Case(9, 12, heads=4, dtype="float64", mask="causal", window=5, sinks=True),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients(case, rng):
    arrays = case.draw(rng)
    for got, expected in zip(case.run(*arrays), case.reference(*map(wide, arrays)), strict=True):
        assert got.dtype == arrays[0].dtype
        assert_close(got, expected, TOLERANCES[case.dtype])


def spread_out(array, layout):
    """The same values, in other memory."""
    if array.ndim < 4:
        return array
    if layout == "misaligned":
        held = mx.pad(array, [(0, 0), (0, 1), (1, 0), (1, 2)], constant_values=np.nan)
        mx.eval(held)
        return held[:, :-1, 1:, 1:-2]
    if layout == "reversed":
        return mx.contiguous(array[:, :, ::-1])[:, :, ::-1]
    return mx.contiguous(array.swapaxes(*layout)).swapaxes(*layout)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("queries", [1, 140])
def test_bits_ignore_layout_and_threads(dtype, queries, rng):
    case = Case(queries, 290, heads=4, dtype=dtype, mask="causal")
    arrays = case.draw(rng)
    expected = case.run(*arrays)
    mx.eval(expected)
    for threads, layout in enumerate(["misaligned", "reversed", (1, 2), (2, 3)], 1):
        before = _native._testing("threads", threads)
        try:
            assert_same_bits(case.run(*(spread_out(a, layout) for a in arrays)), expected)
        finally:
            _native._testing("threads", before)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("queries", [1, 5, 40])
def test_a_growing_cache_keeps_its_plan_and_its_bits(dtype, queries, rng):
    q, k, v, *_ = Case(queries, 2500, heads=4, dtype=dtype).draw(rng)
    ends = [41, 42, 64, 129, 700, 2499]

    def attend(k, v):
        return attention(q, k, v, scale=0.1, mask="causal")

    expected = []
    for end in ends:
        copies = [mx.contiguous(cache[:, :, :end] * 1) for cache in (k, v)]
        mx.eval(copies)
        expected.append(attend(*copies))
    mx.eval(expected, attend(k[:, :, :50], v[:, :, :50]))
    mx.eval(attend(k[:, :, :50], v[:, :, :50]))
    misses = mx.memory_stats()["plan_misses"]
    got = []
    for end in ends:
        got.append(attend(k[:, :, :end], v[:, :, :end]))
        mx.eval(got)
    assert mx.memory_stats()["plan_misses"] == misses
    assert_same_bits(got, expected)


@pytest.mark.parametrize("mask", ["bools", "numbers"])
def test_a_mask_over_a_growing_cache(mask, rng):
    _, k, v, *_ = Case(1, 200).draw(rng)
    for end in (2, 77, 199):
        case = Case(2, end, mask=mask)
        q, _, _, sinks, cotangent = case.draw(rng)
        got = case.attend(q, k[:, :, :end], v[:, :, :end], sinks)
        arrays = [q, k[:, :, :end] * 1, v[:, :, :end] * 1, sinks, cotangent]
        assert_close(got, case.reference(*map(wide, arrays))[0], 1e-5)
        assert_same_bits([got], [case.attend(*arrays[:4])])


def test_what_lies_past_a_cache_is_not_used(rng):
    q, k, v, *_ = Case(1, 64).draw(rng)
    expected = attention(q, k[:, :, :37], v[:, :, :37], scale=1)
    k[:, :, 37:], v[:, :, 37:] = np.nan, np.nan
    assert_same_bits([attention(q, k[:, :, :37], v[:, :, :37], scale=1)], [expected])


def test_scores_are_never_held(rng):
    case = Case(4096, 4096, batch=1, heads=1, groups=1, mask="causal")
    arrays = case.draw(rng)
    mx.eval(arrays)
    mx.clear_cache()
    mx.reset_peak_memory()
    before = mx.get_peak_memory()
    mx.eval(case.run(*arrays))
    assert mx.get_peak_memory() - before < 4096 * 4096 * 4 * 3 / 4


@pytest.mark.parametrize("queries", [1, 70])
def test_extreme_scores(queries, rng):
    q, k, v, *_ = Case(queries, 150).draw(rng)
    best = (wide(q) @ wide(k).swapaxes(2, 3)).argmax(-1)
    expected = np.take_along_axis(wide(v), best[..., None], 2)
    assert_close(attention(q, k, v, scale=1e9), expected, 1e-6)
    lowest = mx.full((150,), mx.finfo(mx.float32).min)
    mean = np.broadcast_to(wide(v).mean(2, keepdims=True), expected.shape)
    assert_close(attention(q, k, v, scale=1, mask=lowest), mean, 1e-6)
    k[1, 0, 99, 3] = np.nan
    spoiled = mx.isnan(attention(q, k, v, scale=1))
    assert spoiled[1, 0].all() and spoiled.sum() == spoiled[1, 0].size


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("mask", ["causal", "numbers"])
@pytest.mark.parametrize("scale", [-0.3, 0.0, 2.0**30])
def test_any_scale(scale, mask, dtype, rng):
    for queries in (2, 150):
        case = Case(queries, 270, dtype=dtype, mask=mask, scale=scale)
        arrays = case.draw(rng)
        got, expected = case.run(*arrays), case.reference(*map(wide, arrays))
        # A huge scale multiplies the rounding errors of dq and dk.
        for index in (0, 3) if scale > 1 else range(4):
            assert_close(got[index], expected[index], TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("queries", [2, 70])
@pytest.mark.parametrize("mask", ["bools", "numbers"])
def test_a_query_that_sees_no_key_gives_zeros_and_no_gradient(mask, queries, dtype, rng):
    case = Case(queries, 210, heads=4, dtype=dtype)
    *operands, cotangent = case.draw(rng)
    seen = mx.arange(queries)[:, None] > mx.zeros(210)
    case.given = seen if mask == "bools" else mx.where(seen, 0, -np.inf).astype(cotangent.dtype)
    out, *gradients = case.run(*operands, cotangent)
    assert not out[:, :, 0].any() and not gradients[0][:, :, 0].any()
    cotangent[:, :, 0] = 0
    for got, expected in zip(gradients, case.run(*operands, cotangent)[1:], strict=True):
        assert mx.array_equal(got, expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("queries", [2, 70])
def test_the_largest_finite_masks_do_not_overflow(queries, dtype, rng):
    case = Case(queries, 210, dtype=dtype, mask="numbers")
    arrays = case.draw(rng)
    limit = mx.finfo(arrays[0].dtype).max
    added = np.where(rng.random((queries, 210)) < 0.5, -limit, 0)
    added[0], added[1, 200] = -limit, limit
    case.given = mx.array(added, arrays[0].dtype)
    for got, expected in zip(case.run(*arrays), case.reference(*map(wide, arrays)), strict=True):
        assert_close(got, expected, TOLERANCES[dtype])


@pytest.mark.parametrize("queries", [2, 70])
@pytest.mark.parametrize("mask", ["bools", "numbers"])
def test_a_hidden_key_may_hold_anything(mask, queries, rng):
    q, k, v, *_ = Case(queries, 210).draw(rng)
    seen = mx.arange(210) < 200
    given = seen if mask == "bools" else mx.where(seen, 0, -np.inf)
    expected = attention(q, k, v, scale=0.1, mask=given)
    k[:, :, 200:205], k[:, :, 205:] = np.nan, np.inf
    assert_same_bits([attention(q, k, v, scale=0.1, mask=given)], [expected])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("hole", [0, 10, 280])
def test_what_no_query_sees_reaches_no_result_or_gradient(hole, queries, dtype, rng):
    case = Case(queries, 420, heads=4, dtype=dtype)
    q, k, v, *rest = case.draw(rng)
    used = (np.arange(420) >= 37) & (np.arange(420) < 415)
    used[90 : 90 + hole] = False
    case.given = mx.array(used & np.tri(queries, 420, 420 - queries, bool))
    spoiled = [mx.where(mx.array(used)[:, None], a, bad) for a, bad in [(k, np.inf), (v, np.nan)]]
    for got, expected in zip(case.run(q, *spoiled, *rest), case.run(q, k, v, *rest), strict=True):
        assert mx.array_equal(got, expected)


@pytest.mark.parametrize(("dtype", "width"), [("float32", 6), ("bfloat16", 32), ("bfloat16", 64)])
def test_the_gradient_of_one_projection_for_queries_keys_and_values(dtype, width, rng):
    case = Case(150, 150, width=width, value_width=width, dtype=dtype, mask="causal")
    *parts, sinks, cotangent = case.draw(rng)

    def joined(parts):
        return mx.concatenate([part.swapaxes(1, 2).flatten(2) for part in parts], -1)

    def attend(whole):
        parts = (part.reshape(2, 150, 2, -1).swapaxes(1, 2) for part in mx.split(whole, 3, -1))
        return case.attend(*parts, sinks)

    apart = case.run(*parts, sinks, cotangent)[1:4]
    mx.eval(apart)
    assert_same_bits(mx.vjp(attend, [joined(parts)], [cotangent])[1], [joined(apart)])


def test_gradients_ignore_the_batch(device, rng):
    if device != mx.cpu:
        pytest.skip("a GPU promises this only for the result")
    case = Case(200, 200, batch=8, heads=4, width=8, value_width=8, mask="causal")
    q, k, v, sinks, cotangent = case.draw(rng)
    alone = case.run(q[3:4], k[3:4], v[3:4], sinks, cotangent[3:4])[:4]
    assert_same_bits([part[3:4] for part in case.run(q, k, v, sinks, cotangent)[:4]], alone)


@pytest.mark.parametrize("lengths", [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty_operands(lengths):
    batch, queries, keys = lengths
    q, k = mx.ones((batch, 2, queries, 8)), mx.ones((batch, 1, keys, 8))
    assert_close(attention(q, k, k, scale=1), np.zeros(q.shape), 0)
    assert_close(mx.grad(lambda q: attention(q, k, k, scale=1).sum())(q), np.zeros(q.shape), 0)


@pytest.mark.parametrize(
    "case",
    [
        Case(49, 49, width=32, value_width=32, dtype="bfloat16", mask="numbers"),
        Case(70, 210, heads=4, dtype="float16", mask="numbers", window=90, sinks=True),
        Case(33, 70, width=256, value_width=132, mask="numbers"),
    ],
    ids=str,
)
def test_gradients_with_a_learned_mask(case, rng):
    *arrays, cotangent = case.draw(rng)
    expected = [*case.reference(*map(wide, [*arrays, cotangent]))[1:], case.of_scores.sum(0)]

    def attend(*arrays):
        case.given = arrays[4]
        return case.attend(*arrays[:4])

    gradients = mx.vjp(attend, [*arrays, case.given], [cotangent])[1]
    for got, want in zip(gradients, expected, strict=True):
        assert_close(got, want, TOLERANCES[case.dtype])


def test_a_learned_masks_gradient_has_derivatives_and_batches(rng):
    q, k, v, _, cotangent = Case(5, 7).draw(rng)
    masks = mx.array(rng.standard_normal((2, 5, 7)), mx.float32)

    def slope(attend):
        return mx.grad(lambda mask: (attend(mask) * cotangent).sum())

    fused = slope(lambda mask: attention(q, k, v, scale=0.1, mask=mask))
    plain = slope(lambda mask: mx.softmax(0.1 * q @ k.swapaxes(2, 3) + mask, -1) @ v)
    for transform in [
        lambda f: mx.vmap(f)(masks),
        lambda f: mx.jvp(f, [masks[0]], [masks[1]])[1][0],
        lambda f: mx.vjp(f, [masks[0]], [masks[1]])[1][0],
    ]:
        assert_close(transform(fused), wide(transform(plain)), 1e-4)


def test_gradient_of_a_mask(rng):
    q, k, v, _, cotangent = Case(5, 7).draw(rng)
    mask, direction = (mx.array(rng.standard_normal((5, 7)), mx.float32) for _ in "md")

    def loss(mask, dtype):
        operands = (array.astype(dtype) for array in (q, k, v))
        return (attention(*operands, scale=0.1, mask=mask) * cotangent).sum()

    steps = [loss(mask.astype(mx.float64) + step * direction, mx.float64) for step in (1e-4, -1e-4)]
    got = (mx.grad(loss)(mask, mx.float32) * direction).sum()
    assert_close(got, (wide(steps[0]) - wide(steps[1])) / 2e-4, 1e-4)


@pytest.mark.parametrize("mask", ["causal", "bools", "numbers"])
def test_forward_and_second_derivatives(mask, rng):
    case = Case(5, 7, heads=4, mask=mask, sinks=True)
    directions, arrays = case.draw(rng), case.draw(rng)
    up, down = (
        case.reference(*(wide(a) + step * wide(d) for a, d in zip(arrays, directions, strict=True)))
        for step in (1e-6, -1e-6)
    )
    expected = [(a - b) / 2e-6 for a, b in zip(up, down, strict=True)]
    for got, slope in zip(mx.jvp(case.run, arrays, directions)[1], expected, strict=True):
        assert_close(got, slope, 1e-4)

    weights = [mx.array(rng.standard_normal(slope.shape), mx.float32) for slope in expected]
    pulled = mx.vjp(case.run, arrays, weights)[1]
    got = sum((p * d).sum() for p, d in zip(pulled, directions, strict=True))
    assert_close(
        got, sum((wide(w) * s).sum() for w, s in zip(weights, expected, strict=True)), 1e-3
    )


@pytest.mark.parametrize("axes", [(0, 0, 0, 0, 0), (0, None, None, None, 0), (None, 0, 0, 0, None)])
@pytest.mark.parametrize("mask", ["causal", "bools"])
def test_vmap_and_compile(axes, mask, rng):
    case = Case(5, 7, heads=4, mask=mask, sinks=True)
    draws = [case.draw(rng) for _ in range(3)]
    stacks = [mx.stack(arrays) for arrays in zip(*draws, strict=True)]
    inputs = [s if axis == 0 else s[0] for s, axis in zip(stacks, axes, strict=True)]
    got = mx.vmap(case.run, axes)(*inputs)
    for index in range(3):
        one = [a[index] if axis == 0 else a for a, axis in zip(inputs, axes, strict=True)]
        for batch, expected in zip(got, case.reference(*map(wide, one)), strict=True):
            assert_close(batch[index], expected, 1e-5)
    assert_same_bits(mx.compile(case.run)(*one), case.run(*one))


@pytest.mark.parametrize(
    "change",
    [
        {"q": (2, 3, 8)},
        {"k": (1, 3, 5, 8), "v": (1, 3, 5, 8)},
        {"k": (1, 2, 5, 7)},
        {"v": (1, 2, 6, 8)},
        {"mask": (4, 5)},
        {"sinks": (2,)},
    ],
    ids=str,
)
def test_bad_shapes_are_refused(change):
    shapes = {"q": (1, 4, 3, 8), "k": (1, 2, 5, 8), "v": (1, 2, 5, 8)} | change
    with pytest.raises(ValueError, match="scaled_dot_product_attention"):
        attention(**{name: mx.ones(shape) for name, shape in shapes.items()}, scale=1)
