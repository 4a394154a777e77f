"""`scan` and `while_loop` give what the Python loop does, under every transform."""

import signal
from collections import namedtuple

import numpy as np
import pytest

import weir.core as mx
import weir.nn as nn
import weir.optimizers as optim
from switches import switched
from weir.utils import tree_flatten, tree_map

# One that is unrolled, and one of several chunks and some steps more.
LENGTHS = [3, 131]


def python_scan(f, init, xs=None, length=None, reverse=False):
    length = length or len(tree_flatten(xs)[0][1])
    carry, ys = init, [None] * length
    for step in reversed(range(length)) if reverse else range(length):
        carry, ys[step] = f(carry, tree_map(lambda x, t=step: x if x is None else x[t], xs))
    return carry, tree_map(lambda *rows: rows[0] if rows[0] is None else mx.stack(rows), *ys)


def python_while(holds, step, value):
    while holds(value):
        value = step(value)
    return value


def normal(rng, *shape, scale=1.0):
    return mx.array(scale * rng.standard_normal(shape, np.float32))


def assert_trees(actual, expected, tolerance=0.0):
    actual, expected = dict(tree_flatten(actual)), dict(tree_flatten(expected))
    assert actual.keys() == expected.keys()
    for path, want in expected.items():
        got = actual[path]
        if want is None:
            assert got is None
            continue
        assert (got.shape, got.dtype) == (want.shape, want.dtype), path
        got, want = (np.array(x.astype(mx.float32)) for x in (got, want))
        bound = tolerance * np.abs(want).max(initial=0)
        np.testing.assert_allclose(got, want, rtol=0, atol=bound, err_msg=path)


def network(scan, w, b, start, drives, reverse=False):
    def step(carry, drive):
        state, count = carry["state"], carry["count"]
        state = mx.tanh(mx.addmm(b, state, w.T) + drive * w.sum())
        return {"count": count + 1, "state": state}, (state * count, None, state.max())

    return scan(step, {"state": start, "count": mx.array(0)}, drives, reverse=reverse)


def network_loss(scan, *operands, reverse=False):
    last, (scaled, _, largest) = network(scan, *operands, reverse)
    return last["state"].sum() + mx.sin(scaled / 100).mean() + largest.mean()


def operands_for(rng, length):
    return [normal(rng, *shape, scale=0.3) for shape in [(4, 4), (4,), (3, 4), (length, 3, 4)]]


def kernels_of(capfd, work):
    with switched(WEIR_DEBUG=1):
        mx.eval(work())
    return [line.strip() for line in capfd.readouterr().err.splitlines() if line.startswith("  ")]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", LENGTHS)
def test_scan_has_the_bits_of_the_python_loop(device, rng, length, reverse):
    operands = operands_for(rng, length)
    expected = network(python_scan, *operands, reverse)
    compiled = mx.compile(lambda *operands: network(mx.scan, *operands, reverse))
    for actual in [network(mx.scan, *operands, reverse), compiled(*operands), compiled(*operands)]:
        assert_trees(actual, expected)


def test_trees_numbers_and_empty_loops(device):
    pair = namedtuple("pair", "total last")
    xs = {"a": np.arange(4, dtype=np.float32), "b": None}
    last, ys = mx.scan(lambda c, x: (pair(c.total + x["a"], 7), [c.last, 2]), pair(0, 1.5), xs)
    assert (last.total.dtype, last.total.item(), last.last.item()) == (mx.float32, 6, 7)
    assert [y.tolist() for y in ys] == [[1.5, 7, 7, 7], [2] * 4]
    last, ys = mx.scan(lambda c, x: (c + x, c * mx.ones((2, 3))), mx.ones(3), mx.zeros((0, 3)))
    assert (last.tolist(), ys.shape) == ([1, 1, 1], (0, 2, 3))
    assert mx.scan(lambda c, _: (c, None), None, length=1000) == (None, None)
    swapped, _ = mx.scan(lambda c, _: (c[::-1], None), (1, 2), length=1001)
    assert [x.item() for x in swapped] == [2, 1]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", LENGTHS)
