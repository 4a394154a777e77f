// The inner step of a GEMV with dense weights. All of its loads come first.

fn accumulate(row: i32, column: i32, step: i32) {
    var weights: array<mat4x4f, 4>;
    if RIGHT_K_MAJOR {
        UNROLL i < 4 {
            UNROLL j < 2 {
                var pair = right_pair(column + i, step + 8 * j);
                if !WHOLE_RUNS { pair = trimmed_two(pair, p.k - step - 8 * j); }
                weights[2 * j][i] = pair[0];
                weights[2 * j + 1][i] = pair[1];
            }
        }
        UNROLL j < 4 { weights[j] = transpose(weights[j]); }
    } else {
        UNROLL j < 4 { UNROLL i < 4 { weights[j][i] = right(step + 4 * j + i, column); } }
    }
    add_octet(row, step, weights[0], weights[1]);
    add_octet(row, step + 8, weights[2], weights[3]);
}
