"""Time single ops in weir and PyTorch, in one process, and list those that weir loses.

    python sweep.py --device cpu [--case NAME ...] [OP ...]

Each op runs at about a thousand and ten million elements, with half precision, an odd shape and
strided inputs among the cases. A time is the best of several calls, each waited for. The last
lines compare weir's times at one and ten million elements.
"""

import argparse
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

import weir.core as mx
from weir import nn


class Case(NamedTuple):
    shape: tuple[int, int]
    dtype: str = "float32"
    view: Callable[[Any], Any] = lambda a: a


CASES = {
    "small": Case((32, 32)),
    "tenth": Case((256, 4096)),
    "large": Case((2560, 4096)),
    "odd": Case((3001, 3331)),
    "bfloat16": Case((2560, 4096), "bfloat16"),
    "transposed": Case((2560, 4096), view=lambda a: a.T),
    "float16": Case((2560, 4096), "float16"),
    "stepped": Case((2560, 8192), view=lambda a: a[:, ::2]),
}
#: Ten times the work may take longer than ten times, since the smaller arrays fit a cache.
MOST_GROWTH = 40

UNARY = """abs arccos arccosh arcsin arcsinh arctan arctanh ceil cos cosh count_nonzero diff erf
    erfinv exp expm1 floor isfinite isinf isnan log log10 log1p log2 logical_not nan_to_num negative
    nonzero reciprocal round rsqrt sigmoid sign sin sinh sqrt square sum tan tanh trace tril triu
    trunc"""
BINARY = """add allclose arctan2 divide floor_divide greater isclose less_equal logaddexp
    logical_and maximum minimum multiply not_equal pow remainder subtract"""
ALONG = """all any argmax argmin argsort cummax cumprod cumsum logcumsumexp logsumexp mean median
    prod softmax sort std sum var"""
INTEGER = "add bitwise_left_shift bitwise_xor floor_divide multiply remainder"
FACTORS = "cholesky det eigh inv lu_factor pinv qr svd"

