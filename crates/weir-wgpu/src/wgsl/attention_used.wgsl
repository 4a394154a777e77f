// Finds the keys that some row sees through the mask. Eight threads share the rows of each.

fn run(group: i32, thread: i32) {
    _ = begin(group);
    let key = owned(thread % OWNED);
    var is_seen = false;
    for (var row = p.rows - 1 - thread / OWNED; row >= 0 && !is_seen; row -= 32) {
        UNROLL i < 4 { is_seen |= bitcast<u32>(masked(0, max(row - 8 * i, 0), key)) != HIDDEN_BITS; }
    }
    let is_any = team_max(u32(is_seen), thread);
    if thread < OWNED && first_owned + thread < p.keys { used_set(key_number(key), is_any); }
}
