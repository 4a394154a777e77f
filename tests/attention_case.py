"""A call of attention with random operands, and its results in float64."""

from dataclasses import dataclass

import numpy as np

import weir.core as mx

attention = mx.fast.scaled_dot_product_attention
TOLERANCES = {"float64": 1e-10, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.5e-2}


def wide(array):
    return np.array(array if array.dtype == mx.float64 else array.astype(mx.float32), np.float64)


def assert_close(got, expected, tolerance):
    assert got.shape == expected.shape
    bound = tolerance * max(1, np.abs(expected).max(initial=0))
    np.testing.assert_allclose(wide(got), expected, rtol=0, atol=bound)


def assert_same_bits(first, second):
    for a, b in zip(first, second, strict=True):
        assert wide(a).tobytes() == wide(b).tobytes()


@dataclass
class Case:
    queries: int
    keys: int
    batch: int = 2
    heads: int = 2
    groups: int = 2
    width: int = 64
    value_width: int = 64
    dtype: str = "float32"
    mask: str | None = None
    window: int = -1
    sinks: bool = False
    scale: float | None = None

    def __post_init__(self):
        self.scale = self.width**-0.5 if self.scale is None else self.scale

    def __str__(self):
        return "-".join(str(value) for name, value in vars(self).items() if name != "scale")

    def draw(self, rng):
        """Set the mask, and give q, k, v, the sinks and a cotangent."""
        dtype = getattr(mx, self.dtype)
        self.given = self.mask
        if self.mask == "bools":
            allowed = rng.random((self.batch, 1, self.queries, self.keys)) < 0.6
            allowed[0, :, 0] = False
            self.given = mx.array(allowed)
        elif self.mask in ("band", "documents"):
            own, key = np.ogrid[self.keys - self.queries : self.keys, : self.keys]
            near = own - key < 45 if self.mask == "band" else own // 83 == key // 83
            self.given = mx.array(near & (key <= own))
        elif self.mask == "numbers":
            added = rng.standard_normal((self.heads, self.queries, self.keys))
            added[0, :, : self.keys // 2] = -np.inf
            added[1, 0] = -np.inf
            self.given = mx.array(added, dtype)
        shapes = [
            (self.batch, self.heads, self.queries, self.width),
            (self.batch, self.groups, self.keys, self.width),
            (self.batch, self.groups, self.keys, self.value_width),
            (self.heads,),
            (self.batch, self.heads, self.queries, self.value_width),
        ]
        return [mx.array(rng.standard_normal(shape), dtype) for shape in shapes]

    def attend(self, q, k, v, sinks):
        options = {"mask": self.given, "sinks": sinks if self.sinks else None}
        return attention(q, k, v, scale=self.scale, window_size=self.window, **options)

    def run(self, *arrays):
        outputs, gradients = mx.vjp(self.attend, arrays[:4], arrays[4:])
        return [*outputs, *gradients]

    def reference(self, q, k, v, sinks, cotangent):
        """What `run` gives, for arrays of NumPy."""
        sharers, scale = self.heads // self.groups, self.scale
        k, v = k.repeat(sharers, 1), v.repeat(sharers, 1)
        scores = scale * q @ k.swapaxes(2, 3)
        behind = np.arange(self.keys - self.queries, self.keys)[:, None] - np.arange(self.keys)
        seen = (behind < self.window) | (self.window < 0)
        if self.mask == "causal":
            seen = seen & (behind >= 0)
        elif self.mask in ("bools", "band", "documents"):
            seen = seen & np.array(self.given)
        elif self.mask == "numbers":
            scores = scores + wide(self.given)
        scores = np.where(seen, scores, -np.inf)
        sinks = sinks[:, None, None] if self.sinks else -np.inf
        largest = np.maximum(scores.max(-1, keepdims=True, initial=-1e300), sinks)
        weights, sunk = np.exp(scores - largest), np.exp(sinks - largest)
        # A query that sees no key has no weights, and so gives zeros.
        total = np.maximum(weights.sum(-1, keepdims=True) + sunk, 1)
        weights, out = weights / total, weights / total @ v
        mean = (cotangent * out).sum(-1, keepdims=True)
        pulls = scale * weights * (cotangent @ v.swapaxes(2, 3) - mean)

        def by_group(left, right):
            each = left.swapaxes(2, 3) @ right
            return each.reshape(self.batch, self.groups, sharers, *each.shape[2:]).sum(2)

        of_sinks = -(sunk / total * mean).sum((0, 2, 3))
        self.of_scores = pulls / scale
        return [out, pulls @ k, by_group(pulls, q), by_group(weights, cotangent), of_sinks]
