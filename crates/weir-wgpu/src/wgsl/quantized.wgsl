// Quantized weights of BITS each, packed into 32-bit words. Each GROUP has `factors`: a scale and a bias.

// The four codes that start at the word's lowest bit.
fn codes_of(word: u32) -> vec4u { return (vec4u(word) >> (vec4u(0, 1, 2, 3) * BITS)) & vec4u((1u << BITS) - 1u); }

// Those as floats. A conversion is slow, so each is put in the fraction of a power of two.
fn code_values(word: u32) -> vec4f {
    const PLACES = select(vec4u(0, 1, 2, 3), vec4u(0, 1, 0, 1), BITS > 5u) * BITS;
    // The second term is 0, but only at run time. An instruction can have one constant, and so masks
    // the code and joins it to its power in one.
    let powers = ((vec4u(150u) - PLACES) << vec4u(23u)) + (u32(p.grid_width) >> 31u);
    let words = select(vec4u(word), vec4u(word, word, word >> (2u * BITS), word >> (2u * BITS)), BITS > 5u);
    return bitcast<vec4f>((words & (vec4u((1u << BITS) - 1u) << PLACES)) | powers) - vec4f(vec4u(1u << 23u) >> PLACES);
}

fn straddles(shift: u32) -> bool { return 8u % BITS != 0u && shift + 4u * BITS > 32u; }

fn right(any_line: i32, any_at: i32) -> vec4f {
    let stored_row = min(any_line, p.stored_rows - 1);
    let at = u32(min(any_at, p.length - 4));
    let shift = at * BITS % 32u;
    var word = packed_weights(stored_row, at * BITS / 32u) >> shift;
    if straddles(shift) { word |= packed_weights(stored_row, at * BITS / 32u + 1u) << (32u - shift); }
    return select(vec4f(), unpack(word, factors(stored_row, at / GROUP)), (any_line < p.stored_rows) & (any_at < p.length));
}

// The words of a run of weights, and one to spare.
alias Words = array<u32, RUN_WORDS + 1>;

fn run_words(stored_row: i32, at: u32) -> Words {
    var words: Words;
    let first = at / (8u * RUN_OCTETS) * RUN_WORDS;
    UNROLL i < RUN_QUADS {
        let quad = packed_quad(stored_row, first + 4 * i);
        UNROLL j < 4 { words[4 * i + j] = quad[j]; }
    }
    if RUN_QUADS == 0 { UNROLL i < RUN_WORDS { words[i] = packed_weights(stored_row, first + i); } }
    return words;
}

// A word that starts with the run's code at `at`, which is a constant.
fn run_codes(words: Words, at: u32) -> u32 {
    let shift = at * BITS % 32u;
    let word = words[at * BITS / 32u] >> shift;
    if straddles(shift) { return word | (words[at * BITS / 32u + 1u] << (32u - shift)); }
    return word;
}
