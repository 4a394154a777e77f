"""Seeded random programs of ops, which can be run under any schedule."""

import math
import random

import numpy as np

import weir.core as mx

DTYPES = [mx.float32] * 5 + [mx.bfloat16, mx.float16, mx.int32]
LENGTHS = [1, 2, 3, 4, 6, 8, 17, 32, 48, 100, 256]
MAX_ELEMENTS = 200_000
OPS = []


def op(make):
    """`make(dice, a)` picks an op for the array `a`, and gives it as a function of `a` and `b`.

    `b` has the shape of `a` or broadcasts with it. An op that does not apply raises ValueError.
    """
    OPS.append(make)
    return make


def axis_of(dice, a):
    if a.ndim == 0:
        raise ValueError("no axis")
    return dice.randrange(a.ndim)


def slices_of(dice, a):
    def part(length):
        start = dice.randrange(length)
        choices = [slice(None), slice(start, None), slice(start + 1), slice(None, None, -1)]
        return dice.choice([*choices, slice(start, None, 2), slice(start, start + 1)])

    return tuple(part(length) for length in a.shape)


def places_in(dice, length):
    count = dice.choice([1, 5, 300])
    return np.array([dice.randrange(-length, length) for _ in range(count)], np.int32)


@op
def unary(dice, a):
    function = dice.choice([mx.tanh, mx.sigmoid, mx.abs, mx.negative, mx.erf, mx.sin, mx.square])
    return lambda a, b: function(a)


@op
def with_scalar(dice, a):
    factor, term = dice.uniform(-2, 2), dice.uniform(-1, 1)
    return lambda a, b: a * factor + term


@op
def binary(dice, a):
    return dice.choice([mx.add, mx.subtract, mx.multiply, mx.maximum, mx.minimum])


@op
def select(dice, a):
    return lambda a, b: mx.where(a > b, a, b / (1 + mx.abs(a)))


@op
def cast(dice, a):
    dtype = dice.choice(DTYPES)
    return lambda a, b: a.astype(dtype)


@op
def reduce(dice, a):
    function = dice.choice([mx.sum, mx.mean, mx.mean, mx.max, mx.min, mx.var, mx.logsumexp])
    axes = [axis for axis in range(a.ndim) if dice.random() < 0.4] or dice.choice([None, -1])
    keep = dice.random() < 0.7
    return lambda a, b: function(a, axes, keepdims=keep)


@op
def along_axis(dice, a):
    function = dice.choice([mx.softmax, mx.cumsum, mx.sort, mx.argmax])
    axis = axis_of(dice, a)
    return lambda a, b: function(a, axis=axis)


@op
def normalize(dice, a):
    return lambda a, b: mx.fast.layer_norm(a, None, None, 1e-3)


@op
def transpose(dice, a):
    axes = dice.sample(range(a.ndim), a.ndim)
    return lambda a, b: a.transpose(axes)


@op
def reshape(dice, a):
    shape, left = [], a.size
    for _ in range(dice.randrange(3)):
        shape.append(math.gcd(left, dice.choice(LENGTHS)))
        left //= shape[-1]
    shape.insert(dice.randint(0, len(shape)), left)
    return lambda a, b: a.reshape(shape)


@op
def broadcast(dice, a):
    shape = [dice.choice([1, 3]), *(dice.choice([1, 4]) if n == 1 else n for n in a.shape)]
    return lambda a, b: mx.broadcast_to(a, shape)


@op
def windows(dice, a):
    if a.size < 8:
        raise ValueError("too short")
    count = min(dice.choice([3, 40]), a.size - 6)
    return lambda a, b: mx.as_strided(a, (count, 6), (1, 1))


@op
def part(dice, a):
    index = slices_of(dice, a)
    return lambda a, b: a[index]


@op
def assign(dice, a):
    index, adds = slices_of(dice, a), dice.random() < 0.5

    def run(a, b):
        a, b = mx.array(a), mx.broadcast_to(b, a.shape).astype(a.dtype)
        a[index] = a[index] + b[index] if adds else b[index]
        return a

    return run


@op
def concatenate(dice, a):
    axis = axis_of(dice, a)
    return lambda a, b: mx.concatenate([a, mx.broadcast_to(b, a.shape), -a], axis)


@op
def gather(dice, a):
    axis = axis_of(dice, a)
    places = places_in(dice, a.shape[axis])
    return lambda a, b: mx.take(a, mx.array(places), axis)


@op
def scatter(dice, a):
    axis_of(dice, a)
    targets = places_in(dice, a.shape[0])
    return lambda a, b: a.at[mx.array(targets)].add(a[mx.array(targets[::-1].copy())])


