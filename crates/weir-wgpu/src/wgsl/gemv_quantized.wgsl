// The inner step of a GEMV with fused dequantization. A RUN of weights fills whole 32-bit words, and
// has one scale and bias.

fn accumulate(row: i32, column: i32, step: i32) {
    var words: array<Words, 4>;
    var of_group: mat4x2f;
    UNROLL i < 4 {
        let stored_row = min(column + i, p.n - 1);
        words[i] = run_words(stored_row, u32(step));
        of_group[i] = factors(stored_row, u32(step) / GROUP);
    }
    UNROLL octet < RUN_OCTETS {
        var weights: array<mat4x4f, 2>;
        UNROLL i < 4 { UNROLL j < 2 { weights[j][i] = unpack(run_codes(words[i], 8 * octet + 4 * j), of_group[i]); } }
        add_octet(row, step + 8 * octet, transpose(weights[0]), transpose(weights[1]));
    }
}