def test_gradients(device, rng, length, reverse):
    operands = operands_for(rng, length)

    def gradients(scan, wrap=lambda f: f, argnums=(0, 1, 2, 3)):
        loss = wrap(lambda *operands: network_loss(scan, *operands, reverse=reverse))
        return mx.value_and_grad(loss, argnums)

    expected, actual = gradients(python_scan)(*operands), gradients(mx.scan)(*operands)
    assert_trees(actual[0], expected[0])
    assert_trees(actual, expected, 1e-4)
    assert_trees(mx.compile(gradients(mx.scan))(*operands), actual)
    for wrap in [mx.compile, mx.checkpoint]:
        assert_trees(gradients(mx.scan, wrap)(*operands), actual)
    assert_trees(gradients(mx.scan, argnums=2)(*operands)[1], expected[1][2], 1e-4)


def test_derivatives_of_any_order_match_the_closed_form(device):
    def power(x):
        return mx.scan(lambda c, _: (c * x, None), 1.0, length=200)[0]

    x, factor = mx.array(1.001), 1
    for order in range(1, 4):
        power, factor = mx.grad(power), factor * (201 - order)
        assert power(x).item() == pytest.approx(factor * x.item() ** (200 - order), rel=1e-4)
    assert mx.grad(lambda n: mx.scan(lambda c, _: (c * n, None), 1, length=3)[0])(mx.array(2)) == 12


TRANSFORMS = {
    "jvp": lambda f: lambda *a: mx.jvp(f, a, [mx.cos(x) for x in a]),
    "jvp by one": lambda f: lambda w, *a: mx.jvp(lambda w: f(w, *a), [w], [w]),
    "hessian": lambda f: mx.hessian(f, 1),
    "grad of grad": lambda f: mx.grad(lambda *a: (mx.grad(f)(*a) ** 2).sum(), (0, 3)),
    "grad of jvp": lambda f: mx.grad(lambda *a: mx.jvp(f, a, a)[1][0], (0, 2)),
    "vmap of weights": lambda f: lambda w, *a: mx.vmap(lambda w: f(w, *a))(mx.stack([w, -w])),
    "vmap of grad": lambda f: (
        lambda *a: mx.vmap(lambda xs: mx.grad(f)(*a[:3], xs))(mx.stack([a[3], -a[3]]))
    ),
    "grad of vmap": lambda f: mx.grad(
        lambda w, b, c, xs: mx.vmap(lambda c: f(w, b, c, xs))(mx.stack([c, -c])).sum(), (0, 2)
    ),
}


@pytest.mark.parametrize("length", [3, 41])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_nest(device, rng, name, length):
    operands = operands_for(rng, length)
    actual, expected = (
        TRANSFORMS[name](lambda *operands, scan=scan: network_loss(scan, *operands))(*operands)
        for scan in [mx.scan, python_scan]
    )
    assert_trees(actual, expected, 1e-4)


def nested(scan, w, xs):
    def outer(state, rows):
        state, sums = scan(lambda c, x: (mx.sin(c @ w + x), c.sum()), state, rows)
        return state, sums.mean()

    return sum(x.sum() for x in scan(outer, mx.ones(4), xs.reshape(2, -1, 4)))


def looked_up(scan, table, xs):
    def step(state, index):
        return mx.sin(state + table[mx.stack([index, 3 - index])] @ table), state[0, 0]

    return scan(step, mx.ones((2, 4)), mx.abs(xs).argmax(-1))[1].sum()


def with_rule(scan, w, xs):
    @mx.custom_function
    def product(x, w):
        return x @ (w * 2)

    @product.vjp
    def pull_back(primals, cotangent, _):
        return cotangent @ primals[1].T, mx.outer(primals[0], cotangent) * 3

    return scan(lambda c, x: (mx.sin(product(c, w) + x), None), mx.ones(4), xs)[0].sum()


def with_unused_infinity(scan, w, xs):
    def step(state, x):
        return mx.sin(state @ w + x), state @ mx.full((4, 4), mx.inf)

    return scan(step, mx.ones(4), xs)[0].sum()


def with_checkpoint(scan, w, xs):
    step = mx.checkpoint(lambda c, x: (mx.tanh(mx.tanh(c @ w + x) @ w), c))
    return scan(step, mx.ones(4), xs)[1].sum()


def with_shared_outputs(scan, w, xs):
    (a, b), ys = scan(lambda c, x: ((c[1] * x, c[0]), (x, w, c[0], c[0])), (w[0], w[1]), xs)
    return (a + b).sum() + sum((y * y).sum() for y in ys)


