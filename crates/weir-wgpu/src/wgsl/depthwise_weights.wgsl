// The weights' gradient of `depthwise.wgsl`. A thread sums one run of taps over a chunk of the strips,
// into `[chunks, taps, groups]`. `other` is the output's gradient.

fn mended(sum: vec4f, chunk: i32, tap: vec3i, channel: i32) -> vec4f {
    var again = vec4f();
    for (var strip = chunk * p.chunk; strip < min((chunk + 1) * p.chunk, p.strips); strip++) {
        var place = strip_place(u32(strip));
        for (let end = min(place.z + WIDTH, p.places2); place.z < end; place.z += 1) {
            again = add_if_inside(again, other_loose(place_offset(place, channel), p.groups - channel), place, tap, channel);
        }
    }
    return select(sum, again, are_nans(sum));
}

fn run(group: i32, thread: i32) {
    var unit = u32(group * THREADS + thread);
    if unit >= u32(p.units) { return; }
    let channel = 4 * take(&unit, (p.groups + 3) / 4);
    let last = RUN * take(&unit, (p.taps2 + RUN - 1) / RUN);
    let middle = take(&unit, p.taps1);
    let first = take(&unit, p.taps0);
    let chunk = i32(unit);
    var sums: array<vec4f, RUN>;
    for (var strip = chunk * p.chunk; strip < min((chunk + 1) * p.chunk, p.strips); strip++) {
        let place = strip_place(u32(strip));
        let window = load_window(place, vec3i(first, middle, last), channel);
        var factors: array<vec4f, WIDTH>;
        UNROLL j < WIDTH { factors[j] = other_loose(place_offset(place, channel) + min(j, p.places2 - 1 - place.z) * p.groups, p.groups - channel); }
        UNROLL j < WIDTH {
            if place.z + j < p.places2 { UNROLL i < RUN { sums[i] = fma(factors[j], window[i + j], sums[i]); } }
        }
    }
    var total = vec4f();
    UNROLL i < RUN { total += sums[i]; }
    if any(are_nans(total)) {
        var kept: array<vec4f, RUN>;
        UNROLL i < RUN { kept[i] = sums[i]; }
        for (var n = 0; n < min(RUN, p.taps2 - last); n++) {
            let sum = mended(kept[n], chunk, vec3i(first, middle, last + n), channel);
            out_put(tap_offset(vec3i(chunk * p.taps0 + first, middle, last + n), channel), p.groups - channel, sum);
        }
        return;
    }
    UNROLL i < RUN {
        if last + i < p.taps2 { out_put(tap_offset(vec3i(chunk * p.taps0 + first, middle, last + i), channel), p.groups - channel, sums[i]); }
    }
}
