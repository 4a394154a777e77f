"""A compiled function follows its modules, optimizers and random state, declared or not."""

import copy
import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import weir.core as mx
import weir.nn as nn
import weir.optimizers as optim
from plain import plain, same_as_plain
from weir.utils import tree_flatten


class Counted:
    def __init__(self, function):
        self.function, self.calls = function, 0

    def __call__(self, *args):
        self.calls += 1
        return self.function(*args)


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm(8), nn.Dropout(0.5), nn.Linear(8, 1))


def test_a_compiled_module_trains_and_evaluates(device):
    def program(wrap):
        model, sgd, x = network(), optim.SGD(0.1), mx.random.normal((32, 4))
        counted = Counted(model)
        forward = wrap(counted)
        step = nn.value_and_grad(model, lambda x: mx.square(forward(x) - x[:, :1]).mean())
        for _ in range(3):
            model.train()
            loss, gradients = step(x)
            sgd.update(model, gradients)
            model.eval()
            yield loss, forward(x), model.parameters()
        assert wrap is plain or counted.calls == 2

    same_as_plain(program)


@pytest.mark.parametrize("declared", ["nothing", "model", "inputs", "all"])
def test_a_compiled_step_trains_whatever_is_declared(device, declared):
    def program(wrap):
        model, adam = network(), optim.Adam(optim.cosine_decay(0.1, 5), bias_correction=True)
        state = [model.state, adam.state, mx.random.state]
        options = {
            "nothing": {},
            "model": {"inputs": model.state, "outputs": model.state},
            "inputs": {"inputs": state},
            "all": {"inputs": state, "outputs": state},
        }

        def step(x):
            loss, gradients = nn.value_and_grad(model, lambda: mx.square(model(x)).mean())()
            adam.update(model, gradients)
            return loss

        step = wrap(step, **options[declared])
        for index in range(5):
            if index == 3:
                model.layers[0].freeze()
            yield step(mx.random.normal((8, 4))), model.parameters(), adam.state

    same_as_plain(program)


def test_every_way_into_a_module_is_followed(device):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.scales, self.pair = [mx.ones(2)], (mx.ones(2), {"a": mx.ones(2)})
            self.inner, self._count = nn.Linear(2, 2), mx.array(0)

        def count(self, x):
            self._count += 1
            self.pair = (self.pair[0] + x, self.pair[1])
            return self._count

    uses = [
        lambda model, x: model.scales[0] * x,
        lambda model, x: model["inner"](x),
        lambda model, x: model.pair[1]["a"] * x,
        lambda model, x: sum(leaf.sum() for _, leaf in tree_flatten(model.parameters())),
        lambda model, x: mx.grad(lambda inner: mx.square(inner(x)).sum())(model.inner),
        lambda model, x: x * model.scales[0].sum().item(),
        lambda model, x: copy.deepcopy(model).inner(x),
        lambda model, x: mx.compile(model.inner)(x),
        lambda model, x: mx.vmap(model.inner)(mx.stack([x, x])),
        Model.count,
    ]

    def program(wrap):
        for use in uses:
            model = Model()
            function = wrap(lambda x, use=use, model=model: use(model, x))
            for _ in range(3):
                yield function(mx.arange(2.0)), model.state
                model.apply(lambda parameter: parameter + 1)
                model.pair[1]["a"] *= 2
            model.inner = nn.Linear(2, 2, bias=False)
            yield function(mx.arange(2.0))

    same_as_plain(program)


def test_equal_arrays_in_two_roles_stay_apart(device):
    def program(wrap):
        online, target = nn.Linear(2, 2), nn.Linear(2, 2)
        target.update(online.parameters())
        start = online.weight
        inner = wrap(online)
        inner(mx.ones(2))
        function = wrap(lambda x: (inner(x), target(x), online.weight - start))
        for _ in range(3):
            yield function(mx.ones(2))
            online.weight = online.weight + 1

    same_as_plain(program)


def test_what_the_function_makes_is_no_state(device):
    def fit(x):
        model, adam = network(), optim.Adam(0.1)
        for _ in range(2):
            adam.update(model, nn.value_and_grad(model, lambda: model(x).sum())()[1])
        return model.parameters()

    def program(wrap):
        counted = Counted(fit)
        function = wrap(counted)
        yield from (function(mx.random.normal((8, 4))) for _ in range(3))
        assert wrap is plain or counted.calls == 1

    same_as_plain(program)


def test_a_module_may_make_its_arrays_at_the_first_call(device):
    class Cache(nn.Module):
        def __call__(self, x):
            self.seen = mx.concatenate([self.seen, x]) if "seen" in self else x
            return self.seen.sum()

    def program(wrap):
        cache = Cache()
        function = wrap(cache)
        yield from ((function(mx.array([step])), cache.seen) for step in range(4))

    same_as_plain(program)