@pytest.mark.parametrize(
    "loss",
    [nested, looked_up, with_rule, with_unused_infinity, with_checkpoint, with_shared_outputs],
)
def test_gradients_of_other_bodies(device, rng, loss):
    w, xs = normal(rng, 4, 4, scale=0.2), normal(rng, 150, 4)
    actual, expected = (
        mx.value_and_grad(lambda w, xs, scan=scan: loss(scan, w, xs), (0, 1))(w, xs)
        for scan in [mx.scan, python_scan]
    )
    assert_trees(actual, expected, 1e-4)


# Each takes two vectors and the weights. Their gradients read different operands, or none.
STEP_OPS = [
    lambda a, b, w: a + b,
    lambda a, b, w: a * mx.tanh(b),
    lambda a, b, w: mx.sin(mx.addmm(a[None], b[None], w)[0]),
    lambda a, b, w: mx.tanh(a @ w + b),
    lambda a, b, w: a / (2 + mx.cos(b)),
    lambda a, b, w: mx.where(a > 0.1, b, -b),
    lambda a, b, w: mx.softmax(a + b),
    lambda a, b, w: mx.stop_gradient(mx.sin(a @ w)) * b,
    lambda a, b, w: a[mx.argsort(b)],
    lambda a, b, w: mx.fast.rms_norm(a + 2, b, 1e-2),
    lambda a, b, w: mx.linalg.cholesky(mx.outer(a, a) + mx.eye(4)) @ mx.sin(b),
    lambda a, b, w: mx.checkpoint(lambda a, b: mx.sin(a + b))(a, b),
    lambda a, b, w: mx.scan(lambda c, x: (mx.tanh(c @ w + x), None), a, mx.stack([b, -b]))[0],
]


@pytest.mark.parametrize("seed", range(24))
def test_gradients_of_random_bodies_find_the_rows_that_they_read(device, seed):
    rng = np.random.default_rng(seed)
    ops = [(rng.integers(len(STEP_OPS)), rng.integers(3 + i, size=2)) for i in range(3)]
    stacked, used = rng.integers(6, size=2), rng.permutation(3)[: rng.integers(1, 4)]
    by = sorted(rng.permutation(4)[: rng.integers(1, 5)].tolist())
    operands = [normal(rng, *shape, scale=0.4) for shape in [(4, 4), (4,), (5, 4), (5, 4)]]

    def loss(scan, w, start, *rows):
        def step(carry, row):
            values = [carry, *row]
            for op, (a, b) in ops:
                values.append(STEP_OPS[op](values[a], values[b], w))
            return values[-1], [values[index] for index in stacked]

        last, stacks = scan(step, start, rows)
        return sum(mx.sin([last, *stacks][index]).sum() for index in used)

    def derivatives(scan, wrap):
        first = wrap(mx.grad(lambda *a: loss(scan, *a), by))
        size = lambda *a: sum((g * g).sum() for _, g in tree_flatten(first(*a)))  # noqa: E731
        return first(*operands), mx.grad(size, (0, 1, 2, 3))(*operands)

    wrap = mx.compile if seed % 2 else lambda f: f
    assert_trees(derivatives(mx.scan, wrap), derivatives(python_scan, wrap), 1e-3)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.RNN])
def test_rows_that_the_gradient_does_not_read_are_freed(device, rng, layer):
    layer, x = layer(2, 64), normal(rng, 32, 256, 2)
    mx.eval(x, layer.parameters())
    before, held = mx.get_active_memory(), []

    def loss():
        states = tree_flatten(layer(x))[0][1]
        mx.eval(states)
        mx.synchronize()
        held.append((mx.get_active_memory() - before) / states.nbytes)
        return states.sum()

    mx.eval(nn.value_and_grad(layer, loss)())
    # Each state before and after a step, and an LSTM's gates. The rows would add 4, or 1.
    assert held[0] < (8.5 if isinstance(layer, nn.LSTM) else 2.5)


def test_a_16_bit_weight_sums_its_gradient_in_float32(device):
    def loss(gain):
        return mx.scan(lambda c, x: (c, x * gain), None, mx.ones(1024, mx.bfloat16))[1].sum()

    assert mx.grad(loss)(mx.array(1, mx.bfloat16)).item() == 1024


