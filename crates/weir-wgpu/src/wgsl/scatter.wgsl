// A deterministic scatter: the segmented reduction of updates that are sorted by place. A thread has
// LANES neighbours of a slice. It takes up to three dispatches:
//
// - If places are fewer than updates (BY_PLACE), STARTS finds where each place's updates start.
// - TOTALS combines each chunk that has only one place.
// - Last, a thread goes through all the updates of a place: its own, or that whose first update it has.

fn place_at(batch: i32, entry: i32) -> i32 { return i32(places_get(batch * p.count + update_at(batch, entry))); }

// The first entry in a range whose place is not below `place`.
fn first_entry(batch: i32, place: i32, range: vec2i) -> i32 {
    var left = range;
    while left.x < left.y {
        let middle = left.x + (left.y - left.x) / 2;
        if place_at(batch, middle) < place { left.x = middle + 1; } else { left.y = middle; }
    }
    return left.x;
}

fn update(batch: i32, entry: i32, element: i32) -> Total {
    return widen(load_updates(batch * p.updates0 + update_at(batch, entry) * p.updates1 + element * p.updates2));
}

// Combines a range of updates in order. Their loads go AT_ONCE at a time.
fn with_updates(start: Total, batch: i32, entries: vec2i, element: i32) -> Total {
    var total = start;
    for (var first = entries.x; first < entries.y; first += AT_ONCE) {
        var updates: array<Total, AT_ONCE>;
        UNROLL i < AT_ONCE { updates[i] = update(batch, min(first + i, entries.y - 1), element); }
        UNROLL i < AT_ONCE { total = select(total, combine(total, updates[i]), first + i < entries.y); }
    }
    return total;
}

fn run(group: i32, thread: i32) {
    let unit = group * THREADS + thread;
    if unit >= p.units { return; }
    let vectors = select(p.slice / LANES, 1, STARTS);
    let element = unit % vectors * LANES;
    let batch = unit / vectors / p.each;
    let own = unit / vectors % p.each;
    if STARTS {
        starts_set(unit, u32(first_entry(batch, own, vec2i(0, p.count))));
        return;
    }
    if TOTALS {
        let first = own * p.chunk;
        if place_at(batch, first) != place_at(batch, first + p.chunk - 1) { return; }
        store_totals(unit * LANES, with_updates(update(batch, first, element), batch, vec2i(first + 1, first + p.chunk), element));
        return;
    }
    var place = own;
    var entries = vec2i(own, own + 1);
    if BY_PLACE {
        let at = batch * (p.places + 1) + own;
        entries = vec2i(vec2u(starts_get(at), starts_get(at + 1)));
        if entries.x == entries.y { return; }
    } else {
        place = place_at(batch, own);
        if place == p.places || (own > 0 && place_at(batch, own - 1) == place) { return; }
        if own + 1 < p.count && place_at(batch, own + 1) == place { entries.y = first_entry(batch, place + 1, vec2i(own + 2, p.count)); }
    }
    let at = (batch * p.places + place) * p.slice + element;
    var total = widen(load_out(at));
    // The updates before the whole chunks, those chunks, and the updates after them.
    var chunk = (entries.x + p.chunk - 1) / p.chunk;
    while entries.x < entries.y {
        let end = select(entries.y, chunk * p.chunk, chunk < entries.y / p.chunk);
        total = with_updates(total, batch, vec2i(entries.x, end), element);
        for (entries.x = end; chunk < entries.y / p.chunk; chunk++) {
            total = combine(total, load_totals((batch * (p.count / p.chunk) + chunk) * p.slice + element));
            entries.x += p.chunk;
        }
    }
    store_out(at, narrow(total));
}
