// A thread's turn in a thin product with packed weights: a RUN of neighbours, which fills whole words
// and has one pair of factors.

const TURN = RUN;
const WORDS = RUN * BITS / 32u;
alias Run = array<vec4f, RUN / 4>;

fn run_sum(x: Run, any_line: i32, at: u32) -> f32 {
    let line = min(any_line, p.lines - 1);
    let of_group = factors(line, at / GROUP);
    var words = array<u32, WORDS + 1>();
    for (var i = 0u; i < WORDS; i++) { words[i] = codes(line, at / RUN * WORDS + i); }
    var sums = vec4f();
    for (var quad = 0u; quad < RUN / 4; quad++) {
        let first = 4u * quad * BITS / 32u;
        let shift = 4u * quad * BITS % 32u;
        var word = words[first] >> shift;
        if straddles(shift) { word |= words[first + 1u] << (32u - shift); }
        sums = fma(x[quad], unpack(word, of_group), sums);
    }
    return dot(sums, vec4f(1));
}

fn terms(row: i32, column: i32, step: i32) -> vec4f {
    var x = Run();
    for (var quad = 0; quad < RUN / 4; quad++) { x[quad] = left(row, step + 4 * quad); }
    let at = u32(step);
    return vec4f(run_sum(x, column, at), run_sum(x, column + 1, at), run_sum(x, column + 2, at), run_sum(x, column + 3, at));
}
