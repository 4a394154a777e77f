// Attention for one row, as in decoding, in the order of `attention_forward.wgsl`. A workgroup takes
// four blocks of keys at a time. First each thread scores a key. Then, for each of SLICES of 64
// features, 16 threads sum each run of 16 keys, each thread with a quad of the features.
//
// If IS_SPLIT (flash-decoding), a workgroup takes only those four, and `attention_merge.wgsl` follows.

var<workgroup> query: array<vec4f, 2 * HEAD_OCTETS>;
var<workgroup> weights: array<u32, THREADS>;
var<workgroup> block_tops: array<f32, 4>;
var<workgroup> run_totals: array<f32, 16>;
var<workgroup> run_sums: array<vec4f, THREADS>;

alias KeyOctets = array<mat2x4f, OCTETS_AT_ONCE>;

fn fetch_key(key: i32, first: i32) -> KeyOctets {
    var features: KeyOctets;
    UNROLL i < OCTETS_AT_ONCE {
        let left = p.head_dim - 8 * (first + i);
        features[i] = k_loose_two(k_offset(key) + 8 * (first + i), left);
        if !WHOLE_OCTETS { features[i] = trimmed_two(features[i], left); }
    }
    return features;
}

fn fetch_values(first: i32, last: i32, at: i32) -> array<vec4f, 16> {
    var values: array<vec4f, 16>;
    UNROLL i < 16 { values[i] = v_loose(v_offset(min(first + i, last)) + at, p.value_dim - at); }
    return values;
}

// A block's highest score and total weight, and a quad of its sums.
fn block_totals(block: i32) -> vec2f {
    var total = 0.0;
    UNROLL i < 4 { total += run_totals[4 * block + i]; }
    return vec2f(block_tops[block], total);
}
fn block_sums(block: i32, quad: i32) -> vec4f {
    var sums = vec4f();
    UNROLL i < 4 { sums += run_sums[64 * block + 16 * i + quad]; }
    return sums;
}

fn run(group: i32, thread: i32) {
    let split = select(0, i32(u32(group) / u32(p.all_heads * p.rows)), IS_SPLIT);
    var keys = in_blocks(begin(group - split * p.all_heads * p.rows), 64, thread);
    if IS_SPLIT {
        keys.x += split * THREADS;
        keys.y = min(keys.y, keys.x + THREADS);
    }
    let row = first_owned;
    let team = thread >> 4u;
    let quad = thread & 15;
    let own_query = q_features(q_offset(row), 4 * thread);
    // Team `i` merges the blocks of slice `i`.
    var whole = vec2f(HIDDEN, 0);
    var sums = vec4f();
    for (; keys.x < keys.y; keys.x += THREADS) {
        let key = min(keys.x + thread, keys.y - 1);
        var features = fetch_key(key, 0);
        var values = fetch_values(keys.x + 16 * team, keys.y - 1, 4 * quad);
        if thread < 2 * HEAD_OCTETS { query[thread] = own_query; }
        workgroupBarrier();
        var product = 0.0;
        for (var first = 0; first < HEAD_OCTETS; first += OCTETS_AT_ONCE) {
            if first > 0 { features = fetch_key(key, first); }
            UNROLL i < OCTETS_AT_ONCE {
                UNROLL j < 2 {
                    // As `add_product` does.
                    let a = query[2 * (first + i) + j];
                    let b = features[i][j];
                    product = fma(a.x, b.x, fma(a.y, b.y, fma(a.z, b.z, fma(a.w, b.w, product))));
                }
            }
        }
        let exists = keys.x + thread < keys.y;
        let own = select(HIDDEN, score(product, row, key), exists);
        let top = team_max(own, thread);
        weights[thread] = select(LEFT_OUT, bitcast<u32>(weight_of(own, top)), bitcast<u32>(own) != HIDDEN_BITS);
        if (thread & 63) == 0 { block_tops[thread >> 6u] = top; }

        for (var slice = 0; slice < SLICES; slice++) {
            if slice > 0 { values = fetch_values(keys.x + 16 * team, keys.y - 1, 64 * slice + 4 * quad); }
            workgroupBarrier();
            var total = 0.0;
            var mixed = vec4f();
            UNROLL i < 16 {
                let weight = weights[16 * team + i];
                mixed = select(fma(vec4f(float(weight)), values[i], mixed), mixed, weight == LEFT_OUT);
                total += float(weight);
            }
            run_sums[thread] = mixed;
            if quad == 0 { run_totals[team] = total; }
            workgroupBarrier();
            if IS_SPLIT {
                if team < 4 { put_block(row, 4 * split + team, 64 * slice + 4 * quad, block_sums(team, quad), block_totals(team)); }
            } else if team == slice {
                for (var block = 0; block < min(4, (keys.y - keys.x + 63) >> 6u); block++) {
                    add_block(&whole, &sums, block_totals(block), block_sums(block, quad));
                }
            }
        }
    }
    if !IS_SPLIT && team < SLICES { put(row, 4 * thread, sums * last_factor(whole, sink(row))); }
}
