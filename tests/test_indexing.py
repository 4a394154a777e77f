"""Reading, assigning and updating through random indices, against NumPy."""

import operator

import numpy as np
import pytest

import weir.core as mx

SEEDS = range(12)
UPDATES = ["add", "subtract", "multiply", "maximum", "minimum"]


def random_slice(rng, length):
    start, stop = (rng.choice([None, int(rng.integers(-length - 2, length + 3))]) for _ in "ab")
    return slice(start, stop, rng.choice([None, 1, 2, 3, -1, -2]))


def random_problem(rng):
    """An array, and an index of it that mixes every kind of entry."""
    shape = rng.integers(1, 6, rng.integers(1, 5))
    common, index = rng.integers(1, 4, rng.integers(1, 3)), []
    for length in shape:
        kind = rng.choice(["integer", "slice", "slice", "array"])
        if kind == "integer":
            index.append(int(rng.integers(-length, length)))
        elif kind == "slice":
            index.append(random_slice(rng, length))
        else:
            size = [rng.choice([1, each]) for each in common[rng.integers(len(common)) :]]
            index.append(rng.integers(-length, length, size, rng.choice(["int32", "int64"])))
    start, stop = sorted(rng.integers(0, len(index) + 1, 2))
    if start < stop:
        index[start:stop] = [...]
    elif rng.random() < 0.3:
        del index[stop:]
    if rng.random() < 0.3:
        index.insert(rng.integers(len(index) + 1), None)
    return rng.integers(-9, 9, shape).astype(np.float32), tuple(index)


def for_writing(host, index):
    """A view, and what is left of the index. As in MLX, a write applies integers before arrays."""
    entries = [i for i in index if i is not None]
    first = [i if isinstance(i, int) or i is ... else slice(None) for i in entries]
    view = host[tuple(first) if any(i is ... for i in first) else (*first, ...)]
    return view, tuple(i for i in index if not isinstance(i, int))


