"""In attention, a query and a key that it may not see have no effect on each other."""

import numpy as np
import pytest

import weir.core as mx
from attention_case import TOLERANCES, Case, assert_close, wide

pytestmark = pytest.mark.usefixtures("device")
MASKS = ["causal", "bools", "documents"]
Q, K, V, COTANGENT = 0, 1, 2, 4


def seen_by(case):
    """Whether each query sees each key, as [batch, heads, queries, keys]."""
    behind = np.arange(case.keys - case.queries, case.keys)[:, None] - np.arange(case.keys)
    seen = behind >= 0 if case.mask == "causal" else np.array(case.given)
    seen = seen if seen.dtype == bool else seen > -np.inf
    return np.broadcast_to(seen, (case.batch, case.heads, case.queries, case.keys))


def check_spread(case, rng, run=Case.run):
    """Spoil one number of each operand in turn, and look where it shows in out, dq, dk and dv."""
    arrays = case.draw(rng)
    seen, expected = seen_by(case), case.reference(*map(wide, arrays))
    query, key = case.queries // 2, case.keys - case.queries // 3 - 1
    for operand, bad in [(Q, np.nan), (K, np.nan), (V, np.inf), (COTANGENT, -np.inf)]:
        spoiled = [mx.array(each) for each in arrays]
        spoiled[operand][:, :, key if operand in (K, V) else query, 3] = bad
        rows = seen[..., key] if operand in (K, V) else seen.any(-1)
        rows = rows & (operand in (K, V) or np.arange(case.queries) == query)
        keys = (seen & rows[..., None]).reshape(case.batch, case.groups, -1, case.keys).any(2)
        reached = [rows & (operand != COTANGENT), rows, keys, keys & (operand != V)]
        for got, clean, is_reached in zip(run(case, *spoiled), expected, reached, strict=False):
            np.testing.assert_array_equal(~np.isfinite(wide(got)).all(-1), is_reached)
            others = mx.where(mx.array(is_reached)[..., None], 0, got)
            assert_close(others, np.where(is_reached[..., None], 0, clean), TOLERANCES[case.dtype])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("queries", [5, 150])
def test_what_is_not_finite_reaches_only_what_it_meets(queries, mask, dtype, rng):
    check_spread(Case(queries, 210, heads=4, dtype=dtype, mask=mask), rng)


@pytest.mark.parametrize(
    "case",
    [
        Case(70, 90, dtype="float16", mask="numbers", width=32, value_width=32),
        Case(40, 50, mask="causal", width=264, value_width=8),
        Case(40, 50, heads=4, mask="bools", width=8, value_width=264),
        Case(40, 50, dtype="float64", mask="causal", width=8, value_width=8),
    ],
    ids=str,
)
def test_other_widths_and_dtypes(case, rng):
    check_spread(case, rng)


def test_beside_the_gradient_of_a_mask(rng):
    def run(case, q, k, v, _, cotangent):
        def attend(q, k, v, mask):
            return mx.fast.scaled_dot_product_attention(q, k, v, scale=case.scale, mask=mask)

        (out,), gradients = mx.vjp(attend, [q, k, v, case.given], [cotangent])
        return [out, *gradients[:3]]

    check_spread(Case(40, 50, mask="numbers", width=16, value_width=16), rng, run)


@pytest.mark.parametrize("operand", [K, V])
def test_forward_derivatives(operand, rng):
    case = Case(20, 20, mask="causal", width=8, value_width=8)
    arrays, tangents = case.draw(rng)[:4], case.draw(rng)[:4]
    (expected,) = mx.jvp(case.attend, arrays, tangents)[1]
    arrays[operand][:, :, 12, 3] = tangents[operand][:, :, 13, 2] = np.nan
    (got,) = mx.jvp(case.attend, arrays, tangents)[1]
    assert mx.array_equal(got[:, :, :12], expected[:, :, :12])
    assert mx.isnan(got[:, :, 12:]).any(-1).all()


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("mask", [*MASKS, "band"])
def test_a_value_that_is_not_finite_spoils_only_its_column(mask, dtype, rng):
    for queries, width in [(5, 64), (150, 64)] + [(5, 264)] * (mask == "bools"):
        case = Case(queries, 600, width=width, dtype=dtype, mask=mask, window=200)
        q, k, v, sinks, _ = case.draw(rng)
        expected = wide(case.attend(q, k, v, sinks))
        seen = seen_by(case) & (np.arange(600 - queries, 600)[:, None] - np.arange(600) < 200)
        for key, column, bad in [(597, 3, np.inf), (510, 40, np.nan), (397, 63, -np.inf)]:
            v[:, :, key, column] = bad
            expected[..., column] = np.where(seen[..., key], bad, expected[..., column])
        np.testing.assert_array_equal(wide(case.attend(q, k, v, sinks)), expected)
