// FlashAttention's forward pass for a tile of rows. Each block of 64 keys has a softmax of its own, and
// the blocks are merged in order. So they may also be made side by side, with the same bits.

fn run(group: i32, thread: i32) {
    let at = first_feature(group, thread);
    var others = begin(group / SLICES);
    if !is_too_wide() { return; }
    var wholes = mat4x2f(HIDDEN, 0, HIDDEN, 0, HIDDEN, 0, HIDDEN, 0);
    var low = mat4x4f();
    var high = mat4x4f();
    for (others = in_blocks(others, 64, thread); others.x < others.y; others.x += 64) {
        let block = score_block(others, thread);
        let top = team_max(max(max(block[0], block[1]), max(block[2], block[3])), thread);
        low_sums = mat4x4f();
        high_sums = mat4x4f();
        mixed_weight = vec4f();
        var weights: mat4x4f;
        UNROLL i < 4 { weights[i] = marked(weights_of(block[i], top), block[i]); }
        mix_in(weights, others, at, thread);
        UNROLL i < 4 {
            let factors = merge_factors(wholes[i].x, top[i]);
            wholes[i] = vec2f(max(wholes[i].x, top[i]), merged(vec4f(wholes[i].y), vec4f(mixed_weight[i]), factors).x);
            low[i] = merged(low[i], low_sums[i], factors);
            high[i] = merged(high[i], high_sums[i], factors);
        }
    }
    let rows = own_items(thread);
    UNROLL i < 4 {
        let factor = last_factor(wholes[i], sink(rows[i]));
        low_sums[i] = low[i] * factor;
        high_sums[i] = high[i] * factor;
    }
    put_sums(at, thread);
}
