// Brings bfloat16 into float16, which has more digits and less range. A *line* of numbers is scaled by
// the power of two that puts its largest finite one in [2^15, 2^16). That is exact down to 2^-17. A
// smaller number is off by less than 2^-24, and its line is then *inexact*.

// `top` is the bits of a bfloat16's magnitude.
fn exponent_for(top: u32) -> i32 { return min(142 - i32(top >> 7u), 126); }
fn power_of_two(exponent: i32) -> f32 { return float(u32(exponent + 127) << 23u); }
// In two steps, since the exponent may be twice what a float32 holds.
fn times_power_of_two(x: vec4f, exponent: vec4i) -> vec4f {
    let first = exponent >> vec4u(1u);
    let part = x * bitcast<vec4f>((first + 127) << vec4u(23u));
    return part * bitcast<vec4f>((exponent - first + 127) << vec4u(23u));
}

// Eight 16-bit elements on their way from memory. Unless it `exists` they stand for zeros, which are put
// in only as it is staged, so that nothing waits for the load before.
struct Octet { bits: vec4u, exists: bool }

fn as_halves(low: vec4f, high: vec4f) -> vec4u {
    return vec4u(pack2x16float(low.xy), pack2x16float(low.zw), pack2x16float(high.xy), pack2x16float(high.zw));
}
fn scaled_halves(octet: mat2x4f, factors: mat2x4f) -> vec4u { return as_halves(octet[0] * factors[0], octet[1] * factors[1]); }
