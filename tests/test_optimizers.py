"""Optimizers and schedules: against MLX, and on a problem with a known answer."""

import numpy as np
import pytest

import weir.core as mx
import weir.nn as nn
import weir.optimizers as optim
from oracle import check_against_mlx, library, rows, scope
from weir.utils import tree_flatten, tree_unflatten

OPTIMIZERS = """
SGD(0.1)
SGD(0.1, momentum=0.9, weight_decay=0.1, dampening=0.2)
SGD(exponential_decay(0.1, 0.99), momentum=0.8, nesterov=True)
RMSprop(0.02, alpha=0.9)
Adagrad(0.5)
AdaDelta(5.0, rho=0.8, eps=1e-4)
Adam(0.1)
Adam(cosine_decay(0.1, 99), betas=[0.8, 0.9], bias_correction=True)
AdamW(step_decay(0.1, 0.9, 9), weight_decay=0.02, bias_correction=True)
Adamax(0.1)
Lion(0.05, weight_decay=0.1)
Adafactor(0.1, beta_1=0.9, weight_decay=0.01, relative_step=False, scale_parameter=False)
Muon(0.1)
Muon(0.1, 0.5, 0.0, nesterov=False, ns_steps=2)
MultiOptimizer([Adam(0.1), SGD(0.1, 0.5)], [lambda path, value: value.ndim == 1])
"""
SLOW_STARTERS = ["Adafactor()", "Adafactor(warmup_init=True, clip_threshold=0.5)"]
SCHEDULES = """
exponential_decay(0.1, 0.9)
step_decay(0.1, 0.5, 3)
cosine_decay(0.1, 5, 0.01)
linear_schedule(0, 0.1, 4)
join_schedules([linear_schedule(0, 1, 2), cosine_decay(1, 3), lambda step: 0.5], [2, 6])
"""
MISUSES = """
SGD(0.1, nesterov=True)
RMSprop(0.1, alpha=-1)
Adagrad(0.1, eps=0)
AdaDelta(0.1, rho=-1)
Adam(0.1, betas=[1, 0.9])
Lion(0.1, betas=[0.9, -1])
MultiOptimizer([SGD(0.1)], [bool])
linear_schedule(0, 1, 0)
join_schedules([], [])
clip_grad_norm({}, -1)
"""


@pytest.mark.parametrize("code", rows(OPTIMIZERS) + SLOW_STARTERS)
def test_first_steps(device, code):
    def run(lib, names):
        def tree():
            return eval('{"w": x(5, 3), "more": [x(3), {"k": x(2, 3, 2)}]}', names)

        optimizer, parameters = eval(code, names), tree()
        for _ in range(3):
            parameters = optimizer.apply_gradients(tree(), parameters)
        return parameters, optimizer.state

    check_against_mlx(run)


@pytest.mark.parametrize("code", rows(SCHEDULES))
def test_schedule(device, code):
    def run(lib, names):
        schedule = eval(code, names)
        return [(schedule(step), schedule(lib.mx.array(step, lib.mx.uint64))) for step in range(8)]

    check_against_mlx(run)


@pytest.mark.parametrize("limit", [0.5, 50])
def test_clip_grad_norm(device, limit):
    code = f'clip_grad_norm([x(3), {{"a": 300 * p(2, 2).astype(mx.float16)}}], {limit})'
    check_against_mlx(lambda lib, names: eval(code, names))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_clip_grad_norm_in_half_precision(device, dtype):
    code = f"clip_grad_norm([300 * p(3).astype(mx.{dtype})], 1.0)"
    check_against_mlx(lambda lib, names: eval(code, names))


@pytest.mark.parametrize("code", rows(MISUSES))
def test_misuse_raises(code):
    with pytest.raises(ValueError):
        eval(code, scope(library("weir")))


def regression(optimizer, compiled=False):
    """A model, and a function that takes one step toward a known plane and gives the loss."""
    mx.random.seed(0)
    model, x = nn.Sequential(nn.Linear(3, 2), nn.Identity()), mx.random.normal((32, 3))
    y = x @ mx.array([[1.0, -1], [0.5, 0], [0, 1]]) + 0.5

    def step():
        loss, gradients = nn.value_and_grad(model, lambda: nn.losses.mse_loss(model(x), y))()
        optimizer.update(model, gradients)
        return loss

    state = [model.state, optimizer.state]
    return model, mx.compile(step, state, state) if compiled else step


@pytest.mark.parametrize("code", rows(OPTIMIZERS))
def test_loss_falls(device, code):
    _, step = regression(eval(code, scope(library("weir"))))
    losses = [step() for _ in range(60)]
    assert losses[-1].item() < losses[0].item() / 20


def adamw():
    return optim.AdamW(optim.cosine_decay(0.1, 10), bias_correction=True)


def test_compiled_steps_give_the_same_bits(device):
    (_, plain), (_, compiled) = regression(adamw()), regression(adamw(), compiled=True)
    assert [plain().item() for _ in range(6)] == [compiled().item() for _ in range(6)]


def test_training_resumes_from_flattened_state(device):
    first, second = adamw(), adamw()
    (model, step), (twin, twin_step) = regression(first), regression(second)
    for _ in range(3):
        step()
    twin.update(model.parameters())
    second.state = tree_unflatten(tree_flatten(first.state))
    np.testing.assert_array_equal(*([run().item() for _ in range(3)] for run in (step, twin_step)))
    assert second.step.item() == 6


def test_plain_descent_takes_a_lone_array(device):
    optimizer = library("weir").optim.SGD(0.5)
    assert optimizer.apply_gradients(mx.array([2.0, 4.0]), mx.ones(2)).tolist() == [0, -1]


class Wrapper(optim.Optimizer):
    def __init__(self, inner):
        self.inner = inner

    def apply_gradients(self, gradients, parameters):
        return self.inner.apply_gradients(gradients, parameters)


@pytest.mark.parametrize(
    "wrap",
    [
        Wrapper,
        lambda inner: optim.MultiOptimizer([Wrapper(inner)]),
        lambda inner: optim.MultiOptimizer([optim.Muon(1.0), inner], [lambda _, w: w.ndim > 1]),
    ],
    ids=["no __init__", "the same as a part", "an empty part"],
)
def test_an_optimizer_within_another_takes_its_step(device, wrap):
    norm = nn.LayerNorm(2)
    wrap(optim.SGD(0.5)).update(norm, norm.parameters())
    assert norm.weight.tolist() == [0.5, 0.5]


def test_settings_that_change_between_steps_are_followed(device):
    optimizer, parameters = optim.Adam(0.1), {"w": mx.array([1.0, -2.0])}
    want, m, v = np.array([1.0, -2.0]), 0.0, 0.0
    for beta1, beta2, eps in [(0.9, 0.99, 1e-8), (0.5, 0.99, 1e-8), (0.9, 0.5, 1.0), (0, 0.9, 0)]:
        optimizer.betas, optimizer.eps = [beta1, beta2], eps
        parameters = optimizer.apply_gradients({"w": 3 * parameters["w"]}, parameters)
        m, v = beta1 * m + (1 - beta1) * 3 * want, beta2 * v + (1 - beta2) * (3 * want) ** 2
        want = want - 0.1 * m / (np.sqrt(v) + eps)
        np.testing.assert_allclose(parameters["w"], want, rtol=1e-5)
