// A workgroup's tile: its place down and across, its batch, and its split of K. Neighbouring groups go
// down bands of 8 tiles, and so share operands in L2.
fn tile_of(group: i32) -> vec4i {
    let tiles = p.down * p.across;
    let tile = group % tiles;
    let band = tile / (8 * p.across) * 8;
    let height = min(8, p.down - band);
    let in_band = tile - band * p.across;
    return vec4i(band + in_band % height, in_band / height, group / tiles % p.batches, group / tiles / p.batches);
}
