// Convolutions with few channels on one side, as in a network's stem and head: implicit GEMMs on
// `mma.sync`, in 16-bit floats. Memory bounds them, so operands go from it straight to registers.
//
// A *patch* is the part of the source that one pixel of the result reads, and its *terms* are ordered by
// row, column and channel. An input's gradient is given as a convolution with the filter flipped.
// An MMA's rows and columns may stand for any pixels and channels, so a lane takes eight neighbours.

// A term's offset in its patch, and the bits of its row and column.
struct Term { int offset; u32 needs; };

// A patch's corner, and a bit for each of its rows and columns that lies inside the source.
template <class T> struct Patch {
    const T* corner;
    u32 inside;

    INLINE bool holds(Term term) const { return (term.needs & ~inside) == 0; }
    INLINE u32 bits(Term term) const {
        // Else the compiler would hold each offset in 64 bits.
        asm volatile("" : "+r"(term.offset));
        return holds(term) ? __ldca((const u16*)corner + term.offset) : 0;
    }
    INLINE Patch of_lane(u32 lane) const {
        return {(const T*)shuffle((u64)corner, lane, WARP), shuffle(inside, lane, WARP)};
    }
};

template <class T> struct Patches {
    // No patch has this bit.
    static constexpr u32 NOWHERE = 1u << 31;

    struct Axis {
        Divisor<i64> places;
        Divisor<int> taps;
        int length, stride, dilation, padding;

        INLINE Axis(Args& in)
            : places(in), taps(in), length(in.next()), stride(in.next()), dilation(in.next()), padding(in.next()) {}
        INLINE int reach() const { return (taps.length - 1) * dilation + 1; }
        INLINE int take_corner(i64& pixel) const { return (int)places.take(pixel) * stride - padding; }
        INLINE u32 inside(int corner) const {
            const auto below = [&](int end) { return (1u << max(min(end, reach()), 0)) - 1; };
            return below(length - corner) & ~below(-corner);
        }
    };

    const T* source;
    Axis down, across;
    Divisor<int> channels;
    i64 pixels;

    INLINE Patches(Args& in) : source(in.address<T>()), down(in), across(in), channels(in), pixels(in.next()) {}
    INLINE int taps() const { return down.taps.length * across.taps.length; }
    INLINE int terms() const { return taps() * channels.length; }

    INLINE Patch<T> at(i64 pixel) const {
        const bool exists = pixel < pixels;
        const int x = across.take_corner(pixel), y = down.take_corner(pixel);
        const u32 inside = down.inside(y) << across.reach() | across.inside(x);
        return {source + ((pixel * down.length + y) * across.length + x) * channels.length, exists ? inside : 0};
    }

    INLINE Term tap(int row, int column) const {
        const int y = row * down.dilation, x = column * across.dilation;
        return {(y * across.length + x) * channels.length, 1u << y + across.reach() | 1u << x};
    }

    INLINE Term term(int number) const {
        if (number >= terms()) return {0, NOWHERE};
        const int channel = channels.take(number), column = across.taps.take(number);
        const Term first = tap(number, column);
        return {first.offset + channel, first.needs};
    }
};

// Eight neighbours, or zeros.
template <class T, bool ALIGNED> INLINE void load_eight(u32 (&to)[4], const T* from, bool exists) {
    UNROLL for (int w = 0; w < 4; ++w) to[w] = 0;
    if (!exists) return;
    if constexpr (ALIGNED) {
        const uint4 four = __ldca((const uint4*)from);
        to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
    } else {
        UNROLL for (int j = 0; j < 8; ++j) to[j / 2] |= (u32)from[j].bits << j % 2 * 16;
    }
}

template <class T, bool ALIGNED> INLINE void store_eight(T* to, const u32 (&from)[4], bool exists) {
    if (!exists) return;
    if constexpr (ALIGNED) __stwb((uint4*)to, uint4{from[0], from[1], from[2], from[3]});
    else UNROLL for (int j = 0; j < 8; ++j) to[j].bits = from[j / 2] >> j % 2 * 16;
}

