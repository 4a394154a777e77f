// A large GEMM of 16-bit floats with a fused epilogue, on Hopper. Each sum is one chain of MMAs over K,
// so the product has the bits of `gemm_mma`'s. It is rounded to its dtype before the epilogue gets it.
//
// The kernel is persistent and warp-specialized:
//
//   one thread        has TMA fill a ring of stages, each 64 steps of K
//   two warpgroups    multiply, and leave the rounded tile in shared memory
//   two warpgroups    run the epilogue on that tile, while the next one is multiplied
//
// The CLUSTER blocks of a cluster take tiles that lie above each other, and share the weights by multicast.

// A warpgroup starts to add the product of 64 by 16 and 16 by N, both in shared memory.
template <class T, int N, bool K_MAJOR> INLINE void wgmma_from_shared(f32 (*c)[4], u64 a, u64 b) {
#define SUMS_96 SUMS_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, " \
                "%79, %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define SUMS_128 SUMS_96 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, " \
                 "%109, %110, %111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, " \
                 "%123, %124, %125, %126, %127"
#define THIRTY_TWO_SUMS(c) SIXTEEN_SUMS("+f", c), SIXTEEN_SUMS("+f", c + 4)
#define WGMMA_SS_OF(type, n, sums, operands, ...) \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" sums "}, " operands ";" \
                 : __VA_ARGS__ : "l"(a), "l"(b), "n"((int)!K_MAJOR) : "memory")
#define WGMMA_SS(n, ...) \
    if constexpr (N == n && same<T, f16>) WGMMA_SS_OF("f16", n, __VA_ARGS__); \
    else if constexpr (N == n) WGMMA_SS_OF("bf16", n, __VA_ARGS__)
    WGMMA_SS(64, SUMS_32, "%32, %33, 1, 1, 1, 0, %34", THIRTY_TWO_SUMS(c));
    WGMMA_SS(128, SUMS_64, "%64, %65, 1, 1, 1, 0, %66", THIRTY_TWO_SUMS(c), THIRTY_TWO_SUMS(c + 8));
    WGMMA_SS(192, SUMS_96, "%96, %97, 1, 1, 1, 0, %98", THIRTY_TWO_SUMS(c), THIRTY_TWO_SUMS(c + 8),
             THIRTY_TWO_SUMS(c + 16));
    WGMMA_SS(256, SUMS_128, "%128, %129, 1, 1, 1, 0, %130", THIRTY_TWO_SUMS(c), THIRTY_TWO_SUMS(c + 8),
             THIRTY_TWO_SUMS(c + 16), THIRTY_TWO_SUMS(c + 24));
}

// For a tile with the 128-byte swizzle. `across` is the bytes to its next 64 columns, if it is not K-major.
INLINE u64 matrix_descriptor(u32 address, u32 across) {
    return (u64)(1024 / 16 | 1 << 30) << 32 | across / 16 << 16 | address % (1 << 18) / 16;
}

// Asks L2 for a stretch of a row that the epilogue will load.
template <class T> INLINE void prefetch_row(const T* at, int count) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"((u64)at / 16 * 16), "r"(count * (u32)sizeof(T) / 16 * 16));
}

INLINE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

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
// `lower/matmul/wgmma.rs` repeats the sizes in shared memory, and must agree.
template <class T, class Left, int ROWS, int COLUMNS, int STAGES, int CLUSTER, bool K_MAJOR, bool HAS_BIAS, int N>
struct WgmmaGemm {
    // Each multiplying warp has 16 rows of each slab of 128.
    static constexpr u32 WARPS = 8, SLABS = ROWS / 128, VECTORS = COLUMNS / 8, SUMS = SLABS * COLUMNS / 2;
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
    // Each multiplying warp hands its 16 rows to one warp of the epilogue.
    static INLINE MBarrier rows_ready(u32 pair) { return filled(2 * STAGES + pair); }
    static INLINE MBarrier rows_taken(u32 pair) { return rows_ready(WARPS + pair); }

