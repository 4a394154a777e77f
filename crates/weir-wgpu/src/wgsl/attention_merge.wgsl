// Merges, in order, the blocks that `attention_decode.wgsl` stored. A thread has a quad of the row.

fn run(group: i32, thread: i32) {
    let keys = in_blocks(begin(group), 64, thread);
    let at = min(4 * thread, 64 * SLICES - 4);
    let row = first_owned;
    var whole = vec2f(HIDDEN, 0);
    var sums = vec4f();
    let blocks = (keys.y - keys.x + 63) / 64;
    for (var first = 0; first < blocks; first += 16) {
        var parts: array<vec4f, 16>;
        var totals: array<vec2f, 16>;
        UNROLL i < 16 {
            let start = block_start(row, min(first + i, blocks - 1));
            parts[i] = bitcast<vec4f>(blocks_get4(start + at));
            totals[i] = select(vec2f(HIDDEN, 0), bitcast<vec2f>(blocks_get4(start + 64 * SLICES).xy), first + i < blocks);
        }
        // This keeps the loads together.
        workgroupBarrier();
        UNROLL i < 16 { add_block(&whole, &sums, totals[i], select(vec4f(), parts[i], first + i < blocks)); }
    }
    if at == 4 * thread { put(row, at, sums * last_factor(whole, sink(row))); }
}
