// A large GEMM of 16-bit floats with a fused epilogue, on Hopper. Each sum is one chain of MMAs over K,
// so a matmul has the bits of `gemm_mma`'s. It is rounded to its dtype before the epilogue gets it.
//
// The kernel is persistent and warp-specialized:
//
//   one thread        has TMA fill a ring of stages, each 64 steps of K
//   two warpgroups    multiply, and leave the rounded tile in shared memory
//   two warpgroups    run the epilogue on that tile, while the next one is multiplied

// A warpgroup starts to add the product of 64 by 16 and 16 by N, both in shared memory.
template <class T, int N, bool K_MAJOR> INLINE void wgmma_from_shared(f32 (*c)[4], u64 a, u64 b) {
#define WGMMA_SS_OF(type, n, sums, operands, ...) \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" sums "}, " operands ";" \
                 : __VA_ARGS__ : "l"(a), "l"(b), "n"((int)!K_MAJOR) : "memory")
#define WGMMA_SS(n, ...) \
    if constexpr (N == n && same<T, f16>) WGMMA_SS_OF("f16", n, __VA_ARGS__); \
    else if constexpr (N == n) WGMMA_SS_OF("bf16", n, __VA_ARGS__)
    WGMMA_SS(64, SUMS_32, "%32, %33, 1, 1, 1, 0, %34", SIXTEEN_SUMS("+f", c), SIXTEEN_SUMS("+f", c + 4));
    WGMMA_SS(128, SUMS_64, "%64, %65, 1, 1, 1, 0, %66", SIXTEEN_SUMS("+f", c), SIXTEEN_SUMS("+f", c + 4),
             SIXTEEN_SUMS("+f", c + 8), SIXTEEN_SUMS("+f", c + 12));
}

// For a tile with the 128-byte swizzle, by the bytes to its next 64 stored columns and its next 8 rows.
INLINE u64 matrix_descriptor(u32 address, u32 across, u32 down) {
    return (u64)(down / 16 | 1 << 30) << 32 | across / 16 << 16 | address % (1 << 18) / 16;
}

constexpr int DEPTH = 64;

// The two kinds of left operand. `each_step` calls `visit(load, k, shift)` for each stage of a tile:
// `load(to, done)` starts to copy its part of the operand, and its weights start `k` terms down and
// `shift` columns across.
struct MatrixRows {
    int k;

    INLINE MatrixRows(Args& in) : k(in.next()) {}

    template <class Visit> INLINE void each_step(TensorMap x, int top, Visit visit) const {
        _Pragma("unroll 1") for (int first = 0; first < k; first += DEPTH)
            visit([&](u32 to, MBarrier done) { tma_load(to, x, done, first, top); }, first, 0);
    }
};

// A convolution as an implicit GEMM, by TMA's im2col mode: a row is the patch of one output pixel. K goes
// through the taps, and for each through the channels. The gradient by the input takes the taps in reverse,
// and its weights have them in their columns.
template <bool IS_GRADIENT> struct ImagePatches {
    struct Axis {
        int outputs, taps, stride, dilation, padding;

        INLINE Axis(Args& in)
            : outputs(in.next()), taps(in.next()), stride(in.next()), dilation(in.next()), padding(in.next()) {}
    } across, down;
    int channels, features;

    INLINE ImagePatches(Args& in) : across(in), down(in), channels(in.next()), features(in.next()) {}

    template <class Visit> INLINE void each_step(TensorMap images, u32 top, Visit visit) const {
        const u32 line = top / across.outputs, image = line / down.outputs;
        const int x = top % across.outputs * across.stride - across.padding;
        const int y = line % down.outputs * down.stride - down.padding;
        int k = 0, shift = IS_GRADIENT ? (down.taps * across.taps - 1) * features : 0;
        _Pragma("unroll 1") for (int dy = 0; dy < down.taps * down.dilation; dy += down.dilation)
            _Pragma("unroll 1") for (int dx = 0; dx < across.taps * across.dilation; dx += across.dilation) {
                _Pragma("unroll 1") for (int first = 0; first < channels; first += DEPTH) {
                    const auto load = [&](u32 to, MBarrier done) {
                        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes "
                                     "[%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};"
                                     :: "r"(to), "l"(images.words), "r"(done.address), "r"(first), "r"(x), "r"(y),
                                        "r"(image), "h"((u16)dx), "h"((u16)dy) : "memory");
                    };
                    visit(load, k + first, shift);
                }
                if constexpr (IS_GRADIENT) shift -= features;
                else k += channels;
            }
    }
};

