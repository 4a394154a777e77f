// Decodes a panel of quantized weights, a quad for each thread.

fn run(group: i32, thread: i32) {
    let unit = group * THREADS + thread;
    if unit >= p.units { return; }
    let stored_row = i32(u32(unit) / u32(p.quads));
    out_put(4 * unit, 4, right(p.first_row + stored_row, p.first + 4 * (unit - stored_row * p.quads)));
}