template <bool VALUE> struct Flag { static constexpr bool value = VALUE; };

// From few channels to many, a multiple of 8. A block keeps the weights of N features, and its warps
// take turns of 32 pixels.
template <class T, int N> INLINE void thin_expansion(Args in, u64 flags) {
    constexpr int M = WARP / 16;
    const Patches<T> patches(in);
    const int features = in.next(), first_feature = blockIdx.y * N, steps = (patches.terms() + 15) / 16;
    T* out = in.address<T>() + first_feature;
    const T* stored = in.address<T>();
    const int origin = in.next(), feature_step = in.next(), tap_step = in.next(), channel_step = in.next();
    // For each step, the lanes' fragments of the weights. Then the terms, of which a lane has four.
    uint4* weights = dynamic_shared;
    Term* terms = (Term*)(weights + steps * N / 16 * WARP);
    for (int n = threadIdx.x; n < 16 * steps; n += THREADS) terms[n] = patches.term(n);
    const DependentLaunch launch(flags);

    const int group = lane() / 4, member = lane() % 4;
    ROLLED for (int step = 0; step < steps; ++step) {
        int offsets[4];
        UNROLL for (int k = 0; k < 4; ++k) {
            int tap = 16 * step + 4 * member + k;
            const int channel = patches.channels.take(tap);
            offsets[k] = tap < patches.taps() ? origin + tap * tap_step + channel * channel_step : -1;
        }
        UNROLL for (int first = 0; first < N / 8; first += THREADS / WARP) {
            const int tile = first + warp();
            const int feature = first_feature + tile / 4 * 32 + group / 2 * 8 + tile % 4 * 2 + group % 2;
            Pack<T, 4> four;
            UNROLL for (int k = 0; k < 4; ++k)
                if (offsets[k] >= 0 && feature < features) four.set(k, stored[offsets[k] + feature * feature_step]);
            uint4* both = weights + (step * N / 16 + tile / 2) * WARP + lane();
            ((uint2*)both)[tile % 2] = {four.words[0], four.words[1]};
        }
    }
    __syncthreads();

    const i64 turn = (i64)gridDim.x * THREADS;
    for (i64 first = thread_number() / WARP * WARP; first < patches.pixels; first += turn) {
        const Patch<T> mine = patches.at(first + lane());
        Patch<T> rows[2 * M];
        UNROLL for (int i = 0; i < 2 * M; ++i) rows[i] = mine.of_lane(8 * i + group);
        f32 sums[M][N / 8][4] = {};
        _Pragma("unroll 2") for (int step = 0; step < steps; ++step) {
            const Vector<Term, 4> four = ((const Vector<Term, 4>*)terms)[4 * step + member];
            u32 a[M][4];
            UNROLL for (int i = 0; i < 2 * M; ++i) UNROLL for (int k = 0; k < 4; k += 2)
                a[i / 2][i % 2 + k] = __byte_perm(rows[i].bits(four.items[k]), rows[i].bits(four.items[k + 1]), 0x5410);
            UNROLL for (int n = 0; n < N / 16; ++n) {
                const uint4 b = weights[(step * N / 16 + n) * WARP + lane()];
                UNROLL for (int m = 0; m < M; ++m) mma_sync<T>(sums[m] + 2 * n, a[m], {b.x, b.y, b.z, b.w});
            }
        }
        T* row = out + (first + group) * features + 8 * member;
        const int count = min(patches.pixels - first, (i64)WARP) - group, width = features - first_feature - 8 * member;
        const auto store = [&](auto is_aligned) {
            UNROLL for (int i = 0; i < 2 * M; ++i) UNROLL for (int n = 0; n < N / 32; ++n) {
                u32 words[4];
                UNROLL for (int w = 0; w < 4; ++w) words[w] = narrow_pair<T>(sums[i / 2][4 * n + w] + i % 2 * 2);
                const bool exists = 8 * i < count && 32 * n < width;
                store_eight<T, decltype(is_aligned)::value>(row + 8 * i * features + 32 * n, words, exists);
            }
        };
        if ((u64)out % 16 == 0) store(Flag<true>());
        else store(Flag<false>());
    }
}

