// A product with few rows or columns. A team of threads shares the sums of ROWS by 4 of the result.
// `take_turn` adds a thread's next TURN steps, which lie in runs of RUN.

var<private> own_sums: array<vec4f, ROWS>;

// Column `i` of `weights` is the right operand's quad at `step + i`.
fn add_terms(row: i32, step: i32, weights: mat4x4f) {
    for (var i = 0; i < ROWS; i++) { own_sums[i] = add_product(own_sums[i], weights, left(row + i, step)); }
}

fn run(group: i32, thread: i32) {
    // Neighbouring threads read neighbouring memory.
    let teams = THREADS / TEAM;
    let member = select(thread / teams, thread % TEAM, RIGHT_ALONG_SUM);
    let unit = group * teams + select(thread % teams, thread / TEAM, RIGHT_ALONG_SUM);
    let quads = (p.n + 3) / 4;
    let bands = (p.m + ROWS - 1) / ROWS;
    let column = select(unit % quads, unit / bands % quads, RIGHT_ALONG_SUM) * 4;
    let row = select(unit / quads % bands, unit % bands, RIGHT_ALONG_SUM) * ROWS;
    let batch = unit / (quads * bands) % p.batches;
    let part = unit / (quads * bands) / p.batches;
    locate(batch);

    let end = min(p.k, (part + 1) * p.chunk);
    for (var step = part * p.chunk + RUN * member; step < end; step += TURN * TEAM) {
        take_turn(row, column, step);
    }
    // Indexing a copy lets the sums above stay in registers.
    var shares = own_sums;
    for (var i = 0; i < ROWS; i++) {
        let sums = team_sum(shares[i], thread);
        if member == 0 && part * p.chunk < p.k { put(part, batch, row + i, column, sums); }
    }
}
