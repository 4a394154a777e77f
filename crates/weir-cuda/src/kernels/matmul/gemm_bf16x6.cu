// Float32 GEMM by BF16x6 emulation on Hopper's tensor cores (Henry, Tang and Heinecke, "Leveraging the
// bfloat16 Artificial Intelligence Datatype For Higher-Precision Computations", arXiv:1904.06376).
// It is more accurate than a chain of float32 FMAs.
//
// A float32 is exactly the sum of three bfloat16 *terms*. Of the nine products of two numbers' terms,
// three are too small to matter. Tensor cores truncate as they accumulate, so they get only a run of
// steps of K at a time, smallest products first, and those runs are added as `OrderedSum` does.
//
// A number is *extreme* if its terms could overflow or underflow. The results of a row or a column
// that holds one are computed again on the float64 tensor cores. No other result changes, so that
// bits do not depend on what shares a tile.
//
// `gemm_bf16x6` has tiles of 64 or 128, and `gemm_bf16x6_small` smaller ones. All give the same bits.

// A block of one or two warpgroups takes TILE x TILE of the result, TILE_K steps of K at a time.
constexpr int BLOCK = THREADS, TILE = BLOCK / 2, TILE_K = RUN;

// The terms of `a` and `b` in each of a run's six products, where 0 is the largest. A hex digit each:
// a2 b0, a0 b2, a1 b1, a1 b0, a0 b1, a0 b0.
INLINE int term_of_a(int product) { return 0x001102 >> 4 * product & 3; }
INLINE int term_of_b(int product) { return 0x010120 >> 4 * product & 3; }

// Takes the largest term off two numbers.
INLINE u32 take_terms(f32* two) {
    const u32 pair = narrow_pair<bf16>(two);
    two[0] -= __uint_as_float(pair << 16), two[1] -= __uint_as_float(pair & 0xffff0000);
    return pair;
}

// A block's rows of `a` or columns of `b`. `stride` is the leading dimension.
template <bool K_MAJOR_> struct Panel {
    static constexpr bool K_MAJOR = K_MAJOR_;
    const f32* start;
    i64 stride;
    int side, k;

    INLINE Panel(const f32* matrix, i64 stride, i64 first, i64 length, int k)
        : start(matrix + (K_MAJOR ? first * stride : first)), stride(stride),
          side(min(length - first, (i64)TILE)), k(k) {}

    INLINE bool is_aligned() const {
        return (u64)start % 16 == 0 && stride % 4 == 0 && (K_MAJOR ? k : side) % 4 == 0;
    }
};

// Prefetches a panel's next TILE_K steps into registers: a thread has four neighbours from each of
// LOADS stored rows.
template <class S, bool ALIGNED> struct PanelLoader {
    static constexpr bool K_MAJOR = S::K_MAJOR;
    static constexpr int ROW = K_MAJOR ? TILE_K : TILE, ROW_STEP = 4 * BLOCK / ROW, LOADS = 4;
    const f32* from;
    i64 stride;
    u32 stored_row, within;
    int rows_left, length_left;
    Vector<f32, 4> loaded[LOADS];

    INLINE PanelLoader(S panel) : stride(panel.stride), within(4 * threadIdx.x % ROW) {
        stored_row = 4 * threadIdx.x / ROW;
        // Half a warp then writes rows that are four apart, which a swizzle puts in other banks.
        if (K_MAJOR) stored_row = stored_row & ~5 | stored_row << 2 & 4 | stored_row >> 2 & 1;
        from = panel.start + stored_row * stride + within;
        rows_left = (K_MAJOR ? panel.side : panel.k) - stored_row;
        length_left = (K_MAJOR ? panel.k : panel.side) - within;
        fetch();
    }

    // Elements past the end are zeros.
    INLINE void fetch() {
        UNROLL for (int load = 0; load < LOADS; ++load) {
            const int valid = load * ROW_STEP < rows_left ? length_left : 0;
            const f32* at = from + load * ROW_STEP * stride;
            if constexpr (ALIGNED) {
                const float4 four = valid > 0 ? *(const float4*)at : float4{};
                loaded[load] = {four.x, four.y, four.z, four.w};
            } else {
                UNROLL for (int e = 0; e < 4; ++e) loaded[load].items[e] = e < valid ? at[e] : 0;
            }
        }
        from += K_MAJOR ? TILE_K : TILE_K * stride;
        (K_MAJOR ? length_left : rows_left) -= TILE_K;
    }
};

