"""Layouts and sizes at which an op takes a path of its own."""

import io
import pickle

import numpy as np
import pytest

import weir.core as mx
from cases import assert_close, to_weir
from switches import on_metal, switched

#: The shape in memory, and the axes' order in the view.
PERMUTED = [
    ((300, 1500), (1, 0)),
    ((520, 1101), (1, 0)),
    ((2100, 150), (1, 0)),
    ((9001, 40), (1, 0)),
    ((2048, 70), (1, 0)),
    ((70_001, 3), (1, 0)),
    ((9, 5000), (1, 0)),
    ((3, 1100, 70), (0, 2, 1)),
    ((1030, 5, 50), (2, 1, 0)),
    ((40, 33, 200), (2, 0, 1)),
]


@pytest.mark.parametrize(("shape", "order"), PERMUTED, ids=str)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_a_permuted_input_gives_the_bits_of_its_copy(device, rng, shape, order, dtype):
    host = rng.standard_normal(shape) * 9
    whole = to_weir(host, dtype)
    view, copy = whole.transpose(order), to_weir(host.transpose(order).copy(), dtype)
    line = (0,) * (len(shape) - 1)
    functions = [lambda a: a * 3 + copy, lambda a: a > a[::-1], lambda a: a + a[line], mx.sum]
    for axis in range(len(shape)):
        functions += [lambda a, f=f, axis=axis: f(a, axis) for f in (mx.sum, mx.argmax, mx.softmax)]
    for number, function in enumerate(functions):
        with switched(poison=1, threads=1 + number % 3):
            got, want = (np.array(function(a).astype(mx.float32)) for a in (view, copy))
        np.testing.assert_allclose(got, want, 1e-5 if on_metal() else 0, err_msg=str(number))


@pytest.mark.parametrize("shape", [(300, 1030), (70, 9000), (1500, 200), (3, 100_001)], ids=str)
def test_large_arrays_reduce_alike_alone_and_fused(device, rng, shape):
    host = rng.standard_normal(shape, np.float32)
    a = mx.array(host)
    for axis in (0, 1, None):
        alone = a.sum(axis)
        assert_close(alone, host.sum(axis, np.float64), 1e-4)
        np.testing.assert_allclose(alone, (a * 2 / 2).sum(axis), 0, 1e-3 if on_metal() else 0)
    assert_close(a - a.max(1, keepdims=True), host - host.max(1, keepdims=True), 0)
    host[2, 7] = np.nan
    assert_close(mx.array(host).max(0), host.max(0), 0)


@pytest.mark.parametrize("sizes", [(1, 5, 1), (3, 3, 3), (2100, 5, 1), (4, 2, 7)], ids=str)
def test_batches_of_tiny_products(device, rng, sizes):
    rows, depth, columns = sizes
    a, b = rng.standard_normal((40, rows, depth)), rng.standard_normal((40, columns, depth))
    assert_close(to_weir(a) @ to_weir(b).swapaxes(1, 2), a @ b.mT)
    # A shared right factor may make one tall product of them all, which must change no bits.
    shared, copied = to_weir(b[0].T.copy()), to_weir(np.tile(b[0].T, (40, 1, 1)))
    if device == mx.cpu:
        np.testing.assert_array_equal(to_weir(a) @ shared, to_weir(a) @ copied)


