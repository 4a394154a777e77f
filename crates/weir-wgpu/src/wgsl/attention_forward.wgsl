// Attention for a tile of rows, in one pass: the sums shrink whenever a higher score is met.

fn run(group: i32, thread: i32) {
    let at = first_feature(group, thread);
    for (var others = begin(group / SLICES); others.x < others.y; others.x += 64) {
        let before = highest;
        let weights = absorb(score_block(others, thread), thread);
        scale_sums(exp_quad(before - highest));
        mix_in(weights, others, at, thread);
    }
    let rows = own_items(thread);
    let sinks = vec4f(sink(rows.x), sink(rows.y), sink(rows.z), sink(rows.w));
    let top = max(highest, sinks);
    let fade = exp_quad(highest - top);
    scale_sums(fade / (team_sum(total, thread) * fade + exp_quad(sinks - top)));
    put_sums(at, thread);
}
