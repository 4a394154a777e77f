// FlashAttention's forward pass for a tile of rows. The online softmax rescales the sums whenever a
// higher score is met.

fn run(group: i32, thread: i32) {
    let at = first_feature(group, thread);
    var others = begin(group / SLICES);
    if !is_too_wide() { return; }
    for (; others.x < others.y; others.x += 64) {
        let before = highest;
        let weights = online_softmax(score_block(others, thread), thread);
        scale_sums(weights_of(before, highest));
        mix_in(weights, others, at, thread);
    }
    let rows = own_items(thread);
    let sinks = vec4f(sink(rows.x), sink(rows.y), sink(rows.z), sink(rows.w));
    let top = max(highest, sinks);
    let rescale = weights_of(highest, top);
    let totals = team_sum(total, thread) * rescale + weights_of(sinks, top);
    scale_sums(rescale / vec4f(nonzero(totals.x), nonzero(totals.y), nonzero(totals.z), nonzero(totals.w)));
    put_sums(at, thread);
}