// The magnitudes of the numbers that a thread has split.
struct MagnitudeRange {
    f32 largest = 0;
    // As `2 * bits - 1`, which drops the sign and wraps zero round to the top, so that it is ignored.
    u32 smallest = ~0u;

    INLINE void add(f32 x) {
        largest = fmaxf(largest, fabsf(x)), smallest = min(smallest, 2 * __float_as_uint(x) - 1);
    }

    // Whether a product could be subnormal, or a sum of 2^31 of them infinite.
    INLINE bool is_too_wide() const { return largest > 0x1p48f || smallest < (127 - 63) << 24; }
};

// A warp's 16 rows and N columns in float64, and which of those hold an extreme number.
template <int N> struct Float64Sums {
    f64 sums[N / 8][4] = {};
    u32 extreme_rows = 0, extreme_columns = 0;

    static INLINE f64 note(f32 x, u32& extremes, int bit) {
        MagnitudeRange range;
        range.add(x);
        extremes |= range.is_too_wide() << bit;
        return x;
    }

    // Adds eight steps of K, of `a(row, k)` and `b(column, k)`.
    template <class A, class B> INLINE void add(A a, B b) {
        const int quad = lane() / 4, k = lane() % 4;
        f64 left[4];
        UNROLL for (int t = 0; t < 4; ++t) left[t] = note(a(quad + t % 2 * 8, k + t / 2 * 4), extreme_rows, t % 2);
        UNROLL for (int j = 0; j < N / 8; ++j) {
            f64 right[2];
            UNROLL for (int t = 0; t < 2; ++t) right[t] = note(b(quad + 8 * j, k + 4 * t), extreme_columns, j);
            asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 "
                "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                : FOUR_SUMS("+d", sums[j])
                : "d"(left[0]), "d"(left[1]), "d"(left[2]), "d"(left[3]), "d"(right[0]), "d"(right[1]));
        }
    }

    INLINE void replace_extremes(Fragment<N>& total) {
        u32 both = extreme_rows | extreme_columns << 2;
        both |= __shfl_xor_sync(ALL_LANES, both, 1), both |= __shfl_xor_sync(ALL_LANES, both, 2);
        const u32 columns[2] = {shuffle(both, lane() % 4 * 8, WARP), shuffle(both, lane() % 4 * 8 + 4, WARP)};
        total.each([&](f32& sum, int i, int j) {
            if ((both >> i | columns[j % 2] >> (2 + j / 2)) & 1) sum = sums[j / 2][2 * i + j % 2];
        });
    }
};

// A panel's two pipeline stages in shared memory, as a tile for each of the three terms.
template <class S, bool ALIGNED> struct SplitStages : PanelLoader<S, ALIGNED> {
    static constexpr int SIZE = 2 * TILE_K * TILE;
    typedef Tile<bf16, S::K_MAJOR ? 2 * TILE_K : TILE, true> TermTile;
    bf16* shared;

    INLINE SplitStages(S panel, bf16* shared) : PanelLoader<S, ALIGNED>(panel), shared(shared) {}

    INLINE void split(int stage, int load, MagnitudeRange& range) {
        const u32 stored_row = this->stored_row, within = this->within, k = stage * TILE_K;
        const TermTile first = TermTile{shared}.from_row(load * this->ROW_STEP + (S::K_MAJOR ? 0 : k));
        bf16* to = first.at(stored_row, within + (S::K_MAJOR ? k : 0));
        f32(&rest)[4] = this->loaded[load].items;
        UNROLL for (int e = 0; e < 4; ++e) range.add(rest[e]);
        UNROLL for (int term = 0; term < 3; ++term) {
            *(uint2*)(to + term * SIZE) = {take_terms(rest), take_terms(rest + 2)};
        }
    }

    INLINE u64 descriptor(int term, u32 first, u32 k) const {
        const TermTile tile{shared + term * SIZE};
        return S::K_MAJOR ? tile.descriptor(first, k) : tile.descriptor(k, first);
    }
};

