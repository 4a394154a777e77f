// A tiled GEMM with split-K, as in NVIDIA's "Efficient GEMM in CUDA" (CUTLASS's documentation). A
// workgroup takes a square tile of 64 * QUADS, and stages 16 steps of K at a time in shared memory
// while it prefetches the next. A thread accumulates QUADS by QUADS outer products of 4 by 4.
// It takes the runs of K chain by chain; see `lower/gemm.rs`.

const EDGE = 16 * QUADS;
// For each step, the left operand's quads of rows, and then the right one's quads of columns.
var<workgroup> staged: array<vec4f, 32 * EDGE>;

// Four steps of one quad.
fn fetch(is_right: bool, stored_row: i32, step: i32) -> mat4x4f {
    if is_right {
        if RIGHT_K_MAJOR {
            return transpose(mat4x4f(right(stored_row, step), right(stored_row + 1, step), right(stored_row + 2, step), right(stored_row + 3, step)));
        }
        return mat4x4f(right(step, stored_row), right(step + 1, stored_row), right(step + 2, stored_row), right(step + 3, stored_row));
    }
    if LEFT_K_MAJOR {
        return transpose(mat4x4f(left(stored_row, step), left(stored_row + 1, step), left(stored_row + 2, step), left(stored_row + 3, step)));
    }
    return mat4x4f(left(step, stored_row), left(step + 1, stored_row), left(step + 2, stored_row), left(step + 3, stored_row));
}

fn put_block(split: i32, batch: i32, row: i32, column: i32, sums: mat4x4f) {
    var rows = sums;
    for (var i = 0; i < 4; i++) { put(split, batch, row + i, column, rows[i]); }
}

fn run(group: i32, thread: i32) {
    let tile = tile_of(group);
    let corner = tile.xy * 4 * EDGE;
    let batch = tile.z;
    let split = tile.w;
    locate(batch);

    let fetches = thread < 8 * EDGE;
    let is_right = thread >= 4 * EDGE;
    let quad = thread % 8 + thread % (4 * EDGE) / 32 * 8;
    let step = thread / 8 % 4 * 4;
    let stored_row = select(corner.x, corner.y, is_right) + 4 * quad;
    let slot = step * 2 * EDGE + select(0, EDGE, is_right) + quad;
    let y = thread / 64 * 4 + thread / 8 % 4;
    let x = thread / 32 % 2 * 8 + thread % 8;

    var sums00 = mat4x4f();
    var sums01 = mat4x4f();
    var sums10 = mat4x4f();
    var sums11 = mat4x4f();
    var totals: array<mat4x4f, 4>;
    var next = mat4x4f();
    let first = split * p.k_chunk;
    let end = min(p.k, first + p.k_chunk);
    if fetches { next = fetch(is_right, stored_row, first + step); }
    var chain = 0;
    for (var start = first; chain < p.chains;) {
        start += select(16, 16 + (p.chains - 1) * RUN, (start + 16) % RUN == 0);
        let ends_chain = start >= end;
        if ends_chain {
            chain++;
            start = first + chain * RUN;
        }
        if fetches {
            staged[slot] = next[0];
            staged[slot + 2 * EDGE] = next[1];
            staged[slot + 4 * EDGE] = next[2];
            staged[slot + 6 * EDGE] = next[3];
        }
        workgroupBarrier();
        if fetches && chain < p.chains { next = fetch(is_right, stored_row, select((p.k + 15) & ~15, start, start < end) + step); }
        UNROLL i < 16 {
            let rows = staged[i * 2 * EDGE + y];
            let columns = staged[i * 2 * EDGE + EDGE + x];
            sums00 = add_outer(sums00, rows, columns);
            if QUADS == 2 {
                let more_rows = staged[i * 2 * EDGE + y + 16];
                let more_columns = staged[i * 2 * EDGE + EDGE + x + 16];
                sums01 = add_outer(sums01, rows, more_columns);
                sums10 = add_outer(sums10, more_rows, columns);
                sums11 = add_outer(sums11, more_rows, more_columns);
            }
        }
        workgroupBarrier();
        if HAS_CHAINS && ends_chain {
            // This is 0, but only at run time. That keeps a large tile's totals out of the registers,
            // which leaves room for a second workgroup.
            let zero = select(0u, u32(p.grid_width) >> 31u, QUADS == 2);
            totals[zero] += sums00;
            totals[zero + 1] += sums01;
            totals[zero + 2] += sums10;
            totals[zero + 3] += sums11;
            sums00 = mat4x4f();
            sums01 = mat4x4f();
            sums10 = mat4x4f();
            sums11 = mat4x4f();
        }
    }
    if !HAS_CHAINS { totals = array(sums00, sums01, sums10, sums11); }
    let at = corner + 4 * vec2i(y, x);
    put_block(split, batch, at.x, at.y, totals[0]);
    if QUADS == 2 {
        put_block(split, batch, at.x, at.y + 64, totals[1]);
        put_block(split, batch, at.x + 64, at.y, totals[2]);
        put_block(split, batch, at.x + 64, at.y + 64, totals[3]);
    }
}
