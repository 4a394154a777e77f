// The second GEMM of attention: a tile of weights times the others' features. A workgroup makes a
// slice of 128 features. Of each half,
// thread 16 * y + x has quad x, in a column for each of its owned items. Each run of 16 others is summed from zero.

var<private> low_sums: mat4x4f;
var<private> high_sums: mat4x4f;
// The total of each owned item's weights.
var<private> mixed_weight: vec4f;

fn first_feature(group: i32, thread: i32) -> i32 { return group % SLICES * 128 + thread % 16 * 4; }

fn fetch_mixed(item: i32, end: i32, at: i32) -> mat2x4f {
    let offset = mixed_offset(min(item, end - 1));
    let low = select(MIXED_WIDTH, at, item < end && (OWNS_KEYS || is_used(item)));
    return mat2x4f(mixed_features(offset, low), mixed_features(offset, low + 64));
}

// Sums a staged run again, without its hidden terms. `half` is where its features start in `of_others`.
fn visible_sums(half: i32, thread: i32) -> mat4x4f {
    var sums = mat4x4f();
    // The bound is 16, but only at run time, which keeps this rare loop short.
    for (var i = 0u; i < 16u + (u32(p.grid_width) >> 31u); i++) {
        let column = exchange_vec4f[thread / 16 * 16 + i32(i)];
        let next = add_outer(sums, column, of_others[half + 16 * i32(i) + thread % 16]);
        UNROLL j < 4 { sums[j] = select(next[j], sums[j], bitcast<u32>(column[j]) == LEFT_OUT); }
    }
    return sums;
}

fn mix_in(block: mat4x4f, others: vec2i, at: i32, thread: i32) {
    var weights = block;
    var next = fetch_mixed(others.x + thread / 16, others.y, at);
    for (var start = others.x; start < min(others.y, others.x + 64); start += 16) {
        exchange_vec4f[thread] = weights[0];
        of_others[thread] = next[0];
        if MIXED_WIDTH > 64 { of_others[THREADS + thread] = next[1]; }
        workgroupBarrier();
        // Rotating the block, and not indexing it, keeps it in registers.
        weights = mat4x4f(weights[1], weights[2], weights[3], weights[0]);
        next = fetch_mixed(start + 16 + thread / 16, others.y, at);
        var low = mat4x4f();
        var high = mat4x4f();
        var total = vec4f();
        UNROLL i < 16 {
            let column = exchange_vec4f[thread / 16 * 16 + i];
            total += column;
            low = add_outer(low, column, of_others[16 * i + thread % 16]);
            if MIXED_WIDTH > 64 { high = add_outer(high, column, of_others[THREADS + 16 * i + thread % 16]); }
        }
        // A feature that is not finite shows in every column, whatever its weights.
        let probe = low[0] + high[0];
        if !is_finite((probe.x + probe.y) + (probe.z + probe.w)) {
            low = visible_sums(0, thread);
            if MIXED_WIDTH > 64 { high = visible_sums(THREADS, thread); }
        }
        low_sums += low;
        high_sums += high;
        mixed_weight += total;
        workgroupBarrier();
    }
}

fn put_sums(at: i32, thread: i32) {
    let first = first_owned + thread / 16 * 4;
    UNROLL i < 4 {
        if first + i >= owned_count() { return; }
        put(first + i, at, low_sums[i]);
        if MIXED_WIDTH > 64 { put(first + i, at + 64, high_sums[i]); }
    }
}
