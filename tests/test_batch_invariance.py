"""A row has the same bits alone and in any batch, and a token's logits in sampling and in scoring.

Each seed draws its own shapes and options. `WEIR_TEST_SEEDS=50` tries more of them.
"""

import os
from itertools import pairwise

import numpy as np
import pytest

import weir.core as mx
from switches import may_use_cooperative_matrices, on_metal, on_wgpu
from weir import nn

SEEDS = range(int(os.environ.get("WEIR_TEST_SEEDS", "2")))
KERNEL_DTYPES = ["float32", "float16", "bfloat16"]
FORMATS = [
    *(("affine", *pair) for pair in [(2, 32), (3, 128), (4, 64), (5, 32), (6, 64), (8, 128)]),
    ("mxfp4", 4, 32),
    ("mxfp8", 8, 32),
    ("nvfp4", 4, 16),
]
attention = mx.fast.scaled_dot_product_attention
every_dtype = pytest.mark.parametrize("name", [*KERNEL_DTYPES, "float64"])
every_kernel_dtype = pytest.mark.parametrize("name", KERNEL_DTYPES)


@pytest.fixture(autouse=True)
def _promised(device):
    if on_metal():
        pytest.skip("Metal compiles with fast math, and so may reorder sums")


def has_two_orders(dtype):
    """Whether a few rows are summed in plain arithmetic, and many by wgpu's matrix units."""
    return dtype.size == 2 and may_use_cooperative_matrices()


def skip_if_two_orders(dtype):
    if has_two_orders(dtype):
        pytest.skip("wgpu decodes in plain arithmetic, and prefills in its matrix units' order")


