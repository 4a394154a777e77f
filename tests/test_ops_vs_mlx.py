"""Every op gives the values, dtype, shape and type of error that MLX gives."""

import inspect
import re

import pytest

from oracle import assert_same, library, plain, rows, scope
from switches import on_wgpu

DTYPES = "bool_ uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64"
DTYPES = [*DTYPES.split(), "complex64"]


def names(lib):
    """What the tables can use: the functions of `core`, and a few arrays."""
    mx, shared = lib.mx, scope(lib)
    return {
        **{name: getattr(mx, name) for name in dir(mx) if not name.startswith("_")},
        **{name: shared[name] for name in ("mx", "x", "p", "ids")},
        "slice": slice,
        "A": mx.array,
        "R": mx.random,
        "F": mx.fast,
        "s": mx.array(2.0),
        "v": mx.array([1.0, 2, 3]),
        "m": mx.arange(6.0).reshape(2, 3),
        "t": mx.arange(24.0).reshape(2, 3, 4),
        "h": mx.array([1, 2, 3], mx.float16),
        "i": mx.array([3, -1, 2]),
        "b": mx.array([True, False, True]),
        "c": mx.array([1 + 2j, -3j]),
        "odd": mx.array([mx.nan, mx.inf, -mx.inf, -0.0, 1.5]),
        "none": mx.zeros((0, 3)),
        "k": mx.random.key(7),
        "S": lambda *args, **kwargs: mx.fast.scaled_dot_product_attention(
            *args, scale=0.4, **kwargs
        ),
        "rope": lambda a, dims, traditional=False, base=100.0, offset=3, **kwargs: mx.fast.rope(
            a, dims, traditional=traditional, base=base, scale=0.5, offset=offset, **kwargs
        ),
        "put": lambda a, index, value: (a := mx.array(a), a.__setitem__(index, value))[0],
        "slope": lambda f, *a: mx.grad(lambda *a: mx.real(f(*a)).sum(), range(len(a)))(*a),
    }


def comparable(lib, value):
    if isinstance(value, list | tuple):
        return {type(value).__name__: [comparable(lib, item) for item in value]}
    if isinstance(value, lib.mx.array) and value.dtype == lib.mx.complex64:
        return {"complex": plain(lib, [lib.mx.real(value), lib.mx.imag(value)])}
    return plain(lib, value)


def outcome(lib, expression, dtype=None):
    visible = names(lib)
    if dtype:
        visible["a"] = lib.mx.array([[1.5, 2.5], [3.0, 1.25]]).astype(getattr(lib.mx, dtype))
    try:
        return comparable(lib, eval(expression, visible))
    except (ValueError, IndexError, TypeError, RuntimeError) as error:
        return error


def check(expression, dtype=None):
    mlx = library("mlx")
    with mlx.mx.stream(mlx.mx.cpu):
        want = outcome(mlx, expression, dtype)
    got = outcome(library("weir"), expression, dtype)
    if isinstance(want, Exception):
        assert isinstance(got, type(want)), f"{dtype}: MLX raises {want!r}"
    elif isinstance(got, Exception):
        got.add_note(f"for {dtype or 'the expression'}, which MLX takes")
        raise got
    else:
        assert_same(got, want, f"{dtype or 'result'}")


def cases(table):
    return [case.strip() for row in rows(table) for case in row.split(";")]


ELEMENTWISE = """
b + b; b - ~b; b * b; b // b; b % b; b ** ~b; maximum(b, ~b); i // 2; -i // 2; -i % 2; i % 0; i // 0
divmod(i, 2); divmod(-v, 2); v // 0; i[::2] ** -1; power(v, 2); power(h, 3); power(v, -0.5)
round(A([15, 25, -35]), -1); round(A([1.26, 2.5]), 1); round(odd); round(c * 1.3); m + v[:2]
sign(odd); isnan(odd); isinf(odd); isposinf(odd); isneginf(odd); isfinite(odd); isinf(c * inf)
maximum(odd, 0); logaddexp(odd, odd); nan_to_num(odd); nan_to_num(odd.astype(float16), 1, 2); exp(1)
power(2, v)
abs(-1); add(1, 2.5); A([1], uint8) << A([9], int64); A([-8]) >> 1; i & b; v > 2; v <= i
clip(v, None, None); clip(i, 0.5, None); clip(h, 0, 2); clip(v, 3, 1); clip(h, v, None)
where(v, 1, 2.0); where(b, h, 1); where(b, m, v[:2]); isclose(odd, odd); isclose(i, i + 1, atol=1)
isclose(odd, odd, equal_nan=True); isclose(odd, odd[::-1]); allclose(v, v + 1e-6); array_equal(v, m)
array_equal(i, i * 1.0); array_equal(odd, odd, equal_nan=True); depends(v, m); depends((v,), [m])
view(v, uint8); view(v, int64); view(s, uint8); view(s, int32); view(A([2, 0], uint8), bool_)
view(t, complex64); view(c, float16); view(view(t, int8), float32); view(m.T, int64)
contiguous(m.T); to_fp8(odd); to_fp8(x(500) * 100); to_fp8(x(500) / 50)
from_fp8(arange(256).astype(uint8), float32)
"""

