// What FlashAttention's kernels share on Hopper. Their form is from Shah et al., "FlashAttention-3",
// arXiv:2407.08608:
//
// - Warp specialization: a warpgroup of *loaders* fills tiles in shared memory, and leaves its
//   registers to two warpgroups of *consumers*, which multiply.
// - Ping-pong: those two take turns on the tensor cores, and each does its softmax in the other's turn.
// - Blocks are persistent. A *job* keeps 128 queries or keys, and streams tiles of the others past
//   them. The next job loads while the last one's results are stored.

constexpr int CONSUMER_WARPS = 8, KEPT_ROWS = 16 * CONSUMER_WARPS, LOADERS = 4 * WARP;

// Whether a consumer has registers for fragments of so many columns: of float32, and rounded to 16 bits.
constexpr bool fits_registers(int exact, int rounded) { return exact / 2 + rounded / 4 <= 192; }

INLINE u32 loader() { return threadIdx.x % LOADERS; }
INLINE void sync_loaders() {
    __syncwarp();
    asm volatile("bar.sync 1, %0;" :: "n"(LOADERS) : "memory");
}

// Lets `wgmma` and TMA see what plain stores and `cp.async` have written to shared memory.
INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Tells the compiler that all lanes agree, so that it keeps what follows in uniform registers.
INLINE u32 uniform(u32 x) { return __shfl_sync(ALL_LANES, x, 0); }
INLINE Span uniform(Span span) {
    const u32 flags = uniform(span.has_holes + 2 * span.has_numbers);
    const int first = uniform(span.first), end = uniform(span.end), origin = uniform(span.origin);
    return {first, end, origin, flags % 2 == 1, flags > 1};
}

// The consumers' turns, on the named barriers 2 and 3. A tile that one waits for during its turn must not
// need a slot which the other frees only in its next.
struct Turns {
    const u32 group = warp() / 4;

    INLINE Turns() { if (group == 1) pass(); }
    INLINE void take() const { asm volatile("bar.sync %0, 256;" :: "r"(2 + group) : "memory"); }
    INLINE void pass() const { asm volatile("bar.arrive %0, 256;" :: "r"(3 - group) : "memory"); }

    INLINE void sync_warpgroup() const {
        __syncwarp();
        asm volatile("bar.sync %0, 128;" :: "r"(4 + group) : "memory");
    }
};

// A queue of SLOTS buffers, from the loaders to the consumers. Each thread keeps its own place in it.
template <int SLOTS, int BYTES> struct Ring {
    static constexpr int BARRIERS = 2 * SLOTS;
    char* start;
    u32 barriers, next = 0, round = 0;

    INLINE MBarrier full(u32 slot) const { return {barriers + 8 * slot}; }
    INLINE MBarrier empty(u32 slot) const { return {barriers + 8 * (SLOTS + slot)}; }
    INLINE char* end() const { return start + SLOTS * BYTES; }

    template <class Tile> INLINE Tile tile(u32 slot, int offset = 0) const {
        return {(decltype(Tile::start))(start + slot * BYTES + offset)};
    }

    INLINE void init() const {
        UNROLL for (int slot = 0; slot < SLOTS; ++slot)
            full(slot).init(1), empty(slot).init(CONSUMER_WARPS);
    }

    INLINE u32 advance() {
        const u32 slot = next;
        if (++next == SLOTS) next = 0, round ^= 1;
        return slot;
    }

    // Waits for the next slot to be full.
    INLINE u32 take() {
        full(next).wait(round);
        return uniform(advance());
    }

    INLINE void release(u32 slot) const {
        __syncwarp();
        if (lane() == 0) empty(slot).arrive();
    }

    // One loader calls `copy(slot)`, which starts to bring so many bytes by TMA.
    template <class Copy> INLINE void fill_by_tma(u32 bytes, Copy copy) {
        if (loader() == 0) empty(next).wait(round ^ 1), full(next).arrive_and_expect(bytes), copy(next);
        __syncwarp();
        advance();
    }

    // All the loaders call `copy(slot)`, which stores or starts `cp.async`. For `wgmma`, someone
    // must then `fence_async_proxy`. Only one loader watches the slots, since the rest may be rounds ahead.
    template <class Copy> INLINE void fill(Copy copy) {
        if (loader() == 0) empty(next).wait(round ^ 1);
        sync_loaders();
        copy(next);
        asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];"
                     :: "r"(full(next).address) : "memory");
        sync_loaders();
        if (loader() == 0) full(next).arrive();
        advance();
    }
};