def test_modules_are_differentiated_and_may_take_a_steps_weights(device, rng):
    layer, x = nn.Linear(4, 4), normal(rng, 2, 4)
    own, stacked = layer.parameters(), {"weight": normal(rng, 5, 4, 4), "bias": normal(rng, 5, 4)}

    def shared(scan):
        return scan(lambda h, _: (mx.tanh(layer(h)), None), x, length=70)[0].sum()

    def deep(weights, scan):
        return scan(lambda h, w: (mx.tanh(layer.update(w)(h)), None), x, weights)[0].sum()

    gradient = nn.value_and_grad(layer, shared)
    assert_trees(gradient(mx.scan), gradient(python_scan), 1e-4)
    actual = mx.grad(deep)(stacked, mx.scan)
    assert_trees(layer.parameters(), own)
    assert_trees(actual, mx.grad(deep)(stacked, python_scan), 1e-5)


@pytest.mark.parametrize("wrap", [lambda f: f, mx.compile])
def test_a_module_that_keeps_state_is_refused_and_left_as_it_was(device, wrap):
    norm = nn.BatchNorm(2)
    before, call = norm.parameters(), wrap(norm)
    mx.eval(wrap(nn.BatchNorm(2))(mx.ones((3, 2))))
    with pytest.raises(ValueError, match="Put that state in the carry"):
        mx.scan(lambda h, _: (call(h), None), mx.ones((3, 2)), length=5)
    assert_trees(norm.parameters(), before)


def delay(module, x):
    last, module.last = module.last, x
    return last


def running_sum(module, x):
    module.total = module.get("total", 0) + x
    return module.total


def add_in_place(module, x, total=mx.zeros(())):  # noqa: B008
    total += x
    return total


def assign(module, x):
    module.last[...] = x
    return x


@pytest.mark.parametrize("step", [delay, running_sum, add_in_place, assign])
def test_other_state_outside_the_carry_is_refused(device, step):
    module = nn.Module()
    module.last = mx.array(-1.0)
    with pytest.raises(ValueError, match="Put that state in the carry"):
        mx.scan(lambda _, x: (None, step(module, x)), None, mx.arange(5.0))
    assert list(module) == ["last"] and module.last.item() == -1


def test_a_condition_that_keeps_state_is_refused(device):
    norm = nn.BatchNorm(2)
    with pytest.raises(ValueError, match="Put that state in the carry"):
        mx.while_loop(lambda x: (norm(x) + x).sum() < 20, lambda x: x + 1, mx.ones((3, 2)))
    assert mx.isfinite(norm.running_mean).all()


@pytest.mark.parametrize("compiles_body", [False, True])
def test_declared_state_outside_the_carry_is_refused(device, compiles_body):
    state = [mx.array(0.0)]

    def count(carry):
        state[0] += 1
        return carry + state[0]

    step = mx.compile(count, state, state) if compiles_body else count

    def loop(start):
        return mx.scan(lambda carry, _: (step(carry), None), start, length=3)[0]

    with pytest.raises(ValueError, match="Put that state in the carry"):
        (loop if compiles_body else mx.compile(loop, state, state))(mx.array(0.0))
    assert state[0].item() == 0


@pytest.mark.parametrize("wrap", [lambda function: function, mx.compile])
def test_a_body_may_sum_a_models_gradients(device, wrap):
    model, xs = nn.Linear(2, 1), mx.arange(10.0).reshape(5, 2)
    forward = wrap(model)
    slope = nn.value_and_grad(model, lambda x: forward(x).sum())
    total, _ = mx.scan(lambda c, x: (c + slope(x)[1]["weight"], None), mx.zeros((1, 2)), xs)
    assert total.tolist() == [[20, 25]]
    assert mx.isfinite(model.weight).all()


def test_a_layer_that_is_given_weights_before_its_parent_runs_gets_its_own_back(device):
    layer = nn.Linear(1, 1, bias=False)
    model, before = nn.Sequential(layer), layer.weight.tolist()

    def step(x, weight):
        layer.update({"weight": weight})
        return model(x), None

    assert mx.scan(step, mx.ones(1), mx.full((3, 1, 1), 2.0))[0].item() == 8
    assert layer.weight.tolist() == before


def test_a_body_may_change_what_it_has_made(device):
    start = mx.ones(2)

    def step(_, x):
        own, layer = mx.array(start), nn.Module()
        own += x
        own[0], layer.weight = 0, own
        return None, layer.weight

    assert mx.scan(step, None, mx.arange(2.0))[1].tolist() == [[0, 1], [0, 2]]


