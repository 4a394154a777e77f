// A GEMM of 16-bit floats on cooperative matrices. A workgroup takes TILE_M by TILE_N results, and each
// of its subgroups DOWN by ACROSS matrices of them. It stages TILE_K steps of K at a time, as the
// operands are stored, while it prefetches the next. Each result is one chain of multiply-adds.
//
// If SCALED, the operands are bfloat16, and their rows and columns are the lines of `scaling.wgsl`.

const SUBGROUPS_ACROSS = TILE_N / (ACROSS * SIZE);
const LEFT_WIDTH = select(TILE_M, TILE_K, LEFT_K_MAJOR);
const RIGHT_WIDTH = select(TILE_N, TILE_K, RIGHT_K_MAJOR);
// Padding spreads a matrix's rows over the banks.
const LEFT_PITCH = LEFT_WIDTH + 8;
const RIGHT_PITCH = RIGHT_WIDTH + 8;
const RIGHT_START = TILE_M * TILE_K / LEFT_WIDTH * LEFT_PITCH;
const HALVES = RIGHT_START + TILE_N * TILE_K / RIGHT_WIDTH * RIGHT_PITCH;
const SUMS_PITCH = SIZE + 4;
const SINGLES = SUBGROUPS * SIZE * SUMS_PITCH;

// For the tile's rows and then its columns: four times the exponent of the scale, plus these flags.
var<workgroup> lines: array<i32, TILE_M + TILE_N>;
const INEXACT = 1;
const NONZERO = 2;

// `range` has the largest finite magnitude, and one less than the smallest that is not zero.
fn describe_line(range: vec2u) -> i32 {
    let exponent = select(exponent_for(range.x), 0, range.x == 0u);
    let is_inexact = (range.x != 0u) & (i32((range.y + 1u) >> 7u) + exponent < 110);
    return 4 * exponent + select(0, INEXACT, is_inexact) + select(0, NONZERO, range.x != 0u);
}
fn four_lines(at: i32) -> vec4i { return vec4i(lines[at], lines[at + 1], lines[at + 2], lines[at + 3]); }
fn factors_of(four: vec4i) -> vec4f { return bitcast<vec4f>(((four >> vec4u(2u)) + 127) << vec4u(23u)); }

// The scales of an octet, whose line or first line is given.
fn octet_factors(line: i32, is_one_line: bool) -> mat2x4f {
    if is_one_line { return mat2x4f(factors_of(vec4i(lines[line])), factors_of(vec4i(lines[line]))); }
    return mat2x4f(factors_of(four_lines(line)), factors_of(four_lines(line + 4)));
}

fn as_staged(octet: Octet, factors: mat2x4f) -> vec4u {
    let bits = select(vec4u(), octet.bits, octet.exists | !IS_PADDED);
    if SCALED { return scaled_halves(widen_octet_bfloat16(bits), factors); }
    return bits;
}

// The stored row and the position in it of a thread's `i`th octet, in a tile of that width.
fn octet_place(thread: i32, i: i32, width: i32) -> vec2i {
    return vec2i(i32(u32(thread) / u32(width / 8)) + i * (THREADS * 8 / width), i32(u32(thread) % u32(width / 8)) * 8);
}
fn stored(line: i32, step: i32, is_k_major: bool) -> vec2i { return select(vec2i(step, line), vec2i(line, step), is_k_major); }

// One result in float32, which the whole subgroup sums.
fn plain_sum(row: i32, column: i32, steps: vec2i) -> f32 {
    var sums = vec4f();
    for (var step = steps.x + 4 * lane; step < steps.y; step += 4 * lanes) {
        var a: vec4f;
        var b: vec4f;
        if LEFT_K_MAJOR { a = left(row, step); } else { UNROLL i < 4 { a[i] = left(step + i, row & ~3)[row & 3]; } }
        if RIGHT_K_MAJOR { b = right(column, step); } else { UNROLL i < 4 { b[i] = right(step + i, column & ~3)[column & 3]; } }
        sums = fma(a, b, sums);
    }
    return subgroupAdd((sums.x + sums.y) + (sums.z + sums.w));
}

