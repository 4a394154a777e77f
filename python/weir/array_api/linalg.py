"""The standard's linear algebra extension. Other names are those of `weir.core.linalg`."""

from typing import Literal, NamedTuple

import weir.core as mx
from weir._native.linalg import _pinv, _qr_complete, _svd_reduced
from weir.array_api import _statistics
from weir.array_api._complex_linalg import as_complex, as_real, householder_qr
from weir.array_api._products import matmul, matrix_transpose, tensordot, vecdot
from weir.array_api._shared import Axes, axes_of, is_complex, names_of_core, promoted, standard

__all__ = [
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]

__getattr__ = names_of_core(__name__)


class Eigen(NamedTuple):
    eigenvalues: mx.array
    eigenvectors: mx.array


class QR(NamedTuple):
    Q: mx.array
    R: mx.array


class SignAndLog(NamedTuple):
    sign: mx.array
    logabsdet: mx.array


class SVD(NamedTuple):
    U: mx.array
    S: mx.array
    Vh: mx.array


def _matrix_shape(name: str, x: mx.array) -> tuple[int, int]:
    if x.ndim < 2:
        raise ValueError(f"[{name}] Takes matrices, not an array of shape {x.shape}.")
    return x.shape[-2], x.shape[-1]


def _side(name: str, x: mx.array) -> int:
    rows, columns = _matrix_shape(name, x)
    if rows != columns:
        raise ValueError(f"[{name}] Takes square matrices, not an array of shape {x.shape}.")
    return rows


@standard
def cholesky(x: mx.array, /, *, upper: bool = False) -> mx.array:
    """The triangular factor of Hermitian positive definite matrices."""
    if not is_complex(x):
        return mx.linalg.cholesky(x, upper)
    _side("cholesky", x)
    return as_complex(mx.linalg.cholesky(as_real(x), upper))


@standard
def cross(x1: mx.array, x2: mx.array, /, *, axis: int = -1) -> mx.array:
    """The cross products of the vectors along an axis."""
    return mx.linalg.cross(x1, x2, axis)


@standard
def det(x: mx.array, /) -> mx.array:
    """The determinant."""
    if not is_complex(x):
        return mx.linalg.det(x)
    sign, logabsdet = slogdet(x)
    return sign * mx.exp(logabsdet)


@standard
def slogdet(x: mx.array, /) -> SignAndLog:
    """The determinant's sign, and the logarithm of its magnitude."""
    if not is_complex(x):
        return SignAndLog(*mx.linalg.slogdet(x))
    side = _side("slogdet", x)
    pivots = diagonal(householder_qr(x, side)[1])
    # Each reflection has the determinant -1.
    return SignAndLog(mx.prod(-mx.sign(pivots), -1), mx.sum(mx.log(mx.abs(pivots)), -1))


def diagonal(x: mx.array, /, *, offset: int = 0) -> mx.array:
    """A diagonal of each matrix."""
    return mx.diagonal(x, offset, -2, -1)


def trace(x: mx.array, /, *, offset: int = 0, dtype: mx.Dtype | None = None) -> mx.array:
    """The sum of a diagonal of each matrix."""
    return _statistics.sum(diagonal(x, offset=offset), axis=-1, dtype=dtype)


@standard
def eig(x: mx.array, /) -> Eigen:
    """The eigenvalues, and the eigenvectors as columns, in complex64."""
    return Eigen(*mx.linalg.eig(x))


@standard
def eigvals(x: mx.array, /) -> mx.array:
    """The eigenvalues, in complex64."""
    return mx.linalg.eigvals(x)


@standard
def eigh(x: mx.array, /) -> Eigen:
    """The rising eigenvalues of Hermitian matrices, and their eigenvectors as columns."""
    return Eigen(*mx.linalg.eigh(x))


@standard
def eigvalsh(x: mx.array, /) -> mx.array:
    """The rising eigenvalues of Hermitian matrices."""
    return mx.linalg.eigvalsh(x)


@standard
def inv(x: mx.array, /) -> mx.array:
    """The inverse."""
    if not is_complex(x):
        return mx.linalg.inv(x)
    _side("inv", x)
    return as_complex(mx.linalg.inv(as_real(x)))