def test_an_optimizers_state_can_be_carried(device):
    weights, optimizer = {"w": mx.ones(3)}, optim.SGD(0.5)
    optimizer.init(weights)

    def step(carry, _):
        optimizer.state = carry[1]
        return (optimizer.apply_gradients(carry[0], carry[0]), optimizer.state), None

    (weights, state), _ = mx.scan(step, (weights, optimizer.state), length=3)
    assert weights["w"].tolist() == [0.125] * 3
    assert (state["step"].item(), optimizer.step.item()) == (3, 0)


@pytest.mark.parametrize("reverse", [False, True])
def test_random_draws_are_the_python_loops(device, reverse):
    dropout = nn.Dropout(0.3)

    def walk(scan, gain):
        def step(x, _):
            inner, _ = scan(lambda y, _: (y + mx.random.normal(), None), x, length=2)
            return dropout(inner * gain), mx.random.uniform()

        last, draws = scan(step, mx.ones(8), length=40, reverse=reverse)
        return last.sum(), (draws, mx.random.uniform())

    def twice(function):
        mx.random.seed(5)
        return [function(mx.array(0.5)) for _ in range(2)]

    expected = twice(mx.value_and_grad(lambda gain: walk(python_scan, gain)))
    for wrap in [lambda f: f, mx.compile]:
        actual = twice(wrap(mx.value_and_grad(lambda gain: walk(mx.scan, gain))))
        assert_trees([run[0] for run in actual], [run[0] for run in expected])
        assert_trees(actual, expected, 1e-5)


def newton(loop, target):
    def step(value):
        return {"root": (value["root"] + target / value["root"]) / 2, "steps": value["steps"] + 1}

    def holds(value):
        return mx.abs(value["root"] ** 2 - target) > 1e-5 * target

    return loop(holds, step, {"steps": mx.array(0), "root": mx.array(1.0)})


def test_while_loop_under_each_transform(device):
    targets = mx.array([1.0, 2.0, 900.0])
    each = [newton(python_while, target) for target in targets]
    expected = tree_map(lambda *values: mx.stack(values), *each)

    def solve(target):
        return newton(mx.while_loop, target)

    for function in [solve, mx.compile(solve)]:
        assert_trees([function(target) for target in targets], each)
        assert_trees(mx.vmap(function)(targets), expected)
    assert_trees(mx.compile(mx.vmap(solve))(targets), expected)
    slopes = mx.vmap(mx.jacfwd(lambda target: solve(target)["root"]))(targets[1:])
    assert_trees(slopes, 0.5 / mx.sqrt(targets[1:]), 1e-4)
    with pytest.raises(NotImplementedError, match="no reverse derivative"):
        mx.grad(lambda target: solve(target)["root"])(targets[1])
    assert mx.grad(lambda target: target * solve(target)["steps"])(targets[1]) == each[1]["steps"]


def test_examples_that_have_ended_index_nothing(device):
    values = mx.arange(5)

    def rest(start):
        step = lambda c: (c[0] + 1, c[1] + values[c[0]])  # noqa: E731
        return mx.while_loop(lambda c: c[0] < 5, step, (start, 0))[1]

    assert mx.vmap(rest)(mx.array([4, 0, 5])).tolist() == [4, 10, 0]


def test_while_loop_draws_anew_at_each_step(device):
    def draws():
        def step(carry):
            count, drawn = carry
            drawn[count] = mx.random.uniform()
            return count + 1, drawn

        return mx.while_loop(lambda carry: carry[0] < 20, step, (0, mx.zeros(20)))[1]

    runs = []
    for function in [draws, mx.compile(draws)]:
        mx.random.seed(1)
        runs.append(function().tolist() + function().tolist())
    assert runs[0] == runs[1] and len(set(runs[0])) == 40


