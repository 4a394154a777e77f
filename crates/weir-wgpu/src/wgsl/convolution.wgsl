// Convolution as an implicit GEMM (Chetlur et al., "cuDNN: Efficient Primitives for Deep Learning",
// arXiv:1410.0759). `patches` is the im2col matrix, which is never stored. Each of its rows is a
// spatial position, and holds what each tap reads there: of the input, or of the output if BACKWARD.

// The quotient and the remainder. Without signs they cost half as much.
fn divide(a: i32, b: i32) -> vec2i {
    let quotient = i32(u32(a) / u32(b));
    return vec2i(quotient, a - quotient * b);
}

// The last RANK of three coordinates, and after them what is left of the index.
fn coordinates(index: i32, lengths: vec3i) -> vec4i {
    let last = divide(index, lengths.z);
    if RANK < 2 { return vec4i(0, 0, last.yx); }
    let middle = divide(last.x, lengths.y);
    if RANK < 3 { return vec4i(0, middle.y, last.y, middle.x); }
    let first = divide(middle.x, lengths.x);
    return vec4i(first.y, middle.y, last.y, first.x);
}

// The offset of an element, or -1 for padding.
fn patch_offset(stored_row: i32, at: i32) -> i32 {
    const USED = vec3i(i32(RANK > 2), i32(RANK > 1), 1);
    let place = coordinates(stored_row, vec3i(p.places0, p.places1, p.places2));
    let deep = divide(at, p.depth);
    let tap = coordinates(deep.x, vec3i(p.taps0, p.taps1, p.taps2));
    let stride = vec3i(p.stride0, p.stride1, p.stride2);
    let reach = tap.xyz * vec3i(p.dilation0, p.dilation1, p.dilation2) - USED * vec3i(p.padding0, p.padding1, p.padding2);
    let lengths = select(vec3i(1), vec3i(p.lengths0, p.lengths1, p.lengths2), USED == vec3i(1));
    var exists = (stored_row < p.patch_rows) & (tap.w == 0);
    let pixel = p.batches * p.depth;
    let steps = vec3i(lengths.y * lengths.z, lengths.z, 1) * pixel;
    let image = place.w * lengths.x * steps.x + channel_group * p.depth;
    if DIVIDES {
        let met = vec3i(vec3u(max(place.xyz - reach, vec3i())) / vec3u(stride));
        exists &= all(met * stride + reach == place.xyz) & all(met < lengths);
        return select(-1, image + dot(met, steps) + deep.y, exists);
    }
    // The row and the column have a term each, and one of them stays the same along K.
    let of_row = select(place.xyz * stride, place.xyz, BACKWARD);
    let of_column = select(reach, -reach, BACKWARD);
    exists &= all(vec3u(of_row + of_column) < vec3u(lengths));
    return select(-1, (image + dot(of_row, steps)) + (dot(of_column, steps) + deep.y), exists);
}

fn patches(stored_row: i32, at: i32) -> vec4f {
    if WHOLE_QUADS {
        let offset = patch_offset(stored_row, at);
        return image_quad(offset, 4 * i32(offset >= 0));
    }
    var quad = vec4f();
    for (var i = 0; i < 4; i++) {
        let offset = patch_offset(stored_row, at + i);
        quad[i] = image_quad(offset, i32(offset >= 0)).x;
    }
    return quad;
}

var<private> channel_group: i32;

fn locate(batch: i32) { channel_group = batch; }
