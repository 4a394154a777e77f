// Decides whether float16 can hold a KV head's operands, with one scale for each. If so the shaders on
// cooperative matrices take the head, and otherwise the plain ones do.

// Those of the scales of q, k, v and the cotangent, as in `scaling.wgsl`.
var<private> exponents: vec4i;

// A head is too wide if a whole row or column lies more than WIDEST powers of two below its operand's
// largest finite number, or if that is so far from 1 that a product of scales might overflow. With
// NEEDS_FINITE, so is one that holds a NaN or an infinity.
fn is_too_wide() -> bool {
    var tops = vec4u();
    var leasts = vec4u(0xffffffffu);
    var peaks = vec4u();
    for (var chunk = lane; chunk < p.chunks; chunk += lanes) {
        let at = 12 * ((batch * p.kv_heads + kv_head) * p.chunks + chunk);
        tops = max(tops, ranges_get4(at));
        leasts = min(leasts, ranges_get4(at + 4));
        if NEEDS_FINITE { peaks = max(peaks, ranges_get4(at + 8)); }
    }
    tops = subgroupMax(tops);
    let top = select(vec4i(tops >> vec4u(23u)) - 127, vec4i(), tops == vec4u());
    let least = vec4i(subgroupMin(leasts) >> vec4u(23u)) - 127;
    exponents = 15 - top;
    if NEEDS_FINITE && subgroupAny(any(peaks >= vec4u(infinity_bits()))) { return true; }
    return any((top - least > WIDEST) | (abs(top) > vec4i(48)));
}