// The loaders start to fill a tile. Row `r` has `width` elements from `source(r)`, if `exists(r)`.
// The rest is zeros.
template <class T, int ROWS, int W, class Source, class Exists>
INLINE void copy_rows(SwizzledTile<T, ROWS, W> tile, const Heads<T>& array, int width, Source source,
                      Exists exists) {
    _Pragma("unroll 1") for (u32 r = loader() / 8; r < ROWS; r += LOADERS / 8) {
        const int column = loader() % 8 * 8, valid = exists(r) ? width - column : 0;
        const T* from = source(r) + column;
        T* to = tile.at(r, column);
        if (array.is_aligned) {
            UNROLL for (int c = 0; c < W; c += 64) cp_async(to + c * ROWS, from + c, valid > c);
        } else {
            _Pragma("unroll 1") for (int c = 0; c < W; c += 64)
                copy_step(to + c * ROWS, from + c, valid - c, false);
        }
    }
}

// One loader starts to fill a tile with a head's positions from `first`.
template <class T, int ROWS, int W>
INLINE void copy_by_tma(SwizzledTile<T, ROWS, W> tile, const Heads<T>& array, TensorMap map, MBarrier done,
                        int batch, int head, int first) {
    // An axis that is broadcast has length 1 in the map.
    batch = array.batch_stride == 0 ? 0 : batch, head = array.head_stride == 0 ? 0 : head;
    UNROLL for (int column = 0; column < W; column += 64)
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
                     "[%0], [%1, {%3, %4, %5, %6}], [%2];"
                     :: "r"(shared_address(tile.at(0, column))), "l"(map.words), "r"(done.address),
                        "r"(column), "r"(first), "r"(head), "r"(batch) : "memory");
}

