"""Derivatives of factorizations against finite differences in float64, and where none exists."""

from fractions import Fraction

import numpy as np
import pytest

import weir.array_api as xp
import weir.core as mx
from weir.core import linalg

SQUARE, TALL, WIDE = (2, 3, 3), (2, 5, 3), (2, 4)
STEP = 1e-6


def double(a):
    return mx.array(np.asarray(a, float), mx.float64)


def flipped(a):
    return mx.conj(a.swapaxes(-1, -2))


def joined(parts):
    return mx.concatenate([part.flatten() for part in parts])


def unsigned(vectors):
    """Columns, each freed of its sign or phase."""
    return vectors * mx.conj(vectors[..., :1, :])


def eigh_parts(a, triangle="L"):
    w, v = linalg.eigh(a, triangle)
    return joined([w, unsigned(v)])


def svd_parts(a):
    (u, s, vt), k = linalg.svd(a), min(a.shape[-2:])
    extra = [u[..., k:], flipped(vt)[..., k:]]
    u, vt = u[..., :k], vt[..., :k, :]
    return joined([s, unsigned(u), unsigned(flipped(vt)), u @ vt, *(e @ flipped(e) for e in extra)])


def reduced_svd_parts(a):
    u, s, vt = xp.linalg.svd(a, full_matrices=False)
    return joined([s, unsigned(u), unsigned(flipped(vt)), u @ vt])


def complete_qr_parts(a):
    (q, r), k = xp.linalg.qr(a, mode="complete"), min(a.shape[-2:])
    return joined([q[..., :k], r, q[..., k:] @ flipped(q[..., k:])])


ANY_SHAPE = {
    "reduced svd": reduced_svd_parts,
    "complete qr": complete_qr_parts,
    "pinv with a cutoff": lambda a: xp.linalg.pinv(a, rtol=0.6),
    "lstsq with a cutoff": lambda a: linalg.lstsq(a, mx.sin(a[..., :2]), 0.6)[0],
    "svd": svd_parts,
    "singular values": lambda a: linalg.svd(a, compute_uv=False),
    "qr": lambda a: joined(linalg.qr(a)),
    "lu": lambda a: joined(linalg.lu(a)[1:]),
    "lu_factor": lambda a: linalg.lu_factor(a)[0],
    "pinv": linalg.pinv,
    "norms": lambda a: joined([linalg.norm(a, order, (-2, -1)) for order in [2, -2, "nuc"]]),
    "lstsq": lambda a: joined(linalg.lstsq(a, mx.sin(a[..., :2]))[:2]),
}
ONLY_SQUARE = {
    "eigh": eigh_parts,
    "eigh upper": lambda a: eigh_parts(a, "U"),
    "eigvalsh": linalg.eigvalsh,
    "expm": linalg.expm,
}
FUNCTIONS = ANY_SHAPE | ONLY_SQUARE
CASES = [(name, shape) for name in ANY_SHAPE for shape in [SQUARE, TALL, WIDE]]
CASES += [(name, SQUARE) for name in ONLY_SQUARE]


def forward(function, step):
    return lambda a: mx.jvp(function, [a], [step])[1][0]


def reverse(function, weights):
    return lambda a: mx.vjp(function, [a], [weights])[1][0]


def assert_near(got, want, tolerance):
    want = np.array(want)
    atol = tolerance * max(1, abs(want).max())
    np.testing.assert_allclose(np.array(got), want, 0, atol, equal_nan=False)


def check_both_modes(function, a, draw, step=STEP, tolerance=1e-6):
    """Return the two derivatives as functions, once they have been checked at `a`."""
    direction = draw(a.shape)
    want = (function(a + step * direction) - function(a - step * direction)) / (2 * step)
    weights = draw(want.shape)
    derivatives = forward(function, direction), reverse(function, weights)
    slope, gradient = (derivative(a) for derivative in derivatives)
    assert_near(slope, want, tolerance)
    products = [(mx.conj(x) * y).sum().real for x, y in [(gradient, direction), (weights, slope)]]
    assert_near(*products, tolerance / 100)
    return derivatives


