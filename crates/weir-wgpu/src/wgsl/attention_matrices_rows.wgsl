// FlashAttention on cooperative matrices for a tile of rows: the result, or if BACKWARD the gradient
// of q, with the totals that `attention_totals.wgsl` describes.
//
// Rescaling the sums means moving them through memory. So a row's weights are relative to a reference
// that follows its highest score only once that is SLACK powers of two ahead.

const SLACK = 4;

fn rescaled(sums: Block, factor: f32) -> Block {
    let share = read_share(sums);
    subgroupBarrier();
    UNROLL i < QUADS { put_singles(own_index() * SCORES_PITCH + share_start() + 4 * i, share[i] * factor); }
    subgroupBarrier();
    var block: Block;
    UNROLL j < BLOCK_STEPS { block[j] = load_sums(subgroup * SIZE * SCORES_PITCH + j * SIZE, SCORES_PITCH); }
    return block;
}

// Matrices cannot leave a term out, and a hidden key's weight of 0 times a NaN or an infinity is not 0.
// So in a block that some row does not see whole, such features are *dropped*: staged as zeros, and added
// at the end to the rows that see them. These bound the keys that had any.
var<workgroup> first_dropped: atomic<i32>;
var<workgroup> last_dropped: atomic<i32>;

// The sign bit of each element whose exponent is all ones.
fn non_finite(octet: Octet) -> vec4u {
    return ((octet.bits & vec4u(EXPONENT_BITS)) + (0x80008000u - EXPONENT_BITS)) & vec4u(0x80008000u);
}
fn dropped_from(octet: Octet, key: i32) -> Octet {
    let flags = non_finite(octet);
    if all(flags == vec4u()) || !octet.exists { return octet; }
    atomicMin(&first_dropped, key);
    atomicMax(&last_dropped, key);
    return Octet(octet.bits & ~((flags >> vec4u(15u)) * 0xffffu), true);
}
fn drop_non_finite(first: i32, thread: i32) {
    if BACKWARD {
        UNROLL i < FIRST_OCTETS { first_octets[i] = dropped_from(first_octets[i], first + octet_place(thread, i, FIRST_STEPS).x); }
    }
    UNROLL i < SECOND_OCTETS { second_octets[i] = dropped_from(second_octets[i], first + octet_place(thread, i, SECOND_STEPS).x); }
}
// A quad of the sum of those mixed features of some keys that a row sees and that are not finite.
fn dropped_terms(row: i32, keys: vec2i, at: i32) -> vec4f {
    var sum = vec4f();
    for (var key = keys.x; key < keys.y; key++) {
        let quad = mixed_quad(key, at);
        let is_dropped = (bitcast<vec4u>(quad) & vec4u(0x7fffffffu)) >= vec4u(infinity_bits());
        if any(is_dropped) && bitcast<u32>(masked(0, row, key)) != HIDDEN_BITS { sum += select(vec4f(), quad, is_dropped); }
    }
    return sum;
}

fn run(group: i32, thread: i32) {
    var keys = begin(group);
    if is_too_wide() { return; }
    if thread == 0 {
        atomicStore(&first_dropped, p.keys);
        atomicStore(&last_dropped, -1);
    }
    let seen_by_all = vec2i(keys_seen_by(owned(OWNED - 1)).x, keys_seen_by(first_owned).y);
    keys = in_blocks(keys, BLOCK, thread);
    load_owned(keys, thread);
    let row = owned(own_index());

    var exponent = 15 - SLACK;
    var delta = 0.0;
    if BACKWARD {
        let of_row = delta_and_top(row, share_start() / QUADS, 4 * SHARERS);
        delta = share_sum(of_row.x);
        // The gradients of a row's scores are as much smaller as its cotangent is.
        let room = exponent_for(bitcast<u32>(share_max(of_row.y)) >> 16u) - exponents.w;
        exponent = gradient_exponent(SLACK) + clamp(room, 0, 32);
    }
    let scaled_delta = delta * power_of_two(exponents.z + exponents.w);

    var sums: array<Block, RESULT_BLOCKS>;
    UNROLL i < RESULT_BLOCKS { UNROLL j < BLOCK_STEPS { sums[i][j] = zeros; } }
    var reference = HIDDEN;
    var total = 0.0;
    for (; keys.x < keys.y; keys.x += BLOCK) {
        if HAS_MASK || keys.x < seen_by_all.x || min(keys.x + BLOCK, keys.y) > seen_by_all.y { drop_non_finite(keys.x, thread); }
        stage(true, thread);
        fetch(true, keys + vec2i(BLOCK, 0), thread);
        workgroupBarrier();
        if !multiplies() { continue; }

        var share = block_scores(keys);
        var tops = share[0];
        UNROLL i < QUADS { tops = max(tops, share[i]); }
        let top = share_max(max(max(tops.x, tops.y), max(tops.z, tops.w)));
        let is_first = bitcast<u32>(reference) == HIDDEN_BITS;
        let is_ahead = !is_first & (top - reference > SLACK / LOG2_E);
        if subgroupAny(is_ahead) {
            let factor = select(1.0, weight_of(reference, top), is_ahead);
            total *= factor;
            UNROLL i < RESULT_BLOCKS { sums[i] = rescaled(sums[i], factor); }
        }
        reference = select(reference, top, is_first | is_ahead);
        var added = vec4f();
        UNROLL i < QUADS {
            share[i] = scaled_weights(share[i], vec4f(unhidden(reference)), f32(exponent));
            added += share[i];
        }
        total += (added.x + added.y) + (added.z + added.w);
        if BACKWARD {
            let products = read_share(second_products());
            UNROLL i < QUADS { share[i] *= products[i] - scaled_delta; }
        }
        let weights = as_matrices(share);
        UNROLL i < RESULT_BLOCKS { sums[i] = mixed(sums[i], weights, !BACKWARD, i * BLOCK); }
    }
    if !multiplies() { return; }

    let whole = join(vec2f(reference, share_sum(total) * power_of_two(-exponent)), vec2f(sink(row), 1));
    let is_stored = first_owned + own_index() < p.rows && lane < SIZE * SHARERS;
    if is_stored && share_start() == 0 { put_totals(row, whole, delta); }
    var factor = weight_of(reference, whole.x) / nonzero(whole.y) * select(1.0, bitcast<f32>(p.scale), BACKWARD);
    let seen = keys_seen_by(row);
    let dropped = vec2i(max(seen.x, atomicLoad(&first_dropped)), min(seen.y, atomicLoad(&last_dropped) + 1));
    // A key that is not finite spoils its score, and so the whole row. A value has spoilt the delta already.
    if BACKWARD && dropped.x < dropped.y {
        for (var at = 0; at < p.head_dim; at += 4) {
            if any(bitcast<vec4u>(dropped_terms(row, dropped, at)) != vec4u()) { factor = nan(); }
        }
    }
    let unscale = vec4i(-exponent - exponents.z - select(0, exponents.y + exponents.w, BACKWARD));
    UNROLL i < RESULT_BLOCKS {
        let share = read_share(sums[i]);
        UNROLL j < QUADS {
            let at = i * BLOCK + share_start() + 4 * j;
            var quad = times_power_of_two(share[j] * factor, unscale);
            if !BACKWARD && dropped.x < dropped.y {
                let terms = dropped_terms(row, dropped, at);
                quad = select(quad + terms, quad, bitcast<vec4u>(terms) == vec4u());
            }
            if is_stored { put(row, at, quad); }
        }
    }
}
