// The right operand of a product, dense or quantized, and how its weights are decoded.
//
// Codes become floats by being put in a mantissa, as in Kim et al., "Who Says Elephants Can't Run"
// (arXiv:2211.10017).

enum Mode { Affine, Mxfp4, Mxfp8, Nvfp4 };

// A stack of matrices whose rows are contiguous.
template <class T> struct Stack {
    static constexpr int ARGS = 3;
    const T* start;
    i64 matrix_stride, row_stride;

    INLINE Stack(Args& in) {
        start = in.address<T>(), matrix_stride = in.next(), row_stride = in.next();
    }

    INLINE void select(i64 matrix) { start += matrix * matrix_stride; }
    INLINE const T* row(i64 index) const { return start + index * row_stride; }
};

INLINE void prefetch(const void* at) { asm volatile("prefetch.global.L2 [%0];" :: "l"(at)); }

INLINE int up_to(int most, i64 left) { return max(min(left, (i64)most), (i64)0); }

// Each kind of weights loads a `Run` of N neighbours in a row, which starts at a multiple of N. The
// first `valid` exist, and the rest are zeros.
//
// Dense weights are stored as S, which for a product in float32 may have 16 bits.
template <class T, class S> struct Dense {
    typedef T Element;
    static constexpr bool IS_QUANTIZED = false;
    static constexpr int BITS = 8 * sizeof(S), ARGS = Stack<S>::ARGS, LONGEST_RUN = 8;
    Stack<S> words;

    INLINE Dense(Args& in) : words(in) {}
    INLINE void select(i64 matrix) { words.select(matrix); }

    template <int N> struct Run {
        Pack<S, N> pack;
        INLINE f32 at(int j) const { return widen(pack.get(j)); }
    };

    template <int N> INLINE Run<N> load(i64 row, i64 first, int valid) const {
        Run<N> run;
        run.pack.load(words.row(row) + first, valid);
        return run;
    }
};

// FP4 and FP8 are decoded by putting their bits in a float whose exponent has a larger bias.
INLINE f32 e2m1(u32 bits) { return widen(f16{(u16)((bits & 7) << 9 | (bits & 8) << 12)}) * 16384; }
INLINE f32 e4m3(u32 bits) {
    const f32 number = widen(f16{(u16)((bits & 0x7f) << 7 | (bits & 0x80) << 8)}) * 256;
    return (bits & 0x7f) == 0x7f ? from_bits<f32>(0x7fffffff) : number;
}
INLINE f32 e8m0(u32 bits) {
    return from_bits<f32>(bits == 0 ? 1 << 22 : bits == 255 ? 0x7fffffff : bits << 23);
}

