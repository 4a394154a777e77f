"""A derivative follows its array everywhere: through NumPy, closures, rules and threads."""

import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse

import weir.core as mx
from switches import on_wgpu

X = np.array([[1.0, 2.0], [3.0, 5.0]], np.float32)


@pytest.mark.parametrize(
    "function",
    [
        lambda w: np.sqrt(4.0) * w,
        lambda w: np.float32(3) / w + np.int64(2) ** w,
        lambda w: X @ w,
        lambda w: (X[0] - w) * (X[0] < w),
        lambda w: np.exp(w) + np.abs(w) + np.maximum(X[0], w),
        lambda w: np.dot(X, w) + np.sum(w * w) + np.add.reduce(w),
        lambda w: np.concatenate([X[0], w]) * np.linalg.norm(w),
        lambda w: np.where(np.isfinite(w), w, 0) * np.argmax(w) * np.shape(w)[0],
    ],
)
def test_numpy_keeps_the_derivative(device, function):
    w = np.array([0.5, 2.5])
    steps = 1e-6 * np.eye(2)
    want = [(function(w + step) - function(w - step)).sum() / 2e-6 for step in steps]
    for wrap in (lambda f: f, mx.compile):
        got = mx.grad(wrap(lambda w: function(w).sum()))(mx.array(w))
        np.testing.assert_allclose(got, want, rtol=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        np.cbrt,
        np.sinc,
        lambda w: np.add(w, 1, out=X[0].copy()),
        lambda w: X.T.dot(w.reshape(2, 1)),
        lambda w: np.mean([w[0], w[1]]),
        lambda w: np.exp([w[0], w[1]]),
        lambda w: X @ [w[0], w[1]],
        lambda w: np.where(X > 2, [w[0], w[1]], 0),
        lambda w: np.ma.masked_less(X, 2) * w,
        lambda w: scipy.sparse.csr_array(X) @ w,
    ],
)
def test_numpy_raises_where_it_would_cut_the_derivative(function):
    with pytest.raises(TypeError, match="transform"):
        mx.grad(lambda w: w.sum() + function(w).sum())(mx.ones(2))


@pytest.mark.parametrize("equal", [np.array_equal, np.array_equiv])
def test_numpy_takes_no_error_for_a_difference(equal):
    def twice_if_equal(w):
        return w.sum() * (1 + equal([w], [w]))

    assert mx.grad(twice_if_equal)(mx.array(3.0)).item() == 2
    with pytest.raises(BaseException, match="compile"):
        mx.compile(twice_if_equal)(mx.array(3.0))
    with pytest.raises(BaseException, match="Index 7"):
        twice_if_equal(mx.arange(3)[mx.array(7)])


def test_numpy_gives_its_own_arrays_for_what_is_not_tracked():
    a = mx.array([1.0, 4.0])

    def check(w):
        for result in (X @ a, np.float32(2) * a, np.sqrt(a), np.concatenate([a, a]), np.array(w)):
            assert type(result) is np.ndarray
        assert X.dot(np.array(w)).tolist() == X.dot(a).tolist() == [9, 23]
        assert np.allclose(w, a) and X.dot(X[np.argsort(w)]).shape == (2, 2)
        np.testing.assert_array_equal(w, a)
        assert np.exp(np.array([w[0], w[1]])).shape == (X @ np.asarray(w)).shape
        total = np.ones(2)
        total += a
        assert total.tolist() == [2, 5]
        return w.sum()

    check(a)
    mx.grad(check)(a)


def straight_through(rule):
    rounded = mx.custom_function(lambda x, y: mx.round(x) * y)
    if rule == "vjp":
        rounded.vjp(lambda primals, cotangent, _: (cotangent * primals[1], cotangent * primals[0]))
    else:
        rounded.jvp(lambda primals, tangents: tangents[0] * primals[1] + tangents[1] * primals[0])
    return rounded


@pytest.mark.parametrize("rule", ["vjp", "jvp"])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        mx.compile,
        mx.checkpoint,
        lambda f: mx.vmap(f, (0, None)),
        lambda f: mx.vmap(mx.compile(mx.vmap(f, (0, None))), (0, None)),
    ],
)
def test_one_rule_serves_both_modes_under_every_transform(device, rule, wrap):
    function, x, y = wrap(straight_through(rule)), mx.array([[1.25, 2.5, 4.0]]), mx.array(3.0)
    by_x, by_y = mx.grad(lambda x, y: function(x, y).sum(), (0, 1))(x, y)
    assert (by_x.tolist(), by_y.item()) == ([[3, 3, 3]], 7.75)
    _, (tangent,) = mx.jvp(function, [x, y], [mx.ones_like(x), mx.array(2.0)])
    assert tangent.tolist() == [[5.5, 8, 11]]