@pytest.mark.parametrize("batches", [((700,), (700,)), ((9, 1), (1, 70)), ((70, 3), (70, 1))])
def test_tiny_products_in_batches_that_broadcast(device, rng, batches):
    for rows, depth, columns in [(2, 2, 2), (3, 3, 1), (4, 1, 3), (1, 4, 2), (2, 9, 2)]:
        a = rng.integers(-9, 10, (*batches[0], depth, rows))
        b = rng.integers(-9, 10, (*batches[1], depth, columns))
        got = mx.array(a, mx.float32).swapaxes(-1, -2)[::-1] @ mx.array(b, mx.float32)
        np.testing.assert_array_equal(got, a.mT[::-1] @ b)


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "int64"])
@pytest.mark.parametrize("seed", range(6))
def test_short_last_axes(device, dtype, seed):
    """Such as points, colours and pooling windows. Whole numbers make every sum exact."""
    rng = np.random.default_rng(seed)
    shape = (rng.choice([5, 300, 1100]), *rng.choice([2, 3, 4, 7, 13], 2 + seed % 2))
    host = rng.integers(-4, 5, shape).astype(dtype)
    order, rows = (0, *rng.permutation(range(1, host.ndim))), rng.integers(0, 5, 20)
    functions = [
        lambda m, a: a.transpose(*map(int, order)) + 1,
        lambda m, a: a[:, :1] * a + a[0, ..., :1],
        lambda m, a: m.concatenate([a[..., 1:], a[:, ::-1]], -1),
        lambda m, a: m.repeat(a, 3, -2),
        lambda m, a: a - a.max(-2, keepdims=True),
        lambda m, a: a.sum(1),
        lambda m, a: a.min((1, -1)),
        lambda m, a: m.cumsum(a, -1),
        lambda m, a: m.cumsum(a, -2),
    ]
    for number, function in enumerate(functions):
        with switched(poison=1, threads=1 + number % 3):
            got = function(mx, mx.array(host))
            np.testing.assert_array_equal(got, function(np, host), err_msg=str(number))
    target, updates = host[:5, 0].reshape(5, -1).copy(), host[rows, 1].reshape(20, -1)
    got = np.array(mx.array(target).at[mx.array(rows)].add(mx.array(updates)))
    np.add.at(target, rows, updates)
    np.testing.assert_array_equal(got, target)


@pytest.mark.parametrize("name", ["add", "multiply", "maximum"])
def test_updates_of_every_float16(device, rng, name):
    a = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(256, 256)
    for b in (rng.permutation(a.ravel()).reshape(a.shape), np.roll(a, 1), np.ones_like(a) / 2):
        got = getattr(mx.array(a).at[mx.arange(256)], name)(mx.array(b))
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(got, getattr(np, name)(a, b))


@pytest.mark.parametrize("offset", [0, 7, -290, 400])
def test_diagonals_of_large_matrices(device, rng, offset):
    host = rng.standard_normal((250, 2, 300), np.float32)
    want = host.diagonal(offset, 2, 0)
    (got,), (slope,) = mx.vjp(
        lambda a: a.diagonal(offset, 2, 0), [mx.array(host)], [mx.array(want)]
    )
    assert_close(got, want, 0)
    assert_close(slope, host * np.eye(300, 250, offset).T[:, None], 0)