// `a * b + c` on pairs of 16-bit floats, rounded once.
template <class T> INLINE u32 fma_pairs(u32 a, u32 b, u32 c) {
    if constexpr (same<T, f16>) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

template <class T> INLINE u32 multiply_pairs(u32 a, u32 b) { return fma_pairs<T>(a, b, 0x80008000); }

template <class T, Mode MODE, int BITS_, int GROUP_> struct Quantized {
    typedef T Element;
    typedef typename Choose<MODE == Affine, T, u8>::type Scale;
    static constexpr bool IS_QUANTIZED = true;
    static constexpr int BITS = BITS_, GROUP = GROUP_, ARGS = 3 * Stack<T>::ARGS;
    static constexpr int LONGEST_RUN = GROUP < 32 ? GROUP : 32;
    Stack<u32> words;
    Stack<Scale> scales, biases;

    INLINE Quantized(Args& in) : words(in), scales(in), biases(in) {}
    INLINE void select(i64 matrix) { words.select(matrix), scales.select(matrix), biases.select(matrix); }

    // What the weights of one quantization group share.
    struct Group {
        Scale scale_bits = {}, bias_bits = {};

        INLINE f32 scale() const {
            if constexpr (MODE == Affine) return widen(scale_bits);
            else return MODE == Nvfp4 ? e4m3(scale_bits) : e8m0(scale_bits);
        }

        // The two numbers of type T that `pair` needs.
        INLINE u32 factors() const {
            f32 first, second = scale();
            if constexpr (MODE == Affine) {
                first = same<T, f16> ? second : 64 * second, second = widen(bias_bits);
            } else if constexpr (same<T, bf16>) {
                first = BITS == 4 ? 0x1p126f : 0x1p120f;
            } else {
                // What a float16 cannot hold of the scale moves to the other factor.
                if (MODE != Nvfp4) second = fminf(fmaxf(second, 0x1p-14f), 0x1p15f);
                first = (BITS == 4 ? 0x1p14f : 0x1p8f) * (MODE == Nvfp4 ? 1 : __fdividef(scale(), second));
            }
            const f32 both[2] = {first, second};
            return narrow_pair<T>(both);
        }
    };

    // N neighbouring groups of a row.
    template <int N> struct Groups {
        Pack<Scale, N> scales, biases;
        INLINE Group at(int j) const { return {scales.get(j), biases.get(j)}; }
    };

    template <int N> INLINE Groups<N> load_groups(i64 row, i64 first, int valid) const {
        Groups<N> groups;
        groups.scales.load(scales.row(row) + first, valid);
        if constexpr (MODE == Affine) groups.biases.load(biases.row(row) + first, valid);
        return groups;
    }

    // The weights `8 * eight + 2 * member` and the next of `packed`, each rounded once to the 16-bit
    // float T. Every kernel that feeds tensor cores decodes by this, and so all see the same weights.
    template <int WORDS>
    static INLINE u32 pair(const u32 (&packed)[WORDS], int eight, u32 member, u32 factors) {
        // A byte that holds both codes is copied to both halves, which leaves one code four bits up.
        constexpr u32 SKEW = MODE == Affine && BITS == 4 ? 4 : 0;
        constexpr u32 MASK = ((1 << BITS) - 1) * (1 | 1 << (16 + SKEW));
        const int bit = 8 * BITS * eight, word = bit / 32;
        const u32 low = packed[word], high = bit % 32 + 8 * BITS > 32 ? packed[word + 1] : 0;
        u32 codes;
        if constexpr (SKEW || BITS == 8) {
            codes = __byte_perm(low, high, SKEW ? 0x1111 * member : 0x1100 + 0x2222 * member);
        } else if constexpr (BITS == 4) {
            codes = __byte_perm(low, 0, 0x4440 + member) * 0x1001;
        } else {
            codes = ((u64)high << 32 | low) >> (bit % 32 + 2 * BITS * member);
            codes = __byte_perm(codes, codes << (16 - BITS), 0x7610);
        }

        u32 first, second;
        asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; mov.b32 %0, {low, low}; mov.b32 %1, {high, high}; }"
            : "=r"(first), "=r"(second) : "r"(factors));
        if constexpr (MODE == Affine && same<T, f16>) {
            // `codes & MASK | 0x64006400`, which the compiler would make two instructions. 0x6400 is the
            // float16 1024, whose lowest bit is worth 1, so an unshifted code becomes 1024 + code.
            asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(codes) : "n"(MASK), "r"(0x64006400));
            codes = fma_pairs<T>(codes, 0x3c003c00 - (SKEW << 26), 0xe400e400 - (SKEW << 26));
            return fma_pairs<T>(codes, first, second);
        } else if constexpr (MODE == Affine) {
            // Read as a bfloat16, a code is that integer times 2^-133. Times 2^127 it is a 64th of the
            // integer, which is why `factors` multiplies the scale by 64.
            return fma_pairs<T>(multiply_pairs<T>(codes & MASK, 0x7f007f00 - (SKEW << 23)), first, second);
        } else {
            constexpr u32 SIGNS = 0x80008000, SIZES = MASK >> 1 & MASK;
            constexpr u32 UP = (same<T, f16> ? 10 : 7) - (BITS == 4 ? 1 : 3);
            u32 numbers = (codes & SIZES) << UP | codes << (16 - BITS) & SIGNS;
            // Where the two shifted copies do not overlap, one multiplication makes both.
            if (BITS == 4 && same<T, bf16>) numbers = (codes & MASK) * 0x1040 & (SIZES << UP | SIGNS);
            // The largest E4M3 is a NaN.
            if (BITS == 8) numbers |= ((codes & SIZES) + 0x00010001 & 0x00800080) * 0xff;
            return multiply_pairs<T>(multiply_pairs<T>(numbers, first), second);
        }
    }

    template <int N> struct Run {
        static constexpr int BYTES = N * BITS / 8, WORDS = (BYTES + 3) / 4;
        Pack<u32, WORDS> packed;
        Group group;

        INLINE f32 at(int j) const {
            const int bit = j * BITS, word = bit / 32, within = bit % 16;
            const u32 low = packed.words[word], high = word + 1 < WORDS ? packed.words[word + 1] : 0;
            const u32 half = bit % 32 < 16 ? low : __funnelshift_r(low, high, 16);
            if constexpr (MODE != Affine) {
                return (BITS == 4 ? e2m1 : e4m3)(half >> within) * group.scale();
            } else {
                // The code is not shifted: it goes into a float whose unit is the code's lowest bit.
                const u32 power = (127 + 23 - within) << 23, field = half & ((1 << BITS) - 1) << within;
                const f32 code = from_bits<f32>(power | field) - from_bits<f32>(power);
                return fmaf(code, group.scale(), widen(group.bias_bits));
            }
        }

        // The first eight weights, as `pair` gives them.
        INLINE Pack<T, 8> rounded() const {
            Pack<T, 8> weights;
            UNROLL for (int j = 0; j < 4; ++j) weights.words[j] = pair(packed.words, 0, j, group.factors());
            return weights;
        }
    };

    template <int N> INLINE Run<N> load(i64 row, i64 first, int valid) const {
        constexpr int BYTES = Run<N>::BYTES, WORDS = Run<N>::WORDS;
        Run<N> run;
        if (valid <= 0) return run;
        const u8* from = (const u8*)words.row(row) + (u64)first / 8 * BITS;
        if constexpr (BYTES % 4 != 0) {
            UNROLL for (int i = 0; i < BYTES; ++i) run.packed.words[i / 4] |= (u32)from[i] << i % 4 * 8;
        } else if constexpr (WORDS == 2 || WORDS % 4 == 0) {
            run.packed.load((const u32*)from, WORDS);
        } else {
            run.packed.load((const u32*)from, WORDS, 1);
        }
        run.group = load_groups<1>(row, (u64)first / GROUP, 1).at(0);
        return run;
    }
};