@pytest.fixture
def draw(rng):
    return lambda shape: double(rng.standard_normal(shape))


@pytest.mark.parametrize(("name", "shape"), CASES, ids=str)
def test_first_and_second_derivatives(device, draw, name, shape):
    a = draw(shape)
    for derivative in check_both_modes(FUNCTIONS[name], a, draw):
        check_both_modes(derivative, a, draw)


def test_third_derivatives(device, draw):
    # Its last pivot is a rounding error, and not 0.
    singular = double([[1, 2, 3, 4], [0, 1, 5, 2], [2, 0, 1, 1], [1, 3, 8, 6]])
    for function, a in [
        (linalg.eigvalsh, draw((3, 3))),
        (linalg.det, draw((4, 4))),
        (linalg.det, singular),
    ]:
        first = reverse(function, draw(function(a).shape))
        second = forward(first, draw(a.shape))
        check_both_modes(second, a, draw, 1e-4)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_float32_gradients_under_vmap_and_compile(device, rng, name):
    a = rng.standard_normal((2, 3, 3) if name in ONLY_SQUARE else (2, 4, 2)).astype(np.float32)
    gradient = mx.grad(lambda a: mx.sin(FUNCTIONS[name](a)).sum())
    with mx.stream(mx.cpu):
        want = np.array(gradient(double(a)))
    assert_near(mx.compile(mx.vmap(gradient))(mx.array(a)), want, 1e-4)
    assert_near(
        mx.grad(lambda a: mx.sin(mx.checkpoint(FUNCTIONS[name])(a)).sum())(mx.array(a)), want, 1e-4
    )


@pytest.mark.parametrize(
    ("name", "shape"), [("eigh", (3, 3)), ("svd", (4, 2)), ("svd", (2, 3)), ("expm", (2, 2))]
)
def test_complex_derivatives(device, rng, name, shape):
    def draw(shape):
        return mx.array((rng.standard_normal((*shape, 2)) @ [1, 1j]).astype(np.complex64))

    check_both_modes(FUNCTIONS[name], draw(shape), draw, 2e-3, 2e-3)


def test_functions_of_repeated_values_have_gradients(device, rng):
    q = np.linalg.qr(rng.standard_normal((4, 4)))[0]
    a = q @ np.diag([2.0, 2, 2, 5]) @ q.T
    for values in [linalg.eigvalsh, lambda a: linalg.eigh(a)[0]]:
        squares = mx.grad(lambda a, values=values: mx.square(values(a)).sum())
        assert_near(squares(double(a)), 2 * (np.tril(a) + np.tril(a, -1)), 1e-12)
        assert_near(forward(values, double(a))(double(a)), [2, 2, 2, 5], 1e-12)
    assert_near(mx.grad(lambda a: linalg.svd(a)[1].sum())(double(q)), q, 1e-12)
    assert_near(mx.grad(lambda a: linalg.norm(a, "nuc"))(double(q[:3])), q[:3], 1e-12)
    assert_near(mx.grad(lambda a: linalg.norm(a, 2))(mx.eye(2)), np.eye(2) / 2, 1e-6)
    assert_near(mx.grad(lambda a: linalg.norm(a, "nuc"))(mx.zeros((2, 3))), np.zeros((2, 3)), 0)


def test_a_simple_vector_has_a_gradient_beside_repeated_ones(device, draw):
    column = draw((4, 1))
    a, direction = column @ column.T, draw((4, 4))
    for vector in [lambda a: linalg.eigh(a)[1][:, -1], lambda a: linalg.svd(a)[0][:, 0]]:

        def loss(a, vector=vector):
            return vector(a)[0] * vector(a)[1]

        want = (loss(a + STEP * direction) - loss(a - STEP * direction)) / (2 * STEP)
        assert_near((mx.grad(loss)(a) * direction).sum(), want, 1e-7)