// A warpgroup starts on a product of 64 by 16 and 16 by TILE.
template <bool A_K_MAJOR, bool B_K_MAJOR, bool ADDS> INLINE void wgmma_tile(f32 (*c)[4], u64 a, u64 b) {
#define WGMMA_TILE(n, operands, ...) \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 " operands ";" : __VA_ARGS__ \
                 : "l"(a), "l"(b), "n"((int)ADDS), "n"((int)!A_K_MAJOR), "n"((int)!B_K_MAJOR) : "memory")
    if constexpr (TILE == 64)
        WGMMA_TILE(64, "{" SUMS_32 "}, %32, %33, %34, 1, 1, %35, %36", SIXTEEN_SUMS("+f", c), SIXTEEN_SUMS("+f", c + 4));
    else
        WGMMA_TILE(128, "{" SUMS_64 "}, %64, %65, %66, 1, 1, %67, %68", SIXTEEN_SUMS("+f", c),
                   SIXTEEN_SUMS("+f", c + 4), SIXTEEN_SUMS("+f", c + 8), SIXTEEN_SUMS("+f", c + 12));
}

// The sum of a block's finished spans (see `OrderedSum`). Registers are full, so it lies in shared
// memory, after the pipeline's stages.
struct SpanSums {
    Vector<f32, 4>* own = (Vector<f32, 4>*)((bf16*)dynamic_shared + 12 * TILE_K * TILE) + threadIdx.x;
    bool is_empty = true;

    INLINE void add_to(Fragment<TILE>& span) const {
        if (is_empty) return;
        UNROLL for (int j = 0; j < TILE / 8; ++j) {
            const Vector<f32, 4> four = own[j * BLOCK];
            UNROLL for (int e = 0; e < 4; ++e) span.parts[j][e] += four.items[e];
        }
    }

    // Adds a span, and clears it.
    INLINE void take(Fragment<TILE>& span) {
        add_to(span);
        UNROLL for (int j = 0; j < TILE / 8; ++j) {
            const f32(&four)[4] = span.parts[j];
            own[j * BLOCK] = {four[0], four[1], four[2], four[3]};
        }
        span = {}, is_empty = false;
    }
};

// False, for the whole block, if it met an extreme number.
template <bool ALIGNED, class A, class B> INLINE bool main_loop_bf16x6(Fragment<TILE>& total, A a, B b) {
    SplitStages<A, ALIGNED> of_a(a, (bf16*)dynamic_shared);
    SplitStages<B, ALIGNED> of_b(b, of_a.shared + 3 * of_a.SIZE);
    MagnitudeRange range;
    const auto split = [&](int stage, int step) {
        if (step < of_a.LOADS) of_a.split(stage, step, range);
        else if (step < 2 * of_a.LOADS) of_b.split(stage, step - of_a.LOADS, range);
        if (step + 1 != 2 * of_a.LOADS) return;
        // The fence would wait for loads, so they come after it.
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        of_a.fetch(), of_b.fetch();
    };
    UNROLL for (int step = 0; step < 2 * of_a.LOADS; ++step) split(0, step);

    const u32 top = warp() / 4 * 64;
    Fragment<TILE> run;
    SpanSums spans;
    for (int done = 0, stage = 0; done < a.k; done += TILE_K, stage ^= 1) {
        __syncthreads();
        if (done > 0 && done % (RUNS_IN_SPAN * RUN) == 0) spans.take(total);
        wgmma_fence();
        UNROLL for (int step = 0; step < 12; ++step) {
            const u32 k = stage * TILE_K + step % 2 * 16;
            const u64 left = of_a.descriptor(term_of_a(step / 2), top, k);
            const u64 right = of_b.descriptor(term_of_b(step / 2), 0, k);
            if (step == 0) wgmma_tile<A::K_MAJOR, B::K_MAJOR, false>(run.parts, left, right);
            else wgmma_tile<A::K_MAJOR, B::K_MAJOR, true>(run.parts, left, right);
            // The next stage is prepared while the tensor cores work.
            if (step > 0) split(stage ^ 1, step - 1);
        }
        wgmma_wait<true>(run);
        total.each([&](f32& sum, int i, int j) { sum += run.at(i, j); });
        total.pin();
    }
    spans.add_to(total);
    return !__syncthreads_or(range.is_too_wide());
}

