// A product with few rows or columns. A team of threads shares the sums of one quad of the result.
// `terms` gives those of TURN steps, which lie in runs of RUN.

fn run(group: i32, thread: i32) {
    // Neighbouring threads read neighbouring memory.
    let teams = THREADS / TEAM;
    let member = select(thread / teams, thread % TEAM, RIGHT_ALONG_SUM);
    let unit = group * teams + select(thread % teams, thread / TEAM, RIGHT_ALONG_SUM);
    let quads = (p.n + 3) / 4;
    let column = select(unit % quads, unit / p.m % quads, RIGHT_ALONG_SUM) * 4;
    let row = select(unit / quads % p.m, unit % p.m, RIGHT_ALONG_SUM);
    let batch = unit / (quads * p.m) % p.batches;
    let part = unit / (quads * p.m) / p.batches;
    locate(batch);

    var sums = vec4f();
    let end = min(p.k, (part + 1) * p.chunk);
    for (var step = part * p.chunk + RUN * member; step < end; step += TURN * TEAM) {
        sums += terms(row, column, step);
    }
    sums = team_sum(sums, thread);
    if member == 0 && part * p.chunk < p.k { put(part, batch, row, column, sums); }
}
