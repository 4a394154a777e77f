// Measures a chunk of OWNED rows and keys of one KV head, for `attention_verdict.wgsl`. For each
// operand it finds the largest finite magnitude, the least that is the largest of a row or of a column,
// zeros aside, and the largest of all. LANES threads share an item, each with a quad of its features.

fn run(group: i32, thread: i32) {
    let chunk = group % p.chunks;
    kv_head = group / p.chunks % p.kv_heads;
    batch = group / p.chunks / p.kv_heads;
    var tops = vec4u();
    var peaks = vec4u();
    var leasts = vec4u(0xffffffffu);
    UNROLL operand < OPERANDS {
        const OF_KEYS = operand == 1 || operand == 2;
        let count = select(p.rows, p.keys, OF_KEYS);
        if chunk * OWNED < count {
            // The last chunk overlaps the one before, so that its columns are as long.
            let first = max(min(chunk * OWNED, count - OWNED), 0) + thread / LANES;
            var columns = vec4u();
            var least = 0xffffffffu;
            for (var done = 0; done < OWNED; done += 4 * THREADS / LANES) {
                var sizes: array<vec4u, 4>;
                UNROLL i < 4 {
                    let item = first + done + i * THREADS / LANES;
                    let exists = item < count && (!OF_KEYS || is_used(item));
                    let quad = operand_quad(operand, min(item, count - 1), select(4 * LANES, thread % LANES * 4, exists));
                    let size = bitcast<vec4u>(quad) & vec4u(0x7fffffffu);
                    peaks[operand] = max(peaks[operand], largest(size));
                    sizes[i] = select(vec4u(), size, size < vec4u(infinity_bits()));
                    columns = max(columns, sizes[i]);
                }
                let rows = lane_max(vec4u(largest(sizes[0]), largest(sizes[1]), largest(sizes[2]), largest(sizes[3])), thread);
                least = min(least, smallest(rows - 1u));
            }
            columns = team_max(columns, thread);
            tops[operand] = largest(columns);
            leasts[operand] = min(least, smallest(columns - 1u));
        }
    }
    tops = lane_max(tops, thread);
    leasts = ~team_max(lane_max(~leasts, thread), thread);
    peaks = team_max(lane_max(peaks, thread), thread);
    if thread == 0 {
        ranges_set4(12 * group, tops);
        ranges_set4(12 * group + 4, leasts);
        ranges_set4(12 * group + 8, peaks);
    }
}

fn largest(v: vec4u) -> u32 { return max(max(v.x, v.y), max(v.z, v.w)); }
fn smallest(v: vec4u) -> u32 { return min(min(v.x, v.y), min(v.z, v.w)); }
