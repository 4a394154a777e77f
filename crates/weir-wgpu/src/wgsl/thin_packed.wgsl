// A thread's turn in a thin product with packed weights: a RUN of neighbours, which fills whole words
// and has one pair of factors.

const TURN = RUN;
const WORDS = RUN * BITS / 32u;

fn take_turn(row: i32, column: i32, step: i32) {
    let lines = min(column + vec4i(0, 1, 2, 3), vec4i(p.lines - 1));
    let group = u32(step) / GROUP;
    let of_group = mat4x2f(factors(lines.x, group), factors(lines.y, group), factors(lines.z, group), factors(lines.w, group));
    var words = array<vec4u, WORDS + 1>();
    for (var i = 0u; i < WORDS; i++) {
        let at = u32(step) / RUN * WORDS + i;
        words[i] = vec4u(codes(lines.x, at), codes(lines.y, at), codes(lines.z, at), codes(lines.w, at));
    }
    for (var done = 0u; done < RUN; done += 4u) {
        let shift = done * BITS % 32u;
        var four = words[done * BITS / 32u] >> vec4u(shift);
        if straddles(shift) { four |= words[done * BITS / 32u + 1u] << vec4u(32u - shift); }
        let weights = mat4x4f(unpack(four.x, of_group[0]), unpack(four.y, of_group[1]), unpack(four.z, of_group[2]), unpack(four.w, of_group[3]));
        add_terms(row, step + i32(done), transpose(weights));
    }
}
