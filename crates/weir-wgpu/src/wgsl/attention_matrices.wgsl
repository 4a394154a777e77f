// What attention's shaders on cooperative matrices share. A subgroup owns SIZE items, whose features
// stay in its matrices, while the workgroup stages BLOCK others at a time. An item has *first* features,
// of q or k, and *second* ones, of the cotangent or v.
//
// A matrix's elements can be reached only in memory. So scores pass through the subgroup's part of
// `singles`, where SHARERS lanes take each owned item's, and return as weights through `halves`.

const BLOCK = 32;
const FIRST_PITCH = FIRST_STEPS * SIZE + 8;
const SECOND_PITCH = SECOND_STEPS * SIZE + 8;
const SECOND_START = BLOCK * FIRST_PITCH;
const WEIGHTS_START = SECOND_START + BLOCK * SECOND_PITCH;
const WEIGHTS_PITCH = BLOCK + 8;
const HALVES = WEIGHTS_START + OWNED * WEIGHTS_PITCH;
const SCORES_PITCH = BLOCK + 4;
const SINGLES = OWNED * SCORES_PITCH;
const LOG2_E = 1.4426950408889634;

// A lane's share of its item's scores.
alias Share = array<vec4f, QUADS>;
alias Block = array<Sums, BLOCK / SIZE>;

var<private> first_octets: array<Octet, FIRST_OCTETS>;
var<private> second_octets: array<Octet, SECOND_OCTETS>;
var<private> own_first: array<Left, FIRST_STEPS>;
var<private> own_second: array<Left, SECOND_STEPS>;
var<private> zeros: Sums;

// Where a subgroup has more lanes than it needs, the others repeat their work.
fn own_index() -> i32 { return subgroup * SIZE + (lane & (SIZE - 1)); }
fn share_start() -> i32 { return i32(u32(lane) / SIZE % SHARERS) * 4 * QUADS; }
fn share_max(value: f32) -> f32 {
    var top = value;
    for (var step = u32(SIZE); step < SIZE * SHARERS; step *= 2u) { top = max(top, subgroupShuffleXor(top, step)); }
    return top;
}
fn share_sum(value: f32) -> f32 {
    var sum = value;
    for (var step = u32(SIZE); step < SIZE * SHARERS; step *= 2u) { sum += subgroupShuffleXor(sum, step); }
    return sum;
}

// The item and the feature of a thread's `i`th octet in a block.
fn octet_place(thread: i32, i: i32, steps: i32) -> vec2i {
    let index = u32(thread + i * THREADS);
    return vec2i(vec2u(index / u32(steps * SIZE / 8), index % u32(steps * SIZE / 8) * 8u));
}

// Loads a block of the items in a range. The rest, and keys that no row sees, are zeros.
fn fetch(of_keys: bool, items: vec2i, thread: i32) {
    UNROLL i < FIRST_OCTETS { first_octets[i] = fetch_octet(false, of_keys, items, octet_place(thread, i, FIRST_STEPS)); }
    UNROLL i < SECOND_OCTETS { second_octets[i] = fetch_octet(true, of_keys, items, octet_place(thread, i, SECOND_STEPS)); }
}
fn fetch_octet(second: bool, of_keys: bool, items: vec2i, place: vec2i) -> Octet {
    let item = max(min(items.x + place.x, items.y - 1), 0);
    let exists = (items.x + place.x < items.y) & (place.y < select(p.head_dim, p.value_dim, second)) & (!of_keys || is_used(item));
    if second { return Octet(second_octet(of_keys, item, place.y), exists); }
    return Octet(first_octet(of_keys, item, place.y), exists);
}

fn stage_octet(at: i32, octet: Octet, exponent: i32) {
    let factors = vec4f(power_of_two(exponent));
    put_halves(at, to_halves(select(vec4u(), octet.bits, octet.exists), mat2x4f(factors, factors)));
}

// Stores what `fetch` loaded, once no subgroup reads the block before.
fn stage(of_keys: bool, thread: i32) {
    workgroupBarrier();
    UNROLL i < FIRST_OCTETS {
        let at = octet_place(thread, i, FIRST_STEPS);
        if at.x < BLOCK || (i + 1) * THREADS * 8 <= BLOCK * FIRST_STEPS * SIZE { stage_octet(at.x * FIRST_PITCH + at.y, first_octets[i], select(exponents.x, exponents.y, of_keys)); }
    }
    UNROLL i < SECOND_OCTETS {
        let at = octet_place(thread, i, SECOND_STEPS);
        if at.x < BLOCK || (i + 1) * THREADS * 8 <= BLOCK * SECOND_STEPS * SIZE { stage_octet(SECOND_START + at.x * SECOND_PITCH + at.y, second_octets[i], select(exponents.w, exponents.z, of_keys)); }
    }
}

