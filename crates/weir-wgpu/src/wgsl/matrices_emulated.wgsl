// As `matrices_vulkan.wgsl`, in plain arithmetic, so that tests run the shaders on any adapter. Each
// of a subgroup's first 8 lanes holds a row of an 8 by 8 matrix, or of the right one as it is stored.

alias Left = mat2x4f;
struct Right { stored: vec4u, is_row_major: bool }
alias Sums = mat2x4f;

var<workgroup> halves: array<vec4u, HALVES / 8>;
var<workgroup> singles: array<vec4f, SINGLES / 4>;

fn put_halves(at: i32, octet: vec4u) { halves[at >> 3u] = octet; }
fn put_singles(at: i32, quad: vec4f) { singles[at >> 2u] = quad; }
fn get_singles(at: i32) -> vec4f { return singles[at >> 2u]; }

fn stored_row_of_lane(at: i32, pitch: i32) -> vec4u { return halves[(at + (lane & 7) * pitch) >> 3u]; }
// Drops the first of eight numbers, and appends one.
fn shifted(eight: mat2x4f, last: f32) -> mat2x4f { return mat2x4f(vec4f(eight[0].yzw, eight[1].x), vec4f(eight[1].yzw, last)); }
// 8, but only at run time, which keeps loops from being unrolled.
fn eight_steps() -> u32 { return 8u + (u32(p.grid_width) >> 31u); }

fn load_left(at: i32, pitch: i32, is_row_major: bool) -> Left {
    let stored = stored_row_of_lane(at, pitch);
    if is_row_major { return widen_octet_float16(stored); }
    var row = Left();
    for (var i = 0u; i < eight_steps(); i++) {
        row = shifted(row, unpack2x16float(subgroupShuffle(stored, i)[(lane & 7) >> 1u])[lane & 1]);
    }
    return row;
}
fn load_right(at: i32, pitch: i32, is_row_major: bool) -> Right { return Right(stored_row_of_lane(at, pitch), is_row_major); }
fn load_sums(at: i32, pitch: i32) -> Sums { return Sums(get_singles(at + (lane & 7) * pitch), get_singles(at + (lane & 7) * pitch + 4)); }
fn store_sums(sums: Sums, at: i32, pitch: i32) {
    if lane < 8 {
        put_singles(at + lane * pitch, sums[0]);
        put_singles(at + lane * pitch + 4, sums[1]);
    }
}
fn multiply_add(a: Left, b: Right, sums: Sums) -> Sums {
    var row = sums;
    var factors = a;
    for (var i = 0u; i < eight_steps(); i++) {
        let other = widen_octet_float16(subgroupShuffle(b.stored, i));
        if b.is_row_major {
            row += other * factors[0].x;
            factors = shifted(factors, 0);
        } else {
            row = shifted(row, row[0].x + dot(a[0], other[0]) + dot(a[1], other[1]));
        }
    }
    return row;
}
