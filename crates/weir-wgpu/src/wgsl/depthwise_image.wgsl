// The output of `depthwise.wgsl`, or the input's gradient. `other` is the weights, as `[taps, groups]`.

fn run(group: i32, thread: i32) {
    var unit = u32(group * THREADS + thread);
    if unit >= u32(p.units) { return; }
    let channel = 4 * take(&unit, (p.groups + 3) / 4);
    let place = strip_place(unit);
    var sums: array<vec4f, WIDTH>;
    for (var first = 0; first < p.taps0; first++) {
        for (var middle = 0; middle < p.taps1; middle++) {
            for (var last = 0; last < p.taps2; last += RUN) {
                let window = load_window(place, vec3i(first, middle, last), channel);
                var weights: array<vec4f, RUN>;
                UNROLL i < RUN { weights[i] = other_loose(tap_offset(vec3i(first, middle, min(last + i, p.taps2 - 1)), channel), p.groups - channel); }
                // A sum of its own for each run keeps the chains short.
                var part: array<vec4f, WIDTH>;
                UNROLL j < WIDTH { part[j] = weights[0] * window[j]; }
                UNROLL i < RUN {
                    if i > 0 && (WHOLE_RUNS || last + i < p.taps2) { UNROLL j < WIDTH { part[j] = fma(weights[i], window[i + j], part[j]); } }
                }
                UNROLL j < WIDTH { sums[j] += part[j]; }
            }
        }
    }
    UNROLL j < WIDTH {
        if place.z + j < p.places2 { out_put(place_offset(place, channel) + j * p.groups, p.groups - channel, sums[j]); }
    }
}