CREATION = """
arange(5); arange(5.0); arange(1, 5, 0); arange(0, 5, 1.5, int32); arange(5, 0); arange(5, -4, -2)
arange(2**31, 2**31 + 2); arange(0, inf); arange(0, 1, inf); arange(0, nan); arange(5, step=2)
arange(stop=3); arange(3, None, 2); arange(0, 1, 0.1); arange(3, dtype=bool_)
arange(-2, 2, 1, uint8); linspace(0, 1); linspace(2, 1, 1); linspace(0, 1, 0); linspace(0, 1, -1)
linspace(0, 1, 4, False); linspace(0, 10, 4, dtype=int32); eye(2, 3, 1); eye(0); eye(-1)
eye(2, k=-5); identity(2, int8); tri(2, 3); tri(3, k=-1); tril(v); tril(t, 1); triu(t, -1)
zeros(2, None); zeros(-1); ones((2, 0)); full(2, 1); full(2, 1.5, int32); full((2, 3), v)
full(2, v); full(3, m); full(2, 300, uint8); full(2, 0.1, float64); full_like(i, 1.5)
full_like(h, v); zeros_like(v, int8); ones_like(b); hanning(6); hanning(1); hanning(-1); hamming(5)
bartlett(4); blackman(7); diag(v, 1); diag(v, -2); diag(m, 1); diag(t); diagonal(t, 1, 1, 2)
diagonal(t, -1, 2, 0); diagonal(v); diagonal(m, 5); diagonal(m, 0, 0, 0); diagonal(m, 0, 0, 3)
trace(t); trace(m, dtype=int32)
"""

REDUCTIONS = """
sum(t, (0, 2)); sum(t, (2, 0), True); sum(m, (0, 0)); sum(m, 2); sum(s); sum(s, 0); sum(b, ())
sum(none, 0); prod(none, 0); all(none, 0); any(none, 0); all(m, ()); max(none); max(none, 1)
min(t, 1); max(odd); mean(none, 0); mean(m, 2); mean(t, (0, 1)); count_nonzero(m, 0); minmax(m, 0)
argmax(none, 0); argmax(s); argmax(s, 0); argmax(m, keepdims=True); argmin(x(4, 5, 6), 1); argmax(b)
argmax(A([1, nan, 3, nan])); argmin(A([2, 1, 1])); var(v, ddof=3); var(v, correction=1)
std(t, (0, 2)); logsumexp(none, 0); logsumexp(odd[1:]); logsumexp(A([-inf, -inf])); logsumexp(s)
logsumexp(i); logsumexp(h); logsumexp(c); logsumexp(t, (0, 2)); softmax(s); softmax(m)
softmax(none); softmax(m, 3); softmax(m * 1000, -1); softmax(t, (0, 2)); median(none, 0); median(m)
median(odd); median(m, 3); median(s); median(x(3, 4, 5), (0, 2), True); cumsum(m); cumsum(s)
cumsum(m, 2); cumsum(t, 1, reverse=True, inclusive=False); cummax(odd[::-1])
cummax(i, inclusive=False); cummin(h, inclusive=False); cummin(b, inclusive=False); cumprod(m, 1)
logcumsumexp(v, inclusive=False); cumsum(v / 2, dtype=int32); diff(t * t, 2, 1); diff(v, 5)
diff(v, -1); diff(s); sort(s); sort(odd); sort(m, None); sort(m, 3); sort(x(3, 4, 2), 1)
argsort(ids(3, 4, 9), 0); sort(topk(x(3, 6), 2)); topk(i, 0); topk(i, 4); partition(i, 3)
partition(x(9), -4)[-4]; argpartition(x(9), 2)[2]; searchsorted(v, odd); searchsorted(v, s, "right")
searchsorted(m, v); searchsorted(v, v, "up"); searchsorted(zeros(0), v)
searchsorted(sort(ids(20, 99)), ids(22, 5, 9) - 1)
searchsorted(sort(ids(20, 64)), ids(22, 50), "right"); searchsorted(sort(odd), odd, "right")
unique(A([3, 1, 3, 2]), 5, True, True, True); unique(ids(5, 3, 4), 2, True, True, True)
unique(i, -1); unique(A([3, 1, 3]), 4, True, True, True, 9)
unique(A([nan, 1, nan]), 3, return_counts=True); unique(i, 0, True, True, True); unique(none, 2)
unique(none, 2, fill_value=1); unique(b, 2)
"""