// A panel's two pipeline stages in shared memory, unsplit. Padding avoids bank conflicts.
template <class S> struct Float32Stages : PanelLoader<S, false> {
    static constexpr int PITCH = S::K_MAJOR ? TILE_K + 4 : TILE + 8, SIZE = TILE * (TILE_K + 4);
    f32* shared;

    INLINE Float32Stages(S panel, f32* shared) : PanelLoader<S, false>(panel), shared(shared) {}

    INLINE void store(int stage) {
        f32* to = shared + stage * SIZE + this->stored_row * PITCH + this->within;
        UNROLL for (int load = 0; load < this->LOADS; ++load)
            *(Vector<f32, 4>*)(to + load * this->ROW_STEP * PITCH) = this->loaded[load];
        this->fetch();
    }

    INLINE f32 get(int stage, int i, int k) const {
        return shared[stage * SIZE + (S::K_MAJOR ? i * PITCH + k : k * PITCH + i)];
    }
};

template <class A, class B> INLINE void main_loop_float64(Fragment<TILE>& total, A a, B b) {
    Float32Stages<A> of_a(a, (f32*)dynamic_shared);
    Float32Stages<B> of_b(b, of_a.shared + 2 * of_a.SIZE);
    // The sums so far wait in shared memory.
    SpanSums saved;
    saved.take(total);
    const int top = 16 * warp();
    Float64Sums<TILE> exact;
    for (int k_left = a.k, stage = 0; k_left > 0; k_left -= TILE_K, stage ^= 1) {
        of_a.store(stage), of_b.store(stage);
        __syncthreads();
        _Pragma("unroll 2") for (int first = 0; first < TILE_K; first += 8)
            exact.add([&](int row, int k) { return of_a.get(stage, top + row, first + k); },
                      [&](int column, int k) { return of_b.get(stage, column, first + k); });
    }
    saved.add_to(total);
    exact.replace_extremes(total);
}

// A warp runs an epilogue on its 16 rows, from `first` and before `end`. They pass through the spent
// stages, so that its lanes go along a row.
template <class E>
INLINE void finish_tile(const E& epilogue, Fragment<TILE>& total, int first, int end, int left, int columns) {
    constexpr int PITCH = TILE + 8, ACROSS = TILE / 4, STEP = WARP / ACROSS, AT_ONCE = 8;
    f32* rows = (f32*)dynamic_shared + 16 * warp() * PITCH;
    __syncthreads();
    UNROLL for (int i = 0; i < 2; ++i) UNROLL for (int j = 0; j < total.COLUMNS; j += 2)
        *(float2*)(rows + total.row(i) * PITCH + total.column(j)) = {total.at(i, j), total.at(i, j + 1)};
    __syncwarp();
    const int column = lane() % ACROSS * 4;
    if (column >= columns) return;
    _Pragma("unroll 1") for (int row = lane() / ACROSS; row < 16; row += AT_ONCE * STEP) {
        const auto product = [&](int i) {
            const uint4 four = *(const uint4*)(rows + (row + i * STEP) * PITCH + column);
            return Pack<f32, 4>{{four.x, four.y, four.z, four.w}};
        };
        finish_rows<AT_ONCE, STEP>(epilogue, product, first + row, end, left + column);
    }
}