#: A name, weir's expression, and PyTorch's if it differs. `x` is the library, `$` an axis, and
#: the arrays are those of `operands`.
EXPRESSIONS = """
max $             | x.max(a, $)                     | x.amax(a, $)
roll $            | x.roll(a, 3, $)
flip $            | x.flip(a, ($,)) + 0
concatenate $     | x.concatenate([a, b], $)
take_along_axis $ | x.take_along_axis(a, j, $)      | x.gather(a, $, j)
put_along_axis $  | x.put_along_axis(a, j, b, $)    | x.scatter(a, $, j, b)
topk $            | x.topk(a, 8, $)
partition $       | x.partition(a, 20, $)           | x.kthvalue(a, 21, $)
norm $            | x.linalg.norm(a, 2, $)
topk flat         | x.topk(a.flatten(), 50)
sort flat         | x.sort(a.flatten())
cumsum flat       | x.cumsum(a.flatten(), 0)
argmax flat       | x.argmax(a)
clip              | x.clip(a, 0.3, 0.6)
where             | x.where(mask, a, b)
add row           | a + b[0]
add column        | a + b[:, :1]
transpose         | x.contiguous(a.T + 0)           | (a.T + 0).contiguous()
astype half       | a.astype(x.float16) + 0         | a.half() + 0
astype integer    | a.astype(x.int32)               | a.int()
stack             | x.stack([a, b], -1)
tile              | x.tile(a, (1, 2))
repeat            | x.repeat(a, 2, 1)               | x.repeat_interleave(a, 2, 1)
pad               | x.pad(a, 2)                     | F.pad(a, (2, 2, 2, 2))
diag              | x.diag(a[0])
kron              | x.kron(a[:, :16], b[:2, :8])    | x.kron(a[:, :16], b[:2, :8].contiguous())
outer             | x.outer(a[:, 0], b[0])
eye               | x.eye(*a.shape)                 | x.eye(*a.shape, device=a.device)
arange            | x.arange(a.size)                | x.arange(a.numel(), device=a.device)
index rows        | a[i]
index columns     | a[:, j[0]]
index mask        | a[mask]
add at rows       | a.at[i].add(b)                  | a.index_add(0, i, b)
searchsorted      | x.searchsorted(steps, a)
unique            | x.unique(k)
sum integer       | x.sum(k, 1)
matmul vector     | a @ b[0]
matmul vector 0   | b[:, 0] @ a
matmul batch      | squares @ squares
einsum            | x.einsum("ij,ij->i", a, b)
rfft              | x.fft.rfft(a)
fft2              | x.fft.fft2(a)
layer_norm        | x.fast.layer_norm(a, None, None, 1e-5) | F.layer_norm(a, a.shape[1:])
rms_norm          | x.fast.rms_norm(a, None, 1e-5)  | F.rms_norm(a, a.shape[1:])
conv2d            | x.conv2d(image, filters)        | F.conv2d(image, filters)
conv2d groups     | x.conv2d(image, slim, groups=4) | F.conv2d(image, slim, groups=4)
conv2d grey       | x.conv2d(grey, flat)            | F.conv2d(grey, flat)
max_pool          | max_pool(image)                 | F.max_pool2d(image, 2)
avg_pool          | avg_pool(image)                 | F.avg_pool2d(image, 3, 2)
solve             | x.linalg.solve(positive, positive)
normal            | x.random.normal(a.shape, a.dtype) | x.randn_like(a)
uniform           | x.random.uniform(0, 1, a.shape, a.dtype) | x.rand_like(a)
randint           | x.random.randint(0, 9, a.shape) | x.randint_like(k, 9)
bernoulli         | x.random.bernoulli(a)           | x.bernoulli(a)
categorical       | x.random.categorical(a)         | x.multinomial(a, 1)
permutation       | x.random.permutation(a.size)    | x.randperm(a.numel(), device=a.device)
"""


def ops() -> Iterator[tuple[str, str, str]]:
    """Each op's name, and its expressions in weir and in PyTorch."""
    lines = [f"{name} | x.{name}(a)" for name in UNARY.split()]
    lines += [f"{name} | x.{name}(a, b)" for name in BINARY.split()]
    lines += [f"{name} $ | x.{name}(a, $)" for name in ALONG.split()]
    lines += [f"{name} integer | x.{name}(k, k)" for name in INTEGER.split()]
    lines += [f"{name} | x.linalg.{name}(positive)" for name in FACTORS.split()]
    for line in lines + EXPRESSIONS.strip().splitlines():
        for axis in "01" if "$" in line else "0":
            name, *texts = (part.strip() for part in line.replace("$", axis).split("|"))
            yield name, texts[0], texts[-1]


