"""What each rank of test_distributed.py runs: `mpirun -n 2 python ranks.py NAME ...`."""

import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import weir.core as mx
import weir.nn as nn
import weir.optimizers as optim
from switches import on_wgpu
from weir.core import distributed as dist
from weir.nn.layers.distributed import fully_shard, shard_linear
from weir.utils import tree_flatten

if level := os.environ.get("THREAD_LEVEL"):
    import mpi4py

    mpi4py.rc.thread_level = level
    import mpi4py.MPI

world = dist.init(strict=True, backend=os.environ.get("BACKEND", "any"))
RANK, SIZE = world.rank(), world.size()
NEXT, PREVIOUS = (RANK + 1) % SIZE, (RANK - 1) % SIZE
DTYPES = "bool_ uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64"


def same(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert found.tolist() == expected.tolist()


def close(found, expected):
    for (_, a), (_, b) in zip(tree_flatten(found), tree_flatten(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)


def everyones(*shape):
    return mx.random.normal((SIZE, *shape), key=mx.random.key(len(shape)))


def on_cpu():
    """Spares the later checks a GPU's compiling. An NCCL group still works on the GPU."""
    mx.set_default_device(mx.cpu)


def values():
    for name in [*DTYPES.split(), "complex64"]:
        if name == "float64" and on_wgpu():
            continue
        dtype = getattr(mx, name)
        parts = (everyones(2 * SIZE, 3) * 8).astype(mx.int32)
        parts = (parts + 1j * parts[::-1] if name == "complex64" else parts).astype(dtype)
        own, total = parts[RANK], parts.sum(0).astype(dtype)
        same(dist.all_sum(own), total)
        same(dist.all_sum(own.T[::-1]), total.T[::-1])
        same(dist.sum_scatter(own), total[2 * RANK : 2 * RANK + 2])
        same(dist.all_gather(own), parts.flatten(0, 1))
        if name != "complex64":
            same(dist.all_max(own), parts.max(0))
            same(dist.all_min(own), parts.min(0))
        if SIZE > 1 and os.environ.get("BACKEND") != "nccl":
            same(dist.send(own, NEXT), own)
            same(dist.recv_like(own, PREVIOUS), parts[PREVIOUS])
    same(dist.all_gather(RANK), mx.arange(SIZE))
    same(dist.all_sum(dist.all_sum(1.0), stream=mx.cpu), mx.array(SIZE**2, mx.float32))
    same(dist.all_gather(mx.zeros((2, 0))), mx.zeros((2 * SIZE, 0)))
    assert dist.all_sum(mx.ones(1 << 22)).mean().item() == SIZE


def refusals():
    x = mx.ones(2 * SIZE + 1)
    for peer in (-1, RANK, SIZE):
        pytest.raises(ValueError, dist.send, x, peer)
        pytest.raises(ValueError, dist.recv_like, x, peer)
    pytest.raises(ValueError, dist.sum_scatter, x)
    pytest.raises(ValueError, dist.all_max, x * 1j)


def failures():
    """An array that has failed on one rank fails on all that get a part of it."""
    x = mx.ones(SIZE)[mx.arange(SIZE) + 99 * (RANK == 0)]
    for op in (dist.all_sum, dist.all_max, dist.all_min, dist.all_gather, dist.sum_scatter):
        with pytest.raises(IndexError, match="99" if RANK == 0 else "rank 0"):
            (op(x) + 1).tolist()
    pytest.raises(IndexError, dist.all_sum(dist.all_sum(x)).tolist)
    if SIZE > 1:
        dist.send(x, NEXT)
        received = dist.recv_like(x, PREVIOUS)
        pytest.raises(IndexError, received.tolist) if RANK == 1 else same(received, mx.ones(SIZE))
    assert dist.all_sum(1).item() == SIZE


def bad_batch():
    """One rank's bad index undoes the step on all, so their weights stay equal."""
    mx.random.seed(0)
    model, optimizer, errors = nn.Embedding(4, 2), optim.SGD(0.5), 0
    start = np.array(model.weight)
    for step in range(3):
        batch = mx.array([99 if (step, RANK) == (1, 0) else step])
        gradients = nn.value_and_grad(model, lambda batch: model(batch).sum())(batch)[1]
        try:
            optimizer.update(model, nn.average_gradients(gradients))
            mx.eval(model.parameters())
        except IndexError:
            errors += 1
    assert errors == 1
    close(model.weight, start - [[0.5], [0], [0.5], [0]])


def wrong_messages():
    for sent, expected in [(3, 4), (4, 3), (0, 2), (2, 0), (1 << 18, 5), (5, 1 << 18), (6, 6)]:
        dist.send(mx.ones(sent), NEXT)
        dtype = mx.int32 if sent == expected else mx.float32
        with pytest.raises(ValueError, match=f"sent {sent} float32 elements, but {expected} "):
            dist.recv([expected], dtype, PREVIOUS).tolist()
    dist.send(mx.array([RANK]), NEXT)
    assert dist.recv([1], mx.int32, PREVIOUS).item() == PREVIOUS


def out_of_step():
    print("went on", dist.all_gather(mx.ones(3 * RANK)).tolist())


def together():
    assert SIZE == 2 and dist.all_sum(RANK + 1).item() == 3


def beside_mpi4py():
    """The program's own calls meet weir's requests, some of which it leaves under way."""
    from mpi4py import MPI

    for step in range(60):
        totals = [dist.all_sum(mx.full(1 << 14, step)) for _ in range(3)]
        for _ in range(20):
            assert MPI.COMM_WORLD.allreduce(1) == SIZE
        assert totals[0].min().item() == step * SIZE


def subgroups():
    peers = [rank for rank in reversed(range(SIZE)) if rank % 2 == RANK % 2]
    group = world.split(RANK % 2, SIZE - RANK)
    assert (group.rank(), group.size()) == (peers.index(RANK), len(peers))
    assert dist.all_gather(RANK, group=group).tolist() == peers
    assert world.split(-5).rank() == RANK


def order():
    """Each rank reads other results at other times, and drops the rest."""
    for step in range(12):
        totals = [dist.all_sum(mx.full(1 + index, step + index)) for index in range(4)]
        for index in [(RANK + step) % 4, RANK % 4][: (RANK + step) % 3]:
            assert totals[index].tolist() == [SIZE * (step + index)] * (1 + index)
    source = mx.ones(1 << 20)
    view = np.asarray(source)
    total = dist.all_sum(source)
    view[:] = 7
    assert total.max().item() == SIZE
    for _ in range(1000):
        dist.all_sum(RANK)


def derivatives():
    x, weights = everyones(2 * SIZE), everyones(2 * SIZE, 1)[..., 0]
    own, top = x[RANK], x == x.max(0)

    def gradient(op, weight):
        return mx.grad(lambda x: (op(x) * weight).sum())(own)

    close(gradient(dist.all_sum, weights[0]), weights[0])
    close(gradient(dist.all_max, weights[0]), weights[0] * top[RANK])
    close(gradient(dist.all_gather, weights.flatten()), weights[RANK])
    close(gradient(dist.sum_scatter, weights[RANK, :2]), weights[:, :2].flatten())
    close(mx.jvp(dist.all_max, [own], [weights[RANK]])[1][0], (weights * top).sum(0))
    batch = mx.stack([own, 2 * own, -own])
    for op in (dist.all_sum, dist.all_gather, dist.sum_scatter):
        close(mx.jvp(op, [own], [weights[RANK]])[1][0], op(weights[RANK]))
        close(mx.vmap(op)(batch), mx.stack([op(row) for row in batch]))
    close(mx.vmap(dist.all_gather)(own), x.T)


def compiled():
    """A trace keeps what is dropped or has no traced input, and runs it once for each call."""

    def shift(x):
        dist.send(x * 2, NEXT)
        dist.all_sum(mx.ones(3))
        return dist.recv_like(x, PREVIOUS) + 1

    # Only some ranks compile, so a collective that a trace ran or lost would put them out of step.
    shift = mx.compile(shift) if RANK % 2 else shift
    for step in range(3):
        assert shift(mx.array([RANK + step])).item() == 2 * (PREVIOUS + step) + 1


def pressure():
    """One rank has so little memory that it computes values again."""

    def loss(x):
        for layer in range(12):
            x = mx.tanh(x @ x / 16)
            x = dist.all_sum(x) / SIZE if layer % 4 == 1 else x
        return x.sum()

    expected = np.array(mx.grad(loss)(everyones(256, 256)[RANK]))
    limit = mx.set_memory_limit(1 << 20 if RANK == 0 else 1 << 32)
    np.testing.assert_array_equal(mx.grad(loss)(everyones(256, 256)[RANK]), expected)
    mx.set_memory_limit(limit)


def layers():
    def network():
        mx.random.seed(0)
        return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))

    def run(model, x):
        return nn.value_and_grad(model, lambda: mx.square(model(x)).mean())()

    x = everyones(4, 8)
    loss, gradients = run(network(), x)
    for size in (0, 600, 1 << 20):
        close(nn.average_gradients(run(network(), x[RANK])[1], all_reduce_size=size), gradients)

    model = network()
    model.layers[0] = shard_linear(model.layers[0], "all-to-sharded")
    model.layers[2] = shard_linear(model.layers[2], "sharded-to-all")
    first, _, last = gradients["layers"]
    shares = [mx.split(first[name], SIZE)[RANK] for name in ("weight", "bias")]
    shares += [mx.split(last["weight"], SIZE, 1)[RANK], last["bias"]]
    close(run(model, x), [loss, shares])
    close(*[mx.grad(lambda x, model=each: model(x).sum())(x) for each in (model, network())])

    shares = [mx.split(leaf, SIZE)[RANK] for _, leaf in tree_flatten(gradients)]
    close(run(fully_shard(network()), x[RANK])[1], shares)


def lose_a_rank(leave):
    dist.all_sum(1).item()
    if RANK == 1:
        leave()
    dist.all_sum(mx.ones(1 << 16)).sum().item()
    print("went on without a rank")


def rank_exits():
    lose_a_rank(sys.exit)


def rank_raises():
    lose_a_rank(lambda: 1 / 0)


def rank_is_killed():
    lose_a_rank(lambda: os.kill(os.getpid(), signal.SIGKILL))


def interrupt():
    """Rank 1 joins the collective only after rank 0 has been interrupted in it."""
    if RANK == 0:
        total = dist.all_sum(1)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        pytest.raises(KeyboardInterrupt, total.item)
        Path("interrupted").touch()
    else:
        while not Path("interrupted").exists():
            time.sleep(0.01)
        total = dist.all_sum(1)
    assert total.item() == SIZE


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]()
        sys.stdout.write(f"{name} passed\n")
