// The output of `depthwise.wgsl`, or the input's gradient. `other` is the weights, as `[taps, groups]`.

fn mended(sum: vec4f, place: vec4i, channel: i32) -> vec4f {
    var again = vec4f();
    for (var number = 0u; number < u32(p.taps0 * p.taps1 * p.taps2); number++) {
        var rest = number;
        let last = take(&rest, p.taps2);
        let middle = take(&rest, p.taps1);
        let tap = vec3i(i32(rest), middle, last);
        again = add_if_inside(again, other_loose(tap_offset(tap, channel), p.groups - channel), place, tap, channel);
    }
    return select(sum, again, are_nans(sum));
}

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
    var total = vec4f();
    UNROLL j < WIDTH { total += sums[j]; }
    if any(are_nans(total)) {
        var kept: array<vec4f, WIDTH>;
        UNROLL j < WIDTH { kept[j] = sums[j]; }
        for (var n = 0; n < min(WIDTH, p.places2 - place.z); n++) {
            out_put(place_offset(place, channel) + n * p.groups, p.groups - channel, mended(kept[n], place + vec4i(0, 0, n, 0), channel));
        }
        return;
    }
    UNROLL j < WIDTH {
        if place.z + j < p.places2 { out_put(place_offset(place, channel) + j * p.groups, p.groups - channel, sums[j]); }
    }
}
