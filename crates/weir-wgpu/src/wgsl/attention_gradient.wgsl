// FlashAttention's backward pass, for one gradient. With BY_GRADIENTS it is dq = dS @ k or
// dk = dS.T @ q, where dS is the scores' gradient. Otherwise it is dv = weights.T @ cotangent.

fn totals_of(row: i32) -> vec4f { return bitcast<vec4f>(totals_get4(4 * row_number(row))); }

// The columns of `totals` hold what `attention_totals.wgsl` keeps for each lane's row.
fn weigh(column: vec4f, d_weights: vec4f, other: i32, end: i32, own_totals: mat4x4f) -> vec4f {
    var totals = own_totals;
    if OWNS_KEYS {
        let of_row = totals_of(min(other, end - 1));
        totals = transpose(mat4x4f(of_row, of_row, of_row, of_row));
    }
    var weights = weights_of(column, totals[0]) * totals[1];
    if BY_GRADIENTS { weights = weights * (d_weights - totals[2]) * bitcast<f32>(p.scale); }
    return marked(weights, column);
}

fn run(group: i32, thread: i32) {
    let at = first_feature(group, thread);
    var others = begin(group / SLICES);
    if !is_too_wide() { return; }
    var totals = mat4x4f();
    if !OWNS_KEYS {
        let rows = own_items(thread);
        totals = transpose(mat4x4f(totals_of(rows.x), totals_of(rows.y), totals_of(rows.z), totals_of(rows.w)));
    }
    for (; others.x < others.y; others.x += 64) {
        let block = score_block(others, thread);
        var d_weights = mat4x4f();
        if BY_GRADIENTS { d_weights = products(true, others, thread); }
        let other = others.x + thread % 16;
        let weights = mat4x4f(
            weigh(block[0], d_weights[0], other, others.y, totals),
            weigh(block[1], d_weights[1], other + 16, others.y, totals),
            weigh(block[2], d_weights[2], other + 32, others.y, totals),
            weigh(block[3], d_weights[3], other + 48, others.y, totals),
        );
        mix_in(weights, others, at, thread);
    }
    put_sums(at, thread);
}
