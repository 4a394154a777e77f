// What the shaders of FlashAttention (Dao, "FlashAttention-2", arXiv:2307.08691) share.
//
// With grouped-query attention (GQA), the queries of all the heads that share a KV head are the *rows*
// of one matrix. A workgroup owns OWNED rows, or keys if OWNS_KEYS, and streams the *others* past them.

// The score of a key that a query may not see. Shaders cannot rely on arithmetic with infinities, so
// the lowest finite number stands for it, and `visible` keeps other scores above that.
const HIDDEN = -0x1.fffffep127f;
const HIDDEN_BITS = 0xff7fffffu;
const MINUS_INFINITY_BITS = 0xff800000u;

fn visible(score: f32) -> f32 {
    let bits = bitcast<u32>(score);
    return float(select(bits, HIDDEN_BITS - 1u, (bits == HIDDEN_BITS) | (bits == MINUS_INFINITY_BITS)));
}
// Adds a mask's or a sink's number to a score. Minus infinity hides it.
fn add_bias(score: f32, bias: f32) -> f32 {
    return select(visible(score + bias), HIDDEN, bitcast<u32>(bias) == MINUS_INFINITY_BITS);
}

// A score's weight, relative to that of a higher score.
fn weight_of(score: f32, top: f32) -> f32 { return select(exp_f32(score - top), 0.0, bitcast<u32>(score) == HIDDEN_BITS); }
fn weights_of(scores: vec4f, tops: vec4f) -> vec4f {
    return vec4f(weight_of(scores.x, tops.x), weight_of(scores.y, tops.y), weight_of(scores.z, tops.z), weight_of(scores.w, tops.w));
}
// The weight of a hidden score is -0. Its term is left out, since 0 times a NaN or an infinity is not 0.
const LEFT_OUT = 0x80000000u;
fn marked(weights: vec4f, scores: vec4f) -> vec4f {
    return bitcast<vec4f>(select(bitcast<vec4u>(weights), vec4u(LEFT_OUT), bitcast<vec4u>(scores) == vec4u(HIDDEN_BITS)));
}
// A row that sees no key has weights that total 0. Dividing them by 1 in its place gives zeros.
fn nonzero(total: f32) -> f32 { return select(total, 1.0, magnitude(total) == 0u); }

var<private> batch: i32;
var<private> kv_head: i32;
var<private> first_owned: i32;

fn query_of(row: i32) -> i32 { return i32(u32(row) / u32(p.gqa_ratio)); }
fn row_offset(row: i32, strides: vec3i) -> i32 {
    let query = query_of(row);
    return dot(vec3i(batch, (kv_head - query) * p.gqa_ratio + row, query), strides);
}
fn key_offset(key: i32, strides: vec3i) -> i32 { return dot(vec3i(batch, kv_head, key), strides); }
fn row_number(row: i32) -> i32 { return (batch * p.kv_heads + kv_head) * p.rows + row; }
fn owned_count() -> i32 { return select(p.rows, p.keys, OWNS_KEYS); }
// Items past the end repeat the last one, and are not stored.
fn owned(i: i32) -> i32 { return min(first_owned + i, owned_count() - 1); }

fn key_number(key: i32) -> i32 { return (batch * p.kv_heads + kv_head) * p.keys + key; }

// The ranges that the window lets through.
fn keys_seen_by(row: i32) -> vec2i {
    return clamp(query_of(row) + (p.keys - p.queries + 1) + vec2i(-p.window_left, p.window_right), vec2i(), vec2i(p.keys));
}
fn rows_that_see(key: i32) -> vec2i {
    return clamp(key - (p.keys - p.queries) + vec2i(-p.window_right, p.window_left), vec2i(), vec2i(p.queries)) * p.gqa_ratio;
}
// Whether any row sees a key. If none does, it is read as zeros, since it may hold NaNs.
fn is_used(key: i32) -> bool { return (key >= keys_seen_by(0).x) & mask_lets_through(key); }

// Takes this group's items, and gives the range of the others that can have weight. Under a causal
// mask the last rows have the most work, so they start first.
fn begin(group: i32) -> vec2i {
    let tile = i32(u32(group) / u32(p.all_heads));
    let head = group - tile * p.all_heads;
    first_owned = select((p.rows - 1) / OWNED - tile, tile, OWNS_KEYS) * OWNED;
    batch = i32(u32(head) / u32(p.kv_heads));
    kv_head = head - batch * p.kv_heads;
    if OWNS_KEYS { return vec2i(rows_that_see(first_owned).x, rows_that_see(owned(OWNED - 1)).y); }
    return vec2i(keys_seen_by(first_owned).x, keys_seen_by(owned(OWNED - 1)).y);
}

var<workgroup> first_used: atomic<i32>;

// Widens a range of keys to start where a block does. Blocks are counted from the first key that the
// mask lets through, so padding before that changes nothing. Every thread must call this.
fn in_blocks(keys: vec2i, block: i32, thread: i32) -> vec2i {
    var origin = 0;
    if HAS_MASK {
        if thread == 0 { atomicStore(&first_used, p.keys); }
        origin = p.keys;
        for (var start = 0; start < origin; start += THREADS) {
            workgroupBarrier();
            if start + thread < p.keys && mask_lets_through(start + thread) { atomicMin(&first_used, start + thread); }
            workgroupBarrier();
            origin = atomicLoad(&first_used);
        }
    }
    return vec2i(origin + max(keys.x - origin, 0) / block * block, keys.y);
}

fn score(product: f32, row: i32, key: i32) -> f32 {
    let seen = keys_seen_by(row);
    return select(HIDDEN, masked(product * bitcast<f32>(p.scale), row, key), (key >= seen.x) & (key < seen.y));
}

fn scores(products: vec4f, rows: vec4i, keys: vec4i) -> vec4f {
    return vec4f(
        score(products.x, rows.x, keys.x),
        score(products.y, rows.y, keys.y),
        score(products.z, rows.z, keys.z),
        score(products.w, rows.w, keys.w),
    );
}

// What two sums of weights are multiplied by as they are merged, given the scores that they are relative to.
fn merge_factors(a: f32, b: f32) -> vec2f { return vec2f(weight_of(a, max(a, b)), weight_of(b, max(a, b))); }
fn merged(a: vec4f, b: vec4f, factors: vec2f) -> vec4f { return fma(b, factors.yyyy, a * factors.x); }

// Each holds the highest of some scores, and their total weight relative to that one's.
fn join(a: vec2f, b: vec2f) -> vec2f { return vec2f(max(a.x, b.x), merged(a.yyyy, b.yyyy, merge_factors(a.x, b.x)).x); }

fn add_block(whole: ptr<function, vec2f>, sums: ptr<function, vec4f>, block: vec2f, block_sums: vec4f) {
    *sums = merged(*sums, block_sums, merge_factors((*whole).x, block.x));
    *whole = join(*whole, block);
}

// What makes a row's result of its sums.
fn last_factor(of_keys: vec2f, sink: f32) -> f32 {
    let whole = join(of_keys, vec2f(sink, 1));
    return weight_of(of_keys.x, whole.x) / nonzero(whole.y);
}
