// Functions of real numbers. WGSL promises little accuracy, and lets a driver reassociate and assume
// that there is no NaN or infinity, as Metal's fast math does. So these functions find and make such
// values by their bits, compare by bits, and rely on no cancellation.

fn float(bits: u32) -> f32 { return bitcast<f32>(bits); }
// The second term is 0, but only at run time. So a compiler never sees an infinite constant, nor a
// test for one, either of which it could fold away.
fn infinity_bits() -> u32 { return 0x7f800000u + (u32(p.grid_width) >> 31u); }
fn infinity() -> f32 { return float(infinity_bits()); }
fn nan() -> f32 { return float(infinity_bits() | 0x400000u); }
fn magnitude(x: f32) -> u32 { return bitcast<u32>(x) & 0x7fffffffu; }
fn is_nan(x: f32) -> bool { return magnitude(x) > infinity_bits(); }
fn is_infinite(x: f32) -> bool { return magnitude(x) == infinity_bits(); }
fn is_finite(x: f32) -> bool { return magnitude(x) < infinity_bits(); }
// Whether it is neither zero, an infinity nor a NaN.
fn is_ordinary(x: f32) -> bool { return is_finite(x) & (magnitude(x) != 0u); }
fn select_bits(otherwise: f32, x: f32, chosen: bool) -> f32 {
    return float(select(bitcast<u32>(otherwise), bitcast<u32>(x), chosen));
}
fn has_sign(x: f32) -> bool { return bitcast<i32>(x) < 0; }
fn with_sign(x: f32, like: f32) -> f32 {
    return float(magnitude(x) | (bitcast<u32>(like) & 0x80000000u));
}