@op
def product(dice, a):
    form = dice.randrange(3)

    def run(a, b):
        b = mx.broadcast_to(b, a.shape)
        a, b = (a.swapaxes(-1, -2), b) if form else (a, b.swapaxes(-1, -2))
        return mx.addmm(b[..., :1, :], a, b) if form == 2 else a @ b / a.shape[-1]

    return run


@op
def layer(dice, a):
    """A product or a convolution with new weights, and ops that may become its epilogue."""
    kind = dice.choice(["dense", "dense", "transposed", "quantized", "convolution", "depthwise"])
    if a.ndim < 2 or a.shape[-1] > 600 or not mx.issubdtype(a.dtype, mx.floating):
        raise ValueError("no short rows of floats")
    k, key = a.shape[-1], dice.randrange(1000)
    n = k if kind == "depthwise" or dice.random() < 0.5 else dice.choice([16, 50, 192, 300])
    if kind == "quantized" and k % 32:
        raise ValueError("no whole groups")
    taps = {"convolution": (3, k), "depthwise": (3, 1)}.get(kind, (k,))
    weights = np.random.default_rng(key).standard_normal((n, *taps), np.float32) / math.sqrt(k)
    activation = dice.choice([mx.tanh, mx.abs, lambda y: y * mx.sigmoid(y), lambda y: y])

    def run(a, b):
        w = mx.array(weights).astype(a.dtype)
        if kind == "quantized":
            y = mx.quantized_matmul(a, *mx.quantize(w, 32), group_size=32)
        elif w.ndim == 3:
            y = mx.conv1d(a.reshape(-1, *a.shape[-2:]), w, padding=1, groups=k // w.shape[2])
            y = y.reshape(*a.shape[:-1], n)
        else:
            y = a @ (w.T if kind == "transposed" else mx.contiguous(w.T))
        y = activation(y + w.flatten()[:n])
        return y + b if n == k else y

    return run


@op
def generate(dice, a):
    seed = dice.randrange(1000)
    if dice.random() < 0.5:
        return lambda a, b: a + mx.random.normal(a.shape, key=mx.random.key(seed))
    return lambda a, b: a * mx.arange(a.size).reshape(a.shape) / a.size


@op
def gradient(dice, a):
    if not mx.issubdtype(a.dtype, mx.floating):
        raise ValueError("no gradient")
    inner = dice.choice([other for other in OPS if other is not gradient])(dice, a)
    return mx.grad(lambda a, b: mx.sin(inner(a, b)).sum())


# These make the patterns that fusion works on.
OPS += [binary, binary, reduce, product, layer]


def broadcasts(a, b):
    return all(m == n or 1 in (m, n) for m, n in zip(a.shape[::-1], b.shape[::-1], strict=False))


class Program:
    def __init__(self, seed):
        dice, numbers = random.Random(seed), np.random.default_rng(seed)
        shape = [MAX_ELEMENTS, 2]
        while math.prod(shape) > MAX_ELEMENTS:
            shape = dice.choices(LENGTHS, k=dice.randint(1, 3))
        shapes = [shape, shape, shape[-1:], [*shape[:-1], 1]]
        self.data = [(numbers.standard_normal(s, np.float32), dice.choice(DTYPES)) for s in shapes]
        self.steps = []
        values = self.inputs()
        for _ in range(dice.randint(4, 30)):
            first = max(0, len(values) - 1 - int(dice.expovariate(0.5)))
            second = dice.choice([i for i, b in enumerate(values) if broadcasts(values[first], b)])
            try:
                function = dice.choice(OPS)(dice, values[first])
                result = function(values[first], values[second])
            except (ValueError, IndexError):
                continue
            if result.size <= MAX_ELEMENTS and values[second].size <= MAX_ELEMENTS:
                self.steps.append((function, first, second))
                values.append(result)
        self.outputs = sorted({len(values) - 1, *dice.choices(range(len(values)), k=3)})

    def inputs(self):
        return [mx.array(data).astype(dtype) for data, dtype in self.data]

    def run(self, values, after_step=lambda values: None):
        """Each value is dropped after its last use, so that plans may write over it."""
        last_use = {used: i for i, (_, *inputs) in enumerate(self.steps) for used in inputs}
        for index, (function, first, second) in enumerate(self.steps):
            values.append(function(values[first], values[second]))
            for used in {first, second} - set(self.outputs):
                if last_use[used] == index:
                    values[used] = None
            after_step([value for value in values if value is not None])
        return [values[index] for index in self.outputs]