// Takes the scales out of four sums. With an inexact line, each term may be off by 2^-8. Where that
// could add up to a rounding of the result, or may have made 0 of an infinity's factor, the result is
// summed again the plain way. So the choice follows from its own row and column alone.
fn unscaled(sums: vec4f, corner: vec2i, place: vec2i, steps: vec2i) -> vec4f {
    let row = vec4i(lines[place.x]);
    let columns = four_lines(TILE_M + place.y);
    var quad = times_power_of_two(sums, -(row >> vec4u(2u)) - (columns >> vec4u(2u)));
    let inexact = (row & vec4i(INEXACT)) + (columns & vec4i(INEXACT));
    if !subgroupAny(any(inexact != vec4i())) { return quad; }

    let at = corner + place;
    let size = bitcast<vec4u>(sums) & vec4u(0x7fffffffu);
    let is_small = (size < bitcast<vec4u>(vec4f(inexact) * 2 * f32(steps.y - steps.x))) & ((row & columns & vec4i(NONZERO)) != vec4i());
    let exists = vec4(at.x < p.m) & (at.y + vec4i(0, 1, 2, 3) < vec4i(p.n));
    let is_doubtful = exists & (inexact != vec4i()) & (is_small | (size > vec4u(infinity_bits())));
    var doubts = dot(vec4u(is_doubtful), vec4u(1, 2, 4, 8));
    loop {
        let next = subgroupMin(select(4 * lanes, 4 * lane + i32(firstTrailingBit(doubts)), doubts != 0u));
        if next == 4 * lanes { break; }
        let wanted = subgroupShuffle(at, u32(next / 4));
        let sum = plain_sum(wanted.x, wanted.y + next % 4, steps);
        if lane == next / 4 {
            quad = select(quad, vec4f(sum), vec4i(next % 4) == vec4i(0, 1, 2, 3));
            doubts &= doubts - 1u;
        }
    }
    return quad;
}

// Whether a subgroup's lines are all exact, and their scales' products are within range.
fn has_plain_lines(own: vec2i) -> bool {
    var is_plain = true;
    for (var i = lane; i < (DOWN + ACROSS) * SIZE; i += lanes) {
        let line = lines[select(TILE_M + own.y - DOWN * SIZE, own.x, i < DOWN * SIZE) + i];
        is_plain &= ((line & INEXACT) == 0) & (abs(line) < 4 * 63);
    }
    return subgroupAll(is_plain);
}

var<private> left_octets: array<Octet, LEFT_OCTETS>;
var<private> right_octets: array<Octet, RIGHT_OCTETS>;

fn fetch(corner: vec2i, start: i32, thread: i32) {
    UNROLL i < LEFT_OCTETS {
        let at = stored(corner.x, start, LEFT_K_MAJOR) + octet_place(thread, i, LEFT_WIDTH);
        left_octets[i] = left_octet(at.x, at.y);
    }
    UNROLL i < RIGHT_OCTETS {
        let at = stored(corner.y, start, RIGHT_K_MAJOR) + octet_place(thread, i, RIGHT_WIDTH);
        right_octets[i] = right_octet(at.x, at.y);
    }
}

fn subgroup_corner(index: i32) -> vec2i { return vec2i(index / SUBGROUPS_ACROSS * DOWN, index % SUBGROUPS_ACROSS * ACROSS) * SIZE; }

