// GEMV, or a GEMM with few rows or columns, in the order of `gemm.wgsl`. A team of CHAINS threads makes
// ROWS by 4 results. Each thread has one chain, and `accumulate` adds the next RUN terms to it.

const TEAMS = THREADS / CHAINS;
// Padding spreads the threads that add the chains over the banks.
const PITCH = CHAINS + select(0, 4, CHAINS >= 16);

var<private> own_sums: array<vec4f, ROWS>;
// For each of a team's four columns, its chains' sums, and then their total in the first one's place.
var<workgroup> chain_sums: array<f32, 4 * TEAMS * PITCH>;

// Column `i` of `weights` is the right operand's quad at the step of `terms[i]`.
fn add_terms(sums: vec4f, terms: vec4f, weights: mat4x4f) -> vec4f {
    return fma(terms.wwww, weights[3], fma(terms.zzzz, weights[2], fma(terms.yyyy, weights[1], fma(terms.xxxx, weights[0], sums))));
}

// Adds eight terms to each row's sums.
fn add_octet(row: i32, step: i32, low: mat4x4f, high: mat4x4f) {
    UNROLL i < ROWS {
        var terms = left_pair(row + i, step);
        if !WHOLE_RUNS { terms = trimmed_two(terms, p.k - step); }
        own_sums[i] = add_terms(add_terms(own_sums[i], terms[0], low), terms[1], high);
    }
}

fn run(group: i32, thread: i32) {
    // Neighbouring threads read neighbouring memory.
    let member = i32(select(u32(thread) / TEAMS, u32(thread) % CHAINS, RIGHT_K_MAJOR));
    let team = i32(select(u32(thread) % TEAMS, u32(thread) / CHAINS, RIGHT_K_MAJOR));
    let quads = u32(p.n + 3) / 4u;
    let bands = select(u32(p.m + ROWS - 1) / ROWS, 1u, ROWS == 1);
    var unit = u32(group * TEAMS + team);
    var batch = 0;
    var split = 0;
    if HAS_BATCHES {
        batch = i32(unit / (quads * bands) % u32(p.batches));
        split = i32(unit / (quads * bands) / u32(p.batches));
        unit %= quads * bands;
    }
    let column = i32(select(unit % quads, unit / bands, RIGHT_K_MAJOR)) * 4;
    let row = i32(select(unit / quads, unit % bands, RIGHT_K_MAJOR)) * ROWS;
    locate(batch);

    let end = min(p.k, (split + 1) * p.k_chunk);
    for (var step = split * p.k_chunk + RUN * member; step < end; step += RUN * CHAINS) {
        accumulate(row, column, step);
    }
    // Indexing a copy lets the sums above stay in registers.
    var shares = own_sums;
    for (var i = 0; i < ROWS; i++) {
        if ROWS > 1 { workgroupBarrier(); }
        UNROLL j < 4 { chain_sums[(4 * team + j) * PITCH + member] = shares[i][j]; }
        workgroupBarrier();
        for (var own = thread; own < 4 * TEAMS; own += THREADS) {
            var sum = 0.0;
            for (var first = 0; first < CHAINS; first += AT_ONCE) {
                UNROLL j < AT_ONCE { sum += chain_sums[own * PITCH + first + j]; }
            }
            chain_sums[own * PITCH] = sum;
        }
        workgroupBarrier();
        if member == 0 && split * p.k_chunk < p.k {
            let at = 4 * team * PITCH;
            put(split, batch, row + i, column, vec4f(chain_sums[at], chain_sums[at + PITCH], chain_sums[at + 2 * PITCH], chain_sums[at + 3 * PITCH]));
        }
    }
}
