"""A compiled call is one node, as an op with several results is, and behaves as its ops would."""

import functools
import gc
import io
import os
import subprocess
import sys

import numpy as np
import pytest

import weir.core as mx
import weir.nn as nn
from switches import on_wgpu, switched

MIB = 1 << 20


def chain(x, steps=12):
    for step in range(steps):
        x = mx.sin(x) * (1 + step / 8)
    return x


def drawing(*arrays):
    text = io.StringIO()
    mx.export_to_dot(text, *arrays)
    return text.getvalue()


def kernels_of(capfd, work):
    """The kernels of the new plans that `work` needs."""
    with switched(WEIR_DEBUG=1):
        work()
    return [line for line in capfd.readouterr().err.splitlines() if line.startswith("  ")]


def test_a_call_is_one_node_with_the_kernels_and_bits_of_its_ops(device, rng, capfd):
    x = mx.array(rng.normal(size=(37, 29)).astype(np.float32))
    plain, called = [(function(x + 1) * 3).sum() for function in [chain, mx.compile(chain)]]
    assert "Sin" in drawing(plain) and "Sin" not in drawing(called) and "call" in drawing(called)
    kernels = kernels_of(capfd, plain.item)
    assert len(kernels) == 1 and kernels_of(capfd, called.item) == kernels
    assert plain.item() == called.item()


COMPOSITES = {
    "rms_norm": lambda x, setting: mx.fast.rms_norm(x, x[0, 0], setting),
    "layer_norm": lambda x, setting: mx.fast.layer_norm(x, *[None, x[0, 0]][:: setting | 1], 1e-3),
    "rope": lambda x, setting: mx.fast.rope(
        x, 4, traditional=setting > 0, base=100.0, scale=1.0, offset=setting + 2
    ),
    "softmax": lambda x, setting: mx.softmax(x, setting),
    "activation": lambda x, setting: (nn.silu if setting > 0 else nn.gelu)(x),
}


@pytest.mark.parametrize("name", COMPOSITES)
def test_a_composed_op_is_one_node_with_the_bits_of_its_ops(device, rng, name):
    for shape, dtype in [((2, 3, 6), mx.float32), ((2, 3, 6), mx.float16), ((2, 5, 6), mx.float16)]:
        for setting in (1, -1, 1):
            x = mx.array(rng.normal(size=shape) * 9, dtype)
            function = functools.partial(COMPOSITES[name], setting=setting)
            whole = function(x)
            assert " ops" in drawing(whole)
            [op_by_op], _ = mx.jvp(function, [x], [x])
            np.testing.assert_array_equal(whole, op_by_op, strict=True)


def test_outputs_may_repeat_or_be_arguments_or_constants(device):
    constant = mx.array([5.0, 6.0])

    def function(x):
        y = chain(x)
        return y, x, y, constant, mx.zeros(2), y[::-1], x[::-1] + constant

    compiled = mx.compile(function)
    for x in [mx.array([1.0, 2.0]), mx.array([3.0, 4.0]), mx.ones(2)]:
        np.testing.assert_array_equal(mx.stack(compiled(x)), mx.stack(function(x)))


def test_a_result_that_is_dropped_is_not_computed(device):
    compiled = mx.compile(lambda x: (chain(x), mx.cumsum(mx.tile(x, 1 << 40))))
    x = mx.array([1.0, 2.0])
    kept = compiled(x)[0]
    assert kept.tolist() == chain(x).tolist()


def test_only_the_results_that_depend_on_a_bad_index_fail(device):
    compiled = mx.compile(lambda x, index: (chain(x), chain(x[index])))
    x = mx.array([1.0, 2.0])
    good, bad = compiled(x, mx.array([7]))
    assert good.tolist() == chain(x).tolist()
    with pytest.raises(IndexError, match="7 is out of range"):
        bad.tolist()
    mx.set_index_errors(False)
    try:
        assert compiled(x, mx.array([7]))[1].tolist() == [0]
    finally:
        mx.set_index_errors(True)


