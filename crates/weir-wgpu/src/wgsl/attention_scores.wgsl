// The first GEMM of attention: scores, in tiles of 64 by 64. Thread 16 * y + x has a block of them:
// its lane `i` is the owned item 4 * y + i, and its column `j` the other item x + 16 * j.
//
// `own_quad` and `other_quad` read q and k, or with `second` the cotangent and v.

// The others' quads are staged here, and the owned items' in `exchange_vec4f`.
var<workgroup> of_others: array<vec4f, 2 * THREADS>;

// A stride that spreads a tile's quads over the banks of `of_others`.
const PADDED = 66;

// `others` is the range from the tile's first item on.
fn products(second: bool, others: vec2i, thread: i32) -> mat4x4f {
    let own = own_offset(second, owned(thread / 4));
    let other = other_offset(second, min(others.x + thread / 4, others.y - 1));
    let at = thread % 4 * 4;
    var next = mat2x4f(own_quad(second, own, at), other_quad(second, other, at));
    var sums = mat4x4f();
    for (var done = 0; done < select(p.head_dim, p.value_dim, second); done += 16) {
        exchange_vec4f[thread] = next[0];
        of_others[thread % 4 * PADDED + thread / 4] = next[1];
        workgroupBarrier();
        next = mat2x4f(own_quad(second, own, done + 16 + at), other_quad(second, other, done + 16 + at));
        UNROLL quad < 4 {
            let y = thread / 16 * 16 + quad;
            let x = thread % 16 + quad * PADDED;
            let features = transpose(mat4x4f(exchange_vec4f[y], exchange_vec4f[y + 4], exchange_vec4f[y + 8], exchange_vec4f[y + 12]));
            sums = mat4x4f(
                add_product(sums[0], features, of_others[x]),
                add_product(sums[1], features, of_others[x + 16]),
                add_product(sums[2], features, of_others[x + 32]),
                add_product(sums[3], features, of_others[x + 48]),
            );
        }
        workgroupBarrier();
    }
    return sums;
}

fn own_items(thread: i32) -> vec4i {
    return min(first_owned + thread / 16 * 4 + vec4i(0, 1, 2, 3), vec4i(owned_count() - 1));
}

// Items past the end get no weight.
fn score_column(sums: vec4f, others: vec2i, j: i32, thread: i32) -> vec4f {
    let wanted = others.x + thread % 16 + 16 * j;
    let other = vec4i(min(wanted, others.y - 1));
    let column = scores(sums, select(own_items(thread), other, OWNS_KEYS), select(other, own_items(thread), OWNS_KEYS));
    return select(vec4f(HIDDEN), column, wanted < others.y);
}

fn score_block(others: vec2i, thread: i32) -> mat4x4f {
    let sums = products(false, others, thread);
    return mat4x4f(
        score_column(sums[0], others, 0, thread),
        score_column(sums[1], others, 1, thread),
        score_column(sums[2], others, 2, thread),
        score_column(sums[3], others, 3, thread),
    );
}
