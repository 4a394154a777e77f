"""Time float32 products that take an epilogue or a prologue on a GPU, in microseconds.

    python fusion.py [--shape 8192x1024x4096 ...]

A shape is rows x terms x columns. Many rows are followed by a ReLU, and by a gate and a residual.
Few rows are multiplied by bfloat16 weights. "Apart" stores the product or the weights' cast, which
gives the same bits. PyTorch is eager, without TF32. Times are taken as in `attention.py`.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import weir.core as mx
from attention import seconds

SHAPES = ["131072x32x256", "131072x128x128", "8192x1024x4096", "1x4096x14336", "16x4096x14336"]
FEW_ROWS = 32

# Each takes a module, a function that may store its argument, the operands, and two arrays of the
# product's shape.
Program = Callable[[Any, Callable[[Any], Any], Any, Any, Any, Any], Any]
EPILOGUES: dict[str, Program] = {
    "relu": lambda m, keep, x, w, a, b: m.clip(keep(x @ w.T), 0, None),
    "gate": lambda m, keep, x, w, a, b: keep(x @ w.T) * m.sigmoid(a) + b,
}
PROLOGUES: dict[str, Program] = {
    "cast": lambda m, keep, x, w, a, b: x @ keep(w.astype(x.dtype) if m is mx else w.float()).T
}


def stored(array: mx.array) -> mx.array:
    mx.async_eval(array)
    return array


def times(program: Program, m: int, k: int, n: int) -> list[float]:
    shapes = [(m, k), (n, k), (m, n), (m, n)]
    ours = [mx.random.normal(shape) for shape in shapes]
    theirs = [torch.randn(shape, device="cuda") for shape in shapes]
    if m <= FEW_ROWS:
        ours[1], theirs[1] = ours[1].astype(mx.bfloat16), theirs[1].bfloat16()
    fused, apart = (partial(program, mx, keep, *ours) for keep in (lambda it: it, stored))
    if not mx.array_equal(stored(fused()), apart()).item():
        raise SystemExit("The fused kernel and the separate ones give different bits.")
    return [
        seconds(lambda: stored(fused()), mx.synchronize),
        seconds(lambda: stored(apart()), mx.synchronize),
        seconds(partial(program, torch, lambda it: it, *theirs), torch.cuda.synchronize),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", nargs="+", default=SHAPES)
    print(f"{'':26}{'weir':>10}{'apart':>10}{'torch':>10}")
    for shape in parser.parse_args().shape:
        m, k, n = map(int, shape.split("x"))
        for name, program in (PROLOGUES if m <= FEW_ROWS else EPILOGUES).items():
            row = "".join(f"{each * 1e6:10.0f}" for each in times(program, m, k, n))
            print(f"{shape:20}{name:6}{row}")


if __name__ == "__main__":
    main()