@standard
def solve(x1: mx.array, x2: mx.array, /) -> mx.array:
    """The `x` for which `x1 @ x` is `x2`, which is one vector or a stack of matrices."""
    a, b = promoted(x1, x2)
    if not is_complex(a):
        return mx.linalg.solve(a, b)
    if b.ndim == 1:
        return solve(a, b[:, None])[..., 0]
    if _side("solve", a) != _matrix_shape("solve", b)[0]:
        raise ValueError(f"[solve] Shapes {a.shape} and {b.shape} do not fit.")
    return as_complex(mx.linalg.solve(as_real(a), as_real(b)))


def matrix_norm(
    x: mx.array, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] = "fro"
) -> mx.array:
    """A norm of each matrix."""
    return mx.linalg.norm(x, ord, (-2, -1), keepdims).real


def vector_norm(
    x: mx.array, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2
) -> mx.array:
    """A norm of the elements along these axes, taken as one vector."""
    axes = axes_of("vector_norm", axis, x.ndim)
    kept = [each for each in range(x.ndim) if each not in axes]
    vectors = mx.flatten(mx.transpose(x, kept + axes)[..., None], len(kept))
    norms = mx.linalg.norm(mx.abs(vectors) if is_complex(x) else vectors, ord, -1)
    return mx.expand_dims(norms, axes) if keepdims else norms


def matrix_power(x: mx.array, n: int, /) -> mx.array:
    """`x` multiplied by itself `n` times, by repeated squaring. A negative `n` inverts it."""
    side = _side("matrix_power", x)
    if n < 0:
        x, n = inv(x), -n
    if n == 0:
        return mx.broadcast_to(mx.eye(side, dtype=x.dtype), x.shape)
    power = mx.asarray(x)
    for bit in f"{n:b}"[1:]:
        power = matmul(power, power)
        if bit == "1":
            power = matmul(power, x)
    return power


def _tolerance(x: mx.array, rtol: float | mx.array | None) -> mx.array:
    """The share of the largest singular value up to which others count as 0."""
    info = mx.finfo(x.dtype)
    return mx.asarray(max(x.shape[-2:]) * info.eps if rtol is None else rtol, info.dtype)


def matrix_rank(x: mx.array, /, *, rtol: float | mx.array | None = None) -> mx.array:
    """How many singular values exceed `rtol` times the largest."""
    values = svdvals(x)
    return mx.count_nonzero(values > _tolerance(x, rtol)[..., None] * values[..., :1], -1)


@standard
def pinv(x: mx.array, /, *, rtol: float | mx.array | None = None) -> mx.array:
    """The pseudo-inverse, with singular values up to `rtol` times the largest taken as 0."""
    _matrix_shape("pinv", x)
    if not is_complex(x):
        return _pinv(x, _tolerance(x, rtol))
    return as_complex(_pinv(as_real(x), _tolerance(x, rtol)))


def outer(x1: mx.array, x2: mx.array, /) -> mx.array:
    """The outer product of two vectors."""
    if x1.ndim != 1 or x2.ndim != 1:
        raise ValueError(f"[outer] Takes vectors, not arrays of shapes {x1.shape} and {x2.shape}.")
    return mx.outer(x1, x2)


@standard
def qr(x: mx.array, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QR:
    """Orthonormal columns Q and a triangular R. In the mode `"complete"`, Q is square."""
    if mode not in ("reduced", "complete"):
        raise ValueError(f"[qr] The mode is 'reduced' or 'complete', not {mode!r}.")
    m, n = _matrix_shape("qr", x)
    if is_complex(x):
        return QR(*householder_qr(x, m if mode == "complete" else min(m, n)))
    return QR(*(mx.linalg.qr(x) if mode == "reduced" else _qr_complete(x)))


@standard
def svd(x: mx.array, /, *, full_matrices: bool = True) -> SVD:
    """U, the falling singular values, and Vh. With `full_matrices`, U and Vh are square."""
    _matrix_shape("svd", x)
    return SVD(*(mx.linalg.svd(x) if full_matrices else _svd_reduced(x)))


def svdvals(x: mx.array, /) -> mx.array:
    """The falling singular values."""
    values: mx.array = mx.linalg.svd(x, compute_uv=False)
    return values
