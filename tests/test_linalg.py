"""Factorizations, checked by what defines them, and Fourier transforms against NumPy."""

import numpy as np
import pytest

import weir.core as mx
from cases import assert_close, to_weir
from oracle import check_against_mlx, rows
from switches import switched

SQUARE = pytest.mark.parametrize("shape", [(1, 1), (4, 4), (2, 3, 9, 9)], ids=str)
ANY = pytest.mark.parametrize("shape", [(4, 4), (2, 7, 3), (3, 7)], ids=str)
TOLERANCE = 2e-4


def flipped(a):
    return a.swapaxes(-1, -2)


def positive_definite(rng, shape):
    root = rng.standard_normal(shape)
    return root @ flipped(root) + shape[-1] * np.eye(shape[-1])


@SQUARE
def test_inverses_and_solutions(device, rng, shape):
    a, b = positive_definite(rng, shape) + rng.random(shape), rng.random((*shape[:-1], 2))
    for got, want in [
        (mx.linalg.inv(to_weir(a)), np.linalg.inv(a)),
        (mx.linalg.solve(to_weir(a), to_weir(b)), np.linalg.solve(a, b)),
        (mx.linalg.tri_inv(to_weir(np.tril(a))), np.linalg.inv(np.tril(a))),
        (
            mx.linalg.solve_triangular(to_weir(np.triu(a)), to_weir(b), upper=True),
            np.linalg.solve(np.triu(a), b),
        ),
    ]:
        assert_close(got, want, TOLERANCE)


@SQUARE
def test_symmetric_factorizations(device, rng, shape):
    a = positive_definite(rng, shape)
    lower = mx.linalg.cholesky(to_weir(a))
    assert_close(lower, np.linalg.cholesky(a), TOLERANCE)
    assert_close(mx.linalg.cholesky_inv(lower), np.linalg.inv(a), TOLERANCE)
    values, vectors = mx.linalg.eigh(to_weir(a))
    assert_close(values, np.linalg.eigvalsh(a), TOLERANCE)
    assert_close(vectors * values[..., None, :] @ flipped(vectors), a, TOLERANCE)


@SQUARE
def test_general_square_factorizations(device, rng, shape):
    a = rng.standard_normal(shape)
    order, lower, upper = mx.linalg.lu(to_weir(a))
    assert_close(mx.take_along_axis(lower @ upper, order[..., None], -2), a, TOLERANCE)
    values, vectors = mx.linalg.eig(to_weir(a))
    assert_close(vectors * values[..., None, :], a @ np.array(vectors), TOLERANCE)
    assert_close(values.sum(-1).real, np.trace(a, axis1=-2, axis2=-1), TOLERANCE)


@ANY
def test_rectangular_factorizations(device, rng, shape):
    a, rank = rng.standard_normal(shape), min(shape[-2:])
    q, r = mx.linalg.qr(to_weir(a))
    assert_close(q @ mx.triu(r), a, TOLERANCE)
    assert_close(flipped(q) @ q, np.broadcast_to(np.eye(rank), (*shape[:-2], rank, rank)))
    u, s, vt = mx.linalg.svd(to_weir(a))
    assert_close(s, np.linalg.svd(a, compute_uv=False), TOLERANCE)
    assert_close(u[..., :rank] * s[..., None, :] @ vt[..., :rank, :], a, TOLERANCE)
    assert_close(mx.linalg.pinv(to_weir(a)), np.linalg.pinv(a), TOLERANCE)


