// For gradients, finds each row's totals; see `attention_totals.wgsl`.

fn run(group: i32, thread: i32) {
    var others = begin(group);
    if !is_too_wide() { return; }
    // For each of four rows, the highest score so far, and this thread's part of the total weight.
    var highest = vec4f(HIDDEN);
    var total = vec4f();
    for (; others.x < others.y; others.x += 64) {
        let block = score_block(others, thread);
        let top = max(highest, team_max(max(max(block[0], block[1]), max(block[2], block[3])), thread));
        let weights = mat4x4f(weights_of(block[0], top), weights_of(block[1], top), weights_of(block[2], top), weights_of(block[3], top));
        total = total * weights_of(highest, top) + weights * vec4f(1);
        highest = top;
    }
    let of_keys = transpose(mat2x4f(highest, team_sum(total, thread)));
    let row = first_owned + thread / 16 * 4 + thread % 16;
    if thread % 16 >= 4 || row >= p.rows { return; }
    let whole = join(of_keys[thread % 16], vec2f(sink(row), 1));
    put_totals(row, whole, delta_and_top(row, 0, 4).x);
}
