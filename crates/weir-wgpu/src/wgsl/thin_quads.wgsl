// A thread's turn in a thin product: two quads of the sum, a team's width apart.

const RUN = 4;
const TURN = 8;

fn quad_terms(row: i32, column: i32, step: i32) -> vec4f {
    if RIGHT_ALONG_SUM {
        return left(row, step) * mat4x4f(right(column, step), right(column + 1, step), right(column + 2, step), right(column + 3, step));
    }
    return mat4x4f(right(step, column), right(step + 1, column), right(step + 2, column), right(step + 3, column)) * left(row, step);
}

fn terms(row: i32, column: i32, step: i32) -> vec4f {
    return quad_terms(row, column, step) + quad_terms(row, column, step + 4 * TEAM);
}
