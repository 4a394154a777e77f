"""Whole models, as people write them: layers, a library optimizer, and batches that vary.

Both libraries give a parameter the same name, and `initial` gives it the same values.
"""

import zlib

import numpy as np

from workloads import Inputs, normal, rng, workload


def initial(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """A parameter's first values, in MLX's layout."""
    if len(shape) == 1:
        return np.full(shape, name.endswith("weight"), np.float32)
    values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
    return values * np.float32(np.prod(shape[1:]) ** -0.5)


@workload(cpu_steps=4, gpu_steps=24, tolerance=0.1, check_fall=True)
def bert_train(gpu: bool) -> Inputs:
    """An encoder with a padding mask. Every batch of a round has another length."""
    layers, width, batch, longest, count = (12, 768, 32, 384, 24) if gpu else (4, 256, 8, 128, 4)
    batches = []
    for length in rng.choice(np.arange(longest // 3, longest), count, replace=False):
        used = rng.integers(length // 2, length + 1, (batch, 1))
        tokens = rng.integers(0, 30000, (batch, length), dtype=np.int32)
        batches.append([tokens, np.arange(length) < used, tokens[:, 0] % 4])
    return {"batches": batches, "layers": layers, "width": width}


@workload(cpu_steps=2, gpu_steps=2, tolerance=0.1, check_fall=True)
def llama_train(gpu: bool) -> Inputs:
    """A long context, grouped heads of 128, and a large vocabulary.

    Few steps: at the large size the loss spikes after the twelfth, and libraries then drift apart.
    """
    layers, width, vocab, length = (8, 2048, 128256, 8192) if gpu else (2, 512, 8192, 1024)
    text = rng.integers(0, vocab, (1, length + 1), dtype=np.int32)
    batches = [[text[:, :-1].copy(), text[:, 1:].copy()]]
    return {"batches": batches, "layers": layers, "width": width, "vocab": vocab}


@workload(cpu_steps=2, gpu_steps=10, tolerance=0.1, check_fall=True)
def unet_train(gpu: bool) -> Inputs:
    """A diffusion network: group norms, SiLU, 3 x 3 convolutions, skips and upsampling."""
    batch, side, widths = (32, 64, (128, 256, 512)) if gpu else (4, 32, (32, 64, 128))
    noise = normal(batch, side, side, 4)
    return {"batches": [[noise + normal(batch, side, side, 4), noise]], "widths": widths}


@workload(cpu_steps=2, gpu_steps=10, tolerance=0.1, check_fall=True)
def convnext_train(gpu: bool) -> Inputs:
    """Depthwise 7 x 7 convolutions between layer norms and MLPs."""
    batch, side, widths = (64, 224, (96, 192, 384)) if gpu else (8, 64, (48, 96, 192))
    labels = rng.integers(0, 16, batch, dtype=np.int32)
    return {"batches": [[normal(batch, side, side, 3), labels]], "widths": widths}


@workload(cpu_steps=2, gpu_steps=10, tolerance=0.1, check_fall=True)
def lstm_train(gpu: bool) -> Inputs:
    """Two LSTM layers, in float32."""
    batch, length, width = (64, 256, 512) if gpu else (16, 128, 128)
    text = rng.integers(0, 64, (batch, length), dtype=np.int32)
    return {"batches": [[text, np.roll(text, 1, 1)]], "width": width}


@workload(cpu_steps=2, gpu_steps=10, tolerance=0.1, check_fall=True)
def graph_train(gpu: bool) -> Inputs:
    """Messages gathered and summed along edges, a few nodes having most of them; float32."""
    nodes, edges = (170_000, 2_400_000) if gpu else (10_000, 100_000)
    sources = rng.integers(0, nodes, edges, dtype=np.int32)
    targets = (nodes * rng.random(edges) ** 3).astype(np.int32)
    share = 1 / np.maximum(np.bincount(targets, minlength=nodes), 1).astype(np.float32)
    features = normal(nodes, 128)
    labels = features[:, :16].argmax(1).astype(np.int32)
    return {"batches": [[features, sources, targets, share[:, None], labels]]}


@workload(cpu_steps=2, gpu_steps=2, tolerance=0.1, check_fall=True)
def ode_train(gpu: bool) -> Inputs:
    """A gradient through 500 steps of a tiny network, in float32: bound by the cost of an op."""
    start = normal(64, 4)
    return {"batches": [[start, -start]]}


@workload(cpu_steps=2, gpu_steps=2, tolerance=0.1, check_fall=True)
def ode_scan_train(gpu: bool) -> Inputs:
    """`ode_train` with its steps in a `scan`, which only weir and JAX have."""
    return ode_train(gpu)


@workload(cpu_steps=2, gpu_steps=10, tolerance=0.1, check_fall=True)
def conformer_train(gpu: bool) -> Inputs:
    """Speech: strided convolutions, then attention beside gated depthwise ones with batch norms."""
    layers, width, batch, frames = (6, 512, 32, 1000) if gpu else (2, 128, 4, 400)
    labels = rng.integers(0, 1000, (batch, frames // 4), dtype=np.int32)
    return {"batches": [[normal(batch, frames, 80, 1), labels]], "layers": layers, "width": width}


@workload(cpu_steps=2, gpu_steps=10, tolerance=0.1, check_fall=True)
def dlrm_train(gpu: bool) -> Inputs:
    """A recommender: bags of embeddings, a few items being in most, and their pairwise products."""
    batch, tables, items = (16384, 16, 50_000) if gpu else (1024, 8, 5000)
    bags = (items * rng.random((tables, batch, 8)) ** 3).astype(np.int32)
    dense = normal(batch, 13)
    clicks = (dense[:, 0] + normal(batch) > 0).astype(np.float32)
    pairs = np.flatnonzero(np.tri(tables + 1, k=-1)).astype(np.int32)
    return {"batches": [[dense, bags, pairs, clicks]], "tables": tables, "items": items}


@workload(cpu_steps=2, gpu_steps=10, tolerance=0.1, check_fall=True)
def swin_train(gpu: bool) -> Inputs:
    """Attention in shifted windows of 7 x 7, with a learned bias and heads of 32."""
    batch, side, widths = (64, 224, (96, 192, 384)) if gpu else (4, 112, (64, 128))
    down, across = np.divmod(np.arange(49, dtype=np.int32), 7)
    offsets = (down[:, None] - down + 6) * 13 + across[:, None] - across + 6
    masks = []
    for stage in range(len(widths)):
        # A shifted window at an edge wraps around, and its parts must not see each other.
        length = side >> stage + 2
        wrapped = (np.arange(length) >= length - 3).reshape(-1, 7)
        part = (2 * wrapped[:, None, :, None] + wrapped[None, :, None, :]).reshape(-1, 1, 49)
        masks.append(np.where(part[..., None] == part[:, :, None], 0, -100).astype(np.float32))
    labels = rng.integers(0, 16, batch, dtype=np.int32)
    return {"batches": [[normal(batch, side, side, 3), offsets, masks, labels]], "widths": widths}
