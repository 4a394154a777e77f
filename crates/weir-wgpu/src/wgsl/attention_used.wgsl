// Finds the keys that some row sees through the mask. Eight threads share the rows of each.

fn run(group: i32, thread: i32) {
    let rows = begin(group);
    let key = owned(thread % OWNED);
    var is_seen = false;
    for (var row = rows.y - 1 - thread / OWNED; row >= rows.x && !is_seen; row -= 32) {
        let four = scores(vec4f(), max(row - vec4i(0, 8, 16, 24), vec4i(rows.x)), vec4i(key));
        is_seen = any(bitcast<vec4u>(four) != vec4u(HIDDEN_BITS));
    }
    let is_any = team_max(u32(is_seen), thread);
    if thread < OWNED && first_owned + thread < p.keys { used_set(key_number(key), is_any); }
}