def operands(label: str, gpu: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """What the expressions can name, in weir and in PyTorch."""
    case, rng = CASES[label], np.random.default_rng(0)
    a, b = rng.random((2, *case.shape), np.float32) * 0.8 + 0.1
    shape = case.view(a).shape
    count = shape[0] * shape[1]
    side = min(shape[1] // 4, 32)
    images = max(count // (16 * side**2), 1)
    arrays = {
        "a": a,
        "b": b,
        "mask": a > b,
        "k": rng.integers(1, 30, case.shape, np.int32),
        "i": rng.integers(0, shape[0], shape[0]),
        "j": rng.integers(0, min(shape), shape),
        "steps": np.linspace(0, 1, 1000, dtype=np.float32),
        "squares": np.resize(b, (count // 16, 4, 4)),
        "image": np.resize(b, (images, side, side, 16)),
        "grey": np.resize(b, (images, side, side, 1)),
        "filters": np.resize(b, (16, 3, 3, 16)),
        "slim": np.resize(b, (16, 3, 3, 4)),
        "flat": np.resize(b, (16, 3, 3, 1)),
    }
    if label in ("small", "tenth", "large"):
        roots = np.resize(a, (max(count >> 20, 1), *[min(shape[1], 256)] * 2)) - 0.5
        arrays["positive"] = roots @ roots.mT + np.eye(roots.shape[1], dtype=np.float32)
    ours: dict[str, Any] = {"x": mx, "max_pool": nn.MaxPool2d(2), "avg_pool": nn.AvgPool2d(3, 2)}
    theirs: dict[str, Any] = {"x": torch, "F": torch.nn.functional}
    for name, array in arrays.items():
        own, peer = mx.array(array), torch.tensor(array, device="cuda" if gpu else "cpu")
        if array.dtype == np.float32:
            own, peer = own.astype(getattr(mx, case.dtype)), peer.to(getattr(torch, case.dtype))
        if array.ndim == 4:
            peer = peer.permute(0, 3, 1, 2)
        if name in ("a", "b", "mask", "k"):
            own, peer = case.view(own), case.view(peer)
        mx.eval(own)
        ours[name], theirs[name] = own, peer
    return ours, theirs


def best_time(text: str, names: dict[str, Any], wait: Callable[[Any], Any], enough: float) -> float:
    call = eval(f"lambda: {text}", names)
    times: list[float] = []  # The first, which may compile, does not count toward `enough`.
    while sum(times[1:]) < enough or len(times) < 2 or len(times) < 4 and sum(times) < 10 * enough:
        start = time.perf_counter()
        wait(call())
        times.append(time.perf_counter() - start)
    return min(times)


def compare(label: str, chosen: list[str], gpu: bool) -> Iterator[tuple[str, float, float]]:
    """Each op's name and its two times, in one case."""
    ours, theirs = operands(label, gpu)
    enough = 0.001 if gpu or label == "small" else 0.02
    wait = (lambda _: torch.cuda.synchronize()) if gpu else (lambda _: None)
    lacking = []
    for name, our_text, their_text in ops():
        if chosen and name.split()[0] not in chosen:
            continue
        if "positive" in our_text and "positive" not in ours:
            continue
        try:
            peer = best_time(their_text, theirs, wait, enough)
        except RuntimeError:
            lacking.append(name)
            continue
        own = best_time(our_text, ours, mx.eval, enough)
        if own > 2 * peer or chosen:
            times = f"{own * 1e6:12.1f}{peer * 1e6:12.1f}"
            print(f"{name:28}{label:12}{times}{peer / own:10.2f}", flush=True)
        yield name, own, peer
    if lacking:
        print(f"{label}: PyTorch refuses {', '.join(lacking)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ops", nargs="*", metavar="OP", help="print these, won or lost")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--case", action="append", choices=CASES, help="run only these")
    args = parser.parse_args()
    warnings.simplefilter("ignore")  # PyTorch warns of strided inputs.
    mx.set_default_device(getattr(mx, args.device))
    print(f"{'op':28}{'case':12}{'weir us':>12}{'torch us':>12}{'speed-up':>10}")
    times = {}
    # A GPU has kernels to compile for each dtype and layout, so by default it gets fewer cases.
    for label in args.case or list(CASES)[: 6 if args.device == "gpu" else None]:
        rows = list(compare(label, args.ops, args.device == "gpu"))
        times[label] = {name: own for name, own, _ in rows}
        ratios = np.array([peer / own for _, own, peer in rows])
        losses = f"{(ratios < 0.5).sum()} of {len(ratios)} over 2 times slower"
        print(f"{label}: median speed-up {np.median(ratios):.2f}, {losses}", flush=True)
    if "tenth" in times and "large" in times:
        growth = {name: times["large"][name] / own for name, own in times["tenth"].items()}
        steep = {name: round(ratio) for name, ratio in growth.items() if ratio > MOST_GROWTH}
        median = np.median(list(growth.values()))
        print(f"ten times the size: median {median:.1f} times as long, over {MOST_GROWTH}: {steep}")


if __name__ == "__main__":
    main()