// The batch has RANK dimensions. E is a `FusedEpilogue<4>`, which takes the place of `out`, or void.
template <bool A_K_MAJOR, bool B_K_MAJOR, bool ADDS, int RANK, class E>
INLINE void gemm_bf16x6(Args in, u64 launch_flags) {
    const DependentLaunch launch(launch_flags);
    const f32 *a = in.address<f32>(), *b = in.address<f32>(), *c = in.address<f32>();
    f32* out = in.address<f32>();
    const i64 m = in.next(), n = in.next(), k = in.next();
    const i64 a_stride = in.next(), b_stride = in.next(), c_down = in.next(), c_across = in.next();
    const f32 alpha = from_bits<f64>(in.next()), beta = from_bits<f64>(in.next());

    i64 batch = blockIdx.x;
    const uint2 tile = rasterize(in.coordinate(batch), (m + TILE - 1) / TILE, (n + TILE - 1) / TILE);
    const i64 rows_before = batch * m;
    out += rows_before * n;
    UNROLL for (int d = 0; d < RANK; ++d) {
        const i64 coordinate = in.coordinate(batch);
        a += coordinate * in.next(), b += coordinate * in.next(), c += coordinate * in.next();
    }
    const i64 top = (i64)tile.x * TILE, left = (i64)tile.y * TILE;

    const Panel<A_K_MAJOR> rows(a, a_stride, top, m, k);
    const Panel<B_K_MAJOR> columns(b, b_stride, left, n, k);
    if constexpr (!same<E, void>)
        if (threadIdx.x < rows.side) E{in.cursor}.prefetch(rows_before + top + threadIdx.x, left, columns.side);
    Fragment<TILE> total;
    if (!(rows.is_aligned() && columns.is_aligned() ? main_loop_bf16x6<true>(total, rows, columns)
                                                     : main_loop_bf16x6<false>(total, rows, columns)))
        main_loop_float64(total, rows, columns);

    UNROLL for (int i = 0; i < 2; ++i) {
        const i64 y = top + 16 * warp() + total.row(i);
        if (y >= m) continue;
        if constexpr (ADDS) {
            const f32* addends = c + y * c_down + left * c_across;
            UNROLL for (int j = 0; j < total.COLUMNS; ++j) {
                const int x = total.column(j);
                const f32 addend = x < columns.side ? addends[x * c_across] : 0;
                total.at(i, j) = fmaf(alpha, total.at(i, j), beta * addend);
            }
        }
        if constexpr (same<E, void>) total.store(i, out + y * n + left, columns.side, 1);
    }
    if constexpr (!same<E, void>)
        finish_tile(E{in.cursor}, total, rows_before + top + 16 * warp(), rows_before + m, left, columns.side);
}

// Loads two aligned neighbours at once.
template <class T> INLINE void widen_pair(f32* two, const T* from) {
    Pack<T, 2> pair;
    pair.load_vector(from);
    two[0] = widen(pair.get(0)), two[1] = widen(pair.get(1));
}