SHAPES = """
reshape(m, (-1, -1)); reshape(none, (-1, 3)); reshape(none, (0, -1)); reshape(m, (-2, 3))
flatten(s); reshape(m.T, (-1, 3)); flatten(t, 2, 1); flatten(t, 1, 9); flatten(t, -9, 1)
unflatten(t, 2, (2, -1)); unflatten(t, 2, ()); squeeze(m, 0); squeeze(m[None], (0, 0))
squeeze(m, 5); squeeze(t[:1, :, :1]); expand_dims(m, (-1, 0)); expand_dims(m, (0, 0))
expand_dims(m, 4); transpose(t); transpose(m, (0,)); transpose(m, (0, 0)); transpose(m, (0, 2))
transpose(t, (-1, 0, 1)); swapaxes(m, 0, 2); flip(m, 3); moveaxis(t, 0, -1); matrix_transpose(v)
flip(t); flip(m, (0, 0)); atleast_3d(v); atleast_3d(m); atleast_2d(v, s); atleast_1d()
broadcast_arrays(v, s); broadcast_shapes(); broadcast_to(v, (2,)); broadcast_shapes((1, 2), (3, 1))
broadcast_to(1, (2,)); meshgrid(v, i[:2]); meshgrid(v, indexing="a"); meshgrid(m, v, h, sparse=True)
meshgrid(v, m, indexing="ij"); as_strided(v, (2, 2), (1, 1)); as_strided(v, (2,), (-1,), 2)
as_strided(m.T, (4,)); as_strided(m, strides=(1, 2)); split(v, 2); split(v, 0); split(t, 2, -1)
split(v, [1, 5]); split(v, [2, 1]); split(v, [-1]); split(v, []); split(v, 1, 2); split(none, 2)
unstack(t, axis=1); unstack(s); concatenate([]); concatenate([s, s]); concatenate([m, v], None)
concatenate([m, v]); concatenate([i, h]); stack([]); concatenate([m, none, m]); stack([v, i], -1)
stack([v, m]); stack([v], 3); repeat(m, 2); repeat(m, 0, 0); repeat(m, -1); repeat(t, 2, 1)
tile(v, (2, 1)); tile(m, 2); tile(v, -1); tile(v, 0); roll(m, 1); roll(m, (1, 1))
roll(m, -4, (0, 1)); roll(t, (1, 2), (1, 2)); roll(m, (1,), (0, 1)); roll(none, 1, 0); pad(m, 1)
pad(m, (1,)); pad(m, (0, 1)); pad(m, [(0, 1)]); pad(t, [(0, 1), (0, 0)]); pad(v, -1)
pad(m, [(2, 0), (1, 3)], constant_values=7); pad(m, 5, "reflect"); pad(m, 5, "symmetric"); pad(s, 1)
pad(m, (1, 2), "edge"); pad(v, 1, "wrap"); pad(i, 1, constant_values=1.5); pad(v[:1], 2, "reflect")
"""