@pytest.mark.parametrize(("shape", "axis"), [((5, 1003), 1), ((1003, 5), 0), ((2, 2048, 3), 1)])
@pytest.mark.parametrize("k", [1, 7, 31])
def test_topk_of_a_long_axis(device, rng, shape, axis, k):
    """With many ties and some NaNs. Of equal elements, the last are chosen."""
    host = rng.integers(-200, 200, shape).astype(np.float32)
    host[rng.random(shape) < 0.001] = np.nan
    np.moveaxis(host, axis, 0)[-1, 0] = 300
    places = np.argsort(host, axis, kind="stable").take(range(-k, 0), axis)
    a, weights = mx.array(host), rng.random(places.shape, np.float32)
    (got,), (slope,) = mx.vjp(lambda a: mx.topk(a, k, axis), [a], [mx.array(weights)])
    np.testing.assert_array_equal(got, np.take_along_axis(host, places, axis))
    want = np.zeros_like(host)
    np.put_along_axis(want, places, weights, axis)
    np.testing.assert_array_equal(slope, want)
    for dtype in ("int16", "bfloat16", "bool_"):
        other = to_weir(np.nan_to_num(host) // 2, dtype)
        want = np.sort(np.array(other.astype(mx.float32)), axis).take(range(-k, 0), axis)
        assert_close(mx.topk(other, k, axis).astype(mx.float32), want, 0)


@pytest.mark.parametrize("shape", [(1100, 1001), (3, 70_000), (70_000, 3), (2, 50, 33)], ids=str)
def test_columns_that_are_contiguous_reduce_as_those_of_a_copy(device, rng, shape):
    host = rng.integers(-3, 4, shape).astype(np.float32) * (rng.random(shape) < 0.01)
    host[..., 1, 2] = np.nan
    view, copy = mx.array(host).swapaxes(-1, -2), mx.array(host.swapaxes(-1, -2).copy())
    for name in ["argmax", "argmin", "max", "min", "any", "var", "sum"]:
        got, again = (np.array(getattr(mx, name)(a, -2)) for a in (view, copy))
        assert_close(mx.array(got), getattr(np, name)(host.astype(float), -1), note=name)
        assert np.nan_to_num(got).tobytes() == np.nan_to_num(again).tobytes(), name


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32"])
@pytest.mark.parametrize("length", [1025, 4096, 9001])
def test_a_column_meets_long_rows(device, rng, length, dtype):
    shapes = [(3, 11, length), (3, 11, 1), (11, 1), (length,)]
    hosts = [rng.integers(-6, 7, shape).astype(dtype) for shape in shapes]
    for function in (
        lambda m, a, column, other, row: column * row,
        lambda m, a, column, other, row: (column + other) * a - other,
        lambda m, a, column, other, row: m.where(column > 0, other, a),
        lambda m, a, column, other, row: m.arange(length) < column + other,
        lambda m, a, column, other, row: m.broadcast_to(column * other + 1, a.shape) * 2,
    ):
        np.testing.assert_array_equal(function(mx, *map(mx.array, hosts)), function(np, *hosts))


def memory_order(a):
    """The axes that are longer than 1, the widest stride first."""
    strides = np.asarray(a).strides
    return sorted((axis for axis, n in enumerate(a.shape) if n > 1), key=lambda i: -strides[i])


@pytest.mark.parametrize("order", [(1, 0, 2), (2, 1, 0), (0, 2, 1), (1, 2, 0)], ids=str)
@pytest.mark.parametrize("cut", [False, True])
def test_elementwise_results_keep_their_layout(rng, order, cut):
    host = rng.standard_normal((40, 30, 50), np.float32).transpose(order)
    kept = list(np.argsort(order))
    for function, expected in [
        (lambda m, a: m.exp(a).astype(m.float16), kept),
        (lambda m, a: m.where(a > 0, a, a[:, :1, :1] * a[0, 0]), kept),
        (lambda m, a: a[::7, ::-3] + 1, kept),
        (lambda m, a: a - a.max(-1, keepdims=True), kept),
        (lambda m, a: a + m.arange(a.size).reshape(a.shape), [0, 1, 2]),
    ]:
        with mx.stream(mx.cpu), switched(WEIR_PENDING_NODES=1 if cut else 4096):
            result = function(mx, mx.array(host.transpose(kept).copy()).transpose(order))
            assert_close(result, function(np, host), 1e-3)
            assert memory_order(result) == expected
            assert memory_order(mx.contiguous(result)) == [0, 1, 2]


@pytest.mark.parametrize("shape", [(5, 7), (300, 200)], ids=str)
@pytest.mark.parametrize("evaluated", [False, True])
def test_a_column_major_result_is_read_in_logical_order(device, rng, tmp_path, shape, evaluated):
    host = rng.integers(-9, 9, shape).astype(np.float32)

    def saved(a):
        mx.save_safetensors(str(tmp_path / "a.safetensors"), {"a": a})
        mx.save(str(tmp_path / "a.npy"), a)
        return mx.load(str(tmp_path / "a.safetensors"))["a"] + mx.load(str(tmp_path / "a.npy"))

    def assigned(a):
        a[1] = 7
        return a

    for function, reference in [
        (lambda a: a.reshape(shape), None),
        (lambda a: a.flatten() * a.T.flatten(), None),
        (lambda a: a.cumsum(1) + a.sum(0) + a.sum(1, keepdims=True), None),
        (lambda a: a @ a.T, None),
        (assigned, None),
        (lambda a: a.view(mx.uint8), lambda a: a.view(np.uint8)),
        (lambda a: mx.as_strided(a, (6,), (2,), 1), lambda a: a.ravel()[1:13:2]),
        (lambda a: mx.array(a.tolist()), lambda a: a),
        (lambda a: pickle.loads(pickle.dumps(a)), lambda a: a),
        (saved, lambda a: 2 * a),
    ]:
        a = mx.array(host).T * 2
        if evaluated:
            mx.eval(a)
        assert_close(function(a), (reference or function)(host.T.copy() * 2), 0)


def test_an_export_keeps_the_layout_of_an_array_with_an_axis_of_length_one():
    with mx.stream(mx.cpu):
        shared = mx.arange(6.0).reshape(2, 3).T * 2
        assert memory_order(shared[None]) == [2, 1]


def test_a_column_major_result_can_be_written_as_bytes():
    with mx.stream(mx.cpu):
        file = io.BytesIO()
        file.write(mx.arange(6, dtype=mx.uint8).reshape(2, 3).T + 1)
    assert list(file.getvalue()) == [1, 4, 2, 5, 3, 6]


def test_results_of_several_layouts_come_from_one_pass(device, rng):
    host = rng.integers(-9, 9, (40, 50, 30)).astype(np.float32)

    def results(m, a):
        first, second = a.transpose(2, 0, 1) * 2, a.transpose(1, 0, 2).reshape(50, 40, 30)
        plain = first + m.arange(a.size).reshape(first.shape)
        centred = first - first.sum(-1, keepdims=True) * 2
        return [first, plain, centred, centred.max(-1), second - second.sum(-1, keepdims=True)]

    got = results(mx, mx.array(host))
    mx.eval(got)
    for result, want in zip(got, results(np, host), strict=True):
        assert_close(result, want, 0)


def test_a_transposed_array_is_updated_in_place(device):
    a = mx.arange(float(1 << 20)).reshape(512, -1).T * 2
    mx.eval(a)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    a = mx.tanh(a) + 1
    mx.eval(a)
    assert mx.get_peak_memory() - before < a.nbytes // 2


@pytest.mark.parametrize("shape", [(32, 64), (96, 101), (160, 1100), (1056, 70), (33, 200)])
def test_the_whole_sum_of_a_transposed_matrix_has_the_bits_of_its_copy(device, rng, shape):
    host = (rng.standard_normal(shape) * 10.0 ** rng.integers(-3, 4, shape)).astype(np.float32)
    for view in (lambda a: a.T, lambda a: a[::-1, 1:].T):
        copy = mx.array(np.ascontiguousarray(view(host)))
        assert view(mx.array(host)).sum().item() == copy.sum().item()


@pytest.mark.parametrize("name", ["prod", "max", "min", "mean", "var"])
@pytest.mark.parametrize("shape", [(96, 101), (1056, 70), (530, 1100)])
def test_other_reductions_of_a_transposed_matrix_have_them_too(device, rng, shape, name):
    host = np.exp(rng.standard_normal(shape) / 256).astype(np.float32)
    turned, copy = mx.array(host).T, mx.array(np.ascontiguousarray(host.T))
    for axis in (None, 0):
        got = getattr(mx, name)(turned, axis)
        assert mx.array_equal(got, getattr(mx, name)(copy, axis)).item()
        want = getattr(np, name)(host.T.astype(np.float64), axis)
        np.testing.assert_allclose(got, want, rtol=1e-3 if name == "prod" else 1e-6)


@pytest.mark.parametrize("seed", range(12))
def test_parts_that_are_computed_in_place_keep_their_values(device, seed):
    """Parts are stacked twice, read and updated afterwards, and kept or dropped."""

    def program(settle):
        rng = np.random.default_rng(seed)
        w, *parts = mx.array(rng.integers(-2, 3, (3, 8, 8)).astype(np.float32))
        wholes = [mx.array(np.ones((6, 8, 8), np.float32)), mx.ones((6, 8, 8))]
        for _ in range(24):
            a, b, *others = (parts[at] for at in rng.integers(len(parts), size=4))
            at = int(rng.integers(len(wholes)))
            match rng.integers(7):
                case 0 | 1:
                    parts.append(settle(a @ w))
                case 2:
                    parts.append(settle((a + b) % 3))
                case 3:
                    wholes.append(settle(mx.stack([a, b, *others, *parts[-2:]])))
                case 4:
                    wholes[at][1:5] = settle(mx.stack([a, b, *others]))
                    settle(wholes[at])
                case 5:
                    wholes[at] = settle(wholes[at].at[2].add(a) * 2)
                case _:
                    parts.append(settle(wholes[at][3] - a.T.T))
        return [x.T for x in parts + wholes if rng.random() < 0.4]

    def stored(x):
        mx.eval(x)
        return x

    together = program(lambda x: x)
    mx.eval(together)
    for actual, expected in zip(together, program(stored), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("shape", [(3, 101, 96), (5, 2, 1003, 9), (4, 17, 700), (6, 257, 5, 7)])
def test_values_for_each_image_and_channel_change_inside_a_tile(device, rng, shape):
    x = rng.integers(-9, 9, shape).astype("f")
    scale, shift = rng.integers(-9, 9, (2, shape[0], *[1] * (len(shape) - 2), shape[-1])).astype(
        "f"
    )

    def results(m, x, scale, shift):
        image = m.arange(shape[0]).reshape(-1, *[1] * (len(shape) - 1))
        spread = m.broadcast_to(scale * shift, shape) + 1
        return x * (scale + 1) + shift[0] + image, spread, x - spread

    for threads in (1, 3):
        with switched(threads=threads, poison=1):
            actual = results(mx, *map(mx.array, (x, scale, shift)))
            mx.eval(actual)
        for ours, expected in zip(actual, results(np, x, scale, shift), strict=True):
            np.testing.assert_array_equal(ours, expected)


def test_large_columns_of_16_bit_floats_sum_as_their_float32_copy_does(device, rng):
    x = mx.array(rng.standard_normal((33_001, 72)), mx.bfloat16)
    copy = x.astype(mx.float32)
    mx.eval(copy)

    def statistics(a):
        centered = a - a.sum(0) / len(a)
        return centered, mx.square(centered).sum(0)

    got, expected = statistics(x.astype(mx.float32)), statistics(copy)
    assert all(map(mx.array_equal, got, expected))
    np.testing.assert_allclose(got[1], len(x) * np.array(copy, np.float64).var(0), rtol=1e-5)


def test_a_long_row_of_short_keys_is_sorted_stably(device, rng):
    keys = rng.integers(-3000, 3000, 40_001, dtype=np.int16)
    np.testing.assert_array_equal(mx.argsort(mx.array(keys)), np.argsort(keys, kind="stable"))
    counts = mx.zeros((6000, 4)).at[mx.array(keys + 3000)].add(1)
    np.testing.assert_array_equal(counts[:, 3], np.bincount(keys + 3000, minlength=6000))


def test_many_long_rows_give_one_softmax_at_any_alignment(device, rng):
    host = rng.standard_normal((128, 16_400), np.float32)
    shifted = mx.array(np.append(np.float32(0), host))
    mx.eval(shifted)
    got = mx.softmax(mx.array(host), -1)
    assert mx.array_equal(mx.softmax(shifted[1:].reshape(host.shape), -1), got)
    powers = np.exp(host.astype(np.float64))
    np.testing.assert_allclose(got, powers / powers.sum(-1, keepdims=True), rtol=1e-5)
