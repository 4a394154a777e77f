// Depthwise convolution, directly. A thread has four channels of a *strip* of WIDTH neighbouring places,
// and takes RUN taps of the last axis at a time. Those meet one window of the image, which is loaded once.
//
// Along each axis, tap `t` links place `i` to position `i * step + t * dilation - padding`. If SPREADS,
// the image's elements lie `spread` positions apart, with zeros between them.

alias Window = array<vec4f, WINDOW>;

// Takes a coordinate off the end of an index.
fn take(index: ptr<function, u32>, length: i32) -> i32 {
    let rest = *index / u32(length);
    let coordinate = *index - rest * u32(length);
    *index = rest;
    return i32(coordinate);
}

// A strip's first place, and then its image.
fn strip_place(strip: u32) -> vec4i {
    var rest = strip;
    let last = take(&rest, p.across) * WIDTH;
    let middle = take(&rest, p.places1);
    let first = take(&rest, p.places0);
    return vec4i(first, middle, last, i32(rest));
}
fn place_offset(place: vec4i, channel: i32) -> i32 {
    return (((place.w * p.places0 + place.x) * p.places1 + place.y) * p.places2 + place.z) * p.groups + channel;
}
fn tap_offset(tap: vec3i, channel: i32) -> i32 { return ((tap.x * p.taps1 + tap.y) * p.taps2 + tap.z) * p.groups + channel; }

// The element at a position of one axis, or a number outside the axis.
fn element_at(position: i32, spread: i32) -> i32 {
    if !SPREADS { return position; }
    let element = i32(u32(max(position, 0)) / u32(spread));
    return select(-1, element, element * spread == position);
}

fn position_of(place: vec4i, tap: vec3i) -> vec3i {
    return place.xyz * vec3i(p.step0, p.step1, p.step2) + tap * vec3i(p.dilation0, p.dilation1, p.dilation2) - vec3i(p.padding0, p.padding1, p.padding2);
}

// A window has zeros outside the image, which turn a factor that is not finite into NaN. So a sum that is
// NaN is taken again by this, which leaves those terms out.
fn add_if_inside(sum: vec4f, factor: vec4f, place: vec4i, tap: vec3i, channel: i32) -> vec4f {
    let position = position_of(place, tap);
    let at = vec3i(element_at(position.x, p.spread0), element_at(position.y, p.spread1), element_at(position.z, p.spread2));
    if any(vec3u(at) >= vec3u(vec3i(p.lengths0, p.lengths1, p.lengths2))) { return sum; }
    let offset = (((place.w * p.lengths0 + at.x) * p.lengths1 + at.y) * p.lengths2 + at.z) * p.groups + channel;
    return fma(factor, image_quad(offset, p.groups - channel), sum);
}
fn are_nans(sum: vec4f) -> vec4<bool> { return (bitcast<vec4u>(sum) & vec4u(0x7fffffffu)) > vec4u(infinity_bits()); }

fn load_window(place: vec4i, tap: vec3i, channel: i32) -> Window {
    let start = position_of(place, tap);
    let first = element_at(start.x, p.spread0);
    let middle = element_at(start.y, p.spread1);
    let length = select(0u, u32(p.lengths2), (u32(first) < u32(p.lengths0)) & (u32(middle) < u32(p.lengths1)));
    let line = ((place.w * p.lengths0 + first) * p.lengths1 + middle) * p.lengths2 * p.groups + channel;
    var window: Window;
    UNROLL i < WINDOW {
        let last = element_at(start.z + i * p.dilation2, p.spread2);
        window[i] = image_quad(line + last * p.groups, select(0, p.groups - channel, u32(last) < length));
    }
    return window;
}