class Draw:
    """Random sizes, options and arrays of one dtype."""

    def __init__(self, name, *seed):
        self.dtype = getattr(mx, name)
        self.rng = np.random.default_rng([*seed, *name.encode()])

    def one_of(self, *options):
        return options[self.rng.integers(len(options))]

    def size(self, low, high, step=1):
        """A multiple of `step`. Every order of magnitude is as likely."""
        return max(1, round(low * (high / low) ** self.rng.random() / step)) * step

    def normal(self, *shape):
        return mx.array(self.rng.standard_normal(shape), self.dtype)

    def rows(self, *shape):
        """Contiguous rows, which may be part of a wider array, and start at any address."""
        before, after = self.one_of((0, 0), (0, 0), (0, 8), (1, 2))
        wider = self.normal(*shape[:-1], before + shape[-1] + after)
        return wider[..., before : before + shape[-1]]

    def check_product(self, function, x):
        """As `check_rows`. Of two orders, one is for up to 32 rows and the other for more."""
        if not has_two_orders(self.dtype):
            return self.check_rows(function, x)
        start = self.size(1, 30)
        assert_same_bits(function(x[start : start + 33]), function(x)[start : start + 33])
        return self.check_rows(function, x[: 32 * x.shape[-1] // x[0].size])

    def check_rows(self, function, *arrays):
        """Each run of rows must give what it gives as a part of all of them."""
        total, whole = len(arrays[0]), function(*arrays)
        mx.eval(whole)
        for count in {1, 2, self.size(3, 16), self.size(17, 64), self.size(1, total)}:
            start = int(self.rng.integers(max(1, total - count + 1)))
            part = slice(start, start + count)
            what = f"rows {start} to {part.stop} of {[array.shape for array in arrays]}"
            assert_same_bits(function(*(array[part] for array in arrays)), whole[part], what)


@pytest.fixture(params=SEEDS)
def draw(request, name):
    return Draw(name, request.param, *request.function.__name__.encode())


def assert_same_bits(got, expected, what=""):
    got, expected = (
        np.array(a.view(getattr(mx, f"uint{8 * a.itemsize}"))) for a in (got, expected)
    )
    np.testing.assert_array_equal(got, expected, what, strict=True)


# Products


@every_dtype
@pytest.mark.parametrize("transposed", [True, False], ids=["x@w.T", "x@w"])
def test_matmul(draw, transposed):
    k, n = draw.size(8, 3000, draw.one_of(1, 64)), draw.size(1, 200, draw.one_of(1, 8))
    w = draw.rows(n, k).T if transposed else draw.rows(k, n)
    x, bias = draw.rows(draw.size(66, 200), *draw.one_of((), (), (1,), (2,)), k), draw.normal(n)
    draw.check_product(draw.one_of(lambda x: x @ w, lambda x: mx.addmm(bias, x, w)), x)


@every_dtype
def test_matmul_of_a_batch_of_matrices(draw):
    batch, m, k, n = draw.size(3, 40), draw.size(1, 20), draw.size(4, 600), draw.size(1, 40)
    draw.check_rows(mx.matmul, draw.normal(batch, m, k), draw.normal(batch, k, n))


@every_dtype
def test_a_vector_is_a_row(draw):
    k = draw.size(50, 2000)
    x, w = draw.normal(9, k), draw.normal(draw.size(2, 100), k)
    assert_same_bits(x[4] @ w.T, (x @ w.T)[4])


def quantized(draw, form, transposed, *experts):
    """Packed weights, the options that go with them, and the length of the rows that they take."""
    options = dict(zip(("mode", "bits", "group_size"), form, strict=True))
    if transposed:
        shape = draw.size(1, 100, draw.one_of(1, 16)), draw.size(128, 1500, 128)
    else:
        shape = draw.size(8, 600, draw.one_of(1, 16)), 128
    parts = mx.quantize(draw.normal(*experts, *shape), **options)
    return parts, options | {"transpose": transposed}, shape[transposed]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("form", FORMATS, ids=lambda form: "-".join(map(str, form)))
def test_quantized_matmul(form, seed):
    place = FORMATS.index(form)
    draw = Draw(KERNEL_DTYPES[(seed + place) % 3], seed, place)
    parts, options, k = quantized(draw, form, draw.one_of(True, True, False))
    x = draw.rows(draw.size(66, 160), k)
    draw.check_product(lambda x: mx.quantized_matmul(x, *parts, **options), x)


def test_a_quantized_row_at_any_batch_size():
    draw = Draw("float32")
    parts, x = mx.quantize(draw.normal(256, 1024)), draw.normal(64, 1024)
    alone = mx.quantized_matmul(x[:1], *parts)
    for count in (2, 5, 9, 16, 32, 64):
        assert_same_bits(mx.quantized_matmul(x[:count], *parts)[:1], alone, f"{count} rows")


@every_kernel_dtype
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "quantized"])
def test_experts_ignore_other_tokens_and_their_order(draw, packed):
    experts, tokens, chosen = draw.size(2, 12), draw.size(40, 90), draw.one_of(1, 2, 3)
    if packed:
        parts, options, k = quantized(draw, draw.one_of(*FORMATS), True, experts)
    else:
        k, n = draw.size(16, 1000, draw.one_of(1, 64)), draw.size(1, 80, draw.one_of(1, 16))
        parts = [draw.one_of(draw.normal(experts, n, k).swapaxes(1, 2), draw.normal(experts, k, n))]
        options = {}

    def product(x, indices, **order):
        function = mx.gather_qmm if packed else mx.gather_mm
        return function(x, *parts, rhs_indices=indices, **options, **order)

    x = draw.normal(tokens, 1, 1, k)
    indices = mx.array(draw.rng.integers(experts, size=(tokens, chosen)), mx.uint32)
    draw.check_rows(product, x, indices)
    order = mx.argsort(indices.flatten())
    in_order = product(x[order // chosen, 0], indices.flatten()[order], sorted_indices=True)
    assert_same_bits(in_order, product(x, indices).flatten(0, 1)[order], "sorted by expert")


# Convolution


@every_dtype
@pytest.mark.parametrize("kind", ["plain", "grouped", "transposed", "depthwise", "stem", "head"])
def test_convolution(draw, kind):
    axes, taps, stride = draw.one_of(1, 2, 2), draw.one_of(1, 3, 3, 4), draw.one_of(1, 1, 2)
    inputs, outputs = (draw.size(1, 40, draw.one_of(1, 8)) for _ in "io")
    groups = draw.one_of(2, 8) if kind == "grouped" else 1
    if groups > 1:
        inputs, outputs = (draw.one_of(1, 4, 16) for _ in "io")
    if kind == "depthwise":
        groups, inputs, outputs = draw.size(8, 80), 1, 1
    if kind in ("stem", "head"):
        inputs, outputs = [draw.size(1, 7), 8 * draw.size(2, 12)][:: 1 if kind == "stem" else -1]
    pixels = [draw.size(4, 60 if axes == 1 else 9) for _ in range(axes)]
    x = draw.normal(draw.size(5, 40), *pixels, groups * inputs)
    w = draw.normal(groups * outputs, *[taps] * axes, inputs)
    function = getattr(mx, f"conv{'_transpose' * (kind == 'transposed')}{axes}d")
    draw.check_rows(lambda x: function(x, w, stride, taps // 2, groups=groups), x)


# Rows

REDUCTIONS = {
    "sum": lambda x: x.sum(-1),
    "var": lambda x: x.var(-1),
    "logsumexp": lambda x: mx.logsumexp(x, -1),
    "softmax": lambda x: mx.softmax(x, -1),
    "rms_norm": lambda x: mx.fast.rms_norm(x, None, 1e-5),
    "layer_norm": lambda x: mx.fast.layer_norm(x, None, None, 1e-5),
}
SCANS = {
    "cumsum": lambda x, axis: mx.cumsum(x, axis),
    "cumsum backwards": lambda x, axis: mx.cumsum(x, axis, reverse=True, inclusive=False),
    "cumprod": lambda x, axis: mx.cumprod(1 + x / 64, axis),
    "logcumsumexp": lambda x, axis: mx.logcumsumexp(x, axis),
}
# Kernels share out a few short rows, many of them, and long ones in different ways.
LENGTHS = {"short": (3, 250), "medium": (250, 8000), "long": (17000, 70000)}


def many_rows(draw, lengths):
    length = draw.size(*LENGTHS[lengths], draw.one_of(1, 8))
    count = max(3, draw.size(550_000, 700_000) // length)
    if draw.one_of(True, False, False):
        return draw.normal(length, count).T
    return draw.rows(count, length)


@every_dtype
@pytest.mark.parametrize("lengths", LENGTHS)
def test_reductions_of_rows(draw, lengths):
    draw.check_rows(REDUCTIONS[draw.one_of(*REDUCTIONS)], many_rows(draw, lengths))


def test_long_rows_among_enough_to_fill_a_gpu():
    """A row is then no longer shared out to fill it. Sums near 0 show any change of order."""
    draw = Draw("float32", 0)
    draw.check_rows(
        lambda x: (x - x.max(-1, keepdims=True) / 4096).sum(-1), draw.normal(130, 16500)
    )


@every_dtype
def test_reductions_of_a_middle_axis(draw):
    """Such as the weighted sum over a token's experts, and an image's pooled pixels."""
    length, width = draw.size(2, 600), draw.size(2, 300)
    x = draw.normal(max(3, 600_000 // (length * width)), length, width)
    functions = [lambda x: (x * x[:, :, :1]).sum(1), lambda x: mx.softmax(x, 1)]
    draw.check_rows(draw.one_of(*functions), x)


@every_dtype
def test_scans(draw):
    scan = SCANS[draw.one_of(*SCANS)]
    draw.check_rows(lambda x: scan(x, -1), many_rows(draw, draw.one_of(*LENGTHS)))
    draw.check_rows(lambda x: scan(x, 1), draw.normal(draw.size(3, 70), draw.size(9, 200), 24))


def test_a_scan_of_more_columns_than_a_gpu_has_threads():
    x = mx.random.normal((64, 70, 1024), key=mx.random.key(0))
    assert_same_bits(mx.cumsum(x[3:4], 1), mx.cumsum(x, 1)[3:4])


# Attention


def heads(draw, batch, queries, keys):
    """Queries, keys and values, and options for them."""
    kv_heads, gqa_ratio = draw.one_of(1, 2), draw.one_of(1, 3, 4, 8)
    head_dim, value_dim = draw.one_of((64, 64), (64, 64), (128, 128), (32, 32), (40, 24))
    q = draw.normal(batch, kv_heads * gqa_ratio, queries, head_dim)
    k, v = (draw.normal(batch, kv_heads, keys, width) for width in (head_dim, value_dim))
    sinks = draw.one_of(None, None, draw.normal(q.shape[1]))
    return q, k, v, {"scale": head_dim**-0.5, "sinks": sinks}


def as_mask(draw, seen):
    return draw.one_of(mx.array(seen), mx.array(np.where(seen, 0, -np.inf), draw.dtype))


@every_dtype
def test_attention_ignores_the_batch(draw):
    queries = draw.one_of(1, 1, 3, 20)
    *operands, options = heads(draw, draw.size(3, 60 // queries), queries, draw.size(20, 400))
    mask = draw.one_of(None, "causal")
    draw.check_rows(lambda *operands: attention(*operands, mask=mask, **options), *operands)


@every_dtype
@pytest.mark.parametrize("cached", [(1, 40), (200, 5000)], ids=["new", "after a long prompt"])
def test_decoding_equals_prefill_in_any_chunks(draw, cached):
    skip_if_two_orders(draw.dtype)
    cached = draw.size(*cached) - 1
    queries = draw.size(80, 250) if cached < 100 else draw.size(20, 50)
    q, k, v, options = heads(draw, 1, queries, cached + queries)
    options["window_size"] = draw.one_of(-1, -1, draw.size(5, cached + queries))
    whole = attention(q, k, v, mask="causal", **options)
    mx.eval(whole)
    cuts = {0, queries - 2, queries - 1, queries, *draw.rng.integers(queries, size=4).tolist()}
    for start, stop in pairwise(sorted(cuts)):
        chunk = q[:, :, start:stop], k[:, :, : cached + stop], v[:, :, : cached + stop]
        masks = {"causal": "causal"}
        masks["an array"] = as_mask(draw, np.tri(stop - start, cached + stop, cached + start, bool))
        if stop == start + 1:
            masks["none"] = None
        for kind, mask in masks.items():
            what = f"{start} to {stop} of {q.shape} at {k.shape}, mask {kind}, {options}"
            assert_same_bits(attention(*chunk, mask=mask, **options), whole[:, :, start:stop], what)


@every_dtype
@pytest.mark.parametrize("queries", [1, 40], ids=["decoding", "prefill"])
def test_masked_padding_changes_nothing(draw, queries):
    """Sequences of different lengths share a batch, each with padding on both of its sides."""
    lengths = [queries + draw.size(1, 1500 // queries + 150) for _ in range(3)]
    starts = [0, draw.size(1, 64), draw.size(1, 400)]
    keys = max(map(sum, zip(starts, lengths, strict=True))) + draw.one_of(0, 1, 130)
    q, k, v, options = heads(draw, 3, queries, keys)
    seen, alone = np.zeros((3, 1, queries, keys), bool), []
    for row, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        own = slice(start, start + length)
        seen[row, 0, :, own] = np.tri(queries, length, length - queries)
        operands = q[row], k[row, :, own] * 1, v[row, :, own] * 1
        alone.append(attention(*(a[None] for a in operands), mask="causal", **options))
    padded = attention(q, k, v, mask=as_mask(draw, seen), **options)
    assert_same_bits(padded, mx.concatenate(alone), f"{lengths} from {starts} of {k.shape}")


@every_dtype
def test_a_packed_document_has_the_bits_that_it_has_alone(draw):
    if on_wgpu():
        pytest.skip("on wgpu the queries of one call count their blocks from one key")
    ends = np.cumsum([draw.size(1, 200) for _ in range(4)]).tolist()
    q, k, v, options = heads(draw, 1, ends[-1], ends[-1])
    seen, alone = np.zeros((ends[-1], ends[-1]), bool), []
    for start, end in pairwise([0, *ends]):
        seen[start:end, start:end] = np.tri(end - start)
        alone.append(attention(*(a[:, :, start:end] for a in (q, k, v)), mask="causal", **options))
    packed = attention(q, k, v, mask=as_mask(draw, seen), **options)
    assert_same_bits(packed, mx.concatenate(alone, 2), f"{ends} of {q.shape}")


# A model


class Layer(nn.Module):
    """Grouped-query attention with RoPE and a KV cache, and a SwiGLU."""

    def __init__(self, width):
        super().__init__()
        self.q, self.o = nn.Linear(width, 256), nn.Linear(256, width, bias=False)
        self.k, self.v = (nn.Linear(width, 64, bias=False) for _ in "kv")
        self.gate, self.up = (nn.Linear(width, 192, bias=False) for _ in "gu")
        self.down, self.norm = nn.Linear(192, width, bias=False), nn.RMSNorm(width)

    def __call__(self, x, cache, offset):
        normed, rope, end = self.norm(x), nn.RoPE(64), offset + x.shape[1]
        q, k, v = (mx.unflatten(f(normed), 2, (-1, 64)) for f in (self.q, self.k, self.v))
        q, k, v = (a.swapaxes(1, 2) for a in (q, k, v))
        cache[0][:, :, offset:end], cache[1][:, :, offset:end] = rope(k, offset), v
        k, v = (part[:, :, :end] for part in cache)
        mixed = attention(rope(q, offset), k, v, scale=0.125, mask="causal")
        x = x + self.o(mixed.swapaxes(1, 2).flatten(2))
        normed = self.norm(x)
        return x + self.down(nn.silu(self.gate(normed)) * self.up(normed))


@every_kernel_dtype
@pytest.mark.parametrize("bits", [None, 4], ids=["dense", "4-bit"])
def test_sampling_sees_the_logits_of_scoring(name, bits):
    draw, length = Draw(name), 40
    skip_if_two_orders(draw.dtype)
    mx.random.seed(0)
    model = nn.Sequential(nn.Embedding(99, 128), Layer(128), Layer(128), nn.Linear(128, 99))
    model.set_dtype(draw.dtype)
    if bits:
        nn.quantize(model, bits=bits)
    embed, *layers, head = model.layers

    def logits(text, cuts):
        shape, parts = (len(text), 1, 64, 64), []
        caches = [[mx.zeros(shape, draw.dtype) for _ in "kv"] for _ in layers]
        for start, stop in pairwise(cuts):
            x = embed(text[:, start:stop])
            for layer, cache in zip(layers, caches, strict=True):
                x = layer(x, cache, start)
            parts.append(nn.log_softmax(head(x)))
            mx.eval(parts)
        return mx.concatenate(parts, 1)

    text = mx.array(draw.rng.integers(99, size=(3, length)))
    scored = logits(text, [0, length])
    assert_same_bits(logits(text[1:2], [0, 19, 32, 36, 37, 38, 39, length]), scored[1:2])
