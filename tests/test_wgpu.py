"""What is particular to Vulkan and Metal: their limits, and the dtypes that they lack.

`WEIR_GPU=wgpu` selects them, and `WEIR_WGPU_LIMITS=default` makes these sizes pass their limits.
"""

import os
import subprocess
import sys

import numpy as np
import pytest

import weir.core as mx

pytestmark = pytest.mark.skipif(
    not mx.is_available(mx.gpu) or mx.cuda.is_available(), reason="the GPU is not one of wgpu's"
)
INTEGERS = ["int8", "uint16", "int32", "uint32", "int64", "uint64"]


def on_both(function, *hosts):
    """The results on the GPU and on the CPU."""
    results = []
    for device in (mx.gpu, mx.cpu):
        with mx.stream(device):
            outputs = function(*(mx.array(host, getattr(mx, host.dtype.name)) for host in hosts))
            mx.eval(outputs)
            results.append([np.array(output) for output in outputs])
    return zip(*results, strict=True)


def assert_equal_on_both(function, *hosts):
    for index, (got, want) in enumerate(on_both(function, *hosts)):
        np.testing.assert_array_equal(got, want, f"result {index}", strict=True)


def test_float64_arithmetic_names_the_way_out():
    with pytest.raises(NotImplementedError, match=r"float64.*stream=mx\.cpu"):
        mx.eval(mx.exp(mx.ones(3, mx.float64), stream=mx.gpu))


def test_floats_convert_as_on_the_cpu(rng):
    wide = rng.standard_normal(2000) * 2.0 ** rng.integers(-70, 70, 2000)
    wide[:9] = [0, -0.0, np.inf, -np.inf, np.nan, 1e300, 1e-300, 1 + 2**-24, 65520]
    dtypes = [getattr(mx, name) for name in ["bool_", "float16", "float32", "float64", *INTEGERS]]
    with np.errstate(over="ignore"):
        for host in (wide, wide.astype("f")):
            assert_equal_on_both(lambda x: [x.astype(dtype) for dtype in dtypes], host)


