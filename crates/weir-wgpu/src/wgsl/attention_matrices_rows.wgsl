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

fn run(group: i32, thread: i32) {
    var keys = begin(group);
    if is_too_wide() { return; }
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
    let factor = weight_of(reference, whole.x) / nonzero(whole.y) * select(1.0, bitcast<f32>(p.scale), BACKWARD);
    let unscale = vec4i(-exponent - exponents.z - select(0, exponents.y + exponents.w, BACKWARD));
    UNROLL i < RESULT_BLOCKS {
        let share = read_share(sums[i]);
        UNROLL j < QUADS { if is_stored { put(row, i * BLOCK + share_start() + 4 * j, times_power_of_two(share[j] * factor, unscale)); } }
    }
}
