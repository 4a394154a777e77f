// FlashAttention's backward pass on cooperative matrices, for a tile of keys: the gradient of k if
// OF_K, and that of v if OF_V.

// The totals of a row of the block. Those past the end repeat the last, and their scores are hidden.
fn fetch_totals(rows: vec2i, thread: i32) -> vec4f {
    return bitcast<vec4f>(totals_get4(4 * row_number(max(min(rows.x + (thread & (BLOCK - 1)), rows.y - 1), 0))));
}

var<workgroup> row_totals: array<f32, 3 * BLOCK>;

// One of the three totals, for the `i`th quad of a lane's share.
fn four_totals(which: i32, i: i32) -> vec4f {
    let at = which * BLOCK + share_start() + 4 * i;
    return vec4f(row_totals[at], row_totals[at + 1], row_totals[at + 2], row_totals[at + 3]);
}

fn run(group: i32, thread: i32) {
    var rows = begin(group);
    if is_too_wide() { return; }
    load_owned(rows, thread);
    var totals = fetch_totals(rows, thread);
    let exponent = gradient_exponent(0);

    var k_sums: array<Block, FIRST_BLOCKS>;
    var v_sums: array<Block, SECOND_BLOCKS>;
    UNROLL i < FIRST_BLOCKS { UNROLL j < BLOCK_STEPS { k_sums[i][j] = zeros; } }
    UNROLL i < SECOND_BLOCKS { UNROLL j < BLOCK_STEPS { v_sums[i][j] = zeros; } }
    for (; rows.x < rows.y; rows.x += BLOCK) {
        stage(false, thread);
        if thread < BLOCK {
            row_totals[thread] = unhidden(totals.x);
            row_totals[BLOCK + thread] = totals.y;
            row_totals[2 * BLOCK + thread] = totals.z * power_of_two(exponents.z + exponents.w);
        }
        fetch(false, rows + vec2i(BLOCK, 0), thread);
        totals = fetch_totals(rows + vec2i(BLOCK, 0), thread);
        workgroupBarrier();
        if !multiplies() { continue; }

        var share = block_scores(rows);
        UNROLL i < QUADS { share[i] = scaled_weights(share[i], four_totals(0, i), 15) * four_totals(1, i); }
        if OF_V {
            let weights = as_matrices(share);
            UNROLL i < SECOND_BLOCKS { v_sums[i] = mixed(v_sums[i], weights, true, i * BLOCK); }
        }
        if OF_K {
            let products = read_share(second_products());
            UNROLL i < QUADS { share[i] *= (products[i] - four_totals(2, i)) * power_of_two(exponent - 15); }
            let weights = as_matrices(share);
            UNROLL i < FIRST_BLOCKS { k_sums[i] = mixed(k_sums[i], weights, false, i * BLOCK); }
        }
    }
    if !multiplies() { return; }

    let key = first_owned + own_index();
    let is_stored = key < p.keys && lane < SIZE * SHARERS;
    if OF_K {
        let unscale = vec4i(-exponent - exponents.x - exponents.z - exponents.w);
        UNROLL i < FIRST_BLOCKS {
            let share = read_share(k_sums[i]);
            UNROLL j < QUADS { if is_stored { put_k(key, i * BLOCK + share_start() + 4 * j, times_power_of_two(share[j] * bitcast<f32>(p.scale), unscale)); } }
        }
    }
    if OF_V {
        UNROLL i < SECOND_BLOCKS {
            let share = read_share(v_sums[i]);
            UNROLL j < QUADS { if is_stored { put_v(key, i * BLOCK + share_start() + 4 * j, share[j] * power_of_two(-15 - exponents.w)); } }
        }
    }
}