def test_infinities_and_nans_are_as_on_the_cpu():
    """Shaders find and make these by their bits, since Metal's compiler assumes there are none."""
    edges = np.array([0, -0.0, 0.5, 1, -1, 3, -200, 200, np.inf, -np.inf, np.nan], "f")
    unary = "exp expm1 log log2 log1p sqrt rsqrt sigmoid tanh sinh cosh erf erfinv floor round"
    unary += " arcsin arccos arctan arcsinh arccosh arctanh"
    binary = "divide power arctan2 logaddexp maximum minimum less less_equal equal"

    def compute(a, b):
        results = [getattr(mx, name)(b) for name in unary.split()]
        return results + [getattr(mx, name)(a, b) for name in binary.split()]

    pairs = on_both(compute, edges[:, None], edges)
    for name, (got, want) in zip(f"{unary} {binary}".split(), pairs, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-37, err_msg=name)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_compute_as_on_the_cpu(rng, dtype):
    a, b = (rng.integers(-(2**63), 2**63, (2, 999)) >> rng.integers(0, 64, (2, 999))).astype(dtype)

    def compute(a, b):
        results = [a + b, a - b, a * b, a // b, a % b, a << b, a >> b, a**b, a < b, abs(a), -a]
        return [*results, a.astype(mx.float32), a.astype(mx.float64), mx.sort(a), a.max(), a.sum()]

    assert_equal_on_both(compute, a, b)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32"])
def test_a_store_at_any_offset_keeps_its_neighbours(dtype):
    def fill(x):
        rows = [mx.array(x) for _ in range(4)]
        for start, row in enumerate(rows):
            row[start : start + 8] = x[3 - start : 11 - start] + 50
        return rows

    assert_equal_on_both(fill, np.arange(13).astype(dtype))


def test_a_kernel_may_have_more_operands_than_there_are_bindings(rng):
    parts = rng.integers(0, 9, (40, 3, 8)).astype("f")
    assert_equal_on_both(lambda *xs: [sum(xs[:count]) for count in range(30, 41)], *parts)
    indices = rng.integers(0, 2, (9, 5), np.int32)
    assert_equal_on_both(lambda x, *at: [x[at], x.at[at].add(1)], np.ones([2] * 9, "f"), *indices)


@pytest.mark.parametrize(
    ("lengths", "taps", "options"),
    [
        ((700,), (7,), {"stride": 3, "padding": 4, "groups": 2}),
        ((1500,), (3,), {"stride": 6, "padding": 1, "dilation": 4, "output_padding": 5}),
        ((23, 21), (3, 4), {"stride": (2, 3), "padding": (1, 0), "output_padding": (1, 0)}),
        ((1, 30, 9), (5, 2, 2), {"stride": (4, 1, 3), "padding": (2, 0, 1), "dilation": (1, 2, 1)}),
    ],
)
def test_a_large_transposed_convolution_goes_phase_by_phase(rng, lengths, taps, options):
    x = rng.integers(-4, 5, (3, *lengths, 32)).astype("f")
    w = rng.integers(-4, 5, (30, *taps, 32 // options.get("groups", 1))).astype("f")
    convolve = getattr(mx, f"conv_transpose{len(taps)}d")
    assert_equal_on_both(lambda x, w: [convolve(x, w, **options)], x, w)


def test_an_array_may_be_larger_than_a_binding():
    def compute():
        x = (mx.arange(17 << 20, dtype=mx.int64) * 3).reshape(17, -1)
        mx.eval(x)
        return [x.sum(), x.max(1), x[:, ::4099] + 1]

    assert_equal_on_both(compute)


def test_temporaries_may_outgrow_a_buffer():
    def compute():
        x = mx.arange(18 << 20).reshape(-1, 32) % 7
        mx.eval(x)
        sums = [mx.cumsum(x + step, 1) for step in range(4)]
        return [(sums[0] * sums[1] + sums[2] * sums[3]).max(0)]

    assert_equal_on_both(compute)


@pytest.mark.parametrize("offset", [0, 4])
def test_large_16_bit_arrays_move_in_octets(rng, offset):
    def compute(flat, row):
        x = flat[offset : offset + 72 * 30001].reshape(-1, 72)
        y = x * row.astype(mx.float16) + x[:, :1]
        return [y, x.astype(mx.float32) + row, x < row, y.astype(mx.float32).sum(0), x.T * 2]

    flat, row = rng.integers(-9, 9, 72 * 30002), rng.integers(-9, 9, 72)
    assert_equal_on_both(compute, flat.astype("e"), row.astype("f"))


@pytest.mark.parametrize(
    ("count", "places", "width"), [(70000, 50, 8), (900, 50, 3), (5000, 9000, 8)]
)
def test_a_scatter_with_crowded_and_empty_places(rng, count, places, width):
    at = (places * rng.random(count) ** 6).astype(np.int32)
    x, updates = (rng.integers(-9, 9, (rows, width)).astype("f") for rows in (places, count))

    def compute(x, at, updates):
        return [x.at[at].add(updates), x.at[at].maximum(updates)]

    assert_equal_on_both(compute, x, at, updates)


def test_small_results_are_read_as_they_were_last_written():
    """They are copied ahead of their reads, and their memory is then used again, or uploaded to."""
    state = mx.array([1, 2, 3], mx.uint8)
    for step in range(40):
        ahead = state + 1
        part = (ahead * 2)[1:]
        mx.async_eval(ahead, part)
        assert state.tolist() == [step + 1, step + 2, step + 3]
        assert part.tolist() == [2 * step + 6, 2 * step + 8]
        part += 1
        assert part.tolist() == [2 * step + 7, 2 * step + 9]
        del part
        state = ahead
        assert mx.array(np.full(3, step, np.uint8)).tolist() == [step] * 3


@pytest.mark.parametrize("variable", ["WEIR_GPU", "WEIR_WGPU_LIMITS"])
def test_a_bad_setting_is_named(variable):
    command = [sys.executable, "-c", "import weir.core as mx; mx.device_info(mx.gpu)"]
    done = subprocess.run(command, env=os.environ | {variable: "x"}, capture_output=True, text=True)
    assert f"{variable} must be" in done.stderr