def problems(seed, count=25):
    """Yield an array and an index in NumPy, the same in weir, and values that fit the index."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        host, index = random_problem(rng)
        converted = tuple(mx.array(i) if isinstance(i, np.ndarray) else i for i in index)
        shape = operator.getitem(*for_writing(host, index)).shape
        values = rng.integers(1, 3, shape[rng.integers(len(shape) + 1) :]).astype(np.float32)
        yield host, index, mx.array(host), converted, values


def check(got, want, index):
    np.testing.assert_array_equal(np.array(got), want, strict=True, err_msg=f"{index=}")


@pytest.mark.parametrize("seed", SEEDS)
def test_reading_and_its_gradient(device, seed):
    for host, index, array, converted, _ in problems(seed):
        (got,), (gradient,) = mx.vjp(lambda a, i=converted: a[i], [array], [array[converted]])
        want = np.zeros_like(host)
        np.add.at(want, index, host[index])
        check(got, host[index], index)
        check(gradient, want, index)


@pytest.mark.parametrize("seed", SEEDS)
def test_assignment_keeps_the_last_and_spares_earlier_views(device, seed):
    for host, index, array, converted, values in problems(seed):
        alias, view, before = array, array[...], host.copy()
        part, rest = for_writing(host, index)
        array[converted], part[rest] = mx.array(values), values
        check(alias, host, index)
        if np.array_equal(part[rest], host[index]):
            array[converted] += 2
            host[index] += 2
            check(alias, host, index)
        check(view, before, index)


@pytest.mark.parametrize("seed", SEEDS)
def test_at_accumulates(device, seed):
    for count, (host, index, array, converted, values) in enumerate(problems(seed)):
        name = UPDATES[count % len(UPDATES)]
        got = getattr(array.at[converted], name)(mx.array(values))
        check(array, host, index)
        part, rest = for_writing(host, index)
        getattr(np, name).at(part, rest, np.broadcast_to(values, part[rest].shape).copy())
        check(got, host, (name, index))


def test_gradient_of_assignment(device):
    def loss(a, v):
        a[1:3], a[mx.array([4])] = v, v[:1]
        return (a * mx.arange(1, 6)).sum()

    by_array, by_values = mx.grad(loss, (0, 1))(mx.ones(5), mx.ones(2))
    assert (by_array.tolist(), by_values.tolist()) == ([1, 0, 0, 4, 0], [7, 3])


@pytest.mark.parametrize("mask_shape", [(4,), (4, 3), (4, 3, 2)])
def test_masks(device, rng, mask_shape):
    host, mask = rng.standard_normal((4, 3, 2), np.float32), rng.random(mask_shape) < 0.5
    array = mx.array(host)
    check(array[mx.array(mask)], host[mask], mask)
    array[mx.array(mask)], host[mask] = 7, 7
    check(array, host, mask)


@pytest.mark.parametrize("index", [3, -4, (0, 2), [0, 3], ([0], [-3])], ids=str)
def test_an_index_out_of_range_raises(device, index):
    with pytest.raises(IndexError):
        mx.zeros((3, 2))[index].tolist()
    array = mx.zeros((3, 2))
    with pytest.raises(IndexError):
        array[index] = 1
        array.tolist()


@pytest.mark.parametrize("write", ["assign", "scatter"])
def test_a_slice_keeps_its_values_when_it_is_used_after_a_write(device, rng, write):
    data = rng.standard_normal((8, 40, 16)).astype(np.float32)
    a, running, totals = mx.array(data) + 0, 0, []
    for t in range(40):
        part, begun = a[:, t].T, a[:, t].T * 2
        a[:, t if write == "assign" else mx.array([t])] = -1
        running = running + (begun - part)
        totals.append(running)
    del part, begun, running
    totals = mx.stack(totals)
    mx.eval(totals, a)
    np.testing.assert_allclose(totals, np.cumsum(data.transpose(1, 2, 0), 0), atol=1e-5)
    assert (a == -1).all()


@pytest.mark.parametrize("share", [0, 0.005, 0.3, 1])
def test_a_large_mask_reads_in_order(device, rng, share):
    data = rng.uniform(size=(150, 131)).astype(np.float32)
    a = mx.array(data)
    np.testing.assert_array_equal(a[a < share], data[data < share])
    np.testing.assert_array_equal(mx.stack(mx.nonzero(a.T < share)), np.nonzero(data.T < share))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("spread", [1, 40, 300])
def test_the_last_of_many_assignments_stays(device, rng, axis, spread):
    host, updates = rng.standard_normal((2, 300, 410)).astype(np.float32)
    places = rng.integers(-spread, spread, host.shape)
    got = mx.put_along_axis(mx.array(host), mx.array(places), mx.array(updates), axis)
    rows = mx.array(host)
    rows[mx.array(places[:, axis])] = mx.array(updates)
    want, want_rows = host.copy(), host.copy()
    np.put_along_axis(want, places, updates, axis)
    want_rows[places[:, axis]] = updates
    np.testing.assert_array_equal(np.array(got), want)
    np.testing.assert_array_equal(np.array(rows), want_rows)
    places[123, 45] = 410
    with pytest.raises(IndexError, match="410"):
        mx.put_along_axis(mx.array(host), mx.array(places), mx.array(updates), axis).tolist()


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("count", "places", "width"),
    [(7, 3, 5), (40, 3, 1 << 16), (900, 4, 1), (900, 9000, 1), (5000, 6, 300), (3000, 700, 33)],
)
def test_half_precision_updates_are_rounded_once(dtype, count, places, width, rng):
    """Each update is too small to move its place, and all sums are exact in float32."""
    dtype = getattr(mx, dtype)
    indices = rng.integers(0, 3, count) * (places // 3)
    updates = rng.integers(0, 2, (count, width)).astype("f")
    expected = np.full((places, width), 4096, "f")
    np.add.at(expected, indices, updates * 1.5)
    target = mx.full((places, width), 4096, dtype)
    got = target.at[mx.array(indices)].add(mx.array(updates * 1.5, dtype))
    assert mx.array_equal(got, mx.array(expected).astype(dtype))


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("pairs", [2, 6])
def test_a_float16_product_may_pass_through_numbers_that_do_not_fit(pairs):
    factors = mx.array([1024.0] * pairs + [1 / 1024] * pairs, mx.float16)
    got = mx.full((2,), 3, mx.float16).at[mx.ones(2 * pairs, mx.int32)].multiply(factors)
    assert got.tolist() == [3, 3]


@pytest.mark.usefixtures("device")
def test_half_precision_gradients_along_an_axis_count_every_use():
    indices = mx.broadcast_to(mx.arange(40)[:, None] % 3, (40, 512))
    gradient = mx.grad(lambda x: mx.take_along_axis(x, indices, 1).sum())
    for length in (3, 3000):
        got = gradient(mx.zeros((40, length), mx.bfloat16))
        assert mx.array_equal(got, 512 * (mx.arange(length) == indices[:, :1]))


@pytest.mark.parametrize(
    ("edges", "width", "dtype", "op"),
    [
        (7, 4, mx.bfloat16, "add"),
        (7, 9, mx.float32, "multiply"),
        (300, 8, mx.int32, "maximum"),
        (3000, 700, mx.float32, "add"),
        (3000, 1024, mx.float16, "add"),
        (70_000, 4, mx.float32, "add"),
        (70_001, 128, mx.float32, "add"),
        (20_003, 36, mx.float32, "add"),
        (20_003, 13, mx.int32, "minimum"),
    ],
)
def test_a_scatter_of_gathered_rows_has_the_bits_of_the_two_ops(
    device, rng, edges, width, dtype, op
):
    """Most edges lead to a few nodes, and the indices are used twice."""
    nodes = min(edges // 2, 40)
    rows = rng.integers(-1, 2, (nodes, width))
    sources = rng.integers(-nodes, nodes, edges)
    targets = (nodes * rng.random(edges) ** 4).astype(np.int32)
    indices = mx.array(sources), mx.array(targets)

    def passed(x, pause):
        return getattr(x.at[indices[1]], op)(pause(x[indices[0]]))

    def stored(messages):
        mx.eval(messages)
        return messages

    expected = rows.astype(np.float64)
    getattr(np, op).at(expected, targets, rows[sources])
    np.testing.assert_array_equal(
        passed(mx.array(rows).astype(dtype), lambda x: x).astype(mx.float32), expected
    )
    x = mx.array(rng.normal(size=rows.shape) / edges).astype(dtype)
    fused, apart = (passed(passed(x, pause), pause) for pause in [lambda x: x, stored])
    np.testing.assert_array_equal(fused.astype(mx.float32), apart.astype(mx.float32))


def test_a_gather_inside_a_scatter_reports_its_bad_index_or_reads_zeros(device):
    x, sources, targets = mx.ones((2, 4)), mx.array([0, 5, 1]), mx.array([0, 1, 0])
    with pytest.raises(IndexError, match="5"):
        mx.eval(x.at[targets].multiply(x[sources]))
    before = mx.set_index_errors(False)
    try:
        assert x.at[targets].multiply(x[sources]).tolist() == [[1] * 4, [0] * 4]
    finally:
        mx.set_index_errors(before)
