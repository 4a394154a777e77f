// As `patches` in `convolution.wgsl`, for the bits of eight 16-bit elements.
fn patch_octet(stored_row: i32, at: i32) -> vec4u {
    if WHOLE_OCTETS {
        let offset = patch_offset(stored_row, at);
        return image_eight(offset, 8 * i32(offset >= 0));
    }
    var octet = vec4u();
    if WHOLE_QUADS {
        let offsets = vec2i(patch_offset(stored_row, at), patch_offset(stored_row, at + 4));
        return vec4u(image_eight(offsets.x, 4 * i32(offsets.x >= 0)).xy, image_eight(offsets.y, 4 * i32(offsets.y >= 0)).xy);
    }
    UNROLL i < 8 {
        let offset = patch_offset(stored_row, at + i);
        octet[i / 2] |= image_eight(offset, i32(offset >= 0)).x << (i % 2 * 16);
    }
    return octet;
}