fn widen_bfloat16(bits: u32) -> f32 { return float(bits << 16u); }
fn widen_float16(bits: u32) -> f32 { return unpack2x16float(bits).x; }
fn split_words(v: vec2u) -> vec4u { return vec4u(v.x & 65535u, v.x >> 16u, v.y & 65535u, v.y >> 16u); }
fn join_words(v: vec4u) -> vec2u { return v.xz | (v.yw << vec2u(16u)); }
fn widen_quad_float32(v: vec4u) -> vec4f { return bitcast<vec4f>(v); }
fn widen_quad_bfloat16(v: vec4u) -> vec4f { return bitcast<vec4f>(v << vec4u(16u)); }
fn widen_quad_float16(v: vec4u) -> vec4f { return vec4f(widen_float16(v.x), widen_float16(v.y), widen_float16(v.z), widen_float16(v.w)); }
fn trimmed(v: vec4f, count: i32) -> vec4f { return select(vec4f(), v, vec4i(count) > vec4i(0, 1, 2, 3)); }
fn trimmed_two(v: mat2x4f, count: i32) -> mat2x4f { return mat2x4f(trimmed(v[0], count), trimmed(v[1], count - 4)); }
fn widen_octet_bfloat16(v: vec4u) -> mat2x4f {
    let even = bitcast<vec4f>(v << vec4u(16u));
    let odd = bitcast<vec4f>(v & vec4u(0xffff0000u));
    return mat2x4f(even.x, odd.x, even.y, odd.y, even.z, odd.z, even.w, odd.w);
}
fn widen_octet_float16(v: vec4u) -> mat2x4f {
    return mat2x4f(vec4f(unpack2x16float(v.x), unpack2x16float(v.y)), vec4f(unpack2x16float(v.z), unpack2x16float(v.w)));
}
fn narrow_bfloat16(x: f32) -> u32 {
    let bits = bitcast<u32>(x);
    return select((bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u, 0x7fffu, is_nan(x));
}
// A driver's own conversion may round either way.
fn narrow_float16(x: f32) -> u32 {
    let size = magnitude(x);
    var bits = min((size - 0x38000000u + 0xfffu + ((size >> 13u) & 1u)) >> 13u, 0x7c00u);
    bits = select(bits, u32(round(float(min(size, 0x38800000u)) * 16777216.0)), size < 0x38800000u);
    return select(bits, 0x7e00u, is_nan(x)) | ((bitcast<u32>(x) >> 16u) & 0x8000u);
}

fn add_product(sums: vec4f, a: mat4x4f, b: vec4f) -> vec4f {
    return fma(a[0], b.xxxx, fma(a[1], b.yyyy, fma(a[2], b.zzzz, fma(a[3], b.wwww, sums))));
}
fn add_outer(sums: mat4x4f, rows: vec4f, columns: vec4f) -> mat4x4f {
    return mat4x4f(
        fma(vec4f(rows.x), columns, sums[0]),
        fma(vec4f(rows.y), columns, sums[1]),
        fma(vec4f(rows.z), columns, sums[2]),
        fma(vec4f(rows.w), columns, sums[3]),
    );
}

fn abs_f32(x: f32) -> f32 { return float(magnitude(x)); }
fn neg_f32(x: f32) -> f32 { return float(bitcast<u32>(x) ^ 0x80000000u); }
fn sign_f32(x: f32) -> f32 { return select(with_sign(1.0, x), 0.0, is_nan(x) || magnitude(x) == 0u); }
fn floor_f32(x: f32) -> f32 { return select_bits(x, floor(x), is_finite(x)); }
fn ceil_f32(x: f32) -> f32 { return select_bits(x, ceil(x), is_finite(x)); }
fn round_f32(x: f32) -> f32 { return select_bits(x, round(x), is_finite(x)); }
fn trunc_f32(x: f32) -> f32 { return select_bits(x, trunc(x), is_finite(x)); }

// An integer that orders as the number does, unless that is a NaN. The two zeros are equal.
fn ordinal(x: f32) -> i32 { return select(i32(magnitude(x)), -i32(magnitude(x)), has_sign(x)); }
fn are_ordered(a: f32, b: f32) -> bool { return max(magnitude(a), magnitude(b)) <= infinity_bits(); }
fn eq_f32(a: f32, b: f32) -> bool { return (ordinal(a) == ordinal(b)) & !is_nan(a); }
fn lt_f32(a: f32, b: f32) -> bool { return (ordinal(a) < ordinal(b)) & are_ordered(a, b); }
fn le_f32(a: f32, b: f32) -> bool { return (ordinal(a) <= ordinal(b)) & are_ordered(a, b); }
fn max_f32(a: f32, b: f32) -> f32 { return select_bits(b, a, lt_f32(b, a) | is_nan(a)); }
fn min_f32(a: f32, b: f32) -> f32 { return select_bits(b, a, lt_f32(a, b) | is_nan(a)); }

// A GPU multiplies by a reciprocal. One step of Newton's method makes exact quotients exact.
fn div_f32(a: f32, b: f32) -> f32 {
    // A huge divisor's reciprocal would be subnormal, and so perhaps 0.
    let is_huge = magnitude(b) > 0x7e000000u;
    let top = select(a, a * 0.25, is_huge);
    let bottom = float(bitcast<u32>(b) - select(0u, 2u << 23u, is_huge));
    let rough = top / bottom;
    let refined = fma(fma(-rough, bottom, top), 1.0 / bottom, rough);
    let ordinary = select(rough, refined, REFINES & is_finite(refined) & (rough != 0.0));
    let sign = (bitcast<u32>(a) ^ bitcast<u32>(b)) & 0x80000000u;
    let limit = float(sign | select(0u, infinity_bits(), magnitude(a) > magnitude(b)));
    let special = select_bits(limit, nan(), !are_ordered(a, b) | (magnitude(a) == magnitude(b)));
    return select_bits(special, ordinary, is_ordinary(a) & is_ordinary(b));
}
fn sqrt_f32(x: f32) -> f32 {
    let rough = sqrt(x);
    let refined = fma(fma(-rough, rough, x), 0.5 / rough, rough);
    let root = select_bits(x, select(rough, refined, REFINES & is_finite(refined)), is_ordinary(x));
    return select_bits(root, nan(), ordinal(x) < 0);
}
fn rsqrt_f32(x: f32) -> f32 { return div_f32(1.0, sqrt_f32(x)); }

fn exp_f32(x: f32) -> f32 {
    let limit = select_bits(select_bits(infinity(), 0.0, has_sign(x)), x, is_nan(x));
    return select_bits(limit, exp(x), magnitude(x) < magnitude(128.0));
}
fn expm1_f32(x: f32) -> f32 {
    let tail = 1.0 / 24 + x * (1.0 / 120 + x * (1.0 / 720 + x * (1.0 / 5040)));
    let near_zero = x * (1 + x * (0.5 + x * (1.0 / 6 + x * tail)));
    return select(exp_f32(x) - 1, near_zero, abs(x) < 0.35);
}
fn sigmoid_f32(x: f32) -> f32 {
    let small = exp_f32(with_sign(x, -1.0));
    return select(1.0, small, has_sign(x)) / (1 + small);
}

// The logarithm of 1 + x, for x from -0.3 to 0.42.
fn log_near_one(x: f32) -> f32 {
    let s = x / (2 + x);
    let t = s * s;
    return s * (2 + t * (2.0 / 3 + t * (2.0 / 5 + t * (2.0 / 7 + t * (2.0 / 9)))));
}
// A power of two and a natural logarithm, which add up to the logarithm of a finite x above 0.
fn log_parts(x: f32) -> vec2f {
    let is_subnormal = magnitude(x) < 0x800000u;
    let bits = bitcast<i32>(select(x, f32(magnitude(x)), is_subnormal));
    let power = (bits - 0x3f3504f3) >> 23u;
    let rest = bitcast<f32>(bits - (power << 23u));
    return vec2f(f32(power - select(0, 149, is_subnormal)), log_near_one(rest - 1));
}
// `factors` are the logarithms of 2 and of e, in the base that is wanted.
fn logarithm(x: f32, factors: vec2f) -> f32 {
    if magnitude(x) == 0u { return neg_f32(infinity()); }
    if has_sign(x) { return nan(); }
    return select_bits(x, dot(log_parts(x), factors), is_finite(x));
}
fn log_f32(x: f32) -> f32 { return logarithm(x, vec2f(0.69314718056, 1)); }
fn log2_f32(x: f32) -> f32 { return logarithm(x, vec2f(1, 1.44269504089)); }
fn log10_f32(x: f32) -> f32 { return logarithm(x, vec2f(0.30102999566, 0.4342944819)); }
fn log1p_f32(x: f32) -> f32 {
    if x > -0.29 && x < 0.41 { return log_near_one(x); }
    return log_f32(1 + x);
}
fn logaddexp_f32(a: f32, b: f32) -> f32 {
    let high = max_f32(a, b);
    let low = min_f32(a, b);
    if !is_finite(high) { return high; }
    // The sum with a term of 0, which makes +0 of -0.
    if !is_finite(low) { return select_bits(high, 0.0, magnitude(high) == 0u); }
    return high + log1p_f32(exp(low - high));
}

fn pow_f32(base: f32, exponent: f32) -> f32 {
    if magnitude(exponent) == 0u || eq_f32(base, 1) { return 1; }
    if is_nan(base) || is_nan(exponent) { return nan(); }
    let is_whole = eq_f32(floor_f32(exponent), exponent);
    if is_whole && abs(exponent) <= 32 {
        var power = 1.0;
        var square = select(base, div_f32(1, base), exponent < 0);
        for (var left = u32(abs(exponent)); left > 0u; left >>= 1u) {
            if (left & 1u) == 1u { power *= square; }
            square *= square;
        }
        return power;
    }
    if base < 0 && !is_whole && is_finite(base) { return nan(); }
    let parts = exponent * log_parts(abs_f32(base));
    let power = parts.x + parts.y * 1.44269504089;
    var size = exp2(power);
    if !is_ordinary(base) || !is_finite(exponent) || !is_finite(power) {
        size = select_bits(0.0, infinity(), lt_f32(1, abs_f32(base)) != has_sign(exponent));
    }
    size = select_bits(size, 1.0, eq_f32(abs_f32(base), 1));
    let is_odd = is_whole && is_finite(exponent) && floor(exponent * 0.5) != exponent * 0.5;
    return select_bits(size, with_sign(size, base), is_odd);
}

// Long division of the significands, which is exact.
fn rem_f32(a: f32, b: f32) -> f32 {
    if !is_finite(a) || is_nan(b) || magnitude(b) == 0u { return nan(); }
    var rest = a;
    if magnitude(a) >= magnitude(b) {
        let sizes = vec2u(magnitude(a), magnitude(b));
        let powers = max(sizes >> vec2u(23u), vec2u(1u));
        let digits = sizes - ((powers - 1u) << vec2u(23u));
        var left = digits.x % digits.y;
        for (var shift = powers.x - powers.y; shift > 0u; shift -= min(shift, 8u)) {
            left = (left << min(shift, 8u)) % digits.y;
        }
        rest = with_sign(f32(left) / 8388608.0 * float(powers.y << 23u), a);
    }
    return select(rest, rest + b, magnitude(rest) != 0u && has_sign(rest) != has_sign(b));
}

// The sine and the cosine. The angle is reduced in integers, with the bits of 2 / pi that matter.
fn sine_cosine(x: f32) -> vec2f {
    if !is_finite(x) { return vec2f(nan()); }
    var angle = abs(x);
    var quadrant = 0u;
    if angle > 0.785 {
        var table = array(0u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u, 0xf534ddc0u, 0xdb629599u, 0x3c439041u);
        let skipped = (magnitude(x) >> 23u) - 120u;
        let at = skipped / 32u;
        let high = shl_u64(vec2u(table[at + 1u], table[at]), vec2u(skipped % 32u, 0u)).y;
        let low = shl_u64(vec2u(table[at + 2u], table[at + 1u]), vec2u(skipped % 32u, 0u)).y;
        let turns = mul_u64(vec2u(low, high), vec2u((magnitude(x) & 0x7fffffu) | 0x800000u, 0u));
        quadrant = (turns.y + 0x20000000u) >> 30u;
        angle = f32_from_i64(vec2u(turns.x, turns.y - (quadrant << 30u))) * 3.4061215800865545e-19;
    }
    let t = angle * angle;
    let s = angle * (1 - t * (1.0 / 6 - t * (1.0 / 120 - t * (1.0 / 5040 - t * (1.0 / 362880)))));
    let c = 1 - t * (0.5 - t * (1.0 / 24 - t * (1.0 / 720 - t * (1.0 / 40320 - t * (1.0 / 3628800)))));
    var both = select(vec2f(s, c), vec2f(c, -s), (quadrant & 1u) == 1u);
    both = select(both, -both, quadrant >= 2u);
    return vec2f(select(both.x, neg_f32(both.x), has_sign(x)), both.y);
}
fn sin_f32(x: f32) -> f32 { return sine_cosine(x).x; }
fn cos_f32(x: f32) -> f32 { return sine_cosine(x).y; }
fn tan_f32(x: f32) -> f32 {
    let both = sine_cosine(x);
    return both.x / both.y;
}

fn atan2_f32(y: f32, x: f32) -> f32 {
    if is_nan(x) || is_nan(y) { return nan(); }
    var ratio = div_f32(min(abs(x), abs(y)), max(abs(x), abs(y)));
    if is_infinite(x) || is_infinite(y) { ratio = 0; }
    if magnitude(x) == magnitude(y) { ratio = select(1.0, 0.0, magnitude(x) == 0u); }
    let is_large = ratio > 0.41421356;
    let s = select(ratio, (ratio - 1) / (ratio + 1), is_large);
    let t = s * s;
    let tail = 1.0 / 9 - t * (1.0 / 11 - t * (1.0 / 13 - t * (1.0 / 15 - t * (1.0 / 17))));
    var angle = s * (1 - t * (1.0 / 3 - t * (1.0 / 5 - t * (1.0 / 7 - t * tail))));
    angle += select(0.0, 0.78539816340, is_large);
    angle = select(angle, 1.57079632679 - angle, magnitude(y) > magnitude(x));
    return with_sign(select(angle, 3.14159265359 - angle, has_sign(x)), y);
}
fn atan_f32(x: f32) -> f32 { return atan2_f32(x, 1); }
fn asin_f32(x: f32) -> f32 { return atan2_f32(x, sqrt_f32((1 - x) * (1 + x))); }
fn acos_f32(x: f32) -> f32 { return atan2_f32(sqrt_f32((1 - x) * (1 + x)), x); }

fn cosh_f32(x: f32) -> f32 {
    let root = exp_f32(abs(x) * 0.5);
    return select(0.5 * (exp_f32(x) + exp_f32(-x)), (0.5 * root) * root, abs(x) > 80);
}
fn sinh_f32(x: f32) -> f32 {
    return with_sign(select(0.5 * (expm1_f32(x) - expm1_f32(-x)), cosh_f32(x), abs(x) > 80), x);
}
fn tanh_f32(x: f32) -> f32 {
    // Near 1 this rounds once. The slope, 1 - y * y, would magnify any further error.
    if lt_f32(1, abs(x)) {
        let e = exp_f32(-2 * abs(x));
        return with_sign(1 - 2 * e / (1 + e), x);
    }
    let t = expm1_f32(-2 * abs(x));
    return with_sign(t / (t + 2), x);
}
fn asinh_f32(x: f32) -> f32 {
    if !is_finite(x) { return x; }
    let size = abs(x);
    if size > 1e9 { return with_sign(log_f32(size) + 0.69314718056, x); }
    return with_sign(log1p_f32(size + size * size / (1 + sqrt(1 + size * size))), x);
}
fn acosh_f32(x: f32) -> f32 {
    if !le_f32(1, x) { return nan(); }
    if x > 1e9 { return log_f32(x) + 0.69314718056; }
    return log1p_f32((x - 1) + sqrt((x - 1) * (x + 1)));
}
fn atanh_f32(x: f32) -> f32 { return 0.5 * (log1p_f32(x) - log1p_f32(-x)); }

// The power series near zero, and elsewhere formula 7.1.26 of Abramowitz and Stegun.
fn erf_f32(x: f32) -> f32 {
    if !is_finite(x) { return select_bits(with_sign(1.0, x), x, is_nan(x)); }
    let s = x * x;
    let tail = 1.0 / 216 - s * (1.0 / 1320 - s * (1.0 / 9360 - s * (1.0 / 75600)));
    let near_zero = 1.1283791671 * x * (1 - s * (1.0 / 3 - s * (0.1 - s * (1.0 / 42 - s * tail))));
    let t = 1 / (1 + 0.3275911 * abs(x));
    let sum = 0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)));
    return select(with_sign(1 - t * sum * exp_f32(-s), x), near_zero, s < 0.5);
}