// From many channels, a multiple of 8, to at most 8 features. A warp has 32 pixels, and takes 32 RUN channels at
// a time. The weights are [feature][tap][channel], and a flag reverses their taps.
template <class T, int RUN> INLINE void thin_contraction(Args in, u64 flags) {
    const Patches<T> patches(in);
    const int features = in.next(), channels = patches.channels.length, group = lane() / 4, member = lane() % 4;
    T* out = in.address<T>();
    const T* weights = in.address<T>() + group * patches.terms();
    const int last_tap = in.next() ? patches.taps() - 1 : 0;
    const i64 first = thread_number() / WARP * WARP;
    const Patch<T> mine = patches.at(first + lane());
    Patch<T> rows[4];
    UNROLL for (int i = 0; i < 4; ++i) rows[i] = mine.of_lane(8 * i + group);
    const DependentLaunch launch(flags);

    f32 sums[2][4] = {};
    const auto sum = [&](auto is_aligned) {
        constexpr bool ALIGNED = decltype(is_aligned)::value;
        const int columns = patches.across.taps.length;
        ROLLED for (int y = 0; y < patches.down.taps.length; ++y) {
            ROLLED for (int run = 0; run < channels; run += 32 * RUN) {
                ROLLED for (int x = 0; x < columns; ++x) {
                    const Term tap = patches.tap(y, x);
                    u32 a[RUN][4][4], b[RUN][4];
                    UNROLL for (int r = 0; r < RUN; ++r) {
                        const int channel = run + 32 * r + 8 * member;
                        const bool exists = channel < channels;
                        UNROLL for (int i = 0; i < 4; ++i) {
                            const T* from = rows[i].corner + tap.offset + channel;
                            load_eight<T, ALIGNED>(a[r][i], from, exists && rows[i].holds(tap));
                        }
                        const T* from = weights + abs(y * columns + x - last_tap) * channels + channel;
                        load_eight<T, ALIGNED>(b[r], from, exists && group < features);
                    }
                    UNROLL for (int r = 0; r < RUN; ++r) UNROLL for (int w = 0; w < 4; w += 2) {
                        UNROLL for (int m = 0; m < 2; ++m) {
                            const u32 *upper = a[r][2 * m] + w, *lower = a[r][2 * m + 1] + w;
                            mma_m16n8k16<T>(sums[m], {upper[0], lower[0], upper[1], lower[1]}, b[r] + w);
                        }
                    }
                }
            }
        }
    };
    if (((u64)patches.source | (u64)weights) % 16 == 0) sum(Flag<true>());
    else sum(Flag<false>());
    UNROLL for (int j = 0; j < 8; ++j) {
        const i64 pixel = first + j / 2 * 8 + group;
        const int feature = 2 * member + j % 2;
        if (pixel < patches.pixels && feature < features) out[pixel * features + feature] = narrow<T>(sums[j / 4][j % 4]);
    }
}

// Adds NaN to `probe` for each half of `pair` that is not finite, and else zero.
template <class T> INLINE void probe_pair(u32& probe, u32 pair) {
    if constexpr (same<T, f16>) asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(probe) : "r"(pair), "r"(0));
    else asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(probe) : "r"(pair), "r"(0));
}