INDEXING = """
t[1]; t[-1, ::-2]; t[..., 1:9]; t[None, :, None, -2]; v[-9::-1]; v[2:0:-1]; v[2:1]; s[None]; s[...]
t[0, 0, 0, 0]; t[..., ...]; v[v]; t[i % 2]; t[:, A([[0], [-1]]), i]; t[i % 2, :, i]; t[0, :, i]
t[:, 0, i]; t[A([0]), None, A([0])]; t[None, i % 2, i % 3]; t[i % 2, A([0, 1])]; t[A(1), 1:]
put(t, 1, 7); put(t, (0, 1), arange(4)); put(m, 0, ones((1, 1, 3))); put(m, 0, ones(2))
put(i, 0, 1.5); put(t, (..., slice(None, None, -2)), v[:2]); put(v, A([0, 0, -1]), v * 2)
put(m, (None, 1), v); put(t, (i % 2, slice(1, 3), i), x(3, 2))
put(t, (0, slice(None), A([1, 3])), x(3, 2)); put(v, b, v * 3); put(m, m > 1, 0); put(m, b[:2], v)
put(m, b, 1); put(m, b[1:], m * 2); put(m, A(True), 1); v.at[A([0, 0])].add(1)
v.at[:2].add(ones((1, 1, 2))); v.at[:2].add(v); i.at[0].add(1.5); v.at[A([0, 0])].divide(2)
v.at[A([1, 1])].multiply(v[1:]); b.at[A([1, 1])].add(True); m.at[1].subtract(v)
m.at[:, A([0, 0, 2])].maximum(v); m.at[::-1, 1].minimum(2); A([5], uint8).at[A([0])].subtract(1)
take(m, 1); take(t, -1, 1); take(m, A(1), 1); take(t, ids(3, 2, 2), 1); take(m, i); take(m, i, 3)
take(m, v); take_along_axis(m, A([[0]]), 1); take_along_axis(m, i, 1); take_along_axis(m, i, None)
take_along_axis(m[:1], A([[0], [1]]), 1); take_along_axis(t, ids(3, 2, 5, 1), 1)
take_along_axis(t, ids(2, 5, 3, 4), 0); take_along_axis(t, ids(2, 1, 3, 1), 0)
put_along_axis(m, A([[0]]), A(9), 1); put_along_axis(m, A([4]), s)
put_along_axis(t, ids(2, 1, 3, 1), x(4), 0); mx.slice(m, A([1]), (1,), (2, 2))
mx.slice(t, A([2, 1]), (2, 0), (1, 2, 2)); mx.slice(m, A([1]), (1,), (2,))
mx.slice(m, s, (1,), (2, 2)); mx.slice(m, A([1]), (1,), (2, 9))
slice_update(m, A([[9]]), A([1]), (1,)); slice_update(m, A([9]), A([1, 1]), (0, 1))
slice_update(t, x(1, 2, 2), A([2, 1]), (2, 0))
"""

PRODUCTS = """
v @ v; m @ v; v @ m.T; s @ v; i @ v; m @ m; none @ v; none.T @ none; t @ x(4, 2); t @ x(4); v @ t
m @ t; x(2, 3, 2, 4) @ x(2, 1, 4, 5); x(3, 2, 4) @ x(2, 1, 4, 5); x(2, 4) @ x(1, 1, 4, 5)
t @ x(3, 4, 2); addmm(v, m.T, m); addmm(s, v, v); addmm(v[:2], m, v); addmm(t, m, m.T)
addmm(x(2, 2, 2), m, m.T); addmm(x(3, 1), t, x(4, 2), 0.5, 2.0)
addmm(full((2, 2), nan), m, m.T, beta=0); addmm(x(2), t, x(4, 2)); inner(s, v); inner(t, x(2, 4))
vecdot(c, c); vecdot(m, m, 0); vecdot(m, v[:1]); outer(m, v); kron(v, m); kron(s, s)
tensordot(m, t); tensordot(m, m.T, 1); tensordot(t, m, [[1, 0], [1, 0]]); tensordot(m, v, 0)
tensordot(m, v, 3); tensordot(m, m, [[0]]); tensordot(m, m, -1); tensordot(m, m, [[0], [1]])
gather_mm(t, x(2, 4, 2), A([1]), A([0, 1, 1])); gather_mm(t, x(3, 4, 2), None, A([[0], [2], [1]]))
gather_mm(m, v, A([0, 0])); gather_mm(x(9, 1, 2, 4), x(3, 4, 5), None, ids(3, 9, 2))
gather_mm(t, x(4, 4, 2), ids(2, 11), full(11, 3))
slope(lambda a, b: gather_mm(a, b, None, ids(3, 9)), x(9, 1, 4), x(3, 4, 5)); gather_mm(m, m.T, v)
segmented_mm(m, m.T, A([[0, 1], [1, 3], [2, 2]])); segmented_mm(t, t, A([0, 1]))
block_masked_mm(m, m.T, 32, ones((2, 2)))
block_masked_mm(x(40, 70), x(70, 33), 32, x(2, 2), x(2, 3) > 0, x(3, 2))
hadamard_transform(x(2, 128)); hadamard_transform(x(3)); hadamard_transform(s)
hadamard_transform(i[:2]); hadamard_transform(h[:2]); hadamard_transform(x(12))
hadamard_transform(x(24), 1.0); hadamard_transform(x(2, 40)); hadamard_transform(x(28 * 64))
"""