    // Where eight elements of the rounded tile lie. The XOR avoids bank conflicts.
    static INLINE u32 in_result(u32 row, u32 vector) { return RESULT + 16 * (row * VECTORS + (vector ^ row % 8)); }

    static INLINE void init_barriers() {
        if (threadIdx.x < STAGES) filled(threadIdx.x).init(1), emptied(threadIdx.x).init(WARPS * CLUSTER);
        if (threadIdx.x < WARPS) rows_ready(threadIdx.x).init(1), rows_taken(threadIdx.x).init(1);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
        sync_blocks();
    }

    static INLINE void sync_blocks() {
        if constexpr (CLUSTER > 1) cluster_sync();
        else __syncthreads();
    }

    // Calls `visit(top, left, count)` for each of this block's tiles, with the count of those before it.
    template <class Visit> INLINE void each_tile(Visit visit) const {
        const u32 down = (m + ROWS * CLUSTER - 1) / (ROWS * CLUSTER), across = (n + COLUMNS - 1) / COLUMNS;
        u32 count = 0;
        _Pragma("unroll 1") for (u32 tile = blockIdx.x / CLUSTER; tile < down * across; tile += gridDim.x / CLUSTER) {
            const uint2 place = rasterize<RASTER_ROWS / CLUSTER>(tile, down, across);
            visit((int)((place.x * CLUSTER + blockIdx.x % CLUSTER) * ROWS), (int)(place.y * COLUMNS), count++);
        }
    }

    // A place in the ring of stages, and how often the ring has been gone through.
    struct Cursor {
        u32 stage = 0, round = 0;

        INLINE void advance() { if (++stage == STAGES) stage = 0, ++round; }
    };

    INLINE void produce() const {
        const u32 rank = blockIdx.x % CLUSTER;
        Cursor at;
        each_tile([&](int top, int left, u32) {
            operand.each_step(x, top, [&](auto load, int k, int shift) {
                const u32 to = shared(at.stage * STAGE_BYTES);
                const MBarrier done = filled(at.stage);
                emptied(at.stage).wait(at.round - 1);
                done.arrive_and_expect(STAGE_BYTES);
                load(to, done);
                // Each block fetches its share of the stored rows.
                if constexpr (K_MAJOR) {
                    const u32 first = rank * (COLUMNS / CLUSTER);
                    tma_multicast<CLUSTER>(to + X_BYTES + 128 * first, weights, done, k, left + first);
                } else {
                    const u32 first = rank * (DEPTH / CLUSTER);
                    UNROLL for (u32 column = 0; column < COLUMNS; column += 64)
                        tma_multicast<CLUSTER>(to + X_BYTES + 128 * (column + first), weights, done, shift + left + column, k + first);
                }
                at.advance();
            });
        });
    }