// Loads the owned items' features, and then the first block of the others.
fn load_owned(others: vec2i, thread: i32) {
    for (var at = 4 * thread; at < SIZE * SCORES_PITCH; at += 4 * THREADS) { put_singles(at, vec4f()); }
    fetch(OWNS_KEYS, vec2i(first_owned, owned_count()), thread);
    for (var done = 0; done < OWNED; done += BLOCK) {
        stage(OWNS_KEYS, thread);
        workgroupBarrier();
        if done + BLOCK < OWNED { fetch(OWNS_KEYS, vec2i(first_owned + done + BLOCK, owned_count()), thread); }
        let first = subgroup * SIZE - done;
        if first >= 0 && first < BLOCK {
            UNROLL i < FIRST_STEPS { own_first[i] = load_left(first * FIRST_PITCH + i * SIZE, FIRST_PITCH, true); }
            UNROLL i < SECOND_STEPS { own_second[i] = load_left(SECOND_START + first * SECOND_PITCH + i * SIZE, SECOND_PITCH, true); }
        }
    }
    zeros = load_sums(0, SCORES_PITCH);
    fetch(!OWNS_KEYS, others, thread);
}

fn read_share(block: Block) -> Share {
    subgroupBarrier();
    UNROLL j < BLOCK_STEPS { store_sums(block[j], subgroup * SIZE * SCORES_PITCH + j * SIZE, SCORES_PITCH); }
    subgroupBarrier();
    var share: Share;
    UNROLL i < QUADS { share[i] = get_singles(own_index() * SCORES_PITCH + share_start() + 4 * i); }
    return share;
}

// The products of the owned items' features with the staged ones', in scaled units.
fn first_products() -> Block {
    var block: Block;
    UNROLL j < BLOCK_STEPS { block[j] = zeros; }
    UNROLL i < FIRST_STEPS {
        UNROLL j < BLOCK_STEPS { block[j] = multiply_add(own_first[i], load_right((j * FIRST_PITCH + i) * SIZE, FIRST_PITCH, false), block[j]); }
    }
    return block;
}
fn second_products() -> Block {
    var block: Block;
    UNROLL j < BLOCK_STEPS { block[j] = zeros; }
    UNROLL i < SECOND_STEPS {
        UNROLL j < BLOCK_STEPS { block[j] = multiply_add(own_second[i], load_right(SECOND_START + (j * SECOND_PITCH + i) * SIZE, SECOND_PITCH, false), block[j]); }
    }
    return block;
}

// `others` is the range from the block's first item on.
fn block_scores(others: vec2i) -> Share {
    var share = read_share(first_products());
    let factor = bitcast<f32>(p.scale) * power_of_two(-exponents.x - exponents.y);
    UNROLL i < QUADS { share[i] *= factor; }
    let own = owned(own_index());
    let seen = min(select(keys_seen_by(own), rows_that_see(own), OWNS_KEYS), vec2i(others.y)) - others.x;
    if HAS_MASK || seen.x > 0 || seen.y < BLOCK {
        UNROLL i < QUADS {
            let index = share_start() + 4 * i + vec4i(0, 1, 2, 3);
            let other = min(others.x + index, vec4i(others.y - 1));
            UNROLL j < 4 { share[i][j] = masked(share[i][j], select(own, other[j], OWNS_KEYS), select(other[j], own, OWNS_KEYS)); }
            share[i] = select(vec4f(HIDDEN), share[i], (index >= vec4i(seen.x)) & (index < vec4i(seen.y)));
        }
    }
    return share;
}

// 2^`exponent` times the weights of scores, relative to those of `tops`, which are not HIDDEN.
fn scaled_weights(scores: vec4f, tops: vec4f, exponent: f32) -> vec4f { return exp2(fma(scores - tops, vec4f(LOG2_E), vec4f(exponent))); }
fn unhidden(top: f32) -> f32 { return select(top, 0.0, bitcast<u32>(top) == HIDDEN_BITS); }

// Gives the lanes' weights to the subgroup's matrices.
fn as_matrices(weights: Share) -> array<Left, BLOCK / SIZE> {
    subgroupBarrier();
    UNROLL i < OCTETS {
        put_halves(WEIGHTS_START + own_index() * WEIGHTS_PITCH + share_start() + 8 * i, as_halves(weights[2 * i], weights[2 * i + 1]));
    }
    subgroupBarrier();
    var matrices: array<Left, BLOCK / SIZE>;
    UNROLL j < BLOCK_STEPS { matrices[j] = load_left(WEIGHTS_START + (subgroup * WEIGHTS_PITCH + j) * SIZE, WEIGHTS_PITCH, true); }
    return matrices;
}

// Adds weights times BLOCK of the staged items' first or second features.
fn mixed(sums: Block, weights: array<Left, BLOCK / SIZE>, second: bool, feature: i32) -> Block {
    let pitch = select(FIRST_PITCH, SECOND_PITCH, second);
    var block = sums;
    UNROLL i < BLOCK_STEPS {
        UNROLL j < BLOCK_STEPS {
            let at = select(0, SECOND_START, second) + (i * pitch + j) * SIZE + feature;
            block[j] = multiply_add(weights[i], load_right(at, pitch, true), block[j]);
        }
    }
    return block;
}

// The power of two that brings the product of a weight below 2^`exponent` and a difference of two
// second products below 2^16.
fn gradient_exponent(exponent: i32) -> i32 { return 15 - exponent - 33 - i32(firstLeadingBit(u32(2 * SECOND_STEPS * SIZE - 1))); }