def test_pinv_at_repeated_values_and_at_a_constant_rank(device, draw):
    check_both_modes(linalg.pinv, double(np.eye(4, 3)), draw)
    right = draw((2, 4))
    check_both_modes(lambda left: linalg.pinv(left @ right), draw((5, 2)), draw)


@pytest.mark.parametrize("mode", [forward, reverse])
@pytest.mark.parametrize(
    ("function", "a", "message"),
    [
        (lambda a: linalg.eigh(a)[1], np.eye(3), "eigenvalues repeat"),
        (lambda a: linalg.eigh(a)[1], np.ones((3, 3)), "eigenvalues repeat"),
        (mx.grad(lambda a: mx.square(linalg.eigvalsh(a)).sum()), np.eye(3), "eigenvalues repeat"),
        (mx.grad(lambda a: mx.square(linalg.eigvalsh(a)).sum()), np.zeros((3, 3)), "repeat"),
        (lambda a: linalg.svd(a)[2], np.eye(3), "singular values repeat"),
        (lambda a: linalg.svd(a)[0][:, :2], np.ones((3, 2)), "or are 0"),
        (lambda a: linalg.qr(a)[0], np.ones((3, 2)), "derivative of qr"),
        (lambda a: linalg.lu(a)[1], np.ones((3, 3)), "derivative of lu"),
        (lambda a: linalg.eig(a)[1].real, np.eye(2), "no derivative"),
    ],
)
def test_a_derivative_that_does_not_exist_raises(device, rng, mode, function, a, message):
    direction = mx.array(rng.standard_normal(a.shape))
    for transform in [lambda f: f, mx.compile]:
        with pytest.raises(ValueError, match=message):
            mx.eval(transform(mode(function, direction))(mx.array(a)))


@pytest.mark.parametrize("values", [linalg.eigvalsh, linalg.eigh, linalg.svd])
def test_a_hessian_at_repeated_values_is_never_a_silent_zero(device, values):
    def loss(a):
        found = values(a)
        return mx.square((found[-2] if isinstance(found, tuple) else found) - 1).sum()

    step = mx.array([[0.0, 1], [1, 0]])
    for second in [reverse(mx.grad(loss), step), mx.grad(forward(loss, step))]:
        with pytest.raises(ValueError, match="repeat"):
            mx.eval(mx.vmap(second)(mx.eye(2)[None]))


def test_a_function_of_an_arbitrary_choice_has_no_gradient(device, rng):
    a = mx.array(rng.standard_normal((4, 2)))
    for loss in [
        lambda a: linalg.svd(a)[0][0, 3],
        lambda a: linalg.svd(a * (1 + 2j))[0][1, 0].real,
        lambda a: linalg.eigh(a[:2] * (1 + 2j))[1][1, 0].real,
    ]:
        with pytest.raises(ValueError, match="phases"):
            mx.eval(mx.grad(loss)(a))


@pytest.mark.parametrize("name", ["singular values", "qr", "lu", "pinv", "eigvalsh", "expm"])
def test_empty_matrices_have_empty_gradients(device, name):
    assert mx.grad(lambda a: FUNCTIONS[name](a).sum())(mx.ones((0, 2, 2))).shape == (0, 2, 2)


def test_repeated_values_raise_where_the_vectors_cotangent_happens_to_be_zero(device):
    def logarithm(a):
        w, v = linalg.eigh(a)
        return (v * mx.log(w)) @ v.T

    def rebuilt(a):
        u, s, vt = linalg.svd(a)
        return (u * s) @ vt

    for function, a in [(logarithm, mx.eye(2)), (rebuilt, mx.zeros((2, 2)))]:
        with pytest.raises(ValueError, match="repeat"):
            mx.eval(mx.grad(lambda a, function=function: function(a)[1, 0])(a))