// A block has room for JOBS jobs' kept tiles, which fill KEPT_BYTES, and SLOTS streamed tiles of N rows.
template <class T, Mask MASK, int D, int E, int N, int KEPT_BYTES, int JOBS, int SLOTS> struct Pipeline {
    typedef SwizzledTile<T, N, D> Keys;
    typedef SwizzledTile<T, N, E> Values;
    typedef QueryRows<T, MASK, KEPT_ROWS> Rows;

    struct Job {
        // What streams: keys, or positions of queries.
        Span span, common_span;
        u32 number;
    };
    static constexpr u32 NO_JOB = ~0u;

    struct Shared {
        Job jobs[JOBS];
        u64 barriers[2 * (JOBS + SLOTS)];
        u32 next_number;
        // Whether `clear` has changed a tile so far, and one of a key that some query sees.
        volatile bool has_cleared, must_restore;
    };

    // Of the arrays that stream: keys and values, or queries and cotangents.
    const TensorMap key_map, value_map;
    Attention<T, MASK> a;
    // Whether those have strides that TMA takes.
    const bool has_maps;
    // The atomic counter from which blocks take more jobs. Null if the grid covers all.
    u32* const taken;
    Ring<JOBS, KEPT_BYTES> kept{(char*)dynamic_shared, shared_address(shared().barriers)};
    Ring<SLOTS, (D > E ? Keys::BYTES : Values::BYTES)> ring{kept.end(), kept.barriers + 8 * kept.BARRIERS};
    u32 number = blockIdx.x;

    INLINE Pipeline(Args& in)
        : key_map(in), value_map(in), a(in), has_maps(in.next()), taken(counter(in)) {}

    static INLINE u32* counter(Args& in) {
        u32* counters = in.address<u32>();
        return counters + in.next();
    }

    static INLINE Shared& shared() {
        __shared__ uint4 bytes[(sizeof(Shared) + 15) / 16];
        return *(Shared*)bytes;
    }

    // The loaders call `feed()` for each number that falls to this block, which posts its jobs. The
    // consumers call `use(span, slot, turns)` for each job, which releases that slot of `kept`.
    template <bool READS_BY_WGMMA, class Feed, class Use>
    INLINE void run(u64 launch_flags, Feed feed, Use use) {
        if (threadIdx.x == 0) {
            kept.init(), ring.init();
            shared().has_cleared = false, shared().must_restore = false;
            fence_async_proxy();
        }
        if (threadIdx.x == WARP && has_maps) key_map.prefetch(), value_map.prefetch();
        __syncthreads();
        const DependentLaunch launch(launch_flags);
        if (warp() >= CONSUMER_WARPS) {
            asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
            while (number < a.pairs * a.blocks) {
                a.locate(number);
                a.find_common_span();
                feed();
                if (loader() == 0) shared().next_number = taken ? gridDim.x + atomicAdd(taken, 1) : NO_JOB;
                sync_loaders();
                number = uniform(shared().next_number);
            }
            number = NO_JOB;
            post({}, [](u32) {});
            asm volatile("cp.async.wait_all;" ::: "memory");
        } else {
            asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
            for (const Turns turns;;) {
                const u32 slot = kept.take();
                if (READS_BY_WGMMA) fence_async_proxy();
                const Job job = shared().jobs[slot];
                if ((number = uniform(job.number)) == NO_JOB) break;
                a.locate(number);
                if (MASK != Mask::None) a.common_span = uniform(job.common_span);
                use(uniform(job.span), slot, turns);
                // Without this, ptxas takes the whole loop for divergent.
                __syncwarp();
            }
        }
    }

    // Hands a job to the consumers, with the kept tiles that `copy(slot)` fills.
    template <class Copy> INLINE void post(Span span, Copy copy) {
        kept.fill([&](u32 slot) {
            if (loader() == 0) shared().jobs[slot] = {span, a.common_span, number};
            copy(slot);
        });
    }

    template <class Tile>
    INLINE void copy_queries(Tile tile, const Rows& rows, const Heads<T>& array, int width,
                             int first = 0) const {
        const auto source = [&](int r) { return a.row_of(array, a.query(rows.clamped(first + r))); };
        copy_rows(tile, array, width, source, [](int) { return true; });
    }

    // Streams a head's positions from `first`, of the `count` that exist. What follows those may be
    // anything. `also(barrier)` may start a bulk copy of `more_bytes`.
    template <class Tile, class Also>
    INLINE void stream(const Heads<T>& array, TensorMap map, int width, int head, int first, int count,
                       u32 more_bytes, Also also) {
        if (has_maps) {
            return ring.fill_by_tma(Tile::BYTES + more_bytes, [&](u32 slot) {
                const Tile tile = ring.template tile<Tile>(slot);
                copy_by_tma(tile, array, map, ring.full(slot), a.batch, head, first);
                also(ring.full(slot));
            });
        }
        ring.fill([&](u32 slot) {
            if (more_bytes > 0 && loader() == 0) {
                asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;"
                             :: "r"(ring.full(slot).address), "r"(more_bytes) : "memory");
                also(ring.full(slot));
            }
            copy_positions(ring.template tile<Tile>(slot), array, width, head, first, count);
            asm volatile("cp.async.wait_all;" ::: "memory");
            fence_async_proxy();
        });
    }

    template <class Tile>
    INLINE void copy_positions(Tile tile, const Heads<T>& array, int width, int head, int first,
                               int count) const {
        const T* start = array.row(a.batch, head, first);
        copy_rows(tile, array, width, [&](int r) { return start + r * array.stride; },
                  [&](int r) { return first + r < count; });
    }

    template <class Tile>
    INLINE void stream(const Heads<T>& array, TensorMap map, int width, int head, int first, int count) {
        stream<Tile>(array, map, width, head, first, count, 0, [](MBarrier) {});
    }

    INLINE void stream_keys(int key) { stream<Keys>(a.k, key_map, a.head_dim, a.kv_head, key, a.keys); }
    INLINE void stream_values(int key) {
        stream<Values>(a.v, value_map, a.value_dim, a.kv_head, key, a.keys);
    }

    // A warpgroup does `clear_non_finite`, unless all the tile's keys are `safe`. The other one may have
    // done it first.
    template <int W, class Clears>
    INLINE void clear(SwizzledTile<T, N, W> tile, int key, Span safe, const Turns& turns,
                      Clears clears) const {
        if (safe.holds(key, N)) return;
        clear_non_finite<T, N, W, 4 * WARP>(tile, [&](int row) {
            if (!clears(key + row)) return false;
            shared().has_cleared = true;
            __threadfence_block();
            return true;
        });
        turns.sync_warpgroup();
        if (uniform(shared().has_cleared)) fence_async_proxy();
    }

    INLINE Keys keys(u32 slot) const { return ring.template tile<Keys>(slot); }
    INLINE Values values(u32 slot) const { return ring.template tile<Values>(slot); }
};
