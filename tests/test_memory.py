"""Everything that can grow has a bound, and memory goes back to the system."""

import gc
import time

import numpy as np
import pytest

import weir.core as mx
import weir.nn as nn
from switches import switched
from weir import _native

MIB = 1 << 20


@pytest.fixture
def baseline(device):
    """The bytes that earlier tests still hold."""
    gc.collect()
    mx.synchronize()
    mx.clear_cache()
    mx.reset_peak_memory()
    return mx.get_active_memory()


def computed(mib, start=0):
    array = mx.arange(start, start + mib * MIB // 4)
    mx.eval(array)
    return array


def test_the_statistics_tell_live_pending_and_cached_memory_apart(baseline):
    before = mx.memory_stats()
    a = computed(24)
    assert mx.memory_stats()["live"] == before["live"] + 24 * MIB
    total = a.max()
    del a
    stats = mx.memory_stats()
    assert (stats["live"], stats["pending"]) == (before["live"], before["pending"] + 24 * MIB)
    assert total.item() == 6 * MIB - 1
    mx.synchronize()
    stats = mx.memory_stats()
    assert (stats["pending"], stats["in_flight"]) == (before["pending"], 0)
    assert 16 * MIB <= stats["cached"] <= stats["reserved"]
    mx.clear_cache()
    assert mx.get_cache_memory() == 0


def test_a_loop_that_nobody_reads_keeps_few_nodes_pending(device):
    total, step = mx.zeros(3), mx.array([1.0, 2.0, 3.0])
    for _ in range(30_000):
        total = total + step
    assert mx.memory_stats()["pending_nodes"] <= 4096
    assert total.tolist() == [30_000, 60_000, 90_000]


def test_state_that_nobody_reads_is_bounded_while_other_values_are_read(device):
    unread, step = mx.zeros(3), mx.array([1.0, 2.0, 3.0])
    for count in range(6000):
        unread = unread + step
        assert (step * count).sum().item() == 6 * count
    assert mx.memory_stats()["pending_nodes"] <= 4096


@pytest.mark.parametrize("is_lazy", [False, True])
def test_unread_results_do_not_keep_their_inputs(baseline, is_lazy):
    def largest(step):
        batch = mx.arange(step, step + MIB) + 0
        if not is_lazy:
            mx.eval(batch)
        result = batch.max()
        mx.eval(batch)
        return result

    results = [largest(step) for step in range(60)]
    assert mx.get_peak_memory() - baseline < 64 * MIB
    assert [result.item() for result in results] == [MIB - 1 + step for step in range(60)]


def test_files_are_read_a_part_at_a_time(baseline, tmp_path):
    np.save(tmp_path / "ones.npy", np.ones(2 * MIB, np.float32))
    total = sum(mx.load(str(tmp_path / "ones.npy")).max() for _ in range(30))
    assert total.item() == 30
    assert mx.get_peak_memory() - baseline < 64 * MIB


def test_weights_that_are_replaced_are_never_made(baseline):
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(8)))
    for _ in range(5000):
        mx.array([1.0]) + 1
    model.update({"layers": [{"weight": mx.ones((1, 2048)), "bias": mx.zeros(1)}] * 8})
    assert model.layers[0](mx.ones(2048)).tolist() == [2048]
    assert mx.get_peak_memory() - baseline < MIB


def test_a_small_slice_does_not_keep_its_parent(baseline):
    rows = [computed(8, start).reshape(1024, -1)[0] for start in range(4)]
    mx.eval(rows)
    mx.synchronize()
    assert mx.get_active_memory() - baseline < MIB
    assert [row[0].item() for row in rows] == [0, 1, 2, 3]


def test_an_update_in_place_needs_no_second_array(baseline):
    a = computed(64)
    for index in range(4):
        a += 1
        a[index] = -1
        a[10] += 5
        mx.eval(a)
    scratch = _native._system_info()["threads"] * MIB // 2 if mx.default_device() == mx.cpu else MIB
    assert mx.get_peak_memory() - baseline < 64 * MIB + scratch
    assert a[:11].tolist() == [2, 1, 0, -1, 8, 9, 10, 11, 12, 13, 34]


def test_memory_is_shared_across_sizes(baseline):
    reserved = mx.memory_stats()["reserved"]
    for sizes in [[40] * 4, [160], [1] * 150, [100, 50], [7, 150]]:
        arrays = [computed(size) for size in sizes]
        assert mx.memory_stats()["reserved"] - reserved <= 1.15 * 160 * MIB + 64 * MIB
        del arrays


def test_idle_memory_goes_back_without_a_call(baseline):
    reserved = mx.memory_stats()["reserved"]
    computed(128)
    deadline = time.monotonic() + 30
    while mx.memory_stats()["reserved"] > reserved and time.monotonic() < deadline:
        time.sleep(0.1)
    assert mx.memory_stats()["reserved"] <= reserved


def test_the_cache_limit_holds_and_the_memory_limit_is_soft(baseline):
    cache_limit, memory_limit = mx.set_cache_limit(0), mx.set_memory_limit(MIB)
    try:
        assert computed(64)[-1].item() == 16 * MIB - 1
        assert mx.get_cache_memory() == 0
    finally:
        assert (mx.set_cache_limit(cache_limit), mx.set_memory_limit(memory_limit)) == (0, MIB)


@pytest.mark.parametrize("uses_grad", [False, True])
def test_a_steady_loop_meets_the_same_plans(device, uses_grad):
    def slope(w):
        return mx.grad(lambda w: mx.tanh(w).sum())(w) if uses_grad else mx.tanh(w) * w.max()

    def train(w, steps):
        for step in range(steps):
            w = w - slope(w) / (step + 10)
            w[step % 3] = 0.5
        return w

    w = train(mx.array([1.0, 2.0, 3.0]), 6000)
    before = mx.memory_stats()
    train(w, 6000)
    after = mx.memory_stats()
    assert after["plan_hits"] - before["plan_hits"] >= 10
    assert after["plan_misses"] - before["plan_misses"] <= 3


def test_traces_do_not_keep_all_that_they_captured(baseline):
    captured = {}
    add_largest = mx.compile(lambda x: (x[0] + captured["table"]).max())
    with switched(WEIR_TRACE_CACHE_BYTES=32 * MIB):
        for length in range(1, 30):
            captured["table"] = computed(8, length)
            assert add_largest(mx.ones(length, mx.int32)).item() == 2 * MIB + length
    mx.synchronize()
    assert mx.get_active_memory() - baseline <= 48 * MIB