def test_a_failed_call_leaves_its_state_as_it_was(device):
    state = [mx.array([1.0, 2.0])]

    def step(index):
        state[0] = chain(state[0]) + state[0][index]

    compiled = mx.compile(step, inputs=state, outputs=state)
    compiled(mx.array([0]))
    expected = state[0].tolist()
    compiled(mx.array([7]))
    with pytest.raises(IndexError):
        mx.eval(state)
    assert state[0].tolist() == expected


def test_bools_keep_the_bytes_that_they_view_through_a_call(device):
    data = mx.array([0, 2, 7], mx.uint8)
    as_bools = mx.compile(lambda data, x: (data.view(mx.bool_), chain(x)))
    as_bytes = mx.compile(lambda bools, x: (bools.view(mx.uint8), chain(x)))
    assert as_bytes(*as_bools(data, mx.ones(2)))[0].tolist() == [0, 2, 7]


def test_a_call_reads_an_exported_argument_at_once():
    with mx.stream(mx.cpu):
        compiled, x = mx.compile(chain), mx.array([1.0, 2.0])
        expected = compiled(x).tolist()
        shared = np.asarray(x)
        result = compiled(x)
        shared[:] = 0
        assert result.tolist() == expected


def test_a_dropped_argument_is_donated_through_a_call(device):
    compiled, x = mx.compile(chain), mx.array(np.ones(MIB, np.float32)) + 0
    mx.eval(x)
    gc.collect()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    x = compiled(x)
    mx.eval(x)
    assert mx.get_peak_memory() - before < 4 * MIB


def test_calls_that_are_never_read_stay_within_the_bound(device):
    compiled, x = mx.compile(lambda x: chain(x, 100)), mx.array([1.0])
    for _ in range(100):
        x = compiled(x)
        assert mx.memory_stats()["pending_nodes"] <= 4096


def test_a_shapeless_trace_serves_many_shapes(device):
    compiled = mx.compile(chain, shapeless=True)
    for length in [*range(1, 8), 1, 7]:
        x = mx.arange(float(length))
        np.testing.assert_array_equal(compiled(x), chain(x))


def test_a_call_may_span_devices_and_hold_factorizations(device, rng):
    def function(a):
        q, r = mx.linalg.qr(chain(a))
        with mx.stream(mx.cpu):
            values = mx.linalg.eigvalsh(r.T @ r)
        return q * values, mx.fft.rfft(r).real

    a = mx.array(rng.normal(size=(4, 4)).astype(np.float32))
    with mx.stream(mx.cpu if on_wgpu() else device):
        for called, plain in zip(mx.compile(function)(a), function(a), strict=True):
            np.testing.assert_array_equal(called, plain)


def test_a_factorization_runs_once_and_its_factors_are_freed_apart(rng):
    with mx.stream(mx.cpu):
        a = mx.array(rng.normal(size=(4096, 4, 8)))
        gc.collect()
        before = mx.memory_stats()
        u, values, vt = mx.linalg.svd(a)
        mx.eval(values)
        mx.eval(u, vt)
        del u, vt
        after = mx.memory_stats()
    launches = [stats["plan_hits"] + stats["plan_misses"] for stats in [before, after]]
    assert launches[1] - launches[0] == 1
    assert after["live"] - before["live"] == values.nbytes


def test_weir_debug_prints_kernels_and_then_passes():
    program = "import weir.core as mx; mx.exp(mx.array([1.0, 2.0])).sum().item()"

    def printed(level):
        environment = {**os.environ, "WEIR_DEBUG": level}
        command = [sys.executable, "-c", program]
        return subprocess.run(command, env=environment, capture_output=True, text=True).stderr

    kernels, passes = printed("1"), printed("2")
    assert "exp" in kernels and "== simplify" not in kernels
    assert "== simplify" in passes and passes.endswith(kernels)


def test_weir_debug_outlives_the_reader_of_its_pipe():
    command = [sys.executable, "-c", "import weir.core as mx; print(mx.arange(5).sum().item())"]
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        environment = {**os.environ, "WEIR_DEBUG": "2"}
        assert subprocess.check_output(command, env=environment, stderr=pipe, timeout=60) == b"10\n"
