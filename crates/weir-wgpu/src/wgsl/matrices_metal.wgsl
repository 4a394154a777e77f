// As `matrices_vulkan.wgsl`. Metal loads matrices only through pointers to scalars.

var<workgroup> halves: array<f16, HALVES>;
var<workgroup> singles: array<f32, SINGLES>;

fn put_halves(at: i32, octet: vec4u) {
    UNROLL i < 8 { halves[at + i] = bitcast<vec2<f16>>(octet[i / 2])[i % 2]; }
}
fn put_singles(at: i32, quad: vec4f) { UNROLL i < 4 { singles[at + i] = quad[i]; } }
fn get_singles(at: i32) -> vec4f { return vec4f(singles[at], singles[at + 1], singles[at + 2], singles[at + 3]); }

fn load_left(at: i32, pitch: i32, is_row_major: bool) -> Left {
    if is_row_major { return coopLoadT<Left>(&halves[at], u32(pitch)); }
    return coopLoad<Left>(&halves[at], u32(pitch));
}
fn load_right(at: i32, pitch: i32, is_row_major: bool) -> Right {
    if is_row_major { return coopLoadT<Right>(&halves[at], u32(pitch)); }
    return coopLoad<Right>(&halves[at], u32(pitch));
}
fn load_sums(at: i32, pitch: i32) -> Sums { return coopLoadT<Sums>(&singles[at], u32(pitch)); }
fn store_sums(sums: Sums, at: i32, pitch: i32) {
    let place = &singles[at];
    let stride = u32(pitch);
    coopStoreT(sums, place, stride);
}
fn multiply_add(a: Left, b: Right, sums: Sums) -> Sums { return coopMultiplyAdd(a, b, sums); }