// The weights' gradient: the patches' terms times the `features`, a multiple of 8, of a *wide* array. A block
// has 16 M terms and 64 features, its warps take turns of 32 pixels, and its sums are [split][term][feature].
// A flag reverses their taps.
template <class T, int M> INLINE void thin_weight_gradient(Args in, u64 flags) {
    __shared__ f32 totals[16 * M][64 + 1];
    const Patches<T> patches(in);
    const int features = in.next(), group = lane() / 4, member = lane() % 4;
    i64 split = blockIdx.x;
    const int first_term = in.coordinate(split) * 16 * M, first_feature = in.coordinate(split) * 64;
    const i64 turn = in.next() * THREADS;
    f32* out = in.address<f32>() + split * patches.terms() * features;
    const T* wide = in.address<T>() + first_feature;
    const int last_tap = in.next() ? patches.taps() - 1 : 0;
    Term terms[2 * M];
    UNROLL for (int i = 0; i < 2 * M; ++i) terms[i] = patches.term(first_term + 8 * i + group);
    const DependentLaunch launch(flags);

    // The MMA's column `c` of tile `n` is the feature `8 c + n`.
    f32 sums[M][8][4] = {};
    for (i64 first = split * THREADS + warp() * WARP; first < patches.pixels; first += turn) {
        const int count = min(patches.pixels - first, (i64)WARP);
        const T* pixels = wide + first * features;
        u32 rows[8][4], a[2][M][4], probe = 0;
        const auto load = [&](auto is_aligned) {
            UNROLL for (int p = 0; p < 8; ++p) {
                const bool exists = 4 * p + member < count && first_feature + 8 * group < features;
                const T* from = pixels + (4 * p + member) * features + 8 * group;
                load_eight<T, decltype(is_aligned)::value>(rows[p], from, exists);
            }
        };
        if ((u64)wide % 16 == 0) load(Flag<true>());
        else load(Flag<false>());
        const Patch<T> mine = patches.at(first + lane());
        UNROLL for (int p = 0; p < 8; p += 2) {
            const Patch<T> low = mine.of_lane(4 * p + member), high = mine.of_lane(4 * p + 4 + member);
            UNROLL for (int i = 0; i < 2 * M; ++i)
                a[p / 4][i / 2][i % 2 + p % 4] = __byte_perm(low.bits(terms[i]), high.bits(terms[i]), 0x5410);
        }
        UNROLL for (int j = 0; j < 32; ++j) probe_pair<T>(probe, rows[j / 4][j % 4]);
        if (__any_sync(ALL_LANES, probe & 0x7fff7fff)) {
            // The zeros for terms outside the source would turn these numbers into NaN.
            ROLLED for (int p = 0; p < count; ++p) {
                const Patch<T> patch = mine.of_lane(p);
                f32 factors[2 * M];
                UNROLL for (int i = 0; i < 2 * M; ++i) factors[i] = widen(from_bits<T>(patch.bits(terms[i])));
                UNROLL for (int j = 0; j < 16; ++j) {
                    const int feature = 16 * member + j;
                    const f32 value = first_feature + feature < features ? widen(pixels[p * features + feature]) : 0;
                    UNROLL for (int i = 0; i < 2 * M; ++i) {
                        f32& sum = sums[i / 2][j % 8][i % 2 * 2 + j / 8];
                        if (patch.holds(terms[i])) sum = fma(factors[i], value, sum);
                    }
                }
            }
            continue;
        }
        UNROLL for (int half = 0; half < 2; ++half) UNROLL for (int n = 0; n < 8; ++n) {
            u32 b[2];
            UNROLL for (int k = 0; k < 2; ++k)
                b[k] = __byte_perm(rows[4 * half + 2 * k][n / 2], rows[4 * half + 2 * k + 1][n / 2], n % 2 ? 0x7632 : 0x5410);
            UNROLL for (int m = 0; m < M; ++m) mma_m16n8k16<T>(sums[m][n], a[half][m], b);
        }
    }

    ROLLED for (int w = 0; w < THREADS / WARP; ++w) {
        if (w == warp()) {
            UNROLL for (int i = 0; i < 2 * M; ++i) UNROLL for (int j = 0; j < 16; ++j) {
                f32& total = totals[8 * i + group][16 * member + j];
                total = (w == 0 ? 0 : total) + sums[i / 2][j % 8][i % 2 * 2 + j / 8];
            }
        }
        __syncthreads();
    }
    for (int n = threadIdx.x; n < 16 * M * 64; n += THREADS) {
        int tap = first_term + n / 64;
        const int channel = patches.channels.take(tap), feature = first_feature + n % 64;
        const int term = abs(tap - last_tap) * patches.channels.length + channel;
        if (tap < patches.taps() && feature < features) out[term * features + feature] = totals[n / 64][n % 64];
    }
}
