"""Time `bert_train` on batches whose length never repeats, and then on the same ones again.

python benchmarks/lengths.py --device gpu
"""

import argparse
import importlib
import os
import sys
import time

import numpy as np

import models

STEPS, ROUNDS, SLOWDOWN = 12, 3, 1.1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    device = parser.parse_args().device
    os.environ.update(ARRAY_LIB="weir", DEVICE=device)
    to_device = importlib.import_module("on_mlx_api").to_device
    inputs = to_device(models.bert_train(device == "gpu"))
    seen = [tokens.shape[1] for tokens, _, _ in inputs["batches"]]
    batch = inputs["batches"][0][0].shape[0]
    run = importlib.import_module("models_mlx_api").bert_train(inputs)
    run(len(seen))

    def seconds() -> float:
        start = time.perf_counter()
        run(STEPS)
        return time.perf_counter() - start

    rng = np.random.default_rng(1)
    unseen = np.setdiff1d(np.arange(max(seen) // 3, max(seen)), seen)
    ratios = []
    for lengths in rng.choice(unseen, (ROUNDS, STEPS), replace=False):
        tokens = [rng.integers(0, 30000, (batch, length), dtype=np.int32) for length in lengths]
        used = [np.arange(n) < rng.integers(n // 2, n + 1, (batch, 1)) for n in lengths]
        inputs["batches"] = to_device(
            [[t, u, t[:, 0] % 4] for t, u in zip(tokens, used, strict=True)]
        )
        new, again = seconds(), min(seconds() for _ in range(2))
        each = 1e6 / batch / lengths.sum()
        print(f"a token takes {new * each:.2f} us at new lengths, and {again * each:.2f} us again")
        ratios.append(new / again)
    print(f"median ratio: {np.median(ratios):.3f}")
    return int(np.median(ratios) > SLOWDOWN)


if __name__ == "__main__":
    sys.exit(main())
