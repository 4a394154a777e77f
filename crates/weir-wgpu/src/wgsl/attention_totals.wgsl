// What the backward pass keeps for each row: the score that its weights are relative to, the
// reciprocal of their total, and its delta: the dot product of its result and cotangent.

// The part of the delta from every `step`th feature's quad on, and the cotangent's largest magnitude there.
fn delta_and_top(row: i32, first: i32, step: i32) -> vec2f {
    var delta = 0.0;
    var tops = vec4f();
    for (var at = first; at < p.value_dim; at += step) {
        let quad = cotangent_features(cotangent_offset(row), at);
        delta += dot(out_features(out_offset(row), at), quad);
        tops = max(tops, abs(quad));
    }
    return vec2f(delta, max(max(tops.x, tops.y), max(tops.z, tops.w)));
}

// `whole` is what `join` makes of the row's scores and its sink.
fn put_totals(row: i32, whole: vec2f, delta: f32) {
    put_sink_gradient(row, -weight_of(sink(row), whole.x) / nonzero(whole.y) * delta);
    totals_set4(4 * row_number(row), bitcast<vec4u>(vec4f(whole.x, 1 / nonzero(whole.y), delta, 0)));
}
