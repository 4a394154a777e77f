"""Time causal bfloat16 attention in weir and PyTorch on a GPU, in TFLOP/s.

    python attention.py [--shape 1x16x16x16384x128 ...]

A shape is batch x heads x KV heads x positions x head_dim. The forward pass counts as two matmuls
over half of the scores, and the backward pass as five more. PyTorch has its default back end, which
need not repeat its bits. A time is the median of five rounds of ten calls.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import weir.core as mx

SHAPES = ["1x16x16x16384x128", "1x8x8x16384x256"]
Call = Callable[[], Any]


def seconds(call: Call, wait: Call) -> float:
    rounds = []
    for count in (2, 10, 10, 10, 10, 10):
        # A card slows down under a long load, so each round starts from rest.
        time.sleep(0.1)
        call()
        wait()
        start = time.perf_counter()
        for _ in range(count):
            call()
        wait()
        rounds.append((time.perf_counter() - start) / count)
    return statistics.median(rounds[1:])


def on_weir(shapes: list[tuple[int, ...]]) -> list[float]:
    *operands, cotangent = arrays = [mx.random.normal(shape, mx.bfloat16) for shape in shapes]
    mx.eval(arrays)

    def attend(q: mx.array, k: mx.array, v: mx.array) -> mx.array:
        scale = q.shape[-1] ** -0.5
        return mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask="causal")

    return [
        seconds(lambda: mx.async_eval(attend(*operands)), mx.synchronize),
        seconds(lambda: mx.async_eval(mx.vjp(attend, operands, [cotangent])), mx.synchronize),
    ]


def on_torch(shapes: list[tuple[int, ...]]) -> list[float]:
    *operands, cotangent = (
        torch.randn(shape, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        for shape in shapes
    )

    def attend() -> torch.Tensor:
        attention = torch.nn.functional.scaled_dot_product_attention
        return attention(*operands, is_causal=True, enable_gqa=shapes[0] != shapes[1])

    return [
        seconds(torch.no_grad()(attend), torch.cuda.synchronize),
        seconds(lambda: torch.autograd.grad(attend(), operands, cotangent), torch.cuda.synchronize),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", nargs="+", default=SHAPES)
    print(
        f"{'':22}{'forward':>20}{'with backward':>20}\n{'':22}" + f"{'weir':>10}{'torch':>10}" * 2
    )
    for shape in parser.parse_args().shape:
        batch, heads, kv_heads, positions, width = map(int, shape.split("x"))
        shapes: list[tuple[int, ...]] = [
            (batch, count, positions, width) for count in (heads, kv_heads, kv_heads, heads)
        ]
        teraflops = batch * heads * positions**2 * width / 1e12
        passes = zip((2, 7), on_weir(shapes), on_torch(shapes), strict=True)
        rates = (matmuls * teraflops / each for matmuls, *times in passes for each in times)
        print(f"{shape:22}" + "".join(f"{rate:10.0f}" for rate in rates))


if __name__ == "__main__":
    main()
