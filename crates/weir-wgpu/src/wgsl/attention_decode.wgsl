// Attention for a few rows, as in decoding, in the order of `attention_forward.wgsl`. A workgroup takes
// four blocks of keys at a time. First each thread scores a key. Then LANES threads take each row's
// block, each with a quad of the values' features.
//
// If IS_SPLIT (flash-decoding), a workgroup takes only those four, and `attention_merge.wgsl` follows.

const QUERY_QUADS = 2 * HEAD_OCTETS;
var<workgroup> queries: array<vec4f, OWNED * QUERY_QUADS>;
// Each row's scores, and then their weights.
var<workgroup> weights: array<f32, OWNED * THREADS>;
var<workgroup> block_sums: array<vec4f, THREADS>;
// Each row's blocks' highest scores and total weights.
var<workgroup> block_totals: array<vec2f, 4 * OWNED>;

fn score_key(key: i32, end: i32) -> vec4f {
    var products = vec4f();
    if key >= end { return vec4f(HIDDEN); }
    var features: array<mat2x4f, OCTETS_AT_ONCE>;
    for (var first = 0; first < HEAD_OCTETS; first += OCTETS_AT_ONCE) {
        UNROLL i < OCTETS_AT_ONCE { features[i] = k_two(k_offset(key) + 8 * (first + i), p.head_dim - 8 * (first + i)); }
        UNROLL i < OCTETS_AT_ONCE {
            UNROLL row < OWNED {
                UNROLL j < 2 {
                    // As `add_product` does.
                    let a = queries[row * QUERY_QUADS + 2 * (first + i) + j];
                    let b = features[i][j];
                    products[row] = fma(a.x, b.x, fma(a.y, b.y, fma(a.z, b.z, fma(a.w, b.w, products[row]))));
                }
            }
        }
    }
    UNROLL row < OWNED { products[row] = score(products[row], owned(row), key); }
    return products;
}

fn run(group: i32, thread: i32) {
    var keys = in_blocks(begin(group / p.splits), 64, thread);
    if IS_SPLIT {
        keys.x += group % p.splits * THREADS;
        keys.y = min(keys.y, keys.x + THREADS);
        if keys.x >= keys.y { return; }
    }
    for (var i = thread; i < OWNED * QUERY_QUADS; i += THREADS) {
        queries[i] = q_features(q_offset(owned(i / QUERY_QUADS)), i % QUERY_QUADS * 4);
    }
    let at = i32(u32(thread) % LANES) * 4;
    let row = i32(u32(thread) / LANES % OWNED);
    let block = i32(u32(thread) / (LANES * OWNED));
    let is_stored = first_owned + row < p.rows && at < p.value_dim;
    var whole = vec2f(HIDDEN, 0);
    var sums = vec4f();
    for (; keys.x < keys.y; keys.x += THREADS) {
        workgroupBarrier();
        let scores = score_key(keys.x + thread, keys.y);
        let tops = team_max(scores, thread);
        UNROLL i < OWNED {
            weights[i * THREADS + thread] = weight_of(scores[i], tops[i]);
            if thread % 64 == 0 { block_totals[4 * i + thread / 64].x = tops[i]; }
        }
        workgroupBarrier();

        var total = 0.0;
        var mixed = vec4f();
        for (var first = 64 * block; block < 4 && first < min(64 * block + 64, keys.y - keys.x); first += 16) {
            var values: array<vec4f, 16>;
            UNROLL i < 16 {
                let key = min(keys.x + first + i, keys.y - 1);
                values[i] = v_features(v_offset(key), select(p.value_dim, at, keys.x + first + i == key && is_used(key)));
            }
            UNROLL i < 16 {
                let weight = weights[row * THREADS + first + i];
                mixed = fma(vec4f(weight), values[i], mixed);
                total += weight;
            }
        }
        if IS_SPLIT {
            if block < 4 && is_stored { put_block(first_owned + row, group % p.splits * 4 + block, at, mixed, vec2f(block_totals[4 * row + block].x, total)); }
            return;
        }
        block_sums[thread] = mixed;
        if block < 4 && at == 0 { block_totals[4 * row + block].y = total; }
        workgroupBarrier();
        if block == 0 { UNROLL i < 4 { add_block(&whole, &sums, block_totals[4 * row + i], block_sums[thread + i * LANES * OWNED]); } }
    }
    if block == 0 && is_stored { put(first_owned + row, at, sums * last_factor(whole, sink(first_owned + row))); }
}