def test_the_random_state_is_followed(device):
    functions = [
        lambda: mx.random.uniform(),
        lambda: mx.compile(mx.random.normal)() + mx.random.normal(),
        lambda: mx.random.uniform(key=mx.random.state[0]) + mx.random.uniform(),
        lambda: mx.random.seed(5) or mx.random.uniform(),
        lambda: mx.array(mx.random.uniform().item()),
        lambda: mx.vmap(lambda x: x * mx.random.uniform())(mx.ones(2)),
    ]

    def program(wrap):
        for function in functions:
            for function in wrap(function), wrap(function, inputs=mx.random.state):  # noqa: B020
                yield from ((function(), mx.random.uniform()) for _ in range(3))

    same_as_plain(program)


def test_a_captured_array_is_differentiated_whenever_a_transform_tracks_it(device):
    held = {"w": mx.array(2.0)}
    function = mx.compile(lambda x: x * held["w"])

    def loss(x, w):
        before, held["w"] = held["w"], w
        try:
            return function(x)
        finally:
            held["w"] = before

    x = mx.array(3.0)
    assert function(x).item() == 6
    assert [mx.grad(function)(x).item() for _ in range(5)] == [2] * 5
    for w in mx.array([4.0, 5.0]):
        assert [each.item() for each in mx.value_and_grad(loss, 1)(x, w)] == [3 * w.item(), 3]
    assert mx.vmap(loss, (None, 0))(x, mx.arange(3.0)).tolist() == [0, 3, 6]
    assert function(x).item() == 6


def test_compile_keeps_the_bits_of_a_captured_gradient(device):
    x, w = mx.random.normal((2, 1000), key=mx.random.key(0))

    def gradient(wrap):
        return mx.grad(lambda w: wrap(lambda x: x * w + mx.sin(w) * x + mx.tanh(w))(x).sum())(w)

    assert mx.array_equal(gradient(mx.compile), gradient(plain))


@pytest.mark.parametrize("shared", [True, False], ids=["one function", "a function each"])
def test_threads_share_a_model(shared):
    model = nn.TransformerEncoder(1, 16, 2)

    def slow_to_trace(x):
        time.sleep(0.001)
        return model(x, None)

    def run(length):
        function = forward if shared else mx.compile(slow_to_trace, inputs=model.state)
        x = mx.ones((1, length, 16))
        return np.array_equal(function(x), model(x, None))

    forward, before = mx.compile(slow_to_trace, inputs=model.state), model.ln.weight
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(run, range(1, 40)))
    assert model.ln.weight is before


def test_another_threads_update_is_not_traced():
    model, x = nn.Linear(1, 1, bias=False), mx.ones(1)
    model.weight = mx.ones((1, 1))

    def update():
        model.weight = model.weight + 1

    def forward(x):
        y = model(x)
        while updates:
            (thread := updates.pop()).start()
            thread.join()
        return y

    updates, function = [threading.Thread(target=update)], mx.compile(forward)
    assert [function(x).item() for _ in range(3)] == [1, 2, 2]


@pytest.mark.parametrize("inner", ["checkpoint", "custom_function", "result"])
def test_a_trace_lets_its_owner_go(inner):
    class Owner:
        def __init__(self):
            self.layer = nn.Linear(2, 2)
            self.forward = mx.compile(self.score, inputs=self.layer.state)

        def score(self, x):
            custom = mx.custom_function(self.head)
            custom.vjp(self.rule)
            head = {"checkpoint": mx.checkpoint(self.head), "custom_function": custom}.get(inner)
            return head(self.layer(x)) if head else (x, self)

        def head(self, y):
            return mx.tanh(y).sum()

        def rule(self, y, cotangent, output):
            return y

    owner = Owner()
    owner.forward(mx.ones(2))
    reference = weakref.ref(owner)
    del owner
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("what", ["weight", "result", "compiled result", "number", "draw"])
def test_what_another_thread_hands_to_a_trace_is_fresh(device, what):
    model, x = nn.Linear(1, 1, bias=False), mx.ones(1)
    forward = mx.compile(model)
    forward(x)
    work = {
        "weight": lambda: model.weight,
        "result": lambda: model(x),
        "compiled result": lambda: forward(x),
        "number": lambda: model.weight * 1,
        "draw": lambda: mx.random.uniform(),
    }[what]

    with ThreadPoolExecutor(1) as pool:

        @mx.compile
        def function(y):
            found = pool.submit(work).result()
            return y * (found.item() if what == "number" else found + 0)

        got = []
        for value in 2.0, 3.0, 4.0:
            model.weight = mx.array([[value]])
            got.append(function(x).item())
    assert len(set(got)) == 3 if what == "draw" else got == [2, 3, 4]


@pytest.mark.parametrize("shared", [False, True])
def test_an_unrelated_thread_costs_no_further_trace(shared):
    model, x, runs = nn.Linear(2, 2), mx.ones(2), []
    other = model if shared else nn.Linear(2, 2)

    @mx.compile
    def function(y):
        runs.append(threading.Thread(target=lambda: mx.eval(other(x))))
        runs[-1].start()
        runs[-1].join()
        return model(y) + x

    assert function(x).tolist() == function(x).tolist() == (model(x) + x).tolist()
    assert len(runs) == 1
