// Weights whose codes of BITS are packed into words. Each GROUP of them has its `factors`.

// The four weights whose codes start at the word's lowest bit.
fn unpack(word: u32, of_group: vec2f) -> vec4f {
    return decode((vec4u(word) >> (vec4u(0, 1, 2, 3) * BITS)) & vec4u((1u << BITS) - 1u), of_group);
}

fn straddles(shift: u32) -> bool { return 8u % BITS != 0u && shift + 4u * BITS > 32u; }

fn right(any_line: i32, any_at: i32) -> vec4f {
    let line = min(any_line, p.lines - 1);
    let at = u32(min(any_at, p.length - 4));
    let shift = at * BITS % 32u;
    var word = codes(line, at * BITS / 32u) >> shift;
    if straddles(shift) { word |= codes(line, at * BITS / 32u + 1u) << (32u - shift); }
    return select(vec4f(), unpack(word, factors(line, at / GROUP)), (any_line < p.lines) & (any_at < p.length));
}
