// Functions of complex numbers, as pairs of a real and an imaginary part.

fn has_nan(z: vec2f) -> bool { return is_nan(z.x) || is_nan(z.y); }
fn times_i(z: vec2f) -> vec2f { return vec2f(neg_f32(z.y), z.x); }
fn over_i(z: vec2f) -> vec2f { return vec2f(z.y, neg_f32(z.x)); }
fn real_c64(z: vec2f) -> f32 { return z.x; }
fn imag_c64(z: vec2f) -> f32 { return z.y; }
fn conj_c64(z: vec2f) -> vec2f { return vec2f(z.x, neg_f32(z.y)); }
fn neg_c64(z: vec2f) -> vec2f { return vec2f(neg_f32(z.x), neg_f32(z.y)); }
fn mul_c64(a: vec2f, b: vec2f) -> vec2f { return vec2f(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x); }
fn eq_c64(a: vec2f, b: vec2f) -> bool { return eq_f32(a.x, b.x) && eq_f32(a.y, b.y); }
fn lt_c64(a: vec2f, b: vec2f) -> bool { return !has_nan(a) && !has_nan(b) && select(lt_f32(a.x, b.x), lt_f32(a.y, b.y), eq_f32(a.x, b.x)); }
fn le_c64(a: vec2f, b: vec2f) -> bool { return lt_c64(a, b) || eq_c64(a, b); }
fn max_c64(a: vec2f, b: vec2f) -> vec2f { return select(b, a, lt_c64(b, a) || has_nan(a)); }
fn min_c64(a: vec2f, b: vec2f) -> vec2f { return select(b, a, lt_c64(a, b) || has_nan(a)); }
fn key_c64(z: vec2f) -> vec2u { return select(vec2u(key_f32(z.y), key_f32(z.x)), ~vec2u(), has_nan(z)); }

// A power of two that brings the larger part near 1, so that its square is in range.
fn unit_scale(z: vec2f) -> f32 {
    return float((254u - clamp(max(magnitude(z.x), magnitude(z.y)) >> 23u, 1u, 253u)) << 23u);
}
fn abs_c64(z: vec2f) -> f32 {
    if is_infinite(z.x) || is_infinite(z.y) { return infinity(); }
    let scaled = z * unit_scale(z);
    return div_f32(sqrt_f32(dot(scaled, scaled)), unit_scale(z));
}
fn sign_c64(z: vec2f) -> vec2f {
    let size = abs_c64(z);
    return select(vec2f(div_f32(z.x, size), div_f32(z.y, size)), vec2f(), eq_c64(z, vec2f()));
}
fn div_c64(a: vec2f, b: vec2f) -> vec2f {
    if eq_c64(b, vec2f()) { return vec2f(div_f32(a.x, 0), div_f32(a.y, 0)); }
    if is_infinite(abs_c64(b)) && is_finite(a.x) && is_finite(a.y) { return vec2f(); }
    let scaled = b * unit_scale(b);
    let top = mul_c64(a * unit_scale(b), conj_c64(scaled));
    return vec2f(div_f32(top.x, dot(scaled, scaled)), div_f32(top.y, dot(scaled, scaled)));
}
fn sqrt_c64(z: vec2f) -> vec2f {
    if is_infinite(z.y) { return vec2f(infinity(), z.y); }
    let large = sqrt_f32(0.5 * abs(z.x) + 0.5 * abs_c64(z));
    let small = select(div_f32(abs(z.y), 2 * large), 0.0, magnitude(large) == 0u);
    return select(vec2f(small, with_sign(large, z.y)), vec2f(large, with_sign(small, z.y)), le_f32(0, z.x));
}
fn rsqrt_c64(z: vec2f) -> vec2f { return div_c64(vec2f(1, 0), sqrt_c64(z)); }

// The cosine and the sine of an angle, each times a size of its own.
fn polar(sizes: vec2f, angle: f32) -> vec2f {
    let z = sizes * sine_cosine(angle).yx;
    return vec2f(z.x, select(z.y, angle, magnitude(angle) == 0u));
}
fn exp_c64(z: vec2f) -> vec2f { return polar(vec2f(exp_f32(z.x)), z.y); }
fn log_c64(z: vec2f) -> vec2f { return vec2f(log_f32(abs_c64(z)), atan2_f32(z.y, z.x)); }
fn log2_c64(z: vec2f) -> vec2f { return log_c64(z) * 1.44269504089; }
fn log10_c64(z: vec2f) -> vec2f { return log_c64(z) * 0.4342944819; }
fn log1p_c64(z: vec2f) -> vec2f {
    if lt_f32(abs_c64(z), 0.5) { return vec2f(0.5 * log1p_f32(z.x * (2 + z.x) + z.y * z.y), atan2_f32(z.y, 1 + z.x)); }
    return log_c64(vec2f(1 + z.x, z.y));
}
fn pow_c64(base: vec2f, exponent: vec2f) -> vec2f {
    if eq_c64(exponent, vec2f()) { return vec2f(1, 0); }
    if eq_c64(base, vec2f()) && lt_f32(0, exponent.x) { return vec2f(); }
    return exp_c64(mul_c64(exponent, log_c64(base)));
}

fn sinh_c64(z: vec2f) -> vec2f { return polar(vec2f(sinh_f32(z.x), cosh_f32(z.x)), z.y); }
fn cosh_c64(z: vec2f) -> vec2f { return polar(vec2f(cosh_f32(z.x), sinh_f32(z.x)), z.y); }
fn tanh_c64(z: vec2f) -> vec2f {
    if lt_f32(40, abs_f32(z.x)) { return vec2f(with_sign(1.0, z.x), 0); }
    return div_c64(sinh_c64(z), cosh_c64(z));
}
fn sin_c64(z: vec2f) -> vec2f { return over_i(sinh_c64(times_i(z))); }
fn cos_c64(z: vec2f) -> vec2f { return cosh_c64(times_i(z)); }
fn tan_c64(z: vec2f) -> vec2f { return over_i(tanh_c64(times_i(z))); }

// The inverse functions follow Kahan's "Branch cuts for complex elementary functions" (1987).
fn asin_c64(z: vec2f) -> vec2f {
    let a = sqrt_c64(vec2f(1 - z.x, neg_f32(z.y)));
    let b = sqrt_c64(vec2f(1 + z.x, z.y));
    return vec2f(atan2_f32(z.x, a.x * b.x - a.y * b.y), asinh_f32(a.x * b.y - a.y * b.x));
}
fn acos_c64(z: vec2f) -> vec2f {
    let a = sqrt_c64(vec2f(1 - z.x, neg_f32(z.y)));
    let b = sqrt_c64(vec2f(1 + z.x, z.y));
    return vec2f(2 * atan2_f32(a.x, b.x), asinh_f32(b.x * a.y - b.y * a.x));
}
fn acosh_c64(z: vec2f) -> vec2f {
    let a = sqrt_c64(vec2f(z.x - 1, z.y));
    let b = sqrt_c64(vec2f(z.x + 1, z.y));
    return vec2f(asinh_f32(dot(a, b)), 2 * atan2_f32(a.y, b.x));
}
fn atanh_c64(z: vec2f) -> vec2f { return 0.5 * (log1p_c64(z) - log1p_c64(neg_c64(z))); }
fn atan_c64(z: vec2f) -> vec2f { return over_i(atanh_c64(times_i(z))); }
fn asinh_c64(z: vec2f) -> vec2f { return times_i(asin_c64(over_i(z))); }
