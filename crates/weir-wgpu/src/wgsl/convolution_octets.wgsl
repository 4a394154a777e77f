// As `patches` in `convolution.wgsl`, for the bits of eight 16-bit elements.
fn patch_octet(stored_row: i32, at: i32) -> Octet {
    if WHOLE_OCTETS {
        let offset = patch_offset(stored_row, at);
        return Octet(image_eight(offset, 8 * i32(offset >= 0)), offset >= 0);
    }
    var halves: array<vec4u, 2>;
    UNROLL j < 2 {
        if WHOLE_QUADS {
            let offset = patch_offset(stored_row, at + 4 * j);
            halves[j] = select(vec4u(), image_bits(offset, 4 * i32(offset >= 0)), offset >= 0);
        } else {
            UNROLL i < 4 {
                let offset = patch_offset(stored_row, at + 4 * j + i);
                halves[j][i] = select(0u, image_bits(offset, i32(offset >= 0)).x, offset >= 0);
            }
        }
    }
    return Octet(vec4u(join_words(halves[0]), join_words(halves[1])), true);
}