fn run(group: i32, thread: i32) {
    let tile = tile_of(group);
    let corner = tile.xy * vec2i(TILE_M, TILE_N);
    let steps = vec2i(tile.w * p.k_chunk, min(p.k, (tile.w + 1) * p.k_chunk));
    locate(tile.z);

    fetch(corner, steps.x, thread);
    for (var at = 4 * thread; at < SIZE * SUMS_PITCH; at += 4 * THREADS) { put_singles(at, vec4f()); }
    if SCALED {
        for (var i = thread; i < TILE_M; i += THREADS) { lines[i] = describe_line(left_range(min(corner.x + i, p.m - 1))); }
        for (var i = thread; i < TILE_N; i += THREADS) { lines[TILE_M + i] = describe_line(right_range(min(corner.y + i, p.n - 1))); }
    }
    workgroupBarrier();
    var left_factors: array<mat2x4f, LEFT_OCTETS>;
    var right_factors: array<mat2x4f, RIGHT_OCTETS>;
    if SCALED {
        UNROLL i < LEFT_OCTETS { left_factors[i] = octet_factors(octet_place(thread, i, LEFT_WIDTH)[i32(!LEFT_K_MAJOR)], LEFT_K_MAJOR); }
        UNROLL i < RIGHT_OCTETS { right_factors[i] = octet_factors(TILE_M + octet_place(thread, i, RIGHT_WIDTH)[i32(!RIGHT_K_MAJOR)], RIGHT_K_MAJOR); }
    }
    let zeros = load_sums(0, SUMS_PITCH);
    var sums: array<Sums, DOWN * ACROSS>;
    UNROLL i < DOWN { UNROLL j < ACROSS { sums[i * ACROSS + j] = zeros; } }

    let own = subgroup_corner(subgroup);
    for (var start = steps.x; start < steps.y; start += TILE_K) {
        var left_staged: array<vec4u, LEFT_OCTETS>;
        var right_staged: array<vec4u, RIGHT_OCTETS>;
        UNROLL i < LEFT_OCTETS { left_staged[i] = as_staged(left_octets[i], left_factors[select(0, i, LEFT_K_MAJOR)]); }
        UNROLL i < RIGHT_OCTETS { right_staged[i] = as_staged(right_octets[i], right_factors[select(0, i, RIGHT_K_MAJOR)]); }
        workgroupBarrier();
        UNROLL i < LEFT_OCTETS { put_halves(dot(octet_place(thread, i, LEFT_WIDTH), vec2i(LEFT_PITCH, 1)), left_staged[i]); }
        UNROLL i < RIGHT_OCTETS { put_halves(RIGHT_START + dot(octet_place(thread, i, RIGHT_WIDTH), vec2i(RIGHT_PITCH, 1)), right_staged[i]); }
        workgroupBarrier();
        fetch(corner, start + TILE_K, thread);
        if multiplies() {
            UNROLL step < DEEP {
                var columns: array<Right, ACROSS>;
                UNROLL j < ACROSS {
                    let at = dot(stored(own.y + j * SIZE, step * SIZE, RIGHT_K_MAJOR), vec2i(RIGHT_PITCH, 1));
                    columns[j] = load_right(RIGHT_START + at, RIGHT_PITCH, !RIGHT_K_MAJOR);
                }
                UNROLL i < DOWN {
                    let at = dot(stored(own.x + i * SIZE, step * SIZE, LEFT_K_MAJOR), vec2i(LEFT_PITCH, 1));
                    let rows = load_left(at, LEFT_PITCH, LEFT_K_MAJOR);
                    UNROLL j < ACROSS { sums[i * ACROSS + j] = multiply_add(rows, columns[j], sums[i * ACROSS + j]); }
                }
            }
        }
    }

    // A matrix's elements can be reached only in memory.
    if !multiplies() { return; }
    let scratch = subgroup * SIZE * SUMS_PITCH;
    if !SCALED || has_plain_lines(own) {
        // A row of matrices at a time, so that their quads' latencies overlap.
        let within = vec2i(vec2u(u32(lane) / (SIZE / 4), u32(lane) % (SIZE / 4) * 4));
        let rows_at_once = select(lanes, FEWEST_LANES, IS_ONE_SIZE) / (SIZE / 4);
        for (var down = 0; down < DOWN; down++) {
            var quads: array<array<vec4f, ACROSS>, PASSES>;
            UNROLL i < DOWN {
                if down == i {
                    UNROLL j < ACROSS {
                        store_sums(sums[i * ACROSS + j], scratch, SUMS_PITCH);
                        subgroupBarrier();
                        UNROLL step < PASSES { quads[step][j] = get_singles(scratch + ((within.x + step * rows_at_once) & (SIZE - 1)) * SUMS_PITCH + within.y); }
                        subgroupBarrier();
                    }
                }
            }
            UNROLL step < PASSES {
                let row = within.x + step * rows_at_once;
                let place = own + vec2i(down * SIZE + (row & (SIZE - 1)), within.y);
                if SCALED {
                    let of_row = 127 - (lines[place.x] >> 2u);
                    UNROLL j < ACROSS { quads[step][j] *= bitcast<vec4f>((of_row - (four_lines(TILE_M + place.y + j * SIZE) >> vec4u(2u))) << vec4u(23u)); }
                }
                if row < SIZE { UNROLL j < ACROSS { put(tile.w, tile.z, corner.x + place.x, corner.y + place.y + j * SIZE, quads[step][j]); } }
            }
        }
        return;
    }
    for (var index = 0; index < DOWN * ACROSS; index++) {
        UNROLL i < DOWN { UNROLL j < ACROSS { if index == i * ACROSS + j { store_sums(sums[i * ACROSS + j], scratch, SUMS_PITCH); } } }
        subgroupBarrier();
        // Lanes without a quad of their own repeat another's, since all must take part.
        for (var first = 0; first < SIZE * SIZE / 4; first += select(lanes, FEWEST_LANES, IS_ONE_SIZE)) {
            let quad = u32(first + lane) % (SIZE * SIZE / 4);
            let within = vec2i(vec2u(quad / (SIZE / 4), quad % (SIZE / 4) * 4));
            let place = own + vec2i(index / ACROSS, index % ACROSS) * SIZE + within;
            let values = unscaled(get_singles(scratch + within.x * SUMS_PITCH + within.y), corner, place, steps);
            if first + lane < SIZE * SIZE / 4 { put(tile.w, tile.z, corner.x + place.x, corner.y + place.y, values); }
        }
        subgroupBarrier();
    }
}
