"""A loop whose batches keep changing shape is planned in the background, to no other effect."""

import itertools
import os
import warnings

import numpy as np
import pytest

import weir.core as mx
import weir.nn as nn
import weir.optimizers as optim
from switches import on_lavapipe, switched
from test_undo import capped, contents

STEPS = 9
# No test may find another's plans.
LENGTHS = itertools.count(2)


def fresh_batches():
    if on_lavapipe():
        pytest.skip("a software GPU takes minutes over the shaders of so many shapes")
    rng = np.random.default_rng(0)
    return [rng.integers(0, 5, next(LENGTHS)) for _ in range(STEPS)]


def train(batches, pause):
    """The errors that were raised, and all the state at the end."""
    mx.random.seed(0)
    model = nn.Sequential(nn.Embedding(5, 4), *(nn.Linear(4, 4) for _ in range(100)))
    optimizer, errors = optim.Adam(1e-2), []
    step = nn.value_and_grad(model, lambda words: model(words).square().mean())
    for number, words in enumerate([*batches, None]):
        try:
            if words is None:
                mx.eval(model.state, optimizer.state)
            else:
                loss, gradients = step(mx.array(words))
                optimizer.update(model, gradients)
                pause(number, loss, model)
        except (IndexError, MemoryError) as error:
            errors.append(type(error))
    return errors, contents(model.parameters(), optimizer.state)


def go_on(number, loss, model):
    pass


def wait(number, loss, model):
    mx.eval(model.parameters())


def counts():
    """These look at no queue, and so start nothing."""
    with mx.stream(mx.cpu):
        stats = mx.memory_stats()
    return np.array([stats["plan_hits"], stats["plan_misses"]])


def test_a_step_is_launched_after_its_update_is_recorded_and_that_keeps_its_plan(device):
    seen = []

    def look(number, loss, model):
        before = counts()
        mx.synchronize()
        seen.append((before, counts()))

    with switched(threads=2):
        train(fresh_batches(), look)
    for (_, last), (before, after) in itertools.pairwise(seen[-3:]):
        assert (before - last).tolist() == [1, 0]
        assert (after - before).tolist() == [0, 1]


PAUSES = {
    "nothing": go_on,
    "loss": lambda number, loss, model: loss.item(),
    "unrelated": lambda number, loss, model: (mx.arange(3) * 2).tolist(),
    "export": lambda number, loss, model: number % 3 or np.asarray(model.layers[1].bias).sum(),
    "clear": lambda number, loss, model: number % 2 or mx.clear_cache(),
}


@pytest.mark.parametrize("pause", PAUSES)
def test_the_bits_are_those_of_a_loop_that_waits_for_each_step(device, pause):
    batches = fresh_batches()
    with switched(threads=2, poison=1):
        assert train(batches, PAUSES[pause]) == train(batches, wait)


@pytest.mark.parametrize("error", [IndexError, MemoryError])
def test_a_step_that_fails_is_undone(device, error):
    batches = fresh_batches()
    bad = np.full(next(LENGTHS), 7) if error is IndexError else np.zeros(2_000_000, np.int32)
    with switched(threads=2), capped(24):
        errors, state = train([*batches[:-2], bad, *batches[-2:]], go_on)
        assert (errors, state) == ([error], train(batches, wait)[1])


def test_a_forked_child_does_not_wait_for_its_parents_planner():
    def fork(number, loss, model):
        if number < STEPS - 1:
            return
        with warnings.catch_warnings(action="ignore"):
            child = os.fork()
        if child == 0:
            try:
                os._exit(int(not np.isfinite(loss.item())))
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0

    with mx.stream(mx.cpu), switched(threads=2):
        assert train(fresh_batches(), fork)[0] == []


def test_a_long_step_has_one_plan_whether_or_not_a_read_came_before_it(device):
    model, optimizer = nn.Linear(3, 3), optim.SGD(0.1)

    def loss(x):
        for _ in range(40):
            x = mx.tanh(model(x))
        return x.sum()

    step, x = nn.value_and_grad(model, loss), mx.ones((2, 3))

    def run(steps):
        for _ in range(steps):
            optimizer.update(model, step(x)[1])
        mx.eval(model.parameters(), optimizer.state)

    with switched(WEIR_PENDING_NODES=256):
        run(1), run(1)
        before = counts()
        run(3)
    assert (counts() - before)[1] == 0