def test_a_bad_index_in_any_step_is_reported(device):
    indices = mx.zeros(500, mx.int32).at[250].add(9)
    with pytest.raises(IndexError, match="9"):
        mx.scan(lambda total, index: (total + mx.ones(3)[index], None), 0.0, indices)[0].item()


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        ("scan(lambda c, x: (c, x), 0)", ValueError, "needs a length"),
        ("scan(lambda c, x: (c, x), 0, length=-1)", ValueError, "negative"),
        ("scan(lambda c, x: (c, x), 0, [ones(2), ones(3)])", ValueError, "2 steps.*3 rows"),
        ("scan(lambda c, x: (c, x), 0, ones(()))", ValueError, "no axis"),
        ("scan(lambda c, x: c, ones(2), ones(2))", TypeError, "a pair"),
        ("scan(lambda c, x: (c, 'y'), 0, ones(2))", TypeError, "leaves of y"),
        ("scan(lambda c, x: ({'b': x}, x), {'a': 0}, ones(2))", ValueError, "keys 'a'.*keys 'b'"),
        ("scan(lambda c, x: (x, x), ones(3), ones(2))", ValueError, r"\(3,\).*\(\)"),
        ("scan(lambda c, x: (c > 0, x), ones(3), ones(2))", ValueError, "float32.*bool"),
        ("scan(lambda c, x: (c, x.item()), 0, ones(2))", ValueError, "loop's body"),
        ("scan(lambda c, x: (c, random.normal().item()), 0, ones(2))", ValueError, "reads a value"),
        ("scan(lambda c, x: (c, random.seed(0)), 0, ones(2))", ValueError, "not seed"),
        ("scan(lambda c, x: (c, c), ones(9), length=1 << 50)", MemoryError, ""),
        ("while_loop(lambda c: c, lambda c: c, 1.0)", ValueError, "one bool"),
        ("while_loop(lambda c: c > 0, lambda c: c, ones(2))", ValueError, "one bool"),
        ("while_loop(lambda c: None, lambda c: c, 1)", TypeError, "one bool"),
    ],
)
def test_errors_name_their_cause(call, error, text):
    with pytest.raises(error, match=text or None):
        mx.eval(eval(call, vars(mx).copy()))


@pytest.mark.parametrize(
    "endless",
    [
        lambda: mx.scan(lambda c, _: (c + 1, None), 0.0, length=1 << 60),
        lambda: mx.while_loop(lambda c: c > -1, lambda c: c + 1, 0.0),
    ],
)
def test_ctrl_c_ends_a_loop(endless):
    old_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            endless()
    finally:
        signal.signal(signal.SIGALRM, old_handler)
    assert (mx.arange(3) * 2).tolist() == [0, 2, 4]


def test_plans_and_memory_do_not_grow_with_the_steps(device, capfd):
    start = mx.ones((8, 1024))
    mx.eval(start)

    def cost(length, gain):
        mx.reset_peak_memory()
        step = lambda c, _: (mx.cumsum(mx.sin(c), 0)[::gain], None)  # noqa: E731
        kernels = kernels_of(capfd, lambda: mx.scan(step, start, length=length)[0])
        return len(kernels), mx.get_peak_memory()

    (few, small), (many, large) = cost(256, 1), cost(1024, -1)
    assert 0 < many <= 2 * few and large <= 1.5 * small


@pytest.mark.parametrize(("layer", "gates"), [(nn.LSTM, 4), (nn.GRU, 3), (nn.RNN, 1)])
def test_a_recurrent_weights_gradient_is_one_matmul(device, rng, capfd, monkeypatch, layer, gates):
    layer, x = layer(3, 7), normal(rng, 2, 29, 3)
    gradient = nn.value_and_grad(layer, lambda: (tree_flatten(layer(x))[0][1] ** 2).sum())
    kernels = kernels_of(capfd, gradient)
    shapes = f"({7 * gates}, {{0}}) @ ({{0}}, 7)"
    assert sum(shapes.format(58) in kernel for kernel in kernels) == 1
    assert not any(shapes.format(2) in kernel for kernel in kernels)
    actual = gradient()
    monkeypatch.setattr(mx, "scan", python_scan)
    expected = gradient()
    assert_trees(actual[0], expected[0])
    assert_trees(actual, expected, 1e-5)


def test_an_lstms_gates_are_saved_whole_and_not_copied_in_parts(device, rng, capfd):
    layer, x = nn.LSTM(3, 32), normal(rng, 6, 64, 3)
    kernels = kernels_of(capfd, nn.value_and_grad(layer, lambda: layer(x)[0].square().sum()))
    ops_of_a_part = [it.split(": ")[1] for it in kernels if it.startswith("fused (6, 32),")]
    assert ops_of_a_part and "copy" not in ops_of_a_part


@pytest.mark.parametrize("rows", [1, 16])
def test_a_long_scan_over_transposed_weights_has_the_bits_of_the_plain_loop(device, rows):
    mx.random.seed(0)
    w, first = mx.random.normal((48, 48)) / 8, mx.random.normal((rows, 48))
    last, _ = mx.scan(lambda h, _: (mx.tanh(h @ w.T) + 0.5, None), first, length=400)
    for _ in range(400):
        first = mx.tanh(first @ w.T) + 0.5
    assert mx.array_equal(last, first).item()
