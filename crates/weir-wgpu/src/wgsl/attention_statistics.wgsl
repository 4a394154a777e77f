// For gradients, finds each row's totals; see `attention_totals.wgsl`.

fn run(group: i32, thread: i32) {
    var others = begin(group);
    if !is_too_wide() { return; }
    for (; others.x < others.y; others.x += 64) {
        _ = online_softmax(score_block(others, thread), thread);
    }
    let of_keys = transpose(mat2x4f(highest, team_sum(total, thread)));
    let row = first_owned + thread / 16 * 4 + thread % 16;
    if thread % 16 >= 4 || row >= p.rows { return; }
    let whole = join(of_keys[thread % 16], vec2f(sink(row), 1));
    put_totals(row, whole, delta_and_top(row, 0, 4).x);
}
