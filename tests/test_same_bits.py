"""A result depends on its inputs alone: not on cuts, threads, limits or compile."""

import contextlib
import random

import numpy as np
import pytest

import weir.core as mx
from random_programs import Program
from switches import has_fault_injection, on_metal, switched


def as_bytes(arrays):
    return [(a.shape, a.dtype, np.array(a.flatten().view(mx.uint8)).tobytes()) for a in arrays]


@contextlib.contextmanager
def random_conditions(dice):
    old_limit = mx.set_cache_limit(dice.choice([0, 1 << 30, 1 << 30, 1 << 30]))
    cuts = {
        "WEIR_PENDING_NODES": dice.choice([1, 3, 10, 4096, 4096]),
        "WEIR_PENDING_BYTES": dice.choice([0, 1 << 14, 1 << 25]),
    }
    try:
        with switched(poison=1, threads=dice.choice([1, 2, 3, 8]), **({} if on_metal() else cuts)):
            yield
    finally:
        mx.set_cache_limit(old_limit)


def differing_runs(seed):
    """The names of the schedules whose bytes differ from those of one op at a time."""
    program, dice = Program(seed), random.Random(seed)

    def sometimes_cut(values):
        if dice.random() < 0.2:
            dice.choice([mx.eval, mx.async_eval])(dice.choice(values))

    expected = as_bytes(program.run(program.inputs(), mx.eval))
    schedules = {
        "plain": lambda: program.run(program.inputs()),
        "cut": lambda: program.run(program.inputs(), sometimes_cut),
        "compiled": lambda: mx.compile(lambda x: program.run(list(x)))(program.inputs()),
    }
    if on_metal():
        # Metal may contract and reorder what is fused, so the cuts must be the same each time.
        with switched(**({"reuse_too_early": 0} if has_fault_injection() else {})):
            results = schedules["plain"]()
            mx.eval(results)
            expected = as_bytes(results)
        schedules = {name: schedules[name] for name in ["plain", "compiled"]}
    for name, schedule in schedules.items():
        with random_conditions(dice):
            results = schedule()
            if dice.random() < 0.5 or on_metal():
                mx.eval(results)
            if as_bytes(results) != expected:
                yield f"seed {seed}, {name}"


def test_random_programs_give_the_same_bytes(device):
    seeds = range(300 if device == mx.cpu else 20)
    assert [run for seed in seeds for run in differing_runs(seed)] == []


@pytest.mark.slow
@pytest.mark.parametrize("share", range(50))
def test_many_random_programs_give_the_same_bytes(device, share):
    """10,000 programs on the CPU. A GPU compiles each one's kernels, so it gets 1,000."""
    seeds = range(share, 10_000 if device == mx.cpu else 1_000, 50)
    assert [run for seed in seeds for run in differing_runs(1000 + seed)] == []


@pytest.mark.skipif(not has_fault_injection(), reason="built without the feature fault-injection")
def test_the_test_catches_a_buffer_that_is_reused_too_early(device):
    with switched(reuse_too_early=1):
        assert any(any(differing_runs(seed)) for seed in range(20))


def test_an_op_sees_the_values_that_its_input_had_when_it_was_called():
    with mx.stream(mx.cpu):
        a = mx.arange(6.0)
        before = a * 2
        shared = np.asarray(a)
        during, view = a + 1, a.reshape(2, 3).T
        shared[:] = -1
        assert before.tolist() == [0, 2, 4, 6, 8, 10]
        assert during.tolist() == [1, 2, 3, 4, 5, 6]
        assert view.tolist() == [[0, 3], [1, 4], [2, 5]]
        assert (a + 0).tolist() == [-1] * 6