def test_a_vmap_rule_keeps_the_derivative_rule(device):
    rounded = mx.custom_function(mx.round)
    rounded.vjp(lambda x, cotangent, _: 2 * cotangent)
    rounded.vmap(lambda x, axis: (rounded(x) + 0 * x, axis))
    assert mx.grad(lambda x: mx.vmap(rounded)(x).sum())(mx.array([1.3, 2.2])).tolist() == [2, 2]


def test_a_rule_that_reads_values_is_not_transposed():
    function = mx.custom_function(mx.round)
    function.vjp(lambda x, cotangent, _: mx.array(np.array(cotangent)))
    with pytest.raises(ValueError, match="jvp rule"):
        mx.jvp(function, [mx.ones(2)], [mx.ones(2)])


@pytest.mark.parametrize("wrap", [lambda f: f, mx.compile, mx.checkpoint, mx.vmap])
def test_what_a_custom_function_captures_has_derivatives(device, wrap):
    def loss(w):
        stored = []
        function = mx.custom_function(lambda x: stored.append(2 * x) or mx.square(x) * w.sum())
        function.vjp(lambda x, cotangent, _: 100 * cotangent)
        extra = lambda x: function(x) + stored.pop()  # noqa: E731
        return wrap(extra)(w).sum()

    w = mx.array([3.0])
    assert mx.grad(loss)(w).item() == mx.jvp(loss, [w], [mx.ones(1)])[1][0].item() == 100 + 9 + 2


def test_second_derivatives_by_an_argument_and_a_capture(device):
    def loss(x, w):
        function = mx.custom_function(lambda x: mx.sin(x * w))
        function.vjp(lambda x, cotangent, _: cotangent * w * mx.cos(x * w))
        return function(x)

    x, w = mx.array(0.5), mx.array(3.0)
    for first in (0, 1):
        mixed = mx.grad(mx.grad(loss, first), 1 - first)(x, w)
        assert mixed.item() == pytest.approx(np.cos(1.5) - 1.5 * np.sin(1.5))
    with pytest.raises(ValueError, match="as an argument"):
        mx.grad(mx.compile(loss))(x, w)


def test_vmap_over_a_custom_function_and_a_checkpoint(device):
    both = mx.custom_function(lambda x, w: (x * 2, w * 2))

    def function(x):
        a, b = both(x, mx.ones(2))
        return a + mx.checkpoint(mx.sin)(b)

    want = np.full((3, 2), 2 + np.sin(2))
    np.testing.assert_allclose(mx.vmap(function)(mx.ones((3, 2))), want, rtol=1e-6)


def test_racing_workers_give_the_plain_programs_gradient(device):
    w, delays = mx.random.normal((1000,), key=mx.random.key(0)), random.Random(0)

    def gradient(mapper, pause):
        def loss(w):
            def term(index):
                pause()
                part = mx.sin(w * index)
                pause()
                return (part * w).sum()

            return sum(mapper(term, range(1, 7)))

        return mx.grad(loss)(w)

    want = gradient(map, lambda: None)
    for _ in range(5):
        with ThreadPoolExecutor(4) as pool:
            got = gradient(pool.map, lambda: time.sleep(delays.random() / 500))
        assert mx.array_equal(got, want)


def test_threads_take_gradients_side_by_side():
    shared, barrier = mx.array(2.0), threading.Barrier(4)

    def loss(w, scale):
        barrier.wait()
        value = w * shared * scale
        barrier.wait()
        return value

    with ThreadPoolExecutor(4) as pool:
        slopes = pool.map(lambda scale: mx.grad(loss)(shared, scale).item(), range(4))
        assert list(slopes) == [0, 2, 4, 6]


