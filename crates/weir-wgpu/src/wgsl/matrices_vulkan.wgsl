// Cooperative matrices of SIZE by SIZE, and the workgroup memory that they are loaded from: HALVES
// float16 numbers and SINGLES float32 ones. Positions and pitches count numbers, and are multiples of
// 16 bytes where a matrix is moved. `matrices_metal.wgsl` and `matrices_emulated.wgsl` define the same.
//
// SPIR-V takes pointers to vectors, and then counts a pitch in vectors.

var<workgroup> staged_octets: array<vec4u, HALVES / 8>;
// WGSL loads matrices only from their own type, and its vectors of that are half as wide. So `spirv.rs`
// makes this array another name for the one before it, with elements of 16 bytes.
var<workgroup> staged_halves: array<vec4<f16>, 1>;
var<workgroup> singles: array<vec4f, SINGLES / 4>;

fn put_halves(at: i32, octet: vec4u) { staged_octets[u32(at) / 8u] = octet; }
fn put_singles(at: i32, quad: vec4f) { singles[u32(at) / 4u] = quad; }
fn get_singles(at: i32) -> vec4f { return singles[u32(at) / 4u]; }

fn load_left(at: i32, pitch: i32, is_row_major: bool) -> Left {
    if is_row_major { return coopLoadT<Left>(&staged_halves[u32(at) / 8u], u32(pitch) / 8u); }
    return coopLoad<Left>(&staged_halves[u32(at) / 8u], u32(pitch) / 8u);
}
fn load_right(at: i32, pitch: i32, is_row_major: bool) -> Right {
    if is_row_major { return coopLoadT<Right>(&staged_halves[u32(at) / 8u], u32(pitch) / 8u); }
    return coopLoad<Right>(&staged_halves[u32(at) / 8u], u32(pitch) / 8u);
}
fn load_sums(at: i32, pitch: i32) -> Sums { return coopLoadT<Sums>(&singles[u32(at) / 4u], u32(pitch) / 4u); }
// naga emits a store before its arguments, unless they are named first.
fn store_sums(sums: Sums, at: i32, pitch: i32) {
    let place = &singles[u32(at) / 4u];
    let stride = u32(pitch) / 4u;
    coopStoreT(sums, place, stride);
}
fn multiply_add(a: Left, b: Right, sums: Sums) -> Sums { return coopMultiplyAdd(a, b, sums); }