// A block takes ROWS x COLUMNS of the result. Its warps take runs in turn, and load their operands
// straight into registers. Then each adds up the runs for one part of 16 x 8.
template <class P, int ROWS, int COLUMNS> INLINE void gemm_bf16x6_small(Args in, u64 launch_flags) {
    const DependentLaunch launch(launch_flags);
    constexpr int WARPS = BLOCK / WARP, DOWN = (ROWS + 15) / 16, ACROSS = COLUMNS / 8, PARTS = DOWN * ACROSS;
    static_assert(PARTS <= WARPS);
    __shared__ Vector<f32, 4> exchange[WARPS][PARTS][WARP];
    const auto job = P(in).template job<ROWS, COLUMNS>(blockIdx.x);
    const i64 w_stride = job.weights.words.row_stride;
    const i64 w_across = P::K_MAJOR ? w_stride : 1, w_down = P::K_MAJOR ? 1 : w_stride;
    const auto* w = job.weights.words.start + job.left * w_across;
    // Rows and columns past the end repeat the last.
    const auto x_at = [&](int row, i64 k) { return job.x + min(row, job.rows - 1) * job.x_stride + k; };
    const auto w_at = [&](int column, i64 k) { return w + min(column, job.columns - 1) * w_across + k * w_down; };
    const auto has_pairs = [](const auto* start, i64 stride) { return ((u64)start / sizeof(*start) | stride) % 2 == 0; };
    const bool is_aligned = has_pairs(job.x, job.x_stride) && (!P::K_MAJOR || has_pairs(w, w_stride));

    // Of each eight rows, and then of each eight columns, a thread has four pairs of a run.
    constexpr int LINES = (ROWS + COLUMNS) / 8;
    f32 loaded[LINES][4][2];
    const auto fetch = [&](i64 run) {
        const i64 first = run * RUN + lane() % 4 * 2;
        const int valid = up_to(RUN, job.k - first);
        const bool is_whole = is_aligned && (run + 1) * RUN <= job.k;
        const auto each = [&](auto load) {
            UNROLL for (int line = 0; line < LINES; ++line) UNROLL for (int i = 0; i < 4; ++i) {
                const int index = 8 * line + lane() / 4;
                if (line < ROWS / 8) load(loaded[line][i], x_at(index, first), 8 * i, true);
                else load(loaded[line][i], w_at(index - ROWS, first), 8 * i, P::K_MAJOR);
            }
        };
        if (is_whole) each([&](f32* two, const auto* from, int k, bool is_k_major) {
            if (is_k_major) widen_pair(two, from + k);
            else two[0] = widen(from[k * w_down]), two[1] = widen(from[(k + 1) * w_down]);
        });
        else each([&](f32* two, const auto* from, int k, bool is_k_major) {
            UNROLL for (int e = 0; e < 2; ++e) two[e] = k + e < valid ? widen(from[(k + e) * (is_k_major ? 1 : w_down)]) : 0;
        });
    };

    const u32 own = warp();
    const i64 runs = (job.k + RUN - 1) / RUN;
    MagnitudeRange range;
    OrderedSum sums[4];
    fetch(own);
    for (i64 done = 0; done < runs; done += WARPS) {
        f32 run[PARTS][4] = {};
        if (done + own < runs) {
            u32 terms[3][LINES][4];
            UNROLL for (int line = 0; line < LINES; ++line) UNROLL for (int i = 0; i < 4; ++i) {
                range.add(loaded[line][i][0]), range.add(loaded[line][i][1]);
                UNROLL for (int term = 0; term < 3; ++term) terms[term][line][i] = take_terms(loaded[line][i]);
            }
            if (done + own + WARPS < runs) fetch(done + own + WARPS);
            // Registers hold too few weights to cover the latency of memory.
            if (const i64 far = done + own + 3 * WARPS; far + 1 < runs)
                prefetch(P::K_MAJOR ? w_at(lane() / 2, far * RUN + lane() % 2 * 16) : w_at(0, far * RUN + lane()));
            UNROLL for (int step = 0; step < 12; ++step) UNROLL for (int part = 0; part < PARTS; ++part) {
                const auto of_x = terms[term_of_a(step / 2)] + part / ACROSS * 2;
                const int i = step % 2 * 2;
                const u32 a[4] = {of_x[0][i], ROWS > 8 ? of_x[1][i] : 0, of_x[0][i + 1], ROWS > 8 ? of_x[1][i + 1] : 0};
                mma_m16n8k16<bf16>(run[part], a, terms[term_of_b(step / 2)][ROWS / 8 + part % ACROSS] + i);
            }
        }
        if (done > 0) __syncthreads();
        UNROLL for (int part = 0; part < PARTS; ++part)
            exchange[own][part][lane()] = {run[part][0], run[part][1], run[part][2], run[part][3]};
        __syncthreads();
        if (own >= PARTS) continue;
        UNROLL for (int other = 0; other < WARPS; ++other) {
            const Vector<f32, 4> four = exchange[other][own][lane()];
            UNROLL for (int e = 0; e < 4; ++e) sums[e].add(four.items[e]);
        }
        UNROLL for (int e = 0; e < 4; ++e) sums[e].end_step(done + WARPS);
    }

    const bool met_extremes = __syncthreads_or(range.is_too_wide());
    if (own >= PARTS) return;
    const int top = own / ACROSS * 16, left = own % ACROSS * 8;
    Fragment<8> total;
    UNROLL for (int e = 0; e < 4; ++e) total.parts[0][e] = sums[e].total();
    if (met_extremes) {
        Float64Sums<8> exact;
        _Pragma("unroll 4") for (i64 first = 0; first < job.k; first += 8)
            exact.add([&](int row, int k) { return first + k < job.k ? *x_at(top + row, first + k) : 0; },
                      [&](int column, int k) { return first + k < job.k ? widen(*w_at(left + column, first + k)) : 0; });
        exact.replace_extremes(total);
    }
    total.each([&](f32& sum, int i, int j) { job.store(sum, top + total.row(i), left + total.column(j)); });
}
