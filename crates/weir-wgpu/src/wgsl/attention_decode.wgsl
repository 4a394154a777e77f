// Attention for one row, as in decoding: split-KV within a workgroup. The threads form teams of LANES,
// each thread with a quad of the features. A team takes eight keys at a time, and keeps an online
// softmax of its own until the end.

const TEAMS = THREADS / LANES;

fn key_quads(keys: vec4i, at: i32) -> mat4x4f {
    return mat4x4f(k_features(k_offset(keys.x), at), k_features(k_offset(keys.y), at), k_features(k_offset(keys.z), at), k_features(k_offset(keys.w), at));
}

fn value_quads(keys: vec4i, at: vec4i) -> mat4x4f {
    return mat4x4f(v_features(v_offset(keys.x), at.x), v_features(v_offset(keys.y), at.y), v_features(v_offset(keys.z), at.z), v_features(v_offset(keys.w), at.w));
}

struct Four {
    keys: vec4i,
    exists: vec4<bool>,
    products: vec4f,
    values: mat4x4f,
}

// Keys from `end` on, and hidden ones, have no values.
fn fetch(query: vec4f, first: i32, end: i32, at: i32) -> Four {
    let wanted = first + TEAMS * vec4i(0, 1, 2, 3);
    let keys = min(wanted, vec4i(end - 1));
    let is_seen = bitcast<vec4u>(scores(vec4f(), vec4i(first_owned), keys)) != vec4u(HIDDEN_BITS);
    let values = value_quads(keys, select(vec4i(4 * LANES), vec4i(at), is_seen & (wanted == keys)));
    return Four(keys, wanted == keys, query * key_quads(keys, at), values);
}

fn scores_of(four: Four, thread: i32) -> vec4f {
    let all = scores(lane_sum(four.products, thread), vec4i(first_owned), four.keys);
    return select(vec4f(HIDDEN), all, four.exists);
}

fn run(group: i32, thread: i32) {
    let reach = begin(group);
    let at = 4 * (thread % LANES);
    let query = q_features(q_offset(first_owned), at);
    var own = vec2f(HIDDEN, 0);
    var mixed = vec4f();
    for (var start = reach.x; start < reach.y; start += 8 * TEAMS) {
        let low = fetch(query, start + thread / LANES, reach.y, at);
        let high = fetch(query, start + thread / LANES + 4 * TEAMS, reach.y, at);
        let both = mat2x4f(scores_of(low, thread), scores_of(high, thread));
        let tops = max(both[0], both[1]);
        let highest = max(own.x, max(max(tops.x, tops.y), max(tops.z, tops.w)));
        let weights = mat2x4f(weights_of(both[0], vec4f(highest)), weights_of(both[1], vec4f(highest)));
        let rescale = weight_of(own.x, highest);
        own = vec2f(highest, own.y * rescale + dot(weights[0] + weights[1], vec4f(1)));
        mixed = mixed * rescale + low.values * weights[0] + high.values * weights[1];
    }
    let whole = join(team_join(own, thread), vec2f(sink(first_owned), 1));
    let sum = team_sum(mixed * weight_of(own.x, whole.x), thread);
    if thread < LANES { put(first_owned, at, sum / nonzero(whole.y)); }
}