@pytest.mark.parametrize("transform", ["grad", "vmap", "compile", "checkpoint", "custom_function"])
def test_exit_with_a_daemon_thread_inside_a_transform(transform):
    program = f"""
import threading, time, weir.core as mx
def loss(w):
    started.set()
    while True:
        time.sleep(1e-4)
started = threading.Event()
threading.Thread(target=mx.{transform}(loss), args=[mx.ones(1)], daemon=True).start()
started.wait()
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 0


# Random programs. Each part is a function of `x` and `w`, and hands `w` on by argument or closure.


def on_a_thread(function):
    def call(*args):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function, *args).result()

    return call


def warmed(function):
    """Compiled, and traced on other values before its real call."""
    compiled = mx.compile(function)
    return lambda *args: (compiled(*map(mx.zeros_like, args)), compiled(*args))[1]


def mapped(function):
    return lambda *args: mx.vmap(function)(*(each[None] for each in args))[0]


def with_a_rule(function):
    custom = mx.custom_function(function)

    @custom.vjp
    def custom(primals, cotangent, _):
        primals = list(primals) if isinstance(primals, tuple) else [primals]
        return mx.vjp(function, primals, [cotangent])[1]

    return custom


# These record the plain program's ops. The others change a shape or the grouping of a sum.
EXACT = [mx.compile, mx.checkpoint, on_a_thread, warmed]
INEXACT = [mapped, with_a_rule, mx.custom_function]
LEAVES = [
    lambda m, x, w: m.sin(x) * w + m.tanh(w),
    lambda m, x, w: m.tanh(x + w * x.sum()),
    lambda m, x, w: np.float32(0.5) * x + m.cos(w[::-1] * w),
]


def random_program(rng, wrappers, depth):
    """A function of an array library, whether to use the wrappers, `x` and `w`."""
    if depth == 0:
        leaf = rng.choice(LEAVES)
        return lambda m, wraps, x, w: leaf(m, x, w)
    first, second = (random_program(rng, wrappers, rng.randrange(depth)) for _ in range(2))
    wrapper, is_captured, is_chain = rng.choice(wrappers), rng.random() < 0.5, rng.random() < 0.5
    # A rule cannot capture the placeholders of an enclosing trace.
    is_captured &= wrapper is not with_a_rule

    def program(m, wraps, x, w):
        def body(x, w):
            y = first(m, wraps, x, w)
            return second(m, wraps, y, w) if is_chain else y * second(m, wraps, w, x)

        wrap = wrapper if wraps else lambda function: function
        return wrap(lambda x: body(x, w))(x) if is_captured else wrap(body)(x, w)

    return program


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_have_the_plain_programs_derivatives(device, seed):
    rng, is_exact = random.Random(seed), seed % 2 == 0
    program = random_program(rng, EXACT if is_exact else EXACT + INEXACT, 5)
    x, w, dx, dw = np.random.default_rng(seed).uniform(-1, 1, (4, 3)).astype(np.float32)

    def derivatives(wraps):
        def loss(x, w):
            return program(mx, wraps, x, w).sum()

        def slope(x, w):
            by_x, by_w = mx.grad(loss, (0, 1))(x, w)
            return (by_x * dx + by_w * dw).sum()

        at, along = [mx.array(x), mx.array(w)], [mx.array(dx), mx.array(dw)]
        outer = mx.compile if wraps and seed % 4 < 2 else lambda function: function
        found = outer(slope)(*at), mx.jvp(loss, at, along)[1][0], mx.jvp(slope, at, along)[1][0]
        return [each.item() for each in found]

    def along(step):
        return program(np, False, x + np.float64(step) * dx, w + np.float64(step) * dw).sum()

    first = (along(1e-4) - along(-1e-4)) / 2e-4
    second = (along(1e-4) - 2 * along(0.0) + along(-1e-4)) / 1e-8
    got = derivatives(True)
    assert got == pytest.approx([first, first, second], rel=1e-3, abs=1e-4)
    # wgpu's drivers may round a fused kernel by what else is in it.
    if is_exact and not on_wgpu():
        assert got == derivatives(False)


@pytest.mark.parametrize("wrap", [lambda function: function, mx.checkpoint])
def test_a_gradient_sees_shared_memory_as_it_was_read(wrap):
    with mx.stream(mx.cpu):
        shared, kept = mx.zeros(2), mx.zeros(2)
        view = np.asarray(shared)

        def loss(w):
            total = 0
            for view[:] in ([1, 2], [10, 20]):
                total = total + wrap(lambda w: (w * w * (shared + 0) * shared).sum())(w)
            return total

        assert mx.grad(loss)(mx.ones(2)).tolist() == [202, 808]
        kept[:] = shared
        view[:] = 7
        assert kept.tolist() == [10, 20]


def test_a_rules_answer_is_matched_to_the_arguments(device):
    a, b = mx.array(2.0), mx.array(3.0)
    by_name = mx.custom_function(lambda p: p["a"] * p["b"])
    by_name.vjp(lambda p, cotangent, _: {"b": cotangent * p["a"], "a": cotangent * p["b"]})
    assert mx.grad(by_name)({"a": a, "b": b}) == {"a": 3, "b": 2}
    scaled = mx.custom_function(lambda p, x: p["a"] * p["b"] * x)
    scaled.vjp(lambda both, cotangent, _: {"b": cotangent * both[0]["a"], "a": cotangent})
    assert mx.grad(scaled, (0, 1))({"a": a, "b": b}, a) == ({"a": 1, "b": 2}, 0)
    listed = mx.custom_function(lambda p: p[0] * p[1])
    listed.vjp(lambda p, cotangent, _: [None, cotangent * p[0]])
    assert mx.grad(listed)([a, b]) == [0, 2]
    scaled = mx.custom_function(lambda x, *, by: x * by)
    scaled.jvp(lambda x, tangent, *, by: tangent * by)
    assert mx.grad(lambda x, by: scaled(x, by=by), (0, 1))(a, b) == (3, 2)