@pytest.mark.parametrize("order", [None, "fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf])
def test_matrix_norms(device, rng, order):
    a = rng.standard_normal((2, 4, 3))
    assert_close(mx.linalg.norm(to_weir(a), order, (1, 2)), np.linalg.norm(a, order, (1, 2)))


def test_cholesky_of_an_indefinite_matrix_raises(device):
    with pytest.raises((ValueError, RuntimeError), match="positive"):
        mx.linalg.cholesky(mx.array([[1.0, 2.0], [2.0, 1.0]])).tolist()


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft"])
@pytest.mark.parametrize("norm", ["backward", "ortho", "forward"])
def test_fourier_transforms(device, rng, name, norm):
    a = rng.standard_normal((3, 7, 8))
    for suffix, arguments in [("", ()), ("", (5, 1)), ("2", ()), ("n", ((4, 9), (2, 0)))]:
        got = getattr(mx.fft, name + suffix)(to_weir(a), *arguments, norm=norm)
        assert_close(got, getattr(np.fft, name + suffix)(a, *arguments, norm=norm), note=suffix)


def adjoint(a):
    return flipped(a).conj()


def awkward_matrices(rng, height, width):
    """Matrices on which iterations stall, or lose their accuracy."""
    plain, identity = rng.standard_normal((height, width)), np.eye(height, width)
    return {
        "plain": plain,
        "zeros": 0 * plain,
        "ones": np.ones_like(plain),
        "identity": identity,
        "shift": np.eye(height, width, 1),
        "cycle": np.roll(identity, 1, 0),
        "defective": identity + np.eye(height, width, -1),
        "low rank": plain[:, :2] @ plain[:, :2].T @ plain,
        "sparse": plain.round() * (rng.random(plain.shape) < 0.2),
        "checkered": np.add.outer(np.arange(height), np.arange(width)) % 3 * 1.0,
        "one-hot": np.eye(5)[rng.integers(0, 5, height)] @ np.eye(5)[rng.integers(0, 5, width)].T,
        "graded": plain * np.logspace(0, -30, width),
    }


@pytest.mark.parametrize(
    "shape", [(2, 2), (5, 5), (37, 37), (101, 101), (70, 35), (3, 21), (33, 70)], ids=str
)
@pytest.mark.parametrize("scale", [1, 1e-200, 1e200, 0.6 + 0.8j])
def test_awkward_matrices(device, rng, shape, scale):
    is_complex, rank = isinstance(scale, complex), min(shape)
    dtype, tolerance = ("complex64", 1e-5) if is_complex else ("float64", 1e-12)
    for name, a in awkward_matrices(rng, *shape).items():
        a = a * np.exp(1j * rng.random(shape)) if is_complex else a
        size, given = abs(scale), to_weir(a * abs(scale), dtype)

        def check(got, want, name=name, tolerance=tolerance):
            np.testing.assert_allclose(
                got, want, 0, tolerance * max(1, abs(want).max()), True, name
            )

        u, s, vt = map(np.array, mx.linalg.svd(given))
        check(s / size, np.linalg.svd(a, compute_uv=False))
        check(np.array(mx.linalg.svd(given, False)) / size, s / size)
        check(u[:, :rank] * (s / size) @ vt[:rank], a)
        check(adjoint(u) @ u, np.eye(shape[0]))
        check(adjoint(vt) @ vt, np.eye(shape[1]))
        if not is_complex:
            q, r = map(np.array, mx.linalg.qr(given))
            check(q @ np.triu(r / size), a)
            check(q.T @ q, np.eye(rank))
            order, lower, upper = map(np.array, mx.linalg.lu(given))
            check(lower[order] @ (upper / size), a)
        if shape[0] == shape[1]:
            for half in "LU":
                values, vectors = map(np.array, mx.linalg.eigh(given, half))
                want, bases = np.linalg.eigh(a, half)
                check(values / size, want)
                check(vectors * (values / size) @ adjoint(vectors), bases * want @ adjoint(bases))
            values, vectors = map(np.array, mx.linalg.eig(to_weir(a, dtype)))
            check(vectors * values, a @ vectors, tolerance=1e-5)
            check(np.linalg.norm(vectors, axis=0), np.ones(rank), tolerance=1e-5)


@pytest.mark.parametrize(
    ("shape", "scale"),
    [((7, 7), 1e-30), ((30, 30), 1e30), ((260, 260), 1), ((420, 130), 1e30), ((100, 310), 1e-30)],
)
def test_awkward_matrices_in_float32(device, rng, shape, scale):
    rank, matrices = min(shape), awkward_matrices(rng, *shape)
    plain = matrices["plain"]
    matrices["nearly dependent"] = plain[:, :1] + 3e-4 * plain
    matrices["leading zeros"] = np.diag(np.arange(shape[0]) > rank // 2) @ np.triu(plain)
    for name, a in matrices.items():
        a = a / max(np.linalg.norm(a, 2), 1)
        given = to_weir(a * scale)

        def wide(*arrays):
            return [np.array(array).astype(np.float64) for array in arrays]

        def check(got, want, name=name):
            np.testing.assert_allclose(got, want, 0, 2e-5, err_msg=name)

        u, s, vt, values = wide(*mx.linalg.svd(given), mx.linalg.svd(given, False))
        check([s / scale, values / scale], [np.linalg.svd(a, compute_uv=False)] * 2)
        check(u[:, :rank] * (s / scale) @ vt[:rank], a)
        q, r, order, lower, upper = wide(*mx.linalg.qr(given), *mx.linalg.lu(given))
        assert np.linalg.norm(q @ np.triu(r / scale) - a) <= 5e-5 * np.linalg.norm(a), name
        check(lower[order.astype(int)] @ (upper / scale), a)
        square = np.tril(a[:rank, :rank]) + np.tril(a[:rank, :rank], -1).T
        w, v = wide(*mx.linalg.eigh(given[:rank, :rank]))
        check(v * (w / scale) @ v.T, square)
        for basis in u, vt, q, v:
            check(basis.T @ basis, np.eye(basis.shape[1]))


@pytest.mark.parametrize("shape", [(300, 300), (400, 250), (250, 400)])
def test_lu_with_subnormal_pivots(device, rng, shape):
    a = rng.standard_normal((shape[0], 3)) @ rng.standard_normal((3, shape[1]))
    order, lower, upper = map(np.array, mx.linalg.lu(to_weir(a * 1e-33)))
    np.testing.assert_allclose(lower[order] @ (upper.astype(np.float64) / 1e-33), a, 0, 1e-4)


def test_qr_of_numbers_near_the_least(rng):
    a = (1e-37 * rng.standard_normal((9, 6))).astype(np.float32)
    q, r = (np.array(part).astype(float) for part in mx.linalg.qr(mx.array(a), stream=mx.cpu))
    np.testing.assert_allclose(q @ r, a, 0, 1e-42)


def test_eigenvectors_of_sparse_matrices(rng):
    """Their eigenvalues of 0 are defective, and rounding turns some into complex pairs."""
    a = rng.standard_normal((600, 17, 17)).round() * (rng.random((600, 17, 17)) < 0.2)
    values, vectors = map(np.array, mx.linalg.eig(to_weir(a)))
    np.testing.assert_allclose(vectors * values[:, None], a @ vectors, 0, 1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_repeated_rows_and_columns_lose_no_value(device, rng, dtype):
    """Divide and conquer leaves the values of such matrices out of order."""
    left, right = np.eye(4)[rng.integers(0, 4, (2, 40, 45))]
    a = left @ flipped(right)
    u, s, vt = map(np.array, mx.linalg.svd(to_weir(a, dtype)))
    np.testing.assert_allclose(s, np.linalg.svd(a, compute_uv=False), 0, 2e-4)
    np.testing.assert_allclose(u * s[:, None] @ vt, a, 0, 2e-4)
    values = mx.linalg.eigh(to_weir(a + flipped(a), dtype))[0]
    np.testing.assert_allclose(values, np.linalg.eigvalsh(a + flipped(a)), 0, 2e-4)


@pytest.mark.parametrize("roots", [1e5 * np.arange(1, 5), 1e-3 * np.arange(1, 9)])
def test_eigenvalues_of_a_badly_scaled_matrix(roots):
    companion = np.eye(len(roots), k=-1)
    companion[0] = -np.poly(roots)[1:]
    values, vectors = map(np.array, mx.linalg.eig(to_weir(companion, "float64")))
    np.testing.assert_allclose(np.sort(values), roots, 1e-6)
    np.testing.assert_allclose(vectors[:-1], vectors[1:] * values, 1e-5)


def test_singular_values_that_repeat_beside_zeros(device, rng):
    """Divide and conquer meets flat secular equations here."""
    u, _, vt = np.linalg.svd(rng.standard_normal((8, 100, 100)))
    a = u * rng.integers(0, 3, (8, 1, 100)) @ vt
    u, s, vt = map(np.array, mx.linalg.svd(to_weir(a, "float64")))
    np.testing.assert_allclose(u * s[:, None] @ vt, a, 0, 1e-12)
    assert (np.diff(s) <= 0).all()


@pytest.mark.parametrize("shape", [(16400, 2, 3), (5, 40, 40), (2, 256, 270)], ids=str)
def test_spectra_of_batches(device, rng, shape):
    a = rng.standard_normal(shape)
    square, given = a @ flipped(a), to_weir(a, "float64")
    assert_close(mx.linalg.svd(given, False), np.linalg.svd(a, compute_uv=False), 1e-10)
    assert_close(mx.linalg.pinv(given), np.linalg.pinv(a), 1e-8)
    assert_close(mx.linalg.eigvalsh(to_weir(square, "float64")), np.linalg.eigvalsh(square), 1e-10)


@pytest.mark.parametrize("shape", [(2, 200, 200), (16, 180, 180)], ids=str)
def test_batches_of_matrices_too_large_for_shared_memory(device, rng, shape):
    a = positive_definite(rng, shape)
    given, b = to_weir(a, "float64"), rng.standard_normal((*shape[:2], 3))
    lower, right = mx.linalg.cholesky(given), to_weir(b, "float64")
    assert_close(lower, np.linalg.cholesky(a), 1e-10)
    assert_close(mx.linalg.solve(given, right), np.linalg.solve(a, b), 1e-10)
    assert_close(lower @ mx.linalg.solve_triangular(lower, right), b, 1e-10)
    assert_close(mx.matmul(*mx.linalg.qr(given)), a, 1e-10)
    given[1, 120] = given[1, :, 120] = 0
    for name in ["inv", "tri_inv", "cholesky"]:
        with pytest.raises(RuntimeError, match="(pivot|row) 120 "):
            mx.eval(getattr(mx.linalg, name)(given))


@pytest.mark.parametrize("side", [0, 1, 2, 3, 4, 35, 99])
def test_determinants_and_large_systems(device, rng, side):
    a = rng.standard_normal((3, side, side))
    given, square = to_weir(a, "float64"), a @ flipped(a) + np.eye(side)
    assert_close(mx.linalg.det(given), np.linalg.det(a), 1e-10)
    assert_close(mx.stack(mx.linalg.slogdet(to_weir(a))), np.stack(np.linalg.slogdet(a)), TOLERANCE)
    assert_close(mx.linalg.inv(given), np.linalg.inv(a), 1e-10)
    assert_close(mx.linalg.solve(given[0], given), np.linalg.solve(a[0], a), 1e-10)
    upper = mx.linalg.cholesky(to_weir(np.triu(square), "float64"), upper=True)
    assert_close(upper, flipped(np.linalg.cholesky(square)), 1e-10)
    assert_close(mx.linalg.cholesky_inv(upper, upper=True), np.linalg.inv(square), 1e-10)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((260, 260), "float32"), ((150, 150), "float64"), ((40, 9, 9), "float64")]
)
def test_factorizations_do_not_depend_on_threads(rng, shape, dtype):
    a = to_weir(positive_definite(rng, shape) + rng.random(shape), dtype)
    names = "cholesky inv lu qr svd eig eigh".split()

    def results(threads):
        with mx.stream(mx.cpu), switched(threads=threads):
            found = [getattr(mx.linalg, name)(a) for name in names]
            found += [mx.fft.irfft(mx.fft.rfft(mx.tile(a.astype(mx.float32), 3)))]
            return [np.array(part).tobytes() for parts in found for part in parts]

    assert results(1) == results(3)


def test_fourier_transforms_of_many_signals(device, rng):
    a = rng.standard_normal((700, 50))
    for name in ["fft", "rfft", "irfft"]:
        assert_close(getattr(mx.fft, name)(to_weir(a)), getattr(np.fft, name)(a), note=name)


@pytest.mark.parametrize("length", [1, 2, 3, 31, 37, 74, 143, 256, 420, 1009, 8192, 70_001])
def test_fourier_transforms_of_each_kind_of_length(device, rng, length):
    a = rng.standard_normal((35 if length < 500 else 2, length, 2)).astype(np.float32) @ [1, 1j]
    for name in ["fft", "ifft", "rfft", "irfft"]:
        given = a.real if name == "rfft" else a
        transform = getattr(mx.fft, name)
        got = np.array(transform(mx.array(given), length))
        expected = getattr(np.fft, name)(given, length)
        assert np.linalg.norm(got - expected) < 2e-6 * np.linalg.norm(expected), name
        if device == mx.cpu:
            assert np.array(transform(mx.array(given[1]), length)).tobytes() == got[1].tobytes()


def test_a_batch_fails_with_its_first_error(device):
    a = np.tile(np.eye(8), (500, 1, 1))
    a[249, 5, 5], a[250:, 2, 2] = 0, 0
    with pytest.raises(RuntimeError, match="pivot 5 is 0"):
        mx.linalg.inv(to_weir(a)).tolist()


@pytest.mark.parametrize("side", [5, 250])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_values_that_are_not_finite(device, bad, side):
    a = mx.full((side, side), bad)
    for name in ["svd", "pinv", "eig", "eigvals", "eigh", "eigvalsh"]:
        with pytest.raises(RuntimeError, match="NaN or infinity"):
            mx.eval(getattr(mx.linalg, name)(a))
    for result in [mx.linalg.inv(a), mx.linalg.cholesky(a), mx.linalg.det(a), mx.linalg.qr(a)[1]]:
        assert mx.isnan(result).any()
    assert not mx.isfinite(mx.fft.irfft(mx.fft.rfft(a))).any()


@pytest.mark.parametrize("side", [5, 250])
@pytest.mark.parametrize("place", [(0, 0), (-1, -1), (3, 1), (slice(None), 2)], ids=str)
def test_a_nan_reaches_the_determinant_and_the_solution(device, rng, side, place):
    a = np.eye(side) + rng.standard_normal((side, side)) / side
    a[place] = np.nan
    assert mx.isnan(mx.linalg.det(to_weir(a)))
    assert mx.isnan(mx.linalg.solve(to_weir(a), mx.ones(side))).any()


def test_equal_rows_are_singular_whatever_their_reciprocal(device):
    for x in range(40, 56):
        with pytest.raises(RuntimeError, match="singular"):
            mx.eval(mx.linalg.inv(mx.full((2, 2), float(x))))


def test_a_singular_matrix_fails_only_its_own_results(device):
    failed, other = mx.linalg.inv(mx.ones((2, 2))) + 1, mx.linalg.inv(2 * mx.eye(2))
    with pytest.raises(RuntimeError, match="singular"):
        failed.tolist()
    assert other.tolist() == [[0.5, 0], [0, 0.5]]


@pytest.mark.parametrize(
    "expression",
    rows("""
    inv(a)
    tri_inv(a, True)
    solve(a, b[0])
    solve(a[0], b * a[1, 0, 0])
    solve(b[0] + 4 * mx.eye(4), a[0, 0])
    solve_triangular(a, a * b)
    cholesky(a)
    cholesky(a, True)
    cholesky_inv(a)
    det(a)
    det(a[:, :3, :3])
    slogdet(a)[1]
    norm(a, 3, 1)
    cross(a[..., :3], b[..., :2])
    einsum('bii,bjk,bkl->lj', a, a, b)
    fft(a * (1 + 2j), 5).imag
    ifft2(a).imag
    (rfft(a) * (1 + 2j)).real
    (rfftn(a, (3, 5), (2, 1)) * (1 + 2j)).real
    irfft(a * (1 + 2j))
    irfft2(a * (1 + 2j), (3, 7))
    istft(stft(a, 4) * (1 + 2j))
    """),
)
def test_derivatives_and_batches(device, rng, expression):
    shape = (2, 4, 4)
    names = {**vars(mx.linalg), **vars(mx.fft), "einsum": mx.einsum, "mx": mx}
    function = eval(f"lambda a: {expression}", names | {"b": to_weir(rng.random(shape))})
    a, step = to_weir(rng.random(shape) + 3 * np.eye(4)), to_weir(rng.standard_normal(shape))
    ends = mx.vmap(function)(mx.stack([a + 0.01 * step, a - 0.01 * step]))
    assert_close(ends[0], np.array(function(a + 0.01 * step)))
    (result,), (slope,) = mx.jvp(function, [a], [step])
    assert_close(slope, np.array(ends[0] - ends[1]) / 0.02, 3e-3)
    weights = to_weir(rng.standard_normal(result.shape))
    (gradient,) = mx.vjp(function, [a], [weights])[1]
    assert_close((gradient * step).sum(), np.array((slope * weights).sum()), TOLERANCE)


def test_einsum_on_random_subscripts(device, rng):
    lengths = dict(zip("abcdE", [2, 3, 4, 1, 3], strict=True))
    for _ in range(200):
        terms = [
            "".join(rng.choice([*lengths], rng.integers(4))) for _ in range(rng.integers(1, 5))
        ]
        operands = []
        for term in terms:
            own = {letter: 1 if rng.random() < 0.15 else n for letter, n in lengths.items()}
            hidden = [(), (2,), (3, 1)][rng.integers(3)]
            operands.append(rng.standard_normal((*hidden, *(own[letter] for letter in term))))
        kept = "".join(c for c in rng.permutation([*lengths]) if c in "".join(terms))
        output = f"->{kept[: rng.integers(4)]}..." if rng.random() < 0.7 else ""
        subscripts = ",".join("..." + term for term in terms) + output
        got = mx.einsum(subscripts, *map(to_weir, operands))
        assert_close(got, np.einsum(subscripts, *operands), TOLERANCE, subscripts)


def outcome(expression, lib, names):
    """The value of an expression, or the kind of error that it raises."""
    names |= vars(lib.mx.linalg) | vars(lib.mx.fft) | {"ones": lib.mx.ones}
    try:
        result = eval(expression, names)
        lib.mx.eval(result)
    except (ValueError, IndexError) as error:
        return "IndexError" if isinstance(error, IndexError) else "ValueError"
    parts = result if isinstance(result, list | tuple) else [result]
    is_complex = ["complex" in str(getattr(part, "dtype", "")) for part in parts]
    pairs = [[z.real, z.imag] if c else z for z, c in zip(parts, is_complex, strict=True)]
    return [type(result).__name__, pairs]


@pytest.mark.parametrize(
    "expression",
    rows("""
    [*qr(x(2, 4, 3)), *qr(x(2, 5)), *qr(ones((0, 3))), *svd(ones((0, 3))), pinv(ones((0, 3)))]
    [*lu(x(5, 3)), *lu(x(2, 3, 5)), *lu_factor(x(4, 4)), *lu(mx.zeros((2, 2))), *lu(ones((3, 3)))]
    [*eig(ones((0, 3, 3))), *eigh(ones((0, 0))), eigvalsh(x(3, 3) + 1j * x(3, 3), 'U')]
    [mx.sort(eigvals(x(4, 4)).imag), svd(x(3, 4) * 1j, False), pinv(ones((2, 3)))]
    [det(ids(5, 3, 3)), det(x(2, 2).astype(mx.float16)), det(ones((5, 5))), *slogdet(ones((2, 2)))]
    [solve(x(3, 3), ids(5, 3)), solve_triangular(x(2, 3, 3), x(3)), tri_inv(x(3, 3))]
    [norm(a, k) for a in (ids(5, 4), x(4) * 1j) for k in (None, 0, 1, 2, 3, -1, 0.5, mx.inf)]
    [norm(x(2, 3, 4), k, (2, 0), True) for k in (None, 'f', 'nuc', 1, -2, -mx.inf)]
    [norm(x()), norm(x(2, 3, 4), keepdims=True), norm(x(2, 3), axis=()), norm(x(3) > 0)]
    [cross(x(2), x(2)), cross(ids(5, 2, 3), ids(5, 3)), cross(x(3, 4), x(2, 1), 0)]
    [fft(ids(5, 6)), rfft(x(5) + 1j), irfft(x(4)), fft(ones(0), 2), fft(ones((0, 2)))]
    [fftn(x(2, 3), axes=()), fft2(x(2, 3, 4), axes=None), irfftn(x(3, 4) * 1j, axes=(1, 0))]
    [fftfreq(5, 0.1), fftfreq(4), fftfreq(1), rfftfreq(5, 0.5)]
    [fftshift(x(3, 4)), ifftshift(x(5), 0), mx.matrix_norm(x(2, 3), 1)]
    [stft(x(2, 20), 8), stft(x(20), 8, 3, 5, pad_mode='edge', norm='ortho'), stft(x(9) * 1j, 5)]
    [stft(x(20), 8, window=p(6), center=False, onesided=False), stft(x(3), 16)]
    [istft(x(2, 5, 6) * (1 + 2j), length=n) for n in (None, 3, 30)]
    [istft(x(5, 6) + 1j, 5, 2, window=p(4)), istft(x(3, 4), 4, 4, 2, center=False, norm='forward')]
    [mx.einsum(s, ids(5, 3, 3).astype(mx.int8)) for s in ('ij->i', 'ij->ji', 'ii', '...j->j', 'bA')]
    [mx.einsum('ij,jk', ones((2, 0)), ones((0, 3))), mx.einsum('i,i->i', ids(5, 3), x(3))]
    mx.einsum_path('ij,jk,kl->il', x(2, 30), x(30, 4), x(4, 50))
    mx.einsum_path('ij,jk,kl->il', x(20, 3), x(3, 40), x(40, 5))
    mx.einsum_path('ii', x(2, 2))[0]
    mx.einsum('ij,jk', ids(5, 2, 2), ids(5, 2, 2))
    mx.einsum('ij,jk', x(2, 3), x(2, 3))
    mx.einsum('ii', x(1, 2))
    mx.einsum('ij->ii', x(2, 2))
    mx.einsum('ij->k', x(2, 2))
    mx.einsum('i1', x(2, 2))
    mx.einsum('i', x(2, 2))
    mx.einsum('')
    inv(x(2, 3))
    inv(ids(5, 2, 2))
    cholesky(x(3))
    qr(x(2, 2).astype(mx.float16))
    det(x(2, 2) * 1j)
    eigh(x(2, 3))
    solve(x(3, 3), x(2))
    solve(x(3, 3), x())
    cross(x(4), x(4))
    cross(x(3), x(3), 2)
    norm(x(2, 2), 3)
    norm(x(2), 'fro')
    norm(x(2, 2, 2), 2)
    norm(x(2, 2), axis=5)
    fft(x(3), 0)
    fft(x(3), norm='x')
    fft2(x(3))
    irfft(x(1))
    fftn(x(2, 2), (2, 2))
    fftn(x(2, 2), axes=(0, 0))
    fftfreq(0)
    stft(x(8), 2)
    stft(x(8), 16, center=False)
    stft(x(8), 4, 1, 5)
    istft(x(8))
    """),
)
def test_dtypes_edges_and_errors_match_mlx(device, expression):
    check_against_mlx(lambda lib, names: outcome(expression, lib, names))


def test_compile_gives_the_same_bits(device, rng):
    def function(a):
        spectrum = mx.fft.irfft2(mx.fft.rfft2(a) * 2, a.shape)
        return mx.linalg.solve(a, spectrum) + mx.linalg.svd(a)[0] * mx.linalg.det(a)

    compiled = mx.compile(function, shapeless=True)
    for side in [4, 4, 7]:
        a = to_weir(rng.standard_normal((side, side)))
        assert compiled(a).tolist() == function(a).tolist()


@pytest.mark.parametrize("shape", [(4, 4096), (1, 30030), (40, 2 * 521), (300, 127), (5, 4099)])
def test_transforms_of_many_elements(device, rng, shape):
    a = rng.standard_normal(shape).astype(np.float32)
    z = (a + 1j * a[:, ::-1]).astype(np.complex64)
    for name, signal in [("fft", z), ("ifft", z), ("rfft", a), ("irfft", z)]:
        got = np.array(getattr(mx.fft, name)(mx.array(signal), shape[1]))
        expected = getattr(np.fft, name)(signal.astype(np.result_type(signal, float)), shape[1])
        assert np.linalg.norm(got - expected) <= 2e-6 * np.linalg.norm(expected), name


@pytest.mark.parametrize("length", [1, 2, 3, 12, 13, 400, 1031, 2062, 4096])
def test_a_transform_depends_on_its_own_signal_alone(device, rng, length):
    z = (rng.standard_normal((20, length, 2)) @ [1, 1j]).astype(np.complex64)
    z[3] = np.nan
    z[8] *= 1e20
    for name, host in [("fft", z), ("ifft", z), ("rfft", z.real), ("irfft", z)]:
        transform, given = getattr(mx.fft, name), mx.array(host)
        got = np.array(transform(given, length))
        want = getattr(np.fft, name)(host.astype(np.result_type(host, float)), length)
        for row in {*range(20)} - {3}:
            assert abs(got[row] - want[row]).max() <= 1e-5 * abs(want[row]).max(), (name, row)
        shifted = mx.concatenate([given[0, :1], given.flatten()])
        mx.eval(shifted)
        again = np.array(transform(shifted[1:].reshape(20, -1), length))
        np.testing.assert_array_equal(again, got)
        np.testing.assert_array_equal(np.array(given), host)


def test_a_length_gives_the_same_bits_after_many_others(device, rng):
    signal = to_weir(rng.standard_normal(90))
    first, again = ([mx.fft.rfft(signal, n).tolist() for n in range(2, 80)] for _ in range(2))
    assert first == again


@pytest.mark.parametrize(
    "shape",
    [(3, 64, 64), (2, 130, 130), (1100, 40), (2000, 70), (2, 33, 150), (900, 3, 2), (1, 5)],
    ids=str,
)
def test_factors_have_the_same_pivots_and_signs_on_every_device(device, rng, shape):
    a = to_weir(rng.standard_normal(shape), "float64")
    for factorize in [mx.linalg.lu, mx.linalg.lu_factor, mx.linalg.qr]:
        found = factorize(a)
        for got, again, want in zip(found, factorize(a), factorize(a, stream=mx.cpu), strict=True):
            assert_close(got, np.array(want), 1e-9, factorize.__name__)
            assert np.array(got).tobytes() == np.array(again).tobytes()


@pytest.mark.parametrize("upper", [False, True])
def test_a_triangular_system_reads_one_triangle(device, rng, upper):
    a, b = positive_definite(rng, (2, 150, 150)), rng.standard_normal((2, 150, 70))
    keep = np.triu if upper else np.tril
    given = to_weir(np.where(keep(a) == a, a, np.nan), "float64")
    got = mx.linalg.solve_triangular(given, to_weir(b, "float64"), upper=upper)
    assert_close(got, np.linalg.solve(keep(a), b), 1e-10)


@pytest.mark.parametrize("pivot", [0, -1])
def test_cholesky_names_the_first_row_that_fails(device, pivot):
    a = np.tile(np.eye(80), (3, 1, 1))
    a[1, 40, 40], a[1, 70, 70], a[2, 3, 3] = pivot, -1, -1
    with pytest.raises(RuntimeError, match="not positive definite: row 40 "):
        mx.linalg.cholesky(to_weir(a)).tolist()