    static INLINE void release(u32 stage) {
        if constexpr (CLUSTER > 1) {
            if (lane() < CLUSTER) emptied(stage).arrive_in_block(lane());
        } else {
            if (lane() == 0) emptied(stage).arrive();
        }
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
                const u64 a = matrix_descriptor(start + pair / 4 * 64 * 128, 16);
                const u64 b = matrix_descriptor(start + X_BYTES, K_MAJOR ? 16 : 128 * DEPTH);
                filled(at.stage).wait(at.round);
                wgmma_fence();
                UNROLL for (int k = 0; k < DEPTH; k += 16) UNROLL for (int slab = 0; slab < SLABS; ++slab) {
                    const u64 a_at = a + k / 8 + 1024 * slab, b_at = b + (K_MAJOR ? k / 8 : 8 * k);
                    wgmma_from_shared<T, N, K_MAJOR>(sums[slab].parts, a_at, b_at);
                    wgmma_from_shared<T, COLUMNS - N, K_MAJOR>(sums[slab].parts + N / 8, a_at, b_at + 8 * N);
                }
                asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
                asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
                if (step > 0) release(last);
            }
            rows_taken(pair).wait(count - 1);
            asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
            UNROLL for (int slab = 0; slab < SLABS; ++slab) sums[slab].pin();
            release(last);
            UNROLL for (int slab = 0; slab < SLABS; ++slab) hand_over(sums[slab], biases, 128 * slab + 16 * pair);
            __syncwarp();
            if (lane() == 0) rows_ready(pair).arrive();
        });
    }

    static INLINE void hand_over(Fragment<COLUMNS>& sums, const Pack<T, 2> (&biases)[COLUMNS / 64], u32 top) {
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
            const u32 to = shared(in_result(top + lane() % 16, vector % 8 + lane() / 16)) + vector / 8 * 128;
            asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                         :: "r"(to), FOUR_PAIRS(rounded) : "memory");
        }
    }

    // A thread takes eight neighbours at a time, and loads the other operands a turn ahead.
    template <class Epilogue> INLINE void finish(const Epilogue& epilogue, u32 own) const {
        constexpr u32 TURNS = 16 * SLABS * VECTORS / WARP;
        each_tile([&](int top, int left, u32 count) { _Pragma("unroll 1") for (u32 pair = own; pair < 8; pair += THREADS / 32 - 12) {
            const int rows = min(m - top, ROWS), columns = min(n - left, COLUMNS);
            const auto in_tile = [&](u32 row) -> int { return row / 16 * 128 + 16 * pair + row % 16; };
            const auto place = [&](u32 turn) {
                const u32 index = turn * WARP + lane();
                return int2{in_tile(index / VECTORS), (int)(index % VECTORS * 8)};
            };
            const auto load = [&](int2 at) {
                typename Epilogue::Loaded loaded;
                if (at.x < rows && at.y < columns) epilogue.load(loaded, top + at.x, left + at.y);
                return loaded;
            };
            if (in_tile(lane()) < rows) epilogue.prefetch(top + in_tile(lane()), left, columns);
            auto next = load(place(0));
            rows_ready(pair).wait(count);
            _Pragma("unroll 1") for (u32 turn = 0; turn < TURNS; ++turn) {
                const int2 at = place(turn);
                const auto loaded = next;
                const uint4 eight = dynamic_shared[in_result(at.x, at.y / 8) / 16];
                next = load(place(turn + 1));
                if (at.x < rows && at.y < columns)
                    epilogue.apply({{eight.x, eight.y, eight.z, eight.w}}, loaded, top + at.x, left + at.y);
            }
            __syncwarp();
            if (lane() == 0) rows_taken(pair).arrive();
        }});
    }
};

template <class Gemm, class Epilogue> INLINE void gemm_wgmma(Args in, u64 launch_flags) {
    const Gemm gemm(in);
    const u32 own = warp();
    if (threadIdx.x == 0) gemm.x.prefetch(), gemm.weights.prefetch();
    gemm.init_barriers();
    DependentLaunch::begin(launch_flags);
    // A block must outlast the arrivals and copies that the rest of its cluster sends it.
    const auto end = [&] { gemm.sync_blocks(), DependentLaunch::end(launch_flags); };
    if (own >= THREADS / WARP - 4) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
        if (threadIdx.x == THREADS - WARP) gemm.produce();
        __syncwarp();
        end();
    } else if (own >= Gemm::WARPS) {
        if constexpr (THREADS == 512) {}
        else if constexpr (Gemm::SUMS == 128) asm volatile("setmaxnreg.dec.sync.aligned.u32 64;");
        else if constexpr (Gemm::SUMS == 96) asm volatile("setmaxnreg.dec.sync.aligned.u32 88;");
        gemm.finish(Epilogue{in.cursor}, own - Gemm::WARPS);
        end();
    } else {
        if constexpr (Gemm::SUMS == 128 || THREADS == 512) asm volatile("setmaxnreg.inc.sync.aligned.u32 160;");
        else if constexpr (Gemm::SUMS == 96) asm volatile("setmaxnreg.inc.sync.aligned.u32 136;");
        else asm volatile("setmaxnreg.inc.sync.aligned.u32 128;");
        gemm.multiply(own);
        end();
    }
}
