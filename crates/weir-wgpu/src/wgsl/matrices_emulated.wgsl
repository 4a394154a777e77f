// As `matrices_vulkan.wgsl`, in plain arithmetic, so that tests run the shaders on any adapter. Each
// of a subgroup's first 8 lanes holds a row of 8 by 8 sums. An operand is only its place in `halves`:
// a position, and the steps between rows and between columns.

alias Left = vec3i;
alias Right = vec3i;
alias Sums = mat2x4f;

var<workgroup> halves: array<vec2u, HALVES / 4>;
var<workgroup> singles: array<vec4f, SINGLES / 4>;

fn put_halves(at: i32, bits: vec2u) { halves[at / 4] = bits; }
fn put_singles(at: i32, quad: vec4f) { singles[at / 4] = quad; }
fn get_singles(at: i32) -> vec4f { return singles[at / 4]; }
fn get_half(at: i32) -> f32 { return unpack2x16float(halves[at / 4][at / 2 % 2])[at % 2]; }

fn load_left(at: i32, pitch: i32, is_row_major: bool) -> Left { return select(vec3i(at, 1, pitch), vec3i(at, pitch, 1), is_row_major); }
fn load_right(at: i32, pitch: i32, is_row_major: bool) -> Right { return load_left(at, pitch, is_row_major); }
fn load_sums(at: i32, pitch: i32) -> Sums { return Sums(get_singles(at + lane % 8 * pitch), get_singles(at + lane % 8 * pitch + 4)); }
fn store_sums(sums: Sums, at: i32, pitch: i32) {
    if lane < 8 {
        put_singles(at + lane * pitch, sums[0]);
        put_singles(at + lane * pitch + 4, sums[1]);
    }
}
fn multiply_add(a: Left, b: Right, sums: Sums) -> Sums {
    var row = sums;
    // The bound is 64 only at run time, which keeps the loop from being unrolled.
    for (var i = 0; i < 64 + (p.grid_width >> 31u); i++) {
        let term = get_half(a.x + lane % 8 * a.y + i % 8 * a.z) * get_half(b.x + i % 8 * b.y + i / 8 * b.z);
        let is_own = vec4i(i / 8 % 4) == vec4i(0, 1, 2, 3);
        row = Sums(select(row[0], row[0] + term, is_own & vec4(i < 32)), select(row[1], row[1] + term, is_own & vec4(i >= 32)));
    }
    return row;
}