// The result's tiles are ROWS x COLUMNS. K_MAJOR says that the weights are stored as [n, k].
// `lower/wgmma/mod.rs` repeats the sizes in shared memory, and must agree.
template <class T, class Left, int ROWS, int COLUMNS, int STAGES, bool K_MAJOR, bool HAS_BIAS> struct WgmmaGemm {
    // A multiplying warp and a warp of the epilogue make a pair, which has OWN neighbouring rows of a tile.
    // An MMA gives a warp 16, so they are in SLABS, which take turns of eight rows.
    static constexpr int PAIRS = 8, OWN = ROWS / PAIRS, SLABS = OWN / 16, VECTORS = COLUMNS / 8;
    // A wider MMA needs more registers than a thread of so large a block starts with.
    static constexpr int N = COLUMNS < 128 ? COLUMNS : 128, SUMS = SLABS * COLUMNS / 2;
    static constexpr u32 X_BYTES = 2 * ROWS * DEPTH, STAGE_BYTES = X_BYTES + 2 * COLUMNS * DEPTH;
    static constexpr u32 RESULT = STAGES * STAGE_BYTES, BARRIERS = RESULT + 2 * ROWS * COLUMNS;

    TensorMap x, weights;
    Left operand;
    int m, n, steps;
    const T* bias;

    INLINE WgmmaGemm(Args& in) : x(in), weights(in), operand(in) {
        m = in.next(), n = in.next(), steps = in.next();
        if constexpr (HAS_BIAS) bias = in.address<T>();
    }

    static INLINE u32 shared(u32 offset) { return shared_address(dynamic_shared) + offset; }
    static INLINE MBarrier filled(u32 stage) { return {shared(BARRIERS + 8 * stage)}; }
    static INLINE MBarrier emptied(u32 stage) { return filled(STAGES + stage); }
    static INLINE MBarrier rows_ready(u32 pair) { return filled(2 * STAGES + pair); }
    static INLINE MBarrier rows_taken(u32 pair) { return rows_ready(PAIRS + pair); }

    // Where eight elements of the rounded tile lie. The XOR avoids bank conflicts.
    static INLINE u32 in_result(u32 row, u32 vector) { return RESULT + 16 * (row * VECTORS + (vector ^ row % 8)); }

    static INLINE void init_barriers() {
        if (threadIdx.x < STAGES) filled(threadIdx.x).init(1), emptied(threadIdx.x).init(PAIRS);
        if (threadIdx.x < PAIRS) rows_ready(threadIdx.x).init(1), rows_taken(threadIdx.x).init(1);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
        __syncthreads();
    }

    // A whole warp arrives, as one.
    static INLINE void arrive(MBarrier barrier) {
        __syncwarp();
        if (lane() == 0) barrier.arrive();
    }

    // Calls `visit(top, left, count)` for each of this block's tiles, with the count of those before it.
    template <class Visit> INLINE void each_tile(Visit visit) const {
        const u32 down = (m + ROWS - 1) / ROWS, across = (n + COLUMNS - 1) / COLUMNS;
        _Pragma("unroll 1") for (u32 tile = blockIdx.x, count = 0; tile < down * across; tile += gridDim.x) {
            const uint2 place = rasterize(tile, down, across);
            visit((int)(place.x * ROWS), (int)(place.y * COLUMNS), count++);
        }
    }

    // A place in the ring of stages, and how often the ring has been gone through.
    struct Cursor {
        u32 stage = 0, round = 0;

        INLINE void advance() { if (++stage == STAGES) stage = 0, ++round; }
    };

    INLINE void produce() const {
        Cursor at;
        each_tile([&](int top, int left, u32) {
            operand.each_step(x, top, [&](auto load, int k, int shift) {
                const u32 to = shared(at.stage * STAGE_BYTES);
                const MBarrier done = filled(at.stage);
                emptied(at.stage).wait(at.round - 1);
                done.arrive_and_expect(STAGE_BYTES);
                load(to, done);
                if constexpr (K_MAJOR) {
                    tma_load(to + X_BYTES, weights, done, k, left);
                } else {
                    UNROLL for (int column = 0; column < COLUMNS; column += 64)
                        tma_load(to + X_BYTES + 2 * DEPTH * column, weights, done, shift + left + column, k);
                }
                at.advance();
            });
        });
    }

    INLINE void multiply(u32 pair) const {
        Cursor at;
        each_tile([&](int, int left, u32 count) {
            // The warp's lanes hold the tile's biases between them.
            Pack<T, 2> biases[COLUMNS / 64];
            if constexpr (HAS_BIAS) {
                UNROLL for (int i = 0; i < COLUMNS / 64; ++i) {
                    const int column = left + 64 * i + 2 * lane();
                    biases[i].load(bias + column, n - column);
                }
            }
            Fragment<COLUMNS> sums[SLABS];
            u32 last;
            UNROLL for (int slab = 0; slab < SLABS; ++slab) sums[slab].pin();
            _Pragma("unroll 1") for (int step = 0; step < steps; ++step, last = at.stage, at.advance()) {
                const u32 start = shared(at.stage * STAGE_BYTES);
                const u64 a = matrix_descriptor(start + pair / 4 * (X_BYTES / 2), 16, 1024 * SLABS);
                const u64 b = matrix_descriptor(start + X_BYTES, K_MAJOR ? 16 : 128 * DEPTH, 1024);
                filled(at.stage).wait(at.round);
                wgmma_fence();
                // Descriptors count 16 bytes.
                UNROLL for (int k = 0; k < DEPTH; k += 16) UNROLL for (int slab = 0; slab < SLABS; ++slab)
                    UNROLL for (int column = 0; column < COLUMNS; column += N)
                        wgmma_from_shared<T, N, K_MAJOR>(sums[slab].parts + column / 8, a + 64 * slab + k / 8,
                                                         b + 8 * column + (K_MAJOR ? k / 8 : 8 * k));
                asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
                asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
                if (step > 0 && lane() == 0) emptied(last).arrive();
            }
            asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
            UNROLL for (int slab = 0; slab < SLABS; ++slab) sums[slab].pin();
            arrive(emptied(last));
            rows_taken(pair).wait(count - 1);
            UNROLL for (int slab = 0; slab < SLABS; ++slab)
                hand_over(sums[slab], biases, OWN * pair + 8 * (lane() / 8 % 2 * SLABS + slab) + lane() % 8);
            arrive(rows_ready(pair));
        });
    }

    // Adds the biases to a slab, and rounds it into shared memory. `row` is the one that this lane points at.
    static INLINE void hand_over(Fragment<COLUMNS>& sums, const Pack<T, 2> (&biases)[COLUMNS / 64], u32 row) {
        UNROLL for (int vector = 0; vector < VECTORS; vector += 2) {
            u32 rounded[4];
            UNROLL for (int i = 0; i < 2; ++i) {
                f32(&four)[4] = sums.parts[vector + i];
                if constexpr (HAS_BIAS) {
                    const u32 holder = (vector + i) % 8 * 4 + lane() % 4;
                    const u32 two = __shfl_sync(ALL_LANES, biases[vector / 8].words[0], holder);
                    UNROLL for (int e = 0; e < 4; ++e) four[e] += widen(from_bits<T>(two >> e % 2 * 16));
                }
                rounded[2 * i] = narrow_pair<T>(four), rounded[2 * i + 1] = narrow_pair<T>(four + 2);
            }
            const u32 to = shared(in_result(row, vector % 8 + lane() / 16)) + vector / 8 * 128;
            asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                         :: "r"(to), FOUR_PAIRS(rounded) : "memory");
        }
    }

    // A thread goes down eight columns, and loads the other operands a turn ahead.
    template <class Epilogue> INLINE void finish(const Epilogue epilogue, u32 pair) const {
        constexpr int STEP = WARP / VECTORS;
        each_tile([&](int top, int left, u32 count) {
            const int first = top + OWN * pair, vector = lane() % VECTORS, column = left + 8 * vector;
            const int end = column < n ? min(first + OWN, m) : 0;
            if (lane() < OWN && first + (int)lane() < m) epilogue.prefetch(first + lane(), left, min(n - left, COLUMNS));
            int row = first + lane() / VECTORS;
            typename Epilogue::Loaded next;
            if (row < end) next = epilogue.load(row, column);
            rows_ready(pair).wait(count);
            _Pragma("unroll 1") for (; row < end; row += STEP) {
                const auto loaded = next;
                const uint4 eight = dynamic_shared[in_result(row - top, vector) / 16];
                if (row + STEP < end) next = epilogue.load(row + STEP, column);
                epilogue.apply({{eight.x, eight.y, eight.z, eight.w}}, loaded, row, column);
            }
            arrive(rows_taken(pair));
        });
    }
};

template <class Gemm, class Epilogue> INLINE void gemm_wgmma(Args in, u64 launch_flags) {
    const Gemm gemm(in);
    const u32 own = warp();
    if (threadIdx.x == 0) gemm.x.prefetch(), gemm.weights.prefetch();
    gemm.init_barriers();
    const DependentLaunch launch(launch_flags);
    // Each thread starts with 96 registers.
    constexpr bool IS_LARGE = Gemm::SUMS == 128;
    if (own >= 2 * Gemm::PAIRS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
        if (threadIdx.x == THREADS - WARP) gemm.produce();
    } else if (own >= Gemm::PAIRS) {
        if constexpr (IS_LARGE) asm volatile("setmaxnreg.dec.sync.aligned.u32 64;");
        gemm.finish(Epilogue{in.cursor}, own - Gemm::PAIRS);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(IS_LARGE ? 160 : 128));
        gemm.multiply(own);
    }
}