RANDOM = """
R.key(2**33 + 1); R.key(-1); R.split(k, 3); R.split(k, 0); R.split(v); R.split(R.split(k))
[R.uniform(shape=(3,)), R.normal((2, 2)), R.randint(0, 9, (5,)), R.state[0]]; R.uniform(v, 5, key=k)
view(R.uniform(shape=(999,), key=k), uint32); view(R.uniform(-3, 7.3, (999,), key=k), uint32)
view(R.uniform(-3, 7.3, (999,), bfloat16, k), uint16); R.uniform(v, 5, (2, 3))
R.uniform(dtype=int32); R.normal((5,), float16); R.normal((3,), float64)
R.normal((3,), complex64, 1, 2); R.normal((), loc=v); R.normal((2, 3), loc=v, scale=2)
R.randint(-5, 5, (99,)); R.randint(0, 2**19, (3,), int64); R.randint(5, 0, (3,))
R.randint(0, 2, (9,), bool_); R.randint(0, 256, (9,), uint8); R.randint(0, i)
R.randint(0, 9, dtype=float32); R.bernoulli(); R.bernoulli(0.3, (99,)); R.bernoulli(p(4, 5))
R.bernoulli(1); R.bernoulli(v, (2,)); R.gumbel((9,)); R.laplace((9,), float16, 1, 2)
R.truncated_normal(-v, v); R.truncated_normal(-1, 2, (9,)); R.truncated_normal(1, -1, (2,))
R.permutation(9); R.permutation(t, 2); R.permutation(s); R.permutation(-1); R.categorical(x(9))
R.categorical(x(1, 9)); R.categorical(x(8, 9)); R.categorical(x(4, 3), 0, num_samples=5)
R.categorical(x(2, 9), shape=(4, 2)); R.categorical(m, 3); R.categorical(x(30), num_samples=50)
R.categorical(m, shape=(3,)); R.categorical(m, -1, (2,), 1); R.categorical(A([[-inf, 0, -inf]]))
R.multivariate_normal(v[:2], A([[2.0, 1], [1, 2]]), (5,)); R.multivariate_normal(m, diag(v), (4, 2))
R.multivariate_normal(v, m); vmap(lambda key: R.normal((2, 3), key=key))(R.split(k, 4))
vmap(R.split)(R.split(k))
"""

FAST = """
F.rms_norm(x(2, 3), v, 1e-5); F.rms_norm(h, None, 0.1); F.rms_norm(m, v[:2], 1e-5)
F.rms_norm(s, None, 1); F.layer_norm(x(2, 3), v, -v, 1e-5); F.layer_norm(m, None, v, 1e-5)
F.layer_norm(h, h, v, 1e-5); F.cross_entropy(x(2, 3, 5), ids(5, 2, 3)); F.cross_entropy(v, A(-1))
F.cross_entropy(h, A(0)).dtype == float32; F.cross_entropy(t, A([0, 1])); F.cross_entropy(m, v[:2])
rope(x(2, 3, 5, 8), 8); rope(x(2, 5, 8), 4, True); rope(m, 2)
[rope(t, 4), rope(t, 4, offset=4), rope(t, 4, True, offset=4), rope(t[:, 1:], 4)]; rope(t, 3)
rope(t, 6); rope(t, 4, base=None); rope(t, 4, base=None, freqs=v[:2]); rope(t, 4, freqs=v[:2])
rope(x(2, 3, 5, 4), 4, offset=A([1, 7])); rope(t, 2, offset=A(5)); rope(t, 4, offset=i)
rope(t, 4, offset=s); S(x(2, 4, 3, 8), x(2, 2, 5, 8), x(2, 2, 5, 6)); S(t, t, t)
S(x(1, 3, 2, 4), x(1, 2, 2, 4), x(1, 2, 2, 4))
S(x(1, 2, 3, 4), x(1, 1, 5, 4), x(1, 1, 5, 4), mask="causal"); S(*x(3, 1, 1, 2, 4), mask="other")
S(x(1, 1, 4, 4), *x(2, 1, 1, 2, 4), mask="causal")[:, :, 2:]
S(*x(3, 2, 2, 5, 4), mask=x(2, 1, 5, 5) > 0)
S(*x(3, 2, 2, 5, 4), mask=x(5, 5), sinks=x(2)); S(*x(3, 1, 2, 5, 4), mask="causal", window_size=2)
S(x(1, 2, 2, 4), *x(2, 1, 2, 5, 4), window_size=2); S(*x(3, 1, 2, 5, 4), window_size=0)
S(*x(3, 1, 1, 3, 4).astype(float16), mask=v); S(*x(3, 1, 2, 3, 4), sinks=v)
F.gated_delta_update(*x(2, 2, 3, 2, 4), x(2, 3, 4, 5), p(2, 3, 4), p(2, 3, 4))
F.gated_delta_update(*x(3, 2, 3, 1, 4), p(2, 3, 1, 4), p(2, 3, 1), x(2, 1, 4, 4), x(2, 3) > 0)
"""