def exact_solution(a, b):
    """That of least squares, for fractions, and two rows or two columns."""
    (p, q), (_, r) = a.T @ a if len(a) > 2 else a @ a.T
    inverse = np.array([[r, -q], [-q, p]]) / (p * r - q * q)
    return inverse @ a.T @ b if len(a) > 2 else a.T @ inverse @ b


@pytest.mark.parametrize("shape", [(5, 2), (2, 2), (2, 5)], ids=str)
def test_lstsq_loses_one_factor_of_the_condition_number(device, rng, shape):
    u, _, vt = np.linalg.svd(rng.standard_normal(shape), full_matrices=False)
    a = u * [1, 1e-10] @ vt
    b, weights = a @ rng.standard_normal(shape[1]), rng.standard_normal(shape[1])
    exact, step = np.vectorize(Fraction), Fraction(1, 10**60)
    solution = exact_solution(exact(a), exact(b))
    units = np.eye(a.size, dtype=int).astype(object).reshape(-1, *shape)
    moved = [exact_solution(exact(a) + step * unit, exact(b)) for unit in units]
    slopes = ((np.array(moved) - solution) / step).astype(float)

    def function(a):
        return linalg.lstsq(a, double(b))[0]

    assert_near(reverse(function, double(weights))(double(a)).flatten(), slopes @ weights, 1e-4)
    assert_near(forward(function, double(np.ones(shape)))(double(a)), slopes.sum(0), 1e-4)


@pytest.mark.parametrize("shape", [(3, 3), (5, 3), (3, 5)], ids=str)
@pytest.mark.parametrize("rtol", [None, 0.1])
def test_the_standards_pinv_where_singular_values_repeat(device, draw, shape, rtol):
    def function(a):
        return xp.linalg.pinv(a, rtol=rtol)

    a = double(np.eye(*shape))
    for derivative in check_both_modes(function, a, draw):
        check_both_modes(derivative, a, draw)
    if rtol:
        check_both_modes(function, double(np.eye(*shape) * [[1, 1, 0.05, 0, 0][: shape[1]]]), draw)


def test_the_standards_pinv_with_a_cutoff_for_each_matrix(device, draw):
    a, cutoffs = draw((4, 3)), double([0, 0.5, 0.9])
    slope = mx.grad(lambda a, cutoff: mx.sin(xp.linalg.pinv(a, rtol=cutoff)).sum())
    each = mx.stack([slope(a, cutoff) for cutoff in cutoffs])
    assert_near(slope(a, cutoffs), each.sum(0), 1e-12)
    assert_near(mx.vmap(slope, (None, 0))(a, cutoffs), each, 1e-12)


@pytest.mark.parametrize("wide", [False, True])
def test_the_standards_reduced_svd_of_a_matrix_of_low_rank(device, draw, wide):
    def leading(a):
        u, s, vt = xp.linalg.svd(a.T if wide else a, full_matrices=False)
        return u[:, :1] * s[0] @ vt[:1]

    a = draw((5, 1)) @ draw((1, 3))
    weights, direction = draw(leading(a).shape), draw(a.shape)
    want = (weights * (leading(a + STEP * direction) - leading(a - STEP * direction))).sum()
    assert_near((reverse(leading, weights)(a) * direction).sum(), want / (2 * STEP), 1e-6)


def test_a_function_of_the_basis_that_completes_qr_has_no_gradient(device, draw):
    gradient = mx.grad(lambda a: xp.linalg.qr(a, mode="complete").Q[0, -1])(draw((5, 2)))
    with pytest.raises(ValueError, match="extra columns"):
        mx.eval(gradient)


@pytest.mark.parametrize("shape", [(3, 3), (4, 2), (2, 4)], ids=str)
@pytest.mark.parametrize("function", [xp.linalg.pinv, complete_qr_parts, reduced_svd_parts])
def test_the_standards_complex_factorizations(device, rng, function, shape):
    def draw(shape):
        return mx.array(rng.standard_normal((*shape, 2)).view(complex)[..., 0])

    check_both_modes(function, draw(shape), draw, 2e-3, 2e-2)