// The logarithm of the tail is a minimax polynomial, weighted by the tail.
fn normalcdf_f32(x: f32) -> f32 {
    if is_nan(x) { return x; }
    let t = select(13.0, abs(x), magnitude(x) < 0x41500000u);
    let high = -0.00025513314 + t * (6.776719e-5 + t * (-9.1754355e-6 + t * (6.6269075e-7 + t * -2.008025e-8)));
    let tail = select(0.0, exp2(-1 + t * (-1.1511048 + t * (-0.45921415 + t * (-0.05246526 + t * (0.0069890413 + t * (-4.165021e-5 + t * high)))))), t < 13);
    return select(1 - tail, tail, has_sign(x));
}
fn normalpdf_f32(x: f32) -> f32 {
    if is_nan(x) { return x; }
    return select(0.0, exp2(x * x * -0.72134752 - 1.32574806), magnitude(x) < 0x41500000u);
}

// The polynomials of Giles, "Approximating the erfinv function" (2010).
fn erfinv_f32(x: f32) -> f32 {
    if !lt_f32(abs_f32(x), 1) { return select_bits(nan(), with_sign(infinity(), x), eq_f32(abs_f32(x), 1)); }
    let w = -log_f32((1 - x) * (1 + x));
    if w < 5 {
        let t = w - 2.5;
        let tail = 0.00021858087 + t * (-4.39150654e-06 + t * (-3.5233877e-06 + t * (3.43273939e-07 + t * 2.81022636e-08)));
        return x * (1.50140941 + t * (0.246640727 + t * (-0.00417768164 + t * (-0.00125372503 + t * tail))));
    }
    let t = sqrt(w) - 3;
    let tail = 0.00573950773 + t * (-0.00367342844 + t * (0.00134934322 + t * (0.000100950558 - t * 0.000200214257)));
    return x * (2.83297682 + t * (1.00167406 + t * (0.00943887047 + t * (-0.0076224613 + t * tail))));
}

fn i32_from_f32(x: f32) -> i32 { return select(select(i32(x), 0x7fffffff, le_f32(2147483648.0, x)), 0, is_nan(x)); }
fn u32_from_f32(x: f32) -> u32 { return select(select(u32(x), 0xffffffffu, le_f32(4294967296.0, x)), 0u, is_nan(x)); }

// A key that orders as sorts do: NaNs come last, and the two zeros are equal.
fn key_f32(x: f32) -> u32 {
    return select(select(0x80000000u + magnitude(x), 0x80000000u - magnitude(x), has_sign(x)), 0xffffffffu, is_nan(x));
}

fn decode_e2m1(code: u32) -> f32 { return widen_float16(((code & 8u) << 12u) | ((code & 7u) << 9u)) * 16384; }
fn decode_e4m3(code: u32) -> f32 {
    let value = widen_float16(((code & 128u) << 8u) | ((code & 127u) << 7u)) * 256;
    return select(value, nan(), (code & 127u) == 127u);
}
fn decode_e8m0(code: u32) -> f32 { return select(float(max(code << 23u, 0x400000u)), nan(), code == 255u); }