# Where a function has a kink, or its argument is complex, the gradient is a convention.
CONVENTIONS = """
slope(maximum, v, v); slope(minimum, v, v); slope(abs, m); slope(max, A([1.0, 3, 3]))
slope(prod, m); slope(cumprod, A([2.0, 0, 3, 0])); slope(cummax, A([2.0, 2, 3, 0]))
slope(power, m, v + 1); slope(remainder, v * 3.3, s); slope(abs, c); slope(imag, c)
slope(lambda a: stack(unstack(a)[::-1]) * x(11, 2), x(11, 2)); slope(exp, c)
slope(multiply, c, c * 1j); slope(matmul, c, c * 2j)
slope(lambda a, u: a.at[A([0, 0])].maximum(u), v, v[1:])
slope(lambda a, u: put_along_axis(a, A([2, 0]), u), v, ones(2))
"""

TABLES = ELEMENTWISE, CREATION, REDUCTIONS, SHAPES, INDEXING, PRODUCTS, RANDOM, FAST, CONVENTIONS


@pytest.mark.parametrize("expression", cases("".join(TABLES)))
def test_expression(device, expression):
    check(expression)


UNARY = """
abs arccos arccosh arcsin arcsinh arctan arctanh ceil floor trunc round conj cos cosh degrees
radians erf erfinv exp expm1 imag real isnan isinf isfinite log log2 log10 log1p logical_not
negative positive reciprocal rsqrt sqrt sigmoid sign sin sinh square tan tanh bitwise_invert sum
prod max min all mean median var std cumsum cumprod cummax logcumsumexp argmax argmin sort argsort
trace diff count_nonzero to_fp8 from_fp8 tril
"""
BINARY = """
add subtract multiply divide floor_divide remainder power maximum minimum arctan2 logaddexp less
equal greater_equal bitwise_and bitwise_xor left_shift right_shift logical_or logical_xor matmul
inner outer kron vecdot isclose
"""


@pytest.mark.parametrize(
    "call",
    [f"{name}(a)" for name in UNARY.split()] + [f"{name}(a, a.T)" for name in BINARY.split()],
)
def test_every_dtype(device, call):
    for dtype in DTYPES:
        if dtype != "float64" or not on_wgpu():
            check(call, dtype)


def parameters(signature):
    """The names in a signature's text, with the marks `/` and `*`."""
    text = signature[signature.index("(") + 1 :].split(") ->")[0]
    while (bare := re.sub(r"\[[^\[\]]*\]", "", text)) != text:
        text = bare
    return [re.split("[:=)]", part)[0].strip() for part in text.split(",")]


def test_signatures():
    ours, theirs = library("weir").mx, library("mlx").mx
    compared = 0
    for module, oracle in [(ours, theirs), (ours.random, theirs.random), (ours.fast, theirs.fast)]:
        for name, function in inspect.getmembers(module, inspect.isbuiltin):
            signatures = getattr(getattr(oracle, name, None), "__nb_signature__", ())
            if signatures and "stream:" in signatures[0][0]:
                assert parameters(function.__text_signature__) == parameters(signatures[0][0]), name
                compared += 1
    assert compared > 200
